"""Phi-3 (Abdin et al., 2024), which is also the architecture of Phi-3.5-mini and Phi-4."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.models.families.llama import LlamaBaseConfig
from nlg_jax.models.rope_scaling import ORIGINAL_LENGTH_KEY
from nlg_jax.models.weight_mapping import WeightMapping

DEFAULT_ORIGINAL_LENGTH = 4096
LONGROPE_ALIASES = ("su", "yarn")  # The names of LongRoPE in early Phi-3 checkpoints.


class Phi3Config(LlamaBaseConfig):
    """Llama with fused tensors, partial RoPE and LongRoPE.

    The fields and defaults are those of transformers, whose `original_max_position_embeddings` is a
    key of `rope_scaling`. With LongRoPE, that is the context length.
    """

    name = "phi3"
    transformers_class = "Phi3ForCausalLM"
    dropout_fields = ("attention_dropout", "resid_pdrop")

    _: dataclasses.KW_ONLY
    vocab_size: int = 32064
    max_position_embeddings: int = 4096
    hidden_size: int = 3072
    intermediate_size: int = 8192
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 1.0
    sliding_window: int | None = None
    resid_pdrop: float = 0.0

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        if scaling.get("rope_type", scaling.get("type")) in LONGROPE_ALIASES:
            scaling["rope_type"] = "longrope"
        defaults = {ORIGINAL_LENGTH_KEY: DEFAULT_ORIGINAL_LENGTH}
        return super().from_dict({**defaults, **config, "rope_scaling": scaling})

    def to_dict(self) -> dict[str, Any]:
        # In transformers, the top-level key or its default overrides the one in `rope_scaling`.
        length = (self.rope_scaling or {}).get(ORIGINAL_LENGTH_KEY, self.max_position_embeddings)
        return super().to_dict() | {ORIGINAL_LENGTH_KEY: length}

    def validate(self) -> None:
        self.check_field(
            "partial_rotary_factor", lambda fraction: 0 < fraction <= 1, "above 0 and at most 1"
        )
        super().validate()
        self.check_sizes("sliding_window")
        self.check_field(
            "rope_scaling",
            lambda scaling: (scaling or {}).get("rope_type") in (None, "default", "longrope"),
            'of the rope_type "default" or "longrope"',
        )

    def _get_sliding_window(self, layer_index: int) -> int | None:
        return self.sliding_window

    def _get_rotary_dim(self) -> int:
        return int(super()._get_rotary_dim() * self.partial_rotary_factor)

    def _create_block_config(self, sliding_window: int | None = None) -> BlockConfig:
        config = super()._create_block_config(sliding_window)
        return dataclasses.replace(config, residual_dropout=self.resid_pdrop)

    def _get_block_weight_mapping(self) -> WeightMapping:
        return {
            **super()._get_block_weight_mapping(),
            "attention.query_key_value": "self_attn.qkv_proj",
            "feed_forward.expand": "mlp.gate_up_proj",
        }
