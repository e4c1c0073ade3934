"""The TOSA for each ATen op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockgen.core.dtypes import F32, F64, I1, I32, I64
from rockgen.frontends import tensor_ops as tosa
from rockgen.frontends.tensor_ops import Value, elementwise
from rockgen.torch.capture.aten_op import (
    AtenOp,
    kernel_dtype,
    need,
    settled,
    truncated,
    wide_dtype,
)
from rockgen.torch.capture.graph_nodes import (
    is_tensor,
    name_of,
    value_of,
)

_RESHAPES = "view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach clone"
TRANSCENDENTAL = ("exp", "log", "tanh", "sin", "cos", "erf", "rsqrt", "sigmoid", "reciprocal")


# Views


def _swap(op: AtenOp) -> Value:
    order = list(range(op.input.rank))
    if len(order) > 1:
        first, second = op.given.get("dim0", 0), op.given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return tosa.transpose(op.input, order)


def _scatter(op: AtenOp) -> Value:
    whole, part, axis = op.input, op["src"], op.axis()
    if op.name == "select_scatter":
        part = tosa.reshape(part, [*whole.shape[:axis], 1, *whole.shape[axis + 1 :]])
    need(op.given.get("step", 1) == 1)
    start = op.start("index" if op.name == "select_scatter" else "start")
    end = start + part.shape[axis]
    if not (tosa.is_static(start) and tosa.is_static(whole.shape[axis] - end)):
        need(_is_uniform(op.given["src"]))
        places = tosa.reshape(tosa.iota(whole.shape[axis]), [whole.shape[axis], *[1] * (whole.rank - 1 - axis)])
        inside = elementwise("greater_equal", places, _number(start)), elementwise("greater", _number(end), places)
        return elementwise("select", elementwise("logical_and", *inside), tosa.narrow(part, axis, 0, 1), whole)
    before, after = tosa.narrow(whole, axis, 0, start), tosa.narrow(whole, axis, end, whole.shape[axis] - end)
    return tosa.concat([before, part, after], axis)


def _is_uniform(node: Node) -> bool:
    if name_of(node) == "copy":
        return value_of(node.args[1]).dim() == 0
    return name_of(node).removeprefix("new_").removesuffix("_like") in ("fill", "full", "ones", "zeros")


def _cat(op: AtenOp) -> Value:
    parts = [item for item in op.given["tensors"] if not statically_known_true(value_of(item).numel() == 0)]
    return tosa.concat([op.translation.operand(item, op.dtype) for item in parts], op.given["dim"] % len(op.shape))


def _pad(op: AtenOp) -> Value:
    value, pads = op.input, list(map(settled, op.given["pad"]))
    need(all(isinstance(pad, int) and pad >= 0 for pad in pads))
    for axis, sides in zip(reversed(range(value.rank)), zip(pads[::2], pads[1::2], strict=True), strict=False):
        before, after = (tosa.expand(op["value"], [*value.shape[:axis], n, *value.shape[axis + 1 :]]) for n in sides)
        value = tosa.concat([before, value, after], axis)
    return value


# Gathers


def _position(op: AtenOp, index: Node) -> Value:
    need(value_of(index).dtype in (torch.int32, torch.int64))
    return op.translation.operand(index, I64)


def _selected(value: Value, axis: int, index: Value) -> Value:
    return _gathered(value, [axis], [index], axis)


def _gathered(value: Value, axes: Sequence[int], indices: Sequence[Value], place: int) -> Value:
    """The axes of the broadcast indices come after `place` of the others."""
    others = [axis for axis in range(value.rank) if axis not in axes]
    flat = indices[0]
    for axis, index in zip(axes[1:], indices[1:], strict=True):
        flat = elementwise("add", elementwise("mul", flat, _number(value.shape[axis])), index)
    shape = [math.prod(value.shape[axis] for axis in axes), *(value.shape[axis] for axis in others)]
    found = tosa.gather(tosa.reshape(tosa.transpose(value, [*axes, *others]), shape), flat)
    rest = list(range(flat.rank, found.rank))
    return tosa.transpose(found, [*rest[:place], *range(flat.rank), *rest[place:]])


def _number(extent: Any) -> Value:
    return tosa.constant(int(extent), I64) if tosa.is_static(extent) else tosa.reshape(tosa.size(extent), [])


def _index(op: AtenOp) -> Value:
    axes, indices = [axis for axis, index in enumerate(op.given["indices"]) if index is not None], []
    for axis in axes:
        index = _position(op, op.given["indices"][axis])
        from_end = elementwise("add", index, _number(op.input.shape[axis]))
        indices.append(elementwise("select", elementwise("greater", 0, index), from_end, index))
    return _gathered(op.input, axes, indices, axes[0] if axes[-1] - axes[0] < len(axes) else 0)


def _gather(op: AtenOp) -> Value:
    index, axes = _position(op, op.given["index"]), range(op.input.rank)
    ranges = [tosa.reshape(tosa.iota(op.shape[axis]), [op.shape[axis], *[1] * (len(axes) - 1 - axis)]) for axis in axes]
    ranges[op.axis()] = index
    return _gathered(op.input, axes, ranges, 0)


# Factories


def _arange(op: AtenOp) -> Value:
    start, step = op.given.get("start", 0), op.given.get("step", 1)
    need(not any(isinstance(value_of(item), float | torch.SymFloat) for item in (start, step)))
    value = tosa.iota(op.shape[0])
    for name, given, neutral in (("mul", step, 1), ("add", start, 0)):
        if not (isinstance(given, int) and given == neutral):
            value = elementwise(name, value, op.translation.operand(given, I64))
    return value


def _diagonals(rows: Any, columns: Any) -> tuple[Value, Value]:
    return tosa.reshape(tosa.iota(rows), [rows, 1]), tosa.iota(columns)


def _triangle(op: AtenOp) -> Value:
    rows, columns = _diagonals(*op.shape[-2:])
    if not (isinstance(op.given["diagonal"], int) and op.given["diagonal"] == 0):
        rows = elementwise("add", rows, op.translation.operand(op.given["diagonal"], I64))
    keeps = elementwise("greater_equal", *((rows, columns) if op.name == "tril" else (columns, rows)))
    return elementwise("select", keeps, op.input, 0)


# Elementwise ops


def _add(op: AtenOp) -> Value:
    left, right = (op.widened(op.translation.added(op.given[name], op.dtype)) for name in ("self", "other"))
    left, right = (right, left) if op.name == "rsub" else (left, right)
    if op.number("alpha") != 1:
        right = elementwise("mul", right, op.widened(op["alpha"]))
    return elementwise("logical_or" if op.dtype == I1 else "add" if op.name == "add" else "sub", left, right)


def _mul(op: AtenOp) -> Value:
    has_number = any(not is_tensor(item) or value_of(item).dim() == 0 for item in op.node.args)
    dtype = wide_dtype(op) if has_number else op.dtype
    factors = (op.widened(op.translation.added(op.given[name], dtype)) for name in ("self", "other"))
    return elementwise("logical_and" if dtype == I1 else "mul", *factors)


def _div(op: AtenOp) -> Value:
    mode = "floor" if op.name == "floor_divide" else op.given.get("rounding_mode")
    if mode is not None:
        return _quotient(op, floors=mode == "floor")
    divisor, dtype = settled(op.given["other"]), wide_dtype(op)
    if isinstance(divisor, int | float) and divisor:
        return elementwise("mul", op.at(0, dtype), 1 / divisor)
    return elementwise("mul", op.at(0, dtype), elementwise("reciprocal", op.at(1, dtype)))


def _quotient(op: AtenOp, *, floors: bool) -> Value:
    divisor = settled(op.given["other"])
    need(op.dtype in (I32, I64) and isinstance(divisor, int | torch.SymInt) and statically_known_true(divisor > 0))
    left, right = op.at(0), op.at(1)
    towards_zero = elementwise("intdiv", left, right)
    below = elementwise("sub", elementwise("intdiv", elementwise("add", left, 1), right), 1)
    return elementwise("select", elementwise("greater", 0, left), below, towards_zero) if floors else towards_zero


def _remainder(op: AtenOp) -> Value:
    return elementwise("sub", op.at(0), elementwise("mul", _quotient(op, floors=op.name == "remainder"), op.at(1)))


def _pow(op: AtenOp) -> Value:
    exponent = settled(op.given["exponent"])
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return reduce(partial(elementwise, "mul"), [op.widened(op.at(0))] * int(exponent))
    need(op.dtype.is_float)
    return elementwise("pow", op.at(0), op.at(1))


def _compare(op: AtenOp) -> Value:
    known = [settled(item) for item in op.node.args[:2]]
    stand_ins = [{torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(item), item) for item in known]
    dtype = kernel_dtype(torch.result_type(*stand_ins))
    left, right = (tosa.cast(op.at(position, dtype), I32 if dtype == I1 else dtype) for position in (0, 1))
    left, right = (right, left) if op.name in ("lt", "le") else (left, right)
    found = elementwise({"t": "greater", "q": "equal"}.get(op.name[1], "greater_equal"), left, right)
    return elementwise("logical_not", elementwise("equal", left, right)) if op.name == "ne" else found


def _logical(op: AtenOp) -> Value:
    name = op.name.strip("_").rpartition("_")[2]
    dtype = I1 if op.name.startswith("logical") else op.dtype
    operands = [op.at(position, dtype) for position in range(1 if name == "not" else 2)]
    return elementwise(f"{'logical' if dtype == I1 else 'bitwise'}_{name}", *operands)


def _extreme(name: str, left: Value, right: Value | float) -> Value:
    return elementwise(
        {"maximum": "logical_or", "minimum": "logical_and"}[name] if left.dtype == I1 else name, left, right
    )


def _clamp(op: AtenOp) -> Value:
    value = op.at(0)
    for name, limit in (("maximum", "min"), ("minimum", "max"), ("maximum", "min_val"), ("minimum", "max_val")):
        if (given := op.given.get(limit)) is None:
            continue
        # A maximum with 0 would have relu's derivative, where a clamped score of 0 keeps its gradient.
        if limit == "min" and type(given) in (int, float) and given == 0 and op.node in op.translation.core:
            value = elementwise("select", elementwise("greater", op[limit], value), op[limit], value)
        else:
            value = _extreme(name, value, op[limit])
    return value


def _is_nan(value: Value) -> Value:
    return elementwise("logical_not", elementwise("equal", value, value))


def _nan_to_num(op: AtenOp) -> Value:
    need(op.dtype.is_float)
    value, most = op.input, torch.finfo(getattr(torch, op.dtype.array_name)).max
    found = elementwise("select", _is_nan(value), op.number("nan") or 0, value)
    for name, sign in (("posinf", 1), ("neginf", -1)):
        limit = sign * most if op.given[name] is None else op.number(name)
        found = elementwise("select", elementwise("equal", value, sign * math.inf), limit, found)
    return found


def _float_test(test: Callable[[Value], Value]) -> Callable[[AtenOp], Value]:
    return lambda op: test(op.input) if op.input.type.is_float else tosa.constant(False, I1)


def _rounded(op: AtenOp) -> Value:
    if not op.dtype.is_float:
        return op.input
    return truncated(op.input) if op.name == "trunc" else elementwise(op.name, op.input)


def _sign(op: AtenOp) -> Value:
    signs = elementwise("greater", op.input, 0), elementwise("greater", 0, op.input)
    need(op.dtype != I1)
    return elementwise("sub", *(tosa.cast(sign, op.dtype) for sign in signs))


def _elu(op: AtenOp) -> Value:
    need(all(op.number(name) == 1 for name in ("alpha", "scale", "input_scale")))
    below = elementwise("sub", elementwise("exp", op.input), 1)
    return elementwise("select", elementwise("greater", op.input, 0), op.input, below)


def _leaky_relu(op: AtenOp) -> Value:
    below = _scaled(op.input, op.number("negative_slope"))
    return elementwise("select", elementwise("greater", op.input, 0), op.input, below)


def _softplus(op: AtenOp) -> Value:
    beta = op.number("beta")
    need(beta)
    scaled = elementwise("mul", op.at(0, F32), beta)
    smooth = _scaled(elementwise("log", elementwise("add", elementwise("exp", scaled), 1)), 1 / beta)
    return elementwise("select", elementwise("greater", scaled, op.number("threshold")), op.at(0, F32), smooth)


# Reductions and products


def _axes(op: AtenOp) -> list[int]:
    given, rank = op.given.get("dim"), op.input.rank
    need(rank)
    return sorted(axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank)))


def _reduction(name: str, op: AtenOp) -> Value:
    if "other" in op.given:
        return _extreme(f"{name}imum", op.at(0), op.at(1))
    name = {"max": "any", "min": "all"}.get(name, name) if op.dtype == I1 else name
    return tosa.reshape(reduce(partial(tosa.reduce_axis, name), _axes(op), op.at(0)), op.shape)


def unrolled(op: AtenOp, axis: int) -> Value:
    """A short reduction as elementwise ops. Floats would be added in another order or width than PyTorch's."""
    whole = op.at(0)
    need(op.name != "sum" or not op.dtype.is_float or whole.shape[axis] <= 2)
    step = partial(_extreme, "minimum" if op.name in ("min", "amin", "all") else "maximum")
    parts = [tosa.narrow(whole, axis, at, 1) for at in range(whole.shape[axis])]
    is_sum = op.name == "sum" and op.dtype != I1
    return tosa.reshape(reduce(partial(elementwise, "add") if is_sum else step, parts), op.shape)


