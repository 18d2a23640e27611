"""Contrastive search: penalizes tokens whose hidden states are similar to those of the context."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.errors import InputError
from nlg_jax.core.model import Explorer, Model, State
from nlg_jax.core.spec import option
from nlg_jax.decoding.base import Transform
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.search.beam_base import MAX_BEAMS
from nlg_jax.decoding.token_search import TokenSearch, TokenSearchState
from nlg_jax.ops.token_statistics import l2_normalize
from nlg_jax.ops.top_k import select_top_k


class ContrastiveSearchCarry(NamedTuple):
    """The carry of a `ContrastiveSearch`."""

    model_state: State
    hidden_states: jax.Array  # [B, P + N, D], L2-normalized, of the prompt and generated tokens.


class ContrastiveSearch(TokenSearch):
    """Contrastive search (Su et al., 2022, eq. 5).

    Among the `k` most probable tokens v, selects the one that maximizes
    (1 − α) p(v) − α max_j cos(h_v, h_j), where j ranges over the prompt and the generated tokens.
    Ties go to the more probable token. The candidates share one KV cache and one forward pass.

    Attributes:
        k: The number of candidates.
        alpha: α, the weight of the degeneration penalty, `penalty_alpha` in transformers.
    """

    k: int = option(default=4, static=True)
    alpha: float = 0.6

    def validate(self) -> None:
        self.check_field("k", lambda k: 1 <= k <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}")
        self.check_field("alpha", lambda alpha: 0 <= alpha <= 1, "from 0 to 1")

    def check(self, model: Model, transform: Transform) -> None:
        if not isinstance(model, Explorer):
            raise InputError(
                f"contrastive_search compares hidden states, which {type(model).__name__} does not "
                "expose. Use another decoder, or implement explore() on the model."
            )

    def get_row_axes(self, model_axes: Any) -> Any:
        return super().get_row_axes(ContrastiveSearchCarry._make((model_axes, 0)))

    def init(self, context: DecodeContext) -> TokenSearchState:
        capacity = context.max_new_tokens + self.k - 1
        model_state, prompt_hidden_states = context.prefill(width=1, capacity=capacity)
        assert prompt_hidden_states is not None
        padding = ((0, 0), (0, context.max_new_tokens), (0, 0))
        hidden_states = jnp.pad(l2_normalize(prompt_hidden_states), padding)
        return TokenSearchState.create(context, ContrastiveSearchCarry(model_state, hidden_states))

    def advance(self, context: DecodeContext, state: TokenSearchState) -> TokenSearchState:
        choose_fn = functools.partial(self.choose, context, state.carry)
        return state.extend(context, context.predict(state.carry.model_state), choose_fn)

    def choose(
        self,
        context: DecodeContext,
        carry: ContrastiveSearchCarry,
        scores: jax.Array,
        steps: jax.Array,
    ) -> tuple[jax.Array, ContrastiveSearchCarry]:
        top_scores, candidates = select_top_k(scores[:, 0], self.k)  # [B, K]
        probs = jnp.exp(top_scores - jax.nn.logsumexp(scores, axis=-1))
        model = cast(Explorer, context.model)
        candidate_states, commit_candidate = model.explore(carry.model_state, candidates[:, None])
        candidate_states = l2_normalize(candidate_states[:, 0])  # [B, K, D]

        position = context.prompt.length + steps[:, 0]
        is_context = jnp.arange(carry.hidden_states.shape[1]) < position[:, None]
        similarities = jnp.einsum(
            "btd,bkd->btk", carry.hidden_states, candidate_states, precision="highest"
        )
        penalty = jnp.where(is_context[..., None], similarities, -jnp.inf).max(axis=1)
        alpha = jnp.reshape(self.alpha, (-1, 1))
        is_allowed = top_scores > -jnp.inf
        objective = jnp.where(is_allowed, (1 - alpha) * probs - alpha * penalty, -jnp.inf)
        best_index = jnp.argmax(objective, axis=-1)

        token, hidden_state = tree_take((candidates, candidate_states), best_index, axis=1)
        rows = jnp.arange(context.batch_size)
        hidden_states = carry.hidden_states.at[rows, position].set(hidden_state)
        tokens = token[:, None]
        return tokens, ContrastiveSearchCarry(commit_candidate(best_index[:, None]), hidden_states)
