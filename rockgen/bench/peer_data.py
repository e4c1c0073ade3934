"""A case as a peer takes it: its operands, converted before the timing where the peer needs that, and its mask."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from rockgen.bench.case import Call, Case, pages_of
from rockgen.bench.shapes import SIZES
from rockgen.core.masks import RULES
from rockgen.frontends.problem_fields import FLAGS

# Groups of a Problem's fields.
_PLAIN = (*SIZES, "dtype", "scale", "trans_k", "dynamic", "latent_v")
BAND = ("causal", "last_valid_kv_index", *(name for name, rule in RULES.items() if rule.kind is int))
PAGES, FP8_CACHE = ("page_size", "pool_layout"), ("kv_type", "kv_scale")
PACKED, BIAS = ("cu_seqlens_q", "cu_seqlens_k"), ("with_attn_bias", "bias_broadcast")


class NotApplicable(Exception):
    """The peer has no sensible way to compute this shape, or the benchmark has no call for it."""


class SetUp(NamedTuple):
    call: Call
    note: str | None = None
    """How the peer's data differ from ours."""


class Band(NamedTuple):
    """A mask that ends at each sequence's last key. With `causal`, the last row's diagonal is there."""

    causal: bool
    look_back: int | None
    rows: list[int]
    keys: list[int]


def require_only(case: Case, *features: str) -> None:
    """For a peer that is given these fields of a Problem beside the plain ones, and perhaps "fp8_queries"."""
    if case.shape.fp8_queries and "fp8_queries" not in features:
        raise NotApplicable("has no call here for fp8 queries")
    if others := [name for name in case.problem.given if name not in (*_PLAIN, *features)]:
        raise NotApplicable(f"has no call here for -{FLAGS[others[0]].name}")


def band_of(case: Case) -> Band:
    spec, last = case.spec, case.problem.last_valid_kv_index
    entries = [spec.entry(number, case.problem.lengths) for number in range(spec.batch)]
    rows = [len(entry.rows) for entry in entries]
    keys = [index + 1 for index in last] if last else [len(entry.keys) for entry in entries]
    if spec.masks.causal and not spec.masks.bottom_right and rows != keys:
        raise NotApplicable("its causal mask ends at the last key")
    if len(spec.masks.look_backs) > 1 or (spec.masks.sliding_window_look_back and max(rows) > 1):
        raise NotApplicable("its window moves with the row")
    return Band(spec.masks.causal, next(iter(spec.masks.look_backs.values()), None), rows, keys)


def dense_operands(case: Case) -> tuple[list[Any], str | None]:
    """Q, and a K and V that lie in no pages and have Q's type, as [B,H,S,D]. The note says what was changed."""
    table, widens = case.tensors.get("block_table"), case.k.dtype != case.q.dtype

    def dense(name: str) -> Any:
        cache = case.tensors[name]
        if widens:
            scale: Any = case.tensors.get(f"{name}_scale", case.scales.get(f"{name}_scale", 1))
            if torch.is_tensor(scale):
                scale = scale[:, None, None] if scale.ndim == 1 else scale[..., None]
            cache = cache.to(case.q.dtype).mul_(scale)
        if table is None:
            return cache
        return pages_of(cache, table.clamp(min=0).flatten()).view(len(table), -1, *cache.shape[1::2]).transpose(1, 2)

    k = dense("k")
    v = k[..., : case.spec.head_dim_v] if case.problem.latent_v and not widens else dense("v")
    changes = ["dense"] * (table is not None) + [case.problem.dtype] * widens
    return [case.q, k, v], f"reads a {' '.join(changes)} copy of the cache" if changes else None


def by_token(tensor: Any) -> Any:
    """[B,H,S,D] as a contiguous [B,S,H,D], which is no copy in a served shape."""
    return tensor.transpose(1, 2).contiguous()


def integers(values: Any, device: str) -> Any:
    return torch.tensor(list(values), dtype=torch.int32, device=device)
