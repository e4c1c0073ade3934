"""The product for dQ, in the kernel that owns keys. It sums over the keys of both consumers, and each takes a piece."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.dtypes import I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.backward.owned_tile import OwnedTile
from rockgen.passes.kernel.backward.query_sums import BLOCK_BYTES, QuerySums
from rockgen.passes.kernel.backward.warpgroup_producers import BackwardStorage
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, vector
from rockgen.passes.kernel.isa.warpgroups import (
    SharedOperand,
    Slot,
    add_in_bulk,
    publish_to_async_units,
    start_wgmma,
    sync_warp,
    wait_for_bulk_additions,
)
from rockgen.passes.kernel.tiles.register_tile import WgmmaAccumulator
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WARPGROUP_WAVES


@dataclass(frozen=True)
class SharedStep:
    """One whose dS is in shared memory. A head of -1 stands for none: its product is computed, but not added."""

    slot: Slot
    head: Val
    first_row: Val

    @classmethod
    def before(cls, slot: Slot) -> SharedStep:
        return cls(Slot(slot.stage ^ 1, slot.parity ^ slot.stage ^ 1), constant(-1), constant(0))


class QueryPieces:
    """For one consumer warp."""

    def __init__(self, shared: BackwardStorage, sums: QuerySums, warp: Val) -> None:
        self._shared, self._sums, self._warp, self._pipeline = shared, sums, warp, shared.pipeline
        rows, consumer = shared.pipeline.piece_rows, warp // WARPGROUP_WAVES
        parts = shared.pipeline.step // rows
        self._panel, self._first_row = consumer // parts, consumer % parts * rows

    def start(self, key_slot: Slot, step: SharedStep) -> WgmmaAccumulator:
        """Of dQ transposed, as wgmma then takes any number of rows."""
        shared, pipeline, (tile,) = self._shared, self._pipeline, self._shared.owned[0].operands
        address = shared.owned[0].at(key_slot.stage).address(I32) + self._panel * (tile.keys * PANEL_ROW_BYTES)
        keys = tile.as_operand(address, sums_over_keys=True)
        address = shared.gradients(step.slot.stage).address(I32) + self._first_row * PANEL_ROW_BYTES
        gradients = SharedOperand(address, pipeline.step * PANEL_ROW_BYTES)
        shared.gradients_stored(step.slot.stage).wait(step.slot.parity)
        return WgmmaAccumulator(start_wgmma(tile.dtype, keys, gradients, (pipeline.piece_rows, tile.keys)))

    def add(self, tile: OwnedTile, step: SharedStep, piece: WgmmaAccumulator) -> None:
        """Each warp has the TMA add its own strip, so it waits for no other."""
        sums, lane, staged = self._sums, self._shared.frame.isa.lane, self._shared.strip(self._warp)
        strip, row = self._panel * WARPGROUP_WAVES + self._warp % WARPGROUP_WAVES, step.first_row + self._first_row
        start, size = sums.stretch(tile, step.head, strip, row, self._pipeline.piece_rows)
        exists = (step.head >= 0) & (size > 0) & (TRUE if sums.strips % WARPGROUP_WAVES == 0 else strip < sums.strips)
        wait_for_bulk_additions(only_reads=True)
        sync_warp()
        for block in range(len(piece.registers) // 4):
            (staged + lane * VECTOR_BYTES + block * BLOCK_BYTES).store(vector(piece.registers[4 * block :][:4]))
        publish_to_async_units()
        sync_warp()
        add_in_bulk(lane.equals(0) & exists, start, staged, size)
