"""GPT-2 (Radford et al., 2019)."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from flax import nnx

from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.linear import init_embedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import DECODER_ONLY_CONFIG, ModelConfig
from nlg_jax.models.weight_mapping import TensorMapping, WeightMapping, add_prefixes

BLOCK_WEIGHTS: WeightMapping = {
    "attention_norm": "ln_1",
    "attention.query_key_value": TensorMapping(("attn.c_attn",), transposed=True),
    "attention.output": TensorMapping(("attn.c_proj",), transposed=True),
    "feed_forward_norm": "ln_2",
    "feed_forward.expand": TensorMapping(("mlp.c_fc",), transposed=True),
    "feed_forward.contract": TensorMapping(("mlp.c_proj",), transposed=True),
}


class GPT2Config(ModelConfig):
    """The fields are those of transformers' `GPT2Config`. The defaults are GPT-2 small."""

    name = "gpt2"
    transformers_class = "GPT2LMHeadModel"
    base_model_prefix = "transformer."
    dropout_fields = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    unused_tensor_pattern = r".*\.attn\.(masked_)?bias"
    required_config = DECODER_ONLY_CONFIG
    config_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    add_cross_attention: Literal[False] = False

    def validate(self) -> None:
        self.check_sizes("n_positions", "n_embd", "n_layer", "n_head", "n_inner")
        self.check_divisible("n_embd", self.n_head)
        self.check_activation("activation_function")

    def with_training_length(self, max_length: int) -> Self:
        # Position embeddings past `max_length` would stay untrained, so by default omit them.
        if self.n_positions != GPT2Config.n_positions:
            return self
        return dataclasses.replace(self, n_positions=max_length)

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        stddev = self.initializer_range
        block_configs = [self._create_block_config(index) for index in range(self.n_layer)]
        return CausalLM(
            token_embedding=init_embedding(rngs, self.vocab_size, self.n_embd, stddev),
            position_embedding=init_embedding(
                rngs, self.n_positions, self.n_embd, stddev, ("positions", "embed")
            ),
            context_length=self.n_positions,
            blocks=[create_block(config, rngs=rngs) for config in block_configs],
            final_norm=block_configs[0].create_norm(),
            separate_head=(
                None
                if self.tie_word_embeddings
                else init_embedding(rngs, self.vocab_size, self.n_embd, stddev)
            ),
            embedding_dropout=self.embd_pdrop,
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

    def _create_block_config(self, layer_index: int) -> BlockConfig:
        attention_scale = (self.n_embd // self.n_head) ** -0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            attention_scale /= layer_index + 1
        return BlockConfig(
            hidden_size=self.n_embd,
            num_heads=self.n_head,
            attention_scale=attention_scale,
            intermediate_size=self.n_inner or 4 * self.n_embd,
            activation=self.activation_function,
            norm_epsilon=self.layer_norm_epsilon,
            residual_dropout=self.resid_pdrop,
            attention_dropout=self.attn_pdrop,
            input_stddev=self.initializer_range,
            output_stddev=self.initializer_range / (2 * self.n_layer) ** 0.5,
        )
