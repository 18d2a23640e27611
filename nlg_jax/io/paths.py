"""Parses and validates the path arguments of commands and public functions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from nlg_jax.core.errors import InputError

PathArgument = str | os.PathLike[str]

# One slash is enough, because `Path("gs://bucket")` has already become "gs:/bucket". A scheme has
# at least two characters, which excludes Windows drive letters.
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def parse_path(path: PathArgument) -> Path:
    """Converts a user's path argument to a local path.

    Args:
        path: A string or a path-like object. It need not exist.

    Returns:
        The path, with a leading `~` expanded.

    Raises:
        InputError: If `path` is a URL, which `Path` would treat as local, or names an unknown
            home directory.
    """
    text = os.fspath(path)
    if _URL_SCHEME.match(text):
        raise InputError(
            f"{text} is a URL, and only local paths are supported. Mount the bucket (for example "
            "with gcsfuse or s3fs) and pass the path under the mount point."
        )
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(
            f"Cannot expand {text}: there is no such home directory. If the name itself starts "
            "with ~, pass its absolute path."
        ) from None


def require_regular_file(source: PathArgument) -> Path:
    """Like `parse_path`, for an input that is read more than once, and so cannot be a pipe.

    Raises:
        InputError: If `source` does not exist or is not a regular file.
    """
    path = parse_path(source)
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise InputError(f"Cannot read {source}: {problem}. Check the path.")
    return path


def is_stream(path: Path) -> bool:
    """Returns whether `path` is a pipe or a device, which cannot be replaced by a rename."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_not_directory(path: Path) -> None:
    """Raises `InputError` if the output path `path` is a directory."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Name a file to write.")


def check_no_overwrite(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raises `InputError` if an output is the same file as an input, even through a link."""
    existing_outputs = [path for path in output_paths if path.is_file()]
    for input_path in filter(Path.is_file, input_paths):
        for output_path in existing_outputs:
            if input_path.samefile(output_path):
                raise InputError(
                    f"Writing {output_path} would overwrite the prompts in {input_path}. "
                    "Choose another output path."
                )


def create_file(path: Path, *, mode_from: Path | None = None) -> None:
    """Creates an empty file and its parent directories, unless they exist.

    Args:
        path: The file to create.
        mode_from: The output that `path` is a temporary file for. If it exists, other users get no
            more access to `path` than they have to it.

    Raises:
        InputError: If the file cannot be created.
    """
    mode = 0o666
    if mode_from is not None and mode_from.is_file():
        mode &= mode_from.stat().st_mode | 0o600
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode)
    except OSError as error:
        raise InputError(
            f"Cannot write {mode_from or path}: {error.strerror}. Choose another path."
        ) from None
