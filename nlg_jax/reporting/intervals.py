"""Confidence intervals for rates and skewed means, from per-prompt jackknife contributions.

A sample can miss a rare extreme text, and a bootstrap of that sample is then far too narrow. So
each limit is computed as if one more prompt lay at that end of the range (Gaffke's bound). For a
proportion of texts this is exactly the Clopper-Pearson interval.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from nlg_jax.metrics.tally import ValueRange

CONFIDENCE_LEVEL = 0.95
# The range of a mean extends past its sample on the side of the longer tail, by this multiple of
# the difference between the two tails. `experiments/interval_coverage.py` measures the effect.
TAIL_EXTENSION = 1.5
_UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2


@dataclasses.dataclass(frozen=True)
class Jackknife:
    """The leave-one-out analysis of an estimate.

    Attributes:
        contributions: [units], how far each prompt or group of prompts moves the estimate, on the
            scale of `transform_value`. They sum to 0. A unit with nothing to score has NaN.
        sample_size: The effective number of prompts. One more would have 1 / (1 + this) of the
            total weight.
    """

    contributions: np.ndarray
    sample_size: float


def transform_value[T: (float, np.ndarray)](value: T, exponent: float) -> T:
    """Maps a metric to the scale on which it is a mean. Exponent 0 means the logarithm."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(value) if exponent == 0 else np.power(value, exponent)


def compute_interval(
    value: float, jackknife: Jackknife, value_range: ValueRange
) -> tuple[float, float]:
    """Computes a 95% confidence interval with Gaffke's bound, in a beta approximation.

    Args:
        value: The point estimate.
        jackknife: The contribution of each sampling unit to `value`.
        value_range: The bounds of the metric, and the scale on which it is a mean.

    Returns:
        The lower and upper limits, or NaN for both if fewer than two units contribute.
    """
    contributions = jackknife.contributions[np.isfinite(jackknife.contributions)]
    unit_count = len(contributions)
    if unit_count < 2:
        return math.nan, math.nan
    exponent = value_range.exponent
    center, low_bound, high_bound = (
        float(transform_value(float(point), exponent))
        for point in (value, value_range.low, value_range.high)
    )
    standard_error = math.sqrt(np.square(contributions).sum() * unit_count / (unit_count - 1))
    student_margin = standard_error * special.stdtrit(unit_count - 1, _UPPER_QUANTILE)
    # The variance of the Bayesian bootstrap, widened if it was estimated from groups of prompts.
    size = max(unit_count, jackknife.sample_size)
    variance = (student_margin / special.stdtrit(size - 1, _UPPER_QUANTILE)) ** 2
    variance *= (size - 1) / (size + 1)

    if value_range.is_rate:
        support = low_bound, high_bound
    else:
        support = _estimate_support(center + unit_count * contributions, low_bound, high_bound)
    low = _compute_limit(center, variance, jackknife.sample_size, *support)
    high = _compute_limit(center, variance, jackknife.sample_size, *reversed(support))
    if not value_range.is_rate:
        low = min(low, center - student_margin)
        high = max(high, center + student_margin)
    limits = np.clip([low, high], low_bound, high_bound)
    with np.errstate(over="ignore"):
        limits = np.exp(limits) if exponent == 0 else np.power(limits, 1 / exponent)
    # Inverting the transform rounds, so the bounds and the value are enforced once more.
    low, high = np.clip(limits, [value_range.low, value], [value, value_range.high]).tolist()
    return low, high


def _estimate_support(
    observations: np.ndarray, low_bound: float, high_bound: float
) -> tuple[float, float]:
    """Returns the range in which a further observation is assumed to lie."""
    low, mean, high = observations.min(), observations.mean(), observations.max()
    extension = TAIL_EXTENSION * ((high - mean) - (mean - low))
    low += min(0, extension)
    high += max(0, extension)
    # If most observations are equal, as lengths at the token limit are, any other is a rare event.
    if np.isclose(observations, np.median(observations), rtol=1e-9, atol=1e-9).mean() > 0.5:
        low = min(low, low_bound) if math.isfinite(low_bound) else low
        high = max(high, high_bound) if math.isfinite(high_bound) else high
    return float(low), float(high)


def _compute_limit(
    center: float, variance: float, sample_size: float, near_end: float, far_end: float
) -> float:
    """Returns the limit on the side of `near_end`, after adding one observation there.

    The new observation has a Beta(1, sample_size) weight. The resulting distribution of the mean
    is approximated by the beta distribution between the two ends with the same two moments.
    """
    if math.isclose(center, near_end, rel_tol=1e-12, abs_tol=1e-12):
        return near_end
    shift = (near_end - center) / (sample_size + 1)
    variance = (variance + shift**2) * sample_size / (sample_size + 2)
    span = near_end - far_end
    scaled_mean = (center + shift - far_end) / span
    concentration = scaled_mean * (1 - scaled_mean) * span**2 / variance - 1
    if concentration <= 0:  # No distribution between the ends has this much variance.
        return near_end
    alpha = scaled_mean * concentration
    beta = (1 - scaled_mean) * concentration
    return float(far_end + span * special.betaincinv(alpha, beta, _UPPER_QUANTILE))
