import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nlg_jax.layers.dropout import dropout


def test_dropout_preserves_the_mean_and_its_mask_is_uncorrelated():
    @jax.jit
    def apply_dropout(key):
        keys = jax.random.split(key, 32)
        return jax.vmap(lambda key: dropout(jnp.ones((8, 32, 64)), 0.25, key))(keys)

    outputs = np.asarray(apply_dropout(jax.random.key(0)))
    np.testing.assert_allclose(np.unique(outputs), [0, 4 / 3])
    assert outputs.mean() == pytest.approx(1, abs=0.004)
    # Axis 0 compares different keys. The outputs have variance 1 / 3. The standard error of one
    # correlation is 0.008, and that of their mean 0.0014.
    for axis, lag in [(0, 1), (1, 1), (2, 1), (2, 16), (3, 1), (3, 2), (3, 32)]:
        products = (outputs - 1) * (np.roll(outputs, lag, axis) - 1)
        correlations = 3 * products.mean(axis=(1, 2, 3))
        assert np.abs(correlations).max() < 0.05
        assert abs(correlations.mean()) < 0.008
