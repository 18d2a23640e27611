"""Greedy search."""

import jax

from nlg_jax.core.errors import InputError
from nlg_jax.core.model import Model
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.speculative.base import SpeculativeSearch
from nlg_jax.ops.top_k import select_top_k


class Greedy(SpeculativeSearch):
    """Selects the token with the highest score. Ties go to the lower id."""

    def check(self, model: Model, transform: Transform) -> None:
        super().check(model, transform)
        score_transforms = [part for part in transform.parts if not part.only_bans]
        if score_transforms and score_transforms[-1].keeps_argmax:
            raise InputError(
                f"{score_transforms[-1]!r} never changes the most probable token, so greedy would "
                "ignore it. Remove it, or remove greedy to sample."
            )

    def pick(self, context: DecodeContext, scores: jax.Array, steps: jax.Array) -> jax.Array:
        _, tokens = select_top_k(scores, 1)  # On a CPU, jnp.argmax is five times slower.
        return tokens[..., 0]
