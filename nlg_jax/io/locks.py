"""File locks that keep concurrent processes from writing to the same output."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
from absl import logging

from nlg_jax.core.errors import InputError
from nlg_jax.io.paths import create_file


@contextlib.contextmanager
def lock_directory(directory: Path, *, lock_name: str, owner: str) -> Iterator[None]:
    """Creates `directory` if it is missing, and holds an exclusive lock on it.

    Args:
        directory: The workdir to lock.
        lock_name: The name of the lock file in `directory`.
        owner: The kind of process that takes this lock, such as "trainer", for the error message.

    Raises:
        InputError: If another process holds the lock. The call does not wait.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / lock_name).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another {owner} is using {directory}. Stop it, or use another workdir."
        ) from None
    with lock:
        yield


@contextlib.contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Waits for and holds an exclusive lock on the file `PATH.lock`. `path` need not exist."""
    with filelock.FileLock(path.with_name(f"{path.name}.lock")):
        yield


@contextlib.contextmanager
def open_locked(path: Path, *, mode_from: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a file for reading and appending, and waits for an exclusive lock on the file itself.

    No separate lock file is created. On a file system without locks, the file is opened unlocked.

    Args:
        path: The file, which is created if it is missing. The lock's holder may delete it.
        mode_from: As in `create_file`.

    Yields:
        The open file.
    """
    while True:
        create_file(path, mode_from=mode_from)
        with path.open("a+b") as file:
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                if not filelock.lock_descriptor(file.fileno(), blocking=False):
                    logging.warning("Waiting for the process that is writing %s.", path)
                    filelock.lock_descriptor(file.fileno())
            if os.fstat(file.fileno()).st_nlink:  # Retry if the previous holder deleted the file.
                yield file
                return
