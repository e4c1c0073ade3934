"""The table of the ops that have a rule, and what a rule is given.

A rule's signature is the op's: after the `Node` come its inputs, and then its attributes as keywords. An attribute that
the signature lacks is refused, since it may change the result. A rule returns a value for each output.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, TypeVar

import numpy as np

from rockgen.core.dtypes import I32, I64, DType
from rockgen.core.polynomials import Size
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.dimensions import Dimensions
from rockgen.frontends.onnx.known_values import KnownValues
from rockgen.frontends.onnx.stored_tensors import MAX_RANK, literal
from rockgen.frontends.tensor_ops import Value

CONTRIB = "com.microsoft."
RULES: dict[str, Callable[..., Any]] = {}
_MAX_RANGE = 2**24

Function = TypeVar("Function", bound=Callable[..., Any])


def rule(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Node:
    """Its methods check what `tensor_ops` takes on trust."""

    op: str
    opset: int
    dimensions: Dimensions
    known: KnownValues
    outputs: Sequence[Sequence[Any] | None]
    """For each, the sizes or names that the model declares for its axes, if any."""

    def sizes(self, value: Value, what: str) -> list[Size]:
        require_integers(value, what)
        if (array := self.known.of(value)) is None:
            advice = "; if it follows from the inputs' sizes alone, fix those with dims" * bool(self.dimensions.scalars)
            raise RockgenError(f"{what} must be known when the model is compiled{advice}")
        return array.reshape(-1).tolist()

    def integers(self, value: Value, what: str) -> list[int]:
        return [static(size, what) for size in self.sizes(value, what)]

    def single(self, value: Value, what: str) -> Value:
        """With rank 0."""
        require(prod(value.shape) == 1, f"{what} must have one element, got the shape {list(value.shape)}")
        return ops.reshape(value, [])

    def shape(self, value: Value, what: str) -> list[Size]:
        sizes = self.sizes(value, what)
        require(len(sizes) <= MAX_RANK, f"{what} has over {MAX_RANK} axes")
        return sizes

    def axes(self, value: Value, rank: int) -> list[int]:
        axes = [ops.checked_axis(axis, rank) for axis in self.integers(value, "axes")]
        require(len(set(axes)) == len(axes), "it names an axis twice")
        return axes

    def shaped(self, value: Value, what: str, shape: Sequence[Size | None]) -> Value:
        """The value, which must have this shape. None is any size."""
        require(value.rank == len(shape), f"{what} must have {len(shape)} axes, got the shape {list(value.shape)}")
        for axis, wanted in enumerate(shape):
            if wanted is not None and value.shape[axis] != wanted:
                self.dimensions.equate(value.shape[axis], wanted, f"axis {axis} of {what} and the size that it meets")
                value = ops.narrow(value, axis, 0, wanted)  # It only spells the size anew.
        return value

    def reshaped(self, value: Value, what: str, shape: Sequence[Size]) -> Value:
        self.dimensions.equate(prod(value.shape), prod(shape), f"the numbers of elements in {what} and {list(shape)}")
        return ops.reshape(value, shape)

    def fitted(self, value: Value, what: str, shape: Sequence[Size]) -> Value:
        """With the rank of `shape`, to which it must broadcast. Only a static 1 does."""
        require(value.rank <= len(shape), f"{what} has the shape {list(value.shape)}, but must fit {list(shape)}")
        value = ops.with_rank(value, len(shape))
        return self.shaped(value, what, [1 if own == 1 else size for own, size in zip(value.shape, shape, strict=True)])

    def broadcast(self, *values: Value) -> list[Value]:
        shape = ops.broadcast_shape(*(value.shape for value in values))
        return [self.fitted(value, f"operand {number}", shape) for number, value in enumerate(values)]

    def apply(self, name: str, *values: Value) -> Value:
        ops.require_alike(*values[name == "select" :])
        return ops.elementwise(name, *self.broadcast(*values))

    def matmul(self, left: Value, right: Value, dtype: DType | None = None) -> Value:
        """As NumPy's."""
        ops.require_alike(left, right)
        require(min(left.rank, right.rank) > 0, "it cannot multiply a scalar")
        if right.rank == 1:
            product = self.matmul(left, ops.reshape(right, [*right.shape, 1]), dtype)
            return ops.reshape(product, product.shape[:-1])
        right = self.shaped(right, "the second matrix", [*[None] * (right.rank - 2), left.shape[-1], None])
        if right.rank == 2 or left.rank == 1:  # One product, with the leading axes among its rows.
            product = ops.matmul(ops.reshape(left, [prod(left.shape[:-1]), left.shape[-1]]), right, dtype)
            return ops.reshape(product, [*left.shape[:-1], *right.shape[:-2], right.shape[-1]])
        batch = ops.broadcast_shape(left.shape[:-2], right.shape[:-2])
        left, right = (self.fitted(item, "a matrix", [*batch, *item.shape[-2:]]) for item in (left, right))
        return ops.matmul(left, right, dtype)


