"""Metrics that run a language model, and the choice between token ids and re-encoded text."""

import itertools
import math
import string

import numpy as np
import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Generation, TokenScores
from nlg_jax.metrics import evaluate, hidden_states
from tests import reference_gpt2

STATES = np.random.default_rng(0).normal(0.5, size=(128, 5))
STATES[ord("0")] = 0


class FakeScorer:
    """A character-level model that records its calls.

    The log-probability of "a" is -4, and that of any other character is -2. The prompt "hint"
    halves both.
    """

    def __init__(self, name="fake"):
        self.name = name
        self.vocabulary_fingerprint = name.removeprefix("tuned ")
        self.scored_batches = []
        self.hidden_state_batch_sizes = []

    def encode(self, text):
        return [ord(character) for character in text]

    encode_keeping_unknown = encode

    def decode_tokens(self, tokens):
        return "".join(map(chr, tokens))

    def score(self, texts, *, prompts=None):
        if texts:
            self.scored_batches.append(texts)
        scores = []
        for text, prompt in zip(texts, prompts or [""] * len(texts), strict=True):
            ids = np.array(self.encode(text) if isinstance(text, str) else text)
            log_prob = np.where(ids == ord("a"), -4.0, -2.0) / (2 if prompt == "hint" else 1)
            scores.append(TokenScores(ids, log_prob, np.zeros(len(ids)), np.ones(len(ids))))
        return scores

    def hidden_states(self, texts, progress):
        if texts:
            self.hidden_state_batch_sizes.append(len(texts))
        return [STATES[text] for text in texts]


@pytest.fixture
def loaded_models(monkeypatch):
    """Replaces `load` with a fake, and returns the list of the models that it creates."""
    models = []

    def load(name, dtype):
        models.append(FakeScorer(name))
        return models[-1]

    monkeypatch.setattr("nlg_jax.generation.text_model.load", load)
    return models


def test_likelihood_metrics_pool_tokens_and_share_forward_passes():
    model = FakeScorer()
    rows = [{"prompt": "hint", "text": text} for text in ("a", "", "bcd")]
    rows = [row | {"tokens": model.encode(row["text"])} for row in rows]
    specs = ["perplexity", "generation_perplexity", "likelihood_coherence"]
    scores = evaluate(rows, specs, model=model)
    expected = [math.exp(2.5), math.exp(1.25), -1.5]
    assert [score.value for score in scores.values()] == pytest.approx(expected)
    assert len(model.scored_batches) == 2  # With the prompts and without.
    assert scores["perplexity"].signature == (
        "scorer=fake, unit=tokens, tokens=given, too_short=1, scale=perplexity, texts=3"
    )


@pytest.mark.parametrize("spec", ["perplexity", "likelihood_coherence", "isotropy"])
def test_corpus_of_empty_texts_gives_nan(spec):
    assert math.isnan(evaluate([{"prompt": "p", "text": ""}], spec, model=FakeScorer())[spec].value)


def test_scorer_with_different_vocabulary_receives_text(loaded_models):
    rows = [Generation(0, "p", "bc", [97, 98, 0], "end_token", -1.0)]
    specs = ["perplexity", 'perplexity(scorer="other")', 'likelihood_coherence(scorer="other")']
    scores = evaluate(rows, [*specs, 'isotropy(scorer="generator")'], model="generator")
    generator, scorer = loaded_models
    assert (generator.scored_batches, scorer.scored_batches) == ([[[97, 98]]], [["bc"], ["bc"]])
    assert scores["perplexity"].value == pytest.approx(math.exp(3))
    assert "scorer=other, unit=tokens, tokens=encoded" in scores[specs[1]].signature


