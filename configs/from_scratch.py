"""A small language model and vocabulary trained from scratch. Set `data.train`.

Select the model as in `--config=configs/from_scratch.py:transformer` or `:lstm`.
"""

import nlg_jax as nlg

ARCHITECTURES = {
    "transformer": "gpt2(n_layer=4, n_embd=256, n_head=4)",
    "lstm": "lstm(layers=2, features=256)",
}


def get_config(model_type: str = "transformer") -> nlg.TrainConfig:
    return nlg.TrainConfig(
        architecture=ARCHITECTURES[model_type],
        vocabulary=nlg.VocabularyConfig(kind="bpe", size=8000),
        steps=3000,
        batch_size=8,
        max_length=512 if model_type == "transformer" else 128,  # Also sets GPT-2's context length.
        warmup_steps=100,
        decay="cosine",
    )
