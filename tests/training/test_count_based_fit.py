"""Fitting the Kneser-Ney and template models with `nlg.train`."""

import collections
from pathlib import Path

import numpy as np
import pytest

import nlg_jax as nlg
from tests import reference_gpt2
from tests.models.test_markov import compute_reference_kneser_ney
from tests.reference_gpt2 import END_TOKEN


@pytest.fixture(scope="module")
def pairs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "e2e.csv"
    path.write_text('mr,ref\n"name[Oak], near[Ash]",Oak is near Ash.\n')
    return str(path)


@pytest.fixture(scope="module")
def documents(corpus_file):
    """The token ids of the corpus under the byte tokenizer."""
    return [[END_TOKEN, *line, END_TOKEN] for line in Path(corpus_file).read_bytes().splitlines()]


@pytest.fixture(scope="module")
def trigram_config(corpus_file, gpt2_directory):
    data = nlg.DataConfig(train=corpus_file, validation=corpus_file)
    return nlg.TrainConfig(architecture="kneser_ney(order=3)", tokenizer=gpt2_directory, data=data)


@pytest.fixture(scope="module")
def trigram_run(trigram_config, tmp_path_factory):
    """The workdir of the fitted model, and the result of `nlg.train`."""
    workdir = tmp_path_factory.mktemp("trigram")
    return workdir, nlg.train(trigram_config, workdir)


def compute_reference_log_probs(documents, history):
    """Returns the trigram model's log-probabilities [V] of the token after `history`."""
    return np.log(compute_reference_kneser_ney(documents, list(history), 3, 0.75, 257))


def test_validation_perplexity_matches_the_reference(trigram_run, documents):
    targets_by_history = collections.defaultdict(list)
    for document in documents:
        for index in range(1, len(document)):
            targets_by_history[tuple(document[max(0, index - 2) : index])].append(document[index])
    log_probs = [
        compute_reference_log_probs(documents, history)[targets]
        for history, targets in targets_by_history.items()
    ]
    expected = np.exp(-np.concatenate(log_probs).mean())
    _, progress = trigram_run
    assert progress.validation["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_training_again_returns_the_stored_progress(trigram_config, trigram_run):
    workdir, progress = trigram_run
    assert nlg.train(trigram_config, workdir) == progress


def test_loading_in_bfloat16_does_not_round_the_counts(trigram_run, documents):
    workdir, _ = trigram_run
    scores = nlg.load(workdir, dtype="bfloat16").score([tokens[1:] for tokens in documents[:4]])
    expected = compute_reference_log_probs(documents, documents[3][3:5])[documents[3][5]]
    assert scores[3].log_prob[4] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_fitted_model_is_an_amateur_for_contrastive_decoding(trigram_run, documents, lm):
    workdir, _ = trigram_run
    decoder = f'contrastive_decoding("{workdir}", beams=1, alpha=0, amateur_temperature=1)'
    [result] = lm.generate("the c", decoder, max_new_tokens=1, end_tokens=[])
    _, expert_logits = reference_gpt2.forward(reference_gpt2.create_weights(), list(b"the c"))
    expert_log_probs = reference_gpt2.log_softmax(expert_logits[-1])
    scores = expert_log_probs - compute_reference_log_probs(documents, b"c")
    assert result.tokens == [scores.argmax()]
    assert result.score == pytest.approx(scores.max(), abs=1e-3)


def test_operations_that_need_a_neural_model_are_rejected(trigram_config, trigram_run, tmp_path):
    workdir, _ = trigram_run
    with pytest.raises(nlg.InputError, match="transformers has no kneser_ney"):
        nlg.export(workdir, tmp_path / "exported")
    with pytest.raises(nlg.InputError, match="no weights to fine-tune"):
        nlg.train(nlg.TrainConfig(model=workdir, data=trigram_config.data), tmp_path / "tuned")
    with pytest.raises(nlg.InputError, match="no memory"):
        nlg.load(f"{workdir}@memory=8")
    with pytest.raises(nlg.InputError, match="no hidden states"):
        nlg.load(workdir).hidden_states("the")


def test_templates_are_induced_saved_and_filled(tmp_path, pairs_file):
    data = nlg.DataConfig(train=pairs_file, task="e2e", delexicalise="*")
    nlg.train(nlg.TrainConfig(architecture="template", data=data), tmp_path)
    lm = nlg.load(tmp_path)
    prompts = ["name[Zoë], near[Yew]", "name[Fir], near[Elm], food[Thai]"]
    texts = [result.text for result in lm.generate(prompts, "beam(2)")]
    assert texts == ["Zoë is near Yew.", "Fir is near Elm. Food: Thai."]
    matching, mismatching = lm.score([texts[0]] * 2, prompts=[prompts[0], "name[Zoë]"])
    assert matching.log_prob.sum() == 0
    assert mismatching.log_prob.sum() == -np.inf
    nlg.check_model(lm.model)
    with pytest.raises(nlg.InputError, match="whole input"):
        nlg.load(tmp_path, max_source_length=2)


@pytest.mark.parametrize(
    ("architecture", "changes", "data_changes", "message"),
    [
        ("kneser_ney", {"objective": "likelihood + unlikelihood"}, {}, "does not use objective"),
        ("kneser_ney", {"steps": 5, "learning_rate": 0.1}, {}, "use steps, learning_rate"),
        ("kneser_ney", {"max_length": 64}, {"shuffle": False}, "max_length, data.shuffle"),
        ("kneser_ney(table_sizes=((1, 1, 1),))", {}, {}, "table_sizes is computed from the data"),
        ("kneser_ney(discount=1.5)", {}, {}, "at most 1"),
        ("kneser_ney(order=32)", {}, {}, "longest document"),
        ("kneser_ney", {}, {"task": "e2e"}, "is a language model"),
        ("template", {}, {}, "Set data.task"),
        ("template", {}, {"task": "e2e"}, "data.delexicalise"),
        ("template", {}, {"task": "e2e", "delexicalise": "*", "validation": "x.csv"}, "perplexity"),
        ("feed_forward(hidden=0, direct=False)", {}, {}, "while hidden is 0"),
        ("transformer_xl(segment=128)", {}, {}, "Raise max_length"),
    ],
)
def test_invalid_baseline_config_is_rejected(
    tmp_path, corpus_file, pairs_file, architecture, changes, data_changes, message
):
    train_file = pairs_file if "task" in data_changes else corpus_file
    data = nlg.DataConfig(train=train_file, **data_changes)
    with pytest.raises(nlg.InputError, match=message):
        nlg.train(nlg.TrainConfig(architecture=architecture, data=data, **changes), tmp_path)
