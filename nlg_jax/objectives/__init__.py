"""Training objectives. `base` defines the `Term` protocol, and each loss has its own module."""

from nlg_jax.objectives import specs as specs  # Registers the built-in spec names.
