"""`evaluate`: spec parsing, input formats, signatures and result names."""

import subprocess
import sys

import numpy as np
import pytest

from nlg_jax import metrics
from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Generation
from nlg_jax.metrics import Metric, Score, TokenMetric, evaluate, parse_metrics


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(Metric, "registry", dict(Metric.registry))


def test_every_metric_is_exported_and_its_repr_round_trips():
    built_in = {
        name: cls for name, cls in Metric.registry.items() if cls.__module__.startswith("nlg_jax.")
    }
    for name, cls in built_in.items():
        assert getattr(metrics, name) is cls
        if cls not in (metrics.bleurt, metrics.classifier):  # They have no default checkpoint.
            assert parse_metrics([name, cls, cls(), repr(cls())]) == [cls()]


def test_signature_lists_unit_options_scale_and_size():
    assert evaluate(["a a", "b b"], "seq_rep(1)") == {
        "seq_rep_1": Score(50, "unit=words, n=1, scale=percent, texts=2")
    }
    signature = evaluate([{"text": "a", "tokens": [1]}], "zipf")["zipf"].signature
    assert signature == (
        "unit=tokens, ranks=5000, tokenizer=unknown, tokens=given, scale=exponent, texts=1"
    )


@pytest.mark.parametrize(
    "tokens", [[1, 1], np.array([1, 1]), "[1, 1]", ("a", "a"), [np.int32(1)] * 2]
)
def test_tokens_field_accepts_lists_arrays_and_json(tokens):
    assert evaluate([{"text": "x", "tokens": tokens}], "seq_rep(1)")["seq_rep_1"].value == 50


def test_unused_fields_are_not_validated():
    row = {"text": "a b", "tokens": 57, "prompt": [{"role": "user"}], "references": 1}
    assert evaluate([row], 'length(unit="words")')["length"].value == 2


def test_results_that_share_a_name_are_all_reported():
    specs = ['diversity(convention="simctg")', "diversity", "rep(2)", "rep(3)", "rep(n=2)"]
    scores = evaluate(["a b a b", "c"], [*specs, "self_bleu", "self_bleu(2)"])
    assert list(scores) == [specs[0], "diversity", "rep_2", "rep_3", "self_bleu", "self_bleu_2"]
    assert [scores[name].value for name in specs[:2]] == pytest.approx([100, 200 / 3])


def test_user_defined_metrics():
    class Longest(TokenMetric):
        def measure(self, texts):
            return max(map(len, texts))

    class Exact(Metric):
        def compute(self, corpus):
            pairs = zip(corpus.texts, corpus.references, strict=True)
            return {"hits": sum(text in references for text, references in pairs), "length": 7}

    rows = [{"text": "a b", "references": ["c", "a b"]}, {"text": "c", "references": "cc"}]
    scores = evaluate(rows, ["longest", "length", Exact])
    values = {name: score.value for name, score in scores.items()}
    assert values == {"longest": 2, "length": 1.5, "hits": 1, "length [exact]": 7}
    assert scores["hits"].signature == "scale=unspecified, texts=2"


def test_failed_generations_raise_unless_skipped():
    rows = [Generation(0, "", "a", [1], "length", -1.0), Generation(1, "", "", [], "failed", 0.0)]
    with pytest.raises(InputError, match=r"results\[1\]: this generation failed \(1 of 2"):
        evaluate(rows, "length")
    score = evaluate(rows, "length", skip_failed=True)["length"]
    assert score.value == 1
    assert score.signature.endswith("texts=1, failed_skipped=1")
    with pytest.raises(InputError, match="all failed"):
        evaluate(rows[1:], "length", skip_failed=True)


@pytest.mark.parametrize(
    ("results", "specs", "message"),
    [
        ("a b", ["length"], "list of results"),
        ([], ["length"], "no texts"),
        (["a"], [], "at least one metric"),
        ([{"output": "a"}], ["length"], r"results\[0\] must be .* with 'text'"),
        (["a", {"text": None}], ["length"], r"results\[1\]: 'text' must be a string"),
        ([{"text": "a", "tokens": "a b"}], ["length"], "'tokens' must be a list"),
        ([{"text": "a", "tokens": [[1]]}], ["length"], "'tokens' must be a list"),
        (["a"], ['rep(2, unit="tokens")'], r"needs tokens, and results\[0\] has none"),
        (["a"], ['rep(unit="bytes")'], "unit must be"),
        (["a"], ["rep(0)"], "from 1 to 100"),
        (["a"], ["diversty"], "Did you mean 'diversity'"),
    ],
)
def test_invalid_input_raises(results, specs, message):
    with pytest.raises(InputError, match=message):
        evaluate(results, specs)


def test_text_metrics_and_readers_import_no_heavy_library():
    code = (
        "import sys, nlg_jax.cli.evaluate, nlg_jax.data.prompts, nlg_jax.metrics as metrics;"
        "metrics.evaluate(['a b', 'a c'], ['diversity', 'self_bleu']);"
        "heavy = {'jax', 'grain', 'tensorflow_datasets', 'nltk', 'sacrebleu', 'regex'};"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
