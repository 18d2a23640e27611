"""Continuous batching and memory planning, neither of which may change a generated text."""

import dataclasses
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.generation import batch_plan
from nlg_jax.generation.batching import merge_buckets
from nlg_jax.generation.job import GenerationJob
from nlg_jax.generation.request import GenerationRequest
from nlg_jax.models.params import get_params, replace_params
from nlg_jax.ops import platform
from nlg_jax.runtime import memory
from tests import checkpoint_fixtures, model_fixtures, reference_decoders
from tests.generation.generation_fixtures import SAMPLING_OPTIONS

PROMPTS = ["abcdefghijklmnopqrstuvwxyz0123456789"[: 1 + 5 * index % 36] for index in range(29)]
OPTIONS = {"max_new_tokens": 12, "end_tokens": range(0, 257, 6)}
RANDOM = np.random.default_rng(0)
TOKEN_PROMPTS = [
    [1, *RANDOM.integers(3, 12, length).tolist()] for length in (19, 0, 2, 1, 17, 0, 2, 1)
]
TOKEN_PROMPT_OPTIONS = {"max_new_tokens": 9, "end_tokens": [2, 4, 7]}
# It has state and a hyperparameter per row, both of which a refill must replace.
STATEFUL_SAMPLER = nlg.no_repeat_ngram(2) + nlg.mirostat(tau=np.linspace(2, 4, len(TOKEN_PROMPTS)))
BACKENDS = ["cpu", pytest.param("xla", marks=pytest.mark.slow)]


class ForceLength(nlg.Transform):
    """Forces token 0 as the `length`-th new token, and bans it before that."""

    length: int

    def apply(self, state, scores, history):
        is_last_step = history.length - history.prompt_length + 1 == self.length
        is_end_token = jnp.arange(len(scores)) == 0
        return jnp.where(is_end_token == is_last_step, scores, -jnp.inf)


@pytest.fixture
def single_device(monkeypatch):
    devices = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)


@pytest.fixture(scope="module")
def expected_tokens(lm):
    """The samples for `PROMPTS` from one static batch, in the format of `get_tokens`."""
    prompts = [list(prompt.encode()) for prompt in PROMPTS]
    decoded = reference_decoders.run_decoder(lm.model, prompts, "sample", **OPTIONS)
    assert len(np.unique(decoded.length)) > 4
    token_lists = reference_decoders.get_token_lists(decoded)
    return [(index, 0, tokens) for index, tokens in enumerate(token_lists)]


def create_job(lm, prompts, decoder, **options):
    return GenerationJob(lm, GenerationRequest(prompts, decoder, **options))


def resume_job(job, finished_ids):
    return job.finalize_results(itertools.chain(*job.iterate_batches(skip_ids=finished_ids)))


def get_tokens(results):
    return [(result.id, result.sample, result.tokens) for result in results]


