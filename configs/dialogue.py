"""Unlikelihood for dialogue: a Transformer with a copy mechanism on PersonaChat. Set `data.train`.

Select a scale and an arm as in `--config=configs/dialogue.py:cpu,repetition`. The arm "base" trains
from scratch. For the other arms, set `model` to the workdir of "base". The two contradiction arms
need a `label` field in the data.
"""

from typing import NamedTuple

import nlg_jax as nlg

TRANSFORMER = 'encoder="transformer", decoder="transformer", copy=True'


class Scale(NamedTuple):
    hidden_size: int
    num_layers: int
    vocab_size: int
    batch_size: int
    base_steps: int
    fine_tuning_steps: int
    rollout_length: int
    max_source_length: int


SCALES = {
    "smoke": Scale(16, 1, 1000, 4, 2, 2, 4, 96),
    "cpu": Scale(128, 2, 2000, 32, 600, 150, 24, 96),
    "paper": Scale(512, 6, 8000, 256, 20_000, 3000, 32, 512),
}


def get_config(variant: str = "cpu") -> nlg.TrainConfig:
    scale_name, _, arm = variant.partition(",")
    scale = SCALES[scale_name]
    data = nlg.DataConfig(task="personachat", max_source_length=scale.max_source_length)
    common = {"data": data, "batch_size": scale.batch_size, "decay": "linear"}
    if arm in ("", "base"):
        sizes = (
            f"features={scale.hidden_size}, encoder_layers={scale.num_layers}, "
            f"decoder_layers={scale.num_layers}, inner_features={2 * scale.hidden_size}"
        )
        return nlg.TrainConfig(
            architecture=f"seq2seq({TRANSFORMER}, {sizes})",
            vocabulary=nlg.VocabularyConfig(size=scale.vocab_size),
            steps=scale.base_steps,
            optimiser="muon",
            learning_rate=3e-3,
            warmup_steps=scale.base_steps // 16,
            weight_decay=0.1,
            **common,
        )
    data.label_field = "label" if arm.startswith("contradiction") else ""
    rollout = f"continuation={scale.rollout_length}"
    objective = {
        "likelihood": "likelihood",
        "repetition": f"mix(likelihood, repetition_unlikelihood(3, {rollout}))",
        "vocabulary": f"likelihood + vocabulary_unlikelihood(alpha=10, {rollout})",
        "contradiction_control": "likelihood + contradiction_unlikelihood(alpha=0)",
        "contradiction": "likelihood + contradiction_unlikelihood",
    }[arm]
    return nlg.TrainConfig(
        model="base",
        objective=objective,
        steps=scale.fine_tuning_steps,
        learning_rate=3e-4,
        seed=1,
        **common,
    )
