"""The array shapes and compiled functions of a generation job, and the memory that they need."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from nlg_jax.core.capabilities import ModelCapabilities
from nlg_jax.core.errors import InputError
from nlg_jax.decoding import continuous_batching
from nlg_jax.decoding.continuous_batching import RunningBatch, StepLimits
from nlg_jax.decoding.loop import DecodeLoop, DecodeRequest
from nlg_jax.generation.batching import get_bucket_length, merge_buckets
from nlg_jax.runtime import memory
from nlg_jax.runtime.mesh import DATA_AXIS, MODEL_AXIS, jit_data_parallel

# The prefill batch has its own KV cache, so it is kept small beside the decode batch.
PREFILL_BATCH_FRACTION = 1 / 8
MAX_PREFILL_SHAPES = 4
DEFAULT_MEMORY_FRACTION = 0.8  # An automatic batch size uses at most this fraction of free memory.
MAX_CACHED_MEMORY_ESTIMATES = 128

prefill_batch = jit_data_parallel(continuous_batching.prefill_batch)
run_steps = jit_data_parallel(continuous_batching.run_steps, donate=True)
allocate_slots = jit_data_parallel(continuous_batching.allocate_slots)
insert_rows = jit_data_parallel(continuous_batching.insert_rows, donate=True)

# An LRU cache of `BatchPlan.get_required_bytes`, keyed by the shapes of a job. Reading XLA's buffer
# assignment takes 0.2 s, even for a function that is already compiled.
_MEMORY_ESTIMATES: collections.OrderedDict[tuple[Any, ...], float] = collections.OrderedDict()


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """The batch size, padded lengths and row order of a job.

    The shapes depend on all rows, including those that a resumed job skips. A resumed job therefore
    has the same floating-point rounding as an uninterrupted one.

    Attributes:
        loop: The decode loop. Its `batch_size` is the number of slots per replica.
        mesh: The devices.
        lengths: The number of prompt tokens, or source tokens, of each row.
        max_padded_length: An upper bound on the padded length, from the model's context length.
        make_request: Builds a batch from row indices, with -1 for padding, and a padded length.
        has_variable_length: Whether rows can finish before `max_new_tokens`.
        groups_by_length: Whether each prefill length is decoded with a separate batch shape.
    """

    loop: DecodeLoop
    mesh: Mesh
    lengths: Sequence[int]
    max_padded_length: int | None
    make_request: Callable[[np.ndarray, int], DecodeRequest]
    has_variable_length: bool
    groups_by_length: bool = False

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel replicas."""
        return self.mesh.shape[DATA_AXIS]

    @property
    def num_slots(self) -> int:
        """The number of rows that are decoded at once, over all replicas."""
        return self.num_replicas * self.loop.batch_size

    @functools.cached_property
    def padded_length(self) -> int:
        """The bucket length of the longest row."""
        return get_bucket_length(max(self.lengths), self.max_padded_length)

    @functools.cached_property
    def refills_slots(self) -> bool:
        """Whether the job uses continuous batching. Otherwise it runs static batches in turn."""
        has_waiting_rows = len(self.lengths) > self.num_slots
        benefits_from_refill = (
            self.has_variable_length and has_waiting_rows and self.loop.batch_size > 1
        )
        return benefits_from_refill and self.loop.get_row_axes() is not None

    @property
    def prefill_batch_size(self) -> int:
        """The number of rows that one replica prefills together."""
        fraction = PREFILL_BATCH_FRACTION if self.refills_slots else 1
        return math.ceil(fraction * self.loop.batch_size)

    @functools.cached_property
    def sorted_rows(self) -> list[int]:
        """The row indices in scheduling order: longest first."""
        return sorted(range(len(self.lengths)), key=lambda row: -self.lengths[row])

    @functools.cached_property
    def has_one_decode_shape(self) -> bool:
        """Whether rows with different prefill lengths can share the running batch."""
        if ModelCapabilities(self.loop.model).skips_padding:
            return True
        return self.refills_slots and self.loop.accepts_prefill_length and not self.groups_by_length

    @functools.cached_property
    def prefill_lengths(self) -> np.ndarray:
        """[rows], the number of positions that the prefill of each row computes."""
        if ModelCapabilities(self.loop.model).skips_padding:
            return np.full(len(self.lengths), self.padded_length)
        batch_size = self.prefill_batch_size if self.has_one_decode_shape else self.loop.batch_size
        batch_size *= self.num_replicas
        bucket_lengths = [
            get_bucket_length(self.lengths[row], self.max_padded_length)
            for row in self.sorted_rows[::batch_size]
        ]
        sorted_lengths = merge_buckets(bucket_lengths, MAX_PREFILL_SHAPES).repeat(batch_size)
        return sorted_lengths[np.argsort(self.sorted_rows)]

    def get_prefill_arguments(self, rows: np.ndarray) -> tuple[Mesh, DecodeLoop, DecodeRequest]:
        """Builds the inputs of one prefill.

        Args:
            rows: Row indices [B], with -1 for padding. The first row sets the prefill length.

        Returns:
            The arguments of `prefill_batch`.
        """
        length = int(self.prefill_lengths[rows[0]])
        if not self.has_one_decode_shape or length == self.padded_length:
            return self.mesh, self.loop, self.make_request(rows, length)
        loop = dataclasses.replace(self.loop, prefill_length=length)
        return self.mesh, loop, self.make_request(rows, self.padded_length)

    def replace_loop(self, **changes: Any) -> BatchPlan:
        """Returns a copy of the plan with the given fields of `loop` replaced."""
        return dataclasses.replace(self, loop=dataclasses.replace(self.loop, **changes))

    def lower_functions(self) -> dict[str, Lowered]:
        """Lowers the functions that the job calls for its longest row, without allocating arrays.

        Returns:
            The functions "prefill" and "decode", and with continuous batching also "allocate" and
            "insert".
        """
        mesh, loop, request = self._get_longest_prefill_arguments()
        functions = {"prefill": prefill_batch.lower(mesh, loop, request)}
        running = prefilled = self._get_abstract_output(functions["prefill"])
        if self.refills_slots:
            functions["allocate"] = allocate_slots.lower(mesh, loop, prefilled)
            running = self._get_abstract_output(functions["allocate"])
            slots = np.zeros(len(request.tokens), np.int32)
            functions["insert"] = insert_rows.lower(mesh, loop, running, prefilled, slots)
        limits = StepLimits(np.int32(0), np.int32(0))
        return functions | {"decode": run_steps.lower(mesh, (loop, limits), running)}

    def get_required_bytes(self, limit: float) -> float:
        """Estimates the peak memory per device, excluding the weights.

        It compiles the job's functions and reads XLA's buffer assignment. Running the job then
        reuses the compiled functions.

        Args:
            limit: If the decoding state alone exceeds this many bytes, its size is returned and
                nothing is compiled.

        Returns:
            The number of bytes.
        """
        arguments = self._get_longest_prefill_arguments()
        leaves, structure = jax.tree.flatten(arguments[1:])
        cache_key = (self.mesh, self.refills_slots, structure, *map(jax.typeof, leaves))
        if cache_key in _MEMORY_ESTIMATES:
            _MEMORY_ESTIMATES.move_to_end(cache_key)
            return _MEMORY_ESTIMATES[cache_key]
        state_bytes = self._estimate_state_bytes(prefill_batch.eval_shape(*arguments))
        if state_bytes > limit:
            return state_bytes
        required_bytes = _MEMORY_ESTIMATES[cache_key] = self._measure_compiled_bytes()
        while len(_MEMORY_ESTIMATES) > MAX_CACHED_MEMORY_ESTIMATES:
            _MEMORY_ESTIMATES.popitem(last=False)
        return required_bytes

    def _estimate_state_bytes(self, prefilled: RunningBatch) -> float:
        """Returns the size per device of the decoding state, from an abstract prefill output."""
        prefill_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(prefilled))
        num_rows = self.loop.batch_size
        if self.refills_slots:  # A prefilled batch waits next to the running batch.
            num_rows += self.prefill_batch_size
        return prefill_bytes * num_rows / self.prefill_batch_size / self.mesh.size

    def _measure_compiled_bytes(self) -> float:
        functions = self.lower_functions()
        with ThreadPoolExecutor(len(functions)) as pool:
            compiled = pool.map(lambda lowered: lowered.compile(), functions.values())
            analyses: list[Any] = [function.memory_analysis() for function in compiled]
        # "insert" and "decode" donate their inputs, so their outputs need no more memory.
        state_bytes = sum(
            analysis.output_size_in_bytes
            for name, analysis in zip(functions, analyses, strict=True)
            if name in ("prefill", "allocate")
        )
        temporary_bytes = max(analysis.temp_size_in_bytes for analysis in analyses)
        return state_bytes + temporary_bytes

    def _get_longest_prefill_arguments(self) -> tuple[Mesh, DecodeLoop, DecodeRequest]:
        batch_size = self.num_replicas * self.prefill_batch_size
        return self.get_prefill_arguments(np.full(batch_size, self.sorted_rows[0]))

    def _get_abstract_output(self, lowered: Lowered) -> RunningBatch:
        if self.mesh.shape[MODEL_AXIS] > 1:  # The compiler chooses the sharding over that axis.
            return lowered.compile().out_info
        sharding = NamedSharding(self.mesh, PartitionSpec(DATA_AXIS))
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), lowered.out_info)


