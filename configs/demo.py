"""The sweep of `make demo`: four decoders on GPT-2 small, over the bundled prompts.

Greedy and beam search loop, plain sampling is incoherent, and truncated sampling avoids both.
"""

import nlg_jax as nlg


def get_config() -> nlg.SweepConfig:
    return nlg.SweepConfig(
        models=["openai-community/gpt2"],
        decoders=["greedy", "beam(4)", "sample", "top_p(0.8)"],
        metrics=["generation_perplexity", "seq_rep(4)", "diversity"],
        max_new_tokens=64,
    )
