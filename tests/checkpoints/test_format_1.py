"""Migration tests: workdirs that release 0.1.0 wrote, with the results that it computed.

`format_1/architectures.tar.xz` has one workdir for each kind of model, their training data, and
`expected.json`. That file gives each run's config, its output for one prompt at step 2, and its
losses after resuming to step 4. The loss of step 4 depends on the restored optimizer state.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import nlg_jax as nlg
from tests.training import runs

FIXTURES = Path(__file__).with_name("format_1")
CONFIGS = {
    "from_scratch": {
        "architecture": "lstm(features=4, layers=1)",
        "vocabulary": nlg.VocabularyConfig(size=24, lossless=False),
    },
    # Its tokenizer_config.json sets add_prefix_space, which the run was trained without.
    "fine_tuned": {"model": "base"},
}
COUNT_BASED_RUNS = ["kneser_ney", "template"]
NEURAL_RUNS = [
    "gpt2_muon",
    "llama",
    "mistral",  # With Adafactor.
    "qwen2",
    "bert",
    "roberta",
    "bart",
    "mbart",
    "lstm_gumbel_gan",
    "lstm_policy_gradient",
    "transformer_xl",
    "feed_forward",
    "seq2seq_lstm_copy",
    "seq2seq_gru_spelling",
    "seq2seq_rnn",
    "seq2seq_convolutional",
    "seq2seq_transformer",
    "pretrained_t5_copy_head",
]


def mark_slow(names, *, fast):
    return [name if name in fast else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(FIXTURES / "architectures.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def expected_results(archive_directory):
    return json.loads((archive_directory / "expected.json").read_text())


@pytest.mark.parametrize(
    "name", mark_slow(COUNT_BASED_RUNS + NEURAL_RUNS, fast=["template", "seq2seq_lstm_copy"])
)
def test_released_workdir_generates_the_same_tokens(archive_directory, expected_results, name):
    expected = expected_results[name]
    lm = nlg.load(archive_directory / name)
    [result] = lm.generate(
        [expected["prompt"]], expected["decoder"], max_new_tokens=expected["max_new_tokens"], seed=0
    )
    assert result.tokens == expected["tokens"]
    assert result.text == expected["text"]
    # Gibbs sampling gives NaN, which compares equal here.
    np.testing.assert_allclose(result.log_prob, expected["log_prob"], atol=1e-4)


@pytest.mark.parametrize("name", mark_slow(NEURAL_RUNS, fast=["feed_forward"]))
def test_released_workdir_resumes_to_the_same_losses(
    archive_directory, expected_results, tmp_path, monkeypatch, name
):
    expected = expected_results[name]
    options = expected["config"] | {"steps": 4}
    options["data"] = nlg.DataConfig(**options["data"])
    options["vocabulary"] = nlg.VocabularyConfig(**options.get("vocabulary", {}))
    workdir = shutil.copytree(archive_directory / name, tmp_path / "run")
    monkeypatch.chdir(archive_directory)  # The data paths are relative.
    nlg.train(nlg.TrainConfig(**options), workdir)
    losses = [row["loss"] for row in runs.read_log(workdir)]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_released_workdir_scores_and_resumes_with_checksums(tmp_path, name):
    expected = json.loads((FIXTURES / "expected.json").read_text())[name]
    workdir = shutil.copytree(FIXTURES / name, tmp_path / "run")
    lm = nlg.load(workdir)
    assert lm.encode("the cat") == expected["token_ids"]
    assert lm.score(["the cat"])[0].log_prob.sum() == pytest.approx(expected["log_prob"], abs=1e-4)

    corpus = runs.write_corpus(tmp_path / "a.txt")
    nlg.train(runs.make_config(corpus, steps=4, **CONFIGS[name]), workdir)
    losses = [row["loss"] for row in runs.read_log(workdir)]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
    assert (workdir / "checkpoints" / "4" / "checksums.json").is_file()


def test_export_preserves_the_token_ids_used_in_training(tmp_path):
    nlg.export(FIXTURES / "fine_tuned", tmp_path / "exported")
    assert nlg.load(tmp_path / "exported").encode("the cat") == list(b"the cat")


def test_truncated_checkpoint_without_manifest_raises(tmp_path):
    workdir = shutil.copytree(FIXTURES / "from_scratch", tmp_path / "run")
    for path in workdir.glob("checkpoints/2/model/**/d/*"):
        path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(nlg.InputError, match=r"step 2 is damaged.*no intact earlier step"):
        nlg.load(workdir)
