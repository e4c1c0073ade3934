"""torch.nn's attention layers reach the graph as one call each. These are the same calls, with our SDPA inside."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from rockgen.torch import fallback, sdpa
from rockgen.torch.capture.graph_nodes import example, name_of, source_of, storage_of, tensor_inputs, value_of
from rockgen.torch.findings import Finding

_GENERAL, _FAST, _LAYER = (
    "multi_head_attention_forward",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
)
_PADDING_MASK = 1  # The mask_type of a [B,Sk] mask. The others broadcast to the scores as they are.


def replacement(node: Node) -> tuple[Finding, Callable[..., Any], list[Any]] | None:
    """What was found, and the function and arguments to call instead if the finding has no reason."""
    name = name_of(node)
    if name not in (_GENERAL, _FAST, _LAYER):
        return None
    function: Any = {_GENERAL: _general, _FAST: _fast, _LAYER: _layer}[name]
    bound = inspect.signature(node.target if name == _GENERAL else function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    query = value_of(given["query"])
    reason = fallback.refusal(query, *map(value_of, tensor_inputs(node)))
    if given.get("training") and value_of(given["dropout_p"]) != 0:
        reason = fallback.DROPOUT
    elif not all(map(storage_of, tensor_inputs(node))) or query.is_nested:
        reason = "it has nested tensors"
    elif given.get("need_weights"):
        if any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users):
            reason = "its attention weights are used, which our kernels never store (pass need_weights=False)"
        # Only without the weights would the hint take the place of the mask.
        given |= {"need_weights": False} | ({"is_causal": False} if name == _GENERAL else {})
    heads = example(value_of(given["num_heads"]))
    finding = Finding(source_of(node), "multi-head", {"Hq": heads, "Hkv": heads}, reason=reason)
    if any(given.get(mask) is not None for mask in ("mask", "attn_mask", "key_padding_mask")):
        finding.unfolded.append("the layer takes its mask as a tensor, which the kernel may read as a bias")
    return finding, function, list(given.values())


def _general(*arguments: Any) -> Any:
    original = functional.multi_head_attention_forward
    names = original.__globals__ | {"scaled_dot_product_attention": sdpa.scaled_dot_product_attention}
    return FunctionType(original.__code__, names)(*arguments)


def _fast(
    query: Any, key: Any, value: Any, width: int, num_heads: int, in_weight: Any, in_bias: Any, out_weight: Any,
    out_bias: Any, mask: Any = None, need_weights: bool = True, averages: bool = True, mask_type: int | None = None,
) -> tuple[Any, None]:  # fmt: skip
    q, k, v = (
        functional.linear(tensor, weight, bias).unflatten(-1, (num_heads, -1)).transpose(1, 2)
        for tensor, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    attended = sdpa.attend(q, k, v, mask, False, None, False)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _layer(
    query: Any, width: int, num_heads: int, in_weight: Any, in_bias: Any, out_weight: Any, out_bias: Any, gelu: bool,
    norm_first: bool, eps: float, weight1: Any, bias1: Any, weight2: Any, bias2: Any, up_weight: Any, up_bias: Any,
    down_weight: Any, down_bias: Any, mask: Any = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    def attend(x: Any) -> Any:
        return _fast(x, x, x, width, num_heads, in_weight, in_bias, out_weight, out_bias, mask, mask_type=mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if gelu else torch.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    x = query
    for block, weight, bias in ((attend, weight1, bias1), (feed_forward, weight2, bias2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
