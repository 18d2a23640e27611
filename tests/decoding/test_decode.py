"""Properties of `nlg.decode` that hold for every decoder."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import nlg_jax as nlg
from nlg_jax.decoding.decode import run_decode_loop
from nlg_jax.models.attention_backend import with_attention_backend
from nlg_jax.models.families.gpt2 import GPT2Config
from nlg_jax.models.params import get_params, replace_params
from tests import reference_gpt2
from tests.reference_decoders import (
    get_token_lists,
    make_constant_model,
    make_random_table,
    make_table_model,
    pad_prompts,
    run_decoder,
)

PROMPTS = [[5, 6], [7, 8, 9, 10], [1], [3, 0, 3], [2, 2], [9, 8, 7], [4], [6, 5, 4, 3]]
# Tests that decode 3 rows of 4 tokens for this many steps share their compiled functions.
MAX_NEW_TOKENS = 8


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A one-layer GPT-2 with a vocabulary of 257 tokens."""
    return nlg.load(reference_gpt2.write_gpt2(tmp_path_factory.mktemp("gpt2"), n_layer=1)).model


def scale_params(model, factor):
    return jax.tree.map(lambda leaf: jnp.asarray(factor * np.asarray(leaf)), model)


def make_decoder(spec, model):
    if spec == "contrastive_decoding":
        return nlg.contrastive_decoding(scale_params(model, 0.7), beams=2)
    return spec


def get_finish_reasons(decoded):
    return np.asarray(decoded.finish)[:, 0].tolist()


@pytest.mark.parametrize(
    "spec",
    [
        slow("greedy"),
        slow("beam(3, n_best=2)"),
        slow("temperature(0.8) + top_k(200) + top_p(0.95) + typical(0.95) + mirostat(tau=4)"),
        "mirostat(tau=3, version=2)",
        slow("contrastive_search(k=3)"),
        slow("contrastive_decoding"),
        slow("diverse_beam(4, groups=2, n_best=2)"),
        slow("min_p(0.01) + epsilon(3e-4) + eta(0.002) + stochastic_beam(2)"),
    ],
)
def test_jit_vmap_and_pmap_generate_the_same_tokens(model, spec):
    decoder = make_decoder(spec, model)

    def decode(model, tokens, mask, keys):
        options = {"max_new_tokens": 10, "end_tokens": range(0, 257, 16)}
        return nlg.decode(model, tokens, mask, keys, decoder, **options).tokens

    inputs = (*pad_prompts(PROMPTS), nlg.example_keys(0, range(8)))
    expected = jax.jit(decode)(model, *inputs)
    sharded_inputs = [array.reshape(4, 2, *array.shape[1:]) for array in inputs]
    in_axes = (None, 0, 0, 0)
    mapped_functions = [jax.jit(jax.vmap(decode, in_axes=in_axes))]
    if jax.local_device_count() >= 4:
        mapped_functions.append(jax.pmap(decode, in_axes=in_axes))
    for mapped_function in mapped_functions:
        actual = np.asarray(mapped_function(model, *sharded_inputs))
        np.testing.assert_array_equal(actual.reshape(expected.shape), expected)


@pytest.mark.slow
def test_shard_map_generates_the_same_tokens(model):
    def decode(model, tokens, mask, keys):
        return nlg.decode(model, tokens, mask, keys, "top_p(0.9)", max_new_tokens=5).tokens

    row_spec = PartitionSpec("data")
    sharded_decode = jax.shard_map(
        decode,
        mesh=Mesh(jax.devices(), ("data",)),
        in_specs=(PartitionSpec(), row_spec, row_spec, row_spec),
        out_specs=row_spec,
        check_vma=False,
    )
    inputs = (model, *pad_prompts(PROMPTS), nlg.example_keys(0, range(8)))
    np.testing.assert_array_equal(jax.jit(sharded_decode)(*inputs), decode(*inputs))


@pytest.mark.parametrize(
    "spec",
    [
        slow("greedy"),
        slow("beam(3)"),
        "top_p(0.9)",
        slow("contrastive_search"),
        slow("contrastive_decoding"),
    ],
)
def test_result_is_independent_of_padding_and_other_rows(model, spec):
    decoder = make_decoder(spec, model)
    single = run_decoder(model, [[5, 6]], decoder, ids=["b"], max_new_tokens=MAX_NEW_TOKENS)
    keys = nlg.example_keys(0, ["a", "b", "c"])
    for side in ("left", "right"):
        tokens, mask = pad_prompts([[7, 8, 9, 10], [5, 6], []], side, pad_token=-77)
        batched = nlg.decode(model, tokens, mask, keys, decoder, max_new_tokens=MAX_NEW_TOKENS)
        assert get_token_lists(batched)[1:] == [*get_token_lists(single), []]
        assert get_finish_reasons(batched) == [nlg.Finish.LENGTH] * 2 + [nlg.Finish.INVALID]


