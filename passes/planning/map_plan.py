"""How the threads of a plain fused kernel share its elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.expr import Expr, load
from rockgen.core.extents import Extent, ceil_div, common_factor, lowest, power_factor, typical
from rockgen.core.map_spec import REDUCE, MapSpec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.targets import Target

THREADS, MAX_THREADS = 256, 1024
_BUSY_THREADS = 512  # On each compute unit.
_LEAST_PART_RUNS = 8  # For each thread, or a second launch does not pay.
_MAX_BLOCK_NODES = 1024  # The most code for the block of one thread, where an input is transposed.


@dataclass(frozen=True)
class MapPlan:
    """A thread takes runs of `width` neighbours along `axis`, and `sharers` threads take a row together.

    Where inputs lie along another axis, `cross`, a thread takes `depth` runs side by side.
    """

    spec: MapSpec
    output: View
    axis: int
    width: int
    sharers: int = 1
    cross: int = 0
    depth: int = 1
    parts: int = 1  # The workgroups that share a row. Each stores its own total, along the first axis of the columns.

    @property
    def threads(self) -> int:
        return max(THREADS, self.sharers)

    def counts(self, axes: list[int]) -> list[Extent]:
        """How many steps each of these axes has."""
        steps = {self.cross: self.depth, self.axis: self.width}
        return [self.spec.shape[axis] // steps.get(axis, 1) for axis in axes]

    @property
    def row_count(self) -> Extent:
        return prod(self.counts(self.spec.rows))

    @property
    def column_count(self) -> Extent:
        return prod(self.counts(list(self.spec.columns)))

    @property
    def workgroups(self) -> Extent:
        return ceil_div(self.row_count + self.tail, self.threads // self.sharers) * self.parts

    @property
    def tail(self) -> Extent:
        """The elements after the last whole run, where there is one axis. Each has a thread."""
        return self.spec.shape[self.axis] % self.width

    @property
    def held_runs(self) -> int:
        """A thread keeps this many runs of a row in registers. A longer row is read again for each stage."""
        return max(4, 16 // self.width)

    @property
    def sharer_stride(self) -> int:
        """Neighbouring threads take neighbouring runs, whether those are in one row or not."""
        return 1 if self.axis in self.spec.columns else self.threads // self.sharers

    @property
    def slot_bytes(self) -> int:
        return max([4, *(node.dtype.size for stage in self.spec.reductions for node in stage)])

    def lds_bytes(self, target: Target) -> int:
        """Waves that share a row pass a slot for each thread, and for each element of a run that is a row's."""
        is_shared = self.sharers > 1 and self.sharers * self.sharer_stride > target.wave_size
        return is_shared * self.threads * self.slot_bytes * (1 if self.axis in self.spec.columns else self.width)


def plan_map(spec: MapSpec, output: View, target: Target) -> MapPlan:
    views = [view for own in spec.expressions for view in own.broadcast_inputs.values()]
    axis = len(spec.shape) - 1
    if spec.has_row_result:
        largest = max(views, key=lambda view: typical(prod(view.shape)), default=None)
        axis = next(iter(_contiguous_axes(largest) if largest else ()), axis)
    moved = [output, *(view for view in views if view.varies_along(axis))]
    moved += [own.inputs[number] for own in spec.expressions for number in own.tables]
    width = VECTOR_BYTES // min(view.dtype.size for view in moved)
    if len(spec.shape) > 1 or spec.columns or spec.indices or typical(spec.shape[axis]) < width:
        width = power_factor(common_factor(spec.shape[axis]), width)
    plan = MapPlan(spec, output, axis, width)
    if max(lowest(plan.row_count), lowest(plan.column_count), *map(lowest, spec.shape)) > INT32_MAX - MAX_THREADS:
        raise Unsupported(f"has too many elements for one kernel: {list(spec.shape)}")
    if spec.columns:
        return MapPlan(spec, output, axis, width, _sharers(plan, target))
    for view in views if not spec.indices else ():
        if view.varies_along(axis) and (across := _contiguous_axes(view)) and axis not in across:
            affordable = max(_MAX_BLOCK_NODES // (width * sum(1 for _ in spec.value.value.nodes())), 1)
            depth = min(view.vector_width(across[0]), 1 << affordable.bit_length() - 1)
            return MapPlan(spec, output, axis, width, cross=across[0], depth=depth)
    return plan


def in_two_passes(plan: MapPlan, target: Target, workspace: Callable[..., View]) -> list[MapPlan]:
    """Where a few long rows would leave the chip idle, many workgroups share each, and a second kernel combines."""
    spec, reductions = plan.spec, [node for stage in plan.spec.reductions for node in stage]
    if not spec.has_row_result or len(reductions) != 1:
        return [plan]
    room = target.compute_units * _BUSY_THREADS * 2 // max(typical(plan.workgroups) * plan.threads, 1)
    if (parts := min(room, typical(plan.column_count) // (plan.sharers * _LEAST_PART_RUNS))) < 4:
        return [plan]
    (reduction,), inputs = reductions, spec.value.inputs
    shape = tuple(parts if axis == spec.columns[0] else size for axis, size in enumerate(spec.result_shape))
    totals = workspace(reduction.dtype, *shape)

    def of_totals(node: Expr, args: list[Expr]) -> Expr:
        args = [load(len(inputs), node.dtype)] if node.op == REDUCE else args
        return Expr(node.op, node.dtype, *args, value=node.value)

    first = replace(spec, value=TensorExpr.among(reduction, inputs))
    second = replace(spec, shape=shape, value=TensorExpr.among(spec.value.value.fold({}, of_totals), (*inputs, totals)))
    return [replace(plan, spec=first, output=totals, parts=parts), plan_map(second, plan.output, target)]


def _contiguous_axes(view: View) -> list[int]:
    return [axis for axis, modes in enumerate(view.layout.axes) if any(mode.stride == 1 for mode in modes)]


def _sharers(plan: MapPlan, target: Target) -> int:
    """Enough to hold a row in registers, and more while the chip has room."""
    rows, columns = typical(plan.row_count), typical(plan.column_count)
    is_along_row = plan.axis in plan.spec.columns
    # Across rows, a few neighbouring threads must still read one piece of memory.
    most = MAX_THREADS if is_along_row else THREADS // min(_power_from(rows), 8)
    to_fill = _power_from(ceil_div(target.compute_units * _BUSY_THREADS, max(rows, 1)))
    to_hold = max(_power_from(ceil_div(columns, plan.held_runs)), 8) if is_along_row else 1
    return min(max(to_hold, min(to_fill, MAX_THREADS // 2)), _power_from(columns), most)


def _power_from(number: int) -> int:
    """The least power of two that is no less."""
    return 1 << max(number - 1, 0).bit_length()
