"""The mixture-of-experts models of Qwen3 (Yang et al., 2025)."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from flax import nnx

from nlg_jax.layers.attention import QueryKeyNorm, SelfAttention
from nlg_jax.layers.block import FeedForwardSublayer
from nlg_jax.layers.block_config import BlockConfig, ProjectionKind
from nlg_jax.layers.mixture_of_experts import MixtureOfExperts
from nlg_jax.models.families.llama import (
    ATTENTION_PROJECTIONS,
    QUERY_KEY_NORM_WEIGHTS,
    LlamaBaseConfig,
)
from nlg_jax.models.weight_mapping import TensorMapping, WeightMapping


class Qwen3MoeConfig(LlamaBaseConfig):
    """Qwen3 with experts in every `decoder_sparse_step`-th layer that is not in `mlp_only_layers`.

    The fields and defaults are those of transformers. Training adds no load-balancing loss.
    """

    name = "qwen3_moe"
    transformers_class = "Qwen3MoeForCausalLM"
    config_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    _: dataclasses.KW_ONLY
    vocab_size: int = 151936
    max_position_embeddings: int = 32768
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    moe_intermediate_size: int = 768
    num_experts: int = 128
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] | None = None

    def validate(self) -> None:
        super().validate()
        self.check_sizes("sliding_window", "moe_intermediate_size", "decoder_sparse_step")
        self.check_sizes("num_experts")
        self.check_field(
            "num_experts_per_tok",
            lambda count: 1 <= count <= self.num_experts,
            f"from 1 to num_experts={self.num_experts}",
        )

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ATTENTION_PROJECTIONS if self.attention_bias else ()

    def _get_sliding_window(self, layer_index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def _create_attention(self, config: BlockConfig, rngs: nnx.Rngs) -> SelfAttention:
        return SelfAttention(config, query_key_norm=QueryKeyNorm(config, per_head=True), rngs=rngs)

    def _create_feed_forward(
        self, config: BlockConfig, layer_index: int, rngs: nnx.Rngs
    ) -> FeedForwardSublayer:
        is_dense = layer_index in (self.mlp_only_layers or ())
        if is_dense or (layer_index + 1) % self.decoder_sparse_step:
            return super()._create_feed_forward(config, layer_index, rngs)
        return MixtureOfExperts(
            dataclasses.replace(config, intermediate_size=self.moe_intermediate_size),
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
            rngs=rngs,
        )

    def _get_block_weight_mapping(self) -> WeightMapping:
        def map_experts(*projections: str) -> TensorMapping:
            names = tuple(
                f"mlp.experts.{index}.{projection}.weight"
                for index in range(self.num_experts)
                for projection in projections
            )
            return TensorMapping(names, num_experts=self.num_experts)

        return {
            **super()._get_block_weight_mapping(),
            **QUERY_KEY_NORM_WEIGHTS,
            "feed_forward.router": "mlp.gate.weight",
            "feed_forward.expand_experts": map_experts("gate_proj", "up_proj"),
            "feed_forward.contract_experts": map_experts("down_proj"),
        }
