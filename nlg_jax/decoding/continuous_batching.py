"""The device side of continuous batching (Yu et al., 2022). The host scheduler calls it.

A running batch has one slot for each row. Waiting prompts are prefilled in a smaller batch, whose
rows are then written into the slots of finished rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.decoding.hypotheses import Decoded
from nlg_jax.decoding.loop import DecodeLoop, DecodeRequest, get_active_rows
from nlg_jax.runtime.mesh import all_reduce_max, is_tensor_parallel


class RunningBatch(NamedTuple):
    """The rows of a paused decode loop."""

    request: DecodeRequest
    state: Any  # The state of the search, which includes the model state.


class StepLimits(NamedTuple):
    """A run ends after `max_steps`, or after `min_steps` as soon as any row has finished."""

    min_steps: Any
    max_steps: Any


class RunProgress(NamedTuple):
    """The status of each row after `run_steps`."""

    is_active: Any  # [B]
    active_steps: Any  # [B], the decode steps of the run in which each row was active.


def prefill_batch(loop: DecodeLoop, request: DecodeRequest) -> RunningBatch:
    """Prefills `request` and returns its rows before the first decode step."""
    return RunningBatch(request, loop.init_state(request))


def run_steps(
    shared: tuple[DecodeLoop, StepLimits], batch: RunningBatch
) -> tuple[RunningBatch, RunProgress, Decoded]:
    """Resumes the decode loop for several steps.

    Args:
        shared: The arguments that are replicated across devices: the loop and its step limits.
        batch: The rows to decode.

    Returns:
        The updated batch, the status of each row, and the tokens that each row has so far.
    """
    loop, (min_steps, max_steps) = shared
    was_active = get_active_rows(batch.state)

    def should_continue(is_active: jax.Array, step: jax.Array) -> jax.Array:
        return (step < max_steps) & ((step < min_steps) | (is_active == was_active).all())

    state, active_steps = loop.run_while(batch.request, batch.state, should_continue)
    progress = RunProgress(get_active_rows(state), active_steps)
    return batch._replace(state=state), progress, loop.get_results(batch.request, state)


def allocate_slots(loop: DecodeLoop, prefilled: RunningBatch) -> RunningBatch:
    """Allocates the running batch.

    Args:
        loop: The decode loop.
        prefilled: A prefilled batch, which determines the shape of a row.

    Returns:
        A batch of `loop.batch_size` slots, each initialized with row 0 of `prefilled`.
    """

    def repeat_first_row(axis: int, array: jax.Array) -> jax.Array:
        return jnp.repeat(jax.lax.slice_in_dim(array, 0, 1, axis=axis), loop.batch_size, axis)

    return _map_row_arrays(loop, repeat_first_row, prefilled)


def insert_rows(
    loop: DecodeLoop, running: RunningBatch, prefilled: RunningBatch, slots: jax.Array
) -> RunningBatch:
    """Copies prefilled rows into slots of the running batch.

    It loops over the rows, because a scatter makes XLA's CPU backend transpose the whole KV cache.

    Args:
        loop: The decode loop.
        running: The batch to update.
        prefilled: The rows to insert.
        slots: The target slot of each row of `prefilled`, or -1 to skip the row.

    Returns:
        `running`, with those slots overwritten.
    """
    rows = jnp.argsort(slots < 0)
    row_count = jnp.sum(slots >= 0)

    def insert_row(index: jax.Array, running: RunningBatch) -> RunningBatch:
        row = rows[index]
        slot = jnp.maximum(slots[row], 0)

        def write_row(axis: int, target: jax.Array, source: jax.Array) -> jax.Array:
            update = jax.lax.dynamic_slice_in_dim(source, row, 1, axis)
            if is_tensor_parallel():  # This replica may have fewer rows than iterations.
                current = jax.lax.dynamic_slice_in_dim(target, slot, 1, axis)
                update = jax.lax.optimization_barrier(
                    jax.lax.select(index < row_count, update, current)
                )
            return jax.lax.dynamic_update_slice_in_dim(target, update, slot, axis)

        return _map_row_arrays(loop, write_row, running, prefilled)

    return jax.lax.fori_loop(0, all_reduce_max(row_count), insert_row, running)


def _map_row_arrays(
    loop: DecodeLoop, function: Callable[..., jax.Array], *batches: RunningBatch
) -> RunningBatch:
    """Maps `function(batch_axis, *arrays)`. Arrays without a batch axis come from `batches[0]`."""

    def map_subtree(axis: int | None, *subtrees: Any) -> Any:
        if axis is None:
            return subtrees[0]
        return jax.tree.map(lambda *arrays: function(axis, *arrays), *subtrees)

    axes = RunningBatch._make((0, loop.get_row_axes()))
    return jax.tree.map(map_subtree, axes, *batches, is_leaf=lambda axis: axis is None)
