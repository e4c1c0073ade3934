"""What each op of the dialect computes. A rule checks what it relies on, and the translator checks its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any

from rockgen.core.dtypes import DTYPES, F32, I1, I8, I64
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.migraphx.literals import elements_of
from rockgen.frontends.migraphx.shaped_types import Shaped
from rockgen.frontends.migraphx.syntax import Dense
from rockgen.frontends.quantisation import dequantize, quantize, unpack
from rockgen.frontends.tensor_ops import Value, checked_axis, elementwise, fits, require_alike, require_floats
from rockgen.frontends.whole_numbers import convert, rounded


@dataclass(frozen=True)
class Use:
    """An op as the file has it, beside its operands."""

    result: Shaped
    attributes: dict[str, Any]

    def attribute(self, name: str, kind: Any, what: str) -> Any:
        require(isinstance(self.attributes.get(name), kind), f"the attribute {name} must be {what}")
        return self.attributes[name]

    def integers(self, name: str) -> list[int]:
        listed = self.attribute(name, list, "a list of integers")
        require(all(isinstance(item, int) for item in listed), f"the attribute {name} must be a list of integers")
        return listed

    def axis(self, rank: int) -> int:
        return checked_axis(self.attribute("axis", int, "an integer"), rank)

    def axes(self, name: str, rank: int) -> list[int]:
        axes = [checked_axis(axis, rank) for axis in self.integers(name)]
        require(len(set(axes)) == len(axes), f"the attribute {name} names an axis twice")
        return axes


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Value]  # Of a Use and the operands.
    counts: tuple[int, ...] = (1,)  # Of the operands.


def _require_fit(shape: Sequence[int], whole: Sequence[int]) -> None:
    require(fits(shape, whole), f"the shape {list(shape)} does not broadcast to {list(whole)}")


def _pointwise(build: Callable[..., Value], *counts: int) -> Rule:
    """Operands broadcast to the result's shape, as in NumPy."""

    def broadcasting(use: Use, *operands: Value) -> Value:
        for operand in operands:
            _require_fit(operand.shape, use.result.shape)
        return ops.expand(build(use, *operands), use.result.shape)

    return Rule(broadcasting, counts)


def _arithmetic(build: Callable[..., Value] | str, count: int, floats_only: bool = False) -> Rule:
    """Of operands of one type. A comparison gives 0 or 1 in the result's type."""

    def checked(use: Use, *operands: Value) -> Value:
        require_alike(*operands)
        require(operands[0].type != I1, "it takes no i1; the dialect keeps truths in 8 bits")
        if floats_only:
            require_floats(operands[0].type)
        value = elementwise(build, *operands) if isinstance(build, str) else build(*operands)
        return ops.cast(value, use.result.dtype) if value.type == I1 else value

    return _pointwise(checked, count)


def _where(use: Use, condition: Value, chosen: Value, otherwise: Value) -> Value:
    require_alike(chosen, otherwise)
    return elementwise("select", ops.cast(condition, I1), chosen, otherwise)


def _leaky_relu(use: Use, value: Value) -> Value:
    require_floats(value.type)
    below = elementwise("mul", value, use.attribute("alpha", float, "a float"))
    return elementwise("select", elementwise("greater", value, 0), value, below)


def _literal(use: Use) -> Value:
    elements, shape = elements_of(use.attribute("value", Dense, "dense<...>")), use.result.shape
    is_alike = elements.dtype == use.result.dtype.numpy or (
        elements.dtype.kind in "iu" and not use.result.dtype.is_float and elements.itemsize == use.result.dtype.size
    )
    require(is_alike, f"its elements are {elements.dtype}, but its result's are {use.result.dtype}")
    require(elements.shape in ((), shape), f"its elements have the shape {list(elements.shape)}, not its result's")
    return ops.expand(ops.constant(elements, use.result.dtype), shape)


def _unpack(use: Use, packed: Value) -> Value:
    """Before the dialect had unsigned types, an attribute said so."""
    if use.attributes.get("isUnsigned") == "true" and packed.type == I8:
        packed = ops.cast(packed, DTYPES["ui8"])
    return ops.cast(unpack(packed, use.axis(packed.rank)), use.result.dtype)


def _reshape(use: Use, value: Value) -> Value:
    """The result's type decides, since `dims` may hold -1 or be left over from a rewrite."""
    count, wanted = prod(value.shape), prod(use.result.shape)
    require(count == wanted, f"its operand has {count} elements, but its result has {wanted}")
    return ops.reshape(value, use.result.shape)


def _transpose(use: Use, value: Value) -> Value:
    order = use.axes("permutation", value.rank)
    require(len(order) == value.rank, f"the permutation must have {value.rank} axes")
    return ops.transpose(value, order)


def _slice(use: Use, value: Value) -> Value:
    axes, starts, ends = use.axes("axes", value.rank), use.integers("starts"), use.integers("ends")
    require(len(axes) == len(starts) == len(ends), "axes, starts and ends must be equally long")
    for axis, start, end in zip(axes, starts, ends, strict=True):
        kept = range(value.shape[axis])[start:end]
        value = ops.narrow(value, axis, kept.start, len(kept))
    return value