def fit_to_memory(plan: BatchPlan, *, is_batch_size_fixed: bool) -> BatchPlan:
    """Reduces the batch size of a plan until it fits in the free device memory.

    Args:
        plan: The plan with the largest batch size to consider.
        is_batch_size_fixed: Whether the user set the batch size, which is then never reduced.

    Returns:
        `plan`, or a copy with fewer slots.

    Raises:
        InputError: A fixed batch size, or the longest row alone, does not fit. The message suggests
            a size that does.
    """
    free_bytes = memory.get_free_device_bytes(plan.loop)
    required_bytes = plan.get_required_bytes(free_bytes)
    can_shrink = not is_batch_size_fixed and plan.loop.batch_size > 1
    budget = DEFAULT_MEMORY_FRACTION * free_bytes if can_shrink else free_bytes
    if required_bytes <= budget:
        return plan

    batch_size = _find_fitting_size(
        plan.loop.batch_size, lambda size: plan.replace_loop(batch_size=size), free_bytes
    )
    if batch_size is not None and can_shrink:
        return plan.replace_loop(batch_size=batch_size)
    if batch_size is not None:
        error_prefix = f"batch_size={plan.num_slots}"
        suggestion = f"batch_size={batch_size * plan.num_replicas} would fit."
    else:
        plan = plan.replace_loop(batch_size=1)
        required_bytes = plan.get_required_bytes(free_bytes)
        error_prefix = (
            f"The longest prompt, of {max(plan.lengths):,} tokens and "
            f"max_new_tokens={plan.loop.max_new_tokens},"
        )
        suggestion = _suggest_shorter_lengths(plan, free_bytes)
    raise InputError(
        f"{error_prefix} needs {required_bytes / 1e9:,.3g} GB on each device, and "
        f"{max(free_bytes, 0) / 1e9:,.3g} GB are free. {suggestion}"
    )


