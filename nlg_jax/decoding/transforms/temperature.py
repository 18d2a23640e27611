"""Temperature scaling."""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.ops.top_k import mask_and_renormalize


class Temperature(Transform):
    """Returns log softmax(z / T) for the logits z (Ackley et al., 1985).

    Attributes:
        value: The temperature T. 0 is greedy search.
    """

    bounded = keeps_argmax = ignores_history = True

    value: float = option(positional=True)

    def validate(self) -> None:
        self.check_field("value", lambda value: value >= 0, "at least 0")

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        is_greedy = self.value == 0
        # Subtracting the maximum first prevents overflow at a small temperature.
        scaled = (scores - scores.max()) / jnp.where(is_greedy, 1, self.value)
        is_argmax = jnp.arange(len(scores)) == jnp.argmax(scores)
        return mask_and_renormalize(scaled, is_argmax | jnp.logical_not(is_greedy))
