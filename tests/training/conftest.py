"""A corpus and a pretrained model that the training tests share."""

import pytest

from tests import reference_gpt2
from tests.training import runs


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return runs.write_corpus(tmp_path_factory.mktemp("corpus") / "train.txt")


@pytest.fixture(scope="session")
def one_layer_gpt2(tmp_path_factory):
    """The directory of a GPT-2 whose training step compiles faster than `gpt2_directory`'s."""
    return str(reference_gpt2.write_gpt2(tmp_path_factory.mktemp("one_layer_gpt2"), n_layer=1))
