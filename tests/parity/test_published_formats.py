"""The conversion of pickled checkpoints, and weight files with other names."""

import json
import shlex

import pytest
import torch
import transformers

import nlg_jax as nlg
from tests import marian_fixtures
from tests.checkpoints.test_families import assert_same_weights
from tests.parity import reference_models
from tests.vocabularies import TEXTS, update_json, write_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")


def write_gpt2(directory):
    """Has the tokenizer of OPT: only vocabulary files, and a BOS token from the settings."""
    sizes = {"vocab_size": 270, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(bos_token_id=2, eos_token_id=2, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    return write_vocabulary(directory, "vocab.json", "gpt2", add_bos_token=True, bos_token="</s>")


def write_marian(directory):
    """Has the generation settings in config.json, as the older OPUS-MT checkpoints do."""
    marian_fixtures.write_checkpoint(directory)
    (directory / "generation_config.json").unlink()
    update_json(directory / "config.json", **marian_fixtures.GENERATION_CONFIG)
    return directory


@pytest.mark.parametrize("write_checkpoint", [write_gpt2, write_marian])
def test_command_in_the_error_converts_a_pickled_checkpoint(
    tmp_path, monkeypatch, write_checkpoint
):
    directory = write_checkpoint(tmp_path / "it's a model")
    expected, reference = reference_models.load_with_reference(directory)
    torch.save(reference.state_dict(), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(nlg.InputError, match="then load it's a model-safetensors:") as error:
        nlg.load(directory)

    program, flag, script = shlex.split(str(error.value).splitlines()[-1])
    assert (program, flag) == ("python", "-c")
    monkeypatch.chdir(tmp_path)
    exec(script, {})  # A subprocess would spend several seconds on importing transformers.
    converted = nlg.load("it's a model-safetensors")
    assert_same_weights(converted, expected)
    for text in TEXTS[:4]:
        actual_ids = reference_models.encode_input(converted, text)
        assert actual_ids == reference_models.encode_input(expected, text)
    if expected.processor:
        assert converted.model.forced_tokens == expected.model.forced_tokens
        assert converted.generation_config["num_beams"] == 4


def test_shards_under_a_declared_index_name_load_in_both_libraries(tmp_path):
    expected, reference = reference_models.load_with_reference(write_gpt2(tmp_path / "single"))
    directory = write_gpt2(tmp_path / "sharded")
    (directory / "model.safetensors").unlink()
    reference.save_pretrained(directory, max_shard_size="2KB")
    index_file = directory / "model.safetensors.index.json"
    assert len({*json.loads(index_file.read_text())["weight_map"].values()}) > 1
    index_file.rename(directory / "weights.safetensors.index.json")
    update_json(directory / "config.json", transformers_weights="weights.safetensors.index.json")
    actual, sharded_reference = reference_models.load_with_reference(directory)
    assert_same_weights(actual, expected)
    torch.testing.assert_close(sharded_reference.state_dict(), reference.state_dict())
