"""Qwen3 (Yang et al., 2025)."""

import dataclasses

from flax import nnx

from nlg_jax.layers.attention import QueryKeyNorm, SelfAttention
from nlg_jax.layers.block_config import BlockConfig, ProjectionKind
from nlg_jax.models.families.llama import ATTENTION_PROJECTIONS, QUERY_KEY_NORM_WEIGHTS, Qwen2Config
from nlg_jax.models.weight_mapping import WeightMapping


class Qwen3Config(Qwen2Config):
    """Qwen2 with a norm on each query and key head, and by default without biases."""

    name = "qwen3"
    transformers_class = "Qwen3ForCausalLM"

    _: dataclasses.KW_ONLY
    vocab_size: int = 151936
    max_position_embeddings: int = 32768
    intermediate_size: int = 22016
    head_dim: int | None = 128
    attention_bias: bool = False

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ATTENTION_PROJECTIONS if self.attention_bias else ()

    def _create_attention(self, config: BlockConfig, rngs: nnx.Rngs) -> SelfAttention:
        return SelfAttention(config, query_key_norm=QueryKeyNorm(config, per_head=True), rngs=rngs)

    def _get_block_weight_mapping(self) -> WeightMapping:
        return {**super()._get_block_weight_mapping(), **QUERY_KEY_NORM_WEIGHTS}
