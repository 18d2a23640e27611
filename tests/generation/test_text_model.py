"""`TextModel.generate` and `TextModel.score` on a tiny GPT-2."""

import dataclasses
import inspect
import subprocess
import sys

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.generation.request import GenerationRequest
from nlg_jax.runtime.compilation_cache import get_compilation_count
from tests import reference_decoders, reference_gpt2
from tests.generation.generation_fixtures import (
    SAMPLING_OPTIONS,
    SCRIPT_OPTIONS,
    create_scripted_lm,
)

PROMPTS = ["a", "The longest of the five prompts", "", "héllo", "Twenty letters, here"]
END_TOKEN = reference_gpt2.END_TOKEN


def get_tokens(results):
    return [result.tokens for result in results]


def compute_reference_log_probs(tokens):
    """Returns the NumPy model's log-probabilities [T, V] after each of `tokens`."""
    _, logits = reference_gpt2.forward(reference_gpt2.create_weights(), tokens)
    return reference_gpt2.log_softmax(logits)


def test_generate_signature_matches_the_request_fields():
    generate_parameters = inspect.signature(nlg.TextModel.generate).parameters
    fields = [field for field in dataclasses.fields(GenerationRequest) if field.init]
    other_parameters = {"self", "progress", "stats_file"}
    assert generate_parameters.keys() - other_parameters == {field.name for field in fields}
    for field in fields:
        if field.default is not dataclasses.MISSING:
            assert generate_parameters[field.name].default == field.default, field.name


def test_results_are_ordered_and_independent_of_batching_and_devices(lm):
    options = SAMPLING_OPTIONS | {"seed": 3}
    results = lm.generate(PROMPTS, **options)
    assert [(result.id, result.prompt) for result in results] == list(enumerate(PROMPTS))
    prompts = [list(prompt.encode()) or [END_TOKEN] for prompt in PROMPTS]
    decoded = reference_decoders.run_decoder(lm.model, prompts, end_tokens=[END_TOKEN], **options)
    expected = reference_decoders.get_token_lists(decoded)  # From one batch on one device.
    assert get_tokens(results) == expected

    reversed_results = lm.generate(PROMPTS[::-1], ids=[4, 3, 2, 1, 0], batch_size=2, **options)
    assert get_tokens(reversed_results) == expected[::-1]


def test_hyperparameter_can_differ_per_prompt(lm):
    def generate_tokens(p):
        return get_tokens(lm.generate(PROMPTS, **SAMPLING_OPTIONS | {"decoder": nlg.top_p(p)}))

    low_p_tokens = generate_tokens(0.01)
    high_p_tokens = generate_tokens(0.99)
    assert low_p_tokens[1] != high_p_tokens[1]
    expected = [low_p_tokens[0], *high_p_tokens[1:3], *low_p_tokens[3:]]
    assert generate_tokens(np.array([0.01, 0.99, 0.99, 0.01, 0.01])) == expected


def test_new_hyperparameters_and_lengths_in_one_bucket_do_not_recompile(lm):
    max_new_tokens = SAMPLING_OPTIONS["max_new_tokens"]
    lm.generate("12345", "top_p(0.9)", max_new_tokens=max_new_tokens)
    compilation_count = get_compilation_count()
    lm.generate("123456", "top_p(0.5)", max_new_tokens=max_new_tokens, seed=1)
    lm.generate("1234567", nlg.top_p(1), max_new_tokens=max_new_tokens, min_new_tokens=1)
    assert get_compilation_count() == compilation_count


def test_samples_are_consecutive_and_their_traces_match_score(lm):
    results = lm.generate(["ab", "c"], "top_k(9)", max_new_tokens=6, num_samples=3, trace=True)
    assert [(result.id, result.sample) for result in results] == list(np.ndindex(2, 3))
    assert len({tuple(result.tokens) for result in results}) == 6
    scores = lm.score(get_tokens(results), prompts=[result.prompt for result in results])
    for result, expected in zip(results, scores, strict=True):
        for field in ("tokens", "log_prob", "entropy", "rank"):
            actual_values = getattr(result.trace.model, field)
            np.testing.assert_allclose(actual_values, getattr(expected, field), atol=1e-4)
        assert (result.trace.sampler.log_prob > expected.log_prob).all()


