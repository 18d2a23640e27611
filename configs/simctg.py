"""SimCTG (Su et al., 2022): likelihood and the contrastive loss. Set `data.train`."""

import nlg_jax as nlg


def get_config(scale: str = "cpu") -> nlg.TrainConfig:
    config = nlg.TrainConfig(
        objective="likelihood + contrastive(margin=0.5)",
        data=nlg.DataConfig(running_text=True),
        checkpoint_every=50,
    )
    match scale:
        case "smoke":
            config.architecture = "gpt2(n_layer=1, n_embd=32, n_head=2, n_positions=160)"
            config.vocabulary.size = 400
            config.steps = 4
            config.batch_size = 4
        case "cpu":
            config.model = "distilbert/distilgpt2"
            # These equal the settings of unlikelihood.py, so that both share one control run.
            config.steps = 200
            config.batch_size = 4
            config.max_length = 150
            config.dropout = 0.0
            config.learning_rate = 8e-5
            config.decay = "linear"
            config.clip_norm = 4.0
        case "paper":
            config.model = "openai-community/gpt2"
            config.steps = 40_000
            config.batch_size = 128
            config.max_length = 256
            config.learning_rate = 2e-5
            config.micro_batches = 4
            config.checkpoint_every = 1000
        case _:
            raise KeyError(scale)
    return config
