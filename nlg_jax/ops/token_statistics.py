"""Statistics of a token under a distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import tree_take


class TokenStatistics(NamedTuple):
    """Arrays of one shape; `core.results.TokenScores` describes them."""

    log_prob: jax.Array
    entropy: jax.Array
    rank: jax.Array


def compute_entropy(log_probs: jax.Array) -> jax.Array:
    """Returns the entropy [...] in nats of `log_probs` [..., V], with 0 log 0 = 0."""
    return -jnp.sum(jnp.exp(log_probs) * jnp.where(log_probs == -jnp.inf, 0, log_probs), axis=-1)


def compute_token_statistics(logits: jax.Array, tokens: jax.Array) -> TokenStatistics:
    """Computes the statistics of each token under the softmax of its logits.

    Args:
        logits: [..., V].
        tokens: [...].

    Returns:
        Arrays [...]. The most probable token has rank 1, and lower ids win ties.
    """
    token_logit = tree_take(logits, tokens, axis=tokens.ndim)[..., None]
    has_lower_id = jnp.arange(logits.shape[-1]) < tokens[..., None]
    log_normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return TokenStatistics(
        log_prob=(token_logit - log_normalizer)[..., 0],
        entropy=compute_entropy(logits - log_normalizer),
        rank=1
        + jnp.sum(
            (logits > token_logit) | ((logits == token_logit) & has_lower_id),
            axis=-1,
            dtype=jnp.int32,
        ),
    )


def l2_normalize(vectors: jax.Array) -> jax.Array:
    """Scales `vectors` [..., D] to norm 1 in float32. Zero stays zero, with a finite gradient."""
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)
