"""Which query tiles a workgroup takes, in which order, and which rows, heads and split a tile's number stands for.

Every warp of a workgroup goes through the same numbers. The host never reads a length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Self, TypeVar

from rockgen.core.dtypes import F32, I32, I64
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div, highest, largest, one_if_below, smallest
from rockgen.core.views import View
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.visibility import PackedRows, Visibility, packed_range, packed_start
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, repeat, update_if, when
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, clamp, constant, emit, maximum, minimum, select
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Ring, store_if, sync_warp
from rockgen.passes.kernel.scheduler.work_list import WorkList, read_item
from rockgen.passes.planning.hopper import FIXED_ROUNDS, WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.splits import resident_workgroups

State = TypeVar("State")
SEQUENCES_PER_LANE = 4  # Loaded together, so that their latencies overlap.
_FEW_GROUPS = 8  # So many may always share the last section.
_SHOWN_TILES = 2  # So that the producers can run a whole short tile ahead.
_SHARED_BYTES = 64  # The dynamic scheduler's own, at the end of LDS.


@dataclass(frozen=True)
class TileCounter:
    """What DynamicScheduler draws from. It lies in the call's own workspace, and a kernel of one thread clears it.

    So calls share nothing, and no workgroup waits for another of its launch.
    """

    count: View
    is_needed: Extent  # 0 in a call with so few tiles that none is drawn. It has no counter and clears none.

    def clearing(self, name: str) -> Signature:
        return Signature(name, [], [self.count.buffer], self.is_needed, threads=1)

    def emit_clearing(self, frame: Frame) -> None:
        """This kernel starts in stream order. So the next may read all else at once, and waits only to draw."""
        frame.isa.let_next_kernel_start()
        frame.tensor(self.count).pointer.store(constant(0))

    def draw(self, frame: Frame, last: Val) -> Val:
        """The next number from 0 to `last`, for a whole warp. After the last, the counter is zero as it was found."""
        isa, address = frame.isa, frame.tensor(self.count).pointer.address(I64)

        def increment() -> Val:
            return ptx("atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", address, last, results=[I32])[0]

        return isa.read_lane(update_if(isa.lane.equals(0), constant(0), increment), constant(0))


TileSource = TileCounter | WorkList | None  # What an earlier kernel has left for the scheduler.


class TileScheduler:
    """The protocol, and its simplest form: a workgroup for each tile, which the hardware starts as others end."""

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        self._frame, self._plan, self.first = frame, plan, frame.isa.workgroup_id()

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        return plan.workgroups

    def work(self, number: Val) -> Work:
        return _locate_work(self._frame, self._plan, number)

    def for_each(self, state: State, body: Callable[[Work, State], State]) -> State:
        """Runs `body` on each of the workgroup's tiles."""
        return body(self.work(self.first), state)

    @contextmanager
    def if_any(self) -> Iterator[None]:
        """Encloses the kernel's body, which a workgroup with no tile skips."""
        yield

    def initialize(self) -> None:
        """One thread calls this before the workgroup's barrier."""

    def wait_for_inputs(self) -> None:
        """Every thread calls this before it touches global memory."""

    def led_by(self, is_leader: Val = TRUE) -> Self:
        """For the producer warp that runs furthest ahead. It picks each tile for all the others."""
        return self


class PersistentScheduler(TileScheduler):
    """Back and forth over the workgroups, which evens out their totals where all tiles are alike or few."""

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        super().__init__(frame, plan)
        self._deal(frame, plan.workgroups)

    def _deal(self, frame: Frame, tiles: Extent) -> None:
        self._frame, self.first = frame, frame.isa.workgroup_id()
        self._end, self._seat = constant(tiles), self.first
        self._peers = emit("nvvm.read.ptx.sreg.nctaid.x", I32)

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        return smallest(plan.workgroups, resident_workgroups(plan))

    def for_each(self, state: State, body: Callable[[Work, State], State]) -> State:
        def step(carried: tuple[Val, Val, State]) -> tuple[tuple[Val, Val, State], Val]:
            turn, number, state = carried
            state = body(self.work(number), state)
            following = self._following(turn, number)
            return (turn + 1, following, state), following < self._end

        return repeat((constant(0), self.first, state), step)[2]

    def _following(self, turn: Val, number: Val) -> Val:
        """`turn` counts the workgroup's tiles before this one."""
        step = 2 * select((turn & 1).equals(0), self._peers - 1 - self._seat, self._seat) + 1
        return number + minimum(step, self._end - number)


