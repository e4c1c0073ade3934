"""Which key, or which element of V's head dim, each column of a product stands for.

A product does not care in which order its columns come. So they are permuted to give each lane runs of neighbours:
neighbouring keys let it read V with one wide access, and neighbouring outputs let it store them with one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.extents import power_factor
from rockgen.passes.bits import LaneMap, apply, log2, powers
from rockgen.passes.kernel.ir.values import Val, lane_index, vector
from rockgen.passes.targets import MatrixInstruction


@dataclass(frozen=True)
class ColumnOrder:
    """A permutation of the low bits, between a *position* in the product and the *index* that it stands for."""

    position_bits: LaneMap = ()  # For each bit of the index.
    run: int = 1  # Neighbours in one lane.

    @classmethod
    def in_runs(cls, instruction: MatrixInstruction, extent: int, run: int, spread: bool) -> ColumnOrder:
        """`spread` puts a run's members far apart, which spares address registers where the loader transposes."""
        lane_bits = [bit for bit in instruction.column_lanes if bit]
        register_bits = [bit for bit in powers(power_factor(extent)) if bit not in lane_bits]
        count = min(log2(run), len(register_bits))
        run_bits = register_bits[len(register_bits) - count :] if spread else register_bits[:count]
        rest = [bit for bit in register_bits if bit not in run_bits]
        return cls((*run_bits, *lane_bits, *rest), 1 << count)

    def position(self, index: int) -> int:
        low = (1 << len(self.position_bits)) - 1
        return apply(self.position_bits, index) | index & ~low

    def index(self, position: int) -> int:
        low = (1 << len(self.position_bits)) - 1
        return sum(1 << bit for bit, image in enumerate(self.position_bits) if position & image) | position & ~low


@dataclass(frozen=True)
class Columns:
    """The columns that a lane holds of each of its rows: `first` plus each offset, in register order."""

    first: Val
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, instruction: MatrixInstruction, extent: int, order: ColumnOrder, thread: Val) -> Columns:
        lanes = tuple(map(order.index, instruction.column_lanes))
        positions = (
            block + column
            for block in range(0, extent, instruction.columns)
            for row, column in instruction.registers
            if row == 0
        )
        return cls(lane_index(lanes, thread), tuple(map(order.index, positions)))

    def shifted(self, distance: Val) -> Columns:
        return Columns(self.first + distance, self.offsets)

    def ascending(self, values: Sequence[Val]) -> list[Val]:
        return [value for _, value in sorted(zip(self.offsets, values, strict=True), key=lambda pair: pair[0])]

    def runs(self, limit: int) -> tuple[int, list[int]]:
        """The longest length up to `limit` at which the offsets form aligned runs, and where each run starts."""
        present, length = set(self.offsets), limit
        while not all(offset ^ step in present for offset in present for step in range(length)):
            length //= 2
        return length, sorted(present)[::length]


Blocks = list[list[Val]]  # A product's result: one vector per instruction, by row block and column block.


def rows_of(instruction: MatrixInstruction, blocks: Blocks) -> list[list[Val]]:
    """The same values as scalars, for each row that the lane holds, in the order of Columns.offsets."""
    return [
        [
            block[register]
            for block in row_block
            for register, (row, _) in enumerate(instruction.registers)
            if row == lane_row
        ]
        for row_block in blocks
        for lane_row in instruction.lane_rows
    ]


def scale_rows(
    instruction: MatrixInstruction, blocks: Blocks, factors: Sequence[Val], twins: Sequence[Val] = ()
) -> Blocks:
    """`twins` are copies of the factors, for the odd registers."""
    copies = (factors, twins or factors)
    lane_rows = instruction.lane_rows
    scaled = []
    for number, row_block in enumerate(blocks):
        first = number * len(lane_rows)
        factor = vector(
            [
                copies[register % 2][first + lane_rows.index(row)]
                for register, (row, _) in enumerate(instruction.registers)
            ]
        )
        scaled.append([block * factor for block in row_block])
    return scaled
