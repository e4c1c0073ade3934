"""rockgen.attention in float64. It takes the same arguments, as NumPy arrays, and shares no code with the compiler."""

from __future__ import annotations

from typing import Any

import numpy as np

from rockgen.verify.floats import largest_denormals, underflow_of
from rockgen.verify.reference import Reference

_SCORES_AT_ONCE = 2**20


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, **options: Any) -> Reference:
    """The results have Q's leading axes."""
    call = _Call(q, k, v, {name: value for name, value in options.items() if value is not None})
    rows = call.q.shape[:3]
    result = Reference.empty(rows, v.shape[-1])
    result.lse[...] = np.asarray(call.get("sinks", -np.inf), np.float64).reshape(-1, 1)
    with np.errstate(all="ignore"):
        for entry, head in np.ndindex(call.batch, call.heads):
            _Head(call, entry, head).attend(result)
    return Reference(*(array[0].swapaxes(0, 1) for array in vars(result).values())) if q.ndim == 3 else result


class _Call:
    """Q, K, V and the scales, with four axes."""

    def __init__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, options: dict[str, Any]) -> None:
        self.get = get = options.get
        self.q, self.table = _four_axes(q), get("block_table")
        self.caches = [
            (_four_axes(cache), _scale_per_key(cache, get(name, 1.0)))
            for cache, name in ((k, "k_scale"), (v, "v_scale"))
        ]
        self.row_starts = get("cu_seqlens_q", get("cu_seqlens"))
        self.key_starts = get("cu_seqlens_k", get("cu_seqlens") if self.table is None else None)
        self.batch = len(self.q) if self.row_starts is None else len(self.row_starts) - 1
        self.heads = self.q.shape[1]
        self.keys = self.caches[0][0].shape[2] * (1 if self.table is None else np.shape(self.table)[1])
        self.weight_type = "f16" if v.itemsize == 1 and q.itemsize == 2 else q.dtype


