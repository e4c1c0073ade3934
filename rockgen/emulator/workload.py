"""Refuses, before anything is allocated, a call that the emulator would take hours over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from rockgen.errors import RockgenError

MAX_MULTIPLY_ADDS = 2**39
MAX_WRITTEN_BYTES = 2**32
MAX_THREADS = 2**28

_BOUNDS = ("last_valid_kv_index", "prefix_offset")
_LEAST_TILE = 16
_ADVICE = "run it on a GPU, or check a smaller problem of the same kind"


def require_little_work(plan: Any, binding: Any, inputs: Sequence[np.ndarray], scalars: Mapping[str, Any]) -> None:
    """Takes a program's plan, its binding to this call, and the call's arguments."""
    if not plan.launches:
        return
    # The strides of a given result may span far more than is written.
    written = [min(binding.nbytes[index], 8 * prod(binding.shapes[index])) for index in plan.results]
    if (size := sum(written) + binding.workspace_bytes) > MAX_WRITTEN_BYTES:
        raise RockgenError(
            f"too large for the emulator: results and workspace take {size / 2**30:,.1f} GiB, over 4 GiB; {_ADVICE}"
        )
    for step, numbers in zip(plan.steps, binding.launches, strict=True):
        if numbers is not None and (threads := prod(numbers.grid) * prod(step.kernel.block)) > MAX_THREADS:
            raise RockgenError(f"too large for the emulator: a launch of {threads:,} threads, over 2^28; {_ADVICE}")
    arrays = {plan.buffers[index].name: array for index, array in zip(plan.arguments, inputs, strict=False)}
    try:
        work = sum(_multiply_adds(attention, arrays, scalars) for attention in plan.report.get("attentions", ()))
    except (LookupError, TypeError, AttributeError):
        return  # A saved program's report is free in form.
    if work > MAX_MULTIPLY_ADDS:
        raise RockgenError(f"too large for the emulator: about {work:.1e} multiply-adds, over 2^39; {_ADVICE}")


def _multiply_adds(attention: Mapping[str, Any], arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Any]) -> float:
    """An estimate, from the attention's entry in the report. An extent that is None there is that of q or k."""
    heads, depths = attention["numHeadsQ"], (attention["headDimQK"], attention["headDimV"])
    queries = arrays["q"].shape if "q" in arrays else (1, 1, 1, 1)
    batch, rows = attention.get("batch") or queries[0], attention.get("seqLenQ") or queries[-2]
    per_pair = sum(max(depth, _LEAST_TILE) for depth in depths)
    if not attention.get("linear"):
        return batch * heads * rows * max(_keys_per_row(attention, rows, arrays, scalars), _LEAST_TILE) * per_pair
    # Each key and each row meets D features. A causal row meets a band of 2 D of them, and up to D keys.
    keys = attention.get("seqLenK") or arrays["k"].shape[-2]
    positions = attention["numHeadsKV"] * keys + heads * rows * (3 if attention["causal"] else 1)
    return batch * positions * max(depths[0], _LEAST_TILE) * per_pair


def _keys_per_row(
    attention: Mapping[str, Any], rows: int, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Any]
) -> float:
    keys = attention["seqLenK"] or (arrays["k"].shape[-2] if "k" in arrays else 1)
    if "block_table" in arrays:
        keys = arrays["block_table"].shape[-1] * (attention.get("pageSize") or 1)
    elif attention.get("cuSeqlensK"):
        keys /= max([1, *(array.size - 1 for name, array in arrays.items() if name.startswith("cu_seqlens"))])
    limits = [keys, attention["slidingWindowLookBack"], attention["causalLookBack"]]
    if attention["causal"] and not (attention["prefixOffset"] or attention.get("bottomRight")):
        limits.append(rows)
    if attention["lastValidKVIndex"] or attention["prefixOffset"]:
        # A graph's arguments have no names, so there any integers may be the bounds.
        bounds = [array for name, array in arrays.items() if name in _BOUNDS or _is_unnamed_index(name, array)]
        bounds += [np.asarray(scalars[name]) for name in _BOUNDS if name in scalars]
        reach = max((_mean(bound, keys) for bound in bounds), default=keys)
        limits.append(reach + rows * attention["prefixOffset"])
    if "block_mask" in arrays:
        limits.append(keys * _mean(arrays["block_mask"], 1))
    if "block_counts" in arrays:
        limits.append(attention["blockSize"][1] * _mean(arrays["block_counts"], keys))
    return min(limit for limit in limits if limit is not None)


def _is_unnamed_index(name: str, array: np.ndarray) -> bool:
    return name.startswith("arg") and array.dtype in (np.int32, np.int64) and array.size <= 2**20


def _mean(values: np.ndarray, largest: float) -> float:
    """Of at most about a million of them, since a broadcast array can be of any size."""
    sample = values.flat[:: max(values.size >> 20, 1) | 1].astype(np.float64)
    return float(sample.clip(0, largest).mean()) if sample.size else 0.0
