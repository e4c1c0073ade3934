"""From a query tile's number to its work: the batch entry, heads, rows and split. The host never reads a length."""

from __future__ import annotations

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div, largest
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.visibility import PackedRows, Visibility, packed_range, packed_start
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if
from rockgen.passes.kernel.ir.values import Val, clamp, constant, maximum, minimum, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.planning.kernel_plan import Plan

SEQUENCES_PER_LANE = 4  # Loaded together, so that their latencies overlap.


def locate_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """Workgroups that read the same keys run together, and under a causal mask the longest start first."""
    attention, tiling = plan.attention, plan.tiling
    if attention.cu_seqlens_q is not None:
        return _locate_packed_work(frame, plan, number)
    is_triangular = attention.masks.causal and plan.row_tiles != 1
    if plan.target.chiplets > 1 and plan.row_tiles != 1 and not attention.masks.causal:
        number = _keep_neighbours_on_a_chiplet(number, plan.workgroups, plan.target.chiplets)
    value_tile, number = _divide(frame, number, plan.value_tiles)
    row_tile, number = _longest_first(frame, plan, number) if is_triangular else _divide(frame, number, plan.row_tiles)
    group, number = _divide(frame, number, plan.head_groups)
    if tiling.balanced:
        slot = number
        batch, split, splits = _find_share(frame, plan, slot)
    else:
        split, batch = _divide(frame, number, plan.splits)
        batch, slot, splits = constant(0) if attention.batch == 1 else batch, split, constant(plan.splits)
    first_head = group * tiling.packed_heads
    return Work(plan, batch, first_head, row_tile * tiling.block_m, value_tile * tiling.block_dv, split, splits, slot)


def _locate_packed_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """The last tiles start first: a prefill's are its longest."""
    tiling, digits = plan.tiling, []
    for size in (plan.value_tiles, plan.head_groups, plan.splits):
        digit, number = _divide(frame, number, size)
        digits.append(digit)
    value_tile, group, split = digits
    batch, sequence, first_row = _find_sequence(frame, plan, plan.query_tiles - 1 - number)
    first_head, first_value = group * tiling.packed_heads, value_tile * tiling.block_dv
    return Work(plan, batch, first_head, first_row, first_value, split, constant(plan.splits), split, sequence)


def _divide(frame: Frame, number: Val, size: Extent) -> tuple[Val, Val]:
    """The remainder and the quotient. Only the vector unit divides by a run-time number."""
    if isinstance(size, int):
        return number % size, number // size
    quotient = frame.isa.uniform(number // size)
    return number - quotient * size, quotient


def _keep_neighbours_on_a_chiplet(number: Val, workgroups: Extent, chiplets: int) -> Val:
    """The hardware deals workgroups to the chiplets in turn, and each has its own L2."""
    each = workgroups // chiplets
    return select(number < each * chiplets, number % chiplets * each + number // chiplets, number)


def _longest_first(frame: Frame, plan: Plan, number: Val) -> tuple[Val, Val]:
    """The row tile, and the number of its head group among those of the whole batch.

    A section of groups goes down through its row tiles together. Most have as many KV heads as there are chiplets,
    which mixes long tiles with short ones. The last is as large as L2 serves, so that no long tile starts late.
    """
    attention, target, tiles = plan.attention, plan.target, plan.row_tiles
    groups = attention.batch * plan.splits * plan.head_groups
    narrow = target.chiplets * (attention.shared_heads // plan.tiling.packed_heads)
    in_l2 = largest(1, target.l2_bytes // 2 // attention.key_bytes // largest(attention.key_count, 1))
    early = largest(ceil_div(groups, narrow) - in_l2, 0) * narrow

    group, from_longest = _divide(frame, maximum(number - early * tiles, 0), largest(groups - early, 1))
    if early != 0:
        early_tile, section = _divide(frame, number // narrow, tiles)
        is_early = number < early * tiles
        from_longest = select(is_early, early_tile, from_longest)
        group = select(is_early, section * narrow + number % narrow, group + early)
    return tiles - 1 - from_longest, group


def _find_share(frame: Frame, plan: Plan, slot: Val) -> tuple[Val, Val, Val]:
    """The batch entry that owns the slot, the slot's number among its splits, and how many it has.

    The grid has batch * splits slots per head group. Every sequence owns one, and the others follow the running total
    of visible tiles. Each wave works this out for itself, a sequence per lane.
    """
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


def _find_sequence(frame: Frame, plan: Plan, tile: Val) -> tuple[Val, PackedRows, Val]:
    """The batch entry of a query tile, its rows, and the tile's first packed row.

    Sequence b's tiles start at number (its first packed row) // blockM + b, which leaves each sequence enough.
    """
    isa, attention, tiling = frame.isa, plan.attention, plan.tiling
    starts, batch, wave = attention.cu_seqlens_q, attention.batch, plan.target.wave_size
    assert starts is not None

    def first_tile(sequence: Val, start: Val) -> Val:
        return start * tiling.packed_heads // tiling.block_m + sequence

    def search(round_: Val, last: Val) -> Val:
        for step in range(SEQUENCES_PER_LANE):
            sequence = minimum((round_ * SEQUENCES_PER_LANE + step) * wave + isa.lane, batch)
            has_begun = first_tile(sequence, packed_start(frame, starts, sequence, attention.rows)) <= tile
            last = select(has_begun, sequence, last)
        return last

    last = loop(0, ceil_div(batch + 1, SEQUENCES_PER_LANE * wave), constant(0), search)
    sequence = isa.wave_maximum(last)
    is_padding, entry = sequence.equals(batch), minimum(sequence, batch - 1)
    start, end = packed_range(frame, starts, entry, attention.rows)
    start, end = select(is_padding, end, start), select(is_padding, attention.rows, end)
    own_tile = tile - first_tile(sequence, start)
    first_row = start * tiling.packed_heads + clamp(own_tile, 0, plan.row_tiles) * tiling.block_m
    first_row = minimum(first_row, end * tiling.packed_heads)
    is_idle = is_padding | first_row.equals(end * tiling.packed_heads)
    return entry, PackedRows(start, end, is_idle), first_row
