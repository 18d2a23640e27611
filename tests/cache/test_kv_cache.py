"""The KV cache against a forward pass without a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.cache import prefill
from nlg_jax.models.attention_backend import with_attention_backend
from nlg_jax.ops.forward import forward_batch
from tests import model_fixtures, reference_decoders

TOKENS = np.random.default_rng(0).integers(model_fixtures.VOCAB_SIZE, size=(3, 400), dtype=np.int32)
SOURCES = [[3, 4, 2], [5, 2], [2]]
# Only the second layer has a sliding window, so the model has a full buffer and a ring buffer.
MIXED_WINDOWS = (
    "qwen2(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=4, "
    "num_key_value_heads=2, use_sliding_window=True, sliding_window=13, max_window_layers=1)"
)


@jax.jit
def run_uncached(model, batch):
    output = forward_batch(model, batch)
    return output.logits(), output.hidden, output.log_prob(batch.targets)


def set_chunk_size(monkeypatch, size):
    monkeypatch.setattr(prefill, "get_prefill_chunk_size", lambda batch_size: size)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "t5"))]
)
def test_chunked_prefill_equals_a_forward_pass(name, backend, monkeypatch):
    set_chunk_size(monkeypatch, 4)
    model = model_fixtures.get_model(name, backend=backend)

    @jax.jit
    def prefill_and_step(model, prompt, next_tokens):
        state, hidden = model.prefill(prompt, width=2, capacity=1)
        return model.predict(state), model.predict(model.step(state, next_tokens)), hidden

    batch = model_fixtures.make_batch(model, TOKENS[:, :17].tolist(), SOURCES, 16)
    logits, hidden, _ = jax.device_get(
        run_uncached(model_fixtures.get_model(name, backend="cpu"), batch)
    )
    for lengths in np.array([[15, 4, 9], [5, 1, 4]]):
        prompt = nlg.Prompt(TOKENS[:, :15], lengths, model_fixtures.make_source(model, SOURCES))
        actual = prefill_and_step(model, prompt, TOKENS[range(3), lengths][:, None].repeat(2, 1))
        for row, length in enumerate(lengths):
            np.testing.assert_allclose(actual[0][row, 1], logits[row, length - 1], atol=1e-4)
            np.testing.assert_allclose(actual[1][row, 1], logits[row, length], atol=1e-4)
            np.testing.assert_allclose(actual[2][row, :length], hidden[row, :length], atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("decoder", "num_samples", "chunk_size"),
    [
        ("sample", 1, 400),
        ("sample", 3, 64),
        ("sample(draft_tokens=7)", 1, 160),
        ("beam(8)", 1, 64),  # Its full buffer is long enough to be read in blocks.
        ("contrastive_search(k=5)", 1, 64),
    ],
)
def test_ring_buffer_equals_a_forward_pass(decoder, num_samples, chunk_size, backend, monkeypatch):
    set_chunk_size(monkeypatch, chunk_size)
    model = model_fixtures.build_model(MIXED_WINDOWS)
    prompts = [row[:length].tolist() for row, length in zip(TOKENS, (400, 1, 170), strict=True)]
    options = {"max_new_tokens": 200, "num_samples": num_samples, "trace": True}
    decoded = reference_decoders.run_decoder(
        with_attention_backend(model, backend), prompts, decoder, **options
    )
    texts = reference_decoders.get_token_lists(decoded, num_samples - 1)
    batch = reference_decoders.make_packed_batch(
        [[prompt + output] for prompt, output in zip(prompts, texts, strict=True)], 600
    )
    *_, expected = jax.device_get(run_uncached(with_attention_backend(model, "cpu"), batch))
    for row, prompt in enumerate(prompts):
        actual = decoded.traces.model.log_prob[row, -1]
        np.testing.assert_allclose(actual, expected[row, len(prompt) - 1 :][:200], atol=2e-4)


def test_a_sliding_window_bounds_the_buffer():
    model = with_attention_backend(model_fixtures.build_model(MIXED_WINDOWS), "xla")
    prompt = nlg.Prompt(jnp.zeros((64, 16), jnp.int32), jnp.ones(64, jnp.int32))
    state, _ = jax.eval_shape(lambda: model.prefill(prompt, width=1, capacity=2032))
    assert [buffer.keys.shape[1] for buffer in state.cache.buffers] == [2048, 144]
    with pytest.raises(nlg.InputError, match="at most 128 candidates"):
        jax.eval_shape(lambda state: model.explore(state, jnp.zeros((64, 1, 129), int))[0], state)


def test_selecting_beams_leaves_the_shared_buffers_untouched():
    model = model_fixtures.get_model("gpt2", backend="xla")
    state, _ = model.prefill(nlg.Prompt(TOKENS[:, :4], np.full(3, 4)), width=2, capacity=2)
    selected = model.select(state, jnp.ones((3, 2), jnp.int32))
    assert selected.cache.buffers[0].keys is state.cache.buffers[0].keys


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_nan_in_one_sample_does_not_reach_the_samples_that_share_its_buffer(backend):
    model = model_fixtures.get_model("llama", backend=backend)
    corrupted = jax.tree.map(lambda weight: weight, model)
    corrupted.token_embedding[...] = model.token_embedding[...].at[5].set(np.nan)

    @jax.jit
    def predict_after_step(model):
        state, _ = model.prefill(nlg.Prompt(jnp.array([[1]]), jnp.array([1])), width=2, capacity=1)
        return model.predict(model.step(state, jnp.array([[5, 6]])))[0]

    actual, expected = predict_after_step(corrupted), predict_after_step(model)
    assert np.isnan(actual[0]).all()
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-5)
