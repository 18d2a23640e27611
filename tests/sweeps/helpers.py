"""A small sweep. Tests share its shapes, so that they also share compiled functions."""

import nlg_jax as nlg
from nlg_jax.data.prompts import Example

PROMPTS = [
    Example(f"p{index}", "ab"[index % 2] * (index + 1), (f" text {index} " * 3,))
    for index in range(6)
]


def create_config(model, workdir, **overrides):
    defaults = {
        "models": [model],
        "decoders": ["top_p(0.9)"],
        "metrics": ["seq_rep(1)"],
        "prompts": PROMPTS,
        "max_new_tokens": 8,
        "batch_size": 4,
        "workdir": workdir,
    }
    return nlg.SweepConfig(**defaults | overrides)


def read_first_seed(results, row_index):
    return next(results.read_generations(results.rows[row_index]))
