"""Runs a subgraph on other tensors than those it was captured with."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from rockgen.torch.capture.graph_nodes import Kind
from rockgen.torch.capture.subgraph import Blank, Formula, Reference, Step, Subgraph
from rockgen.torch.fallback import Declined


def replay(subgraph: Subgraph, inputs: Sequence[Any], *, exact: bool = True) -> Any:
    """`exact` holds each step to its recorded shape and type. Without it, floats stay as wide as they come."""
    values = list(inputs)

    def resolved(value: Any) -> Any:
        if isinstance(value, Reference):
            return values[value.number]
        if isinstance(value, Formula):
            return _computed(value.tree, inputs[len(inputs) - subgraph.symbols :])
        if isinstance(value, Blank):
            return torch.zeros(value.shape, dtype=value.dtype)
        return type(value)(map(resolved, value)) if isinstance(value, list | tuple) else value

    for step in subgraph.steps:
        args, kwargs = resolved(step.args), {name: resolved(value) for name, value in step.kwargs.items()}
        result = _run(step, args, kwargs, step.result.dtype if step.result and exact else torch.float64)
        if step.result is not None:
            if exact and tuple(result.shape) != step.result.shape:
                raise Declined(f"the shape of a `{step.name}` does not follow from the sizes of its inputs")
            result = result.to(step.result.dtype if exact or not step.result.dtype.is_floating_point else torch.float64)
        values.append(result)
    return values[-1]


def _computed(tree: Any, symbols: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return tree
    name, *operands = tree
    if name in ("size", "number"):  # The clamp tells the matcher that a size is not negative.
        return symbols[operands[0]].clamp(min=0) if name == "size" else symbols[operands[0]]
    function = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}.get(name, operator.mod)
    return reduce(function, (_computed(operand, symbols) for operand in operands))


def _run(step: Step, args: Any, kwargs: dict[str, Any], dtype: Any) -> Any:
    if step.kind in (Kind.PRODUCT, Kind.SDPA):  # Under autocast their operands may have any float types.
        tensors = [item for item in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        tensors = [tensor for tensor in tensors if tensor is not kwargs.get("attn_mask")]
        dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors], dtype)
        widened = {id(tensor): tensor.to(dtype) for tensor in tensors}
        args, kwargs = torch.utils._pytree.tree_map(lambda item: widened.get(id(item), item), (args, kwargs))
    if step.kind is Kind.SDPA:
        return _spelt_out_sdpa(**kwargs)
    if step.name == "ramp" and step.result is not None:
        start, stride = args
        return torch.arange(step.result.shape[0]) * stride + start if stride else start.expand(step.result.shape)
    if step.name in ("tril", "triu"):
        return _triangle(*args, **kwargs, is_lower=step.name == "tril")
    if step.name in ("cast", "dropout", "contiguous", "clone"):  # Dropout that drops anything never gets here.
        return args[0] if args else kwargs["input"]
    if step.name in ("view", "view_as"):  # The strides here are not the graph's.
        return getattr(args[0], step.name.replace("view", "reshape"))(*args[1:], **kwargs)
    if isinstance(step.function, str):
        return getattr(args[0], step.function)(*args[1:], **kwargs)
    return step.function(*args, **kwargs)


def _triangle(matrix: Any, diagonal: Any = 0, *, is_lower: bool) -> Any:
    """torch-mlir would store tril's and triu's mask element by element, which takes gigabytes for a long sequence."""
    keys, ends = torch.arange(matrix.shape[-1]), torch.arange(matrix.shape[-2])[:, None] + diagonal
    keeps = keys <= ends if is_lower else keys >= ends
    return (
        matrix & keeps
        if matrix.dtype == torch.bool
        else torch.where(keeps, matrix, torch.zeros((), dtype=matrix.dtype))
    )


def _spelt_out_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own decomposition differs between devices and versions, and stores the causal triangle."""
    if enable_gqa:
        key, value = (item.repeat_interleave(query.shape[-3] // item.shape[-3], -3) for item in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if is_causal:
        scores = torch.where(torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None], scores, -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value
