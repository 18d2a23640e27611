"""The continuous batching scheduler: assigns rows to batch slots, and yields finished rows."""

import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

import jax
import numpy as np

from nlg_jax.decoding.continuous_batching import RunningBatch, StepLimits
from nlg_jax.decoding.hypotheses import Decoded
from nlg_jax.generation import batch_plan
from nlg_jax.generation.batch_plan import BatchPlan
from nlg_jax.ops.platform import ACCELERATOR_DEFAULTS, get_platform_defaults

EMPTY_SLOT = -1


@dataclasses.dataclass
class SchedulerStats:
    """The counters of one job.

    Attributes:
        num_slots: The number of rows that are decoded at once, over all replicas.
        generated_tokens: The total length of the results.
        decode_steps: The number of decode steps. With speculative decoding, one step can generate
            several tokens per row.
        active_slot_steps: The number of unfinished rows, summed over the decode steps.
        prefill_batches: The number of prefill calls.
        compiled_programs: The number of XLA compilations during the job.
        compile_seconds: The time taken to plan and compile, before the first prefill.
        seconds: The total time, including `compile_seconds`.
    """

    num_slots: int = 0
    generated_tokens: int = 0
    decode_steps: int = 0
    active_slot_steps: int = 0
    prefill_batches: int = 0
    compiled_programs: int = 0
    compile_seconds: float = 0.0
    seconds: float = 0.0

    def to_dict(self) -> dict[str, float]:
        """Returns the counters, with `slot_occupancy` in place of `active_slot_steps`."""
        counters = dataclasses.asdict(self)
        total_slot_steps = max(1, self.num_slots * self.decode_steps)
        counters["slot_occupancy"] = counters.pop("active_slot_steps") / total_slot_steps
        return counters


class FinishedRows(NamedTuple):
    """The N rows that finished in one run of decode steps."""

    rows: np.ndarray  # [N], indices into the job's rows.
    decoded: Decoded  # [N, R, ...], as NumPy arrays.


