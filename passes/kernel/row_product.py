"""The second product on a tile whose rows are keys, which each lane transposes in its registers.

A lane reads a few neighbouring columns of each of its keys, and they become its column in as many blocks. This works
for fp8, which no transposed read takes, and on K's own tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import powers
from rockgen.passes.kernel.columns import Blocks, ColumnOrder
from rockgen.passes.kernel.fp8 import convert
from rockgen.passes.kernel.isa import Isa, Words
from rockgen.passes.kernel.memory import Pointer
from rockgen.passes.kernel.product import Product
from rockgen.passes.kernel.shared_tile import Access, Place, SharedTile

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
                pairs.append(convert(isa, words, stored, dtype))
        return [list(column) for column in zip(*pairs, strict=True)]
