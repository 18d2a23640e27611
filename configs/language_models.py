"""Language models from n-grams to Transformer-XL, with one vocabulary. Set `data.train`.

Select a scale and one of `ARMS` as in `--config=configs/language_models.py:cpu,kneser_ney`.
"""

from typing import NamedTuple

import nlg_jax as nlg

ARMS = ("kneser_ney", "log_linear", "feed_forward", "transformer", "xl_no_memory", "xl")
SEGMENTS_PER_ROW = 4  # The training sequence length, in Transformer-XL segments.


class Scale(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_layers: int
    segment_length: int
    batch_size: int
    steps: int
    dropout: float


SCALES = {
    "smoke": Scale(1000, 8, 1, 4, 2, 2, 0.1),
    "cpu": Scale(4000, 128, 2, 64, 16, 350, 0.1),
    "paper": Scale(16_000, 512, 8, 128, 64, 50_000, 0.1),
}


def get_config(variant: str = "cpu") -> nlg.TrainConfig:
    scale_name, _, arm = variant.partition(",")
    scale = SCALES[scale_name]
    arm = arm or "xl"
    common = {
        "vocabulary": nlg.VocabularyConfig(size=scale.vocab_size),
        "data": nlg.DataConfig(running_text=True),
    }
    if arm == "kneser_ney":
        return nlg.TrainConfig(architecture="kneser_ney(order=5)", **common)
    nnlm_options = f"order=5, features={scale.hidden_size // 4}"
    xl_options = (
        f"features={scale.hidden_size}, layers={scale.num_layers}, segment={scale.segment_length}"
    )
    architecture = {
        "log_linear": f"feed_forward({nnlm_options}, hidden=0)",
        "feed_forward": f"feed_forward({nnlm_options}, hidden={scale.hidden_size})",
        "transformer": f"gpt2(n_embd={scale.hidden_size}, n_layer={scale.num_layers}, n_head=4)",
        "xl_no_memory": f"transformer_xl({xl_options}, memory=0)",
        "xl": f"transformer_xl({xl_options}, memory={scale.segment_length})",
    }[arm]
    # The Transformer's context equals Transformer-XL's segment plus memory. The batch size
    # compensates, so that every arm has the same number of tokens per step.
    num_segments = 2 if arm == "transformer" else SEGMENTS_PER_ROW
    is_shallow = arm in ("log_linear", "feed_forward")  # These converge far more slowly with Muon.
    return nlg.TrainConfig(
        architecture=architecture,
        dropout=scale.dropout,
        steps=scale.steps,
        batch_size=scale.batch_size * SEGMENTS_PER_ROW // num_segments,
        max_length=scale.segment_length * num_segments,
        optimiser="adamw" if is_shallow else "muon",
        learning_rate=2e-2 if is_shallow and scale_name == "cpu" else 3e-3,
        warmup_steps=scale.steps // 16,
        decay="linear",
        weight_decay=0.1,
        **common,
    )
