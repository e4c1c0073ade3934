"""Block-sparse attention. A small kernel turns the mask or the lists into a table, which the tile walk follows.

For each block of rows the table has two lists: how many present blocks lie before each block of keys, and the present
blocks in ascending order. So a user's list may be in any order, and may repeat a block or name one that does not exist.
Where some blocks are listed as full, a third list has a flag for each block of keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from rockgen.core.dtypes import I32
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import AttentionSpec, SparseBlocks
from rockgen.core.views import View
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, clamp, constant, minimum, select
from rockgen.passes.kernel.isa.frame import Frame

COUNTS, BLOCKS, FULL = range(3)


def table_shape(attention: AttentionSpec, blocks: SparseBlocks) -> tuple[Extent, ...]:
    batch, heads = attention.batch if blocks.per_batch else 1, attention.heads if blocks.per_head else 1
    row_blocks, key_blocks = ceil_div(attention.rows, blocks.rows), ceil_div(attention.key_count, blocks.keys)
    if attention.cu_seqlens_q or attention.cu_seqlens_k:
        row_blocks, key_blocks, *_ = *blocks.given[0].shape[2:], key_blocks
    return batch, heads, row_blocks, 2 + blocks.has_full_blocks, key_blocks + 1


def _table(blocks: SparseBlocks | None) -> View:
    assert blocks is not None and blocks.table is not None
    return blocks.table


@dataclass(frozen=True)
class IndexBlocks:
    """One wave per block of rows, with a block of keys per lane."""

    blocks: SparseBlocks

    @property
    def workgroups(self) -> Extent:
        return prod(_table(self.blocks).shape[:3])

    def emit(self, frame: Frame) -> None:
        isa, table = frame.isa, frame.tensor(_table(self.blocks))
        _, heads, row_blocks, _, entries = table.operand.shape
        number, wave, key_blocks = isa.workgroup_id(), isa.target.wave_size, entries - 1
        place = number // row_blocks // heads, number // row_blocks % heads, number % row_blocks

        def add_blocks(round_: Val, passed: Val) -> Val:
            block = round_ * wave + isa.lane
            own_block, given = minimum(block, key_blocks - 1), self.blocks.given
            is_full = self._is_present(frame, given[2:], place, own_block) if self.blocks.has_full_blocks else FALSE
            is_present = (block < key_blocks) & (is_full | self._is_present(frame, given[:2], place, own_block))
            own = select(is_present, 1, 0)
            through = isa.running_total(own) + passed
            with when(block < key_blocks):
                table.at(*place, COUNTS, block).store(through - own)
                if self.blocks.has_full_blocks:
                    table.at(*place, FULL, block).store(select(is_full, 1, 0))
            with when(is_present):
                table.at(*place, BLOCKS, through - 1).store(block)
            return isa.read_lane(through, constant(wave - 1))

        total = loop(0, ceil_div(key_blocks, wave), constant(0), add_blocks)
        with when(isa.lane.equals(0)):
            table.at(*place, COUNTS, key_blocks).store(total)

    def _is_present(self, frame: Frame, given: tuple[View, ...], place: tuple[Val, Val, Val], block: Val) -> Val:
        first, *rest = map(frame.tensor, given)
        if not rest:
            is_zero = first.read(*place, block).equals(0)
            return is_zero if self.blocks.is_inverted else ~is_zero
        (listed,) = rest

        def search(at: Val, found: Val) -> Val:
            return found | listed.read(*place, at).equals(block.to(listed.dtype))

        return loop(0, clamp(first.read(*place), 0, listed.operand.shape[3]).to(I32), FALSE, search, unroll=4)


class PresentKeys:
    """Numbers the keys of the blocks that one block of rows has."""

    def __init__(
        self, frame: Frame, attention: AttentionSpec, batch: Val, head: Val, row: Val, first_key: Val | int = 0
    ) -> None:
        """`row` counts within its sequence, which starts at `first_key`."""
        assert attention.blocks is not None
        self._isa, self._table, self._size = frame.isa, frame.tensor(_table(attention.blocks)), attention.blocks.keys
        row_block, self._has_row, self._first_key = row // attention.blocks.rows, TRUE, first_key
        if attention.cu_seqlens_q or attention.cu_seqlens_k:  # A sequence may be longer than the pattern.
            last = self._table.operand.shape[2] - 1
            row_block, self._has_row = minimum(row_block, last), row_block <= last
        self._place = batch, head, row_block
        self._key_count, self._key_blocks = attention.key_count, self._table.operand.shape[4] - 1

    def _read(self, kind: int, entry: Val) -> Val:
        return self._isa.uniform(self._table.read(*self._place, kind, minimum(entry, self._key_blocks)))

    def count_before(self, key: Val) -> Val:
        if key.known == 0:
            return key
        key = clamp(key - self._first_key, 0, self._key_count)
        before, through = (self._read(COUNTS, key // self._size + step) for step in (0, 1))
        return select(self._has_row, before * self._size + (through - before) * (key % self._size), 0)

    def is_full(self, key: Val) -> Val:
        return self._table.read(*self._place, FULL, minimum(key // self._size, self._key_blocks - 1)) > 0

    def key_of(self, number: Val) -> Val:
        """Any value, for a number past the last."""
        return self._read(BLOCKS, number // self._size) * self._size + number % self._size + self._first_key