@pytest.mark.parametrize("spec", ["greedy", "beam(2, length_penalty=0)"])
def test_any_end_token_finishes_a_row_and_the_rest_is_padded(spec):
    model = make_table_model(20 * np.roll(np.eye(10), 1, axis=1)[None])  # Predicts token + 1.
    options = {"max_new_tokens": 4, "end_tokens": [0, 7], "pad_token": -1}
    decoded = jax.device_get(run_decoder(model, [[5, 0, 6], [8], [1]], spec, **options))
    assert decoded.tokens[:, 0].tolist() == [[7, -1, -1, -1], [9, 0, -1, -1], [2, 3, 4, 5]]
    assert get_finish_reasons(decoded) == [nlg.Finish.END_TOKEN] * 2 + [nlg.Finish.LENGTH]
    np.testing.assert_allclose(decoded.log_prob, 0, atol=1e-5)


@pytest.mark.parametrize("spec", ["greedy", "top_k(1)", "beam(2, length_penalty=0)"])
def test_min_new_tokens_bans_the_end_tokens(spec):
    # The shapes equal those of the previous test, so greedy and beam search compile once.
    model = make_constant_model([0.5, 0.3, 0.2, *[0] * 7])
    options = {"max_new_tokens": 4, "end_tokens": [0, 1]}
    decoded = run_decoder(model, [[2, 2, 2], [2, 2], [2]], spec, min_new_tokens=2, **options)
    assert get_token_lists(decoded) == [[2, 2, 0]] * 3


@pytest.mark.parametrize(
    "spec",
    [
        "greedy",
        "sample",
        slow("top_p(0.9)"),
        slow("typical"),
        slow("mirostat"),
        slow("eta"),
        "beam(2)",
        slow("diverse_beam(2)"),
        slow("stochastic_beam(2)"),
    ],
)
@pytest.mark.parametrize("invalid_logits", [[0, np.nan, 0], [-np.inf] * 3, [0, np.inf, 0]])
def test_invalid_logits_fail_only_their_row(spec, invalid_logits):
    # Token 0 is followed by 0, token 1 by the invalid logits, and token 2 by 1.
    model = make_table_model([[[0, -np.inf, -np.inf], invalid_logits, [-np.inf, 0, -np.inf]]])
    decoded = run_decoder(model, [[0], [1], [2]], spec, max_new_tokens=3)
    assert get_finish_reasons(decoded) == [nlg.Finish.LENGTH] + [nlg.Finish.FAILED] * 2
    assert get_token_lists(decoded)[:2] == [[0, 0, 0], []]
    assert 0 not in get_token_lists(decoded)[2]


@pytest.mark.parametrize(
    "search",
    [slow("greedy"), "sample", "beam(2)", slow("diverse_beam(2)"), slow("stochastic_beam(2)")],
)
def test_row_fails_if_every_token_is_banned(search):
    model = make_constant_model([0.5, 0.3, 0.2])
    decoded = run_decoder(model, [[0, 1], [0]], f"no_repeat_ngram(1) + {search}", max_new_tokens=2)
    assert get_finish_reasons(decoded) == [nlg.Finish.FAILED, nlg.Finish.LENGTH]


@pytest.mark.parametrize("spec", ["contrastive_search", slow("contrastive_decoding")])
def test_contrastive_methods_fail_the_row_with_nan_logits(model, spec):
    params = get_params(model)
    position_embedding = np.array(params["position_embedding"])
    position_embedding[9] = np.nan  # Only the longest prompt reaches this position.
    nan_model = replace_params(
        model, {**params, "position_embedding": jnp.asarray(position_embedding)}
    )
    prompts = [[1], [1, 2, 3, 4], [2]]
    decoded = run_decoder(
        nan_model, prompts, make_decoder(spec, model), max_new_tokens=MAX_NEW_TOKENS
    )
    assert get_finish_reasons(decoded) == [nlg.Finish.LENGTH, nlg.Finish.FAILED, nlg.Finish.LENGTH]


@pytest.mark.parametrize(
    "spec", [slow("greedy"), slow("mirostat + beam(2)"), "top_p", slow("contrastive_search")]
)
def test_x64_mode_and_raw_key_data_generate_the_same_tokens(model, spec):
    def decode(keys):
        return nlg.decode(model, [[5, 6]], [[1, 1]], keys, spec, max_new_tokens=MAX_NEW_TOKENS)

    keys = nlg.example_keys(0, [0])
    expected = decode(keys)
    with jax.enable_x64():
        np.testing.assert_array_equal(decode(jax.random.key_data(keys)).tokens, expected.tokens)


