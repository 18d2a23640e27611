"""Unlikelihood for dialogue (Li et al., 2020) on PersonaChat, against further likelihood training.

python experiments/dialogue.py --train=train_self_original_no_cands.txt --workdir=runs/dialogue \\
    --test=valid_self_original_no_cands.txt

The contradictions are rule-based. A context contains a persona sentence or its negation. The reply
that repeats that sentence is coherent, and the opposite reply is incoherent.
"""

import json
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import runner
from evaluation_utils import compare_arms

import nlg_jax as nlg

UNLABELED_ARMS = ("likelihood", "repetition", "vocabulary")
LABELED_ARMS = ("contradiction_control", "contradiction")
METRICS = ["novel_ngrams(3)", "duplicate_ngrams(3)", "unique_tokens", "length"]
PERSONA_PREFIX = "your persona: "
NEGATION_RULES = {
    r"^(i am|i'm) ": r"\1 not ",
    r"^i (like|love|have|work|live|enjoy) ": r"i do not \1 ",
}


class ContradictionExample(NamedTuple):
    """A context with two replies, of which either may be the negated sentence."""

    context: str
    coherent_reply: str
    incoherent_reply: str


def create_contradictions(path: str) -> list[ContradictionExample]:
    """Creates one example per dialogue turn whose persona has a sentence that can be negated.

    Args:
        path: A PersonaChat file.

    Returns:
        The examples. Each context has the persona and only the last message.

    Raises:
        InputError: If no persona sentence matches `NEGATION_RULES`.
    """
    rng = random.Random(0)
    contradictions = []
    for example in nlg.read_examples(path, "personachat"):
        *history, message = example.prompt.splitlines()
        persona = [
            line.removeprefix(PERSONA_PREFIX) for line in history if line.startswith(PERSONA_PREFIX)
        ]
        negation_pairs = [
            (sentence, re.sub(pattern, replacement, sentence))
            for sentence in persona
            for pattern, replacement in NEGATION_RULES.items()
            if re.search(pattern, sentence) and " not " not in sentence
        ]
        if not negation_pairs:
            continue
        original, negated = rng.choice(negation_pairs)
        coherent, incoherent = rng.sample([original, negated], 2)
        lines = [PERSONA_PREFIX + (coherent if line == original else line) for line in persona]
        context = "\n".join([*lines, message])
        contradictions.append(ContradictionExample(context, coherent, incoherent))
    if not contradictions:
        raise nlg.InputError(f"{path} has no persona sentence that the rules can negate.")
    return contradictions


def write_labeled_data() -> str:
    """Writes the real and the rule-based replies of --train with labels, and returns the path."""
    rows = [
        {"context": example.prompt, "reply": reply, "label": "coherent"}
        for example in nlg.read_examples(runner.TRAIN.value, "personachat")
        for reply in example.references
    ]
    for context, coherent, incoherent in create_contradictions(runner.TRAIN.value):
        rows.append({"context": context, "reply": coherent, "label": "coherent"})
        rows.append({"context": context, "reply": incoherent, "label": "contradiction"})
    path = runner.get_output_path("labelled.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def compute_nll(
    lm: nlg.TextModel, contexts: Sequence[str], replies: Sequence[str]
) -> list[np.ndarray]:
    """Returns the [T] negative log-likelihoods of each reply's tokens, given its context."""
    scores = lm.score(list(replies), prompts=list(contexts), progress=False)
    return [-score.log_prob for score in scores]


def compute_perplexity(nll: list[np.ndarray]) -> float:
    """Returns the perplexity over the tokens of all replies."""
    return float(np.exp(np.concatenate(nll).mean()))


def main() -> None:
    arms = runner.select_arms(UNLABELED_ARMS + LABELED_ARMS)
    examples = nlg.read_examples(runner.TEST.value, "personachat")
    real_contexts = [example.prompt for example in examples if example.references]
    real_replies = [example.references[0] for example in examples if example.references]
    contradictions = create_contradictions(runner.TEST.value)
    contexts, coherent_replies, incoherent_replies = zip(*contradictions, strict=True)

    runner.train_arm("dialogue", "base")
    perplexity_table: runner.Table = {}
    for arm in arms:
        train_data = write_labeled_data() if arm in LABELED_ARMS else None
        lm = runner.train_arm("dialogue", arm, train_data=train_data)
        coherent_nll = compute_nll(lm, contexts, coherent_replies)
        incoherent_nll = compute_nll(lm, contexts, incoherent_replies)
        prefers_coherent = [
            coherent.mean() < incoherent.mean()
            for coherent, incoherent in zip(coherent_nll, incoherent_nll, strict=True)
        ]
        perplexity_table[arm] = {
            "real replies": compute_perplexity(compute_nll(lm, real_contexts, real_replies)),
            "coherent": compute_perplexity(coherent_nll),
            "incoherent": compute_perplexity(incoherent_nll),
            f"coherent is lower, % of {len(contexts)}": 100 * np.mean(prefers_coherent),
        }
    reply_table = compare_arms(
        arms, "greedy", task="personachat", metrics=METRICS, max_new_tokens=32
    )
    runner.report_tables({"Replies": reply_table, "Perplexity": perplexity_table})


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.ARMS])
