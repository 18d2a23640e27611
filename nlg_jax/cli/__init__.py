"""The `nlg-jax` command."""
