"""The usual changes to a score, as expressions. Each takes the score so far, where None is the plain product."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rockgen.core.dtypes import DTYPES, F32, I1, I32, INT32_MAX
from rockgen.core.expr import BATCH_INDEX, DIAGONAL, KEY_INDEX, ROW_INDEX, Expr, constant, load, lookup, product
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


def within_ranges(score: Score | None, ranges: Any) -> Score:
    """`ranges` is [B,Sq,2]: each row's first and last key."""
    score, dtype = score or _PRODUCT, DTYPES[str(ranges.dtype)]
    first, last = (lookup(len(score.inputs), dtype, BATCH_INDEX, ROW_INDEX, constant(end, I32)) for end in (0, 1))
    if dtype != I32:  # Past the range of int32, no end hides or shows another key.
        first, last = (end.apply("arith.maxsi", -1).apply("arith.minsi", INT32_MAX).to(I32) for end in (first, last))
    inside = KEY_INDEX.compare("sge", first).apply("arith.andi", KEY_INDEX.compare("sle", last))
    return Score(score.value.where(inside, -math.inf), (*score.inputs, ranges))


def _with_input(score: Score | None, tensor: Any, combine: Callable[[Expr, Expr], Expr]) -> Score:
    """`tensor` is a View or an Array."""
    score = score or _PRODUCT
    element = load(len(score.inputs), DTYPES[str(tensor.dtype)])
    return Score(combine(score.value, element), (*score.inputs, tensor))
