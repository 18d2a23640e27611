"""Metrics that need neither a model nor references."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from nlg_jax.core.errors import InputError
from nlg_jax.metrics import evaluate

DETERMINISTIC = settings(derandomize=True, deadline=None, max_examples=100)
CORPORA = st.lists(st.lists(st.integers(0, 3), max_size=14), min_size=2, max_size=6)


def compute_value(spec, texts):
    rows = [text if isinstance(text, str) else {"text": "x", "tokens": text} for text in texts]
    (score,) = evaluate(rows, [spec]).values()
    return score.value


@pytest.mark.parametrize(
    ("spec", "texts", "expected"),
    [
        ("distinct(2)", ["a b a b"], 100 * 2 / 3),
        ("distinct(2)", ["a b", "a b"], 50),  # No "b a" across the texts.
        ("distinct(2)", ["a", ""], math.nan),
        ("rep(2)", ["a b a b"], 100 / 3),
        ("rep(2)", ["a b", "a b"], 0),
        ("rep(1)", ["a a a a", "a b"], 50),
        ("seq_rep(1)", ["a a a a", "a b"], 37.5),
        ("seq_rep(1)", ["a a", ""], 25),
        ("seq_rep", ["a b c d a b c d"], 20),
        ("diversity", ["a b a b"], 100 * 2 / 3),
        ("diversity", ["a b a b a b"], 100 * 2 / 5 * 2 / 4 * 2 / 3),
        ("diversity", ["", "\n\n"], math.nan),
        ('diversity(convention="simctg")', ["a b a b"], 100),
        ('diversity(convention="simctg")', ["a b a b z"], 66.67),
        ("unique_tokens", ["a b a", "c a", ""], 3),
        ("length", ["a b c", ""], 1.5),
        ("empty", ["a", "", " \n"], 2),
        ("zipf", ["a " * 6 + "b " * 3, "c c"], 1),
        ("zipf(ranks=2)", ["a " * 8 + "b b c c"], 2),
        ("zipf", ["a b c"], 0),
        ("zipf", ["a a"], math.nan),
        ("self_bleu", ["a b c d e", "f g h i j"], 0),
        ("self_bleu", ["a b c d e", "a b c d e"], 100),
        ("self_bleu", ["a b c d e", "a b c d e", ""], 200 / 3),
        ("self_bleu", ["", ""], 0),
        ('loop_rate(convention="script")', ["z a b c a b c", "a b c", "", "a"], 25),
    ],
)
def test_known_values(spec, texts, expected):
    assert compute_value(spec, texts) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("tokens", "is_script_loop", "is_paper_loop"),
    [
        ([9, *[1, 2, 3] * 2], True, False),
        ([1, 2] * 3, False, True),
        ([1, 2] * 51, True, True),
        ([1] * 5, False, False),
        ([1] * 50, False, True),
        ([1] * 51, True, True),
        ([1, 2, 2] * 2, False, False),  # The shortest phrase with two copies is [2].
        ([*[1, 2, 3] * 3, 9], False, False),
        (list(range(90)) * 2, True, False),
        (list(range(91)) * 3, False, True),
    ],
)
def test_loop_rate_conventions(tokens, is_script_loop, is_paper_loop):
    assert compute_value('loop_rate(convention="script")', [tokens]) == 100 * is_script_loop
    assert compute_value("loop_rate", [tokens]) == 100 * is_paper_loop


@DETERMINISTIC
@given(st.lists(st.integers(0, 1), max_size=24))
def test_paper_loop_rate_matches_naive_slicing(tokens):
    is_loop = any(tokens[-3 * n :] == tokens[-n:] * 3 for n in range(2, len(tokens)))
    assert compute_value('loop_rate(convention="paper")', [tokens]) == 100 * is_loop


@DETERMINISTIC
@given(CORPORA, st.integers(1, 5))
def test_self_bleu_equals_nltk(texts, n):
    smoothing = SmoothingFunction().method1
    scores = [
        sentence_bleu(texts[:index] + texts[index + 1 :], text, [1 / n] * n, smoothing)
        for index, text in enumerate(texts)
    ]
    assert compute_value(f"self_bleu({n})", texts) == pytest.approx(100 * sum(scores) / len(scores))


@DETERMINISTIC
@given(CORPORA, st.integers(1, 4))
def test_rep_and_seq_rep_match_naive_counting(texts, n):
    repeat_flags = []
    for text in texts:
        ngrams = [text[start : start + n] for start in range(len(text) - n + 1)]
        repeat_flags.append([ngram in ngrams[:index] for index, ngram in enumerate(ngrams)])
    mean = sum(sum(flags) / max(1, len(flags)) for flags in repeat_flags) / len(texts)
    pooled = sum(map(sum, repeat_flags)) / max(1, sum(map(len, repeat_flags)))
    assert compute_value(f"seq_rep({n})", texts) == pytest.approx(100 * mean)
    assert compute_value(f'rep({n}, unit="tokens")', texts) == pytest.approx(100 * pooled)


def test_self_bleu_requires_two_texts():
    with pytest.raises(InputError, match="at least two"):
        compute_value("self_bleu", ["a b c"])


def test_newline_loop_is_detected_on_tokens_but_not_words():
    row = {"text": "\n" * 101, "tokens": [10] * 101}
    scores = evaluate([row], ['rep(2, unit="words")', "rep(2)", "empty"])
    assert [score.value for score in scores.values()] == pytest.approx([0, 99, 1])


def test_simctg_convention_counts_words_even_if_rows_have_tokens():
    row = {"text": "a b a b z", "tokens": [1] * 9}
    assert evaluate([row], 'diversity(convention="simctg")')["diversity"].value == 66.67


def test_prompt_and_end_token_are_excluded():
    row = {"prompt": "a a", "text": "a b", "tokens": [0, 1, 0], "finish_reason": "end_token"}
    scores = evaluate([row], ["rep(1)", "seq_rep(1)", "length"])
    assert [score.value for score in scores.values()] == [0, 0, 2]
    assert evaluate([{**row, "finish_reason": "length"}], "length")["length"].value == 3
