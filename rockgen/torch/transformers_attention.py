"""Transformers' attention interface. It runs once per layer and token, so the usual path is kept short."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import rockgen
from rockgen.errors import RockgenError
from rockgen.torch import custom_ops, fallback, sdpa
from rockgen.torch.transformers_masks import Bounds
from rockgen.torch.transforms import needs_gradient

# With these a model leaves it to the kernel to choose the keys, and its eager attention would ignore them too.
_KEY_SELECTIONS = ("block_indices", "cache")
# Where SDPA cannot take a fallback, PyTorch holds the scores of this many rows at a time.
_ROWS_AT_ONCE = 256
# What the running model's hooks are collecting, for layers that get neither the keyword nor the model's config.
_collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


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
    indices: Any = None,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Returns the output as [B,Sq,Hq,Dv], and no attention weights unless PyTorch computed them."""
    for name in _KEY_SELECTIONS:
        if kwargs.get(name) is not None:
            raise RockgenError(f"{type(module).__name__} picks its keys with `{name}`: use another attn_implementation")
    query, key, value = custom_ops.autocast(query, key, value)
    rows, mask = query.shape[-2], attention_mask
    if mask is None and rows > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        mask = Bounds((query.shape[0], 1, rows, key.shape[-2]), query.dtype, query.device)
        mask.offset = 0
    is_bounds = type(mask) is Bounds
    if is_bounds and (mask.shape[3] not in (1, key.shape[-2]) or mask.shape[2] not in (1, rows)):
        raise RockgenError(
            f"{type(module).__name__} has {rows} rows and {key.shape[-2]} keys, but made its mask for "
            f"{mask.shape[2]} and {mask.shape[3]}: use another attn_implementation"
        )
    if is_bounds and (mask.shape[2] != rows or mask.shape[3] != key.shape[-2]):  # It broadcasts.
        mask, is_bounds = mask.explicit(), False
    if indices is not None:
        message = f"{type(module).__name__} picks its keys with `indices`, which the kernel reads as a whole mask"
        fallback.notify(message, getattr(module, "config", module))
        mask, is_bounds = _only_picked(mask.visible() if is_bounds else mask, indices, key.shape[-2]), False

    reason = fallback.refusal(query, key, value, s_aux, position_bias, None if is_bounds else mask)
    # SDPA has no weights to return and no forward mode, and takes only regular operands.
    is_whole = True
    if _wants_weights(module, kwargs.get("output_attentions")):
        reason = "output_attentions asks for the attention weights, which our kernels never store"
    elif query.dim() != 4 or key.dim() != 4 or not query.dtype == key.dtype == value.dtype:
        reason = "its operands are not 4D tensors of one type"
    elif reason != fallback.TANGENTS:
        is_whole = False
    if reason is not None:
        fallback.notify(f"{type(module).__name__} stays with PyTorch: {reason}", getattr(module, "config", module))
        if not is_whole and softcap is None and s_aux is None:
            return _with_sdpa(query, key, value, mask, position_bias, scaling, dropout), None
        # torch.func cannot pass through a checkpoint.
        if is_whole or torch._C._are_functorch_transforms_active():
            return _eager(slice(None), query, key, value, mask, position_bias, scaling, softcap, s_aux, dropout)
        return _in_parts(query, key, value, mask, position_bias, scaling, softcap, s_aux, dropout), None

    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "bias": mask}
    if is_bounds:
        options["prefix_offset"], options["causal_look_back"], options["bias"] = mask.offset, mask.look_back, mask.kept
        options["first_valid_kv_index"], options["last_valid_kv_index"] = mask.first, mask.last
        if mask.ranges is not None:
            options["key_ranges"] = mask.ranges
    if position_bias is not None:
        options["bias"] = _joined(position_bias, options["bias"])
    if dropout:
        options["dropout_p"] = dropout
    is_plain = type(query) is torch.Tensor and query.is_cuda and not torch.compiler.is_compiling()
    if not is_plain or dropout or _is_recorded() or needs_gradient(query, key, value, s_aux, options["bias"]):
        return custom_ops.attention(query, key, value, rows_first=True, **options).transpose(1, 2), None
    if rows == 1:
        return rockgen.attention(query, key, value, **options).transpose(1, 2), None
    output = query.new_empty((query.shape[0], rows, query.shape[1], value.shape[3]))
    rockgen.attention(query, key, value, out=output.transpose(1, 2), **options)
    return output, None


