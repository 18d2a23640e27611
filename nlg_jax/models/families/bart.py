"""BART (Lewis et al., 2020), and mBART (Liu et al., 2020), its pre-norm variant."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx

from nlg_jax.core.results import ProblemType
from nlg_jax.core.source import SourceFormat
from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.encoders import TransformerEncoder
from nlg_jax.layers.linear import Linear, init_embedding, init_zeros
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import ModelConfig, parse_labels
from nlg_jax.models.encoder_only import EncoderDecoderClassifier
from nlg_jax.models.families.encoder_decoder_config import EncoderDecoderConfig
from nlg_jax.models.weight_mapping import TensorMapping, WeightMapping, add_prefixes

POSITION_OFFSET = 2  # The first two rows of BART's position embedding are unused.
EMBEDDING_TENSOR = "model.shared.weight"
LM_HEAD_TENSOR = "lm_head.weight"
BLOCK_WEIGHTS: WeightMapping = {
    "attention_norm": "self_attn_layer_norm",
    "attention.query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.output": "self_attn.out_proj",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "cross_attention.query": "encoder_attn.q_proj",
    "cross_attention.key_value": ("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "cross_attention.output": "encoder_attn.out_proj",
    "feed_forward_norm": "final_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
}
STACK_WEIGHTS: WeightMapping = {
    "position_embedding": "embed_positions.weight",
    "embedding_norm": "layernorm_embedding",
    **add_prefixes("blocks.{}.", "layers.{}.", BLOCK_WEIGHTS),
    "final_norm": "layer_norm",
}


class BartConfig(EncoderDecoderConfig):
    """The fields are those of transformers' `BartConfig`. The defaults are BART-large.

    LayerDrop is not implemented, so training ignores a checkpoint's `*_layerdrop` settings.
    """

    name = "bart"
    transformers_class = "BartForConditionalGeneration"
    dropout_fields = ("dropout", "attention_dropout", "activation_dropout")
    base_model_prefix = "model."
    unused_tensor_pattern = r".*coder\.version"
    pre_norm: ClassVar[bool] = False
    encoder_class: ClassVar[type[TransformerEncoder]] = TransformerEncoder
    decoder_class: ClassVar[type[CausalLM]] = CausalLM
    config_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 50265
    max_position_embeddings: int = 1024
    d_model: int = 1024
    encoder_layers: int = 12
    encoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_layers: int = 12
    decoder_attention_heads: int = 16
    decoder_ffn_dim: int = 4096
    activation_function: str = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Any:
        is_classifier = config.get("architectures") == [BartClassifierConfig.transformers_class]
        if cls is BartConfig and is_classifier:
            labels = parse_labels(config, default_num_labels=3)
            return BartClassifierConfig.from_dict({**config, "labels": labels})
        return super().from_dict(config)

    def validate(self) -> None:
        self.check_sizes("max_position_embeddings", "d_model")
        self.check_sizes("encoder_layers", "encoder_attention_heads", "encoder_ffn_dim")
        self.check_divisible("d_model", self.encoder_attention_heads)
        self.check_sizes("decoder_layers", "decoder_attention_heads", "decoder_ffn_dim")
        self.check_divisible("d_model", self.decoder_attention_heads)
        self.check_activation("activation_function")
        super().validate()

    @property
    def source_format(self) -> SourceFormat | None:
        return SourceFormat(context_length=self.max_position_embeddings)

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        encoder, decoder = self._create_stacks(init_zeros(self.vocab_size, "vocab"), rngs)
        return self.create_encoder_decoder(encoder, decoder, rngs)

    def get_weight_mapping(self) -> WeightMapping:
        return {
            **add_prefixes("encoder.", "model.encoder.", STACK_WEIGHTS),
            **add_prefixes("decoder.", "model.decoder.", STACK_WEIGHTS),
            "decoder.token_embedding": EMBEDDING_TENSOR,
            "decoder.separate_head": LM_HEAD_TENSOR,
            "decoder.head_bias": TensorMapping(
                ("final_logits_bias",), has_batch_axis=True, zero_if_missing=True
            ),
        }

    @property
    def has_tied_embeddings(self) -> bool:
        return self.tie_word_embeddings

    def get_tied_weights(self) -> dict[str, str]:
        tied_names = ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"]
        if self.tie_word_embeddings:
            tied_names.append(LM_HEAD_TENSOR)
        return dict.fromkeys(tied_names, EMBEDDING_TENSOR)

    def _create_stacks(
        self, head_bias: nnx.Param | None, rngs: nnx.Rngs
    ) -> tuple[TransformerEncoder, CausalLM]:
        embedding_args = (self.vocab_size, self.d_model, self.init_std)
        tied = self.tie_word_embeddings
        decoder = self.decoder_class(
            token_embedding=init_embedding(rngs, *embedding_args),
            embedding_scale=self.d_model**0.5 if self.scale_embedding else 1.0,
            separate_head=None if tied else init_embedding(rngs, *embedding_args),
            head_bias=head_bias,
            **self._create_stack_kwargs(is_decoder=True, rngs=rngs),
        )
        encoder = self.encoder_class(**self._create_stack_kwargs(is_decoder=False, rngs=rngs))
        return encoder, decoder

    def _create_stack_kwargs(self, *, is_decoder: bool, rngs: nnx.Rngs) -> dict[str, Any]:
        """Returns the arguments of `TransformerStack` for the encoder or the decoder."""
        config = BlockConfig(
            hidden_size=self.d_model,
            num_heads=self.decoder_attention_heads if is_decoder else self.encoder_attention_heads,
            intermediate_size=self.decoder_ffn_dim if is_decoder else self.encoder_ffn_dim,
            activation=self.activation_function,
            pre_norm=self.pre_norm,
            residual_dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            activation_dropout=self.activation_dropout,
            input_stddev=self.init_std,
            output_stddev=self.init_std,
        )
        num_layers = self.decoder_layers if is_decoder else self.encoder_layers
        encoder_hidden_size = self.d_model if is_decoder else None
        return {
            **self._create_embedding_kwargs(config, rngs),
            "context_length": self.max_position_embeddings,
            "blocks": [
                create_block(config, encoder_hidden_size=encoder_hidden_size, rngs=rngs)
                for _ in range(num_layers)
            ],
            "final_norm": config.create_norm() if self.pre_norm else None,
            "embedding_dropout": self.dropout,
        }

    def _create_embedding_kwargs(self, config: BlockConfig, rngs: nnx.Rngs) -> dict[str, Any]:
        """Returns the arguments of `TransformerStack` for position embeddings and their norm."""
        num_positions = POSITION_OFFSET + self.max_position_embeddings
        return {
            "position_embedding": init_embedding(
                rngs, num_positions, self.d_model, self.init_std, ("positions", "embed")
            ),
            "position_offset": POSITION_OFFSET,
            "embedding_norm": config.create_norm(),
        }


class BartClassifierConfig(BartConfig):
    """BART with a sequence classification head, such as bart-large-mnli."""

    name = "bart_classifier"
    transformers_class = "BartForSequenceClassification"
    bidirectional_only = True

    _: dataclasses.KW_ONLY
    labels: tuple[str, ...] = ()
    problem_type: ProblemType | None = None
    decoder_start_token_id: int = 2

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        id_to_label = dict(enumerate(config.pop("labels")))
        return config | {"model_type": "bart", "id2label": id_to_label}

    @property
    def source_format(self) -> None:
        return None

    def with_copy_head(self) -> Any:
        """Raises `InputError`, because a classifier generates no text."""
        return ModelConfig.with_copy_head(self)

    def build(self, rngs: nnx.Rngs) -> EncoderDecoderClassifier:
        pooler = Linear(self.d_model, self.d_model, stddev=self.init_std, rngs=rngs)
        output = Linear(self.d_model, len(self.labels), stddev=self.init_std, rngs=rngs)
        encoder, decoder = self._create_stacks(head_bias=None, rngs=rngs)
        return EncoderDecoderClassifier(
            encoder=encoder,
            decoder=decoder,
            pooler=pooler,
            output=output,
            labels=self.labels,
            decoder_start_token=self.decoder_start_token_id,
            problem_type=self.problem_type,
        )

    def get_weight_mapping(self) -> WeightMapping:
        return {
            **super().get_weight_mapping(),
            "pooler": "classification_head.dense",
            "output": "classification_head.out_proj",
        }


class MBartConfig(BartConfig):
    """mBART, which is BART with pre-norm blocks and a final norm on each stack."""

    name = "mbart"
    transformers_class = "MBartForConditionalGeneration"
    pre_norm = True