class Scheduler:
    """Prefills and decodes the rows of a job, longest first.

    Args:
        plan: The batch shapes, and the source of each batch's inputs.
        stats: The counters to update.
    """

    def __init__(self, plan: BatchPlan, stats: SchedulerStats) -> None:
        self._plan = plan
        self._stats = stats
        self._running: RunningBatch | None = None
        self._slot_rows = np.full(plan.num_slots, EMPTY_SLOT)  # The row in each slot.
        stats.num_slots = plan.num_slots

    def run(self, skipped_rows: Container[int] = ()) -> Iterator[FinishedRows]:
        """Decodes the rows, with continuous batching if the plan allows it.

        Args:
            skipped_rows: The indices of rows whose results are not needed.

        Returns:
            An iterator that yields every other row once, when it finishes.
        """
        rows = self._plan.sorted_rows
        if self._plan.refills_slots:
            return self._run_continuous_batching([row for row in rows if row not in skipped_rows])
        return self._run_static_batches(rows, skipped_rows)

    def _run_static_batches(
        self, rows: list[int], skipped_rows: Container[int]
    ) -> Iterator[FinishedRows]:
        # Skipped rows stay in their batch, since they affect its shape and its use of draft tokens.
        for batch_rows in itertools.batched(rows, self._plan.num_slots, strict=False):
            is_skipped = [row in skipped_rows for row in batch_rows]
            if all(is_skipped):
                continue
            self._slot_rows[: len(batch_rows)] = batch_rows
            self._running = self._prefill(self._slot_rows)
            self._slot_rows[np.flatnonzero(is_skipped)] = EMPTY_SLOT
            yield from self._drain()

    def _run_continuous_batching(self, rows: list[int]) -> Iterator[FinishedRows]:
        plan = self._plan
        prefill_size = plan.num_replicas * plan.prefill_batch_size
        for _, group in itertools.groupby(rows, plan.prefill_lengths.item):
            if not plan.has_one_decode_shape:
                yield from self._drain()
            for batch_rows in itertools.batched(group, prefill_size, strict=False):
                waiting: np.ndarray = np.full(prefill_size, EMPTY_SLOT)
                waiting[: len(batch_rows)] = batch_rows
                # Round-robin assignment spreads a partial batch over the replicas.
                waiting = waiting.reshape(-1, plan.num_replicas).T.copy()
                prefilled = self._prefill(waiting.ravel())
                while not self._insert_rows(prefilled, waiting):
                    yield from self._decode()
                del prefilled  # Frees its KV cache before the next prefill allocates one.
        yield from self._drain()

    def _drain(self) -> Iterator[FinishedRows]:
        """Decodes until every slot is empty, and then frees the running batch."""
        while (self._slot_rows != EMPTY_SLOT).any():
            yield from self._decode()
        self._running = None

    def _prefill(self, rows: np.ndarray) -> RunningBatch:
        self._stats.prefill_batches += 1
        return batch_plan.prefill_batch(*self._plan.get_prefill_arguments(rows))

    def _insert_rows(self, prefilled: RunningBatch, waiting: np.ndarray) -> bool:
        """Moves prefilled rows into free slots of the running batch.

        Args:
            prefilled: The output of a prefill.
            waiting: [replicas, rows], the row index of each row of `prefilled` that has no slot
                yet. The entries of the rows that are moved are set to `EMPTY_SLOT`.

        Returns:
            Whether no row is left waiting.
        """
        plan = self._plan
        slot_rows = self._slot_rows.reshape(plan.num_replicas, -1)
        slots: np.ndarray = np.full(waiting.shape, EMPTY_SLOT, np.int32)
        for replica in range(plan.num_replicas):
            indices = np.flatnonzero(waiting[replica] != EMPTY_SLOT)
            free_slots = np.flatnonzero(slot_rows[replica] == EMPTY_SLOT)
            for index, slot in zip(indices, free_slots, strict=False):
                slots[replica, index] = slot
                slot_rows[replica, slot] = waiting[replica, index]
                waiting[replica, index] = EMPTY_SLOT
        if self._running is None:
            self._running = batch_plan.allocate_slots(plan.mesh, plan.loop, prefilled)
        if (slots != EMPTY_SLOT).any():
            self._running = batch_plan.insert_rows(
                plan.mesh, plan.loop, self._running, prefilled, slots.ravel()
            )
        return bool((waiting == EMPTY_SLOT).all())

    def _decode(self) -> Iterator[FinishedRows]:
        """Runs several decode steps, and frees the slots of the rows that have finished."""
        plan, stats = self._plan, self._stats
        self._running, progress, decoded = batch_plan.run_steps(
            plan.mesh, (plan.loop, self._get_step_limits()), self._running
        )
        is_active, active_steps = jax.device_get(progress)
        is_occupied = self._slot_rows != EMPTY_SLOT
        stats.decode_steps += int(active_steps.max())
        stats.active_slot_steps += int(active_steps[is_occupied].sum())
        finished_slots = np.flatnonzero(is_occupied & ~is_active)
        if len(finished_slots) > 0:
            decoded = jax.tree.map(lambda array: array[finished_slots], jax.device_get(decoded))
            finished = FinishedRows(self._slot_rows[finished_slots], decoded)
            self._slot_rows[finished_slots] = EMPTY_SLOT
            yield finished

    def _get_step_limits(self) -> StepLimits:
        """Returns the minimum and maximum number of decode steps before the next refill."""
        if self._plan.num_replicas > 1:  # A replica that stopped earlier would wait for the others.
            interval = np.int32(ACCELERATOR_DEFAULTS.refill_interval)
            return StepLimits(interval, interval)
        min_steps = np.int32(get_platform_defaults().refill_interval)
        return StepLimits(min_steps, np.int32(np.iinfo(np.int32).max))
