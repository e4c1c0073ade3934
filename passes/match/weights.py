"""Lays a GEMM's constant operand out as the matrix instructions take it, once, at compile time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from rockgen.core.gemm_spec import INNER, LINE, packed_layout
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.match.tensors import Graph


def with_packed_constants(operand: TensorExpr, graph: Graph) -> TensorExpr:
    """At the insertion point. Quantised weights keep their bits, and are still widened as they are loaded."""
    inputs = [_packed(view, graph) if at not in operand.tables else view for at, view in enumerate(operand.inputs)]
    return replace(operand, inputs=tuple(inputs))


def _packed(view: View, graph: Graph) -> View:
    tensor = graph.tensor(view.buffer) if isinstance(view.buffer, ir.Value) else None
    modes = [mode for axis in view.layout.axes for mode in axis if mode.size != 1]
    is_matrix = all(map(view.varies_along, (LINE, INNER))) and all(mode.stride != 0 for mode in modes)
    if not is_matrix or view.dtype.bits < 8 or view.vector_width(INNER) * view.dtype.size == VECTOR_BYTES:
        return view
    if tensor is None or not tensor.is_constant or not all(isinstance(size, int) for size in view.shape):
        return view
    if tensor.content is None or len(tensor.content) != tensor.size:
        return view
    layout, size = packed_layout(view.dtype, view.shape)
    bits = np.zeros(size, f"u{view.dtype.size}")
    layout.read(bits)[...] = view.layout.read(tensor.content.astype(view.dtype.numpy).view(bits.dtype))
    type_ = ir.RankedTensorType.get([size], view.buffer.type.element_type)
    return View(arith.constant(type_, ir.DenseElementsAttr.get(bits, type=type_)), view.dtype, layout)
