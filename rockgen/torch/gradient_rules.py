"""The gradient of each op. Every attention saves its inputs, O and the LSE, and gives them to a backward op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from rockgen.frontends.backward_call import DIFFERENTIABLE, FORWARD_ONLY, MAX_HEAD_DIM, NO_GRADIENT
from rockgen.torch import second_derivative
from rockgen.torch.descriptions import read_description
from rockgen.torch.transforms import Derivative, NoGradient, refusing

_ops = torch.ops.rockgen
_OPERANDS = ("q", "k", "v")
_NOT_PASSED_ON = (*FORWARD_ONLY, "perf_config")


def missing_gradient(q: Any, k: Any, v: Any, keywords: Mapping[str, Any]) -> str | None:
    """Why this attention has no backward pass."""
    for name in NO_GRADIENT:
        if keywords.get(name) is not None:
            return f"an attention with {name} has no backward pass"
    for dtype in (q.dtype, k.dtype, v.dtype, keywords.get("out_dtype") or q.dtype):
        if dtype.itemsize == 1:
            return f"an attention in {dtype} has no backward pass"
    if q.shape[-1] > MAX_HEAD_DIM or v.shape[-1] > MAX_HEAD_DIM:
        return f"the backward pass takes head dims to {MAX_HEAD_DIM}"
    return None


def _of_attention(
    tensors: dict[str, Any],
    keywords: Mapping[str, Any],
    differentiable: Collection[str],
    forward: Callable[[dict[str, Any]], Sequence[Any]],
    backward: Callable[..., Sequence[Any]],
) -> Derivative:
    """`forward` gives O and the LSE. `backward` takes the first arguments of a backward op, and then the tensors."""
    if reason := missing_gradient(tensors["q"], tensors["k"], tensors["v"], {**keywords, **tensors}):
        raise NoGradient(reason)

    def gradients(tensors: dict[str, Any], results: Sequence[Any], given: Sequence[Any], wanted: list[str]) -> Any:
        (out, lse), (d_out, d_lse), dtype = results, given, tensors["q"].dtype
        d_out = torch.zeros_like(out, dtype=dtype) if d_out is None else d_out.to(dtype)
        further = [name for name in wanted if name in differentiable]
        found = backward(d_out, d_lse, out, lse, " ".join(further), tensors)
        return dict(zip((*_OPERANDS, *further), found, strict=True))

    return Derivative(tensors, forward, gradients)


@cache
def _parameters(op: Any) -> list[str]:
    return [item.name for item in op._schema.arguments]


def _by_keyword(op: Any, given: Sequence[Any], named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors, and the other arguments that are given."""
    tensors, options = {}, {}
    for name, value in (*zip(_parameters(op), given, strict=False), *named.items()):
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif value is not None:
            options[name] = value
    return tensors, options


def attention_lse(*given: Any, **named: Any) -> Derivative:
    tensors, options = _by_keyword(_ops.attention_lse.default, given, named)
    shared = {name: value for name, value in options.items() if name not in _NOT_PASSED_ON}
    return _of_attention(
        tensors,
        options,
        DIFFERENTIABLE,
        lambda tensors: _ops.attention_lse.default(**tensors, **options),
        lambda *first: _ops.attention_backward.default(*first[:-1], **first[-1], **shared),
    )


def attention(*given: Any, **named: Any) -> Derivative:
    return attention_lse(*given, **named)._replace(returned=itemgetter(0))


def _of_description(
    description: str, given: Sequence[Any], numbers: Sequence[Any], scale: float | None, forward: Callable[..., Any]
) -> Derivative:
    names, options, formulas = read_description(description)
    score = formulas.hidden.score if formulas.hidden else formulas.score
    return _of_attention(
        dict(zip((*_OPERANDS, *names), given, strict=False)),
        options,
        ("sinks", *(score.inputs if score else ())),
        lambda tensors: forward(description, list(tensors.values())),
        lambda *first: _ops.spec_backward.default(*first[:-1], description, list(first[-1].values()), numbers, scale),
    )


def spec_lse(description: str, tensors: list[Any], numbers: list[Any], rows_first: bool) -> Derivative:
    def forward(*first: Any) -> Any:
        return _ops.spec_lse.default(*first, numbers, rows_first)

    return _of_description(description, tensors, numbers, None, forward)


def spec(*given: Any) -> Derivative:
    return spec_lse(*given)._replace(returned=itemgetter(0))


def flex(description: str, tensors: list[Any], order: list[int], scale: float, return_lse: bool) -> Derivative:
    def forward(*first: Any) -> Any:
        return _ops.flex.default(*first, order, scale, True)

    derivative = _of_description(description, tensors, [], scale, forward)
    return derivative._replace(returned=lambda results: list(results[: 1 + return_lse]))


def merge_attention(outputs: Any, lses: Any, arch: str | None = None) -> Derivative:
    def gradients(tensors: dict[str, Any], _: Any, given: Sequence[Any], _wanted: list[str]) -> Any:
        lses, (d_out, d_lse) = tensors["lses"].float(), given
        # A part with no key may hold anything, and so may the gradient of a row with none.
        is_absent = lses == -torch.inf
        is_empty = is_absent.all(0)
        shares = lses.masked_fill(is_empty, 0).softmax(0).masked_fill(is_absent, 0)
        found, slopes = {}, 0 if d_lse is None else d_lse.masked_fill(is_empty, 0)
        if d_out is not None:
            d_out = d_out.float().masked_fill(is_empty[..., None], 0)
            found["outputs"] = shares[..., None] * d_out
            products = (tensors["outputs"].masked_fill(is_absent[..., None], 0) * d_out).sum(-1)
            slopes = slopes + products - (shares * products).sum(0)
        return found | {"lses": shares * slopes}

    return Derivative(
        {"outputs": outputs, "lses": lses},
        lambda tensors: _ops.merge_attention.default(**tensors, arch=arch),
        gradients,
        reads_results=False,
    )


def linear_attention(*_: Any, **_named: Any) -> Derivative:
    raise NoGradient("linear attention has no backward pass")


def append_kv(*_: Any, **_named: Any) -> Derivative:
    raise NoGradient("a write to the cache has no backward pass")


# torch.func.grad records every backward pass, so a second derivative is refused only once it is asked for.


def attention_backward(*given: Any, **named: Any) -> Derivative:
    tensors, options = _by_keyword(_ops.attention_backward.default, given, named)

    def forward(tensors: dict[str, Any]) -> Any:
        return _ops.attention_backward.default(**{"d_lse": None, **tensors}, **options)

    def gradients(tensors: dict[str, Any], _: Any, given: Sequence[Any], _wanted: list[str]) -> Any:
        return second_derivative.of_backward_pass(tensors, options, given)

    return Derivative(tensors, forward, gradients, list, reads_results=False)


def spec_backward(*given: Any) -> Derivative:
    inputs = [tensor for tensor in (*given[:4], *given[6]) if tensor is not None]
    message = "a FlexAttention, or an attention that torch.compile has matched, has no second derivative"
    return refusing(lambda: _ops.spec_backward.default(*given), inputs, message)
