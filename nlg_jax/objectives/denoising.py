"""BART's denoising objective.

The noise functions take one text, as token ids [S] padded on the right, and are vmapped over the
batch. All shapes are static, so a token is deleted by sorting it behind the valid tokens.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from nlg_jax.core.batch import Batch
from nlg_jax.core.capabilities import ModelCapabilities
from nlg_jax.core.errors import InputError
from nlg_jax.core.model import Model
from nlg_jax.core.source import Source
from nlg_jax.objectives.reconstruction import ReconstructionTerm, VocabMetadata


class Denoising(ReconstructionTerm):
    """The negative log-likelihood of a text, given a noisy copy (Lewis et al., 2020, section 2.2).

    The defaults are those of the paper's final model. The noise functions are applied in the order
    of the attributes, and never change the special tokens around a text. Unlike in the authors'
    code, spans never overlap, so infilling removes exactly the requested fraction.

    Attributes:
        shuffle: The probability that the sentences of a text are permuted.
        rotate: The probability that a text is rotated to start at a random word.
        infill: The fraction of words to remove, in spans that are each replaced by one mask token.
        span: The mean of the Poisson distribution of span lengths. A span of length 0 inserts a
            mask token if the row has free capacity.
        unit: Whether spans and rotations are measured in words or in tokens. In a script without
            spaces, each token that starts with a letter counts as a word.
        mask: The probability that a token is replaced by the mask token.
        delete: The probability that a token is deleted.
    """

    _: dataclasses.KW_ONLY
    shuffle: float = 1.0
    rotate: float = 0.0
    infill: float = 0.3
    span: float = 3.0
    unit: Literal["word", "token"] = "word"
    mask: float = 0.0
    delete: float = 0.0

    def validate(self) -> None:
        for name in ("shuffle", "rotate", "infill", "mask", "delete"):
            self.check_field(name, lambda value: 0 <= value <= 1, "from 0 to 1")
        self.check_field("span", lambda length: length >= 1, "at least 1")

    def check(self, model: Model) -> None:
        source_format = ModelCapabilities(model).source_format
        if source_format is None or source_format.spelling_length:
            raise InputError(
                "denoising needs an encoder and a decoder without character inputs, such as BART "
                "or T5. For this model, use likelihood, or masked_lm if it is BERT or RoBERTa."
            )

    def corrupt(self, batch: Batch, vocab: VocabMetadata, key: jax.Array) -> Batch:
        assert batch.source is not None
        num_prefix, num_suffix = vocab.num_prefix_tokens, vocab.num_suffix_tokens
        num_special = num_prefix + num_suffix

        def corrupt_row(tokens: jax.Array, length: jax.Array, key: jax.Array) -> Source:
            text = jnp.roll(tokens, -num_prefix)[: len(tokens) - num_special]
            text_length = jnp.maximum(length - num_special, 0)
            text, text_length = self._add_noise(text, text_length, vocab, key)
            suffix = jax.lax.dynamic_slice(tokens, (length - num_suffix,), (num_suffix,))
            row = jnp.concatenate([tokens[:num_prefix], text, suffix])
            row = jax.lax.dynamic_update_slice(row, suffix, (num_prefix + text_length,))
            mask = (jnp.arange(len(row)) < text_length + num_special) & (length > 0)
            return Source(row, mask)

        tokens = jnp.asarray(batch.source.tokens)
        lengths = batch.source.mask.sum(axis=1)
        keys = jax.random.split(key, len(tokens))
        return batch._replace(source=jax.vmap(corrupt_row)(tokens, lengths, keys))

    def _add_noise(
        self, tokens: jax.Array, length: jax.Array, vocab: VocabMetadata, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies all noise to a text without special tokens. Returns its tokens [S] and length."""
        assert vocab.mask_token is not None
        keys = iter(jax.random.split(key, 7))

        def sample_bernoulli(probability: float, shape: tuple[int, ...] = ()) -> jax.Array:
            return jax.random.bernoulli(next(keys), jnp.float32(probability), shape)

        # Find the boundaries before reordering: the first word has no leading space to mark it.
        capacity = len(tokens)
        indices = jnp.arange(capacity)
        is_valid = indices < length
        starts_word = jnp.asarray(vocab.starts_word)[tokens] | (indices == 0)
        follows_sentence_end = jnp.roll(jnp.asarray(vocab.ends_sentence)[tokens], 1) & (indices > 0)
        sentence_ids = jnp.cumsum(starts_word & follows_sentence_end)
        starts_unit = is_valid if self.unit == "token" else is_valid & starts_word

        # Sentence permutation. With equal ranks, the stable sort keeps the original order.
        ranks = jax.random.permutation(next(keys), capacity)[sentence_ids]
        ranks = jnp.where(sample_bernoulli(self.shuffle), ranks, 0)
        order = jnp.argsort(jnp.where(is_valid, ranks, capacity), stable=True)

        # Document rotation.
        offset = jax.random.categorical(next(keys), jnp.where(starts_unit[order], 0.0, -jnp.inf))
        offset = jnp.where(sample_bernoulli(self.rotate), offset, 0)
        order = order[jnp.where(is_valid, (indices + offset) % jnp.maximum(length, 1), indices)]
        tokens, starts_unit = tokens[order], starts_unit[order]

        if self.infill:
            tokens, is_valid = self._mask_spans(
                tokens, is_valid, starts_unit, vocab.mask_token, next(keys)
            )

        # Token masking and deletion. The mask tokens of the spans are never deleted.
        is_masked = sample_bernoulli(self.mask, tokens.shape)
        is_deleted = sample_bernoulli(self.delete, tokens.shape) & (tokens != vocab.mask_token)
        is_valid &= ~is_deleted
        tokens = jnp.where(is_masked, vocab.mask_token, tokens)
        return tokens[jnp.argsort(~is_valid, stable=True)], is_valid.sum()

    def _mask_spans(
        self,
        tokens: jax.Array,
        is_valid: jax.Array,
        starts_unit: jax.Array,
        mask_token: int,
        key: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Text infilling: replaces random spans of units (words or tokens) by one mask token each.

        Args:
            tokens: Token ids [S].
            is_valid: [S], false at padding.
            starts_unit: [S], true at the first token of each unit.
            mask_token: The id of the mask token.
            key: The random key.

        Returns:
            The new `tokens` and `is_valid`.
        """
        length_key, position_key = jax.random.split(key)
        capacity = len(tokens)
        unit_ids = jnp.cumsum(starts_unit) - 1
        num_units = starts_unit.sum()
        num_removed = jnp.ceil(self.infill * num_units - 1e-4).astype(jnp.int32)

        # Sample S span lengths, and truncate them so that they sum to exactly num_removed. Spans
        # that start after that total are unused, and the last span takes any remainder.
        cumulative_lengths = jnp.cumsum(jax.random.poisson(length_key, self.span, (capacity,)))
        cumulative_lengths = jnp.minimum(cumulative_lengths, num_removed).at[-1].set(num_removed)
        span_lengths = jnp.diff(cumulative_lengths, prepend=0)
        is_used = cumulative_lengths - span_lengths < num_removed
        # An empty span makes the text longer, so keep only as many as fit.
        is_empty = span_lengths == 0
        num_free = capacity - (is_valid.sum() - num_removed) - jnp.sum(is_used & ~is_empty)
        is_used &= ~is_empty | (jnp.cumsum(is_used & is_empty) <= num_free)

        # Assign each span to a random gap between the remaining units, so that none overlap.
        gaps = jax.random.randint(position_key, (capacity,), 0, num_units - num_removed + 1)
        order = jnp.argsort(gaps)
        gaps, span_lengths, is_used = gaps[order], span_lengths[order], is_used[order]
        span_starts = gaps + jnp.cumsum(span_lengths) - span_lengths
        boundaries = jnp.zeros(capacity + 1, jnp.int32)
        boundaries = boundaries.at[span_starts].add(1).at[span_starts + span_lengths].add(-1)
        is_outside_spans = jnp.cumsum(boundaries)[unit_ids] == 0

        # Merge S mask tokens with the S text tokens by sorting both on their unit index.
        merged_tokens = jnp.concatenate([jnp.full(capacity, mask_token), tokens])
        is_kept = jnp.concatenate([is_used, is_valid & is_outside_spans])
        sort_keys = jnp.where(is_kept, jnp.concatenate([span_starts, unit_ids]), capacity + 1)
        order = jnp.argsort(sort_keys, stable=True)[:capacity]
        return merged_tokens[order], is_kept[order]
