"""The readers of each task's published format, and of line-aligned files."""

import json

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig
from nlg_jax.data.prompts import Example
from nlg_jax.data.sources import check_source, source_digest
from nlg_jax.data.tasks.reader import read_examples, read_pairs
from tests.data.tasks.samples import AMR, DIALOGUES, E2E, RNNLG, WEBNLG, write_file

E2E_SOURCE = "name[Old Kiln], customer rating[high]"
WEBNLG_SOURCE = 'Río_Bridge | crosses | River_Tay\nRío_Bridge | builtBy | "Ash & Oak"'
TASK_SAMPLES = {  # (file name, content, line number of each pair), then the expected examples.
    "e2e": (
        ("a.csv", E2E, [2, 3, 4]),
        Example(0, E2E_SOURCE, ("Old Kiln is rated highly.", "People love Old Kiln.")),
        Example(1, "name[Café Nord], near[Old Kiln]", ("Café Nord, by Old Kiln.",)),
    ),
    "rnnlg": (
        ("a.json", RNNLG, [5, 6, 7]),
        Example(
            0,
            "inform(name='old kiln';food=thai)",
            ("old kiln serves thai food", "try old kiln for thai"),
        ),
        Example(1, "?request(area)", ("which area",)),
    ),
    "webnlg": (
        ("a.xml", WEBNLG, [4, 4, 13]),
        Example(
            0,
            WEBNLG_SOURCE,
            ("Ash & Oak built Río Bridge over the Tay.", "Río Bridge crosses the Tay."),
        ),
        Example(1, "River_Tay | country | Scotland", ("The Tay is in Scotland.",)),
    ),
    "amr": (
        ("a.txt", AMR, [6, 10]),
        Example(0, "(o / open-01 :ARG1 (c / café))", ("The café opens .",)),
        Example(1, "(r / rain-01)", ("Rain !",)),
    ),
    "summarisation": (
        ("a.jsonl", "\n".join(map(json.dumps, DIALOGUES)), [1, 2, 3]),
        Example("a7", "Zoë: Late!\nKim: OK", ("Zoë is late.",)),
        Example("b2", "", ("Nobody speaks.",)),
        Example("c5", "Zoë: Late!\nKim: OK", ("Kim waits.",)),
    ),
}


def list_pairs(source, task, **options):
    return list(read_pairs(source, DataConfig(task=task, **options)))


def write_parallel_files(directory, source, target):
    return f"{write_file(directory, 'a.de', source)},{write_file(directory, 'a.en', target)}"


@pytest.mark.parametrize("task", TASK_SAMPLES)
@pytest.mark.parametrize("windows", [False, True])
def test_published_format_gives_the_expected_examples_and_pairs(tmp_path, task, windows):
    (name, content, lines), *expected = TASK_SAMPLES[task]
    if windows:
        name = name.upper()
        content = "\ufeff" + content.replace("\n", " \r\n").replace('" \r', '"\r')
    path = write_file(tmp_path, name, content)
    assert read_examples(path, task) == expected
    pairs = list_pairs(path, task)
    assert sorted(pair[:2] for pair in pairs) == sorted(
        (example.prompt, reference) for example in expected for reference in example.references
    )
    assert [pair.location.split(" (")[0] for pair in pairs] == [
        f"{path}, line {line}" for line in lines
    ]


@pytest.mark.parametrize(
    ("task", "name", "content", "prompts"),
    [
        ("e2e", "a.csv", f'MR\n"{E2E_SOURCE}"\nname[B]\n', [E2E_SOURCE, "name[B]"]),
        ("e2e", "a,b.txt", f"{E2E_SOURCE}\n", [E2E_SOURCE]),
        ("rnnlg", "a.json", '[["bye()"]]', ["bye()"]),
        ("webnlg", "a.xml", "<entry><mtriple>a|b|c</mtriple></entry>", ["a|b|c"]),
        ("webnlg", "a.jsonl", '{"prompt": "a|b|c\\nc|d|e"}', ["a|b|c\nc|d|e"]),
        ("amr", "a.txt", "(a / b)\n(c / d :mod\n\n (e / f))", ["(a / b)", "(c / d :mod (e / f))"]),
        ("parallel", "a.de", "Ja\n\nJa\n\n", ["Ja", "", "Ja"]),
    ],
)
def test_references_are_required_only_for_training(tmp_path, task, name, content, prompts):
    path = write_file(tmp_path, name, content)
    assert read_examples(path, task) == [
        Example(index, prompt) for index, prompt in enumerate(prompts)
    ]
    with pytest.raises(InputError, match=r"no field|no input with a reference"):
        check_source(path, DataConfig(path, task=task))


