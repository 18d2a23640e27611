"""Stacked bidirectional RNN encoders on padded batches, compared with PyTorch's layers."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from nlg_jax.layers.encoders import RecurrentEncoder
from nlg_jax.layers.rnn_cells import CELLS
from nlg_jax.models.params import get_params, replace_params

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.mark.parametrize("kind", CELLS)
def test_states_and_gradients_match(kind):
    torch.manual_seed(0)
    reference = getattr(torch.nn, kind.upper())(5, 4, 2, batch_first=True, bidirectional=True)
    weights, matrices = {}, {}
    for layer, direction in np.ndindex(2, 2):
        path = f"layers.{layer}.{direction}"
        suffix = f"l{layer}_reverse" if direction else f"l{layer}"
        matrices[f"{path}.input.weight"] = getattr(reference, f"weight_ih_{suffix}")
        matrices[f"{path}.recurrent"] = getattr(reference, f"weight_hh_{suffix}")
        input_bias = getattr(reference, f"bias_ih_{suffix}").detach()
        recurrent_bias = getattr(reference, f"bias_hh_{suffix}").detach()
        if kind == "gru":  # Only the bias inside the reset gate cannot be merged.
            weights[f"{path}.content_bias"] = recurrent_bias[8:]
            recurrent_bias = torch.cat([recurrent_bias[:8], torch.zeros(4)])
        weights[f"{path}.input.bias"] = input_bias + recurrent_bias
    encoder = RecurrentEncoder(
        CELLS[kind], 5, 8, num_layers=2, num_directions=2, dropout_rate=0, rngs=nnx.Rngs(0)
    )
    encoder = replace_params(
        encoder, {name: tensor.detach().numpy() for name, tensor in (weights | matrices).items()}
    )

    inputs = torch.randn(3, 6, 5)
    lengths = [6, 1, 4]
    mask = np.arange(6) < np.array(lengths)[:, None]
    rnn = torch.nn.utils.rnn
    packed, final_state = reference(
        rnn.pack_padded_sequence(inputs, lengths, True, enforce_sorted=False)
    )
    expected = rnn.pad_packed_sequence(packed, batch_first=True)[0]
    expected.sin().sum().backward()

    def compute_loss(encoder):
        encoded = encoder(inputs.numpy(), mask, None)
        return jax.numpy.sin(encoded.states).sum(where=mask[..., None]), encoded

    gradient, encoded = jax.jit(jax.grad(compute_loss, has_aux=True))(encoder)
    np.testing.assert_allclose(encoded.states[mask], expected.detach()[mask], atol=1e-5)
    summary = torch.cat(
        [*(final_state[0] if kind == "lstm" else final_state)[-2:]], dim=-1
    ).detach()
    np.testing.assert_allclose(encoded.summary, summary, atol=1e-5)
    for name, matrix in matrices.items():
        np.testing.assert_allclose(get_params(gradient)[name], matrix.grad, atol=1e-4)