class HalvingScheduler(PersistentScheduler):
    """For unequal tiles where there is no counter. The hardware evens them out, by starting workgroups as others end.

    The grid fills the chip several times, and each such set of workgroups takes half of the rounds that are left.
    """

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        TileScheduler.__init__(self, frame, plan)
        workgroup, peers = self.first, resident_workgroups(plan)
        rounds = constant(ceil_div(plan.workgroups, peers))
        left = rounds >> workgroup // peers
        self._peers, self._seat = constant(peers), workgroup % peers
        self.first = (rounds - left) * peers + self._seat
        self._end = select(left > 1, (rounds - (left >> 1)) * peers, constant(plan.workgroups))

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        peers = resident_workgroups(plan)
        rounds = ceil_div(plan.workgroups, peers)
        halvings = sum(one_if_below(2**bit - 1, rounds) for bit in range(1, highest(rounds).bit_length()))
        # The last set takes the last round alone, which need not be full.
        return smallest(plan.workgroups, plan.workgroups - (rounds - 1 - halvings) * peers)


class DynamicScheduler(PersistentScheduler):
    """After two fixed tiles, a workgroup draws the next that is left once it has loaded the one before.

    One warp draws, and shows each number in shared memory until the producers and the consumers have all seen it. An
    earlier draw would give long tiles to workgroups that turn out to be late.
    """

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        assert isinstance(source, TileCounter)
        super().__init__(frame, plan)
        self._prepare(source, resident_workgroups(plan))

    def _prepare(self, counter: TileCounter, units: Val | int) -> None:
        plan = self._plan
        assert isinstance(plan, WarpgroupPlan)
        self._share(counter, units, plan.tiling.waves + plan.producer_warps, plan.lds_bytes)

    def _share(self, counter: TileCounter, units: Val | int, warps: int, lds_bytes: int) -> None:
        """So many warps follow the tiles."""
        self._counter, self._readers = counter, warps
        self._is_leader = FALSE
        self._draws = self._end > FIXED_ROUNDS * units
        self._shown = self._frame.lds + (lds_bytes - _SHARED_BYTES)
        self._ring = Ring((self._shown + _SHOWN_TILES * I32.size).address(I32), _SHOWN_TILES)

    def initialize(self) -> None:
        self._ring.initialize(self._readers)

    def wait_for_inputs(self) -> None:
        # With no counter to clear, the kernel that this one overlaps is anybody's, and may be writing the inputs.
        with when(~self._draws):
            self._frame.isa.wait_for_previous_kernel()

    def led_by(self, is_leader: Val = TRUE) -> Self:
        scheduler = copy(self)
        scheduler._is_leader = is_leader
        return scheduler

    def _following(self, turn: Val, number: Val) -> Val:
        isa, stage, parity = self._frame.isa, turn % _SHOWN_TILES, turn // _SHOWN_TILES & 1
        shown, is_first_lane = self._shown + stage * I32.size, isa.lane.equals(0)
        if self._is_leader.known is not False:
            with when(self._is_leader):
                following = self._pick(turn)
                self._ring.empty(stage).wait(parity ^ 1)
                sync_warp()  # No lane may fall a whole phase behind the first.
                store_if(is_first_lane, shown.address(I32), following)
                self._ring.full(stage).arrive(is_first_lane)
        self._ring.full(stage).wait(parity)
        number = isa.read_lane(shown.load(I32), constant(0))
        self._ring.empty(stage).arrive(is_first_lane)
        return number

    def _pick(self, turn: Val) -> Val:
        def draw() -> Val:
            self._wait_for_counter()
            return self._draw(FIXED_ROUNDS * self._peers)

        fixed = select(turn > 0, self._end, super()._following(constant(0), self.first))
        return update_if(self._draws & (turn > 0), fixed, draw)

    def _draw(self, fixed: Val) -> Val:
        """`fixed` is the number of tiles that are not drawn."""
        # Each workgroup stops at its first number past the end.
        last = self._end - fixed + self._peers - 1
        return fixed + minimum(self._counter.draw(self._frame, last), self._end - fixed)

    def _wait_for_counter(self) -> None:
        self._frame.isa.wait_for_previous_kernel()


