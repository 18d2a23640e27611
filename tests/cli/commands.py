"""Runs `nlg-jax` in tests, in a subprocess or, much faster, in the test's process."""

import contextlib
import io
import logging
import os
import subprocess
import sys
from unittest import mock

from absl.testing import flagsaver

from nlg_jax.cli.main import main


def run_subprocess(*arguments):
    """Runs the command offline on one device, and returns its `CompletedProcess`."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "nlg_jax", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def run_in_process(*arguments):
    """Calls `main`, and returns a `CompletedProcess` with the output of an equivalent subprocess.

    It does not set `HF_HUB_OFFLINE`, so the arguments must not make the command load a hub model.
    """
    argv = ["nlg-jax", *map(str, arguments)]
    stdout = io.StringIO()
    stderr = io.StringIO()
    log_output = io.StringIO()  # absl removes a handler whose stream is `sys.stderr`.
    log_handler = logging.StreamHandler(log_output)
    log_handler.setLevel(logging.WARNING)
    exit_code = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", argv))
        stack.enter_context(flagsaver.flagsaver())
        stack.enter_context(contextlib.redirect_stdout(stdout))
        stack.enter_context(contextlib.redirect_stderr(stderr))
        logging.root.addHandler(log_handler)
        stack.callback(logging.root.removeHandler, log_handler)
        try:
            main()
        except SystemExit as error:
            exit_code = error.code
    stderr.write(log_output.getvalue())
    if isinstance(exit_code, str):  # The interpreter prints it and exits with status 1.
        print(exit_code, file=stderr)
        exit_code = 1
    return subprocess.CompletedProcess(argv, exit_code or 0, stdout.getvalue(), stderr.getvalue())
