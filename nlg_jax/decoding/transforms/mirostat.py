"""Mirostat: adaptive truncation that keeps the mean surprisal of the text at a target."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp

from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.hypotheses import History
from nlg_jax.decoding.transforms.top_k_top_p import mask_to_top_k
from nlg_jax.ops.top_k import mask_and_renormalize, select_top_k

BITS_PER_NAT = 1 / math.log(2)


class Mirostat(Transform):
    """Mirostat 1 and 2 (Basu et al., 2021, algorithms 1 and 2). The state is μ, in bits.

    Version 1 keeps the top k tokens, with k computed from μ and a Zipf exponent that is fitted to
    the most probable tokens. Version 2 keeps the tokens whose surprise (surprisal) is at most μ.
    After each token, μ ← μ − η(surprise − τ). As in the authors' code, k is rounded and incremented
    by 1. Unlike in their code, V is the actual vocabulary size.

    Attributes:
        tau: τ, the target surprise in bits.
        eta: η, the learning rate.
        version: 1 or 2.
        surprise: "model" measures it before truncation, as the authors do, which drives the
            perplexity to 2^τ. "truncated" measures it after renormalization, as llama.cpp does.
        m: The number of ratios of consecutive probabilities that version 1 fits.
    """

    bounded = keeps_argmax = True

    tau: float = 3.0
    _: dataclasses.KW_ONLY
    eta: float = 1.0
    version: Literal[1, 2] = option(default=1, static=True)
    surprise: Literal["model", "truncated"] = "model"
    m: int = option(default=100, static=True)

    def validate(self) -> None:
        self.check_field("tau", lambda tau: tau > 0, "above 0")
        self.check_field("eta", lambda eta: eta >= 0, "at least 0")
        self.check_field("m", lambda m: m >= 1, "at least 1")
        if self.version == 2:
            self.check_field("m", lambda m: m == Mirostat.m, "omitted (version 2 does not use it)")

    def init(self, history: History) -> jax.Array:
        return jnp.float32(2 * self.tau)

    def apply(self, state: jax.Array, scores: jax.Array, history: History) -> jax.Array:
        if self.version == 1:
            return mask_to_top_k(scores, self._estimate_k(state, scores))
        is_within_mu = -BITS_PER_NAT * jax.nn.log_softmax(scores) <= state
        is_argmax = jnp.arange(len(scores)) == jnp.argmax(scores)
        return mask_and_renormalize(scores, is_within_mu | is_argmax)

    def update(
        self, state: jax.Array, token: jax.Array, scores: jax.Array, history: History
    ) -> jax.Array:
        if self.surprise == "truncated":
            scores = self.apply(state, scores, history)
        surprise = BITS_PER_NAT * (jax.nn.logsumexp(scores) - scores[token])
        return state - self.eta * (surprise - self.tau)

    def _estimate_k(self, mu: jax.Array, scores: jax.Array) -> jax.Array:
        """Computes k = (ε 2^μ / (1 − V^−ε))^(1/ŝ) in log space, where ε = ŝ − 1."""
        vocab_size = len(scores)
        top_scores, _ = select_top_k(scores, self.m + 1)

        # The least-squares estimate of the Zipf exponent ŝ.
        is_finite = top_scores[1:] > -jnp.inf
        log_rank_ratios = jnp.where(is_finite, jnp.log1p(1 / jnp.arange(1, len(top_scores))), 0)
        log_prob_ratios = jnp.where(is_finite, top_scores[:-1] - top_scores[1:], 0)
        numerator = jnp.sum(log_rank_ratios * log_prob_ratios)
        exponent = numerator / jnp.maximum(jnp.sum(log_rank_ratios**2), 1e-30)

        # ε / (1 − V^−ε) is 0 / 0 at ε = 0, but has a finite limit there.
        epsilon = jnp.where(exponent == 1, 1e-12, exponent - 1)
        log_ratio = jnp.log(epsilon / -jnp.expm1(-epsilon * math.log(vocab_size)))
        log_base = log_ratio + mu / BITS_PER_NAT
        k = jnp.where(exponent > 0, jnp.round(jnp.exp(log_base / exponent)) + 1, vocab_size)
        return jnp.clip(k, 1, vocab_size)
