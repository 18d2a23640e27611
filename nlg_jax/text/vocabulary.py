"""Trains a SentencePiece vocabulary."""

import dataclasses
import heapq
import io
import random
import re
from collections.abc import Iterable
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.text.huggingface.components import SPACE_MARK
from nlg_jax.text.sentencepiece import (
    FORMAT_NAME,
    MAX_WORD_LENGTH,
    SEPARATORS,
    SentencePieceTokenizer,
)

MAX_SIZE = 1_000_000

_MODEL_TYPES = {"bpe": "bpe", "unigram": "unigram", "character": "char", "word": "word"}
_WHITESPACE_TOKENS = ("\n", "\t")  # SentencePiece cannot learn these, so they are appended.
# No word contains a space, so no text matches these tokens, and "<unk>" is ordinary text.
_SPECIAL_TOKEN_OPTIONS: dict[str, Any] = {
    "unk_piece": f"<unknown{SPACE_MARK}text>",
    "bos_piece": f"<start{SPACE_MARK}of{SPACE_MARK}text>",
    "eos_piece": f"<end{SPACE_MARK}of{SPACE_MARK}text>",
}
# SentencePiece drops long lines, so they are split into chunks, before a space if possible.
_SPAN = rf"[^{SEPARATORS}]{{1,{MAX_WORD_LENGTH}}}"
_CHUNK = re.compile(rf"{_SPAN}(?![^ {SEPARATORS}])|{_SPAN}")
# Sums of such multiples are exact in float32, so every implementation sees the same ties.
_SCORE_RESOLUTION = 2.0**-10


@dataclasses.dataclass(slots=True)
class VocabularyConfig:
    """The options of `train_vocabulary`."""

    kind: str = "bpe"  # "bpe", "unigram", "character" or "word".
    size: int = 8000  # At most this many ids, including special and byte tokens.
    lossless: bool = True  # Use byte fallback (256 tokens) instead of the unknown token.
    character_coverage: float = 0.9995  # BPE and unigram give no token to rarer characters.
    sample_size: int = 200_000  # Train on at most this many chunks of up to 256 characters.

    def validate(self) -> None:
        """Raises `InputError` if an option is out of range."""
        if self.kind not in _MODEL_TYPES:
            raise make_unknown_name_error("vocabulary kind", self.kind, _MODEL_TYPES)
        reserved_count = (
            len(_SPECIAL_TOKEN_OPTIONS) + len(_WHITESPACE_TOKENS) + (256 if self.lossless else 0)
        )
        if not reserved_count < self.size <= MAX_SIZE:
            raise InputError(
                f"The vocabulary size must be from {reserved_count + 1} to {MAX_SIZE}, not "
                f"{self.size}: {reserved_count} ids are reserved."
            )
        if not 0.98 <= self.character_coverage <= 1:
            raise InputError(
                f"character_coverage must be from 0.98 to 1, not {self.character_coverage}."
            )
        if self.sample_size < 1:
            raise InputError(f"sample_size must be at least 1, not {self.sample_size}.")


def train_vocabulary(texts: Iterable[str], config: VocabularyConfig) -> SentencePieceTokenizer:
    """Trains a vocabulary on a deterministic uniform sample of `texts`.

    BPE (Sennrich et al., 2016) repeatedly merges the most frequent pair of adjacent tokens within
    words. Unigram (Kudo, 2018) prunes tokens to maximize the likelihood of the text, and segments
    a word by argmax sum log p(token); here log p is rounded to a multiple of 2^-10. Character and
    word vocabularies keep the most frequent characters or words. Text is never normalized.

    Args:
        texts: The training documents. They are iterated once, in bounded memory.
        config: The kind and size of the vocabulary.

    Returns:
        A tokenizer with at most `config.size` ids.

    Raises:
        InputError: If `config` is invalid, `texts` is blank, or `config.size` is too small for
            the characters of `texts`.
    """
    config.validate()
    chunks = (match[0] for text in texts for match in _CHUNK.finditer(text))
    generator = random.Random(0)
    sample = heapq.nsmallest(config.sample_size, chunks, key=lambda _: generator.random())
    if not any(chunk.strip() for chunk in sample):
        raise InputError("There is no text to train a vocabulary on. Check the file and the field.")
    model = _train_sentencepiece(sample, config)
    model.trainer_spec.model_prefix = FORMAT_NAME
    for piece in model.pieces:
        piece.score = round(piece.score / _SCORE_RESOLUTION) * _SCORE_RESOLUTION
    for text in _WHITESPACE_TOKENS:
        if all(piece.piece != text for piece in model.pieces):
            model.pieces.add(piece=text, type=ModelProto.SentencePiece.USER_DEFINED)
    return SentencePieceTokenizer(model)


def _train_sentencepiece(chunks: list[str], config: VocabularyConfig) -> ModelProto:
    output = io.BytesIO()
    is_subword = config.kind in ("bpe", "unigram")
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(chunks),
            model_writer=output,
            model_type=_MODEL_TYPES[config.kind],
            vocab_size=config.size - len(_WHITESPACE_TOKENS),
            hard_vocab_limit=False,
            byte_fallback=config.lossless,
            character_coverage=config.character_coverage if is_subword else 1.0,
            # Under byte fallback, U+2581 would decode to itself and not to a space.
            required_chars=SPACE_MARK if is_subword else "",
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            unk_surface=" <unk>" if config.kind == "word" else "<unk>",
            minloglevel=2,
            **_SPECIAL_TOKEN_OPTIONS,
        )
    except RuntimeError as error:
        match = re.search(r"smaller than required_chars. \d+ vs (\d+)", str(error))
        if not match:
            raise
        min_size = int(match[1]) + len(_WHITESPACE_TOKENS)
        raise InputError(
            f"A vocabulary of size {config.size} cannot hold the characters of this text. Raise "
            f"the size above {min_size}, or lower character_coverage."
        ) from None
    return ModelProto.FromString(output.getvalue())
