import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.ops.forward import forward_batch
from tests import model_fixtures, reference_decoders, reference_gpt2
from tests.model_fixtures import VOCAB_SIZE, get_float64_params

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=14).tolist()
NUM_LAYERS = 2
NUM_HEADS = 2
HEAD_DIM = 4
HIDDEN_SIZE = NUM_HEADS * HEAD_DIM


@functools.cache
def get_model(segment_length, memory_length):
    """The parameters are the same for all segment and memory lengths."""
    return model_fixtures.build_model(
        f"transformer_xl(features={HIDDEN_SIZE}, layers={NUM_LAYERS}, heads={NUM_HEADS}, "
        f"segment={segment_length}, memory={memory_length})"
    )


@jax.jit
def compute_logits(model, batch):
    return forward_batch(model, batch).logits()[0]


def run_reference(params, tokens, segment_length, memory_length, frozen_memory=None):
    """Runs the paper's recurrence in float64, one segment, head, query and key at a time.

    Args:
        params: The parameters, by path.
        tokens: One document.
        segment_length: The number of tokens in a segment.
        memory_length: The number of earlier tokens that a segment attends to.
        frozen_memory: The second result of another run, to use as the memory. It is constant in
            `params`, which emulates the stop-gradient under finite differences.

    Returns:
        The logits [T, V], and the attention inputs [T, D] of each layer.
    """

    def apply_linear(inputs, path):
        return inputs @ params[f"{path}.weight"].T + params.get(f"{path}.bias", 0)

    def apply_norm(inputs, path):
        centered = inputs - inputs.mean(-1, keepdims=True)
        normalized = centered / np.sqrt(inputs.var(-1, keepdims=True) + 1e-5)
        return normalized * params[f"{path}.weight"] + params[f"{path}.bias"]

    def embed_distance(distance):
        angles = distance / 10000 ** (np.arange(0, HIDDEN_SIZE, 2) / HIDDEN_SIZE)
        return np.stack([np.sin(angles), np.cos(angles)], axis=1).ravel()

    def apply_attention(memory, segment, path):
        inputs = np.vstack([memory, segment])
        queries = apply_linear(inputs, f"{path}.query")
        keys, values = np.split(apply_linear(inputs, f"{path}.key_value"), 2, axis=1)
        outputs = np.zeros_like(queries)
        for query_index in range(len(memory), len(inputs)):
            content_query = queries[query_index] + params[f"{path}.content_bias"]
            position_query = queries[query_index] + params[f"{path}.position_bias"]
            position_keys = [
                apply_linear(embed_distance(query_index - key_index), f"{path}.distance")
                for key_index in range(query_index + 1)
            ]
            for head in np.split(np.arange(HIDDEN_SIZE), NUM_HEADS):
                logits = [
                    content_query[head] @ keys[key_index, head]
                    + position_query[head] @ position_key[head]
                    for key_index, position_key in enumerate(position_keys)
                ]
                weights = np.exp(np.array(logits) / np.sqrt(HEAD_DIM))
                weights /= weights.sum()
                outputs[query_index, head] = weights @ values[: query_index + 1, head]
        return apply_linear(outputs[len(memory) :], f"{path}.output")

    layer_inputs = [np.zeros((0, HIDDEN_SIZE))] * NUM_LAYERS
    logits = []
    for start in range(0, len(tokens), segment_length):
        hidden = params["token_embedding"][tokens[start : start + segment_length]]
        for layer in range(NUM_LAYERS):
            path = f"blocks.{layer}"
            segment = apply_norm(hidden, f"{path}.attention_norm")
            memory = (frozen_memory or layer_inputs)[layer][max(0, start - memory_length) : start]
            layer_inputs[layer] = np.vstack([layer_inputs[layer], segment])
            hidden = hidden + apply_attention(memory, segment, f"{path}.attention")
            mlp_inputs = apply_norm(hidden, f"{path}.feed_forward_norm")
            activations = np.maximum(apply_linear(mlp_inputs, f"{path}.feed_forward.expand"), 0)
            hidden = hidden + apply_linear(activations, f"{path}.feed_forward.contract")
        logits.append(apply_norm(hidden, "final_norm") @ params["token_embedding"].T)
    return np.vstack(logits), layer_inputs


