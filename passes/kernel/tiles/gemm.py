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
from rockgen.passes.kernel.ir.values import Val, constant
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.tiles.register_tile import Accumulator, ColumnOrder
from rockgen.passes.kernel.tiles.shared_tile import Access, Place, SharedTile
from rockgen.passes.targets import MatrixInstruction
from rockgen.passes.targets.target import TransposedRead


@dataclass(frozen=True)
class Gemm:
    """One wave's share. The lanes that split the inner dim take turns along it, `run` neighbours each."""

    instruction: MatrixInstruction
    columns: int
    inner: int
    run: int
    wave_columns: LaneMap = ()  # What each bit of the wave's number adds.
    wave_inner: LaneMap = ()
    transposed_read: TransposedRead | None = None  # Set when LDS rows run along the columns, not the inner dim.
    stored: DType | None = None  # The type in LDS, where it is not the instruction's.
    head_dim_waves: int = 1  # They take turns along the inner dim as the lanes do, so `inner` is all of theirs.
    row_order: ColumnOrder = field(default_factory=ColumnOrder)  # Of a tile whose rows run along the inner dim.

    @property
    def lds_dtype(self) -> DType:
        return self.stored or self.instruction.dtype

    def inner_index(self, group: int, element: int) -> int:
        """Where an inner group's `element`-th operand lies."""
        groups = self.instruction.inner_groups * self.head_dim_waves
        return (element // self.run * groups + group) * self.run + element % self.run

    @property
    def lane_inner(self) -> int:
        return self.inner // (self.instruction.inner_groups * self.head_dim_waves)

    @property
    def _read_length(self) -> int:
        read = self.transposed_read
        return read.elements if read else min(self.run, VECTOR_BYTES // self.lds_dtype.size)

    @property
    def _read_words(self) -> int:
        """What one read gives of an operand."""
        return self._read_length * self.instruction.dtype.size // 4

    def _place(self, column: int, inner: int) -> Place:
        size = self.lds_dtype.size
        return (self.row_order.position(inner), column * size) if self.transposed_read else (column, inner * size)

    @cached_property
    def access(self) -> Access:
        instruction = self.instruction
        lanes = [
            (column, group, 0)
            for column, group in zip(instruction.operand_column_lanes, instruction.inner_lanes, strict=True)
        ]
        if self.transposed_read:
            lanes[: len(self.transposed_read.address_lanes)] = self.transposed_read.address_lanes
        places = [self._place(column, self.inner_index(group, element)) for column, group, element in lanes]
        places += [self._place(column, 0) for column in self.wave_columns]
        places += [self._place(0, inner) for inner in self.wave_inner]
        steps = (
            self._place(column, self.inner_index(0, element))
            for column in range(0, self.columns, instruction.columns)
            for element in range(0, self.lane_inner, self._read_length)
        )
        return Access(tuple(places), tuple(steps), self._read_length * self.lds_dtype.size, write=False)

    def zeros(self, lane_rows: int) -> Accumulator:
        instruction = self.instruction
        zero = constant(0, instruction.result_dtype, len(instruction.registers))
        row_block = [zero] * (self.columns // instruction.columns)
        return Accumulator(instruction, [row_block] * (lane_rows // len(instruction.lane_rows)))

    def accumulate(
        self, isa: Isa, rows: Sequence[Words], tile: SharedTile, stage: Pointer, total: Accumulator
    ) -> Accumulator:
        """`rows` holds the lane's whole share of the inner dim for each of its rows."""
        instruction, count = self.instruction, self.instruction.operand_words
        totals = [list(row_block) for row_block in total.blocks]
        # A turn takes one column block through as much of the inner dim as one read, or one instruction, covers.
        turn_words = max(count, self._read_words)
        turns = [(start, block) for start in range(0, len(rows[0]), turn_words) for block in range(len(totals[0]))]
        ahead = isa.target.read_ahead_words // turn_words
        operands = deque(self.read(isa, tile, stage, *turn, turn_words) for turn in turns[:ahead])
        for number, (start, block) in enumerate(turns):
            if number + ahead < len(turns):
                operands.append(self.read(isa, tile, stage, *turns[number + ahead], turn_words))
                isa.fence_products()
            words = operands.popleft()
            for at in range(0, turn_words, count):
                self._multiply(isa, rows, start + at, words[at : at + count], totals, block)
        return Accumulator(instruction, totals)

    def _multiply(
        self, isa: Isa, rows: Sequence[Words], start: int, columns: Words, totals: list[list[Val]], block: int
    ) -> None:
        """Adds one instruction to each row block of a column block, with the rows' words from `start` on."""
        count, height = self.instruction.operand_words, len(self.instruction.lane_rows)
        for number, row_block in enumerate(totals):
            own = [row[start : start + count] for row in rows[number * height :][:height]]
            row_block[block] = isa.multiply(self.instruction, own, columns, row_block[block])

    def read(self, isa: Isa, tile: SharedTile, stage: Pointer, start: int, block: int, count: int) -> Words:
        """`count` words of a column block's operand, from word `start` of the lane's share of the inner dim."""
        instruction, width = self.instruction, self.access.width
        words: Words = []
        for word in range(start, start + count, self._read_words):
            place = self._place(block * instruction.columns, self.inner_index(0, word * 4 // instruction.dtype.size))
            pointer = tile.at(stage, self.access, place)
            words += isa.read_transposed(pointer) if self.transposed_read else pointer.load_bits(width).elements()
        return isa.convert(words, self.lds_dtype, instruction.dtype)


@dataclass(frozen=True)
class TransposingGemm(Gemm):
    """The PV product on a tile whose rows are keys, which each lane transposes in its registers.

    A lane reads a few neighbouring columns of each of its keys, and they become its column in as many blocks. This
    works for fp8, which no transposed read takes, and on K's own tile.
    """

    step_bytes: int = 128  # The most that a lane reads for one step, which it must hold in registers.

    @property
    def _step_keys(self) -> int:
        return self.instruction.inner // self.instruction.inner_groups

    @property
    def _unit(self) -> int:
        """The columns of one read."""
        width = min(VECTOR_BYTES, self.step_bytes // self._step_keys)
        return power_factor(self.columns // self.instruction.columns, width // self.lds_dtype.size)

    @property
    def column_order(self) -> ColumnOrder:
        columns = self.instruction.columns
        return ColumnOrder(powers(self._unit, columns) + powers(columns), self._unit)

    def _place(self, column: int, inner: int) -> Place:
        return self.row_order.position(inner), column * self.lds_dtype.size

    @cached_property
    def access(self) -> Access:
        instruction, unit = self.instruction, self._unit
        lanes = zip(instruction.operand_column_lanes, instruction.inner_lanes, strict=True)
        places = [self._place(column * unit, self.inner_index(group, 0)) for column, group in lanes]
        places += [self._place(column, 0) for column in self.wave_columns]
        places += [self._place(0, inner) for inner in self.wave_inner]
        steps = (
            self._place(column, self.inner_index(0, key))
            for column in range(0, self.columns, unit * instruction.columns)
            for key in range(self.lane_inner)
        )
        return Access(tuple(places), tuple(steps), unit * self.lds_dtype.size, write=False)

    def accumulate(
        self, isa: Isa, rows: Sequence[Words], tile: SharedTile, stage: Pointer, total: Accumulator
    ) -> Accumulator:
        instruction, access = self.instruction, self.access
        totals = [list(row_block) for row_block in total.blocks]
        for step in range(self.lane_inner // self._step_keys):
            keys = [self.inner_index(0, step * self._step_keys + key) for key in range(self._step_keys)]
            for first in range(0, len(totals[0]), self._unit):
                places = (self._place(first * instruction.columns, key) for key in keys)
                lines = [tile.at(stage, access, place).load_bits(access.width).elements() for place in places]
                for block, words in enumerate(self._columns(isa, lines), first):
                    self._multiply(isa, rows, step * instruction.operand_words, words, totals, block)
        return Accumulator(instruction, totals)

    def _columns(self, isa: Isa, lines: list[Words]) -> list[Words]:
        """Each column's operand, from a line per key."""
        stored, dtype = self.lds_dtype, self.instruction.dtype
        if dtype.size == 4:
            return [list(column) for column in zip(*lines, strict=True)]
        if dtype.size == 1:
            squares = [
                [word for words in zip(*lines[at : at + 4], strict=True) for word in isa.transpose(words, dtype)]
                for at in range(0, len(lines), 4)
            ]
            return [list(column) for column in zip(*squares, strict=True)]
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
