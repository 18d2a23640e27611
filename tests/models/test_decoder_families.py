"""Caching, gradients and tensor parallelism of the decoder-only families, and their parts."""

import functools

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

import nlg_jax as nlg
from nlg_jax.core.spec_parser import parse_spec
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.mixture_of_experts import MixtureOfExperts
from nlg_jax.models.attention_backend import resolve_attention_backend, with_attention_backend
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.params import create_abstract_model, get_params, replace_params
from nlg_jax.ops import platform
from nlg_jax.ops.attention import attention
from nlg_jax.ops.attention.inputs import AttentionMetadata, AttentionOptions, KeyValue
from nlg_jax.ops.forward import forward_batch
from nlg_jax.ops.grouped_matmul import grouped_matmul
from tests import model_fixtures, reference_decoders

# A model has a second layer only if that layer differs from the first.
HEADS = "hidden_size=8, num_attention_heads=2"
SIZES = f"{HEADS}, num_hidden_layers=1"
LLAMA = f"{SIZES}, intermediate_size=6, head_dim=4, num_key_value_heads=2"
TWO_LAYERS = f"{HEADS}, num_hidden_layers=2, intermediate_size=6, head_dim=4"
GEMMA = f"{TWO_LAYERS}, query_pre_attn_scalar=2, sliding_window=3"
SPECS = {
    "gpt_neox": f"gpt_neox({SIZES}, intermediate_size=6, rotary_pct=0.5)",
    "gpt_neo": "gpt_neo(hidden_size=8, num_layers=2, num_heads=2, window_size=3)",
    "opt": f"opt({SIZES}, ffn_dim=6, word_embed_proj_dim=4, do_layer_norm_before=False, "
    'activation_function="gelu")',  # Finite differences fail where ReLU has no derivative.
    "qwen3": f"qwen3({LLAMA})",
    "qwen3_moe": f"qwen3_moe({LLAMA}, moe_intermediate_size=6, num_experts=4, "
    "num_experts_per_tok=2, norm_topk_prob=True)",
    "gemma2": f"gemma2({GEMMA}, num_key_value_heads=2, attn_logit_softcapping=1.0, "
    "final_logit_softcapping=2.0)",
    "gemma3_text": f"gemma3_text({GEMMA}, num_key_value_heads=1, sliding_window_pattern=2)",
    "olmo2": f"olmo2({LLAMA})",
    "phi3": f"phi3({LLAMA}, partial_rotary_factor=0.5, sliding_window=3)",
    "smollm3": f"smollm3({TWO_LAYERS}, num_key_value_heads=2, no_rope_layer_interval=2)",
    "palm": f"palm({SIZES})",
}
PROMPTS = [[1, 7, 8, 4], [1]]
SEQUENCE_LENGTH = 8


def list_families(*fast_families):
    return [
        pytest.param(name, marks=() if name in fast_families else pytest.mark.slow)
        for name in SPECS
    ]


@functools.cache
def get_model(family):
    return model_fixtures.build_model(SPECS[family])


@jax.jit
def compute_gradient(model, batch):
    """Returns the gradient of the total log-probability, and the log-probabilities [B, T]."""

    def compute_total(model):
        log_probs = forward_batch(model, batch).log_prob(batch.targets) * (batch.segment_ids > 0)
        return log_probs.sum(), log_probs

    return jax.grad(compute_total, has_aux=True)(model)


def make_batch(sequences):
    return reference_decoders.make_packed_batch([[tokens] for tokens in sequences], SEQUENCE_LENGTH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "cpu") for family in SPECS), ("gemma2", "xla"), ("gemma3_text", "xla")],
)
def test_family_passes_check_model(family, backend):
    """Gemma has every option that reaches a backend. The sharded test runs all families on xla."""
    nlg.check_model(with_attention_backend(get_model(family), backend), tolerance=1e-4)


