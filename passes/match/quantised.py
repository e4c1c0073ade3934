"""TOSA's elementwise ops on quantised integers, which no score holds: those with shifts, zero points and tables."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import partial

from rockgen.passes.match.arithmetic import limits
from rockgen.passes.match.graph_ops import Element, broadcast_position
from rockgen.passes.match.index import Index, unflatten
from rockgen.passes.match.nodes import Node, const
from rockgen.passes.match.simplify import apply, select
from rockgen.passes.match.tensors import Tensor

_OPS = ("tosa.mul", "tosa.negate", "tosa.arithmetic_right_shift", "tosa.table", "tosa.rescale")
At = Callable[[Tensor, Sequence[Index | Node]], Generator[Element, Node, Node]]


def is_quantised(tensor: Tensor) -> bool:
    if tensor.producer not in _OPS or tensor.dtype.is_float or not tensor.inputs():
        return False
    return tensor.producer != "tosa.rescale" or "INEXACT" not in str(tensor.op.attributes["rounding_mode"])


def quantised_element(tensor: Tensor, position: Index, at: At) -> Generator[Element, Node, Node | None]:
    """All of it is computed in 64 bits."""
    if not is_quantised(tensor):
        return None
    inputs, name = tensor.inputs() or [], tensor.producer.removeprefix("tosa.")
    args = []
    for operand in inputs[: 1 if name == "table" else None]:
        is_per_channel = name == "rescale" and len(operand.shape) < len(tensor.shape) and operand.size != 1
        own = unflatten(position, tensor.shape)[-1] if is_per_channel else broadcast_position(operand, tensor, position)
        args.append(_wide("cast", (yield operand, own)))
    match name:
        case "mul":
            result = _shifted(_wide("mul", *args[:2]), args[2])
        case "negate":
            result = _saturated(_wide("add", _wide("sub", args[1], args[0]), args[2]), limits(tensor.type))
        case "arithmetic_right_shift":
            result = _shifted(*args)
        case "rescale":
            result = _rescaled(tensor, inputs, *args)
        case _ if inputs[0].type == "i8":
            result = yield from at(inputs[1], [_wide("add", args[0], 128)])
        case _:  # The upper 9 bits choose two entries, and the others a place between them.
            place = _wide("arithmetic_right_shift", _wide("add", args[0], 32768), 7)
            low = _wide("cast", (yield from at(inputs[1], [place])))
            high = _wide("cast", (yield from at(inputs[1], [_wide("add", place, 1)])))
            slope = _wide("mul", _wide("sub", high, low), _wide("and", args[0], 127))
            result = _wide("add", _wide("mul", low, 128), slope)
    return apply("cast", tensor.type, result)


def _wide(op: str, *args: Node | int) -> Node:
    return apply(op, "i64", *(arg if isinstance(arg, Node) else const(arg, "i64") for arg in args))


def _shifted(value: Node, shift: Node) -> Node:
    """Rounds a half up."""
    half = _wide("logical_right_shift", _wide("logical_left_shift", 1, shift), 1)
    return _wide("arithmetic_right_shift", _wide("add", value, half), shift)


def _saturated(value: Node, span: tuple[int, int]) -> Node:
    return _wide("minimum", _wide("maximum", value, span[0]), span[1])


def _rescaled(tensor: Tensor, inputs: list[Tensor], *args: Node) -> Node:
    value, multiplier, shift, input_zero, output_zero = args
    attributes, (low, high) = tensor.op.attributes, limits(tensor.type)
    if attributes["input_unsigned"].value:
        value, input_zero = (_wide("and", node, 2 ** inputs[0].dtype.bits - 1) for node in (value, input_zero))
    if attributes["output_unsigned"].value:
        output_zero, low, high = _wide("and", output_zero, high - low), 0, high - low
    value = _wide("sub", value, input_zero)
    scaled = _wide("mul", value, multiplier)
    if "DOUBLE" in str(attributes["rounding_mode"]):
        is_above = partial(apply, "greater", "i1")
        away = select(is_above(value, const(-1, "i64")), const(2**30, "i64"), const(-(2**30), "i64"))
        scaled = _wide("add", scaled, select(is_above(shift, const(31, "i64")), away, const(0, "i64")))
    return _saturated(_wide("add", _shifted(scaled, shift), output_zero), (low, high))
