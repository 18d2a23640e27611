"""Incremental detokenization, for streaming and for per-token displays."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nlg_jax.generation.stop_strings import find_stop_string, strip_partial_stop_string
from nlg_jax.text.token_bytes import REPLACEMENT_CHARACTER

if TYPE_CHECKING:
    from nlg_jax.generation.tokenized_model import TokenizedModel

MAX_TOKENS_PER_CHARACTER = 4  # The longest UTF-8 sequence, at one byte per token.


class IncrementalDetokenizer[Token]:
    """Converts a growing token sequence to text, and withholds text that may still change.

    A token that is decoded alone can lose its leading space or be part of a character. New tokens
    are therefore decoded after the earlier ones, and the text already returned is skipped.

    Args:
        decode: Converts tokens to text.
        stop_strings: Text is withheld from the start of a complete or partial stop string.
        invalid_byte_tokens: Tokens that decode to invalid UTF-8. With byte fallback, as in Llama,
            one invalid byte turns all adjacent byte tokens into U+FFFD, even those that formed
            complete characters. Text that appending these tokens would change is withheld.

    Attributes:
        offset: The number of characters of the decoded text that have been returned.
        has_pending_text: Whether the latest call of `decode_next` withheld text.
    """

    def __init__(
        self,
        decode: Callable[[list[Token]], str],
        *,
        stop_strings: Sequence[str] = (),
        invalid_byte_tokens: Sequence[Token] = (),
    ) -> None:
        self._decode = decode
        self._stop_strings = stop_strings
        self._invalid_byte_tokens = invalid_byte_tokens
        self._tokens: list[Token] = []
        self.offset = 0
        self.has_pending_text = False

    def decode_next(self, tokens: Sequence[Token], *, flush: bool = False) -> str:
        """Appends tokens to the sequence.

        Args:
            tokens: The new tokens.
            flush: Whether to also return the text that later tokens could change.

        Returns:
            The text that follows all previously returned text.
        """
        self._tokens.extend(tokens)
        text = self._decode(self._tokens)
        stable_text = text if flush else self._get_stable_prefix(text)
        new_text = stable_text[self.offset :]
        self.offset += len(new_text)
        self.has_pending_text = self.offset < len(text)
        return new_text

    def truncate_context(self, token_count: int) -> None:
        """Keeps only the last `token_count` tokens, which bounds the cost of `decode_next`."""
        self._tokens = self._tokens[-token_count:]
        self.offset = len(self._decode(self._tokens))

    def _get_stable_prefix(self, text: str) -> str:
        text = text[: find_stop_string(text, self._stop_strings)]
        if self._invalid_byte_tokens:
            corrupted_text = self._decode([*self._tokens, *self._invalid_byte_tokens])
            text = os.path.commonprefix([text, corrupted_text])  # noqa: RUF071
        return strip_partial_stop_string(text.rstrip(REPLACEMENT_CHARACTER), self._stop_strings)


def get_token_texts(lm: TokenizedModel, tokens: Sequence[int | str]) -> list[str]:
    """Computes the text that each token adds.

    Args:
        lm: The model whose tokenizer decodes the tokens.
        tokens: Token ids. For a conditional model, copied OOV words may appear as strings.

    Returns:
        One string per token. A character that spans several tokens is assigned to the last one.
    """
    detokenizer: IncrementalDetokenizer[Any] = IncrementalDetokenizer(
        (lm.processor or lm.tokenizer).decode
    )
    token_texts = []
    chunks: list[str] = []  # One per token since the last complete character.
    for index, token in enumerate(tokens):
        flush = index == len(tokens) - 1 or len(chunks) + 1 == MAX_TOKENS_PER_CHARACTER
        chunks.append(detokenizer.decode_next([token], flush=flush))
        if detokenizer.has_pending_text:
            token_texts.append("")
        else:
            token_texts.append("".join(chunks))
            detokenizer.truncate_context(len(chunks))
            chunks = []
    return token_texts
