"""Which query tiles a workgroup takes, and in which order. Every warp of it goes through the same numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import Extent, ceil_div, highest, one_if_below, smallest
from rockgen.core.views import View
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import repeat, update_if, when
from rockgen.passes.kernel.ir.values import Val, constant, emit, minimum, select
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Ring, sync_warp
from rockgen.passes.kernel.scheduler.grid import locate_work
from rockgen.passes.planning.hopper import FIXED_ROUNDS, WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.workspaces import workspace

State = TypeVar("State")
Prefetch = Callable[[Work], None]
PRODUCER_WARPS = 2
_SHARED_BYTES = 32  # The dynamic scheduler's own, at the end of LDS.


@dataclass(frozen=True)
class TileCounter:
    """What DynamicScheduler draws from. It lies in the call's own workspace, and a kernel of one thread clears it.

    So calls share nothing, and no workgroup waits for another of its launch.
    """

    count: View
    is_needed: Extent  # 0 in a call with so few tiles that none is drawn. It has no counter and clears none.

    @classmethod
    def of(cls, plan: Plan) -> TileCounter | None:
        if not (isinstance(plan, WarpgroupPlan) and plan.has_uneven_rounds):
            return None
        is_needed = one_if_below(FIXED_ROUNDS * plan.target.compute_units, plan.workgroups)
        return cls(workspace(I32, is_needed), is_needed)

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


class TileScheduler:
    """The protocol, and its simplest form: a workgroup for each tile, which the hardware starts as others end."""

    def __init__(self, frame: Frame, plan: Plan, counter: TileCounter | None = None) -> None:
        self._frame, self._plan, self.first = frame, plan, frame.isa.workgroup_id()

    @staticmethod
    def workgroups(plan: Plan) -> Extent:
        return plan.workgroups

    def work(self, number: Val) -> Work:
        return locate_work(self._frame, self._plan, number)

    def for_each(self, state: State, body: Callable[[Work, State], State], prefetch: Prefetch | None = None) -> State:
        """Runs `body` on each of the workgroup's tiles. Before that, `prefetch` gets the next one, if there is one."""
        return body(self.work(self.first), state)

    def initialize(self) -> None:
        """One thread calls this before the workgroup's barrier."""

    def wait_for_inputs(self) -> None:
        """Every thread calls this before it touches global memory."""

    def run_on_spare_warp(self, warp: Val) -> None:
        """The warps of the producers' warpgroup call this, with their numbers."""


class PersistentScheduler(TileScheduler):
    """Back and forth over the workgroups, which evens out their totals where all tiles are alike or few."""

    def __init__(self, frame: Frame, plan: Plan, counter: TileCounter | None = None) -> None:
        super().__init__(frame, plan)
        self._end, self._seat = constant(plan.workgroups), self.first
        self._peers = emit("nvvm.read.ptx.sreg.nctaid.x", I32)

    @staticmethod
    def workgroups(plan: Plan) -> Extent:
        return smallest(plan.workgroups, plan.target.compute_units)

    def for_each(self, state: State, body: Callable[[Work, State], State], prefetch: Prefetch | None = None) -> State:
        def step(carried: tuple[Val, Val, State]) -> tuple[tuple[Val, Val, State], Val]:
            parity, number, state = carried
            if prefetch:
                following = self._following(parity, number)
                with when(following < self._end):
                    prefetch(self.work(following))
            state = body(self.work(number), state)
            if not prefetch:
                following = self._following(parity, number)
            return (parity ^ 1, following, state), following < self._end

        return repeat((constant(0), self.first, state), step)[2]

    def _following(self, parity: Val, number: Val) -> Val:
        """`parity` is that of the number of tiles before this one."""
        step = 2 * select(parity.equals(0), self._peers - 1 - self._seat, self._seat) + 1
        return number + minimum(step, self._end - number)


