"""Exporting sheets and reading them back. Fixed rules take the role of the raters."""

import collections
import csv
import dataclasses
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.human_eval.annotation_export import write_sheet
from nlg_jax.human_eval.annotation_import import read_answers
from nlg_jax.human_eval.rating_key import Item, RatingKey, System, fingerprint_text
from nlg_jax.human_eval.ratings import summarize_ratings
from tests import reference_gpt2
from tests.cli.commands import run_subprocess

# Sheets and keys that nlg_jax 0.1.0 wrote for the sweep in tests/sweeps/format_1.
FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def results(lm, tmp_path_factory):
    config = nlg.SweepConfig(
        models=[lm],
        prompts=[
            Example(index, f'={index}+1;\n"é', (f" human text {chr(ord('a') + index)}",))
            for index in range(26)
        ],
        decoders=["top_p(0.9)"],
        metrics=["length"],
        max_new_tokens=14,
        workdir=tmp_path_factory.mktemp("sweep"),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nlg_jax.reporting.report.write_report", lambda workdir: None)
        return nlg.compare(config)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_csv(path, rows, encoding="utf-8-sig", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def export_sheet(results, directory, **options):
    write_sheet(results, directory / "sheet.csv", directory / "key.json", **options)
    return RatingKey.read(directory / "key.json"), read_csv(directory / "sheet.csv")


def fill_ratings(rows, human_rating=5, model_rating=2):
    header, *body = rows
    body = [[*row[:3], human_rating if "human" in row[2] else model_rating] for row in body]
    return [header, *body]


def summarize_rows(key, rows, directory):
    return summarize_ratings(key, read_answers(key, [write_csv(directory / "filled.csv", rows)]))


def get_column(table, name):
    return [row[name].value for row in table.cells]


def test_sheet_is_blind_shuffled_and_never_overwritten(results, tmp_path):
    _, (header, *rows) = export_sheet(results, tmp_path)
    assert header == ["item", "prompt", "text", "rating"]
    assert len(rows) == 52
    is_human = [row[2].startswith("human") for row in rows]  # The leading space is stripped.
    assert sum(is_human) == 26
    assert 15 < np.count_nonzero(np.diff(is_human)) < 37
    assert all(row[1].startswith("'=") for row in rows)
    assert "top_p" not in (tmp_path / "sheet.csv").read_text(encoding="utf-8")
    with pytest.raises(nlg.InputError, match="exists"):
        export_sheet(results, tmp_path)


def test_ratings_are_read_from_spreadsheet_dialects(results, tmp_path):
    key, rows = export_sheet(results, tmp_path)
    _, *body = fill_ratings(rows, "4,5", " １.0E+00 ")
    edited_rows = [["Our study"], [], ["Item", "Prompt", "Text", " Rating"], *body[::-1], [""] * 4]
    sheets = [
        write_csv(tmp_path / "plain.csv", fill_ratings(rows)),
        write_csv(tmp_path / "edited.csv", edited_rows, delimiter=";"),
    ]
    table = summarize_ratings(key, read_answers(key, sheets))
    human_cells, model_cells = table.cells
    assert table.labels == [["human"], ["top_p(0.9)"]]
    assert get_column(table, "rating") == [4.75, 1.5]
    assert human_cells["rating"].significant
    assert "HUSE" not in human_cells
    assert model_cells["HUSE"].value == 0
    assert np.isnan(model_cells["HUSE-Q"].value)
    assert "fewer tied ratings" in table.caption


def test_key_stores_mean_log_probs_without_end_token(lm, results, tmp_path):
    key, _ = export_sheet(results, tmp_path)
    generations = [
        generation for row in results.rows for generation in next(results.read_generations(row))
    ]
    tokens = [
        [token for token in generation.tokens if token != reference_gpt2.END_TOKEN]
        for generation in generations
    ]
    scores = lm.score(tokens, prompts=[generation.prompt for generation in generations])
    expected = sorted(score.log_prob.mean() for score in scores)
    actual = sorted(item.log_probs[0] for item in key.items.values())
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.slow
def test_sheet_and_ratings_commands_report_win_rates(results, tmp_path):
    key_flag = f"--key={tmp_path}/key.json"
    flags = [f"--workdir={results.workdir}", "--pairs", "--prompts=10", "--question=fluency"]
    process = run_subprocess("sheet", *flags, f"--output={tmp_path}/sheet.csv", key_flag)
    assert "10 rows for 10 prompts" in process.stdout, process.stderr

    header, *rows = read_csv(tmp_path / "sheet.csv")
    filled_rows = [[*row[:4], "A" if "human" in row[2] else "b", "first"] for row in rows]
    assert {row[4] for row in filled_rows} == {"A", "b"}
    filled_rows += [[*row[:4], "Tie", "second"] for row in rows]
    sheet = write_csv(tmp_path / "filled.csv", [[*header, "rater"], *filled_rows], "utf-16")
    flags = [key_flag, f"--sheet={sheet}", "--encoding=utf-16"]
    process = run_subprocess("ratings", *flags, f"--output={tmp_path}/table.md")
    printed_rows = [line.split() for line in process.stdout.splitlines()]
    assert ["human", "75.00*"] in printed_rows, process.stderr
    assert "10 prompts, 2 raters" in (tmp_path / "table.md").read_text()
    assert "exists" in run_subprocess("ratings", *flags, f"--output={sheet}").stderr


def test_sheet_is_read_in_given_encoding(results, tmp_path):
    key, rows = export_sheet(results, tmp_path)
    sheet = write_csv(tmp_path / "filled.csv", fill_ratings(rows), "utf-16")
    table = summarize_ratings(key, read_answers(key, [sheet], "utf-16"))
    assert table.format_rows()[1][1].startswith("5.00*")


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (3, "", r"line 2: 'rating' of item q\w+-1 is empty"),
        (3, "45", "line 2: .* is '45'. Write a number from 1 to 5"),
        (0, "q0-1", "line 2: the key has no item 'q0-1'"),
        (2, "other", "'text' does not match item"),
    ],
)
def test_invalid_cell_is_reported_with_its_location(results, tmp_path, column, value, message):
    key, rows = export_sheet(results, tmp_path)
    header, *body = fill_ratings(rows)
    for row in body:
        row[column] = value
    with pytest.raises(nlg.InputError, match=message):
        summarize_rows(key, [header, *body], tmp_path)


