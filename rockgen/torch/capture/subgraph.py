"""A cut of a graph in a normal form: no names, devices, strides or size symbols. It is the key of a cached match."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from rockgen.torch.capture.graph_nodes import Kind, data_inputs, is_tensor, kind_of, name_of, template_of, value_of
from rockgen.torch.fallback import Declined

SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_PLACEMENT = ("device", "pin_memory", "non_blocking", "requires_grad", "memory_format")


@dataclass(frozen=True)
class Reference:
    """The inputs are numbered first, and then the steps."""

    number: int


@dataclass(frozen=True)
class Blank:
    """A tensor whose elements do not matter."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Formula:
    """A number made of the size symbols: an int, ("size" or "number", the symbol's place), or (an op, *operands)."""

    tree: Any


@dataclass(frozen=True)
class Step:
    name: str
    kind: Kind
    function: Any  # A method's name, or a function.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Blank | None  # None for a tuple.


@dataclass(frozen=True)
class Subgraph:
    inputs: tuple[Blank, ...]
    steps: tuple[Step, ...]
    constants: Mapping[int, Any] = field(default_factory=dict)
    """The elements of those inputs that are taken as constants."""
    symbols: int = 0
    """How many of the inputs, the last ones, hold the value of a size symbol."""

    @classmethod
    def of(
        cls,
        members: Sequence[Node],
        leaves: Sequence[Node],
        size: Callable[[Any], int],
        formula: Any = None,
        symbols: int = 0,
    ) -> Subgraph:
        """`size` gives a number for a symbolic extent, and `formula` a Formula for a size that is used as a number."""
        numbers = {node: Reference(number) for number, node in enumerate([*leaves, *[None] * symbols, *members])}

        def blank(node: Node) -> Blank:
            return Blank(tuple(map(size, value_of(node).shape)), value_of(node).dtype)

        def normal(value: Any) -> Any:
            if isinstance(value, Node):
                return numbers[value] if value in numbers else normal(_known_value(value))
            if isinstance(value, list | tuple):
                return [*map(normal, value)] if isinstance(value, list) else tuple(map(normal, value))
            if isinstance(value, slice):
                return slice(*normal((value.start, value.stop, value.step)))
            return size(value) if isinstance(value, torch.SymInt) else value

        def number(value: Any) -> Any:
            known = value_of(value)
            is_symbolic = formula and isinstance(known, torch.SymInt) and known.node.expr.free_symbols
            return formula(known) if is_symbolic else value

        steps = []
        for node in members:
            name, kind, result = name_of(node), kind_of(node), blank(node) if is_tensor(node) else None
            args, kwargs = list(node.args), {key: item for key, item in node.kwargs.items() if key not in _PLACEMENT}
            if kind is Kind.CAST:
                name, args, kwargs = "cast", args[:1], {}
            elif kind is Kind.SDPA:
                args, kwargs = [], dict(zip(SDPA_PARAMETERS, args, strict=False)) | kwargs
            elif (position := template_of(node)) is not None:
                template = blank(args[position])
                args[position] = Blank((), template.dtype) if name.startswith("new_") else template
            if kind is Kind.POINTWISE:
                args, kwargs = list(map(number, args)), {key: number(item) for key, item in kwargs.items()}
            elif kind is Kind.FACTORY and isinstance(start := number(_first_value(node)), Formula):
                stride = (args[2] if len(args) > 2 else kwargs.get("step", 1)) if name == "arange" else 0
                if isinstance(stride, Node):
                    raise Declined("its mask has a range with a dynamic step")
                name, args, kwargs = "ramp", [start, stride], {}
            kwargs = {key: normal(kwargs[key]) for key in sorted(kwargs)}
            steps.append(Step(name, kind, node.target, normal(tuple(args)), kwargs, result))
        return cls((*map(blank, leaves), *[Blank((), torch.int64)] * symbols), tuple(steps), symbols=symbols)

    def key(self) -> bytes:
        steps = [[step.name, step.args, step.kwargs, step.result] for step in self.steps]
        constants = {
            number: hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()
            for number, tensor in self.constants.items()
        }
        return json.dumps([self.inputs, steps, constants], default=repr).encode()


def leaves_of(members: Sequence[Node]) -> list[Node]:
    inside = set(members)
    return list(dict.fromkeys(item for node in members for item in data_inputs(node) if item not in inside))


def _first_value(node: Node) -> Any:
    """The first element of what a factory makes, if an argument gives it."""
    name, args = name_of(node), node.args
    if name == "arange":
        return args[0] if len(args) > 1 or (args and "end" in node.kwargs) else node.kwargs.get("start")
    if "full" in name:
        return node.kwargs["fill_value"] if "fill_value" in node.kwargs else args[-1]
    data = torch.utils._pytree.tree_leaves((args, node.kwargs.get("data"))) if "tensor" in name else []
    symbolic = [item for item in data if isinstance(value_of(item), torch.SymInt)]
    if symbolic and (not isinstance(value_of(node).numel(), int) or value_of(node).numel() > 1):
        raise Declined("its mask has a list of dynamic sizes")
    return symbolic[0] if symbolic else None


def _known_value(node: Node) -> Any:
    """Kernels are compiled for their float options, so a symbolic float is fixed here."""
    value = value_of(node)
    if isinstance(value, torch.SymFloat | torch.SymBool):
        if not value.node.has_hint():
            raise Declined("it uses a number that is read from a tensor at run time")
        return float(value) if isinstance(value, torch.SymFloat) else bool(value)
    if value is None or isinstance(value, torch.Tensor):
        raise Declined(f"the value of `{node.name}` is not known")
    return value
