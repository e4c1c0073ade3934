"""A drop-in for torch.nn.functional.scaled_dot_product_attention."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, CausalVariant

from rockgen.torch import fallback
from rockgen.torch.custom_ops import autocast, drawn_seed
from rockgen.torch.transforms import needs_gradient

# The function itself, since a user may put ours in its place in torch.nn.functional.
TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_MATH, _FLASH, _EFFICIENT = map(int, (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's arguments, results and strides. What our kernels cannot take goes to PyTorch, with a warning."""
    query, key, value = autocast(query, key, value)
    given, named = (query, key, value, attn_mask, dropout_p, is_causal), {"scale": scale, "enable_gqa": enable_gqa}
    # There is nothing to compute, and PyTorch has rules of its own for the shape.
    if not torch.compiler.is_compiling() and (query.numel() == 0 or key.numel() == 0 or value.numel() == 0):
        return _torchs(given, named)
    is_bias = isinstance(attn_mask, CausalBias)
    mask, diagonal = (None, _diagonal(attn_mask)) if is_bias else (attn_mask, 0)
    reason = refusal(query, key, value, mask, dropout_p, enable_gqa)
    if needs_gradient(scale):
        reason = "its scale requires a gradient"
    if is_bias and reason is None:
        fits = diagonal == 0 or (attn_mask.seq_len_q, attn_mask.seq_len_kv) == (query.shape[-2], key.shape[-2])
        reason = None if fits and not is_causal else "its CausalBias does not fit its other arguments"
    if reason is None:
        layout = _torchs_layout(query, key, value, mask, dropout_p, is_causal, enable_gqa)
        # Where PyTorch has no fused kernel, it saves neither Q, K nor its result, and a caller may write to those.
        if is_copied := not layout and needs_gradient(query, key, value, mask):
            query, key = query.clone(), key.clone()
        output = attend(query, key, value, mask, is_causal or is_bias, scale, enable_gqa, dropout_p, diagonal, layout)
        return output.clone() if is_copied else output
    if reason == fallback.TANGENTS:
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused kernels have no forward mode either.
            result = _torchs(given, named)
    else:
        result = _torchs(given, named)
    caller = None if torch.compiler.is_compiling() else sys._getframe(1).f_code
    fallback.notify(f"scaled_dot_product_attention stays with PyTorch: {reason}", caller)
    return result


def _torchs(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if isinstance(given[3], CausalBias):  # It answers only to whichever function is now in torch.nn.functional.
        return CausalBias.__torch_function__(torch.nn.functional.scaled_dot_product_attention, (), given, named)
    return TORCH_SDPA(*given, **named)


def _diagonal(bias: Any) -> Any:
    return bias.seq_len_kv - bias.seq_len_q if bias.variant == CausalVariant.LOWER_RIGHT else 0


def _torchs_layout(
    query: Any, key: Any, value: Any, mask: Any, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> dict[str, bool]:
    """The op's options for the strides of the kernel that PyTorch would pick, on which a caller's `view` may rely."""
    if torch.compiler.is_compiling() or type(query) is not torch.Tensor:
        choice = _MATH if dropout_p and not query.is_cuda else _usual_choice(query, key, value, mask, enable_gqa)
    else:
        choice = torch._fused_sdp_choice(query, key, value, mask, dropout_p, bool(is_causal), enable_gqa=enable_gqa)
    return {} if choice == _MATH else {"rows_first": True} if choice == _EFFICIENT else {"like_q": True}


def _usual_choice(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> int:
    """PyTorch's own choice cannot be traced. These are its conditions on shapes and strides."""
    for tensor in (query, key, value):
        if tensor.dim() != 4 or tensor.stride(3) != 1 or tensor.shape[0] != query.shape[0]:
            return _MATH
    has_same_heads = query.shape[1] == key.shape[1] and key.shape[1] == value.shape[1]
    if query.is_meta or not (has_same_heads or enable_gqa):
        return _MATH
    if not query.is_cuda:
        return _FLASH if query.shape[3] == value.shape[3] and (mask is None or mask.dim() in (2, 4)) else _MATH
    return _FLASH if query.dtype != torch.float32 else _EFFICIENT if has_same_heads else _MATH


def refusal(query: Any, key: Any, value: Any, mask: Any, dropout_p: float, enable_gqa: bool) -> str | None:
    if not 0 <= dropout_p <= 1:
        return f"its dropout_p is {dropout_p}"
    if query.is_nested or key.is_nested or value.is_nested:
        return "it has nested tensors"
    if min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa or not query.dtype == key.dtype == value.dtype:
        return "the ranks or types of its operands do not agree"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"its mask is {mask.dtype}"
    if query.shape[-1] == 0 or value.shape[-1] == 0:
        return "a head dim is 0"
    return fallback.refusal(query, key, value, mask)


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float = 0.0,
    diagonal: Any = 0,
    layout: dict[str, bool] | None = None,
) -> Any:
    """The leading axes broadcast, and all but the heads become the batch. With no `layout`, rows and heads follow Q."""
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in (query, key, value))
    if not enable_gqa:
        (heads,) = torch.broadcast_shapes(query.shape[-3:-2], key.shape[-3:-2], value.shape[-3:-2])
        query = query.expand(*query.shape[:-3], heads, -1, -1)
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    query, key, value = (_with_batch(tensor, batch) for tensor in (query, key, value))
    if mask is not None and mask.dim() > 3:
        # A shared mask stays so, and its gradient as small as it is.
        mask = mask.flatten(0, -4) if all(size == 1 for size in mask.shape[:-3]) else _with_batch(mask, batch)
    if layout is None:
        layout = {"rows_first": bool(query.stride(2) > query.stride(1) > 0)}
    options = {**layout, "dropout_p": dropout_p, "dropout_seed": drawn_seed(query.device)} if dropout_p else layout
    output = torch.ops.rockgen.attention.default(
        query, key, value, scale, bool(is_causal), bias=mask, diagonal=None if diagonal == 0 else diagonal, **options
    )
    shape = (*batch, *output.shape[1:])
    return output if rank == 4 else output.reshape(shape[-rank:])


def _with_batch(tensor: Any, batch: Any) -> Any:
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
