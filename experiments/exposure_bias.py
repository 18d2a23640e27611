"""Scheduled sampling, MIXER and policy gradient on Multi30k, against further likelihood training.

python experiments/exposure_bias.py --train=train.de,train.en --workdir=runs/exposure \\
    --test=test_2016_flickr.de,test_2016_flickr.en

Every arm fine-tunes the same likelihood-trained base model for the same number of steps.
"""

import runner
from evaluation_utils import compare_arms

ARMS = ("likelihood", "linear", "exponential", "inverse_sigmoid", "mixer", "policy_gradient")
METRICS = ["bleu", 'bleu(level="sentence")', "seq_rep(2)", "length"]


def main() -> None:
    arms = runner.select_arms(ARMS)
    for arm in ["base", *arms]:
        runner.train_arm("exposure_bias", arm)
    table = compare_arms(
        [*arms, "base"], "greedy", task="parallel", metrics=METRICS, max_new_tokens=64
    )
    runner.report_tables({"Test": table})


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.ARMS])
