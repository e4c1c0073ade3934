"""The usual changes to a score, as expressions. Each takes the score so far, where None is the plain product."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rockgen.core.dtypes import DTYPES, F32, I1, I32
from rockgen.core.expr import DIAGONAL, KEY_INDEX, Expr, load, product
from rockgen.core.spec import Score

_PRODUCT = Score(product())


def dequantised(bias: Any, factor: Any) -> Score:
    """Of an i8 product."""
    shifted = _with_input(Score(product(I32)), bias, lambda value, bias: value - bias.to(I32))
    return _with_input(shifted, factor, lambda value, factor: value.to(F32) * factor.to(F32))


def scaled(score: Score, factor: float) -> Score:
    return Score(score.value * factor, score.inputs)


def multiplied(score: Score | None, factors: Any) -> Score:
    return _with_input(score, factors, lambda value, factor: value * factor.to(F32))


def capped(score: Score | None, cap: float) -> Score:
    score = score or _PRODUCT
    return Score((score.value * (1 / cap)).apply("math.tanh") * cap, score.inputs)


def with_alibi(score: Score | None, slopes: Any) -> Score:
    distance = (DIAGONAL - KEY_INDEX).to(F32).apply("math.absf")
    return _with_input(score, slopes, lambda value, slope: value - slope.to(F32) * distance)


def with_bias(score: Score | None, bias: Any) -> Score:
    """A boolean one keeps where it is true."""
    return _with_input(
        score, bias, lambda value, bias: value.where(bias, -math.inf) if bias.dtype == I1 else value + bias.to(F32)
    )


def _with_input(score: Score | None, tensor: Any, combine: Callable[[Expr, Expr], Expr]) -> Score:
    """`tensor` is a View or an Array."""
    score = score or _PRODUCT
    element = load(len(score.inputs), DTYPES[str(tensor.dtype)])
    return Score(combine(score.value, element), (*score.inputs, tensor))