def static(size: Size, what: str) -> int:
    require(isinstance(size, int), f"{what} must be static, but is {size}; fix that with dims")
    return size


def require_integers(value: Value, what: str) -> None:
    require(value.type in (I32, I64), f"{what} must be i32 or i64, got {value.type}")


def indices(size: Size, axis: int = 0, rank: int = 1, dtype: DType = I32) -> Value:
    """0 to size - 1, along one of `rank` axes."""
    if isinstance(size, int):
        require(size <= _MAX_RANGE, f"it needs a range of {size} numbers, which is over 2^24")
    line = literal(np.arange(size, dtype=dtype.numpy)) if isinstance(size, int) else ops.cast(ops.iota(size), dtype)
    return ops.reshape(line, [size if number == axis else 1 for number in range(rank)])


def swapped(value: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(value.rank))
    order[first], order[second] = order[second], order[first]
    return ops.transpose(value, order)


def apply_rule(node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value | None]:
    positional, keywords, rest = _parameters(RULES[node.op])
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    require(rest or len(given) <= len(positional), f"it takes at most {len(positional)} inputs, got {len(given)}")
    require(None not in given[len(positional) :], "one of its inputs has no name")
    given += [None] * (len(positional) - len(given))
    options = {}
    for name, item in attributes.items():
        if name in keywords:
            wanted = keywords[name].annotation.removesuffix(" | None")
            require(_kind(item) == wanted, f"the attribute {name} must be {wanted}, got {_kind(item)}")
            options[name] = item
        elif name in positional and _kind(item) in ("int", "float", "list[int]"):  # An input from some opset on.
            given[list(positional).index(name)] = literal(
                np.array(item, np.float32 if isinstance(item, float) else int)
            )
        else:
            raise RockgenError(f"the attribute {name} is not supported")
    for (name, parameter), value in zip(positional.items(), given, strict=False):
        require(value is not None or parameter.annotation.endswith("None"), f"its input {name} is missing")
    for name, parameter in keywords.items():
        require(name in options or parameter.default is not parameter.empty, f"its attribute {name} is missing")
    results = RULES[node.op](node, *given, **options)
    return [results] if isinstance(results, Value) else list(results)


def _kind(item: Any) -> str:
    return f"list[{_kind(item[0]) if item else 'int'}]" if isinstance(item, list) else type(item).__name__


@cache
def _parameters(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """The inputs, the attributes, and whether any number of inputs may follow."""
    _, *parameters = inspect.signature(function).parameters.values()
    return (
        {item.name: item for item in parameters if item.kind == item.POSITIONAL_OR_KEYWORD},
        {item.name: item for item in parameters if item.kind == item.KEYWORD_ONLY},
        any(item.kind == item.VAR_POSITIONAL for item in parameters),
    )
