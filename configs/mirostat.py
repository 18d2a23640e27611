"""Mirostat (Basu et al., 2021) at each target surprise. Pass prompts with --input."""

import nlg_jax as nlg


def get_config(scale: str = "cpu") -> nlg.SweepConfig:
    model, max_new_tokens = {
        "smoke": ("distilbert/distilgpt2", 12),
        "cpu": ("openai-community/gpt2", 100),
        "paper": ("openai-community/gpt2", 200),
    }[scale]
    decoders = [
        "mirostat(tau=[2, 3, 4, 6], version=2)",
        "top_k(1000) + mirostat(tau=6, version=2)",  # As in the authors' notebook.
        "sample",  # Truncation cannot raise the surprise above this.
        "mirostat(tau=3)",
    ]
    return nlg.SweepConfig(
        models=[model],
        decoders=["mirostat(tau=3)"] if scale == "smoke" else decoders,
        metrics=["seq_rep(4)"],
        max_new_tokens=max_new_tokens,
        min_new_tokens=max_new_tokens,
    )
