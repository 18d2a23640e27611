"""Prompt lookup decoding (Saxena, 2023): draft tokens from n-gram matches in the text or source."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.hypotheses import History
from nlg_jax.decoding.token_search import TokenSearchState

MIN_MATCH_LENGTH = 2
MAX_MATCH_LENGTH = 16


class LookupBackoffState(NamedTuple):
    """Makes a row propose less often while its draft tokens are being rejected."""

    min_match_length: jax.Array  # [B], the shortest suffix match that triggers a proposal.
    has_proposed: jax.Array  # [B], whether the row proposed draft tokens in the last step.


@dataclasses.dataclass(frozen=True)
class PromptLookupProposer:
    """A `DraftProposer` that copies the tokens after the longest earlier match of the suffix.

    Attributes:
        num_draft_tokens: K.
        row_axes: 0, or None to disable continuous batching.
    """

    num_draft_tokens: int
    row_axes: int | None = 0
    always_proposes: ClassVar[bool] = False

    def init(self, context: DecodeContext) -> LookupBackoffState:
        return LookupBackoffState(
            min_match_length=jnp.full(context.batch_size, MIN_MATCH_LENGTH),
            has_proposed=jnp.zeros_like(context.is_valid_row),
        )

    def propose(
        self,
        context: DecodeContext,
        state: LookupBackoffState,
        search_state: TokenSearchState,
        num_accepted: jax.Array,
        num_rejected: jax.Array,
    ) -> tuple[jax.Array, LookupBackoffState]:
        # Verifying draft tokens costs almost two decode steps, so one accepted token only breaks
        # even. The threshold is unchanged if the batch skipped the verification.
        adjustment = jnp.select(
            [num_accepted > 1, num_rejected + num_accepted == 0, num_accepted == 1],
            [-1, 0, 1],
            default=2,
        )
        min_match_length = state.min_match_length + jnp.where(state.has_proposed, adjustment, 0)
        min_match_length = jnp.clip(min_match_length, MIN_MATCH_LENGTH, MAX_MATCH_LENGTH)

        def look_up_row(row: jax.Array, history: History) -> tuple[jax.Array, jax.Array]:
            tokens = jnp.where(history.mask, history.tokens, -1)
            length = history.length
            source = context.prompt.source
            if source is not None:
                source_tokens = jnp.where(source.mask[row], source.tokens[row], -1)
                tokens = jnp.concatenate([source_tokens, tokens])
                length += len(source_tokens)
            return _find_continuation(tokens, length, self.num_draft_tokens)

        draft_tokens, match_length = context.map_histories(look_up_row, search_state.hypotheses)
        has_proposed = match_length[:, 0] >= min_match_length
        draft_tokens = jnp.where(has_proposed[:, None], draft_tokens[:, 0], -1)
        return draft_tokens, LookupBackoffState(min_match_length, has_proposed)


def _find_continuation(
    tokens: jax.Array, length: jax.Array, num_draft_tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Finds the longest earlier occurrence of a suffix of `tokens[:length]`.

    Args:
        tokens: [T], with -1 as padding.
        length: The index after the last token.
        num_draft_tokens: K.

    Returns:
        The tokens [K] that follow the occurrence, and the length of the matching suffix.
    """
    # Both windows are reversed: element j is the token j + 1 positions before the index.
    padded = jnp.pad(tokens, (MAX_MATCH_LENGTH, 0), constant_values=-1)
    offsets = jnp.arange(MAX_MATCH_LENGTH)[::-1]
    windows = padded[jnp.arange(len(tokens))[:, None] + offsets]  # [T, MAX_MATCH_LENGTH]
    suffix = padded[length + offsets]
    is_mismatch = (windows != suffix) | (suffix < 0)
    match_lengths = jnp.where(is_mismatch, offsets[::-1], MAX_MATCH_LENGTH).min(axis=1)
    match_lengths *= tokens >= 0
    # Ties go to the latest match. A continuation that reaches `length` repeats periodically.
    start = len(tokens) - 1 - jnp.argmax(match_lengths[::-1])
    draft_indices = start + jnp.arange(num_draft_tokens) % jnp.maximum(length - start, 1)
    return tokens[draft_indices], match_lengths.max()
