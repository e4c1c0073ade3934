"""Rounds floats to whole numbers, as graphs do that compute positions, buckets and sizes in floats.

TOSA has no division and no square root. `21 * (1 / 7)` and `1 / rsqrt(49)` fall just short of 3 and 7, which is
harmless until the fraction is dropped. On the way there, a quotient or a root becomes any short number that is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from rockgen.core.dtypes import I1, DType
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.tensor_ops import Value, elementwise

_MOVES = ("tosa.reshape", "tosa.tile", "tosa.transpose", "tosa.slice")
_ARITHMETIC = ("add", "sub", "mul", "negate", "abs", "maximum", "minimum", "cast", "reciprocal")
_FOLLOWED = (*_MOVES, *(f"tosa.{name}" for name in _ARITHMETIC))
_MAX_DEPTH = 12
_GRIDS = (1, 64)  # Steps in a unit: `x / y * 8` and `x / y + 0.5` may be whole too.


def rounded(name: str, value: Value) -> Value:
    """`name` is floor or ceil."""
    return elementwise(name, _exact(value))


def to_nearest(value: Value) -> Value:
    """Ties go to the even number."""
    value = _exact(value)
    below = elementwise("floor", value)
    fraction, half = elementwise("sub", value, below), elementwise("mul", below, 0.5)
    is_odd = elementwise("greater", half, elementwise("floor", half))
    goes_up = elementwise(
        "select", is_odd, *(elementwise(name, fraction, 0.5) for name in ("greater_equal", "greater"))
    )
    return elementwise("select", goes_up, elementwise("ceil", value), below)


def convert(value: Value, dtype: DType) -> Value:
    """As `tensor_ops.cast`, but a float loses its fraction, as in C."""
    source = _unmoved(value)
    is_whole = source.op == "tosa.cast" and not source.operands[0].type.is_float
    if value.type.is_float and not dtype.is_float and dtype != I1 and not is_whole:
        value = _exact(value)
        below, above = elementwise("floor", value), elementwise("ceil", value)
        value = elementwise("select", elementwise("greater", value, 0), below, above)
    return ops.cast(value, dtype)


def _unmoved(value: Value) -> Value:
    while value.op in _MOVES:
        value = value.operands[0]
    return value


def _exact(root: Value) -> Value:
    @cache
    def visit(value: Value, depth: int) -> Value:
        if value.op not in _FOLLOWED or not value.type.is_float or depth > _MAX_DEPTH:
            return value
        operands = tuple(visit(operand, depth + 1) for operand in value.operands)
        value = value if operands == value.operands else replace(value, operands=operands)
        if value.op == "tosa.reciprocal" and operands[0].op == "tosa.rsqrt":
            return _snapped(value, lambda number: number, operands[0].operands[0])
        if value.op == "tosa.mul" and (divisor := _inexact_divisor(operands[1])):
            return _snapped(value, lambda _: divisor, operands[0])
        return value

    return visit(root, 0)


def _inexact_divisor(factor: Value) -> Value | None:
    """As `tensor_ops.divide` writes it. A power of two is exact, and is left for the matcher to see."""
    if factor.root.op != "tosa.reciprocal":
        return None
    divisor = factor.root.operands[0]
    stored = _unmoved(divisor)
    is_exact = stored.op == "tosa.const" and np.all(np.frexp(stored.given.astype(float))[0] == 0.5)
    return None if is_exact else ops.reshape(divisor, factor.shape)


def _snapped(value: Value, cofactor: Callable[[Value], Value], product: Value) -> Value:
    """The number on a grid that is nearest to the value, where that times its cofactor gives the product."""
    result = value
    for steps in _GRIDS:
        nearest = elementwise("floor", elementwise("add", elementwise("mul", value, steps), 0.5))
        nearest = elementwise("mul", nearest, 1 / steps)
        is_exact = elementwise("equal", elementwise("mul", nearest, cofactor(nearest)), product)
        result = elementwise("select", is_exact, nearest, result)
    return result
