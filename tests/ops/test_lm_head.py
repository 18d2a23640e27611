import jax
import jax.numpy as jnp
import numpy as np

from nlg_jax.ops.lm_head import LMHead
from nlg_jax.ops.lm_output import Output


def test_training_and_decoding_apply_the_same_transform_scale_and_bias():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(2, 3, 4)).astype(np.float32)
    weight = rng.normal(size=(5, 4)).astype(np.float32)
    bias = rng.normal(size=5).astype(np.float32)

    @jax.jit
    def compute_logits(hidden, weight, bias):
        lm_head = LMHead(weight, bias, scale=0.5, transform=jnp.tanh)
        return Output.from_lm_head(hidden, lm_head).logits(), lm_head.compute_step_logits(hidden)

    expected = 0.5 * np.tanh(hidden) @ weight.T + bias
    for actual in compute_logits(hidden, weight, bias):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
