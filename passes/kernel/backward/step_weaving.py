"""The order of the instructions in a step of the cooperative backward loop on AMD. Fences keep LLVM to it.

The products stay in their order, and all else is dealt to the gaps between them: each op as late as its users allow,
so that its result takes a register briefly, but no more to a gap than one product hides.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from rockgen.core.extents import ceil_div
from rockgen.passes.kernel.ir.pointers import GLOBAL, pointer_type
from rockgen.passes.kernel.ir.reordering import Op, Reordering, inputs_of, is_instruction, varying
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.schedules.weaving import PRODUCTS, READS, TRANSCENDENTALS, name_of, staging_costs

_TRANSCENDENTAL_TURNS = 3
_RESULT_LAG = 1  # Products that are issued before one's result is read.
_CROWDING = 1.3  # A gap's room, over the mean. The first gaps have nothing to compute yet.
_STAGING_PACE = 4  # It ends within this part of a step, and its loads have the rest to arrive in.
_START = -1  # The gap before the first product.


def weave_step(isa: Isa, math: Sequence[Op], staging: Sequence[Op], ahead: int, reloads: bool) -> None:
    """A read comes `ahead` products before its use. One of memory comes first, unless the step `reloads` operands.

    `staging` keeps its order, and follows those reads, which would else have to wait for its loads.
    """
    fences = [op for op in math if not (op.results or op.regions)]
    math = [op for op in math if op.results or op.regions]
    for fence in fences:
        fence.erase()
    products = [op for op in math if name_of(op).startswith(PRODUCTS)]
    gaps, costs = _deal(math, products, ahead, reloads), staging_costs(staging)
    first = max((gap for gap, ops in gaps.items() if any(map(_reads_memory, ops))), default=_START)
    share = ceil_div(_STAGING_PACE * sum(costs.values()), len(products))
    order, pending, room = Reordering([*staging, *math]), list(reversed(staging)), 0
    order.place(*gaps[_START])
    for number, product in enumerate(products):
        isa.fence_schedule()
        order.place(product)
        isa.fence_schedule()
        order.place(*gaps[number])
        room += share * (number > first)
        while pending and room > 0:
            room -= costs.get(pending[-1], 0)
            order.place(pending.pop())
    order.finish()
    isa.fence_schedule()


def _reads_memory(op: Op) -> bool:
    return op.name.startswith(READS) and op.operands[0].type == pointer_type(GLOBAL)


def _deal(math: Sequence[Op], products: Sequence[Op], ahead: int, reloads: bool) -> dict[int, list[Op]]:
    """The ops of each gap, by the number of the product before it."""
    numbers, inputs = {op: at for at, op in enumerate(products)}, {op: list(inputs_of(op)) for op in math}
    reads = {op for op in math if op.name.startswith(READS)}
    counted = varying(math, *reads) - reads - set(products)
    costs = {op: _TRANSCENDENTAL_TURNS if op.name in TRANSCENDENTALS else is_instruction(op) for op in counted}
    room = max(_CROWDING * sum(costs.values()) / len(products), _TRANSCENDENTAL_TURNS)

    earliest: dict[Op, int] = {}
    for op in math:
        after = max((earliest.get(other, _START) for other in inputs[op]), default=_START)
        earliest[op] = numbers[op] + _RESULT_LAG if op in numbers else after

    latest, loads, places = dict.fromkeys(math, len(products) - 1), Counter[int](), {}
    for op in reversed(math):
        if op in numbers:
            # What an instruction has just written, a product cannot read at once.
            gap, deadline = numbers[op], max(numbers[op] - 2, _START)
            for other in inputs[op]:
                if other in latest:
                    latest[other] = min(latest[other], deadline)
            continue
        gap = latest[op]
        if op in reads:
            gap = _START if _reads_memory(op) and not reloads else max(gap - ahead + 1, _START)
        elif cost := costs.get(op, 0):
            # What waits for no product could move arbitrarily far, and would take registers all the way.
            floor = earliest[op] if earliest[op] > _START else max(gap - 1, _START)
            while gap > floor and loads[gap] + cost > room:
                gap -= 1
            loads[gap] += cost
        places[op] = gap
        for other in inputs[op]:
            if other in latest:
                latest[other] = min(latest[other], gap)

    gaps, settled = defaultdict(list), dict(numbers)
    for op in (op for op in math if op not in numbers):
        # No op may pull a product forward.
        settled[op] = max([places[op], *(settled.get(other, _START) for other in inputs[op])])
        gaps[settled[op]].append(op)
    return gaps
