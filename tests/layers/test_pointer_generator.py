import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nlg_jax.layers.pointer_generator import CopyOutput

VOCAB_SIZE = 4
OOV_TOKEN = 4
IN_VOCAB_TOKEN = 1
EXTENDED_VOCAB = np.arange(6)[None]


def make_output(gate_logit, hidden_value=1.0):
    """Returns an output with a uniform P_vocab, and a source of three tokens and one pad token."""
    return CopyOutput(
        hidden_value * jnp.ones((1, 1, 2)),
        jnp.ones((VOCAB_SIZE, 2)),
        attention=jnp.array([[[0.2, 0.3, 0.5, 0]]]),
        gate=gate_logit * jnp.ones((1, 1)),
        source_tokens=jnp.array([[OOV_TOKEN, IN_VOCAB_TOKEN, OOV_TOKEN, 0]]),
        in_vocab_mask=jnp.asarray(EXTENDED_VOCAB < VOCAB_SIZE),
    )


def test_copy_probabilities_sum_over_occurrences_and_exclude_padding():
    @jax.jit
    def compute_log_probs(gate_logit):
        output = make_output(gate_logit)
        return (
            output.logits()[0, 0],
            output.log_prob_everywhere(EXTENDED_VOCAB)[0, 0],
            output.log_prob(np.array([[OOV_TOKEN]]))[0, 0],
            output.mean_log_prob()[0, 0],
        )

    dense, gathered, oov_log_prob, mean_log_prob = jax.device_get(compute_log_probs(0.0))
    expected = [0.125, 0.125 + 0.15, 0.125, 0.125, 0.35, 0]
    np.testing.assert_allclose(np.exp(dense), expected, atol=1e-6)
    np.testing.assert_allclose(np.exp(gathered), expected, atol=1e-6)
    assert np.exp(oov_log_prob) == pytest.approx(0.35)
    assert mean_log_prob == pytest.approx(np.log(expected[:VOCAB_SIZE]).mean())


def test_saturated_gate_gives_finite_losses_and_gradients():
    def compute_loss(gate_logit, hidden_value):
        output = make_output(gate_logit, hidden_value)
        return output.log_prob_everywhere(EXTENDED_VOCAB).sum() + output.mean_log_prob().sum()

    compute_loss_and_grads = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))
    for gate_logit in (-200.0, 200.0):
        loss, grads = compute_loss_and_grads(gate_logit, 1.0)
        assert np.isfinite([loss, *grads]).all(), gate_logit
