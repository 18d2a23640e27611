"""Diverse beam search against a reference implementation."""

import collections

import numpy as np
import pytest

import nlg_jax as nlg
from tests.reference_decoders import (
    assert_beam_results_equal,
    make_constant_model,
    make_log_prob_fn,
    make_random_table,
    make_table_logits_fn,
    make_table_model,
    run_decoder,
)

MAX_NEW_TOKENS = 7
END_TOKENS = [0, 4]


def run_reference_diverse_beam(log_prob_fn, prompt, num_beams, groups, diversity, length_penalty):
    """Searches the whole vocabulary on Python lists, without early stopping."""
    group_size = num_beams // groups
    live = [[(0.0, [])] for _ in range(groups)]
    finished = [[] for _ in range(groups)]
    for length in range(1, MAX_NEW_TOKENS + 1):
        token_counts = collections.Counter()
        for group in range(groups):
            candidates = [
                (score + log_prob - diversity * token_counts[token], [*tokens, token])
                for score, tokens in live[group]
                for token, log_prob in enumerate(log_prob_fn(prompt, tokens))
            ]
            candidates.sort(key=lambda candidate: -candidate[0])
            unfinished = [
                (score, tokens)
                for score, tokens in candidates
                if length < MAX_NEW_TOKENS and tokens[-1] not in END_TOKENS
            ]
            ended = [beam for beam in candidates[:group_size] if beam not in unfinished]
            live[group] = unfinished[:group_size]
            finished[group] += [(score / length**length_penalty, tokens) for score, tokens in ended]
            token_counts.update(tokens[-1] for _, tokens in live[group] + ended)
    results = [result for pool in finished for result in sorted(pool, reverse=True)[:group_size]]
    return sorted(results, reverse=True)


@pytest.mark.parametrize(
    ("num_beams", "groups", "n_best"), [(6, 3, 6), pytest.param(4, 4, 2, marks=pytest.mark.slow)]
)
def test_matches_the_reference_implementation(num_beams, groups, n_best):
    prompts = [[1], [2, 3], [3, 1, 2]]
    diversity = np.array([0.3, 0.8, 5.0])
    length_penalty = np.array([0, 1.0, 0.6])
    decoder = nlg.diverse_beam(
        num_beams, groups, n_best=n_best, diversity=diversity, length_penalty=length_penalty
    )
    options = {"max_new_tokens": MAX_NEW_TOKENS, "end_tokens": END_TOKENS}
    for seed in range(8):
        table = make_random_table(seed, 13)
        decoded = run_decoder(make_table_model(table), prompts, decoder, **options)
        log_prob_fn = make_log_prob_fn(make_table_logits_fn(table))
        for row, prompt in enumerate(prompts):
            expected = run_reference_diverse_beam(
                log_prob_fn, prompt, num_beams, groups, diversity[row], length_penalty[row]
            )
            assert_beam_results_equal(decoded, expected[:n_best], row=row)


def test_penalty_is_proportional_to_the_token_count_in_earlier_groups():
    model = make_constant_model([0.6, 0.3, 0.1])
    decoder = "diverse_beam(3, groups=3, diversity=0.5, n_best=3)"
    # The penalty on token 0 is 0.5 in the second group, which is below log 2, and 1 in the third.
    expected = [(np.log(0.6), [0]), (np.log(0.6) - 0.5, [0]), (np.log(0.3), [1])]
    assert_beam_results_equal(run_decoder(model, [[0]], decoder, max_new_tokens=1), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "a divisor of beams"),
        ({"groups": 0}, "a divisor of beams"),
        ({"diversity": -1}, "diversity must be at least 0"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(nlg.InputError, match=message):
        nlg.diverse_beam(4, **options)
