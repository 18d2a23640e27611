"""The base config and the output type of models that are fitted by counting, without gradients."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax

from nlg_jax.models.config import ModelConfig
from nlg_jax.ops.lm_output import Output

if TYPE_CHECKING:
    from nlg_jax.text.seq2seq_processor import Preprocessing


class CountBasedConfig(ModelConfig, abstract=True):
    """The config of a model that is fitted in one pass over the training data.

    Attributes:
        fitted_fields: The names of the fields that `fit` sets, and that the user must leave unset.
    """

    dropout_fields = ()
    fitted_fields: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def fit(self, examples: Iterable[Any], preprocessing: Preprocessing | None) -> tuple[Self, Any]:
        """Fits the model.

        Args:
            examples: For a language model, the token ids of each document, including its start and
                end tokens. For a conditional model, pairs of a raw source and its target text.
            preprocessing: The preprocessing of a conditional model's data, or None.

        Returns:
            A copy of this config with its `fitted_fields` set, and the fitted model.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupOutput(Output):
    """The output of a model that has neither hidden states nor an LM head.

    Attributes:
        hidden: The inputs [B, T, ...] of `compute_logits`, such as n-gram contexts.
        compute_logits: Maps those inputs, with any leading axes, to logits [..., V].
    """

    head: None = None
    compute_logits: Callable[[jax.Array], jax.Array]

    def _apply_head(self, hidden: jax.Array) -> jax.Array:
        return self.compute_logits(hidden)
