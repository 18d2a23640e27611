"""Llama (Touvron et al., 2023), Mistral and Qwen2, which differ in biases and sliding windows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.core.errors import InputError
from nlg_jax.layers.attention import SelfAttention
from nlg_jax.layers.block import Block, FeedForwardSublayer
from nlg_jax.layers.block_config import BlockConfig, ProjectionKind
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.mlp import MLP
from nlg_jax.layers.normalization import RMSNorm
from nlg_jax.layers.position_encoding import LayerPositionEncoders, RotaryEmbedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import DECODER_ONLY_CONFIG, ModelConfig
from nlg_jax.models.rope_scaling import (
    create_rotary_embedding,
    get_context_length,
    parse_rope_config,
)
from nlg_jax.models.weight_mapping import TensorMapping, WeightMapping, add_prefixes

# The values of `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
# The projections to which `attention_bias` applies.
ATTENTION_PROJECTIONS: tuple[ProjectionKind, ...] = ("query_key_value", "attention_output")
# The tensor names of the parts that some families add to a block.
QUERY_KEY_NORM_WEIGHTS: WeightMapping = {
    "attention.query_key_norm.query": "self_attn.q_norm",
    "attention.query_key_norm.key": "self_attn.k_norm",
}
OUTPUT_NORM_WEIGHTS: WeightMapping = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}


class LlamaBaseConfig(ModelConfig, abstract=True):
    """The base of the families with RMSNorm, RoPE, grouped-query attention and a gated MLP.

    The fields are those of transformers' `LlamaConfig`. The defaults are Llama 1 7B. A family
    overrides the `_create_*` and `_get_*` methods of the parts in which it differs.
    """

    dropout_fields: ClassVar[tuple[str, ...]] = ("attention_dropout",)
    base_model_prefix = "model."
    unused_tensor_pattern = r".*rotary_emb\.inv_freq"
    required_config: ClassVar[Mapping[str, Any]] = DECODER_ONLY_CONFIG

    _: dataclasses.KW_ONLY
    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        theta, scaling, rotary_factor = parse_rope_config(config)
        rope_fields = {"rope_theta": theta or cls.rope_theta, "rope_scaling": scaling}
        if "partial_rotary_factor" in cls.field_types:
            rope_fields["partial_rotary_factor"] = 1.0 if rotary_factor is None else rotary_factor
        elif rotary_factor not in (None, 1):
            raise InputError(f"{cls.name}: partial_rotary_factor must be 1, not {rotary_factor!r}.")
        return super().from_dict({**config, **rope_fields})

    def to_dict(self) -> dict[str, Any]:
        # Store the resolved values, because each transformers class has its own default for them.
        block_config = self._create_block_config()
        return super().to_dict() | {
            "head_dim": block_config.head_dim,
            "num_key_value_heads": block_config.num_kv_heads,
        }

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "hidden_size", "intermediate_size", "head_dim")
        self.check_sizes("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        self.check_divisible("num_attention_heads", self.num_key_value_heads or 1, "KV heads")
        self.check_field("rope_theta", lambda theta: theta > 1, "above 1")
        self.check_activation("hidden_act")
        head_dim = self._create_block_config().head_dim
        if head_dim == 0 or head_dim % 2:
            raise InputError(
                f"{self.name}: RoPE requires a positive, even head_dim, not {head_dim}."
            )
        self._create_rotary_embedding()  # Validates rope_scaling.

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        embedding_args = (self.vocab_size, self.hidden_size, self.initializer_range)
        tied = self.tie_word_embeddings
        return CausalLM(
            token_embedding=init_embedding(rngs, *embedding_args),
            separate_head=None if tied else init_embedding(rngs, *embedding_args),
            relative_positions=self._create_position_encoders(),
            context_length=get_context_length(
                self.max_position_embeddings, self.rope_scaling or {}
            ),
            blocks=[self._create_block(index, rngs) for index in range(self.num_hidden_layers)],
            final_norm=self._create_block_config().create_norm(),
            **self._get_causal_lm_options(),
        )

    def get_weight_mapping(self) -> WeightMapping:
        return {
            "token_embedding": "model.embed_tokens.weight",
            **add_prefixes("blocks.{}.", "model.layers.{}.", self._get_block_weight_mapping()),
            "final_norm": "model.norm",
            "separate_head": "lm_head.weight",
        }

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.tie_word_embeddings else {}

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ()

    def _get_sliding_window(self, layer_index: int) -> int | None:
        return None

    def _get_causal_lm_options(self) -> dict[str, Any]:
        return {}

    def _get_rotary_dim(self) -> int:
        return self._create_block_config().head_dim

    def _create_rotary_embedding(self) -> RotaryEmbedding:
        scaling = self.rope_scaling or {}
        return create_rotary_embedding(
            self._get_rotary_dim(), self.rope_theta, scaling, self.max_position_embeddings
        )

    def _create_position_encoders(self) -> RotaryEmbedding | LayerPositionEncoders:
        return self._create_rotary_embedding()

    def _create_block_config(self, sliding_window: int | None = None) -> BlockConfig:
        return BlockConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or 0,
            head_dim=self.head_dim or 0,
            sliding_window=sliding_window,
            intermediate_size=self.intermediate_size,
            activation=self.hidden_act,
            gated_mlp=True,
            biased_projections=self._get_biased_projections(),
            norm_class=RMSNorm,
            norm_epsilon=self.rms_norm_eps,
            attention_dropout=self.attention_dropout,
            input_stddev=self.initializer_range,
            output_stddev=self.initializer_range,
        )

    def _create_block(self, layer_index: int, rngs: nnx.Rngs) -> Block:
        config = self._create_block_config(self._get_sliding_window(layer_index))
        return Block(
            config,
            attention=self._create_attention(config, rngs),
            attention_norm=config.create_norm(),
            feed_forward=self._create_feed_forward(config, layer_index, rngs),
            feed_forward_norm=config.create_norm(),
        )

    def _create_attention(self, config: BlockConfig, rngs: nnx.Rngs) -> SelfAttention:
        return SelfAttention(config, rngs=rngs)

    def _create_feed_forward(
        self, config: BlockConfig, layer_index: int, rngs: nnx.Rngs
    ) -> FeedForwardSublayer:
        return MLP(config, rngs=rngs)

    def _get_block_weight_mapping(self) -> WeightMapping:
        config = self._create_block_config()
        return {
            "attention_norm": "input_layernorm",
            "attention.query_key_value": TensorMapping(
                ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                split_sizes=(config.query_size, config.key_value_size, config.key_value_size),
            ),
            "attention.output": "self_attn.o_proj",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward.expand": ("mlp.gate_proj", "mlp.up_proj"),
            "feed_forward.contract": "mlp.down_proj",
        }


class LlamaConfig(LlamaBaseConfig):
    """Llama 1 to 3, and models with the same architecture, such as SmolLM2."""

    name = "llama"
    transformers_class = "LlamaForCausalLM"

    _: dataclasses.KW_ONLY
    attention_bias: bool = False
    mlp_bias: bool = False

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        projections: list[ProjectionKind] = []
        if self.attention_bias:
            projections += ATTENTION_PROJECTIONS
        if self.mlp_bias:
            projections.append("mlp")
        return tuple(projections)


class SlidingWindowConfig(LlamaBaseConfig, abstract=True):
    """The base of the families in which `layer_types` selects the sliding-window layers."""

    _: dataclasses.KW_ONLY
    sliding_window: int | None = 4096
    layer_types: tuple[str, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        if self.layer_types is None:  # Even a null makes transformers load a Mistral as Ministral.
            del config["layer_types"]
        return config

    def validate(self) -> None:
        super().validate()
        self.check_sizes("sliding_window")
        self.check_field(
            "layer_types",
            self._is_valid_layer_types,
            f"{FULL_ATTENTION} or {SLIDING_ATTENTION} for each layer",
        )

    def _is_valid_layer_types(self, layer_types: tuple[str, ...] | None) -> bool:
        if layer_types is None:
            return True
        are_known = all(kind in (FULL_ATTENTION, SLIDING_ATTENTION) for kind in layer_types)
        return are_known and len(layer_types) == self.num_hidden_layers

    def _get_sliding_window(self, layer_index: int) -> int | None:
        if self.layer_types is not None and self.layer_types[layer_index] == FULL_ATTENTION:
            return None
        return self.sliding_window


class MistralConfig(SlidingWindowConfig):
    """Mistral (Jiang et al., 2023). Without `layer_types`, every layer has the sliding window."""

    name = "mistral"
    transformers_class = "MistralForCausalLM"
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
    }


class Qwen2Config(SlidingWindowConfig):
    """Qwen2 (Yang et al., 2024).

    With `use_sliding_window` and no `layer_types`, the layers from index `max_window_layers` on
    have the sliding window.
    """

    name = "qwen2"
    transformers_class = "Qwen2ForCausalLM"
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
    }

    _: dataclasses.KW_ONLY
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        return ("query_key_value",)

    def _get_sliding_window(self, layer_index: int) -> int | None:
        if not self.use_sliding_window:
            return None
        if self.layer_types is None and layer_index < self.max_window_layers:
            return None
        return super()._get_sliding_window(layer_index)
