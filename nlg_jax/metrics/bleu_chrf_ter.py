"""BLEU, chrF and TER, with the values and signatures of sacreBLEU (Post, 2018)."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.tally import NON_NEGATIVE, PERCENT_SCORE, Tally, ValueRange
from nlg_jax.metrics.words import Script, detect_script, split_surface_words

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric as SacrebleuMetric

BleuTokenizer = Literal["auto", "13a", "intl", "zh", "char", "none"]

_BLEU_TOKENIZERS: dict[Script, str] = {"spaced": "13a", "chinese": "zh", "unspaced": "char"}


class Bleu(ReferenceMetric):
    """BLEU of Papineni et al. (2002): clipped 1- to 4-gram precision, with a brevity penalty.

    Attributes:
        lowercase: Whether to ignore letter case, as the E2E challenge does.
        tokenize: sacreBLEU's tokenizer. "auto" depends on the script of the references: "zh" for
            Chinese, "char" for other scripts without spaces, and otherwise "13a".
        level: "sentence" is the mean of each text's BLEU, with sacreBLEU's effective n-gram order.
            It is not comparable with the corpus BLEU that papers report.
    """

    lowercase: bool = option(default=False, kw_only=True)
    tokenize: BleuTokenizer = option(default="auto", kw_only=True)
    level: Literal["corpus", "sentence"] = option(default="corpus", kw_only=True)

    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    @property
    def label(self) -> str:
        return self.name if self.level == "corpus" else "sentence_bleu"

    def compute(self, corpus: Corpus) -> Score:
        import sacrebleu

        if self.level == "sentence":
            return self._compute_sentence_bleu(corpus)
        tokenize = self._choose_tokenizer(itertools.chain.from_iterable(corpus.references))
        scorer = sacrebleu.BLEU(lowercase=self.lowercase, tokenize=tokenize)
        return _score_corpus(self, scorer, corpus, tokenize=tokenize)

    def _compute_sentence_bleu(self, corpus: Corpus) -> Score:
        import sacrebleu

        @functools.cache
        def get_scorer(tokenize: str) -> SacrebleuMetric:
            return sacrebleu.BLEU(lowercase=self.lowercase, tokenize=tokenize, effective_order=True)

        # The tokenizer is chosen per text, so that a reward does not depend on the batch.
        tokenizers = [self._choose_tokenizer(references) for references in corpus.references]
        rows = zip(tokenizers, corpus.texts, corpus.references, strict=True)
        tally = Tally.mean(
            get_scorer(tokenize).sentence_score(text, references).score
            for tokenize, text, references in rows
        )
        # sacreBLEU's signature describes only the last text that it scored.
        signature = get_scorer(tokenizers[-1]).get_signature()
        tokenizer_names = "+".join(sorted(set(tokenizers)))
        signature.update("tok", tokenizer_names)
        if len(set(map(len, corpus.references))) > 1:
            signature.update("nrefs", "var")
        return self.sign(tally, corpus, tokenize=tokenizer_names, sacrebleu=signature)

    def _choose_tokenizer(self, references: Iterable[str]) -> str:
        if self.tokenize != "auto":
            return self.tokenize
        return _BLEU_TOKENIZERS[detect_script(references)]


class Chrf(ReferenceMetric):
    """chrF of Popović (2015): the F2 score of character 1- to 6-grams.

    Attributes:
        lowercase: Whether to ignore letter case.
        word_order: The maximum order of word n-grams to include. 2 gives chrF++.
    """

    lowercase: bool = option(default=False, kw_only=True)
    word_order: Literal[0, 1, 2] = option(default=0, kw_only=True)

    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    def compute(self, corpus: Corpus) -> Score:
        import sacrebleu

        scorer = sacrebleu.CHRF(lowercase=self.lowercase, word_order=self.word_order)
        return _score_corpus(self, scorer, corpus)


class Ter(ReferenceMetric):
    """TER of Snover et al. (2006): edits and shifts per reference word. Lower is better.

    Attributes:
        lowercase: Whether to ignore letter case.
        normalized: Whether to tokenize punctuation and Chinese characters. By default it is on
            only if the references are in a script without spaces, and each character is a word.
    """

    lowercase: bool = option(default=True, kw_only=True)
    normalized: bool | None = option(default=None, kw_only=True)

    max_words: ClassVar[int] = 1_000
    lower_is_better: ClassVar[bool] = True
    value_range: ClassVar[ValueRange] = NON_NEGATIVE

    def compute(self, corpus: Corpus) -> Score:
        import sacrebleu

        script = detect_script(itertools.chain.from_iterable(corpus.references))
        normalized = script != "spaced" if self.normalized is None else self.normalized
        scorer = sacrebleu.TER(
            case_sensitive=not self.lowercase, normalized=normalized, asian_support=normalized
        )
        if self.normalized is None and script == "unspaced":
            # sacreBLEU splits Chinese characters, but not those of other scripts without spaces.
            details = {"normalized": True, "words": "characters"}
            return _score_corpus(self, scorer, corpus, _insert_word_spaces, **details)
        return _score_corpus(self, scorer, corpus, normalized=normalized)


def _insert_word_spaces(text: str) -> str:
    return " ".join(split_surface_words(text))


def _score_corpus(
    metric: ReferenceMetric,
    scorer: SacrebleuMetric,
    corpus: Corpus,
    preprocess: Callable[[str], str] = str,
    /,
    **details: object,
) -> Score:
    """Runs a sacreBLEU `scorer` on the preprocessed corpus, and adds `details` to the signature."""
    texts = list(map(preprocess, corpus.texts))
    # Stream k holds every text's k-th reference. Gaps are None: "" would count as a reference.
    groups = (map(preprocess, references) for references in corpus.references)
    streams = list(itertools.zip_longest(*groups))
    # These two calls make up `corpus_score`. sacreBLEU's significance tests also use them.
    rows = np.array(scorer._extract_corpus_statistics(texts, streams))
    tally = Tally(rows, lambda sums: scorer._compute_score_from_stats(sums.tolist()).score)
    return metric.sign(tally, corpus, **details, sacrebleu=scorer.get_signature())
