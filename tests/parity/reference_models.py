"""Runs the same inputs through an nlg_jax model and its reference in transformers."""

import jax
import numpy as np
import torch
import transformers

import nlg_jax as nlg
from nlg_jax.ops.forward import forward_batch

BATCH_SIZE = 10


def load_with_reference(source, **load_options):
    """Returns the checkpoint as a `TextModel` and as a float32 transformers model."""
    lm = nlg.load(source, **load_options)
    if lm.processor is not None:
        auto_class = transformers.AutoModelForSeq2SeqLM
    elif isinstance(lm.model, nlg.MaskedModel):
        auto_class = transformers.AutoModelForMaskedLM
    elif hasattr(lm.model, "classify"):
        auto_class = transformers.AutoModelForSequenceClassification
    else:
        auto_class = transformers.AutoModelForCausalLM
    reference = auto_class.from_pretrained(source, dtype=torch.float32)
    return lm, reference.eval().requires_grad_(False)


def compute_max_logit_error(lm, reference, tokens, source_tokens=None):
    """Returns the largest absolute logit difference for one sequence, and its source if any."""
    token_ids = np.array([tokens])
    source = None
    reference_inputs = {"input_ids": torch.tensor([source_tokens or tokens])}
    if source_tokens is not None:
        reference_inputs["decoder_input_ids"] = torch.tensor(token_ids)
        source = nlg.Source(np.array([source_tokens]), np.ones((1, len(source_tokens)), bool))
    positions = np.indices(token_ids.shape)[1]
    batch = nlg.Batch(token_ids, token_ids, positions, np.ones_like(token_ids), source)
    expected = reference(**reference_inputs).logits.numpy()
    return np.abs(np.asarray(_compute_logits(lm.model, batch)) - expected).max()


def generate(reference, prompts, end_tokens, **options):
    """Returns the ids that transformers generates for each prompt, up to the first end token."""
    is_encoder_decoder = reference.config.is_encoder_decoder
    defaults = {"do_sample": False, "eos_token_id": end_tokens, "pad_token_id": end_tokens[0]}
    padding = {"batch_first": True, "padding_side": "right" if is_encoder_decoder else "left"}
    results = []
    for start in range(0, len(prompts), BATCH_SIZE):
        rows = [torch.tensor(prompt) for prompt in prompts[start : start + BATCH_SIZE]]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, **padding)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], **padding)
        output = reference.generate(tokens, attention_mask=mask, **defaults | options)
        prompt_length = 1 if is_encoder_decoder else tokens.shape[1]
        for row in output[:, prompt_length:].tolist():
            lengths = (index + 1 for index, token in enumerate(row) if token in end_tokens)
            results.append(row[: next(lengths, len(row))])
    return results


def encode_input(lm, prompt):
    """Returns the model's input ids for `prompt`, including special tokens."""
    if lm.processor is None:
        return lm.encode_prompt(prompt)
    return lm.read_inputs([prompt])[0].features[:, 0].tolist()


@jax.jit
def _compute_logits(model, batch):
    return forward_batch(model, batch).logits()
