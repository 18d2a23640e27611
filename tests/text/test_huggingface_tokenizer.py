"""Vocabulary files and settings, compared with SentencePiece and with expected token strings."""

import json

import pytest
import sentencepiece

import nlg_jax as nlg
from nlg_jax.text.huggingface.tokenizer import HuggingFaceTokenizer
from tests import reference_gpt2
from tests.vocabularies import train_sentencepiece, update_json, write_vocabulary

PLAIN_TEXTS = ["the cat sat", "The Zoë ate 12  apples. ", "ﬁ 猫 🙂\n\tok"]


def tokenize(directory, text):
    tokenizer = HuggingFaceTokenizer(directory)
    return [
        tokenizer.id_to_token(token)
        for token in tokenizer.special_token_template.wrap(tokenizer.encode(text))
    ]


def convert_to_tokenizer_json(directory, **settings):
    """Replaces the vocabulary files by a tokenizer.json, and then adds `settings` to the config."""
    HuggingFaceTokenizer(directory).save(directory / "converted")
    (directory / "converted" / "tokenizer.json").replace(directory / "tokenizer.json")
    for path in (*directory.glob("vocab.*"), *directory.glob("*.model")):
        path.unlink()
    update_json(directory / "tokenizer_config.json", **settings)
    return directory


@pytest.mark.parametrize(
    ("file_name", "model_type", "settings", "is_fairseq"),
    [
        ("tokenizer.model", "llama", {"tokenizer_class": "LlamaTokenizer"}, False),
        ("tokenizer.model", "mistral", {}, False),
        ("spiece.model", "t5", {}, False),
        ("sentencepiece.bpe.model", "mbart", {}, True),
    ],
)
def test_converted_model_matches_sentencepiece_ids(
    tmp_path, file_name, model_type, settings, is_fairseq
):
    tokenizer = HuggingFaceTokenizer(write_vocabulary(tmp_path, file_name, model_type, **settings))
    processor = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(file_name))
    for text in PLAIN_TEXTS:
        expected = processor.encode(text)
        if is_fairseq:  # Its ids are shifted by 1, and its unknown token is 3 instead of 0.
            expected = [token + 1 if token else 3 for token in expected]
        assert tokenizer.encode(text) == expected


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
@pytest.mark.parametrize(
    ("file_name", "model_type", "settings", "text", "expected"),
    [
        ("vocab.txt", "bert", {}, "The cats", "[CLS] the cat ##s [SEP]"),
        ("vocab.txt", "bert", {"do_lower_case": False}, "The aë", "[CLS] The a ##ë [SEP]"),
        ("vocab.json", "gpt2", {}, "the cat<|endoftext|>", "the Ġcat <|endoftext|>"),
        ("vocab.json", "roberta", {"add_prefix_space": True}, "the cat", "<s> Ġthe Ġcat </s>"),
        ("vocab.json", "qwen2", {}, "12", "1 2"),
        (
            "vocab.json",
            "gpt2",
            {"added_tokens_decoder": {"270": {"content": "<tool>", "special": True}}},
            "the<tool>",
            "the <tool>",
        ),
        (
            "tokenizer.model",
            "llama",
            {"tokenizer_class": "LlamaTokenizer", "legacy": True},
            "the</s>the",
            "▁the </s> ▁the",
        ),
        ("spiece.model", "t5", {}, "a <extra_id_0> ", "▁a <extra_id_0> </s>"),
        ("sentencepiece.bpe.model", "mbart", {"src_lang": "de_DE"}, "a", "▁a </s> de_DE"),
    ],
)
def test_settings_apply_before_and_after_saving(
    tmp_path, has_tokenizer_json, file_name, model_type, settings, text, expected
):
    if has_tokenizer_json:
        convert_to_tokenizer_json(write_vocabulary(tmp_path, file_name, model_type), **settings)
    else:
        write_vocabulary(tmp_path, file_name, model_type, **settings)
    assert tokenize(tmp_path, text) == expected.split()
    HuggingFaceTokenizer(tmp_path).save(tmp_path / "saved")
    assert tokenize(tmp_path / "saved", text) == expected.split()


def test_legacy_false_adds_no_space_after_a_special_token(tmp_path):
    write_vocabulary(
        tmp_path, "tokenizer.model", "llama", tokenizer_class="LlamaTokenizer", legacy=True
    )
    assert tokenize(convert_to_tokenizer_json(tmp_path, legacy=False), "</s>a") == ["</s>", "a"]


def test_pre_tokenizer_from_tokenizer_json_is_preserved(tmp_path):
    write_vocabulary(tmp_path, "vocab.json", "llama", tokenizer_class="GPT2Tokenizer")
    path = convert_to_tokenizer_json(tmp_path, add_prefix_space=False) / "tokenizer.json"
    assert tokenize(tmp_path, "12") == ["12"]
    digits = {"type": "Digits", "individual_digits": True}
    members = [digits, json.loads(path.read_text())["pre_tokenizer"]]
    update_json(path, pre_tokenizer={"type": "Sequence", "pretokenizers": members})
    assert tokenize(tmp_path, "12") == ["1", "2"]
    HuggingFaceTokenizer(tmp_path).save(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_empty_vocabulary_raises(tmp_path):
    path = reference_gpt2.write_gpt2(tmp_path) / "tokenizer.json"
    update_json(path, model={"type": "BPE", "vocab": {}, "merges": []})
    with pytest.raises(nlg.InputError, match="empty vocabulary"):
        nlg.load(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "model_type", "settings", "message"),
    [
        (
            "vocab.txt",
            "bert",
            {"tokenizer_class": "BertJapaneseTokenizer"},
            "BertJapaneseTokenizer",
        ),
        ("vocab.txt", "t5", {}, "has no tokenizer.json and no .*spiece.model"),
        ("sentencepiece.bpe.model", "mbart", {"src_lang": "xx_XX"}, "puts xx_XX around"),
    ],
)
def test_unsupported_tokenizer_raises(tmp_path, file_name, model_type, settings, message):
    with pytest.raises(nlg.InputError, match=message):
        HuggingFaceTokenizer(write_vocabulary(tmp_path, file_name, model_type, **settings))
