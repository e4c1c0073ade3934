"""What the matcher left in a score region, as rockgen.attention takes it: a scale, a soft cap and a bias."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

Expression = Any  # ["score"], ["index", axis, rank], ["load", view], or [op, type, *operands].

# The dynamic kernels can only add to a score. They take a fill if it is below every product of Q and K, as f16's lowest
# value is, and as they assume of this one: a product as low has no fractional bits left.
LOWEST_PRODUCT = -(2.0**24)
_LOWEST_F16 = -65504.0
_ABSORBING = -1e30  # Added to any score it gives itself, as putting a masked value in the score's place does.
_ZERO = ["constant", "f32", 0.0]
_CONVERSIONS = ("extf", "truncf")


class Form(NamedTuple):
    """gain * tanh(scale * score) + bias, or with no gain, scale * score + bias."""

    scale: float = 1.0
    gain: float | None = None
    bias: Expression = None
    # The finite fill for which the bias holds _ABSORBING. Beside any other term, that could change the order.
    fill: float | None = None


def parts(expression: Expression) -> list[Expression]:
    """The expression and all that it is made of."""
    operands = () if expression[0] in ("score", "index", "load", "constant") else expression[2:]
    return [expression, *(part for operand in operands for part in parts(operand))]


def input_views(expression: Expression) -> list[dict[str, Any]]:
    """The views through which it loads from the subgraph's inputs, and not from constants."""
    return [part[1] for part in parts(expression) if part[0] == "load" and "input" in part[1]]


def _has_score(expression: Expression) -> bool:
    return ["score"] in parts(expression)


def _number(expression: Expression) -> float | None:
    return expression[2] if expression[0] == "constant" else None


def form_of(expression: Expression) -> Form | None:
    """None where the region does more to the score than that."""
    if expression is None or expression == ["score"]:
        return Form()
    name, _, *operands = expression
    if name == "select":
        return None if _has_score(operands[0]) else _selected(*operands)
    varying = [operand for operand in operands if _has_score(operand)] if _has_score(expression) else []
    form = form_of(varying[0]) if len(varying) == 1 else None
    if form is None or name in _CONVERSIONS:
        return form
    if name == "tanh":
        return form._replace(gain=1.0) if form.gain is None and form.bias is None else None
    other = next((operand for operand in operands if operand is not varying[0]), None)
    number = other and _number(other)
    if name == "addf" or (name == "subf" and other is operands[1]):
        if form.fill is not None:
            return None
        is_first = form.bias is None and name == "addf"
        return form._replace(bias=other if is_first else [name, "f32", form.bias or _ZERO, other])
    if name == "mulf" and number is not None and 0 < number < math.inf:
        form = form._replace(bias=form.bias and [name, "f32", form.bias, other], fill=form.fill and form.fill * number)
        return form._replace(scale=form.scale * number) if form.gain is None else form._replace(gain=form.gain * number)
    if name in ("maximumf", "maxnumf") and number is not None and number <= _ABSORBING:
        return form._replace(bias=form.bias and [name, "f32", form.bias, other])
    return None


def _selected(condition: Expression, *choices: Expression) -> Form | None:
    forms = [form_of(choice) if _has_score(choice) else None for choice in choices]
    found = [form for form in forms if form]
    if not found or found[0][:2] != found[-1][:2]:
        return None
    biases, fills = [], {form.fill for form in found if form.fill}
    for choice, form in zip(choices, forms, strict=True):
        number = _number(choice)
        if form is not None:
            biases.append(form.bias or _ZERO)
        elif number is not None and (number <= LOWEST_PRODUCT or number == _LOWEST_F16):
            biases.append(["constant", "f32", min(number, _ABSORBING)])
            fills |= {number} if number > _ABSORBING else set()
        else:
            return None
    if fills and (len(fills) > 1 or not all(map(_only_masks, biases))):
        return None
    return found[0]._replace(bias=["select", "f32", condition, *biases], fill=next(iter(fills), None))


def _only_masks(bias: Expression) -> bool:
    """Whether it is 0 or absorbing everywhere."""
    if bias[0] == "select":
        return all(map(_only_masks, bias[3:]))
    return bias[0] == "constant" and (bias[2] == 0 or bias[2] <= _ABSORBING)


def axes_of(expression: Expression) -> set[int]:
    """Which of batch, head, row and key it varies along."""
    axes = set()
    for part in parts(expression):
        if part[0] == "index":
            axes.add(part[1])
        elif part[0] == "load":
            axes |= {axis for axis, size in enumerate(part[1]["shape"]) if size != 1}
    return axes


def prefers_own_kernel(recipe: dict[str, Any]) -> bool:
    """Whether the dynamic kernels cannot take the score region, or only with a bias as large as the scores."""
    form = form_of(recipe["score"])
    if form is None or recipe["zeroes_nan_rows"]:
        return True
    return form.bias is not None and form.bias[0] != "load" and axes_of(form.bias) >= {1, 2, 3}
