"""Reversible word tokenization, which splits punctuation from words for a word-level vocabulary.

    "It's £5."  <->  " It ￭'￭ s £￭ 5 ￭."

Only punctuation tokens carry the joiner, which marks a missing space. A word therefore has the same
token in every context, and can be copied from a source. The joiner follows OpenNMT (Klein et al.,
2017).
"""

import re

import regex

from nlg_jax.text.sentencepiece import SEPARATORS

JOINER = "\uffed"
WORD_CHARACTER = r"[\p{L}\p{N}\p{M}_]"  # For `regex`. The \w of `re` excludes combining marks.

_SINGLE_SPACE = re.compile(r"(?<=\S) (?=\S)")  # All other whitespace becomes a token.
_TOKEN = regex.compile(rf"({WORD_CHARACTER}+)|(.)", regex.DOTALL)
# U+3000 is the highest whitespace code point.
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
# A literal % is a separate token, so no input text produces one of these escape sequences.
_ESCAPES = {character: f"%{ord(character):04X}" for character in _WHITESPACE + SEPARATORS + JOINER}
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_MARKUP = re.compile("|".join([f" ?{JOINER} ?", *_UNESCAPES]))


def split_words(text: str) -> str:
    """Splits text into word and punctuation tokens.

    Args:
        text: Any string.

    Returns:
        The tokens, each preceded by one space.
    """
    return "".join(map(_split_span, _SINGLE_SPACE.split(text)))


def join_words(text: str) -> str:
    """Inverts `split_words`.

    Args:
        text: Space-separated tokens. They need not be an output of `split_words`.

    Returns:
        The text with escapes resolved, and without joiners or the spaces next to them.
    """
    return _MARKUP.sub(lambda match: _UNESCAPES.get(match[0], ""), text.removeprefix(" "))


def _split_span(span: str) -> str:
    """Splits a span that has no separating space, so all its tokens must be rejoined."""
    if span.isalnum():  # The fast path for a single word.
        return f" {span}"
    matches = _TOKEN.findall(span)
    tokens = []
    for index, (word, character) in enumerate(matches):
        if word:
            tokens.append(f" {word}")
        else:
            left_joiner = JOINER if index > 0 else ""
            right_joiner = JOINER if index < len(matches) - 1 else ""
            tokens.append(f" {left_joiner}{_ESCAPES.get(character, character)}{right_joiner}")
    return "".join(tokens)
