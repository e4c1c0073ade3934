"""Makes a TOSA function static, by giving a value to each scalar that its sizes are written in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import DTYPES
from rockgen.core.extents import evaluate
from rockgen.dialect import signature
from rockgen.dialect.attributes import to_attribute
from rockgen.dialect.operations import shape_constant
from rockgen.passes.match.graph_ops import RESHAPES, SIZE_OPS, dead_ops


def specialize(function: Any, scalars: Mapping[str, int]) -> None:
    """Its shapes must have been inferred, and `scalars` must meet its rock.requires."""
    block = function.entry_block
    values = [*block.arguments, *(result for op in block.operations for result in op.results)]
    shapes = {value: signature.declared_shape(value) for value in values if _is_dynamic(value.type)}
    for value, shape in shapes.items():
        if shape is not None:
            value.set_type(ir.RankedTensorType.get(_numbers(shape, scalars), value.type.element_type))
    for op in [op.operation for op in block.operations]:
        is_changed = any(shapes.get(value) is not None for value in (*op.operands, *op.results))
        if signature.SHAPE in op.attributes:
            del op.attributes[signature.SHAPE]
        if op.name in SIZE_OPS or "rock.start" in op.attributes or is_changed:
            with ir.InsertionPoint(op), op.location:
                if (respelt := _respelt(op, scalars)) is not None:
                    op.result.replace_all_uses_with(respelt)
    for op in dead_ops(block):
        op.erase()
    entries = {
        name: [{item.name: item.attr for item in entry if item.name != signature.SHAPE} for entry in listed]
        for name in ("arg_attrs", "res_attrs")
        for listed in [function.attributes[name]]
    }
    for number, argument in reversed(list(enumerate(block.arguments))):
        if signature.description(argument).get("name") in scalars and not isinstance(argument.type, ir.ShapedType):
            block.erase_argument(number)
            del entries["arg_attrs"][number]
    results = block.operations[len(block.operations) - 1].operands
    type_ = ir.FunctionType.get(list(block.arguments.types), [value.type for value in results])
    for name, item in {"function_type": type_, **entries}.items():
        function.attributes[name] = to_attribute(item)
    del function.attributes[signature.REQUIRES]


def _is_dynamic(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType) and not type_.has_static_shape


def _numbers(expressions: Sequence[Any], scalars: Mapping[str, int]) -> list[int]:
    return [evaluate(expression, scalars) for expression in expressions]


def _respelt(op: Any, scalars: Mapping[str, int]) -> ir.Value | None:
    """An op that states its sizes in operands or attributes, with the true ones."""
    if len(op.results) != 1 or not isinstance(type_ := op.result.type, ir.RankedTensorType) or _is_dynamic(type_):
        return None
    listed = {
        item: signature.plain(op.attributes[item]) for item in ("rock.start", "rock.steps") if item in op.attributes
    }
    if op.name in SIZE_OPS:
        is_range = op.name == "rock.iota"
        numbers = np.arange(type_.shape[0]) if is_range else evaluate(signature.plain(op.attributes["value"]), scalars)
        content = np.full(type_.shape, numbers, DTYPES[str(type_.element_type)].numpy)
        return ir.Operation.create(
            "tosa.const", [type_], attributes={"values": ir.DenseElementsAttr.get(content)}
        ).result
    if op.name in RESHAPES:
        return ir.Operation.create("tosa.reshape", [type_], [op.operands[0], shape_constant(type_.shape)]).result
    if op.name == "tosa.tile":
        multiples = [tiled // size for tiled, size in zip(type_.shape, op.operands[0].type.shape, strict=True)]
        return ir.Operation.create("tosa.tile", [type_], [op.operands[0], shape_constant(multiples)]).result
    if op.name == "tosa.slice":
        starts = listed.get("rock.start") or list(op.operands[1].owner.attributes["values"])
        lists = _numbers(starts, scalars), type_.shape, listed.get("rock.steps", [1] * type_.rank)
        names = "static_offsets", "static_sizes", "static_strides"
        attributes = {name: ir.DenseI64ArrayAttr.get(list(item)) for name, item in zip(names, lists, strict=True)}
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1, 0, 0, 0])
        return ir.Operation.create("tensor.extract_slice", [type_], [op.operands[0]], attributes).result
    return None
