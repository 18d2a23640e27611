"""The compiled CPU kernels against NumPy in float64, and their fallbacks."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from nlg_jax.ops.cpu_kernels import matmul
from nlg_jax.ops.cpu_kernels.attention import run_attention_kernel
from nlg_jax.ops.matmul import project
from nlg_jax.runtime.mesh import create_mesh

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The kernels need a CPU.")


def sample_normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(jnp.dtype(dtype))


def attend_in_numpy(query, keys, values, mask, bias=0):
    query, keys, values = (np.float64(array) for array in (query, keys, values))
    keys, values = (array.repeat(query.shape[2] // array.shape[2], 2) for array in (keys, values))
    logits = np.where(mask[:, None], np.einsum("bqhd,bshd->bhqs", query, keys) + bias, -np.inf)
    return np.einsum("bhqs,bshd->bqhd", scipy.special.softmax(logits, -1), values)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_matmul_equals_numpy_for_partial_tiles_and_panels(transposed, lanes, monkeypatch):
    monkeypatch.setattr(matmul, "get_vector_lanes", lambda: lanes)
    sizes = [(1, 32, 50), (4, 16, 1), (3, 7, 5), (17, 33, 97), (2100, 3, 49), (5, 4100, 13)]
    pairs = [(sample_normal(m, i), sample_normal(o, i)) for m, i, o in sizes]

    @jax.jit
    def multiply_all(pairs):
        return [matmul.run_matmul_kernel(*pair, transposed=transposed) for pair in pairs]

    stored = [
        [array.T.copy() if flag else array for array, flag in zip(pair, transposed, strict=True)]
        for pair in pairs
    ]
    for actual, (left, right) in zip(multiply_all(stored), pairs, strict=True):
        np.testing.assert_allclose(actual, np.float64(left) @ np.float64(right).T, atol=1e-3)


@pytest.mark.parametrize("num_rows", [2, 20])
def test_matmul_accumulates_bfloat16_in_float32(num_rows):
    rows, weight = (sample_normal(size, 64, dtype="bfloat16") for size in (num_rows, 50))
    actual = jax.jit(functools.partial(project, dtype=jnp.float32))(rows, weight)
    np.testing.assert_allclose(actual, np.float64(rows) @ np.float64(weight).T, atol=1e-5)


def test_mismatched_shapes_raise_before_a_kernel_runs():
    with pytest.raises(TypeError, match="contracted axes"):
        jax.jit(project)(sample_normal(8, 64), sample_normal(10, 32))


@pytest.mark.multi_device
def test_the_gradient_of_a_replicated_weight_is_summed_under_shard_map():
    rows, weight = sample_normal(8, 16), sample_normal(3, 16)
    sharded = jax.shard_map(
        project, mesh=create_mesh(), in_specs=(P("data"), P()), out_specs=P("data")
    )
    actual = jax.jit(jax.grad(lambda weight: sharded(rows, weight).sum()))(weight)
    np.testing.assert_allclose(actual, np.tile(rows.sum(axis=0), (3, 1)), atol=1e-5)


def test_a_row_of_the_panel_kernel_does_not_depend_on_the_batch():
    rows, weight = sample_normal(70, 96), sample_normal(50, 96)
    expected = jax.jit(project)(rows, weight)
    for num_rows in (5, 16):
        np.testing.assert_array_equal(
            jax.jit(project)(rows[:num_rows], weight), expected[:num_rows]
        )


def test_derivatives_and_vmap_of_project_equal_those_of_a_plain_matmul():
    def compute_all(multiply, rows, weight):
        def compute_loss(rows, weight):
            return jnp.sin(multiply(rows, weight)).sum()

        def compute_gradient_norm(rows, weight):
            return sum((grad**2).sum() for grad in jax.grad(compute_loss, (0, 1))(rows, weight))

        return (
            jax.grad(compute_loss, (0, 1))(rows, weight),
            jax.grad(compute_gradient_norm, (0, 1))(rows, weight),
            jax.jvp(multiply, (rows, weight), (rows**2, -weight)),
            jax.vmap(multiply, (None, 0))(rows, jnp.stack([weight, 2 * weight])),
        )

    actual, expected = (
        jax.jit(functools.partial(compute_all, multiply))(
            sample_normal(9, 10) / 3, sample_normal(11, 10) / 3
        )
        for multiply in (project, lambda rows, weight: rows @ weight.T)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@pytest.mark.multi_device
def test_the_kernel_is_used_except_for_export_and_automatic_partitioning():
    rows, weight, function = sample_normal(8, 16), sample_normal(8, 16), jax.jit(project)
    sharded = jax.device_put(weight, NamedSharding(create_mesh(4), P("model")))
    assert "nlg_jax.PanelKernel" in function.lower(rows, weight).as_text()
    assert "nlg_jax.PanelKernel" not in function.lower(rows, sharded).as_text()
    exported = jax.export.export(function)(rows, weight)
    for actual in (function(rows, sharded), exported.call(rows, weight)):
        np.testing.assert_allclose(actual, rows @ weight.T, atol=1e-5)


def test_concurrent_calls_share_the_thread_pool():
    rows, weight, function = sample_normal(16, 96), sample_normal(1000, 96), jax.jit(project)
    with concurrent.futures.ThreadPoolExecutor(6) as executor:
        results = executor.map(lambda scale: function(scale * rows, weight), [1, 2, 4] * 100)
        for scale, actual in zip([1, 2, 4] * 100, results, strict=True):
            np.testing.assert_allclose(actual, scale * rows @ weight.T, atol=1e-3)


@pytest.mark.parametrize(
    ("batch_size", "num_queries", "num_heads", "num_kv_heads", "head_dim", "num_keys", "dtype"),
    [
        (2, 3, 4, 2, 64, 37, "float32"),
        (1, 40, 6, 6, 4, 48, "float32"),
        (4, 1, 10, 5, 3, 300, "float32"),
        (2, 2, 3, 1, 16, 9, "bfloat16"),
    ],
)
def test_attention_equals_numpy(
    batch_size, num_queries, num_heads, num_kv_heads, head_dim, num_keys, dtype
):
    query = 4 * sample_normal(batch_size, num_queries, num_heads, head_dim)
    keys, values = sample_normal(2, batch_size, num_keys, num_kv_heads, head_dim, dtype=dtype)
    bias = sample_normal(batch_size, num_heads, num_queries, num_keys, dtype=dtype)
    mask = sample_normal(batch_size, num_queries, num_keys) > -0.5
    actual = jax.jit(run_attention_kernel)(query, keys, values, mask, bias)
    expected = attend_in_numpy(query, keys, values, mask, np.float64(bias))
    np.testing.assert_allclose(actual, expected, atol=5e-5)


def test_attention_ignores_hidden_keys_and_propagates_visible_nan():
    query, (keys, values) = sample_normal(1, 3, 2, 4), sample_normal(2, 1, 16, 2, 4)
    mask = np.arange(16) < np.array([[[5], [0], [6]]])
    expected = attend_in_numpy(query[:, :1], keys, values, mask[:, :1])
    keys[:, 5:], values[:, 6:] = np.nan, np.nan
    actual = jax.jit(run_attention_kernel)(query, keys, values, mask)
    np.testing.assert_allclose(actual[:, :1], expected, atol=1e-6)
    assert (actual[0, 1] == 0).all()
    assert np.isnan(actual[0, 2]).all()
