"""Decompositions of the ops that hide an attention, as those behind torch.nn's fast paths do, or hide a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten
_PADDING_MASK = 1  # The mask_type of a [B,Sk] mask. The others broadcast to the scores as they are.


def _attention(
    query: Any, key: Any, value: Any, width: int, heads: int, in_weight: Any, in_bias: Any, out_weight: Any,
    out_bias: Any, mask: Any = None, need_weights: bool = True, averages: bool = True, mask_type: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    q, k, v = (
        functional.linear(tensor, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for tensor, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask, -torch.inf)
    weights = scores.softmax(-1).to(v.dtype)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, query.new_empty(0) if not need_weights else weights.mean(1) if averages else weights


def _encoder_layer(
    x: Any, width: int, heads: int, in_weight: Any, in_bias: Any, out_weight: Any, out_bias: Any, gelu: bool,
    norm_first: bool, eps: float, weight1: Any, bias1: Any, weight2: Any, bias2: Any, up_weight: Any, up_bias: Any,
    down_weight: Any, down_bias: Any, mask: Any = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, mask_type=mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if gelu else torch.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, weight, bias in ((attend, weight1, bias1), (feed_forward, weight2, bias2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


def _put(tensor: Any, indices: list[Any], value: Any, accumulate: bool = False) -> Any:
    """`scores[mask] = number` is a masked_fill."""
    *skipped, mask = indices
    is_fill = not accumulate and value.dim() == 0 and all(index is None for index in skipped)
    if not is_fill or mask is None or mask.dtype != torch.bool or mask.device != tensor.device:
        return NotImplemented
    mask = mask.reshape((*mask.shape, *[1] * (tensor.dim() - len(skipped) - mask.dim())))
    return aten.copy(tensor, tensor.masked_fill(mask, value))  # With its strides.


DECOMPOSITIONS = {
    aten.index_put.default: _put,
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
