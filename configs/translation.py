"""Translation with a subword vocabulary. Set `data.train` to SOURCE_FILE,TARGET_FILE.

Select a scale and an arm, transformer or lstm, as in `--config=configs/translation.py:cpu,lstm`.
"""

import nlg_jax as nlg

TRANSFORMER = 'encoder="transformer", decoder="transformer"'
ARCHITECTURES = {
    "smoke": {"transformer": f"{TRANSFORMER}, features=16", "lstm": "features=16"},
    "cpu": {
        "transformer": f"{TRANSFORMER}, features=192, inner_features=384, encoder_layers=3, "
        "decoder_layers=2",
        "lstm": "features=192, dropout=0.2",
    },
    # The Transformer has the "tiny" configuration of Wu et al. (2021).
    "paper": {
        "transformer": f"{TRANSFORMER}, features=128, inner_features=256, encoder_layers=4, "
        "decoder_layers=4, dropout=0.3",
        "lstm": "features=512, encoder_layers=2, decoder_layers=2, dropout=0.3",
    },
}


def get_config(variant: str = "cpu") -> nlg.TrainConfig:
    scale, _, arm = variant.partition(",")
    arm = arm or "transformer"
    steps, batch_size, vocab_size = {
        "smoke": (2, 4, 1000),
        "cpu": (1600 if arm == "transformer" else 600, 128, 5000),
        "paper": (20_000, 256, 10_000),
    }[scale]
    return nlg.TrainConfig(
        architecture=f"seq2seq({ARCHITECTURES[scale][arm]})",
        vocabulary=nlg.VocabularyConfig(size=vocab_size),
        data=nlg.DataConfig(task="parallel"),
        objective="likelihood(label_smoothing=0.1)",
        steps=steps,
        batch_size=batch_size,
        max_length=256,
        optimiser="muon",
        learning_rate=5e-3,
        warmup_steps=steps // 16,
        decay="linear",
        weight_decay=0.1,
    )