def _running_sum(op: AtenOp) -> Value:
    """As the sum over a triangle, in which the matcher sees a causal linear attention."""
    value, axis = op.at(0), op.axis()
    before, length, after = value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
    keeps = tosa.reshape(elementwise("greater_equal", *_diagonals(length, length)), [length, length, *[1] * len(after)])
    terms = elementwise("select", keeps, tosa.reshape(value, [*before, 1, length, *after]), 0)
    return tosa.reshape(tosa.reduce_axis("sum", terms, axis + 1), op.shape)


def _exponentials(scores: Value, axis: int) -> tuple[Value, Value, Value]:
    """The row's maximum, the exponentials against it, and their sum."""
    row_max = tosa.reduce_axis("max", scores, axis)
    weights = elementwise("exp", elementwise("sub", scores, row_max))
    return row_max, weights, tosa.reduce_axis("sum", weights, axis)


def _softmax(scores: Value, axis: int) -> Value:
    """A kernel gives 0 for a row with no key, so this stands for _safe_softmax too."""
    _, weights, total = _exponentials(scores, axis)
    return elementwise("mul", weights, elementwise("reciprocal", total))


def _lse(op: AtenOp) -> Value:
    need(len(axes := _axes(op)) == 1)
    row_max, _, total = _exponentials(op.at(0), axes[0])
    return elementwise("add", elementwise("log", total), row_max)


