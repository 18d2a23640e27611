"""Metrics that run an encoder or a classifier, on tiny checkpoints with random weights."""

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.generation.batching import pack_sequences
from nlg_jax.metrics.corpus import Corpus
from nlg_jax.metrics.evaluation import check_metrics, compute_metrics, parse_metrics
from nlg_jax.metrics.mauve import compute_mauve_tally
from tests.checkpoint_fixtures import write_checkpoint


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return nlg.load(write_checkpoint(tmp_path_factory.mktemp("bert"), "bert"))


def load_classifier(directory, family, labels, **config):
    config["architectures"] = [f"{family.title()}ForSequenceClassification"]
    config["id2label"] = {str(index): label for index, label in enumerate(labels)}
    return nlg.load(write_checkpoint(directory, family, **config))


def compute_values(rows, spec_template, model):
    """Evaluates a spec in which "%s" is the name of the already loaded `model`."""
    corpus = Corpus(rows, scorers={model.name: model})
    metrics = parse_metrics(spec_template % model.name)
    check_metrics(metrics, corpus)
    return [score.value for score in compute_metrics(metrics, corpus).values()]


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def compute_mean_best_cosine(states, other_states):
    """Matches each token of `states`, except the special ones, with all of `other_states`."""
    return np.mean(
        [max(compute_cosine(state, other) for other in other_states) for state in states[1:-1]]
    )


def test_sequence_packing_is_complete_and_dense():
    lengths = np.random.default_rng(0).integers(0, 60, 200)
    rows = list(pack_sequences([[0] * length for length in lengths], 128))
    assert sorted(index for row in rows for index in row) == list(range(200))
    assert max(lengths[row].sum() for row in rows) <= 128
    assert len(rows) < 1.03 * lengths.sum() / 128 + 1


def test_packed_hidden_states_match_unpacked(bert):
    texts = ["abc", "", "x" * 62, "hello there"]
    packed_states = bert.hidden_states(texts, include_special_tokens=True)
    encode = jax.jit(lambda model, *inputs: model.encode(*inputs))
    for text, actual in zip(texts, packed_states, strict=True):
        tokens = np.array([bert.tokenizer.special_token_template.wrap(bert.encode(text))])
        [expected] = encode(bert.model, tokens, np.zeros_like(tokens), np.ones_like(tokens, bool))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_bertscore_matches_naive_implementation_and_scores_empty_text_as_zero(bert):
    text, reference = bert.hidden_states(["abc", "a cab"], layer=1, include_special_tokens=True)
    precision = compute_mean_best_cosine(text, reference)
    recall = compute_mean_best_cosine(reference, text)
    first_row_scores = np.array([precision, recall, 2 * precision * recall / (precision + recall)])
    rows = [
        {"text": " abc", "references": ["a cab"]},
        {"text": "", "references": ["a cab"]},  # Scores 0.
        {"text": "same", "references": ["other", "same"]},  # Scores 1.
    ]
    actual = compute_values(rows, 'bertscore(encoder="%s", layer=1)', bert)
    np.testing.assert_allclose(actual, 100 * (first_row_scores + 0 + 1) / 3, atol=1e-3)
    assert len(bert.model.blocks) == 2  # Selecting a layer does not truncate the model in place.


def test_bertscore_prepends_a_space_for_roberta(tmp_path):
    model = nlg.load(write_checkpoint(tmp_path, "roberta"))
    row = {"text": "abc", "references": ["a cab"]}
    for option, texts in [("", [" abc", " a cab"]), (", prefix_space=False", ["abc", "a cab"])]:
        text, reference = model.hidden_states(texts, layer=1, include_special_tokens=True)
        precision, _, _ = compute_values([row], f'bertscore(encoder="%s", layer=1{option})', model)
        assert precision == pytest.approx(100 * compute_mean_best_cosine(text, reference), abs=1e-3)
    blank_row = row | {"text": " "}
    assert compute_values([blank_row], 'bertscore(encoder="%s", layer=1)', model) == [0, 0, 0]


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_embedding_coherence_is_the_cosine_of_pooled_states(bert, pooling):
    embeddings = [
        states.mean(axis=0) if pooling == "mean" else states[0]
        for states in bert.hidden_states(["abc", "a cab"], include_special_tokens=True)
    ]
    rows = [{"prompt": "abc", "text": text} for text in ("a cab", " ")]
    [actual] = compute_values(rows, f'embedding_coherence(encoder="%s", pooling="{pooling}")', bert)
    assert actual == pytest.approx(compute_cosine(*embeddings) / 2, abs=1e-5)


def test_bleurt_puts_the_reference_first_and_takes_the_maximum(tmp_path):
    model = load_classifier(tmp_path, "bert", ["score"])
    expected = model.classify([("a", "text"), ("bb", "text")]).max()
    rows = [{"text": "text", "references": ["a", "bb"]}]
    assert compute_values(rows, 'bleurt("%s")', model) == [pytest.approx(expected)]
    with pytest.raises(nlg.InputError, match=r"results\[1\]: .* has 66 tokens"):
        compute_values([*rows, {"text": "x" * 62, "references": ["a"]}], 'bleurt("%s")', model)
    with pytest.raises(nlg.InputError, match="none is 'entailment'"):
        compute_values([{"text": "", "prompt": "name[A]"}], 'entailment(judge="%s")', model)


