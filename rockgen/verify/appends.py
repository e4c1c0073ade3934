"""What a cache holds after rockgen.append_kv, in plain NumPy."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np


def appended(cache: np.ndarray, new: np.ndarray, slots: Any, scale: Any = None) -> np.ndarray:
    """A changed copy of one pool. `scale` has any of the shapes that the call takes."""
    result, (pool, _, size, columns) = cache.copy(), cache.shape
    factors = np.asarray(1 if scale is None else scale, np.float32)
    factors = factors.reshape(-1, 1, 1) if factors.ndim < 2 else factors.reshape((*factors.shape, 1, 1)[:4])
    factors = np.broadcast_to(factors, (*cache.shape[:3], factors.shape[-1]))
    for token, slot in zip(new, map(int, slots), strict=True):
        if 0 <= slot < pool * size:
            place = slot // size, slice(None), slot % size
            if scale is not None or new.dtype != cache.dtype:
                divisors = factors[place].repeat(columns // factors.shape[-1], axis=-1)
                token = _saturated(token.astype(np.float32) / divisors, cache.dtype)
            result[place] = token
    return result


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.int8:
        return np.nan_to_num(values).clip(-128, 127).round()
    most = np.inf if dtype == np.float32 else float(ml_dtypes.finfo(dtype).max)
    return values.clip(-most, most)