def _find_fitting_size(
    size: int, create_plan: Callable[[int], BatchPlan], free_bytes: float
) -> int | None:
    """Decreases `size` until `create_plan(size)` fits. Returns None if size 1 does not fit."""
    budget = DEFAULT_MEMORY_FRACTION * free_bytes
    max_ratio = 0.9
    while size > 1:
        required_bytes = create_plan(size).get_required_bytes(free_bytes)
        if required_bytes <= budget:
            return size
        size = max(1, int(size * min(max_ratio, budget / required_bytes)))
        max_ratio = 0.5  # Each attempt compiles, so later attempts at least halve the size.
    return 1 if create_plan(1).get_required_bytes(free_bytes) <= free_bytes else None


def _suggest_shorter_lengths(plan: BatchPlan, free_bytes: float) -> str:
    """Returns advice for a plan that does not fit even with one row per replica."""
    prompt_length = _find_fitting_size(
        max(plan.lengths), lambda size: dataclasses.replace(plan, lengths=[size]), free_bytes
    )
    if prompt_length is not None:
        return f"A prompt of {prompt_length:,} tokens would fit."
    max_new_tokens = _find_fitting_size(
        plan.loop.max_new_tokens, lambda size: plan.replace_loop(max_new_tokens=size), free_bytes
    )
    if max_new_tokens is not None:
        return f"max_new_tokens={max_new_tokens} would fit."
    return "Use fewer beams or samples, a shorter prompt, or more shards."
