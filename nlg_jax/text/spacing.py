"""Word spacing: scripts without spaces, and the space between a prompt and its continuation."""

from collections.abc import Sequence

import regex

# Character classes for the `regex` module, of the scripts that have no spaces between words.
HAN = r"\p{scx=Han}"
# Line_Break=SA holds Thai, Lao, Khmer, Myanmar and the Tai scripts, without their digits.
UNSPACED_SCRIPTS = (
    rf"{HAN}\p{{scx=Hiragana}}\p{{scx=Katakana}}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}"
    r"\p{Line_Break=SA}\p{Bopomofo}\p{Yi}\p{Javanese}\p{Balinese}"
)
# These end a word in place of a space: Tibetan tsheg, Ethiopic wordspace and zero-width space.
WORD_SEPARATORS = "\u0f0b\u1361\u200b"
# Korean attaches particles to the preceding word. These ranges, which `re` accepts too, hold the
# characters that start a syllable in NFC and in NFD.
HANGUL_SYLLABLE_STARTS = "\uac00-\ud7a3\u1100-\u115f"

# If a larger fraction of a data set's prompt boundaries have a space, the rest are inside words.
MAX_SPACED_FRACTION = 2 / 3

_UNSPACED_CHARACTER = (
    rf"[{UNSPACED_SCRIPTS}{WORD_SEPARATORS}\p{{Block=Halfwidth_and_Fullwidth_Forms}}]"
)
_QUOTE = r"""["'\p{Pi}\p{Pf}]"""
# An opening bracket or quote, a currency sign, a hyphen, or an elision such as French l'.
_ATTACHES_TO_NEXT = regex.compile(
    rf"(?r)(?:{_UNSPACED_CHARACTER}|[\p{{Ps}}¿¡/$£]|(?<![^\s\p{{Ps}}]){_QUOTE}|\w\p{{Pd}}|[^\Ws]['’])\Z"
)
# Closing punctuation, a combining mark, a hyphenated suffix, or an English clitic.
_ATTACHES_TO_PREVIOUS = regex.compile(
    rf"{_UNSPACED_CHARACTER}|[\p{{Pe}}\p{{Terminal_Punctuation}}\p{{M}}…%]|{_QUOTE}(?!\w)|\p{{Pd}}\p{{L}}"
    r"|(?:['’](?:s|t|d|m|re|ve|ll)|n['’]t)\b"
)


def restore_leading_spaces(prompts: Sequence[str], continuations: Sequence[str]) -> list[str]:
    """Restores the space that was stripped between each prompt and its continuation.

    Tables and most tools strip the whitespace around each field, so "She opened the" is followed
    by "window". A data set in which most continuations do start with whitespace was split from
    running text, possibly inside words, and is returned unchanged.

    Args:
        prompts: All prompts of a data set.
        continuations: The text that follows each prompt.

    Returns:
        The continuations, with a leading space wherever one is missing.
    """
    pairs = list(zip(prompts, continuations, strict=True))
    is_stripped = [_lacks_space(prompt, text) for prompt, text in pairs]
    spaced_count = sum(prompt[-1:].isspace() or text[:1].isspace() for prompt, text in pairs)
    if spaced_count > MAX_SPACED_FRACTION * (spaced_count + sum(is_stripped)):
        return list(continuations)
    return [
        f" {text}" if stripped else text
        for text, stripped in zip(continuations, is_stripped, strict=True)
    ]


def _lacks_space(prompt: str, continuation: str) -> bool:
    if not prompt[-1:].strip() or not continuation[:1].strip():
        return False
    return not (_ATTACHES_TO_NEXT.match(prompt) or _ATTACHES_TO_PREVIOUS.match(continuation))
