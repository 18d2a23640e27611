"""Twelve decoder settings and three seeds on GPT-2. Pass prompts with --input.

nlg-jax compare --config=configs/sweep.py --input=prompts.jsonl
"""

import nlg_jax as nlg


def get_config() -> nlg.SweepConfig:
    return nlg.SweepConfig(
        models=["openai-community/gpt2"],
        decoders=[
            "top_p([0.95, 0.9, 0.8])",  # The first setting is the baseline.
            "greedy",
            "temperature([0.7, 1.0])",
            "top_k([10, 40])",
            "typical(0.2)",
            "mirostat(tau=[3, 5])",
            "contrastive_search(k=4, alpha=0.6)",
        ],
        seeds=[0, 1, 2],
        max_new_tokens=128,
        workdir="runs/sweep",
    )
