"""Loading and export of the Llama, T5, BART and BERT families. `tests/parity` checks logits."""

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.models.params import get_params
from nlg_jax.text.tokenizer import SpecialTokenTemplate
from tests import checkpoint_fixtures
from tests.checkpoint_fixtures import END, ENGLISH, GERMAN, START
from tests.vocabularies import update_json


def assert_same_weights(actual_lm, expected_lm):
    actual, expected = jax.device_get((get_params(actual_lm.model), get_params(expected_lm.model)))
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("family", checkpoint_fixtures.FAMILIES)
def test_export_preserves_weights_and_metadata(tmp_path, family):
    directory = checkpoint_fixtures.write_checkpoint(tmp_path / "original", family, num_beams=3)
    nlg.export(directory, tmp_path / "exported")
    original = nlg.load(directory)
    exported = nlg.load(tmp_path / "exported")
    assert_same_weights(exported, original)
    for name in ("start_token", "end_tokens", "always_start"):
        assert getattr(exported, name) == getattr(original, name)
    assert exported.generation_config["num_beams"] == 3
    assert exported.tokenizer.special_token_template == original.tokenizer.special_token_template


@pytest.mark.parametrize(
    ("family", "replacements"),
    [
        ("bart", {"model.shared": "decoder.embed_tokens", "model.": ""}),
        ("bert", {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}),
    ],
)
def test_alternative_tensor_names_load(tmp_path, family, replacements):
    weights = checkpoint_fixtures.make_tensors(family)
    for old, new in replacements.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    renamed = checkpoint_fixtures.write_checkpoint(tmp_path / "a", family, weights=weights)
    original = checkpoint_fixtures.write_checkpoint(tmp_path / "b", family)
    assert_same_weights(nlg.load(renamed), nlg.load(original))


@pytest.mark.parametrize(
    ("config", "head_multiplier", "is_untied", "scale"),
    [
        ({}, 1, False, 0.25),
        ({"tie_word_embeddings": False}, 2, True, 1),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, 2, True, 1),
    ],
)
def test_t5_lm_head_tying_and_output_scale(tmp_path, config, head_multiplier, is_untied, scale):
    weights = checkpoint_fixtures.make_tensors("t5")
    weights["lm_head.weight"] = head_multiplier * weights["shared.weight"]
    decoder = nlg.load(
        checkpoint_fixtures.write_checkpoint(tmp_path, "t5", weights=weights, **config)
    ).model.decoder
    np.testing.assert_array_equal(decoder.lm_head.weight, weights["lm_head.weight"])
    assert (decoder.separate_head is not None, decoder.head_scale) == (is_untied, scale)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "model.layers.1.self_attn.k_proj.weight is missing"),
        (np.zeros((16, 16)), r"k_proj.weight has the shape \(16, 16\) instead of \(8, 16\)"),
        (np.zeros((8, 16), np.int8), "k_proj.weight is quantized"),
    ],
)
def test_invalid_tensor_of_fused_weight_raises(tmp_path, value, message):
    weights = checkpoint_fixtures.make_tensors("llama") | {
        "model.layers.1.self_attn.k_proj.weight": value
    }
    weights = {name: array for name, array in weights.items() if array is not None}
    with pytest.raises(nlg.InputError, match=message):
        nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "llama", weights=weights))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "'dynamic' is not supported.*llama3"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "needs a factor above 0"),
        ("qwen2", {"rope_scaling": {"mscale": 1}}, "mscale of the rotary type"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("llama", {"quantization_config": {"bits": 4}}, "is quantized"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "not supported.*ForMaskedLM"),
        ("bert", {"position_embedding_type": "relative_key"}, 'must be "absolute"'),
        ("llama", {"is_causal": False}, "sets is_causal to False"),
        ("mistral", {"layer_types": ["linear_attention"] * 2}, "layer_types must be"),
        ("t5", {"dense_act_fn": "mish"}, "dense_act_fn must be one of"),
        ("t5", {"nlg_jax_source_frame": [1, 2]}, r"not valid.*nlg_jax_source_frame\[0\]"),
        ("t5", {"nlg_jax_preprocessing": {"delexicalise": 1}}, "not valid.*delexicalise"),
        ("t5", {"eos_token_id": None}, "eos_token_id.*not None"),
    ],
)
def test_unsupported_config_value_raises(tmp_path, family, changes, message):
    path = checkpoint_fixtures.write_checkpoint(tmp_path, family) / "config.json"
    update_json(path, **changes)
    with pytest.raises(nlg.InputError, match=message):
        nlg.load(tmp_path)


@pytest.mark.parametrize(
    ("template", "source", "start_token", "forced_token"),
    [
        (SpecialTokenTemplate((ENGLISH,), (END,)), [GERMAN, 97, END], END, ENGLISH),
        (SpecialTokenTemplate((), (END, ENGLISH)), [97, END, GERMAN], ENGLISH, None),
    ],
)
def test_mbart_languages_are_preserved_by_export(
    tmp_path, template, source, start_token, forced_token
):
    directory = checkpoint_fixtures.write_checkpoint(tmp_path / "a", "mbart", template=template)
    name = f"{directory}@de_DE:en_XX"
    nlg.export(name, tmp_path / "b")
    for lm in nlg.load(name), nlg.load(tmp_path / "b"):
        assert lm.encode_sources("a").tokens.tolist() == [source]
        assert (lm.start_token, lm.model.forced_tokens.first) == (start_token, forced_token)
    with pytest.raises(nlg.InputError, match="fr_XX"):
        nlg.load(name.replace("de_DE", "fr_XX"))


@pytest.mark.parametrize(
    ("family", "changes", "equivalent"),
    [
        ("mistral", {"sliding_window": 2, "layer_types": ["full_attention"] * 2}, {}),
        ("t5", {"dense_act_fn": "silu"}, {"feed_forward_proj": "silu"}),
    ],
)
def test_overriding_config_key_takes_precedence(tmp_path, family, changes, equivalent):
    def compute_log_prob(name, **config):
        lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path / name, family, **config))
        return lm.score(["a long text"], prompts=["b"])[0].log_prob

    np.testing.assert_allclose(
        compute_log_prob("a", **changes), compute_log_prob("b", **equivalent), atol=1e-5
    )


def test_t5_forced_token_is_preserved_by_export(tmp_path):
    nlg.export(
        checkpoint_fixtures.write_checkpoint(tmp_path / "a", "t5", forced_bos_token_id=7),
        tmp_path / "b",
    )
    assert nlg.load(tmp_path / "b").model.forced_tokens.first == 7


def test_source_longer_than_context_requires_max_source_length(tmp_path, caplog):
    with pytest.raises(nlg.InputError, match=r"63 tokens.*max_source_length=62"):
        nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "bart")).generate("a" * 63)
    source = nlg.load(tmp_path, max_source_length=62).encode_sources(" " + "a" * 70)
    assert source.tokens.tolist() == [[START, 32, *[97] * 61, END]]
    assert "1 of 1 sources are truncated" in caplog.text
