"""Computes hidden states for the embedding-based metrics, in chunks that bound memory use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Scorer

CHUNK_TOKENS = 32_768  # 100 MB of float32 states at a hidden size of 768.


def iterate_hidden_states(
    model: Scorer, texts: Sequence[Sequence[int]], indices: Iterable[int], **options: Any
) -> Iterator[tuple[int, np.ndarray]]:
    """Runs a model on the selected texts, longest first to minimize padding.

    Args:
        model: The model to run.
        texts: The token ids of each text.
        indices: The indices of the texts to run.
        **options: Passed to `model.hidden_states`.

    Yields:
        The index and the [T, D] hidden states of each selected text.
    """
    sorted_indices = sorted(indices, key=lambda index: -len(texts[index]))
    for chunk in iterate_chunks(sorted_indices, lambda index: len(texts[index])):
        states = model.hidden_states([texts[index] for index in chunk], progress=False, **options)
        yield from zip(chunk, states, strict=True)


def iterate_chunks(
    indices: Sequence[int], count_tokens: Callable[[int], int]
) -> Iterator[list[int]]:
    """Splits `indices` into chunks of about `CHUNK_TOKENS` tokens, and shows a progress bar.

    Args:
        indices: The indices to split, in order.
        count_tokens: Returns the number of tokens at an index.

    Yields:
        Consecutive runs of `indices`.
    """
    chunk = []
    token_count = 0
    for index in tqdm(indices, desc="Encoding", unit="text", delay=2):
        chunk.append(index)
        token_count += count_tokens(index)
        if token_count >= CHUNK_TOKENS:
            yield chunk
            chunk = []
            token_count = 0
    if chunk:
        yield chunk


def encode_within_context(model: Scorer, text: str, location: str) -> tuple[int, ...]:
    """Encodes a text that must fit into the model's context window.

    Args:
        model: The model whose tokenizer is used.
        text: The text to encode.
        location: The origin of the text, for the error message.

    Returns:
        The token ids, without special tokens.

    Raises:
        InputError: If the text is too long.
    """
    tokens = model.encode(text)
    max_length = model.max_text_length
    if max_length is not None and len(tokens) > max_length:
        raise InputError(
            f"{location}: {model.name} accepts at most {max_length} tokens, and a text of this row "
            f"has {len(tokens)}. Shorten it, or use a model with a longer context."
        )
    return tuple(tokens)


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scales [..., D] vectors to unit length. A zero vector is unchanged."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms == 0, 1, norms)
