"""Linear quantisation and packed integers, which MIGraphX and ONNX define alike."""

from __future__ import annotations

import numpy as np

from rockgen.core.dtypes import F32, I1, I8, I32, I64, DType
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.tensor_ops import Value, elementwise, require_floats


def dequantize(dtype: DType, value: Value, scale: Value, zero: Value | None = None) -> Value:
    """Any float type holds a byte. An int8 product may be past f16's range until it is scaled."""
    require_floats(scale.type, dtype)
    exact = F32 if dtype.size == 1 or (dtype.size == 2 and value.type.size > 1 and value.type != dtype) else dtype
    shifted = ops.cast(value, exact)
    if zero is not None:
        shifted = elementwise("sub", shifted, ops.cast(zero, exact))
    return ops.cast(elementwise("mul", shifted, ops.cast(scale, exact)), dtype)


def quantize(dtype: DType, value: Value, scale: Value, zero: Value | None = None) -> Value:
    """Rounds to the nearest, ties to even, and saturates after it adds the zero point."""
    require_floats(value.type, scale.type)
    require(dtype != I1 and dtype.bits <= 32, f"it cannot give {dtype}")
    steps = ops.divide(ops.cast(value, F32), ops.cast(scale, F32))
    limits = dtype.limits if dtype.is_float else np.iinfo(dtype.numpy)
    if not dtype.is_float:
        wide = I32 if dtype.bits < 32 else I64
        reach = 2.0 ** (wide.bits - 2)  # It leaves room for the zero point.
        steps = ops.cast(ops.clip(steps, -reach, reach), wide)
    if zero is not None:
        steps = elementwise("add", steps, ops.cast(zero, steps.type))
    return ops.cast(ops.clip(steps, float(limits.min), float(limits.max)), dtype)


def unpack(packed: Value, axis: int, bits: int = 4) -> Value:
    """Each byte is several numbers, the lowest bits first. They come in i8, and are signed unless the bytes are ui8."""
    require(ops.signless(packed.type) == I8, f"it takes bytes, got {packed.type}")
    shape, count = packed.shape, 8 // bits
    groups = ops.reshape(ops.cast(packed, I8), [*shape[: axis + 1], 1, *shape[axis + 1 :]])
    to_top = ops.reshape(ops.constant(range(8 - bits, -1, -bits), I8), [count, *[1] * (packed.rank - axis - 1)])
    shift = "logical_right_shift" if packed.type.is_unsigned else "arithmetic_right_shift"
    numbers = elementwise(shift, elementwise("logical_left_shift", groups, to_top), 8 - bits)
    return ops.reshape(numbers, [*shape[:axis], count * shape[axis], *shape[axis + 1 :]])
