"""Element types as NumPy knows them, and their precision."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from rockgen.core.dtypes import dtype_named


def numpy_type(dtype: Any) -> np.dtype:
    """The NumPy type for an MLIR element type's name. A NumPy type is passed through."""
    return dtype_named(dtype).numpy if isinstance(dtype, str) else np.dtype(dtype)


def is_float(dtype: Any) -> bool:
    return numpy_type(dtype).kind not in "biu"


def epsilon(dtype: Any) -> float:
    """The largest relative error of rounding toward zero."""
    return float(ml_dtypes.finfo(numpy_type(dtype)).eps)


def largest(dtype: Any) -> float:
    return float(ml_dtypes.finfo(numpy_type(dtype)).max)


def smallest_normal(dtype: Any) -> float:
    return float(ml_dtypes.finfo(numpy_type(dtype)).smallest_normal)


def least_result(dtype: Any) -> float:
    """Below this a result may be zero. Arithmetic is in f32, whose denormals some instructions flush."""
    return max(float(ml_dtypes.finfo(numpy_type(dtype)).smallest_subnormal), smallest_normal("f32"))


def underflow_of(weights: np.ndarray, dtype: Any) -> np.ndarray:
    """What each softmax weight, of at most 1, may lose at the low end of its type.

    In f16 that is one rounding of a denormal: a kernel whose chip would flush them must scale its weights up.
    The wider types end where f32's exponential gives zero. In fp8, a kernel must scale the largest weight up to a
    quarter of the type's range at least.
    """
    if numpy_type(dtype).itemsize == 1:
        top = largest(dtype) / 4
        return np.where(weights * top < smallest_normal(dtype), np.minimum(weights, least_result(dtype) / 2 / top), 0)
    limit = least_result(dtype) / 2 if numpy_type(dtype) == np.float16 else np.inf
    return np.where(weights < smallest_normal(dtype), np.minimum(weights, limit), 0)


def largest_denormals(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Along the last axis, in magnitude. Zero where there is none."""
    sizes = np.abs(values)
    return sizes.max(axis=-1, where=sizes < smallest_normal(dtype), initial=0)


def half_ulp(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The largest error of storing each value in `dtype`. Zero for integer types and for infinities."""
    if not is_float(dtype):
        return np.zeros(values.shape)
    finite = np.isfinite(values)
    _, exponents = np.frexp(np.maximum(np.abs(np.where(finite, values, 0)), smallest_normal(dtype)))
    return np.where(finite, np.ldexp(epsilon(dtype) / 4, exponents), 0)
