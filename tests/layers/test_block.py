import numpy as np
import pytest
from flax import nnx

from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.normalization import RMSNorm
from nlg_jax.layers.position_encoding import PositionEncoding


class ReversingAttention(nnx.Module):
    """Reverses the features, and counts its calls in the context."""

    def __call__(self, inputs, context, position_encoding, key):
        return inputs[..., ::-1], context + 1


class SquaringMLP(nnx.Module):
    def __call__(self, inputs, key):
        return inputs**2


def rms_normalize(inputs):
    return inputs / np.sqrt(np.mean(inputs**2))


@pytest.mark.parametrize("pre_norm", [True, False])
def test_block_applies_the_given_sublayers_with_residual_connections(pre_norm):
    config = BlockConfig(
        hidden_size=4,
        num_heads=1,
        intermediate_size=4,
        pre_norm=pre_norm,
        input_stddev=1,
        output_stddev=1,
    )
    block = Block(
        config,
        attention=ReversingAttention(),
        attention_norm=RMSNorm(4, epsilon=0),
        feed_forward=SquaringMLP(),
        feed_forward_norm=RMSNorm(4, epsilon=0),
    )
    inputs = np.float32([[[[1, -2, 3, 5]]]])
    outputs, context, cross_attention_weights = block(inputs, 0, PositionEncoding(), None, None)

    if pre_norm:
        hidden = inputs + rms_normalize(inputs)[..., ::-1]
        expected = hidden + rms_normalize(hidden) ** 2
    else:
        hidden = rms_normalize(inputs + inputs[..., ::-1])
        expected = rms_normalize(hidden + hidden**2)
    np.testing.assert_allclose(outputs, expected, rtol=1e-5)
    assert int(context) == 1
    assert cross_attention_weights is None
