"""Reads the text features of a prepared TFDS dataset, without TensorFlow or network access."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2, tf_feature_pb2

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import TFDS_PREFIX, DataConfig
from nlg_jax.data.records import Record
from nlg_jax.io.fields import find_fields
from nlg_jax.io.paths import parse_path

_ROWS_PER_READ = 256


class TfdsSource:
    """One split of a prepared TFDS dataset."""

    def __init__(self, source: str, config: DataConfig) -> None:
        """Reads the dataset's metadata.

        Args:
            source: `tfds:NAME[/CONFIG][:VERSION][@SPLIT]`. The default split is "train".
            config: Provides `tfds_dir` and `field`.

        Raises:
            InputError: If the dataset is not prepared in a random-access format, or has no such
                split.
        """
        self._source = source
        self._config = config
        name, _, split = source.removeprefix(TFDS_PREFIX).partition("@")
        self._split = split or "train"
        self._data_dir = str(parse_path(config.tfds_dir)) if config.tfds_dir else None
        self._info = _load_builder(name, self._data_dir).info
        try:
            self._shards = self._info.splits[self._split].file_instructions
        except KeyError, ValueError, AssertionError:
            raise InputError(
                f"{source} has no split {self._split!r}. Choose from: "
                f"{', '.join(self._info.splits)}, or a slice such as train[:90%]."
            ) from None

    def compute_digest(self) -> str:
        """Returns a SHA-256 hash of the shard files and the split's ranges, without decoding."""
        digest = hashlib.sha256()
        for shard in self._shards:
            with tfds.core.Path(shard.filename).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            digest.update(f"{shard.skip},{shard.take}".encode())
        return digest.hexdigest()

    def read_texts(self) -> Iterator[str]:
        """Streams the feature `config.field` of each row."""
        field = self._config.field
        return (record.get_text(field) for record in self.read_records(required=[field]))

    def read_records(
        self, *, required: Sequence[str], optional: Sequence[str] = ()
    ) -> Iterator[Record]:
        """Streams the rows, like `records.read_records` for a file.

        Args:
            required: The features that the dataset must have. A nested name is "outer/inner".
            optional: Further features to read if the dataset has them.

        Yields:
            One record per row. A feature with several values is a list.
        """
        if not self._shards:
            return
        rows = self._data_source
        feature_names = sorted(_parse_features(rows[0]))
        feature_indices = find_fields(feature_names, required, optional, self._source)
        for start in range(0, len(rows), _ROWS_PER_READ):
            row_indices = list(range(start, min(start + _ROWS_PER_READ, len(rows))))
            for row_index, row in zip(row_indices, rows.__getitems__(row_indices), strict=True):
                location = f"{self._source}, row {row_index}"
                features = _parse_features(row)
                fields = {
                    name: _decode_feature(features[feature_names[index]], name, location)
                    for name, index in feature_indices.items()
                }
                yield Record(fields, location)

    @functools.cached_property
    def _data_source(self) -> Any:
        """A sequence of serialized `tf.train.Example` protos, with batched `__getitems__`."""
        name, _, version = self._info.full_name.rpartition("/")
        return tfds.data_source(
            f"{name}:{version}",  # With a version, TFDS reads the files and runs no builder.
            split=self._split,
            data_dir=self._data_dir,
            download=False,
            # Decoding the unused features would be slow, and may need TensorFlow.
            deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES,
        )


def _parse_features(row: bytes) -> Mapping[str, tf_feature_pb2.Feature]:
    return tf_example_pb2.Example.FromString(row).features.feature


def _decode_feature(feature: tf_feature_pb2.Feature, name: str, location: str) -> Any:
    """Returns the list of a feature's values, or the value itself if there is exactly one."""
    try:
        values = [value.decode() for value in feature.bytes_list.value]
    except UnicodeDecodeError:
        raise InputError(f"{location}: {name!r} is not UTF-8 text. Name a text feature.") from None
    values += [*feature.int64_list.value, *feature.float_list.value]
    return values[0] if len(values) == 1 else values


def _load_builder(name: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    """Returns a read-only builder, which needs the prepared files but not the dataset's code."""
    prepare_hint = (
        f"Run tfds.builder({name!r}, data_dir={data_dir!r}, file_format='array_record')"
        ".download_and_prepare()"
    )
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError:
        raise InputError(
            f"No TFDS dataset {name!r} is prepared in {data_dir or 'the default directory'}. Check "
            f"the name and data.tfds_dir.\n{prepare_hint} to prepare it; if its builder needs "
            "TensorFlow for that, install nlg_jax[tfds-prepare]."
        ) from None
    except ValueError as error:
        raise InputError(
            f"Cannot open the TFDS dataset {name!r}: {str(error).splitlines()[0]}\n"
            "Write tfds:NAME[/CONFIG][:VERSION][@SPLIT]."
        ) from None
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"Only TensorFlow reads {builder.data_dir}.\n{prepare_hint} with a new data_dir."
        )
    return builder
