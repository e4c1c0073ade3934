"""The keywords that scale a quantised tensor: k_scale, v_scale, q_scale and out_scale."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, F32, QUANTISED_TYPES
from rockgen.core.extents import Extent, symbol
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, POSITION, ROW
from rockgen.core.views import View
from rockgen.errors import require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import WIDE_FLOATS, Keywords, checked_number


def cache_scale(
    given: Keywords, call: Call, name: str, cache: Array, entries: Extent, positions: Extent, is_flat: bool = False
) -> View | Extent | None:
    """K's or V's. `is_flat` says that the cache came as [total,heads,D]."""
    if not isinstance(scale := _read(given, call, name), Array):
        return scale
    if len(scale.shape) == 4 - is_flat and scale.shape[-1] != 1:
        scale = _by_group(scale, cache, is_flat)
        return call.view(scale, (entries, cache.shape[HEAD], positions, scale.shape[-1]))
    axes = f"{cache.name}'s batch or pool, heads and keys"
    scale = _broadcast(scale, _by_position(scale, is_flat), cache.shape[:HEAD_DIM], axes)
    per_key = scale.varies_along(POSITION)
    entries = entries if per_key or scale.varies_along(BATCH) else 1
    return call.view(scale, (entries, cache.shape[HEAD], positions if per_key else 1))


def row_scale(
    given: Keywords, call: Call, name: str, q: Array, kv_heads: int, entries: Extent, rows: Extent, is_flat: bool
) -> View | Extent | None:
    """Q's or O's. It may have the heads of K, as FlashAttention's q_descale does."""
    if not isinstance(scale := _read(given, call, name), Array):
        require(name != "out_scale" or given.get(name) != 0, "out_scale must not be 0: the result is divided by it")
        return scale
    arranged = _by_position(scale, is_flat)
    heads = kv_heads if arranged.shape[HEAD:ROW] == (kv_heads,) else q.shape[HEAD]
    scale = _broadcast(scale, arranged, (q.shape[BATCH], heads, q.shape[ROW]), "q's batch, heads and rows")
    return call.view(scale, (entries, heads, rows))


def _read(given: Keywords, call: Call, name: str) -> Array | Extent | None:
    if isinstance(value := given.get(name), Real):
        return call.scalar(symbol(name, F32), checked_number(name, value))
    return given.array(name, WIDE_FLOATS)


def _by_group(scale: Array, cache: Array, is_flat: bool) -> Array:
    groups, columns = scale.shape[-1], cache.shape[HEAD_DIM]
    require(
        DTYPES[cache.dtype] in QUANTISED_TYPES,
        f"{scale.name} cannot vary along the head dim unless {cache.name} is fp8 or int8, got {list(scale.shape)}",
    )
    require(
        groups > 0 and columns % groups == 0,
        f"{scale.name}'s last axis, {groups}, must divide {cache.name}'s head dim, {columns}, into equal groups",
    )
    axes = f"{cache.name}'s batch or pool, heads, keys and groups of columns"
    return _broadcast(scale, scale.axes(None, 1, 0, 2) if is_flat else scale, (*cache.shape[:HEAD_DIM], groups), axes)


def _broadcast(given: Array, arranged: Array, shape: Sequence[int], axes: str) -> Array:
    """An error also names the shape that the caller gave."""
    if arranged.shape == given.shape:
        return arranged.broadcast(shape, axes)
    named = arranged._replace(name=f"{given.name} {list(given.shape)}, read as an array")
    return named.broadcast(shape, axes)._replace(name=given.name)


def _by_position(scale: Array, is_flat: bool) -> Array:
    """A scale has the leading axes of its tensor, or the heads alone."""
    rank = len(scale.shape)
    if rank == (3 if is_flat else 4):
        require(scale.shape[-1] == 1, f"{scale.name} cannot vary along the head dim, got shape {list(scale.shape)}")
        rank -= 1
        scale = scale.axes(*range(rank))
    if rank == 2:
        return scale.axes(None, 1, 0) if is_flat else scale.axes(0, 1, None)
    return scale.axes(None, 0, None) if rank == 1 else scale
