"""The rules of the ops around an attention: views, bounds, merges and launches."""

from __future__ import annotations

from math import inf, prod
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import highest
from rockgen.core.views import Layout
from rockgen.dialect import signature
from rockgen.dialect.checks import (
    check_attributes,
    check_broadcast,
    check_scalar_region,
    check_segments,
    element_name,
    shape_of,
)
from rockgen.dialect.errors import require
from rockgen.dialect.verify_attention import FLOAT_TYPES


def verify_view(op: Any) -> None:
    layout, elements = _verify_layout(op, logical=op.viewed, buffer=op.source)
    require(layout.span <= elements, f"reaches position {layout.span - 1} of a buffer with {elements} elements")


def verify_place(op: Any) -> None:
    layout, elements = _verify_layout(op, logical=op.source, buffer=op.placed)
    require(layout.is_permutation() and layout.span == elements, "must write each element of its result exactly once")


def _verify_layout(op: Any, logical: ir.Value, buffer: ir.Value) -> tuple[Layout, int]:
    """Returns the layout and the buffer's element count."""
    check_attributes(
        op, {"sizes": ir.ArrayAttr, "strides": ir.ArrayAttr, "offset": ir.IntegerAttr}, required=["sizes", "strides"]
    )
    shape, elements = shape_of(logical, "the logical tensor"), prod(shape_of(buffer, "the buffer"))
    require(
        logical.type.has_static_shape and buffer.type.has_static_shape and not signature.described(buffer, "strides"),
        "needs static, row-major tensors",
    )
    require(element_name(logical) == element_name(buffer), "cannot change the element type")
    layout = op.layout
    require(
        layout.offset >= 0 and all(mode.size > 0 and mode.stride >= 0 for mode in layout.modes),
        "sizes must be positive, and strides and the offset not negative",
    )
    require(layout.shape == shape, f"sizes multiply to {list(layout.shape)}, but the tensor has shape {list(shape)}")
    return layout, elements


def verify_bound(op: Any) -> None:
    check_attributes(op, {})
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    shape = shape_of(op.bound, "the result", [2])
    require(element_name(op.bound) == "i32", f"the result must be i32, got {element_name(op.bound)}")
    for index, value in enumerate(op.inputs):
        check_broadcast(shape_of(value, f"input {index}", [2]), shape, f"input {index}")
    check_scalar_region(op.body, "bound", ["i32", "i32", *map(element_name, op.inputs)], "i32")


def verify_linear_attention(op: Any) -> None:
    counts = {"numCU": ir.IntegerAttr, "numChiplets": ir.IntegerAttr}
    check_attributes(op, {"causal": ir.UnitAttr, "epsilon": ir.FloatAttr, "arch": ir.StringAttr, **counts})
    for name in (*counts, "epsilon"):
        require(name not in op.attributes or 0 < op.attributes[name].value < inf, f"{name} must be positive")
    batch, heads, rows, depth = shape_of(op.queries, "Q", [4])
    _, kv_heads, keys, value_depth = shape_of(op.values, "V", [4])
    require(heads % kv_heads == 0, f"Q's {heads} heads are not divisible by V's {kv_heads}")
    require("causal" not in op.attributes or rows == keys, f"causal needs a key per row, got {keys} for {rows}")
    for name, value, wanted in (
        ("K", op.keys, (batch, kv_heads, keys, depth)),
        ("V", op.values, (batch, kv_heads, keys, value_depth)),
        ("O", op.output, (batch, heads, rows, value_depth)),
    ):
        require(shape_of(value, name) == wanted, f"{name} must have shape {list(wanted)}, got {value.type}")
        require(
            element_name(value) == element_name(op.queries) in FLOAT_TYPES,
            f"{name} must have Q's type, one of {', '.join(FLOAT_TYPES)}",
        )


def verify_merge_splits(op: Any) -> None:
    check_attributes(op, {"arch": ir.StringAttr}, required=["arch"])
    check_segments(op, "resultSegmentSizes", op._ODS_RESULT_SEGMENTS, len(op.results))
    batch, heads, splits, rows, depth = shape_of(op.partial_output, "the partial O", [5])
    for name, value, wanted in (
        ("the partial O", op.partial_output, (batch, heads, splits, rows, depth)),
        ("the partial LSE", op.partial_lse, (batch, heads, splits, rows)),
        ("O", op.output, (batch, heads, rows, depth)),
        ("LSE", op.lse, (batch, heads, rows)),
    ):
        if value is not None:
            require(shape_of(value, name) == wanted, f"{name} must have shape {list(wanted)}, got {value.type}")
            require(element_name(value) in FLOAT_TYPES, f"{name} must be one of {', '.join(FLOAT_TYPES)}")


def verify_launch(op: Any) -> None:
    known = {
        "kernel": ir.SymbolRefAttr,
        "grid": ir.ArrayAttr if isinstance(op.attributes.get("grid"), ir.ArrayAttr) else ir.DenseI64ArrayAttr,
        "scalars": ir.ArrayAttr,
        "workspaceSizes": ir.ArrayAttr,
        "updates": ir.IntegerAttr,
        "block": ir.DenseI64ArrayAttr,
        "dynamicLdsBytes": ir.IntegerAttr,
        "tensorMaps": ir.ArrayAttr,
        "overlapsPrevious": ir.UnitAttr,
    }
    check_attributes(op, known, required=["kernel", "grid", "block"])
    function = signature.enclosing_function(op.results[0])
    for name in ("grid", "block"):
        extents = [signature.resolve(signature.plain(extent), function) for extent in op.attributes[name]]
        require(len(extents) == 3 and min(map(highest, extents)) > 0, f"{name} must hold three positive extents")
    for scalar in map(signature.plain, op.attributes.get("scalars", ())):
        require(
            isinstance(scalar, tuple) and len(scalar) == 2 and scalar[0] in ("i32", "i64", "f32"),
            "each of scalars must be [type, value], with the type i32, i64 or f32",
        )
        if scalar[0] != "f32":
            signature.resolve(scalar[1], function)
    for size in op.attributes.get("workspaceSizes", ()):
        signature.resolve(signature.plain(size), function)
    for index, value in enumerate([*op.inputs, *op.results]):
        if not isinstance(value.type, ir.RankedTensorType) or value.type.has_static_shape:
            shape_of(value, f"parameter {index}")
    updates = op.attributes["updates"].value if "updates" in op.attributes else 0
    results = [value.type for value in op.results]
    require(
        updates == 0
        or (0 < updates <= len(results) and [value.type for value in op.inputs[-updates:]] == results[-updates:]),
        "updates must count some of the results, and the last inputs must have the types of the last of those",
    )
