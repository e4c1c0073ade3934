"""Takes the zero points out of an i8 tosa.matmul, so that its operands keep their 8 bits."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import tosa

from rockgen.core.dtypes import I8
from rockgen.core.polynomials import Size, as_extent
from rockgen.dialect.operations import shape_constant
from rockgen.dialect.signature import declare_shape, tensor_type
from rockgen.passes.match.tensors import Tensor


def take_out_zero_points(tensor: Tensor | None) -> None:
    """The sum of (a - x)(b - y) is that of ab, less x times the sum of b and y times the sum of a - x."""
    inputs = tensor.inputs() if tensor is not None and len(tensor.shape) == 3 else None
    if tensor is None or not inputs or any(own.dtype != I8 for own in inputs) or tensor.has_zero_operands(2):
        return
    op, (left, right, *zero_points) = tensor.op, inputs
    batch, rows, columns = tensor.shape
    with ir.InsertionPoint(op), op.location:
        zero = tosa.const(ir.DenseElementsAttr.get_splat(zero_points[0].value.type, _integer(0, 8)))
        x, y = (_reshaped(_wide("cast", [1], own.value), [1, 1, 1]) for own in zero_points)
        shifted = _wide("sub", left.shape, _wide("cast", left.shape, left.value), x)
        row_sums = _wide("reduce_sum", [batch, rows, 1], shifted, axis=_integer(2, 32))
        axis = 2 if op.name == "tosa.matmul_t" else 1
        kept = [1 if at == axis else size for at, size in enumerate(right.shape)]
        column_sums = _wide("reduce_sum", kept, _wide("cast", right.shape, right.value), axis=_integer(axis, 32))
        of_rows = _wide("mul", [batch, rows, 1], row_sums, y, zero)
        of_columns = _wide("mul", [batch, 1, columns], _reshaped(column_sums, [batch, 1, columns]), x, zero)
    op.operands[2] = op.operands[3] = zero
    uses = [(use.owner.operation, use.operand_number) for use in op.result.uses]
    with ir.InsertionPoint.after(op), op.location:
        result = op.result
        for own, term in zip(zero_points, (of_columns, of_rows), strict=True):
            if own.content is None or own.content.any():
                result = _wide("sub", tensor.shape, result, term)
    for user, number in uses:
        user.operands[number] = result


def _integer(number: int, bits: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), number)


def _wide(name: str, shape: Sequence[Size], *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    """A TOSA op with an i32 result."""
    extents = list(map(as_extent, shape))
    type_ = tensor_type(extents, ir.IntegerType.get_signless(32))
    result = ir.Operation.create(f"tosa.{name}", [type_], list(operands), attributes).result
    declare_shape(result, extents)
    return result


def _reshaped(value: ir.Value, shape: Sequence[Size]) -> ir.Value:
    return _wide("reshape", shape, value, shape_constant([size if isinstance(size, int) else 1 for size in shape]))