@pytest.mark.parametrize(
    ("task", "old", "new", "message"),
    [
        ("e2e", "[Café Nord]", "[Café Nord", r"line 3: Cannot read 'name\[Café"),
        ("rnnlg", "(area)", "(area", r"line 6 \(item 2\): Cannot read"),
        ("rnnlg", '"which area"', "7", "line 6.*'text' must be a string"),
        ("rnnlg", '"which area"', '"a", "b"', "line 6.*has 4 values"),
        ("rnnlg", '"which area",', '"which area"', "line 6: invalid JSON"),
        ("webnlg", "| builtBy ", "", "line 8: Cannot read 'Río_Bridge"),
        ("webnlg", "&amp; Oak built", "& Oak built", "line 10: invalid XML"),
        ("webnlg", "</benchmark>\n", "", "line 20: invalid XML"),
        ("webnlg", "River_Tay | country | Scotland", "", "line 13: .*missing or empty"),
        ("webnlg", "<mtriple>River_Tay | country | Scotland</mtriple>", "", "line 13: .*missing"),
        ("webnlg", "The Tay is", "<text>The Tay</text> is", "line 17: <text> is not allowed here"),
        ("webnlg", "<entries>", "<entries><lex/>", "line 3: <lex> is outside any <entry>"),
        ("webnlg", "lid=", "lang=", "line 4: .*mixes languages"),
        ("webnlg", "UTF-8", "unheard-of", "line 1: .*Save the file as UTF-8"),
        ("amr", "café))", "café)", "line 6: .*bracket is never closed"),
        ("amr", "(r / rain-01)", "", "line 9: this sentence has no graph"),
        ("amr", "# ::save-date", "# ::snt", "line 4: this sentence has no graph"),
        ("summarisation", '"dialogue": ""', '"dialogue": 3', "line 2: 'dialogue' must be a string"),
        ("summarisation", '"id"', '"article"', "line 1: either 'dialogue' or 'article'"),
        ("summarisation", '"id"', '"target"', "line 1: either 'summary' or 'target'"),
        ("summarisation", '"dialogue"', '"chat"', "line 1: there is no field 'dialogue'.*'chat'"),
    ],
)
def test_malformed_entry_is_reported_with_its_file_and_line(tmp_path, task, old, new, message):
    name, content, _ = TASK_SAMPLES[task][0]
    path = write_file(tmp_path, name, content.replace(old, new))
    for read_task in read_examples, list_pairs:
        with pytest.raises(InputError, match=f"{name}, {message}"):
            read_task(path, task)


@pytest.mark.parametrize("task", TASK_SAMPLES)
def test_missing_or_empty_file_is_rejected(tmp_path, task):
    name = TASK_SAMPLES[task][0][0]
    with pytest.raises(InputError, match="no such file"):
        read_examples(str(tmp_path / name), task)
    with pytest.raises(InputError, match=r"is empty|has no <entry>"):
        read_examples(write_file(tmp_path, name, ""), task)


@pytest.mark.parametrize(
    "doctype",
    [
        '[<!ENTITY x SYSTEM "{external_file}">]',
        '[<!ENTITY % y SYSTEM "{external_file}"> %y;]',
        'SYSTEM "{external_file}"',
        '[<!ENTITY y "ha"><!ENTITY x "&y;&y;&y;">]',
    ],
)
def test_xml_entities_are_never_expanded(tmp_path, doctype):
    external_file = write_file(tmp_path, "external.dtd", '<!ENTITY x "text">')
    content = WEBNLG.replace("<benchmark>", f"<!DOCTYPE benchmark {doctype}><benchmark>")
    path = write_file(
        tmp_path, "a.xml", content.format(external_file=external_file).replace("Scotland.", "&x;")
    )
    with pytest.raises(InputError, match=r"a\.xml, line 2: XML entities"):
        read_examples(path, "webnlg")


