"""Intervals and paired tests, against simulations and SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from nlg_jax.metrics import Corpus, Tally, TokenMetric, evaluate, parse_metrics
from nlg_jax.reporting import statistics
from nlg_jax.reporting.statistics import (
    adjust_holm,
    average_estimates,
    bootstrap_estimate,
    estimate_metric,
)


class LongTexts(TokenMetric):
    """A user-defined rate that returns a float instead of a `Tally`."""

    scale = "percent"

    def measure(self, texts):
        return 100 * np.mean([len(text) > 1 for text in texts])


@pytest.fixture
def few_resamples(monkeypatch):
    """Intervals do not depend on the resamples, which take most of a simulation's time."""
    monkeypatch.setattr(statistics, "NUM_RESAMPLES", 10)


def estimate_mean(values):
    return bootstrap_estimate(Tally.mean(values), range(len(values)), len(values))


def estimate_on_rows(spec, rows):
    [metric] = parse_metrics(spec)
    return estimate_metric(metric, Corpus(rows), range(len(rows)), len(rows))


def interval_contains(estimate, true_value):
    low, high = estimate.compute_interval()
    return low <= true_value <= high


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize("num_prompts", [10, 60])
def test_coverage_is_95_percent_with_correlated_seeds(num_prompts):
    rng = np.random.default_rng(0)
    covered_when_averaged = []
    covered_when_pooled = []  # Pooling treats the seeds of one prompt as independent.
    for _ in range(300):
        values = rng.normal(size=num_prompts) + rng.normal(0, 0.3, (3, num_prompts))
        averaged = average_estimates([estimate_mean(seed_values) for seed_values in values])
        covered_when_averaged.append(interval_contains(averaged, 0))
        covered_when_pooled.append(interval_contains(estimate_mean(values.ravel()), 0))
    assert 0.92 <= np.mean(covered_when_averaged) <= 0.99
    assert np.mean(covered_when_pooled) < 0.9


@pytest.mark.slow
def test_jackknife_covers_corpus_level_metric():
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(150):
        rows = [{"text": "", "tokens": tokens} for tokens in rng.zipf(1.4, (20, 12)).tolist()]
        estimates.append(estimate_on_rows("self_bleu(2)", rows)["self_bleu_2"])
    values = [estimate.value for estimate in estimates]
    assert np.mean([interval_contains(estimate, np.mean(values)) for estimate in estimates]) >= 0.92
    standard_errors = [estimate.replicates.std() for estimate in estimates]
    assert 0.8 < np.mean(standard_errors) / np.std(values) < 1.4


@pytest.mark.parametrize(
    ("event_count", "text_count"), [(0, 8), (1, 20), (7, 50), (200, 200), (12, 1000)]
)
def test_proportion_has_clopper_pearson_interval(event_count, text_count):
    expected = np.array(stats.binomtest(event_count, text_count).proportion_ci())
    for spec, event_text, scale in ("loop_rate", "go on " * 4, 100), ("empty", "", text_count):
        texts = [event_text] * event_count + ["no loop here"] * (text_count - event_count)
        interval = estimate_on_rows(spec, texts)[spec].compute_interval()
        np.testing.assert_allclose(interval, scale * expected, atol=1e-6)


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    ("rate", "text_count"),
    [
        (0.05, 8),
        pytest.param(0.02, 50, marks=pytest.mark.slow),
        pytest.param(0.3, 50, marks=pytest.mark.slow),
    ],
)
def test_coverage_of_rate_without_tally(rate, text_count):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(150):
        texts = ["a b" if is_long else "a" for is_long in rng.random(text_count) < rate]
        estimate = estimate_on_rows(LongTexts(), texts)["long_texts"]
        is_covered.append(interval_contains(estimate, 100 * rate))
    assert np.mean(is_covered) >= 0.93


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize("distribution", [stats.expon(), stats.lognorm(1), stats.gamma(0.2)])
def test_coverage_of_skewed_mean_over_50_prompts(distribution):
    samples = distribution.rvs((500, 50), random_state=0)
    low, high = np.array([estimate_mean(sample).compute_interval() for sample in samples]).T
    assert np.mean((low <= distribution.mean()) & (distribution.mean() <= high)) >= 0.93
    normal_width = 2 * 1.96 * distribution.std() / math.sqrt(50)
    assert np.median(high - low) < 2 * normal_width


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize("spec", ["seq_rep(2)", "rep(2)", "diversity"])
def test_interval_allows_for_rare_loops_missing_from_sample(spec):
    rng = np.random.default_rng(0)
    rows = [{"text": "", "tokens": rng.integers(40, size=30).tolist()} for _ in range(50)]
    looping_rows = [{"text": "", "tokens": [1] * 30}] * 2
    [population_score] = evaluate(rows + looping_rows, spec).values()
    [estimate] = estimate_on_rows(spec, rows).values()
    assert interval_contains(estimate, population_score.value)


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    "spec", ["self_bleu", "distinct", "diversity", "seq_rep", "bleu", "chrf", "rouge"]
)
@pytest.mark.parametrize("duplicate_count", [0, 2, 8])
def test_percentage_has_nondegenerate_interval_within_bounds(spec, duplicate_count):
    texts = ["a b c d e"] * duplicate_count
    for index in range(8 - duplicate_count):
        texts.append(" ".join(f"{letter}{index}" for letter in "vwxyz"))
    rows = [{"text": text, "references": ["a b c d e"]} for text in texts]
    for estimate in estimate_on_rows(spec, rows).values():
        low, high = estimate.compute_interval()
        assert 0 <= low <= estimate.value + 1e-9 <= high + 2e-9
        assert low + 1 < high <= 100


