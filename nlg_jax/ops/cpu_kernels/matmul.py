"""Matmul kernels that stream a weight matrix in place, in its stored layout [O, I]."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from nlg_jax.ops.cpu_kernels.builder import FLOAT, Buffer, KernelBuilder, Value, Variable
from nlg_jax.ops.cpu_kernels.ffi import call_kernel, get_vector_lanes

# Up to this many left rows, vectors run along the contracted axis. With more, across the rows.
MAX_DOT_ROWS = 4
DOT_TILE_ROWS, PANEL_TILE_ROWS = 3, 6
ROWS_PER_TASK = 48  # A multiple of both tile sizes.
PANELS_PER_TASK = 64


def run_matmul_kernel(
    left: jax.Array, right: jax.Array, *, transposed: tuple[bool, bool]
) -> jax.Array:
    """Computes `left @ right.T` in float32.

    Args:
        left: [M, I].
        right: [O, I].
        transposed: Whether each operand is stored with I as its first axis, as in a gradient.

    Returns:
        [M, O].
    """
    left_transposed, right_transposed = transposed
    output_shape = (left.shape[left_transposed], right.shape[right_transposed])
    lanes = get_vector_lanes()
    if not any(transposed) and len(left) <= MAX_DOT_ROWS and left.shape[1] % lanes == 0:
        grid = [-(-len(right) // ROWS_PER_TASK)]
        return call_kernel(DotKernel(len(left), lanes), grid, output_shape, left, right)

    # One operand is packed into panels. The other is read in place, unless it is transposed.
    if right_transposed:
        streamed, packed = left, right
        num_rows, num_columns = output_shape
    else:
        streamed, packed = right, left
        num_columns, num_rows = output_shape
    lanes = lanes if num_columns > 16 else 8
    panel_size = 2 * lanes if num_columns > lanes else lanes
    panels = _pack(packed, panel_size, is_transposed=any(transposed))
    if all(transposed):
        streamed = _pack(streamed, PANEL_TILE_ROWS, is_transposed=True)
    kernel = PanelKernel(lanes, panel_size, transposes_output=not right_transposed)
    grid = [-(-len(panels) // PANELS_PER_TASK), -(-num_rows // ROWS_PER_TASK)]
    return call_kernel(kernel, grid, output_shape, streamed, panels)


@dataclasses.dataclass(frozen=True)
class DotKernel:
    """Computes the dot products of a few left rows with one tile of right rows at a time.

    Attributes:
        num_left_rows: M.
        lanes: The vector length, which divides I.
    """

    num_left_rows: int
    lanes: int

    def emit(self, builder: KernelBuilder, task: Sequence[Value], *buffers: Buffer) -> None:
        left, right, output = buffers
        num_columns, depth = right.shape
        left_rows = [left + row * depth for row in range(self.num_left_rows)]
        for columns in _iterate_tiles(builder, task[0], num_columns, DOT_TILE_ROWS):
            right_rows = [right + column * depth for column in columns]
            sums = [[Variable(builder.full(self.lanes, 0)) for _ in columns] for _ in left_rows]
            for index in builder.range(0, depth, self.lanes):
                vectors = [row.load(index, self.lanes) for row in right_rows]
                for left_row, row_sums in zip(left_rows, sums, strict=True):
                    _accumulate(builder, row_sums, vectors, left_row.load(index, self.lanes))
            for row, row_sums in enumerate(sums):
                for column, total in zip(columns, row_sums, strict=True):
                    output.store(row * num_columns + column, builder.sum(total.value))


@dataclasses.dataclass(frozen=True)
class PanelKernel:
    """Multiplies one tile of streamed rows at a time by a panel [I, panel size].

    This is the micro-kernel of Goto and van de Geijn (2008), without blocking along I. Each output
    is summed in the order of I, so it does not depend on the other rows of a batch.

    Attributes:
        lanes: The vector length.
        panel_size: One or two vectors. Two fill AVX2's registers with 12 accumulators.
        transposes_output: Whether the streamed rows are the columns of the output.
    """

    lanes: int
    panel_size: int
    transposes_output: bool

    def emit(self, builder: KernelBuilder, task: Sequence[Value], *buffers: Buffer) -> None:
        streamed, panels, output = buffers
        num_panels, depth, _ = panels.shape
        if self.transposes_output:
            num_columns, num_rows = output.shape
            row_stride, column_stride = builder.to_index(1), num_rows
        else:
            num_rows, num_columns = output.shape
            row_stride, column_stride = num_columns, builder.to_index(1)
        tile = builder.allocate(FLOAT, PANEL_TILE_ROWS * self.panel_size)

        first_panel = task[0] * PANELS_PER_TASK
        last_panel = builder.minimum(first_panel + PANELS_PER_TASK, num_panels)
        for panel_index in builder.range(first_panel, last_panel):
            first_column = panel_index * self.panel_size
            panel_columns = builder.minimum(num_columns - first_column, self.panel_size)
            for rows in _iterate_tiles(builder, task[1], num_rows, PANEL_TILE_ROWS):
                self._multiply_tile(
                    builder, streamed, rows, panels + first_column * depth, depth, tile
                )
                for column in builder.range(0, panel_columns):
                    output_column = output + (first_column + column) * column_stride
                    for tile_row, row in enumerate(rows):
                        product = tile.load(column + tile_row * self.panel_size)
                        output_column.store(row * row_stride, product)

    def _multiply_tile(
        self,
        builder: KernelBuilder,
        streamed: Buffer,
        rows: Sequence[Value],
        panel: Buffer,
        depth: Value,
        tile: Buffer,
    ) -> None:
        """Stores the products of `rows` of `streamed` with `panel` in `tile` [rows, panel size]."""
        tile_start = streamed + rows[0] * depth
        if len(streamed.shape) == 3:  # Packed as [tiles, I, rows].
            row_starts, stride = [tile_start + offset for offset in range(len(rows))], len(rows)
        else:
            row_starts, stride = [streamed + row * depth for row in rows], 1
        offsets = range(0, self.panel_size, self.lanes)
        sums = [[Variable(builder.full(self.lanes, 0)) for _ in offsets] for _ in rows]
        for index in builder.range(0, depth):
            # The next tile follows this one in memory, and loads while this one is multiplied.
            tile_start.prefetch((depth + index) * len(rows))
            vectors = [panel.load(index * self.panel_size + i, self.lanes) for i in offsets]
            for row_start, row_sums in zip(row_starts, sums, strict=True):
                _accumulate(builder, row_sums, vectors, row_start.load(index * stride))
        for tile_row, row_sums in enumerate(sums):
            for offset, total in zip(offsets, row_sums, strict=True):
                tile.store(tile_row * self.panel_size + offset, total.value)


@dataclasses.dataclass(frozen=True)
class PackKernel:
    """Copies [N, I] or its transpose to float32 [panels, I, panel size].

    The last panel is padded with copies of the last row.
    """

    panel_size: int
    is_transposed: bool

    @property
    def task_shape(self) -> tuple[int, int]:
        """The panels and the part of I that a task copies, so that it reads long runs."""
        return (256, 16) if self.is_transposed else (1, 4096)

    def emit(self, builder: KernelBuilder, task: Sequence[Value], *buffers: Buffer) -> None:
        source, output = buffers
        num_panels, depth, _ = output.shape
        num_rows = source.shape[self.is_transposed]
        row_stride, stride = (1, num_rows) if self.is_transposed else (depth, 1)
        panels, indices = (
            (index * size, builder.minimum((index + 1) * size, limit))
            for index, size, limit in zip(task, self.task_shape, (num_panels, depth), strict=True)
        )
        for panel in builder.range(*panels):
            first_row = panel * self.panel_size
            rows = [builder.minimum(first_row + i, num_rows - 1) for i in range(self.panel_size)]
            for index in builder.range(*indices):
                target = output + (panel * depth + index) * self.panel_size
                for lane, row in enumerate(rows):
                    target.store(lane, source.load(row * row_stride + index * stride))


def _pack(matrix: jax.Array, panel_size: int, *, is_transposed: bool) -> jax.Array:
    num_rows, depth = matrix.shape[::-1] if is_transposed else matrix.shape
    kernel = PackKernel(panel_size, is_transposed)
    shape = (-(-num_rows // panel_size), depth, panel_size)
    grid = [-(-size // step) for size, step in zip(shape, kernel.task_shape, strict=False)]
    return call_kernel(kernel, grid, shape, matrix)


def _iterate_tiles(
    builder: KernelBuilder, block: Value, num_rows: Value, tile_rows: int
) -> Iterator[list[Value]]:
    """Yields the rows of each tile of a task. Past the end, it repeats the last row."""
    start = block * ROWS_PER_TASK
    for first in builder.range(start, builder.minimum(start + ROWS_PER_TASK, num_rows), tile_rows):
        yield [builder.minimum(first + offset, num_rows - 1) for offset in range(tile_rows)]


def _accumulate(
    builder: KernelBuilder, sums: Sequence[Variable], vectors: Sequence[Value], factor: Value
) -> None:
    for total, vector in zip(sums, vectors, strict=True):
        total.value = builder.multiply_add(vector, factor, total.value)
