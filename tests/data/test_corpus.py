"""Tokenization of a corpus, and its on-disk cache."""

import concurrent.futures
import itertools
import multiprocessing
import os
import pickle
import random
import re
import signal
import tracemalloc

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data import corpus as corpus_module
from nlg_jax.data.corpus import encode_running_text
from nlg_jax.text.vocabulary import VocabularyConfig, train_vocabulary
from tests.data.corpus_fixtures import NumberTokenizer, prepare_corpus

SPAWN_CONTEXT = multiprocessing.get_context("spawn")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.txt").write_text("5 6 7 8 9\n\n \n70000\n")
    return tmp_path / "a.txt"


def list_segments(corpus, max_length=100):
    return [segment.tolist() for segment in corpus.load_segments(max_length)]


def list_subdirectories(directory):
    return [path for path in directory.iterdir() if path.is_dir()]


def test_documents_get_special_tokens_and_are_split_into_segments(source, tmp_path):
    corpus = prepare_corpus(source, tmp_path)
    assert (corpus.documents, corpus.tokens, corpus.skipped) == (2, 8, 2)
    assert list_segments(corpus, 6) == [[1, 5, 6, 7, 8, 9, 2], [1, 70000, 2]]
    assert list_segments(corpus, 5) == [[1, 5, 6, 7, 8, 9], [9, 2], [1, 70000, 2]]
    assert list_segments(corpus, 2) == [[1, 5, 6], [6, 7, 8], [8, 9, 2], [1, 70000, 2]]
    assert pickle.loads(pickle.dumps(corpus.load_segments(2)))[1].tolist() == [6, 7, 8]


def test_running_text_is_one_document(source, tmp_path):
    corpus = prepare_corpus(source, tmp_path, running_text=True)
    assert (corpus.documents, corpus.tokens, corpus.skipped) == (1, 7, 0)
    assert list_segments(corpus) == [[1, 5, 6, 7, 8, 9, 70000, 2]]


def test_cache_is_reused_after_it_and_its_source_are_moved(source, tmp_path):
    expected = list_segments(prepare_corpus(source, tmp_path / "old"))
    tokenizer = NumberTokenizer()
    cache_directory = (tmp_path / "old").rename(tmp_path / "new")
    moved_source = source.rename(tmp_path / "b.txt")
    corpus = prepare_corpus(moved_source, cache_directory, tokenizer=tokenizer, shuffle=False)
    assert list_segments(corpus) == expected
    assert tokenizer.call_count == 0


def test_each_change_of_the_cache_key_creates_a_separate_store(source, tmp_path, monkeypatch):
    table = tmp_path / "a.csv"
    table.write_text("text,other\n5,6\n")
    first_corpus = prepare_corpus(source, tmp_path)
    prepare_corpus(source, tmp_path, tokenizer=NumberTokenizer("another"))
    prepare_corpus(source, tmp_path, running_text=True)
    prepare_corpus(source, tmp_path, start_token=0)
    prepare_corpus(source, tmp_path, end_token=0)
    assert list_segments(prepare_corpus(table, tmp_path)) == [[1, 5, 2]]
    assert list_segments(prepare_corpus(table, tmp_path, field="other")) == [[1, 6, 2]]
    source.write_text("4")
    assert list_segments(prepare_corpus(source, tmp_path)) == [[1, 4, 2]]
    monkeypatch.setattr(corpus_module, "FORMAT_VERSION", 0)
    prepare_corpus(source, tmp_path)
    assert len(list_subdirectories(tmp_path)) == 9
    assert list_segments(first_corpus)[1] == [1, 70000, 2]


def test_malformed_row_leaves_no_partial_store(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "5"}\n{"body": "6"}\n')
    with pytest.raises(InputError, match="line 2"):
        prepare_corpus(tmp_path / "a.jsonl", tmp_path)
    assert not list_subdirectories(tmp_path)


