"""Translation with objectives that reduce exposure bias. Set `data.train` to SOURCE,TARGET.

Select a scale and an arm as in `--config=configs/exposure_bias.py:cpu,mixer`. The arm "base" trains
from scratch. For the arms of `create_objectives`, set `model` to the workdir of "base".
"""

from typing import NamedTuple

import nlg_jax as nlg

TRANSFORMER = 'encoder="transformer", decoder="transformer"'


class Scale(NamedTuple):
    hidden_size: int
    num_layers: int
    vocab_size: int
    batch_size: int
    base_steps: int
    fine_tuning_steps: int
    rollout_length: int


SCALES = {
    "smoke": Scale(16, 1, 1000, 4, 2, 2, 4),
    "cpu": Scale(128, 2, 3000, 64, 700, 120, 32),
    "paper": Scale(256, 4, 10_000, 256, 20_000, 3000, 64),
}


def create_objectives(steps: int, rollout_length: int) -> dict[str, str]:
    """Returns the objective spec of each arm.

    Each scheduled sampling arm ends at a teacher forcing rate of about 0.5. MIXER's last stage has
    no teacher forcing.
    """
    return {
        "likelihood": "likelihood",
        "linear": f"scheduled_sampling(c={0.5 / steps:.6g})",
        "exponential": f'scheduled_sampling("exponential", k={0.5 ** (1 / steps):.6g})',
        "inverse_sigmoid": f'scheduled_sampling("inverse_sigmoid", k={max(1, steps // 4)})',
        "mixer": f"mixer(length=15, stage={max(1, steps // 6)}, continuation={rollout_length})",
        "policy_gradient": f"policy_gradient(beta=0.002, continuation={rollout_length})",
    }


def get_config(variant: str = "cpu") -> nlg.TrainConfig:
    scale_name, _, arm = variant.partition(",")
    scale = SCALES[scale_name]
    common = {"data": nlg.DataConfig(task="parallel"), "max_length": 256, "decay": "linear"}
    if arm in ("", "base"):
        sizes = (
            f"features={scale.hidden_size}, encoder_layers={scale.num_layers}, "
            f"decoder_layers={scale.num_layers}, inner_features={2 * scale.hidden_size}"
        )
        return nlg.TrainConfig(
            architecture=f"seq2seq({TRANSFORMER}, {sizes})",
            vocabulary=nlg.VocabularyConfig(size=scale.vocab_size),
            steps=scale.base_steps,
            batch_size=scale.batch_size,
            optimiser="muon",
            learning_rate=5e-3,
            warmup_steps=scale.base_steps // 16,
            weight_decay=0.1,
            **common,
        )
    batch_size = scale.batch_size
    if arm == "policy_gradient":  # It draws 4 samples per example.
        batch_size //= 4
    return nlg.TrainConfig(
        model="base",
        objective=create_objectives(scale.fine_tuning_steps, scale.rollout_length)[arm],
        steps=scale.fine_tuning_steps,
        batch_size=batch_size,
        learning_rate=1e-4,
        warmup_steps=scale.fine_tuning_steps // 10,
        seed=1,
        **common,
    )
