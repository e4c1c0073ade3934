"""The contents of the small tensors that follow from constants and sizes, such as the shape that a Reshape is given."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from rockgen.core import polynomials
from rockgen.core.dtypes import I1, I64, DType
from rockgen.core.polynomials import Polynomial, Size, Undecided
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.dimensions import is_manageable
from rockgen.frontends.tensor_ops import Value
from rockgen.passes.match.arithmetic import FUNCTIONS
from rockgen.passes.match.evaluate import ELEMENTWISE

_MAX_ELEMENTS = 256
_REDUCTIONS = {"sum": "add", "product": "mul", "max": "maximum", "min": "minimum"}
_ROUNDING = ("floor", "ceil", "equal", "greater", "greater_equal")


def _quotient(dividend: Size, divisor: Size) -> Size:
    if dividend < 0 or divisor <= 0:
        raise Undecided
    return dividend // divisor


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "negate": operator.neg,
    "intdiv": _quotient,
    "maximum": polynomials.maximum,
    "minimum": polynomials.minimum,
    "abs": lambda size: size if size >= 0 else -size,
    "equal": lambda left, right: left <= right <= left,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


def size_value(size: Size, dtype: DType = I64) -> Value:
    """Of rank 0."""
    return (
        ops.cast(ops.reshape(ops.size(size), []), dtype) if isinstance(size, Polynomial) else ops.constant(size, dtype)
    )


class KnownValues:
    """An array that holds a dynamic size is one of objects. Floats are in f64, so that `x * (1 / y)` is `x / y`."""

    def __init__(self) -> None:
        self._arrays: dict[Value, np.ndarray | None] = {}
        self.widened: set[Value] = set()  # The constants that the model stores in 4 bits.
        self.lengths: set[Size] = set()  # Of axes. A call that would make one negative is refused.

    def of(self, value: Value) -> np.ndarray | None:
        if value.op == "tosa.const":
            return value.given
        if not _is_small(value):
            return None
        for own in ops.postorder([value], self._arrays):
            try:
                with np.errstate(all="ignore"):
                    found = self._computed(own) if _is_small(own) else None
                    self._arrays[own] = None if found is None else _normal(np.asarray(found), own.type)
            except Undecided:
                self._arrays[own] = None
        return self._arrays[value]

    def simplified(self, value: Value) -> Value:
        """Known integers as constants and sizes, which keep no tensor alive and hide no bound from the matcher."""
        if value.type.is_float or value.op == "tosa.const" or (array := self.of(value)) is None:
            return value
        if array.dtype != object:
            return ops.constant(array, value.type)
        parts = [ops.reshape(size_value(size, value.type), [1]) for size in array.flat]
        is_uniform = len(set(array.flat)) == 1
        return (
            ops.expand(ops.reshape(parts[0], []), value.shape)
            if is_uniform
            else ops.reshape(ops.concat(parts, 0), value.shape)
        )

    def _computed(self, value: Value) -> Any:
        name, given, shape = value.op.partition(".")[2], value.given, value.shape
        if name in ("const", "size"):
            return given if name == "const" else np.array([value.extents["value"]], object)
        arrays: list[Any] = [self._arrays[own] for own in value.operands if own.dtype is not None]
        if not arrays or any(array is None for array in arrays):
            return None
        first = arrays[0]
        match name:
            case "reshape" | "identity":
                return first.reshape(shape)
            case "transpose":
                return first.transpose(given)
            case "tile":
                return np.tile(first, [whole // max(own, 1) for whole, own in zip(shape, first.shape, strict=True)])
            case "reverse":
                return np.flip(first, given)
            case "concat":
                return np.concatenate(arrays, given)
            case "slice" if all(map(ops.is_static, given)):
                return first[tuple(slice(start, start + size) for start, size in zip(given, shape, strict=True))]
            case "gather" if arrays[1].dtype != object:
                return first[:, arrays[1][0]]
            case "cast":
                return _cast(first, value.operands[0].type, value.type)
        if (kind := _REDUCTIONS.get(name.removeprefix("reduce_"))) and first.shape[given]:
            total, *rest = np.split(first, first.shape[given], given)
            for part in rest:
                total = _normal(_applied(kind, [total, part]), value.type)
            return total
        if (function := ELEMENTWISE.get(value.op)) not in FUNCTIONS:
            return None
        if function in _ROUNDING and value.operands[0].type.is_float:
            arrays = [array.astype(value.operands[0].type.numpy).astype(float) for array in arrays]
        if function == "equal" and first.dtype == object:
            return np.frompyfunc(self._equal, 2, 1)(*arrays)
        return _applied(function, arrays[: {"mul": 2, "negate": 1}.get(function)])

    def _equal(self, left: Size, right: Size) -> bool:
        """PyTorch's exporter compares the shape of each Expand with -1."""
        return not (left in self.lengths and polynomials.highest(right) < 0) and _ON_SIZES["equal"](left, right)


def _is_small(value: Value) -> bool:
    is_static = value.dtype is not None and all(map(ops.is_static, value.shape))
    return is_static and prod(filter(None, value.shape)) <= _MAX_ELEMENTS


def _applied(function: str, arrays: list[np.ndarray]) -> np.ndarray:
    if all(array.dtype != object for array in arrays):
        return np.asarray(FUNCTIONS[function](*arrays))
    if function not in _ON_SIZES:
        raise Undecided
    return np.asarray(np.frompyfunc(_ON_SIZES[function], len(arrays), 1)(*arrays), object)


def _cast(array: np.ndarray, source: DType, dtype: DType) -> np.ndarray | None:
    if array.dtype == object:
        return array if not dtype.is_float and dtype.bits >= 32 else None
    if not source.is_float:
        return array.astype(float).astype(dtype.numpy) if dtype.is_float else array
    array = array.astype(source.numpy).astype(float)
    if dtype.is_float or dtype == I1:
        return array.astype(dtype.numpy)
    return np.rint(array) if np.all(np.abs(array) < 2.0 ** (dtype.bits - 1) - 1) else None


def _normal(array: np.ndarray, dtype: DType) -> np.ndarray:
    if array.dtype != object:
        return array.astype(float if dtype.is_float else dtype.numpy)
    if not all(is_manageable(size) and (isinstance(size, Polynomial) or abs(size) < 2**63) for size in array.flat):
        raise Undecided
    return array if any(isinstance(size, Polynomial) for size in array.flat) else array.astype(int).astype(dtype.numpy)
