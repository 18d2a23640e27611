"""Cache keys depend on every input that affects a result, and not on how nlg_jax is organized."""

import dataclasses

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.generation.job import GenerationJob
from nlg_jax.generation.request import GenerationRequest
from nlg_jax.sweeps import cache_keys
from nlg_jax.sweeps.cache_keys import hash_examples, hash_job, hash_model, hash_values
from tests import checkpoint_fixtures, reference_gpt2


def hash_request(lm, decoder, **options):
    request = GenerationRequest(["a"], decoder, **{"max_new_tokens": 8} | options)
    return hash_job(GenerationJob(lm, request))


def load_gpt2(directory, **overrides):
    return nlg.load(reference_gpt2.write_gpt2(directory, **overrides))


def test_digest_of_built_in_model_and_decoder_is_pinned(tmp_path, monkeypatch):
    """A change of this digest makes every user's sweep generate all its texts again.

    Moving or renaming a class, or an attribute that is not a checkpoint key, must not change it.
    """
    weights = {
        name: (np.arange(weight.size, dtype=np.float32) % 7).reshape(weight.shape)
        for name, weight in reference_gpt2.create_weights().items()
    }
    directory = reference_gpt2.write_gpt2(tmp_path, weights=weights)
    lm = nlg.load(directory, dtype="float32", attention_backend="xla")
    # These two inputs change with a release of nlg_jax or of the tokenizers library.
    monkeypatch.setattr(cache_keys, "VERSION", "0")
    monkeypatch.setattr(type(lm.tokenizer), "save", lambda *arguments: None)
    job_digest = hash_request(lm, 'top_p(0.9) + mbr("chrf", candidates=4)', stop_strings=["."])
    examples_digest = hash_examples([Example(0, "a", ("b",))])
    assert hash_values(job_digest, examples_digest) == "6e8018c52cce494a8f46"


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_model_digest_is_independent_of_class_location(tmp_path, monkeypatch, family):
    lm = nlg.load(checkpoint_fixtures.write_checkpoint(tmp_path, family))
    expected = hash_model(lm)
    for cls in (type(lm.model), type(lm.architecture)):
        monkeypatch.setattr(cls, "__module__", "nlg_jax.moved")
    assert hash_model(dataclasses.replace(lm, name="renamed")) == expected


def test_model_digest_depends_on_weights_config_tokenizer_dtype_and_backend(lm, tmp_path):
    variants = [
        lm,
        load_gpt2(tmp_path / "weights", seed=1),
        load_gpt2(tmp_path / "config", layer_norm_epsilon=0.5),
        load_gpt2(tmp_path / "tokenizer", end_token_text="<end>"),
        nlg.load(lm.name, dtype="bfloat16"),
        nlg.load(lm.name, attention_backend="xla" if lm.attention_backend == "cpu" else "cpu"),
        dataclasses.replace(lm, always_start=True),
    ]
    assert len({hash_model(variant) for variant in variants}) == len(variants)


def test_replaced_model_is_not_keyed_by_original_config(lm, tmp_path):
    other = load_gpt2(tmp_path, layer_norm_epsilon=0.5)
    assert jax.tree.all(
        jax.tree.map(np.array_equal, *map(jax.tree.leaves, (lm.model, other.model)))
    )
    assert hash_model(dataclasses.replace(lm, model=other.model)) != hash_model(lm)


def test_job_digest_depends_on_decoder_and_stopping_criteria(lm):
    digests = [
        hash_request(lm, "top_p(0.9)"),
        hash_request(lm, "top_p(0.8)"),
        hash_request(lm, "min_p(0.9)"),
        hash_request(lm, "top_p(0.9) + temperature(2)"),
        hash_request(lm, "temperature(2) + top_p(0.9)"),
        hash_request(lm, "beam(2)"),
        hash_request(lm, 'beam(2, stopping="heuristic")'),
        hash_request(lm, "top_p(0.9)", max_new_tokens=9),
        hash_request(lm, "top_p(0.9)", min_new_tokens=1),
        hash_request(lm, "top_p(0.9)", end_tokens=[3]),
        hash_request(lm, "top_p(0.9)", stop_strings=["."]),
    ]
    assert len(set(digests)) == len(digests)
    assert hash_request(lm, "top_p(0.9) + sample", batch_size=3) == digests[0]


@pytest.mark.parametrize(
    "spec",
    ['contrastive_decoding(amateur="{}")', 'greedy(drafter="{}")', 'sample(drafter="{}") + mbr'],
)
def test_auxiliary_model_is_keyed_by_content_and_not_by_name(lm, tmp_path, spec):
    def hash_with_auxiliary_model(name, seed):
        return hash_request(lm, spec.format(reference_gpt2.write_gpt2(tmp_path / name, seed=seed)))

    original = hash_with_auxiliary_model("original", seed=1)
    assert hash_with_auxiliary_model("copy", seed=1) == original
    assert hash_with_auxiliary_model("retrained", seed=2) != original


def test_large_array_in_user_dataclass_is_hashed_in_full():
    @dataclasses.dataclass
    class Options:
        weights: np.ndarray

    first = Options(np.zeros(5000))
    second = Options(np.zeros(5000))
    assert hash_values(first) == hash_values(second)
    second.weights[2500] = 1  # `repr` omits this element.
    assert hash_values(first) != hash_values(second)


def test_model_that_wraps_function_never_matches():
    model = nlg.FunctionModel(lambda params, tokens: params[tokens], np.eye(3), 3)
    assert hash_values(model) != hash_values(model)
