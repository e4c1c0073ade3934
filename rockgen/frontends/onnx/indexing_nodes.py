"""The ops that read or write at indices. An index outside its axis, which ONNX makes an error, is clamped to it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from rockgen.core.dtypes import I32, I64
from rockgen.core.polynomials import Size
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.known_values import size_value
from rockgen.frontends.onnx.node_rules import Node, indices, require_integers, rule, static
from rockgen.frontends.tensor_ops import Value, checked_axis, elementwise


def take(data: Value, axis: int, index: Value) -> Value:
    """As NumPy's, for an index that is in range."""
    others = [number for number in range(data.rank) if number != axis]
    taken = ops.gather(ops.transpose(data, [axis, *others]), ops.cast(index, I32))
    rest = list(range(index.rank, taken.rank))
    return ops.transpose(taken, [*rest[:axis], *range(index.rank), *rest[axis:]])


def inside(node: Node, index: Value, size: Size) -> Value:
    """In i32 and in range. A negative index counts from the end."""
    require_integers(index, "an index")
    require(size != 0, "it indexes an empty axis")
    known = node.known.of(index)
    if known is not None and known.dtype != object and known.size:
        low, high = int(known.min()), int(known.max())
        node.dimensions.require(size - max(high + 1, -low), 0, None, f"an index lies outside its axis of {size}")
        if low >= 0:
            return ops.cast(index, I32)
    wrapped = elementwise("add", index, size_value(size, index.type))
    index = elementwise("select", elementwise("greater", 0, index), wrapped, index)
    return clamped(index, size - 1)


def clamped(index: Value, last: Size) -> Value:
    return ops.cast(ops.clip(index, 0, size_value(last, index.type)), I32)


@rule("Gather")
def gather(node: Node, data: Value, index: Value, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, data.rank)
    index = inside(node, index, data.shape[axis])
    if prod(index.shape) == 1 and (known := node.known.of(index)) is not None:
        line = ops.narrow(data, axis, known.item(), 1)
        return ops.reshape(line, [*data.shape[:axis], *index.shape, *data.shape[axis + 1 :]])
    return take(data, axis, index)


def _flat(node: Node, coordinates: Sequence[Value], sizes: Sequence[Size]) -> Value:
    node.dimensions.require(prod(sizes), 0, 2**31 - 1, "it would index {} elements, which is past 32 bits")
    steps = (size_value(prod(sizes[axis + 1 :]), I32) for axis in range(len(sizes)))
    return reduce(partial(elementwise, "add"), map(partial(elementwise, "mul"), coordinates, steps))


def _element_places(node: Node, data: Value, index: Value, axis: int) -> Value:
    require(index.rank == data.rank, f"the indices must have {data.rank} axes")
    axis = checked_axis(axis, data.rank)
    coordinates = [indices(size, number, index.rank) for number, size in enumerate(index.shape)]
    coordinates[axis] = inside(node, index, data.shape[axis])
    for number in set(range(data.rank)) - {axis}:
        node.dimensions.require(data.shape[number] - index.shape[number], 0, None, "the indices outreach the data")
    return _flat(node, coordinates, data.shape)


def _row_places(node: Node, data: Value, index: Value, batch_axes: int) -> tuple[Value, Value]:
    """The data with the indexed axes as one, and the places along that."""
    require(0 <= batch_axes < min(index.rank, data.rank), f"it cannot have {batch_axes} batch axes")
    index = node.shaped(index, "the indices", [*data.shape[:batch_axes], *[None] * (index.rank - batch_axes)])
    *leading, depth = index.shape
    count = batch_axes + static(depth, "the last axis of the indices")
    require(batch_axes < count <= data.rank, f"it cannot index {count} axes of {data.rank}")
    coordinates = [indices(size, axis, len(leading)) for axis, size in enumerate(data.shape[:batch_axes])]
    for number, size in enumerate(data.shape[batch_axes:count]):
        coordinates.append(inside(node, ops.reshape(ops.narrow(index, len(leading), number, 1), leading), size))
    rows = ops.reshape(data, [prod(data.shape[:count]), *data.shape[count:]])
    return rows, _flat(node, coordinates, data.shape[:count])


@rule("GatherElements")
def _gather_elements(node: Node, data: Value, index: Value, *, axis: int = 0) -> Value:
    return ops.gather(ops.reshape(data, [prod(data.shape)]), _element_places(node, data, index, axis))


@rule("GatherND")
def _gather_nd(node: Node, data: Value, index: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather(*_row_places(node, data, index, batch_dims))


def _scattered(node: Node, rows: Value, places: Value, updates: Value, reduction: str) -> Value:
    require(reduction == "none", f"the reduction {reduction} is not supported")
    ops.require_alike(rows, updates)
    updates = node.shaped(updates, "the updates", [*places.shape, *rows.shape[1:]])
    count, width = prod(places.shape), prod(rows.shape[1:])
    old, new = ops.reshape(rows, [1, rows.shape[0], width]), ops.reshape(updates, [1, count, width])
    return ops.scatter(old, ops.reshape(places, [1, count]), new)


@rule("ScatterElements")
def _scatter_elements(
    node: Node, data: Value, index: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    flat, places = ops.reshape(data, [prod(data.shape)]), _element_places(node, data, index, axis)
    return ops.reshape(_scattered(node, flat, places, updates, reduction), data.shape)


@rule("ScatterND")
def _scatter_nd(node: Node, data: Value, index: Value, updates: Value, *, reduction: str = "none") -> Value:
    return ops.reshape(_scattered(node, *_row_places(node, data, index, 0), updates, reduction), data.shape)


@rule("TensorScatter")
def tensor_scatter(
    node: Node, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    ops.require_alike(cache, update)
    axis = checked_axis(axis, cache.rank)
    require(axis > 0, "its axis cannot be the batch")
    require(mode in ("linear", "circular"), f"the mode {mode} is not supported")
    update = node.shaped(update, "the update", [None if at == axis else size for at, size in enumerate(cache.shape)])
    batch, room, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    node.dimensions.require(room - count, 0, None, "the cache is too short for the new rows: it would have {} left")
    starts = node.fitted(starts, "the write indices", [batch]) if starts else ops.constant([0], I64)
    require_integers(starts, "the write indices")
    starts, steps = ops.reshape(starts, [*starts.shape, 1, 1]), indices(count, 2, 3)
    if mode == "linear":
        places = elementwise("add", clamped(starts, room - count), steps)
    else:
        places, length = elementwise("add", starts, ops.cast(steps, starts.type)), size_value(room, starts.type)
        places = clamped(elementwise("sub", places, elementwise("mul", ops.divide(places, length), length)), room - 1)
    lines, width = prod(cache.shape[:axis]), prod(cache.shape[axis + 1 :])
    places = ops.reshape(ops.expand(places, [batch, prod(cache.shape[1:axis]), count]), [lines, count])
    old, new = ops.reshape(cache, [lines, room, width]), ops.reshape(update, [lines, count, width])
    return ops.reshape(ops.scatter(old, places, new), cache.shape)
