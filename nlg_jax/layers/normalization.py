"""LayerNorm and RMSNorm, computed in float32 and returned in the input's dtype.

`nnx.LayerNorm` and `nnx.RMSNorm` are not used because they store the gain as `scale`, where our
checkpoints and those of transformers have `weight`. They also consume `params` keys, which would
change the initial weights that a seed gives to every later layer.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.layers.linear import init_zeros


class LayerNorm(nnx.Module):
    """Layer normalization (Ba et al., 2016) over the last axis."""

    use_bias = True

    def __init__(self, hidden_size: int, *, epsilon: float, axis_name: str = "embed") -> None:
        self.weight = nnx.Param(jnp.ones(hidden_size), axes=(axis_name,))
        self.bias = init_zeros(hidden_size, axis_name) if self.use_bias else None
        self.epsilon = epsilon

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Normalizes `inputs` [..., D]."""
        centered = inputs - inputs.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        variance = (centered**2).mean(axis=-1, keepdims=True)
        normalized = centered * jax.lax.rsqrt(variance + self.epsilon)
        scaled = normalized * self.weight[...]
        return (scaled if self.bias is None else scaled + self.bias[...]).astype(inputs.dtype)


class BiasFreeLayerNorm(LayerNorm):
    """A `LayerNorm` without a bias, as in PaLM."""

    use_bias = False


class RMSNorm(nnx.Module):
    """Root mean square normalization (Zhang and Sennrich, 2019, eq. 4) over the last axis."""

    def __init__(self, hidden_size: int, *, epsilon: float, axis_name: str = "embed") -> None:
        self.weight = nnx.Param(jnp.ones(hidden_size), axes=(axis_name,))
        self.epsilon = epsilon

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Normalizes `inputs` [..., D]."""
        mean_square = jnp.square(inputs.astype(jnp.float32)).mean(axis=-1, keepdims=True)
        normalized = inputs * jax.lax.rsqrt(mean_square + self.epsilon)
        return (normalized * self._get_gain()).astype(inputs.dtype)

    def _get_gain(self) -> jax.Array:
        return self.weight[...]


class ZeroCenteredRMSNorm(RMSNorm):
    """An `RMSNorm` whose gain is 1 + `weight`, as in Gemma."""

    def __init__(self, hidden_size: int, *, epsilon: float, axis_name: str = "embed") -> None:
        self.weight = init_zeros(hidden_size, axis_name)
        self.epsilon = epsilon

    def _get_gain(self) -> jax.Array:
        return 1 + self.weight[...].astype(jnp.float32)  # In bfloat16, the sum would be rounded.


Norm = LayerNorm | RMSNorm


def apply_norm(norm: Norm | None, inputs: jax.Array) -> jax.Array:
    """Normalizes `inputs` [..., D], or returns them unchanged if `norm` is None."""
    return inputs if norm is None else norm(inputs)
