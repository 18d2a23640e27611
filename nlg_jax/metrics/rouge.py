"""ROUGE for text in any script, and the longest common subsequence (LCS) behind ROUGE-L."""

import collections
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Literal

from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score, format_reference_count
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.ngrams import iterate_ngrams
from nlg_jax.metrics.tally import PERCENT_SCORE, Tally, ValueRange
from nlg_jax.metrics.words import split_sentences, split_words

Sentences = list[list[str]]  # The words of each sentence.

_SCORE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class Rouge(ReferenceMetric):
    """ROUGE-1, -2, -L and -Lsum of Lin (2004): F1 against the best reference, averaged over texts.

    On ASCII text it equals `rouge-score`, which drops all non-ASCII characters.

    Attributes:
        stem: Whether to apply the Porter stemmer to ASCII words of more than three characters, as
            summarization papers do.
        sentences: How ROUGE-Lsum splits sentences: at line breaks, or also at sentence-final
            punctuation.
    """

    stem: bool = option(default=False, kw_only=True)
    sentences: Literal["lines", "punctuation"] = option(default="lines", kw_only=True)

    max_words: ClassVar[int] = 20_000
    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    def compute(self, corpus: Corpus) -> dict[str, Score]:
        stem = _create_porter_stemmer() if self.stem else str

        def tokenize(text: str) -> Sentences:
            sentences = text.split("\n") if self.sentences == "lines" else split_sentences(text)
            return [list(map(stem, words)) for words in map(split_words, sentences) if words]

        best_scores = []
        for text, references in zip(map(tokenize, corpus.texts), corpus.references, strict=True):
            scores = [_compute_f1_scores(text, tokenize(reference)) for reference in references]
            best_scores.append([max(column) for column in zip(*scores, strict=True)])
        details = {"measure": "f1", "references": format_reference_count(corpus)}
        return {
            name: self.sign(Tally.mean(column, 100), corpus, **details)
            for name, column in zip(_SCORE_NAMES, zip(*best_scores, strict=True), strict=True)
        }


def compute_lcs_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns the length of the longest common subsequence of two word sequences."""
    (last_column,) = collections.deque(_iterate_lcs_columns(first, second), maxlen=1)
    return len(first) - last_column.bit_count()


def _iterate_lcs_indices(first: Sequence[str], second: Sequence[str]) -> Iterator[int]:
    """Yields the indices in `first` of one LCS, with the tie-breaking of ROUGE-1.5.5."""
    columns = list(_iterate_lcs_columns(first, second))
    row = len(first)
    column = len(second)
    while row and column:
        if first[row - 1] == second[column - 1]:
            row -= 1
            column -= 1
            yield row
        elif (columns[column] >> (row - 1)) & 1:
            row -= 1
        else:
            column -= 1


def _iterate_lcs_columns(first: Sequence[str], second: Sequence[str]) -> Iterator[int]:
    """Yields the columns of the LCS table as bit vectors (Hyyrö, 2004).

    There is one column per prefix of `second`. Bit i is 0 if `first[i]` extends the LCS.
    """
    match_masks: dict[str, int] = collections.defaultdict(int)
    for index, word in enumerate(first):
        match_masks[word] |= 1 << index
    all_ones = (1 << len(first)) - 1
    column = all_ones
    yield column
    for word in second:
        matches = column & match_masks[word]
        column = ((column + matches) | (column - matches)) & all_ones
        yield column


def _create_porter_stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer

    stem = PorterStemmer().stem
    return functools.cache(lambda word: stem(word) if len(word) > 3 and word.isascii() else word)


def _compute_f1_scores(text: Sentences, reference: Sentences) -> list[float]:
    """Returns the F1 scores in the order of `_SCORE_NAMES`."""
    text_words = list(itertools.chain.from_iterable(text))
    reference_words = list(itertools.chain.from_iterable(reference))
    if not text_words or not reference_words:
        return [0.0] * len(_SCORE_NAMES)

    def count_shared_ngrams(n: int) -> int:
        text_ngrams = Counter(iterate_ngrams(text_words, n))
        return (text_ngrams & Counter(iterate_ngrams(reference_words, n))).total()

    # The union LCS of each reference sentence with all sentences of the text.
    union_lcs: Counter[str] = Counter()
    for sentence in reference:
        indices = {index for other in text for index in _iterate_lcs_indices(sentence, other)}
        union_lcs.update(sentence[index] for index in indices)
    clipped_union_count = (union_lcs & Counter(text_words)).total()

    total_length = len(text_words) + len(reference_words)
    return [
        2 * count_shared_ngrams(1) / total_length,
        2 * count_shared_ngrams(2) / max(1, total_length - 2),
        2 * compute_lcs_length(reference_words, text_words) / total_length,
        2 * clipped_union_count / total_length,
    ]
