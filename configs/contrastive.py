"""Contrastive decoding and search, as compared by Su and Xu (2022). Pass prompts with --input."""

import nlg_jax as nlg

DISTILGPT2 = "distilbert/distilgpt2"
GPT2_SMALL = "openai-community/gpt2"


def get_config(scale: str = "cpu") -> nlg.SweepConfig:
    expert, amateur, max_new_tokens = {
        "smoke": (DISTILGPT2, DISTILGPT2, 8),
        "cpu": (GPT2_SMALL, DISTILGPT2, 64),
        "paper": ("openai-community/gpt2-xl", GPT2_SMALL, 256),
    }[scale]
    decoders = [
        f"contrastive_decoding(amateur={amateur!r})",  # The baseline.
        "greedy",
        "top_p(0.95)",
        "contrastive_search(k=5, alpha=0.6)",
        f"contrastive_decoding(amateur={amateur!r}, amateur_context='prompt')",
    ]
    metrics = ["diversity(convention='simctg')", "likelihood_coherence"]
    learned_metrics = [f"mauve(featuriser={GPT2_SMALL!r}, max_length=128)", "embedding_coherence"]
    return nlg.SweepConfig(
        models=[expert],
        decoders=decoders[:1] if scale == "smoke" else decoders,
        metrics=metrics if scale == "smoke" else metrics + learned_metrics,
        max_new_tokens=max_new_tokens,
        min_new_tokens=max_new_tokens,  # Li et al. (2023) ban the end token.
    )
