"""Runs each engine of a benchmark in a separate process.

A worker may run in a peer's environment, so this file imports only the standard library.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any


class Worker:
    """A script that calls `serve_requests`. Calling this object runs the script's handler."""

    def __init__(self, python: str, script: str, *arguments: str) -> None:
        self.process = subprocess.Popen(
            [python, script, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __call__(self, **request: Any) -> Any:
        """Sends the handler's keywords as JSON, and returns its response."""
        with contextlib.suppress(BrokenPipeError):  # The missing response is reported below.
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (response := self.process.stdout.readline()):
            raise subprocess.CalledProcessError(self.process.wait(), self.process.args)
        return json.loads(response)

    def close(self) -> None:
        """Closes the worker's input and waits for it to exit."""
        self.process.communicate()


def serve_requests(create_handler: Callable[[], Callable[..., Any]]) -> None:
    """Responds to a `Worker` until it is closed. Libraries' output goes to standard error."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        handler = create_handler()
        for line in sys.stdin:
            print(json.dumps(handler(**json.loads(line))), file=responses, flush=True)


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Returns the result of `function` and its duration in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def count_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0))
