"""SmolLM3 (Bakouch et al., 2025)."""

import dataclasses

from nlg_jax.layers.block_config import ProjectionKind
from nlg_jax.layers.position_encoding import LayerPositionEncoders
from nlg_jax.models.families.llama import ATTENTION_PROJECTIONS, SlidingWindowConfig


class SmolLM3Config(SlidingWindowConfig):
    """Llama without RoPE in some layers. The fields and defaults are those of transformers.

    Attributes:
        no_rope_layers: For each layer, 1 if it has RoPE and 0 if it has no position encoding.
        no_rope_layer_interval: Without `no_rope_layers`, every n-th layer has no RoPE.
        use_sliding_window: Without `layer_types`, the layers without RoPE have the sliding window.
    """

    name = "smollm3"
    transformers_class = "SmolLM3ForCausalLM"

    _: dataclasses.KW_ONLY
    vocab_size: int = 128256
    max_position_embeddings: int = 32768
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    rope_theta: float = 2000000.0
    no_rope_layers: tuple[int, ...] | None = None
    no_rope_layer_interval: int = 4
    use_sliding_window: bool = False
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = True

    def validate(self) -> None:
        super().validate()
        self.check_sizes("no_rope_layer_interval")
        self.check_field("no_rope_layers", self._is_valid_rope_layers, "0 or 1 for each layer")

    def _is_valid_rope_layers(self, flags: tuple[int, ...] | None) -> bool:
        if flags is None:
            return True
        return len(flags) >= self.num_hidden_layers and all(flag in (0, 1) for flag in flags)

    def _has_rope(self, layer_index: int) -> bool:
        if self.no_rope_layers is not None:
            return bool(self.no_rope_layers[layer_index])
        return (layer_index + 1) % self.no_rope_layer_interval != 0

    def _get_biased_projections(self) -> tuple[ProjectionKind, ...]:
        projections = ATTENTION_PROJECTIONS if self.attention_bias else ()
        return (*projections, "mlp") if self.mlp_bias else projections

    def _get_sliding_window(self, layer_index: int) -> int | None:
        if self.layer_types is not None:
            return super()._get_sliding_window(layer_index)
        is_sliding = self.use_sliding_window and not self._has_rope(layer_index)
        return self.sliding_window if is_sliding else None

    def _create_position_encoders(self) -> LayerPositionEncoders:
        rope = self._create_rotary_embedding()
        layer_indices = range(self.num_hidden_layers)
        return tuple(rope if self._has_rope(index) else None for index in layer_indices)
