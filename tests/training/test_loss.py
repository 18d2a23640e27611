"""Losses and gradients of `LossComputer`, across devices, micro-batches and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.core.spec_parser import parse_spec
from nlg_jax.layers.dropout import dropout
from nlg_jax.models.params import get_params
from nlg_jax.training.loss import LossComputer, LossInputs
from nlg_jax.training.sharding import ShardingPlan
from tests import reference_gpt2
from tests.reference_decoders import make_packed_batch

ROWS = [[[9, 1, 2, 1, 2, 9], [9, 3, 9]], [[9, 4, 9]], [[9, 5, 5, 5, 5, 6, 7, 8, 9]], [], [[9, 9]]]
BATCH = make_packed_batch(ROWS, 8)
SMOOTHED_LIKELIHOOD = "likelihood(label_smoothing=0.1)"
ALL_TERMS = (
    f"{SMOOTHED_LIKELIHOOD} + unlikelihood + contrastive"
    " + sequence_unlikelihood(2, prefix=3, continuation=6)"
)


def load_model_without_dropout(directory, **changes):
    rates = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
    return nlg.load(reference_gpt2.write_gpt2(directory, **rates, **changes)).model


def compute_losses_and_grads(model, batch, spec=ALL_TERMS, params=None, **options):
    loss_computer = LossComputer(model, **options)
    terms = parse_spec(spec, nlg.Objective).terms

    @jax.jit
    def compute(params, batch):
        inputs = LossInputs(params, batch, jax.random.key(0))
        result = loss_computer.compute_loss_and_grads(terms, inputs)
        return result.losses, result.grads

    return jax.device_get(compute(params or get_params(model), batch))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model_without_dropout(tmp_path_factory.mktemp("no_dropout"), n_layer=1)


@pytest.fixture(scope="module")
def single_device_result(model):
    return compute_losses_and_grads(model, BATCH)


@pytest.mark.multi_device
@pytest.mark.parametrize(
    ("shard_params", "num_micro_batches", "rematerialize"),
    [pytest.param(False, 1, False, marks=pytest.mark.slow), (True, 2, True)],
)
def test_sharding_micro_batches_and_rematerialization_preserve_the_result(
    model, single_device_result, shard_params, num_micro_batches, rematerialize
):
    sharding_plan = ShardingPlan(model, shard_params=shard_params)
    params = sharding_plan.shard_params(get_params(model))
    shard_shape = params["token_embedding"].addressable_shards[0].data.shape
    assert shard_shape == ((257, 4) if shard_params else (257, 16))
    losses, grads = compute_losses_and_grads(
        model,
        sharding_plan.shard_batch(BATCH, num_micro_batches=num_micro_batches),
        params=params,
        num_micro_batches=num_micro_batches,
        rematerialize=rematerialize,
    )
    assert min(losses) > 0
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4),
        (losses, grads),
        single_device_result,
    )


def test_gradient_matches_finite_differences_of_the_numpy_model(tmp_path):
    def compute_reference_loss(weights):
        target_log_probs = []
        for document in (document for row in ROWS for document in row):
            inputs, targets = document[:-1], document[1:]
            _, logits = reference_gpt2.forward(weights, inputs)
            target_log_probs.extend(
                reference_gpt2.log_softmax(logits)[range(len(targets)), targets]
            )
        return -np.mean(target_log_probs)

    model = load_model_without_dropout(tmp_path)
    [loss], grads = compute_losses_and_grads(model, BATCH, "likelihood")
    weights = {name: np.float64(array) for name, array in reference_gpt2.create_weights().items()}
    assert loss == pytest.approx(compute_reference_loss(weights), abs=1e-4)

    # The embedding is tied to the LM head, so its gradient has two contributions.
    direction = np.random.default_rng(0).normal(size=(257, 16))

    def compute_perturbed_loss(step_size):
        embedding = weights["wte.weight"] + step_size * direction
        return compute_reference_loss(weights | {"wte.weight": embedding})

    expected = (compute_perturbed_loss(1e-5) - compute_perturbed_loss(-1e-5)) / 2e-5
    assert np.sum(grads["token_embedding"] * direction) == pytest.approx(expected, rel=1e-3)


class TargetId(nlg.Term):
    """A user-defined term whose loss at each position is the id of the target."""

    def total(self, output, batch):
        return jnp.sum(batch.targets, where=batch.mask)


def test_micro_batches_are_normalized_by_the_token_count_of_the_full_batch(model):
    batch = make_packed_batch([[[1] * 11], [[3] * 31]], 30)
    losses, _ = compute_losses_and_grads(model, batch, "target_id", num_micro_batches=2)
    assert losses == [(10 * 1 + 30 * 3) / 40]


def test_bfloat16_compute_returns_float32_gradients(model, single_device_result):
    [loss], grads = compute_losses_and_grads(model, BATCH, SMOOTHED_LIKELIHOOD, dtype="bfloat16")
    float32_losses, _ = single_device_result
    assert loss == pytest.approx(float(float32_losses[0]), rel=0.02)
    assert loss != float32_losses[0]
    assert {grad.dtype for grad in grads.values()} == {np.dtype("float32")}


def test_dropout_masks_are_independent_across_keys_and_preserve_the_mean():
    apply_dropout = jax.jit(lambda seed: dropout(jnp.ones((200, 501)), 0.1, jax.random.key(seed)))
    first, second = np.asarray(apply_dropout(0)), np.asarray(apply_dropout(1))
    assert np.mean(first == 0) == pytest.approx(0.1, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.01, abs=0.002)
