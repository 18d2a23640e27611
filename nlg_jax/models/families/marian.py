"""Marian (Junczys-Dowmunt et al., 2018), the OPUS-MT models (Tiedemann and Thottingal, 2020)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.errors import InputError
from nlg_jax.core.model import ForcedTokens
from nlg_jax.layers.block_config import BlockConfig
from nlg_jax.layers.encoders import TransformerEncoder
from nlg_jax.layers.position_encoding import compute_sinusoidal_embeddings
from nlg_jax.layers.stack import TransformerStack
from nlg_jax.models.causal_lm import CausalLM
from nlg_jax.models.families.bart import BartConfig


class MarianStack(TransformerStack):
    """A stack with sinusoidal position embeddings in Marian's layout: sines, then cosines."""

    def _add_position_embeddings(self, embedded: jax.Array, positions: jax.Array) -> jax.Array:
        """Adds the embeddings of `positions` [B or 1, 1, T] to `embedded` [B, W, T, D]."""
        interleaved = compute_sinusoidal_embeddings(positions, embedded.shape[-1])
        sinusoids = jnp.concatenate([interleaved[..., 0::2], interleaved[..., 1::2]], axis=-1)
        return embedded + sinusoids.astype(embedded.dtype)


class MarianEncoder(MarianStack, TransformerEncoder):
    """A `TransformerEncoder` with Marian's position embeddings."""


class MarianDecoder(MarianStack, CausalLM):
    """A `CausalLM` with Marian's position embeddings."""


class MarianConfig(BartConfig):
    """BART's post-norm blocks, with sinusoidal position embeddings and no embedding norm.

    The fields are those of transformers' `MarianConfig`. The position embeddings are computed, so
    a stored copy of them is ignored. Separate source and target embeddings are not implemented.
    Unlike in transformers, the padding token's embedding gets a gradient as the decoder's input.

    Attributes:
        pad_token_id: The padding token, which transformers needs to load an export.
        suppressed_tokens: The tokens that no decoder generates: the one-token entries of the
            checkpoint's `bad_words_ids`. OPUS-MT bans the padding token, which the conversion to
            transformers appended to a vocabulary that was trained without it.
    """

    name = "marian"
    transformers_class = "MarianMTModel"
    unused_tensor_pattern = r".*coder\.embed_positions\.weight"
    encoder_class = MarianEncoder
    decoder_class = MarianDecoder
    required_config: ClassVar[Mapping[str, Any]] = {
        **BartConfig.required_config,
        "share_encoder_decoder_embeddings": True,
    }

    _: dataclasses.KW_ONLY
    vocab_size: int = 58101
    pad_token_id: int | None = None
    suppressed_tokens: tuple[int, ...] = ()

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Any:
        architecture = super().from_dict(
            {**config, "suppressed_tokens": _parse_suppressed_tokens(config)}
        )
        if config.get("decoder_vocab_size") not in (None, architecture.vocab_size):
            raise InputError(
                f"{cls.name}: decoder_vocab_size={config['decoder_vocab_size']!r:.80} must equal "
                f"vocab_size={architecture.vocab_size}, because both stacks share one embedding."
            )
        return architecture

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        del config["suppressed_tokens"]  # generation_config.json stores them as bad_words_ids.
        return config

    def validate(self) -> None:
        super().validate()
        self.check_field(
            "suppressed_tokens",
            lambda tokens: all(token in range(self.vocab_size) for token in tokens),
            f"token ids from 0 to {self.vocab_size - 1} (they are read from bad_words_ids)",
        )

    @property
    def forced_tokens(self) -> ForcedTokens:
        return dataclasses.replace(super().forced_tokens, suppressed=tuple(self.suppressed_tokens))

    def _create_embedding_kwargs(self, config: BlockConfig, rngs: nnx.Rngs) -> dict[str, Any]:
        return {}  # `MarianStack` computes the position embeddings.


def _parse_suppressed_tokens(config: Mapping[str, Any]) -> list[int]:
    """Returns the one-token entries of `bad_words_ids`. As in transformers, EOS is never banned."""
    bad_words = config.get("bad_words_ids") or []
    if not isinstance(bad_words, list) or not all(isinstance(word, list) for word in bad_words):
        raise InputError(f"bad_words_ids must be a list of lists of ids, not {bad_words!r:.80}.")
    eos_token_id = config.get("eos_token_id")
    end_tokens = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    return [word[0] for word in bad_words if len(word) == 1 and word[0] not in end_tokens]