def assert_results_match(results, decoded):
    assert [result.tokens for result in results] == reference_decoders.get_token_lists(decoded)
    log_probs = [result.log_prob for result in results]
    np.testing.assert_allclose(log_probs, np.asarray(decoded.log_prob)[:, 0], atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_continuous_batching_matches_one_batch_and_resumes_exactly(
    gpt2_directory, backend, expected_tokens
):
    lm = nlg.load(gpt2_directory, attention_backend=backend)
    job = create_job(lm, PROMPTS, "sample", batch_size=7, **OPTIONS)
    results = job.run()
    assert job.create_batch_plan().refills_slots
    assert get_tokens(results) == expected_tokens
    assert {result.attention_backend for result in results} == {backend}
    for finished_count in (9, 26, 29):
        finished_ids = {result.id for result in results[:finished_count]}
        assert resume_job(job, finished_ids) == results[finished_count:]


def make_case(case_id, model_name, backend, create_decoder, *, slow=True):
    marks = [pytest.mark.slow] if slow else []
    return pytest.param(model_name, backend, create_decoder, id=case_id, marks=marks)


@pytest.mark.parametrize(
    ("model_name", "backend", "create_decoder"),
    [
        make_case("sliding_window", "llama", "cpu", lambda: STATEFUL_SAMPLER, slow=False),
        make_case("beam_search", "llama", "xla", lambda: nlg.beam(3, n_best=2)),
        make_case("prompt_lookup", "llama", "xla", lambda: nlg.greedy(draft_tokens=3)),
        make_case("shorter_prefill", "lstm", None, lambda: STATEFUL_SAMPLER),
        make_case("state_without_batch_axis", "transformer_xl", None, lambda: STATEFUL_SAMPLER),
        make_case(
            "contrastive_decoding",
            "gpt2",
            "cpu",
            lambda: nlg.contrastive_decoding(model_fixtures.get_model("lstm"), beams=2),
        ),
        make_case(
            "contrastive_search",
            "gpt2",
            "xla",
            lambda: nlg.contrastive_search(3, np.linspace(0, 1, len(TOKEN_PROMPTS))),
        ),
        make_case(
            "draft_model",
            "llama",
            "cpu",
            lambda: nlg.sample(drafter=model_fixtures.get_model("llama", 1, "xla")),
        ),
    ],
)
def test_row_in_a_reused_slot_matches_a_static_batch(
    model_name, backend, create_decoder, lm, single_device
):
    model = model_fixtures.get_model(model_name, backend=backend)
    lm = dataclasses.replace(lm, model=model)
    decoder = create_decoder()
    job = create_job(lm, TOKEN_PROMPTS, decoder, batch_size=3, **TOKEN_PROMPT_OPTIONS)
    results = [result for result in job.run() if result.sample == 0]
    assert job.create_batch_plan().refills_slots
    expected = reference_decoders.run_decoder(model, TOKEN_PROMPTS, decoder, **TOKEN_PROMPT_OPTIONS)
    assert_results_match(results, expected)


@pytest.mark.parametrize(
    "family", ["bart", pytest.param("pointer_generator", marks=pytest.mark.slow)]
)
def test_sources_are_prefilled_at_several_lengths(family, tmp_path, single_device):
    lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, "bart"), attention_backend="xla")
    decoder = nlg.sample
    if family == "pointer_generator":
        spec = "seq2seq(features=8, copy=True, copy_slots=3, coverage=True, vocab_size=300)"
        model = nlg.create_model(spec, dtype="float32")
        processor = dataclasses.replace(lm.processor, source_format=model.source_format)
        lm = dataclasses.replace(lm, model=model, processor=processor)
        decoder = nlg.beam(2, coverage_penalty=0.2)
    sources = PROMPTS[:7]
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": np.arange(len(sources)) % 3,
        "end_tokens": range(0, 257, 2),
    }
    job = create_job(lm, sources, decoder, batch_size=3, **options)
    results = job.run()
    plan = job.create_batch_plan()
    assert plan.refills_slots
    assert len(set(plan.prefill_lengths)) > 1
    assert plan.has_one_decode_shape == (family == "bart" or not platform.is_cpu())

    prompts = [lm.encode_prompt("")] * len(sources)
    expected = reference_decoders.run_decoder(
        lm.model, prompts, decoder, source=lm.encode_sources(sources), **options
    )
    assert_results_match(results, expected)
    long_source_ids = [index for index, source in enumerate(sources) if len(source) > 6]
    assert resume_job(job, long_source_ids) == results[:2]


def test_merge_buckets_keeps_the_lengths_that_save_the_most_padding():
    assert merge_buckets([1024, 128, 64, 16, 16], 2).tolist() == [1024, 128, 128, 128, 128]
    assert merge_buckets([1024, 896, 128, 16, 16], 4).tolist() == [1024, 1024, 128, 128, 128]
    assert merge_buckets([512, 256, 256, 32, 32], 4).tolist() == [512, 256, 256, 32, 32]


def test_short_rows_are_yielded_before_a_long_row_finishes(lm, single_device):
    lm = dataclasses.replace(lm)  # The copy has no cached mesh, so it uses the single device.
    decoder = ForceLength(np.array([40, 1, 1, 1])) + nlg.sample
    job = create_job(lm, ["long", *"abc"], decoder, batch_size=2, max_new_tokens=40, end_tokens=[0])
    ids_by_batch = [[result.id for result in batch] for batch in job.iterate_batches()]
    assert ids_by_batch == [[1], [2], [3], [0]]
    assert (job.stats.decode_steps, job.stats.generated_tokens) == (40, 43)
    assert job.stats.to_dict()["slot_occupancy"] == 43 / 80


@pytest.mark.parametrize("backend", BACKENDS)
def test_failed_row_leaves_no_nan_in_its_slot(backend, lm, single_device):
    model = model_fixtures.get_model("gpt2", backend=backend)
    params = get_params(model)
    params["position_embedding"] = params["position_embedding"].at[16].set(np.nan)
    lm = dataclasses.replace(lm, model=replace_params(model, params))
    prompts = [[1] * 16] + [[1, 5]] * 7
    results = lm.generate(prompts, "min_length(3) + sample", batch_size=2, **TOKEN_PROMPT_OPTIONS)
    assert [result.finish_reason == "failed" for result in results] == [True] + [False] * 7