class ListScheduler(TileScheduler):
    """A workgroup for each place in the list of a batch's work.

    Where launches can overlap, the kernels of all kinds of tile run side by side. The first waits for the lists before
    it lets the next start. Each of the others outlasts the one before it, so whatever waits for the last waits for all.
    """

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        assert isinstance(source, WorkList)
        TileScheduler.__init__(self, frame, plan)
        self._list = source
        if plan.target.early_launch:
            with when(constant(source.is_first) > 0):
                frame.isa.wait_for_previous_kernel()
            # An early merge would crowd its workgroups onto the few units that are idle.
            with when(constant(source.is_last).equals(0)):
                frame.isa.let_next_kernel_start()
        self._counts = source.counts(frame)
        self._end = self._busy = self._counts.items * (plan.value_tiles * plan.head_groups)

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        assert isinstance(source, WorkList)
        return source.items * (plan.value_tiles * plan.head_groups)

    @contextmanager
    def if_any(self) -> Iterator[None]:
        with when(self.first < self._busy):
            yield
        if self._plan.target.early_launch:
            self._frame.isa.let_next_kernel_start()
            with when((self.first + 1).equals(self.workgroups(self._plan, self._list))):
                self._frame.isa.wait_for_previous_kernel()

    def work(self, number: Val) -> Work:
        frame, plan, tiling = self._frame, self._plan, self._plan.tiling
        value_tile, number = divide(frame, number, plan.value_tiles)
        group, number = divide(frame, number, plan.head_groups)
        item = read_item(frame, self._list.item_line(frame, number))
        rows = None
        if plan.attention.cu_seqlens_q is not None:
            rows = PackedRows(item.start, item.end, item.sequence.equals(plan.attention.batch), number)
        place = group * tiling.packed_heads, item.first_row, value_tile * tiling.block_dv
        all_tiles = self._counts.key_tiles.bitcast(F32) * (plan.head_groups * plan.value_tiles)
        batch = minimum(item.sequence, plan.attention.batch - 1)
        return Work(plan, batch, *place, *item[-3:], rows, all_tiles=all_tiles)


class DynamicListScheduler(ListScheduler, DynamicScheduler):
    """The same list, drawn from by a workgroup on each unit. Those that get nothing leave their unit to the decodes."""

    def __init__(self, frame: Frame, plan: Plan, source: TileSource = None) -> None:
        super().__init__(frame, plan, source)
        self._busy = minimum(self._end, self._counts.units)
        self._seat, self._peers = self.first, self._busy
        self._prepare(TileCounter(self._list.table, 1), self._peers)

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        return smallest(ListScheduler.workgroups(plan, source), resident_workgroups(plan))

    def wait_for_inputs(self) -> None:
        """They were ready before the lists were."""

    def _wait_for_counter(self) -> None:
        """It was cleared with the list."""


def _locate_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """Workgroups that read the same keys run together, and under a causal mask the longest start first."""
    attention, tiling = plan.attention, plan.tiling
    if attention.cu_seqlens_q is not None:
        return _locate_packed_work(frame, plan, number)
    # Most conditions are causal too.
    is_triangular = bool(attention.masks.causal or attention.condition) and plan.row_tiles != 1
    if plan.target.chiplets > 1 and plan.row_tiles != 1 and not is_triangular:
        number = keep_neighbours_on_a_chiplet(number, plan.workgroups, plan.target.chiplets)
    value_tile, number = divide(frame, number, plan.value_tiles)
    row_tile, number = _longest_first(frame, plan, number) if is_triangular else divide(frame, number, plan.row_tiles)
    group, number = divide(frame, number, plan.head_groups)
    if tiling.balanced:
        slot = number
        batch, split, splits = _find_share(frame, plan, slot)
    else:
        split, batch = divide(frame, number, plan.splits)
        batch, slot, splits = constant(0) if attention.batch == 1 else batch, split, constant(plan.splits)
    first_head = group * tiling.packed_heads
    return Work(plan, batch, first_head, row_tile * tiling.block_m, value_tile * tiling.block_dv, split, splits, slot)


def _locate_packed_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """The last tiles start first: a prefill's are its longest. Those known to be idle come last."""
    tiling, digits = plan.tiling, []
    for size in (plan.value_tiles, plan.head_groups, plan.splits):
        digit, number = divide(frame, number, size)
        digits.append(digit)
    value_tile, group, split = digits
    busy = constant(plan.busy_query_tiles)
    batch, sequence, first_row = find_sequence(frame, plan, select(number < busy, busy - 1 - number, number))
    first_head, first_value = group * tiling.packed_heads, value_tile * tiling.block_dv
    return Work(plan, batch, first_head, first_row, first_value, split, constant(plan.splits), split, sequence)


