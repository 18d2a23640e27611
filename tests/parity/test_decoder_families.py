"""The decoder-only families against transformers, on tiny random and on published checkpoints."""

import dataclasses
import functools
import inspect
import json
import re
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import nlg_jax as nlg
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.params import create_abstract_model
from tests import checkpoint_fixtures
from tests.checkpoint_fixtures import END, PAD, START
from tests.parity import reference_models, test_config_keys
from tests.training import runs

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
TOKENS = np.random.default_rng(0).integers(256, size=48).tolist()  # Longer than every window.

COMMON = {"vocab_size": checkpoint_fixtures.VOCAB_SIZE, "max_position_embeddings": 256}
COMMON |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": PAD}
COMMON |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
NEOX = {"model_type": "gpt_neox", "intermediate_size": 24}
NEO = {"model_type": "gpt_neo", "num_layers": 2, "num_heads": 4, "window_size": 5}
OPT = {"model_type": "opt", "ffn_dim": 24}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 6}
MOE = QWEN3 | {"model_type": "qwen3_moe", "moe_intermediate_size": 12, "num_experts_per_tok": 3}
GEMMA = LLAMA | {"head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 5}
GEMMA2, GEMMA3 = GEMMA | {"model_type": "gemma2"}, GEMMA | {"model_type": "gemma3_text"}
OLMO2, PHI3, SMOLLM3 = (LLAMA | {"model_type": name} for name in ("olmo2", "phi3", "smollm3"))
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH_KEY: 64}
LONGROPE = {"short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 9.0, 30.0]}
SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8}
SIGLIP |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}

# The contents of config.json, with the keys that published checkpoints use.
FAMILIES = {
    "gpt_neox": NEOX | {"rotary_pct": 0.5, "rotary_emb_base": 50},
    "gpt_neo": NEO | {"attention_types": [[["global", "local"], 1]]},
    "opt": OPT,
    "qwen3": QWEN3 | {"rope_theta": 50, "tie_word_embeddings": True},
    "qwen3_moe": MOE | {"num_experts": 12, "norm_topk_prob": True},
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3
    | {"sliding_window_pattern": 2, "num_key_value_heads": 1, "rope_scaling": LINEAR}
    | {"rope_theta": 500, "rope_local_base_freq": 20},
    "olmo2": OLMO2,
    "phi3": PHI3 | {"sliding_window": 5},
    "smollm3": SMOLLM3 | {"no_rope_layer_interval": 2},
}
VARIANTS = FAMILIES | {
    "gpt_neox_sequential": NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
    | {"hidden_act": "gelu_fast", "layer_norm_eps": 0.1, "rotary_pct": 1.0, "rope_scaling": LINEAR},
    "gpt_neo_untied": NEO
    | {"attention_types": [[["global"], 2]], "attention_layers": ["local", "global"]}
    | {"intermediate_size": 24, "activation_function": "relu", "layer_norm_epsilon": 0.1}
    | {"tie_word_embeddings": False},
    "opt_350m": OPT | {"word_embed_proj_dim": 12, "do_layer_norm_before": False},
    "opt_without_biases": OPT
    | {"enable_bias": False, "_remove_final_layer_norm": True, "tie_word_embeddings": False}
    | {"activation_function": "gelu"},
    "qwen3_sliding": QWEN3
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    | {"attention_bias": True, "rope_scaling": YARN},
    "qwen3_moe_sparse_step": MOE
    | {"num_local_experts": 4, "decoder_sparse_step": 2, "attention_bias": True}
    | {"use_sliding_window": True, "sliding_window": 5},
    "qwen3_moe_mlp_only_layers": MOE | {"num_experts": 4, "mlp_only_layers": [1]},
    "gemma2_without_caps": GEMMA2
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}
    | {"layer_types": [FULL, SLIDING], "tie_word_embeddings": False}
    | {"hidden_activation": "silu", "hidden_act": "relu"},
    "gemma3_text_layer_types": GEMMA3
    | {"layer_types": [FULL, SLIDING], "final_logit_softcapping": 3.0, "hidden_act": "relu"},
    "gemma3_multimodal": {"model_type": "gemma3", "vision_config": SIGLIP, "mm_tokens_per_image": 4}
    | {"text_config": COMMON | FAMILIES["gemma3_text"]},
    "olmo2_biased": OLMO2
    | {"attention_bias": True, "tie_word_embeddings": True, "rope_theta": 50, "head_dim": 6},
    "phi3_longrope": PHI3
    | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE | {"type": "longrope"}}
    | {ORIGINAL_LENGTH_KEY: len(TOKENS), "tie_word_embeddings": True},
    "phi3_su": PHI3
    | {"head_dim": 8, "partial_rotary_factor": 0.75, ORIGINAL_LENGTH_KEY: 64}
    | {"rope_scaling": LONGROPE | {"type": "su", "attention_factor": 1.5}},
    "smollm3_sliding": SMOLLM3
    | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5}
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "smollm3_layer_types": SMOLLM3 | {"layer_types": [SLIDING, FULL], "sliding_window": 5},
}
# Keys that no dataclass field of ours has under the same name.
RENAMED_KEYS = {"rope_parameters", "hidden_activation", "attention_layers", ORIGINAL_LENGTH_KEY}
TRAINING_ONLY_KEYS = {"layerdrop", "output_router_logits", "router_aux_loss_coef"}


