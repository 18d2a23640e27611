"""An LSTM and a Transformer on Multi30k: BLEU by beam width and by source length.

python experiments/translation.py --train=train.de,train.en --workdir=runs/multi30k \\
    --test=test_2016_flickr.de,test_2016_flickr.en
"""

from collections.abc import Sequence

import runner
from evaluation_utils import compute_scores, generate_for_examples

import nlg_jax as nlg

ARMS = ("lstm", "transformer")
BEAM_WIDTHS = (1, 2, 5, 10, 20)
DEFAULT_BEAM_WIDTH = 5
SOURCE_LENGTH_BUCKETS = {
    "1-8": range(9),
    "9-12": range(9, 13),
    "13-16": range(13, 17),
    "17+": range(17, 10**6),
}


def compute_bleu(results: Sequence[nlg.Generation]) -> float:
    """Returns lowercased corpus BLEU."""
    return compute_scores(results, ["bleu(lowercase=True)"])["bleu"]


def compute_bleu_by_source_length(results: Sequence[nlg.Generation]) -> dict[str, float]:
    """Returns the BLEU of each nonempty bucket, keyed by its label and its number of sentences."""
    scores = {}
    for label, lengths in SOURCE_LENGTH_BUCKETS.items():
        bucket = [result for result in results if len(result.prompt.split()) in lengths]
        if bucket:
            scores[f"{label} ({len(bucket)})"] = compute_bleu(bucket)
    return scores


def main() -> None:
    examples = nlg.read_examples(runner.TEST.value, "parallel")
    widths = [DEFAULT_BEAM_WIDTH] if runner.SCALE.value == "smoke" else BEAM_WIDTHS
    width_table: runner.Table = {}
    length_table: runner.Table = {}
    for arm in runner.select_arms(ARMS):
        lm = runner.train_arm("translation", arm)
        results = {
            width: generate_for_examples(lm, examples, f"beam({width})", max_new_tokens=80)
            for width in widths
        }
        width_table[arm] = {str(width): compute_bleu(results[width]) for width in widths}
        length_table[arm] = compute_bleu_by_source_length(results[DEFAULT_BEAM_WIDTH])
    runner.report_tables(
        {"BLEU by beam width": width_table, "BLEU by source words (sentences)": length_table}
    )


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.ARMS])
