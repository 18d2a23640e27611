"""The learning-rate schedules and the optimizers."""

import jax
import numpy as np
import optax
import pytest

import nlg_jax as nlg
from nlg_jax.training.optimizer import create_learning_rate_schedule, create_optimizer

MUON_CONFIG = nlg.TrainConfig(optimiser="muon", learning_rate=0.1, weight_decay=0, clip_norm=0)
MUON_SHAPES = {"kernel": (4, 6), "embedding": (5, 4), "bias": (4,)}


def compute_updates(optimizer, params, grads_by_step):
    """Returns the updates of the last step."""
    state = jax.jit(optimizer.init)(params)
    update = jax.jit(optimizer.update)
    for grads in grads_by_step:
        updates, state = update(grads, state, params)
    return updates


@pytest.mark.parametrize(
    ("decay", "rates_after_warmup"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.8536, 0.5, 0.1464]),
        ("inverse_sqrt", np.sqrt([2 / 3, 2 / 4, 2 / 5, 2 / 6])),
    ],
)
def test_schedule_warms_up_and_then_decays(decay, rates_after_warmup):
    config = nlg.TrainConfig(learning_rate=1.0, warmup_steps=2, steps=6, decay=decay)
    schedule = jax.jit(create_learning_rate_schedule(config))
    rates = [schedule(step) for step in range(6)]
    np.testing.assert_allclose(rates, [0.5, 1, *rates_after_warmup], atol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_first_update_equals_the_learning_rate_and_only_matrices_decay(name):
    config = nlg.TrainConfig(optimiser=name, learning_rate=0.1, weight_decay=0.5)
    params = {"matrix": np.full((2, 2), 4, np.float32), "bias": np.full(2, 4, np.float32)}
    grads = {path: 9 * param for path, param in params.items()}
    updates = compute_updates(create_optimizer(config), params, [grads])
    np.testing.assert_allclose(updates["bias"], -0.1, rtol=1e-4)
    np.testing.assert_allclose(updates["matrix"], -0.1 * (1 + 0.5 * 4), rtol=1e-4)


def test_muon_matches_optax_muon_on_matrices_and_plain_adam_elsewhere():
    rng = np.random.default_rng(0)
    params, *grads_by_step = (
        {path: np.float32(rng.normal(size=shape)) for path, shape in MUON_SHAPES.items()}
        for _ in range(4)
    )
    optimizer = create_optimizer(MUON_CONFIG, embedding_paths=frozenset({"embedding"}))
    actual = compute_updates(optimizer, params, grads_by_step)
    muon = compute_updates(optax.contrib.muon(0.1, consistent_rms=0.2), params, grads_by_step)
    adam = compute_updates(optax.adam(0.1), params, grads_by_step)
    expected = adam | {"kernel": muon["kernel"]}
    for path in MUON_SHAPES:
        np.testing.assert_allclose(actual[path], expected[path], atol=1e-6)
    # `optax.contrib.muon` updates the other parameters with NAdam, and not with AdamW.
    assert not np.allclose(muon["bias"], adam["bias"], atol=1e-3)


def test_muon_state_keeps_its_checkpoint_keys():
    params = {path: np.zeros(shape, np.float32) for path, shape in MUON_SHAPES.items()}
    optimizer = create_optimizer(MUON_CONFIG, embedding_paths=frozenset({"embedding"}))
    leaves = jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, params))
    keys = {jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves}
    adam_keys = ["count", "mu.bias", "mu.embedding", "nu.bias", "nu.embedding"]
    muon_keys = ["count", "mu.kernel", "ns_coeffs"]
    assert keys == {
        *(f"direction.inner_states.adam.inner_state.{key}" for key in adam_keys),
        *(f"direction.inner_states.muon.inner_state.0.{key}" for key in muon_keys),
        "rate.count",
    }
