"""Each key that transformers reads for a family is supported, rejected or safely ignored.

A key that a later release of transformers adds fails `test_every_key_is_classified`.
"""

import dataclasses
import inspect
import json
import re
import sys

import numpy as np
import pytest
import torch
import transformers

import nlg_jax as nlg
from nlg_jax.decoding import generation_config
from nlg_jax.models.config import ModelConfig
from tests import checkpoint_fixtures
from tests.checkpoint_fixtures import END, MASK, PAD, START
from tests.parity import reference_models
from tests.vocabularies import update_json

pytestmark = pytest.mark.usefixtures("fast_compilation")

FULL, SLIDING = "full_attention", "sliding_attention"
TOKENS = {"vocab_size": checkpoint_fixtures.VOCAB_SIZE, "bos_token_id": START, "eos_token_id": END}
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 6}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA |= {"hidden_act": "gelu", "rms_norm_eps": 0.1, "tie_word_embeddings": True}
LLAMA |= {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
BART = {"d_model": 16, "max_position_embeddings": 64, "decoder_start_token_id": MASK}
BART |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
BART |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}
BART |= {"activation_function": "relu", "scale_embedding": True, "tie_word_embeddings": False}
BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "type_vocab_size": 3}
BERT |= {"num_attention_heads": 2, "max_position_embeddings": 64, "layer_norm_eps": 0.1}
BERT |= {"hidden_act": "silu", "pad_token_id": 3}
# The class, and a value other than the default for each key that is supported.
SUPPORTED = {
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 24}
        | {"activation_function": "relu", "layer_norm_epsilon": 0.1, "scale_attn_weights": False}
        | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "llama": ("LlamaForCausalLM", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": (
        "MistralForCausalLM",
        LLAMA | {"sliding_window": 3, "layer_types": [FULL, SLIDING]},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        LLAMA
        | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
        | {"layer_types": [SLIDING, FULL]},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 1, "num_decoder_layers": 2}
        | {"num_heads": 2, "layer_norm_epsilon": 0.1, "decoder_start_token_id": PAD}
        | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
        | {"feed_forward_proj": "gelu_new", "dense_act_fn": "silu", "is_gated_act": True}
        | {"tie_word_embeddings": True, "scale_decoder_outputs": False},
    ),
    "bart": ("BartForConditionalGeneration", BART),
    "mbart": ("MBartForConditionalGeneration", BART),
    "bert": ("BertForMaskedLM", BERT),
    "roberta": ("RobertaForMaskedLM", BERT),
}
# Also supported. The tests of classifiers and of forced tokens cover them.
HEAD_KEYS = {"model_type", "architectures", "id2label", "num_labels", "problem_type"}
HEAD_KEYS |= {"forced_eos_token_id"}
# These cannot change a logit outside training. Each has a non-default value if the reference can
# run with one.
IGNORED = {
    **{"transformers_version": "4.0.0", "dtype": "float32", "label2id": {"a": 0}},
    **{"use_cache": False, "chunk_size_feed_forward": 1, "pad_token_id": PAD},
    **{"output_hidden_states": True, "output_attentions": False, "return_dict": True},
    **{"pretraining_tp": 2, "reorder_and_upcast_attn": True, "gradient_checkpointing": False},
    **{"summary_type": "last", "summary_use_proj": False, "summary_activation": "tanh"},
    **{"summary_proj_to_labels": False, "embedding_size": 16, "is_decoder": True},
    **dict.fromkeys(("initializer_range", "initializer_factor", "init_std"), 0.5),
    **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop", "hidden_dropout"), 0.5),
    **dict.fromkeys(("summary_first_dropout", "summary_last_dropout", "classifier_dropout"), 0.5),
    **dict.fromkeys(("dropout", "dropout_rate", "attention_dropout", "activation_dropout"), 0.5),
    **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.5),
    **dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop"), 0.5),
}


def get_rejected_values(family):
    """Returns a value that must be rejected, for each key of `family` that has one."""
    is_encoder_decoder = family in ("t5", "bart", "mbart")
    is_encoder = family in ("bert", "roberta")
    rejected = {"is_causal": is_encoder, "is_encoder_decoder": not is_encoder_decoder}
    rejected["per_layer_config"] = {"0": {"intermediate_size": 8}}
    if is_encoder or family == "gpt2":
        rejected["add_cross_attention"] = True
    if is_encoder:
        rejected |= {"is_decoder": True, "tie_word_embeddings": False}
    return rejected


def list_config_keys(family):
    """Returns the fields of the config class, and the other keys that the model's code reads."""
    model_class = getattr(transformers, SUPPORTED[family][0])
    config_class = model_class.config_class
    keys = {field.name for field in dataclasses.fields(config_class)}
    keys |= {*config_class().to_dict(), *config_class.attribute_map}
    source = inspect.getsource(sys.modules[model_class.__module__])
    keys |= {*re.findall(r'(?:config\.|attr\((?:self\.)?config, ")(\w+)', source)}
    return {key for key in keys if key[0] != "_"}


