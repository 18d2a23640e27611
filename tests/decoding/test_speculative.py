"""Speculative decoding generates the same tokens as standard decoding, in fewer forward passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from tests import model_fixtures, reference_gpt2
from tests.reference_decoders import get_token_lists, make_random_table, run_decoder

PROMPTS = [[1, 7, 8, 7, 8], [1], [1, 5], []]
SOURCES = [[3, 4, 5, 6, 7, 2], [13, 9, 13, 2], [8, 2], [2]]


@pytest.mark.parametrize(
    "prompt",
    [
        pytest.param([5, 0, 6], marks=pytest.mark.slow),
        [1, 2, 3, 4] * 3,
        pytest.param([9], marks=pytest.mark.slow),
    ],
)
def test_greedy_with_prompt_lookup_matches_uncached_decoding_up_to_the_context_length(lm, prompt):
    weights = reference_gpt2.create_weights()
    tokens = list(prompt)
    expected_log_probs = []
    while len(tokens) < 64:
        _, logits = reference_gpt2.forward(weights, tokens)
        tokens.append(int(logits[-1].argmax()))
        expected_log_probs.append(reference_gpt2.log_softmax(logits[-1]).max())
    decoded = run_decoder(lm.model, [prompt], "greedy", max_new_tokens=64 - len(prompt), trace=True)
    assert get_token_lists(decoded) == [tokens[len(prompt) :]]
    actual_log_probs = np.ravel(decoded.traces.model.log_prob)
    np.testing.assert_allclose(actual_log_probs, expected_log_probs, atol=1e-4)


@pytest.mark.parametrize(
    "model_name", ["llama", pytest.param("transformer", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "proposer", [pytest.param("prompt_lookup", marks=pytest.mark.slow), "draft_model"]
)
def test_speculative_sampling_preserves_tokens_and_traces(model_name, proposer):
    model = model_fixtures.get_model(model_name)
    drafter = None
    if proposer == "draft_model":
        drafter = jax.tree.map(lambda leaf: jnp.asarray(0.9 * np.asarray(leaf)), model)
    transform = nlg.no_repeat_ngram(5) + nlg.mirostat(tau=1.5)
    options = {
        "source": model_fixtures.make_source(model, SOURCES),
        "max_new_tokens": 24,
        "min_new_tokens": 9,
        "end_tokens": [model_fixtures.END],
        "trace": True,
    }
    expected = run_decoder(model, PROMPTS, transform + nlg.sample, **options)
    speculative_search = nlg.sample(draft_tokens=3, drafter=drafter)
    actual = run_decoder(model, PROMPTS, transform + speculative_search, **options)
    assert get_token_lists(actual) == get_token_lists(expected)
    assert len(np.unique(expected.length)) > 1
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), expected, actual)


@jax.tree_util.register_static
class RecordingBigramModel:
    """Predicts `logits[last_token]`, and records the length of each `step_many` call."""

    context_length = None

    def __init__(self, logits):
        self.logits = logits
        self.vocab_size = len(logits)
        self.pass_lengths = []

    def prefill(self, prompt, *, width, capacity):
        return prompt.tokens[:, :1], None

    def predict(self, state):
        return jnp.asarray(self.logits, jnp.float32)[state]

    def step(self, state, tokens):
        return tokens

    def step_many(self, state, tokens):
        jax.debug.callback(lambda: self.pass_lengths.append(tokens.shape[1]))
        return tokens[:, -1:], tokens

    def rewind(self, state, count):
        return state


def test_prompt_lookup_reduces_the_forward_passes_on_periodic_text():
    model = RecordingBigramModel(np.roll(np.eye(5), 1, axis=1))
    decoded = run_decoder(model, [[0], [2]], "greedy", max_new_tokens=80)
    assert get_token_lists(decoded) == [[1, 2, 3, 4, 0] * 16, [3, 4, 0, 1, 2] * 16]
    jax.effects_barrier()
    assert 0 < len(model.pass_lengths) < 20


def test_prompt_lookup_backs_off_on_random_text():
    model = RecordingBigramModel(np.zeros((4, 4)))
    run_decoder(model, [[0]], "sample(draft_tokens=7)", max_new_tokens=300)
    jax.effects_barrier()
    assert 0 < model.pass_lengths.count(8) < 15  # Although almost every bigram has a match.


def test_identical_draft_model_is_always_accepted_because_it_shares_the_keys():
    model = RecordingBigramModel(make_random_table(0, 9)[0])
    run_decoder(model, [[0]], nlg.top_p(0.9) + nlg.sample(drafter=model), max_new_tokens=41)
    jax.effects_barrier()
    assert model.pass_lengths == [4] * 11


@pytest.mark.slow
def test_generate_loads_a_draft_model_by_name_and_preserves_the_samples(lm):
    def generate(decoder):
        results = lm.generate(["ab", "c"], decoder, max_new_tokens=6, num_samples=3)
        return [(result.id, result.sample, result.tokens) for result in results]

    assert generate(nlg.sample(drafter=lm.name)) == generate("sample")


@pytest.mark.parametrize(
    ("model_name", "drafter_name", "draft_tokens", "num_samples", "message"),
    [
        ("lstm", None, 2, 1, "requires KV cache rollback"),
        ("gpt2", "lstm", None, 1, "requires KV cache rollback"),
        ("gpt2", "bart", None, 1, "different source formats"),
        ("gpt2", "gpt2", 0, 1, "from 1 to 64"),
        ("gpt2", None, 2, 2, "one batch row per sample"),
    ],
)
def test_unsupported_configuration_raises(
    model_name, drafter_name, draft_tokens, num_samples, message
):
    model = model_fixtures.get_model(model_name)
    drafter = drafter_name and model_fixtures.get_model(drafter_name)
    for search_class in [nlg.sample] if num_samples > 1 else [nlg.sample, nlg.greedy]:
        with pytest.raises(nlg.InputError, match=message):
            decoder = search_class(draft_tokens=draft_tokens, drafter=drafter)
            run_decoder(model, [[1]], decoder, max_new_tokens=2, num_samples=num_samples)


def select_second_best(scores):
    return jax.lax.top_k(scores, 2)[1][..., 1]


def make_second_best_model():
    """The most probable next token is the same token, and the second is token + 1."""
    return RecordingBigramModel(2 * np.eye(4) + np.roll(np.eye(4), 1, axis=1))


class PickSecondBest(nlg.greedy, abstract=True):
    def pick(self, context, scores, steps):
        return select_second_best(scores)


class ChooseSecondBest(nlg.greedy, abstract=True):
    def choose(self, context, carry, scores, steps):
        tokens = select_second_best(scores)
        return tokens, context.model.step(carry, tokens)


def test_speculative_decoding_calls_an_overridden_pick():
    model = make_second_best_model()
    decoded = run_decoder(model, [[0]], PickSecondBest(draft_tokens=2), max_new_tokens=12)
    assert get_token_lists(decoded) == [[1, 2, 3, 0] * 3]
    jax.effects_barrier()
    assert 3 in model.pass_lengths


def test_overridden_choose_disables_default_speculation():
    decoded = run_decoder(make_second_best_model(), [[0]], ChooseSecondBest(), max_new_tokens=3)
    assert get_token_lists(decoded) == [[1, 2, 3]]


@pytest.mark.parametrize("method_name", ["choose", "init", "advance", "finish"])
def test_explicit_speculation_raises_if_it_would_bypass_an_override(method_name):
    parent = type("Parent", (nlg.greedy,), {method_name: lambda *_: None}, abstract=True)
    child = type("Child", (parent,), {}, abstract=True)
    with pytest.raises(nlg.InputError, match=rf"overrides {method_name}\(\)"):
        run_decoder(make_second_best_model(), [[0]], child(draft_tokens=2), max_new_tokens=3)
