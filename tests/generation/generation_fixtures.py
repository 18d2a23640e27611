"""Options and models that let the generation tests share compiled functions."""

import dataclasses

import numpy as np

from tests import reference_decoders, reference_gpt2

VOCAB_SIZE = reference_gpt2.END_TOKEN + 1
# With these options, all calls on the `lm` fixture with few short prompts compile only once.
SAMPLING_OPTIONS = {"decoder": "top_p(0.9)", "max_new_tokens": 32}
SCRIPT_LENGTH = 12
SCRIPT_OPTIONS = {"decoder": "sample", "max_new_tokens": SCRIPT_LENGTH}


def create_scripted_lm(lm, text):
    """Returns `lm` with a model that generates the bytes of `text` and then the end token.

    Call it with `SCRIPT_OPTIONS` and a one-token prompt. The logits are so peaked that sampling is
    deterministic.
    """
    tokens = list(text.encode())[:SCRIPT_LENGTH]
    tokens += [reference_gpt2.END_TOKEN] * (SCRIPT_LENGTH - len(tokens))
    logits = 30 * np.eye(VOCAB_SIZE)[tokens]
    table = logits[:, None].repeat(VOCAB_SIZE, axis=1)
    return dataclasses.replace(lm, model=reference_decoders.make_table_model(table))
