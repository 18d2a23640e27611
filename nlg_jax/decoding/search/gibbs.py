"""Gibbs sampling from a masked language model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from nlg_jax.core.errors import InputError
from nlg_jax.core.model import MaskedModel, Model
from nlg_jax.decoding.base import Search, Transform
from nlg_jax.decoding.context import DecodeContext
from nlg_jax.decoding.hypotheses import Decoded, Finish, Hypotheses
from nlg_jax.decoding.random_keys import derive_step_keys
from nlg_jax.decoding.search.sampling import sample_token
from nlg_jax.decoding.transforms.top_k_top_p import mask_to_top_k
from nlg_jax.ops.top_k import has_softmax


class GibbsState(NamedTuple):
    """The loop state of Gibbs sampling. W is the number of samples in a row."""

    hypotheses: Hypotheses
    transform_state: Any
    steps: jax.Array  # [B, W], the number of completed iterations.
    active: jax.Array  # [B, W]
    finish: jax.Array  # [B, W], values of `Finish`.


class Gibbs(Search):
    """Starts from mask tokens and resamples one position per step (Wang and Cho, 2019, section 3).

    A result has exactly `max_new_tokens` tokens. Unlike in the authors' code, each sequence samples
    its positions independently, special tokens are banned, and any remaining masks are filled at
    the end. The conditionals need not define a joint distribution, so `log_prob` is NaN.

    Attributes:
        iterations: The number of steps. Each resamples a uniformly random position.
        burn_in: The number of initial steps that sample from the full distribution.
        k: The steps after the burn-in sample from the `k` most probable tokens.
    """

    is_stochastic = True
    fills_masks = True

    iterations: int = 500
    _: dataclasses.KW_ONLY
    burn_in: int = 250
    k: int = 100

    def validate(self) -> None:
        self.check_field("iterations", lambda count: count >= 1, "at least 1")
        self.check_field("burn_in", lambda count: count >= 0, "at least 0")
        self.check_field("k", lambda k: k >= 1, "at least 1")

    def check(self, model: Model, transform: Transform) -> None:
        for part in transform.parts:
            if not part.ignores_history:
                raise InputError(
                    f"{part!r} requires left-to-right generation, and gibbs generates in any "
                    "order. Use temperature, or a truncation such as top_k, top_p or min_p."
                )

    def get_context_length(self, model: Model) -> int | None:
        if model.context_length is None:
            return None
        return model.context_length - 1  # One position holds the closing token.

    def init(self, context: DecodeContext) -> GibbsState:
        if context.trace:
            raise InputError(
                "gibbs resamples each position many times, so it has no trace. Set trace=False."
            )
        empty, transform_state = context.init_hypotheses(context.num_samples)
        active = jnp.broadcast_to(context.is_valid_row[:, None], empty.length.shape)
        masked = Hypotheses(
            tokens=jnp.full_like(empty.tokens, cast(MaskedModel, context.model).mask_token),
            length=empty.length + context.max_new_tokens,
            log_prob=empty.log_prob + jnp.nan,
            traces=None,
        )
        finish = jnp.where(active, Finish.LENGTH, Finish.INVALID).astype(jnp.int32)
        return GibbsState(masked, transform_state, empty.length, active, finish)

    def advance(self, context: DecodeContext, state: GibbsState) -> GibbsState:
        model = cast(MaskedModel, context.model)
        previous = state.hypotheses
        iterations, burn_in, k = (
            jnp.broadcast_to(jnp.reshape(value, (-1, 1)), state.steps.shape)
            for value in (self.iterations, self.burn_in, self.k)
        )
        step_keys = derive_step_keys(context.keys, context.first_sample, state.steps)
        keys = _vmap_samples(jax.random.split)(step_keys)  # [B, W, 2]: position key, token key.

        # After `iterations` steps, only the remaining masks are resampled.
        is_eligible = (state.steps < iterations)[..., None] | (previous.tokens == model.mask_token)
        positions = _vmap_samples(jax.random.categorical)(
            keys[..., 0], jnp.where(is_eligible, 0.0, -jnp.inf)
        )
        is_resampled = jnp.arange(context.max_new_tokens) == positions[..., None]
        masked_tokens = jnp.where(is_resampled, model.mask_token, previous.tokens)
        logits = _predict_masked_tokens(context, masked_tokens, positions)

        banned_ids = jnp.append(jnp.array(model.special_tokens, jnp.int32), context.end_tokens)
        scores = logits.at[..., banned_ids].set(-jnp.inf)
        scores = context.apply_transform(state.transform_state, scores, previous)
        top_k_scores = _vmap_samples(mask_to_top_k)(scores, k)
        scores = jnp.where((state.steps < burn_in)[..., None], scores, top_k_scores)

        has_failed = state.active & ~(has_softmax(logits) & has_softmax(scores))
        is_updated = state.active & ~has_failed
        steps = state.steps + 1
        sampled = _vmap_samples(sample_token)(keys[..., 1], scores)
        tokens = jnp.where(
            is_resampled & is_updated[..., None], sampled[..., None], previous.tokens
        )
        return GibbsState(
            hypotheses=previous._replace(tokens=tokens),
            transform_state=state.transform_state,
            steps=steps,
            active=is_updated & ((steps < iterations) | (tokens == model.mask_token).any(axis=-1)),
            finish=jnp.where(has_failed, Finish.FAILED, state.finish),
        )

    def finish(self, context: DecodeContext, state: GibbsState) -> Decoded:
        length = jnp.where(state.finish == Finish.LENGTH, state.hypotheses.length, 0)
        return state.hypotheses._replace(length=length).to_decoded(state.finish)


def _vmap_samples(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Vectorizes `function` over the leading axes [B, W]."""
    return jax.vmap(jax.vmap(function))


def _predict_masked_tokens(
    context: DecodeContext, tokens: jax.Array, positions: jax.Array
) -> jax.Array:
    """Returns logits [B, W, V] at `positions` [B, W] of the generated `tokens` [B, W, N]."""
    model = cast(MaskedModel, context.model)
    batch_size, num_samples, length = tokens.shape
    prompts = context.prompt.tokens.repeat(num_samples, axis=0)
    prompt_lengths = context.prompt.length.repeat(num_samples, axis=0)
    # The model's input is the prompt, the generated tokens, the closing token, then padding.
    continuations = jnp.pad(
        tokens.reshape(-1, length), ((0, 0), (0, 1)), constant_values=model.closing_token
    )
    sequences = jax.vmap(jax.lax.dynamic_update_slice)(
        jnp.pad(prompts, ((0, 0), (0, length + 1))), continuations, prompt_lengths[:, None]
    )
    mask = jnp.arange(sequences.shape[1]) <= prompt_lengths[:, None] + length
    logits = model.fill(sequences, mask, prompt_lengths + positions.ravel())
    return logits.reshape(batch_size, num_samples, -1)
