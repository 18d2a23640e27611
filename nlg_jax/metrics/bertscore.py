"""BERTScore: greedy matching of contextual token embeddings between a text and its references."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score, compute_f1, format_reference_count
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.hidden_states import encode_within_context, iterate_chunks, l2_normalize
from nlg_jax.metrics.tally import Tally, ValueRange

TokenIds = tuple[int, ...]

# The layers that Zhang et al. tuned on WMT16.
DEFAULT_LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "roberta-large-mnli": 19,
    "distilroberta-base": 5,
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "bert-base-multilingual-cased": 9,
    "bert-base-chinese": 8,
}


class _TokenEmbeddings(NamedTuple):
    vectors: np.ndarray  # [T + 2, D], of unit length, with a special token at each end.
    weights: np.ndarray  # [T], without the special tokens.


class Bertscore(ReferenceMetric):
    """BERTScore of Zhang et al. (2020): each token's highest cosine with the other text's tokens.

    Special tokens can be matched, but have zero weight. Precision, recall and F1 each take their
    maximum over the references, as in `bert-score`. Unlike there, a text that exceeds the context
    window is an error and is not truncated.

    Attributes:
        encoder: A BERT or RoBERTa checkpoint.
        layer: The layer whose hidden states are compared. Defaults to the one that the authors
            tuned for `encoder`.
        idf: Whether to weight tokens by their inverse document frequency in the references.
        prefix_space: Whether to prepend a space for RoBERTa, as the published scores do. The first
            word is then the same token as inside a sentence.
    """

    encoder: str = option(default="FacebookAI/roberta-large", kw_only=True)
    layer: int | None = option(default=None, kw_only=True)
    idf: bool = option(default=False, kw_only=True)
    prefix_space: bool = option(default=True, kw_only=True)

    value_range: ClassVar[ValueRange] = ValueRange(-100, 100)

    @property
    def models(self) -> tuple[str, ...]:
        return (self.encoder,)

    def validate(self) -> None:
        if self._resolved_layer is None:
            raise InputError(
                f"bertscore has no default layer for {self.encoder}. Set layer, as in layer=9."
            )

    def check_models(self, corpus: Corpus) -> None:
        num_layers = corpus.get_scorer(self.encoder).num_encoder_layers
        if self._resolved_layer not in range(num_layers + 1):
            raise InputError(
                f"bertscore: layer={self._resolved_layer} is out of range. {self.encoder} has "
                f"layers 0 to {num_layers}."
            )

    def compute(self, corpus: Corpus) -> dict[str, Score]:
        model = corpus.get_scorer(self.encoder)
        layer = self._resolved_layer
        prefix = " " if self.prefix_space and model.needs_prefix_space else ""

        def encode(text: str, location: str) -> TokenIds:
            stripped = text.strip()
            return encode_within_context(model, prefix + stripped if stripped else "", location)

        # Each row holds the ids of a text, followed by those of its references.
        rows = [
            [encode(segment, location) for segment in (text, *references)]
            for location, text, references in zip(
                corpus.locations, corpus.texts, corpus.references, strict=True
            )
        ]
        get_weights: Callable[[TokenIds], np.ndarray] = np.ones_like
        if self.idf:
            get_weights = _create_idf_weighting([ids for row in rows for ids in row[1:]])

        scores = np.zeros((len(rows), 3))  # Precision, recall and F1.
        for chunk in iterate_chunks(range(len(rows)), lambda index: sum(map(len, rows[index]))):
            unique_ids = list(dict.fromkeys(ids for index in chunk for ids in rows[index]))
            states = model.hidden_states(
                unique_ids, layer=layer, include_special_tokens=True, progress=False
            )
            embeddings = {
                ids: _TokenEmbeddings(l2_normalize(text_states), get_weights(ids))
                for ids, text_states in zip(unique_ids, states, strict=True)
            }
            for index in chunk:
                text, *references = (embeddings[ids] for ids in rows[index])
                matches = [_match_greedily(text, reference) for reference in references]
                scores[index] = np.max(matches, axis=0)

        details = {
            "layer": layer,
            "prefix_space": bool(prefix),
            "references": format_reference_count(corpus),
        }
        return {
            f"bertscore_{name}": self.sign(Tally.mean(column, 100), corpus, **details)
            for name, column in zip(("precision", "recall", "f1"), scores.T, strict=True)
        }

    @property
    def _resolved_layer(self) -> int | None:
        if self.layer is not None:
            return self.layer
        return DEFAULT_LAYERS.get(self.encoder.rpartition("/")[2])


def _create_idf_weighting(documents: Sequence[TokenIds]) -> Callable[[TokenIds], np.ndarray]:
    """Returns a function from [T] ids to their smoothed inverse document frequencies."""
    counts = collections.Counter(token for document in documents for token in set(document))

    def get_weights(ids: TokenIds) -> np.ndarray:
        return np.array([math.log((len(documents) + 1) / (counts[token] + 1)) for token in ids])

    return get_weights


def _match_greedily(
    text: _TokenEmbeddings, reference: _TokenEmbeddings
) -> tuple[float, float, float]:
    """Returns precision, recall and F1."""
    if not text.weights.any() or not reference.weights.any():
        return 0.0, 0.0, 0.0
    cosines = text.vectors @ reference.vectors.T
    precision = np.average(cosines.max(axis=1)[1:-1], weights=text.weights)
    recall = np.average(cosines.max(axis=0)[1:-1], weights=reference.weights)
    return precision, recall, compute_f1(precision, recall)
