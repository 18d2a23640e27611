"""The log-normalizer of a softmax over the vocabulary."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PartialSum = tuple[Any, Any]  # The maximum of some logits, and Σ exp(logit − maximum).


def logsumexp(logits: jax.Array) -> jax.Array:
    """Returns log Σ exp [...] of `logits` [..., V]. It is finite if their softmax is defined."""

    def sum_by_matmul(logits: jax.Array) -> jax.Array:
        # On a CPU, a long sum of exponentials takes twice as long as this matmul.
        max_logit = jax.lax.stop_gradient(logits).max(axis=-1)
        ones = jnp.ones(logits.shape[-1], logits.dtype)
        return max_logit + jnp.log(jnp.exp(logits - max_logit[..., None]) @ ones)

    return jax.lax.platform_dependent(logits, cpu=sum_by_matmul, default=online_logsumexp)


@jax.custom_jvp
def online_logsumexp(logits: jax.Array) -> jax.Array:
    """`logsumexp` in one pass over `logits` (Milakov and Gimelshein, 2018, algorithm 3)."""

    def merge(first: PartialSum, second: PartialSum) -> PartialSum:
        max_logit = jnp.maximum(first[0], second[0])
        return max_logit, sum(part[1] * jnp.exp(part[0] - max_logit) for part in (first, second))

    lowest, zero = np.array([jnp.finfo(logits.dtype).min, 0], logits.dtype)
    parts = jnp.maximum(logits, lowest), (logits > -jnp.inf).astype(logits.dtype)
    max_logit, sum_exp = jax.lax.reduce(parts, (lowest, zero), merge, (logits.ndim - 1,))
    return max_logit + jnp.log(sum_exp)


online_logsumexp.defjvps(
    lambda tangent, result, logits: jnp.sum(jnp.exp(logits - result[..., None]) * tangent, axis=-1)
)
