"""Training with `masked_lm` and `denoising`, and adding a copy head to a pretrained model."""

import json

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.models.params import get_params
from nlg_jax.training.data_loader import DataLoader
from nlg_jax.training.initialization import create_model_metadata
from nlg_jax.training.vocab_metadata import build_vocab_metadata
from tests import model_fixtures
from tests.checkpoint_fixtures import END, MASK, START, write_checkpoint
from tests.training import runs


@pytest.fixture(scope="module")
def bart_directory(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("bart"), "bart", decoder_layers=1))


def assert_perplexity_decreases(workdir, corpus_file, **changes):
    """Trains for 40 steps, and returns the last validation metrics."""
    data = nlg.DataConfig(train=corpus_file, validation=corpus_file)
    nlg.train(runs.make_config(data=data, steps=40, validate_every=10, **changes), workdir)
    first, *_, last = runs.read_log(workdir, "validation")
    assert last["perplexity"] < 0.8 * first["perplexity"]
    assert last["tokens"] == first["tokens"]  # Each validation uses the same noise.
    return last


def test_masked_lm_trains_bert_from_scratch_with_a_new_mask_token(tmp_path, corpus_file):
    metrics = assert_perplexity_decreases(
        tmp_path,
        corpus_file,
        architecture=model_fixtures.BERT_SPEC,
        objective="masked_lm(0.4) + contrastive",
    )
    assert "rep_128" not in metrics
    assert metrics["accuracy"] < 90  # It would be near 100 if validation did not mask the inputs.
    lm = nlg.load(tmp_path)
    assert lm.model.mask_token == lm.tokenizer.vocab_size == lm.model.vocab_size - 1


@pytest.mark.slow
def test_denoising_fine_tunes_bart(tmp_path, corpus_file, bart_directory):
    assert_perplexity_decreases(
        tmp_path, corpus_file, model=bart_directory, objective="denoising + coverage"
    )
    assert nlg.load(tmp_path).processor is not None


def test_long_documents_are_split_into_texts_without_losing_tokens(tmp_path, bart_directory):
    path = tmp_path / "train.txt"
    path.write_text("Abc de. Fg\nhi\n")
    config = runs.make_config(str(path), model=bart_directory, objective="denoising", max_length=6)
    metadata = create_model_metadata(config, nlg.denoising())
    [batch] = DataLoader(str(path), config, metadata, tmp_path).iterate_validation(5)
    rows = zip(batch.source.tokens, batch.source.mask, strict=True)
    sources = [tokens[mask].tolist() for tokens, mask in rows if mask.any()]
    assert sorted(sources) == [[START, *text, END] for text in (b"Abc ", b"Fg", b"de. ", b"hi")]
    assert batch.targets[batch.mask].tolist() == [token for row in sources for token in row]
    assert batch.inputs[0, :2].tolist() == [END, START]


def test_vocab_metadata_finds_word_starts_and_sentence_ends(bart_directory):
    config = runs.make_config(model=bart_directory)
    vocab = build_vocab_metadata(create_model_metadata(config, nlg.denoising()))
    assert vocab.mask_token == MASK
    assert vocab.is_text.sum() == 256
    assert vocab.starts_word[list(b" a")].tolist() == [True, False]
    assert vocab.ends_sentence[list(b".a")].tolist() == [True, False]
    # The first byte of a character starts a word only in a script without spaces.
    assert vocab.starts_word[list("中あé".encode())].tolist() == [1, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.slow
def test_copy_head_is_added_to_the_pretrained_params(tmp_path):
    path = tmp_path / "train.json"
    path.write_text(json.dumps([{"source": text, "target": text} for text in ("ab", "cd")]))
    data = nlg.DataConfig(train=path, task="summarisation")
    t5_directory = write_checkpoint(tmp_path / "t5", "t5", num_layers=1)
    workdir = tmp_path / "run"
    nlg.train(
        runs.make_config(
            data=data, model=t5_directory, copy_head=True, steps=1, learning_rate=1e-6
        ),
        workdir,
    )
    lm = nlg.load(workdir)
    params = get_params(lm.model)
    for name, pretrained_param in get_params(nlg.load(t5_directory).model).items():
        np.testing.assert_allclose(params[name], pretrained_param, atol=1e-5)
    [result] = lm.generate("ab", max_new_tokens=2, trace=True)
    assert result.trace.source == ["a", "b", ""]
    np.testing.assert_allclose(result.trace.p_gen, 1 / (1 + np.exp(-3)), atol=1e-3)
    with pytest.raises(nlg.InputError, match="has a copy head"):
        nlg.export(workdir, tmp_path / "exported")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "attends to the tokens that likelihood predicts"),
        ("bert", {"objective": "mix(masked_lm, contrastive)"}, "Every training step of bert needs"),
        ("bert", {"objective": "denoising"}, "needs an encoder and a decoder"),
        ("bart", {"objective": "mix(denoising, likelihood)"}, "Use denoising in every step"),
        ("llama", {"objective": "masked_lm"}, "needs BERT or RoBERTa"),
        ("llama", {"copy_head": True}, "cannot be added to llama"),
    ],
)
def test_config_that_the_model_does_not_support_is_rejected(
    tmp_path, corpus_file, family, changes, message
):
    model_directory = write_checkpoint(tmp_path / "model", family)
    with pytest.raises(nlg.InputError, match=message):
        nlg.train(runs.make_config(corpus_file, model=model_directory, **changes), tmp_path / "run")
