"""The custom ops in torch.ops.rockgen, and the functions that call them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import rockgen
from rockgen import api, calls
from rockgen.core.dtypes import F32, FLOAT_TYPES
from rockgen.core.masks import BOUNDS
from rockgen.errors import RockgenError, require
from rockgen.frontends.keywords import output_dtype
from rockgen.torch import descriptions, gradient_rules, targeting, transforms

FLOATS = tuple(getattr(torch, dtype.array_name) for dtype in FLOAT_TYPES)

# Exported programs hold the order of these. The last four are no keywords of rockgen.attention.
_FIRST_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float? scale=None, bool causal=False, Tensor? last_valid_kv_index=None, "
    "int? sliding_window_look_back=None, Tensor? prefix_offset=None, int? causal_look_back=None, Tensor? bias=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor? block_table=None, Tensor? first_valid_kv_index=None, "
    "Tensor? block_mask=None, int[2] block_size=128, "
    "SymInt? diagonal=None, bool rows_first=False, bool bottom_right=False, bool like_q=False"
)
_SCHEMA_TYPES = {"Any": "Tensor?", "bool": "bool", "int | None": "int?", "float | None": "float?", "str | None": "str?"}


def _arguments() -> str:
    """Every other keyword of rockgen.attention follows, but for the two that say what the results are."""
    placed = {item.split()[1].partition("=")[0] for item in _FIRST_ARGUMENTS.split(", ")} | {"out", "return_lse"}
    others = [item for name, item in signature(api.attention).parameters.items() if name not in placed]
    types = {item.name: _SCHEMA_TYPES[item.annotation] for item in others} | {"out_dtype": "ScalarType?"}
    rest = "".join(f", {types[item.name]} {item.name}={item.default}" for item in others)
    return f"{_FIRST_ARGUMENTS}{rest}, bool deterministic=False"


_library = torch.library.Library("rockgen", "DEF")
_library.define(f"attention({_arguments()}) -> Tensor")
_library.define(f"attention_lse({_arguments()}) -> (Tensor, Tensor)")
_library.define(
    "linear_attention(Tensor q, Tensor k, Tensor v, bool causal=False, float eps=0.0, str? arch=None) -> Tensor"
)
_library.define("merge_attention(Tensor outputs, Tensor lses, str? arch=None) -> (Tensor, Tensor)")
_library.define(
    "append_kv(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor slots, "
    "Tensor? k_scale=None, Tensor? v_scale=None, str? arch=None) -> ()"
)
# Any attention that the matcher finds. The tensors are q, k, v and those that the description names.
_library.define("spec(str description, Tensor[] tensors, SymInt[] numbers, bool rows_first) -> Tensor")
_library.define("spec_lse(str description, Tensor[] tensors, SymInt[] numbers, bool rows_first) -> (Tensor, Tensor)")
# Likewise for FlexAttention. It gives O, whose axes lie in memory in this order, and perhaps the LSE.
_library.define("flex(str description, Tensor[] tensors, int[] order, float scale, bool return_lse) -> Tensor[]")
# These give dQ, dK, dV, and the gradients of the tensors whose names `gradients_of` joins with spaces.
_BACKWARD_ARGUMENTS = "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, str gradients_of"
_library.define(f"attention_backward({_BACKWARD_ARGUMENTS}, {_arguments()}, Tensor? share=None) -> Tensor[]")
_library.define(
    f"spec_backward({_BACKWARD_ARGUMENTS}, str description, Tensor[] tensors, SymInt[] numbers, float? scale) "
    "-> Tensor[]"
)

_OPTIONS = {item.name: item for item in torch.ops.rockgen.attention.default._schema.arguments[3:]}
_TAKES_TENSOR = {name: "Tensor" in str(item.type) for name, item in _OPTIONS.items()}
_DEFAULTS = {name: item.default_value for name, item in _OPTIONS.items() if f" {name}=" in _FIRST_ARGUMENTS}


def attention(q: Any, k: Any, v: Any, *, return_lse: bool = False, out: Any = None, **options: Any) -> Any:
    """rockgen.attention, with all its keywords, as one op that autograd, torch.compile and torch.export can follow."""
    transforms.run_eagerly_in_forward_mode()
    if q.dtype != v.dtype or k.dtype != v.dtype:
        q, k, v = autocast(q, k, v) if min(k.element_size(), v.element_size()) > 1 else (q, k, v)
    if options.get("dropout_p") and options.get("dropout_seed") is None:
        options["dropout_seed"] = drawn_seed(q.device)
    if options.get("out_dtype") is None and out is not None and 1 in (q.element_size(), out.element_size()):
        options["out_dtype"] = out.dtype
    op = torch.ops.rockgen.attention_lse.default if return_lse else torch.ops.rockgen.attention.default
    results = op(q, k, v, **_for_op(options, q.device))
    if out is None:
        return results
    return (_filled("out", out, results[0]), results[1]) if return_lse else _filled("out", out, results)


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
    **options: Any,
) -> Any:
    """rockgen.attention_backward as one op."""
    if isinstance(gradients_of, str):
        raise RockgenError(f"gradients_of must be a tuple of names, such as ('bias',), got {gradients_of!r}")
    given = [(name, options.pop(name, None)) for name in ("dq", "dk", "dv")]
    results = torch.ops.rockgen.attention_backward.default(
        d_out, d_lse, out, lse, " ".join(gradients_of), q, k, v, **_for_op(options, q.device), share=share
    )
    pairs = zip(given, results[:3], strict=True)
    return *(made.contiguous() if own is None else _filled(name, own, made) for (name, own), made in pairs), *results[
        3:
    ]


def _for_op(options: dict[str, Any], device: Any) -> dict[str, Any]:
    """The keywords of the plain call in the types of the op's schema."""
    causal, sides = options.pop("causal", False), options.pop("block_size", 128)
    if isinstance(causal, str):
        if causal != "bottom_right":
            raise RockgenError(f"causal must be True, False or 'bottom_right', got {causal!r}")
        options["bottom_right"] = True
    if isinstance(options.get("prefix_offset"), (int, torch.SymInt)):  # torch.compile cannot trace a union here.
        options["diagonal"] = options.pop("prefix_offset")
    for name, value in list(options.items()):
        if name not in _TAKES_TENSOR:
            raise TypeError(f"attention() got an unexpected keyword argument '{name}'")
        if value is None:
            continue
        if not _TAKES_TENSOR[name]:
            if isinstance(value, torch.Tensor) and transforms.needs_gradient(value):  # The op would take its value.
                raise RockgenError(f"{name} must be a number, so it gets no gradient: multiply q by a learned scale")
        elif not isinstance(value, torch.Tensor):
            options[name] = _as_tensor(name, value, device)
    if options.get("out_dtype") is not None and not isinstance(options["out_dtype"], torch.dtype):
        options["out_dtype"] = getattr(torch, output_dtype(F32, options["out_dtype"]).array_name)
    options["causal"] = bool(causal)
    options["block_size"] = list(sides) if isinstance(sides, (list, tuple)) else [sides, sides]
    return options


