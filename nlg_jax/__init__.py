"""Decode, train and measure text generators and their degeneration, in JAX."""

import importlib.metadata

import lazy_loader

__version__ = importlib.metadata.version("nlg_jax")

# The public names are listed in __init__.pyi. Each loads on first use, so that generating imports
# no training library and scoring text imports no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