@pytest.mark.parametrize("scorer", ["generator", "tuned generator"])
def test_scorer_with_same_vocabulary_receives_ids_and_chat_prompt(loaded_models, scorer):
    row = {"prompt": "p", "chat_prompt": "hint", "text": "bc", "tokens": [97, 98]}
    specs = ["generation_perplexity", f'generation_perplexity(scorer="{scorer}")']
    default_score, named_score = evaluate([row], specs, model="generator").values()
    assert default_score.value == pytest.approx(math.exp(1.5))
    assert named_score.value == pytest.approx(math.exp(1.5))


def test_named_scorer_receives_ids_that_decode_to_the_texts(lm):
    # The byte 0xC3 decodes to U+FFFD, which would encode as three other ids.
    tokens = [*b"caf", 0xC3, 0xC3]
    row = {"prompt": "A ", "text": "caf\ufffd\ufffd", "tokens": tokens}
    log_probs = reference_gpt2.log_softmax(
        reference_gpt2.forward(reference_gpt2.create_weights(), [*b"A ", *tokens])[1]
    )
    expected = np.exp(-log_probs[range(1, 6), tokens].mean())
    [score] = evaluate([row], f'generation_perplexity(scorer="{lm.name}")').values()
    assert score.value == pytest.approx(expected, rel=1e-4)
    assert "tokens=given" in score.signature
    for other_tokens in ([1, 2, 3], [9000]):
        [score] = evaluate(
            [row | {"tokens": other_tokens}], f'perplexity(scorer="{lm.name}")'
        ).values()
        assert "tokens=encoded" in score.signature


def test_stripped_leading_space_is_restored_before_scoring():
    model = FakeScorer()
    evaluate([{"prompt": "We saw", "text": "it"}], "generation_perplexity", model=model)
    assert model.scored_batches == [[" it"]]


def test_ids_of_another_vocabulary_or_string_tokens_are_not_used(loaded_models):
    evaluate([{"text": "bc", "tokens": [1, 2]}], 'perplexity(scorer="other")')
    evaluate([{"text": "bc", "tokens": ["b", "c"]}], "perplexity", model="generator")
    assert [model.scored_batches for model in loaded_models] == [[["bc"]], [["bc"]]]


def test_ids_from_a_different_model_raise():
    row = {"text": string.ascii_lowercase, "tokens": list(range(26))}
    with pytest.raises(InputError, match=r'do not belong to the model fake.*scorer="fake"'):
        evaluate([row], "perplexity", model=FakeScorer())


def test_model_tokenizer_is_used_only_if_a_row_lacks_tokens(loaded_models):
    score = evaluate([{"text": "abc", "tokens": [1]}], "length", model="generator")["length"]
    assert score.value == 1
    assert loaded_models == []
    mixed_rows = [{"text": "abc", "tokens": [1]}, {"text": "a b c"}]
    encoded = evaluate(mixed_rows, "length", model="generator")["length"]
    assert encoded.value == 4
    assert "unit=tokens, tokenizer=generator, tokens=encoded" in encoded.signature


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("perplexity", "perplexity needs a model"),
        ('generation_perplexity(scorer="m")', r"'prompt', and results\[0\] has none"),
        ("isotropy(max_length=1)", "at least 2"),
    ],
)
def test_invalid_input_raises_before_any_model_loads(loaded_models, spec, message):
    with pytest.raises(InputError, match=message):
        evaluate(["a"], ['perplexity(scorer="m")', spec])
    assert loaded_models == []


def test_isotropy_matches_naive_pairwise_cosines(monkeypatch):
    monkeypatch.setattr(hidden_states, "CHUNK_TOKENS", 9)
    texts = ["abcdefghij", "aa", "x", "", "b0c", "zyx", "qrst"]
    model = FakeScorer()
    cosines = [
        first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
        for text in texts
        for first, second in itertools.permutations(STATES[model.encode(text[:6])], 2)
    ]
    score = evaluate(texts, "isotropy(max_length=6)", model=model)["isotropy"]
    assert score.value == pytest.approx(1 - np.mean(cosines))
    assert model.hidden_state_batch_sizes == [2, 3]
    assert "too_short=2" in score.signature
