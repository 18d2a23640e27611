"""BLEU, chrF, TER, ROUGE, METEOR, and the duplicate and novel n-gram metrics."""

import importlib
import math
import random
import types
import unicodedata

import nltk
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Generation
from nlg_jax.data.prompts import Example, attach_references
from nlg_jax.metrics import evaluate

ROUGE_NAMES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def make_rows(*pairs):
    return [{"text": text, "references": references} for text, references in pairs]


def compute_values(results, spec):
    return {name: score.value for name, score in evaluate(results, spec).items()}


def compute_value(results, spec):
    [value] = compute_values(results, spec).values()
    return value


def sample_text(rng, words, max_length):
    return " ".join(rng.choices(words, k=rng.randint(1, max_length)))


def test_references_are_grouped_by_example():
    results = make_rows(("a b c d e", ["a b c d e"]), ("f g h i j", ["v w x y z"]))
    assert compute_value(results, "bleu") == pytest.approx(50)


@pytest.mark.parametrize("padding", [[], [""], [" "]])
def test_blank_reference_does_not_disable_brevity_penalty(padding):
    reference = "a b c d e f g h i j k l"
    score = evaluate(
        make_rows(("a b c d", [reference, *padding]), ("a b c d", [reference, reference])), "bleu"
    )["bleu"]
    assert score.value == pytest.approx(100 * math.exp(1 - 3))
    assert "nrefs:var|case:mixed|eff:no|tok:13a" in score.signature


def test_short_texts_have_sentence_bleu_but_no_corpus_bleu():
    specs = ["bleu", 'bleu(level="sentence")']
    assert compute_values(make_rows(("red car", "red car")), specs) == pytest.approx(
        {"bleu": 0, "sentence_bleu": 100}
    )
    score = evaluate(make_rows(("a", ["a", "b"]), ("", ["a"])), specs[1])["sentence_bleu"]
    assert score.value == pytest.approx(50)
    assert "nrefs:var" in score.signature


@pytest.mark.parametrize(
    ("spec", "reference_scorer"),
    [
        ("bleu", sacrebleu.BLEU()),
        ('bleu(lowercase=True, tokenize="char")', sacrebleu.BLEU(lowercase=True, tokenize="char")),
        ("chrf", sacrebleu.CHRF()),
        ("chrf(word_order=2, lowercase=True)", sacrebleu.CHRF(word_order=2, lowercase=True)),
        ("ter", sacrebleu.TER()),
        ("ter(lowercase=False)", sacrebleu.TER(case_sensitive=True)),
        ("ter(normalized=True)", sacrebleu.TER(normalized=True, asian_support=True)),
    ],
)
def test_values_and_signatures_match_sacrebleu(spec, reference_scorer):
    rng = random.Random(0)
    texts, *streams = (
        [sample_text(rng, ["The", "the", "cat", "sat,", "猫が"], 9) for _ in range(8)]
        for _ in range(3)
    )
    results = make_rows(*zip(texts, zip(*streams, strict=True), strict=True))
    (score,) = evaluate(results, spec).values()
    assert score.value == reference_scorer.corpus_score(texts, streams).score
    assert str(reference_scorer.get_signature()) in score.signature


@pytest.mark.parametrize("spec", ["bleu", "chrf", "rouge", "meteor(synonyms=False)"])
def test_empty_outputs_stay_in_the_corpus(spec):
    exact, empty = make_rows(("a b c d e", "a b c d e"), ("", "a b c d e"))
    assert set(compute_values([empty], spec).values()) == {0}
    assert max(compute_values([exact, empty], spec).values()) < 60


@pytest.mark.parametrize("stem", [False, True])
def test_rouge_equals_rouge_score_on_ascii(stem):
    rng = random.Random(0)
    words = ["a", "b", "The", "the", "runs", "running", "was", "it's", "x_1", "3.50", "--", "\n"]
    reference_scorer = RougeScorer(ROUGE_NAMES, use_stemmer=stem)
    for _ in range(200):
        text = sample_text(rng, words, 25)
        references = [f"{sample_text(rng, words, 25)}." for _ in range(rng.randint(1, 3))]
        expected = {
            name: 100 * score.fmeasure
            for name, score in reference_scorer.score_multi(references, text).items()
        }
        assert compute_values(
            make_rows((text, references)), f"rouge(stem={stem})"
        ) == pytest.approx(expected)


def test_rouge_lsum_ignores_the_order_of_sentences():
    scores = compute_values(make_rows(("a b\nc d", "c d\na b")), "rouge")
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)
    for row in make_rows(('"a b." c d!', "c d? a b"), ("甲乙。丙丁。", "丙丁。甲乙。")):
        assert compute_values([row], "rouge")["rougeLsum"] == 50
        assert compute_values([row], 'rouge(sentences="punctuation")')["rougeLsum"] == 100


