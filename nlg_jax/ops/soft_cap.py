"""Logit soft-capping, for attention and the LM head."""

import jax
import jax.numpy as jnp


def apply_soft_cap(logits: jax.Array, cap: float | None) -> jax.Array:
    """Bounds logits smoothly, as Gemma 2 does (Gemma Team, 2024, section 2).

    Args:
        logits: An array of any shape.
        cap: The bound on the magnitude, or None to return `logits` unchanged.

    Returns:
        `cap` · tanh(`logits` / `cap`).
    """
    return logits if cap is None else cap * jnp.tanh(logits / cap)
