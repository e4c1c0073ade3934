"""The rules of rock.gemm."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from torch_mlir import ir

from rockgen.core import dtypes
from rockgen.core.polynomials import as_size
from rockgen.dialect.attributes import require
from rockgen.dialect.verifiers import (
    check_attributes,
    check_broadcast,
    check_scalar_region,
    check_segments,
    element_name,
    shape_of,
)

OPERAND_TYPES = tuple(dtype.name for dtype in (*dtypes.FLOAT_TYPES, *dtypes.QUANTISED_TYPES))
_ATTRIBUTES = {
    "arch": ir.StringAttr,
    **dict.fromkeys(("numCU", "numChiplets"), ir.IntegerAttr),
    **dict.fromkeys(("tilings", "rowLimits"), ir.ArrayAttr),
}


def verify_gemm(op: Any) -> None:
    check_attributes(op, _ATTRIBUTES, required=["arch", "tilings"] if any(map(op.has, _ATTRIBUTES)) else [])
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    batch, rows, inner = _sizes(op.left, "the left operand")
    right = _sizes(op.right, "the right operand")
    require(
        right[::2] == (batch, inner),
        f"the right operand must have shape [{batch}, columns, {inner}], got {op.right.type}",
    )
    require(
        element_name(op.left) == element_name(op.right) in OPERAND_TYPES,
        f"the operands must have the same type, one of {', '.join(OPERAND_TYPES)}",
    )
    shape = batch, rows, right[1]
    require(_sizes(op.output, "the result") == shape, f"the result must have shape {list(shape)}, got {op.output.type}")
    _verify_epilogue(op, shape)
    if op.has("tilings"):
        _verify_tilings(op)


def _sizes(value: ir.Value, name: str) -> tuple[Any, ...]:
    return tuple(map(as_size, shape_of(value, name, [3])))


def _verify_epilogue(op: Any, shape: tuple[Any, ...]) -> None:
    arguments = ["i32" if element_name(op.left) == "i8" else "f32", "i32", "i32", "i32"]
    given = [argument.type for block in op.epilogue.blocks for argument in block.arguments][len(arguments) :]
    for index, value in enumerate(op.inputs):
        if index < len(given) and isinstance(given[index], ir.RankedTensorType):  # A table.
            shape_of(value, f"input {index}")
            arguments.append(str(value.type))
        else:
            check_broadcast(_sizes(value, f"input {index}"), shape, f"input {index}")
            arguments.append(element_name(value))
    is_float = isinstance(op.output.type.element_type, ir.FloatType)
    check_scalar_region(op.epilogue, "epilogue", arguments, "f32" if is_float else element_name(op.output))


def _verify_tilings(op: Any) -> None:
    tilings, limits = list(op.attributes["tilings"]), list(op.attributes.get("rowLimits", ()))
    require(all(isinstance(tiling, ir.DictAttr) for tiling in tilings), "each of tilings must be a dictionary")
    require(len(tilings) == len(limits) + 1, "needs one tiling for each of rowLimits, and one more")
    numbers = [limit.value if isinstance(limit, ir.IntegerAttr) else 0 for limit in limits]
    require(all(low < high for low, high in pairwise([0, *numbers])), "rowLimits must be positive, rising integers")
    for name in ("numCU", "numChiplets"):
        require(op.option(name, 1) > 0, f"{name} must be positive")