def test_missing_or_duplicate_row_is_reported(results, tmp_path):
    key, rows = export_sheet(results, tmp_path)
    rows = fill_ratings(rows)
    with pytest.raises(nlg.InputError, match=r"no row q\w+-3 from .*filled\.csv \(1 of 52"):
        summarize_rows(key, rows[:3] + rows[4:], tmp_path)
    with pytest.raises(nlg.InputError, match=r"is also at .*line 2"):
        summarize_rows(key, [*rows, rows[1]], tmp_path)


def test_identical_texts_of_several_models_share_one_item(results, tmp_path):
    copied_rows = [
        dataclasses.replace(row, model="copy", baseline=index)
        for index, row in enumerate(results.rows)
    ]
    results = dataclasses.replace(results, rows=results.rows + copied_rows)
    key, rows = export_sheet(results, tmp_path)
    assert len(rows) == 1 + 52
    assert get_column(summarize_rows(key, fill_ratings(rows), tmp_path), "rating") == [5, 2, 5, 2]


def test_unfinished_sweep_is_rejected(results, tmp_path):
    with pytest.raises(nlg.InputError, match="not finished"):
        export_sheet(dataclasses.replace(results, finished=False), tmp_path)


@pytest.mark.parametrize("model_count", [1, 2])
def test_pairs_show_every_text_equally_often(results, tmp_path, model_count):
    human_row, generated_row = results.rows
    rows = []
    for model in map(str, range(model_count)):
        baseline = len(rows)
        rows.append(dataclasses.replace(human_row, model=model, baseline=None))
        for decoder in ("first", "second"):
            rows.append(
                dataclasses.replace(generated_row, model=model, decoder=decoder, baseline=baseline)
            )
    results = dataclasses.replace(results, rows=rows)
    key, (header, *body) = export_sheet(results, tmp_path, pairs=True)

    text_counts = collections.Counter(
        (item.prompt_id, "human" if key.systems[index].decoder == "human" else index)
        for item in key.items.values()
        for index in item.systems
    )
    assert set(text_counts.values()) == {2 * model_count}

    # The rater prefers "first" to "human", and "human" to "second".
    ranks = [("second", "human", "first").index(system.decoder) for system in key.systems]
    for row in body:
        rank_a, rank_b = (ranks[index] for index in key.items[row[0]].systems)
        row[4] = {1: "a", -1: "b", 0: "tie"}[np.sign(rank_a - rank_b)]
    table = summarize_rows(key, [header, *body], tmp_path)
    assert get_column(table, "winner, win rate") == [100, 0] * model_count
    win_rate_against_all = table.cells[0]["winner, win rate against all"].value
    assert win_rate_against_all == (100 if model_count == 1 else 87.5)
    assert table.cells[0]["winner, win rate"].low == pytest.approx(100 * 0.025 ** (1 / 26))


