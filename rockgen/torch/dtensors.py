"""The attention ops on DTensors. Q's placements decide: each rank attends for its own sequences and heads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from rockgen.core.masks import BOUNDS
from rockgen.core.spec import BATCH, HEAD
from rockgen.core.views import row_major_strides
from rockgen.errors import RockgenError

# Which axes count sequences (b) and heads (h), for operands that broadcast from their last axis.
_AXES = {
    "bias": "bh..",
    "block_mask": "bh..",
    "block_indices": "bh..",
    "block_counts": "bh.",
    "alibi_slopes": "bh",
    "sinks": "h",
    "block_table": "b.",
    "key_ranges": "b..",
    "key_indices": "b..",
    "tree_mask": "b..",
}
_CACHE = ("k", "v", "k_scale", "v_scale")


def register() -> None:
    for name in ("attention", "attention_lse", "attention_backward"):
        torch.library.register_torch_dispatch(getattr(torch.ops.rockgen, name).default, DTensor, _on_shards)


def _on_shards(_kind: Any, op: Any, _types: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
    arguments = dict(zip((item.name for item in op._schema.arguments), given, strict=False)) | dict(named)
    q = arguments["q"]
    if not isinstance(q, DTensor):
        raise RockgenError("q must be a DTensor where another argument is one, as its placements share out the work")
    is_packed = any(name.startswith("cu_seqlens") and value is not None for name, value in arguments.items())
    allowed = [Replicate(), Shard(HEAD), *([] if is_packed else [Shard(BATCH)])]
    if any(placement not in allowed for placement in q.placements):
        raise RockgenError(
            f"q must be replicated or sharded by head, or by batch if it is not packed, got {q.placements}: "
            "to shard a sequence, use rockgen.torch.distributed"
        )
    is_paged = arguments.get("block_table") is not None
    seed = arguments.pop("dropout_seed", None)
    cuts = {
        name: _cuts(name, value, _axes(name, value.dim(), is_packed, is_paged), q)
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor)
    }
    shards = {name: _shard(name, arguments[name], own, q) for name, own in cuts.items()}
    results = op(**arguments | shards, dropout_seed=None if seed is None else _own_seed(seed, q))
    if "gradients_of" in arguments:
        names = "q", "k", "v", *arguments["gradients_of"].split()
        return [_summed(part, arguments[name], cuts[name], q) for name, part in zip(names, results, strict=True)]
    if isinstance(results, torch.Tensor):
        return _joined(results, q)
    return tuple(_joined(result, q) for result in results)


def _axes(name: str, count: int, is_packed: bool, is_paged: bool) -> str:
    if name in _AXES:
        return _AXES[name].rjust(count, ".")[-count:] if count else ""
    if name.startswith("cu_seqlens"):
        return "."
    if name.endswith("_scale") and count == 1:
        return "h"
    if name in ("q", "k", "v", "out", "lse", "d_out", "d_lse", "share", *BOUNDS) or name.endswith("_scale"):
        has_batch = name in BOUNDS or not (is_packed or (is_paged and name in _CACHE))
        return ("bh" if has_batch else ".h")[:count]
    raise RockgenError(f"{name} cannot be combined with DTensors")


def _cuts(name: str, value: Any, axes: str, q: Any) -> dict[Any, Any]:
    """For each way in which q may be sharded, how this tensor then is. It is replicated for the others."""
    # An axis of size 1 broadcasts, unless q's has that size too.
    cuts = {
        Shard(own): Shard(axis)
        for own, letter in ((BATCH, "b"), (HEAD, "h"))
        if (axis := axes.find(letter)) >= 0 and (value.shape[axis] > 1 or q.shape[own] == 1)
    }
    parts = math.prod(
        size for size, placement in zip(q.device_mesh.shape, q.placements, strict=True) if placement == Shard(HEAD)
    )
    # Equal shares of fewer heads are needed to keep each group of query heads with its own.
    if Shard(HEAD) in cuts and (heads := value.shape[axes.index("h")]) != q.shape[HEAD] and heads % parts:
        raise RockgenError(f"q's heads are in {parts} shards, which do not divide {name}'s {heads}: repeat its heads")
    return cuts


def _shard(name: str, value: Any, cuts: Mapping[Any, Any], q: Any) -> Any:
    """The part that goes with this rank's part of q. A plain tensor counts as replicated."""
    mesh = q.device_mesh
    if not isinstance(value, DTensor):
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif value.device_mesh != mesh:
        raise RockgenError(f"{name} must be on q's device mesh")
    return value.redistribute(placements=[cuts.get(own, Replicate()) for own in q.placements]).to_local()


def _own_seed(seed: Any, q: Any) -> Any:
    """Replicas must drop the same weights, whatever each has drawn. Shards, whose indices all start at 0, must not."""
    mesh, seed = q.device_mesh, seed.to_local() if isinstance(seed, DTensor) else seed
    drawn = [Partial("max") if placement.is_replicate() else Replicate() for placement in q.placements]
    number = 0
    for size, place, placement in zip(mesh.shape, mesh.get_coordinate(), q.placements, strict=True):
        number = number * size + place * placement.is_shard()
    return DTensor.from_local(seed, mesh, drawn, run_check=False).full_tensor() + number


def _summed(part: Any, value: Any, cuts: Mapping[Any, Any], q: Any) -> Any:
    """The gradient of `value`. The ranks that read the same elements each have a term of it."""
    placements = [cuts.get(own, Partial() if own.is_shard() else own) for own in q.placements]
    strides = row_major_strides(value.shape)
    whole = DTensor.from_local(part.contiguous(), q.device_mesh, placements, shape=value.shape, stride=strides)
    if not isinstance(value, DTensor):
        return whole.full_tensor()
    return whole.redistribute(placements=[Replicate() if own.is_partial() else own for own in value.placements])


def _joined(shard: Any, q: Any) -> Any:
    """O or the LSE, which have q's leading axes."""
    shape = torch.Size((*q.shape[:-1], *shard.shape[q.dim() - 1 :]))
    strides = row_major_strides(shape)
    return DTensor.from_local(shard.contiguous(), q.device_mesh, q.placements, shape=shape, stride=strides)
