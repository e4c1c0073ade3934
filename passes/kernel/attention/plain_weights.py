"""Two products with no softmax between them: the scores themselves weigh V."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockgen.core.dtypes import F32
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowResult, RowState
from rockgen.passes.kernel.ir.values import FALSE, Val, constant
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.kernel_plan import Plan

_ZERO, _ONE = constant(0, F32), constant(1, F32)


def weights_for(isa: Isa, plan: Plan, exact_sum: bool, row_factors: Sequence[Val] | None = None) -> OnlineSoftmax:
    """What turns a schedule's scores into weights."""
    return PlainWeights(isa, plan) if plan.attention.omits_softmax else OnlineSoftmax(isa, plan, exact_sum, row_factors)


class PlainWeights(OnlineSoftmax):
    """Stands in for the softmax. To all that follows, a row has the maximum 0 and the sum 1."""

    amends = False

    def __init__(self, isa: Isa, plan: Plan) -> None:
        self._isa, self._dtype, self._key_waves = isa, plan.pv.dtype, plan.tiling.key_waves

    def start(self, rows: int) -> list[RowState]:
        return [RowState(_ZERO, _ONE, _ZERO, _ONE)] * rows

    def needs_rescale(self, states: Sequence[RowState], tile_max: Sequence[Val], is_costly: bool = False) -> Val:
        return FALSE

    def update_max(self, states: Sequence[RowState], tile_max: Sequence[Val]) -> tuple[list[RowState], list[Val]]:
        return list(states), [_ONE] * len(states)

    def weight(self, row_max: Val, greater: Val, factor: Val | float | None = None) -> Val:
        return _ONE

    def exp2(self, states: Sequence[RowState], scores: RegisterTile) -> RegisterTile:
        return scores

    def pack(self, weights: RegisterTile, keys: Columns) -> list[Words]:
        return [self._isa.pack(keys.ascending(row), self._dtype) for row in weights.rows]

    def add_row_sum(
        self, states: Sequence[RowState], weights: RegisterTile, packed: Sequence[Words] = ()
    ) -> list[RowState]:
        return list(states)

    @property
    def can_speculate(self) -> bool:
        return False

    def speculate(self, states: Sequence[RowState], *_: Any, **__: Any) -> tuple[list[RowState], Val]:
        return list(states), FALSE

    def finish(self, states: Sequence[RowState], output: RegisterTile) -> list[RowResult]:
        """The key waves' sums are yet to be added up."""
        return [RowResult(_ZERO, constant(1 / self._key_waves, F32), values) for values in output.rows]
