"""FlashAttention-3 and FlashInfer, called as serving engines call them."""

from __future__ import annotations

import math
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch

from rockgen.bench.case import Case
from rockgen.bench.peer_data import (
    BAND,
    FP8_CACHE,
    PACKED,
    PAGES,
    Band,
    NotApplicable,
    SetUp,
    band_of,
    by_token,
    dense_operands,
    integers,
    require_only,
)
from rockgen.bench.shapes import Shape
from rockgen.core.extents import ceil_div

_FEATURES = (*BAND, "bottom_right", *PAGES, *PACKED, *FP8_CACHE, "softcap", "fp8_queries")
_FLASHINFER_HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
_WORKSPACE_BYTES = 3 << 29  # FlashInfer's partial results.
_USUAL_PAGE = 16


@cache
def _imported(*names: str) -> Any:
    """The first of these modules that is installed, or why there is none. A failed import is slow to repeat."""
    try:
        return next(
            (import_module(name) for name in names if find_spec(name)), f"{' or '.join(names)} is not installed"
        )
    except Exception as error:
        return f"cannot be imported: {error}"


def _library(*names: str) -> Any:
    if isinstance(module := _imported(*names), str):
        raise NotApplicable(module)
    return module


def _starts(counts: list[int], device: str) -> Any:
    return integers(accumulate(counts, initial=0), device)


def _as_ours(case: Case, output: Any) -> Any:
    """[B,S,H,Dv] or [total,H,Dv] as [B,H,S,Dv]."""
    batch, heads, rows, depth = case.shape.arrays["out"].shape
    return output.view(batch, rows, heads, depth).transpose(1, 2)


def flash_attention_3(case: Case) -> SetUp:
    """On a dense cache, since not every build has pages. It picks its own number of splits."""
    require_only(case, *_FEATURES)
    if case.shape.fp8_queries and case.problem.kv_scale != "tensor":
        raise NotApplicable("has no call here for fp8 queries without a scale per tensor")
    problem, spec, band = case.problem, case.spec, band_of(case)
    library = _library("flash_attn_interface", "fa3_fwd_interface")
    operands, note = dense_operands(case)
    q, k = map(by_token, operands[:2])
    options: dict[str, Any] = {"softmax_scale": spec.scale, "causal": band.causal, "softcap": problem.softcap or 0.0}
    if band.look_back is not None:
        options["window_size"] = band.look_back, 0
    if case.shape.fp8_queries:
        per_head = torch.ones(spec.batch, spec.kv_heads, device=case.device)
        options |= {f"{name}_descale": per_head * case.scales[f"{name}_scale"] for name in "qkv"}
    if problem.cu_seqlens_q or problem.cu_seqlens_k:
        q = q.flatten(0, 1)
        options |= {"cu_seqlens_q": _starts(band.rows, case.device), "max_seqlen_q": max(band.rows)}
    if problem.latent_v:
        # It takes the columns that are also V apart from the others.
        cut = spec.head_dim_v
        q, k, v, options["qv"] = q[..., cut:], k[..., cut:], k[..., :cut], q[..., :cut]
    else:
        v = by_token(operands[2])
    lengths = problem.last_valid_kv_index and integers(band.keys, case.device)
    if problem.cu_seqlens_k:
        options |= {"cu_seqlens_k": integers(problem.cu_seqlens_k, case.device), "max_seqlen_k": max(band.keys)}
        run = partial(library.flash_attn_varlen_func, q, k[0], v[0], seqused_k=lengths, **options)
    else:
        run = partial(library.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, **options)
    return SetUp(lambda: _as_ours(case, run()), note)


def flashinfer_refusal(shape: Shape, backend: str) -> str | None:
    """What would otherwise show only after a minute of compiling."""
    problem = shape.problem
    if problem.latent_v:
        is_plain = not (problem.kv_type or problem.softcap or shape.spec.masks.look_backs or problem.num_heads_kv > 1)
        return None if is_plain else "has no call here for a latent cache with other features"
    if (problem.head_dim_qk, problem.head_dim_v) not in _FLASHINFER_HEAD_DIMS:
        return "has no kernel for these head dims"
    if problem.kv_scale not in (None, "tensor"):
        return f"has no call here for a scale per {problem.kv_scale}"
    if backend == "fa2" and shape.fp8_queries:
        return "has no fp8 products on Hopper"
    if backend == "fa3" and problem.kv_type and not shape.fp8_queries:
        return "takes an fp8 cache only with fp8 queries"
    return None


