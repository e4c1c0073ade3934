"""From a rock.gemm to its spec, with the views, maps and places around it folded in, and back."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import F32, I32, DType
from rockgen.core.expr import Expr, load, product
from rockgen.core.extents import Extent
from rockgen.core.gemm_spec import INNER, GemmSpec
from rockgen.core.map_spec import MapSpec
from rockgen.core.polynomials import as_size
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.dialect import signature
from rockgen.dialect.conversion import (
    dtype_of,
    read_region,
    read_view,
    region_inputs,
    view_value,
    write_region,
    written_view,
)
from rockgen.dialect.map_conversion import build_map, read_map
from rockgen.dialect.operations import producer
from rockgen.dialect.ops import GemmOp


def read_gemm(op: Any) -> GemmSpec:
    """Its buffers are ir.Values."""
    dtype, inner = dtype_of(op.left.type.element_type), signature.extents_of(op.left)[INNER]
    (epilogue,) = read_region(op.epilogue, _leading(dtype), op.inputs)
    return GemmSpec(_read_operand(op.left), _read_operand(op.right), dtype, inner, epilogue, written_view(op.output))


def _read_operand(value: ir.Value) -> TensorExpr:
    fused = producer(value, "rock.map")
    if fused and len(list(value.uses)) == 1:
        spec = read_map(fused)[0]
        if not spec.columns and tuple(map(as_size, spec.shape)) == tuple(map(as_size, signature.extents_of(value))):
            return spec.value
    view = read_view(value)
    return TensorExpr(load(0, view.dtype), (view,))


def build_gemm(gemm: GemmSpec) -> GemmOp:
    """At the insertion point. Its result has the shape of the spec's output, which the caller places."""
    left, right = map(_operand_value, (gemm.left, gemm.right), gemm.operand_shapes)
    inputs = list(map(view_value, region_inputs([gemm.epilogue])[0]))
    op = GemmOp.build(left, right, inputs, gemm.output.shape, gemm.output.dtype)
    write_region(op.epilogue, _leading(gemm.dtype), [gemm.epilogue])
    return op


def _operand_value(operand: TensorExpr, shape: tuple[Extent, ...]) -> ir.Value:
    if operand.value.op == "input":
        return view_value(operand.inputs[0].broadcast_to(shape))
    value = build_map(MapSpec(shape, operand), signature.tensor_type(shape, ir.Type.parse(operand.value.dtype.name)))
    signature.declare_shape(value, shape)
    return value


def _leading(dtype: DType) -> list[Expr]:
    return [product(F32 if dtype.is_float else I32), *map(coordinate, range(3))]
