"""Dialogue formats, context truncation and coherence labels."""

import json

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.data.pipeline import create_seq2seq_train_batches, create_seq2seq_validation_batches
from nlg_jax.data.seq2seq_dataset import Seq2SeqDataset
from nlg_jax.data.sources import check_source
from nlg_jax.text.meaning import linearise
from nlg_jax.text.seq2seq_processor import Preprocessing
from nlg_jax.text.vocabulary import train_vocabulary
from tests.data.corpus_fixtures import END_TOKEN, START_TOKEN, make_processor
from tests.data.tasks.samples import DAILYDIALOG, PERSONACHAT, write_file

CONTEXT = "partner's persona: e f\nyour persona: a b\nyour persona: c\ng h\ni\nj k l"


def read_turns(directory, task, content, name="a.txt", **options):
    examples = nlg.read_examples(write_file(directory, name, content), task, **options)
    return [(example.prompt, *example.references) for example in examples]


def test_personachat_source_is_the_personas_and_all_earlier_turns(tmp_path):
    personas = "your persona: i keep bees.\npartner's persona: i sail."
    assert read_turns(tmp_path, "personachat", PERSONACHAT) == [
        (f"{personas}\nany pets ?", "only bees ."),
        (f"{personas}\nany pets ?\nonly bees .\ndo they sting ?", "never .", "not often ."),
        ("__SILENCE__", "hello !"),
        ("__SILENCE__\nhello !\nhi . still there ?",),
    ]


def test_dailydialog_source_is_all_earlier_turns(tmp_path):
    assert read_turns(tmp_path, "dailydialog", DAILYDIALOG) == [
        ("Tea ?", "Yes , please ."),
        ("Tea ?\nYes , please .", "Here ."),
        ("Tea ?", "No ."),
        ("Anyone ?",),
    ]


@pytest.mark.parametrize("delimiter", ",;")
def test_dailydialog_annotations_are_dropped_from_a_spreadsheet_export(tmp_path, delimiter):
    rows = [['"Tea , ""Al"" ? __eou__ , yes . __eou__"', "1", "2 1"], ["A __eou__ B __eou__", "4"]]
    content = "\n".join(map(delimiter.join, rows))
    assert read_turns(tmp_path, "dailydialog", content) == [('Tea , "Al" ?', ", yes ."), ("A", "B")]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("personachat", "1 a\tb\nc\td\n", "line 2: this is not PersonaChat's format"),
        ("personachat", "1 a\tb\t\tc|b\td\n", "line 1: this is not PersonaChat's format"),
        ("personachat", "1 a\tb\t-1\n", "line 1: .* at least 0, not '-1'"),
        ("personachat", "1 a\tb\tc\n", "line 1: the third column is the reward"),
        ("dailydialog", "a __eou__\n1 a\tb\n", "line 2: this line has no __eou__"),
        ("dailydialog", "a __eou__ __eou__ b __eou__\n", "line 1: a turn is empty"),
        ("dailydialog", f"{'a' * 50_001} __eou__ b", "line 1: A dialogue may have at most 50,000"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_dialogue_is_reported_with_its_line(tmp_path, task, content, message):
    with pytest.raises(nlg.InputError, match=message):
        read_turns(tmp_path, task, content)


def test_spreadsheet_quoting_is_removed(tmp_path):
    content = '"1 a , b"\t"""c"" d"\t\t\r\n\t\t\t\r\n1 e\t"f"\t\t\r\n'
    assert read_turns(tmp_path, "personachat", content) == [("a , b", '"c" d'), ("e", '"f"')]
    assert read_turns(tmp_path, "dailydialog", '"a , b __eou__ c __eou__"\t1\r\n') == [
        ("a , b", "c")
    ]


def test_speakers_alternate_backward_from_the_last_turn():
    assert linearise("a\n\nb", "dialogue") == "_self a _partner b"
    assert linearise(CONTEXT, "dialogue") == (
        "_persona a b _persona c _partner_persona e f _partner g h _self i _partner j k l"
    )
    with pytest.raises(nlg.InputError, match="at most 1,000 lines"):
        linearise("a\n" * 1001, "dialogue")


def test_truncation_drops_old_turns_then_personas_then_the_start_of_the_last_turn():
    full_text = linearise(CONTEXT, "dialogue")
    vocabulary_config = nlg.VocabularyConfig("word", 400, lossless=False)
    tokenizer = train_vocabulary([f" {full_text}"], vocabulary_config)
    expected_by_length = {
        17: full_text,
        16: "_persona a b _persona c _partner_persona e f _self i _partner j k l",
        14: "_persona a b _persona c _partner_persona e f _self i _partner j k l",
        13: "_persona a b _persona c _partner_persona e f _partner j k l",
        11: "_persona a b _persona c _partner j k l",
        7: "_persona a b _partner j k l",
        6: "_partner j k l",
        2: "k l",
    }
    for max_length, expected in expected_by_length.items():
        preprocessing = Preprocessing("dialogue", max_source_length=max_length, whole_words=True)
        processor = make_processor(preprocessing, tokenizer)
        encoded = processor.encode_source(CONTEXT)
        assert processor.decode(encoded.tokens) == expected
        assert encoded.is_truncated == (expected != full_text)


def make_labeled_jsonl(labels, field="verdict"):
    rows = (
        {"context": ["5", "6"], "reply": " ".join([str(10 + index)] * (index + 1)), field: label}
        for index, label in enumerate(labels)
    )
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("labels", "incoherent_label"),
    [
        (["coherent", "Contradiction ", "neutral"], ""),
        (["positive", "negative", "entailment"], ""),
        ([False, True, False], "TRUE"),
        ([1, 0.0, "1"], "0"),
    ],
)
def test_incoherent_reply_is_not_a_reference(tmp_path, labels, incoherent_label):
    options = {"label_field": "verdict", "incoherent_label": incoherent_label}
    actual = read_turns(tmp_path, "personachat", make_labeled_jsonl(labels), "a.jsonl", **options)
    assert actual == [("5\n6", "10"), ("5\n6", "12 12 12")]


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (make_labeled_jsonl([1, 0]), {}, "line 1: the label 1 is ambiguous"),
        (make_labeled_jsonl(["coherent", None]), {}, "line 2: 'verdict' must be a label"),
        (make_labeled_jsonl(["coherent"], "other"), {}, "there is no field 'verdict'"),
        (make_labeled_jsonl([0, 1]), {"incoherent_label": "2"}, "marks no reply"),
        (make_labeled_jsonl(["incoherent"]), {}, "no input with a reference .* Check the labels"),
        (
            make_labeled_jsonl(["contradiction"], "label"),
            {"label_field": ""},
            "used as a reference",
        ),
        (make_labeled_jsonl([0]), {"label_field": "", "incoherent_label": "0"}, "Name that field"),
        ("", {"train": "a.txt"}, "a.txt has no labels"),
        ("", {"task": ""}, "label_field is for pairs"),
    ],
    ids=range(9),
)
def test_missing_or_ambiguous_labels_are_rejected(tmp_path, content, overrides, message):
    path = write_file(tmp_path, "a.jsonl", content)
    defaults = {"train": path, "task": "dailydialog", "label_field": "verdict"}
    config = nlg.DataConfig(**defaults | overrides)
    with pytest.raises(nlg.InputError, match=message):
        config.validate()
        check_source(path, config)