def test_bfloat16_logits_are_sampled_in_float32():
    logits = jnp.array([0] + [-9] * 1000, jnp.bfloat16)
    model = nlg.FunctionModel(
        lambda logits, tokens: jnp.tile(logits, (len(tokens), 1)), logits, 1001
    )
    decoded = run_decoder(model, [[0]], "sample", max_new_tokens=4, num_samples=1000)
    assert np.mean(np.asarray(decoded.tokens) > 0) == pytest.approx(0.11, abs=0.015)


def test_samples_depend_only_on_seed_id_sample_index_and_step():
    model = make_constant_model(np.full(50, 0.02))

    def sample(ids, **options):
        prompts = [[0]] * len(ids)
        decoded = run_decoder(model, prompts, "sample", ids=ids, max_new_tokens=12, **options)
        return np.asarray(decoded.tokens)

    single = sample([7])
    batched = sample([3, "7", 9], num_samples=2, trace=True)
    np.testing.assert_array_equal(single[0, 0], batched[1, 0])
    sequences = [*batched.reshape(6, 12).tolist(), sample([7], seed=1)[0, 0].tolist()]
    assert len({tuple(sequence) for sequence in sequences}) == 7
    assert all(len(set(sequence)) > 6 for sequence in sequences)


def test_trace_reports_the_model_and_the_truncated_distribution():
    model = make_constant_model([0.4, 0.3, 0.2, 0.1])
    decoded = run_decoder(model, [[0]], "typical(0.25)", max_new_tokens=1, trace=True)
    decoded = jax.device_get(decoded)
    # Each trace holds the log-probability, the entropy and the rank.
    np.testing.assert_allclose(np.ravel(decoded.traces.model), [np.log(0.3), 1.27985, 2], atol=1e-5)
    np.testing.assert_allclose(np.ravel(decoded.traces.sampler), [0, 0, 1], atol=1e-6)
    assert decoded.log_prob[0, 0] == pytest.approx(np.log(0.3))


@pytest.mark.parametrize(
    ("first_decoder", "second_decoder"),
    [
        slow("temperature(1) + top_k(5) + top_p(1)", "temperature(0.5) + top_k(9) + top_p(0.9)"),
        slow("typical(0.2) + mirostat(tau=3)", "typical(0.9) + mirostat(tau=2.5, eta=0.1)"),
        slow(
            "min_p + epsilon + eta + diverse_beam",
            "min_p(0) + epsilon(0.1) + eta(1) + diverse_beam(diversity=2)",
        ),
        ("top_k(3)", nlg.top_k(np.array([2, 4, 3]))),
        slow("no_repeat_ngram(2) + beam(2)", "no_repeat_ngram(3) + beam(2, length_penalty=0)"),
        ("contrastive_search(alpha=0.6)", "contrastive_search(alpha=1)"),
    ],
)
def test_new_hyperparameters_seed_and_params_do_not_recompile(model, first_decoder, second_decoder):
    if "contrastive_search" not in first_decoder:  # The others need no hidden states.
        model = make_table_model(make_random_table(0, 11))
    run_decoder(model, PROMPTS[:3], first_decoder, max_new_tokens=MAX_NEW_TOKENS)
    cache_size = run_decode_loop._cache_size()
    options = {"max_new_tokens": MAX_NEW_TOKENS, "min_new_tokens": 2, "seed": 5}
    run_decoder(scale_params(model, 2), PROMPTS[:3], second_decoder, **options)
    assert run_decode_loop._cache_size() == cache_size


def lower_decode(decoder, *, hidden_size=16, max_new_tokens=24, platform="cpu", backend="cpu"):
    """Lowers `nlg.decode` for 3 prompts of 11 tokens and a GPT-2 with 3001 tokens."""
    config = GPT2Config(vocab_size=3001, n_positions=128, n_embd=hidden_size, n_layer=1, n_head=2)
    model = with_attention_backend(nnx.eval_shape(lambda: config.build(nnx.Rngs(0))), backend)
    inputs = (model, *pad_prompts([[1] * 11] * 3), nlg.example_keys(0, range(3)))
    decode = jax.jit(lambda *inputs: nlg.decode(*inputs, decoder, max_new_tokens=max_new_tokens))
    return decode.trace(*inputs).lower(lowering_platforms=(platform,))


@pytest.mark.slow
def test_program_size_is_independent_of_hidden_size_and_max_new_tokens():
    small = lower_decode("greedy").as_text()
    large = lower_decode("greedy", hidden_size=256, max_new_tokens=96).as_text()
    assert len(large) < 1.05 * len(small)


