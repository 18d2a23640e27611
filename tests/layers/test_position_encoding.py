import jax
import numpy as np

from nlg_jax.layers.position_encoding import compute_sinusoidal_embeddings


def test_sinusoidal_embeddings_match_their_definition():
    actual = jax.jit(compute_sinusoidal_embeddings, static_argnums=1)(np.array(3), 4)
    expected = [np.sin(3), np.cos(3), np.sin(3 / 100), np.cos(3 / 100)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
