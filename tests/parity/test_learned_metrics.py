"""Model-based metrics, compared with their reference implementations."""

import json
import sys
from pathlib import Path

import bert_score
import mauve
import numpy as np
import pytest
import torch
import transformers

import nlg_jax as nlg
from nlg_jax.metrics.mauve import compute_mauve_tally
from tests.parity import reference_models


@pytest.mark.parametrize(
    ("encoder", "layer", "idf"),
    [("google-bert/bert-base-uncased", 9, True), ("FacebookAI/roberta-base", 10, False)],
)
def test_bertscore(prompts, encoder, layer, idf, monkeypatch):
    if "roberta" in encoder:
        # transformers 5 ignores the `add_prefix_space=True` that bert-score passes to `encode`.
        def encode_with_space(tokenizer, text):
            return tokenizer.encode(f" {text.strip()}" if text.strip() else "")

        monkeypatch.setattr(bert_score.utils, "sent_encode", encode_with_space)
    texts = [" ".join(prompt.split()[::2]) + " Zoë." for prompt in prompts]
    references = [[prompt, *prompts[:index][-1:]] for index, prompt in enumerate(prompts)]
    rows = [
        {"text": text, "references": group} for text, group in zip(texts, references, strict=True)
    ]
    scores = nlg.evaluate(rows, nlg.bertscore(encoder=encoder, idf=idf)).values()
    expected = bert_score.score(texts, references, model_type=encoder, num_layers=layer, idf=idf)
    errors = np.abs(
        [
            score.tally.rows[:, 0] - values.numpy()
            for score, values in zip(scores, expected, strict=True)
        ]
    )
    print(f"{encoder}: the largest difference in a text's BERTScore is {errors.max():.1e}")
    assert errors.max() < 1e-3


@pytest.mark.parametrize("shift", [0.1, 0.25])
def test_mauve_on_the_same_features(shift):
    generated, human = np.random.default_rng(0).normal(size=(2, 400, 32)) * 0.9 ** np.arange(32)
    generated += shift
    features = {"p_features": human, "q_features": generated}
    expected = [100 * mauve.compute_mauve(**features, seed=seed).mauve for seed in range(8)]
    assert min(expected) <= float(compute_mauve_tally(generated, human, 8)) <= max(expected)


def test_mauve_on_released_generations(request, monkeypatch):
    if (directory := request.config.getoption("--generations")) is None:
        pytest.skip("It needs --generations.")
    tally_arguments = []
    scores = {}

    def record_arguments(*arguments):
        tally_arguments.append(arguments)
        return compute_mauve_tally(*arguments)

    monkeypatch.setattr(
        sys.modules["nlg_jax.metrics.mauve"],
        "compute_mauve_tally",
        record_arguments,
    )
    lm = nlg.load("openai-community/gpt2")
    for name in ("greedy", "nucleus"):
        records = json.loads(Path(directory, f"{name}_result.json").read_bytes())
        rows = [
            {"text": record["generated_result"]["0"], "references": record["reference_text"]}
            for record in records
        ]
        metric = nlg.mauve(featuriser=lm.name, max_length=128)
        scores[name] = score = nlg.evaluate(rows, metric, model=lm)["mauve"]
        features = {"q_features": tally_arguments[-1][0], "p_features": tally_arguments[-1][1]}
        expected = [100 * mauve.compute_mauve(**features, seed=seed).mauve for seed in range(10)]
        print(
            name,
            score,
            f"mauve-text: {np.mean(expected):.2f}, {min(expected):.2f}–{max(expected):.2f}",
        )
        assert min(expected) <= score.value <= max(expected)
    assert scores["greedy"].value < scores["nucleus"].value / 3


def test_embedding_coherence(prompts):
    name = nlg.embedding_coherence().encoder
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        prompts[:2], padding=True, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    expected = torch.cosine_similarity(*(states * inputs.attention_mask[..., None]).sum(1), dim=0)
    [score] = nlg.evaluate(
        [{"prompt": prompts[0], "text": prompts[1]}], "embedding_coherence"
    ).values()
    assert score.value == pytest.approx(expected.item(), abs=1e-4)


def test_entailment():
    name = nlg.entailment().judge
    lm, reference = reference_models.load_with_reference(name)
    pairs = [("Oak is a pub by the river.", "Oak is a pub."), ("Oak is a pub.", "Oak is cheap.")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = [reference(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in pairs]
    np.testing.assert_allclose(lm.classify(pairs), np.stack(expected), atol=1e-3)

    prompt = "name[Oak], eatType[pub], food[French]"
    for text, errors in {
        "Oak is a pub with French food.": [0, 0],
        "Oak is a pub.": [0, 50],
        "Oak is a cheap French pub next to the station.": [100, 0],
    }.items():
        scores = nlg.evaluate([{"prompt": prompt, "text": text}], "entailment", model=lm)
        assert [scores[f"entailment_{kind}"].value for kind in ("invented", "omitted")] == errors
