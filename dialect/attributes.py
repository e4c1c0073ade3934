"""Python values and layouts as attributes, and the error for an attribute or an op that breaks a rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch_mlir import ir

from rockgen.core.extents import Extent, Symbolic, plain, symbols_in
from rockgen.core.views import Layout, Mode


class InvalidOp(Exception):
    """An op breaks one of its rules."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidOp(message)


def to_attribute(value: object) -> ir.Attribute:
    """The attribute for a plain Python value."""
    match value:
        case ir.Attribute():
            return value
        case ir.Type():
            return ir.TypeAttr.get(value)
        case Symbolic():
            return to_attribute(plain(value))
        case True:
            return ir.UnitAttr.get()
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(32 if -(2**31) <= value < 2**31 else 64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case Mapping():
            return ir.DictAttr.get({name: to_attribute(item) for name, item in value.items() if _is_set(item)})
        case Sequence():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
    raise TypeError(f"no attribute for {value!r}")


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def set_attributes(op: ir.OpView, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        if _is_set(value):
            op.attributes[name] = to_attribute(value)


def layout_attributes(layout: Layout) -> dict[str, ir.Attribute]:
    def per_axis(field: str) -> ir.Attribute:
        axes = [[getattr(mode, field) for mode in axis] for axis in layout.axes]
        return to_attribute([axis if symbols_in(*axis) else ir.DenseI64ArrayAttr.get(axis) for axis in axes])

    attributes = {"sizes": per_axis("size"), "strides": per_axis("stride")}
    if isinstance(layout.offset, Symbolic):
        attributes["offset"] = to_attribute(layout.offset)
    elif layout.offset:
        attributes["offset"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), layout.offset)
    return attributes


def read_layout(attributes: ir.OpAttributeMap, extent_of: Callable[[ir.Attribute], Extent]) -> Layout:
    def per_axis(name: str) -> list[list[Extent]]:
        arrays = list(attributes[name])
        require(
            all(isinstance(array, ir.DenseI64ArrayAttr | ir.ArrayAttr) and len(array) for array in arrays),
            f"{name} must hold one non-empty array<i64> per axis, or a list of expressions",
        )
        return [list(map(extent_of, array) if isinstance(array, ir.ArrayAttr) else array) for array in arrays]

    sizes, strides = per_axis("sizes"), per_axis("strides")
    require(list(map(len, sizes)) == list(map(len, strides)), "sizes and strides must have the same structure")
    axes = tuple(tuple(map(Mode, *pair)) for pair in zip(sizes, strides, strict=True))
    return Layout(axes, extent_of(attributes["offset"]) if "offset" in attributes else 0)


def dense_elements(array: np.ndarray, type_: ir.Type) -> ir.Attribute:
    """A NumPy array as a constant of this tensor type. The bindings take bf16 and fp8 only as bits."""
    bits = array if array.dtype == bool else array.view(f"u{array.itemsize}")
    return ir.DenseElementsAttr.get(bits, type=None if array.dtype == bool else type_)
