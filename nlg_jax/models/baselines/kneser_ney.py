"""The interpolated Kneser-Ney n-gram model (Kneser and Ney, 1995; Chen and Goodman, 1998).

The contexts form a suffix trie: a child context prepends one older token to its parent. The
contexts of each length have consecutive ids, so a lookup needs no n-gram key that could overflow,
and every table on the device is int32.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nlg_jax.core.errors import InputError
from nlg_jax.models.baselines.count_based import CountBasedConfig, LookupOutput
from nlg_jax.models.baselines.markov import MarkovModel

UNSEEN_CONTEXT_ID = 0  # Its row is empty in every table.
FIRST_CONTEXT_ID = 1
MAX_ORDER = 32


class KneserNeyConfig(CountBasedConfig):
    """P(w | c) = [max(N(cw) − D, 0) + D · N₁₊(c·) · P(w | c′)] / N(c).

    N₁₊(c·) is the number of distinct tokens after the context c, and c′ is c without its oldest
    token. An unseen c backs off to P(w | c′), and the recursion ends with the uniform distribution.
    Below the highest order, N is the continuation count: the number of distinct tokens that precede
    the n-gram. An n-gram at the start of a document has no predecessor, so each occurrence counts.

    Attributes:
        order: The n of the longest n-grams.
        discount: D, which is the same for every order and count.
        table_sizes: The `CSRTable.sizes` of each table. Set by `fit`.
    """

    name = "kneser_ney"
    fitted_fields = ("table_sizes",)

    _: dataclasses.KW_ONLY
    vocab_size: int = 8000
    order: int = 5
    discount: float = 0.75
    table_sizes: tuple[Sequence[int], ...] = ()

    def validate(self) -> None:
        self.check_sizes()
        self.check_field("order", lambda order: 1 <= order <= MAX_ORDER, f"from 1 to {MAX_ORDER}")
        self.check_field("discount", lambda discount: 0 < discount <= 1, "above 0 and at most 1")

    def build(self, rngs: nnx.Rngs) -> KneserNeyModel:
        return KneserNeyModel(self, [CSRTable.create_zeros(*sizes) for sizes in self.table_sizes])

    def fit(self, examples: Iterable[Any], preprocessing: object) -> tuple[Self, KneserNeyModel]:
        tables = _build_tables(list(examples), self.order, self.vocab_size)
        config = dataclasses.replace(self, table_sizes=tuple(table.sizes for table in tables))
        return config, KneserNeyModel(config, tables)


class CSRTable(nnx.Module):
    """A sparse int32 matrix from (context id, token) to a value, in compressed sparse row format.

    Args:
        starts: The offset of each row's first entry, and finally the number of entries (`indptr`).
        tokens: The column of each entry.
        values: The positive value of each entry.
        max_row_length: The number of entries in the longest row.
    """

    def __init__(
        self,
        starts: jax.Array | np.ndarray,
        tokens: jax.Array | np.ndarray,
        values: jax.Array | np.ndarray,
        max_row_length: int,
    ) -> None:
        self.starts: nnx.Param = nnx.Param(starts, axes=("contexts",))
        self.tokens: nnx.Param = nnx.Param(tokens, axes=("entries",))
        self.values: nnx.Param = nnx.Param(values, axes=("entries",))
        self.max_row_length = max_row_length

    @staticmethod
    def from_keys(
        keys: np.ndarray, values: np.ndarray, num_contexts: int, vocab_size: int
    ) -> CSRTable:
        """Creates a table in host memory.

        Args:
            keys: The sorted int64 keys, context id · `vocab_size` + token.
            values: The value of each key.
            num_contexts: The number of contexts, not counting the unseen one.
            vocab_size: The number of columns.

        Returns:
            The table.
        """
        context_ids, tokens = np.divmod(keys, vocab_size)
        starts = np.searchsorted(context_ids, np.arange(FIRST_CONTEXT_ID + num_contexts + 1))
        return CSRTable(
            starts.astype(np.int32),
            tokens.astype(np.int32),
            values.astype(np.int32),
            max_row_length=int(np.diff(starts).max()),
        )

    @staticmethod
    def create_zeros(num_starts: int, num_entries: int, max_row_length: int) -> CSRTable:
        """Returns a table of zeros with the given `sizes`, as a target for loading a checkpoint."""
        return CSRTable(
            jnp.zeros(num_starts, jnp.int32),
            jnp.zeros(num_entries, jnp.int32),
            jnp.zeros(num_entries, jnp.int32),
            max_row_length,
        )

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The arguments of `create_zeros` for a table of this shape."""
        return self.starts.shape[0], self.tokens.shape[0], self.max_row_length

    def get_row(self, context_id: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Reads one row as a slice of static size.

        Args:
            context_id: The row's index, a scalar.

        Returns:
            The tokens and the values, both [max_row_length]. The slice may include entries of
            neighboring rows, whose values are set to 0.
        """
        row_start = self.starts[...][context_id]
        row_stop = self.starts[...][context_id + 1]
        slice_start = jnp.minimum(row_start, self.tokens.shape[0] - self.max_row_length)
        tokens = jax.lax.dynamic_slice_in_dim(self.tokens[...], slice_start, self.max_row_length)
        values = jax.lax.dynamic_slice_in_dim(self.values[...], slice_start, self.max_row_length)
        indices = slice_start + jnp.arange(self.max_row_length)
        return tokens, jnp.where((row_start <= indices) & (indices < row_stop), values, 0)


class KneserNeyModel(MarkovModel):
    """Implements `Model`, `Rewinder` and `TeacherForcedModel`. It has no hidden states.

    Attributes:
        counts: For each context length, the table of N(cw).
        children: For each context length but the last, the table from a context and the token
            before it to the id of the longer context.
    """

    normalised = True

    def __init__(self, config: KneserNeyConfig, tables: Sequence[CSRTable]) -> None:
        self.vocab_size = config.vocab_size
        self.discount = config.discount
        self.window_size = max(1, config.order - 1)
        self.counts = nnx.List(tables[: config.order])
        self.children = nnx.List(tables[config.order :])

    def compute_logits(self, windows: jax.Array) -> jax.Array:
        return jnp.vectorize(self._compute_log_probs, signature="(c)->(v)")(windows)

    def forward(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, **kwargs: Any
    ) -> LookupOutput:
        del segment_ids, kwargs
        windows = self.extract_windows(tokens, positions)
        return LookupOutput(windows, compute_logits=self.compute_logits)

    def _compute_log_probs(self, window: jax.Array) -> jax.Array:
        """Returns log P [V] after `window` [C], interpolating from the empty context upward."""
        context_id: jax.Array | int = FIRST_CONTEXT_ID
        log_probs = jnp.full(self.vocab_size, -np.log(self.vocab_size), jnp.float32)
        for context_length, table in enumerate(self.counts):
            if context_length > 0:
                older_tokens, child_ids = self.children[context_length - 1].get_row(context_id)
                is_match = older_tokens == window[context_length - 1]
                context_id = jnp.max(child_ids, where=is_match, initial=UNSEEN_CONTEXT_ID)
            log_probs = self._interpolate(log_probs, *table.get_row(context_id))
        return log_probs

    def _interpolate(
        self, lower_order_log_probs: jax.Array, tokens: jax.Array, counts: jax.Array
    ) -> jax.Array:
        """Returns log P(· | c) [V] from log P(· | c′). Only the tokens seen after c need a log."""
        is_seen = counts > 0
        total = jnp.maximum(counts.sum(), 1)
        log_backoff = jnp.where(is_seen.any(), jnp.log(self.discount * is_seen.sum() / total), 0)
        log_discounted = jnp.log(jnp.maximum(counts - self.discount, 0) / total)
        seen_log_probs = jnp.logaddexp(log_discounted, log_backoff + lower_order_log_probs[tokens])
        indices = jnp.where(is_seen, tokens, self.vocab_size)  # The scatter drops index V.
        return (log_backoff + lower_order_log_probs).at[indices].set(seen_log_probs, mode="drop")


def _build_tables(documents: Sequence[Any], order: int, vocab_size: int) -> list[CSRTable]:
    """Returns the `counts` tables and then the `children` tables, by increasing context length."""
    max_length = max(map(len, documents))
    if max_length < order:
        raise InputError(
            f"kneser_ney: order is {order}, but the longest document has {max_length} tokens, "
            "including its start and end tokens. Lower the order, or set data.running_text."
        )
    if sum(map(len, documents)) >= 2**31 - 1:
        raise InputError("kneser_ney uses int32 counts, so it requires fewer than 2^31 tokens.")
    tokens = np.concatenate(documents)
    positions = np.concatenate([np.arange(len(document), dtype=np.int32) for document in documents])

    # For each context length: the id of the context before each token, and the number of contexts.
    context_ids = [np.where(positions > 0, FIRST_CONTEXT_ID, UNSEEN_CONTEXT_ID)]
    num_contexts = [1]
    children_tables = []
    for length in range(1, order):
        indices = np.flatnonzero(positions >= length)
        keys = context_ids[-1][indices].astype(np.int64) * vocab_size + tokens[indices - length]
        keys, ranks = np.unique(keys, return_inverse=True)
        child_ids = FIRST_CONTEXT_ID + np.arange(len(keys))
        children_tables.append(CSRTable.from_keys(keys, child_ids, num_contexts[-1], vocab_size))
        context_ids.append(np.full(len(tokens), UNSEEN_CONTEXT_ID, np.int32))
        context_ids[-1][indices] = FIRST_CONTEXT_ID + ranks
        num_contexts.append(len(keys))

    count_tables: list[CSRTable] = []
    indices = np.flatnonzero(positions >= order)
    for length in reversed(range(order)):
        # Add the n-grams that start a document, which are part of no longer n-gram.
        initial_indices = np.flatnonzero((positions == length) & (positions > 0))
        indices = np.concatenate([indices, initial_indices])
        keys = context_ids[length][indices].astype(np.int64) * vocab_size + tokens[indices]
        keys, first_occurrences, counts = np.unique(keys, return_index=True, return_counts=True)
        count_tables.insert(0, CSRTable.from_keys(keys, counts, num_contexts[length], vocab_size))
        # Keeping one occurrence of each n-gram gives the next lower order continuation counts.
        indices = indices[first_occurrences]
    return count_tables + children_tables
