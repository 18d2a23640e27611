"""Detects stop strings inside the compiled loop, independently of their tokenization."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROOT = 0  # The text ends with no prefix of a stop string.
MATCHED = 1  # A stop string is complete.
TEXT_START = 2  # No text precedes the next token.


class StopAutomaton(NamedTuple):
    """An Aho-Corasick automaton (Aho and Corasick, 1975) that consumes one token per transition.

    Tokens with equal transitions share a class, so the table does not grow with the vocabulary.
    """

    token_classes: Any  # [V]
    transitions: Any  # [states, classes]
    start_token: Any  # A prompt that consists of this token alone has no text.

    def get_initial_state(self, prompt_tokens: jax.Array, prompt_length: jax.Array) -> jax.Array:
        """Computes the state before the first generated token. A match cannot begin in the prompt.

        Args:
            prompt_tokens: [B, P], padded on the right.
            prompt_length: [B].

        Returns:
            States [B].
        """
        is_empty = (prompt_length == 1) & (prompt_tokens[:, 0] == self.start_token)
        return jnp.where(is_empty, TEXT_START, ROOT).astype(jnp.int32)

    def advance(self, state: jax.Array, tokens: jax.Array) -> jax.Array:
        """Returns the states after `tokens`. The two arguments broadcast against each other."""
        return jnp.asarray(self.transitions)[state, jnp.asarray(self.token_classes)[tokens]]

    def get_stop_mask(self, state: jax.Array) -> jax.Array:
        """Returns [..., V], true at the tokens that complete a stop string from `state` [...]."""
        return (jnp.asarray(self.transitions)[state] == MATCHED)[..., self.token_classes]


def build_stop_automaton(
    stop_strings: Sequence[str],
    token_bytes: Sequence[bytes],
    *,
    start_token: int,
    strips_first_space: bool,
) -> StopAutomaton:
    """Compiles `stop_strings` for a vocabulary.

    Args:
        stop_strings: Non-empty strings.
        token_bytes: The UTF-8 bytes that each token adds to a text.
        start_token: The token that represents an empty prompt.
        strips_first_space: Whether the first token of a text loses its leading space.

    Returns:
        The automaton, with NumPy arrays as its fields.
    """
    patterns = [string.encode() for string in stop_strings]
    byte_transitions = _build_byte_transitions(patterns)
    [from_root] = _compute_token_transitions(byte_transitions, [ROOT], token_bytes)
    from_start = from_root
    if strips_first_space:
        stripped = [token.removeprefix(b" ") for token in token_bytes]
        [from_start] = _compute_token_transitions(byte_transitions, [ROOT], stripped)
        from_start[[not token for token in token_bytes]] = TEXT_START

    # A token that cannot continue a partial match leads to the same state from every state.
    max_length = max(map(len, token_bytes))
    proper_suffixes = [pattern[1:] for pattern in patterns]
    suffixes = tuple(
        {
            suffix[-size:]
            for suffix in proper_suffixes
            if suffix
            for size in range(1, max_length + 1)
        }
    )
    continues_match = [
        token.startswith(suffixes) or any(token in suffix for suffix in proper_suffixes)
        for token in token_bytes
    ]
    singleton_classes = np.where(continues_match, np.arange(len(token_bytes)), -1)
    _, representative_ids, token_classes = np.unique(
        [from_root, from_start, singleton_classes], axis=1, return_index=True, return_inverse=True
    )
    states = range(len(byte_transitions))
    representatives = [token_bytes[token_id] for token_id in representative_ids.tolist()]
    transitions = _compute_token_transitions(byte_transitions, states, representatives)
    transitions[TEXT_START] = from_start[representative_ids]
    return StopAutomaton(token_classes.astype(np.int32), transitions, np.int32(start_token))


def _build_byte_transitions(patterns: Sequence[bytes]) -> np.ndarray:
    """Returns [states, 256]. Every state that ends with a pattern is merged into `MATCHED`."""
    trie: list[dict[int, int]] = [{}, {}, {}]
    for pattern in sorted(patterns, key=len):
        state = ROOT
        for byte in pattern[:-1]:
            if state == MATCHED:  # A shorter pattern is a prefix of this one.
                break
            state = trie[state].setdefault(byte, len(trie))
            if state == len(trie):
                trie.append({})
        if state != MATCHED:
            trie[state][pattern[-1]] = MATCHED
    transitions = np.full((len(trie), 256), ROOT, np.int32)
    transitions[MATCHED] = MATCHED
    # Breadth-first over pairs of a state and its failure link, its longest proper suffix.
    queue = collections.deque([(ROOT, ROOT)])
    while queue:
        state, fallback = queue.popleft()
        transitions[state] = transitions[fallback]
        for byte, child in trie[state].items():
            child_fallback = int(transitions[state, byte])
            if child_fallback != MATCHED:
                transitions[state, byte] = child
                if child != MATCHED:
                    queue.append((child, child_fallback))
    return transitions


def _compute_token_transitions(
    byte_transitions: np.ndarray, states: Sequence[int], tokens: Sequence[bytes]
) -> np.ndarray:
    """Returns [states, tokens], the state after the bytes of each token."""
    lengths = np.array([len(token) for token in tokens])
    all_bytes = np.frombuffer(b"".join(tokens), np.uint8)
    starts = np.cumsum(lengths) - lengths
    next_states = np.repeat(np.array(states, np.int32)[:, None], len(tokens), axis=1)
    for offset in range(lengths.max()):
        [token_ids] = np.nonzero(lengths > offset)
        next_bytes = all_bytes[starts[token_ids] + offset]
        next_states[:, token_ids] = byte_transitions[next_states[:, token_ids], next_bytes]
    return next_states