def test_classifier_is_the_mean_probability_of_its_label(tmp_path):
    model = load_classifier(tmp_path, "bert", ["bad", "good"])
    texts = ["text", "other"]
    rows = [{"prompt": "a", "text": text} for text in texts]
    pairs = [("a", text) for text in texts]
    for inputs, options in [(texts, ""), (pairs, ", with_prompt=True")]:
        bad_logits, good_logits = model.classify(inputs).T
        expected = np.mean(1 / (1 + np.exp(bad_logits - good_logits)))
        [actual] = compute_values(rows, f'classifier("%s", "good"{options})', model)
        assert actual == pytest.approx(expected)
    with pytest.raises(nlg.InputError, match="Choose from: bad, good"):
        compute_values(rows, 'classifier("%s")', model)


@pytest.mark.parametrize(
    ("family", "problem_type"),
    [
        ("bert", "multi_label_classification"),
        ("bert", "regression"),
        ("roberta", "multi_label_classification"),
        ("bart", "multi_label_classification"),
    ],
)
def test_classifier_activation_follows_problem_type(tmp_path, family, problem_type):
    model = load_classifier(tmp_path, family, ["rude", "spam", "threat"], problem_type=problem_type)
    logit = model.classify(["text"])[0, 1]
    expected = logit if problem_type == "regression" else 1 / (1 + np.exp(-logit))
    assert compute_values(["text"], 'classifier("%s", "spam")', model) == [pytest.approx(expected)]


class WordOverlapNli:
    """A fake NLI model: a premise entails a hypothesis if it contains all of its words."""

    name = "word_overlap"
    labels = ("NEUTRAL", "ENTAILMENT")

    def classify(self, pairs):
        words = [[set(text.replace(".", " ").split()) for text in pair] for pair in pairs]
        return np.array([[0.5, hypothesis <= premise] for premise, hypothesis in words])


def test_entailment_counts_omitted_facts_and_hallucinating_texts():
    model = WordOverlapNli()
    texts = ["Oak is a pub near Elm.", "Oak is a pub.", "Oak is a cheap pub near Elm.", ""]
    rows = [{"prompt": "name[Oak], eatType[pub], near[Elm]", "text": text} for text in texts]
    invented, omitted, faithful = compute_values(rows, 'entailment(judge="%s")', model)
    assert (invented, omitted, faithful) == (25, 100 * 3 / 8, 25)
    rows = [{"prompt": "Oak | cityServed | Elm", "text": "The city served of Oak is Elm."}]
    assert compute_values(rows, 'entailment(judge="%s", notation="triples")', model) == [0, 0, 100]
    assert compute_values(rows, 'entailment(judge="%s", notation="text")', model) == [100]


def test_mauve_decreases_as_the_distributions_diverge():
    human, generated = np.random.default_rng(0).normal(size=(2, 300, 8))
    scores = [float(compute_mauve_tally(generated + shift, human, 3)) for shift in (0, 0.5, 1, 50)]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] > 90
    assert float(compute_mauve_tally(human, human, 2)) == pytest.approx(100)
    # With disjoint clusters the curve is ((1 − λ)⁵, λ⁵), whose area is 1/252.
    assert scores[-1] == pytest.approx(100 / 252, rel=0.05)


def test_mauve_truncates_texts_and_references_equally_and_reports_seed_deviation(lm):
    texts = [f"{number:04}" * 10 for number in range(0, 2000, 50)]
    rows = [{"text": text, "references": [text + " and much more"]} for text in texts]
    spec = f'mauve(featuriser="{lm.name}")'
    score = nlg.evaluate(rows, spec, model=lm)["mauve"]
    assert score.value == pytest.approx(100)
    assert "length=40, seed_sd=0.00" in score.signature
    for text in ("", "0"):  # A prefix of most references, which must not be truncated to it.
        score = nlg.evaluate([row | {"text": text} for row in rows], spec, model=lm)["mauve"]
        assert score.value < 50
        assert "texts=40" in score.signature


@pytest.mark.parametrize(
    ("spec", "text", "message"),
    [
        ('bertscore(encoder="%s")', "a", "has no default layer"),
        ('bertscore(encoder="%s", layer=3)', "a", "layers 0 to 2"),
        ('bertscore(encoder="%s", layer=1)', "a" * 63, r"results\[0\]: .* at most 62 tokens"),
        ('bleurt("%s")', "a", "no classification head"),
        ('perplexity(scorer="%s")', "a", "gives a text no probability"),
        ('mauve(featuriser="%s")', "a", "at least two"),
    ],
)
def test_invalid_input_raises(bert, spec, text, message):
    with pytest.raises(nlg.InputError, match=message):
        compute_values([{"text": text, "references": ["a"]}], spec, bert)
