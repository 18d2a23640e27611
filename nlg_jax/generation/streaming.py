"""Streams the output for one prompt.

The compiled decode loop returns to the host after a few steps, so it needs no host callback.
"""

import functools
import time
from collections.abc import Iterator

import jax
import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Piece
from nlg_jax.decoding.continuous_batching import StepLimits
from nlg_jax.decoding.decode import split_decoder
from nlg_jax.decoding.token_search import TokenSearch
from nlg_jax.generation import batch_plan
from nlg_jax.generation.detokenizer import IncrementalDetokenizer
from nlg_jax.generation.job import GenerationJob
from nlg_jax.generation.outputs import select_hypothesis
from nlg_jax.generation.scheduler import EMPTY_SLOT

# Short enough that the output looks continuous, and much longer than a host round trip.
CHUNK_INTERVAL_SECONDS = 0.08
# No vocabulary has this character, so a tokenizer with byte fallback encodes it as bytes.
PRIVATE_USE_CHARACTER = "\U0010fffd"


def stream_job(job: GenerationJob) -> Iterator[Piece]:
    """Checks that a job can stream, and returns an iterator that runs it.

    Args:
        job: A job with one prompt.

    Returns:
        An iterator of chunks. Only the last chunk has a `finish_reason`.

    Raises:
        InputError: The decoder or the model can revise earlier output. This call raises it, before
            any iteration.
    """
    _, search = split_decoder(job.decoder)
    if not isinstance(search, TokenSearch):
        raise InputError(
            f"{search.name} may change any token until it finishes, so it cannot stream. Use "
            "generate."
        )
    if job.lm.processor is not None and job.lm.processor.preprocessing.delexicalise:
        raise InputError(
            f"{job.lm.name} fills in placeholders after decoding, so it cannot stream. Use "
            "generate."
        )
    return _generate_chunks(job)


def _generate_chunks(job: GenerationJob) -> Iterator[Piece]:
    [prompt] = job.prompts
    detokenizer = IncrementalDetokenizer[int](
        functools.partial(job.output_builder.decode_text, prompt),
        stop_strings=job.stop_strings,
        invalid_byte_tokens=job.lm.tokenizer.encode(PRIVATE_USE_CHARACTER)[-1:],
    )
    plan = job.create_batch_plan()
    rows = np.array([0] + [EMPTY_SLOT] * (plan.num_slots - 1))
    batch = batch_plan.prefill_batch(*plan.get_prefill_arguments(rows))
    num_steps = 1
    token_count = 0
    while True:
        start_time = time.perf_counter()
        limits = StepLimits(np.int32(num_steps), np.int32(num_steps))
        batch, *outputs = batch_plan.run_steps(plan.mesh, (plan.loop, limits), batch)
        progress, decoded = jax.device_get(outputs)
        num_steps = _adapt_step_count(num_steps, time.perf_counter() - start_time)

        hypothesis = select_hypothesis(decoded, 0, 0)
        new_tokens = hypothesis.tokens[token_count : hypothesis.length].tolist()
        token_count += len(new_tokens)
        if not progress.is_active[0]:
            result = job.output_builder.build_result(prompt, 0, hypothesis)
            yield Piece(result.text[detokenizer.offset :], new_tokens, result.finish_reason)
            return
        yield Piece(detokenizer.decode_next(new_tokens), new_tokens, None)


def _adapt_step_count(num_steps: int, elapsed_seconds: float) -> int:
    """Returns the number of steps that take `CHUNK_INTERVAL_SECONDS`, up to twice `num_steps`."""
    target_steps = round(num_steps * CHUNK_INTERVAL_SECONDS / elapsed_seconds)
    return min(max(1, target_steps), 2 * num_steps)
