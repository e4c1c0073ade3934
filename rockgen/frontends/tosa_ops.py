"""TOSA ops as functions that work out their result types. They need an insertion point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tosa

from rockgen.core.extents import Extent

_LONGEST_LISTED_RANGE = 4096
_RANGE_BASE = 1024


def tensor_type(shape: Sequence[Extent], dtype: str) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), ir.Type.parse(dtype))


def dtype_of(value: ir.Value) -> str:
    return str(value.type.element_type)


def splat(value: float, dtype: str, rank: int) -> ir.Value:
    """A one-element constant that broadcasts against tensors of this rank."""
    kind = ir.IntegerAttr if dtype.startswith("i") else ir.FloatAttr
    element = kind.get(ir.Type.parse(dtype), value)
    return tosa.const(ir.DenseElementsAttr.get_splat(tensor_type([1] * rank, dtype), element))


def like(value: float, other: ir.Value) -> ir.Value:
    return splat(value, dtype_of(other), other.type.rank)


def index_range(count: int) -> ir.Value:
    """0, 1, ..., count - 1 in i32. A long range is a sum of short ones, so the IR's size hardly grows with it."""
    if count <= _LONGEST_LISTED_RANGE:
        return tosa.const(ir.DenseElementsAttr.get(np.arange(count, dtype=np.int32)))
    blocks = -(-count // _RANGE_BASE)
    high = reshape(index_range(blocks), [blocks, 1])
    low = reshape(index_range(_RANGE_BASE), [1, _RANGE_BASE])
    padded = reshape(add(mul(high, like(_RANGE_BASE, high)), low), [blocks * _RANGE_BASE])
    if count % _RANGE_BASE == 0:
        return padded
    return tosa.slice(tensor_type([count], "i32"), padded, _shape([0]), _shape([count]))


def reshape(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if value.type.shape == list(shape):
        return value
    return tosa.reshape(value, _shape(shape), results=[tensor_type(shape, dtype_of(value))])


def swap_last_axes(value: ir.Value) -> ir.Value:
    *leading, rows, columns = range(value.type.rank)
    order = [*leading, columns, rows]
    return tosa.transpose(tensor_type([value.type.shape[axis] for axis in order], dtype_of(value)), value, order)


def tile(value: ir.Value, multiples: Sequence[int]) -> ir.Value:
    shape = [size * multiple for size, multiple in zip(value.type.shape, multiples, strict=True)]
    return tosa.tile(tensor_type(shape, dtype_of(value)), value, _shape(multiples))


def cast(value: ir.Value, dtype: str) -> ir.Value:
    return value if dtype_of(value) == dtype else tosa.cast(tensor_type(value.type.shape, dtype), value)


def matmul(left: ir.Value, right: ir.Value) -> ir.Value:
    """A batched product that accumulates in 32 bits."""
    dtype = dtype_of(left)
    zero = splat(0, dtype, rank=1)
    result = tensor_type([*left.type.shape[:2], right.type.shape[2]], "i32" if dtype == "i8" else "f32")
    return tosa.matmul(result, left, right, zero, zero)


def _binary(op: Callable[..., ir.Value], left: ir.Value, right: ir.Value, dtype: str | None = None) -> ir.Value:
    return op(_broadcast_type(dtype or dtype_of(left), left, right), left, right)


add = partial(_binary, tosa.add)
sub = partial(_binary, tosa.sub)
greater = partial(_binary, tosa.greater, dtype="i1")
greater_equal = partial(_binary, tosa.greater_equal, dtype="i1")


def mul(left: ir.Value, right: ir.Value) -> ir.Value:
    return tosa.mul(_broadcast_type(dtype_of(left), left, right), left, right, splat(0, "i8", rank=1))


def select(condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return tosa.select(_broadcast_type(dtype_of(chosen), condition, chosen, otherwise), condition, chosen, otherwise)


def _broadcast_type(dtype: str, *values: ir.Value) -> ir.Type:
    return tensor_type([max(sizes) for sizes in zip(*(value.type.shape for value in values), strict=True)], dtype)


def _shape(extents: Sequence[int]) -> ir.Value:
    index = ir.IndexType.get()
    elements = [ir.IntegerAttr.get(index, extent) for extent in extents]
    values = ir.DenseElementsAttr.get(elements, ir.RankedTensorType.get([len(extents)], index))
    # The bindings have no constructor for this type.
    return tosa.const_shape(ir.Type.parse(f"!tosa.shape<{len(extents)}>"), values)
