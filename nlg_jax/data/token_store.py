"""An on-disk cache of tokenized documents, with random access in constant memory.

A store is a directory that is named after a hash of all settings that determine its content:

    corpus.json    The settings, the sizes of the other two files, and the writer's statistics.
    tokens.bin     int32: the concatenated documents.
    documents.bin  int64 pairs: the start and stop offset of each document in tokens.bin.
"""

import hashlib
import json
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from nlg_jax.core.errors import InputError
from nlg_jax.io.atomic_write import create_once, open_durable
from nlg_jax.io.paths import parse_path

TOKENS_FILE = "tokens.bin"
DOCUMENTS_FILE = "documents.bin"
METADATA_FILE = "corpus.json"
SPAN = struct.Struct("<qq")  # A start and a stop offset, in tokens.
_TOKEN_DTYPE = np.dtype("<i4")

# Concatenates the given arrays, appends them to a store as one document, and returns its length.
AppendDocumentFn = Callable[[Iterable[ArrayLike]], int]


class _Metadata(msgspec.Struct):
    """The keys of `METADATA_FILE` that are read back."""

    sizes: list[int]
    counts: dict[str, Any]


def get_or_create_store(
    cache_directory: Path,
    settings: dict[str, Any],
    write_documents: Callable[[AppendDocumentFn], dict[str, Any]],
) -> tuple[Path, dict[str, Any]]:
    """Finds the store for `settings`, and creates it atomically if it does not exist.

    Args:
        cache_directory: The parent directory, which several stores and processes may share.
        settings: The JSON-serializable cache key. The order of its keys affects the hash.
        write_documents: Called only on a cache miss. It appends every document, and returns
            JSON-serializable statistics.

    Returns:
        The store's directory, and the statistics that `write_documents` returned.

    Raises:
        InputError: If a file of the store is missing or truncated.
    """
    key = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:32]
    store_directory = parse_path(cache_directory).absolute() / key

    def write_store(directory: Path) -> None:
        directory.mkdir()
        with (
            open_durable(directory / TOKENS_FILE) as tokens_file,
            open_durable(directory / DOCUMENTS_FILE) as spans_file,
        ):
            token_count = 0

            def append_document(chunks: Iterable[ArrayLike]) -> int:
                nonlocal token_count
                start = token_count
                for chunk in chunks:
                    tokens = np.asarray(chunk, _TOKEN_DTYPE)
                    tokens_file.write(tokens.tobytes())
                    token_count += tokens.size
                spans_file.write(SPAN.pack(start, token_count))
                return token_count - start

            counts = write_documents(append_document)
        metadata = {"settings": settings, "sizes": _get_file_sizes(directory), "counts": counts}
        with open_durable(directory / METADATA_FILE) as file:
            file.write(json.dumps(metadata).encode())

    create_once(store_directory, write_store)
    try:
        content = json.loads((store_directory / METADATA_FILE).read_bytes())
        metadata = msgspec.convert(content, _Metadata)
        if metadata.sizes == _get_file_sizes(store_directory):
            return store_directory, metadata.counts
    except FileNotFoundError, ValueError:
        pass
    raise InputError(
        f"The tokenized data in {store_directory} is corrupt. Delete it and run again."
    )


def _get_file_sizes(directory: Path) -> list[int]:
    return [(directory / name).stat().st_size for name in (TOKENS_FILE, DOCUMENTS_FILE)]


class TokenSpanSource:
    """A random-access Grain data source whose elements are int32 slices of a token file."""

    def __init__(self, tokens_path: Path, spans_path: Path) -> None:
        """Opens both files.

        Args:
            tokens_path: A store's `TOKENS_FILE`.
            spans_path: A file with one `SPAN` per element. Spans may overlap.
        """
        self._paths = tokens_path, spans_path
        self._length = spans_path.stat().st_size // SPAN.size
        # Use pread and not mmap, whose pages would add the whole corpus to the resident memory.
        self._tokens_descriptor = self._open_descriptor(tokens_path)
        self._spans_descriptor = self._open_descriptor(spans_path)

    def _open_descriptor(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSpanSource, self._paths  # File descriptors are invalid in another process.

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < self._length:
            raise IndexError(index)
        start, stop = SPAN.unpack(os.pread(self._spans_descriptor, SPAN.size, index * SPAN.size))
        item_size = _TOKEN_DTYPE.itemsize
        data = os.pread(self._tokens_descriptor, (stop - start) * item_size, start * item_size)
        return np.frombuffer(data, _TOKEN_DTYPE)
