"""Arithmetic on i8 in the top byte of an i32, where it wraps as it should and needs no extension between the steps."""

from __future__ import annotations

from collections.abc import Callable

from rockgen.core.dtypes import I32
from rockgen.core.expr import Expr
from rockgen.passes.kernel.ir.values import Val, emit, select

_SHIFT, _TOP_BYTE = 24, 0xFF000000
_IN_PLACE = ("arith.addi", "arith.subi", "arith.andi", "arith.ori", "arith.xori")
_MOST_DEPTH = 4  # Unpacking four bits takes no more.


def widened_byte(node: Expr, value_of: Callable[[Expr], Val]) -> Val:
    """An i8 node as an i32. `value_of` gives the nodes that are not computed here."""
    return emit("arith.shrsi", I32, top := _in_top_byte(node, value_of, _MOST_DEPTH), top.like(_SHIFT))


def _in_top_byte(node: Expr, value_of: Callable[[Expr], Val], depth: int) -> Val:
    def top(arg: Expr) -> Val:
        return _in_top_byte(arg, value_of, depth - 1)

    if depth and node.op in _IN_PLACE:
        return emit(node.op, I32, *map(top, node.args))
    if depth and node.op in ("arith.shli", "arith.shrsi", "arith.shrui"):
        return emit(node.op, I32, top(node.args[0]), value_of(node.args[1]).to(I32, signed=False)) & _TOP_BYTE
    if depth and node.op == "arith.select":
        return select(value_of(node.args[0]), *map(top, node.args[1:]))
    return value_of(node).to(I32, signed=False) << _SHIFT
