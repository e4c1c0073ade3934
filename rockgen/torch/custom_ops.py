"""The custom ops in torch.ops.rockgen, and the functions that call them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

import rockgen
from rockgen import calls
from rockgen.core.json_form import from_data, to_data
from rockgen.core.masks import BOUNDS
from rockgen.core.spec import Formulas
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array
from rockgen.torch import targeting

_library = torch.library.Library("rockgen", "DEF")
# All but the last two are keywords of rockgen.attention. Exported programs hold their order, so a new one goes last.
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, float? scale=None, bool causal=False, Tensor? last_valid_kv_index=None, "
    "int? sliding_window_look_back=None, Tensor? prefix_offset=None, int? causal_look_back=None, Tensor? bias=None, "
    "float? softcap=None, Tensor? sinks=None, Tensor? block_table=None, Tensor? first_valid_kv_index=None, "
    "Tensor? block_mask=None, int[2] block_size=128, SymInt? diagonal=None, bool rows_first=False) -> Tensor"
)
_library.define("linear_attention(Tensor q, Tensor k, Tensor v, bool causal=False, float eps=0.0) -> Tensor")
# Any attention that the matcher finds. The tensors are q, k, v and those that the description names.
_library.define("spec(str description, Tensor[] tensors, SymInt[] numbers, bool rows_first) -> Tensor")

_DEFAULTS = {item.name: item.default_value for item in torch.ops.rockgen.attention.default._schema.arguments[3:]}


def attention(
    q: Any, k: Any, v: Any, *, causal: bool | str = False, block_size: int | tuple[int, int] = 128, **options: Any
) -> Any:
    """rockgen.attention as one op that torch.compile and torch.export can trace. docs/pytorch.md has the keywords."""
    offset = options.pop("prefix_offset", None)
    for name in BOUNDS:
        if name in options:
            options[name] = _as_tensor(options[name], q)
    if causal == "bottom_right" and offset is None:
        table, last = options.get("block_table"), options.get("last_valid_kv_index")
        keys = k.shape[2] * (1 if table is None else table.shape[1])
        offset = (keys if last is None else last.long().clamp(max=keys - 1) + 1) - q.shape[2]
    elif isinstance(causal, str):
        raise RockgenError(f"causal must be True, False, or 'bottom_right' with no prefix_offset, got {causal!r}")
    if isinstance(offset, (int, torch.SymInt)):  # torch.compile cannot trace a union here.
        options["diagonal"] = offset
    else:
        options["prefix_offset"] = _as_tensor(offset, q)
    sides = [block_size, block_size] if isinstance(block_size, int) else list(block_size)
    return torch.ops.rockgen.attention.default(q, k, v, causal=bool(causal), block_size=sides, **options)


def linear_attention(q: Any, k: Any, v: Any, *, causal: bool = False, eps: float = 0.0) -> Any:
    """rockgen.linear_attention as one op that torch.compile and torch.export can trace."""
    return torch.ops.rockgen.linear_attention.default(q, k, v, causal, eps)


def _as_tensor(bound: Any, like: Any) -> Any:
    if bound is None or isinstance(bound, torch.Tensor):
        return bound
    if isinstance(bound, (list, tuple)):
        return torch.tensor(bound, device=like.device)
    return torch.full((1,), bound, dtype=torch.int64, device=like.device)


def _empty_output(q: Any, v: Any, rows_first: bool) -> Any:
    if q.dim() != 4 or v.dim() != 4:
        raise RockgenError(f"q, k and v must have 4 axes, got q {list(q.shape)} and v {list(v.shape)}")
    batch, heads, rows, _ = q.shape
    if rows_first:
        return q.new_empty((batch, rows, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, rows, v.shape[3]))


def description(names: Sequence[str], options: Mapping[str, Any], formulas: Formulas) -> str:
    """For the op `spec`. `names` are the keywords of its tensors after q, k and v, and then of its numbers."""
    return json.dumps([list(names), options, to_data(formulas)], separators=(",", ":"))


@lru_cache(1024)
def read_description(text: str) -> tuple[list[str], dict[str, Any], Formulas]:
    names, options, formulas = json.loads(text)
    return names, options, from_data(formulas)


@calls.launching
def described_attention(q: Any, k: Any, v: Any, *, description: str, **given: Any) -> Call:
    _, options, formulas = read_description(description)
    return attention_call({"q": q, "k": k, "v": v, **options, **given}, read_array, formulas)


# Each op takes first the function that runs it, and gives that its result as `out` where it lays that out itself.


def _attention(run: Callable[..., Any], q: Any, k: Any, v: Any, *given: Any, **named: Any) -> Any:
    options = {**_DEFAULTS, **dict(zip(_DEFAULTS, given, strict=False)), **named}
    if (diagonal := options.pop("diagonal")) is not None:
        if options["prefix_offset"] is not None:
            raise RockgenError("prefix_offset and diagonal both place the causal diagonal: give one of them")
        options["prefix_offset"] = diagonal
    options["block_size"], rows_first = tuple(options["block_size"]), options.pop("rows_first")
    return run(rockgen.attention, q, k, v, **options, out=_empty_output(q, v, rows_first))


def _linear_attention(run: Callable[..., Any], q: Any, k: Any, v: Any, causal: bool = False, eps: float = 0.0) -> Any:
    return run(rockgen.linear_attention, q, k, v, causal=causal, eps=eps)


def _spec(run: Callable[..., Any], description: str, tensors: list[Any], numbers: list[int], rows_first: bool) -> Any:
    q, k, v, *others = tensors
    given = dict(zip(read_description(description)[0], [*others, *numbers], strict=True))
    return run(described_attention, q, k, v, description=description, **given, out=_empty_output(q, v, rows_first))


def _run_fake(function: Callable[..., Any], q: Any, k: Any, v: Any, **options: Any) -> Any:
    """A plain meta tensor under a named target fills the cache. A fake tensor is being traced, and is not one."""
    if type(q) is torch.Tensor and targeting.is_named():
        return targeting.run(function, q, k, v, **options)
    return options["out"] if "out" in options else _empty_output(q, v, False)


def _register(name: str, op: Callable[..., Any]) -> None:
    # torch.compile would otherwise trace into an op that eager code calls after a graph break.
    real = torch.compiler.disable(lambda *given, **named: op(targeting.run, *given, **named))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"rockgen::{name}", lambda *given, **named: op(_run_fake, *given, **named), lib=_library
    )


_register("attention", _attention)
_register("linear_attention", _linear_attention)
_register("spec", _spec)