@pytest.mark.parametrize(
    "spec",
    [slow("top_p + typical + mirostat + min_p + eta"), "beam(4)", slow("contrastive_search(k=4)")],
)
def test_hlo_has_no_vocabulary_sort_prompt_logits_or_kv_cache_copy(spec):
    with jax.default_device(jax.devices("cpu")[0]):  # The patterns are specific to XLA's CPU HLO.
        hlo = lower_decode(spec).compile().as_text()
    assert "3001" in hlo
    assert not re.search(r"3001\].* sort\(", hlo)
    assert not re.search(r"\[(3,(1,)?11|33),3001\]|\[3001,33\]", hlo)
    # A row has 11 prompt entries and 24 for each beam. Contrastive search's candidates share them.
    cache_pattern = rf"f32\[3,{112 if spec == 'beam(4)' else 48},2,8\]\S*"
    assert re.search(cache_pattern, hlo)
    loop_bodies = hlo[: hlo.index("\nENTRY")]
    assert not re.search(cache_pattern + r" copy\(", loop_bodies)


@pytest.mark.slow
def test_accelerator_programs_omit_the_cpu_specific_loops():
    def count_loops(platform):
        lowered = lower_decode("top_p + beam(2)", platform=platform, backend="xla")
        return lowered.as_text().count("stablehlo.while(")

    # The two remaining loops are the decode loop and the top-p threshold search.
    assert count_loops("cuda") == count_loops("tpu") == 2 < count_loops("cpu")


@pytest.mark.parametrize(
    ("prompt", "decoder", "options", "message"),
    [
        ([1] * 6, "greedy", {"max_new_tokens": 3}, "6 tokens.* 3 new ones.* context of 8"),
        ([1, 2], "greedy", {}, "prompt id 2 is outside the vocabulary of 2"),
        ([1], "greedy", {"end_tokens": [9]}, "end token id 9"),
        ([1], "temperature(0.7) + greedy", {}, "greedy would ignore it"),
        ([1], "temperature(0.7) + no_repeat_ngram(3) + greedy", {}, "greedy would ignore it"),
        ([1], "beam(2)", {"num_samples": 2}, "n_best"),
        ([1], "greedy", {"max_new_tokens": 0}, "at least 1"),
        ([1], "greedy", {"max_new_tokens": 10**9}, "at most 262,144"),
        ([1], "sample", {"num_samples": 10**9}, "at most 1,000,000"),
        ([1], "stochastic_beam(10000)", {}, "from 1 to 1024"),
        ([1], "min_p(10)", {}, "from 0 to 1"),
        ([1], "eta + greedy", {}, "greedy would ignore it"),
        ([1], "greedy", {"min_new_tokens": 5}, "min_new_tokens must be from 0 to"),
        ([1], nlg.top_k(np.array([1, 2])), {}, "one value for each of the 1 prompts"),
        ([1], "contrastive_decoding('name')", {}, "the amateur must be an autoregressive model"),
    ],
)
def test_invalid_input_raises(prompt, decoder, options, message):
    model = make_table_model(np.zeros((1, 2, 2)), context_length=8)
    with pytest.raises(nlg.InputError, match=message):
        run_decoder(model, [prompt], decoder, **{"max_new_tokens": 2} | options)


def test_out_of_vocabulary_id_fails_its_row_under_jit():
    model = make_constant_model([0.5, 0.5])
    keys = nlg.example_keys(0, range(3))

    @jax.jit
    def decode(tokens, mask):
        return nlg.decode(model, tokens, mask, keys, "greedy", max_new_tokens=1)

    decoded = decode(*pad_prompts([[2], [1], [-1]]))
    assert get_finish_reasons(decoded) == [nlg.Finish.FAILED, nlg.Finish.LENGTH, nlg.Finish.FAILED]


class ReturnsNone(nlg.Transform, abstract=True):
    def apply(self, state, scores, history):
        return None


class ReturnsToken(nlg.Transform, abstract=True):
    def apply(self, state, scores, history):
        return scores.argmax()


class BranchesOnTracer(nlg.Transform, abstract=True):
    def apply(self, state, scores, history):
        return history.length and scores


class DropsState(nlg.Transform, abstract=True):
    def apply(self, state, scores, history):
        return scores

    def update(self, state, token, scores, history):
        return None


@pytest.mark.parametrize(
    ("transform_class", "message"),
    [
        (ReturnsNone, r"ReturnsNone.apply returned None\. .* shape \[2\]"),
        (ReturnsToken, r"returned \[\]"),
        (BranchesOnTracer, "jnp.where"),
        (DropsState, "DropsState.update returned None"),
    ],
)
def test_invalid_custom_transform_raises_with_its_name(transform_class, message):
    with pytest.raises(nlg.InputError, match=message):
        run_decoder(make_constant_model([0.5, 0.5]), [[0]], transform_class(), max_new_tokens=2)
