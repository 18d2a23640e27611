"""The slot-filling template baseline for data-to-text generation."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.errors import InputError
from nlg_jax.core.model import Prompt
from nlg_jax.core.source import Source, SourceFormat
from nlg_jax.models.baselines.count_based import CountBasedConfig, LookupOutput

if TYPE_CHECKING:
    from nlg_jax.text.seq2seq_processor import Preprocessing


class TemplateConfig(CountBasedConfig):
    """Fills in the most frequent training text for an input's slots, or several that cover them.

    `text.slot_templates` selects the text during preprocessing, and passes it to the model as its
    source. The model only copies that source, so decoders, sweeps and metrics need no special case.

    Attributes:
        templates: The fields of each `SlotTemplate`. Set by `fit`.
    """

    name = "template"
    fitted_fields = ("templates",)

    _: dataclasses.KW_ONLY
    vocab_size: int = 8000
    templates: tuple[Any, ...] = ()

    @property
    def source_format(self) -> SourceFormat:
        return SourceFormat()

    def with_vocabulary(self, vocab_size: int, unknown_token: int | None) -> Self:
        if unknown_token is not None:
            raise InputError(
                "template would output rare words as the unknown token. Use a lossless vocabulary."
            )
        return super().with_vocabulary(vocab_size, unknown_token)

    def get_inference_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        from nlg_jax.text import slot_templates  # Imported lazily, as no other model needs it.

        # After a round trip through config.json, the templates and their facts are lists.
        templates = tuple(
            slot_templates.SlotTemplate(act, tuple(facts), text, count)
            for act, facts, text, count in self.templates
        )
        return slot_templates.TemplatePreprocessing(**vars(preprocessing), templates=templates)

    def build(self, rngs: nnx.Rngs) -> TemplateModel:
        return TemplateModel(self.vocab_size)

    def fit(
        self, examples: Iterable[Any], preprocessing: Preprocessing | None
    ) -> tuple[Self, TemplateModel]:
        from nlg_jax.text import slot_templates

        assert preprocessing is not None
        templates = tuple(slot_templates.induce_templates(examples, preprocessing))
        return dataclasses.replace(self, templates=templates), TemplateModel(self.vocab_size)


class TemplateState(NamedTuple):
    """The decoding state of a `TemplateModel`."""

    source: Source
    position: jax.Array  # [B, W], the index in the source of the next token to output.


class TemplateModel(nnx.Module):
    """Outputs its source with probability 1. It implements `Model` and `TeacherForcedModel`."""

    context_length = None
    row_axes = 0
    normalised = True
    source_format = SourceFormat()

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size

    def forward(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        *,
        source: Source,
        **kwargs: Any,
    ) -> LookupOutput:
        del tokens, segment_ids, kwargs
        next_tokens = _gather_source_tokens(source, positions)
        return LookupOutput(next_tokens, compute_logits=self._compute_one_hot_log_probs)

    def prefill(self, prompt: Prompt, *, width: int, capacity: int) -> tuple[TemplateState, None]:
        position = jnp.repeat(prompt.length[:, None] - 1, width, axis=1)
        return TemplateState(prompt.source, position), None

    def predict(self, state: TemplateState) -> jax.Array:
        return self._compute_one_hot_log_probs(_gather_source_tokens(state.source, state.position))

    def step(self, state: TemplateState, tokens: jax.Array) -> TemplateState:
        return state._replace(position=state.position + 1)

    def select(self, state: TemplateState, parents: jax.Array) -> TemplateState:
        return state  # All hypotheses of a row have the same position.

    def _compute_one_hot_log_probs(self, tokens: jax.Array) -> jax.Array:
        return jnp.log(jax.nn.one_hot(tokens, self.vocab_size, dtype=jnp.float32))


def _gather_source_tokens(source: Source, positions: jax.Array) -> jax.Array:
    """Returns the source tokens at `positions` [B, N], or the end token past the source."""
    last_position = jnp.sum(source.mask, axis=1, keepdims=True) - 1
    return tree_take(jnp.asarray(source.tokens), jnp.minimum(positions, last_position), axis=1)
