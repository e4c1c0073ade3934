"""TensorExpr: a tensor as a function of its coordinates and of other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from rockgen.core.dtypes import I32
from rockgen.core.expr import LOOKUPS, READS, Expr
from rockgen.core.views import Mode, View


@dataclass(frozen=True)
class TensorExpr:
    """One element of a tensor, in its coordinates and its inputs.

    An input is a view that broadcasts to the tensor's shape, unless it is a table of any shape, which look-ups read.
    """

    value: Expr
    inputs: tuple[Any, ...] = ()  # Views. On their way through a front end, they are its arrays.

    @classmethod
    def among(cls, value: Expr, inputs: Sequence[Any]) -> Self:
        """With only those of `inputs` that it reads."""
        used = sorted({node.value for node in value.nodes() if node.op in READS})
        numbers = {old: new for new, old in enumerate(used)}
        return cls(value.renumbered(numbers), tuple(inputs[number] for number in used))

    @cached_property
    def tables(self) -> frozenset[int]:
        """The numbers of the inputs that are tables."""
        return frozenset(node.value for node in self.value.nodes() if node.op in LOOKUPS)

    @property
    def broadcast_inputs(self) -> dict[int, Any]:
        """The others, by their numbers."""
        return {number: item for number, item in enumerate(self.inputs) if number not in self.tables}

    def with_axes(self, order: Sequence[int | None]) -> Self:
        """Over other axes: each is the one that `order` names, or has extent 1."""

        def moved(view: View) -> View:
            return view.with_axes(*((Mode(1, 0),) if old is None else view.layout.axes[old] for old in order))

        value = self.value.replaced(
            {coordinate(old): coordinate(new) for new, old in enumerate(order) if old is not None}
        )
        return type(self)(
            value, tuple(view if at in self.tables else moved(view) for at, view in enumerate(self.inputs))
        )


def coordinate(axis: int) -> Expr:
    """The element's index along an axis of the tensor."""
    return Expr("index", I32, value=f"axis{axis}")
