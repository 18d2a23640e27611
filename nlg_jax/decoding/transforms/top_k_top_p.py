"""Top-k and top-p (nucleus) sampling. Both return log-probabilities, and neither sorts."""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.ops.top_k import mask_and_renormalize, mask_to_nucleus, select_smallest_set


class TopK(Transform):
    """Top-k sampling (Fan et al., 2018): keeps the most probable tokens.

    Attributes:
        k: The exact number of tokens to keep. transformers also keeps every tie with the k-th.
    """

    bounded = keeps_argmax = ignores_history = True

    k: int = option(default=40, positional=True)

    def validate(self) -> None:
        self.check_field("k", lambda k: k >= 1, "at least 1")

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        return mask_to_top_k(scores, self.k)


class TopP(Transform):
    """Nucleus sampling (Holtzman et al., 2020, eq. 2 and 3).

    Attributes:
        p: The smallest set of tokens whose total probability is at least `p` is kept.
    """

    bounded = keeps_argmax = ignores_history = True

    p: float = option(default=0.95, positional=True)

    def validate(self) -> None:
        self.check_field("p", lambda p: 0 < p <= 1, "above 0 and at most 1 (95% is 0.95)")

    def apply(self, state: Any, scores: jax.Array, history: History) -> jax.Array:
        return mask_to_nucleus(scores, self.p)


def mask_to_top_k(scores: jax.Array, k: jax.Array | int) -> jax.Array:
    """Restricts a distribution to its `k` most probable tokens.

    Args:
        scores: Logits [V].
        k: A scalar, which may be traced.

    Returns:
        Log-probabilities [V], with -inf at the other tokens.
    """
    keep_mask, _ = select_smallest_set(scores, jnp.ones_like, jnp.float32(k))
    return mask_and_renormalize(scores, keep_mask)
