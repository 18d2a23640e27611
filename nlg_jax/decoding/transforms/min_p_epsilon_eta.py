"""Min-p, epsilon and eta sampling, which keep the tokens above a probability threshold."""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.ops.logsumexp import logsumexp
from nlg_jax.ops.token_statistics import compute_entropy
from nlg_jax.ops.top_k import mask_and_renormalize


class ThresholdTransform(Transform, abstract=True):
    """Keeps the tokens that reach a threshold, and always the argmax. Returns log-probabilities."""

    bounded = keeps_argmax = ignores_history = True

    def compute_threshold(self, scores: jax.Array) -> jax.Array:
        """Returns the lowest score to keep, for `scores` [V] whose maximum is 0."""
        raise NotImplementedError

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        scores -= scores.max()
        threshold = jnp.minimum(self.compute_threshold(scores), 0)
        return mask_and_renormalize(scores, scores >= threshold)


class MinP(ThresholdTransform):
    """Min-p sampling (Nguyen et al., 2025).

    Attributes:
        p: A token is kept if its probability is at least `p` times the maximum probability.
    """

    p: float = option(default=0.1, positional=True)

    def validate(self) -> None:
        self.check_field("p", lambda p: 0 <= p <= 1, "from 0 to 1 (10% is 0.1)")

    def compute_threshold(self, scores: jax.Array) -> jax.Array:
        return jnp.log(self.p)


class Epsilon(ThresholdTransform):
    """ε-sampling (Hewitt et al., 2022): keeps the tokens with p(v) ≥ ε.

    Attributes:
        epsilon: ε.
    """

    epsilon: float = option(default=3e-4, positional=True)

    def validate(self) -> None:
        self.check_field("epsilon", lambda epsilon: 0 <= epsilon <= 1, "from 0 to 1")

    def compute_threshold(self, scores: jax.Array) -> jax.Array:
        return jnp.log(self.epsilon) + logsumexp(scores)


class Eta(Epsilon):
    """η-sampling (Hewitt et al., 2022): keeps p(v) ≥ min(ε, √ε exp(−H)), for the entropy H."""

    def compute_threshold(self, scores: jax.Array) -> jax.Array:
        log_epsilon = jnp.log(self.epsilon)
        log_normalizer = logsumexp(scores)
        log_entropy_bound = log_epsilon / 2 - compute_entropy(scores - log_normalizer)
        return jnp.minimum(log_epsilon, log_entropy_bound) + log_normalizer
