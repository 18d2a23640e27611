"""BLEURT: a regression model trained on human ratings of (reference, text) pairs."""

from typing import ClassVar

from nlg_jax.core.errors import InputError
from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score, format_reference_count
from nlg_jax.metrics.classifier import classify_rows
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.tally import Tally


class Bleurt(ReferenceMetric):
    """BLEURT of Sellam et al. (2020): the mean over texts of the rating for the best reference.

    Unlike in the authors' code, a pair that exceeds the context window is an error and is not
    truncated.

    Attributes:
        checkpoint: One of the authors' BERT checkpoints, as a `BertForSequenceClassification`.
    """

    checkpoint: str = option(positional=True)

    scale: ClassVar[str] = "rating"

    @property
    def models(self) -> tuple[str, ...]:
        return (self.checkpoint,)

    def check_models(self, corpus: Corpus) -> None:
        num_labels = len(corpus.get_scorer(self.checkpoint).labels)
        if num_labels != 1:
            raise InputError(
                f"bleurt needs a head with one output. {self.checkpoint} has {num_labels}."
            )

    def compute(self, corpus: Corpus) -> Score:
        rows = [
            [(reference, text) for reference in references]
            for text, references in zip(corpus.texts, corpus.references, strict=True)
        ]
        ratings = classify_rows(corpus.get_scorer(self.checkpoint), rows, corpus.locations)
        tally = Tally.mean(row_ratings.max() for row_ratings in ratings)
        return self.sign(tally, corpus, references=format_reference_count(corpus))
