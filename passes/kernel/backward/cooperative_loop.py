"""The backward schedule in which every wave both loads and multiplies. All targets have it.

One loop serves both kernels. With Q and dO held, and K and V streamed, a step is

    S = Q K^T    dP = dO V^T    dS = P (dP - delta)    dQ += dS K

With K and V held it computes the same scores transposed, and then dV += P^T dO and dK += dS^T Q. Either way the weights
of a sum stay in the registers where a product left them, and no two workgroups add to the same element.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.extents import largest
from rockgen.core.spec import HEAD
from rockgen.core.views import View
from rockgen.passes.kernel.attention.work import share_weights
from rockgen.passes.kernel.backward.cooperative_staging import DELTA, LSE, Fetched, GradientStaging, Source
from rockgen.passes.kernel.backward.held_operands import Held, hold
from rockgen.passes.kernel.backward.operand_range import ScaledSum
from rockgen.passes.kernel.backward.owned_tile import OwnedTile, walks_follow_heads
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_gradient import ScoreGradients, ScorePlace, Weights
from rockgen.passes.kernel.backward.step_weaving import weave_step
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.reordering import recorded
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, lane_index, minimum, select, vector
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import divide, in_sections, keep_neighbours_on_a_chiplet
from rockgen.passes.kernel.tiles.loader import TileSpan
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.gradient_plan import GradientPlan, LoopTiling

Sums = TypeVar("Sums")


@dataclass(frozen=True)
class GradientKernel:
    """The record of one such kernel, as a rock.step holds it."""

    spec: BackwardSpec
    terms: RowTerms
    tiling: LoopTiling
    gradients: str
    partials: tuple[View, ...] = ()  # Of each result, with a leading axis, for a launch that splits.

    def emit(self, frame: Frame) -> None:
        plan = GradientPlan(self.spec, frame.isa.target, self.tiling, self.gradients)
        plan.check()
        if plan.is_woven:
            frame.isa.leave_matrix_unit_to_products()
        split, number = divide(frame, frame.isa.workgroup_id(), plan.splits)
        tile, head = _tile_and_head(frame, plan, number)
        own = OwnedTile.find(frame, self.spec.attention, plan.score_tiles, tile)
        with when(own.first < own.end if plan.score_tiles.starts(self.spec.attention) else TRUE):
            self._loop(frame, plan, own, head, split).emit()

    def _loop(self, frame: Frame, plan: GradientPlan, own: OwnedTile, head: Val, split: Val) -> WeightLoop[Any]:
        return _GradientLoop(frame, self, plan, own, head, split)


def _tile_and_head(frame: Frame, plan: GradientPlan, number: Val) -> tuple[Val, Val]:
    """Workgroups that stream the same operands run together, and under a causal mask the longest start first."""
    attention, tiles = plan.spec.attention, plan.score_tiles
    count = largest(tiles.per_entry(attention), 1)
    if attention.masks.causal or attention.condition:
        groups = plan.heads * (1 if tiles.starts(attention) else attention.batch)
        sharing = 1 if plan.owns_keys else attention.shared_heads
        streamed = tiles.lengths(attention)[1], attention.key_bytes * plan.group
        tile, group = in_sections(frame, number, count, groups, sharing, streamed)
        tile = tile if plan.owns_keys else count - 1 - tile
    else:
        if plan.target.chiplets > 1 and plan.splits == 1:
            number = keep_neighbours_on_a_chiplet(number, plan.unsplit_workgroups, plan.target.chiplets)
        tile, group = divide(frame, number, count)
    head, batch = divide(frame, group, plan.heads)
    return batch * count + tile, head


class _Steps:
    """One split's share of a walk. Query heads that walk alike take turns at each tile, so that loads never pause."""

    def __init__(
        self, frame: Frame, plan: GradientPlan, own: OwnedTile, first_head: Val, heads: int, split: Val
    ) -> None:
        self.walk, self._first_head, self._heads = own.walk(first_head), first_head, heads
        self._begin, self._end = (constant(0), own.rows[1]) if plan.owns_keys else self.walk.key_range
        self._start, self.count, self.interior = constant(0), self.walk.count * heads, self.walk.interior * heads
        if plan.splits != 1:
            extra, share = divide(frame, self.count, plan.splits)
            self._start, self.count = split * share + minimum(split, extra), share + select(split < extra, 1, 0)
            self.interior = clamp(self.interior - self._start, 0, self.count)

    def source(self, step: Val) -> Source:
        number, begin = self._start + step, None if self._begin.known == 0 else self._begin
        first, end = self.walk.first(number // self._heads), select(step < self.count, self._end, 0)
        span = TileSpan(first, begin, end, constant(0))
        return Source(self._first_head + number % self._heads, span, step < self.count)


class WeightLoop(ABC, Generic[Sums]):
    """It computes each step's weights and dP. A subclass says what is summed of them."""

    def __init__(
        self, frame: Frame, kernel: GradientKernel, plan: GradientPlan, own: OwnedTile, head: Val, split: Val
    ) -> None:
        isa, instruction = frame.isa, plan.instruction
        self._frame, self._isa, self._kernel, self._plan = frame, isa, kernel, plan
        self._own, self._head, self._split = own, head, split
        self._staging = GradientStaging(frame, plan, kernel.terms, own.batch)
        self._scores = ScoreGradients(frame, plan.spec, kernel.terms, adds_input_gradients=not plan.owns_keys)
        first = own.first + isa.thread // plan.target.wave_size * plan.wave_rows
        offsets = (block + row for block in range(0, plan.wave_rows, instruction.rows) for row in instruction.lane_rows)
        first += lane_index(instruction.row_lanes, isa.thread)
        self._rows = Columns(first, tuple(offsets), instruction.row_lanes)
        # A row past the end repeats the last one, and is not stored.
        self._positions = [minimum(self._rows.first + offset, own.end - 1) for offset in self._rows.offsets]
        self._held_terms = [
            [frame.tensor(view).read(own.batch, head, position) for position in self._positions]
            for view in (() if plan.owns_keys else (kernel.terms.lse, kernel.terms.delta))
        ]

    @abstractmethod
    def _zeros(self) -> Sums: ...

    @abstractmethod
    def _added(self, earlier: Sums, step: Val, weights: Weights, dp: Callable[[], RegisterTile]) -> Sums: ...

    @abstractmethod
    def _store(self, sums: Sums) -> None: ...

    def emit(self) -> None:
        plan, attention, sums = self._plan, self._plan.spec.attention, self._zeros()
        sharing = [attention.heads // view.shape[HEAD] for view in plan.held]
        together = 1 if walks_follow_heads(attention) else math.gcd(plan.group, *sharing)
        # Where K and V differ in their heads, one of them changes within the other's group.
        held = self._hold(self._head * plan.group) if all(count % plan.group == 0 for count in sharing) else None

        def add_heads(turn: Val, sums: Sums) -> Sums:
            first_head = self._head * plan.group + turn * together
            steps = _Steps(self._frame, plan, self._own, first_head, together, self._split)
            sums = self._walk(steps, held or self._hold(first_head), sums)
            if together < plan.group:
                self._isa.barrier()
            return sums

        self._store(loop(0, plan.group // together, sums, add_heads))

    def _hold(self, query_head: Val) -> list[Held]:
        operands = self._staging.operands[: len(self._plan.held)]
        return [
            hold(self._frame, self._plan, at, operand.product, self._own.batch, query_head, self._positions)
            for at, operand in enumerate(operands)
        ]

    def _walk(self, steps: _Steps, held: Sequence[Held], sums: Sums) -> Sums:
        state = sums, self._staging.start(steps.source)
        state = loop(0, steps.interior, state, partial(self._step, steps, held, is_edge=False))
        state = loop(steps.interior, steps.count, state, partial(self._step, steps, held, is_edge=True))
        self._staging.drain()
        return state[0]

    def _step(
        self, steps: _Steps, held: Sequence[Held], step: Val, state: tuple[Sums, Fetched], is_edge: bool
    ) -> tuple[Sums, Fetched]:
        plan, staging, (sums, fetched) = self._plan, self._staging, state
        staging.publish(step, steps.source, fetched, is_edge)
        fetched, loading = recorded(partial(staging.stage_next, step, steps.source, fetched))
        if not plan.is_woven:
            self._isa.fence_schedule()
        sums, products = recorded(partial(self._multiply, steps, held, step, sums, is_edge))
        if plan.is_woven:
            weave_step(self._isa, products, loading, plan.products_ahead, reloads="memory" in plan.places)
        return sums, fetched

    def _multiply(self, steps: _Steps, held: Sequence[Held], step: Val, earlier: Sums, is_edge: bool) -> Sums:
        plan, staging, source = self._plan, self._staging, steps.source(step)

        @cache
        def product(operand: int) -> RegisterTile:
            streamed = staging.operands[operand]
            zeros = streamed.product.zeros(plan.lane_rows)
            return streamed.multiply(streamed.product, held[operand](), step, zeros).tile()

        columns = staging.columns.shifted(source.span.first_key)
        rows, keys = (columns, self._rows) if plan.owns_keys else (self._rows, columns)
        place = ScorePlace(steps.walk, source.query_head, rows, keys, is_edge, plan.owns_keys)
        scores = product(0)
        if plan.is_woven and 0 in plan.results:  # The weights are computed under it. Later takes fewer registers.
            product(1)
        weights = self._scores.weights(place, scores, self._row_terms(step, LSE))
        return self._added(earlier, step, weights, partial(product, 1))

    def _row_terms(self, step: Val, term: int) -> list[Val]:
        return self._staging.row_terms(step, term) if self._plan.owns_keys else self._held_terms[term]


class _GradientLoop(WeightLoop[list[ScaledSum]]):
    """Its sums are in the order of the plan's results."""

    def _zeros(self) -> list[ScaledSum]:
        plan, attention = self._plan, self._plan.spec.attention
        return [
            ScaledSum.of(
                self._staging.operands[operand].sum.zeros(plan.lane_rows),
                plan.lane_rows,
                is_at_most_one=operand == 1 and attention.weight_factor is None,
            )
            for operand in plan.results
        ]

    def _added(
        self, earlier: list[ScaledSum], step: Val, weights: Weights, dp: Callable[[], RegisterTile]
    ) -> list[ScaledSum]:
        sums = dict(zip(self._plan.results, earlier, strict=True))
        if 1 in sums:
            sums[1] = self._add(1, weights.tile, step, sums[1])
        if 0 in sums:
            sums[0] = self._add(0, weights.score_gradient(dp(), self._row_terms(step, DELTA)), step, sums[0])
        return list(sums.values())

    def _add(self, operand: int, weights: RegisterTile, step: Val, total: ScaledSum) -> ScaledSum:
        """Adds the rows of a streamed operand, so weighted."""
        isa, staging, instruction = self._isa, self._staging, self._plan.instruction
        total, weights = total.fitted(isa, weights)
        rows = []
        for row in map(staging.columns.ascending, weights.rows):
            words = isa.pack_probabilities(row, instruction.dtype, may_truncate=False)
            rows.append(share_weights(isa, instruction, words, staging.order.run))
        streamed = staging.operands[operand]
        return replace(total, total=streamed.multiply(streamed.sum, rows, step, total.total))

    def _store(self, sums: list[ScaledSum]) -> None:
        plan, own = self._plan, self._own
        is_split = constant(plan.splits) > 1
        for at, (operand, result) in enumerate(plan.results.items()):
            streamed = self._staging.operands[operand]
            columns = Columns.of(plan.instruction, plan.widths[operand], streamed.sum_order, self._isa.thread)
            values = sums[at].result(self._scores.scale if operand == 0 else self._scores.value_scale)
            if not plan.owns_keys:  # An empty row has multiplied the keys that its neighbours see by zero.
                empty = [lse.equals(math.inf) for lse in self._held_terms[LSE]]
                values = values.map_rows(lambda row, is_empty: (select(is_empty, 0.0, value) for value in row), empty)
            if is_split.known is not True:
                with when(~is_split):
                    self._store_rows(result, (own.batch, self._head), values, columns)
            if self._kernel.partials:
                with when(is_split):
                    self._store_rows(self._kernel.partials[at], (self._split, own.batch, self._head), values, columns)

    def _store_rows(self, result: View, leading: Sequence[Val], values: RegisterTile, columns: Columns) -> None:
        tensor, axis, head_dim = self._frame.tensor(result), len(leading) + 1, result.shape[-1]
        length, runs = columns.runs(result.vector_width(axis))
        for offset, row in zip(self._rows.offsets, map(columns.ascending, values.rows), strict=True):
            with when(self._rows.first + offset < self._own.end):
                start = tensor.at(*leading, self._rows.first + offset)
                for number, column in enumerate(run for run in runs if run < head_dim):
                    is_inside = sum(columns.lanes or ()) + column < head_dim
                    with when(TRUE if is_inside else columns.first + column < head_dim):
                        run = vector(row[number * length :][:length]).to(tensor.dtype)
                        (start + tensor.split_offset(axis, columns.first, column)).store(run)
