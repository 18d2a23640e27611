"""Collates unlabeled text for masked LM and denoising objectives, which add the noise later."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlg_jax.core.batch import Batch
from nlg_jax.core.errors import InputError
from nlg_jax.core.source import Source
from nlg_jax.text.tokenizer import SpecialTokenTemplate


class DenoisingCollator(NamedTuple):
    """Builds batches in which each row is one text that is also its own target.

    Attributes:
        encoder_template: The special tokens around the encoder's input.
        decoder_template: The special tokens around the decoder's sequence, including its start
            token. None for an encoder-only model.
        end_token: The token that ends each document of the corpus.
    """

    encoder_template: SpecialTokenTemplate
    decoder_template: SpecialTokenTemplate | None
    end_token: int

    @property
    def special_token_count(self) -> int:
        """The number of positions in a row that special tokens occupy."""
        if self.decoder_template is None:
            return self.encoder_template.token_count
        # Shifting the decoder's sequence into inputs and targets removes one position.
        return max(self.encoder_template.token_count, self.decoder_template.token_count - 1)

    def get_max_text_length(self, max_length: int) -> int:
        """Returns the number of text tokens that fit in a row. Raises `InputError` if none do."""
        if max_length <= self.special_token_count:
            raise InputError(
                f"max_length must be above {self.special_token_count}, for the special tokens."
            )
        return max_length - self.special_token_count

    def extract_text(self, segment: np.ndarray) -> list[int]:
        """Returns the targets of a segment from `Corpus.load_segments`, without an end token."""
        targets = segment[1:-1] if segment[-1] == self.end_token else segment[1:]
        return targets.tolist()

    def collate(self, texts: Sequence[list[int]], batch_size: int, padded_length: int) -> Batch:
        """Adds the special tokens and pads.

        Args:
            texts: Token ids without special tokens. An empty text gives a row of padding.
            batch_size: B, at least `len(texts)`.
            padded_length: T, which is also the source length S.

        Returns:
            For an encoder-only model, a batch whose targets equal its inputs. Otherwise, a batch
            with the texts both as `source` and as the shifted decoder inputs and targets.
        """

        def wrap_and_pad(template: SpecialTokenTemplate, length: int) -> Source:
            rows = [np.array(template.wrap(text) if text else [], np.int32) for text in texts]
            return Source.stack([row[:, None] for row in rows], batch_size, length)

        source = wrap_and_pad(self.encoder_template, padded_length)
        positions = np.arange(padded_length, dtype=np.int32)
        if self.decoder_template is None:
            return Batch(
                inputs=source.tokens,
                targets=source.tokens,
                positions=positions * source.mask,
                segment_ids=source.mask.astype(np.int32),
            )
        sequence = wrap_and_pad(self.decoder_template, padded_length + 1)
        target_mask = sequence.mask[:, 1:]
        return Batch(
            inputs=sequence.tokens[:, :-1],
            targets=sequence.tokens[:, 1:],
            positions=positions * target_mask,
            segment_ids=target_mask.astype(np.int32),
            source=source,
        )
