"""Marian's tokenizer, generation settings and sharding. `tests/parity` checks its logits."""

import numpy as np
import pytest
import sentencepiece

import nlg_jax as nlg
from nlg_jax.text.huggingface.marian import MarianTokenizer
from tests import marian_fixtures
from tests.marian_fixtures import END, GERMAN, PAD, UNKNOWN
from tests.training import runs
from tests.vocabularies import update_json

SOURCES = [">>de<< the cat sat on the mat", ">>fr<< a tune"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return marian_fixtures.write_checkpoint(tmp_path_factory.mktemp("marian"))


def test_sources_and_targets_use_separate_sentencepiece_models(directory):
    def segment_text(file_name):
        model = sentencepiece.SentencePieceProcessor(model_file=str(directory / file_name))
        return model.encode(text, out_type=str)

    text = "the Katze sat"
    lm = nlg.load(directory)
    tokenizer = lm.tokenizer
    [source] = lm.read_inputs([f">>de<< {text}"])
    language_token, *source_tokens, end_token = source.features[:, 0].tolist()
    target_tokens = source.encode_target(text)
    assert (language_token, end_token) == (GERMAN, END)
    assert [*map(tokenizer.id_to_token, source_tokens)] == segment_text("source.spm")
    assert [*map(tokenizer.id_to_token, target_tokens)] == segment_text("target.spm")
    assert source_tokens != target_tokens
    assert source.decode_target(target_tokens) == (text, 0)
    assert tokenizer.encode_source("the;")[-1] == UNKNOWN
    with pytest.raises(nlg.InputError, match=r"language code '>>deu<<'.*>>de<<, >>fr<<"):
        lm.generate(">>deu<< the cat")


def test_padding_token_is_never_generated(directory):
    lm = nlg.load(directory)
    [scores] = lm.score([[PAD]], prompts=SOURCES[:1])
    assert scores.log_prob[0] > -0.01
    # With top_k(1), nothing would remain if the ban came after the truncation.
    for result in lm.generate(SOURCES, "top_k(1)", max_new_tokens=5):
        assert PAD not in result.tokens
        assert result.tokens[-1] == END


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"share_encoder_decoder_embeddings": False}, "sets share_encoder_decoder"),
        ("config.json", {"decoder_vocab_size": 50}, "decoder_vocab_size=50 must equal"),
        ("generation_config.json", {"bad_words_ids": [[999]]}, "from 0 to 100.*bad_words_ids"),
        ("generation_config.json", {"bad_words_ids": [5]}, "must be a list of lists"),
        ("generation_config.json", {"bad_words_ids": [[PAD], [5, 6]]}, r"sets bad.*\[\[5, 6\]\]"),
        ("tokenizer_config.json", {"separate_vocabs": True}, "sets separate_vocabs"),
        ("tokenizer_config.json", {"unk_token": "[UNK]"}, r"no unknown token \[UNK\]"),
        ("vocab.json", {"a": "b"}, "must map each token to an integer"),
    ],
)
def test_unsupported_setting_raises(tmp_path, file_name, changes, message):
    update_json(marian_fixtures.write_checkpoint(tmp_path) / file_name, **changes)
    with pytest.raises(nlg.InputError, match=message):
        nlg.load(tmp_path).generate("the cat", "checkpoint")


def test_missing_or_corrupt_sentencepiece_model_raises(tmp_path):
    path = marian_fixtures.write_tokenizer(tmp_path) / "target.spm"
    for content in (b"", path.read_bytes()[:-20]):
        path.write_bytes(content)
        with pytest.raises(nlg.InputError, match=r"target\.spm is not a SentencePiece model"):
            MarianTokenizer(tmp_path)
    path.unlink()
    with pytest.raises(nlg.InputError, match=r"has no target\.spm"):
        MarianTokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.multi_device
def test_tensor_parallel_generation_matches_one_shard(directory):
    sharded_lm = nlg.load(directory, shards=2)
    weight = sharded_lm.model.encoder.blocks[0].feed_forward.expand.weight[...]
    assert weight.addressable_shards[0].data.size == weight.size / 2
    actual = sharded_lm.generate(SOURCES, "checkpoint")
    expected = nlg.load(directory).generate(SOURCES, "checkpoint")
    assert [result.tokens for result in actual] == [result.tokens for result in expected]


@pytest.mark.slow
def test_fine_tuned_model_is_exported_with_its_tokenizer_and_settings(directory, tmp_path):
    targets = marian_fixtures.TARGET_CORPUS[:2]
    (tmp_path / "a.en").write_text("\n".join(SOURCES * 2))
    (tmp_path / "a.de").write_text("\n".join(targets * 2), encoding="utf-8")
    data = nlg.DataConfig(train=f"{tmp_path / 'a.en'},{tmp_path / 'a.de'}", task="parallel")
    config = runs.make_config(data=data, model=str(directory), max_length=40, dropout=0.0)
    nlg.train(config, tmp_path / "run")
    nlg.export(tmp_path / "run", tmp_path / "exported")

    original, trained, exported = map(
        nlg.load, (directory, tmp_path / "run", tmp_path / "exported")
    )
    log_probs = [
        np.array([scores.log_prob.sum() for scores in lm.score(targets, prompts=SOURCES)])
        for lm in (original, trained, exported)
    ]
    assert (log_probs[1] > log_probs[0] + 1).all()
    np.testing.assert_array_equal(log_probs[2], log_probs[1])
    assert exported.tokenizer.fingerprint == original.tokenizer.fingerprint
    assert exported.model.forced_tokens == nlg.ForcedTokens(last=END, suppressed=(PAD,))
    assert exported.generation_config == original.generation_config
