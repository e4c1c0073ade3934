"""A score's derivatives as numbers, by the chain rule from its result back. The compiler has rules of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockgen.core.expr import READS, Expr
from rockgen.verify.reference import Values


def _shares(result: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """Of a maximum or a minimum. As in PyTorch, a tie is shared."""
    share = np.where(left == right, 0.5, result == left)
    return share, 1 - share


# An op's derivative by each of its operands, from its result and those.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("maximumf", "minimumf", "maxnumf", "minnumf"), _shares),
    **dict.fromkeys(("extf", "truncf"), lambda *_: (1,)),
    **dict.fromkeys(("ceil", "floor", "roundeven", "sitofp", "uitofp"), lambda *_: (0,)),
    "constant": lambda _: (),
    "addf": lambda *_: (1, 1),
    "subf": lambda *_: (1, -1),
    "negf": lambda *_: (-1,),
    "mulf": lambda _, left, right: (right, left),
    "divf": lambda result, _, right: (1 / right, -result / right),
    "powf": lambda result, base, power: (
        np.where(power == 0, 0, power * base ** (power - 1)),
        np.where(result == 0, 0, result * np.log(base)),
    ),
    "select": lambda _, condition, *__: (0, 1.0 * condition, 1.0 - condition),
    "absf": lambda _, value: (np.sign(value),),
    "exp": lambda result, _: (result,),
    "log": lambda _, value: (1 / value,),
    "sqrt": lambda result, _: (0.5 / result,),
    "rsqrt": lambda result, value: (-0.5 * result / value,),
    "tanh": lambda _, value: (np.cosh(value) ** -2,),
    "erf": lambda _, value: (2 / math.sqrt(math.pi) * np.exp(-value * value),),
    "sin": lambda _, value: (np.cos(value),),
    "cos": lambda _, value: (-np.sin(value),),
}


def _sizes(name: str, slopes: Sequence[Any], operand_sizes: Sequence[Any]) -> Sequence[Any]:
    """A slope that is near to zero may still have the error of an operand, such as a product whose terms cancel."""
    if name in ("tanh", "sin", "cos"):
        return [1 + operand_sizes[0]]
    if name == "divf":
        return [np.abs(slopes[0]), operand_sizes[0] * slopes[0] ** 2]
    return operand_sizes[::-1] if name == "mulf" else list(map(np.abs, slopes))


def derivatives(expression: Expr, values: Values) -> Values:
    """By the product and by each float that the expression reads, with the size that an error is relative to."""
    found: Values = {expression: (1.0, 1.0)}
    for node in reversed(dict.fromkeys(expression.nodes())):
        if node not in found or node.op in ("product", *READS):
            continue
        name, (outer, outer_size) = node.op.partition(".")[2], found.pop(node)
        inners = _RULES[name](values[node][0], *(values[arg][0] for arg in node.args))
        sizes = _sizes(name, inners, [values[arg][1] for arg in node.args])
        for arg, inner, inner_size in zip(node.args, inners, sizes, strict=True):
            if not arg.dtype.is_float or arg.op == "arith.constant":
                continue
            total, size = found.get(arg, (0, 0))
            # The side of a select that is not taken may be undefined.
            is_cut = (outer_size == 0) | (inner_size == 0)
            found[arg] = total + np.where(is_cut, 0, outer * inner), size + np.where(is_cut, 0, outer_size * inner_size)
    return found
