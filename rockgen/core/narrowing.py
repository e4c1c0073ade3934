"""Rewrites an expression's integer arithmetic to cheaper ops, wherever the ranges of its values prove them equal.

PyTorch computes masks in 64 bits and rounds quotients down. A GPU takes several instructions for either.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from rockgen.core.dtypes import I1, I32, I64, DType
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, KEY_INDEX, LOOKUPS, ROW_INDEX, Expr, constant, lookup
from rockgen.core.extents import MAX_EXTENT

_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": min,
    "arith.maxsi": max,
}
_BITWISE = ("arith.andi", "arith.ori", "arith.xori")
_IN_ANY_WIDTH = (*_AT_CORNERS, *_BITWISE, "arith.divsi", "arith.remsi", "arith.select", "math.absi")
_UNSIGNED = {"arith.divsi": "arith.divui", "arith.remsi": "arith.remui"}


class _Known(NamedTuple):
    """An expression with a node's value, in its type or in i32, and the range of that value. True is 1."""

    value: Expr
    low: int = 0
    high: int = 0


def limits(dtype: DType) -> tuple[int, int]:
    """Of an integer type."""
    return (0, 1) if dtype == I1 else (-(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1)


def narrowed(expression: Expr, rows: int, keys: int) -> Expr:
    """It has the same value for all rows and keys below these. Equal nodes of the result are one object."""
    shared: dict[Expr, Expr] = {}

    def interned(node: Expr, args: list[Expr]) -> Expr:
        rebuilt = Expr(node.op, node.dtype, *args, value=node.value)
        return shared.setdefault(rebuilt, rebuilt)

    return _known(expression, rows, keys).value.to(expression.dtype).fold({}, interned)


def may_wrap(integer: Expr, rows: int, keys: int) -> bool:
    """Of sums and multiples. One that has overflowed leaves them the whole range of their type."""
    return _known(integer, rows, keys)[1:] == limits(integer.dtype)


def _known(expression: Expr, rows: int, keys: int) -> _Known:
    ends = {BATCH_INDEX: MAX_EXTENT, HEAD_INDEX: MAX_EXTENT, ROW_INDEX: rows, KEY_INDEX: keys}
    return expression.fold({index: _Known(index, 0, min(end, MAX_EXTENT)) for index, end in ends.items()}, _rewritten)


def _rewritten(node: Expr, args: list[_Known]) -> _Known:
    op, dtype, values = node.op, node.dtype, [arg.value for arg in args]
    span = None if dtype.is_float else _range(node, args)
    low, high = span if span and _fits(span, dtype) else limits(dtype)
    narrow = I32 if dtype == I64 and _fits((low, high), I32) else dtype
    if low == high:
        return _Known(constant(low, narrow), low, high)
    if op == "arith.select" and args[0].low == args[0].high:
        return args[1 if args[0].low else 2]
    if op in LOOKUPS:
        wraps = op == "wrapping_lookup" and any(arg.low < 0 for arg in args)
        return _Known(lookup(node.value, dtype, *values, wraps=wraps), low, high)
    if op in ("arith.extsi", "arith.trunci") and I1 not in (dtype, node.args[0].dtype) and _fits(args[0][1:], dtype):
        return _Known(values[0].to(narrow), low, high)
    is_narrow = all(value.dtype != I64 for value in values)
    if (
        is_narrow
        and narrow != dtype
        and op in (*_IN_ANY_WIDTH, "arith.extui")
        and values[0].dtype.bits < 32 + (op != "arith.extui")
    ):
        dtype = narrow
    elif not (is_narrow and op in ("arith.cmpi", "arith.sitofp")):
        values = [value.to(arg.dtype) for value, arg in zip(values, node.args, strict=True)]
    if op in _UNSIGNED and args[0].low >= 0 and args[1].low > 0:
        op = _UNSIGNED[op]
    return _Known(Expr(op, dtype, *values, value=node.value), low, high)


def _fits(span: tuple[int, ...], dtype: DType) -> bool:
    return limits(dtype)[0] <= span[0] and span[1] <= limits(dtype)[1]


def _range(node: Expr, args: list[_Known]) -> tuple[int, int] | None:
    """Of the exact result, which may not fit the node's type."""
    op = node.op
    if op == "arith.constant":
        return (node.value & 1,) * 2 if node.dtype == I1 else (node.value, node.value)
    if op == "arith.select":
        return min(args[1].low, args[2].low), max(args[1].high, args[2].high)
    if not args or any(arg.dtype.is_float for arg in node.args):
        return None
    left, right = args[0], args[-1]
    if op == "arith.extui":
        return (left.low, left.high) if left.low >= 0 else None
    if node.args[0].dtype == I1:
        logic = {"arith.andi": min, "arith.ori": max}.get(op)
        if op == "arith.xori" and (left.low, right.low) == (left.high, right.high):
            return (left.low ^ right.low,) * 2
        return (logic(left.low, right.low), logic(left.high, right.high)) if logic else None
    if op in ("arith.extsi", "arith.trunci"):
        return left.low, left.high
    if op in _AT_CORNERS:
        corners = [_AT_CORNERS[op](a, b) for a in left[1:] for b in right[1:]]
        return min(corners), max(corners)
    if op in _UNSIGNED and right.low > 0:
        if op == "arith.remsi":
            return max(min(left.low, 0), 1 - right.high), min(max(left.high, 0), right.high - 1)
        return -(-min(left.low, 0) // right.low), max(left.high, 0) // right.low
    if op in _BITWISE:
        reach = 1 << max(max(~arg.low, arg.high, 0) for arg in args).bit_length()
        return 0 if min(left.low, right.low) >= 0 else -reach, reach - 1
    if op == "math.absi":
        return 0, max(-left.low, left.high)
    if op == "arith.cmpi" and node.value[0] == "s":
        outcomes = [getattr(operator, node.value[1:])(a, b) for a in left[1:] for b in right[1:]]
        return int(min(outcomes)), int(max(outcomes))
    return None
