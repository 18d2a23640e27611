"""PARENT: n-gram overlap with the references that also credits what the input table entails."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from nlg_jax.core.spec import option
from nlg_jax.metrics.base import (
    ReferenceMetric,
    Score,
    compute_f1,
    format_reference_count,
    parse_prompts,
)
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.ngrams import Ngram, iterate_ngrams
from nlg_jax.metrics.rouge import compute_lcs_length
from nlg_jax.metrics.tally import PERCENT_SCORE, Tally, ValueRange
from nlg_jax.metrics.words import split_words

if TYPE_CHECKING:
    from nlg_jax.text.meaning import MeaningRepresentation

Words = list[str]

_MAX_ORDER = 4
_SMOOTHING = 1e-5  # Replaces a zero factor, which would make a geometric mean zero.


class Parent(ReferenceMetric):
    """PARENT of Dhingra et al. (2019) with word-overlap entailment: the mean of each best F1.

    Attributes:
        notation: The format of the prompts.
        table_weight: λ in recall = reference recall^(1 - λ) * table recall^λ.
    """

    notation: Literal["e2e", "dialogue_act", "triples", "amr"] = option(default="e2e", kw_only=True)
    table_weight: float = option(default=0.5, kw_only=True)

    max_words: ClassVar[int] = 20_000
    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    def validate(self) -> None:
        self.check_field("table_weight", lambda weight: 0 <= weight <= 1, "from 0 to 1")

    def check(self, corpus: Corpus) -> None:
        super().check(corpus)
        parse_prompts(self, corpus, self.notation, _create_table)

    def compute(self, corpus: Corpus) -> Score:
        tables = parse_prompts(self, corpus, self.notation, _create_table)
        rows = zip(corpus.texts, corpus.references, tables, strict=True)
        tally = Tally.mean((self._compute_best_f1(*row) for row in rows), 100)
        return self.sign(tally, corpus, references=format_reference_count(corpus))

    def _compute_best_f1(self, text: str, references: Sequence[str], table: list[Words]) -> float:
        text_words = split_words(text, punctuation=True)
        table_words = {word for record in table for word in record}
        table_recall = _compute_table_recall(text_words, table)
        scores = []
        for reference in references:
            reference_words = split_words(reference, punctuation=True)
            overlaps = [
                _compute_entailed_overlap(text_words, reference_words, table_words, n)
                for n in range(1, _MAX_ORDER + 1)
            ]
            precisions, recalls = zip(*overlaps, strict=True)
            reference_recall = _compute_smoothed_geometric_mean(recalls) or _SMOOTHING
            recall = reference_recall ** (1 - self.table_weight) * table_recall**self.table_weight
            scores.append(compute_f1(_compute_smoothed_geometric_mean(precisions), recall))
        return max(scores)


def _create_table(meaning: MeaningRepresentation) -> list[Words]:
    """Returns one record per fact, with the words of its subject and value."""
    texts = (f"{fact.subject} {fact.value}" for fact in meaning.facts)
    records = (split_words(text, punctuation=True) for text in texts)
    return [record for record in records if record]


def _compute_table_recall(text: Words, table: list[Words]) -> float:
    if not table:  # An input without values, such as goodbye(), has nothing to omit.
        return 1.0
    recalls = [compute_lcs_length(record, text) / len(record) for record in table]
    return statistics.fmean(recalls) or _SMOOTHING


def _compute_entailed_overlap(
    text: Words, reference: Words, table_words: set[str], n: int
) -> tuple[float, float]:
    """Returns the entailed precision and recall of order `n`.

    The entailment probability of an n-gram is the fraction of its words that occur in the table.
    """
    text_ngrams = Counter(iterate_ngrams(text, n))
    reference_ngrams = Counter(iterate_ngrams(reference, n))
    shared = text_ngrams & reference_ngrams

    def sum_entailment(ngrams: Counter[Ngram]) -> float:
        return sum(word in table_words for ngram in ngrams.elements() for word in ngram) / n

    precision = (shared.total() + sum_entailment(text_ngrams - shared)) / max(
        1, text_ngrams.total()
    )
    reference_entailment = sum_entailment(reference_ngrams)
    recall = sum_entailment(shared) / reference_entailment if reference_entailment else 1.0
    return precision, recall


def _compute_smoothed_geometric_mean(values_by_order: Sequence[float]) -> float:
    """Smooths zeros at orders above 1. A zero unigram value makes the result 0."""
    unigram, *higher_orders = values_by_order
    if not unigram:
        return 0
    return statistics.geometric_mean([unigram, *(value or _SMOOTHING for value in higher_orders)])
