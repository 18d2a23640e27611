"""Text normalization, and the word and sentence segmentation that all metrics share."""

import functools
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import regex

Script = Literal["spaced", "chinese", "unspaced"]

# A corpus counts as unspaced if at least this fraction of its words are in unspaced runs.
MIN_UNSPACED_FRACTION = 1 / 3
# Between spaces, a shorter run is assumed to be a name or a word of pre-segmented text.
MIN_UNSPACED_RUN = 4
# Japanese also has Han characters, but a far smaller fraction.
MIN_CHINESE_HAN_FRACTION = 0.95

_DASHES = frozenset("-‐‑–—")


class _Patterns(NamedTuple):
    word: regex.Pattern[str]
    word_or_symbol: regex.Pattern[str]
    surface_word: regex.Pattern[str]
    unspaced_boundary: regex.Pattern[str]
    sentence_boundary: regex.Pattern[str]
    han_character: regex.Pattern[str]


def normalize_text(text: str) -> str:
    """Returns the NFC form, so that canonically equivalent texts get equal scores."""
    return unicodedata.normalize("NFC", text)


def split_surface_words(text: str) -> list[str]:
    """Splits at whitespace, and after each character of a script without spaces.

    Args:
        text: The text to split.

    Returns:
        The words, with their letter case and adjacent punctuation.
    """
    chunks = text.split()
    if text.isascii() or not _get_patterns().unspaced_boundary.search(text):
        return chunks
    return [word for chunk in chunks for word in _get_patterns().surface_word.findall(chunk)]


def split_words(text: str, *, punctuation: bool = False) -> list[str]:
    """Splits a text into case-folded runs of letters, digits and combining marks.

    Args:
        text: The text to split.
        punctuation: Whether every other non-space character is also a word, or is dropped.

    Returns:
        The words in NFC. In a script without spaces, each character is a word.
    """
    folded = normalize_text(unicodedata.normalize("NFD", text).casefold())
    pattern = _get_patterns().word_or_symbol if punctuation else _get_patterns().word
    return pattern.findall(folded)


def normalize_phrase(text: str) -> str:
    """Returns the case-folded words and symbols except dashes, joined by single spaces."""
    words = split_words(text.replace("’", "'"), punctuation=True)
    return " ".join(word for word in words if word not in _DASHES)


def split_sentences(text: str) -> list[str]:
    """Splits at line breaks and after sentence-final punctuation, but not after "Mr." or "e.g."."""
    return _get_patterns().sentence_boundary.split(text)


def detect_script(texts: Iterable[str]) -> Script:
    """Classifies a corpus by how its words are delimited.

    Args:
        texts: The texts of the corpus.

    Returns:
        "spaced", "chinese", or "unspaced" for any other script without spaces, such as Japanese
        or Thai.
    """
    word_count = 0
    characters: list[str] = []
    for text in texts:
        word_count += len(split_surface_words(text))
        chunks = [] if text.isascii() else text.split()
        for chunk in chunks:
            run = _get_patterns().unspaced_boundary.findall(chunk)
            if len(run) >= MIN_UNSPACED_RUN or len(chunks) == 1:
                characters += run
    if not characters or len(characters) < MIN_UNSPACED_FRACTION * word_count:
        return "spaced"
    han_count = len(_get_patterns().han_character.findall("".join(characters)))
    return "chinese" if han_count >= MIN_CHINESE_HAN_FRACTION * len(characters) else "unspaced"


@functools.cache
def _get_patterns() -> _Patterns:
    """Compiles the patterns on first use, since importing `regex` is slow and often unnecessary."""
    import regex  # `re` supports neither Unicode scripts nor combining marks.

    from nlg_jax.text.spacing import HAN, UNSPACED_SCRIPTS, WORD_SEPARATORS

    # In a script without spaces, each character counts as one word.
    unspaced_letter = rf"[[\p{{L}}\p{{N}}]&&[{UNSPACED_SCRIPTS}]]"
    letter = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]"
    word = rf"{letter}(?:[\u200c\u200d]?[{letter}\p{{M}}])*|[\p{{L}}\p{{N}}]\p{{M}}*"
    symbols = r"[^\p{L}\p{N}]*"
    unspaced_boundary = rf"[{unspaced_letter}{WORD_SEPARATORS}]"
    surface_word = (
        rf"{symbols}{unspaced_letter}{symbols}"
        rf"|[^{unspaced_boundary}]+[{WORD_SEPARATORS}]*|[{WORD_SEPARATORS}]+"
    )
    closing_marks = r"""["'\p{Pe}\p{Pf}]{0,3}"""
    abbreviation = r"\b(?:Mrs?|Ms|Dr|Prof|St|Gen|Gov|Sen|Rep|vs|e\.g|i\.e)\."
    sentence_boundary = (
        rf"\n|(?<=\p{{Sentence_Terminal}}{closing_marks})(?<!{abbreviation})\s|(?<=[。！？])"
    )
    compile_pattern = functools.partial(regex.compile, flags=regex.VERSION1)
    return _Patterns(
        word=compile_pattern(word),
        word_or_symbol=compile_pattern(rf"{word}|\S"),
        surface_word=compile_pattern(surface_word),
        unspaced_boundary=compile_pattern(unspaced_boundary),
        sentence_boundary=compile_pattern(sentence_boundary),
        han_character=compile_pattern(HAN),
    )
