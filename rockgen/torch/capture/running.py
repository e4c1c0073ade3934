"""Follows a recipe on tensors. Inductor traces through this, and on the CPU it runs as it stands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from rockgen.torch import ops
from rockgen.torch.capture import scores, views

_TYPES = {"i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64}
_TYPES |= {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
_CONVERSIONS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in ("ceil", "floor", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
    },
    **{name + kind: getattr(torch, name) for name in ("add", "sub", "mul", "abs") for kind in "fi"},
    **{
        name: getattr(torch, name[-2:])
        for name in ("eq", "ne", "sgt", "sge", "slt", "sle", "oeq", "ogt", "oge", "olt", "ole")
    },
    **dict.fromkeys(_CONVERSIONS, lambda value: value),
    "maximumf": torch.maximum,
    "minimumf": torch.minimum,
    "maxnumf": torch.fmax,
    "minnumf": torch.fmin,
    "maxsi": torch.maximum,
    "minsi": torch.minimum,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "divf": torch.div,
    "divsi": partial(torch.div, rounding_mode="trunc"),
    "remsi": torch.fmod,
    "negf": torch.neg,
    "powf": torch.pow,
    "roundeven": torch.round,
    "select": torch.where,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "maxsi": torch.sym_max,
    "minsi": torch.sym_min,
    **dict.fromkeys(("extsi", "trunci"), lambda number: number),
}


def run(
    recipe: dict[str, Any], inputs: Sequence[Any], shape: list[int], dtype: Any, narrow: Any, rows_first: bool
) -> Any:
    """`narrow` is the 16-bit type of both of the graph's products, if they have one."""
    if "tosa" in recipe:
        device = inputs[recipe["q"]["input"]].device
        return torch.ops.rockgen.graph.default(recipe["tosa"], [tensor.to(device) for tensor in inputs], shape, dtype)
    reader = _Reader(recipe, inputs)
    q, k, v = operands = [reader.view(recipe[name]) for name in "qkv"]
    common = narrow or reduce(torch.promote_types, (operand.dtype for operand in operands), dtype)
    form = scores.form_of(recipe["score"])
    assert form is not None
    table, blocks = (recipe[name] and reader.view(recipe[name]) for name in ("block_table", "block_mask"))
    if recipe["wraps_pages"]:
        table = torch.where(table < 0, table + k.shape[0], table)
    if table is not None:  # The graph's gather has no absent pages.
        table = table.clamp(0, k.shape[0] - 1)
    if blocks is not None and (recipe["inverts_blocks"] or blocks.dtype != torch.bool):
        blocks = blocks == 0 if recipe["inverts_blocks"] else blocks != 0
    output = ops.attention(
        q.to(common),
        k.to(common),
        v.to(common),
        scale=recipe["scale"] * form.scale * (form.gain or 1),
        softcap=form.gain,
        bias=reader.bias(form.bias),
        block_size=recipe["block_size"] or 128,
        rows_first=rows_first,
        **{name: recipe[name] for name in ("causal", "sliding_window_look_back", "causal_look_back")},
        **{
            name: reader.bound(recipe[name])
            for name in ("last_valid_kv_index", "prefix_offset", "first_valid_kv_index")
        },
        sinks=recipe["sinks"] and reader.view(recipe["sinks"]),
        block_table=table,
        block_mask=blocks,
    )
    if recipe["zeroes_nan_rows"]:
        output = output.masked_fill(output.isnan().all(-1, keepdim=True), 0)
    return views.place(output, recipe["o"], shape).to(dtype)


class _Reader:
    def __init__(self, recipe: dict[str, Any], inputs: Sequence[Any]) -> None:
        self._sizes, self._inputs = recipe["sizes"], inputs
        self._device = inputs[recipe["q"]["input"]].device

    def view(self, steps: dict[str, Any]) -> Any:
        if "values" in steps:
            return torch.tensor(steps["values"], dtype=_TYPES[steps["type"]], device=self._device)
        source = self._inputs[steps["input"]]
        if not isinstance(source, torch.Tensor):
            source = torch.full((), source, dtype=torch.int64, device=self._device)
        return views.read(source, steps).to(self._device)

    def bound(self, expression: scores.Expression) -> Any:
        if expression is None:
            return None
        if (number := self._number(expression)) is not None:
            return number
        value = self._evaluate(expression)
        return value if value.dtype in (torch.int32, torch.int64) else value.int()

    def _number(self, expression: scores.Expression) -> Any:
        """A bound that is made of sizes alone needs no kernel to compute it. Sizes are too small to wrap around."""
        name, *rest = expression
        if name == "load":
            source = self._inputs[rest[0]["input"]] if "input" in rest[0] else None
            return None if isinstance(source, torch.Tensor) else source
        if name == "constant":
            return rest[1] if rest[0] in ("i32", "i64") else None
        if name not in _ON_NUMBERS or rest[0] not in ("i32", "i64"):
            return None
        operands = [self._number(operand) for operand in rest[1:]]
        return None if any(operand is None for operand in operands) else _ON_NUMBERS[name](*operands)

    def bias(self, expression: scores.Expression) -> Any:
        if expression is None:
            return None
        while expression[0] == "extf":
            expression = expression[2]
        choices = [part[2] if part[0] == "constant" else None for part in expression[3:]]
        if expression[0] == "select" and choices in ([0, -math.inf], [-math.inf, 0]):
            condition = self._evaluate(expression[2])
            return condition if choices[0] == 0 else ~condition
        return self._evaluate(expression)

    def _evaluate(self, expression: scores.Expression) -> Any:
        name, *rest = expression
        if name == "load":
            return self.view(rest[0])
        if name == "index":
            axis, rank = rest
            indices = torch.arange(self._sizes[axis], dtype=torch.int32, device=self._device)
            return indices.view([-1 if other == axis else 1 for other in range(rank)])
        dtype, operands = _TYPES[rest[0]], rest[1:]
        if name == "constant":
            return torch.full((), operands[0], dtype=dtype, device=self._device)
        return FUNCTIONS[name](*map(self._evaluate, operands)).to(dtype)
