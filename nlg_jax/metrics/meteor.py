"""METEOR, in NLTK's variant."""

import types
from typing import Any, ClassVar

from nlg_jax.core.errors import InputError
from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score, format_reference_count
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.tally import PERCENT_SCORE, Tally, ValueRange
from nlg_jax.metrics.words import split_words


class Meteor(ReferenceMetric):
    """METEOR of Lavie and Agarwal (2007) with NLTK's alignment: exact words, stems, then synonyms.

    A text scores PR / (0.9 P + 0.1 R) * (1 - 0.5 (chunks / matches)^3) against its best reference,
    and texts are averaged. METEOR 1.5, which the E2E and WebNLG challenges report, is far lower.

    Attributes:
        synonyms: Whether to match WordNet synonyms. If not, the result is `meteor_stem_only`.
    """

    synonyms: bool = option(default=True, kw_only=True)

    max_words: ClassVar[int] = 20_000
    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    @property
    def label(self) -> str:
        return self.name if self.synonyms else f"{self.name}_stem_only"

    def check(self, corpus: Corpus) -> None:
        super().check(corpus)
        self._load_wordnet()

    def compute(self, corpus: Corpus) -> Score:
        import nltk
        from nltk.translate.meteor_score import meteor_score

        wordnet = self._load_wordnet()
        tally = Tally.mean(
            meteor_score(
                [split_words(reference, punctuation=True) for reference in references],
                split_words(text, punctuation=True),
                wordnet=wordnet,
            )
            for text, references in zip(corpus.texts, corpus.references, strict=True)
        )
        matching = "exact+stem"
        if self.synonyms:
            matching += f"+wordnet-{wordnet.get_version()}"
        return self.sign(
            tally.map(lambda fraction: 100 * fraction),
            corpus,
            variant=f"nltk-{nltk.__version__}",
            matching=matching,
            references=format_reference_count(corpus),
        )

    def _load_wordnet(self) -> Any:
        """Returns NLTK's WordNet reader, or a stub without synonyms if `synonyms` is off."""
        if not self.synonyms:
            return types.SimpleNamespace(synsets=lambda word: [])
        from nltk.corpus import wordnet

        try:
            wordnet.ensure_loaded()
        except LookupError:
            raise InputError(
                "meteor needs WordNet. Install it with: python -m nltk.downloader wordnet\n"
                "Or use meteor(synonyms=False), which matches only words and their stems."
            ) from None
        return wordnet
