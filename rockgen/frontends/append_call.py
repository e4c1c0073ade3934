"""Checks the arguments of rockgen.append_kv, and makes its call."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from rockgen.core.append_spec import AppendSpec, CacheWrite
from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, FLOAT_TYPES, INDEX_TYPES, QUANTISED_TYPES
from rockgen.core.extents import MAX_EXTENT
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, POSITION
from rockgen.errors import require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import Keywords, Read, require_writable
from rockgen.frontends.scale_keywords import cache_scale

_STORED_TYPES = (*FLOAT_TYPES, *QUANTISED_TYPES)


def append_call(keywords: Mapping[str, Any], read: Read) -> Call:
    given = Keywords(keywords, read)
    has_values = given.get("v_cache") is not None
    require(has_values == (given.get("v") is not None), "give both v_cache and v, or neither for a latent cache")
    require(has_values or given.get("v_scale") is None, "v_scale needs v_cache and v")
    slots = read("slots", keywords["slots"], INDEX_TYPES, True)
    require(len(slots.shape) == 1, f"slots must have shape [n], got {list(slots.shape)}")
    pairs = [_checked_pair(given, name, slots.shape[0]) for name in "kv"[: 1 + has_values]]
    first, last = pairs[0][1], pairs[-1][1]
    for axis, word in ((BATCH, "pages"), (POSITION, "keys in a page")):
        sizes = first.shape[axis], last.shape[axis]
        require(sizes[0] == sizes[1], f"k_cache has {sizes[0]} {word}, but v_cache has {sizes[1]}")
    call = Call(first.device, [cache for _, cache in pairs])
    for array in (slots, *(array for pair in pairs for array in pair)):
        call.check_device(array)
    if 0 in (*slots.shape, *first.shape, *last.shape):
        return call
    require(
        not has_values or first.address != last.address,
        "v_cache starts where k_cache does: for a latent cache, pass None as v_cache and v",
    )
    most = MAX_EXTENT // max(prod(new.shape[1:]) for new, _ in pairs)
    tokens, pool = call.extent("tokens", slots.shape[0], 1024, high=most), call.extent("pool", first.shape[BATCH], 1024)
    writes = []
    for new, cache in pairs:
        leading = pool, cache.shape[HEAD], cache.shape[POSITION]
        scale = cache_scale(given, call, f"{new.name}_scale", cache, pool, cache.shape[POSITION])
        writes.append(CacheWrite(call.rows(new, tokens, new.shape[1]), call.rows(cache, *leading), scale))
    call.spec = AppendSpec(call.view(slots, (tokens,)), tuple(writes))
    return call


def _checked_pair(given: Keywords, name: str, tokens: int) -> tuple[Array, Array]:
    """The new elements, and their cache."""
    new, cache = (given.read(own, given.get(own), _STORED_TYPES, False) for own in (name, f"{name}_cache"))
    require(len(cache.shape) == 4, f"{cache.name} must have shape [pool,Hkv,page,D], got {list(cache.shape)}")
    wanted = tokens, cache.shape[HEAD], cache.shape[HEAD_DIM]
    require(new.shape == wanted, f"{name} must have shape [n,Hkv,D] = {list(wanted)}, got {list(new.shape)}")
    require(
        DTYPES[new.dtype] in FLOAT_TYPES or (new.dtype == cache.dtype and given.get(f"{name}_scale") is None),
        f"{name} is {DTYPES[new.dtype].array_name}, which is stored as it is: {cache.name} must have that type, "
        f"and {name}_scale must be None",
    )
    require_writable(cache)
    return new, cache
