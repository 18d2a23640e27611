"""OLMo 2 (OLMo Team, 2025)."""

import dataclasses

from flax import nnx

from nlg_jax.layers.attention import QueryKeyNorm, SelfAttention
from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import ProjectionKind
from nlg_jax.layers.block_variants import SandwichBlock
from nlg_jax.models.families.llama import (
    ATTENTION_PROJECTIONS,
    OUTPUT_NORM_WEIGHTS,
    QUERY_KEY_NORM_WEIGHTS,
    LlamaBaseConfig,
)
from nlg_jax.models.weight_mapping import WeightMapping


class Olmo2Config(LlamaBaseConfig):
    """Llama with norms on each sublayer's output instead of its input, and on queries and keys."""

    name = "olmo2"
    transformers_class = "Olmo2ForCausalLM"

    _: dataclasses.KW_ONLY
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ATTENTION_PROJECTIONS if self.attention_bias else ()

    def _create_block(self, layer_index: int, rngs: nnx.Rngs) -> Block:
        config = self._create_block_config()
        query_key_norm = QueryKeyNorm(config, per_head=False)
        return SandwichBlock(
            config,
            attention=SelfAttention(config, query_key_norm=query_key_norm, rngs=rngs),
            attention_norm=None,
            attention_output_norm=config.create_norm(),
            feed_forward=self._create_feed_forward(config, layer_index, rngs),
            feed_forward_norm=None,
            feed_forward_output_norm=config.create_norm(),
        )

    def _get_block_weight_mapping(self) -> WeightMapping:
        llama_weights = super()._get_block_weight_mapping()
        return {**llama_weights, **QUERY_KEY_NORM_WEIGHTS, **OUTPUT_NORM_WEIGHTS}
