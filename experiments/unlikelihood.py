"""Unlikelihood training (Welleck et al., 2020) reduces repetition under greedy decoding.

python experiments/unlikelihood.py --train=wiki.train.raw --test=wiki.test.raw --workdir=runs/wiki
"""

import runner
from fine_tuning_utils import Passages, compare_with_control, score_continuations

import nlg_jax as nlg

METRICS = ["seq_rep(4)", "unique_tokens"]


def evaluate_model(
    lm: nlg.TextModel, scored_passages: Passages, continued_passages: Passages
) -> dict[str, float]:
    """Returns the repetition metrics of greedy and human continuations."""
    del scored_passages
    return score_continuations(
        lm, continued_passages, ["greedy"], METRICS, prompt_length=50, continuation_length=100
    )


def main() -> None:
    compare_with_control("unlikelihood", evaluate_model)


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.STEPS])