def _filled(name: str, out: Any, result: Any) -> Any:
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise RockgenError(
            f"{name} must be {result.dtype}{list(result.shape)} on {result.device}, "
            f"got {out.dtype}{list(out.shape)} on {out.device}"
        )
    out.copy_(result)
    return out


def autocast(query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    kind = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and query.dtype in FLOATS:
        dtype = torch.get_autocast_dtype(kind)
        return query.to(dtype), key.to(dtype), value.to(dtype)
    return query, key, value


def drawn_seed(device: Any) -> Any:
    """For dropout, from torch's generator. Inductor leaves this overload alone, so it draws what eager code does."""
    return torch.ops.aten.randint.low_generator(-(2**63), 2**63 - 1, [1], generator=None, device=device)


def linear_attention(q: Any, k: Any, v: Any, *, causal: bool = False, eps: float = 0.0, arch: str | None = None) -> Any:
    """rockgen.linear_attention as one op that torch.compile and torch.export can trace."""
    transforms.run_eagerly_in_forward_mode()
    return torch.ops.rockgen.linear_attention.default(q, k, v, causal, eps, arch)


def merge_attention(outputs: Any, lses: Any, *, arch: str | None = None) -> tuple[Any, Any]:
    """rockgen.merge_attention as one op that torch.compile and torch.export can trace."""
    transforms.run_eagerly_in_forward_mode()
    stacked = [torch.stack(parts) if isinstance(parts, (list, tuple)) else parts for parts in (outputs, lses)]
    return torch.ops.rockgen.merge_attention.default(*stacked, arch)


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
    """rockgen.append_kv as one op, which declares that it changes the pools."""
    tensors = [
        value if value is None or isinstance(value, torch.Tensor) else _as_tensor(name, value, k.device)
        for name, value in (("slots", slots), ("k_scale", k_scale), ("v_scale", v_scale))
    ]
    torch.ops.rockgen.append_kv.default(k_cache, v_cache, k, v, *tensors, arch)


_TRACEABLE: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (attention, attention_backward, linear_attention, merge_attention, append_kv)
}


