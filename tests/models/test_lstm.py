import jax
import numpy as np
import pytest
from flax import nnx

from nlg_jax.models.baselines.lstm import LSTMConfig
from nlg_jax.ops.forward import forward_batch
from tests import model_fixtures, reference_decoders

HIDDEN_SIZE = 6


@pytest.fixture(scope="module")
def model():
    """A two-layer LSTM with large parameters and nonzero biases."""
    model = LSTMConfig(vocab_size=11, features=HIDDEN_SIZE).build(nnx.Rngs(0))
    return jax.device_put(jax.tree.map(lambda param: 6 * np.asarray(param) + 0.05, model))


def compute_reference_logits(model, tokens):
    """Returns the logits [T, V] from the LSTM equations in float64."""
    params = model_fixtures.get_float64_params(model)
    inputs = params["token_embedding"][tokens]
    for layer in ("layers.0", "layers.1"):
        hidden = cell = np.zeros(HIDDEN_SIZE)
        outputs = []
        for step_input in inputs:
            gates = params[f"{layer}.input.weight"] @ step_input + params[f"{layer}.input.bias"]
            gates += params[f"{layer}.recurrent"] @ hidden
            input_gate, forget_gate, _, output_gate = np.split(1 / (1 + np.exp(-gates)), 4)
            cell_candidate = np.tanh(np.split(gates, 4)[2])
            cell = forget_gate * cell + input_gate * cell_candidate
            hidden = output_gate * np.tanh(cell)
            outputs.append(hidden)
        inputs = np.array(outputs)
    return inputs @ params["token_embedding"].T


def test_state_is_reset_at_each_packed_document(model):
    documents = [[1, 2, 3, 4], [5, 6, 7]]
    batch = reference_decoders.make_packed_batch([documents], 7)
    logits = jax.jit(lambda model, batch: forward_batch(model, batch).logits())(model, batch)
    expected = np.vstack([compute_reference_logits(model, document[:-1]) for document in documents])
    np.testing.assert_allclose(np.asarray(logits)[0, :5], expected, atol=1e-4)


def test_beam_search_matches_the_reference(model):
    decoded = reference_decoders.run_decoder(
        model, [[5, 6], [7, 8, 9, 10]], "beam(3, n_best=3)", max_new_tokens=6
    )
    log_prob_fn = reference_decoders.make_log_prob_fn(
        lambda tokens: compute_reference_logits(model, tokens)[-1]
    )
    hypotheses = reference_decoders.run_reference_beam_search(log_prob_fn, [5, 6], 3, 6)
    actual = [reference_decoders.get_token_lists(decoded, rank)[0] for rank in range(3)]
    assert actual == [tokens for _, tokens in hypotheses]