def test_webnlg_directory_is_read_in_sorted_order_without_merging_entries(tmp_path):
    write_file(tmp_path, "notes.txt", "not data")
    with pytest.raises(InputError, match=r"no \.xml files"):
        read_examples(str(tmp_path), "webnlg")
    write_file(tmp_path, "2/._a.xml", b"\0\5")
    paths = [write_file(tmp_path, name, WEBNLG) for name in ("2/a.XML", "1/deep/b.xml", "1/a.xml")]
    assert [pair.location for pair in list_pairs(str(tmp_path), "webnlg")[::3]] == [
        f"{path}, line 4" for path in reversed(paths)
    ]
    assert len(read_examples(str(tmp_path), "webnlg")) == 6


def test_files_longer_than_one_block_are_read_completely(tmp_path):
    entry = "<entry><mtriple>é | b | {0}</mtriple><lex>é {0}</lex></entry>\n"
    xml = f"<entries>{''.join(map(entry.format, range(3000)))}</entries>"
    path = write_file(tmp_path, "a.xml", xml)
    assert list_pairs(path, "webnlg") == [
        (f"é | b | {index}", f"é {index}", f"{path}, line {index + 1}") for index in range(3000)
    ]
    path = write_file(tmp_path, "a.json", "#" * 200_000 + "\n" + RNNLG)
    assert "line 6" in list_pairs(path, "rnnlg")[0].location


def test_blank_lines_keep_parallel_files_aligned(tmp_path):
    source = write_parallel_files(
        tmp_path, "Ja\tso\n\nJa\u2028\x0cso\nNein\n\n\n", "Yes\r\nOh\r\n\r\nNo"
    )
    assert [pair[:2] for pair in list_pairs(source, "parallel")] == [
        ("Ja\tso", "Yes"),
        ("", "Oh"),
        ("Ja\u2028\x0cso", ""),
        ("Nein", "No"),
    ]
    assert read_examples(source, "parallel")[2:] == [
        Example(2, "Ja\u2028\x0cso"),
        Example(3, "Nein", ("No",)),
    ]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "a\n", r"a\.de, line 2: .* has 3 lines, and .*a\.en has 1\."),
        ("a\n", "a\n\nc", r"a\.en, line 2: .* has 3 lines, and .*a\.de has 1\."),
        ("a\nb\n", b"a\n\xe9\n", r"a\.en, line 2: this is not UTF-8"),
    ],
)
def test_misaligned_files_are_rejected_before_the_first_pair(tmp_path, source, target, message):
    with pytest.raises(InputError, match=message):
        next(
            read_pairs(write_parallel_files(tmp_path, source, target), DataConfig(task="parallel"))
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{0},{0},{0}", "SOURCE_FILE,TARGET_FILE"),
        ("{0},", "SOURCE_FILE,TARGET_FILE"),
        ("{0}", "Name both files"),
        ("{0},{0}.gone", r"\.gone: there is no such file"),
        ("{0},{1}", "is not plain text"),
    ],
)
def test_parallel_source_must_be_two_plain_text_files(tmp_path, source, message):
    source = source.format(write_file(tmp_path, "a.de", "Ja"), write_file(tmp_path, "a.csv", E2E))
    with pytest.raises(InputError, match=message):
        check_source(source, DataConfig(source, task="parallel"))


@pytest.mark.parametrize(
    "header",
    ["Article;Highlights", "document;summary", "source;target", "prompt;references"],
)
def test_default_field_names_are_detected(tmp_path, header):
    path = write_file(tmp_path, "a.csv", f"My data\n\n{header}\nLong, long.;Short.\n")
    assert list_pairs(path, "summarisation") == [("Long, long.", "Short.", f"{path}, line 4")]


def test_explicit_field_names_override_the_defaults(tmp_path):
    row = {"key": 5, "source": "web", "de": "Ja", "en": ["Yes", "", "Aye"]}
    path = write_file(tmp_path, "a.json", json.dumps([row]))
    fields = {"source_field": "de", "target_field": "en"}
    assert [pair.target for pair in list_pairs(path, "parallel", **fields)] == ["Yes", "", "Aye"]
    assert read_examples(path, "parallel", id_field="key", **fields) == [
        Example(5, "Ja", ("Yes", "Aye"))
    ]
    with pytest.raises(InputError, match="no field 'fr'"):
        read_examples(path, "parallel", target_field="fr")
    for option in "source_field", "id_field":
        with pytest.raises(InputError, match="no named fields"):
            read_examples(write_file(tmp_path, "a.xml", WEBNLG), "webnlg", **{option: "key"})


