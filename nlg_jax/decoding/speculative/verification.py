"""Exact speculative decoding: verifies several draft tokens in one forward pass.

At a small batch size a forward pass is memory-bound, so several tokens cost little more than one.
Leviathan et al. (2023) accept draft tokens by rejection sampling, which preserves the distribution.
Here a draft token is accepted only if it equals the token that the search selects with the same
random key, which also preserves the generated sequence.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp

from nlg_jax.core.model import Rewinder, State
from nlg_jax.decoding.base import Search
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.hypotheses import Decoded, Prediction
from nlg_jax.decoding.token_search import TokenSearch, TokenSearchState
from nlg_jax.runtime.mesh import all_reduce_max


class DraftProposer(Protocol):
    """A source of draft tokens.

    Attributes:
        always_proposes: Whether every row gets draft tokens in every step.
    """

    always_proposes: ClassVar[bool]

    @property
    def num_draft_tokens(self) -> int:
        """K."""

    @property
    def row_axes(self) -> Any:
        """The batch axes of its state, as in `Model`, or None if rows cannot be replaced."""

    def init(self, context: DecodeContext) -> Any:
        """Returns the initial state of the proposer."""

    def propose(
        self,
        context: DecodeContext,
        state: Any,
        search_state: TokenSearchState,
        num_accepted: jax.Array,
        num_rejected: jax.Array,
    ) -> tuple[jax.Array, Any]:
        """Proposes a continuation for each row.

        Args:
            context: The batch being decoded.
            state: The state of the proposer.
            search_state: The tokens generated so far.
            num_accepted: [B], the number of accepted tokens in the previous proposal.
            num_rejected: [B], the number of rejected tokens in the previous proposal.

        Returns:
            Draft tokens [B, K], with -1 in the rows without a proposal, and the next state.
        """


class TargetPass(NamedTuple):
    """A forward pass of the target model over the last generated token and the draft tokens."""

    model_state: State
    predictions: Prediction  # [B, 1 + K, ...], the output after each input token.
    draft_tokens: jax.Array  # [B, 1 + K], the draft token for each prediction, or -1 for none.
    num_draft_tokens: jax.Array  # [B], the number of draft tokens in `model_state`: 0 or K.


class SpeculativeState(NamedTuple):
    """The loop state of a `DraftVerifier`."""

    search_state: TokenSearchState  # Its carry is None.
    target_pass: TargetPass  # Its predictions have not been consumed yet.
    proposer_state: Any

    @property
    def active(self) -> jax.Array:
        return self.search_state.active


class DraftVerifier(Search, abstract=True):
    """Wraps a search in speculative decoding. Each loop iteration is one pass of the target model.

    The model must implement `Rewinder`, and each row has one hypothesis.

    Attributes:
        search: Selects the tokens with `pick`. `find_bypassed_method` must return None for it.
        proposer: The source of the draft tokens.
    """

    search: TokenSearch
    proposer: DraftProposer

    @staticmethod
    def find_bypassed_method(search: TokenSearch) -> str | None:
        """Checks that wrapping `search` would not skip the code of a subclass.

        The verifier runs the model itself, so it replaces the four methods below and calls only
        `pick`. It is equivalent to their implementations in `TokenSearch`, but not to an override.

        Args:
            search: The search to wrap.

        Returns:
            The name of a replaced method that the class of `search` overrides, or None.
        """
        search_class = type(search)
        for method, default_method in (
            (search_class.choose, TokenSearch.choose),
            (search_class.init, TokenSearch.init),
            (search_class.advance, TokenSearch.advance),
            (search_class.finish, TokenSearch.finish),
        ):
            if method is not default_method:
                return default_method.__name__
        return None

    def init(self, context: DecodeContext) -> SpeculativeState:
        num_draft_tokens = self.proposer.num_draft_tokens
        capacity = context.max_new_tokens + num_draft_tokens
        model_state, _ = context.prefill(width=1, capacity=capacity)
        predictions = jax.tree.map(
            lambda leaf: leaf.repeat(1 + num_draft_tokens, 1), context.predict(model_state)
        )
        target_pass = TargetPass(
            model_state=model_state,
            predictions=predictions,
            draft_tokens=jnp.full((context.batch_size, 1 + num_draft_tokens), -1, jnp.int32),
            num_draft_tokens=jnp.zeros(context.batch_size, jnp.int32),
        )
        search_state = TokenSearchState.create(context, carry=None)
        return SpeculativeState(search_state, target_pass, self.proposer.init(context))

    def advance(self, context: DecodeContext, state: SpeculativeState) -> SpeculativeState:
        target_pass = state.target_pass
        search_state, num_accepted = self._accept_tokens(context, state.search_state, target_pass)
        num_rejected = target_pass.num_draft_tokens - num_accepted
        model_state = cast(Rewinder, context.model).rewind(target_pass.model_state, num_rejected)
        target_pass = target_pass._replace(model_state=model_state)

        draft_tokens, proposer_state = self.proposer.propose(
            context, state.proposer_state, search_state, num_accepted, num_rejected
        )
        last_tokens = search_state.hypotheses.last_tokens
        run_target = functools.partial(_run_target_model, context, last_tokens)
        if self.proposer.always_proposes:
            target_pass = run_target(draft_tokens, target_pass)
        else:
            should_verify = _should_verify(context, search_state, draft_tokens)
            run_with_drafts = functools.partial(run_target, draft_tokens)
            target_pass = _apply_if(should_verify, run_with_drafts, target_pass)
            run_without_drafts = functools.partial(run_target, draft_tokens[:, :0])
            target_pass = _apply_if(~should_verify, run_without_drafts, target_pass)
        return SpeculativeState(search_state, target_pass, proposer_state)

    def finish(self, context: DecodeContext, state: SpeculativeState) -> Decoded:
        return state.search_state.hypotheses.to_decoded(state.search_state.finish)

    def get_row_axes(self, model_axes: Any) -> Any:
        proposer_axes = self.proposer.row_axes
        if proposer_axes is None:
            return None
        return SpeculativeState._make((0, TargetPass._make((model_axes, 0, 0, 0)), proposer_axes))

    def _accept_tokens(
        self, context: DecodeContext, search_state: TokenSearchState, target_pass: TargetPass
    ) -> tuple[TokenSearchState, jax.Array]:
        """Extends each row up to and including the first token that differs from its draft.

        Returns:
            The extended state, and the number of accepted draft tokens [B].
        """

        def choose_tokens(scores: jax.Array, steps: jax.Array) -> tuple[jax.Array, None]:
            return self.search.pick(context, scores, steps), None

        def has_matching_row(carry: tuple[Any, ...]) -> jax.Array:
            _, is_matching, _, _ = carry
            return all_reduce_max(is_matching.any())

        def extend_matching_rows(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, is_matching, num_accepted, index = carry
            prediction, draft_token = jax.tree.map(
                lambda leaf: leaf[:, index, None],
                (target_pass.predictions, target_pass.draft_tokens),
            )
            extended = state._replace(active=is_matching).extend(context, prediction, choose_tokens)
            is_accepted = extended.active & (extended.hypotheses.last_tokens == draft_token)
            state = extended._replace(active=jnp.where(is_matching, extended.active, state.active))
            return state, is_accepted, num_accepted + is_accepted[:, 0], index + 1

        num_accepted = jnp.zeros(context.batch_size, jnp.int32)
        initial_carry = (search_state, search_state.active, num_accepted, 0)
        search_state, _, num_accepted, _ = jax.lax.while_loop(
            has_matching_row, extend_matching_rows, initial_carry
        )
        return search_state, num_accepted


def _should_verify(
    context: DecodeContext, search_state: TokenSearchState, draft_tokens: jax.Array
) -> jax.Array:
    """Whether the shortest active row and a majority of the active rows have draft tokens.

    Every row pays for the longer forward pass, and the batch runs until its shortest row finishes.
    """
    is_active = search_state.active
    has_draft = is_active[:, 0] & (draft_tokens[:, 0] >= 0)
    lengths = jnp.where(is_active, search_state.hypotheses.length, context.max_new_tokens)
    return all_reduce_max(has_draft[jnp.argmin(lengths)] & (2 * has_draft.sum() > is_active.sum()))


def _run_target_model(
    context: DecodeContext, last_tokens: jax.Array, draft_tokens: jax.Array, previous: TargetPass
) -> TargetPass:
    """Runs `last_tokens` [B, 1] and `draft_tokens` [B, K or 0], into the buffers of `previous`."""
    tokens = jnp.concatenate([last_tokens, jnp.maximum(draft_tokens, 0)], axis=1)
    model = cast(Rewinder, context.model)
    model_state, per_token_state = model.step_many(previous.model_state, tokens)
    predictions, padded_draft_tokens = jax.tree.map(
        lambda buffer, update: jax.lax.dynamic_update_slice_in_dim(buffer, update, 0, axis=1),
        (previous.predictions, jnp.full_like(previous.draft_tokens, -1)),
        (context.predict(per_token_state), draft_tokens),
    )
    num_draft_tokens = jnp.full_like(previous.num_draft_tokens, draft_tokens.shape[1])
    return TargetPass(model_state, predictions, padded_draft_tokens, num_draft_tokens)


def _apply_if[Value](
    condition: jax.Array, function: Callable[[Value], Value], value: Value
) -> Value:
    """`lax.cond` as a loop of at most one iteration, whose buffers XLA always updates in place."""

    def run_once(carry: tuple[jax.Array, Value]) -> tuple[jax.Array, Value]:
        should_run, value = carry
        return ~should_run, function(value)

    _, value = jax.lax.while_loop(lambda carry: carry[0], run_once, (condition, value))
    return value
