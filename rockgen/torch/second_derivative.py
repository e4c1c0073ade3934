"""The derivative of a backward pass. No kernel computes it, so PyTorch does, on whole scores."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from rockgen.errors import require

_OF_SCORES = ("q", "k", "v", "bias", "sinks", "scale", "softcap")
_OF_BACKWARD = ("d_out", "d_lse", "out", "lse", "gradients_of", "perf_config")
_KEYS_AT_ONCE = 128


def of_backward_pass(tensors: dict[str, Any], options: Mapping[str, Any], gradients: Sequence[Any]) -> dict[str, Any]:
    """Takes the arguments of the op attention_backward, and the gradients of its results."""
    require("alibi_slopes" not in tensors, "an attention with alibi_slopes has no second derivative")
    require(tensors["q"].dim() == tensors["k"].dim() == 4, "operands of three axes have no second derivative")
    require("share" not in tensors, "a backward call with a share has no derivative: use autograd for both passes")
    _warn()
    given = {name: value for name, value in {**options, **tensors}.items() if name not in _OF_BACKWARD}
    masks = {name: value for name, value in given.items() if name not in _OF_SCORES}
    is_visible = is_kept = _counted(given["q"], given["k"], masks | {"dropout_p": None})
    rate = given.get("dropout_p") or 0
    if rate:
        is_kept = _counted(given["q"], given["k"], masks)
    factors = is_kept * (1 / (1 - rate) if rate < 1 else 0)
    floats = {name: tensors[name] for name in _OF_SCORES if name in tensors and tensors[name].is_floating_point()}
    floats |= {"d_out": tensors["d_out"], "d_lse": tensors.get("d_lse", torch.zeros_like(tensors["lse"]))}

    def backward(values: dict[str, Any]) -> list[Any]:
        _, pull_back = torch.func.vjp(lambda own: _written_out(given | own, is_visible, factors), values)
        (found,) = pull_back((values["d_out"], values["d_lse"]))
        return [found[name] for name in ("q", "k", "v", *options["gradients_of"].split())]

    with torch._C._DisableAutocast():
        results, pull_back = torch.func.vjp(backward, {name: value.float() for name, value in floats.items()})
        pairs = zip(results, gradients, strict=True)
        return pull_back([torch.zeros_like(result) if own is None else own.float() for result, own in pairs])[0]


@cache
def _warn() -> None:
    logging.getLogger("rockgen").warning("an attention's second derivative stays with PyTorch, on whole scores")


def _counted(q: Any, k: Any, masks: Mapping[str, Any]) -> Any:
    """Which weights are not 0, as the kernels have it: where each key's value is a unit vector, O holds the weights."""
    q, k = (torch.zeros(*tensor.shape[:3], 16, dtype=q.dtype, device=q.device) for tensor in (q, k[:, :1]))
    keys, columns = torch.arange(k.shape[2], device=q.device)[:, None], torch.arange(_KEYS_AT_ONCE, device=q.device)
    parts = []
    for first in range(0, max(k.shape[2], 1), _KEYS_AT_ONCE):
        v = (keys == first + columns).to(q.dtype).expand(*k.shape[:3], -1)
        parts.append(torch.ops.rockgen.attention.default(q, k, v, **masks, out_dtype=torch.float32) != 0)
    return torch.cat(parts, 3)[..., : k.shape[2]]


def _written_out(given: Mapping[str, Any], is_visible: Any, factors: Any) -> tuple[Any, Any]:
    """O, and the LSE less a constant."""
    q, bias, sinks = given["q"], given.get("bias"), given.get("sinks")
    k, v = (given[name].repeat_interleave(q.shape[1] // given[name].shape[1], 1) for name in "kv")
    scores = q @ k.mT * given.get("scale", q.shape[3] ** -0.5)
    if cap := given.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    if bias is not None:
        scores = scores + bias if bias.is_floating_point() else scores.where(bias, -torch.inf)
    scores = scores.where(is_visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    is_empty = (scores == -torch.inf).all(3, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    if scores.shape[3]:  # The gradient of logsumexp is exp(score - LSE), and at a fill the LSE has lost the sum.
        scores = scores - scores.detach().amax(3, keepdim=True)
    weights = scores.softmax(3).masked_fill(is_empty, 0)[..., : k.shape[2]]
    return weights * factors @ v, scores.logsumexp(3)
