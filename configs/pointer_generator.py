"""The summarization models of See et al. (2017). Set `data.train`.

Select a scale and one of `ARMS` as in `--config=configs/pointer_generator.py:cpu,copy`. The `cpu`
scale suits SAMSum. The `paper` scale has the paper's sizes for CNN/DailyMail, but not its Adagrad.
"""

from typing import NamedTuple

import nlg_jax as nlg

ARMS = {
    "attention": "",
    "copy": "copy=True, copy_slots={copy_slots}",
    "coverage": "copy=True, copy_slots={copy_slots}, coverage=True",
}


class Scale(NamedTuple):
    model_options: str
    vocab_size: int
    max_source_length: int
    steps: int
    coverage_start_step: int
    batch_size: int


SCALES = {
    "smoke": Scale("features=16", 100, 32, 2, 1, 4),
    "cpu": Scale("features=128, dropout=0.2", 3000, 256, 1500, 750, 32),
    "paper": Scale(
        "encoder_features=512, embedding_features=128", 50_000, 400, 233_000, 230_000, 16
    ),
}


def get_config(variant: str = "cpu") -> nlg.TrainConfig:
    scale_name, _, arm = variant.partition(",")
    scale = SCALES[scale_name]
    arm = arm or "coverage"
    arm_options = ARMS[arm].format(copy_slots=scale.max_source_length)
    objective = "likelihood"
    if arm == "coverage":
        objective += f" + coverage(start={scale.coverage_start_step})"
    is_paper_scale = scale_name == "paper"
    return nlg.TrainConfig(
        architecture=f"seq2seq({scale.model_options}, {arm_options})",
        vocabulary=nlg.VocabularyConfig(kind="word", size=scale.vocab_size, lossless=False),
        data=nlg.DataConfig(
            task="summarisation", max_source_length=scale.max_source_length, max_target_length=100
        ),
        objective=objective,
        steps=scale.steps,
        batch_size=scale.batch_size,
        optimiser="muon",
        learning_rate=5e-4 if is_paper_scale else 5e-3,
        warmup_steps=scale.steps // 16,
        decay="constant" if is_paper_scale else "linear",
        weight_decay=0.1,
        clip_norm=2.0,
        validate_every=5000 if is_paper_scale else 500,
    )
