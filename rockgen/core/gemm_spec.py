"""GemmSpec: a batched matrix product, with the elementwise work on its operands and on its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.dtypes import F32, I32, DType
from rockgen.core.extents import Extent, round_up
from rockgen.core.spec import Spec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Layout, View

# Axes of an operand. Its lines are the product's rows on the left, and its columns on the right.
LINE, INNER = 1, 2
COLUMN = 2  # Of the result.
_LINE_BYTES = 128  # A cache line.


def packed_layout(dtype: DType, shape: Sequence[Extent]) -> tuple[Layout, Extent]:
    """An operand as matrix instructions take it, and its buffer's size: each line is contiguous, and aligned."""
    batch, lines, inner = shape
    stride = round_up(inner, _LINE_BYTES // dtype.size)
    return Layout.strided(shape, (lines * stride, stride, 1)).simplified(), batch * lines * stride


@dataclass(frozen=True)
class GemmSpec(Spec):
    """output[b,m,n] = epilogue(the sum over k of left[b,m,k] * right[b,n,k])."""

    left: TensorExpr  # [B,M,K]
    right: TensorExpr  # [B,N,K]
    dtype: DType  # What the operands' values are rounded to.
    inner: Extent
    epilogue: TensorExpr  # [B,M,N], in the product.
    output: View  # [B,M,N]

    @property
    def operation(self) -> str:
        return "gemm"

    @property
    def inputs(self) -> list[View]:
        return [*self.left.inputs, *self.right.inputs, *self.epilogue.inputs]

    @property
    def results(self) -> list[View]:
        return [self.output]

    @property
    def batch(self) -> Extent:
        return self.output.shape[0]

    @property
    def rows(self) -> Extent:
        return self.output.shape[LINE]

    @property
    def columns(self) -> Extent:
        return self.output.shape[COLUMN]

    @property
    def sum_dtype(self) -> DType:
        return F32 if self.dtype.is_float else I32

    @property
    def operand_shapes(self) -> tuple[tuple[Extent, ...], tuple[Extent, ...]]:
        return (self.batch, self.rows, self.inner), (self.batch, self.columns, self.inner)
