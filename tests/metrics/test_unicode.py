"""All metrics share one Unicode normalization and one word rule, in every script."""

import unicodedata

import pytest
import sacrebleu

from nlg_jax.metrics import evaluate
from nlg_jax.metrics.words import split_sentences, split_surface_words


def compute_values(rows, specs):
    return {name: score.value for name, score in evaluate(rows, specs).items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's  5 o'clock, Zoë.", ["It's", "5", "o'clock,", "Zoë."]),
        ("나는 학교에 간다", ["나는", "학교에", "간다"]),
        ("「你好」，GPT-2很快。", ["「你", "好」，", "GPT-2", "很", "快。"]),
        ("ねこが 2匹", ["ね", "こ", "が", "2", "匹"]),
        ("น้ำดี", ["น้", "ำ", "ดี"]),
        ("བོད་སྐད་", ["བོད་", "སྐད་"]),
    ],
)
def test_word_segmentation_by_script(text, expected):
    assert split_surface_words(text) == expected


@pytest.mark.parametrize(
    ("phrase", "word_count"), [("天在下雨。", 4), ("そうですね、", 5), ("ไปมา", 4)]
)
def test_a_loop_without_spaces_is_detected(phrase, word_count):
    length = 20 * word_count
    expected = {
        "length": length,
        "loop_rate": 100,
        "seq_rep_4": 100 - 100 * word_count / (length - 3),
    }
    assert compute_values([phrase * 20], ["length", "loop_rate", "seq_rep"]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("text", "reference", "tokenizer"),
    [
        ("火车明天早上八点出发。", "火车明天早上九点出发。", "zh"),
        ("電車は明日の朝に出ます。", "電車は明日の夜に出ます。", "char"),
        ("รถไฟออกตอนเช้า", "รถไฟออกตอนเย็น", "char"),
        ("The train to 東京 leaves at ten.", "The train to 東京 leaves at nine.", "13a"),
        ("기차는 내일 아침 여덟 시에 떠난다", "기차는 내일 아침 여덟 시에 온다", "13a"),
    ],
)
def test_bleu_chooses_the_tokenizer_by_the_script_of_the_references(text, reference, tokenizer):
    expected = sacrebleu.corpus_bleu([text], [[reference]], tokenize=tokenizer).score
    rows = [{"text": text, "references": [reference]}]
    for score in evaluate(rows, ["bleu", 'bleu(level="sentence")']).values():
        assert score.value == pytest.approx(expected)
        assert expected > 50
        assert f"tok:{tokenizer}|" in score.signature


@pytest.mark.parametrize(
    ("text", "reference"), [("他八点出发", "他九点出发"), ("ねこがいる", "ねこもいる")]
)
def test_ter_counts_characters_in_a_script_without_spaces(text, reference):
    rows = [{"text": text, "references": [reference]}]
    assert list(compute_values(rows, ["ter", "ter(normalized=False)"]).values()) == [20, 100]


@pytest.mark.parametrize("text", ["Tiếng Việt có rất nhiều dấu", "오늘 날씨 가 정말 좋다"])
def test_canonically_equivalent_texts_get_equal_scores(text):
    decomposed = unicodedata.normalize("NFD", text)
    rows = [{"text": decomposed, "references": [text]}, {"text": text, "references": [decomposed]}]
    expected = {"bleu": 100, "chrf": 100, "ter": 0, "self_bleu": 100, "distinct_2": 50}
    specs = ["bleu", "chrf", "ter", "self_bleu", "distinct"]
    assert compute_values(rows, specs) == pytest.approx(expected)


def test_abbreviated_title_does_not_end_a_sentence():
    assert split_sentences("Dr. Oak came. Dr. Elm left.") == ["Dr. Oak came.", "Dr. Elm left."]


@pytest.mark.parametrize(
    ("text", "expected"), [("한옥은 역에 있다", 0), ("한옥은 이 지역에 있다", 50)]
)
def test_a_slot_value_may_have_a_korean_particle(text, expected):
    row = {"prompt": "inform(name=한옥;near=역)", "text": text}
    scores = evaluate([row], ['slot_error_rate(notation="dialogue_act")'])
    assert scores["slot_error_rate"].value == expected
