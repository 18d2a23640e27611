"""SimCTG (Su et al., 2022) makes hidden states isotropic, so that contrastive search repeats less.

python experiments/simctg.py --train=wiki.train.raw --test=wiki.test.raw --workdir=runs/wiki
"""

import runner
from evaluation_utils import compute_scores
from fine_tuning_utils import Passages, compare_with_control, score_continuations

import nlg_jax as nlg

DECODERS = [
    "contrastive_search(k=8, alpha=0.6)",  # The paper's setting.
    "contrastive_search(k=8, alpha=0.8)",  # Tuned on WikiText's validation split at the cpu scale.
]
METRICS = ["rep(2, unit='words')", "diversity(unit='words')"]


def evaluate_model(
    lm: nlg.TextModel, scored_passages: Passages, continued_passages: Passages
) -> dict[str, float]:
    """Returns the model's isotropy, and the diversity of generated and human continuations."""
    texts = [lm.tokenizer.decode(passage[:120]) for passage in scored_passages]
    isotropy = compute_scores(texts, ["isotropy"], model=lm)
    return isotropy | score_continuations(
        lm, continued_passages, DECODERS, METRICS, prompt_length=32, continuation_length=128
    )


def main() -> None:
    compare_with_control("simctg", evaluate_model)


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TRAIN, runner.TEST], optional_flags=[runner.STEPS])
