"""A matrix product whose rows are in registers and whose columns are a tile in LDS."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rockgen.core.dtypes import DType
from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import LaneMap, powers
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import constant
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.tiles.register_tile import Blocks, ColumnOrder
from rockgen.passes.kernel.tiles.shared_tile import Access, Place, SharedTile
from rockgen.passes.targets import MatrixInstruction
from rockgen.passes.targets.target import TransposedRead


@dataclass(frozen=True)
class Product:
    """One wave's share. The lanes that split the depth take turns along it, `run` neighbours each."""

    instruction: MatrixInstruction
    columns: int
    depth: int
    run: int
    wave_columns: LaneMap = ()  # What each bit of the wave's number adds.
    wave_depths: LaneMap = ()
    transposed_read: TransposedRead | None = None  # Set when LDS rows run along the columns, not the depth.
    stored: DType | None = None  # The type in LDS, where it is not the instruction's.
    depth_waves: int = 1  # Waves that take turns along the depth as the lanes do, so that `depth` is all of theirs.

    @property
    def lds_dtype(self) -> DType:
        return self.stored or self.instruction.dtype

    def depth_of(self, group: int, element: int) -> int:
        """Where a depth group's `element`-th operand lies."""
        groups = self.instruction.depth_groups * self.depth_waves
        return (element // self.run * groups + group) * self.run + element % self.run

    @property
    def lane_depth(self) -> int:
        return self.depth // (self.instruction.depth_groups * self.depth_waves)

    @property
    def _read_length(self) -> int:
        return self.transposed_read.elements if self.transposed_read else self.run

    @property
    def _read_words(self) -> int:
        """What one read gives of an operand."""
        return self._read_length * self.instruction.dtype.size // 4

    def _place(self, column: int, depth: int) -> Place:
        size = self.lds_dtype.size
        return (depth, column * size) if self.transposed_read else (column, depth * size)

    @cached_property
    def access(self) -> Access:
        instruction = self.instruction
        lanes = [
            (column, group, 0)
            for column, group in zip(instruction.operand_column_lanes, instruction.depth_lanes, strict=True)
        ]
        if self.transposed_read:
            lanes[: len(self.transposed_read.address_lanes)] = self.transposed_read.address_lanes
        places = [self._place(column, self.depth_of(group, element)) for column, group, element in lanes]
        places += [self._place(column, 0) for column in self.wave_columns]
        places += [self._place(0, depth) for depth in self.wave_depths]
        steps = (
            self._place(column, self.depth_of(0, element))
            for column in range(0, self.columns, instruction.columns)
            for element in range(0, self.lane_depth, self._read_length)
        )
        return Access(tuple(places), tuple(steps), self._read_length * self.lds_dtype.size, write=False)

    def zeros(self, lane_rows: int) -> Blocks:
        instruction = self.instruction
        zero = constant(0, instruction.result_dtype, len(instruction.registers))
        return [[zero] * (self.columns // instruction.columns) for _ in range(lane_rows // len(instruction.lane_rows))]

    def accumulate(self, isa: Isa, rows: Sequence[Words], tile: SharedTile, stage: Pointer, totals: Blocks) -> Blocks:
        """`rows` holds the lane's whole share of the depth for each of its rows."""
        instruction = self.instruction
        count, rows_per_block = instruction.operand_words, len(instruction.lane_rows)
        totals = [list(row_block) for row_block in totals]
        # A turn takes one column block through as much depth as one read, or one instruction, covers.
        turn_words = max(count, self._read_words)
        turns = [(start, block) for start in range(0, len(rows[0]), turn_words) for block in range(len(totals[0]))]
        ahead = isa.target.read_ahead_words // turn_words
        operands = deque(self._read(isa, tile, stage, *turn, turn_words) for turn in turns[:ahead])
        for number, (start, block) in enumerate(turns):
            if number + ahead < len(turns):
                operands.append(self._read(isa, tile, stage, *turns[number + ahead], turn_words))
                isa.fence_products()
            words = operands.popleft()
            for at in range(0, turn_words, count):
                for row_number, row_block in enumerate(totals):
                    own = [row[start + at :][:count] for row in rows[row_number * rows_per_block :][:rows_per_block]]
                    row_block[block] = isa.multiply(instruction, own, words[at : at + count], row_block[block])
        return totals

    def _read(self, isa: Isa, tile: SharedTile, stage: Pointer, start: int, block: int, count: int) -> Words:
        """`count` words of a column block's operand, from word `start` of the lane's share of the depth."""
        instruction, width = self.instruction, self.access.width
        words: Words = []
        for word in range(start, start + count, self._read_words):
            place = self._place(block * instruction.columns, self.depth_of(0, word * 4 // instruction.dtype.size))
            pointer = tile.at(stage, self.access, place)
            words += isa.read_transposed(pointer) if self.transposed_read else pointer.load_bits(width).elements()
        return isa.convert(words, self.lds_dtype, instruction.dtype)


_STEP_BYTES = 128  # The most that a lane reads for one step, which it must hold in registers.


@dataclass(frozen=True)
class RowProduct(Product):
    row_order: ColumnOrder = field(default_factory=ColumnOrder)  # Where in the tile each key lies.

    @property
    def _step_keys(self) -> int:
        return self.instruction.depth // self.instruction.depth_groups

    @property
    def _unit(self) -> int:
        """The columns of one read."""
        width = min(VECTOR_BYTES, _STEP_BYTES // self._step_keys)
        return power_factor(self.columns // self.instruction.columns, width // self.lds_dtype.size)

    @property
    def column_order(self) -> ColumnOrder:
        columns = self.instruction.columns
        return ColumnOrder(powers(self._unit, columns) + powers(columns), self._unit)

    def _place(self, column: int, depth: int) -> Place:
        return self.row_order.position(depth), column * self.lds_dtype.size

    @cached_property
    def access(self) -> Access:
        instruction, unit = self.instruction, self._unit
        lanes = zip(instruction.operand_column_lanes, instruction.depth_lanes, strict=True)
        places = [self._place(column * unit, self.depth_of(group, 0)) for column, group in lanes]
        places += [self._place(column, 0) for column in self.wave_columns]
        places += [self._place(0, depth) for depth in self.wave_depths]
        steps = (
            self._place(column, self.depth_of(0, key))
            for column in range(0, self.columns, unit * instruction.columns)
            for key in range(self.lane_depth)
        )
        return Access(tuple(places), tuple(steps), unit * self.lds_dtype.size, write=False)

    def accumulate(self, isa: Isa, rows: Sequence[Words], tile: SharedTile, stage: Pointer, totals: Blocks) -> Blocks:
        instruction, access = self.instruction, self.access
        count, rows_per_block = instruction.operand_words, len(instruction.lane_rows)
        totals = [list(row_block) for row_block in totals]
        for step in range(self.lane_depth // self._step_keys):
            keys = [self.depth_of(0, step * self._step_keys + key) for key in range(self._step_keys)]
            for first in range(0, len(totals[0]), self._unit):
                places = (self._place(first * instruction.columns, key) for key in keys)
                lines = [tile.at(stage, access, place).load_bits(access.width).elements() for place in places]
                for block, words in enumerate(self._columns(isa, lines), first):
                    for number, row_block in enumerate(totals):
                        own = [row[step * count :][:count] for row in rows[number * rows_per_block :][:rows_per_block]]
                        row_block[block] = isa.multiply(instruction, own, words, row_block[block])
        return totals

    def _columns(self, isa: Isa, lines: list[Words]) -> list[Words]:
        """Each column's operand, from a line per key."""
        stored, dtype = self.lds_dtype, self.instruction.dtype
        if dtype.size == 4:
            return [list(column) for column in zip(*lines, strict=True)]
        pairs = []
        for low, high in zip(lines[::2], lines[1::2], strict=True):
            if stored.size == 2:
                pairs.append([word for both in zip(low, high, strict=True) for word in isa.transpose(both, dtype)])
            else:
                interleavings = ((0, 4, 1, 5), (2, 6, 3, 7))
                words = [
                    isa.pick_bytes(*both, picks) for both in zip(low, high, strict=True) for picks in interleavings
                ]
                pairs.append(isa.convert(words, stored, dtype))
        return [list(column) for column in zip(*pairs, strict=True)]
