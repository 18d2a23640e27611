"""HUSE: how well ratings and model probabilities distinguish generated text from human text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nlg_jax.core.errors import InputError

NUM_NEIGHBORS = 16


class Huse(NamedTuple):
    """The result of `huse`.

    Attributes:
        huse: Near 1 if generated and human texts are indistinguishable, and 0 if they separate.
        quality: HUSE-Q, which uses the ratings alone.
        diversity: HUSE-D = 1 + HUSE − HUSE-Q.
    """

    huse: float
    quality: float
    diversity: float


def huse(ratings: ArrayLike, log_probs: ArrayLike, is_human: ArrayLike) -> Huse:
    """Computes HUSE (Hashimoto et al., 2019): twice the leave-one-out error of a k-NN classifier.

    Args:
        ratings: [N], each text's mean rating.
        log_probs: [N], its log-probability under the model, divided by its length.
        is_human: [N] booleans, of which exactly half are true.

    Returns:
        HUSE, HUSE-Q and HUSE-D.

    Raises:
        InputError: If the shapes differ, N is at most 16, the classes are unbalanced, or a value is
            not finite.
    """
    ratings = np.asarray(ratings)
    log_probs = np.asarray(log_probs)
    is_human = np.asarray(is_human)
    if ratings.ndim != 1 or not ratings.shape == log_probs.shape == is_human.shape:
        raise InputError(
            "huse needs ratings, log_probs and is_human of the same shape [N], not "
            f"{ratings.shape}, {log_probs.shape} and {is_human.shape}."
        )
    is_balanced = is_human.dtype == bool and 2 * is_human.sum() == len(is_human)
    if not is_balanced or len(ratings) <= NUM_NEIGHBORS:
        raise InputError(
            f"huse needs more than {NUM_NEIGHBORS} texts, of which half have is_human True and "
            "half False."
        )
    features = np.stack([ratings, log_probs], axis=1).astype(float)
    invalid_indices = np.flatnonzero(~np.isfinite(features).all(axis=1))
    if len(invalid_indices):
        raise InputError(
            f"huse: the rating or log-probability of text {invalid_indices[0]} is not finite."
        )
    score = 2 * _compute_leave_one_out_error(features, is_human)
    quality = 2 * _compute_leave_one_out_error(features[:, :1], is_human)
    return Huse(score, quality, 1 + score - quality)


def _compute_leave_one_out_error(features: np.ndarray, is_human: np.ndarray) -> float:
    """Returns the error rate of a k-NN classifier on `features` [N, F], scaled to unit variance.

    Every point that is as near as the k-th neighbor votes, and a tied vote predicts human.
    Floating-point rounding decides between equal differences in the ratings. The published figures
    depend on that.
    """
    deviations = features.std(axis=0)
    points = features / np.where(deviations > 0, deviations, 1)
    error_count = 0
    for index, point in enumerate(points):
        distances = np.linalg.norm(points - point, axis=1)
        distances[index] = np.inf
        radius = np.partition(distances, NUM_NEIGHBORS - 1)[NUM_NEIGHBORS - 1]
        predicts_human = is_human[distances <= radius].mean() >= 0.5
        if predicts_human != is_human[index]:
            error_count += 1
    return error_count / len(points)
