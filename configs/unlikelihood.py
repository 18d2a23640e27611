"""Token- and sequence-level unlikelihood, alternated as in Welleck et al. (2020).

Set `data.train`.
"""

import nlg_jax as nlg


def get_config(scale: str = "cpu") -> nlg.TrainConfig:
    settings = {
        "smoke": {
            "architecture": "gpt2(n_layer=1, n_embd=32, n_head=2, n_positions=160)",
            "vocabulary": nlg.VocabularyConfig(size=400),
            "steps": 4,
            "batch_size": 4,
        },
        "cpu": {
            "model": "distilbert/distilgpt2",
            "steps": 200,
            "batch_size": 4,
            # The length of a rollout, so that the likelihood loss covers the same positions.
            "max_length": 150,
            "dropout": 0.0,
            "learning_rate": 8e-5,
            "decay": "linear",
            # Clipping at 1 would give the small sequence-level gradients the norm of all others.
            "clip_norm": 4.0,
        },
        # The paper pretrains a word-level model. These are its 1,500 fine-tuning steps.
        "paper": {
            "model": "openai-community/gpt2-medium",
            "steps": 1500,
            "batch_size": 32,
            "max_length": 512,
            "learning_rate": 2e-5,
            "micro_batches": 4,
        },
    }
    # The paper sets both weights to 1. In a short run, these give a lower validation perplexity.
    token_alpha, sequence_alpha = (0.25, 2) if scale == "cpu" else (1, 1)
    return nlg.TrainConfig(
        objective=f"mix(likelihood + unlikelihood(alpha={token_alpha}), "
        f"sequence_unlikelihood(n=4, alpha={sequence_alpha}), rate=0.5)",
        data=nlg.DataConfig(running_text=True),
        checkpoint_every=50,
        **settings[scale],
    )