@pytest.mark.slow
def test_samples_split_over_several_rows_match_a_single_row(lm):
    options = {"max_new_tokens": 3, "num_samples": 35}
    results = lm.generate(["ab", "c"], "sample", end_tokens=[], **options)
    assert [(result.id, result.sample) for result in results] == list(np.ndindex(2, 35))
    expected = reference_decoders.run_decoder(
        lm.model, [list(b"ab"), list(b"c")], "sample", **options
    )
    assert get_tokens(results) == np.asarray(expected.tokens).reshape(70, 3).tolist()
    assert f"tokenizer={lm.name}" in nlg.evaluate(results, "self_bleu")["self_bleu"].signature


def test_text_joins_multi_byte_characters_and_omits_the_end_token(lm):
    [result] = create_scripted_lm(lm, " é🙂.").generate("a", **SCRIPT_OPTIONS)
    assert (result.text, result.finish_reason) == (" é🙂.", "end_token")
    assert result.tokens == [*" é🙂.".encode(), END_TOKEN]


def test_end_tokens_can_be_strings(lm):
    lm = create_scripted_lm(lm, "x.yz")
    [result] = lm.generate("a", end_tokens=["\n", "."], **SCRIPT_OPTIONS)
    assert (result.text, result.tokens) == ("x", list(b"x."))


def test_nan_weights_give_a_failed_result(tmp_path):
    weights = reference_gpt2.create_weights()
    weights["wpe.weight"][3] = np.nan
    lm = nlg.load(reference_gpt2.write_gpt2(tmp_path, weights=weights))
    [result] = lm.generate("a", **SAMPLING_OPTIONS)
    assert result.finish_reason == "failed"
    assert len(result.tokens) < 6


def test_prompt_and_new_tokens_can_fill_the_context_exactly(lm):
    [result] = lm.generate("x" * 61, "top_k(2)", max_new_tokens=3, min_new_tokens=3)
    assert len(result.tokens) == 3


def test_no_prompts_give_no_results(lm):
    assert lm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "x" * 62], {}, "Prompt 1 has 62 tokens, and with 3 new ones .* context of 64"),
        (["a", "b"], {"ids": [7, "7"]}, "id 7 is used 2 times"),
        (["a", "b"], {"ids": [7]}, "2 prompts but 1 ids"),
        ([None], {}, "string or a list of token ids"),
        ([[300]], {}, "id 300 is outside"),
        (["\ud800"], {}, "not valid Unicode"),
        (["a"], {"end_tokens": ["ab"]}, "'ab' is 2 tokens"),
        (["a"], {"batch_size": 0}, "batch_size must be at least 1"),
        (["a"], {"batch_size": 1.5}, "batch_size must be an integer"),
        (["a"], {"seed": None}, "seed must be an integer"),
    ],
)
def test_invalid_argument_raises(lm, prompts, options, message):
    with pytest.raises(nlg.InputError, match=message):
        lm.generate(prompts, max_new_tokens=3, **options)


@pytest.mark.slow
def test_amateur_is_loaded_by_name(lm, tmp_path):
    amateur_directory = reference_gpt2.write_gpt2(tmp_path, seed=1)
    spec = f"contrastive_decoding(amateur='{amateur_directory}')"
    results = lm.generate("abc", spec, max_new_tokens=5)
    decoder = nlg.contrastive_decoding(nlg.load(amateur_directory).sharded_model)
    assert results == lm.generate("abc", decoder, max_new_tokens=5)


def test_auxiliary_model_is_loaded_only_once(lm, gpt2_directory):
    auxiliary_lm = lm.load_auxiliary_model(gpt2_directory)
    assert auxiliary_lm.name == str(gpt2_directory)
    assert lm.load_auxiliary_model(gpt2_directory) is auxiliary_lm


def test_amateur_must_share_the_tokenizer(lm, tmp_path):
    amateur = nlg.load(reference_gpt2.write_gpt2(tmp_path, end_token_text="</s>"))
    with pytest.raises(nlg.InputError, match="different vocabularies"):
        lm.generate("abc", nlg.contrastive_decoding(amateur), max_new_tokens=5)


