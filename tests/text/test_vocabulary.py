"""Vocabulary training."""

import collections
import itertools
import subprocess
import sys
import tracemalloc

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary

KINDS = ["bpe", "unigram", "character", "word"]
WORD_COUNTS = {"low": 5, "lower": 2, "newest": 6, "widest": 3}


def train_tokenizer(texts, **options):
    return train_vocabulary(texts, VocabularyConfig(**options))


def tokenize(tokenizer, text):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text)]


def test_bpe_merges_a_most_frequent_pair_at_each_step():
    texts = list(collections.Counter(WORD_COUNTS).elements())
    alphabet = set("".join(texts)) | set(" \n\t")
    words = {word: list(word) for word in WORD_COUNTS}
    merged_counts = []
    for merge_count in range(1, 7):
        counts = collections.Counter()
        for word, symbols in words.items():
            for left, right in itertools.pairwise(symbols):
                counts[left + right] += WORD_COUNTS[word]
        tokenizer = train_tokenizer(texts, lossless=False, size=3 + len(alphabet) + merge_count)
        next_words = {word: tokenize(tokenizer, word) for word in words}
        (new_token,) = set(itertools.chain(*next_words.values())) - set(
            itertools.chain(*words.values())
        )
        assert counts[new_token] == max(counts.values())
        merged_counts.append(counts[new_token])
        words = next_words
        if merge_count == 4:  # Holds for either order of the ties: e+s or s+t, and l+o or o+w.
            assert tokenize(tokenizer, "lowest") == ["low", "est"]
    assert merged_counts[:3] == [9, 9, 7]


def test_character_vocabulary_has_one_id_for_each_character():
    assert tokenize(train_tokenizer(["naïve cat"], kind="character"), "a cat\nï") == list(
        "a cat\nï"
    )


def test_word_vocabulary_keeps_the_most_frequent_words():
    tokenizer = train_tokenizer([" a a a <unk> <unk> c"], kind="word", lossless=False, size=7)
    assert tokenizer.unknown_token not in tokenizer.encode(" a <unk>\n a")
    assert tokenizer.encode(" c") == [tokenizer.unknown_token]
    assert tokenizer.decode(tokenizer.encode(" a c a")) == " a <unk> a"


def test_lossless_word_vocabulary_splits_unknown_word_into_characters():
    tokenizer = train_tokenizer(["the cat sat"], kind="word")
    assert tokenize(tokenizer, "the dog sat\nthe") == [
        "the",
        " ",
        "d",
        "o",
        "g",
        " sat",
        "\n",
        "the",
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text", ["a", "x" * 70_000, "你好世界", "<0x41>\n<end of text> a"], ids=len
)
def test_degenerate_corpus_gives_a_lossless_tokenizer(kind, text):
    tokenizer = train_tokenizer([text], kind=kind)
    assert tokenizer.decode(tokenizer.encode(f"{text} b\t")) == f"{text} b\t"


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word"])
@pytest.mark.parametrize("reserved", ["", "\u2585", "\u2581", "\0"])
def test_end_of_long_line_is_used_for_training(kind, reserved):
    line = "one two " * 1000 + reserved + " zebra" * 200
    assert tokenize(train_tokenizer([line], kind=kind), " zebra") == [" zebra"]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word"])
def test_size_includes_special_and_byte_tokens(kind):
    words = map("".join, itertools.product("abcdef", repeat=3))
    assert train_tokenizer([" ".join(words)] * 3, kind=kind, size=290).vocab_size == 290


def test_sampling_covers_whole_corpus_in_bounded_memory():
    texts = (f" {'early' if index < 25_000 else 'late'} {index}" for index in range(50_000))
    tracemalloc.start()
    tokenizer = train_tokenizer(texts, kind="word", sample_size=100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert tokenize(tokenizer, " early late") == [" early", " late"]
    assert tokenizer.vocab_size == 261 + 2 + 100
    assert peak < 500_000  # All the texts would take 3 MB.


@pytest.mark.slow
def test_training_is_silent_and_deterministic_across_processes():
    script = f"""
import hashlib, pathlib, random, tempfile
from nlg_jax.text.sentencepiece import FILE_NAME
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary
random.seed(0)
texts = ["".join(random.choices("abcdefg  ", k=60)) for _ in range(300)]
for kind in {KINDS}:
    with tempfile.TemporaryDirectory() as directory:
        tokenizer = train_vocabulary(texts, VocabularyConfig(kind, 400, sample_size=200))
        tokenizer.save(directory)
        print(hashlib.sha256(pathlib.Path(directory, FILE_NAME).read_bytes()).hexdigest())
"""
    first, second = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert first.stdout == second.stdout
    assert len(first.stdout.splitlines()) == len(KINDS)
    assert first.stderr == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "bpee"}, "Did you mean 'bpe'"),
        ({"size": 100}, "from 262 to"),
        ({"size": 10**9}, "to 1000000"),
        ({"size": 263}, "Raise the size above 268"),
        ({"size": 263, "kind": "unigram"}, "Raise the size above 268"),
        ({"character_coverage": 0.5}, "character_coverage"),
        ({"sample_size": 0}, "sample_size"),
    ],
)
def test_invalid_config_raises(options, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(["abc def"], **options)


@pytest.mark.parametrize("texts", [[], ["", " \n"]])
def test_blank_corpus_raises(texts):
    with pytest.raises(InputError, match="no text"):
        train_tokenizer(texts)