@pytest.mark.parametrize("family", list_families("qwen3_moe"))
def test_gradient_matches_finite_differences(family):
    model, batch = get_model(family), make_batch([[1, 7, 8, 4, 9, 3, 5, 2], [1, 6, 2]])
    gradient, _ = compute_gradient(model, batch)
    step_size = 1e-3
    for path, param_gradient in get_params(gradient).items():
        norm = np.linalg.norm(param_gradient)
        assert norm > 0, path
        totals = []
        for sign in (1, -1):
            params = jax.device_get(get_params(model))
            params[path] = params[path] + sign * step_size * np.asarray(param_gradient) / norm
            _, log_probs = compute_gradient(replace_params(model, jax.device_put(params)), batch)
            totals.append(np.sum(np.asarray(log_probs), dtype=np.float64))
        slope = (totals[0] - totals[1]) / (2 * step_size)
        assert slope == pytest.approx(norm, rel=0.02, abs=5e-3), path


@pytest.mark.multi_device
@pytest.mark.parametrize("family", list_families())
def test_tensor_parallel_decoding_matches_teacher_forcing(family, lm):
    model = get_model(family)
    sharded_lm = nlg.TextModel(with_attention_backend(model, "xla"), lm.tokenizer, 1, (), shards=2)
    for weight in jax.tree.leaves(sharded_lm.sharded_model):
        assert weight.ndim == 1 or weight.addressable_shards[0].data.size == weight.size / 2
    results = sharded_lm.generate(PROMPTS, "temperature(1.0)", max_new_tokens=4)
    sequences = [prompt + result.tokens for prompt, result in zip(PROMPTS, results, strict=True)]
    _, log_probs = jax.device_get(compute_gradient(model, make_batch(sequences)))
    expected = [
        row[len(prompt) - 1 :].sum() for row, prompt in zip(log_probs, PROMPTS, strict=True)
    ]
    np.testing.assert_allclose([result.log_prob for result in results], expected, atol=1e-4)


@pytest.mark.multi_device
def test_multi_query_model_needs_shards_that_divide_its_query_heads(lm):
    with pytest.raises(nlg.InputError, match=r"2 query heads.* shards=4"):
        nlg.TextModel(get_model("palm"), lm.tokenizer, 1, (), shards=4).generate(PROMPTS)


def test_palm_matches_numpy():
    model, tokens = get_model("palm"), [1, 7, 8, 4, 9, 3, 5, 2]
    params = model_fixtures.get_float64_params(model)
    assert not [path for path in params if "bias" in path or "head" in path]
    length = len(tokens) - 1
    rotations = np.exp(1j * np.arange(length)[:, None, None] * 10000.0 ** np.array([0, -0.5]))

    def normalize(hidden, gain):
        centered = hidden - hidden.mean(-1, keepdims=True)
        return gain * centered / np.sqrt(hidden.var(-1, keepdims=True) + 1e-5)

    hidden = params["token_embedding"][tokens[:-1]]
    inputs = normalize(hidden, params["blocks.0.attention_norm.weight"])
    heads = (inputs @ params["blocks.0.attention.query_key_value.weight"].T).reshape(-1, 4, 4)
    rotated = (heads[..., :2] + 1j * heads[..., 2:]) * rotations
    logits = np.einsum("thd,sd->hts", rotated[:, :2], rotated[:, 2].conj()).real / 2
    weights = scipy.special.softmax(np.where(np.tri(length), logits, -np.inf), -1)
    attended = np.einsum("hts,sd->thd", weights, heads[:, 3]).reshape(length, -1)
    gate, up = np.split(inputs @ params["blocks.0.feed_forward.expand.weight"].T, 2, -1)
    activations = gate * scipy.special.expit(gate) * up
    hidden = hidden + attended @ params["blocks.0.attention.output.weight"].T
    hidden = hidden + activations @ params["blocks.0.feed_forward.contract.weight"].T
    logits = normalize(hidden, params["final_norm.weight"]) @ params["token_embedding"].T / 8**0.5
    expected = scipy.special.log_softmax(logits, -1)[range(length), tokens[1:]]
    _, actual = jax.device_get(compute_gradient(model, make_batch([tokens, [1, 2]])))
    np.testing.assert_allclose(actual[0, :length], expected, atol=1e-4)


