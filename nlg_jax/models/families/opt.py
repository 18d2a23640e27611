"""OPT (Zhang et al., 2022)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.linear import Linear, init_embedding
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import DECODER_ONLY_CONFIG, ModelConfig
from nlg_jax.models.weight_mapping import WeightMapping, add_prefixes
from nlg_jax.ops.lm_head import LMHead

POSITION_OFFSET = 2  # fairseq does not use the first rows of the position embedding.
BLOCK_WEIGHTS: WeightMapping = {
    "attention_norm": "self_attn_layer_norm",
    "attention.query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.output": "self_attn.out_proj",
    "feed_forward_norm": "final_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
}
DECODER_WEIGHTS: WeightMapping = {
    "token_embedding": "embed_tokens.weight",
    "position_embedding": "embed_positions.weight",
    "project_in": "project_in",
    "project_out": "project_out",
    **add_prefixes("blocks.{}.", "layers.{}.", BLOCK_WEIGHTS),
    "final_norm": "final_layer_norm",
}


class OPTConfig(ModelConfig):
    """The fields and defaults are those of transformers' `OPTConfig`. Training has no LayerDrop."""

    name = "opt"
    transformers_class = "OPTForCausalLM"
    base_model_prefix = "model."
    dropout_fields = ("dropout", "attention_dropout")
    required_config: ClassVar[Mapping[str, Any]] = DECODER_ONLY_CONFIG | {
        "layer_norm_elementwise_affine": True
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 50272
    max_position_embeddings: int = 2048
    hidden_size: int = 768
    word_embed_proj_dim: int | None = None
    ffn_dim: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    activation_function: str = "relu"
    do_layer_norm_before: bool = True
    _remove_final_layer_norm: bool = False
    enable_bias: bool = True
    dropout: float = 0.1
    attention_dropout: float = 0.0
    init_std: float = 0.02
    tie_word_embeddings: bool = True

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "hidden_size", "word_embed_proj_dim", "ffn_dim")
        self.check_sizes("num_hidden_layers", "num_attention_heads")
        self.check_divisible("hidden_size", self.num_attention_heads)
        self.check_activation("activation_function")

    def with_training_length(self, max_length: int) -> Self:
        # Position embeddings past `max_length` would stay untrained, so by default omit them.
        if self.max_position_embeddings != OPTConfig.max_position_embeddings:
            return self
        return dataclasses.replace(self, max_position_embeddings=max_length)

    def build(self, rngs: nnx.Rngs) -> CausalLM:
        stddev, hidden_size = self.init_std, self.hidden_size
        config = BlockConfig(
            hidden_size=hidden_size,
            num_heads=self.num_attention_heads,
            intermediate_size=self.ffn_dim,
            activation=self.activation_function,
            biased_projections=BlockConfig.biased_projections if self.enable_bias else (),
            pre_norm=self.do_layer_norm_before,
            residual_dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            input_stddev=stddev,
            output_stddev=stddev,
        )
        embedding_size = self.word_embed_proj_dim or hidden_size
        embedding_args = (self.vocab_size, embedding_size, stddev)
        num_positions = POSITION_OFFSET + self.max_position_embeddings
        has_final_norm = self.do_layer_norm_before and not self._remove_final_layer_norm
        tied = self.tie_word_embeddings
        parts: dict[str, Any] = {
            "token_embedding": init_embedding(rngs, *embedding_args),
            "separate_head": None if tied else init_embedding(rngs, *embedding_args),
            "position_embedding": init_embedding(
                rngs, num_positions, hidden_size, stddev, ("positions", "embed")
            ),
            "position_offset": POSITION_OFFSET,
            "context_length": self.max_position_embeddings,
            "blocks": [create_block(config, rngs=rngs) for _ in range(self.num_hidden_layers)],
            "final_norm": config.create_norm() if has_final_norm else None,
        }
        if embedding_size == hidden_size:
            return CausalLM(**parts)
        options: dict[str, Any] = {"stddev": stddev, "use_bias": False, "rngs": rngs}
        return ProjectedCausalLM(
            project_in=Linear(embedding_size, hidden_size, axes=("embed", "mlp"), **options),
            project_out=Linear(hidden_size, embedding_size, **options),
            **parts,
        )

    def get_weight_mapping(self) -> WeightMapping:
        decoder_weights = add_prefixes("", "model.decoder.", DECODER_WEIGHTS)
        return {**decoder_weights, "separate_head": "lm_head.weight"}

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        tied_weights = {"lm_head.weight": "model.decoder.embed_tokens.weight"}
        return tied_weights if self.tie_word_embeddings else {}


class ProjectedCausalLM(CausalLM):
    """A `CausalLM` whose token embeddings [V, E] do not have the hidden size D, as in OPT-350m.

    Args:
        project_in: Maps token embeddings from E to D.
        project_out: Maps the final hidden states from D to E, as a part of the LM head.
        **kwargs: The arguments of `CausalLM`.
    """

    def __init__(self, *, project_in: Linear, project_out: Linear, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.project_in = project_in
        self.project_out = project_out

    @property
    def lm_head(self) -> LMHead:
        return dataclasses.replace(super().lm_head, transform=self.project_out)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.project_in(super().embed(tokens))