def divide(frame: Frame, number: Val, size: Extent) -> tuple[Val, Val]:
    """The remainder and the quotient. Only the vector unit divides by a run-time number."""
    if isinstance(size, int):
        return number % size, number // size
    quotient = frame.isa.uniform(number // size)
    return number - quotient * size, quotient


def keep_neighbours_on_a_chiplet(number: Val, workgroups: Extent, chiplets: int) -> Val:
    """The hardware deals workgroups to the chiplets in turn, and each has its own L2."""
    each = workgroups // chiplets
    return select(number < each * chiplets, number % chiplets * each + number // chiplets, number)


def _longest_first(frame: Frame, plan: Plan, number: Val) -> tuple[Val, Val]:
    """The row tile, and the number of its head group among those of the whole batch."""
    attention, tiles = plan.attention, plan.row_tiles
    groups, sharing = (
        attention.batch * plan.splits * plan.head_groups,
        attention.shared_heads // plan.tiling.packed_heads,
    )
    # Between the tiles of short sequences, Q and O would push their keys out of L2. Two rounds even out the units.
    two_rounds = largest(ceil_div(2 * plan.target.compute_units, tiles * sharing), _FEW_GROUPS)
    most = two_rounds * (1 + one_if_below(groups // sharing, 2 * two_rounds)) if plan.tiling.warpgroups else None
    turn, group = in_sections(frame, number, tiles, groups, sharing, (attention.key_count, attention.key_bytes), most)
    return tiles - 1 - turn, group


def in_sections(
    frame: Frame,
    number: Val,
    tiles: Extent,
    groups: Extent,
    sharing: int,
    streamed: tuple[Extent, int],
    most: Extent | None = None,
) -> tuple[Val, Val]:
    """A tile's place from the longest, and its group. `sharing` groups stream the same lines: so many, of such a size.

    A section of groups goes down through its tiles together. Most stream as many heads as there are chiplets,
    which mixes long tiles with short ones. The last is as large as L2 serves, so that no long tile starts late,
    but has no more than `most` times the groups of the others.
    """
    target, (lines, line_bytes) = frame.isa.target, streamed
    narrow = target.chiplets * sharing
    in_l2 = largest(1, target.l2_bytes // 2 // line_bytes // largest(lines, 1))
    in_l2 = in_l2 if most is None else smallest(in_l2, most)
    early = largest(ceil_div(groups, narrow) - in_l2, 0) * narrow

    group, from_longest = divide(frame, maximum(number - early * tiles, 0), largest(groups - early, 1))
    if early != 0:
        early_tile, section = divide(frame, number // narrow, tiles)
        is_early = number < early * tiles
        from_longest = select(is_early, early_tile, from_longest)
        group = select(is_early, section * narrow + number % narrow, group + early)
    return from_longest, group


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


def last_sequence(frame: Frame, starts: View, total: Extent, has_begun: Callable[[Val, Val], Val]) -> Val:
    """The last that has begun, by its number and its start, or 0. It may be the batch size. A whole wave searches."""
    isa, batch, wave = frame.isa, starts.shape[0] - 1, frame.isa.target.wave_size

    def search(round_: Val, last: Val) -> Val:
        for step in range(SEQUENCES_PER_LANE):
            sequence = minimum((round_ * SEQUENCES_PER_LANE + step) * wave + isa.lane, batch)
            last = select(has_begun(sequence, packed_start(frame, starts, sequence, total)), sequence, last)
        return last

    return isa.wave_maximum(loop(0, ceil_div(batch + 1, SEQUENCES_PER_LANE * wave), constant(0), search))


def find_sequence(frame: Frame, plan: Plan, tile: Val) -> tuple[Val, PackedRows, Val]:
    """The batch entry of a query tile, its rows, and the tile's first packed row.

    Sequence b's tiles start at number (its first packed row) // blockM + b * spare_tiles, which leaves each enough.
    """
    attention, tiling = plan.attention, plan.tiling
    starts, batch = attention.cu_seqlens_q, attention.batch
    assert starts is not None

    def first_tile(sequence: Val, start: Val) -> Val:
        return start * tiling.packed_heads // tiling.block_m + sequence * plan.spare_tiles

    sequence = last_sequence(frame, starts, attention.rows, lambda *start: first_tile(*start) <= tile)
    is_padding, entry = sequence.equals(batch), minimum(sequence, batch - 1)
    start, end = packed_range(frame, starts, entry, attention.rows)
    start, end = select(is_padding, end, start), select(is_padding, attention.rows, end)
    own_tile = tile - first_tile(sequence, start)
    first_row = start * tiling.packed_heads + clamp(own_tile, 0, plan.row_tiles) * tiling.block_m
    first_row = minimum(first_row, end * tiling.packed_heads)
    is_idle = is_padding | first_row.equals(end * tiling.packed_heads)
    return entry, PackedRows(start, end, is_idle, tile), first_row
