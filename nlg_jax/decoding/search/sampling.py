"""Ancestral sampling. Temperature, top-k and top-p are in `decoding.transforms`."""

import jax
import jax.numpy as jnp

from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.random_keys import derive_step_keys
from nlg_jax.decoding.speculative.base import SpeculativeSearch
from nlg_jax.ops.top_k import get_block_log_masses, split_into_blocks


class Sample(SpeculativeSearch):
    """Samples from the softmax of the scores, with no implicit top-k truncation."""

    is_stochastic = True

    def pick(self, context: DecodeContext, scores: jax.Array, steps: jax.Array) -> jax.Array:
        keys = derive_step_keys(context.keys, context.first_sample, steps)
        return jax.vmap(jax.vmap(sample_token))(keys, scores)


def sample_token(key: jax.Array, scores: jax.Array) -> jax.Array:
    """Samples exactly from a softmax, by Gumbel-max over blocks of tokens and then within one.

    The two levels need about 2√V random numbers instead of V. Inverse transform sampling needs only
    one, but a rounding error in its cumulative sum shifts every later boundary, so that far more
    samples change with the batch shape.

    Args:
        key: A random key.
        scores: Logits [V].

    Returns:
        The token id, an int32 scalar.
    """
    block_key, token_key = jax.random.split(key)
    blocks = split_into_blocks(scores, -jnp.inf)
    block_index = jax.random.categorical(block_key, get_block_log_masses(scores))
    block_start = block_index * blocks.shape[-1]
    token = block_start + jax.random.categorical(token_key, blocks[block_index])
    return token.astype(jnp.int32)
