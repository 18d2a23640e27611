"""Locally typical sampling."""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.ops.token_statistics import compute_entropy
from nlg_jax.ops.top_k import find_threshold, mask_and_renormalize


class Typical(Transform):
    """Locally typical sampling (Meister et al., 2023). Returns log-probabilities.

    Keeps the tokens whose surprisal is closest to the entropy, including ties with the last of
    them. The most probable token may be excluded.

    Attributes:
        mass: The minimum total probability of the kept tokens, `typical_p` in transformers.
    """

    bounded = ignores_history = True

    mass: float = option(default=0.95, positional=True)

    def validate(self) -> None:
        self.check_field("mass", lambda mass: 0 < mass <= 1, "above 0 and at most 1 (95% is 0.95)")

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        log_probs = jax.nn.log_softmax(scores)
        typicality = -jnp.abs(log_probs + compute_entropy(log_probs))
        threshold, _ = find_threshold(
            lambda _, probs: probs, jnp.float32(self.mass), typicality, jnp.exp(log_probs)
        )
        return mask_and_renormalize(scores, (typicality >= threshold) | (self.mass >= 1))
