"""Deals the splits of a ragged batch out on the device, in proportion to each sequence's visible keys.

The grid has batch * splits slots per head group. Every sequence owns one, and the others follow the running total of
tiles. Each wave works this out for itself, a sequence per lane, so the host never reads a length.
"""

from __future__ import annotations

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import MAX_EXTENT, ceil_div
from rockgen.passes.bits import powers
from rockgen.passes.kernel.control import loop, update_if
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.values import Val, constant, maximum, minimum, select
from rockgen.passes.kernel.visibility import Visibility
from rockgen.passes.planning.plan import Plan


def find_share(frame: Frame, plan: Plan, slot: Val) -> tuple[Val, Val, Val]:
    """The batch entry that owns the slot, the slot's number among its splits, and how many it has."""
    return update_if(constant(plan.splits) > 1, (slot, constant(0), constant(1)), lambda: _search(frame, plan, slot))


def _search(frame: Frame, plan: Plan, slot: Val) -> tuple[Val, Val, Val]:
    isa, batch, wave = frame.isa, plan.attention.batch, plan.target.wave_size
    rounds, distances = ceil_div(batch, wave), powers(wave)
    spare = batch * (plan.splits - 1)

    def sequence_and_tiles(round_: Val) -> tuple[Val, Val]:
        sequence = round_ * wave + isa.lane
        rows = constant(0), constant(plan.attention.rows - 1)
        tiles = Visibility(frame, plan, minimum(sequence, batch - 1), constant(0), rows).tiles
        return sequence, select(sequence < batch, minimum(tiles, MAX_EXTENT // batch), 0)

    lane_total = loop(0, rounds, constant(0), lambda round_, total: total + sequence_and_tiles(round_)[1])
    total = isa.reduce_lanes(lane_total, distances, Val.__add__)
    slots_per_tile = isa.reciprocal(maximum(total, 1).to(F32)) * spare

    def spare_before(tiles: Val) -> Val:
        """Rounding may move a border, but neighbours compute it alike. The slight excess keeps exact shares exact."""
        return minimum((tiles.to(F32) * slots_per_tile * (1 + 2.0**-20)).to(I32), spare)

    def search(round_: Val, state: tuple[Val, ...]) -> tuple[Val, ...]:
        passed, *found = state
        sequence, tiles = sequence_and_tiles(round_)
        through = isa.running_total(tiles) + passed
        start = sequence + spare_before(through - tiles)
        stop = sequence + 1 + select(sequence.equals(batch - 1), spare, spare_before(through))
        owns = (sequence < batch) & (start <= slot) & (slot < stop)
        share = sequence, slot - start, stop - start
        found = [select(owns, new, old) for new, old in zip(share, found, strict=True)]
        return isa.read_lane(through, constant(wave - 1)), *found

    nothing: tuple[Val, ...] = (constant(0),) * 4
    _, *found = loop(0, rounds, nothing, search)
    owner, split, splits = map(isa.wave_maximum, found)
    return owner, split, splits