def _scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else tosa.cast(elementwise("mul", tosa.cast(value, F32), factor), value.type)


def _product(op: AtenOp) -> Value:
    need(op.dtype.is_float and op.dtype != F64)
    if op.name != "baddbmm":
        return tosa.matmul(op.at(0), op.at(1))
    product = _scaled(tosa.matmul(op["batch1"], op["batch2"]), op.number("alpha"))
    if not (beta := op.number("beta")):
        return product
    return elementwise("add", product, _scaled(op.translation.added(op.given["self"], op.dtype), beta))


def _repeated_heads(value: Value, heads: Any) -> Value:
    *batch, own, length, head_dim = value.shape
    repeated = tosa.expand(tosa.reshape(value, [*batch, own, 1, length, head_dim]), [*batch, own, heads // own, 1, 1])
    return tosa.reshape(repeated, [*batch, heads, length, head_dim])


def _sdpa(op: AtenOp) -> Value:
    q, k, v = op["query"], op["key"], op["value"]
    if op.given["enable_gqa"]:
        k, v = _repeated_heads(k, q.shape[-3]), _repeated_heads(v, q.shape[-3])
    scale = op.number("scale")
    scores = tosa.cast(tosa.matmul(q, tosa.transpose(k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])), F32)
    scores = elementwise("mul", scores, int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if op.given["attn_mask"] is not None:
        is_boolean = value_of(op.given["attn_mask"]).dtype == torch.bool
        mask = op.translation.added(op.given["attn_mask"], I1 if is_boolean else F32)
        scores = elementwise("select", mask, scores, -math.inf) if is_boolean else elementwise("add", scores, mask)
    if op.given["is_causal"]:
        scores = elementwise("select", elementwise("greater_equal", *_diagonals(*scores.shape[-2:])), scores, -math.inf)
    return tosa.matmul(tosa.cast(_softmax(scores, scores.rank - 1), op.dtype), v)


# Each result is then converted to the node's type, and broadcast to its shape.
_GROUPS: dict[str, Callable[[AtenOp], Value]] = {
    _RESHAPES: lambda op: tosa.reshape(op.input, op.shape),
    "expand _to_copy": lambda op: op.input,
    "native_dropout": lambda op: op.input,  # The planner gives its rate to the call.
    "copy": lambda op: op["src"],
    "repeat": lambda op: tosa.tile(op.input, list(map(op.extent, op.given["repeats"]))),
    "permute": lambda op: tosa.transpose(op.input, [axis % op.input.rank for axis in op.given["dims"]]),
    "transpose t": _swap,
    "flip": lambda op: reduce(tosa.reverse, [axis % op.input.rank for axis in op.given["dims"]], op.input),
    "slice": lambda op: tosa.narrow(op.input, op.axis(), op.start("start"), op.shape[op.axis()], op.number("step")),
    "select": lambda op: tosa.reshape(tosa.narrow(op.input, op.axis(), op.start("index"), 1), op.shape),
    "slice_scatter select_scatter": _scatter,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "index _unsafe_index": _index,
    "index_select": lambda op: tosa.reshape(_selected(op.input, op.axis(), _position(op, op.given["index"])), op.shape),
    "embedding": lambda op: _selected(op.input, 0, _position(op, op.given["indices"])),
    "gather": _gather,
    "arange": _arange,
    "ones ones_like new_ones": lambda op: tosa.constant(1, op.dtype),
    "zeros zeros_like new_zeros": lambda op: tosa.constant(0, op.dtype),
    "full full_like new_full": lambda op: op["fill_value"],
    "fill": lambda op: op["value"],
    "scalar_tensor": lambda op: op.at(0),
    "eye": lambda op: elementwise("equal", *_diagonals(*op.shape)),
    "tril triu": _triangle,
    "add sub rsub": _add,
    "mul": _mul,
    "div floor_divide": _div,
    "remainder fmod": _remainder,
    "pow": _pow,
    " ".join(TRANSCENDENTAL) + " abs": lambda op: elementwise(op.name, op.at(0)),
    "neg": lambda op: elementwise("negate", op.input),
    "sign": _sign,
    "sqrt": lambda op: elementwise("reciprocal", elementwise("rsqrt", op.at(0))),
    "exp2": lambda op: elementwise("pow", 2, op.at(0)),
    "log2": lambda op: _scaled(elementwise("log", op.at(0)), 1 / math.log(2)),
    "log1p": lambda op: elementwise("log", elementwise("add", op.at(0), 1)),
    "floor ceil trunc": _rounded,
    "eq ne lt le gt ge": _compare,
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not": _logical,
    "maximum minimum": lambda op: _extreme(op.name, op.at(0), op.at(1)),
    "clamp clamp_min clamp_max hardtanh": _clamp,
    "relu": lambda op: _extreme("maximum", op.input, 0),
    "silu": lambda op: elementwise("mul", op.input, elementwise("sigmoid", op.input)),
    "elu": _elu,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "where": lambda op: elementwise("select", op.at(0, I1), op.at(1), op.at(2)),
    "masked_fill": lambda op: elementwise("select", op.at(1, I1), op["value"], op.input),
    "nan_to_num": _nan_to_num,
    "isnan": _float_test(_is_nan),
    "isinf": _float_test(lambda value: elementwise("equal", elementwise("abs", value), math.inf)),
    "isneginf": _float_test(lambda value: elementwise("equal", value, -math.inf)),
    "isposinf": _float_test(lambda value: elementwise("equal", value, math.inf)),
    "max amax": partial(_reduction, "max"),
    "min amin": partial(_reduction, "min"),
    "sum": partial(_reduction, "sum"),
    "cumsum": _running_sum,
    "any": partial(_reduction, "any"),
    "all": partial(_reduction, "all"),
    "_softmax _safe_softmax": lambda op: _softmax(op.at(0), op.axis()),
    "_log_softmax": lambda op: elementwise("sub", op.at(0), _lse(op)),
    "logsumexp": lambda op: tosa.reshape(_lse(op), op.shape),
    "mm bmm baddbmm": _product,
    "scaled_dot_product_attention": _sdpa,
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