def test_key_is_versioned_and_validated(results, tmp_path):
    export_sheet(results, tmp_path)
    document = json.loads((tmp_path / "key.json").read_bytes())
    assert document["format_version"] == 1
    with pytest.raises(nlg.InputError, match="not the key of a sheet"):
        RatingKey.read(tmp_path / "sheet.csv")
    for overrides, message in (
        ({"format_version": 2}, "format version 2"),
        ({"scale": [1]}, r"is corrupt: .*\$\.scale"),
        ({"systems": [["model", "human", "0"]]}, r"is corrupt: .*\$\.systems"),
    ):
        (tmp_path / "key.json").write_text(json.dumps(document | overrides))
        with pytest.raises(nlg.InputError, match=message):
            RatingKey.read(tmp_path / "key.json")


def test_questions_may_have_combining_marks(results, tmp_path):
    _, rows = export_sheet(results, tmp_path, questions=["प्रवाह", "ความคล่อง"])
    assert rows[0][3:] == ["प्रवाह", "ความคล่อง"]


def test_sheet_may_use_another_unicode_normalization_form(tmp_path):
    text = "le café est déjà fermé"
    items = {"q-1": Item(0, [0], [None], [fingerprint_text(text)])}
    key = RatingKey(False, ["fluidité"], [1, 5], "human", [System("model", "human", None)], items)
    content = unicodedata.normalize("NFD", f"item,text,fluidité\nq-1,{text},4\n")
    (tmp_path / "filled.csv").write_text(content, encoding="utf-8")
    assert read_answers(key, [tmp_path / "filled.csv"]).tolist() == [[[4]]]


def test_format_1_key_of_pairs_gives_win_rates(tmp_path):
    header, *body = read_csv(FORMAT_1_DIRECTORY / "pairs.csv")
    # The human text wins items 1 to 3. Text A wins the rest: top_k(5) twice, and greedy once.
    body = [[*row[:4], answer] for row, answer in zip(body, "abaaaa", strict=True)]
    key = RatingKey.read(FORMAT_1_DIRECTORY / "pairs.json")
    table = summarize_rows(key, [header, *body], tmp_path)
    assert table.labels == [["human"], ["top_k(5)"]]
    assert table.metric_names == ["winner, win rate"]
    assert get_column(table, "winner, win rate") == pytest.approx([100, 200 / 3])


def test_format_1_key_of_ratings_gives_mean_ratings(tmp_path):
    header, *body = read_csv(FORMAT_1_DIRECTORY / "ratings.csv")
    reference_ratings = {"sat down": 5, "is late": 4, "left": 3}
    body = [[*row[:3], reference_ratings.get(row[2], 1)] for row in body]
    key = RatingKey.read(FORMAT_1_DIRECTORY / "ratings.json")
    table = summarize_rows(key, [header, *body], tmp_path)
    assert table.labels == [["human"], ["greedy"], ["top_k(5)"]]
    assert get_column(table, "rating") == [4, 1, 1]
