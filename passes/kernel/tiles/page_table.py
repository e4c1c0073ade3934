"""A sequence's block table: which page of the pool holds each of its keys.

A graph's table is clamped to the pool. Under `checksPages`, an entry outside the pool is a *stray*: a negative one is
an absent page, and one past the end makes the rows that see it NaN. A schedule finds out cheaply whether it has any,
so that valid tables do not pay for them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from rockgen.core.dtypes import F32, I1, I32, I64
from rockgen.core.spec import BATCH, POSITION, AttentionSpec
from rockgen.passes.kernel.ir.control import loop
from rockgen.passes.kernel.ir.pointers import Tensor
from rockgen.passes.kernel.ir.values import FALSE, Val, clamp, constant, emit, int_attribute, minimum, select
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.kernel_plan import page_group

_UNSIGNED_AT_LEAST = 9  # arith's number for the predicate.
_ENTRIES_IN_FLIGHT = 8  # Per lane.


@dataclass(frozen=True)
class PageTable:
    attention: AttentionSpec
    table: Tensor
    batch: Val

    @property
    def _page_size(self) -> int:
        return self.attention.keys.shape[POSITION]

    @property
    def _pool_size(self) -> Val:
        return constant(self.attention.keys.shape[BATCH]).to(self.table.dtype, signed=False)

    @property
    def group(self) -> int:
        return page_group(self.attention)

    def entry(self, key: Val) -> Val:
        """Left as it is loaded, so that nothing waits for it yet."""
        return self.table.read(self.batch, key // self._page_size)

    def is_stray(self, entry: Val) -> Val:
        if not self.attention.checks_pages:
            return FALSE
        return emit("arith.cmpi", I1, entry, self._pool_size, predicate=int_attribute(_UNSIGNED_AT_LEAST, I64))

    def page(self, entry: Val) -> Val:
        """Always inside the pool. What is loaded for a stray must be discarded."""
        attention, size = self.attention, self._pool_size
        if attention.checks_pages:
            return emit("arith.minui", I32, entry.to(I32), size.to(I32) - 1)
        if attention.wraps_pages:
            entry = select(entry < 0, entry + size, entry)
        return clamp(entry, 0, size - 1).to(I32)

    def offset(self, pool: Tensor, entry: Val, key: Val) -> Val:
        """The key's place in a pool."""
        return pool.byte_offset(BATCH, self.page(entry)) + pool.byte_offset(POSITION, key % self._page_size)

    def has_strays(self, isa: Isa, begin: Val, end: Val) -> Val:
        """Whether a key of the range is in a stray page. Every wave finds the same."""
        first, last = begin // self._page_size, (end - 1) // self._page_size
        lanes = isa.target.wave_size
        # Where splits are long and pages small, the first tile would wait for many rounds.
        stride = lanes * _ENTRIES_IN_FLIGHT * (4 if isa.target.splits_in_rounds and self._page_size < 8 else 1)

        def scan(round_: Val, greatest: Val) -> Val:
            start = first + round_ * stride + isa.lane
            entries = [self.table.read(self.batch, minimum(start + step, last)) for step in range(0, stride, lanes)]
            return reduce(lambda left, right: emit("arith.maxui", left.dtype, left, right), entries, greatest)

        rounds = select(begin < end, (last - first) // stride + 1, 0)
        return isa.any(self.is_stray(loop(0, rounds, constant(0, self.table.dtype), scan)))

    def mask_strays(self, isa: Isa, scores: RegisterTile, keys: Columns, begin: Val, end: Val) -> RegisterTile:
        """Comes after every other mask: a key whose score is already -inf is not seen, and stays so."""
        masked = [list(row) for row in scores.rows]
        for number, start in enumerate(sorted({offset & -self.group for offset in keys.offsets})):
            if number % _ENTRIES_IN_FLIGHT == 0:
                isa.fence_schedule()  # Bounds how many entries are live.
            entry = self.entry(clamp(keys.first + start, begin, end - 1))
            is_stray, fill = self.is_stray(entry), select(entry < 0, constant(-math.inf, F32), math.nan)
            for column in (column for column, offset in enumerate(keys.offsets) if offset & -self.group == start):
                for row in masked:
                    row[column] = select(is_stray & ~row[column].equals(-math.inf), fill, row[column])
        return RegisterTile(masked)
