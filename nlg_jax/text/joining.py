"""Tokenizes a prompt and its continuation as one text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class JoinedTokens(NamedTuple):
    """The token ids of a prompt and its continuation, without a start or end token."""

    prompt: list[int]
    continuation: list[int]


def tokenize_joined(
    prompt: str | list[int],
    continuation: str,
    encode: Callable[[str], list[int]],
    decode: Callable[[Sequence[int]], str],
) -> JoinedTokens:
    """Encodes `prompt + continuation`, and splits the ids after the last token of the prompt.

    A token that spans the boundary belongs to the continuation: "is " + "Paris" gives
    ["is"] and [" Paris"], and "a cat" + "s" gives ["a"] and [" cats"]. Encoding the two parts
    separately would give a token sequence that the model never saw in training, and a tokenizer
    that adds a prefix space would insert one between them.

    Args:
        prompt: Text, or token ids. Ids are kept, except for those that merge with `continuation`.
        continuation: The text that directly follows the prompt.
        encode: Maps text to ids, and adds no special tokens.
        decode: Maps ids to text.

    Returns:
        The ids before the boundary, and the ids from it on.
    """
    if not prompt:
        return JoinedTokens([], encode(continuation))
    prompt_text = prompt if isinstance(prompt, str) else decode(prompt)
    prompt_ids = encode(prompt_text)
    joined_ids = encode(prompt_text + continuation)
    shared_count = _count_common_prefix(prompt_ids, joined_ids)
    boundary = shared_count
    if replaced_ids := prompt_ids[shared_count:]:
        # The prompt's end can be split differently without merging: GPT-2 encodes "\n\n" as one
        # token at the end of a text, and as two tokens before a word.
        decoded_prompt = decode(prompt_ids)
        for end in range(shared_count + 1, len(joined_ids) + 1):
            prefix = decode(joined_ids[:end])
            if decoded_prompt.startswith(prefix):
                boundary = end
            elif not prefix.endswith("\ufffd"):  # U+FFFD marks an incomplete UTF-8 sequence.
                break
    context_ids = joined_ids[:boundary]
    if not isinstance(prompt, str):
        kept_count = len(prompt) - len(replaced_ids)
        if prompt[kept_count:] == replaced_ids:
            context_ids = prompt[:kept_count] + joined_ids[shared_count:boundary]
    return JoinedTokens(context_ids, joined_ids[boundary:])


def _count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))
