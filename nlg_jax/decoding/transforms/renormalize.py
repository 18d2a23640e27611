"""Renormalization of the scores after penalties and bans."""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.ops.logsumexp import logsumexp


class Renormalize(Transform):
    """Converts the scores to log-probabilities, like `renormalize_logits` in transformers.

    Beam search accumulates the scores as they are, so with this transform the probability of the
    banned tokens goes to the others.
    """

    bounded = keeps_argmax = ignores_history = True

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        # If every token is banned, the subtraction alone would give NaN.
        return jnp.where(scores == -jnp.inf, scores, scores - logsumexp(scores))
