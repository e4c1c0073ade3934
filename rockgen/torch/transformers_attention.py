"""Transformers' attention interface. It runs once per layer and token, so the usual path is kept short."""

from __future__ import annotations

from typing import Any

import torch

import rockgen
from rockgen.errors import RockgenError
from rockgen.torch import custom_ops, fallback, sdpa
from rockgen.torch.transformers_masks import Bounds

# With these a model leaves it to the kernel to choose the keys, and its eager attention would ignore them too.
_KEY_SELECTIONS = ("indices", "block_indices", "cache")


def attention_forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Returns the output as [B,Sq,Hq,Dv], and no attention weights unless PyTorch computed them."""
    for name in _KEY_SELECTIONS:
        if kwargs.get(name) is not None:
            raise RockgenError(f"{type(module).__name__} picks its keys with `{name}`: use another attn_implementation")
    query, key, value = sdpa.autocast(query, key, value)
    rows, mask = query.shape[-2], attention_mask
    if mask is None and rows > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        mask = Bounds((query.shape[0], 1, rows, key.shape[-2]), query.dtype, query.device)
        mask.offset = 0
    is_bounds = type(mask) is Bounds
    if is_bounds and (mask.shape[3] != key.shape[-2] or mask.shape[2] not in (1, rows)):
        raise RockgenError(
            f"{type(module).__name__} has {rows} rows and {key.shape[-2]} keys, but made its mask for "
            f"{mask.shape[2]} and {mask.shape[3]}: use another attn_implementation"
        )
    if is_bounds and mask.shape[2] != rows:
        mask, is_bounds = mask.explicit(), False

    reason = fallback.refusal(query, key, value, s_aux, position_bias, None if is_bounds else mask)
    if dropout:
        reason = fallback.DROPOUT
    elif kwargs.get("output_attentions"):
        reason = "output_attentions asks for the attention weights, which our kernels never store"
    elif query.dim() != 4 or key.dim() != 4 or not query.dtype == key.dtype == value.dtype:
        reason = "its operands are not 4D tensors of one type"
    if reason is not None:
        fallback.notify(f"{type(module).__name__} stays with PyTorch: {reason}", getattr(module, "config", module))
        mask = _additive(mask.explicit() if is_bounds else mask, query)
        return _eager(query, key, value, mask, position_bias, scaling, softcap, s_aux, dropout)

    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "bias": mask}
    if is_bounds:
        options["prefix_offset"], options["causal_look_back"], options["bias"] = mask.offset, mask.look_back, mask.kept
        options["first_valid_kv_index"], options["last_valid_kv_index"] = mask.first, mask.last
    if position_bias is not None:
        options["bias"] = _joined(position_bias, options["bias"])
    if torch.compiler.is_compiling() or type(query) is not torch.Tensor or not query.is_cuda or _is_recorded():
        return custom_ops.attention(query, key, value, rows_first=True, **options).transpose(1, 2), None
    if rows == 1:
        return rockgen.attention(query, key, value, **options).transpose(1, 2), None
    output = query.new_empty((query.shape[0], rows, query.shape[1], value.shape[3]))
    rockgen.attention(query, key, value, out=output.transpose(1, 2), **options)
    return output, None


def _is_recorded() -> bool:
    """A tracer sees only what passes through the dispatcher."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def _joined(bias: Any, mask: Any) -> Any:
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _additive(mask: Any, like: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, like.new_zeros(()), torch.finfo(like.dtype).min)


def _eager(
    query: Any, key: Any, value: Any, mask: Any, bias: Any, scale: Any, softcap: Any, sinks: Any, dropout: float
) -> tuple[Any, Any]:
    """What the models' own eager attention computes, in its order, so that a seed drops the same weights."""
    key, value = (
        tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)
        if tensor.shape[-3] != query.shape[-3]
        else tensor
        for tensor in (key, value)
    )
    scores = query @ key.to(query.dtype).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for added in (bias, mask):
        scores = scores if added is None else scores + added
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[-2]]
    weights = torch.nn.functional.dropout(weights.to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
