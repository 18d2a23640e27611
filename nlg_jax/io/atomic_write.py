"""Atomic writes: content goes to a temporary path, which is renamed once it is complete."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from nlg_jax.io.locks import lock_path
from nlg_jax.io.paths import PathArgument, check_not_directory, create_file, is_stream, parse_path

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@contextlib.contextmanager
def open_atomic(path: PathArgument, *, durable: bool = False) -> Iterator[TextIO]:
    """Opens a temporary file that atomically replaces `path` if the block raises no exception.

    Args:
        path: An existing file keeps its permission bits. A pipe or a device is written directly.
        durable: Sync the content to disk before the rename, so that it survives a power loss.

    Yields:
        A UTF-8 text file, open for writing.

    Raises:
        InputError: If `path` is a directory or cannot be created.
    """
    path = parse_path(path)
    check_not_directory(path)
    with add_path_to_write_errors(path):
        if is_stream(path):
            with path.open("w", encoding="utf-8") as file:
                yield file
            return
        path = path.resolve()
        temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        create_file(temporary_path, mode_from=path)
        try:
            with temporary_path.open("w", encoding="utf-8") as file:
                yield file
                if durable:
                    sync_to_disk(file)
            if path.exists():
                temporary_path.chmod(stat.S_IMODE(path.stat().st_mode))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def create_once(path: Path, write: Callable[[Path], None]) -> None:
    """Atomically creates a cached file or directory, unless it exists.

    If several processes call this concurrently, one writes while the others wait for its result.

    Args:
        path: The file or directory to create.
        write: Creates the content at the temporary path that it receives. It should write files
            with `open_durable`.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path(path):
        if path.exists():
            return
        prefix = f"{path.name}.partial-"
        for stale_directory in path.parent.glob(f"{prefix}*"):  # Left by killed processes.
            shutil.rmtree(stale_directory)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            write(temporary_path)
            temporary_path.rename(path)


@contextlib.contextmanager
def open_durable(path: Path) -> Iterator[BinaryIO]:
    """Opens a binary file for writing, and syncs it to disk at the end of the block."""
    with add_path_to_write_errors(path), path.open("wb") as file:
        yield file
        sync_to_disk(file)


def sync_to_disk(file: BinaryIO | TextIO) -> None:
    """Flushes `file` and waits until its content is on disk."""
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def add_path_to_write_errors(path: PathArgument) -> Iterator[None]:
    """Sets `path` as the missing `filename` of a write's `OSError`, such as on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITE_ERRNOS and error.filename is None:
            error.filename = os.fspath(path)
        raise
