"""GPT-NeoX (Black et al., 2022), which is also the architecture of Pythia."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.layers.attention import SelfAttention
from nlg_jax.layers.block import Block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.block_variants import ParallelBlock
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.mlp import MLP
from nlg_jax.layers.position_encoding import RotaryEmbedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import DECODER_ONLY_CONFIG, ModelConfig
from nlg_jax.models.rope_scaling import (
    create_rotary_embedding,
    get_context_length,
    parse_rope_config,
)
from nlg_jax.models.weight_mapping import TensorMapping, WeightMapping, add_prefixes


class GPTNeoXConfig(ModelConfig):
    """Parallel residuals and partial RoPE. The fields and defaults are those of transformers."""

    name = "gpt_neox"
    transformers_class = "GPTNeoXForCausalLM"
    base_model_prefix = "gpt_neox."
    tensor_prefix_aliases: ClassVar[Mapping[str, str]] = {"lm_head.": "embed_out."}
    dropout_fields = ("attention_dropout", "hidden_dropout")
    unused_tensor_pattern = r".*(\.attention\.(masked_)?bias|rotary_emb\.inv_freq)"
    required_config = DECODER_ONLY_CONFIG

    _: dataclasses.KW_ONLY
    vocab_size: int = 50432
    max_position_embeddings: int = 2048
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_hidden_layers: int = 44
    num_attention_heads: int = 64
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 0.25
    rope_scaling: Mapping[str, Any] | None = None
    use_parallel_residual: bool = True
    attention_bias: bool = True
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        renamed = {
            "rope_theta": config.get("rotary_emb_base", cls.rotary_emb_base),
            "partial_rotary_factor": config.get("rotary_pct", cls.rotary_pct),
        }
        theta, scaling, rotary_factor = parse_rope_config({**config, **renamed})
        fields = {"rotary_emb_base": theta, "rope_scaling": scaling, "rotary_pct": rotary_factor}
        return super().from_dict({**config, **fields})

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "hidden_size", "intermediate_size")
        self.check_sizes("num_hidden_layers", "num_attention_heads")
        self.check_divisible("hidden_size", self.num_attention_heads)
        self.check_field("rotary_emb_base", lambda theta: theta > 1, "above 1")
        self.check_field("rotary_pct", lambda fraction: 0 < fraction <= 1, "above 0 and at most 1")
        self.check_activation("hidden_act")
        self._create_rotary_embedding()  # Validates rope_scaling.

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        config = BlockConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            intermediate_size=self.intermediate_size,
            activation=self.hidden_act,
            biased_projections=BlockConfig.biased_projections if self.attention_bias else ("mlp",),
            norm_epsilon=self.layer_norm_eps,
            residual_dropout=self.hidden_dropout,
            attention_dropout=self.attention_dropout,
            input_stddev=self.initializer_range,
            output_stddev=self.initializer_range,
        )
        block_class = ParallelBlock if self.use_parallel_residual else Block
        embedding_args = (self.vocab_size, self.hidden_size, self.initializer_range)
        tied = self.tie_word_embeddings
        return CausalLM(
            token_embedding=init_embedding(rngs, *embedding_args),
            separate_head=None if tied else init_embedding(rngs, *embedding_args),
            relative_positions=self._create_rotary_embedding(),
            context_length=get_context_length(
                self.max_position_embeddings, self.rope_scaling or {}
            ),
            blocks=[
                block_class(
                    config,
                    attention=SelfAttention(config, rngs=rngs),
                    attention_norm=config.create_norm(),
                    feed_forward=MLP(config, rngs=rngs),
                    feed_forward_norm=config.create_norm(),
                )
                for _ in range(self.num_hidden_layers)
            ],
            final_norm=config.create_norm(),
            embedding_dropout=self.hidden_dropout,
        )

    def get_weight_mapping(self) -> WeightMapping:
        block_weights: WeightMapping = {
            "attention_norm": "input_layernorm",
            "attention.query_key_value": TensorMapping(
                ("attention.query_key_value",), num_interleaved_heads=self.num_attention_heads
            ),
            "attention.output": "attention.dense",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward.expand": "mlp.dense_h_to_4h",
            "feed_forward.contract": "mlp.dense_4h_to_h",
        }
        return {
            "token_embedding": "gpt_neox.embed_in.weight",
            **add_prefixes("blocks.{}.", "gpt_neox.layers.{}.", block_weights),
            "final_norm": "gpt_neox.final_layer_norm",
            "separate_head": "embed_out.weight",
        }

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        return {"embed_out.weight": "gpt_neox.embed_in.weight"} if self.tie_word_embeddings else {}

    def _create_rotary_embedding(self) -> RotaryEmbedding:
        rotary_dim = int(self.hidden_size // self.num_attention_heads * self.rotary_pct)
        return create_rotary_embedding(
            rotary_dim, self.rotary_emb_base, self.rope_scaling or {}, self.max_position_embeddings
        )
