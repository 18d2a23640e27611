"""Streaming and incremental detokenization: chunks never contain text that later tokens change."""

import dataclasses
import json

import pytest

import nlg_jax as nlg
from nlg_jax.generation import streaming
from nlg_jax.generation.detokenizer import get_token_texts
from nlg_jax.text.huggingface.tokenizer import HuggingFaceTokenizer
from tests import reference_gpt2
from tests.generation.generation_fixtures import (
    SAMPLING_OPTIONS,
    SCRIPT_OPTIONS,
    create_scripted_lm,
)


@pytest.fixture
def one_step_per_chunk(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_INTERVAL_SECONDS", 0)


@pytest.fixture
def byte_fallback_lm(lm, tmp_path):
    """A model whose tokenizer has the token "a", and Llama's byte fallback for all other text."""
    vocab = {"a" if byte == ord("a") else f"<0x{byte:02X}>": byte for byte in range(256)}
    path = reference_gpt2.write_tokenizer(tmp_path, []) / "tokenizer.json"
    changes = {
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "pre_tokenizer": None,
        "decoder": {"type": "ByteFallback"},
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return dataclasses.replace(lm, tokenizer=HuggingFaceTokenizer(tmp_path))


@pytest.mark.parametrize(
    "spec",
    [
        "top_p(0.9)",
        pytest.param("greedy", marks=pytest.mark.slow),
        pytest.param("contrastive_search", marks=pytest.mark.slow),
    ],
)
def test_chunks_concatenate_to_the_result_of_generate(lm, spec):
    options = SAMPLING_OPTIONS | {"decoder": spec, "seed": 3}
    [expected] = lm.generate(["abc"], ids=["x"], **options)
    chunks = list(lm.stream("abc", id="x", **options))
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
    finish_reasons = [chunk.finish_reason for chunk in chunks]
    assert finish_reasons == [None] * (len(chunks) - 1) + [expected.finish_reason]


def test_stream_withholds_an_incomplete_character(lm, one_step_per_chunk):
    chunks = create_scripted_lm(lm, "é🙂.").stream("a", **SCRIPT_OPTIONS)
    assert [chunk.text for chunk in chunks] == ["", "é", "", "", "", "🙂", ".", ""]


def test_stream_withholds_characters_that_a_later_invalid_byte_corrupts(
    byte_fallback_lm, one_step_per_chunk
):
    # max_new_tokens ends the text inside the emoji, which corrupts the byte tokens before it.
    lm = create_scripted_lm(byte_fallback_lm, "éaaaa\né🙂")
    texts = [chunk.text for chunk in lm.stream("a", **SCRIPT_OPTIONS)]
    [expected] = lm.generate("a", **SCRIPT_OPTIONS)
    assert texts[:3] == ["", "", "éa"]
    assert "".join(texts) == expected.text == "éaaaa" + 6 * "\ufffd"


def test_stream_withholds_a_partial_stop_string(lm, one_step_per_chunk):
    lm = create_scripted_lm(lm, "a:b:🙂c")
    chunks = list(lm.stream("x", stop_strings=":🙂", **SCRIPT_OPTIONS))
    assert [chunk.text for chunk in chunks] == ["a", "", ":b", "", "", "", "", ""]
    assert chunks[-1].finish_reason == "stop_string"
    [result] = lm.generate("x", stop_strings=[":🙂"], **SCRIPT_OPTIONS)
    assert (result.text, result.text_token_count, len(result.tokens)) == ("a:b", 3, 8)


def test_beam_search_cannot_stream(lm):
    with pytest.raises(nlg.InputError, match="beam may change any token"):
        lm.stream("a", "beam(2)", max_new_tokens=2)


def test_token_texts_assign_each_character_to_its_last_token(lm, byte_fallback_lm):
    tokens = list("aé\n🙂a".encode())
    expected = ["a", "", "é", "\n", "", "", "", "🙂", "a"]
    assert get_token_texts(lm, tokens) == expected
    assert get_token_texts(byte_fallback_lm, tokens) == expected


def test_token_texts_flush_invalid_bytes_after_four_tokens(lm):
    assert get_token_texts(lm, [0xFF] * 5) == ["", "", "", 4 * "\ufffd", "\ufffd"]
