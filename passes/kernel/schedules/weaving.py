"""The order of the instructions within each phase of the ping-pong schedule. Fences keep LLVM to it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from rockgen.core.extents import ceil_div
from rockgen.passes.kernel.ir.reordering import Op, Reordering, Result, is_instruction, recorded, varying
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.planning.ping_pong_plan import Phases

PRODUCTS = ("rocdl.mfma", "rocdl.wmma", "llvm.amdgcn.mfma", "llvm.amdgcn.wmma")
READS = ("llvm.load", "rocdl.ds.read", "rocdl.ds.load")
_TRANSFERS = ("llvm.store", "llvm.load", "rocdl.raw.ptr.buffer.load", "llvm.amdgcn.raw.ptr.buffer.load")
TRANSCENDENTALS = ("rocdl.exp2", "rocdl.rcp", "rocdl.log", "rocdl.sqrt")
# A wave's turns in one product that its reads and waits leave, and those that a transfer is given to keep queues short.
_SPARE_TURNS, _TRANSFER_TURNS = 3, 5
_LIVE_RESULTS = 16  # Of transcendentals, that may wait in registers for what takes them.


def name_of(op: Op) -> str:
    return str(op.attributes["intrin"].value if op.name == "llvm.call_intrinsic" else op.name)


def staging_costs(staging: Sequence[Op]) -> dict[Op, int]:
    """In turns."""
    ops = varying(staging)
    return {op: _TRANSFER_TURNS if name_of(op).startswith(_TRANSFERS) else is_instruction(op) for op in ops}


def weave_products(
    isa: Isa,
    phases: Phases,
    products: Sequence[Op],
    staging: Sequence[Op],
    take_over: Callable[[], None],
    hand_over: Callable[[], None],
) -> None:
    """Puts each product's LDS reads ahead of it, and `staging` between the first products.

    `take_over` comes before the first read, and `hand_over` after the last one and all of `staging`.
    """
    ahead = phases.ahead
    own_fences = [op for op in products if not op.results]
    products = [op for op in products if op.results]
    for fence in own_fences:
        fence.erase()
    order = Reordering([*staging, *products])
    steps = [op for op in products if name_of(op).startswith(PRODUCTS)]
    costs = staging_costs(staging)
    share = max(_SPARE_TURNS, ceil_div(4 * sum(costs.values()), 3 * len(steps)))
    pending, room = deque(staging), 0

    def read_for(step: Op) -> None:
        order.place(*(op for op in order.needs(step) if op.name.startswith(READS)))
        isa.fence_schedule()

    for read in (op for op in products if phases.addresses_beside_softmax and op.name.startswith(READS)):
        order.place(*order.needs(read)[:-1])
    isa.fence_schedule()
    take_over()
    isa.fence_schedule()
    for step in steps[:ahead]:
        read_for(step)
    for number, step in enumerate(steps):
        order.place(step)
        isa.fence_schedule()
        if number + ahead < len(steps):
            read_for(steps[number + ahead])
        room += share
        if pending:
            while pending and room > 0:
                room -= costs.get(pending[0], 0)
                order.place(pending.popleft())
            isa.fence_schedule()
        if number == max(len(steps) - 1 - phases.lead, 0):
            order.place(*pending)
            hand_over()
            isa.fence_schedule()
    order.finish()


def paced(isa: Isa, pace: int, emit: Callable[[], Result]) -> Result:
    """Emits vector code with `pace` other instructions before each transcendental.

    One that begins late under the other wave's product holds up the next. At this pace a whole number of them fit.
    """
    result, ops = recorded(emit)
    slow = [op for op in ops if op.name in TRANSCENDENTALS]
    if not (slow and pace) or any(op.regions or op.name.startswith(READS) for op in ops):
        return result
    order, numbers = Reordering(ops), {op: number for number, op in enumerate(slow)}
    # The last transcendental that each other instruction needs.
    after = {
        op: max(numbers.get(needed, -1) for needed in order.needs(op))
        for op in ops
        if is_instruction(op) and op not in numbers
    }
    # Those that take a result come first, as that frees its register.
    others = sorted(after, key=lambda op: after[op] < 0)
    for number, op in enumerate(slow):
        # The result of the one just before would cost a wait state.
        ready = [other for other in others if after[other] < max(number - 1, 0)]
        room = pace - sum(map(is_instruction, order.needs(op)[:-1]))
        order.place(*order.needs(op)[:-1])
        for other in ready:
            is_overdue = number % _LIVE_RESULTS == 0 and after[other] >= 0
            if room <= 0 and not is_overdue:
                break
            if (count := sum(map(is_instruction, order.needs(other)))) <= room or is_overdue:
                order.place(other)
                others.remove(other)
                room -= count
        isa.fence_schedule()
        order.place(op)
        isa.fence_schedule()
    order.finish()
    return result
