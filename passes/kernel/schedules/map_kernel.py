"""The plain fused kernel: elementwise work, look-ups, reductions along rows, and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_

from rockgen.core.dtypes import I1, I32, DType
from rockgen.core.expr import Expr, load
from rockgen.core.extents import common_factor, highest, lowest, power_factor
from rockgen.core.runs import position_run
from rockgen.core.tensor_expr import TensorExpr
from rockgen.passes.bits import powers
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, constant, divide_up, minimum, select, unravel
from rockgen.passes.kernel.isa.base import from_words, to_words
from rockgen.passes.kernel.isa.expressions import operate
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import ElementRun, Known, store_elements, store_run
from rockgen.passes.planning.map_plan import MapPlan

_UNROLL = 4  # So that the loads of several runs overlap.
_LANES_ALONG = 8  # Where an input is transposed, a wave takes a patch with this many runs along the result's lines.


@dataclass(frozen=True)
class MapKernel:
    plan: MapPlan

    def emit(self, frame: Frame) -> None:
        frame.isa.wait_for_previous_kernel()
        frame.isa.let_next_kernel_start()
        thread = _Thread(frame, self.plan)
        if self.plan.spec.columns:
            thread.reduce_and_store()
            return
        with when(thread.has_row):
            (thread.scatter if self.plan.spec.indices else thread.store_block)()
        if self.plan.tail != 0:
            thread.store_tail()


class _Thread:
    def __init__(self, frame: Frame, plan: MapPlan) -> None:
        self._frame, self._isa, self._plan, self._spec = frame, frame.isa, plan, plan.spec
        self._output = frame.tensor(plan.output)
        self._run = ElementRun(frame, plan.spec.value, plan.axis, plan.width)
        thread, rows = frame.isa.thread, plan.threads // plan.sharers
        own = thread // plan.sharers if plan.sharer_stride == 1 else thread % rows
        self._sharer = thread // plan.sharer_stride % plan.sharers
        self._part = frame.isa.workgroup_id() % plan.parts
        row = frame.isa.workgroup_id() // plan.parts * rows + own
        self.has_row = row < plan.row_count
        # A thread without a row repeats the last, since all must stay for the exchanges.
        self._row = minimum(row, plan.row_count - 1) if plan.spec.columns else row

    def _coordinates(self, column: Val | None = None) -> list[Val]:
        """Of the first element of a run in the thread's row."""
        plan, found = self._plan, [constant(0)] * len(self._spec.shape)
        for number, axes in ((self._row, self._spec.rows), (column, list(self._spec.columns))):
            counts = plan.counts(axes)
            digits = [(axis, count, 1) for axis, count in zip(axes, counts, strict=True)][::-1]
            if number is None or not digits:
                continue
            if plan.depth > 1:
                lanes, across = power_factor(common_factor(counts[-1]), _LANES_ALONG), digits.pop(-1 - plan.cross)
                digits[:1] = [(plan.axis, lanes, 1), across, (plan.axis, counts[-1] // lanes, lanes)]
            lower = [count for _, count, _ in digits[:-1]]
            values = [*unravel(number, lower), reduce(Val.__floordiv__, lower, number)]
            for (axis, _, weight), value in zip(digits, values, strict=True):
                found[axis] += value * (weight * {plan.cross: plan.depth, plan.axis: plan.width}.get(axis, 1))
        return found

    def store_block(self) -> None:
        plan, first = self._plan, self._coordinates()
        crossing: dict[Expr, list[list[Val]]] = {}
        for number, view in self._spec.value.broadcast_inputs.items() if plan.depth > 1 else ():
            if view.varies_along(plan.axis) and view.vector_width(plan.cross) > 1:
                across = ElementRun(self._frame, TensorExpr(load(0, view.dtype), (view,)), plan.cross, plan.depth)
                crossing[load(number, view.dtype)] = [
                    across.values(_moved(first, plan.axis, at)) for at in range(plan.width)
                ]
        places, values = [_moved(first, plan.cross, step) for step in range(plan.depth)], []
        for step, place in enumerate(places):
            values.append(self._run.values(place, {node: [own[step] for own in crossing[node]] for node in crossing}))
        for place, own in zip(places, values, strict=True):
            store_run(self._output, place, plan.axis, own)

    def store_tail(self) -> None:
        plan = self._plan
        place = [self._row + plan.row_count * (plan.width - 1)]
        with when(~self.has_row & (place[0] < self._spec.shape[0])):
            store_run(self._output, place, 0, ElementRun(self._frame, self._spec.value, 0, 1).values(place))

    def scatter(self) -> None:
        plan, first, shape = self._plan, self._coordinates(), self._plan.output.shape
        runs = [ElementRun(self._frame, index, plan.axis, plan.width) for index in self._spec.indices]
        places = list(zip(*(run.values(first) for run in runs), strict=True))
        # A run that lies in one aligned block of each axis is inside or outside as a whole.
        blocks = [run.run and run.run.block_within(common_factor(size)) for run, size in zip(runs, shape, strict=True)]
        positions = position_run(plan.output.layout, blocks) if None not in blocks else None
        values, length = self._run.values(first), plan.width if positions else 1
        for at in range(0, plan.width, length):
            inside = [(index >= 0) & (index < size) for index, size in zip(places[at], shape, strict=True)]
            with when(reduce(and_, inside)):
                store_elements(
                    self._output, [index.to(I32) for index in places[at]], 0, values[at:][:length], positions
                )

    def reduce_and_store(self) -> None:
        plan, root, count = self._plan, self._spec.value.value, self._plan.column_count
        sharers, sharer = plan.sharers * plan.parts, self._part * plan.sharers + self._sharer
        rounds = divide_up(constant(count), sharers)
        # Held runs past the row's end repeat its last, which an empty row lacks.
        is_held = lowest(count) > 0 and highest(count) <= plan.held_runs * sharers
        held: list[Known] = [{} for _ in range(-(-highest(count) // sharers) if is_held else 0)]
        totals: Known = {}

        def over_runs(start: list[Val], visit: Callable[[list[Val], Val, Known, list[Val]], list[Val]]) -> list[Val]:
            def step(round_: Val, state: list[Val], known: Known | None = None) -> list[Val]:
                column, known = round_ * sharers + sharer, {} if known is None else known
                known |= totals
                if common_factor(count) % sharers == 0 and (isinstance(count, int) or not is_held):
                    return visit(self._coordinates(column), constant(True, I1), known, state)
                return visit(self._coordinates(minimum(column, count - 1)), column < count, known, state)

            for round_, known in enumerate(held):
                start = step(constant(round_), start, known)
            return start if is_held else loop(0, rounds, start, step, unroll=_UNROLL)

        each = 1 if plan.axis in self._spec.columns else plan.width
        for stage in self._spec.reductions:
            start = [_identity(node) for node in stage for _ in range(each)]
            parts = over_runs(start, partial(self._accumulate, stage, each))
            for number, node in enumerate(stage):
                totals[node] = self._combine_sharers(node, parts[number * each :][:each])

        def store(coordinates: list[Val], exists: Val, known: Known, state: list[Val]) -> list[Val]:
            values = self._run.evaluate(root, coordinates, known)
            with when(self.has_row & exists):
                store_run(self._output, coordinates, plan.axis, values[: each if self._spec.has_row_result else None])
            return state

        if self._spec.has_row_result:
            store(_moved(self._coordinates(), self._spec.columns[0], self._part), self._sharer.equals(0), totals, [])
        else:
            over_runs([], store)

    def _accumulate(
        self, stage: list[Expr], each: int, coordinates: list[Val], exists: Val, known: Known, state: list[Val]
    ) -> list[Val]:
        found = []
        for node in stage:
            values = self._run.evaluate(node.args[0], coordinates, known)
            while len(values) > each:
                values = [self._combine(node, *pair) for pair in zip(values[::2], values[1::2], strict=True)]
            found += [(node, value) for value in values]
        return [
            select(exists, self._combine(node, old, new), old) for (node, new), old in zip(found, state, strict=True)
        ]

    def _combine(self, node: Expr, left: Val, right: Val) -> Val:
        return operate(self._isa, Expr(f"arith.{node.value}", node.dtype, *node.args * 2), [left, right])

    def _combine_sharers(self, node: Expr, values: Sequence[Val]) -> list[Val]:
        """Every thread of a row gets the same bits."""
        plan, isa, combine = self._plan, self._isa, partial(self._combine, node)
        distances = [distance * plan.sharer_stride for distance in powers(plan.sharers)]
        for distance in (distance for distance in distances if distance < isa.target.wave_size):
            values = [combine(*self._swapped(value, distance)) for value in values]
        if not (far := [distance for distance in distances if distance >= isa.target.wave_size]):
            return list(values)
        slots = [self._frame.lds + at * plan.threads * plan.slot_bytes for at in range(len(values))]
        carrier = _carrier(node.dtype)
        for start, value in zip(slots, values, strict=True):
            (start + isa.thread * plan.slot_bytes).store(value.to(carrier, signed=False))
        isa.barrier()
        first = (isa.thread & ~sum(far)) * plan.slot_bytes
        others = [first + at * far[0] * plan.slot_bytes for at in range(2 ** len(far))]
        values = [reduce(combine, [(start + at).load(carrier).to(node.dtype) for at in others]) for start in slots]
        isa.barrier()
        return values

    def _swapped(self, value: Val, distance: int) -> list[Val]:
        """This lane's value and the other's, in either order."""
        wide = value.to(_carrier(value.dtype), signed=False)
        if wide.dtype.size == 4:
            words = self._isa.swap_lanes(wide.bitcast(I32), distance)
            return [word.bitcast(wide.dtype).to(value.dtype) for word in words]
        halves = (self._isa.swap_lanes(word, distance) for word in to_words(wide))
        return [from_words(words, wide.dtype) for words in zip(*halves, strict=True)]


def _moved(coordinates: list[Val], axis: int, distance: Val | int) -> list[Val]:
    return [value + distance if at == axis else value for at, value in enumerate(coordinates)]


def _carrier(dtype: DType) -> DType:
    return I32 if dtype.bits < 32 else dtype


def _identity(node: Expr) -> Val:
    limit = 1 << node.dtype.bits - 1
    identities = {"maximumf": -math.inf, "minimumf": math.inf, "maxsi": -limit, "minsi": limit - 1, "andi": -1}
    identities |= {"maxnumf": math.nan, "minnumf": math.nan, "mulf": 1, "muli": 1}
    return constant(identities.get(node.value, 0), node.dtype)
