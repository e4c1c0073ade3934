"""Which part of a GEMM a tile's number stands for."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import highest, largest
from rockgen.passes.kernel.ir.values import Val, clamp, constant, minimum, unravel
from rockgen.passes.planning.gemm_plan import GemmPlan

_GROUP_ROWS = 2048  # The tiles that run together then cover about a square, and share most of their loads in L2.


@dataclass(frozen=True)
class OutputTile:
    batch: Val
    split: Val
    first_lines: tuple[Val, Val]  # Its first row and its first column.
    first_step: Val  # The first of its tiles along the inner dim.
    steps: Val

    @classmethod
    def numbered(cls, plan: GemmPlan, number: Val) -> OutputTile:
        """Numbers go down a group of row tiles, and then to the next columns."""
        tiling, row_tiles, column_tiles = plan.tiling, largest(plan.row_tiles, 1), largest(plan.column_tiles, 1)
        within, split, batch = unravel(number, [row_tiles * column_tiles, tiling.splits, largest(plan.gemm.batch, 1)])
        height = max(_GROUP_ROWS // plan.target.chiplets // tiling.block_m, 4)
        if highest(row_tiles) <= height:
            row, column = within % row_tiles, within // row_tiles
        else:
            first, rest = within // (height * column_tiles) * height, within % (height * column_tiles)
            rows = minimum(constant(row_tiles) - first, height)
            row, column = first + rest % rows, rest // rows
        first_step, steps = split * plan.split_tiles, constant(plan.split_tiles)
        if plan.inner_tiles % tiling.splits != 0:
            steps = clamp(constant(plan.inner_tiles) - first_step, 0, steps)
        return cls(batch, split, (row * tiling.block_m, column * tiling.block_n), first_step, steps)
