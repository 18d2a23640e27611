"""The ablation of See et al. (2017): attention, copying and coverage, without n-gram blocking.

python experiments/pointer_generator.py --train=train.json --test=test.json --workdir=runs/samsum
python experiments/pointer_generator.py --scale=paper --workdir=runs/cnn_dailymail \\
    --train=tfds:cnn_dailymail@train --test=tfds:cnn_dailymail@test
"""

import runner
from evaluation_utils import compute_scores, generate_for_examples

import nlg_jax as nlg

ARMS = ("attention", "copy", "coverage")
OVERLAP_METRICS = ['rouge(stem=True, sentences="punctuation")', "novel_ngrams(2)", "length"]
DUPLICATE_METRICS = [*(f"duplicate_ngrams({n})" for n in (1, 2, 3, 4)), "duplicate_sentences"]


def main() -> None:
    examples = nlg.read_examples(runner.TEST.value, "summarisation")
    decoder = "min_length(35) + beam(4)" if runner.SCALE.value == "paper" else "beam(4)"
    overlap_table: runner.Table = {}
    duplicate_table: runner.Table = {}
    for arm in runner.select_arms(ARMS):
        lm = runner.train_arm("pointer_generator", arm)
        results = generate_for_examples(lm, examples, decoder, max_new_tokens=100)
        overlap_table[arm] = compute_scores(results, OVERLAP_METRICS)
        for name, value in compute_scores(results, DUPLICATE_METRICS).items():
            label = "references" if name.endswith("_references") else arm
            duplicate_table.setdefault(label, {})[name.removesuffix("_references")] = value
    runner.report_tables({"Overlap": overlap_table, "Duplicates, %": duplicate_table})


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.ARMS])