@pytest.mark.parametrize("num_tokens", [1, 256])
def test_flops_of_a_mixture_are_those_of_the_selected_experts(num_tokens):
    config = BlockConfig(
        hidden_size=64, num_heads=1, intermediate_size=512, input_stddev=1, output_stddev=1
    )
    layer = nnx.eval_shape(
        lambda: MixtureOfExperts(
            config, num_experts=32, top_k=2, renormalize=True, rngs=nnx.Rngs(0)
        )
    )
    inputs = np.ones((num_tokens, 64), np.float32)
    lowered = jax.jit(lambda layer, inputs: layer(inputs, None)).lower(layer, inputs)
    selected_flops = num_tokens * 2 * 2 * (2 * 64 * 512)  # All experts would take 16 times as many.
    assert selected_flops <= lowered.compile().cost_analysis()["flops"] < 4 * selected_flops


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("group_sizes", [(0, 1, 0, 1), (5, 0, 1, 7), (13, 0, 0, 0), (4, 4, 4, 1)])
def test_grouped_matmul_matches_numpy(group_sizes, is_cpu, monkeypatch):
    monkeypatch.setattr(platform, "is_cpu", lambda: is_cpu)
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(sum(group_sizes), 3)), rng.normal(size=(4, 3, 5))
    actual = jax.jit(lambda *args: grouped_matmul(*args))(rows, weights, np.array(group_sizes))
    expected = np.einsum("mi,mio->mo", rows, weights.repeat(group_sizes, axis=0))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_soft_capped_attention_matches_numpy(backend, is_cached):
    query, keys, values = np.random.default_rng(0).normal(size=(3, 1, 11, 2, 4)).astype("f4")
    query *= np.logspace(-3, 4, 11, dtype="f4")[:, None, None]  # From linear to saturated.
    metadata = AttentionMetadata(kv_lengths=np.array([11], np.int32) if is_cached else None)
    options = AttentionOptions(scale=0.5, soft_cap=5)
    attend = jax.jit(functools.partial(attention, options=options, backend=backend))
    actual = attend(query[:, None], KeyValue(keys, values), metadata)
    logits = 5 * np.tanh(np.einsum("bqhd,bshd->bhqs", np.float64(query), keys) * 0.5 / 5)
    expected = np.einsum("bhqs,bshd->bqhd", scipy.special.softmax(logits, -1), values)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-5)


def test_cudnn_is_used_only_without_an_attention_soft_cap(monkeypatch):
    monkeypatch.setattr(platform, "get_cuda_compute_capability", lambda: 9.0)
    capped, uncapped = (
        create_abstract_model(parse_spec(f"gemma2(num_hidden_layers=1, {option})", ModelConfig))
        for option in ("", "attn_logit_softcapping=None")
    )
    assert resolve_attention_backend("auto", uncapped, "bfloat16") == "cudnn"
    assert resolve_attention_backend("auto", capped, "bfloat16") != "cudnn"
    with pytest.raises(nlg.InputError, match=r"without a soft cap.* 50\.0\. Use 'xla' or 'auto'"):
        resolve_attention_backend("cudnn", capped, "bfloat16")


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("gpt_neox", {"rotary_pct": 0.01}, "even number of rotated features"),
        ("gpt_neox", {"rope_scaling": {"type": "dynamic"}}, "'dynamic' is not supported"),
        ("gpt_neo", {"attention_types": [[["global"], 3]]}, "attention_types.*all 24 layers"),
        ("gpt_neo", {"attention_layers": ["sparse"] * 24}, "attention_types must be"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("qwen3_moe", {"num_local_experts": 4}, "num_experts_per_tok must be from 1"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"attn_logit_softcapping": 0}, "attn_logit_softcapping must be above 0"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "sets attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters must"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
            "no scaling under the latter",
        ),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        (
            "phi3",
            {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1] * 48}},
            "short_factor of 48 numbers",
        ),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling must be"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers must be"),
    ],
)
def test_unsupported_config_value_raises(family, config, message):
    with pytest.raises(nlg.InputError, match=message):
        ModelConfig.registry[family].from_dict(config)
