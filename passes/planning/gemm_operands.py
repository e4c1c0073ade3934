"""Which operands of a GEMM get a pass of their own, that stores them as the matrix instructions take them.

A workgroup redoes an operand's work, and its narrow or transposing loads, for each tile of the other operand.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rockgen.core.dtypes import DType
from rockgen.core.expr import load
from rockgen.core.extents import Extent, highest, lowest
from rockgen.core.gemm_spec import GemmSpec, packed_layout
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import View
from rockgen.passes.planning.gemm_plan import (
    WGMMA_TYPES,
    GemmOperand,
    operands_of,
    why_no_warpgroups,
)
from rockgen.passes.targets import Target

_FEW_LINES = 64
_REDONE_FROM = 512  # With more of the other operand's lines, an operand is loaded at least three times.
_WGMMA_FROM = 192  # With more, wgmma gains more than the pass costs.
_LEAST_PRODUCTS = 1 << 22  # Fewer take about as long as a launch.


def with_stored_operands(
    gemm: GemmSpec, target: Target, most_rows: int, buffer_for: Callable[[DType, Extent], Any]
) -> tuple[GemmSpec, list[tuple[GemmOperand, View]]]:
    """The GEMM that reads such operands from new buffers of so many elements, and what each of those must hold."""
    operands, lines = operands_of(gemm), (min(highest(gemm.rows), most_rows), highest(gemm.columns))
    has_wgmma = target.warpgroups and gemm.dtype in WGMMA_TYPES and lowest(gemm.inner) > 0
    is_large = highest(gemm.batch) * lines[0] * lines[1] * highest(gemm.inner) >= _LEAST_PRODUCTS

    def is_costly(operand: GemmOperand) -> bool:
        if has_wgmma:
            return why_no_warpgroups(operand, target) is not None
        return not (operand.is_stored and operand.has_wide_loads)

    costly = [operand.can_be_fused and is_large and is_costly(operand) for operand in operands]
    wanted = [costly[side] and lines[1 - side] > (_WGMMA_FROM if has_wgmma else _REDONE_FROM) for side in (0, 1)]
    if not has_wgmma or wanted != costly:  # Only to reach the TMA is a pass worth its launch for a few lines.
        wanted = [is_wanted and own > _FEW_LINES for is_wanted, own in zip(wanted, lines, strict=True)]
    wanted = [is_wanted or not operand.can_be_fused for is_wanted, operand in zip(wanted, operands, strict=True)]
    copies = {side: _copy(operands[side], buffer_for) for side in (0, 1) if wanted[side]}
    left, right = (_reading(copies[side]) if side in copies else operands[side].expression for side in (0, 1))
    return replace(gemm, left=left, right=right), [(operands[side], view) for side, view in copies.items()]


def _copy(operand: GemmOperand, buffer_for: Callable[[DType, Extent], Any]) -> View:
    (batch, *others), dtype = operand.shape, operand.dtype
    layout, size = packed_layout(dtype, [batch if operand.varies_along_batch else 1, *others])
    return View(buffer_for(dtype, size), dtype, layout).broadcast_to(operand.shape)


def _reading(view: View) -> TensorExpr:
    return TensorExpr(load(0, view.dtype), (view,))
