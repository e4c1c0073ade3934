"""MapSpec: what a plain fused kernel computes."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.expr import Expr
from rockgen.core.extents import Extent
from rockgen.core.tensor_expr import TensorExpr

REDUCE = "rock.reduce"  # The node that combines its argument over a row. Its `value` names the arith op that does.
FLOAT_REDUCTIONS = ("addf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf")
INTEGER_REDUCTIONS = ("addi", "muli", "maxsi", "minsi", "andi", "ori")


@dataclass(frozen=True)
class MapSpec:
    """A value for each element of `shape`. A row is the elements that differ only along the axes in `columns`."""

    shape: tuple[Extent, ...]
    value: TensorExpr
    columns: tuple[int, ...] = ()
    has_row_result: bool = False  # The value is the same in a whole row, and is stored once.
    indices: tuple[TensorExpr, ...] = ()  # Of a scatter: where the value goes. One outside its axis drops it.

    @property
    def expressions(self) -> tuple[TensorExpr, ...]:
        return self.value, *self.indices

    @property
    def rows(self) -> list[int]:
        """The axes that are no columns."""
        return [axis for axis in range(len(self.shape)) if axis not in self.columns]

    @property
    def result_shape(self) -> list[Extent]:
        """Of one that is no scatter."""
        return [1 if self.has_row_result and axis in self.columns else size for axis, size in enumerate(self.shape)]

    @property
    def reductions(self) -> list[list[Expr]]:
        """In stages, each of which needs only the earlier ones."""
        depths: dict[Expr, int] = {}
        for node in self.value.value.nodes():
            depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op == REDUCE)
        stages = range(1, depths[self.value.value] + 1)
        return [[node for node, depth in depths.items() if node.op == REDUCE and depth == stage] for stage in stages]
