"""Tests of the causal Transformer against a NumPy GPT-2."""

import functools

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.models.attention_backend import with_attention_backend
from nlg_jax.models.causal_lm import CausalLM
from tests import reference_decoders, reference_gpt2

TOKENS = [5, 200, 6, 0, 256, 17, 17, 3]


@pytest.fixture(scope="module")
def reference_outputs():
    """The hidden states and logits of `TOKENS`."""
    return reference_gpt2.forward(reference_gpt2.create_weights(), TOKENS)


def test_forward_matches_the_reference_and_isolates_packed_documents(lm, reference_outputs):
    @jax.jit
    def compute_outputs(model, tokens, positions, segment_ids):
        output = model.forward(tokens, positions, segment_ids)
        return output.hidden[0, :8], output.logits()[0, :11]

    hidden, logits = compute_outputs(
        lm.model,
        tokens=np.array([TOKENS + TOKENS[:3] + [0]]),
        positions=np.array([[*range(8), 0, 1, 2, 0]]),
        segment_ids=np.array([[1] * 8 + [2] * 3 + [0]]),
    )
    expected_hidden, expected_logits = reference_outputs
    np.testing.assert_allclose(hidden, expected_hidden, atol=1e-4)
    np.testing.assert_allclose(logits, np.vstack([expected_logits, expected_logits[:3]]), atol=1e-4)


def test_cached_decoding_matches_the_reference_at_every_position(lm, reference_outputs):
    _, expected_logits = reference_outputs
    prefill = jax.jit(functools.partial(CausalLM.prefill, width=1, capacity=6))
    predict = jax.jit(CausalLM.predict)
    step = jax.jit(CausalLM.step)
    state, _ = prefill(lm.model, nlg.Prompt(np.array([[*TOKENS[:2], 99]]), np.array([2])))
    for position in range(2, 8):
        logits = np.asarray(predict(lm.model, state))[0, 0]
        np.testing.assert_allclose(logits, expected_logits[position - 1], atol=1e-4)
        state = step(lm.model, state, np.array([[TOKENS[position]]]))


def test_gpt2_passes_check_model(lm):
    nlg.check_model(lm.model, tolerance=1e-5)


@pytest.mark.parametrize(
    ("batch_size", "decoder"),
    [
        pytest.param(1, "greedy", marks=pytest.mark.slow),
        (2, "beam(4, n_best=4)"),
        pytest.param(2, "contrastive_search(k=5)", marks=pytest.mark.slow),
    ],
)
def test_the_cpu_and_xla_backends_agree(lm, batch_size, decoder):
    prompts = [[1, 2, 3, 4] * 2, [9]][:batch_size]
    actual, expected = (
        reference_decoders.run_decoder(
            with_attention_backend(lm.model, backend), prompts, decoder, max_new_tokens=45
        )
        for backend in ("cpu", "xla")
    )
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.log_prob, expected.log_prob, rtol=1e-5)
