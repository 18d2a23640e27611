"""Krippendorff's alpha and HUSE."""

import numpy as np
import pytest
from nltk.metrics import AnnotationTask, binary_distance, interval_distance

import nlg_jax as nlg
from nlg_jax.human_eval.ratings import compute_krippendorff_alpha


@pytest.mark.parametrize("distance", [binary_distance, interval_distance])
def test_krippendorff_alpha_matches_nltk(distance):
    rng = np.random.default_rng(0)
    answers = (rng.integers(1, 4, 20) + rng.integers(0, 2, (3, 20))).astype(float)
    annotations = [(rater, item, answer) for (rater, item), answer in np.ndenumerate(answers)]
    alpha = compute_krippendorff_alpha(answers, nominal=distance is binary_distance)
    assert alpha == pytest.approx(AnnotationTask(annotations, distance).alpha())


def test_huse_detects_low_diversity_that_ratings_miss():
    ratings, log_probs = np.random.default_rng(0).normal(size=(2, 400))
    is_human = np.arange(400) < 200
    indistinguishable = nlg.huse(ratings, log_probs, is_human)
    low_diversity = nlg.huse(ratings, np.where(is_human, log_probs, log_probs + 20), is_human)
    assert 0.85 < indistinguishable.huse < 1.15
    assert low_diversity.huse < 0.03
    assert low_diversity.quality == indistinguishable.quality
    assert low_diversity.diversity == 1 + low_diversity.huse - low_diversity.quality


def test_huse_counts_all_tied_neighbors():
    # All other texts vote, and the opposite class has a majority of one, so every vote is wrong.
    assert nlg.huse(np.ones(18), np.ones(18), np.arange(18) < 9).huse == 2


def test_huse_rejects_unbalanced_classes():
    with pytest.raises(nlg.InputError, match="half"):
        nlg.huse(np.ones(19), np.ones(19), np.arange(19) < 9)
