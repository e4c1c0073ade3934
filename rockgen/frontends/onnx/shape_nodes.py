"""The ops that make tensors from sizes, or rearrange them."""

from __future__ import annotations

from itertools import accumulate
from math import ceil, isfinite, prod

import numpy as np

from rockgen.core.dtypes import F32, I1, I64
from rockgen.core.polynomials import Size, highest, lowest, maximum, minimum, surely_at_most
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.indexing_nodes import take
from rockgen.frontends.onnx.known_values import size_value
from rockgen.frontends.onnx.node_rules import Node, indices, require_integers, rule
from rockgen.frontends.onnx.stored_tensors import literal
from rockgen.frontends.tensor_ops import Value, checked_axis, elementwise


@rule("Constant")
def _constant(
    node: Node,
    *,
    value: Value | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Value:
    given = [literal(np.array(item, np.int64)) for item in (value_int, value_ints) if item is not None]
    given += [literal(np.array(item, np.float32)) for item in (value_float, value_floats) if item is not None]
    given += [value] if value else []
    require(len(given) == 1, "it must have one value")
    return given[0]


@rule("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Value, *, value: Value | None = None) -> Value:
    return ops.expand(node.single(value, "value") if value else ops.constant(0, F32), node.shape(shape, "the shape"))


@rule("Identity")
def _identity(node: Node, data: Value) -> Value:
    return data


@rule("Dropout")
def _dropout(
    node: Node, data: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> list[Value]:
    is_training = node.known.of(training_mode) if training_mode else np.array(False)
    require(is_training is not None and not is_training.any(), "training mode is not supported")
    return [data, ops.expand(ops.constant(True, I1), data.shape)]


@rule("Shape")
def _shape(node: Node, data: Value, *, start: int = 0, end: int | None = None) -> Value:
    node.known.lengths.update(data.shape)
    sizes = [ops.reshape(size_value(size), [1]) for size in data.shape[start:end]]
    return ops.concat(sizes, 0) if sizes else ops.constant([], I64)


@rule("Size")
def _size(node: Node, data: Value) -> Value:
    return size_value(prod(data.shape))


@rule("Range")
def _range(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    ops.require_alike(start, limit, delta)
    start, limit, delta = (node.single(item, "each input") for item in (start, limit, delta))
    if start.type.is_float:
        first, end, step = (_number(node, item) for item in (start, limit, delta))
        require(step and isfinite((end - first) / step), "its length is not finite")
        count, wide = ceil((end - first) / step), F32 if start.type.bits < 32 else start.type
    else:
        (stride,), (span,) = node.integers(delta, "delta"), node.sizes(elementwise("sub", limit, start), "the length")
        require(stride, "delta is 0")
        count, wide = _steps(span, stride), start.type
    steps = ops.cast(indices(max(count, 0) if isinstance(count, int) else count, dtype=I64), wide)
    return ops.cast(
        elementwise("add", elementwise("mul", steps, ops.cast(delta, wide)), ops.cast(start, wide)), start.type
    )


def _number(node: Node, value: Value) -> float:
    if (array := node.known.of(value)) is None:
        raise RockgenError("the ends and the step of a range of floats must be constants")
    return float(array.item())


def _steps(span: Size, step: int) -> Size:
    """How many steps start within the span."""
    return ((span if step > 0 else -span) + abs(step) - 1) // abs(step)


@rule("Reshape")
def _reshape(node: Node, data: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes, count = node.shape(shape, "the shape"), prod(data.shape)
    for axis in (axis for axis, size in enumerate(sizes) if size == 0 and not allowzero):
        sizes[axis] = data.shape[checked_axis(axis, data.rank)]
    if -1 in sizes:
        others = prod(size for size in sizes if size != -1)
        require(sizes.count(-1) == 1 and highest(others) > 0, f"the shape {sizes} does not determine its -1")
        sizes[sizes.index(-1)] = count // others
    return node.reshaped(data, str(list(data.shape)), sizes)


@rule("Flatten")
def _flatten(node: Node, data: Value, *, axis: int = 1) -> Value:
    require(abs(axis) <= data.rank, f"there is no axis {axis} among {data.rank}")
    return ops.reshape(data, [prod(data.shape[:axis]), prod(data.shape[axis:])])


@rule("Squeeze")
def _squeeze(node: Node, data: Value, axes: Value | None = None) -> Value:
    if axes is None:
        for size in data.shape:
            require(isinstance(size, int) or lowest(size) > 1, f"it needs axes, since {size} may be 1")
    dropped = node.axes(axes, data.rank) if axes else [axis for axis, size in enumerate(data.shape) if size == 1]
    data = node.shaped(data, "the data", [1 if axis in dropped else None for axis in range(data.rank)])
    return ops.reshape(data, [size for axis, size in enumerate(data.shape) if axis not in dropped])


@rule("Unsqueeze")
def _unsqueeze(node: Node, data: Value, axes: Value) -> Value:
    shape = list(data.shape)
    for axis in sorted(node.axes(axes, data.rank + len(node.shape(axes, "axes")))):
        shape.insert(axis, 1)
    return ops.reshape(data, shape)


@rule("Transpose")
def _transpose(node: Node, data: Value, *, perm: list[int] | None = None) -> Value:
    order = list(range(data.rank))[::-1] if perm is None else perm
    require(sorted(order) == list(range(data.rank)), f"perm is no permutation of {data.rank} axes")
    return ops.transpose(data, order)


@rule("Expand")
def _expand(node: Node, data: Value, shape: Value) -> Value:
    sizes = ops.broadcast_shape(node.shape(shape, "the shape"), data.shape)
    return ops.expand(node.fitted(data, "the data", sizes), sizes)


@rule("Tile")
def _tile(node: Node, data: Value, repeats: Value) -> Value:
    multiples = node.shape(repeats, "repeats")
    require(len(multiples) == data.rank, f"repeats must have {data.rank} elements")
    return ops.tile(data, multiples)


@rule("Concat")
def concat(node: Node, first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    ops.require_alike(*parts)
    parts = [part for part in parts if part.shape != (0,)] or [first]  # PyTorch's stand-in for an empty cache.
    axis = checked_axis(axis, parts[0].rank)
    shape = [None if number == axis else size for number, size in enumerate(parts[0].shape)]
    parts = [node.shaped(part, f"part {number}", shape) for number, part in enumerate(parts)]
    if first.op == "argument" and first.rank > 2 and first.shape[axis] not in (part.shape[axis] for part in parts[1:]):
        node.dimensions.allow_empty(first.shape[axis] if parts[1:] else 1)
    return ops.concat(parts, axis)


@rule("Split")
def _split(
    node: Node, data: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = checked_axis(axis, data.rank), len(node.outputs)
    whole = data.shape[axis]
    part = _steps(whole, count)
    sizes = node.sizes(split, "split") if split else [*[part] * (count - 1), whole - part * (count - 1)]
    require(len(sizes) == count and num_outputs in (None, count), f"it does not make {count} parts")
    node.dimensions.equate(sum(sizes), whole, "the sum of the parts and the axis")
    return [ops.narrow(data, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@rule("Slice")
def _slice(
    node: Node, data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = node.shape(starts, "starts"), node.shape(ends, "ends")
    along = node.axes(axes or ops.constant(range(len(firsts)), I64), data.rank)
    strides = node.integers(steps, "steps") if steps else [1] * len(firsts)
    require(
        len(firsts) == len(lasts) == len(along) == len(strides), "starts, ends, axes and steps must be equally long"
    )
    for axis, start, end, step in zip(along, firsts, lasts, strides, strict=True):
        require(step, "a step is 0")
        whole, backwards = data.shape[axis], int(step < 0)
        start, end = _border(node, start, whole, 0, backwards), _border(node, end, whole, backwards, backwards)
        count = _steps(end - start, step)
        count = max(count, 0) if isinstance(count, int) else count
        if step == 1 or count in (0, 1):
            data = ops.narrow(data, axis, start, count)
        else:
            data = take(
                data, axis, elementwise("add", elementwise("mul", indices(count, dtype=I64), step), size_value(start))
            )
    return data


def _border(node: Node, place: Size, whole: Size, before: int, short: int) -> Size:
    """Clamped to -before and whole - short. One that is dynamic has to lie there, which keeps the sizes simple."""
    place = place + whole if highest(place) < 0 else place
    is_dynamic = not isinstance(place, int) and not isinstance(place - whole, int)
    if is_dynamic and not surely_at_most(whole, place) and not surely_at_most(place, -before):
        node.dimensions.require(place, -before, None, "its slice would have a border at {}")
        node.dimensions.require(whole - short - place, 0, None, "its slice would leave {} elements after it")
        return place
    return minimum(maximum(place, -before), whole - short)


@rule("Pad")
def _pad(
    node: Node,
    data: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    require(mode == "constant", f"the mode {mode} is not supported")
    along, counts = node.axes(axes, data.rank) if axes else range(data.rank), node.sizes(pads, "pads")
    require(len(counts) == 2 * len(along), f"pads must have {2 * len(along)} elements")
    filler = ops.cast(node.single(value, "the value"), data.type) if value else ops.constant(0, data.type)
    for axis, before, after in zip(along, counts, counts[len(along) :], strict=False):
        start, cut = -minimum(before, 0), -minimum(after, 0)
        data = padded(data, axis, before + start, after + cut, filler)
        data = ops.narrow(data, axis, start, data.shape[axis] - start - cut)
    return data


def padded(data: Value, axis: int, before: Size, after: Size, filler: Value) -> Value:
    front, back = (ops.expand(filler, [*data.shape[:axis], size, *data.shape[axis + 1 :]]) for size in (before, after))
    return ops.concat([front, data, back], axis)


@rule("Trilu")
def _trilu(node: Node, data: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(data.rank >= 2, "it takes matrices")
    offset = node.single(k, "k") if k else ops.constant(0, I64)
    require_integers(offset, "k")
    rows, columns = (indices(size, axis, 2, offset.type) for axis, size in enumerate(data.shape[-2:]))
    sides = elementwise("sub", columns, rows), offset
    return elementwise("select", elementwise("greater_equal", *sides[:: 1 if upper else -1]), data, 0)
