"""GPT-Neo (Black et al., 2021), the public counterpart of GPT-3."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.linear import init_embedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import DECODER_ONLY_CONFIG, ModelConfig
from nlg_jax.models.weight_mapping import WeightMapping, add_prefixes

ATTENTION_TYPES = ("global", "local")
BLOCK_WEIGHTS: WeightMapping = {
    "attention_norm": "ln_1",
    "attention.query_key_value": tuple(f"attn.attention.{name}_proj" for name in "qkv"),
    "attention.output": "attn.attention.out_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.expand": "mlp.c_fc",
    "feed_forward.contract": "mlp.c_proj",
}


class GPTNeoConfig(ModelConfig):
    """GPT-2 with sliding-window layers and unscaled attention logits.

    The fields and defaults are those of transformers' `GPTNeoConfig`.

    Attributes:
        attention_types: Pairs of a list of "global" or "local" layers and its number of
            repetitions. None alternates them, starting with "global".
    """

    name = "gpt_neo"
    transformers_class = "GPTNeoForCausalLM"
    base_model_prefix = "transformer."
    dropout_fields = ("embed_dropout", "attention_dropout", "resid_dropout")
    unused_tensor_pattern = r".*\.attn\.attention\.(masked_)?bias"
    required_config = DECODER_ONLY_CONFIG
    config_aliases: ClassVar[Mapping[str, str]] = {
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 50257
    max_position_embeddings: int = 2048
    hidden_size: int = 2048
    intermediate_size: int | None = None
    num_layers: int = 24
    num_heads: int = 16
    attention_types: tuple[Any, ...] | None = None
    window_size: int = 256
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    embed_dropout: float = 0.0
    attention_dropout: float = 0.0
    resid_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        if layers := config.get("attention_layers"):  # It takes precedence in transformers.
            config = {**config, "attention_types": [[layers, 1]]}
        return super().from_dict(config)

    def to_dict(self) -> dict[str, Any]:
        # The default of transformers is valid only for 24 layers.
        return super().to_dict() | {"attention_types": [[self._list_attention_types(), 1]]}

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "hidden_size", "intermediate_size")
        self.check_sizes("num_layers", "num_heads", "window_size")
        self.check_divisible("hidden_size", self.num_heads)
        self.check_activation("activation_function")
        self.check_field(
            "attention_types",
            self._is_valid_attention_types,
            f'pairs such as [["global", "local"], 6] that cover all {self.num_layers} layers',
        )

    def with_training_length(self, max_length: int) -> Self:
        # Position embeddings past `max_length` would stay untrained, so by default omit them.
        if self.max_position_embeddings != GPTNeoConfig.max_position_embeddings:
            return self
        return dataclasses.replace(self, max_position_embeddings=max_length)

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        stddev, context_length = self.initializer_range, self.max_position_embeddings
        global_config = BlockConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            attention_scale=1.0,
            intermediate_size=self.intermediate_size or 4 * self.hidden_size,
            activation=self.activation_function,
            biased_projections=("attention_output", "mlp"),
            norm_epsilon=self.layer_norm_epsilon,
            residual_dropout=self.resid_dropout,
            attention_dropout=self.attention_dropout,
            input_stddev=stddev,
            output_stddev=stddev,
        )
        local_config = dataclasses.replace(global_config, sliding_window=self.window_size)
        embedding_args = (self.vocab_size, self.hidden_size, stddev)
        tied = self.tie_word_embeddings
        return CausalLM(
            token_embedding=init_embedding(rngs, *embedding_args),
            separate_head=None if tied else init_embedding(rngs, *embedding_args),
            position_embedding=init_embedding(
                rngs, context_length, self.hidden_size, stddev, ("positions", "embed")
            ),
            context_length=context_length,
            blocks=[
                create_block(local_config if kind == "local" else global_config, rngs=rngs)
                for kind in self._list_attention_types()
            ],
            final_norm=global_config.create_norm(),
            embedding_dropout=self.embed_dropout,
        )

    def get_weight_mapping(self) -> WeightMapping:
        return {
            "token_embedding": "transformer.wte.weight",
            "position_embedding": "transformer.wpe.weight",
            **add_prefixes("blocks.{}.", "transformer.h.{}.", BLOCK_WEIGHTS),
            "final_norm": "transformer.ln_f",
            "separate_head": "lm_head.weight",
        }

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        return {"lm_head.weight": "transformer.wte.weight"} if self.tie_word_embeddings else {}

    def _list_attention_types(self) -> list[str]:
        if self.attention_types is None:
            return [ATTENTION_TYPES[index % 2] for index in range(self.num_layers)]
        return [kind for kinds, count in self.attention_types for kind in kinds * count]

    def _is_valid_attention_types(self, attention_types: tuple[Any, ...] | None) -> bool:
        num_layers = 0
        for pair in attention_types or ():
            match pair:
                case [[*kinds], int(count)] if all(kind in ATTENTION_TYPES for kind in kinds):
                    num_layers += len(kinds) * max(count, 0)
                case _:
                    return False
        return attention_types is None or num_layers == self.num_layers
