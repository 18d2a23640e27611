"""The CNN that classifies text as real or generated (Kim, 2014; Yu et al., 2017, eq. 11-14)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.ops.precision import matmul

KERNEL_SIZES = (1, 2, 3, 4, 5)


class DiscriminatorInputs(NamedTuple):
    """A batch of real or generated sequences."""

    tokens: jax.Array  # Token ids [B, T], or distributions over the vocabulary [B, T, V].
    mask: jax.Array  # [B, T], false at padding.


class Discriminator(NamedTuple):
    """Convolutions of several kernel sizes, max pooling over time, a highway layer and a logit.

    The last row of each layer's matrix is its bias. The field names are checkpoint keys.

    Attributes:
        embedding: The token embeddings [V, D].
        filters: One kernel [size · D + 1, D] for each size in `KERNEL_SIZES`.
        highway: The gate and the transform [F + 1, 2F], where F is the number of pooled features.
        output: The output layer [F + 1, 1].
    """

    embedding: jax.Array
    filters: list[jax.Array]
    highway: jax.Array
    output: jax.Array

    @staticmethod
    def create(key: jax.Array, vocab_size: int, hidden_size: int) -> Discriminator:
        """Initializes the parameters.

        Args:
            key: The random key.
            vocab_size: V.
            hidden_size: D, the embedding size and the number of filters per kernel size.

        Returns:
            A discriminator whose logit is 0 for every input.
        """
        keys = iter(jax.random.split(key, len(KERNEL_SIZES) + 2))
        pooled_size = len(KERNEL_SIZES) * hidden_size

        def init_linear(in_features: int, out_features: int) -> jax.Array:
            kernel = jax.nn.initializers.lecun_normal()(next(keys), (in_features, out_features))
            return jnp.pad(kernel, ((0, 1), (0, 0)))

        return Discriminator(
            embedding=0.1 * jax.random.normal(next(keys), (vocab_size, hidden_size)),
            filters=[init_linear(size * hidden_size, hidden_size) for size in KERNEL_SIZES],
            highway=init_linear(pooled_size, 2 * pooled_size),
            output=jnp.zeros((pooled_size + 1, 1)),
        )

    def __call__(self, inputs: DiscriminatorInputs) -> jax.Array:
        """Returns the logit [B] that each sequence is real. Padding does not affect it."""
        mask = inputs.mask[..., None]
        if inputs.tokens.ndim == 2:
            embeddings = self.embedding[inputs.tokens]
        else:
            embeddings = matmul(inputs.tokens, self.embedding)
        length, max_kernel_size = mask.shape[1], max(KERNEL_SIZES)
        padded = jnp.pad(embeddings * mask, ((0, 0), (0, max_kernel_size - 1), (0, 0)))
        shifted = [padded[:, offset : offset + length] for offset in range(max_kernel_size)]
        feature_maps = [
            jax.nn.relu(_apply_linear(jnp.concatenate(shifted[:size], axis=-1), kernel))
            for size, kernel in zip(KERNEL_SIZES, self.filters, strict=True)
        ]
        pooled = jnp.max(jnp.concatenate(feature_maps, axis=-1) * mask, axis=1)
        gate, transformed = jnp.split(_apply_linear(pooled, self.highway), 2, axis=-1)
        features = pooled + jax.nn.sigmoid(gate) * (jax.nn.relu(transformed) - pooled)
        return _apply_linear(features, self.output)[:, 0]


def _apply_linear(inputs: jax.Array, kernel_and_bias: jax.Array) -> jax.Array:
    return matmul(inputs, kernel_and_bias[:-1]) + kernel_and_bias[-1]
