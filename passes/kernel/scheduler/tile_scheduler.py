"""The counter from which a launch's workgroups draw their items.

It lies in the call's own workspace, and a kernel of one thread clears it first. So calls share nothing, and no
workgroup waits for another of its launch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import Extent, ceil_div, highest, one_if_below, smallest
from rockgen.core.views import View
from rockgen.passes.kernel.ir.control import repeat, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, emit, minimum, select
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Ring, sync_warp
from rockgen.passes.planning.hopper import FIXED_ROUNDS, WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.workspaces import workspace


@dataclass(frozen=True)
class TileCounter:
    count: View
    is_needed: Extent  # 0 in a call with so few items that none is drawn. It has no counter and clears none.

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

    def added_to(self, signature: Signature) -> Signature:
        return replace(signature, inputs=[*signature.inputs, self.count.buffer], overlaps_previous=True)

    def draw(self, frame: Frame, last: Val) -> Val:
        """The next number from 0 to `last`, for a whole warp. After the last, the counter is zero as it was found."""
        isa, address = frame.isa, frame.tensor(self.count).pointer.address(I64)

        def increment() -> Val:
            return ptx("atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", address, last, results=[I32])[0]

        return isa.read_lane(update_if(isa.lane.equals(0), constant(0), increment), constant(0))


State = TypeVar("State")
PRODUCER_WARPS = 2


class Deal:
    """Back and forth over the workgroups, which evens out their totals where all items are alike or few."""

    def __init__(self, frame: Frame, plan: WarpgroupPlan) -> None:
        self.items, self.first = constant(plan.workgroups), frame.isa.workgroup_id()
        self._peers, self._seat = emit("nvvm.read.ptx.sreg.nctaid.x", I32), self.first

    @staticmethod
    def workgroups(plan: WarpgroupPlan) -> Extent:
        return smallest(plan.workgroups, plan.target.compute_units)

    def initialize(self) -> None:
        """One thread calls this before the workgroup's barrier."""

    def wait_for_inputs(self) -> None:
        """Every thread calls this before it touches global memory."""

    def each(self, state: State, body: Callable[[Val, State], State]) -> State:
        """`body` takes an item's number."""
        return self._each(state, lambda number, following, state: (body(number, state), following()))

    def each_with_next(self, state: State, body: Callable[[Val, Val, State], State]) -> State:
        """`body` also takes the next item's number, which after the last is `items`."""

        def step(number: Val, following: Callable[[], Val], state: State) -> tuple[State, Val]:
            upcoming = following()
            return body(number, upcoming, state), upcoming

        return self._each(state, step)

    def _each(self, state: State, step: Callable[[Val, Callable[[], Val], State], tuple[State, Val]]) -> State:
        def item(carried: tuple[Val, Val, State]) -> tuple[tuple[Val, Val, State], Val]:
            parity, number, state = carried
            state, number = step(number, lambda: self._following(parity, number), state)
            return (parity ^ 1, number, state), number < self.items

        return repeat((constant(0), self.first, state), item)[2]

    def _following(self, parity: Val, number: Val) -> Val:
        """`parity` is that of the number of items before this one."""
        step = 2 * select(parity.equals(0), self._peers - 1 - self._seat, self._seat) + 1
        return number + minimum(step, self.items - number)


class DealInHalves(Deal):
    """For unequal items where there is no counter. The hardware evens them out, by starting workgroups as others end.

    The grid fills the chip several times, and each such set of workgroups takes half of the rounds that are left.
    """

    def __init__(self, frame: Frame, plan: WarpgroupPlan) -> None:
        workgroup, peers = frame.isa.workgroup_id(), plan.target.compute_units
        rounds = constant(ceil_div(plan.workgroups, peers))
        left = rounds >> workgroup // peers
        self._peers, self._seat = constant(peers), workgroup % peers
        self.first = (rounds - left) * peers + self._seat
        self.items = select(left > 1, (rounds - (left >> 1)) * peers, constant(plan.workgroups))

    @staticmethod
    def workgroups(plan: WarpgroupPlan) -> Extent:
        peers = plan.target.compute_units
        rounds = ceil_div(plan.workgroups, peers)
        halvings = sum(one_if_below(2**bit - 1, rounds) for bit in range(1, highest(rounds).bit_length()))
        # The last set takes the last round alone, which need not be full.
        return smallest(plan.workgroups, plan.workgroups - (rounds - 1 - halvings) * peers)


class DealOnDemand(Deal):
    """After two fixed items, a workgroup draws the next that is left whenever it is about to need one.

    One warp draws, and shows each number in shared memory until the producers and the consumers have all seen it.
    """

    def __init__(self, frame: Frame, plan: WarpgroupPlan, counter: TileCounter, space: Pointer) -> None:
        super().__init__(frame, plan)
        self._frame, self._counter, self._readers = frame, counter, plan.tiling.waves + PRODUCER_WARPS
        self._draws = self.items > FIXED_ROUNDS * plan.target.compute_units
        self._shown, self._ring = space, Ring((space + 8).address(I32), 1)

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

    def draw_all(self) -> None:
        """The drawing warp's whole work."""
        second, fixed = super()._following(constant(0), self.first), FIXED_ROUNDS * self._peers
        self._show(second)
        with when(~self._draws & (second < self.items)):
            self._ring.empty(0).wait(constant(0))
            self._show(self.items)
        with when(self._draws):
            self._frame.isa.wait_for_previous_kernel()
            # Each workgroup stops at its first number past the end.
            last = self.items - fixed + self._peers - 1

            def draw(parity: Val) -> tuple[Val, Val]:
                self._ring.empty(0).wait(parity)
                number = fixed + minimum(self._counter.draw(self._frame, last), self.items - fixed)
                self._show(number)
                return parity ^ 1, number < self.items

            repeat(constant(0), draw)

    def _show(self, number: Val) -> None:
        is_leader = self._frame.isa.lane.equals(0)
        sync_warp()  # No lane may fall a whole phase behind the first.
        with when(is_leader):
            self._shown.store(number)
        self._ring.full(0).arrive(is_leader)


def deal_without_counter(plan: WarpgroupPlan) -> type[Deal]:
    return DealInHalves if plan.has_uneven_rounds else Deal
