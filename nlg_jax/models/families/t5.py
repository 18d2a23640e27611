"""T5 (Raffel et al., 2020), including T5 v1.1 and Flan-T5."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.encoders import TransformerEncoder
from nlg_jax.layers.linear import init_embedding
from nlg_jax.layers.mlp import ACTIVATIONS
from nlg_jax.layers.normalization import RMSNorm
from nlg_jax.layers.position_encoding import RelativePositionBias
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.encoder_decoder import EncoderDecoder
from nlg_jax.models.families.encoder_decoder_config import EncoderDecoderConfig
from nlg_jax.models.weight_mapping import WeightMapping, add_prefixes

EMBEDDING_TENSOR = "shared.weight"
LM_HEAD_TENSOR = "lm_head.weight"
SELF_ATTENTION_WEIGHTS: WeightMapping = {
    "attention_norm": "layer_norm",
    "attention.query_key_value": ("SelfAttention.q", "SelfAttention.k", "SelfAttention.v"),
    "attention.output": "SelfAttention.o",
}
CROSS_ATTENTION_WEIGHTS: WeightMapping = {
    "cross_attention_norm": "layer_norm",
    "cross_attention.query": "EncDecAttention.q",
    "cross_attention.key_value": ("EncDecAttention.k", "EncDecAttention.v"),
    "cross_attention.output": "EncDecAttention.o",
}


class T5Config(EncoderDecoderConfig):
    """The fields are those of transformers' `T5Config`. The defaults are T5-small."""

    name = "t5"
    transformers_class = "T5ForConditionalGeneration"
    dropout_fields = ("dropout_rate",)
    unused_tensor_pattern = r".*\.EncDecAttention\.relative_attention_bias\.weight"
    config_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    feed_forward_proj: str = "relu"  # An activation, with or without the prefix "gated-".
    dense_act_fn: str | None = None  # This and is_gated_act override feed_forward_proj.
    is_gated_act: bool | None = None
    layer_norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool = True

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        # Older checkpoints omit this key, and scale their outputs if the embeddings are tied.
        defaults = {"scale_decoder_outputs": config.get("tie_word_embeddings", True)}
        return super().from_dict({**defaults, **config})

    def to_dict(self) -> dict[str, Any]:
        # A null would override what transformers derives from feed_forward_proj.
        resolved = {"dense_act_fn": self._activation, "is_gated_act": self._is_gated}
        return super().to_dict() | resolved

    def with_inferred_tying(self, tensors_differ: Callable[[str, str], bool]) -> Self:
        # transformers 5 saves every T5 with tie_word_embeddings=True, even if its head is untied.
        tied = self.tie_word_embeddings and not tensors_differ(LM_HEAD_TENSOR, EMBEDDING_TENSOR)
        return dataclasses.replace(self, tie_word_embeddings=tied)

    def validate(self) -> None:
        self.check_sizes("d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads")
        self.check_field(
            "feed_forward_proj",
            lambda name: name.removeprefix("gated-") in ACTIVATIONS,
            f'one of {", ".join(ACTIVATIONS)}, with or without the prefix "gated-"',
        )
        if self.dense_act_fn is not None:
            self.check_activation("dense_act_fn")
        super().validate()
        num_buckets = self.relative_attention_num_buckets
        self.check_field("relative_attention_num_buckets", lambda count: count >= 4, "at least 4")
        self.check_field(
            "relative_attention_max_distance",
            lambda distance: distance > num_buckets // 2,
            "more than half of relative_attention_num_buckets",
        )

    def build(self, rngs: nnx.Rngs) -> EncoderDecoder:
        # The logits are scaled by 1 / √d_model either in the LM head or by its initialization.
        scale = self.d_model**-0.5
        embedding_stddev = 1.0 if self.scale_decoder_outputs else scale
        embedding_args = (self.vocab_size, self.d_model, embedding_stddev)
        tied = self.tie_word_embeddings
        num_decoder_layers = self.num_decoder_layers or self.num_layers
        decoder = CausalLM(
            token_embedding=init_embedding(rngs, *embedding_args),
            separate_head=None if tied else init_embedding(rngs, *embedding_args),
            head_scale=scale if self.scale_decoder_outputs else 1.0,
            **self._create_stack_kwargs(num_decoder_layers, is_decoder=True, rngs=rngs),
        )
        encoder = TransformerEncoder(
            **self._create_stack_kwargs(self.num_layers, is_decoder=False, rngs=rngs)
        )
        return self.create_encoder_decoder(encoder, decoder, rngs)

    def get_weight_mapping(self) -> WeightMapping:
        input_names = ("wi_0", "wi_1") if self._is_gated else ("wi",)
        mlp_weights: WeightMapping = {
            "feed_forward_norm": "layer_norm",
            "feed_forward.expand": tuple(f"DenseReluDense.{name}" for name in input_names),
            "feed_forward.contract": "DenseReluDense.wo",
        }
        stack_sublayers = {
            "encoder": (SELF_ATTENTION_WEIGHTS, mlp_weights),
            "decoder": (SELF_ATTENTION_WEIGHTS, CROSS_ATTENTION_WEIGHTS, mlp_weights),
        }
        mapping: dict[str, Any] = {
            "decoder.token_embedding": EMBEDDING_TENSOR,
            "decoder.separate_head": LM_HEAD_TENSOR,
        }
        for stack, sublayers in stack_sublayers.items():
            for index, sublayer_weights in enumerate(sublayers):
                mapping |= add_prefixes(
                    f"{stack}.blocks.{{}}.", f"{stack}.block.{{}}.layer.{index}.", sublayer_weights
                )
            mapping[f"{stack}.final_norm"] = f"{stack}.final_layer_norm"
            mapping[f"{stack}.relative_positions.embedding"] = (
                f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            )
        return mapping

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        tied_names = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
        if self.tie_word_embeddings:
            tied_names.append(LM_HEAD_TENSOR)
        return dict.fromkeys(tied_names, EMBEDDING_TENSOR)

    @property
    def _activation(self) -> str:
        if self.dense_act_fn:
            return self.dense_act_fn
        if self.feed_forward_proj == "gated-gelu":  # transformers uses the tanh approximation here.
            return "gelu_new"
        return self.feed_forward_proj.removeprefix("gated-")

    @property
    def _is_gated(self) -> bool:
        if self.is_gated_act is not None:
            return self.is_gated_act
        return self.feed_forward_proj.startswith("gated-")

    def _create_stack_kwargs(
        self, num_layers: int, *, is_decoder: bool, rngs: nnx.Rngs
    ) -> dict[str, Any]:
        """Returns the arguments of `TransformerStack` for the encoder or the decoder."""
        stddev = self.d_model**-0.5
        config = BlockConfig(
            hidden_size=self.d_model,
            num_heads=self.num_heads,
            head_dim=self.d_kv,
            attention_scale=1.0,
            intermediate_size=self.d_ff,
            activation=self._activation,
            gated_mlp=self._is_gated,
            biased_projections=(),
            norm_class=RMSNorm,
            norm_epsilon=self.layer_norm_epsilon,
            residual_dropout=self.dropout_rate,
            attention_dropout=self.dropout_rate,
            activation_dropout=self.dropout_rate,
            input_stddev=stddev * self.d_kv**-0.25,  # Compensates for the unscaled logits.
            output_stddev=stddev,
        )
        encoder_hidden_size = self.d_model if is_decoder else None
        return {
            "relative_positions": RelativePositionBias(
                self.relative_attention_num_buckets,
                self.num_heads,
                max_distance=self.relative_attention_max_distance,
                is_causal=is_decoder,
                stddev=stddev,
                rngs=rngs,
            ),
            "blocks": [
                create_block(config, encoder_hidden_size=encoder_hidden_size, rngs=rngs)
                for _ in range(num_layers)
            ],
            "final_norm": config.create_norm(),
            "embedding_dropout": self.dropout_rate,
            "final_dropout": self.dropout_rate,
        }
