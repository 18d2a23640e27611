"""Tests that download models, and compare with PyTorch and transformers. Run `make parity`."""

from pathlib import Path

import jax
import pytest


@pytest.fixture(scope="session")
def prompts(request):
    """Texts of different lengths: 50 from --data, or else the 8 in prompts.txt."""
    path = request.config.getoption("--data")
    if path is None:
        return Path(__file__).with_name("prompts.txt").read_text().splitlines()
    lines = [line.split() for line in Path(path).read_text(encoding="utf-8").splitlines()]
    paragraphs = [words for words in lines if len(words) > 40][:50]
    return [" ".join(words[: 3 + 7 * index % 38]) for index, words in enumerate(paragraphs)]


@pytest.fixture
def fast_compilation():
    """Sets XLA's backend optimization level to 0, for tests that compile only tiny models."""
    option = "jax_disable_most_optimizations"
    previous_value = jax.config.values[option]
    jax.config.update(option, True)
    yield
    jax.config.update(option, previous_value)