@pytest.mark.slow
@pytest.mark.parametrize(("vocab_size", "auxiliary_vocab_size"), [(304, 320), (320, 304)])
def test_auxiliary_model_can_have_another_embedding_size(
    tmp_path, vocab_size, auxiliary_vocab_size
):
    def compute_reference_logits(seed, size, tokens):
        weights = reference_gpt2.create_weights(seed, reference_gpt2.CONFIG | {"vocab_size": size})
        _, logits = reference_gpt2.forward(weights, tokens)
        return logits[:-1]

    lm = nlg.load(reference_gpt2.write_gpt2(tmp_path / "main", vocab_size=vocab_size))
    auxiliary_lm = nlg.load(
        reference_gpt2.write_gpt2(tmp_path / "auxiliary", vocab_size=auxiliary_vocab_size, seed=1)
    )
    options = {"max_new_tokens": 6, "end_tokens": []}

    prompt = [5, vocab_size - 1]
    [speculative] = lm.generate([prompt], nlg.greedy(drafter=auxiliary_lm), **options)
    logits = compute_reference_logits(0, vocab_size, prompt + speculative.tokens)
    assert speculative.tokens == logits[1:].argmax(axis=1).tolist()

    decoder = nlg.contrastive_decoding(auxiliary_lm, alpha=0, beams=1, amateur_context="prompt")
    [contrastive] = lm.generate([[5]], decoder, **options)
    tokens = [5, *contrastive.tokens]
    expert_logits = compute_reference_logits(0, vocab_size, tokens)[:, :304]
    amateur_logits = compute_reference_logits(1, auxiliary_vocab_size, tokens)[:, :304]
    assert contrastive.tokens == (expert_logits - 2 * amateur_logits).argmax(axis=1).tolist()


def test_batched_scores_match_the_numpy_model(lm):
    for text, scores in zip(PROMPTS, lm.score(PROMPTS), strict=True):
        tokens = list(text.encode())
        log_probs = compute_reference_log_probs([END_TOKEN, *tokens])[:-1]
        token_log_probs = log_probs[range(len(tokens)), tokens]
        entropies = -(np.exp(log_probs) * log_probs).sum(axis=1)
        ranks = 1 + (log_probs > token_log_probs[:, None]).sum(axis=1)
        np.testing.assert_allclose(scores.log_prob, token_log_probs, atol=1e-4)
        np.testing.assert_allclose(scores.entropy, entropies, atol=1e-4)
        np.testing.assert_array_equal(scores.rank, ranks)


def test_sliding_windows_score_each_token_once(lm):
    tokens = np.random.default_rng(0).integers(256, size=110).tolist()
    sequence = [END_TOKEN, *tokens]
    expected = []
    for start, output_start, end in [(0, 0, 64), (32, 64, 96), (46, 96, 110)]:
        log_probs = compute_reference_log_probs(sequence[start:end])
        expected += [
            log_probs[position - start, sequence[position + 1]]
            for position in range(output_start, end)
        ]
    [scores] = lm.score([tokens])
    np.testing.assert_allclose(scores.log_prob, expected, atol=1e-4)


def test_model_based_metrics_match_the_numpy_model(lm):
    length = SAMPLING_OPTIONS["max_new_tokens"]
    results = lm.generate(["ab", "c"], min_new_tokens=length, **SAMPLING_OPTIONS)
    scores = nlg.evaluate(results, ["generation_perplexity", "isotropy"], model=lm)
    perplexity = np.exp(-sum(result.log_prob for result in results) / (2 * length))
    assert scores["generation_perplexity"].value == pytest.approx(perplexity, rel=1e-4)
    cosines = []
    for result in results:
        hidden, _ = reference_gpt2.forward(reference_gpt2.create_weights(), result.tokens)
        hidden /= np.linalg.norm(hidden, axis=1, keepdims=True)
        cosines += (hidden @ hidden.T)[~np.eye(length, dtype=bool)].tolist()
    assert scores["isotropy"].value == pytest.approx(1 - np.mean(cosines), abs=1e-4)


@pytest.mark.slow
def test_generate_defines_no_flags_and_imports_no_training_library(gpt2_directory):
    script = f"""
import sys
import nlg_jax as nlg
assert "jax" not in sys.modules
nlg.load({str(gpt2_directory)!r}).generate("12345", **{SAMPLING_OPTIONS!r})
from absl import flags
assert not [name for name in flags.FLAGS.flags_by_module_dict() if "nlg_jax" in name]
assert not {{"tensorflow", "tensorflow_datasets", "grain", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, "--not_a_flag"], check=True)