def test_p_value_of_rare_events_is_bounded_by_sign_test():
    difference = estimate_mean(np.arange(200) < 5) - estimate_mean(np.zeros(200))
    assert difference.compute_p_value() == pytest.approx(stats.binomtest(5, 5).pvalue)


def test_p_value_of_means_matches_paired_t_test():
    def compute_p_value(first, second):
        return (estimate_mean(first) - estimate_mean(second)).compute_p_value()

    rng = np.random.default_rng(1)
    first = rng.normal(0, 5, 40)
    second = first + rng.normal(0.3, 1, 40)
    expected = stats.ttest_rel(first, second).pvalue
    assert compute_p_value(first, second) == pytest.approx(expected, rel=0.25)
    assert compute_p_value(first, first) == 1
    assert compute_p_value([1] * 4, [0] * 4) == 2 / 16


def test_rounding_error_is_not_significant():
    for values in np.random.default_rng(0).random((20, 30)):
        estimate = estimate_mean(values)
        assert (average_estimates([estimate] * 3) - estimate).compute_p_value() == 1


def test_incomplete_estimate_is_not_tested():
    incomplete = bootstrap_estimate(Tally.mean(np.arange(20)), range(20), 40)
    assert math.isnan((incomplete - estimate_mean(np.arange(40))).compute_p_value())


def test_single_prompt_has_no_interval_or_p_value():
    estimate = estimate_mean([3])
    assert np.isnan([*estimate.compute_interval(), estimate.compute_p_value()]).all()


def test_holm_correction_matches_worked_example():
    adjusted = adjust_holm([0.04, math.nan, 0.01, 0.03, 0.6])
    np.testing.assert_allclose(adjusted, [0.09, math.nan, 0.04, 0.09, 0.6])


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    "spec",
    [
        "length",
        "empty",
        "seq_rep(2)",
        "rep",
        "diversity",
        "loop_rate",
        "bleu",
        'bleu(level="sentence")',
        "chrf",
        "ter",
        "rouge",
        "meteor(synonyms=False)",
        "parent",
        "slot_error_rate",
        "duplicate_ngrams(1)",
        "novel_ngrams",
    ],
)
def test_replicate_equals_metric_on_resampled_corpus(spec):
    texts = ["Oak is a pub .", "", "Elm is a pub a pub a pub", "Oak is a cheap pub by Elm by Elm"]
    prompt = "name[Oak], eatType[pub]"
    rows = [
        {"prompt": prompt, "text": text, "references": ["Oak is a pub ."] * reference_count}
        for reference_count, text in enumerate(texts, 1)
    ]
    prompt_indices = [0, 1, 3, 4]
    estimates = estimate_metric(parse_metrics(spec)[0], Corpus(rows), prompt_indices, 5)
    for index, counts in enumerate(statistics.get_resample_counts(5)[:6]):
        if resampled_rows := np.repeat(rows, counts[prompt_indices]).tolist():
            for name, score in evaluate(resampled_rows, spec).items():
                assert estimates[name].replicates[index] == pytest.approx(score.value, nan_ok=True)
