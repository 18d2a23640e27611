"""Stochastic beam search: samples sequences without replacement."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.errors import InputError
from nlg_jax.core.spec import option
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.hypotheses import Prediction
from nlg_jax.decoding.random_keys import derive_step_keys
from nlg_jax.decoding.search.beam_base import (
    BeamCandidates,
    BeamSearchBase,
    BeamStepInputs,
    BeamStepOutput,
    ScoredHypotheses,
    select_beams,
)
from nlg_jax.ops.top_k import BLOCK_SIZE, select_top_k, split_into_blocks


class StochasticBeam(BeamSearchBase):
    """Stochastic beam search (Kool et al., 2019). Returns distinct sequences in sampling order.

    Every sequence has a perturbed score G ~ Gumbel(log P), and the k highest scores form a sample
    of size k without replacement. The score of a prefix is the maximum over its completions, so
    beam search on G finds them exactly. P is the distribution of `sample` under the same
    transforms. The root's G is sampled instead of fixed at 0, so that the `score` of a result is
    its unconditioned G.

    Attributes:
        beams: k.
        n_best: The number of sequences to return. The default is all k.
    """

    is_stochastic = True

    _: dataclasses.KW_ONLY
    n_best: int | None = option(default=None, static=True)

    def check_num_samples(self, num_samples: int) -> None:
        if num_samples > 1:
            raise InputError(
                f"{self.name} samples its sequences jointly, one per beam. Omit num_samples and "
                f"use {self.name}({num_samples})."
            )

    def init_beams(self, context: DecodeContext) -> tuple[jax.Array, jax.Array]:
        """Samples the root's G with the key of step 0. `aux` is log P [B, W]."""
        steps = jnp.zeros((context.batch_size, 1), jnp.int32)
        keys = derive_step_keys(context.keys, context.first_sample, steps)[:, 0]
        root_score = jax.vmap(lambda key: jax.random.gumbel(key, (1,), jnp.float32))(keys)
        scores = jnp.where(jnp.arange(self.beams) == 0, root_score, -jnp.inf)
        return scores, jnp.zeros_like(scores)

    def get_transform_inputs(self, prediction: Prediction) -> jax.Array:
        """Returns the raw logits, which the transforms also receive in sampling."""
        return prediction.logits

    def step_beams(
        self,
        context: DecodeContext,
        inputs: BeamStepInputs,
        finished: ScoredHypotheses,
        aux: jax.Array,
    ) -> tuple[BeamStepOutput, jax.Array]:
        log_probs = aux
        steps = inputs.live.hypotheses.length + 1
        keys = derive_step_keys(context.keys, context.first_sample, steps)
        sample_children = jax.vmap(jax.vmap(functools.partial(_sample_children, k=self.beams)))
        parent_noise = inputs.live.score - log_probs
        tokens, step_scores, log_normalizer = sample_children(keys, inputs.scores, parent_noise)
        candidates = BeamCandidates(jnp.arange(self.beams), tokens, step_scores)
        output = select_beams(
            context, inputs, candidates, finished, lambda extended, _: extended.score
        )
        parent_offsets, parent_logits = tree_take(
            (log_probs - log_normalizer, inputs.scores), output.parents, axis=1
        )
        log_probs = parent_offsets + tree_take(parent_logits, output.tokens, axis=2)
        return output, jnp.where(output.live.score > -jnp.inf, log_probs, 0)

    def should_stop(
        self,
        context: DecodeContext,
        live: ScoredHypotheses,
        finished: ScoredHypotheses,
        is_bounded: bool,
    ) -> jax.Array:
        return finished.score[:, self.result_count - 1] >= live.score[:, 0]


def _sample_children(
    key: jax.Array, logits: jax.Array, parent_noise: jax.Array, k: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples the `k` children of one hypothesis that have the highest G.

    Blocks of tokens form an intermediate level of the tree, so only the tokens in the best `k`
    blocks need random numbers.

    Args:
        key: A random key.
        logits: [V], the transformed scores of the next token.
        parent_noise: G − log P of the parent.
        k: The number of children.

    Returns:
        The tokens [K], their G minus the parent's G [K], and the logsumexp of `logits`.
    """
    block_key, token_key = jax.random.split(key)
    blocks = split_into_blocks(logits, -jnp.inf)
    block_log_masses = jax.nn.logsumexp(blocks, axis=-1)
    log_normalizer = jax.nn.logsumexp(block_log_masses)
    block_log_probs = block_log_masses - log_normalizer
    block_gumbels = _sample_gumbels_with_maximum(block_key, block_log_probs, parent_noise)
    block_maxima, block_indices = select_top_k(block_gumbels, k)
    token_log_probs = blocks[block_indices] - log_normalizer
    token_gumbels = _sample_gumbels_with_maximum(token_key, token_log_probs, block_maxima[:, None])
    top_gumbels, indices = select_top_k(token_gumbels.ravel(), k)
    tokens = block_indices[indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE
    return jnp.minimum(tokens, len(logits) - 1), top_gumbels - parent_noise, log_normalizer


def _sample_gumbels_with_maximum(
    key: jax.Array, locations: jax.Array, maximum: jax.Array
) -> jax.Array:
    """Samples Gumbel(`locations`) [..., C], conditioned on their `maximum` [..., 1] over C.

    Computes −log(exp(−maximum) − exp(−max g) + exp(−g)) for unconditioned Gumbel samples g, in a
    form that cannot overflow.
    """
    gumbels = locations + jax.random.gumbel(key, locations.shape, jnp.float32)
    shifted = gumbels - gumbels.max(axis=-1, keepdims=True)
    distance = jax.nn.softplus(maximum - gumbels + jnp.log(-jnp.expm1(shifted)))
    return jnp.where(gumbels > -jnp.inf, maximum - distance, -jnp.inf)
