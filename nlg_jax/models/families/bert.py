"""BERT (Devlin et al., 2019) and RoBERTa (Liu et al., 2019)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from flax import nnx

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import ProblemType
from nlg_jax.layers.block import create_block
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.linear import Linear, init_embedding
from nlg_jax.models.config import ModelConfig, parse_labels
from nlg_jax.models.encoder_only import EncoderOnlyModel, MaskedLanguageModel, SequenceClassifier
from nlg_jax.models.weight_mapping import WeightMapping, add_prefixes

# For each value of `head`, the suffix of the transformers class name.
CLASS_SUFFIXES = {
    "masked_lm": "ForMaskedLM",
    "classifier": "ForSequenceClassification",
    "none": "Model",
}
BLOCK_WEIGHTS: WeightMapping = {
    "attention.query_key_value": (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    ),
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.expand": "intermediate.dense",
    "feed_forward.contract": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
ENCODER_WEIGHTS: WeightMapping = {
    "token_embedding": "embeddings.word_embeddings.weight",
    "position_embedding": "embeddings.position_embeddings.weight",
    "type_embedding": "embeddings.token_type_embeddings.weight",
    "embedding_norm": "embeddings.LayerNorm",
    **add_prefixes("blocks.{}.", "encoder.layer.{}.", BLOCK_WEIGHTS),
}


class BertConfig(ModelConfig):
    """Most fields are those of transformers' `BertConfig`. The defaults are BERT-base.

    Attributes:
        class_prefix: The prefix of the transformers class names.
        head_weights: The checkpoint names of the heads' parameters.
        head: The head on the encoder, which `from_dict` derives from `architectures`.
        labels: The labels of a classification head.
        sep_token_id: The separator token, which `with_special_tokens` sets from the tokenizer.
        mask_token_id: The mask token, set in the same way.
        special_token_ids: All special tokens, set in the same way.
    """

    name = "bert"
    class_prefix: ClassVar[str] = "Bert"
    bidirectional_only = True
    dropout_fields = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    base_model_prefix = "bert."
    unused_tensor_pattern = r"(.*\.)?(position_ids|(pooler|seq_relationship)\..*)"
    required_config: ClassVar[Mapping[str, Any]] = dict.fromkeys(
        ("is_causal", "is_encoder_decoder", "add_cross_attention"), False
    )
    head_weights: ClassVar[WeightMapping] = {
        "head_input": "cls.predictions.transform.dense",
        "head_norm": "cls.predictions.transform.LayerNorm",
        "head_bias": "cls.predictions.bias",
        "pooler": "bert.pooler.dense",
        "output": "classifier",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    tie_word_embeddings: Literal[True] = True
    head: Literal["masked_lm", "classifier", "none"] = "masked_lm"
    labels: tuple[str, ...] = ("LABEL_0", "LABEL_1")
    problem_type: ProblemType | None = None
    sep_token_id: int = 0
    mask_token_id: int = 0
    special_token_ids: tuple[int, ...] = ()

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        class_name = (config.get("architectures") or ["ForMaskedLM"])[0]
        suffix = class_name.replace("ForPreTraining", "ForMaskedLM").removeprefix(cls.class_prefix)
        suffix_to_head = {suffix: head for head, suffix in CLASS_SUFFIXES.items()}
        if suffix not in suffix_to_head:
            supported = ", ".join(cls.class_prefix + suffix for suffix in suffix_to_head)
            raise InputError(f"The head of {class_name} is not supported. Use one of: {supported}.")
        overrides = {
            "head": suffix_to_head[suffix],
            "labels": parse_labels(config),
            "sep_token_id": 0,
            "mask_token_id": 0,
        }
        return super().from_dict({**config, **overrides})

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        id_to_label = dict(enumerate(config.pop("labels")))
        return config | {"id2label": id_to_label}

    @property
    def transformers_class(self) -> str:
        return self.class_prefix + CLASS_SUFFIXES[self.head]

    def validate(self) -> None:
        self.check_sizes("type_vocab_size", "hidden_size", "intermediate_size")
        self.check_sizes("max_position_embeddings", "num_hidden_layers", "num_attention_heads")
        self.check_divisible("hidden_size", self.num_attention_heads)
        self.check_activation("hidden_act")

    def with_special_tokens(
        self, end_token: int, mask_token: int | None, special_tokens: tuple[int, ...]
    ) -> Self:
        if mask_token is None and self.head == "masked_lm":
            raise InputError(
                f"{self.name} with a masked LM head needs a mask token, but its tokenizer has "
                "none. Set mask_token in tokenizer_config.json."
            )
        return dataclasses.replace(
            self,
            sep_token_id=end_token,
            mask_token_id=mask_token or 0,
            special_token_ids=special_tokens,
        )

    def with_training_length(self, max_length: int) -> Self:
        # Position embeddings past `max_length` would stay untrained, so by default omit them.
        if self.max_position_embeddings != BertConfig.max_position_embeddings:
            return self
        return dataclasses.replace(self, max_position_embeddings=self._position_offset + max_length)

    def build(self, rngs: nnx.Rngs) -> EncoderOnlyModel:
        hidden_size = self.hidden_size
        stddev = self.initializer_range
        block_config = BlockConfig(
            hidden_size=hidden_size,
            num_heads=self.num_attention_heads,
            intermediate_size=self.intermediate_size,
            activation=self.hidden_act,
            norm_epsilon=self.layer_norm_eps,
            pre_norm=False,
            residual_dropout=self.hidden_dropout_prob,
            attention_dropout=self.attention_probs_dropout_prob,
            input_stddev=stddev,
            output_stddev=stddev,
        )
        encoder_kwargs: dict[str, Any] = {
            "token_embedding": init_embedding(rngs, self.vocab_size, hidden_size, stddev),
            "type_embedding": init_embedding(
                rngs, self.type_vocab_size, hidden_size, stddev, ("types", "embed")
            ),
            "position_embedding": init_embedding(
                rngs, self.max_position_embeddings, hidden_size, stddev, ("positions", "embed")
            ),
            "position_offset": self._position_offset,
            "context_length": self.max_position_embeddings - self._position_offset,
            "embedding_norm": block_config.create_norm(),
            "blocks": [
                create_block(block_config, rngs=rngs) for _ in range(self.num_hidden_layers)
            ],
            "embedding_dropout": self.hidden_dropout_prob,
        }
        if self.head == "none":
            return EncoderOnlyModel(**encoder_kwargs)
        if self.head == "classifier":
            return SequenceClassifier(
                output=Linear(hidden_size, len(self.labels), stddev=stddev, rngs=rngs),
                pooler=Linear(hidden_size, hidden_size, stddev=stddev, rngs=rngs),
                labels=self.labels,
                problem_type=self.problem_type,
                **encoder_kwargs,
            )
        return MaskedLanguageModel(
            head_input=Linear(hidden_size, hidden_size, stddev=stddev, rngs=rngs),
            activation=self._head_activation,
            head_norm=block_config.create_norm(),
            mask_token=self.mask_token_id,
            closing_token=self.sep_token_id,
            special_tokens=self.special_token_ids,
            **encoder_kwargs,
        )

    def get_weight_mapping(self) -> WeightMapping:
        return {**add_prefixes("", self.base_model_prefix, ENCODER_WEIGHTS), **self.head_weights}

    def get_tied_weights(self) -> dict[str, str]:
        head = str(self.head_weights["head_bias"]).removesuffix(".bias")
        embedding = f"{self.base_model_prefix}{ENCODER_WEIGHTS['token_embedding']}"
        return {f"{head}.decoder.weight": embedding, f"{head}.decoder.bias": f"{head}.bias"}

    @property
    def _position_offset(self) -> int:
        return 0

    @property
    def _head_activation(self) -> str:
        return self.hidden_act


class RobertaConfig(BertConfig):
    """RoBERTa, whose positions start after `pad_token_id` and whose LM head always uses GELU."""

    name = "roberta"
    class_prefix = "Roberta"
    base_model_prefix = "roberta."
    head_weights: ClassVar[WeightMapping] = {
        "head_input": "lm_head.dense",
        "head_norm": "lm_head.layer_norm",
        "head_bias": "lm_head.bias",
        "pooler": "classifier.dense",
        "output": "classifier.out_proj",
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 50265
    pad_token_id: int = 1

    @property
    def _position_offset(self) -> int:
        return self.pad_token_id + 1

    @property
    def _head_activation(self) -> str:
        return "gelu"
