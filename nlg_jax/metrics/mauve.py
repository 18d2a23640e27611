"""MAUVE: the area under the divergence curve between generated and human text distributions."""

import statistics
import weakref
from typing import ClassVar

import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Scorer
from nlg_jax.core.spec import option
from nlg_jax.metrics.base import ReferenceMetric, Score
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.hidden_states import iterate_hidden_states, l2_normalize
from nlg_jax.metrics.tally import PERCENT_SCORE, Tally, ValueRange

TokenIds = tuple[int, ...]

PCA_EXPLAINED_VARIANCE = 0.9
KMEANS_RESTARTS = 5
SCALING_FACTOR = 5  # The constant c of the paper.
MIXTURE_WEIGHTS = np.linspace(1e-6, 1 - 1e-6, 25)[:, None]  # The values of λ.
# Without a minimum, very short texts would be compared with only the first word of a reference.
MIN_TRUNCATION_LENGTH = 32

# By model, the features of the most recent references. All rows of a sweep share them.
_REFERENCE_CACHE: weakref.WeakKeyDictionary[Scorer, dict[TokenIds, np.ndarray]] = (
    weakref.WeakKeyDictionary()
)


class Mauve(ReferenceMetric):
    """MAUVE of Pillutla et al. (2021), between the texts and their first references.

    A difference in length alone would separate the two distributions, so both are truncated to the
    same length: in a sweep to its `max_new_tokens`, and otherwise to the lower of the two median
    lengths. The value is the mean over k-means seeds, and the signature has the standard deviation.

    Attributes:
        featuriser: The language model whose final hidden state is the feature vector of a text.
        max_length: The maximum number of tokens per text or reference.
        seeds: The number of k-means seeds.
    """

    featuriser: str = option(default="openai-community/gpt2-large", kw_only=True)
    max_length: int = option(default=1024, kw_only=True)
    seeds: int = option(default=5, kw_only=True)

    value_range: ClassVar[ValueRange] = PERCENT_SCORE

    @property
    def models(self) -> tuple[str, ...]:
        return (self.featuriser,)

    def validate(self) -> None:
        self.check_field("max_length", lambda length: length >= 1, "at least 1")
        self.check_field("seeds", lambda count: 2 <= count <= 100, "from 2 to 100")

    def check(self, corpus: Corpus) -> None:
        super().check(corpus)
        if len(corpus) < 2:
            raise InputError("mauve compares two sets of texts, so it needs at least two of each.")

    def check_models(self, corpus: Corpus) -> None:
        # An empty call raises if the model has no hidden states.
        corpus.get_scorer(self.featuriser).hidden_states([])

    def compute(self, corpus: Corpus) -> Score:
        model = corpus.get_scorer(self.featuriser)
        human_texts = corpus.truncated_references or [group[0] for group in corpus.references]
        text_ids = [model.encode(text) or [model.start_token] for text in corpus.texts]
        reference_ids = [model.encode(text) or [model.start_token] for text in human_texts]

        length = min(self.max_length, model.max_text_length or self.max_length)
        details = {}
        if corpus.truncated_references is None:
            text_median = statistics.median_high(map(len, text_ids))
            reference_median = statistics.median_high(map(len, reference_ids))
            length = min(length, max(MIN_TRUNCATION_LENGTH, min(text_median, reference_median)))
        else:
            details["references"] = "cut_as_the_texts"

        generated, human = _compute_features(
            model,
            [tuple(ids[:length]) for ids in text_ids],
            [tuple(ids[:length]) for ids in reference_ids],
        )
        tally = compute_mauve_tally(generated, human, self.seeds)
        seed_std = 100 * _compute_areas(tally.rows.sum(axis=0), self.seeds).std(ddof=1)
        return self.sign(tally, corpus, **details, length=length, seed_sd=f"{seed_std:.2f}")


def clear_reference_cache() -> None:
    """Discards the cached reference features, so that the next call recomputes them."""
    _REFERENCE_CACHE.clear()