def traced(name: str, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """What the function of this name in `rockgen` does while PyTorch traces or transforms its caller."""
    first = arrays[0] if arrays else keywords.get("q")
    is_torch = isinstance(first[0] if isinstance(first, (list, tuple)) and first else first, torch.Tensor)
    if is_torch and not any(isinstance(array, np.ndarray) for array in arrays[:3]):
        return _TRACEABLE[name](*arrays, **keywords)
    return _outside_the_graph(name, arrays, keywords)


@torch.compiler.disable
def _outside_the_graph(name: str, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if calls.is_traced((*arrays, *keywords.values())):
        raise RockgenError(f"an input of {name} requires a gradient or is traced, so its operands must all be tensors")
    return getattr(api, name)(*arrays, **keywords)


def _as_tensor(name: str, value: Any, device: Any) -> Any:
    if name == "dropout_seed" and isinstance(value, (int, torch.SymInt)):
        return torch.full((1,), value - 2**64 if value >= 2**63 else value, dtype=torch.int64, device=device)
    is_float = name == "sinks" or name.endswith(("_scale", "_slopes"))
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        is_index = name in BOUNDS and not isinstance(value, (float, torch.SymFloat))
        return torch.full((1,), value, dtype=torch.int64 if is_index else torch.float32, device=device)
    values = list(value) if isinstance(value, range) else value
    if transforms.needs_gradient(*tree_leaves(values)):
        raise RockgenError(f"{name} is a list of tensors, which would get no gradient: join them with torch.stack")
    return torch.tensor(values, dtype=torch.float32 if is_float else None, device=device)


def _empty_output(q: Any, v: Any, rows_first: bool, like_q: bool = False, dtype: Any = None) -> Any:
    dtype = dtype or (torch.bfloat16 if q.element_size() == 1 else q.dtype)
    if q.dim() not in (3, 4) or v.dim() not in (3, 4):
        raise RockgenError(f"q, k and v must have 4 axes, or 3 if packed, got q {list(q.shape)} and v {list(v.shape)}")
    if like_q and q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q, dtype=dtype)
    shape = (*q.shape[:-1], v.shape[-1])
    if like_q:
        order = sorted(range(q.dim() - 1), key=lambda axis: -q.stride(axis))
        return torch.empty_permuted(shape, [*order, q.dim() - 1], dtype=dtype, device=q.device)
    if rows_first and q.dim() == 4:
        return torch.empty_permuted(shape, [0, 2, 1, 3], dtype=dtype, device=q.device)
    return q.new_empty(shape, dtype=dtype)


# Each op takes first the function that runs it, and gives that its result as `out` where it lays that out itself.


def _keywords(given: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the plain call, from the op's arguments after q, k and v."""
    options = {**_DEFAULTS, **dict(zip(_OPTIONS, given, strict=False)), **named}
    if (diagonal := options.pop("diagonal")) is not None:
        if options["prefix_offset"] is not None:
            raise RockgenError("prefix_offset and diagonal both place the causal diagonal: give one of them")
        options["prefix_offset"] = diagonal
    if options.pop("bottom_right"):
        options["causal"] = "bottom_right"
    options["block_size"] = tuple(options["block_size"])
    if options.get("dropout_p"):
        require(options.get("dropout_seed") is not None, "dropout_p needs dropout_seed: rockgen.attention draws one")
    return options


def _attention(run: Callable[..., Any], q: Any, k: Any, v: Any, *given: Any, **named: Any) -> Any:
    options = _keywords(given, named)
    options.pop("deterministic", None)
    out = _empty_output(q, v, options.pop("rows_first"), options.pop("like_q"), options.get("out_dtype"))
    return run(rockgen.attention, q, k, v, **options, out=out)


def _attention_lse(run: Callable[..., Any], *given: Any, **named: Any) -> Any:
    return _attention(run, *given, **named, return_lse=True)


def _linear_attention(
    run: Callable[..., Any], q: Any, k: Any, v: Any, causal: bool = False, eps: float = 0.0, arch: str | None = None
) -> Any:
    return run(rockgen.linear_attention, q, k, v, causal=causal, eps=eps, arch=arch)


def _merge_attention(run: Callable[..., Any], outputs: Any, lses: Any, arch: str | None = None) -> Any:
    return run(api.merge_attention, outputs, lses, arch=arch)


def _append_kv(run: Callable[..., Any], *given: Any) -> None:
    run(api.append_kv, *given[:5], **dict(zip(("k_scale", "v_scale", "arch"), given[5:], strict=False)))


def _described(description: str, tensors: list[Any], numbers: Sequence[int] = ()) -> dict[str, Any]:
    """The keywords that follow q, k and v."""
    names = descriptions.read_description(description)[0]
    return dict(zip(names, [*tensors[3:], *numbers], strict=True), description=description)


def _spec(
    run: Callable[..., Any], description: str, tensors: list[Any], numbers: list[int], rows_first: bool, **named: Any
) -> Any:
    given, out = _described(description, tensors, numbers), _empty_output(tensors[0], tensors[2], rows_first)
    return run(descriptions.described_attention, *tensors[:3], **given, **named, out=out)


def _spec_lse(run: Callable[..., Any], *given: Any) -> Any:
    return _spec(run, *given, return_lse=True)


def _flex(
    run: Callable[..., Any], description: str, tensors: list[Any], order: list[int], scale: float, return_lse: bool
) -> list[Any]:
    (q, k, v), given = tensors[:3], _described(description, tensors)
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    results = run(descriptions.described_attention, q, k, v, **given, scale=scale, return_lse=return_lse, out=out)
    return list(results) if return_lse else [results]


def _attention_backward(run: Callable[..., Any], *given: Any, **named: Any) -> list[Any]:
    options = _keywords(given[8:], named) | dict(zip(["share"], given[8 + len(_OPTIONS) :], strict=False))
    del options["rows_first"], options["like_q"]
    return _backward(run, rockgen.attention_backward, given[:5], given[5:8], options)


def _spec_backward(run: Callable[..., Any], *given: Any) -> list[Any]:
    description, tensors, numbers, scale = given[5:]
    options = _described(description, tensors, numbers) | ({} if scale is None else {"scale": scale})
    return _backward(run, descriptions.described_backward, given[:5], tensors[:3], options)


def _backward(
    run: Callable[..., Any], function: Any, first: Sequence[Any], operands: Sequence[Any], options: dict[str, Any]
) -> list[Any]:
    d_out, d_lse, out, lse, gradients_of = first
    # The fast loads need rows that lie whole in memory, and a sum's gradient is one element, expanded.
    if type(d_out) is torch.Tensor and (d_out.stride(-1) != 1 or 0 in d_out.stride()):
        d_out = torch.empty_like(out, dtype=d_out.dtype).copy_(d_out) if d_out.shape == out.shape else d_out
    for name, like in zip(("dq", "dk", "dv"), operands, strict=True):  # Undoing a transposition then costs nothing.
        options[name] = torch.empty_like(like) if like.stride(-1) == 1 else like.new_empty(like.shape)
    options["deterministic"] = options.get("deterministic") or torch.are_deterministic_algorithms_enabled()
    return list(
        run(function, d_out, *operands, out, lse, d_lse=d_lse, gradients_of=tuple(gradients_of.split()), **options)
    )


def _run_fake(function: Callable[..., Any], first: Any, *others: Any, **options: Any) -> Any:
    """A plain meta tensor under a named target fills the cache. A fake tensor is being traced, and is not one."""
    if type(first) is torch.Tensor and (targeting.is_named() or calls.is_recording() or options.get("arch")):
        return targeting.run(function, first, *others, **options)
    if function is api.append_kv:
        return None
    if "gradients_of" in options:
        for name in options["gradients_of"]:
            require(options.get(name) is not None, f"gradients_of names {name}, which is not given")
        further = (first.new_empty(options[name].shape, dtype=torch.float32) for name in options["gradients_of"])
        return options["dq"], options["dk"], options["dv"], *further
    is_merge = function is api.merge_attention
    if is_merge:
        output = first.new_empty(first.shape[1:])
    else:
        output = options["out"] if "out" in options else _empty_output(first, others[1], False)
    if is_merge or options.get("return_lse"):
        return output, output.new_empty(output.shape[:-1], dtype=torch.float32)
    return output


def _register(name: str, op: Callable[..., Any]) -> None:
    def real(*given: Any, **named: Any) -> Any:
        return op(targeting.run, *given, **named)

    # torch.compile would otherwise trace into an op that eager code calls after a graph break.
    _library.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"rockgen::{name}", lambda *given, **named: op(_run_fake, *given, **named), lib=_library
    )
    transforms.register(_library, name, real, getattr(gradient_rules, name))


_register("attention", _attention)
_register("attention_lse", _attention_lse)
_register("linear_attention", _linear_attention)
_register("merge_attention", _merge_attention)
_register("append_kv", _append_kv)
_register("spec", _spec)
_register("spec_lse", _spec_lse)
_register("flex", _flex)
_register("attention_backward", _attention_backward)
_register("spec_backward", _spec_backward)
