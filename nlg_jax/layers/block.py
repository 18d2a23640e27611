"""The Transformer block, which takes its attention, MLP and norms as arguments."""

from typing import Any, Protocol

import jax
from flax import nnx

from nlg_jax.layers.attention import CrossAttention, CrossAttentionCache, SelfAttention
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.dropout import dropout, split_dropout_key
from nlg_jax.layers.mlp import MLP
from nlg_jax.layers.normalization import Norm, apply_norm
from nlg_jax.layers.position_encoding import PositionEncoding


class AttentionSublayer(Protocol):
    """A module with the signature of `SelfAttention`. It defines the type of its context."""

    def __call__(
        self,
        inputs: jax.Array,
        context: Any,
        position_encoding: PositionEncoding,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any]: ...


class FeedForwardSublayer(Protocol):
    """A module with the signature of `MLP`."""

    def __call__(self, inputs: jax.Array, key: jax.Array | None) -> jax.Array: ...


class Block(nnx.Module):
    """Self-attention, optional cross-attention and an MLP, each with a residual connection.

    `create_block` assembles the standard sublayers. A family with other sublayers passes them here,
    and one with other residual connections overrides `__call__`, as in `block_variants`.

    Args:
        config: Supplies `pre_norm` and `residual_dropout`.
        attention: The self-attention sublayer.
        attention_norm: The norm of `attention`, or None.
        feed_forward: The MLP sublayer.
        feed_forward_norm: The norm of `feed_forward`, or None.
        cross_attention: The cross-attention sublayer of an encoder-decoder's decoder, or None.
        cross_attention_norm: The norm of `cross_attention`, or None.
    """

    def __init__(
        self,
        config: BlockConfig,
        *,
        attention: AttentionSublayer,
        attention_norm: Norm | None,
        feed_forward: FeedForwardSublayer,
        feed_forward_norm: Norm | None,
        cross_attention: CrossAttention | None = None,
        cross_attention_norm: Norm | None = None,
    ) -> None:
        self.config = config
        self.attention = attention
        self.attention_norm = attention_norm
        self.cross_attention = cross_attention
        self.cross_attention_norm = cross_attention_norm
        self.feed_forward = feed_forward
        self.feed_forward_norm = feed_forward_norm

    # With `jit`, blocks of the same structure are traced once. XLA inlines the calls.
    @jax.jit
    def __call__(
        self,
        hidden: jax.Array,
        context: Any,
        position_encoding: PositionEncoding,
        cross_attention_cache: CrossAttentionCache | None,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any, jax.Array | None]:
        """Applies the sublayers in sequence.

        Args:
            hidden: Hidden states [B, W, T, D].
            context: The context of the self-attention sublayer, usually an `AttentionContext`.
            position_encoding: The RoPE rotation or relative position bias, if any.
            cross_attention_cache: The source's keys and values, or None to skip cross-attention.
            key: A PRNG key for dropout, or None.

        Returns:
            The new hidden states [B, W, T, D], `context` extended with the new keys and values, and
            the cross-attention weights [B, W, T, S] or None.
        """
        (
            attention_key,
            attention_residual_key,
            mlp_residual_key,
            cross_attention_key,
            cross_attention_residual_key,
            mlp_key,
        ) = split_dropout_key(key, 6)

        inputs = self._normalize_input(hidden, self.attention_norm)
        outputs, context = self.attention(inputs, context, position_encoding, attention_key)
        hidden = self._add_residual(hidden, outputs, self.attention_norm, attention_residual_key)

        cross_attention_weights = None
        if cross_attention_cache is not None:
            assert self.cross_attention is not None and self.cross_attention_norm is not None
            inputs = self._normalize_input(hidden, self.cross_attention_norm)
            outputs, cross_attention_weights = self.cross_attention(
                inputs, cross_attention_cache, cross_attention_key
            )
            hidden = self._add_residual(
                hidden, outputs, self.cross_attention_norm, cross_attention_residual_key
            )

        inputs = self._normalize_input(hidden, self.feed_forward_norm)
        outputs = self.feed_forward(inputs, mlp_key)
        hidden = self._add_residual(hidden, outputs, self.feed_forward_norm, mlp_residual_key)
        return hidden, context, cross_attention_weights

    def _normalize_input(self, hidden: jax.Array, norm: Norm | None) -> jax.Array:
        return apply_norm(norm, hidden) if self.config.pre_norm else hidden

    def _add_residual(
        self, residual: jax.Array, outputs: jax.Array, norm: Norm | None, key: jax.Array | None
    ) -> jax.Array:
        hidden = residual + dropout(outputs, self.config.residual_dropout, key)
        return hidden if self.config.pre_norm else apply_norm(norm, hidden)


def create_block(
    config: BlockConfig, *, encoder_hidden_size: int | None = None, rngs: nnx.Rngs
) -> Block:
    """Creates a block with the standard `SelfAttention` and `MLP`.

    Args:
        config: The block's hyperparameters.
        encoder_hidden_size: The size of the encoder states, or None for no cross-attention.
        rngs: Supplies the `params` keys.

    Returns:
        The initialized block.
    """
    attention = SelfAttention(config, rngs=rngs)
    cross_attention = cross_attention_norm = None
    if encoder_hidden_size is not None:
        cross_attention = CrossAttention(config, encoder_hidden_size, rngs=rngs)
        cross_attention_norm = config.create_norm()
    return Block(
        config,
        attention=attention,
        attention_norm=config.create_norm(),
        cross_attention=cross_attention,
        cross_attention_norm=cross_attention_norm,
        feed_forward=MLP(config, rngs=rngs),
        feed_forward_norm=config.create_norm(),
    )
