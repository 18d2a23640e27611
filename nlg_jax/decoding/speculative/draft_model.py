"""Draft tokens from a smaller model (Leviathan et al., 2023; Chen et al., 2023)."""

import dataclasses
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp

from nlg_jax.core.capabilities import ModelCapabilities
from nlg_jax.core.model import Model, Rewinder, State
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.token_search import TokenSearch, TokenSearchState


@dataclasses.dataclass(frozen=True)
class DraftModelProposer:
    """A `DraftProposer` that runs the search on a draft model. Its state is that model's state.

    It uses the same transforms and random keys as the target model, so the acceptance rate grows
    as the two distributions get closer.

    Attributes:
        model: The draft model, which must implement `Rewinder`.
        search: The search that also decodes the target model.
        num_draft_tokens: K.
    """

    model: Model
    search: TokenSearch
    num_draft_tokens: int
    always_proposes: ClassVar[bool] = True

    @property
    def row_axes(self) -> Any:
        return ModelCapabilities(self.model).row_axes

    def init(self, context: DecodeContext) -> State:
        capacity = context.max_new_tokens + self.num_draft_tokens
        model_state, _ = self.model.prefill(context.prompt, width=1, capacity=capacity)
        return model_state

    def propose(
        self,
        context: DecodeContext,
        state: State,
        search_state: TokenSearchState,
        num_accepted: jax.Array,
        num_rejected: jax.Array,
    ) -> tuple[jax.Array, State]:
        draft_context = dataclasses.replace(context, model=self.model, prefill_length=None)
        state = cast(Rewinder, self.model).rewind(state, num_rejected)
        state = self.model.step(state, search_state.hypotheses.last_tokens)

        def draft_step(draft: TokenSearchState, _: None) -> tuple[TokenSearchState, jax.Array]:
            draft = self.search.advance(draft_context, draft)
            return draft, draft.hypotheses.last_tokens[:, 0]

        hypotheses = search_state.hypotheses._replace(traces=None)
        draft = search_state._replace(hypotheses=hypotheses, carry=state)
        draft, draft_tokens = jax.lax.scan(draft_step, draft, length=self.num_draft_tokens)
        return jnp.transpose(draft_tokens), draft.carry