def save_checkpoint(directory, family):
    """Saves a random model that transformers builds from a config.json with all accepted keys."""
    class_name, supported = SUPPORTED[family]
    ignored = {
        key: IGNORED[key]
        for key in list_config_keys(family) & IGNORED.keys() - {*get_rejected_values(family)}
    }
    config = {"model_type": family, "architectures": [class_name]} | ignored | TOKENS | supported
    update_json(
        checkpoint_fixtures.write_tokenizer(directory, "llama" if family == "gpt2" else family)
        / "config.json",
        **config,
    )
    torch.manual_seed(0)
    reference_config = transformers.AutoConfig.from_pretrained(directory)
    model = getattr(transformers, class_name)(reference_config).requires_grad_(False)
    for name, weight in model.state_dict().items():
        weight.normal_(float("norm.weight" in name.lower()), 0.3)
    if "bart" in family:  # Three different embeddings are rejected, but a separate head is not.
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_tokens.weight.copy_(model.model.shared.weight)
    model.save_pretrained(directory)
    (directory / "generation_config.json").unlink(missing_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def compute_checkpoint_error(directory):
    lm, reference = reference_models.load_with_reference(directory)
    tokens = np.random.default_rng(0).integers(4, 256, size=24).tolist()
    return reference_models.compute_max_logit_error(
        lm, reference, tokens, tokens[::-1] if lm.processor else None
    )


@pytest.mark.parametrize("family", SUPPORTED)
def test_every_key_is_classified(family):
    aliases = getattr(transformers, SUPPORTED[family][0]).config_class.attribute_map
    classified = {
        *TOKENS,
        *SUPPORTED[family][1],
        *HEAD_KEYS,
        *IGNORED,
        *get_rejected_values(family),
    }
    assert list_config_keys(family) - classified - {*aliases} == set()


@pytest.mark.parametrize("family", SUPPORTED)
def test_supported_keys_match_transformers_and_rejected_keys_raise(tmp_path, family):
    directory = save_checkpoint(tmp_path / "saved", family)
    assert compute_checkpoint_error(directory) < 2e-4
    nlg.export(directory, tmp_path / "exported")
    assert compute_checkpoint_error(tmp_path / "exported") < 2e-4

    config = json.loads((directory / "config.json").read_text())
    aliases = getattr(transformers, SUPPORTED[family][0]).config_class.attribute_map
    renamed = {key: value for key, value in config.items() if key not in aliases.values()}
    renamed |= {alias: config[key] for alias, key in aliases.items()}
    (directory / "config.json").write_text(json.dumps(renamed))
    assert not aliases or compute_checkpoint_error(directory) < 2e-4

    for key, value in get_rejected_values(family).items():
        (directory / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(nlg.InputError, match=key):
            nlg.load(directory)


@pytest.mark.parametrize("family", SUPPORTED)
def test_defaults_match_transformers(family):
    expected = getattr(transformers, SUPPORTED[family][0]).config_class().to_dict()
    actual = ModelConfig.registry[family].from_dict({}).to_dict()
    # generate reads the forced tokens from the file alone. T5's depth of None means num_layers.
    keys = actual.keys() & expected.keys() - {"architectures", "id2label", "forced_eos_token_id"}
    keys -= {"num_decoder_layers"}
    if not actual.get("use_sliding_window", True):
        keys.remove("sliding_window")
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}


@pytest.mark.parametrize("generation_settings", [None, {"forced_bos_token_id": 7}])
def test_forced_tokens_of_t5(tmp_path, generation_settings):
    checkpoint_fixtures.write_checkpoint(
        tmp_path, "t5", forced_bos_token_id=5, forced_eos_token_id=END
    )
    if generation_settings is not None:
        tokens = {"decoder_start_token_id": PAD, "eos_token_id": END}
        update_json(tmp_path / "generation_config.json", **generation_settings | tokens)
    lm, reference = reference_models.load_with_reference(tmp_path)
    [result] = lm.generate("ab", "checkpoint", max_new_tokens=4)
    expected = reference_models.generate(
        reference, [reference_models.encode_input(lm, "ab")], [END], max_new_tokens=4
    )
    assert [result.tokens] == expected


def test_every_generation_setting_is_classified():
    defaults = transformers.GenerationConfig._get_default_generation_params()
    keys = {*transformers.GenerationConfig().to_dict(), *defaults} - {"_from_model_config"}
    tokens = {f"{name}_token_id" for name in ("bos", "eos", "pad", "decoder_start")}
    classified = {
        *generation_config.DECODING_SETTINGS,
        *generation_config.IGNORED_SETTINGS,
    }
    assert keys - classified - tokens == {*generation_config.FORCED_TOKEN_SETTINGS}
    for conditional in (False, True):
        assert (
            repr(generation_config.build_checkpoint_decoder(defaults, conditional=conditional))
            == "greedy"
        )
