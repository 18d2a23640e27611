"""PaLM (Chowdhery et al., 2022), which has no public checkpoint."""

import dataclasses

from flax import nnx

from nlg_jax.layers.attention import SelfAttention
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.block_variants import ParallelBlock
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.mlp import MLP
from nlg_jax.layers.normalization import BiasFreeLayerNorm
from nlg_jax.layers.position_encoding import RotaryEmbedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.rope_scaling import create_rotary_embedding


class PalmConfig(ModelConfig):
    """Parallel layers, multi-query attention, SwiGLU, RoPE, tied embeddings and no biases.

    The architecture is that of section 2. As in section 5, matrices have fan-in initialization,
    embeddings are drawn from N(0, 1), and the logits are scaled by 1 / √`hidden_size`. Unlike in
    the paper, training adds no z-loss, and the default sizes are those of a small model.

    Attributes:
        max_position_embeddings: The context length.
        hidden_size: The size of the residual stream.
        intermediate_size: The size of the MLP's hidden layer. None means 4 · `hidden_size`.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of query heads, which share one key and one value head.
        head_dim: The size of a head. None means `hidden_size` // `num_attention_heads`.
        rope_theta: The RoPE base.
        dropout: The dropout rate on each sublayer's output.
    """

    name = "palm"

    _: dataclasses.KW_ONLY
    vocab_size: int = 8000
    max_position_embeddings: int = 2048
    hidden_size: int = 256
    intermediate_size: int | None = None
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    head_dim: int | None = None
    rope_theta: float = 10000.0
    dropout: float = 0.0

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "hidden_size", "intermediate_size", "head_dim")
        self.check_sizes("num_hidden_layers", "num_attention_heads")
        self.check_field("rope_theta", lambda theta: theta > 1, "above 1")
        self._create_rotary_embedding()  # Validates the size of a head.

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        intermediate_size = self.intermediate_size or 4 * self.hidden_size
        config = BlockConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=1,
            head_dim=self._get_head_dim(),
            intermediate_size=intermediate_size,
            activation="silu",
            gated_mlp=True,
            biased_projections=(),
            norm_class=BiasFreeLayerNorm,
            residual_dropout=self.dropout,
            input_stddev=self.hidden_size**-0.5,
            output_stddev=intermediate_size**-0.5,
        )
        attention_config = dataclasses.replace(config, output_stddev=config.query_size**-0.5)
        return CausalLM(
            token_embedding=init_embedding(rngs, self.vocab_size, self.hidden_size, stddev=1.0),
            head_scale=self.hidden_size**-0.5,
            relative_positions=self._create_rotary_embedding(),
            context_length=self.max_position_embeddings,
            blocks=[
                ParallelBlock(
                    config,
                    attention=SelfAttention(attention_config, rngs=rngs),
                    attention_norm=config.create_norm(),
                    feed_forward=MLP(config, rngs=rngs),
                    feed_forward_norm=None,
                )
                for _ in range(self.num_hidden_layers)
            ],
            final_norm=config.create_norm(),
        )

    def _get_head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _create_rotary_embedding(self) -> RotaryEmbedding:
        return create_rotary_embedding(
            self._get_head_dim(), self.rope_theta, {}, self.max_position_embeddings
        )
