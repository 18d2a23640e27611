import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from nlg_jax.ops.logsumexp import logsumexp, online_logsumexp
from nlg_jax.ops.top_k import has_softmax


@pytest.mark.parametrize("function", [logsumexp, online_logsumexp])
def test_logsumexp_and_its_gradient_equal_scipy(function):
    logits = np.random.default_rng(0).normal(0, [[1], [30], [3]], (3, 700)).astype(np.float32)
    logits[2, :690] = -np.inf
    np.testing.assert_allclose(function(logits), scipy.special.logsumexp(logits, 1), rtol=1e-5)
    gradient = jax.grad(lambda logits: function(logits).sum())(logits)
    np.testing.assert_allclose(gradient, scipy.special.softmax(logits, 1), atol=1e-5)


@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_scores_without_a_softmax_are_detected(branch, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, **paths: paths[branch](*a))
    scores = np.zeros((5, 700), np.float32)
    scores[1, :-1], scores[2], scores[3, 300], scores[4, 300] = -np.inf, -np.inf, np.nan, np.inf
    expected = [True, True, False, False, False]
    assert has_softmax(jnp.asarray(scores)).tolist() == expected
    assert np.isfinite(logsumexp(jnp.asarray(scores))).tolist() == expected
