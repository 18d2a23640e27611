"""The coverage loss, which penalizes attending to a source position repeatedly."""

import dataclasses

import jax
import jax.numpy as jnp

from nlg_jax.core.batch import Batch
from nlg_jax.core.capabilities import ModelCapabilities
from nlg_jax.core.errors import InputError
from nlg_jax.core.model import Model
from nlg_jax.objectives.base import Term
from nlg_jax.ops.lm_output import Output


class Coverage(Term):
    """λ Σ_j min(α_tj, c_tj), where c_t sums the attention before step t (See et al., 2017, eq. 13).

    The mean is over all target tokens of the batch. The paper first averages within each example.

    Attributes:
        weight: λ.
        start: The number of training steps before the term is added. The paper adds it only for a
            short final phase.
    """

    _: dataclasses.KW_ONLY
    weight: float = 1.0
    start: int = 0

    def validate(self) -> None:
        self.check_field("weight", lambda weight: weight >= 0, "at least 0")
        self.check_field("start", lambda start: start >= 0, "at least 0")

    def check(self, model: Model) -> None:
        if not ModelCapabilities(model).has_source_attention:
            raise InputError(
                "coverage needs attention over a source, which this model does not have. Use T5, "
                "BART or seq2seq with attention, or remove coverage from the objective."
            )

    @property
    def first_active_step(self) -> int:
        return self.start

    def total(self, output: Output, batch: Batch) -> jax.Array:
        attention = output.attention  # [B, T, S]
        assert attention is not None
        is_earlier = jnp.tri(attention.shape[1], k=-1)
        coverage = jnp.matmul(is_earlier, attention, precision="highest")
        losses = jnp.minimum(attention, coverage).sum(axis=-1)
        return self.weight * jnp.sum(losses, where=batch.mask)