def compute_mauve_tally(generated: np.ndarray, human: np.ndarray, num_seeds: int) -> Tally:
    """Quantizes the features with PCA and k-means, and computes MAUVE from the histograms.

    Args:
        generated: [N, D] features of the generated texts.
        human: [N, D] features of the references.
        num_seeds: The number of k-means seeds to average over.

    Returns:
        A tally of MAUVE in percent. Row i has the one-hot cluster assignments of text i and of
        reference i under each seed, flattened from [num_seeds, 2, num_clusters].
    """
    from scipy import sparse
    from scipy.cluster import vq

    num_texts = len(generated)
    num_clusters = max(2, round(num_texts / 10))
    points = _apply_pca(np.concatenate([generated, human]))
    assignments = []
    for seed in range(num_seeds):
        centroids, _ = vq.kmeans(points, num_clusters, iter=KMEANS_RESTARTS, rng=seed)
        assignments.append(vq.vq(points, centroids)[0])

    num_histograms = 2 * num_seeds
    offsets = num_clusters * np.arange(num_histograms)[:, None]
    column_indices = (np.reshape(assignments, (num_histograms, num_texts)) + offsets).ravel()
    row_indices = np.tile(np.arange(num_texts), num_histograms)
    rows = sparse.csr_array(
        (np.ones(len(row_indices)), (row_indices, column_indices)),
        shape=(num_texts, num_histograms * num_clusters),
    )
    return Tally(rows, lambda sums: 100 * _compute_areas(sums, num_seeds).mean(), biased=True)


def _compute_features(
    model: Scorer, texts: list[TokenIds], references: list[TokenIds]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [N, D] final hidden states of the texts and of the references."""
    features = dict(_REFERENCE_CACHE.get(model, {}))
    uncached = [ids for ids in dict.fromkeys(texts + references) if ids not in features]
    for index, states in iterate_hidden_states(model, uncached, range(len(uncached))):
        features[uncached[index]] = states[-1].copy()
    _REFERENCE_CACHE[model] = {ids: features[ids] for ids in references}
    generated = np.stack([features[ids] for ids in texts])
    human = np.stack([features[ids] for ids in references])
    return generated, human


def _apply_pca(features: np.ndarray) -> np.ndarray:
    """Normalizes [N, D] features and projects them onto their leading principal components."""
    points = l2_normalize(features.astype(np.float64))
    points -= points.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(points.T @ points)  # In ascending order.
    variances = eigenvalues[::-1]
    components = eigenvectors[:, ::-1]
    num_components = 1 + np.argmax(variances.cumsum() >= PCA_EXPLAINED_VARIANCE * variances.sum())
    return (points @ components[:, :num_components]).astype(np.float32)


def _compute_areas(counts: np.ndarray, num_seeds: int) -> np.ndarray:
    """Returns the [num_seeds] areas under the curve, from [num_seeds * 2 * K] cluster counts."""
    from scipy.special import rel_entr

    counts = counts.reshape(num_seeds, 2, 1, -1)
    histograms = counts / counts.sum(axis=-1, keepdims=True)  # [num_seeds, 2, 1, K]
    generated = histograms[:, :1]
    human = histograms[:, 1:]
    mixtures = MIXTURE_WEIGHTS * generated + (1 - MIXTURE_WEIGHTS) * human  # [num_seeds, 1, 25, K]
    divergences = rel_entr(histograms, mixtures).sum(axis=-1)  # [num_seeds, 2, 25]
    curve = np.exp(-SCALING_FACTOR * divergences)
    # Along the curve x rises from 0 to 1 and y falls from 1 to 0, so both axes give one area.
    curve_x = np.pad(curve[:, 0], ((0, 0), (1, 1)), constant_values=(0, 1))
    curve_y = np.pad(curve[:, 1], ((0, 0), (1, 1)), constant_values=(1, 0))
    return np.asarray(np.trapezoid(curve_y, curve_x))
