"""Nine decoders, for the models that experiments/survey.py trains. Pass --model and --input.

The script adds contrastive decoding, with a trigram model of the training text as the amateur.
"""

import nlg_jax as nlg

DISTILGPT2 = "distilbert/distilgpt2"
GPT2_LARGE = "openai-community/gpt2-large"


def get_config(scale: str = "cpu") -> nlg.SweepConfig:
    if scale == "smoke":
        metrics = ["diversity(unit='words')", "generation_perplexity"]
        return nlg.SweepConfig(decoders=["top_p(0.95)"], metrics=metrics, max_new_tokens=8)
    scorer, max_new_tokens = {"cpu": (DISTILGPT2, 40), "paper": (GPT2_LARGE, 128)}[scale]
    return nlg.SweepConfig(
        decoders=[
            "greedy",
            "beam(4)",
            "sample",
            "temperature(0.7)",
            "top_k(40)",
            "top_p(0.95)",
            "typical(0.2)",
            "mirostat(tau=3)",
            "contrastive_search(k=4, alpha=0.6)",
        ],
        metrics=[
            "diversity(unit='words')",
            f"generation_perplexity(scorer={scorer!r})",
            "embedding_coherence",
            *(["mauve"] if scale == "paper" else []),
        ],
        max_new_tokens=max_new_tokens,
        min_new_tokens=max_new_tokens,
    )
