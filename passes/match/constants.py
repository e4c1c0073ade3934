"""Constants: recognising one by its values, and computing small ones whose ops have no symbolic form.

A constant may be a splat, a range, a choice between two values, or a bias with masked entries.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import DTYPES
from rockgen.passes.match.arithmetic import as_type, constant_array
from rockgen.passes.match.graph_ops import Element, is_pure
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.nodes import Node, const, index_value, load, recurse
from rockgen.passes.match.simplify import apply, select
from rockgen.passes.match.tensors import Tensor

MASKED = -10000.0
# A larger value is computed at each call, unless the graph itself spells it out.
MAX_FOLDED_ELEMENTS = 1 << 24
_MAX_RANGE = 2**30
# Enough for a position per token, and too little for a square mask of any length that matters.
_MAX_ELEMENTS = 2**18
REDUCERS: dict[str, Callable[..., Any]] = {
    "tosa.reduce_max": np.max,
    "tosa.reduce_min": np.min,
    "tosa.reduce_sum": np.sum,
    "tosa.reduce_product": np.prod,
    "tosa.reduce_all": np.all,
    "tosa.reduce_any": np.any,
}


@dataclass(frozen=True)
class Splat:
    value: float

    def at(self, tensor: Tensor, position: Index) -> Node:
        if tensor.size == 1 and tensor.type in ("i32", "i64") and self.value == 0:
            return index_value(Index(), tensor.type)  # A range of length one.
        return const(as_type(self.value, tensor.type), tensor.type)


@dataclass(frozen=True)
class Range:
    """The lowest digits of the position, each (size, step), add to `start`; with no `start`, to a stored element."""

    digits: tuple[tuple[int, int], ...]
    start: int | None

    def at(self, tensor: Tensor, position: Index) -> Node:
        value, upper, stride = Index(), position, 1
        for size, step in self.digits:
            stride *= size
            rest = upper // size if stride < tensor.size else Index()
            value, upper = value + (upper - rest * size) * step, rest
        if self.start is None:
            return apply("add", tensor.type, index_value(value, tensor.type), load(tensor, upper * stride))
        if tensor.dtype.is_float:
            return apply("cast", tensor.type, index_value(value + self.start, "i32"))
        return index_value(value + self.start, tensor.type)


@dataclass(frozen=True)
class Marked:
    """Some elements are `mark`, and the others are `other`, or anything if that is None."""

    mark: float
    other: float | None

    def at(self, tensor: Tensor, position: Index) -> Node:
        stored, mark = load(tensor, position), const(as_type(self.mark, tensor.type), tensor.type)
        other = stored if self.other is None else const(as_type(self.other, tensor.type), tensor.type)
        return select(apply("equal", "i1", stored, mark), mark, other)


Pattern = Splat | Range | Marked


def recognise(content: np.ndarray, type_: str) -> Pattern | None:
    if len(content) == 1:
        return Splat(content[0].item())
    low, high = content.min().item(), content.max().item()
    if low == high:
        return Splat(low)
    if type_ == "i1" or low != low:
        return None
    is_small = low > -_MAX_RANGE and high < _MAX_RANGE
    if type_ in ("i16", "i32", "i64") and is_small and (found := _as_range(content, type_)):
        return found
    if ((content == low) | (content == high)).all():
        return Marked(low, high)
    if DTYPES[type_].is_float and low <= MASKED:
        return Marked(low, None)
    return _as_range(content, type_) if is_small and (content == np.rint(content)).all() else None


def _as_range(content: np.ndarray, type_: str) -> Range | None:
    values, digits = content.astype(np.int32), []
    while len(values) > 1:
        steps = np.diff(values)
        size = int(np.gcd.reduce(np.flatnonzero(steps != steps[0]) + 1, initial=len(values)))
        if size == 1:
            break
        digits.append((size, int(steps[0])))
        values = values[::size]
    if len(values) == 1:
        return Range(tuple(digits), int(values[0]))
    return Range(tuple(digits), None) if type_ in ("i32", "i64") and any(step for _, step in digits) else None


class Precomputer:
    def __init__(self) -> None:
        self._is_static: dict[ir.Value, bool] = {}

    def content(self, tensor: Tensor) -> Generator[Element, Node, np.ndarray | None]:
        """The tensor's flat elements, or None. It yields the elements that it needs evaluated."""
        if tensor.producer not in (*REDUCERS, "tosa.concat", "tosa.pad", "tosa.gather"):
            return None
        inputs = tensor.inputs(1 if tensor.producer == "tosa.pad" else None)
        if not inputs or not all(type(item.size) is int and item.size <= _MAX_ELEMENTS for item in (tensor, *inputs)):
            return None
        if not recurse(_needs_no_argument, tensor.value, self._is_static):
            return None
        arrays = []
        for operand in inputs:
            position = Axis("position", operand.size)
            node = yield operand, position.index
            if node.is_runtime:
                return None
            arrays.append(np.broadcast_to(constant_array(node, [position]), operand.size).reshape(operand.shape))
        result = _compute(tensor, arrays)
        return None if result is None else as_type(result, tensor.type).reshape(-1)


def _needs_no_argument(value: ir.Value) -> Generator[ir.Value, bool, bool]:
    if not isinstance(value, ir.OpResult) or not is_pure(value.owner.operation):
        return False
    for operand in value.owner.operands:
        if not (yield operand):
            return False
    return True


def _compute(tensor: Tensor, arrays: list[np.ndarray]) -> np.ndarray | None:
    if tensor.producer == "tosa.pad":
        padding, filler = tensor.shape_operand(1), tensor.graph.tensor(tensor.op.operands[2])
        if not padding or min(padding) < 0 or filler is None or filler.content is None:
            return None
        return np.pad(arrays[0], np.reshape(padding, (-1, 2)), constant_values=filler.content[0])
    if tensor.producer == "tosa.gather":
        values, rows = arrays
        is_inside = rows.min() >= 0 and rows.max() < values.shape[1]
        return np.take_along_axis(values, rows[..., None], axis=1) if is_inside else None
    axis = tensor.op.attributes["axis"].value
    if tensor.producer == "tosa.concat":
        return np.concatenate(arrays, axis)
    return None if np.isnan(arrays[0]).any() else REDUCERS[tensor.producer](arrays[0], axis=axis)
