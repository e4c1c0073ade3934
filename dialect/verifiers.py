"""The checks that all verifiers share, and the rules of the ops around an attention."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from math import inf, prod
from typing import Any

from torch_mlir import ir

from rockgen.core import dtypes, polynomials
from rockgen.core.expr import SCALAR_OPS
from rockgen.core.extents import Extent, highest
from rockgen.core.polynomials import Size, as_size
from rockgen.core.views import Layout
from rockgen.dialect import signature
from rockgen.dialect.attributes import InvalidOp, require
from rockgen.dialect.signature import described, description, extents_of

FLOAT_TYPES = tuple(dtype.name for dtype in dtypes.FLOAT_TYPES)
# By the region's name.
_OWN_OPS = {"score": ["rock.lookup", "rock.in_full_block"], "row": ["rock.lookup", "rock.reduce"], "bound": []}


def run_verifier(op: ir.OpView, verifier: Callable[[Any], None]) -> bool:
    """Turns a broken rule into a diagnostic at the op's location, as MLIR wants it."""
    try:
        verifier(op)
    except InvalidOp as broken:
        op.location.emit_error(f"'{op.operation.name}' op {broken}")
        return False
    return True


_KIND_NAMES = {
    ir.ArrayAttr: "an array",
    ir.DenseI64ArrayAttr: "an array<i64>",
    ir.DictAttr: "a dictionary",
    ir.FloatAttr: "a float",
    ir.IntegerAttr: "an integer",
    ir.StringAttr: "a string",
    ir.SymbolRefAttr: "a nested symbol",
    ir.TypeAttr: "a type",
    ir.UnitAttr: "a unit attribute",
}


def check_attributes(op: ir.OpView, known: Mapping[str, type], required: Sequence[str] = ()) -> None:
    """Rejects missing, mistyped and misspelt attributes. Those with a dialect prefix belong to someone else."""
    for name in op.attributes:
        if "." in name or name in ("operandSegmentSizes", "resultSegmentSizes"):
            continue
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1)
            raise InvalidOp(f"has no attribute '{name}'" + (f"; did you mean '{close[0]}'?" if close else ""))
        require(isinstance(op.attributes[name], known[name]), f"{name} must be {_KIND_NAMES[known[name]]}")
    for name in required:
        require(name in op.attributes, f"requires the attribute '{name}'")


def check_segments(op: ir.OpView, attribute: str, kinds: Sequence[int], total: int) -> None:
    """`kinds` has 1 for a required group, 0 for an optional one and -1 for one of any length."""
    sizes = op.attributes.get(attribute)
    require(
        isinstance(sizes, ir.DenseI32ArrayAttr) and len(sizes) == len(kinds),
        f"requires {attribute} with {len(kinds)} entries",
    )
    fits = all(size >= 0 if kind < 0 else kind <= size <= 1 for size, kind in zip(sizes, kinds, strict=True))
    require(fits and sum(sizes) == total, f"{attribute} does not describe the op's {total} values")


def shape_of(value: ir.Value, name: str, ranks: Sequence[int] | None = None) -> tuple[Extent, ...]:
    """The shape of a tensor of one of the given ranks. Each extent is positive, or described by the signature."""
    require(isinstance(value.type, ir.RankedTensorType), f"{name} must be a ranked tensor, got {value.type}")
    shape = extents_of(value)
    if ranks is not None:
        require(len(shape) in ranks, f"{name} must have rank {' or '.join(map(str, ranks))}, got {value.type}")
    require(
        all(highest(size) > 0 for size in shape),
        f"{name} must have positive, static extents, or a rock.shape in the function's signature, got {value.type}",
    )
    described(value, "strides")
    require(description(value).get("alignment", 1) in (1, 2, 4, 8, 16), "rock.alignment must be 1, 2, 4, 8 or 16")
    return shape


def element_name(value: ir.Value) -> str:
    return str(value.type.element_type)


def check_broadcast(shape: Sequence[int], full: Sequence[int], name: str) -> None:
    fits = all(size in (1, wanted) for size, wanted in zip(shape, full, strict=True))
    require(fits, f"{name} of shape {list(shape)} does not broadcast to {list(full)}")


def check_scalar_region(
    region: ir.Region, name: str, arguments: Sequence[str], result: str | list[str], count: int = 1
) -> None:
    """One block of scalar ops that a kernel can run, with these argument types. It yields `count` of `result`."""
    require(len(region.blocks) == 1, f"the {name} region must have one block")
    block = region.blocks[0]
    found = [str(argument.type) for argument in block.arguments]
    require(found == list(arguments), f"the {name} region must take ({', '.join(arguments)}), got ({', '.join(found)})")
    body = list(block.operations)
    require(body and body[-1].operation.name == "rock.yield", f"the {name} region must end in rock.yield")
    wanted = result if isinstance(result, list) else [result] * count
    spelt = ", ".join(result) if isinstance(result, list) else f"{'one' if count == 1 else count} {result}"
    require([str(value.type) for value in body[-1].operands] == wanted, f"the {name} region must yield {spelt}")
    for op in body[:-1]:
        scalar = all(isinstance(value.type, ir.IntegerType | ir.FloatType) for value in op.results)
        is_known = op.operation.name in SCALAR_OPS or op.operation.name in _OWN_OPS.get(name, ["rock.lookup"])
        require(is_known and scalar, f"the {name} region cannot hold this {op.operation.name}")


