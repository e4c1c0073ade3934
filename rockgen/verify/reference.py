"""Attention in float64, straight from docs/masks.md. It shares no code with the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from rockgen.problem import Problem
from rockgen.verify.floats import largest_denormals, least_result, underflow_of

_SCORES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Reference:
    """Arrays of shape [B,Hq,Sq,Dv] or [B,Hq,Sq], merged over any splits. All but O and LSE serve to bound errors."""

    output: np.ndarray
    lse: np.ndarray
    magnitude: np.ndarray  # O for |V|: the size of the terms that each element sums.
    kept_keys: np.ndarray
    score_bound: np.ndarray  # No score of the row, nor any partial sum of one, is larger in magnitude.
    underflow: np.ndarray  # The share of the row that its smallest probabilities may lose.
    largest_value: np.ndarray
    denormal_values: np.ndarray  # The most that V's denormals add to an element. gfx90a reads them as zero.
    sees_past_pool: np.ndarray  # The rows that a block table makes NaN.

    @classmethod
    def empty(cls, rows: tuple[int, ...], columns: int) -> Reference:
        """The result of rows with no key."""
        output, magnitude = np.zeros((2, *rows, columns))
        kept, bound, underflow, largest, denormal = np.zeros((5, *rows))
        lse, sees_past_pool = np.full(rows, -np.inf), np.zeros(rows, bool)
        return cls(output, lse, magnitude, kept, bound, underflow, largest, denormal, sees_past_pool)

    def underflow_error(self, dtype: str) -> np.ndarray:
        """A bound on what each row of O loses at the low end of its type, in its weights, in V and in itself."""
        error = self.underflow * self.largest_value + self.denormal_values + least_result(dtype)
        return np.where(self.kept_keys == 0, 0, error)[..., None]


def logical(problem: Problem, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Writable views with the transposes undone: Q, K and V as [B,heads,position,D], and [B,Hq,Sq,Sk] tensors."""
    swapped = {"q": problem.trans_q, "k": not problem.trans_k, "v": problem.trans_v, "bias": problem.trans_bias}
    views = {}
    for name in arrays.keys() & {*swapped, "scale"}:
        view = arrays[name].reshape(problem.g, -1, *arrays[name].shape[1:])
        views[name] = view.swapaxes(2, 3) if swapped.get(name) else view
    return views


def cache_range(problem: Problem, arrays: Mapping[str, np.ndarray], batch: int) -> slice:
    """The keys that P and L keep. P may be any integer."""
    if problem.last_valid_kv_index is None:
        return slice(0, problem.seq_len_k)
    last, look_back = int(arrays["last_valid_kv_index"][batch]), problem.sliding_window_look_back
    start = 0 if look_back is None else max(last - look_back, 0)
    return slice(start, max(min(last + 1, problem.seq_len_k), start))


def attend(problem: Problem, inputs: Sequence[np.ndarray]) -> Reference:
    """The result for these arguments. P and the offset are read from `inputs`, as a program reads them."""
    arrays = {buffer.name: array for buffer, array in zip(problem.arguments, inputs, strict=True)}
    views = logical(problem, arrays)
    result = Reference.empty((problem.g, problem.num_heads_q, problem.seq_len_q), problem.head_dim_v)
    group = problem.num_heads_q // problem.num_heads_kv
    for batch, kv_head in product(range(problem.g), range(problem.num_heads_kv)):
        seen = cache_range(problem, arrays, batch)
        if seen.start == seen.stop:
            continue
        keys, values = (views[name][batch, kv_head, seen].astype(np.float64) for name in "kv")
        cache = _Cache(seen, keys, values, problem.float_type)
        step = max(_SCORES_AT_ONCE // (seen.stop - seen.start), 1)
        for head, row in product(range(kv_head * group, (kv_head + 1) * group), range(0, problem.seq_len_q, step)):
            where = (batch, head, slice(row, min(row + step, problem.seq_len_q)))
            with np.errstate(all="ignore"):
                _attend_rows(problem, arrays | views, cache, where, result)
    return result


class _Cache:
    """The keys of one KV head that P and L keep."""

    def __init__(self, seen: slice, keys: np.ndarray, values: np.ndarray, dtype: str) -> None:
        self.seen, self.keys, self.values = seen, keys, values
        self.denormals = largest_denormals(values, dtype)
        self.value_sizes = np.abs(values)
        self.largest_value = self.value_sizes.max()
        self.largest_key = np.maximum(keys.max(axis=0), -keys.min(axis=0))


def _attend_rows(
    problem: Problem, data: Mapping[str, np.ndarray], cache: _Cache, where: tuple[int, int, slice], result: Reference
) -> None:
    scores, bound = _scores(problem, data, cache, where)
    kept = _kept_by_row(problem, data, cache.seen, where)
    scores[~kept] = -np.inf
    largest = scores.max(axis=1, keepdims=True)
    largest[largest == -np.inf] = 0
    weights = np.exp(scores - largest)
    total = weights.sum(axis=1, keepdims=True)
    divisor = np.where(total == 0, 1, total)
    result.output[where] = weights @ cache.values / divisor
    result.lse[where] = (np.log(total) + largest)[:, 0]
    result.magnitude[where] = weights @ cache.value_sizes / divisor
    result.largest_value[where] = cache.largest_value
    result.kept_keys[where] = kept.sum(axis=1)
    result.score_bound[where] = bound
    result.underflow[where] = underflow_of(weights, problem.float_type).sum(axis=1) / divisor[:, 0]
    result.denormal_values[where] = weights @ cache.denormals / divisor[:, 0]


def _scores(
    problem: Problem, data: Mapping[str, np.ndarray], cache: _Cache, where: tuple[int, int, slice]
) -> tuple[np.ndarray, np.ndarray]:
    """The scores before the masks, and each row's bound on them."""
    queries = data["q"][where].astype(np.float64)
    scores = queries @ cache.keys.T
    bound = np.abs(queries) @ cache.largest_key
    if problem.dtype == "i8":
        scores = (scores - data["quant_bias"].item()) * data["quant_scale"].item()
        bound = _row_bound(scores)
    if problem.scale is not None:
        scores *= problem.scale
        bound *= abs(problem.scale)
    if problem.with_attn_scale:
        factors = data["scale"][(*where, cache.seen)].astype(np.float64)
        scores *= factors
        bound *= _row_bound(factors)
    if problem.with_attn_bias:
        bias = data["bias"][(*where, cache.seen)].astype(np.float64)
        scores += bias
        bound += _row_bound(bias)
    return scores, bound


def _row_bound(values: np.ndarray) -> np.ndarray:
    return np.abs(values).max(axis=1, where=np.isfinite(values), initial=0)


def _kept_by_row(
    problem: Problem, data: Mapping[str, np.ndarray], seen: slice, where: tuple[int, int, slice]
) -> np.ndarray:
    batch, _, rows = where
    key, row = np.arange(seen.start, seen.stop), np.arange(rows.start, rows.stop)[:, None]
    if not problem.causal:
        return np.ones((len(row), len(key)), bool)
    diagonal = row + (0 if problem.prefix_offset is None else int(data["prefix_offset"][batch]))
    kept = key <= diagonal
    return kept if problem.causal_look_back is None else kept & (key >= diagonal - problem.causal_look_back)
