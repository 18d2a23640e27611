"""Loading a local checkpoint in the format of transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import nlg_jax as nlg
from nlg_jax.checkpoints.model_sources import open_model
from tests import reference_gpt2
from tests.vocabularies import update_json


def assert_same_weights(actual, expected):
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_array_equal(actual_leaf, expected_leaf)


def test_sharded_checkpoint_with_prefix_buffers_and_tied_head_loads(lm, tmp_path):
    weights = {
        f"transformer.{name}": value for name, value in reference_gpt2.create_weights().items()
    }
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    weights["transformer.h.0.attn.bias"] = np.ones((1, 1, 4, 4), np.float32)
    (reference_gpt2.write_gpt2(tmp_path) / "model.safetensors").unlink()
    files = {
        name: f"model-0000{index % 2 + 1}-of-00002.safetensors"
        for index, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_weights(nlg.load(tmp_path).model, lm.model)


def test_bfloat16_model_is_close_to_float32(lm, gpt2_directory, tmp_path):
    bfloat16_lm = nlg.load(gpt2_directory, dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in jax.tree.leaves(bfloat16_lm.model)} == {jnp.dtype("bfloat16")}
    [result] = bfloat16_lm.generate("Hi", "beam(2)", max_new_tokens=4)
    float32_log_prob = lm.score([result.tokens], prompts=["Hi"])[0].log_prob.sum()
    assert result.log_prob == pytest.approx(float32_log_prob, abs=0.3)

    weights = {
        name: value.astype(jnp.bfloat16) for name, value in reference_gpt2.create_weights().items()
    }
    reloaded_lm = nlg.load(reference_gpt2.write_gpt2(tmp_path, weights=weights), dtype="bfloat16")
    assert_same_weights(reloaded_lm.model, bfloat16_lm.model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_stored_dtype_is_that_of_most_weight_bytes(tmp_path, dtype):
    weights = {
        name: value.astype(np.float32 if "ln_" in name else jnp.dtype(dtype))
        for name, value in reference_gpt2.create_weights().items()
    }
    weights["h.0.attn.bias"] = np.ones((1, 1, 256, 256), np.float64)  # An unused causal mask.
    assert (
        open_model(str(reference_gpt2.write_gpt2(tmp_path, weights=weights))).stored_dtype == dtype
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("h.1.ln_2.bias", None, "transformer.h.1.ln_2.bias is missing"),
        ("h.2.ln_1.bias", np.zeros(16), "h.2.ln_1.bias is unexpected"),
        (
            "wpe.weight",
            np.zeros((9, 16)),
            r"wpe.weight has the shape \(9, 16\) instead of \(64, 16",
        ),
        ("lm_head.weight", np.zeros((257, 16)), "lm_head.weight differs from"),
    ],
)
def test_invalid_tensor_raises(tmp_path, name, value, message):
    weights = {
        key: array
        for key, array in (reference_gpt2.create_weights() | {name: value}).items()
        if array is not None
    }
    with pytest.raises(nlg.InputError, match=message):
        nlg.load(reference_gpt2.write_gpt2(tmp_path, weights=weights))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', which is not supported.*gpt2"),
        ({"activation_function": "mish"}, "activation_function must be one of"),
        ({"add_cross_attention": True}, "add_cross_attention must be False"),
        ({"eos_token_id": 999}, "must be ids below 257, not 999"),
    ],
)
def test_unsupported_config_raises(tmp_path, changes, message):
    with pytest.raises(nlg.InputError, match=message):
        nlg.load(reference_gpt2.write_gpt2(tmp_path, **changes))


@pytest.mark.parametrize(
    ("file", "missing_message", "truncated_message"),
    [
        ("config.json", "has no config.json", "not valid JSON"),
        ("tokenizer.json", "has no tokenizer.json", "Cannot read the tokenizer"),
        ("model.safetensors", "has no model.safetensors", "Download or copy it again"),
    ],
)
def test_missing_or_truncated_file_raises(tmp_path, file, missing_message, truncated_message):
    path = reference_gpt2.write_gpt2(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(nlg.InputError, match=truncated_message):
        nlg.load(tmp_path)
    path.unlink()
    with pytest.raises(nlg.InputError, match=missing_message):
        nlg.load(tmp_path)


def test_invalid_shard_index_raises(tmp_path):
    (reference_gpt2.write_gpt2(tmp_path) / "model.safetensors").unlink()
    update_json(tmp_path / "model.safetensors.index.json", weight_map=["model-1.safetensors"])
    with pytest.raises(nlg.InputError, match=r"index\.json is not valid.*weight_map"):
        nlg.load(tmp_path)


def test_shard_outside_the_checkpoint_raises(tmp_path):
    directory = reference_gpt2.write_gpt2(tmp_path / "model")
    (directory / "model.safetensors").rename(tmp_path / "a.safetensors")
    update_json(directory / "model.safetensors.index.json", weight_map={"a": "../a.safetensors"})
    with pytest.raises(nlg.InputError, match="outside its directory"):
        nlg.load(directory)


def test_unsupported_architecture_error_lists_only_pretrained_families(tmp_path):
    with pytest.raises(nlg.InputError, match=r"see docs/adding-a-family\.md") as error:
        nlg.load(reference_gpt2.write_gpt2(tmp_path, model_type="mamba"))
    families = set(str(error.value).partition("families are ")[2].partition(".")[0].split(", "))
    assert families >= {"bart", "bert", "gpt2", "llama", "marian", "t5"}
    assert families.isdisjoint({"bart_classifier", "kneser_ney", "lstm", "palm", "transformer_xl"})


def test_missing_model_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(nlg.InputError, match=r"is not a directory\. Pass"):
        nlg.load(tmp_path / "absent")
    with pytest.raises(nlg.InputError, match="'nobody/nothing' is not a directory, and the hub"):
        nlg.load("nobody/nothing")


def test_truncation_in_tokenizer_json_is_disabled(tmp_path):
    path = reference_gpt2.write_gpt2(tmp_path) / "tokenizer.json"
    truncation = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    update_json(path, truncation=truncation)
    assert nlg.load(tmp_path).encode("abcd") == [97, 98, 99, 100]


def test_start_token_comes_from_the_tokenizer_if_the_config_has_none(tmp_path):
    reference_gpt2.write_gpt2(tmp_path, bos_token_id=None, eos_token_id=10)
    settings = {"bos_token": "<|endoftext|>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    sequence = {"Sequence": {"id": "A", "type_id": 0}}
    start = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
    special_token = {"id": "<|endoftext|>", "ids": [256], "tokens": ["<|endoftext|>"]}
    document = json.loads((tmp_path / "tokenizer.json").read_text())
    document["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, sequence],
        "pair": [start, sequence, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|endoftext|>": special_token},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    metadata = open_model(str(tmp_path)).metadata
    assert (metadata.start_token, metadata.add_start_token) == (256, True)


def test_export_has_a_null_pad_token_if_the_model_has_none(gpt2_directory, tmp_path):
    nlg.export(gpt2_directory, tmp_path / "exported")
    assert json.loads((tmp_path / "exported" / "config.json").read_text())["pad_token_id"] is None