@pytest.mark.parametrize("file_name", ["tokens.bin", "documents.bin", "corpus.json"])
def test_truncated_store_file_is_detected(source, tmp_path, file_name):
    os.truncate(prepare_corpus(source, tmp_path).path / file_name, 16)
    with pytest.raises(InputError, match="is corrupt"):
        prepare_corpus(source, tmp_path)


@pytest.mark.parametrize("metadata", ["{}", "[]", '{"sizes": [40, 32]}'])
def test_metadata_with_the_wrong_schema_is_detected(source, tmp_path, metadata):
    (prepare_corpus(source, tmp_path).path / "corpus.json").write_text(metadata)
    with pytest.raises(InputError, match="is corrupt"):
        prepare_corpus(source, tmp_path)


class CrashingTokenizer(NumberTokenizer):
    """Kills its process on the second call."""

    def encode(self, text):
        if self.call_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(text)


@pytest.mark.slow
def test_partial_store_of_a_killed_process_is_deleted(source, tmp_path):
    options = {"tokenizer": CrashingTokenizer()}
    process = SPAWN_CONTEXT.Process(target=prepare_corpus, args=(source, tmp_path), kwargs=options)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert len(list_subdirectories(tmp_path)) == 1
    corpus = prepare_corpus(source, tmp_path)
    assert corpus.tokens == 8
    assert list_subdirectories(tmp_path) == [corpus.path]


def prepare_after_barrier(source, directory, barrier):
    """Returns the number of segments, and the number of tokenizer calls in this process."""
    tokenizer = NumberTokenizer()
    barrier.wait()
    corpus = prepare_corpus(source, directory, tokenizer=tokenizer)
    return len(corpus.load_segments(2)), tokenizer.call_count


@pytest.mark.slow
def test_only_one_of_two_concurrent_processes_tokenizes(source, tmp_path):
    source.write_text("5 6 7\n" * 20_000)
    with (
        SPAWN_CONTEXT.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(2, SPAWN_CONTEXT) as pool,
    ):
        barrier = manager.Barrier(2)
        futures = [pool.submit(prepare_after_barrier, source, tmp_path, barrier) for _ in range(2)]
        assert sorted(future.result() for future in futures) == [(40_000, 0), (40_000, 20_000)]


@pytest.mark.parametrize("running_text", [False, True])
def test_peak_memory_is_independent_of_the_corpus_size(source, tmp_path, running_text):
    peaks = []
    for run_index, line_count in enumerate([10, 2000, 10_000]):  # The first run is a warmup.
        source.write_text(f"{run_index}{' 5000' * 20}\n" * line_count)
        tracemalloc.start()
        segments = prepare_corpus(source, tmp_path, running_text=running_text).load_segments(16)
        assert segments[len(segments) - 1][-1] == 2
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 50_000  # The largest corpus has 840 kB of tokens.


class PrefixSpaceTokenizer:
    """Prepends a space to every text and merges line endings, as some pretrained tokenizers do."""

    def encode(self, text):
        return re.findall(r" ?\w+|[^\w\s]+\n*|\s+(?!\S)|\s+", f" {text}")


@pytest.mark.parametrize("kind", ["prefix_space", "bpe", "unigram", "word"])
@pytest.mark.parametrize("seed", range(3))
def test_chunked_encoding_matches_encoding_the_whole_text(kind, seed):
    text = "".join(random.Random(seed).choices("aaabbc.  \n\n", k=10_000)) + " ab" * 1000
    if kind == "prefix_space":
        tokenizer = PrefixSpaceTokenizer()
    else:
        tokenizer = train_vocabulary([text], VocabularyConfig(kind, 350))
    lines = text.splitlines(keepends=True)
    chunks = list(encode_running_text(lines, tokenizer, chunk_length=300, context_length=64))
    assert list(itertools.chain(*chunks)) == tokenizer.encode(text)
    assert max(map(len, chunks)) < 400
