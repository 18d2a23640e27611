"""Coordinates the processes of a `jax.distributed` sweep through files in their shared workdir.

Collectives are used only at startup. Later, one process may be hours behind another, and a
collective would time out.
"""

import contextlib
import math
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from nlg_jax.core.errors import InputError
from nlg_jax.runtime.multihost import run_on_all_processes
from nlg_jax.sweeps.store import SweepStore

POLL_INTERVAL_SECONDS = 0.2
# A network file system can be slow to show a file that another host created.
VISIBILITY_TIMEOUT_SECONDS = 60


class FileCoordinator:
    """Signals and awaits the completion of each process with marker files."""

    def __init__(self, store: SweepStore, exit_stack: contextlib.ExitStack) -> None:
        """Locks the workdir on process 0 and checks that it is shared. All processes must call it.

        Args:
            store: The workdir.
            exit_stack: Holds the lock until it is closed.

        Raises:
            InputError: If the workdir is locked, or some process cannot see it.
        """
        # A random name keeps the markers of an earlier run from being taken as this run's.
        run_id = multihost_utils.broadcast_one_to_all(np.uint32(secrets.randbits(32)))
        self._marker_directory = store.path / ".hosts" / str(run_id)

        def create_marker_directory() -> None:
            exit_stack.enter_context(store.lock())
            shutil.rmtree(self._marker_directory.parent, ignore_errors=True)
            self._marker_directory.mkdir(parents=True)

        def check_workdir_is_shared() -> None:
            if not _wait_for_path(self._marker_directory, VISIBILITY_TIMEOUT_SECONDS):
                raise InputError(
                    f"Process {jax.process_index()} cannot see the files of process 0 in "
                    f"{store.path}. Use a workdir on a file system that all hosts share."
                )

        run_on_all_processes(create_marker_directory, primary_only=True)
        run_on_all_processes(check_workdir_is_shared)

    @contextlib.contextmanager
    def signal_completion(self) -> Iterator[None]:
        """Writes this process's marker when the block exits, after a failure marker on error."""
        process_index = jax.process_index()
        try:
            yield
        except BaseException:
            (self._marker_directory / f"{process_index}.failed").touch()
            raise
        finally:
            (self._marker_directory / str(process_index)).touch()

    def wait_for_process(self, process_index: int) -> None:
        """Blocks until a process signals completion. Raises `InputError` if it failed."""
        _wait_for_path(self._marker_directory / str(process_index), timeout=math.inf)
        if (self._marker_directory / f"{process_index}.failed").exists():
            raise InputError(
                f"Process {process_index} failed. See its output for the cause, and run the sweep "
                "again to resume."
            )


def _wait_for_path(path: Path, timeout: float) -> bool:
    """Returns whether `path` exists within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    return path.exists()