def load_reference(source):
    """Uses eager attention, because the default of transformers skips Gemma 2's soft cap."""
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return reference.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def save_variant(tmp_path_factory):
    """Returns a cached function that saves a random checkpoint, and returns its directory."""

    @functools.cache
    def save_checkpoint(name):
        directory = checkpoint_fixtures.write_tokenizer(tmp_path_factory.mktemp(name), "llama")
        config_text = json.dumps(COMMON | VARIANTS[name])
        (directory / "config.json").write_text(config_text)
        config = transformers.AutoConfig.from_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        torch.manual_seed(0)
        for tensor_name, weight in model.named_parameters():
            is_gain = re.search(r"(norm|ln_\w)\.weight", tensor_name) and "gemma" not in name
            weight.normal_(1.0 if is_gain else 0.0, 0.3)
        model.save_pretrained(directory)
        (directory / "config.json").replace(directory / "saved_config.json")
        (directory / "config.json").write_text(config_text)
        return directory

    return save_checkpoint


def compute_logits(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0].numpy()


def assert_same_model(actual, expected):
    """Compares the static settings, which are in the tree structure, and the weights."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_tokens_match(lm, reference, prompts, decoder, max_new_tokens):
    search = {"num_beams": 3, "early_stopping": "never"} if decoder == "beam(3)" else {}
    prompt_ids = [lm.encode_prompt(prompt) for prompt in prompts]
    expected = reference_models.generate(
        reference, prompt_ids, list(lm.end_tokens), max_new_tokens=max_new_tokens, **search
    )
    results = lm.generate(prompts, decoder, max_new_tokens=max_new_tokens)
    assert [result.tokens for result in results] == expected


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_before_and_after_export(save_variant, tmp_path, name, record_property):
    directory = save_variant(name)
    lm, reference = nlg.load(directory), load_reference(directory)
    error = reference_models.compute_max_logit_error(lm, reference, TOKENS)
    record_property("max_logit_error", float(error))
    assert error < 1e-4

    # transformers saves a config under newer keys, such as `rope_parameters`.
    saved_config = json.loads((directory / "saved_config.json").read_text())
    architecture = ModelConfig.registry[saved_config["model_type"]].from_dict(saved_config)
    assert jax.tree.structure(create_abstract_model(architecture)) == jax.tree.structure(lm.model)

    nlg.export(directory, tmp_path / "exported")
    exported_reference = load_reference(tmp_path / "exported")
    np.testing.assert_allclose(
        compute_logits(exported_reference, TOKENS), compute_logits(reference, TOKENS), atol=1e-5
    )
    assert_same_model(nlg.load(tmp_path / "exported").model, lm.model)
    if name != "gemma3_multimodal":
        tensor_names = load_file(tmp_path / "exported/model.safetensors").keys()
        assert tensor_names == load_file(directory / "model.safetensors").keys()


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("decoder", ["greedy", "beam(3)"])
@pytest.mark.parametrize("name", [*FAMILIES, "opt_350m"])
def test_tokens_match_on_prompts_of_unequal_length(save_variant, name, decoder):
    directory = save_variant(name)
    prompts = ["a", "A longer prompt", "1234567", "héllo", "zz"]
    assert_tokens_match(nlg.load(directory), load_reference(directory), prompts, decoder, 12)


def test_longrope_context_ends_where_transformers_switches_factors(save_variant):
    lm = nlg.load(save_variant("phi3_longrope"))
    assert lm.model.context_length == len(TOKENS)
    with pytest.raises(nlg.InputError, match=str(len(TOKENS))):
        lm.generate([[*TOKENS, 1]], max_new_tokens=1)


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_multimodal"])
def test_fine_tuned_model_loads_in_transformers(save_variant, tmp_path, name):
    corpus = runs.write_corpus(tmp_path / "a.txt")
    nlg.train(runs.make_config(corpus, steps=2, model=str(save_variant(name))), tmp_path / "run")
    nlg.export(tmp_path / "run", tmp_path / "exported")
    lm = nlg.load(tmp_path / "run")
    exported, original = load_reference(tmp_path / "exported"), load_reference(save_variant(name))
    assert reference_models.compute_max_logit_error(lm, exported, TOKENS) < 1e-4
    assert reference_models.compute_max_logit_error(lm, original, TOKENS) > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_every_config_key_is_classified_and_has_the_default_of_transformers(family):
    config_class = ModelConfig.registry[family]
    model_class = getattr(transformers, config_class.transformers_class)
    expected = model_class.config_class().to_dict()
    source = inspect.getsource(sys.modules[model_class.__module__])
    if family == "gemma3_text":  # The multimodal classes follow.
        source = source[: source.index("class Gemma3MultiModalProjector")]
        source = re.sub(r"class Gemma3PreTrainedModel.*?\nclass ", "", source, flags=re.DOTALL)
    keys = {field.name for field in dataclasses.fields(model_class.config_class)} | {*expected}
    keys |= {*re.findall(r'(?:config\.|attr\((?:self\.)?config, ")(\w+)', source)}
    classified = {*config_class.field_types, *config_class.config_aliases, *RENAMED_KEYS}
    classified |= {*config_class.required_config, "per_layer_config", *COMMON, *TRAINING_ONLY_KEYS}
    classified |= {*test_config_keys.IGNORED, *test_config_keys.HEAD_KEYS}
    if family == "gpt_neox":  # Attention ignores it, so only its default can run.
        classified.add("head_dim")
    assert {key for key in keys if key[0] != "_"} - classified == set()

    # Both are exported, so that the keys of transformers resolve to the same fields.
    actual_defaults = config_class.from_dict({}).to_dict()
    expected_defaults = config_class.from_dict(expected).to_dict()
    unset_keys = {key for key, value in actual_defaults.items() if value is None}
    unset_keys.add("layer_types")
    if not actual_defaults.get("use_sliding_window", True):
        unset_keys.add("sliding_window")
    for key in expected_defaults.keys() - unset_keys:
        assert actual_defaults[key] == expected_defaults[key], key


@pytest.mark.parametrize("source", ["EleutherAI/pythia-70m", "EleutherAI/pythia-160m"])
def test_pythia_matches_transformers_up_to_float32_rounding(source, prompts, record_property):
    """Pythia's float32 logits in transformers are themselves over 1e-3 from those in float64."""
    lm, reference = nlg.load(source), load_reference(source)
    for decoder in ("greedy", "beam(3)"):
        assert_tokens_match(lm, reference, prompts[:5], decoder, 8)

    tokens = (lm.encode(" ".join(prompts)) * 8)[:64]
    float32_logits = compute_logits(reference, tokens)
    reference.double().set_attn_implementation("sdpa")  # Eager attention has a float32 softmax.
    reference_error = np.abs(float32_logits - compute_logits(reference, tokens)).max()
    error = reference_models.compute_max_logit_error(lm, reference, tokens)
    record_property("max_logit_error", float(error))
    record_property("reference_max_logit_error", float(reference_error))
    assert error < 2 * reference_error < 0.05


def test_gpt_neo_matches_transformers(prompts, record_property):
    lm, reference = nlg.load("EleutherAI/gpt-neo-125m"), load_reference("EleutherAI/gpt-neo-125m")
    for decoder in ("greedy", "beam(3)"):
        assert_tokens_match(lm, reference, prompts[:5], decoder, 8)

    tokens = (lm.encode(" ".join(prompts)) * 8)[:272]
    assert len(tokens) > reference.config.window_size
    error = reference_models.compute_max_logit_error(lm, reference, tokens)
    record_property("max_logit_error", float(error))
    assert error < 1e-3
