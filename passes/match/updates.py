"""The ops that change a few elements of a tensor, as a cache update does. They can be written in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir

from rockgen.core.polynomials import Size
from rockgen.passes.match.elements import row_major_position
from rockgen.passes.match.graph_ops import RESHAPES, broadcast_position, unreshaped_tensor
from rockgen.passes.match.index import Axis, Index, unflatten
from rockgen.passes.match.nodes import Node, const, index_value
from rockgen.passes.match.simplify import select
from rockgen.passes.match.tensors import Tensor

Read = Callable[[Tensor, Index], Node]


@dataclass(frozen=True)
class Update:
    """For each element of `shape`, a value goes to some place in a copy of `old`."""

    result: Tensor
    old: Tensor
    new: Tensor
    shape: tuple[Size, ...]
    start: Size = 0  # Of the new part of a concatenation.

    def writes(self, read: Read) -> tuple[list[Axis], Node, list[Node]]:
        """The axes, the value, and its index along each axis of the result. A negative one drops the value."""
        axes = [Axis(f"axis {number:02}", size) for number, size in enumerate(self.shape)]
        position, op = row_major_position(axes), self.result.op
        coordinates = unflatten(position, self.shape)
        if op.name == "tosa.concat":
            coordinates[op.attributes["axis"].value] += self.start
        indices, inputs = [index_value(index, "i32") for index in coordinates], self.result.inputs() or []
        if op.name == "tosa.scatter":
            indices[1] = read(inputs[1], position // self.shape[2])
        elif op.name == "tosa.select":
            choices = [indices[0], const(-1, "i32")][:: 1 if self.new is inputs[1] else -1]
            indices[0] = select(read(inputs[0], broadcast_position(inputs[0], self.result, position)), *choices)
            position = broadcast_position(self.new, self.result, position)
        return [axis for axis in axes if axis.extent != 1] or [Axis("one", 1)], read(self.new, position), indices


def update_of(tensor: Tensor) -> Update | None:
    """A scatter; or a select or a concatenation that returns most of an argument where it was."""
    if tensor.producer not in ("tosa.scatter", "tosa.select", "tosa.concat"):
        return None
    if not (inputs := tensor.inputs()):
        return None
    if tensor.producer == "tosa.scatter":
        return Update(tensor, inputs[0], inputs[2], inputs[2].shape)
    if not _is_returned(tensor.value):
        return None
    if tensor.producer == "tosa.concat":
        return _replaced_slice(tensor, inputs)
    for old, new in (inputs[1:], inputs[:0:-1]):
        is_broadcast = tensor.size not in (inputs[0].size, new.size) and not new.is_constant
        if old.shape == tensor.shape and is_broadcast and _is_argument(old):
            return Update(tensor, old, new, tensor.shape)
    return None


def _replaced_slice(tensor: Tensor, parts: list[Tensor]) -> Update | None:
    axis, olds, news = tensor.op.attributes["axis"].value, set(), []
    start: Size = 0
    for part in parts:
        source = inputs[0] if part.producer == "tosa.slice" and (inputs := part.inputs(1)) else None
        in_place = [start if number == axis else 0 for number in range(len(tensor.shape))]
        if source and source.shape == tensor.shape and list(part.starts or ()) == in_place and max(part.steps) == 1:
            olds.add(source)
        else:
            news.append((part, start))
        start += part.shape[axis]
    if len(olds) != 1 or len(news) != 1 or not _is_argument(old := olds.pop()):
        return None
    return Update(tensor, old, news[0][0], news[0][0].shape, news[0][1])


def _is_argument(tensor: Tensor) -> bool:
    return isinstance(unreshaped_tensor(tensor).value, ir.BlockArgument)


def _is_returned(value: ir.Value) -> bool:
    users = [use.owner.operation for use in value.uses]
    return any(user.name == "func.return" or (user.name in RESHAPES and _is_returned(user.result)) for user in users)