def _wants_weights(module: Any, asked: bool | None) -> bool:
    if asked:
        return True
    if _collector is not None and (collected := _collector.get()) is not None:
        return any(name.endswith("attentions") for name in collected)
    return asked is None and bool(getattr(getattr(module, "config", None), "output_attentions", False))


def _is_recorded() -> bool:
    """A tracer sees only what passes through the dispatcher."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def _joined(bias: Any, mask: Any) -> Any:
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _only_picked(mask: Any, indices: Any, keys: int) -> Any:
    """`indices` [B,Sq,n] lists the keys of each row. A negative one is no key."""
    picked = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    picked = picked.scatter(-1, torch.where(indices < 0, keys, indices).long(), True)[:, None, :, :keys]
    if mask is None or mask.dtype == torch.bool:
        return picked if mask is None else mask & picked
    return torch.where(picked, mask, torch.finfo(mask.dtype).min)


def _additive(mask: Any, like: Any) -> Any:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, like.new_zeros(()), torch.finfo(like.dtype).min)


def _repeated(tensor: Any, heads: int) -> Any:
    return tensor if tensor.shape[-3] == heads else tensor.repeat_interleave(heads // tensor.shape[-3], -3)


def _with_sdpa(query: Any, key: Any, value: Any, mask: Any, bias: Any, scale: Any, dropout: float) -> Any:
    """As attn_implementation="sdpa" calls it, so that it picks the same kernel and saves as little."""
    is_causal = False
    if type(mask) is Bounds:
        if mask.is_plain() and (bias is None or mask.offset is None):
            is_causal, mask = mask.offset is not None, None
        else:
            mask = mask.visible()
    if bias is not None:
        mask = _joined(bias, mask)
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)
    # The fused kernels on a GPU take grouped heads only without a mask.
    if mask is not None or key.shape[3] != value.shape[3] or key.shape[3] > 256:
        key, value = _repeated(key, query.shape[1]), _repeated(value, query.shape[1])
    if is_causal:
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    is_grouped = bool(key.shape[1] != query.shape[1] or value.shape[1] != query.shape[1])
    output = sdpa.TORCH_SDPA(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped)
    return output.transpose(1, 2).contiguous()


def _in_parts(query: Any, *others: Any) -> Any:
    """For a soft cap or sinks, which SDPA lacks. The backward pass computes each part's scores again."""

    def attend(rows: slice, *given: Any) -> Any:
        return _eager(rows, *given)[0]

    if torch.compiler.is_compiling():  # A loop would fix the length.
        return checkpoint(
            lambda *given: attend(slice(None), *given, *others[2:]), query, *others[:2], use_reentrant=False
        )
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, max(query.shape[2], 1), _ROWS_AT_ONCE))
    return torch.cat([checkpoint(attend, rows, query, *others, use_reentrant=False) for rows in parts], 1)


def _eager(
    rows: slice,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    bias: Any,
    scale: Any,
    softcap: Any,
    sinks: Any,
    dropout: float,
) -> tuple[Any, Any]:
    """What the models' own eager attention computes for these rows, in its order."""
    key, value = _repeated(key, query.shape[-3]), _repeated(value, query.shape[-3])
    scores = query[..., rows, :] @ key.to(query.dtype).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for added in (bias, mask):
        if type(added) is Bounds:
            scores = scores + _additive(added.visible(rows), query)
        elif added is not None:
            scores = scores + _additive(
                added[..., rows, :] if added.dim() > 1 and added.shape[-2] > 1 else added, query
            )
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[-2]]
    weights = torch.nn.functional.dropout(weights.to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
