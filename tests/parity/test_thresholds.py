"""Probability thresholds, compared with transformers' logits warpers."""

import jax
import numpy as np
import pytest
import torch
import transformers

import nlg_jax as nlg
from tests import reference_decoders


@pytest.mark.parametrize(
    ("transform_class", "warper_class", "values"),
    [
        (nlg.min_p, transformers.MinPLogitsWarper, [0.001, 0.1, 0.9]),
        (nlg.epsilon, transformers.EpsilonLogitsWarper, [3e-4, 0.02, 0.9]),
        (nlg.eta, transformers.EtaLogitsWarper, [3e-4, 0.02, 0.9]),
    ],
)
def test_threshold_matches_transformers(transform_class, warper_class, values):
    """Uses GPT-2's vocabulary size, and distributions from nearly uniform to nearly one-hot."""
    logits = np.random.default_rng(0).normal(size=(40, 50257)) * np.linspace(0.5, 8, 40)[:, None]
    logits = (logits - 90).astype(np.float32)
    logits[::2, :100] = -np.inf
    apply = jax.jit(
        jax.vmap(
            lambda transform, row: transform.apply((), row, reference_decoders.make_history()),
            (None, 0),
        )
    )
    for value in values:
        # In float32, transformers' rounding moves a token across the threshold.
        expected = warper_class(value)(None, torch.tensor(logits).double()).log_softmax(-1).numpy()
        np.testing.assert_allclose(apply(transform_class(value), logits), expected, atol=1e-4)
