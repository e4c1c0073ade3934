"""The derivative of an expression, as an expression that shares its nodes. Ties and kinks follow PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from rockgen.core.dtypes import F32, I1
from rockgen.core.expr import Expr, constant

_ZERO, _ONE, _TRUE = constant(0, F32), constant(1, F32), constant(1, I1)
_CASTS = ("arith.extf", "arith.truncf")
# For each, the comparison under which its first operand loses.
_EXTREMES = {"arith.maximumf": "olt", "arith.maxnumf": "olt", "arith.minimumf": "ogt", "arith.minnumf": "ogt"}
_FLAT = ("arith.bitcast", "math.ceil", "math.floor", "math.roundeven")


class _Slope(NamedTuple):
    """`value` where `holds`, and 0 elsewhere. Kept apart, that 0 is never multiplied by an infinity."""

    value: Expr
    holds: Expr = _TRUE

    @property
    def whole(self) -> Expr:
        return self.value if self.holds == _TRUE else self.value.where(self.holds, 0)

    def times(self, factor: Expr) -> _Slope:
        return _Slope(_product(self.value, factor), self.holds)

    def only(self, condition: Expr) -> _Slope:
        return _Slope(self.value, condition if self.holds == _TRUE else self.holds.apply("arith.andi", condition))


def derivative(expression: Expr, variable: Expr) -> Expr | None:
    """In f32, by any float node: the product, an input or a look-up. None where it is 0 throughout."""

    def slope_of(node: Expr, args: list[_Slope | None]) -> _Slope | None:
        if node == variable:
            return _Slope(_ONE)
        return _chained(node, args) if node.dtype.is_float and any(args) and node.op not in _FLAT else None

    slope = expression.fold({}, slope_of)
    return slope and slope.whole


def constant_apart(expression: Expr) -> tuple[Expr, float]:
    """A derivative as a rest, which may be the constant 1, times a number."""
    if expression.op == "arith.constant":
        return _ONE, expression.value
    if expression.op == "arith.mulf" and expression.args[1].op == "arith.constant":
        return expression.args[0], expression.args[1].value
    if expression.op == "arith.select" and expression.args[2] == _ZERO:
        rest, number = constant_apart(expression.args[1])
        return rest.where(expression.args[0], 0), number
    return expression, 1.0


def _chained(node: Expr, slopes: list[_Slope | None]) -> _Slope | None:
    if node.op in _CASTS:
        return slopes[0]
    if node.op == "arith.select":
        return _selected(node.args[0], slopes[1], slopes[2])
    result, args = node.to(F32), [arg.to(F32) for arg in node.args]
    if node.op in _EXTREMES:
        terms = [slope and _of_extreme(node, at, slope) for at, slope in enumerate(slopes)]
    else:
        terms = [
            slope and slope.times(rule(result, *args)) for slope, rule in zip(slopes, _PARTIALS[node.op], strict=True)
        ]
    first, *others = filter(None, terms)
    if not others:
        return first
    (second,) = others
    if first.holds == second.holds:
        return _Slope(_sum(first.value, second.value), first.holds)
    holds = _TRUE if _TRUE in (first.holds, second.holds) else first.holds.apply("arith.ori", second.holds)
    return _Slope(first.whole + second.whole, holds)


def _selected(condition: Expr, chosen: _Slope | None, other: _Slope | None) -> _Slope | None:
    if chosen is None or other is None:
        return chosen.only(condition) if chosen else other and other.only(condition.apply("arith.xori", 1))
    value, holds = (
        left if left == right else left.where(condition, right) for left, right in zip(chosen, other, strict=True)
    )
    return _Slope(value, holds)


def _of_extreme(node: Expr, at: int, slope: _Slope) -> _Slope:
    """A tie is shared out, as by torch.maximum. Against a constant the op is a clamp, whose input keeps all.

    At the constant 0 a maximum is relu, whose input gets nothing.
    """
    own, other, loses = node.args[at], node.args[1 - at], _EXTREMES[node.op]
    wins = "u" + {"olt": "g", "ogt": "l"}[loses]
    if other.op == "arith.constant":
        wins += "t" if other.value == 0 and loses == "olt" else "e"
    else:
        wins, slope = wins + "e", slope.times(constant(0.5, F32).where(own.compare("oeq", other), 1))
    slope = slope.only(own.compare(wins, other))
    return slope.only(own.compare("ord", own)) if "num" in node.op else slope


def _product(left: Expr, right: Expr) -> Expr:
    """Constants gather in the last factor, while f32 holds them."""
    (first, one), (second, other) = map(constant_apart, (left, right))
    number = one * other
    if "arith.select" in (left.op, right.op) or not 2.0**-100 < abs(number) < 2.0**100:
        return right if left == _ONE else left * right
    rest = second if first == _ONE else first if second == _ONE else first * second
    return rest if number == 1 else constant(number, F32) if rest == _ONE else rest * number


def _sum(left: Expr, right: Expr) -> Expr:
    return constant(left.value + right.value, F32) if left.op == right.op == "arith.constant" else left + right


def _inverse(value: Expr) -> Expr:
    if value.op == "arith.constant" and value.value != 0:
        return constant(1 / value.value, F32)
    return _ONE.apply("arith.divf", value)


def _sign(value: Expr) -> Expr:
    return _ONE.where(value.compare("ogt", 0), constant(-1, F32).where(value.compare("olt", 0), 0))


def _by_base(_: Expr, base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "arith.constant":
        lower = base if exponent.value == 2 else base.apply("math.powf", exponent.value - 1)
        return _product(lower, exponent) if exponent.value != 0 else _ZERO
    return _ZERO.where(exponent.compare("oeq", 0), exponent * base.apply("math.powf", exponent - 1))


def _by_exponent(power: Expr, base: Expr, exponent: Expr) -> Expr:
    is_flat = base.compare("oeq", 0).apply("arith.andi", exponent.compare("oge", 0))
    return _ZERO.where(is_flat, power * base.apply("math.log"))


def _constant(number: float) -> Callable[..., Expr]:
    return lambda *_: constant(number, F32)


# By each operand, from the result and the operands.
_PARTIALS: dict[str, tuple[Callable[..., Expr], ...]] = {
    "arith.addf": (_constant(1), _constant(1)),
    "arith.subf": (_constant(1), _constant(-1)),
    "arith.negf": (_constant(-1),),
    "arith.mulf": (lambda _, __, right: right, lambda _, left, __: left),
    "arith.divf": (lambda _, __, divisor: _inverse(divisor), lambda y, _, divisor: y.apply("arith.divf", divisor) * -1),
    "math.absf": (lambda _, x: _sign(x),),
    "math.exp": (lambda y, _: y,),
    "math.log": (lambda _, x: _inverse(x),),
    "math.powf": (_by_base, _by_exponent),
    "math.sqrt": (lambda y, _: _inverse(y) * 0.5,),
    "math.rsqrt": (lambda y, _: y * y * y * -0.5,),
    "math.tanh": (lambda y, _: _ONE - y * y,),
    "math.erf": (lambda _, x: (x * x * -1).apply("math.exp") * (2 / math.sqrt(math.pi)),),
    "math.sin": (lambda _, x: x.apply("math.cos"),),
    "math.cos": (lambda _, x: x.apply("math.sin") * -1,),
}
