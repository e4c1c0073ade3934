"""The kernel before an attention with `key_indices`. It finds where each row's keys lie; see core/listed_keys.py.

Keys that are absent or hidden are left out, so the attention neither masks them nor spends a tile on them.
"""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import BATCH, POSITION, AttentionSpec
from rockgen.core.views import View
from rockgen.passes.kernel.attention.visibility import PackedRows, packed_range, packed_start, visible_keys
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, clamp, constant, minimum, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.page_table import PageTable

THREADS = 256
LDS_BYTES = 32  # A count for each wave.
_PER_THREAD = 8  # Their loads overlap.


@dataclass(frozen=True)
class ListSlots:
    """A workgroup for each row."""

    attention: AttentionSpec
    slots: View
    lasts: View

    @property
    def workgroups(self) -> Extent:
        return self.slots.shape[0]

    def emit(self, frame: Frame) -> None:
        attention, isa = self.attention, frame.isa
        assert attention.key_indices is not None
        isa.let_next_kernel_start()
        number, indices, length = isa.workgroup_id(), frame.tensor(attention.key_indices), self.slots.shape[1]
        owner, row = number // attention.rows, number % attention.rows
        batch, sequence = (owner, None) if attention.cu_seqlens_q is None else self._sequence_of(frame, row)
        visible = visible_keys(frame, attention, batch, constant(0), sequence)
        begin, end = (border.to(I64) for border in (visible.row_begin(row), visible.row_end(row)))

        def slot_of(entry: Val) -> Val:
            """Negative for a key that is left out."""
            listed = indices.read(owner, row, minimum(entry, length - 1)).to(I64)
            key = clamp(listed, -1, attention.key_count) + visible.first_key.to(I64)
            is_seen = (entry < length) & (key >= begin) & (key < end)
            return select(is_seen, self._slot(frame, batch, select(is_seen, key, 0).to(I32)), -1)

        def add_slots(round_: Val, listed: Val) -> Val:
            first = (round_ * THREADS + isa.thread) * _PER_THREAD
            slots = [slot_of(first + step) for step in range(_PER_THREAD)]
            before, total = _counts(frame, sum((select(slot < 0, 0, 1) for slot in slots), constant(0)))
            place = listed + before
            for slot in slots:
                with when(slot >= 0):
                    frame.tensor(self.slots).at(number, place).store(slot)
                place += select(slot < 0, 0, 1)
            return listed + total

        rounds = ceil_div(length, THREADS * _PER_THREAD)
        count = loop(0, select(begin < end, constant(rounds), 0), constant(0), add_slots)
        with when(isa.thread.equals(0)):
            frame.tensor(self.lasts).at(number).store(count - 1)

    def _slot(self, frame: Frame, batch: Val, key: Val) -> Val:
        """A page past the pool gives a slot past it."""
        attention, keys = self.attention, self.attention.keys
        if attention.block_table is None:
            return key if attention.cu_seqlens_k else batch * keys.shape[POSITION] + key
        table = PageTable(attention, frame.tensor(attention.block_table), batch)
        entry, size = table.entry(key), keys.shape[POSITION]
        stray = select(entry < 0, -1, constant(keys.shape[BATCH] * size))
        return select(table.is_stray(entry), stray, table.page(entry) * size + key % size)

    def _sequence_of(self, frame: Frame, row: Val) -> tuple[Val, PackedRows]:
        """A row of padding is idle."""
        attention, isa, starts = self.attention, frame.isa, self.attention.cu_seqlens_q
        assert starts is not None

        def search(round_: Val, last: Val) -> Val:
            own = minimum(round_ * isa.target.wave_size + isa.lane, attention.batch - 1)
            return select(packed_start(frame, starts, own, attention.rows) <= row, own, last)

        batch = isa.wave_maximum(loop(0, ceil_div(attention.batch, isa.target.wave_size), constant(0), search))
        start, end = packed_range(frame, starts, batch, attention.rows)
        return batch, PackedRows(start, end, (row < start) | (row >= end), constant(0))


def _counts(frame: Frame, own: Val) -> tuple[Val, Val]:
    """The sum over the threads below this one, and over all."""
    isa, lanes = frame.isa, frame.isa.target.wave_size
    through, wave = isa.running_total(own), isa.thread // lanes
    with when(isa.lane.equals(lanes - 1)):
        (frame.lds + wave * I32.size).store(through)
    isa.barrier()
    totals = [(frame.lds + other * I32.size).load(I32) for other in range(THREADS // lanes)]
    isa.barrier()
    before = sum((select(wave > other, total, 0) for other, total in enumerate(totals)), through - own)
    return before, sum(totals, constant(0))
