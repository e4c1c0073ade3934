"""rockgen.attention and its kin. docs/serving.md describes their arguments."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from inspect import signature
from typing import Any, Literal

import numpy as np

from rockgen import calls
from rockgen.core.dtypes import FLOAT_TYPES
from rockgen.errors import RockgenError
from rockgen.frontends.append_call import append_call
from rockgen.frontends.backward_call import backward_call
from rockgen.frontends.call import Call
from rockgen.frontends.keywords import attention_call, linear_attention_call
from rockgen.frontends.merge_call import merge_call
from rockgen.program import Program
from rockgen.runtime import host_arrays
from rockgen.runtime.readers import read_array


@calls.launching
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool | Literal["bottom_right"] = False,
    last_valid_kv_index: Any = None,
    sliding_window_look_back: int | None = None,
    prefix_offset: Any = None,
    causal_look_back: int | None = None,
    bias: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    block_table: Any = None,
    first_valid_kv_index: Any = None,
    return_lse: bool = False,
    split_kv: int | None = None,
    out: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cu_seqlens: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    block_mask: Any = None,
    block_counts: Any = None,
    block_indices: Any = None,
    block_size: int | tuple[int, int] = 128,
    key_ranges: Any = None,
    q_scale: Any = None,
    out_scale: Any = None,
    out_dtype: Any = None,
    tree_mask: Any = None,
    key_indices: Any = None,
    arch: str | None = None,
    perf_config: str | None = None,
    dropout_p: float | None = None,
    dropout_seed: Any = None,
) -> Any:
    """softmax(scale * q @ k^T) @ v, for q [B,Hq,Sq,D], k [B,Hkv,Sk,D] and v [B,Hkv,Sk,Dv] with any strides.

    GPU tensors run on their GPU, and NumPy arrays and CPU tensors on the emulator. Meta tensors only fill the cache.
    With `block_table` [B,pages], k and v are [pool,Hkv,page,D]. Returns o, or (o, lse [B,Hq,Sq] in f32).
    """
    return attention_call(locals(), read_array)


@calls.launching
def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    d_lse: Any = None,
    share: Any = None,
    gradients_of: Sequence[str] = (),
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    deterministic: bool = False,
    arch: str | None = None,
    perf_config: str | None = None,
    **keywords: Any,
) -> Any:
    """(dq, dk, dv) of `out, lse = attention(q, k, v, return_lse=True, **keywords)`, from the gradients of those two.

    `gradients_of` names further keywords, such as "bias" and "sinks", whose gradients then follow, in f32.
    For one part of a `merge_attention`, `out` is the merged O, `lse` its own, and `share` its row of softmax(lses, 0).
    docs/training.md describes the call.
    """
    given = locals()
    if unknown := keywords.keys() - signature(attention).parameters.keys():
        raise TypeError(f"attention_backward() got an unexpected keyword argument '{min(unknown)}'")
    return backward_call({**given, **keywords}, read_array)


def compile_attention(
    q: Any, k: Any, v: Any, *, arch: str | None = None, perf_config: str | None = None, **options: Any
) -> Program:
    """Compiles and caches the program that `attention` would run on these arguments, whose elements it never reads."""
    if unknown := options.keys() - signature(attention).parameters.keys():
        raise TypeError(f"compile_attention() got an unexpected keyword argument '{min(unknown)}'")
    call = attention_call({"q": q, "k": k, "v": v, **options}, read_array)
    if call.spec is None:
        raise RockgenError("q has no rows, so there is nothing to compile")
    return calls.compile_call(call, arch, perf_config)


@calls.launching
def linear_attention(q: Any, k: Any, v: Any, *, causal: bool = False, eps: float = 0.0, arch: str | None = None) -> Any:
    """The mean of v under the weights (elu(q) + 1) . (elu(k) + 1), in time linear in the length.

    The arrays are those of `attention`. `eps` is added to each row's sum of weights.
    """
    return linear_attention_call(locals(), read_array)


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    arch: str | None = None,
) -> None:
    """Writes k and v [n,Hkv,D] into the pools [pool,Hkv,page,D], in place, divided by their scales.

    Token i goes to place slots[i] % page of page slots[i] // page, or nowhere if the pool has no such page.
    For a latent cache, v_cache and v are None.
    """
    _append_kv(k_cache, v_cache, k, v, slots, k_scale=k_scale, v_scale=v_scale, arch=arch)


@calls.launching
def _append_kv(
    k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, *, k_scale: Any, v_scale: Any, arch: str | None
) -> Call:
    return append_call(locals(), read_array)


def merge_attention(outputs: Any, lses: Any, *, arch: str | None = None) -> tuple[Any, Any]:
    """Merges partial results over disjoint keys into (o, lse) over all of them.

    Each argument is a list of arrays, or one array whose first axis counts the parts.
    """
    if calls.is_traced((outputs, lses)):
        return calls.as_op("merge_attention", (outputs, lses), {"arch": arch})
    return _merge(_stacked("outputs", outputs), _stacked("lses", lses), arch=arch)


@calls.launching
def _merge(outputs: Any, lses: Any, *, arch: str | None) -> Call:
    return merge_call(locals(), read_array)


def _stacked(name: str, parts: Any) -> Any:
    """One contiguous array, whose first axis counts the parts."""
    if not isinstance(parts, list | tuple):
        read_array(name, parts, FLOAT_TYPES)
        return parts.contiguous() if host_arrays.is_torch(parts) else np.ascontiguousarray(parts)
    arrays = [read_array(name, part, FLOAT_TYPES) for part in parts]
    kinds = {(array.shape, array.dtype, array.device, type(part)) for array, part in zip(arrays, parts, strict=True)}
    if len(kinds) != 1:
        raise RockgenError(f"{name} must hold one or more arrays, all of one shape, type and device")
    return _stacked(name, (sys.modules["torch"] if host_arrays.is_torch(parts[0]) else np).stack(parts))
