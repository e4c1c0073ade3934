"""Refuses, before anything is allocated, a call that the emulator would take hours over."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

import numpy as np

from rockgen.core.extents import evaluate, frozen
from rockgen.core.masks import BOUNDS, RULES, Masks, VisibleKeys, attribute_name
from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.plan import Plan

MAX_MULTIPLY_ADDS = 2**39
MAX_WRITTEN_BYTES = 2**32
MAX_THREADS = 2**28
MAX_FUSED_ELEMENTS = 2**31

_LEAST_TILE = 16
_BACKWARD_COST = 7 / 2  # In products, beside the forward pass.
_ADVICE = "run it on a GPU, or check a smaller problem of the same kind"


def require_little_work(plan: Plan, binding: Binding, arrays: Mapping[str, np.ndarray]) -> None:
    """`arrays` holds the call's arguments by name."""
    if not plan.launches:
        return
    # The strides of a given result may span far more than is written.
    written = [min(binding.nbytes[index], 8 * prod(binding.shapes[index])) for index in plan.results]
    if (size := sum(written) + binding.workspace_bytes) > MAX_WRITTEN_BYTES:
        raise RockgenError(
            f"too large for the emulator: results and workspace take {size / 2**30:,.1f} GiB, over 4 GiB; {_ADVICE}"
        )
    for step, numbers in binding.launched(plan):
        if (threads := prod(numbers.grid) * prod(step.kernel.block)) > MAX_THREADS:
            raise RockgenError(f"too large for the emulator: a launch of {threads:,} threads, over 2^28; {_ADVICE}")
    given = {name: np.asarray(value) for name, value in binding.scalars.items()} | dict(arrays)
    try:
        work = sum(_multiply_adds(attention, given) for attention in plan.attention_entries)
        work += sum(evaluate(frozen(gemm["multiplyAdds"]), binding.scalars) for gemm in plan.report.get("gemms", ()))
        shapes = [frozen(fused["shape"]) for fused in plan.report.get("fused", ())]
        elements = sum(prod(evaluate(size, binding.scalars) for size in shape) for shape in shapes)
    except (LookupError, TypeError, AttributeError, ValueError):
        return  # A saved program's report is free in form.
    if elements > MAX_FUSED_ELEMENTS:
        raise RockgenError(
            f"too large for the emulator: fused kernels over {elements:,} elements, over 2^31; {_ADVICE}"
        )
    if work > MAX_MULTIPLY_ADDS:
        raise RockgenError(f"too large for the emulator: about {work:.1e} multiply-adds, over 2^39; {_ADVICE}")


def _multiply_adds(attention: Mapping[str, Any], given: Mapping[str, np.ndarray]) -> float:
    """An estimate, from the attention's entry in the report. An extent that is None there is that of q or k."""
    heads, depths = attention["numHeadsQ"], (attention["headDimQK"], attention["headDimV"])
    queries, cache = (given[name].shape if name in given else (1, 1, 1, 1) for name in "qk")
    batch, rows = attention.get("batch") or queries[0], attention.get("seqLenQ") or queries[-2]
    keys = attention.get("seqLenK") or cache[-2]
    per_pair = sum(max(depth, _LEAST_TILE) for depth in depths) * (_BACKWARD_COST if attention.get("backward") else 1)
    if not attention.get("linear"):
        return batch * heads * rows * max(_keys_per_row(attention, rows, keys, given), _LEAST_TILE) * per_pair
    # Each key and each row meets D features. A causal row meets a band of 2 D of them, and up to D keys.
    positions = attention["numHeadsKV"] * keys + heads * rows * (3 if attention["causal"] else 1)
    return batch * positions * max(depths[0], _LEAST_TILE) * per_pair


def _keys_per_row(attention: Mapping[str, Any], rows: int, keys: int, given: Mapping[str, np.ndarray]) -> float:
    if "block_table" in given:
        keys = given["block_table"].shape[-1] * (attention.get("pageSize") or 1)
    elif attention.get("cuSeqlensK"):
        keys //= max([1, *(array.size - 1 for name, array in given.items() if name.startswith("cu_seqlens"))])
    rules: dict[str, Any] = {name: attention.get(attribute_name(name)) for name in RULES}
    # A graph's arguments have no names, so there any integers may be a bound. The worst choice counts.
    unnamed = [_mean(array, keys) for name, array in given.items() if _is_unnamed_index(name, array)] or [0, keys]
    choices = [[_mean(given[name], keys)] if name in given else {min(unnamed), max(unnamed)} for name in BOUNDS]
    bounds = [dict(zip(BOUNDS, map(int, choice), strict=True)) for choice in product(*choices)]
    scores = max(VisibleKeys(Masks(**rules), choice.__getitem__, rows, keys).score_count() for choice in bounds)
    limits = [scores / max(rows, 1)]
    if "block_mask" in given:
        limits.append(keys * _mean(given["block_mask"], 1))
    if "block_counts" in given:
        limits.append(attention["blockSize"][1] * _mean(given["block_counts"], keys))
    return min(limits)


def _is_unnamed_index(name: str, array: np.ndarray) -> bool:
    return name.startswith("arg") and array.dtype in (np.int32, np.int64) and array.size <= 2**20


def _mean(values: np.ndarray, largest: float) -> float:
    """Of at most about a million of them, since a broadcast array can be of any size."""
    sample = values.flat[:: max(values.size >> 20, 1) | 1].astype(np.float64)
    return float(sample.clip(0, largest).mean()) if sample.size else 0.0
