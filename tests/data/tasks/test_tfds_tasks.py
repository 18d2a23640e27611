"""TFDS datasets give the same pairs and examples as the tasks' published files."""

import json
import subprocess
import sys

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig
from nlg_jax.data.tasks.reader import read_examples, read_pairs
from tests.data.tasks.samples import DIALOGUES, E2E, WEBNLG, write_file

ARTICLES = [{"article": "Rain fell.", "highlights": "Wet .\nCold .", "publisher": "x", "id": "f3"}]
DATASET_FILES = {
    "restaurants": ("e2e", "a.csv", E2E + "name[Solo],One slot.\n"),
    "bridges": ("webnlg", "a.xml", WEBNLG),
    "chats": ("summarisation", "chats.json", json.dumps(DIALOGUES)),
    "news": ("summarisation", "news.json", json.dumps(ARTICLES)),
}

# Builds datasets with the features of e2e_cleaned, web_nlg, samsum and cnn_dailymail from the
# local files.
BUILDER_SCRIPT = """
import csv, json
from xml.etree import ElementTree
import numpy as np
import tensorflow_datasets as tfds

TEXT = tfds.features.Text()
TABLE = tfds.features.Sequence(
    {"column_header": np.str_, "row_number": np.int16, "content": np.str_}
)

def make_cell(header, row, content):
    return {"column_header": header, "row_number": row, "content": content}

def generate_restaurants():
    for row in csv.DictReader(open("a.csv", encoding="utf-8")):
        slots = [slot[:-1].split("[") for slot in row["mr"].split(", ")]
        table = [make_cell(slot, 1, value) for slot, value in slots]
        yield {"input_text": {"table": table}, "target_text": row["ref"]}

def generate_bridges():
    for entry in ElementTree.parse("a.xml").iter("entry"):
        table = [
            make_cell(header, row, content)
            for row, triple in enumerate(entry.iter("mtriple"))
            for header, content in zip(["subject", "predicate", "object"], triple.text.split(" | "))
        ]
        for lex in entry.iter("lex"):
            yield {"input_text": {"table": table, "context": "Bridge"}, "target_text": lex.text}

DATASETS = {
    "restaurants": (
        {"input_text": {"table": TABLE}, "target_text": np.str_},
        generate_restaurants(),
    ),
    "bridges": (
        {"input_text": {"table": TABLE, "context": np.str_}, "target_text": np.str_},
        generate_bridges(),
    ),
    "chats": (dict.fromkeys(["dialogue", "summary", "id"], TEXT), json.load(open("chats.json"))),
    "news": (
        dict.fromkeys(["article", "highlights", "publisher", "id"], TEXT),
        json.load(open("news.json")),
    ),
}

class Local(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in DATASETS]

    def _info(self):
        features = tfds.features.FeaturesDict(DATASETS[self.builder_config.name][0])
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {"test": self._generate_examples()}

    def _generate_examples(self):
        yield from enumerate(DATASETS[self.builder_config.name][1])

for name in DATASETS:
    Local(config=name, data_dir=".", file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("tfds")
    for _, name, content in DATASET_FILES.values():
        write_file(data_directory, name, content)
    subprocess.run(
        [sys.executable, write_file(data_directory, "local.py", BUILDER_SCRIPT)],
        cwd=data_directory,
        check=True,
    )
    return data_directory


@pytest.mark.parametrize("dataset", DATASET_FILES)
def test_tfds_dataset_matches_its_source_file(data_directory, dataset):
    task, name, _ = DATASET_FILES[dataset]
    source, path = f"tfds:local/{dataset}@test", str(data_directory / name)
    config = DataConfig(task=task, tfds_dir=str(data_directory))
    pairs = list(read_pairs(source, config))
    assert [pair[:2] for pair in pairs] == [pair[:2] for pair in read_pairs(path, config)]
    assert pairs[0].location == f"{source}, row 0"
    assert read_examples(source, task, tfds_dir=str(data_directory)) == read_examples(path, task)


def test_source_field_selects_a_feature(data_directory):
    source, options = "tfds:local/news@test", {"tfds_dir": str(data_directory)}
    (example,) = read_examples(source, "parallel", source_field="publisher", **options)
    assert (example.prompt, example.references) == ("x", ())
    with pytest.raises(InputError, match=r"no field 'mr'\. Found 'article'"):
        read_examples(source, "e2e", **options)
