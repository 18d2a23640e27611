"""Reversible word tokenization."""

import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nlg_jax.text.sentencepiece import SEPARATORS
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary
from nlg_jax.text.words import join_words, split_words

EDGE_CASES = [
    *" \xa0\u2028\x1c%.'a_é\u0301\uffed\ud800",
    *SEPARATORS,
    "000A",
    "%0020",
    "<unk>",
    "  ",
]
TEXTS = st.lists(st.sampled_from(EDGE_CASES) | st.text(max_size=3), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("It's £5.", " It ￭'￭ s £￭ 5 ￭."),
        ("(NAME_SLOT) - x²", " (￭ NAME_SLOT ￭) - x²"),
        ("नमस्ते, cafe\u0301", " नमस्ते ￭, cafe\u0301"),
        ("a\nb", " a ￭%000A￭ b"),
        (" a  b", " %0020￭ a ￭%0020￭ ￭%0020￭ b"),
        ("%000A ￭", " %￭ 000A %FFED"),
    ],
)
def test_only_punctuation_carries_joiners(text, expected):
    assert split_words(text) == expected
    assert join_words(expected) == text


@settings(max_examples=500, derandomize=True, deadline=None)
@given(TEXTS)
@example("a".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1)))))
def test_arbitrary_text_round_trips_and_tokens_have_no_separator(text):
    split = split_words(text)
    assert join_words(split) == text
    assert split == "".join(f" {token}" for token in split.split())
    assert not set(split) & set(SEPARATORS)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (" the <unk> ￭, a <unk> ￭'￭ s", "the <unk>, a <unk>'s"),
        (" ￭. a (￭", ". a ("),
        (" a ￭-￭ ￭-￭ b £￭ ￭.", "a--b £."),
        ("a %D800 %0041", "a %D800 %0041"),
    ],
)
def test_join_words_accepts_arbitrary_token_sequences(tokens, expected):
    assert join_words(tokens) == expected


def test_word_vocabulary_has_one_id_per_token():
    text = 'Zoë: "Zoë\'s?"\n\t(Zoë) \u2581\0 <unk>'
    split = split_words(text)
    tokenizer = train_vocabulary([split], VocabularyConfig(kind="word", lossless=False))
    tokens = tokenizer.encode(split)
    assert len(tokens) == len(split.split())
    assert tokens.count(tokens[0]) == 3
    assert join_words(tokenizer.decode(tokens)) == text
