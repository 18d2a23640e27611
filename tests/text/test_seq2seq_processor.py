"""Encoding of sources and targets, including copying and delexicalization."""

import pytest

import nlg_jax as nlg
from nlg_jax.text.seq2seq_processor import MAX_SOURCE_LENGTH, Preprocessing, Seq2SeqProcessor
from nlg_jax.text.tokenizer import SpecialTokenTemplate
from nlg_jax.text.vocabulary import train_vocabulary

CORPUS = ["_name Mill _eatType pub _near", "Mill is a pub, near NAME_SLOT NEAR_SLOT."]
SOURCE = "name[Zoë Café], eatType[pub], near[Café Ōkami]"
TARGET = "Zoë Café is a pub, near Café Ōkami."
END_TOKEN = 2


def make_processor(kind="word", *, lossless=False, copy_slots=8, spelling_length=0, **options):
    preprocessing = Preprocessing("e2e", whole_words=kind == "word", **options)
    config = nlg.VocabularyConfig(kind=kind, size=400, lossless=lossless)
    tokenizer = train_vocabulary(map(preprocessing.pretokenize, CORPUS), config)
    return Seq2SeqProcessor(
        preprocessing,
        tokenizer,
        END_TOKEN,
        nlg.SourceFormat(copy_slots, spelling_length),
        first_copy_id=tokenizer.vocab_size,
        source_template=SpecialTokenTemplate(suffix=(END_TOKEN,)),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "character"},
        {"copy_slots": 0, "delexicalise": ("name", "near")},
        {"kind": "character", "copy_slots": 0, "lossless": True},
        {"kind": "bpe", "copy_slots": 0, "lossless": True},
        {"kind": "unigram", "copy_slots": 0, "lossless": True},
    ],
)
def test_target_with_oov_words_round_trips(options):
    source = make_processor(**options).encode_source(SOURCE)
    assert source.decode_target(source.encode_target(TARGET)) == (TARGET, 0)


def test_oov_words_get_per_source_ids_in_order_of_appearance():
    processor = make_processor()
    source = processor.encode_source(SOURCE)
    vocab_size = processor.tokenizer.vocab_size
    token_ids = source.features[:, 0]
    assert (token_ids[token_ids >= vocab_size] - vocab_size).tolist() == [0, 1, 1, 2]
    assert token_ids[-1] == END_TOKEN
    unknown_token = processor.tokenizer.unknown_token
    assert source.encode_target("Ōkami Osaka") == [vocab_size + 2, unknown_token]
    assert source.decode_target([vocab_size])[0] == "Zoë"
    assert processor.encode_source("name[Ōkami]").decode_target([vocab_size])[0] == "Ōkami"


def test_oov_word_decodes_to_unk_without_copying():
    source = make_processor(copy_slots=0).encode_source(SOURCE)
    assert source.decode_target(source.encode_target("Zoë is a pub."))[0] == "<unk> is a pub."


def test_placeholder_without_value_is_kept_and_counted():
    source = make_processor(delexicalise=("name", "near")).encode_source("name[Zoë]")
    text = "Zoë, near NEAR_SLOT."
    assert source.decode_target(source.encode_target(text)) == (text, 1)


def test_character_features_keep_first_and_last_bytes():
    source = make_processor(spelling_length=4).encode_source("name[Zé Wrestlers]")
    words = [bytes((row[row > 0] - 1).tolist()) for row in source.features[1:, 1:]]
    assert words == ["Zé".encode(), b"Wrrs", b""]


def test_max_source_length_truncates_and_keeps_end_token():
    assert not make_processor().encode_source(SOURCE).is_truncated
    source = make_processor(max_source_length=2).encode_source(SOURCE)
    assert source.is_truncated
    assert source.token_texts == [" _name", " Zoë", ""]
    assert source.features[-1, 0] == END_TOKEN


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (" \n", "empty"),
        (SOURCE, "3 different unknown words, and the model can copy 2"),
        (f"name[{'a ' * MAX_SOURCE_LENGTH}]", "the limit is 16,384"),
    ],
    ids=["empty", "too_many_oov_words", "too_long"],
)
def test_invalid_source_raises(raw, message):
    with pytest.raises(nlg.InputError, match=message):
        make_processor(copy_slots=2).encode_source(raw)
