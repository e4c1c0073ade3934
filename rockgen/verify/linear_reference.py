"""rockgen.linear_attention in float64, by its definition: a weight for every row and key."""

from __future__ import annotations

import numpy as np

from rockgen.verify.floats import smallest_normal
from rockgen.verify.reference import Reference

_WEIGHTS_AT_ONCE = 2**20


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = False, eps: float = 0.0) -> Reference:
    """There is no LSE, so that field is NaN."""
    batch, heads, rows = q.shape[:3]
    result = Reference.empty((batch, heads, rows), v.shape[3])
    result.lse[...] = np.nan
    # The state is a mean of V in V's type, so it can be a denormal where no value is.
    result.denormal_values[...] = smallest_normal(v.dtype)
    key, step = np.arange(k.shape[2]), max(_WEIGHTS_AT_ONCE // k.shape[2], 1)
    for entry, head in np.ndindex(batch, heads):
        keys, values = (cache[entry, head * k.shape[1] // heads].astype(np.float64) for cache in (k, v))
        features = _feature_map(keys)
        result.largest_value[entry, head] = np.abs(values).max()
        for start in range(0, rows, step):
            row = np.arange(start, min(start + step, rows))
            where, kept = (entry, head, row), key <= (row[:, None] if causal else key[None])
            weights = np.where(kept, _feature_map(q[where].astype(np.float64)) @ features.T, 0)
            total = weights.sum(axis=1, keepdims=True) + eps
            weights /= np.where(total == 0, 1, total)
            result.output[where], result.magnitude[where] = weights @ values, weights @ np.abs(values)
            result.kept_keys[where] = kept.sum(axis=1)
    return result


def _feature_map(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values + 1, np.exp(np.minimum(values, 0)))