def test_slot_missing_from_the_training_data_is_rejected(tmp_path):
    path = write_file(tmp_path, "a.csv", E2E)
    check_source(path, DataConfig(path, task="e2e", delexicalise="Near, customerRating"))
    check_source(path, DataConfig("other.csv", path, task="e2e", delexicalise="food"))
    with pytest.raises(InputError, match=r"'nmae'.*Choose from: name, customer rating, near\."):
        check_source(path, DataConfig(path, task="e2e", delexicalise="near,nmae"))


def test_digest_depends_on_the_content_of_every_file(tmp_path):
    def compute_digests(directory, source, target):
        write_file(tmp_path / directory, "1/a.xml", source)
        write_file(tmp_path / directory, "2/a.xml", target)
        pair = write_parallel_files(tmp_path / directory, source, target)
        return [
            source_digest(str(tmp_path / directory), DataConfig(task="webnlg")),
            source_digest(pair, DataConfig(task="parallel")),
        ]

    original = compute_digests("original", "ab", "c")
    assert compute_digests("moved", "ab", "c") == original
    for other in ("a", "bc"), ("c", "ab"), ("ab", "d"):
        assert not set(compute_digests("changed", *other)) & set(original)


def make_webnlg(*entries):
    triple = "<modifiedtripleset><mtriple>Tay | country | Scotland</mtriple></modifiedtripleset>"
    return f"<entries>{''.join(f'<entry>{triple}{lexes}</entry>' for lexes in entries)}</entries>"


@pytest.mark.parametrize("attribute", ["", ' lang=""', ' lang="en"'])
def test_multilingual_webnlg_requires_a_language(tmp_path, attribute):
    english, irish = f"<lex{attribute}>A river.</lex>", '<lex lang="ga">Abhainn.</lex>'
    path = write_file(tmp_path, "one.xml", make_webnlg(english + irish))
    write_file(tmp_path, "split/a.xml", make_webnlg(english))
    write_file(tmp_path, "split/b.xml", make_webnlg(irish))
    for source in path, tmp_path / "split":
        with pytest.raises(InputError, match=r"mixes languages \(en, ga\).* --language"):
            read_examples(source, "webnlg")
    assert read_examples(path, "webnlg", language="ga")[0].references == ("Abhainn.",)
    assert read_examples(path, "webnlg", language="EN")[0].references == ("A river.",)
    assert read_examples(tmp_path / "split/b.xml", "webnlg")[0].references == ("Abhainn.",)
    with pytest.raises(InputError, match=r"no reference in language 'br'. Choose from: en, ga"):
        read_examples(path, "webnlg", language="br")


def test_language_is_rejected_for_other_formats(tmp_path):
    with pytest.raises(InputError, match="selects references in WebNLG XML"):
        read_examples(write_file(tmp_path, "a.csv", E2E), "e2e", language="en")


@pytest.mark.parametrize(
    ("task", "field", "items", "expected"),
    [
        ("summarisation", "source", ["We prune. \n", "It works."], "We prune. It works."),
        ("summarisation", "dialogue", ["Al: Hi", "Bo: Bye"], "Al: Hi\nBo: Bye"),
        ("webnlg", "source", ["a | b | c", "a | d | e"], "a | b | c\na | d | e"),
    ],
)
def test_source_may_be_a_list(tmp_path, task, field, items, expected):
    path = write_file(tmp_path, "a.jsonl", json.dumps({field: items, "target": ["One.", "Two."]}))
    [example] = read_examples(path, task)
    assert (example.prompt, example.references) == (expected, ("One.", "Two."))


def test_stray_carriage_return_does_not_shift_aligned_files(tmp_path):
    paths = (
        write_file(tmp_path, "a.de", "eins\rzwei\ndrei\n"),
        write_file(tmp_path, "a.en", "1 2\n3\r4\n"),
    )
    examples = read_examples(",".join(paths), "parallel")
    assert [(example.prompt, *example.references) for example in examples] == [
        ("eins\rzwei", "1 2"),
        ("drei", "3\r4"),
    ]
