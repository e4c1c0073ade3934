"""How high a score can be where a mask hides its key, and how low where none does: interval arithmetic on floats."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from typing import NamedTuple

import numpy as np

from rockgen.passes.match.arithmetic import Ranges, as_type, compute, limits
from rockgen.passes.match.constants import MASKED
from rockgen.passes.match.nodes import Node, recurse

# An added constant hides a key from here down: a score that outweighed it would have no fractional bits in this type.
ADDED_MASK = {"f16": MASKED, "bf16": MASKED, "f32": -(2.0**24), "f64": -(2.0**53)}
# Kernels compute in f32, and bf16 has nearly its range.
LOWEST = {"f16": -65504.0, **dict.fromkeys(("bf16", "f32", "f64"), -(2 - 2**-7) * 2.0**127)}
_RISING = ("cast", "exp", "tanh", "sigmoid", "erf", "ceil", "floor")


class Interval(NamedTuple):
    """Holds a value that is not NaN."""

    low: float = -math.inf
    high: float = math.inf
    # Whether `high` comes from an added constant that hides keys, or a type's lowest value: no product is that low.
    is_beyond_products: bool = False
    # Whether run-time floats take part, so that the value may be NaN.
    reads_data: bool = False

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low, False, self.reads_data)


_DATA = Interval(reads_data=True)


def interval_of(score: Node, known: Mapping[Node, bool], product: Interval = _DATA) -> Interval:
    """Of the score where these predicates have these values, and Q times K lies in `product`."""
    return recurse(_Intervals(known, product).step, score, {})


class _Intervals:
    def __init__(self, known: Mapping[Node, bool], product: Interval) -> None:
        self._known, self._product, self._integers = known, product, Ranges()

    def step(self, node: Node) -> Generator[Node, Interval, Interval]:
        if node in self._known or node.constant is not None:
            value = float(self._known.get(node, node.constant))
            return Interval(value, value, node.is_float and value <= LOWEST[node.type]) if value == value else _DATA
        if node.type == "i1":
            return (yield from self._truth(node))
        if not node.is_float:
            low, high = self._integers.of(node)
            return (
                Interval()
                if node.is_runtime and (low, high) == limits(node.type)
                else Interval(float(low), float(high))
            )
        if node.op == "score":
            return self._product
        if node.op == "load":
            return _DATA if node.is_runtime else _between(as_type(node.value, node.type))
        args = []
        if node.op == "select":
            test = yield node.args[0]
            for branch in node.args[1:] if test.low < test.high else [node.args[1 if test.low else 2]]:
                args.append((yield branch))
        else:
            for arg in node.args:
                args.append((yield arg))
        found = _combined(node, args)._replace(reads_data=any(arg.reads_data for arg in args))
        return self._with_known_sign(node, found)

    def _truth(self, node: Node) -> Generator[Node, Interval, Interval]:
        if node.op == "not":
            inner = yield node.args[0]
            return Interval(1 - inner.high, 1 - inner.low)
        if node.op in ("and", "or"):
            left, right, pick = (yield node.args[0]), (yield node.args[1]), min if node.op == "and" else max
            return Interval(pick(left.low, right.low), pick(left.high, right.high))
        if node.op == "equal" and node.args[1].constant is not None:
            for test, truth in self._known.items():
                if truth and test.op == "equal" and test.args[0] is node.args[0] and test.args[1].constant is not None:
                    value = float(test.args[1].constant == node.args[1].constant)
                    return Interval(value, value)
        return Interval(0, 1)

    def _with_known_sign(self, node: Node, found: Interval) -> Interval:
        """In a mask such as `relu(j - P) * -1e9`, the weight is whole and known to be positive."""
        for test, truth in self._known.items():
            if truth and test.op == "greater" and node in test.args and Ranges(reach=1).is_exact(node):
                left, right = test.args
                if right.constant == 0:
                    return found._replace(low=max(found.low, 1))
                if left.constant == 0:
                    return found._replace(high=min(found.high, -1))
        return found


def _between(values: np.ndarray) -> Interval:
    low, high = float(values.min()), float(values.max())
    return Interval(low, high) if low == low else _DATA


def _combined(node: Node, args: list[Interval]) -> Interval:
    left, right = args[0], args[-1]
    match node.op:
        case "select" | "maximum":
            low = (min if node.op == "select" else max)(left.low, right.low)
            is_beyond = all(arg.is_beyond_products or arg.high == -math.inf for arg in args)
            return Interval(low, max(left.high, right.high), is_beyond)
        case "minimum":
            lower = min(args, key=lambda arg: arg.high)
            return lower._replace(low=min(left.low, right.low))
        case "round":
            return left
        case "negate":
            return -left
        case "add" | "sub":
            right = right if node.op == "add" else -right
            return _highest_sum(left, right, node.type)._replace(low=-_highest_sum(-left, -right, node.type).high)
        case "mul":
            # Zero times an infinity is NaN, which no interval needs to hold.
            corners = [first * second if first and second else 0.0 for first in left[:2] for second in right[:2]]
            is_beyond = any(arg.is_beyond_products and other.low > 0 for arg, other in (args, args[::-1]))
            return Interval(min(corners), max(corners), is_beyond)
        case op if op in _RISING:
            with np.errstate(over="ignore"):
                return _between(compute(op, node.type, as_type(left[:2], "f32")))
    return Interval()


def _highest_sum(left: Interval, right: Interval, type_: str) -> Interval:
    for mask, other in ((left, right), (right, left)):
        if other.high == math.inf and mask.high <= ADDED_MASK[type_]:
            return Interval(high=mask.high, is_beyond_products=True)
    if -math.inf in (left.high, right.high):
        return Interval(high=-math.inf)
    return Interval(high=left.high + right.high, is_beyond_products=left.is_beyond_products or right.is_beyond_products)
