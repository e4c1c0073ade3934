"""The rules of rock.map, rock.scatter and rock.reduce."""

from __future__ import annotations

from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import Extent, highest
from rockgen.core.map_spec import FLOAT_REDUCTIONS, INTEGER_REDUCTIONS
from rockgen.core.polynomials import as_size, normalised
from rockgen.core.views import Layout
from rockgen.dialect import signature
from rockgen.dialect.attributes import require
from rockgen.dialect.operations import producer
from rockgen.dialect.verifiers import (
    check_attributes,
    check_broadcast,
    check_scalar_region,
    check_segments,
    element_name,
    shape_of,
)

_COMMON = {"shape": ir.ArrayAttr, "arch": ir.StringAttr, "numCU": ir.IntegerAttr, "numChiplets": ir.IntegerAttr}


def domain_of(op: Any) -> tuple[tuple[Extent, ...], tuple[int, ...]]:
    """The shape, and the axes that are columns."""
    function = signature.enclosing_function(op.result)
    shape = tuple(normalised(signature.resolve(size, function)) for size in signature.plain(op.attributes["shape"]))
    return shape, signature.plain(op.attributes["columns"]) if op.has("columns") else ()


def verify_map(op: Any) -> None:
    check_attributes(op, {**_COMMON, "columns": ir.ArrayAttr, "rowResult": ir.UnitAttr}, required=["shape"])
    shape, columns = _check_domain(op, [])
    stored = [size for axis, size in enumerate(shape) if not (op.has("rowResult") and axis in columns)]
    count = prod(map(as_size, shape_of(op.result, "the result")))
    require(count == prod(map(as_size, stored)), f"the result must have as many elements as {stored}")
    require(
        not op.has("rowResult") or not _varies_in_row(op, len(shape), columns),
        "rowResult needs a value that is the same in a whole row",
    )


def _varies_in_row(op: Any, rank: int, columns: tuple[int, ...]) -> bool:
    block = op.body.blocks[0]
    varying = {block.arguments[axis] for axis in columns}
    for argument, value in zip(list(block.arguments)[rank:], op.inputs, strict=True):
        if argument.type != value.type and any(value.type.shape[axis] != 1 for axis in columns):
            varying.add(argument)
    *body, end = (view.operation for view in block.operations)
    for inner in body:
        if inner.name != "rock.reduce" and not varying.isdisjoint(inner.operands):
            varying.update(inner.results)
    return end.operands[0] in varying


def verify_scatter(op: Any) -> None:
    check_attributes(op, _COMMON, required=["shape"])
    require(len(op.operands), "needs the tensor that it updates")
    shape, view = shape_of(op.old, "the old tensor"), producer(op.old, "rock.view")
    require((view.source if view else op.old).type == op.result.type, "the result must have the old tensor's type")
    is_whole = not view or view.layout.mapped(as_size) == Layout.row_major(list(map(as_size, shape))).simplified()
    require(is_whole and shape == shape_of(op.result, "the result"), "must update a whole tensor")
    ends = [end for block in op.body.blocks for end in list(block.operations)[-1:]]
    given = [str(value.type) for end in ends for value in list(end.operands)[1:]]
    _check_domain(op, ["i64" if given[at : at + 1] == ["i64"] else "i32" for at in range(len(shape))])


def _check_domain(op: Any, index_types: list[str]) -> tuple[tuple[Extent, ...], tuple[int, ...]]:
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    shape_of(op.result, "the result")
    shape, columns = domain_of(op)
    require(shape and min(map(highest, shape)) > 0, "shape must hold positive extents")
    is_valid = all(type(axis) is int for axis in columns) and list(columns) == sorted({*columns} & {*range(len(shape))})
    require(is_valid, "columns must list axes of the shape, in order")
    given = list(op.body.blocks[0].arguments.types)[len(shape) :] if len(op.body.blocks) else []
    arguments = ["i32"] * len(shape)
    for number, value in enumerate(op.inputs):
        is_table = number < len(given) and isinstance(given[number], ir.RankedTensorType)
        own = shape_of(value, f"input {number}", None if is_table else [len(shape)])
        if not is_table:
            check_broadcast(own, shape, f"input {number}")
        arguments.append(str(value.type) if is_table else element_name(value))
    name = "row" if columns else "element"
    check_scalar_region(op.body, name, arguments, [element_name(op.result), *index_types])
    return shape, columns


def verify_reduce(op: Any) -> None:
    check_attributes(op, {"kind": ir.StringAttr}, required=["kind"])
    is_float = isinstance(op.result.type, ir.FloatType)
    kinds = FLOAT_REDUCTIONS if is_float else INTEGER_REDUCTIONS
    require(op.option("kind") in kinds, f"the kind for {op.result.type} must be one of {', '.join(kinds)}")
    is_valid = str(op.result.type) in ("f32", "f64") or isinstance(op.result.type, ir.IntegerType)
    require(is_valid and op.element.type == op.result.type, "must take and give one type: f32, f64 or an integer")
