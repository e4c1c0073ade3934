"""ONNX's element types, and the tensors that a model stores."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rockgen.core.dtypes import BY_ARRAY_NAME, DType
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.model_file import ModelFile, external_fields
from rockgen.frontends.tensor_ops import Value

MAX_RANK = 12
_MAX_PRINTED = 256
# No array of a call has these types, but a stored tensor is widened.
PACKED = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}


def element_type(code: int) -> DType:
    require(code in helper.get_all_tensor_dtypes(), f"there is no element type {code}")
    if (dtype := BY_ARRAY_NAME.get(helper.tensor_dtype_to_np_dtype(code).name)) is None:
        raise RockgenError(f"the element type {TensorProto.DataType.Name(code)} is not supported")
    return dtype


def literal(array: np.ndarray) -> Value:
    dtype = BY_ARRAY_NAME[array.dtype.name]
    return ops.weights(array, dtype) if array.size > _MAX_PRINTED else ops.constant(array, dtype)


def stored_value(tensor: Any, file: ModelFile) -> Value:
    is_packed, shape = tensor.data_type in PACKED, list(tensor.dims)
    dtype = BY_ARRAY_NAME[PACKED[tensor.data_type]] if is_packed else element_type(tensor.data_type)
    require(len(shape) <= MAX_RANK, f"it has over {MAX_RANK} axes")
    require(min(shape, default=0) >= 0 and prod(filter(None, shape)) < 2**48, f"it cannot have the shape {shape}")
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            array = numpy_helper.to_array(tensor)
        elif is_packed:
            data = _external_bytes(tensor, (prod(shape) + 1) // 2, file).tobytes()
            array = numpy_helper.to_array(TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data))
        else:
            array = _external_bytes(tensor, prod(shape) * dtype.size, file).view(dtype.numpy).reshape(shape)
    except RockgenError:
        raise
    except (ValueError, TypeError, OverflowError):
        raise RockgenError(f"its data does not make a tensor of {dtype} with the shape {shape}") from None
    return literal(array.view(np.uint8) != 0 if array.dtype == bool else array.astype(dtype.numpy, copy=False))


def _external_bytes(tensor: Any, count: int, file: ModelFile) -> np.ndarray:
    fields = external_fields(tensor)
    location, offset = fields.get("location", ""), int(fields.get("offset", 0))
    path = file.weights_file(location)
    require(int(fields.get("length", count)) == count, f"its shape takes {count} bytes, which is not its data's length")
    try:
        is_inside = 0 <= offset <= path.stat().st_size - count
        require(is_inside, f"its {count} bytes at {offset} lie outside {location!r}, which may be cut short")
        return np.fromfile(path, np.uint8, count, offset=offset)
    except OSError as error:
        raise RockgenError(f"cannot read {location!r}: {error.strerror or error}") from None
