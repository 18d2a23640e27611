"""Reading documents from a prepared TFDS dataset."""

import os
import shutil
import subprocess
import sys

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig
from nlg_jax.data.sources import check_source, read_documents, source_digest
from tests.training import runs

TRAIN_TEXTS = [f"né {number}" for number in range(300)]

# Run as a script, so that the reader finds the prepared files and not the builder's code.
BUILDER_SCRIPT = """
import pathlib, sys
import numpy as np
import tensorflow_datasets as tfds

class Notes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name="plain"), tfds.core.BuilderConfig(name="upper")]

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "number": np.int32})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "validation")}

    def _generate_examples(self, split):
        lines = pathlib.Path(sys.argv[1], split).read_text(encoding="utf-8").splitlines()
        for number, line in enumerate(lines):
            text = line.upper() if self.builder_config.name == "upper" else line
            yield number, {"text": text, "number": number}

for config in "plain", "upper":
    Notes(config=config, data_dir=sys.argv[1], file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    (directory / "train").write_text("\n".join(TRAIN_TEXTS), encoding="utf-8")
    (directory / "validation").write_text("held out")
    (directory / "notes.py").write_text(BUILDER_SCRIPT)
    subprocess.run([sys.executable, directory / "notes.py", directory], check=True)
    return DataConfig(tfds_dir=str(directory))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tfds:notes", TRAIN_TEXTS),
        ("tfds:notes@validation", ["held out"]),
        ("tfds:notes/upper:1.0.0@validation", ["HELD OUT"]),
        ("tfds:notes@train[90%:]+validation", [*TRAIN_TEXTS[270:], "held out"]),
    ],
)
def test_config_version_and_split_select_the_rows(config, source, expected):
    assert list(read_documents(source, config)) == expected


def test_digest_depends_on_the_selected_rows(config):
    sources = ["notes/plain@train", "notes/upper", "notes@train[:9]", "notes@train[1:10]", "notes"]
    digests = [source_digest(f"tfds:{source}", config) for source in sources]
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


@pytest.mark.parametrize(
    ("source", "field", "message"),
    [
        ("tfds:lm1b", "text", r"(?s)No TFDS dataset 'lm1b'.*nlg_jax\[tfds-prepare\]"),
        ("tfds:notes/missing", "text", "No TFDS dataset"),
        ("tfds:", "text", "Write tfds:NAME"),
        ("tfds:notes@test", "text", "no split 'test'. Choose from: train, validation"),
        ("tfds:notes@train[", "text", "no split"),
        ("tfds:notes@train[:0]", "text", "empty"),
        ("tfds:notes", "body", "no field 'body'"),
        ("tfds:notes", "number", "row 0: 'number' must be a string"),
    ],
)
def test_invalid_name_split_or_field_is_rejected(config, source, field, message):
    with pytest.raises(InputError, match=message):
        check_source(source, DataConfig(field=field, tfds_dir=config.tfds_dir))


def test_file_format_that_needs_tensorflow_is_rejected(config, tmp_path):
    shutil.copytree(config.tfds_dir, tmp_path, dirs_exist_ok=True)
    info = tmp_path / "notes/plain/1.0.0/dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(InputError, match=r"(?s)Only TensorFlow.*file_format='array_record'"):
        check_source("tfds:notes", DataConfig(tfds_dir=str(tmp_path)))


@pytest.mark.slow
def test_tensorflow_is_not_imported_even_if_installed(config, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os._exit(3)")
    script = f"""
from nlg_jax.data.config import DataConfig
from nlg_jax.data.corpus import Corpus
from nlg_jax.data.pipeline import training_batches
from nlg_jax.data.sources import read_documents
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary

config = {config!r}
tokenizer = train_vocabulary(read_documents("tfds:notes", config), VocabularyConfig())
corpus = Corpus.prepare("tfds:notes", config, tokenizer, "corpus", start_token=1, end_token=2)
batch = next(iter(training_batches(corpus, config, batch_size=2, max_length=8, seed=0)))
print(corpus.documents, batch.inputs.shape)
"""
    python_path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "300 (2, 8)\n"), result.stderr


@pytest.mark.slow
def test_train_command_reads_tfds_without_importing_tensorflow(config, gpt2_directory, tmp_path):
    prelude = "import atexit, os, sys\n"
    prelude += "atexit.register(lambda: 'tensorflow' in sys.modules and os._exit(3))"
    overrides = {"data.tfds_dir": config.tfds_dir, "data.validation": "tfds:notes@validation"}
    runs.wait_for_command(
        runs.start_command(
            tmp_path, "tfds:notes", prelude=prelude, model=gpt2_directory, **overrides
        )
    )
    assert runs.read_log(tmp_path, "validation")[0]["tokens"] == len("held out") + 1