@pytest.mark.slow
def test_slot_occupancy_is_high_with_variable_lengths(lm, tmp_path, monkeypatch, single_device):
    monkeypatch.setattr(platform, "CPU_DEFAULTS", platform.ACCELERATOR_DEFAULTS)
    random = np.random.default_rng(0)
    prompt_lengths = np.exp(random.uniform(np.log(16), np.log(256), 512)).astype(int)
    output_lengths = np.minimum(random.geometric(1 / 128, 512), 256)
    lm = dataclasses.replace(lm, model=model_fixtures.get_model("llama", backend="xla"))
    results = lm.generate(
        [[1] * length for length in prompt_lengths],
        ForceLength(output_lengths),
        max_new_tokens=256,
        end_tokens=[0],
        batch_size=32,
        stats_file=tmp_path / "stats.json",
    )
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert [len(result.tokens) for result in results] == output_lengths.tolist()
    assert stats["generated_tokens"] == output_lengths.sum()
    assert 1 <= stats["compiled_programs"] <= 8
    assert stats["slot_occupancy"] == output_lengths.sum() / (32 * stats["decode_steps"]) > 0.85


@pytest.mark.slow
def test_default_batch_size_shrinks_to_fit_memory(lm, expected_tokens, monkeypatch):
    job = create_job(lm, PROMPTS, "sample", **OPTIONS)
    plan = job.create_batch_plan()
    free_bytes = 0.8 * plan.get_required_bytes(np.inf)
    monkeypatch.setattr(memory, "get_free_device_bytes", lambda weights: free_bytes)
    assert job.create_batch_plan().num_slots < plan.num_slots
    assert get_tokens(job.run()) == expected_tokens


@pytest.mark.parametrize(
    ("suggestion_prefix", "get_options"),
    [
        pytest.param(
            "batch_size=",
            lambda size=64: {"prompts": [[1] * 16] * 64, "batch_size": size},
            id="batch_size",
        ),
        pytest.param(
            "A prompt of ",
            lambda size=2000: {"prompts": [[1] * size]},
            id="prompt_length",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "max_new_tokens=",
            lambda size=2000: {"prompts": [[1]], "max_new_tokens": size},
            id="max_new_tokens",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_out_of_memory_error_suggests_a_size_that_fits(
    suggestion_prefix, get_options, lm, monkeypatch, single_device
):
    spec = model_fixtures.SPECS["gpt2"].replace("n_positions=32", "n_positions=2048")
    lm = dataclasses.replace(lm, model=model_fixtures.build_model(spec))
    options = {"decoder": "sample", "max_new_tokens": 2, "end_tokens": []}
    smallest_plan = create_job(lm, [[1]], **options).create_batch_plan()
    free_bytes = 3 * smallest_plan.get_required_bytes(np.inf)
    monkeypatch.setattr(memory, "get_free_device_bytes", lambda weights: free_bytes)
    with pytest.raises(nlg.InputError, match="GB on each device") as error:
        lm.generate(**options | get_options())
    [fitting_size] = re.findall(rf"\. {suggestion_prefix}(\d+)", str(error.value))
    assert lm.generate(**options | get_options(int(fitting_size)))


def test_batch_size_is_capped_at_the_number_of_prompts(lm):
    job = create_job(lm, "a", batch_size=10**12, **SAMPLING_OPTIONS)
    assert job.create_batch_plan().loop.batch_size == 1


def test_memory_estimate_cache_evicts_old_entries(lm, monkeypatch):
    lm = dataclasses.replace(lm, model=reference_decoders.make_constant_model([0.2] * 5))
    monkeypatch.setattr(batch_plan, "MAX_CACHED_MEMORY_ESTIMATES", 1)
    lower_functions = batch_plan.BatchPlan.lower_functions
    cache_misses = []

    def record_cache_miss(plan):
        cache_misses.append(plan.loop.max_new_tokens)
        return lower_functions(plan)

    monkeypatch.setattr(batch_plan.BatchPlan, "lower_functions", record_cache_miss)
    for length in (1, 1, 2, 1):
        create_job(lm, [[1]], "sample", max_new_tokens=length, end_tokens=[]).create_batch_plan()
    assert cache_misses == [1, 2, 1]
