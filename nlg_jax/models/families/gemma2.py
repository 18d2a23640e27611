"""Gemma 2 (Gemma Team, 2024), and the parts that Gemma 3 shares with it."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.layers.attention import SelfAttention
from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import BlockConfig, ProjectionKind
from nlg_jax.layers.block_variants import SandwichBlock
from nlg_jax.layers.normalization import ZeroCenteredRMSNorm
from nlg_jax.models.config import DECODER_ONLY_CONFIG
from nlg_jax.models.families.llama import (
    ATTENTION_PROJECTIONS,
    OUTPUT_NORM_WEIGHTS,
    SLIDING_ATTENTION,
    SlidingWindowConfig,
)
from nlg_jax.models.weight_mapping import WeightMapping


class GemmaBaseConfig(SlidingWindowConfig, abstract=True):
    """Llama with sandwich norms, GeGLU, scaled embeddings and a soft cap on the LM head.

    The fields and defaults are those of transformers, whose `hidden_activation` is `hidden_act`.
    """

    required_config: ClassVar[Mapping[str, Any]] = DECODER_ONLY_CONFIG | {
        "use_bidirectional_attention": False
    }

    _: dataclasses.KW_ONLY
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: int = 256
    attention_bias: bool = False
    final_logit_softcapping: float | None = None
    tie_word_embeddings: bool = True

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        # transformers ignores the `hidden_act` that some checkpoints also have.
        activation = config.get("hidden_activation", cls.hidden_act)
        return super().from_dict({**config, "hidden_act": activation})

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        config["hidden_activation"] = config.pop("hidden_act")
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if config.get(key) is not None:
                config[key] = float(config[key])  # transformers rejects an integer.
        return config

    def validate(self) -> None:
        self.check_positive("query_pre_attn_scalar", "final_logit_softcapping")
        super().validate()

    @abc.abstractmethod
    def _get_full_attention_interval(self) -> int:
        """Returns n, such that every n-th layer has full attention if `layer_types` is None."""

    def _is_sliding_layer(self, layer_index: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[layer_index] == SLIDING_ATTENTION
        return (layer_index + 1) % self._get_full_attention_interval() != 0

    def _get_sliding_window(self, layer_index: int) -> int | None:
        return self.sliding_window if self._is_sliding_layer(layer_index) else None

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ATTENTION_PROJECTIONS if self.attention_bias else ()

    def _get_causal_lm_options(self) -> dict[str, Any]:
        return {
            "embedding_scale": self.hidden_size**0.5,
            "head_soft_cap": self.final_logit_softcapping,
        }

    def _create_block_config(self, sliding_window: int | None = None) -> BlockConfig:
        return dataclasses.replace(
            super()._create_block_config(sliding_window),
            attention_scale=self.query_pre_attn_scalar**-0.5,
            norm_class=ZeroCenteredRMSNorm,
        )

    def _create_block(self, layer_index: int, rngs: nnx.Rngs) -> Block:
        config = self._create_block_config(self._get_sliding_window(layer_index))
        return SandwichBlock(
            config,
            attention=self._create_attention(config, rngs),
            attention_norm=config.create_norm(),
            attention_output_norm=config.create_norm(),
            feed_forward=self._create_feed_forward(config, layer_index, rngs),
            feed_forward_norm=config.create_norm(),
            feed_forward_output_norm=config.create_norm(),
        )

    def _get_block_weight_mapping(self) -> WeightMapping:
        return {
            **super()._get_block_weight_mapping(),
            **OUTPUT_NORM_WEIGHTS,
            "feed_forward_norm": "pre_feedforward_layernorm",
        }


class Gemma2Config(GemmaBaseConfig):
    """Soft-capped attention logits, and by default a sliding window in every other layer."""

    name = "gemma2"
    transformers_class = "Gemma2ForCausalLM"

    _: dataclasses.KW_ONLY
    vocab_size: int = 256000
    max_position_embeddings: int = 8192
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0

    def validate(self) -> None:
        super().validate()
        self.check_positive("attn_logit_softcapping")

    def _get_full_attention_interval(self) -> int:
        return 2

    def _create_attention(self, config: BlockConfig, rngs: nnx.Rngs) -> SelfAttention:
        return SelfAttention(config, soft_cap=self.attn_logit_softcapping, rngs=rngs)
