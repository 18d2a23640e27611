"""Maximum likelihood: the token-level cross-entropy loss."""

import jax
import jax.numpy as jnp

from nlg_jax.core.batch import Batch
from nlg_jax.core.spec import option
from nlg_jax.objectives.base import Term
from nlg_jax.ops.lm_output import Output


class Likelihood(Term):
    """The cross-entropy −log p(y_t), averaged over the target tokens.

    Attributes:
        label_smoothing: ε. The target distribution is 1 − ε on y_t plus ε spread uniformly over the
            whole vocabulary (Szegedy et al., 2016, section 7).
    """

    requires_causal_model = True

    label_smoothing: float = option(default=0.0, kw_only=True)

    def validate(self) -> None:
        self.check_field("label_smoothing", lambda value: 0 <= value < 1, "at least 0 and below 1")

    def total(self, output: Output, batch: Batch) -> jax.Array:
        log_probs = output.log_prob(batch.targets)
        if self.label_smoothing:
            log_probs += self.label_smoothing * (output.mean_log_prob() - log_probs)
        return -jnp.sum(log_probs, where=batch.mask)
