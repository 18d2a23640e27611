"""The language model of Gemma 3 (Gemma Team, 2025)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.core.errors import InputError
from nlg_jax.layers.attention import QueryKeyNorm, SelfAttention
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.position_encoding import LayerPositionEncoders
from nlg_jax.models.families.gemma2 import GemmaBaseConfig
from nlg_jax.models.families.llama import FULL_ATTENTION, QUERY_KEY_NORM_WEIGHTS, SLIDING_ATTENTION
from nlg_jax.models.rope_scaling import create_rotary_embedding
from nlg_jax.models.weight_mapping import WeightMapping


class Gemma3TextConfig(GemmaBaseConfig):
    """Gemma 2 with query and key norms instead of the attention soft cap, and two RoPE bases.

    Attributes:
        rope_theta: The RoPE base of the full-attention layers, to which `rope_scaling` applies.
        rope_local_base_freq: The RoPE base of the sliding-window layers.
        sliding_window_pattern: Without `layer_types`, every n-th layer has full attention.
    """

    name = "gemma3_text"
    transformers_class = "Gemma3ForCausalLM"
    # transformers accepts this soft cap, but does not apply it.
    required_config: ClassVar[Mapping[str, Any]] = {
        **GemmaBaseConfig.required_config,
        "attn_logit_softcapping": None,
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    rope_theta: float = 1000000.0
    rope_local_base_freq: float = 10000.0
    sliding_window_pattern: int = 6

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        by_layer_type = dict(config.get("rope_parameters") or {})
        full_rope = by_layer_type.pop(FULL_ATTENTION, None) or {}
        sliding_rope = dict(by_layer_type.pop(SLIDING_ATTENTION, None) or {})
        fields = {"rope_parameters": None}
        if "rope_theta" in sliding_rope:
            fields["rope_local_base_freq"] = sliding_rope.pop("rope_theta")
        if by_layer_type or sliding_rope not in ({}, {"rope_type": "default"}):
            raise InputError(
                f"{cls.name}: rope_parameters must have settings only under {FULL_ATTENTION} and "
                f"{SLIDING_ATTENTION}, and no scaling under the latter, not "
                f"{config['rope_parameters']!r:.200}."
            )
        scaling = {**full_rope, **(config.get("rope_scaling") or {})}
        return super().from_dict({**config, **fields, "rope_scaling": scaling})

    def validate(self) -> None:
        super().validate()
        self.check_sizes("sliding_window_pattern")
        self.check_field("rope_local_base_freq", lambda theta: theta > 1, "above 1")

    def _get_full_attention_interval(self) -> int:
        return self.sliding_window_pattern

    def _create_position_encoders(self) -> LayerPositionEncoders:
        full_rope = self._create_rotary_embedding()
        sliding_rope = create_rotary_embedding(
            self._get_rotary_dim(), self.rope_local_base_freq, {}, self.max_position_embeddings
        )
        return tuple(
            sliding_rope if self._is_sliding_layer(index) else full_rope
            for index in range(self.num_hidden_layers)
        )

    def _create_attention(self, config: BlockConfig, rngs: nnx.Rngs) -> SelfAttention:
        return SelfAttention(config, query_key_norm=QueryKeyNorm(config, per_head=True), rngs=rngs)

    def _get_block_weight_mapping(self) -> WeightMapping:
        return {**super()._get_block_weight_mapping(), **QUERY_KEY_NORM_WEIGHTS}


class Gemma3Config(Gemma3TextConfig):
    """The language model in a multimodal checkpoint, such as Gemma 3 4B.

    The vision encoder is not loaded, so the model is saved and exported as a `gemma3_text`.
    """

    name = "gemma3"
    tensor_prefix_aliases: ClassVar[Mapping[str, str]] = {
        "language_model.": "",
        "model.language_model.": "model.",
    }
    unused_tensor_pattern = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
    # transformers does not apply this soft cap in the multimodal model.
    required_config: ClassVar[Mapping[str, Any]] = {
        **Gemma3TextConfig.required_config,
        "final_logit_softcapping": None,
    }

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        text_config = config.get("text_config") or {}
        if not isinstance(text_config, Mapping):
            raise InputError(f"{cls.name}: text_config must be an object, not {text_config!r:.80}.")
        tied = bool(config.get("tie_word_embeddings", True))
        return super().from_dict({**text_config, "tie_word_embeddings": tied})

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": Gemma3TextConfig.name}
