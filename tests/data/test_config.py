"""Validation of `DataConfig`."""

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no training data"),
        ({"train": "tfds:a", "validation": "tfds:a"}, "tfds:a@validation"),
        ({"train": "a.csv", "running_text": True}, "plain text"),
        ({"train": "a.txt", "field": "ref"}, "no field 'ref'"),
    ],
)
def test_invalid_language_modeling_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        DataConfig(**options).validate()


def test_option_is_accepted_if_it_applies_to_either_split():
    DataConfig("a.txt", "b.csv", field="ref", running_text=True).validate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "summarization"}, "Did you mean 'summarisation'"),
        ({"source_field": "a"}, "set data.task"),
        ({"target_field": "a"}, "set data.task"),
        ({"delexicalise": "*"}, "set data.task"),
        ({"max_source_length": 9}, "set data.task"),
        ({"task": "e2e", "packing": True}, "data.packing is for language models"),
        ({"task": "e2e", "running_text": True}, "data.running_text is for language models"),
        ({"task": "e2e", "field": "mr"}, "data.source_field"),
        ({"task": "e2e", "max_target_length": -1}, "0 to disable truncation"),
        ({"task": "rnnlg", "target_field": "a"}, "no named fields"),
        ({"task": "amr", "delexicalise": "name"}, "no slots"),
        ({"task": "e2e", "delexicalise": "name,*"}, "alone"),
        ({"task": "e2e", "delexicalise": ","}, "commas between"),
    ],
)
def test_invalid_task_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        DataConfig("a.json", **options).validate()


def test_valid_task_options_are_accepted():
    config = DataConfig("a.csv", task="e2e", source_field="a", delexicalise="name, eat type,")
    config.validate()
    assert config.delexicalized_slots == ("name", "eat type")
