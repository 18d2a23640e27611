"""`python -m nlg_jax` is the `nlg-jax` command."""

from nlg_jax.cli.main import main

if __name__ == "__main__":
    main()
