"""Elementwise ops, reductions and products."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod

from rockgen.core.dtypes import F32, F64, I1, I32, I64, DType
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.known_values import size_value
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, indices, rule, swapped
from rockgen.frontends.onnx.stored_tensors import element_type
from rockgen.frontends.tensor_ops import Value, checked_axis, elementwise, require_alike, require_floats
from rockgen.frontends.whole_numbers import convert, rounded, to_nearest

_FLOAT_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{
        name: partial(elementwise, name.lower())
        for name in ("Cos", "Erf", "Exp", "Log", "Reciprocal", "Sigmoid", "Sin", "Tanh")
    },
    "Ceil": partial(rounded, "ceil"),
    "Floor": partial(rounded, "floor"),
    "Round": to_nearest,
    "Sqrt": ops.square_root,
    "IsNaN": lambda value: elementwise("logical_not", elementwise("equal", value, value)),
}
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Abs": partial(elementwise, "abs"),
    "Neg": partial(elementwise, "negate"),
    "Relu": lambda value: elementwise("maximum", value, 0),
    "Sign": lambda value: elementwise(
        "select",
        elementwise("greater", value, 0),
        1,
        elementwise("select", elementwise("greater", 0, value), -1, value),
    ),
}
_ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    **{name: partial(elementwise, name.lower()) for name in ("Add", "Sub", "Mul", "Greater")},
    "Div": ops.divide,
    "GreaterOrEqual": partial(elementwise, "greater_equal"),
    "Less": lambda left, right: elementwise("greater", right, left),
    "LessOrEqual": lambda left, right: elementwise("greater_equal", right, left),
}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "sum", "ReduceProd": "product", "ReduceMax": "max", "ReduceMin": "min"}


def widened(value: Value) -> Value:
    """A float in at least f32."""
    return ops.cast(value, F32) if value.type.is_float and value.type != F64 else value


def _require_numbers(*values: Value) -> None:
    require_alike(*values)
    require(values[0].type != I1, "it takes no bools")


@rule(*_FLOAT_FUNCTIONS, *_FUNCTIONS)
def _unary(node: Node, value: Value) -> Value:
    _require_numbers(value)
    require(value.type.is_float or node.op in _FUNCTIONS, f"it takes floats, got {value.type}")
    return (_FLOAT_FUNCTIONS | _FUNCTIONS)[node.op](value)


@rule(*_ARITHMETIC)
def _binary(node: Node, left: Value, right: Value) -> Value:
    _require_numbers(left, right)
    return _ARITHMETIC[node.op](*node.broadcast(left, right))


@rule(*_VARIADIC)
def _variadic(node: Node, first: Value, *others: Value) -> Value:
    _require_numbers(first, *others)
    return reduce(partial(node.apply, _VARIADIC[node.op]), others, first)


@rule("And", "Or", "Xor", "Not", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def _logical(node: Node, first: Value, *others: Value) -> Value:
    name, is_bitwise = node.op.removeprefix("Bitwise").lower(), node.op.startswith("Bitwise")
    require(len(others) == (name != "not"), f"it takes {1 + (name != 'not')} inputs")
    require(not first.type.is_float and (is_bitwise or first.type == I1), f"it takes no {first.type}")
    return node.apply(f"{'logical' if first.type == I1 else 'bitwise'}_{name}", first, *others)


@rule("Equal")
def _equal(node: Node, left: Value, right: Value) -> Value:
    if left.type == I1:
        return elementwise("logical_not", node.apply("logical_xor", left, right))
    return node.apply("equal", left, right)


@rule("Where")
def _where(node: Node, condition: Value, chosen: Value, otherwise: Value) -> Value:
    require(condition.type == I1, f"the condition must be bool, got {condition.type}")
    return node.apply("select", condition, chosen, otherwise)


@rule("IsInf")
def _is_inf(node: Node, value: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    require_floats(value.type)
    ends = (-math.inf if detect_negative else math.nan), (math.inf if detect_positive else math.nan)
    return elementwise("logical_or", *(elementwise("equal", widened(value), end) for end in ends))


@rule("Mod")
def _mod(node: Node, left: Value, right: Value, *, fmod: int = 0) -> Value:
    _require_numbers(left, right)
    require(not left.type.is_float, "it is supported only for integers")
    left, right = node.broadcast(left, right)
    rest = elementwise("sub", left, elementwise("mul", ops.divide(left, right), right))
    if fmod or left.type.is_unsigned:
        return rest
    signs_differ = elementwise("logical_xor", *(elementwise("greater", 0, item) for item in (rest, right)))
    moved = elementwise("select", elementwise("equal", rest, 0), rest, elementwise("add", rest, right))
    return elementwise("select", signs_differ, moved, rest)


@rule("Pow")
def _pow(node: Node, base: Value, exponent: Value) -> Value:
    _require_numbers(base)
    base, exponent = node.broadcast(base, exponent)
    known = node.known.of(exponent)
    if known is not None and known.size == 1 and known.item() in (1, 2, 3, 4):
        return reduce(partial(elementwise, "mul"), [base] * int(known.item()))
    dtype = widened(base).type if base.type.is_float else F64
    power = elementwise("pow", ops.cast(base, dtype), ops.cast(exponent, dtype))
    return convert(power, base.type)


@rule("Clip")
def _clip(node: Node, value: Value, min: Value | None = None, max: Value | None = None) -> Value:
    _require_numbers(value)
    for name, end in (("maximum", min), ("minimum", max)):
        value = elementwise(name, value, ops.cast(node.single(end, "a limit"), value.type)) if end else value
    return value


def _converted(value: Value, dtype: DType, saturate: int) -> Value:
    if dtype.is_float and dtype.size == 1 and value.type != dtype:
        value = ops.cast(value, F32)
        value = ops.clip(value, float(dtype.limits.min), float(dtype.limits.max)) if saturate else value
    return convert(value, dtype)


@rule("Cast")
def _cast(node: Node, value: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(value, element_type(to), saturate)


@rule("CastLike")
def _cast_like(node: Node, value: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(value, like.type, saturate)


@rule("Gelu", CONTRIB + "Gelu", CONTRIB + "BiasGelu", CONTRIB + "FastGelu")
def _gelu(node: Node, value: Value, bias: Value | None = None, *, approximate: str = "none") -> Value:
    require_floats(value.type)
    require(approximate in ("none", "tanh"), f"the approximation {approximate} is not supported")
    x = widened(node.apply("add", value, bias) if bias else value)
    if approximate == "tanh" or node.op.endswith("FastGelu"):
        cubic = elementwise("mul", x, elementwise("add", elementwise("mul", elementwise("mul", x, x), 0.044715), 1))
        step = elementwise("tanh", elementwise("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = elementwise("erf", elementwise("mul", x, math.sqrt(0.5)))
    return ops.cast(elementwise("mul", elementwise("mul", x, 0.5), elementwise("add", step, 1)), value.type)


@rule(CONTRIB + "QuickGelu")
def _quick_gelu(node: Node, value: Value, *, alpha: float = 1.702) -> Value:
    require_floats(value.type)
    return elementwise("mul", value, elementwise("sigmoid", elementwise("mul", value, alpha)))


def reduced(name: str, value: Value, axes: Sequence[int]) -> Value:
    return reduce(partial(ops.reduce_axis, name), sorted(axes, reverse=True), value)


def mean(value: Value, axes: Sequence[int]) -> Value:
    count = size_value(prod(value.shape[axis] for axis in axes), value.type)
    return ops.divide(reduced("sum", value, axes), count)


@rule(*_REDUCTIONS)
def _reduce(
    node: Node, data: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    along = node.axes(axes, data.rank) if axes else []
    along = along or ([] if noop_with_empty_axes else list(range(data.rank)))
    wide = ops.cast(data, I32) if data.type == I1 else widened(data)
    result = mean(wide, along) if node.op == "ReduceMean" else reduced(_REDUCTIONS[node.op], wide, along)
    shape = [size for axis, size in enumerate(result.shape) if keepdims or axis not in along]
    return ops.reshape(ops.cast(result, data.type), shape)


@rule("ArgMax", "ArgMin")
def _arg_extreme(node: Node, data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    _require_numbers(data)
    axis = checked_axis(axis, data.rank)
    data = ops.cast(data, I64) if data.type.is_unsigned else data
    if node.op == "ArgMin":
        data = elementwise("negate" if data.type.is_float else "bitwise_not", data)
    found = ops.cast(ops.argmax(ops.reverse(data, axis) if select_last_index else data, axis), I64)
    found = elementwise("sub", size_value(data.shape[axis] - 1), found) if select_last_index else found
    return ops.reshape(found, [*found.shape[:axis], 1, *found.shape[axis:]]) if keepdims else found


@rule("CumSum")
def _cumulative_sum(node: Node, data: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """TOSA has no scan, so each element is a masked sum over the axis."""
    _require_numbers(data)
    (at,) = node.axes(node.single(axis, "the axis"), data.rank)
    terms = ops.reshape(widened(data), [*data.shape[:at], 1, *data.shape[at:]])
    sides = [indices(data.shape[at], number, terms.rank) for number in (at, at + 1)]
    counts = elementwise("greater" if exclusive else "greater_equal", *sides[:: -1 if reverse else 1])
    return ops.cast(
        ops.reshape(ops.reduce_axis("sum", elementwise("select", counts, terms, 0), at + 1), data.shape), data.type
    )


@rule("Softmax", "LogSoftmax")
def _softmax(node: Node, data: Value, *, axis: int | None = None) -> Value:
    require_floats(data.type)
    is_old = node.opset < 13  # It then takes all the axes from `axis` on as one.
    axis = checked_axis((1 if is_old else -1) if axis is None else axis, data.rank)
    rows = ops.reshape(data, [*data.shape[:axis], prod(data.shape[axis:])]) if is_old else data
    if node.op == "Softmax":
        return ops.reshape(ops.cast(ops.softmax(widened(rows), axis), data.type), data.shape)
    shifted = elementwise("sub", widened(rows), ops.reduce_axis("max", widened(rows), axis))
    logs = elementwise("sub", shifted, elementwise("log", ops.reduce_axis("sum", elementwise("exp", shifted), axis)))
    return ops.reshape(ops.cast(logs, data.type), data.shape)


@rule("MatMul")
def _matmul(node: Node, left: Value, right: Value) -> Value:
    require_floats(left.type)
    if (guard := _zeroed_rows(node, left)) and right.rank > 1:
        return elementwise("select", guard, 0, node.matmul(left.operands[2], right))
    return node.matmul(left, right)


def _zeroed_rows(node: Node, weights: Value) -> Value | None:
    """The condition by which Attention's function body sets to 0 the rows that its mask leaves empty.

    The matcher knows only guards that follow from the scores, so this one is applied after the product.
    """
    if weights.op != "tosa.select" or weights.rank < 2:
        return None
    condition, filler, kept = weights.operands
    zeros = node.known.of(filler)
    if condition.shape[-1] != 1 or kept.shape != weights.shape or zeros is None or zeros.any():
        return None
    return None if any(own.op == "tosa.matmul" for own in ops.postorder([condition])) else condition


@rule("Gemm", CONTRIB + "FusedMatMul")
def gemm(
    node: Node,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    require_floats(left.type)
    product = node.matmul(
        _matrices(left, transA, transBatchA), _matrices(right, transB, transBatchB), widened(left).type
    )
    product = elementwise("mul", product, alpha) if alpha != 1 else product
    if bias and beta:
        added = ops.cast(node.fitted(bias, "the bias", product.shape), product.type)
        product = elementwise("add", product, elementwise("mul", added, beta) if beta != 1 else added)
    return ops.cast(product, left.type)


def _matrices(value: Value, is_transposed: int, has_rows_first: int) -> Value:
    if has_rows_first and value.rank > 2:
        value = ops.transpose(value, [*range(1, value.rank - 1), 0, value.rank - 1])
    return swapped(value) if is_transposed and value.rank > 1 else value


@rule("Einsum")
def _einsum(node: Node, left: Value, right: Value, *, equation: str) -> Value:
    """Of two operands, as one product."""
    require_floats(left.type)
    first, second, result = _terms(equation, left.rank, right.rank)
    left, right = ops.with_rank(left, len(first)), ops.with_rank(right, len(second))
    shared = [name for name in result if name in first and name in second]
    rows, columns = ([name for name in result if name not in other] for other in (second, first))
    summed, count = [name for name in first if name not in result], len(shared)
    left = ops.transpose(left, [first.index(name) for name in (*shared, *rows, *summed)])
    right = ops.transpose(right, [second.index(name) for name in (*shared, *summed, *columns)])
    row_sizes, depth = left.shape[count : count + len(rows)], left.shape[count + len(rows) :]
    right = node.shaped(right, "the second operand", [*[None] * count, *depth, *[None] * len(columns)])
    column_sizes = right.shape[count + len(summed) :]
    product = node.matmul(
        ops.reshape(left, [*left.shape[:count], prod(row_sizes), prod(depth)]),
        ops.reshape(right, [*right.shape[:count], prod(depth), prod(column_sizes)]),
    )
    product = ops.reshape(product, [*product.shape[:count], *row_sizes, *column_sizes])
    return ops.transpose(product, [[*shared, *rows, *columns].index(name) for name in result])


def _terms(equation: str, *ranks: int) -> list[str]:
    """The indices of the operands and the result, with digits for those of an ellipsis."""
    terms = re.split(",|->", equation.replace(" ", ""))
    is_taken = (
        len(terms) == 3 and "->" in equation and all(re.fullmatch(r"[a-zA-Z]*(\.{3}[a-zA-Z]*)?", own) for own in terms)
    )
    require(is_taken, f"the equation {equation} is not supported; it must have two operands and a result")
    extra = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=False)]
    is_fit = all(count == 0 or (count > 0 and "..." in term) for count, term in zip(extra, terms, strict=False))
    require(is_fit, f"the equation {equation} does not fit its operands")
    first, second, result = terms = [term.replace("...", "0123456789+-"[: max(extra)]) for term in terms]
    require(all(len(set(term)) == len(term) for term in terms), "a repeated index is not supported")
    require({*first} ^ {*second} <= {*result} <= {*first, *second}, "each index must occur in two terms or more")
    return terms
