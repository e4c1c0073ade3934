"""The GEMM in which every wave both loads and multiplies. All targets have it.

Both operands pass through LDS. While the waves multiply one tile, they write the next and load the one after that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rockgen.core.dtypes import I8
from rockgen.core.expr import load
from rockgen.core.extents import lowest
from rockgen.core.gemm_spec import INNER, LINE
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, Layout, View
from rockgen.passes.bits import LaneMap, log2, powers
from rockgen.passes.kernel.ir.control import loop
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, lane_index, minimum, select, vector
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.matmul.gemm_epilogue import Results
from rockgen.passes.kernel.matmul.output_tile import OutputTile
from rockgen.passes.kernel.scheduler.tile_scheduler import keep_neighbours_on_a_chiplet
from rockgen.passes.kernel.tiles.computed_loader import ComputedLoader
from rockgen.passes.kernel.tiles.gemm import Gemm
from rockgen.passes.kernel.tiles.loader import CopyPattern, TileLoader, TileSpan, wave_copy_tile
from rockgen.passes.kernel.tiles.register_tile import Accumulator, ColumnOrder, Columns
from rockgen.passes.kernel.tiles.shared_tile import SharedTile, Stage
from rockgen.passes.planning.gemm_plan import GemmPlan
from rockgen.passes.targets.target import DirectCopy

LEFT, RIGHT = 0, 1


@dataclass(frozen=True)
class _Products:
    sums: Accumulator
    operands: list[list[Words]]  # Of each side, a step that has been read and is yet to be multiplied.


class _OperandStream:
    """One operand on its way from memory, through LDS, to the lanes that multiply it.

    To the loader, the axis that is contiguous in memory is a head dim, and the other counts keys.
    """

    def __init__(self, frame: Frame, plan: GemmPlan, tile: OutputTile, side: int) -> None:
        self._frame, self._plan, self._output_tile, self._side = frame, plan, tile, side
        self._operand = operand = plan.operands[side]
        isa, tiling, instruction, lines = frame.isa, plan.tiling, plan.instruction, plan.tile_lines[side]
        turns_on_read = plan.reads_transposed(operand)
        self.order = ColumnOrder()
        if side == LEFT:  # A lane's rows are read as columns are, one block for each.
            height = instruction.rows // len(instruction.lane_rows)
            instruction = replace(instruction, columns=height, operand_column_lanes=instruction.row_lanes)
            share = plan.wave_rows
            self.waves: LaneMap = (0,) * log2(tiling.column_waves) + powers(plan.row_waves, share)
        else:
            share = plan.wave_columns
            self.waves = powers(tiling.column_waves, share)
            if not turns_on_read:  # Each lane is to hold neighbouring columns, which it stores together.
                run = min(VECTOR_BYTES // plan.gemm.output.dtype.size, 8)
                self.order = ColumnOrder.in_runs(instruction, share, run, spread=operand.is_transposed)
        read = plan.target.transposed_read if turns_on_read else None
        in_lds = plan.lds_dtypes[side]
        self.reader = Gemm(instruction, share, tiling.block_k, plan.run, self.waves, (), read, in_lds)

        axes = (0, None, INNER, LINE) if operand.is_transposed else (0, None, LINE, INNER)
        shape = (tiling.block_k, lines) if operand.is_transposed else (lines, tiling.block_k)
        turns_on_write, reads = operand.is_transposed and not turns_on_read, self.reader.access
        stored = operand.source.dtype if operand.is_stored else operand.dtype
        pattern = CopyPattern(*shape, stored, in_lds, plan.threads, turns_on_write, self.order, reads.width)
        pattern = replace(pattern, run=min(operand.load_width, shape[1]))
        if tiling.direct_to_lds and plan.target.direct_copy is DirectCopy.BY_WAVE:
            pattern, self._tile = wave_copy_tile(isa, pattern, reads)
        else:
            rows, length = shape[::-1] if turns_on_write else shape
            self._tile = SharedTile(isa, rows, length * in_lds.size, (reads, pattern.access))
        roles = not operand.is_transposed, operand.is_transposed  # Either way, LDS gets zeros past the inner dim.
        if operand.is_stored:
            tensor = frame.tensor(TensorExpr(load(0, stored), (operand.source,)).with_axes(axes).inputs[0])
            self._loader = TileLoader(isa, tensor, tensor.at(tile.batch), pattern, self._tile, roles)
        else:
            sizes = [1 if axis is None else operand.shape[axis] for axis in axes]
            view = View(None, I8 if stored.size == 1 else stored, Layout.row_major(sizes).simplified())
            expression, leading = operand.expression.with_axes(axes), [tile.batch, constant(0)]
            self._loader = ComputedLoader(frame, view, expression, leading, pattern, self._tile, roles)

    def _span(self, step: Val) -> TileSpan:
        """Past the last step there is nothing to load.

        A computed operand loads its last tile again: behind a branch, even its constant tables would be unknown.
        """
        plan, tile, (_, lines, inner) = self._plan, self._output_tile, self._operand.shape
        number, repeats = tile.first_step + step, not self._operand.is_stored and lowest(inner) > 0
        number = minimum(number, plan.inner_tiles - 1) if repeats else number
        first_key, first_element, end = tile.first_lines[self._side], number * plan.tiling.block_k, constant(lines)
        if self._operand.is_transposed:
            first_key, first_element, end = first_element, first_key, constant(inner)
        end = end if repeats else select(step < tile.steps, end, 0)
        return TileSpan(first_key, None, end, first_element, is_inside=repeats)

    def stage(self, step: Val) -> Pointer:
        stages, sizes = self._plan.tiling.stages, self._plan.tile_bytes
        return Stage.at(self._frame.lds + self._side * stages * sizes[LEFT], step % stages * sizes[self._side])

    def fetch(self, step: Val) -> list[Val]:
        return self._loader.fetch(self._span(step))

    def commit(self, loaded: Sequence[Val], step: Val) -> None:
        is_cut = self._plan.gemm.inner % self._plan.tiling.block_k != 0
        self._loader.commit(loaded, self._span(step), self.stage(step), is_edge=is_cut)

    def copy(self, step: Val) -> None:
        self._loader.copy(self._span(step), self.stage(step))

    def read(self, stage: Pointer, start: int) -> list[Words]:
        """For each of the lane's lines, one step's words from `start` on."""
        reader, isa = self.reader, self._frame.isa
        blocks = range(reader.columns // reader.instruction.columns)
        return [reader.read(isa, self._tile, stage, start, block, self._plan.step_words) for block in blocks]


class CooperativeGemm:
    def __init__(self, frame: Frame, plan: GemmPlan, results: Results) -> None:
        self._isa, self._plan, self._results = frame.isa, plan, results
        number = keep_neighbours_on_a_chiplet(frame.isa.workgroup_id(), plan.workgroups, plan.target.chiplets)
        self._tile = OutputTile.numbered(plan, number)
        self._streams = [_OperandStream(frame, plan, self._tile, side) for side in (LEFT, RIGHT)]

    def emit(self) -> None:
        isa, plan, (left, right) = self._isa, self._plan, self._streams
        instruction = plan.instruction
        offsets = [first + row for first in range(0, plan.wave_rows, instruction.rows) for row in instruction.lane_rows]
        lines = len(offsets), plan.wave_columns // instruction.columns
        start = _Products(right.reader.zeros(lines[LEFT]), [[[constant(0)] * plan.step_words] * own for own in lines])
        isa.wait_for_previous_kernel()
        sums = self._multiply((self._through_copies if plan.tiling.direct_to_lds else self._through_registers)(start))
        isa.let_next_kernel_start()
        wave, (first_row, first_column) = isa.thread // plan.target.wave_size, self._tile.first_lines
        row = first_row + lane_index(left.waves, wave) + lane_index(instruction.row_lanes, isa.thread)
        columns = Columns.of(instruction, plan.wave_columns, right.order, isa.thread)
        columns = columns.shifted(first_column + lane_index(right.waves, wave))
        self._results.store(self._tile, [row + offset for offset in offsets], columns, sums.tile())

    def _through_registers(self, start: _Products) -> _Products:
        def advance(step: Val, loaded: list[list[Val]]) -> list[list[Val]]:
            """Writes the step's tiles, and starts to load the next."""
            # To compute an operand takes longer than its products, so the loads must be in flight during that too.
            is_early = not all(operand.is_stored for operand in self._plan.operands)
            early = [stream.fetch(step + 1) for stream in self._streams if is_early]
            if is_early:
                self._isa.fence_schedule()
            for stream, own in zip(self._streams, loaded, strict=True):
                stream.commit(own, step)
            return early or [stream.fetch(step + 1) for stream in self._streams]

        def inner_tile(step: Val, state: tuple[_Products, list[list[Val]]]) -> tuple[_Products, list[list[Val]]]:
            products = self._begin(step, state[0])
            loaded = advance(step + 1, state[1])
            return self._go_on(step, products), loaded

        loaded = advance(constant(0), [stream.fetch(constant(0)) for stream in self._streams])
        return loop(0, self._tile.steps, (start, loaded), inner_tile)[0]

    def _through_copies(self, start: _Products) -> _Products:
        isa, ahead = self._isa, self._plan.tiling.stages - 1

        def copy(step: Val) -> None:
            for stream in self._streams:
                stream.copy(step)
            isa.close_copy_group()

        def inner_tile(step: Val, products: _Products) -> _Products:
            isa.wait_for_reads([vector(words) for side in products.operands for words in side])
            isa.wait_for_copies(ahead - 1)
            return self._go_on(step, self._begin(step, products, lambda: copy(step + ahead)))

        for step in range(ahead):
            copy(constant(step))
        products = loop(0, self._tile.steps, start, inner_tile)
        isa.wait_for_copies(0)  # Copies past the last tile must end before the workgroup gives up its LDS.
        return products

    def _begin(self, step: Val, products: _Products, meanwhile: Callable[[], None] = lambda: None) -> _Products:
        """A tile's first reads run under the last products of the tile before."""
        self._isa.barrier()
        operands = self._read(step, 0)
        meanwhile()
        return _Products(self._multiply(products), operands)

    def _go_on(self, step: Val, products: _Products) -> _Products:
        plan = self._plan
        self._isa.fence_schedule()
        end = self._streams[RIGHT].reader.lane_inner * plan.dtype.size // 4
        for start in range(plan.step_words, end, plan.step_words):
            operands = self._read(step, start)
            products = _Products(self._multiply(products), operands)
        return products

    def _read(self, step: Val, start: int) -> list[list[Words]]:
        return [stream.read(stream.stage(step), start) for stream in self._streams]

    def _multiply(self, products: _Products) -> Accumulator:
        isa, instruction, (rows, columns) = self._isa, self._plan.instruction, products.operands
        count, height = instruction.operand_words, len(instruction.lane_rows)
        blocks = [list(row_block) for row_block in products.sums.blocks]
        isa.fence_products()
        for at in range(0, self._plan.step_words, count):
            for number, row_block in enumerate(blocks):
                own = [row[at:][:count] for row in rows[number * height :][:height]]
                for block, column in enumerate(columns):
                    row_block[block] = isa.multiply(instruction, own, column[at:][:count], row_block[block])
        isa.fence_products()
        return Accumulator(instruction, blocks)