@pytest.mark.parametrize(
    ("text", "reference", "rouge1"),
    [
        ("привет мир", "Привет, мир!", 100),
        ("STRASSE café", unicodedata.normalize("NFD", "Straße Café"), 100),
        ("schön", "schon", 0),
        ("किताब दिन", "किताब दान", 50),  # Vowel signs belong to their word.
        ("我爱北京", "我爱上海", 50),
        ("コーヒーとtea", "tea", 100 * 2 / 7),
        ("กินข้าว", "กิน", 100 * 4 / 7),
        ("나는 학생", "나는 학교", 50),
        ("می\u200cروم", "می\u200cخورم", 0),
    ],
)
def test_rouge_supports_non_latin_scripts(text, reference, rouge1):
    for spec in ("rouge", "rouge(stem=True)"):
        assert compute_values(make_rows((text, reference)), spec)["rouge1"] == pytest.approx(rouge1)


def test_meteor_without_synonyms_has_distinct_name_and_signature():
    scores = evaluate(
        make_rows(("Cats sat here", ["no", "here cat sat down"])), "meteor(synonyms=False)"
    )
    # Three matches in two chunks, with precision 1 and recall 3/4.
    expected = 100 * 0.75 / (0.9 + 0.1 * 0.75) * (1 - 0.5 * (2 / 3) ** 3)
    assert scores["meteor_stem_only"].value == pytest.approx(expected)
    assert "matching=exact+stem," in scores["meteor_stem_only"].signature


def test_meteor_matches_synonyms_through_wordnet(monkeypatch):
    lemma = types.SimpleNamespace(name=lambda: "auto")
    synset = types.SimpleNamespace(lemmas=lambda: [lemma])
    wordnet = types.SimpleNamespace(
        ensure_loaded=lambda: None,
        get_version=lambda: "3.0",
        synsets=lambda word: [synset] if word == "car" else [],
    )
    monkeypatch.setitem(vars(importlib.import_module("nltk.corpus")), "wordnet", wordnet)
    score = evaluate(make_rows(("red car", "red auto")), "meteor")["meteor"]
    assert score.value == pytest.approx(100 * (1 - 0.5 / 8))
    assert "exact+stem+wordnet-3.0" in score.signature


def test_missing_wordnet_error_includes_install_command(monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    with pytest.raises(InputError, match=r"python -m nltk\.downloader wordnet"):
        evaluate(make_rows(("a", "a")), "meteor")


def test_duplicate_rates_are_pooled_and_reported_for_references():
    results = make_rows(("A b, a b.", ["a b c", "c c c"]), ("a b", []))
    assert compute_values(results, "duplicate_ngrams(2)") == {
        "duplicate_ngrams_2": 25,
        "duplicate_ngrams_2_references": 25,
    }
    assert compute_values(
        ["It costs 3.5. Go! it costs 3.5\nNo.", "Go!"], "duplicate_sentences"
    ) == {"duplicate_sentences": 20}
    assert math.isnan(compute_value(["a b"], "duplicate_ngrams"))


def test_novel_ngrams_compares_each_text_with_its_prompt():
    results = [
        {"prompt": "A b c.", "text": "a b d", "references": "c a"},
        {"prompt": "b d", "text": "b d b d", "references": "b d"},
    ]
    assert compute_values(results, "novel_ngrams") == {
        "novel_ngrams_2": 40,
        "novel_ngrams_2_references": 50,
    }


@pytest.mark.parametrize(
    ("results", "spec", "message"),
    [
        (make_rows(("a", "a"), ("a", [])), "bleu", r"'references', and results\[1\] has none"),
        (["a"], "novel_ngrams", r"'prompt', and results\[0\] has none"),
        (make_rows(("a " * 1001, "a")), "ter", "at most 1,000 words"),
        (make_rows(("a", "字" * 20_001)), "rouge", "at most 20,000 words"),
        (["a"], 'bleu(tokenize="flores200")', "tokenize must be"),
        (["a"], "duplicate_ngrams(0)", "from 1 to 100"),
    ],
)
def test_invalid_input_raises(results, spec, message):
    with pytest.raises(InputError, match=message):
        evaluate(results, spec)


@pytest.mark.parametrize("references", [None, "", " ", [], ["", ""]])
def test_missing_references_are_rejected(references):
    with pytest.raises(InputError, match=r"results\[1\] has none"):
        evaluate(make_rows(("a b c d", "a b c d"), ("e f", references)), "bleu")


def test_an_empty_reference_is_counted_in_the_signature():
    score = evaluate(make_rows(("a b", ["a b"]), ("e f", [""])), "rouge")["rouge1"]
    assert score.value == 50
    assert "empty_references=1" in score.signature


def test_blank_references_of_a_prompt_do_not_become_an_empty_reference():
    generation = Generation(
        id=0, prompt="a", text="b", tokens=[1], finish_reason="length", log_prob=0.0
    )
    with pytest.raises(InputError, match="has none"):
        evaluate(attach_references([generation], [Example(0, "a", ("",))]), "bleu")
