"""Quantised tensors and their products."""

from __future__ import annotations

from rockgen.core.dtypes import DTYPES, F32, I8, I16, I32
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.indexing_nodes import gather
from rockgen.frontends.onnx.math_nodes import gemm, reduced
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, rule, static
from rockgen.frontends.onnx.stored_tensors import element_type
from rockgen.frontends.quantisation import dequantize, quantize, unpack
from rockgen.frontends.tensor_ops import Value, checked_axis, elementwise

_U8 = DTYPES["ui8"]


def _spread(node: Node, parameter: Value, data: Value, axis: int, block: int) -> Value:
    """A scale or a zero point for the whole tensor, for each place along an axis, or for each block of that."""
    if parameter.shape in ((), (1,)):
        return ops.reshape(parameter, [])
    axis = checked_axis(axis, data.rank)
    before, (size, *after) = data.shape[:axis], data.shape[axis:]
    if block <= 0:
        return ops.reshape(node.shaped(parameter, "a scale or zero point", [size]), [size, *[1] * len(after)])
    count = (size + block - 1) // block
    blocks = ops.reshape(
        node.shaped(parameter, "a scale or zero point", [*before, count, *after]), [*before, count, 1, *after]
    )
    repeated = ops.reshape(ops.expand(blocks, [*before, count, block, *after]), [*before, count * block, *after])
    return ops.narrow(repeated, axis, 0, size)


@rule("DequantizeLinear", CONTRIB + "DequantizeLinear")
def _dequantize(
    node: Node,
    data: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    parameters = (_spread(node, item, data, axis, block_size) for item in (scale, zero) if item)
    return dequantize(element_type(output_dtype) if output_dtype else scale.type, data, *parameters)


@rule("QuantizeLinear", CONTRIB + "QuantizeLinear")
def _quantize(
    node: Node,
    data: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    dtype = zero.type if zero else element_type(output_dtype) if output_dtype else _U8
    require(saturate or not dtype.is_float, "saturate = 0 is not supported")
    require(not (zero and zero in node.known.widened), "it cannot give 4-bit integers")
    return quantize(dtype, data, *(_spread(node, item, data, axis, block_size) for item in (scale, zero) if item))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, data: Value) -> list[Value]:
    ops.require_floats(data.type)
    low, high = (ops.reshape(reduced(name, ops.cast(data, F32), range(data.rank)), []) for name in ("min", "max"))
    low = elementwise("minimum", low, 0)
    span = elementwise("sub", elementwise("maximum", high, 0), low)
    scale = elementwise("select", elementwise("equal", span, 0), 1, elementwise("mul", span, 1 / 255))
    zero = quantize(_U8, elementwise("negate", low), scale)
    return [quantize(_U8, data, scale, zero), scale, zero]


def _signed(matrix: Value, zero: Value | None) -> tuple[Value, Value]:
    """The same differences from bytes that are signed, as the matrix units take them. The zero point is in i32."""
    require(ops.signless(matrix.type) == I8, f"it takes bytes, got {matrix.type}")
    shift = ops.cast(zero, I32) if zero else ops.constant(0, I32)
    if not matrix.type.is_unsigned:
        return matrix, shift
    return elementwise("bitwise_xor", ops.cast(matrix, I8), -128), elementwise("sub", shift, 128)


@rule("MatMulInteger")
def _integer_matmul(node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """(a - za) @ (b - zb) is a @ b - za * sum(b) - zb * sum(a - za)."""
    require(min(a.rank, b.rank) > 1, "it takes matrices")
    (left, row_zero), (right, column_zero) = _signed(a, a_zero), _signed(b, b_zero)
    row_zero = ops.reshape(row_zero, [*row_zero.shape, 1]) if row_zero.rank == 1 else row_zero
    rows = ops.reduce_axis("sum", node.apply("sub", ops.cast(left, I32), row_zero), left.rank - 1)
    columns = ops.reduce_axis("sum", ops.cast(right, I32), right.rank - 2)
    product = node.apply("sub", node.matmul(left, right, I32), node.apply("mul", row_zero, columns))
    return node.apply("sub", product, node.apply("mul", column_zero, rows))


def _numbers(packed: Value, bits: int) -> Value:
    """Those that the bytes of the last axis hold."""
    require(bits in (2, 4, 8), f"{bits} bits are not supported")
    require(packed.rank > 0, "packed numbers need an axis")
    return packed if bits == 8 else unpack(packed, packed.rank - 1, bits)


@rule(CONTRIB + "MatMulNBits")
def _matmul_n_bits(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    require(g_idx is None and not weight_prepacked, "g_idx and prepacked weights are not supported")
    require(min(K, N, block_size) > 0 and b.type == _U8, "K, N and block_size must be positive, and B of uint8")
    blocks = -(-K // block_size)
    numbers = node.reshaped(_numbers(b, bits), "B", [N, blocks, block_size])
    zero = zero_points or ops.constant(2 ** (bits - 1), I16)
    if zero_points and zero.type == _U8:
        rows = node.reshaped(zero, "zero_points", [N, -(-blocks * bits // 8)])
        zero = ops.narrow(_numbers(rows, bits), 1, 0, blocks)
    zero = node.reshaped(zero, "zero_points", [N, blocks, 1]) if zero_points else zero
    weights = dequantize(a.type, numbers, node.reshaped(scales, "scales", [N, blocks, 1]), zero)
    return gemm(node, a, ops.narrow(ops.reshape(weights, [N, blocks * block_size]), 1, 0, K), bias, transB=1)


@rule(CONTRIB + "GatherBlockQuantized")
def _gather_quantised(
    node: Node,
    data: Value,
    index: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    require(block_size > 0, "block_size must be positive")
    axis, zero = checked_axis(quantize_axis, data.rank), zero_points
    if data.type == _U8 and data not in node.known.widened:
        data, blocks = (
            _numbers(data, bits),
            static(node.shaped(scales, "scales", [None] * data.rank).shape[-1], "scales"),
        )
        zero = _numbers(zero, bits) if zero else ops.constant(2 ** (bits - 1), I16)
        zero = ops.narrow(zero, zero.rank - 1, 0, min(blocks, zero.shape[-1])) if zero_points else zero
    table = _dequantize(node, data, scales, zero, axis=axis, block_size=block_size)
    return gather(node, table, index, axis=gather_axis)
