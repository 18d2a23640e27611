"""Decoder-only blocks whose residual connections differ from those of `Block`."""

from typing import Any

import jax

from nlg_jax.layers.attention import CrossAttentionCache
from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.dropout import dropout, split_dropout_key
from nlg_jax.layers.normalization import Norm, apply_norm
from nlg_jax.layers.position_encoding import PositionEncoding


class ParallelBlock(Block):
    """Computes x + attention(norm(x)) + MLP(norm(x)) (Chowdhery et al., 2022, section 2).

    It takes the self-attention and MLP arguments of `Block`. GPT-NeoX has a norm for each sublayer.
    With `feed_forward_norm=None`, both sublayers share `attention_norm`, as in PaLM.
    """

    @jax.jit
    def __call__(
        self,
        hidden: jax.Array,
        context: Any,
        position_encoding: PositionEncoding,
        cross_attention_cache: CrossAttentionCache | None,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any, None]:
        """Applies both sublayers to `hidden` [B, W, T, D]. See `Block.__call__`."""
        assert cross_attention_cache is None
        attention_key, attention_residual_key, mlp_key, mlp_residual_key = split_dropout_key(key, 4)
        rate = self.config.residual_dropout

        inputs = apply_norm(self.attention_norm, hidden)
        outputs, context = self.attention(inputs, context, position_encoding, attention_key)
        update = dropout(outputs, rate, attention_residual_key)

        if self.feed_forward_norm is not None:
            inputs = self.feed_forward_norm(hidden)
        update += dropout(self.feed_forward(inputs, mlp_key), rate, mlp_residual_key)
        return hidden + update, context, None


class SandwichBlock(Block):
    """Computes x + output_norm(sublayer(norm(x))) for each sublayer (Ding et al., 2021).

    Gemma has all four norms. OLMo 2 passes None for `attention_norm` and `feed_forward_norm`.

    Args:
        config: Supplies `residual_dropout`.
        attention_output_norm: The norm of the attention's output.
        feed_forward_output_norm: The norm of the MLP's output.
        **sublayers: The self-attention and MLP arguments of `Block`.
    """

    def __init__(
        self,
        config: BlockConfig,
        *,
        attention_output_norm: Norm,
        feed_forward_output_norm: Norm,
        **sublayers: Any,
    ) -> None:
        super().__init__(config, **sublayers)
        self.attention_output_norm = attention_output_norm
        self.feed_forward_output_norm = feed_forward_output_norm

    @jax.jit
    def __call__(
        self,
        hidden: jax.Array,
        context: Any,
        position_encoding: PositionEncoding,
        cross_attention_cache: CrossAttentionCache | None,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any, None]:
        """Applies the sublayers in sequence to `hidden` [B, W, T, D]. See `Block.__call__`."""
        assert cross_attention_cache is None
        attention_key, attention_residual_key, mlp_key, mlp_residual_key = split_dropout_key(key, 4)
        rate = self.config.residual_dropout

        inputs = apply_norm(self.attention_norm, hidden)
        outputs, context = self.attention(inputs, context, position_encoding, attention_key)
        hidden += dropout(self.attention_output_norm(outputs), rate, attention_residual_key)

        outputs = self.feed_forward(apply_norm(self.feed_forward_norm, hidden), mlp_key)
        hidden += dropout(self.feed_forward_output_norm(outputs), rate, mlp_residual_key)
        return hidden, context, None
