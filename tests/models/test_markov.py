"""Tests of the models with a fixed context window: Kneser-Ney and the feed-forward NNLM."""

import collections
import itertools

import jax
import numpy as np
import pytest

from nlg_jax.models.baselines.kneser_ney import KneserNeyConfig, KneserNeyModel
from nlg_jax.models.baselines.markov import PAD_TOKEN
from nlg_jax.ops.forward import forward_batch
from tests import model_fixtures, reference_decoders


def fit_and_predict(documents, histories, **config):
    """Fits Kneser-Ney on `documents`, and returns its distribution after each of `histories`."""
    _, model = KneserNeyConfig(**config).fit(documents, None)
    padding = [PAD_TOKEN] * model.window_size
    windows = np.array([[*history[::-1], *padding][: model.window_size] for history in histories])
    return np.exp(jax.jit(KneserNeyModel.compute_logits)(model, windows))


def compute_reference_kneser_ney(documents, history, order, discount, vocab_size):
    """Returns the distribution after `history`, by scanning the documents for each context."""
    probs = np.full(vocab_size, 1 / vocab_size)
    for length in range(min(order - 1, len(history)) + 1):
        context = history[len(history) - length :]
        # For each next token, its occurrences (raw counts) or the distinct tokens that precede the
        # n-gram (continuation counts).
        events = collections.defaultdict(set)
        for document_index, document in enumerate(documents):
            for position in range(max(1, length), len(document)):
                if document[position - length : position] != context:
                    continue
                if length == order - 1 or position == length:
                    events[document[position]].add((document_index, position))
                else:
                    events[document[position]].add(document[position - length - 1])
        if events:
            counts = np.array([len(events.get(token, ())) for token in range(vocab_size)])
            discounted = np.maximum(counts - discount, 0)
            probs = (discounted + discount * len(events) * probs) / counts.sum()
    return probs


def test_kneser_ney_bigrams_match_a_worked_example():
    start, a, b, end, unseen = range(5)
    documents = [[start, a, b, a, b, end], [start, a, end]]
    after_unseen, after_a, after_start = fit_and_predict(
        documents, [[unseen], [a], [start]], order=2, discount=0.5, vocab_size=5
    )
    # The continuation counts are 2 for a, 1 for b and 2 for end. The uniform distribution adds
    # 0.5 · 3 / 5 / 5 = 0.06 to each token.
    np.testing.assert_allclose(after_unseen, [0.06, 0.36, 0.16, 0.36, 0.06], rtol=1e-5)
    # a is followed by b twice and by end once, so the backoff weight is 0.5 · 2 / 3.
    np.testing.assert_allclose(after_a, np.array([0.06, 0.36, 1.66, 0.86, 0.06]) / 3, rtol=1e-5)
    np.testing.assert_allclose(after_start, [0.015, 0.84, 0.04, 0.09, 0.015], rtol=1e-5)


@pytest.mark.parametrize(("order", "discount"), [(1, 0.75), (4, 1.0)])
def test_kneser_ney_matches_the_reference_and_is_normalized(order, discount):
    rng = np.random.default_rng(order)
    documents = [[0, *rng.integers(4, size=length).tolist(), 0] for length in (0, 1, 2, 2, 9, 30)]
    histories = [
        list(history)
        for length in (1, 2, 3)
        for history in itertools.product(range(5), repeat=length)
    ]
    config = {"order": order, "discount": discount, "vocab_size": 5}
    actual = fit_and_predict(documents, histories, **config)
    expected = [compute_reference_kneser_ney(documents, history, **config) for history in histories]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    np.testing.assert_allclose(actual.sum(axis=1), 1, rtol=1e-5)


def test_kneser_ney_keys_do_not_overflow_with_a_large_vocabulary():
    config = {"order": 3, "discount": 0.75, "vocab_size": 100_000}
    document = [0, *np.random.default_rng(0).integers(100_000, size=60_000).tolist()]
    histories = [document[:2], document[-9:-7], [document[5], document[-2]]]
    actual = fit_and_predict([np.int32(document)], histories, **config)
    expected = [
        compute_reference_kneser_ney([document], history, **config) for history in histories
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(("hidden_size", "direct"), [(5, True), (5, False), (0, True)])
def test_nnlm_matches_its_equation(hidden_size, direct):
    model = model_fixtures.build_model(
        f"feed_forward(order=4, features=2, hidden={hidden_size}, direct={direct})"
    )
    params = model_fixtures.get_float64_params(model)

    def compute_reference_logits(history):
        window = np.zeros((3, 2))
        window[: len(history)] = params["token_embedding"][history[::-1][:3]]
        inputs = window.ravel()
        logits = params["head_bias"]
        if direct:
            logits = logits + params["head"][:, : len(inputs)] @ inputs
        if hidden_size:
            hidden = np.tanh(params["hidden_layer.bias"] + params["hidden_layer.weight"] @ inputs)
            logits = logits + params["head"][:, -hidden_size:] @ hidden
        return logits

    documents = [[1, 5, 6, 7, 8, 2], [1, 9, 2]]
    expected = [
        compute_reference_logits(document[:length])
        for document in documents
        for length in range(1, len(document))
    ]
    batch = reference_decoders.make_packed_batch([documents], 7)
    actual = jax.jit(lambda model, batch: forward_batch(model, batch).logits()[0])(model, batch)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
