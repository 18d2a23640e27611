"""Diverse beam search: each group of beams is penalized for the tokens of earlier groups."""

import dataclasses

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.spec import option
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.search.beam_base import (
    BeamCandidates,
    BeamStepInputs,
    BeamStepOutput,
    FinalScoreFn,
    ScoredHypotheses,
    select_beams,
)
from nlg_jax.decoding.search.beam_search import Beam


class DiverseBeam(Beam):
    """Diverse beam search with Hamming diversity (Vijayakumar et al., 2016).

    Each group is a beam search, and the groups run each step sequentially. A token has the step
    score log p − λ n, where n counts the live and newly finished hypotheses of earlier groups that
    selected it in this step. As in the authors' code, the penalties accumulate in the score, and
    two groups may find the same sequence. Unlike in their code, a finished hypothesis is replaced
    by the next best candidate, as in `Beam`. All options of `Beam` apply.

    Attributes:
        groups: The number of groups, `num_beam_groups` in transformers. It must divide `beams`.
        diversity: λ, `diversity_penalty` in transformers. The paper recommends 0.2 to 0.8.
    """

    groups: int = option(default=2, static=True)
    _: dataclasses.KW_ONLY
    diversity: float = 0.5

    def validate(self) -> None:
        super().validate()
        self.check_field(
            "groups",
            lambda groups: groups >= 1 and self.beams % groups == 0,
            f"a divisor of beams ({self.beams})",
        )
        self.check_field("diversity", lambda diversity: diversity >= 0, "at least 0")
        self.check_field(
            "groups", lambda groups: groups > 1, "at least 2, or diversity would have no effect"
        )

    def init_beams(self, context: DecodeContext) -> tuple[jax.Array, jax.Array]:
        """Starts from one live hypothesis in each group."""
        scores, coverage = super().init_beams(context)
        return jnp.tile(scores[: self.beams // self.groups], self.groups), coverage

    def prune_candidates(
        self,
        context: DecodeContext,
        inputs: BeamStepInputs,
        candidates: BeamCandidates,
        finished: ScoredHypotheses,
        final_score_fn: FinalScoreFn,
    ) -> BeamStepOutput:
        # The candidates were selected without the penalty, but for all W beams. They include each
        # group's best tokens, because an earlier group penalizes only the tokens of its own beams.
        diversity = jnp.reshape(self.diversity, (-1, 1, 1))

        def step_group(
            token_counts: jax.Array, beam_indices: jax.Array
        ) -> tuple[jax.Array, BeamStepOutput]:
            tokens, step_scores, group_finished = jax.tree.map(
                lambda leaf: leaf[:, beam_indices],
                (candidates.tokens, candidates.step_scores, finished),
            )
            penalties = diversity * tree_take(token_counts, tokens, axis=1)
            group_candidates = BeamCandidates(beam_indices, tokens, step_scores - penalties)
            output = select_beams(context, inputs, group_candidates, group_finished, final_score_fn)
            selected_tokens = jnp.concatenate([output.tokens, output.finished_tokens], axis=1)
            is_valid = jnp.concatenate(
                [output.live.score > -jnp.inf, output.finished_tokens >= 0], axis=1
            )
            rows = jnp.arange(context.batch_size)[:, None]
            increments = is_valid.astype(token_counts.dtype)
            return token_counts.at[rows, selected_tokens].add(increments), output

        token_counts = jnp.zeros((context.batch_size, inputs.scores.shape[-1]), jnp.float32)
        group_indices = candidates.parents.reshape(self.groups, -1)
        _, outputs = jax.lax.scan(step_group, token_counts, group_indices)
        # From [groups, B, W / groups, ...] to [B, W, ...].
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 1, 3), outputs)
