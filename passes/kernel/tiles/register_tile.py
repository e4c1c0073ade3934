"""Tiles in registers, and which key, or which element of V's head dim, each of their columns stands for.

A product does not care in which order its columns come. So they are permuted to give each lane runs of neighbours:
neighbouring keys let it read V with one wide access, and neighbouring outputs let it store them with one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import power_factor
from rockgen.passes.bits import LaneMap, apply, log2, powers
from rockgen.passes.kernel.ir.values import Val, float_maximum, lane_index, maximum, select, vector
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.warpgroups import wait_for_wgmma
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
    lanes: LaneMap | None = None  # What each bit of the thread's number adds to `first`, where that is known.

    @classmethod
    def of(cls, instruction: MatrixInstruction, extent: int, order: ColumnOrder, thread: Val) -> Columns:
        lanes = tuple(map(order.index, instruction.column_lanes))
        positions = (
            block + column
            for block in range(0, extent, instruction.columns)
            for row, column in instruction.registers
            if row == 0
        )
        return cls(lane_index(lanes, thread), tuple(map(order.index, positions)), lanes)

    def shifted(self, distance: Val) -> Columns:
        return Columns(self.first + distance, self.offsets, self.lanes)

    def ascending(self, values: Sequence[Val]) -> list[Val]:
        return [value for _, value in sorted(zip(self.offsets, values, strict=True), key=lambda pair: pair[0])]

    def runs(self, limit: int) -> tuple[int, list[int]]:
        """The longest length up to `limit` at which the offsets form aligned runs, and where each run starts."""
        present, length = set(self.offsets), limit
        while not all(offset ^ step in present for offset in present for step in range(length)):
            length //= 2
        return length, sorted(present)[::length]


@dataclass(frozen=True)
class RegisterTile:
    """A lane's share of a tile: for each row that it holds, the values in the order of Columns.offsets."""

    rows: list[list[Val]]

    @classmethod
    def column(cls, per_row: Sequence[Val]) -> RegisterTile:
        return cls([[value] for value in per_row])

    def map_rows(self, function: Callable[..., Iterable[Val]], *per_row: Sequence[Any]) -> RegisterTile:
        """`function` takes a row's values, and the row's item from each of `per_row`."""
        return RegisterTile([list(function(*row)) for row in zip(self.rows, *per_row, strict=True)])

    def map(self, function: Callable[..., Val], *others: RegisterTile) -> RegisterTile:
        """Element by element."""
        return self.map_rows(lambda *rows: map(function, *rows), *(other.rows for other in others))

    def map_columns(self, function: Callable[[Val, Val], Val], per_column: Sequence[Val]) -> RegisterTile:
        return self.map_rows(lambda row: map(function, row, per_column))

    def __mul__(self, factor: Val | float) -> RegisterTile:
        return self.map(lambda value: value * factor)

    def scale_rows(self, factors: Sequence[Val]) -> RegisterTile:
        return self.map_rows(lambda row, factor: (value * factor for value in row), factors)

    def row_max(self) -> list[Val]:
        """Over this lane's columns only, as is row_sum."""
        return [reduce(float_maximum, row) for row in self.rows]

    def positive_row_max(self) -> list[Val]:
        """Right for a row with a positive value. Such compare as their bits do, and three integers compare at once."""
        return [maximum(*(value.bitcast(I32) for value in row)).bitcast(F32) for row in self.rows]

    def row_sum(self) -> list[Val]:
        return [reduce(Val.__add__, row) for row in self.rows]

    def elements(self) -> list[Val]:
        return [value for row in self.rows for value in row]


def with_longer_runs(isa: Isa, tile: RegisterTile, columns: Columns, wanted: int) -> tuple[RegisterTile, Columns]:
    """Lanes that hold neighbouring runs swap every other one, until each has runs of `wanted` columns or none can."""
    while (length := columns.runs(max(wanted, 1))[0]) < wanted and length in (lanes := columns.lanes or ()):
        starts, bit = columns.runs(length)[1], lanes.index(length)
        distances = {second - first for first, second in zip(starts[::2], starts[1::2], strict=False)}
        if len(starts) % 2 or len(distances) != 1:
            break
        (distance,), is_upper = distances, (isa.lane & 1 << bit) > 0
        rows: list[list[Val]] = []
        for values in map(columns.ascending, tile.rows):
            rows.append(row := [])
            for at in range(0, len(values), 2 * length):
                first, second = values[at:][:length], values[at + length :][:length]
                sent = (select(is_upper, *pair).bitcast(I32) for pair in zip(first, second, strict=True))
                taken = [isa.read_lane(word, isa.lane ^ 1 << bit).bitcast(first[0].dtype) for word in sent]
                row += [select(is_upper, *pair) for pair in zip(taken + second, first + taken, strict=True)]
        offsets = tuple(start + at for start in starts[::2] for at in range(2 * length))
        moved = columns.first + select(is_upper, distance - length, 0)
        tile, columns = RegisterTile(rows), Columns(moved, offsets, (*lanes[:bit], distance, *lanes[bit + 1 :]))
    return tile, columns


@dataclass(frozen=True)
class Accumulator:
    """A product's result as its instructions leave it: one vector each, by row block and column block."""

    instruction: MatrixInstruction
    blocks: list[list[Val]]

    def tile(self) -> RegisterTile:
        rows = []
        for row_block in self.blocks:
            for lane_row in self.instruction.lane_rows:
                registers = [at for at, (row, _) in enumerate(self.instruction.registers) if row == lane_row]
                rows.append([block[register] for block in row_block for register in registers])
        return RegisterTile(rows)

    def scale_rows(self, isa: Isa, factors: Sequence[Val]) -> Accumulator:
        pairs, lane_rows = list(map(isa.factor_pair, factors)), self.instruction.lane_rows
        scaled = []
        for number, row_block in enumerate(self.blocks):
            own = dict(zip(lane_rows, pairs[number * len(lane_rows) :], strict=False))
            factor = vector([own[row][at % 2] for at, (row, _) in enumerate(self.instruction.registers)])
            scaled.append([block * factor for block in row_block])
        return Accumulator(self.instruction, scaled)


@dataclass(frozen=True)
class WgmmaAccumulator:
    """A warpgroup product's result. Its registers alternate, in pairs, between a lane's two rows."""

    registers: list[Val]

    @classmethod
    def of(cls, tile: RegisterTile) -> WgmmaAccumulator:
        return cls([value for at in range(0, len(tile.rows[0]), 2) for row in tile.rows for value in row[at : at + 2]])

    def wait(self, products_left: int) -> WgmmaAccumulator:
        return WgmmaAccumulator(wait_for_wgmma(products_left, self.registers))

    def tile(self) -> RegisterTile:
        return RegisterTile(
            [[value for at, value in enumerate(self.registers) if at // 2 % 2 == row] for row in (0, 1)]
        )

    def scale_rows(self, factors: Sequence[Val]) -> WgmmaAccumulator:
        return WgmmaAccumulator([value * factors[at // 2 % 2] for at, value in enumerate(self.registers)])
