"""Applies a GEMM's epilogue to a lane's sums, and writes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.expr import product
from rockgen.core.extents import common_factor, power_factor
from rockgen.core.gemm_spec import COLUMN
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import TRUE, Val, minimum
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.matmul.output_tile import OutputTile
from rockgen.passes.kernel.tiles.element_run import ElementRun, store_run
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile, with_longer_runs
from rockgen.passes.planning.gemm_plan import GemmPlan

_LONGEST_RUN = 8
_SHORTEST_STORE = 8  # Bytes. Lanes exchange their sums to store at least this much at once.
_ELEMENTS_AT_ONCE = 32  # Their inputs are loaded together, ahead of their stores.


@dataclass(frozen=True)
class Results:
    frame: Frame
    plan: GemmPlan
    partials: View | None  # [splits * B,M,N]. It takes the plain sums of a GEMM that is split.

    def store(self, tile: OutputTile, rows: Sequence[Val], columns: Columns, sums: RegisterTile) -> None:
        gemm, tiling, summed = self.plan.gemm, self.plan.tiling, product(self.plan.gemm.sum_dtype)
        output = self.frame.tensor(self.partials or gemm.output)
        batch, size = tile.batch + tile.split * gemm.batch, output.dtype.size
        longest = power_factor(common_factor(gemm.columns), min(_LONGEST_RUN, max(VECTOR_BYTES // size, 4)))
        wanted = min(_SHORTEST_STORE // size, longest, output.operand.vector_width(COLUMN))
        sums, columns = with_longer_runs(self.frame.isa, sums, columns, wanted)
        length, offsets = columns.runs(longest)
        run = ElementRun(self.frame, TensorExpr(summed) if self.partials else gemm.epilogue, COLUMN, length)
        is_whole, count = gemm.columns % tiling.block_n == 0, _ELEMENTS_AT_ONCE // length

        def finished(row: Val, offset: int, values: list[Val]) -> list[Val]:
            column = columns.first + offset if is_whole else minimum(columns.first + offset, gemm.columns - length)
            return run.values([batch, row, column], {summed: values})

        for row, values in zip(rows, map(columns.ascending, sums.rows), strict=True):
            pieces = [(offset, values[at * length :][:length]) for at, offset in enumerate(offsets)]
            with when(TRUE if gemm.rows % tiling.block_m == 0 else row < gemm.rows):
                for start in range(0, len(pieces), count):
                    for offset, results in [(own[0], finished(row, *own)) for own in pieces[start:][:count]]:
                        with when(TRUE if is_whole else columns.first + offset < gemm.columns):
                            store_run(output, [batch, row, columns.first + offset], COLUMN, results)
