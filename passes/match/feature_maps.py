"""Recognises the feature map elu(x) + 1, however it is spelled, by its value on each side of 0 and at 0."""

from __future__ import annotations

import math
from typing import NamedTuple

from rockgen.passes.match.nodes import Node, postorder

_MAX_DEPTH = 10


class _Form(NamedTuple):
    """`slope * x + growth * exp(x) + number`."""

    slope: float = 0
    growth: float = 0
    number: float = 0

    def plus(self, other: _Form, factor: float = 1) -> _Form:
        return _Form(*(own + factor * added for own, added in zip(self, other, strict=True)))

    @property
    def is_number(self) -> bool:
        return not self.slope and not self.growth


class _Unknown(Exception):
    pass


# By the sign of x.
_WANTED = {1: _Form(slope=1, number=1), 0: _Form(number=1), -1: _Form(growth=1)}


def feature_argument(node: Node) -> Node | None:
    """The x of which the node is elu(x) + 1."""
    exponents = [inner.args[0] for inner in postorder(node) if inner.op == "exp"]
    for exponent in reversed(exponents):
        for x in (exponent, *exponent.args[:1]):
            try:
                if all(_Side(x, sign).form(node, _MAX_DEPTH) == wanted for sign, wanted in _WANTED.items()):
                    return x
            except _Unknown:
                continue
    return None


class _Side:
    """Expressions in an x of one sign."""

    def __init__(self, x: Node, sign: int) -> None:
        self._x, self._sign = x, sign

    def form(self, node: Node, depth: int) -> _Form:
        if node is self._x:
            return _Form(slope=abs(self._sign))
        if node.constant is not None:
            return _Form(number=node.constant)
        if not depth or not node.is_float or not node.args:
            raise _Unknown
        if node.op == "select":
            return self.form(node.args[1 if self._holds(node.args[0], depth - 1) else 2], depth - 1)
        left, right = (self.form(arg, depth - 1) for arg in (node.args[0], node.args[-1]))
        match node.op:
            case "cast":
                return left
            case "add" | "sub":
                return left.plus(right, 1 if node.op == "add" else -1)
            case "mul" if left.is_number or right.is_number:
                return _Form().plus(right, left.number) if left.is_number else _Form().plus(left, right.number)
            case "maximum" | "minimum":
                return left if (self._order(left, right) > 0) == (node.op == "maximum") else right
            case "exp" if left in (_Form(), _Form(slope=1)):
                return _Form(growth=1) if left.slope else _Form(number=1)
        raise _Unknown

    def _holds(self, predicate: Node, depth: int) -> bool:
        if predicate.op not in ("greater", "greater_equal"):
            raise _Unknown
        return self._order(*(self.form(arg, depth) for arg in predicate.args)) >= (predicate.op == "greater")

    def _order(self, left: _Form, right: _Form) -> float:
        """The sign of their difference. Both x and exp(x) - 1 have the sign of x."""
        if left.is_number and right.is_number:
            return (left.number > right.number) - (left.number < right.number)
        if right.is_number and math.isinf(right.number):
            return -math.copysign(1, right.number)
        gap = left.plus(right, -1)
        if gap.is_number:
            return self._order(gap, _Form())
        if gap.growth + gap.number != 0 or gap.slope * gap.growth < 0:
            raise _Unknown
        return math.copysign(1, gap.slope + gap.growth) * self._sign
