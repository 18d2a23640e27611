"""Beam search against exhaustive search and a reference implementation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from tests import reference_gpt2
from tests.reference_decoders import (
    assert_beam_results_equal,
    get_token_lists,
    make_constant_model,
    make_log_prob_fn,
    make_random_table,
    make_table_logits_fn,
    make_table_model,
    run_decoder,
    run_reference_beam_search,
)

# Options of `nlg.beam`, with the final score that they give a log-probability and a length.
SCORING_CASES = [
    ({"length_penalty": -1}, lambda score, length: score * length),
    ({"length_penalty": 0}, lambda score, length: score),
    ({"length_penalty": 1}, lambda score, length: score / length),
    pytest.param(
        {"length_penalty": 0.6, "convention": "gnmt"},
        lambda score, length: score / ((5 + length) / 6) ** 0.6,
        id="gnmt",
    ),
    ({"length_penalty": 0, "word_reward": 0.9}, lambda score, length: score + 0.9 * length),
    (
        {"length_penalty": 2, "word_reward": -0.2},
        lambda score, length: score / length**2 - 0.2 * length,
    ),
]


@pytest.mark.parametrize(("options", "final_score_fn"), SCORING_CASES)
def test_wide_beam_matches_exhaustive_search(options, final_score_fn):
    complete_sequences = [
        list(tokens)
        for length in range(1, 5)
        for tokens in itertools.product(range(3), repeat=length)
        if 0 not in tokens[:-1] and (tokens[-1] == 0 or length == 4)
    ]
    decoder = nlg.beam(81, n_best=5, **options)
    for seed in range(4):
        table = make_random_table(seed, 3)
        log_prob_fn = make_log_prob_fn(make_table_logits_fn(table))
        results = []
        for tokens in complete_sequences:
            log_prob = sum(log_prob_fn([1], tokens[:i])[token] for i, token in enumerate(tokens))
            results.append((final_score_fn(log_prob, len(tokens)), tokens))
        model = make_table_model(table)
        decoded = run_decoder(model, [[1]], decoder, max_new_tokens=4, end_tokens=[0])
        assert_beam_results_equal(decoded, sorted(results, reverse=True)[:5])


@pytest.mark.parametrize(("options", "final_score_fn"), SCORING_CASES)
@pytest.mark.parametrize(
    ("num_beams", "n_best", "end_tokens"),
    [pytest.param(2, 1, [0], marks=pytest.mark.slow), (3, 3, [0, 4])],
)
def test_exact_stopping_matches_search_without_early_stopping(
    options, final_score_fn, num_beams, n_best, end_tokens
):
    prompts = [[1], [2, 3], [3, 1, 2]]
    decoder = nlg.beam(num_beams, n_best=n_best, **options)
    for seed in range(8):
        table = make_random_table(seed, 5)
        model = make_table_model(table)
        decoded = run_decoder(model, prompts, decoder, max_new_tokens=9, end_tokens=end_tokens)
        log_prob_fn = make_log_prob_fn(make_table_logits_fn(table))
        for row, prompt in enumerate(prompts):
            expected = run_reference_beam_search(
                log_prob_fn, prompt, num_beams, 9, end_tokens, final_score_fn
            )
            assert_beam_results_equal(decoded, expected[:n_best], row=row)


def make_two_path_model():
    """After token 3, `1 0` has log P = -2 and `2 4 5 0` has -3. 30 other tokens never end."""
    table = np.full((1, 36, 36), -np.inf)
    table[0, :, 6:] = 0
    table[0, 3, 6:] = np.log((1 - np.exp(-2) - np.exp(-3)) / 30)
    table[0, 3, [1, 2]] = -2, -3
    for token, next_token in [(1, 0), (2, 4), (4, 5), (5, 0)]:
        table[0, token] = np.where(np.arange(36) == next_token, 0, -np.inf)
    return make_table_model(table)


@pytest.mark.parametrize(
    ("length_penalty", "score", "tokens"), [(0, -2, [1, 0]), (1, -0.75, [2, 4, 5, 0])]
)
def test_length_includes_the_end_token_and_excludes_the_prompt(length_penalty, score, tokens):
    decoder = nlg.beam(2, length_penalty=length_penalty)
    prompts = [[3], [7] * 9 + [3]]
    decoded = run_decoder(make_two_path_model(), prompts, decoder, max_new_tokens=6, end_tokens=[0])
    for row in range(2):
        assert_beam_results_equal(decoded, [(score, tokens)], row=row)


@pytest.mark.parametrize(
    ("stopping", "length"),
    [("exact", 20), ("heuristic", 2), pytest.param("full_pool", 2, marks=pytest.mark.slow)],
)
def test_only_exact_stopping_finds_a_best_hypothesis_that_finishes_late(stopping, length):
    early_probs = [[1, 1, 1], [0.6, 1e-9, 0.4], [0.9, 1e-9, 0.1]]
    late_probs = [[1e-9, 1e-9, 1]] * 3
    model = make_table_model(np.log([early_probs] * 2 + [late_probs] * 20))
    decoder = nlg.beam(2, length_penalty=2, stopping=stopping)
    decoded = run_decoder(model, [[1]], decoder, max_new_tokens=20, end_tokens=[0])
    assert decoded.length.item() == length


def test_results_are_distinct_and_missing_ones_are_invalid():
    model = make_constant_model([0.7, 0.3])
    decoded = run_decoder(model, [[0]], "beam(3, n_best=3)", max_new_tokens=1)
    assert_beam_results_equal(decoded, [(np.log(0.7), [0]), (np.log(0.3), [1])])
    assert decoded.finish.tolist() == [[nlg.Finish.LENGTH] * 2 + [nlg.Finish.INVALID]]


def test_kv_cache_and_transform_state_are_reordered_with_the_beams(lm):
    weights = reference_gpt2.create_weights()
    prompts = [[5, 6], [7, 8, 9, 10]]

    def compute_step_scores(prompt, tokens):
        sequence = prompt + tokens
        _, logits = reference_gpt2.forward(weights, sequence)
        scores = reference_gpt2.log_softmax(logits[-1])
        banned = [second for first, second in itertools.pairwise(sequence) if first == sequence[-1]]
        scores[banned] = -np.inf
        return scores

    decoder = "no_repeat_ngram(2) + beam(5, n_best=5)"
    decoded = jax.device_get(run_decoder(lm.model, prompts, decoder, max_new_tokens=30, trace=True))
    for row, prompt in enumerate(prompts):
        expected = run_reference_beam_search(compute_step_scores, prompt, 5, 30)
        assert_beam_results_equal(decoded, expected, row=row)
    np.testing.assert_allclose(decoded.log_prob, 30 * decoded.score, rtol=1e-5)
    np.testing.assert_allclose(decoded.traces.model.log_prob.sum(-1), decoded.log_prob, rtol=1e-5)


class RecencyPenalty(nlg.Transform):
    """A stateful user-defined transform whose scores can exceed 0."""

    strength: float

    def init(self, history):
        return jnp.zeros(history.vocab_size)

    def apply(self, state, scores, history):
        return scores + 2 - self.strength * state

    def update(self, state, token, scores, history):
        return (state / 2).at[token].add(1)


def test_stateful_custom_transform_works_in_beam_search_and_sampling():
    table = make_random_table(3, 5)
    model = make_table_model(table)
    log_prob_fn = make_log_prob_fn(make_table_logits_fn(table))
    transform = RecencyPenalty(1.5)

    def compute_step_scores(prompt, tokens):
        recency = sum(0.5**age * np.eye(5)[token] for age, token in enumerate(reversed(tokens)))
        return log_prob_fn(prompt, tokens) + 2 - 1.5 * recency

    decoder = transform + nlg.beam(3, n_best=3, length_penalty=0)
    decoded = run_decoder(model, [[1]], decoder, max_new_tokens=12, end_tokens=[0])
    expected = run_reference_beam_search(
        compute_step_scores, [1], 3, 12, [0], lambda score, length: score
    )
    assert_beam_results_equal(decoded, expected)

    decoded = jax.device_get(run_decoder(model, [[1]], transform, max_new_tokens=12, trace=True))
    [tokens] = get_token_lists(decoded)
    expected_log_probs = [
        reference_gpt2.log_softmax(compute_step_scores([1], tokens[:i]))[token]
        for i, token in enumerate(tokens)
    ]
    np.testing.assert_allclose(decoded.traces.sampler.log_prob[0, 0], expected_log_probs, atol=1e-5)


@pytest.mark.parametrize(
    ("search", "n_best", "result_count"),
    [
        (nlg.greedy(), None, 1),
        (nlg.beam(4), 1, 1),
        (nlg.diverse_beam(4, n_best=3), 3, 3),
        (nlg.stochastic_beam(4), None, 4),
        (nlg.contrastive_decoding("amateur", n_best=2), 2, 2),
    ],
)
def test_every_search_declares_n_best(search, n_best, result_count):
    assert (search.n_best, search.result_count) == (n_best, result_count)
