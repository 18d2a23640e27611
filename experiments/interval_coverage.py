"""Measures how often a sweep's 95% confidence intervals contain the true value, on simulated data.

python experiments/interval_coverage.py --trials=2000
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import stats

from nlg_jax.metrics.tally import PERCENT_RATE, UNBOUNDED, Tally, ValueRange
from nlg_jax.reporting import statistics

TRIALS = flags.DEFINE_integer("trials", 2000, "Simulated samples per cell.", lower_bound=1)

PROMPT_COUNTS = (8, 20, 50, 200, 1000)
RNG = np.random.default_rng(0)


class Scenario(NamedTuple):
    """A simulated metric."""

    sample: Callable[[int], list[Tally]]  # Maps the number of prompts to one tally per seed.
    true_value: float
    value_range: ValueRange


def compute_interval(tallies: Sequence[Tally], value_range: ValueRange) -> tuple[float, float]:
    """Returns the interval that a sweep reports for the mean of one tally per seed."""
    count = len(tallies[0].rows)
    estimates = [
        statistics.bootstrap_estimate(tally, range(count), count, value_range=value_range)
        for tally in tallies
    ]
    return statistics.average_estimates(estimates).compute_interval()


def compute_rate_coverage(prompt_count: int) -> float:
    """Returns the exact coverage of a binomial proportion, minimized over rates of 1% to 50%."""
    event_counts = np.arange(prompt_count + 1)
    tallies = [Tally.mean(np.arange(prompt_count) < count) for count in event_counts]
    low, high = np.array([compute_interval([tally], UNBOUNDED) for tally in tallies]).T
    rates = np.linspace(0.01, 0.5, 491)[:, None]
    is_covered = (low <= rates) & (rates <= high)
    probabilities = stats.binom.pmf(event_counts, prompt_count, rates)
    return float((probabilities * is_covered).sum(axis=1).min())


def estimate_coverage(scenario: Scenario, prompt_count: int) -> float:
    """Returns the fraction of --trials samples whose interval contains the true value."""
    intervals = [
        compute_interval(scenario.sample(prompt_count), scenario.value_range)
        for _ in range(TRIALS.value)
    ]
    return float(np.mean([low <= scenario.true_value <= high for low, high in intervals]))


def sample_clustered_events(count: int) -> list[Tally]:
    """Samples three seeds that share each prompt's event probability, whose mean is 5%."""
    probabilities = RNG.beta(0.1, 1.9, count)
    return [Tally.mean(RNG.random(count) < probabilities, 100) for _ in range(3)]


def sample_rare_loops(count: int) -> list[Tally]:
    """Samples rep-n for texts of which 3% repeat 90% of their n-grams, and the others 1%."""
    lengths = RNG.integers(10, 100, count)
    repeats = RNG.binomial(lengths, np.where(RNG.random(count) < 0.03, 0.9, 0.01))
    return [Tally.ratio(zip(repeats, lengths, strict=True), 100)]


def create_mean_scenario(distribution: stats.rv_continuous) -> Scenario:
    """Returns the scenario of a mean over independent samples from `distribution`."""

    def sample(count: int) -> list[Tally]:
        return [Tally.mean(distribution.rvs(count, random_state=RNG))]

    return Scenario(sample, distribution.mean(), UNBOUNDED)


def main(argv: list[str]) -> None:
    del argv
    statistics.NUM_RESAMPLES = 10  # Resampling dominates the time, and only paired tests use it.
    scenarios = {
        "A rate of 5%, with three correlated seeds": Scenario(
            sample_clustered_events, 5, PERCENT_RATE
        ),
        "A ratio of n-grams, with 3% of the texts looping": Scenario(
            sample_rare_loops, 3.67, PERCENT_RATE
        ),
        "A mean of normal values": create_mean_scenario(stats.norm()),
        "A mean of exponential values": create_mean_scenario(stats.expon()),
        "A mean of log-normal values, σ = 1": create_mean_scenario(stats.lognorm(1)),
        "A mean of log-normal values, σ = 1.5": create_mean_scenario(stats.lognorm(1.5)),
        "A mean of Pareto values, α = 2.5": create_mean_scenario(stats.pareto(2.5)),
    }
    print("| Data |", " | ".join(map(str, PROMPT_COUNTS)), "|")
    print("|---" * (1 + len(PROMPT_COUNTS)) + "|")
    cells = [f"{math.floor(1000 * compute_rate_coverage(count)) / 10}%" for count in PROMPT_COUNTS]
    print("| A share of texts: the lowest over rates of 1% to 50% |", " | ".join(cells), "|")
    for name, scenario in scenarios.items():
        cells = [f"{estimate_coverage(scenario, count):.1%}" for count in PROMPT_COUNTS]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
