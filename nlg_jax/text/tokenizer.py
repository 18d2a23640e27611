"""The tokenizer interface, and the template of special tokens around a text."""

import abc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nlg_jax.core.errors import InputError

if TYPE_CHECKING:
    from nlg_jax.text.chat_template import ChatTemplate


class SpecialTokenTemplate(NamedTuple):
    """The special token ids that are added before and after a text, such as [CLS] and [SEP]."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @property
    def token_count(self) -> int:
        """The number of tokens that `wrap` adds."""
        return len(self.prefix) + len(self.suffix)

    def wrap(self, tokens: Sequence[int]) -> list[int]:
        """Returns `tokens` between the prefix and the suffix."""
        return [*self.prefix, *tokens, *self.suffix]


class Tokenizer(abc.ABC):
    """Maps text to token ids and back. Callers add any start and end token.

    A subclass implements `vocab_size`, `fingerprint`, `encode`, `decode` and `save`.

    Attributes:
        unknown_token: The id of out-of-vocabulary (OOV) text, or None if no text is OOV.
        whole_words: Whether each token is a whole space-delimited word.
        special_token_template: What transformers adds to a text with `add_special_tokens=True`.
        mask_token: The id of the mask token, if the vocabulary has one.
        special_tokens: The ids of all special tokens.
    """

    unknown_token: int | None = None
    whole_words: bool = False
    special_token_template: SpecialTokenTemplate = SpecialTokenTemplate()
    mask_token: int | None = None
    special_tokens: tuple[int, ...] = ()

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The number of token ids, including special tokens."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest that is equal for two tokenizers if and only if their vocabularies are equal."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the token ids of `text`, without adding special tokens."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Converts token ids to text.

        Args:
            tokens: Token ids. A model's embedding can have more than `vocab_size` rows, so larger
                ids are valid and decode to the empty string.

        Returns:
            The decoded text.
        """

    @abc.abstractmethod
    def save(self, directory: Path) -> None:
        """Writes the files from which this tokenizer can be loaded to `directory`."""

    def export(self, directory: Path) -> None:
        """Writes the files from which transformers can load this tokenizer to `directory`."""
        self.save(directory)

    def encode_with_oov(self, text: str) -> list[int | str]:
        """Encodes `text`, and keeps each out-of-vocabulary span as a string.

        Args:
            text: The text to encode.

        Returns:
            The result of `encode`, with each `unknown_token` replaced by the text that it covers.
        """
        return list(self.encode(text))

    def encode_source(self, text: str) -> list[int | str]:
        """Encodes the input of an encoder-decoder model.

        Args:
            text: The source text.

        Returns:
            The result of `encode_with_oov`, unless sources are segmented differently from targets.
        """
        return self.encode_with_oov(text)

    def id_to_token(self, token: int) -> str | None:
        """Returns the vocabulary entry of `token`, such as "<0xE2>", or None if it has none."""
        return None

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Encodes two texts as one classifier input.

        Args:
            first: The first text, such as a premise.
            second: The second text, such as a hypothesis.

        Returns:
            The token ids, including special tokens, and the token type id of each.

        Raises:
            InputError: If the tokenizer has no template for text pairs.
        """
        raise InputError("This tokenizer has no template for a pair of texts.")

    def get_chat_template(self) -> "ChatTemplate":
        """Returns the checkpoint's chat template, or raises `InputError` if it has none."""
        raise InputError(
            "This model has no chat template. Use an instruction-tuned one, or plain prompts."
        )

    def decode_continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """Decodes `tokens` in the context of `prompt`.

        Without the context, SentencePiece would drop a leading space.

        Args:
            prompt: The preceding token ids.
            tokens: The generated token ids.

        Returns:
            The text that `tokens` append to the prompt's text.
        """
        prompt_text = self.decode(prompt)
        full_text = self.decode([*prompt, *tokens])
        # `prompt_text` is not a prefix of `full_text` if the prompt ends inside a UTF-8 sequence.
        shared_text = os.path.commonprefix([prompt_text, full_text])  # noqa: RUF071
        return full_text[len(shared_text) :]
