"""FlashAttention 2's public functions, with its arguments, layouts and results. See docs/flash-attn.md."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

import rockgen
from rockgen.errors import RockgenError, require
from rockgen.torch import custom_ops
from rockgen.torch.targeting import run_or_trace
from rockgen.torch.transforms import needs_gradient
from rockgen.torch.windows import window_masks

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [B,Sq,Hq,D], and k and v are [B,Sk,Hkv,D]. Returns [B,Sq,Hq,D]."""
    _check(4, q=q, k=k, v=v)
    options = _scores(softmax_scale, softcap, alibi_slopes) | _training(dropout_p, deterministic, q, k, v, alibi_slopes)
    out, lse = _attend(q, k, v, _window(causal, window_size), return_attn_probs, options)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [B,Sk,2,Hkv,D]."""
    others = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 5)
    return flash_attn_func(q, k, v, *others)


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B,S,3,H,D]."""
    others = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *others)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """q is [total,Hq,D]. So are k and v, or they are pools [pool,page,Hkv,D]. The longest lengths are not needed."""
    _check(3, q=q)
    _check(3 if block_table is None else 4, k=k, v=v)
    _check(1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        sizes = f"{cu_seqlens_q.shape[0]} and {cu_seqlens_k.shape[0]}"
        raise RockgenError(f"cu_seqlens_q and cu_seqlens_k must both have B + 1 entries, got {sizes}")
    options = _scores(softmax_scale, softcap, alibi_slopes) | {"cu_seqlens_q": cu_seqlens_q}
    options |= _training(dropout_p, deterministic, q, k, v, alibi_slopes)
    if block_table is None:
        k, v, options["cu_seqlens_k"] = k[None], v[None], cu_seqlens_k
    else:
        options |= {"block_table": block_table, "last_valid_kv_index": cu_seqlens_k.diff() - 1}
    out, lse = _attend(q[None], k, v, _window(causal, window_size), return_attn_probs, options)
    return (out.squeeze(0), lse[0], q.new_empty(0)) if return_attn_probs else out.squeeze(0)


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [total,2,Hkv,D]."""
    others = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *others)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [total,3,H,D]."""
    others = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *others)


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v [B,n,Hkv,D] into the caches from `cache_seqlens` on, in place, and attends over the caches.

    The caches are [entries,length,Hkv,D], or with `block_table` pools [pool,page,Hkv,D].
    """
    _check(4, q=q, k_cache=k_cache, v_cache=v_cache)
    if needs_gradient(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes):
        raise RockgenError("an input requires a gradient, but flash_attn_with_kvcache has none: use torch.no_grad()")
    batch, window, lengths = q.shape[0], _window(causal, window_size), cache_seqlens
    if isinstance(cache_seqlens, Integral):
        lengths = torch.full((batch,), int(cache_seqlens), dtype=torch.int32, device=q.device)
    _check_per_sequence(q, cache_seqlens=lengths, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    options = _scores(softmax_scale, softcap, alibi_slopes)
    if cache_batch_idx is not None:
        require(block_table is None, "cache_batch_idx cannot be combined with block_table")
        block_table = cache_batch_idx[:, None]  # Each entry of the cache is one page.
    if block_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    else:
        _check(2, block_table=block_table)
        _check_indices(q, "block_table", block_table)
    if (entries := (k_cache if block_table is None else block_table).shape[0]) != batch:
        holder = "k_cache" if block_table is None else "block_table"
        raise RockgenError(f"q has batch size {batch}, but {holder} has {entries}")

    is_rotary = rotary_cos is not None or rotary_sin is not None
    if k is not None or v is not None:
        _check(4, k=k, v=v)
        require(lengths is not None, "k and v need cache_seqlens, which says where to write them")
        if k.shape[0] != batch or k.shape[:2] != v.shape[:2]:
            raise RockgenError(f"k and v must be [B,n,Hkv,D] with B = {batch}, got {list(k.shape)} and {list(v.shape)}")
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        taken = int(cache_seqlens) if isinstance(cache_seqlens, Integral) else 0
        if not 0 <= taken <= capacity - k.shape[1]:
            raise RockgenError(f"the cache holds {capacity} tokens, so {k.shape[1]} more do not fit after {taken}")
        starts = lengths[:, None].long()
        places = starts + torch.arange(k.shape[1], device=q.device)
        if is_rotary:
            _check_rotary(rotary_cos, rotary_sin, capacity, q.shape[3])
            steps = torch.arange(q.shape[1], device=q.device) if max(window) >= 0 else 0
            q = _rotated(q, rotary_cos, rotary_sin, starts + steps, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, places, rotary_interleaved)
        slots = _slots(places, block_table, k_cache.shape[1], capacity)
        pools = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        run_or_trace(rockgen.append_kv, *pools, k.flatten(0, 1), v.flatten(0, 1), slots.flatten())
        lengths = lengths + k.shape[1]
    else:
        require(not is_rotary, "rotary_cos and rotary_sin need the new k and v")

    options = options | {
        "block_table": block_table,
        "last_valid_kv_index": None if lengths is None else lengths - 1,
        "first_valid_kv_index": cache_leftpad,
        "split_kv": num_splits if num_splits > 0 else None,
    }
    out, lse = _attend(q, k_cache, v_cache, window, return_softmax_lse, options)
    return (out, lse) if return_softmax_lse else out


def _described(value: Any) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__


def _check(axes: int, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != axes:
            raise RockgenError(f"{name} must be a {axes}D tensor, got {_described(tensor)}")


def _check_per_sequence(q: Any, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            if not isinstance(tensor, torch.Tensor) or tensor.shape != q.shape[:1]:
                raise RockgenError(f"{name} must be a tensor of shape [B] = [{q.shape[0]}], got {_described(tensor)}")
            _check_indices(q, name, tensor)


def _check_indices(q: Any, name: str, tensor: Any) -> None:
    """The attention would refuse these too, but by another name and after the cache has changed."""
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.device != q.device:
        raise RockgenError(f"{name} must be int32 or int64 on {q.device}, got {tensor.dtype} on {tensor.device}")


def _unpacked(name: str, packed: Any, axes: int) -> Any:
    """`name` has a letter for each part."""
    _check(axes, **{name: packed})
    if packed.shape[-3] != len(name):
        raise RockgenError(f"{name} must be [...,{len(name)},heads,D], got {_described(packed)}")
    return packed.unbind(-3)


def _window(causal: bool, sides: Sequence[int]) -> tuple[int, int]:
    if not isinstance(sides, (tuple, list)) or len(sides) != 2 or not all(isinstance(side, Integral) for side in sides):
        raise RockgenError(f"window_size must be two integers (left, right), got {sides!r}")
    return int(sides[0]), 0 if causal else int(sides[1])


def _scores(scale: float | None, softcap: float | None, slopes: Any) -> dict[str, Any]:
    return {"scale": scale, "softcap": softcap if softcap and softcap > 0 else None, "alibi_slopes": slopes}


def _training(dropout_p: float, deterministic: bool, *inputs: Any) -> dict[str, Any]:
    """The options of a call that must go through the op. Inference has none, and takes the shorter way."""
    if dropout_p == 0 and not needs_gradient(*inputs):
        return {}
    return {"dropout_p": dropout_p, "deterministic": bool(deterministic), "rows_first": True}


def _attend(q: Any, k: Any, v: Any, window: tuple[int, int], has_lse: bool, options: dict[str, Any]) -> tuple[Any, Any]:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options = options | window_masks(*window, q, k, options)
    if "rows_first" in options:
        results = custom_ops.attention(q, k, v, return_lse=bool(has_lse), **options)
        out = (results[0] if has_lse else results).transpose(1, 2)
    else:
        out = q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
        results = run_or_trace(rockgen.attention, q, k, v, out=out.transpose(1, 2), return_lse=bool(has_lse), **options)
    # FlashAttention gives a row with no key an LSE of +inf.
    return out, results[1].nan_to_num(torch.nan, torch.inf, torch.inf) if has_lse else None


def _slots(places: Any, table: Any, page: int, capacity: int) -> Any:
    """A token past its sequence's capacity gets no slot, so that it cannot land in another's."""
    if table is None:
        pages = torch.arange(places.shape[0], device=places.device)[:, None]
    else:
        pages = table.gather(1, (places // page).clamp(0, table.shape[1] - 1)).long()
    return torch.where((places >= 0) & (places < capacity), pages * page + places % page, -1)


def _check_rotary(cos: Any, sin: Any, capacity: int, head_dim: int) -> None:
    _check(2, rotary_cos=cos, rotary_sin=sin)
    if cos.shape != sin.shape or cos.shape[0] < capacity or 2 * cos.shape[1] > head_dim:
        raise RockgenError(
            f"rotary_cos and rotary_sin must have one shape, with at least the cache's {capacity} positions and at "
            f"most {head_dim // 2} columns, got {list(cos.shape)} and {list(sin.shape)}"
        )


def _rotated(x: Any, cos: Any, sin: Any, places: Any, is_interleaved: bool) -> Any:
    """Turns pairs of x's first columns by the angles at `places` [B,S], in f32."""
    half, places = cos.shape[1], places.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[places][:, :, None].float(), sin[places][:, :, None].float()
    pairs = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if is_interleaved else (slice(half), slice(half, 2 * half))
    first, second, turned = x[..., pairs[0]], x[..., pairs[1]], x.clone()
    turned[..., pairs[0]], turned[..., pairs[1]] = first * cos - second * sin, first * sin + second * cos
    return turned