@pytest.mark.parametrize(("segment_length", "memory_length"), [(3, 2), (2, 3), (4, 0)])
def test_each_packed_document_matches_the_reference(segment_length, memory_length):
    model = get_model(segment_length, memory_length)
    params = get_float64_params(model)
    documents = [TOKENS[:6], TOKENS]
    expected = [
        run_reference(params, document[:-1], segment_length, memory_length)[0]
        for document in documents
    ]
    logits = compute_logits(model, reference_decoders.make_packed_batch([documents], 19))
    np.testing.assert_allclose(np.asarray(logits)[:18], np.vstack(expected), atol=1e-4)


def test_unlimited_memory_equals_one_long_segment():
    batch = reference_decoders.make_packed_batch([[TOKENS]], 13)
    expected = np.asarray(compute_logits(get_model(13, 0), batch))
    np.testing.assert_allclose(compute_logits(get_model(3, 10**6), batch), expected, atol=1e-5)
    short_memory_logits, _ = run_reference(get_float64_params(get_model(3, 2)), TOKENS[:-1], 3, 2)
    assert np.abs(short_memory_logits - expected).max() > 0.01


def test_no_gradient_flows_through_the_memory():
    model = get_model(3, 2)
    params = get_float64_params(model)
    batch = reference_decoders.make_packed_batch([[TOKENS]], 13)
    rng = np.random.default_rng(1)
    cotangent = rng.normal(size=(13, VOCAB_SIZE))
    direction = {path: rng.normal(size=param.shape) for path, param in params.items()}

    def compute_finite_difference(frozen_memory):
        def compute_loss(step):
            moved = {path: params[path] + step * direction[path] for path in params}
            logits, _ = run_reference(moved, TOKENS[:-1], 3, 2, frozen_memory)
            return np.sum(cotangent * logits)

        return (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6

    grad_fn = jax.jit(jax.grad(lambda model: jnp.sum(cotangent * compute_logits(model, batch))))
    grads = get_float64_params(grad_fn(model))
    derivative = sum(np.sum(direction[path] * grad) for path, grad in grads.items())
    _, memory = run_reference(params, TOKENS[:-1], 3, 2)
    assert derivative == pytest.approx(compute_finite_difference(frozen_memory=memory), rel=1e-3)
    assert derivative != pytest.approx(compute_finite_difference(frozen_memory=None), rel=1e-2)


def test_beam_log_probs_match_the_reference_after_the_ring_buffer_wraps():
    model = get_model(3, 2)
    prompts = [TOKENS[:11], TOKENS[:2]]
    decoded = reference_decoders.run_decoder(
        model, prompts, "beam(2, length_penalty=0)", max_new_tokens=12
    )
    continuations = reference_decoders.get_token_lists(decoded)
    log_probs = np.asarray(decoded.log_prob)[:, 0]
    for prompt, continuation, log_prob in zip(prompts, continuations, log_probs, strict=True):
        logits, _ = run_reference(get_float64_params(model), prompt + continuation, 3, 2)
        step_log_probs = reference_gpt2.log_softmax(logits[len(prompt) - 1 : -1])
        assert log_prob == pytest.approx(step_log_probs[range(12), continuation].sum(), abs=1e-3)


def test_state_size_is_independent_of_the_number_of_new_tokens():
    prompt = nlg.Prompt(np.zeros((1, 4), np.int32), np.array([4], np.int32))

    def get_state_size(capacity):
        prefill = functools.partial(get_model(3, 2).prefill, width=1, capacity=capacity)
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(prefill, prompt)))

    assert get_state_size(10) == get_state_size(10**6)
