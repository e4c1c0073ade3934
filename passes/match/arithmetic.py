"""What each elementwise op computes, on NumPy values and on ranges. Floats are f32 unless a cast narrows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from rockgen.core.dtypes import DTYPES, FP8_TYPES
from rockgen.core.polynomials import highest
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.nodes import Node, postorder, recurse
from rockgen.passes.match.tensors import round_to_bf16

Span = tuple[int, int]
_UNBOUNDED = (-(2**80), 2**80)
# Floats hold every integer up to these.
_EXACT = {"bf16": 2**8, "f16": 2**11, "f32": 2**24, "f64": 2**24}


def _unsigned(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _leading_zeros(values: np.ndarray) -> np.ndarray:
    return 8 * values.itemsize - np.vectorize(int.bit_length)(_unsigned(values).astype(object))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "intdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "quotient": np.floor_divide,  # Of an index, which is not negative.
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "maxnum": np.fmax,
    "minnum": np.fmin,
    "negate": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "logical_left_shift": np.left_shift,
    "logical_right_shift": lambda a, b: _unsigned(a) >> _unsigned(b),
    "arithmetic_right_shift": np.right_shift,
    "clz": _leading_zeros,
    "equal": np.equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "select": np.where,
    "ceil": np.ceil,
    "floor": np.floor,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
}
_F32_MAX = float(np.finfo(np.float32).max)


def limits(type_: str) -> tuple[int, int]:
    bits = DTYPES[type_].bits
    return (0, 1) if bits == 1 else (-(1 << bits - 1), (1 << bits - 1) - 1)


def as_type(values: Any, type_: str) -> np.ndarray:
    array = np.asarray(values)
    if type_ == "f64":  # A finite masked value must stay finite.
        array = np.where(np.isinf(array), array, np.clip(array, -_F32_MAX, _F32_MAX))
    return array.astype(np.float32 if DTYPES[type_].is_float else DTYPES[type_].numpy, copy=False)


def compute(op: str, type_: str, *args: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return as_type(_cast(args[0], type_) if op == "cast" else FUNCTIONS[op](*args), type_)


def _cast(values: np.ndarray, type_: str) -> np.ndarray:
    if type_ == "f16":
        return values.astype(np.float16)
    if DTYPES[type_] in FP8_TYPES:
        return values.astype(np.float32).astype(DTYPES[type_].numpy)
    if type_ == "bf16":
        return round_to_bf16(values)
    if values.dtype.kind == "f" and not DTYPES[type_].is_float and type_ != "i1":
        low, high = limits(type_)
        return np.where(values >= high + 1, high, np.rint(np.maximum(values, low)).astype(np.int64))
    return values


def index_array(index: Index, axes: Sequence[Axis]) -> np.ndarray:
    """The values of an index, with extent 1 along the axes that it does not use, and the others at their longest."""
    total = np.full([1] * len(axes), index.offset, np.int64)
    for base, stride, factor in index.terms:
        if isinstance(base, Axis):
            values = np.arange(highest(base.extent)).reshape([-1 if axis == base else 1 for axis in axes])
        else:
            values = index_array(base, axes)
        total = total + values // stride * factor
    return total


def constant_array(root: Node, axes: Sequence[Axis]) -> np.ndarray:
    """The values of a node that needs no run-time data, with extent 1 along the axes that it does not use."""
    arrays: dict[Node, np.ndarray] = {}
    for node in postorder(root):
        if node.op == "const":
            arrays[node] = as_type(np.full([1] * len(axes), node.value), node.type)
        elif node.op == "index":
            arrays[node] = as_type(index_array(node.index, axes), node.type)
        elif node.op == "load":
            arrays[node] = as_type(_stored(node, axes), node.type)
        else:
            arrays[node] = compute(node.op, node.type, *(arrays[arg] for arg in node.args))
    return arrays[root]


def _stored(node: Node, axes: Sequence[Axis]) -> np.ndarray:
    if is_static(node.axes):
        return node.index.layout([axis if axis in node.axes else Axis("unused", 1) for axis in axes]).read(node.value)
    # Two axes need not be at their longest in the same call.
    return node.value.take(index_array(node.index, axes), mode="clip")


class Ranges:
    """Run-time integers of 32 bits or more are taken to lie within `reach` of zero, or anywhere if that is None."""

    def __init__(self, reach: int | None = None) -> None:
        self._reach = reach
        self._exact: dict[Node, Span] = {}

    def of(self, node: Node) -> Span:
        return self._held(node, recurse(self._step, node, self._exact))

    def is_exact(self, node: Node) -> bool:
        """Whether the node's own op neither wraps around nor rounds."""
        return _fits(recurse(self._step, node, self._exact), node)

    def _held(self, node: Node, span: Span) -> Span:
        return span if _fits(span, node) else _UNBOUNDED if node.is_float else limits(node.type)

    def _step(self, node: Node) -> Generator[Node, Span, Span]:
        if node.constant is not None:
            return (int(node.constant),) * 2 if float(node.constant).is_integer() else _UNBOUNDED
        if node.op == "index":
            return node.index.limits
        if node.op == "load" and not node.is_float:
            if not node.is_runtime:
                return int(node.value.min()), int(node.value.max())
            return (-self._reach, self._reach) if self._reach and DTYPES[node.type].bits >= 32 else limits(node.type)
        spans = []
        for arg in node.args[node.op == "select" :]:
            spans.append(self._held(arg, (yield arg)))
        return _UNBOUNDED if not spans or _UNBOUNDED in spans else _of_op(node.op, spans[0], spans[-1])


def _of_op(op: str, left: Span, right: Span) -> Span:
    low, high = left
    match op:
        case "cast":
            return left
        case "negate":
            return -high, -low
        case "abs":
            return max(low, -high, 0), max(high, -low)
        case "add":
            return low + right[0], high + right[1]
        case "sub":
            return low - right[1], high - right[0]
        case "mul":
            corners = [first * second for first in left for second in right]
            return min(corners), max(corners)
        case "intdiv" | "arithmetic_right_shift" if right[0] > 0:
            return min(low, 0), max(high, 0)
        case "and" if max(low, right[0]) >= 0:
            return 0, min(span[1] for span in (left, right) if span[0] >= 0)
        case "maximum":
            return max(low, right[0]), max(high, right[1])
        case "minimum":
            return min(low, right[0]), min(high, right[1])
        case "select":
            return min(low, right[0]), max(high, right[1])
    return _UNBOUNDED


def _fits(span: Span, node: Node) -> bool:
    low, high = (-_EXACT[node.type], _EXACT[node.type]) if node.is_float else limits(node.type)
    return low <= span[0] and span[1] <= high
