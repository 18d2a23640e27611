"""Trains a pointer-generator on an E2E-style CSV file, and generates text with it."""

import csv
import dataclasses
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.training.initialization import create_model_metadata
from tests.training import runs

WORDS = ["Mill", "Oak", "Star", "Fox", "Lamp", "Bell", "Gate", "Swan", "Rose", "Kite", "Wren"]
# The names in these examples are out of vocabulary.
SOURCES = ["name[Zoë Ångström], eatType[pub]", "name[Čapek Işık], eatType[restaurant]"]
TARGETS = ["Zoë Ångström is a pub.", "Čapek Işık is a restaurant."]
RESUME_STEP = 70


def write_e2e_file(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("mr", "ref"), *rows])
    return str(path)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    rows = sorted(
        (f"name[{first} {second}], eatType[{kind}]", f"{first} {second} is a {kind}.")
        for first, second in itertools.permutations(WORDS, 2)
        for kind in ("pub", "restaurant")
    )
    rows.append(("name[Mill]", ""))
    path = write_e2e_file(tmp_path_factory.mktemp("data") / "train.csv", rows)
    return nlg.TrainConfig(
        architecture="seq2seq(features=16, copy=True, coverage=True, unknown_rate=0.3)",
        vocabulary=nlg.VocabularyConfig(kind="word", size=50, lossless=False),
        data=nlg.DataConfig(train=path, validation=path, task="e2e"),
        objective="likelihood + coverage(weight=0.1)",
        steps=120,
        batch_size=16,
        optimiser="muon",
        learning_rate=0.03,
        checkpoint_every=RESUME_STEP,
    )


@pytest.fixture(scope="module")
def workdir(config, tmp_path_factory):
    """A finished run, which has been moved since it was trained."""
    directory = tmp_path_factory.mktemp("runs")
    nlg.train(config, directory / "original")
    return (directory / "original").rename(directory / "moved")


@pytest.fixture(scope="module")
def trained_lm(workdir):
    return nlg.load(workdir)


def test_model_fits_the_training_data(workdir):
    assert runs.read_log(workdir, "validation")[-1]["perplexity"] < 1.2


def test_model_copies_unseen_names_and_traces_its_attention(trained_lm):
    results = trained_lm.generate(SOURCES, "beam(2)", max_new_tokens=10, trace=True)
    assert [result.text for result in results] == TARGETS
    trace = results[0].trace
    assert trace.source == [" _name", " Zoë", " Ångström", " _eatType", " pub", ""]
    assert trace.attention[:2].argmax(axis=1).tolist() == [1, 2]
    assert trace.p_gen[:2].max() < 0.5 < trace.p_gen[2:4].min()
    np.testing.assert_allclose(trace.coverage.sum(axis=1), range(7), atol=1e-5)

    # Both names have the same copy ids, but metrics count them as different tokens.
    assert results[0].tokens[:2] == results[1].tokens[:2]
    assert nlg.evaluate(results, ["unique_tokens"])["unique_tokens"].value == 9
    assert nlg.evaluate(TARGETS, ["unique_tokens"], model=trained_lm)["unique_tokens"].value == 9

    scores = trained_lm.score(TARGETS, prompts=SOURCES)
    assert scores[0].tokens.tolist() == results[0].tokens[:-1]
    np.testing.assert_allclose(scores[0].log_prob, trace.model.log_prob[:-1], atol=1e-4)
    source_tokens = trained_lm.encode_sources(SOURCES).tokens
    np.testing.assert_array_equal(source_tokens[0, 1:3], results[0].tokens[:2])


@pytest.mark.slow
def test_resumed_muon_run_is_identical_and_reports_skipped_pairs(config, workdir, tmp_path, capsys):
    runs.assert_resumes_exactly(config, workdir, RESUME_STEP, tmp_path / "resumed")
    assert "in 220 pairs, 1 empty ones skipped" in capsys.readouterr().err


@pytest.mark.slow
def test_generate_command_reads_a_task_and_groups_its_references(workdir, tmp_path):
    path = write_e2e_file(tmp_path / "test.csv", zip(SOURCES * 2, "abcd", strict=True))
    command = [sys.executable, "-m", "nlg_jax", "generate", f"--model={workdir}", f"--input={path}"]
    command += ["--task=e2e", "--decoder=beam(2)", "--max_new_tokens=10", "--trace"]
    rows = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    assert [row["text"] for row in rows] == TARGETS
    assert [row["references"] for row in rows] == [["a", "c"], ["b", "d"]]
    assert np.shape(rows[0]["trace"]["coverage"]) == (7, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda lm: lm.generate(["name[A]", " "], ids=["a", "b"]),
            "Prompt 'b': The source is empty",
        ),
        (lambda lm: lm.generate(["name[A"]), "Prompt 0: "),
        (lambda lm: lm.generate([[3, 4]]), "takes a string"),
        (lambda lm: lm.generate(SOURCES, end_tokens=["."]), "Pass end_tokens as token ids"),
        (lambda lm: lm.score(TARGETS), "needs a source"),
        (lambda lm: lm.hidden_states(TARGETS), "needs a source"),
    ],
)
def test_invalid_input_to_the_trained_model_is_rejected(trained_lm, call, message):
    with pytest.raises(nlg.InputError, match=message):
        call(trained_lm)


def test_architecture_must_match_the_kind_of_data(config, tmp_path):
    with pytest.raises(nlg.InputError, match="lstm is a language model"):
        nlg.train(dataclasses.replace(config, architecture="lstm"), tmp_path)
    documents = nlg.DataConfig(train=config.data.train, field="ref")
    with pytest.raises(nlg.InputError, match=r"set data\.task"):
        nlg.train(dataclasses.replace(config, data=documents), tmp_path)


def test_fine_tuning_inherits_the_word_level_preprocessing(config, workdir, trained_lm):
    fine_tuning_config = nlg.TrainConfig(model=str(workdir), data=config.data)
    metadata = create_model_metadata(fine_tuning_config, nlg.likelihood())
    assert metadata.preprocessing == trained_lm.processor.preprocessing


def test_fine_tuning_a_delexicalized_model_requires_delexicalization(config, workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    config_file = copy / "model" / "config.json"
    config_file.write_text(
        config_file.read_text().replace('"delexicalise": []', '"delexicalise": ["name"]')
    )
    with pytest.raises(nlg.InputError, match=r"Set data\.delexicalise, which was 'name'"):
        create_model_metadata(nlg.TrainConfig(model=str(copy), data=config.data), nlg.likelihood())