class HalvingScheduler(PersistentScheduler):
    """For unequal tiles where there is no counter. The hardware evens them out, by starting workgroups as others end.

    The grid fills the chip several times, and each such set of workgroups takes half of the rounds that are left.
    """

    def __init__(self, frame: Frame, plan: Plan, counter: TileCounter | None = None) -> None:
        TileScheduler.__init__(self, frame, plan)
        workgroup, peers = self.first, plan.target.compute_units
        rounds = constant(ceil_div(plan.workgroups, peers))
        left = rounds >> workgroup // peers
        self._peers, self._seat = constant(peers), workgroup % peers
        self.first = (rounds - left) * peers + self._seat
        self._end = select(left > 1, (rounds - (left >> 1)) * peers, constant(plan.workgroups))

    @staticmethod
    def workgroups(plan: Plan) -> Extent:
        peers = plan.target.compute_units
        rounds = ceil_div(plan.workgroups, peers)
        halvings = sum(one_if_below(2**bit - 1, rounds) for bit in range(1, highest(rounds).bit_length()))
        # The last set takes the last round alone, which need not be full.
        return smallest(plan.workgroups, plan.workgroups - (rounds - 1 - halvings) * peers)


class DynamicScheduler(PersistentScheduler):
    """After two fixed tiles, a workgroup draws the next that is left whenever it is about to need one.

    One warp draws, and shows each number in shared memory until the producers and the consumers have all seen it.
    """

    def __init__(self, frame: Frame, plan: Plan, counter: TileCounter | None = None) -> None:
        assert counter is not None
        super().__init__(frame, plan)
        self._counter, self._readers = counter, plan.tiling.waves + PRODUCER_WARPS
        self._draws = self._end > FIXED_ROUNDS * plan.target.compute_units
        self._shown = frame.lds + (plan.lds_bytes - _SHARED_BYTES)
        self._ring = Ring((self._shown + 8).address(I32), 1)

    def initialize(self) -> None:
        self._ring.initialize(self._readers)

    def wait_for_inputs(self) -> None:
        # With no counter to clear, the kernel that this one overlaps is anybody's, and may be writing the inputs.
        with when(~self._draws):
            self._frame.isa.wait_for_previous_kernel()

    def _following(self, parity: Val, number: Val) -> Val:
        isa = self._frame.isa
        self._ring.full(0).wait(parity)
        number = isa.read_lane(self._shown.load(I32), constant(0))
        self._ring.empty(0).arrive(isa.lane.equals(0))
        return number

    def run_on_spare_warp(self, warp: Val) -> None:
        with when(warp.equals(PRODUCER_WARPS)):
            self._draw_all()

    def _draw_all(self) -> None:
        second, fixed = super()._following(constant(0), self.first), FIXED_ROUNDS * self._peers
        self._show(second)
        with when(~self._draws & (second < self._end)):
            self._ring.empty(0).wait(constant(0))
            self._show(self._end)
        with when(self._draws):
            self._frame.isa.wait_for_previous_kernel()
            # Each workgroup stops at its first number past the end.
            last = self._end - fixed + self._peers - 1

            def draw(parity: Val) -> tuple[Val, Val]:
                self._ring.empty(0).wait(parity)
                number = fixed + minimum(self._counter.draw(self._frame, last), self._end - fixed)
                self._show(number)
                return parity ^ 1, number < self._end

            repeat(constant(0), draw)

    def _show(self, number: Val) -> None:
        is_leader = self._frame.isa.lane.equals(0)
        sync_warp()  # No lane may fall a whole phase behind the first.
        with when(is_leader):
            self._shown.store(number)
        self._ring.full(0).arrive(is_leader)


def scheduler_for(plan: Plan, counter: TileCounter | None) -> type[TileScheduler]:
    if not isinstance(plan, WarpgroupPlan):
        return TileScheduler
    return DynamicScheduler if counter else HalvingScheduler if plan.has_uneven_rounds else PersistentScheduler