def verify_in_full_block(op: Any) -> None:
    check_attributes(op, {})
    require(str(op.result.type) == "i1", f"must give an i1, got {op.result.type}")


def verify_lookup(op: Any) -> None:
    check_attributes(op, {"wraps": ir.UnitAttr})
    table, *indices = op.operands
    require(isinstance(table.type, ir.RankedTensorType), f"needs a ranked tensor, got {table.type}")
    require(len(indices) == table.type.rank, f"needs an index for each axis of {table.type}, got {len(indices)}")
    require(all(str(index.type) in ("i32", "i64") for index in indices), "the indices must be i32 or i64")
    require(op.result.type == table.type.element_type, f"must give an element of {table.type}")


def _extent_kind(op: Any, name: str) -> type:
    """An extent is an integer, a scalar's name or an expression."""
    given = op.attributes.get(name)
    return type(given) if isinstance(given, ir.ArrayAttr | ir.StringAttr) else ir.IntegerAttr


def verify_iota(op: Any) -> None:
    check_attributes(op, {})
    shape_of(op.numbers, "the result", [1])
    require(element_name(op.numbers) in ("i32", "i64"), f"the result must be i32 or i64, got {op.numbers.type}")


def verify_size(op: Any) -> None:
    check_attributes(op, {"value": _extent_kind(op, "value")}, required=["value"])
    is_one = all(size == 1 for size in shape_of(op.number, "the result"))
    require(is_one and element_name(op.number) in ("i32", "i64"), f"must give one i32 or i64, got {op.number.type}")
    signature.size_of(op.number)


def verify_view(op: Any) -> None:
    layout, elements = _verify_layout(op, logical=op.viewed, buffer=op.source)
    require(
        polynomials.lowest(layout.span - elements) <= 0,
        f"reaches position {layout.span - 1} of a buffer with {elements} elements",
    )


def verify_place(op: Any) -> None:
    layout, elements = _verify_layout(op, logical=op.source, buffer=op.placed)
    require(layout.is_permutation() and layout.span == elements, "must write each element of its result exactly once")


def _verify_layout(op: Any, logical: ir.Value, buffer: ir.Value) -> tuple[Layout, Size]:
    """Returns the layout and the buffer's element count, as polynomials."""
    kind = _extent_kind(op, "offset")
    check_attributes(op, {"sizes": ir.ArrayAttr, "strides": ir.ArrayAttr, "offset": kind}, ["sizes", "strides"])
    shape = tuple(map(as_size, shape_of(logical, "the logical tensor")))
    elements = prod(map(as_size, shape_of(buffer, "the buffer")))
    require(not signature.described(buffer, "strides"), "needs a row-major buffer")
    require(element_name(logical) == element_name(buffer), "cannot change the element type")
    layout = op.layout
    require(
        highest(layout.offset) >= 0 and all(highest(mode.size) > 0 <= highest(mode.stride) for mode in layout.modes),
        "sizes must be positive, and strides and the offset not negative",
    )
    layout = layout.mapped(as_size)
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
        require(0 < op.option(name, 1) < inf, f"{name} must be positive")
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


def verify_step(op: Any) -> None:
    required = {"kind": ir.StringAttr, "name": ir.StringAttr, "arch": ir.StringAttr, "work": ir.DictAttr}
    _verify_grid(op, required, dict.fromkeys(("ldsBytes", "numCU", "numChiplets"), ir.IntegerAttr))
    require(len(op.results), "must have a result")


def verify_launch(op: Any) -> None:
    _verify_grid(op, {"kernel": ir.SymbolRefAttr}, {"scalars": ir.ArrayAttr, "dynamicLdsBytes": ir.IntegerAttr})


def _verify_grid(op: Any, required: Mapping[str, type], optional: Mapping[str, type]) -> None:
    known = {
        "grid": ir.ArrayAttr if isinstance(op.attributes.get("grid"), ir.ArrayAttr) else ir.DenseI64ArrayAttr,
        "block": ir.DenseI64ArrayAttr,
        "workspaceSizes": ir.ArrayAttr,
        "updates": ir.IntegerAttr,
        "tensorMaps": ir.ArrayAttr,
        "overlapsPrevious": ir.UnitAttr,
    }
    check_attributes(op, {**known, **required, **optional}, required=[*required, "grid", "block"])
    function = op.operation.parent if op.operation.parent.name == "func.func" else None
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
    for index, value in enumerate([*op.inputs, *op.outputs]):
        if not isinstance(value.type, ir.RankedTensorType) or value.type.has_static_shape:
            shape_of(value, f"parameter {index}")
    updates = op.option("updates", 0)
    results = [value.type for value in op.outputs]
    require(
        updates == 0
        or (0 < updates <= len(results) and [value.type for value in op.inputs[-updates:]] == results[-updates:]),
        "updates must count some of the results, and the last inputs must have the types of the last of those",
    )