def _broadcast(use: Use, value: Value) -> Value:
    """The operand's axes start at `axis` of the result."""
    shape = use.result.shape
    placed = [*value.shape, *[1] * (len(shape) - use.axis(len(shape)) - value.rank)]
    if prod(placed) == 1:
        placed = []
    _require_fit(placed, shape)
    return ops.expand(ops.reshape(value, placed), shape)


def _multibroadcast(use: Use, value: Value) -> Value:
    """New axes are where the result's strides are 0, if that accounts for the operand, and otherwise in front."""
    shape = use.result.shape
    placed = [extent if stride else 1 for extent, stride in zip(shape, use.result.strides, strict=True)]
    if len(shape) > value.rank and prod(placed) == prod(value.shape):
        value = ops.reshape(value, placed)
    _require_fit(value.shape, shape)
    return ops.expand(value, shape)


def _reduce(name: str, use: Use, value: Value) -> Value:
    require(value.type != I1, "it takes no i1")
    return reduce(partial(ops.reduce_axis, name), use.axes("axes", value.rank), value)


def _mean(use: Use, value: Value) -> Value:
    wide = I64 if not value.type.is_float else F32 if value.type.bits < 32 else value.type
    total = _reduce("sum", use, ops.cast(value, wide))
    return ops.cast(ops.divide(total, ops.constant(prod(value.shape) // prod(total.shape), wide)), value.type)


def _softmax(use: Use, value: Value) -> Value:
    require_floats(value.type)
    return ops.softmax(value, use.axis(value.rank))


def _dot(use: Use, left: Value, right: Value) -> Value:
    if min(left.rank, right.rank) < 2 or left.shape[-1] != right.shape[-2]:
        raise RockgenError(f"the shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    for operand in (left, right):
        _require_fit(operand.shape[:-2], use.result.shape[:-2])
    if left.type != right.type and left.type.is_float and right.type.is_float:
        left, right = ops.cast(left, F32), ops.cast(right, F32)
    require_alike(left, right)
    require(left.type == I8 or (left.type.is_float and left.type.bits <= 32), f"it cannot multiply {left.type}")
    config = use.attributes.get("perf_config")
    tuning = f"perf_config = {config}" if isinstance(config, str) and config.startswith('"') else ""
    return ops.matmul(left, right, use.result.dtype, tuning)


def _quant_dot(use: Use, *operands: Value) -> Value:
    """With four operands, each matrix is followed by the scales of its elements."""
    if len(operands) == 2:
        return _dot(use, *operands)
    scaled = []
    for matrix, scales in (operands[:2], operands[2:]):
        _require_fit(scales.shape, matrix.shape)
        scaled.append(elementwise("mul", ops.cast(matrix, F32), ops.cast(scales, F32)))
    return _dot(use, *scaled)


_FLOAT_FUNCTIONS = ("erf", "exp", "log", "rsqrt", "sigmoid", "tanh")
RULES: dict[str, Rule] = {
    **{name: _arithmetic(name, 1, floats_only=True) for name in _FLOAT_FUNCTIONS},
    **{name: _arithmetic(partial(rounded, name), 1, floats_only=True) for name in ("ceil", "floor")},
    **{name: _arithmetic(name, 2) for name in ("add", "sub", "mul", "equal", "greater")},
    **{f"reduce_{name}": Rule(partial(_reduce, name)) for name in ("max", "min", "sum")},
    "abs": _arithmetic("abs", 1),
    "neg": _arithmetic("negate", 1),
    "relu": _arithmetic(lambda value: elementwise("maximum", value, 0), 1),
    "leaky_relu": _pointwise(_leaky_relu, 1),
    "recip": _arithmetic("reciprocal", 1, floats_only=True),
    "sqrt": _arithmetic(ops.square_root, 1, floats_only=True),
    "div": _arithmetic(ops.divide, 2),
    "pow": _arithmetic("pow", 2, floats_only=True),
    "max": _arithmetic("maximum", 2),
    "min": _arithmetic("minimum", 2),
    "greater_or_equal": _arithmetic("greater_equal", 2),
    "less": _arithmetic(lambda left, right: elementwise("greater", right, left), 2),
    "clip": _arithmetic(ops.clip, 3),
    "where": _pointwise(_where, 3),
    "convert": _pointwise(lambda use, value: convert(value, use.result.dtype), 1),
    "dequantizelinear": _pointwise(lambda use, *operands: dequantize(use.result.dtype, *operands), 2, 3),
    "quantizelinear": _pointwise(lambda use, *operands: quantize(use.result.dtype, *operands), 2, 3),
    "unpack": Rule(_unpack),
    "literal": Rule(_literal, (0,)),
    "reshape": Rule(_reshape),
    "flatten": Rule(_reshape),
    "transpose": Rule(_transpose),
    "slice": Rule(_slice),
    "broadcast": Rule(_broadcast),
    "multibroadcast": Rule(_multibroadcast),
    "reduce_mean": Rule(_mean),
    "softmax": Rule(_softmax),
    "dot": Rule(_dot, (2,)),
    "quant_dot": Rule(_quant_dot, (2, 4)),
}