def test_incoherent_label_that_matches_no_row_is_rejected(tmp_path):
    options = {"label_field": "verdict", "incoherent_label": "true"}
    with pytest.raises(nlg.InputError, match=r"No label in .* is 'true'"):
        read_turns(
            tmp_path, "personachat", make_labeled_jsonl(["WAHR", "FALSCH"]), "a.jsonl", **options
        )


def test_incoherent_replies_are_flagged_in_the_batch_and_excluded_from_its_mask(tmp_path):
    path = write_file(tmp_path, "a.csv", "source;target;ok\n5;10;yes\n5;11 11;no\n5;12 12 12;yes\n")

    def prepare_batches(**label_options):
        """Returns the dataset, and a list of one training and one validation batch."""
        config = nlg.DataConfig(path, task="parallel", **label_options)
        dataset = Seq2SeqDataset.prepare(
            path, config, make_processor(), tmp_path, start_token=START_TOKEN, max_length=8
        )
        train_batches = create_seq2seq_train_batches(dataset, config, batch_size=3, seed=0)
        [validation_batch] = create_seq2seq_validation_batches(dataset, batch_size=4)
        return dataset, [next(iter(train_batches)), validation_batch]

    dataset, batches = prepare_batches(label_field="ok", incoherent_label="no")
    assert str(dataset) == "9 target tokens in 3 pairs, 1 labeled incoherent"
    for batch in batches:
        assert batch.unwanted.dtype == bool
        assert batch.targets[batch.unwanted].tolist() == [11, 11, END_TOKEN]
        assert sorted(batch.targets[batch.mask]) == sorted([10, END_TOKEN, 12, 12, 12, END_TOKEN])
        np.testing.assert_array_equal(batch.same_piece.any(axis=-1), batch.mask)
    _, unlabeled_batches = prepare_batches()
    assert all(batch.unwanted is None for batch in unlabeled_batches)
