"""The operands that a cooperative backward kernel keeps for all its steps: in registers, in LDS, or only in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import cast

from rockgen.core.spec import HEAD, HEAD_DIM
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.work import load_run, operand_start
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import Val, constant, lane_index, vector
from rockgen.passes.kernel.isa.base import Isa, Words, to_words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.gemm import Gemm
from rockgen.passes.kernel.tiles.parked_rows import LazyRow, ParkedRows
from rockgen.passes.planning.gradient_plan import GradientPlan

Held = Callable[[], Sequence[Words]]  # Gives the lane's rows to one step's product.


def hold(
    frame: Frame, plan: GradientPlan, operand: int, gemm: Gemm, batch: Val, query_head: Val, positions: Sequence[Val]
) -> Held:
    isa, view, place = frame.isa, plan.held[operand], plan.places[operand]
    tensor, head = frame.tensor(view), query_head // (plan.spec.attention.heads // view.shape[HEAD])
    first_element, in_vector = operand_start(isa, gemm, constant(0))
    starts = [tensor.at(batch, head, position) + in_vector for position in positions]

    def rows(shift: Val) -> list[Words]:
        return [_row(isa, tensor, gemm, start + shift, first_element) for start in starts]

    if place == "memory":  # The loads would be hoisted, if their addresses were known to be the same in each step.
        return lambda: rows(isa.pinned(constant(0)))
    loaded = [list(row) for row in rows(constant(0))]
    if place == "registers":
        return lambda: loaded
    seats = 1 << len(plan.parking_lanes)
    bits = dict(zip(plan.parking_lanes, powers(seats), strict=True))
    lanes = tuple(bits.get(bit, 0) for bit in range(len(powers(plan.target.wave_size))))
    seat = lane_index(lanes + powers(plan.tiling.waves, seats), isa.thread)
    start = frame.lds + (plan.staged_bytes + sum(map(plan.parked_bytes, range(operand))))
    parked = ParkedRows(loaded, len(loaded[0]), gemm.instruction, start, seat, seats * plan.tiling.waves)
    isa.fence_schedule()
    return parked.read


def _row(isa: Isa, tensor: Tensor, gemm: Gemm, start: Pointer, first_element: Val) -> Words:
    """Each run of elements is loaded when it is first asked for."""
    dtype, width = gemm.instruction.dtype, min(gemm.run, tensor.operand.vector_width(HEAD_DIM))
    load = partial(load_run, tensor, start, first_element, width=width, block=gemm.inner)

    @cache
    def run(number: int) -> Words:
        loads = (load(gemm.inner_index(0, number * gemm.run + at)) for at in range(0, gemm.run, width))
        words = to_words(vector([part for bits in loads for part in bits.elements()]))
        return isa.convert(words, tensor.dtype, dtype)

    count = gemm.run * dtype.size // 4
    return cast(Words, LazyRow(gemm.lane_inner * dtype.size // 4, lambda at: run(at // count)[at % count]))