def flashinfer(case: Case, backend: str) -> SetUp:
    """Planned here, outside the timing. Its decode on tensor cores is its prefill kernel."""
    require_only(case, *_FEATURES)
    if refusal := flashinfer_refusal(case.shape, backend):
        raise NotApplicable(refusal)
    band, library = band_of(case), _library("flashinfer")
    workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)
    q = by_token(case.q).flatten(0, 1)
    output = torch.empty(*q.shape[:2], case.spec.head_dim_v, dtype=case.new_output().dtype, device=case.device)
    plan = _plan_latent if case.problem.latent_v else _plan_prefill
    run = partial(plan(library, workspace, backend, case, band, q), out=output)
    return SetUp(lambda: _as_ours(case, run()))


def _pages(case: Case, band: Band) -> tuple[int, Any, Any]:
    """The page size, where each sequence's pages start in their list, and the list. A dense cache is cut into pages."""
    if case.problem.cu_seqlens_k:
        raise NotApplicable("has no call here for packed keys in pages")
    page, table = case.problem.page_size, case.tensors.get("block_table")
    if not page or table is None:
        page = math.gcd(case.spec.key_count, _USUAL_PAGE)
        table = torch.arange(case.spec.batch * case.spec.key_count // page, dtype=torch.int32).view(case.spec.batch, -1)
    counts = [ceil_div(keys, page) for keys in band.keys]
    is_listed = torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]
    # The pages before a window are absent from our table, and masked by theirs.
    return page, _starts(counts, case.device), table.cpu()[is_listed].clamp(min=0).to(case.device)


def _plan_latent(library: Any, workspace: Any, backend: str, case: Case, band: Band, q: Any) -> partial[Any]:
    spec, (page, starts, pages) = case.spec, _pages(case, band)
    rows, lengths = _starts(band.rows, case.device), integers(band.keys, case.device)
    wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    wrapper.plan(
        metadata=library.mla.MLAPlanMetadata.csr(rows, starts, pages, lengths),
        num_heads=spec.heads,
        head_dim_ckv=spec.head_dim_v,
        head_dim_kpe=spec.head_dim - spec.head_dim_v,
        page_size=page,
        causal=band.causal,
        sm_scale=spec.scale,
        q_data_type=q.dtype,
        kv_data_type=case.k.dtype,
    )
    return partial(wrapper.run, query=q, kv_cache=by_token(case.k).view(-1, page, spec.head_dim))


def _plan_prefill(library: Any, workspace: Any, backend: str, case: Case, band: Band, q: Any) -> partial[Any]:
    problem, spec, rows = case.problem, case.spec, _starts(band.rows, case.device)
    options = {
        "num_qo_heads": spec.heads,
        "num_kv_heads": spec.kv_heads,
        "head_dim_qk": spec.head_dim,
        "head_dim_vo": spec.head_dim_v,
        "causal": band.causal,
        "sm_scale": spec.scale,
        "window_left": -1 if band.look_back is None else band.look_back,
        "logits_soft_cap": problem.softcap,
        "q_data_type": q.dtype,
        "kv_data_type": case.k.dtype,
        "o_data_type": case.new_output().dtype,
    }
    caches = [by_token(cache).flatten(0, 1) for cache in (case.k, case.v)]
    if problem.page_size or problem.last_valid_kv_index:
        page, starts, pages = _pages(case, band)
        in_last_page = integers(((keys - 1) % page + 1 for keys in band.keys), case.device)
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        wrapper.plan(rows, starts, pages, in_last_page, page_size=page, **options)
        caches = [tuple(cache.unflatten(0, (-1, page)) for cache in caches)]
    else:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend=backend)
        wrapper.plan(rows, _starts(band.keys, case.device), **options)
    if case.shape.fp8_queries:
        # Only by position do the scales reach the fp8 kernel.
        return partial(wrapper.run, q, *caches, *(case.scales[f"{name}_scale"] for name in "qkv"))
    return partial(wrapper.run, q, *caches, **case.scales)
