"""A prompt and its continuation are tokenized as one text, and only lists of texts are accepted."""

import collections
import functools
import json
import types

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.text.spacing import restore_leading_spaces
from tests import reference_gpt2

MERGES = [("▁", "a"), ("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁cat", "s"), ("▁", "s")]
MERGES += [("\n", "s"), ("\n", "\n")]
VOCABULARY = [*"▁acts\n", *map("".join, MERGES)]


@pytest.fixture(scope="module")
def prefix_space_lm(tmp_path_factory):
    """A model whose BPE tokenizer adds a prefix space, as that of Llama 2 does."""
    directory = reference_gpt2.write_gpt2(tmp_path_factory.mktemp("prefix_space"))
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return nlg.load(directory)


def to_ids(tokens):
    return [VOCABULARY.index(token) for token in tokens]


def compute_reference_log_probs(tokens):
    _, logits = reference_gpt2.forward(reference_gpt2.create_weights(), tokens)
    return reference_gpt2.log_softmax(logits)


@pytest.mark.parametrize(
    ("prompt", "text", "context", "continuation"),
    [
        ("a", " cat", ["▁a"], ["▁cat"]),
        ("a ", "cat", ["▁a"], ["▁cat"]),
        ("a  ", "cat", ["▁a", "▁"], ["▁cat"]),
        ("a cat", "s", ["▁a"], ["▁cats"]),
        ("a cat", "t", ["▁a", "▁cat"], ["t"]),
        ("a\n\n", "s", ["▁a", "\n"], ["\ns"]),
        ("a cat", "", ["▁a", "▁cat"], []),
        ("cat", "s", [], ["▁cats"]),
        (to_ids(["▁a", "▁cat"]), "s", ["▁a"], ["▁cats"]),
        (to_ids(["▁", "a", "▁cat"]), "t", ["▁", "a", "▁cat"], ["t"]),
    ],
)
def test_score_uses_the_tokens_of_the_joined_text(
    prefix_space_lm, prompt, text, context, continuation
):
    context_ids = to_ids(context) or [reference_gpt2.END_TOKEN]
    expected_ids = to_ids(continuation)
    log_probs = compute_reference_log_probs(context_ids + expected_ids)[len(context_ids) - 1 : -1]
    [scores] = prefix_space_lm.score([text], prompts=[prompt])
    assert scores.tokens.tolist() == expected_ids
    expected = log_probs[range(len(expected_ids)), expected_ids]
    np.testing.assert_allclose(scores.log_prob, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "reference"), [("a", " cat s a"), ("a ", "cat s a"), ("a", "cat s a")]
)
def test_human_row_perplexity_is_independent_of_where_the_space_is_stored(
    prefix_space_lm, prompt, reference
):
    config = nlg.SweepConfig(
        models=[prefix_space_lm],
        prompts=[Example(0, prompt, (reference,))],
        decoders=["sample"],
        metrics=["generation_perplexity"],
        max_new_tokens=2,
    )
    generations = []
    results = nlg.compare(config, on_row=lambda row, texts: generations.extend(texts))
    assert generations[0].prompt + generations[0].text == "a cat s"
    log_probs = compute_reference_log_probs(to_ids(["▁a", "▁cat"]))
    expected = np.exp(-log_probs[[0, 1], to_ids(["▁cat", "▁s"])].mean())
    assert results.rows[0].cells["generation_perplexity"].value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "We saw| the sea",
            "It ended.| Then",
            "Она открыла| окно",
            "나는 학교에| 간다",
            "فتح| الباب",
        ),
        *('He said| "no"', 'He said "no."| Then', "the dogs'| bowls", "It costs| $5", "See| (a)"),
        *("我们去|公园", "今日は、|晴れ", "他说：|OK", "ฉันไป|โรงเรียน", "Well|, no", "It|'s late"),
        *('He said "|no', 'He said "no|" twice', "a well-|known", "Il ouvre l'|eau", "See (|a)"),
        *("वह गया|।", "Line\n|Next", "|Start", "End|"),
    ],
)
def test_stripped_spaces_are_restored_only_between_words(text):
    prompt, continuation = text.split("|")
    assert restore_leading_spaces([prompt], [continuation.lstrip(" ")]) == [continuation]


def test_no_space_is_restored_if_other_continuations_keep_theirs():
    prompts = ["We saw", "It is", "On the", "A light"]
    continuations = [" it", " so", " way", "house"]
    assert restore_leading_spaces(prompts, continuations) == continuations


class DataFrame:
    """Iterates over its column names, as a pandas DataFrame does."""

    columns = ("prompt", "text")

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    "texts",
    [
        DataFrame(),
        {"prompt": ["a", "b"]},
        types.MappingProxyType({"first": "a"}),
        collections.Counter(["a", "b"]),
        {"a", "b"},
        b"ab",
        7,
    ],
    ids=lambda texts: type(texts).__name__,
)
def test_collections_that_do_not_iterate_over_texts_are_rejected(lm, texts):
    evaluate = functools.partial(nlg.evaluate, metrics="length")
    for function in (lm.generate, lm.score, lm.hidden_states, evaluate):
        with pytest.raises(nlg.InputError, match="a list"):
            function(texts)
    with pytest.raises(nlg.InputError, match="prompts must be a list"):
        lm.score(["a", "b"], prompts=texts)


def test_arrays_and_iterators_of_texts_are_accepted():
    for texts in (np.array(["a b", "c"]), iter(["a b", "c"]), {1: "a b", 2: "c"}.values()):
        assert nlg.evaluate(texts, "length")["length"].value == 1.5
