"""Round trips, storage and export of a trained SentencePiece tokenizer."""

import functools
import io
import random

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from nlg_jax.core.errors import InputError
from nlg_jax.text.sentencepiece import FILE_NAME, SentencePieceTokenizer
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary

KINDS = ["bpe", "unigram", "character", "word"]
EDGE_CASE_TEXTS = [
    "  a  b\n\tx²… 🙂 ",
    "\u2581a \u2581 b\u2581\u2581",
    "",
    " ",
    "\r\n\0\ufeff\ufffd\u2585\u00a0",
    "<0x41> <0x41>\n<0x0A>",
    "<s> <unk></s>",
    "<end of text><start\u2581of\u2581text> <unknown text>",
    "a" * 1000 + " " + "0" * 777,
]


def make_random_texts(seed, alphabet, count):
    """Uses a small alphabet, so that tokens overlap and segmentations have tied scores."""
    generator = random.Random(seed)
    return ["".join(generator.choices(alphabet, k=generator.randrange(80))) for _ in range(count)]


@functools.cache
def train_tokenizer(kind, lossless):
    texts = [*make_random_texts(0, "aaabbc000é.   ", 300), *["Hello world"] * 20]
    return train_vocabulary(texts, VocabularyConfig(kind, 400, lossless=lossless))


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return train_tokenizer(request.param, lossless=True)


@pytest.mark.parametrize("text", EDGE_CASE_TEXTS, ids=range(len(EDGE_CASE_TEXTS)))
def test_edge_case_text_round_trips_without_special_tokens(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    assert not {tokenizer.start_token, tokenizer.end_token, tokenizer.unknown_token} & set(tokens)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("ab0 \n\u2581<>x"))
def test_arbitrary_text_round_trips(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_decode_continuation_keeps_leading_space_and_split_character(tokenizer):
    assert (
        tokenizer.decode_continuation(tokenizer.encode("Hello"), tokenizer.encode(" world"))
        == " world"
    )
    tokens = tokenizer.encode("a🙂")
    assert len(tokens) == 5
    assert tokenizer.decode_continuation(tokens[:3], tokens[3:]) == "🙂"


def test_special_and_out_of_range_ids_decode_to_empty_text(tokenizer):
    textless_ids = [tokenizer.end_token, tokenizer.vocab_size, -1]
    tokens = np.array([tokenizer.start_token, *tokenizer.encode("ab"), *textless_ids], np.int32)
    assert tokenizer.decode(tokens) == "ab"
    assert tokenizer.decode([]) == ""


def test_save_and_load(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "new")
    loaded = SentencePieceTokenizer.load(tmp_path / "new")
    assert loaded.fingerprint == tokenizer.fingerprint
    assert list(map(loaded.encode, EDGE_CASE_TEXTS)) == list(map(tokenizer.encode, EDGE_CASE_TEXTS))


def test_fingerprint_depends_on_vocabulary():
    assert len({train_tokenizer(kind, lossless=True).fingerprint for kind in KINDS}) == len(KINDS)


@pytest.mark.parametrize("kind", ["bpe", "character"])
def test_ids_match_sentencepiece_processor(kind, tmp_path):
    tokenizer = train_tokenizer(kind, lossless=True)
    tokenizer.save(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / FILE_NAME))
    for text in make_random_texts(1, "aabc00éz.  \n", 100):
        assert tokenizer.encode(text) == reference.encode(text)


def test_load_rejects_missing_corrupt_and_third_party_files(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        SentencePieceTokenizer.load(tmp_path)
    (tmp_path / FILE_NAME).write_bytes(b"not a model")
    with pytest.raises(InputError, match="Cannot read"):
        SentencePieceTokenizer.load(tmp_path)
    other_model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab"]), model_writer=other_model, model_type="char", minloglevel=2
    )
    (tmp_path / FILE_NAME).write_bytes(other_model.getvalue())
    with pytest.raises(InputError, match="not in the format"):
        SentencePieceTokenizer.load(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lossless", [True, False])
def test_export_gives_the_same_ids_and_text(kind, lossless, tmp_path):
    tokenizer = train_tokenizer(kind, lossless=lossless)
    tokenizer.export(tmp_path)
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    if hasattr(reference, "compile"):  # tokenizers 1.x
        reference = reference.compile()
        encode = functools.partial(reference.encode, encode_special_tokens=True)
    else:
        reference.encode_special_tokens = True
        encode = reference.encode
    for text in [*EDGE_CASE_TEXTS, *make_random_texts(2, "aaabbc0000é.zz   \n\u2581", 300)]:
        tokens = tokenizer.encode(text)
        assert list(encode(text, add_special_tokens=False).ids) == tokens
        assert reference.decode([*tokens, tokenizer.end_token]) == tokenizer.decode(tokens)
