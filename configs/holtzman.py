"""Table 1 of Holtzman et al. (2020), without the beam search rows. Pass prompts with --input."""

import nlg_jax as nlg


def get_config(scale: str = "cpu") -> nlg.SweepConfig:
    model, max_new_tokens = {
        "smoke": ("distilbert/distilgpt2", 8),
        "cpu": ("openai-community/gpt2", 200),
        "paper": ("openai-community/gpt2-large", 200),
    }[scale]
    decoders = [
        "top_p(0.95)",
        "greedy",
        "sample",
        "temperature(0.9)",
        "top_k([40, 640])",
        "temperature(0.7) + top_k(40)",
    ]
    return nlg.SweepConfig(
        models=[model],
        decoders=decoders[:1] if scale == "smoke" else decoders,
        metrics=[
            "generation_perplexity",
            "self_bleu",
            "zipf",
            "loop_rate(convention='script')",
            "length",
        ],
        baseline="human",
        max_new_tokens=max_new_tokens,
    )