def _four_axes(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(0, 1)[None] if array.ndim == 3 else array


def _scale_per_key(cache: np.ndarray, given: Any) -> np.ndarray:
    scale = np.asarray(given, np.float64)
    scale = scale[None] if scale.ndim == 1 else scale
    scale = scale.reshape(scale.shape + (1,) * (cache.ndim - scale.ndim))
    return _four_axes(np.broadcast_to(scale, (*cache.shape[:-1], 1)))


def _span(starts: Any, entry: int, length: int) -> tuple[int, range]:
    """Where a sequence lies: the index on the first axis, and the positions."""
    return (entry, range(length)) if starts is None else (0, range(length)[starts[entry] : starts[entry + 1]])


class _Head:
    """One query head of one sequence, and the keys that P, L and F leave it."""

    def __init__(self, call: _Call, entry: int, head: int) -> None:
        self.call, self.entry, self.head, get = call, entry, head, call.get
        self.row_owner, self.rows = _span(call.row_starts, entry, call.q.shape[2])
        self.key_owner, keys = _span(call.key_starts, entry, call.keys)
        last = self._bound("last_valid_kv_index", len(keys) - 1)
        first = max(self._bound("first_valid_kv_index", 0), last - get("sliding_window_look_back", 2**80), 0)
        self.key = np.arange(min(first, len(keys)), max(min(last + 1, len(keys)), 0))
        self.is_past_pool = np.zeros(len(self.key), bool)
        if call.table is not None:
            pool, _, page_size, _ = call.caches[0][0].shape
            pages = np.asarray(call.table)[entry, self.key // page_size]
            self.key, self.pages = self.key[pages >= 0], pages[pages >= 0]
            self.is_past_pool = self.pages >= pool
        self.positions = keys.start + self.key
        self.keys, self.values = (self._read(*cache) for cache in call.caches)
        self.is_causal = get("causal") or get("prefix_offset") is not None or get("causal_look_back") is not None
        self.offset = self._bound("prefix_offset", 0)
        if not self.is_causal or get("causal") == "bottom_right":
            self.offset = min(max(last + 1, 0), len(keys)) - len(self.rows)

    def _own(self, array: Any, rank: int = 0) -> np.ndarray:
        """This head's part of an array that broadcasts to [B,Hq] and `rank` more axes."""
        trailing = ((1,) * rank + np.shape(array))[np.ndim(array) :]
        return np.broadcast_to(array, (self.call.batch, self.call.heads, *trailing))[self.entry, self.head]

    def _bound(self, name: str, default: int) -> int:
        value = np.asarray(self.call.get(name, default))
        return int(self._own(value[:, None] if value.ndim == 1 else value))

    def _read(self, cache: np.ndarray, scale: np.ndarray) -> np.ndarray:
        owner: int | np.ndarray = self.key_owner
        positions = self.positions
        if self.call.table is not None:
            owner, positions = np.where(self.is_past_pool, 0, self.pages), self.key % cache.shape[2]
        where = owner, self.head * cache.shape[1] // self.call.heads, positions
        return np.where(self.is_past_pool[:, None], 0, cache[where].astype(np.float64) * scale[where])

    def attend(self, result: Reference) -> None:
        step = max(_SCORES_AT_ONCE // max(len(self.key), 1), 1)
        for start in range(0, len(self.rows) if len(self.key) else 0, step):
            rows = self.rows[start : start + step]
            where = self.row_owner, self.head, slice(rows.start, rows.stop)
            scores, bound = self._scores(where, np.arange(start, start + len(rows))[:, None])
            kept = scores != -np.inf
            scores[kept & self.is_past_pool] = np.nan
            result.sees_past_pool[where] = (kept & self.is_past_pool).any(axis=1)
            values = np.where(kept.any(axis=0)[:, None], self.values, 0)
            largest = scores.max(axis=1, keepdims=True)
            relative = np.where(kept, np.exp(scores - largest), 0)
            result.lse[where] = np.logaddexp(result.lse[where], largest[:, 0] + np.log(relative.sum(axis=1)))
            weights = np.where(kept, np.exp(scores - result.lse[where][:, None]), 0)
            result.output[where], result.magnitude[where] = weights @ values, weights @ np.abs(values)
            result.kept_keys[where], result.largest_value[where] = kept.sum(axis=1), np.abs(values).max(initial=0)
            result.score_bound[where] = bound.max(axis=1, where=kept, initial=0)
            lost = underflow_of(relative, self.call.weight_type) * weights.max(axis=1, keepdims=True)
            # A sink can be the largest score too. The keys are weighed against it in f32.
            result.underflow[where] = np.maximum(lost, underflow_of(weights, "f32")).sum(axis=1)
            result.denormal_values[where] = weights @ largest_denormals(values, self.call.weight_type)

    def _scores(self, where: tuple[int, int, slice], row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores, with -inf for a hidden key, and the sum of the sizes of each one's terms."""
        get, queries = self.call.get, self.call.q[where].astype(np.float64)
        queries *= get("scale", queries.shape[1] ** -0.5)
        scores, bound = queries @ self.keys.T, np.abs(queries) @ np.abs(self.keys).T
        distance = row + self.offset - self.key
        kept = self._in_present_block(row)
        if self.is_causal:
            kept = kept & (distance >= 0) & (distance <= get("causal_look_back", np.inf))
        if (cap := get("softcap")) is not None:
            scores = cap * np.tanh(scores / cap)
        terms = []
        if (slopes := get("alibi_slopes")) is not None:
            terms.append(-float(self._own(slopes)) * np.abs(distance))
        if (bias := get("bias")) is not None:
            bias = np.broadcast_to(bias, (*self.call.q.shape[:3], self.call.keys))[where][:, self.positions]
            if bias.dtype == bool:
                kept = kept & bias
            else:
                terms.append(bias.astype(np.float64))
        return np.where(kept, scores + sum(terms), -np.inf), bound + sum(map(np.abs, terms))

    def _in_present_block(self, row: np.ndarray) -> Any:
        get = self.call.get
        rows, keys = np.broadcast_to(get("block_size", 128), 2)
        grid = -(-len(self.rows) // rows), -(-self.call.keys // keys)
        if (mask := get("block_mask")) is not None:
            present = np.broadcast_to(self._own(mask, 2), grid)
        elif (indices := get("block_indices")) is not None:
            lists = np.broadcast_to(self._own(indices, 2), (grid[0], np.shape(indices)[-1]))
            counts = np.broadcast_to(self._own(get("block_counts"), 1), grid[:1])
            listed = (blocks[: max(count, 0)] for blocks, count in zip(lists, counts, strict=True))
            present = np.array([np.isin(np.arange(grid[1]), blocks) for blocks in listed])
        else:
            return True
        return present[row // rows, self.key // keys]
