"""Tensor-parallel generation and scoring on four simulated devices."""

import functools

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.generation.job import GenerationJob
from nlg_jax.generation.request import GenerationRequest
from tests import checkpoint_fixtures, reference_decoders

pytestmark = pytest.mark.multi_device

PROMPTS = ["One", "The second prompt", "3", "héllo", "And a fifth"]
OPTIONS = {"max_new_tokens": 8, "end_tokens": range(0, 257, 8), "batch_size": 3}
FAMILY_CONFIGS = {
    "llama": {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 1},
    "t5": {"num_heads": 4, "num_layers": 1},
}


@pytest.fixture(scope="module")
def load_family(tmp_path_factory):
    """Returns a cached `nlg.load` that takes a key of `FAMILY_CONFIGS` instead of a path."""
    directories = {
        family: checkpoint_fixtures.write_checkpoint(
            tmp_path_factory.mktemp(family), family, **config
        )
        for family, config in FAMILY_CONFIGS.items()
    }
    return functools.cache(lambda family, **options: nlg.load(directories[family], **options))


def get_fraction_on_first_device(arrays):
    first_device_bytes = sum(array.addressable_shards[0].data.nbytes for array in arrays)
    return first_device_bytes / sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("backend", ["xla", pytest.param("cpu", marks=pytest.mark.slow)])
def test_each_device_of_a_2x2_mesh_holds_half_the_weights_and_a_quarter_of_the_cache(
    load_family, backend
):
    lm = load_family("llama", shards=2, attention_backend=backend)
    matrices = [weight for weight in jax.tree.leaves(lm.model) if weight.ndim > 1]
    assert get_fraction_on_first_device(matrices) == 0.5
    assert all(len(weight.devices()) == 4 for weight in matrices)
    job = GenerationJob(lm, GenerationRequest(PROMPTS, "top_p(0.9)", **OPTIONS))
    decode_function = job.create_batch_plan().lower_functions()["decode"].compile()
    buffers = jax.tree.leaves(decode_function.out_info[0].state.carry.cache.buffers)
    assert buffers
    for buffer in buffers:
        assert np.prod(buffer.sharding.shard_shape(buffer.shape)) == buffer.size / 4


@pytest.mark.parametrize(
    ("family", "shards", "backend", "decoder"),
    [
        ("llama", 2, "xla", "top_p(0.9)"),
        pytest.param("llama", 2, "cpu", "top_p(0.9)", marks=pytest.mark.slow),
        pytest.param("llama", 2, "cpu", "greedy", marks=pytest.mark.slow),
        pytest.param("llama", 4, "xla", "beam(2)", marks=pytest.mark.slow),
        pytest.param("t5", 2, "cpu", "beam(2)", marks=pytest.mark.slow),
    ],
)
def test_sharded_model_matches_the_unsharded_model(load_family, family, shards, backend, decoder):
    sharded_lm = load_family(family, shards=shards, attention_backend=backend)
    expected = load_family(family).generate(PROMPTS, decoder, **OPTIONS)
    actual = sharded_lm.generate(PROMPTS, decoder, **OPTIONS)
    assert [result.tokens for result in actual] == [result.tokens for result in expected]
    expected_log_probs = [result.log_prob for result in expected]
    actual_log_probs = [result.log_prob for result in actual]
    np.testing.assert_allclose(actual_log_probs, expected_log_probs, atol=1e-3)
    scores = sharded_lm.score([result.tokens for result in actual], prompts=PROMPTS)
    scored_log_probs = [token_scores.log_prob.sum() for token_scores in scores]
    np.testing.assert_allclose(scored_log_probs, expected_log_probs, atol=1e-3)


def test_invalid_shard_count_raises(lm):
    with pytest.raises(nlg.InputError, match="from 1 to the number of local devices, 4"):
        nlg.load(lm.name, shards=5)
    with pytest.raises(nlg.InputError, match=r"2 key-value heads.* shards=4"):
        nlg.load(lm.name, shards=4)


def test_model_without_logical_axes_cannot_be_sharded(lm):
    model = reference_decoders.make_constant_model([0.5, 0.5])
    with pytest.raises(nlg.InputError, match="no logical axis names"):
        nlg.TextModel(model, lm.tokenizer, 0, (), shards=2).generate([[0]])
