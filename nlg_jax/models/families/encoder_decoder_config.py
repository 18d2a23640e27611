"""The base config of the pretrained encoder-decoder families, such as T5 and BART."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from flax import nnx

from nlg_jax.core.model import ForcedTokens
from nlg_jax.core.source import SourceFormat
from nlg_jax.layers.encoders import TransformerEncoder
from nlg_jax.layers.pointer_generator import CopyGate
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.config import ModelConfig
from nlg_jax.models.encoder_decoder import EncoderDecoder

# p_gen starts at 0.95, so that a new copy head barely changes a pretrained model's predictions.
INITIAL_GATE_LOGIT = 3.0


class EncoderDecoderConfig(ModelConfig, abstract=True):
    """The fields that the encoder-decoder families share.

    Attributes:
        d_model: The hidden size of the encoder and the decoder.
        copy: Whether the model has a pointer-generator head, which transformers cannot run.
        forced_bos_token_id: The first generated token, or None.
        forced_eos_token_id: The last token of an output that reaches the length limit, or None.
    """

    # transformers applies is_causal to both the encoder and the decoder, so it must be unset.
    required_config: ClassVar[Mapping[str, Any]] = {"is_causal": None, "is_encoder_decoder": True}

    _: dataclasses.KW_ONLY
    d_model: int
    copy: bool = False
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None

    def validate(self) -> None:
        for field in ("forced_bos_token_id", "forced_eos_token_id"):
            self.check_field(
                field,
                lambda token: token is None or 0 <= token < self.vocab_size,
                f"a token id from 0 to {self.vocab_size - 1}",
            )

    @property
    def forced_tokens(self) -> ForcedTokens:
        return ForcedTokens(self.forced_bos_token_id, self.forced_eos_token_id)

    @property
    def source_format(self) -> SourceFormat | None:
        return SourceFormat()

    @property
    def has_copy_head(self) -> bool:
        return self.copy

    def with_copy_head(self) -> Self:
        return dataclasses.replace(self, copy=True)

    def create_encoder_decoder(
        self, encoder: TransformerEncoder, decoder: CausalLM, rngs: nnx.Rngs
    ) -> EncoderDecoder:
        """Combines a family's two stacks.

        Args:
            encoder: The encoder stack.
            decoder: The decoder stack, which owns the token embedding and the LM head.
            rngs: Supplies the `params` keys of the copy gate.

        Returns:
            The model, with a copy head if `copy` is set.
        """
        assert self.source_format is not None
        gate = None
        if self.copy:
            gate = CopyGate(self.d_model, self.d_model, initial_logit=INITIAL_GATE_LOGIT, rngs=rngs)
        return EncoderDecoder(
            encoder=encoder,
            decoder=decoder,
            gate=gate,
            use_copy=self.copy,
            source_format=self.source_format,
            forced_tokens=self.forced_tokens,
        )
