"""A consumer's pass over the keys of one query tile, in Hopper's pipeline for 16-bit products.

A key tile's QK product is issued together with the previous tile's PV. Its softmax runs under the products of the
other consumers. It guesses that the old maxima will do while the scores are flat, and is wary otherwise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Symbolic
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.plain_weights import weights_for
from rockgen.passes.kernel.attention.score_tile import EdgeMask, ScoreMod, ValueScales, WeightFactors, plain_cap
from rockgen.passes.kernel.attention.soft_cap import CapSeries
from rockgen.passes.kernel.attention.softmax import RowResult, RowState
from rockgen.passes.kernel.attention.work import Work, lane_rows
from rockgen.passes.kernel.ir.control import either, loop, loop_while, repeat, update_if
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import (
    SharedOperand,
    Slot,
    Turns,
    fenced,
    start_wgmma,
)
from rockgen.passes.kernel.schedules.copy_staging import SharedScales
from rockgen.passes.kernel.schedules.input_staging import InputStaging
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, SharedStorage, as_row_operand
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.planning.hopper import per_key_scales

_PEAKED_THREADS = 16  # Of a consumer's 128.
_NO_CORRECTIONS = [constant(1, F32)] * 2
_FAILURES = 2  # The first may be chance.
_FEWEST_GUESSED_TILES = 9  # Over fewer, guessing gains less than one failure costs.


@dataclass(frozen=True)
class _State:
    slot: Slot  # Of the tile whose weights these are.
    rows: list[RowState]
    weights: Words
    output: WgmmaAccumulator


@dataclass(frozen=True)
class _Scores:
    """A tile's. Most need no more work, and a branch costs the loop about 0.5%, so all of the rest is behind one."""

    usual: RegisterTile
    are_unusual: Val
    completed: Callable[[], RegisterTile]

    def final(self) -> RegisterTile:
        return update_if(self.are_unusual, self.usual, self.completed)


class Mainloop:
    """One query tile's pass over its keys."""

    def __init__(
        self,
        shared: SharedStorage,
        warp: Val,
        turns: Turns,
        work: Work,
        queries: Words | SharedOperand,
        factors: list[Val],
    ) -> None:
        self._shared, self._turns, self._work, self._queries = shared, turns, work, queries
        self._frame, self._plan = frame, plan = shared.frame, shared.plan
        visibility = work.visibility(frame)
        self._walk = visibility.walk(work.split, work.splits)
        self._rows = lane_rows(frame.isa, work, plan.pv, warp)
        self._keys = Columns.of(plan.qk, plan.tiling.block_n, ColumnOrder(), frame.isa.thread)
        self._inputs = InputStaging(shared, work, self._walk, warp, self._rows, self._keys)
        self._score_mod = ScoreMod(frame, work, self._rows, self._keys, None, self._inputs.reads, factors)
        # Beside a producer that copies, the registers that a mask of bits takes cost the loop more than it saves.
        self._mask = EdgeMask(frame, work, visibility, self._rows, self._inputs.reads, by_bits=plan.uses_tma)
        self._factors = WeightFactors(frame, work, self._rows, self._keys)
        self._softmax = weights_for(frame.isa, plan, exact_sum=True, row_factors=self._score_mod.deferred_factors)
        cap = plain_cap(plan.attention) if plan.has_room_for_a_series else None
        self._series = CapSeries(frame.isa, *cap) if cap else None
        self._is_leader = frame.isa.lane.equals(0)

    def attend(self, slot: Slot) -> tuple[Slot, list[RowResult]]:
        plan, zeros = self._plan, WgmmaAccumulator([constant(0, F32)] * (self._plan.tiling.block_dv // 2))

        def all_tiles() -> tuple[Slot, list[RowState], WgmmaAccumulator]:
            state, is_rough = self._first_key_tile(slot, zeros)
            state = state if plan.has_one_key_tile else self._later_key_tiles(state, is_rough)
            output = self._finish_pv(state.slot, self._start_pv(state))
            return state.slot.next(plan.tiling.stages), state.rows, output

        slot, rows, output = update_if(self._walk.count > 0, (slot, self._softmax.start(2), zeros), all_tiles)
        return slot, self._softmax.finish(rows, output.tile())

    def _first_key_tile(self, slot: Slot, zeros: WgmmaAccumulator) -> tuple[_State, Val]:
        """Also tells whether the warp's scores are too large for the shortcuts that a guess takes."""
        step, isa, softmax = constant(0), self._frame.isa, self._softmax
        self._inputs.prefetch(step)
        inputs = self._inputs.start(step)
        has_strays = self._shared.wait_for_keys(slot)
        qk = self._start_qk(slot)
        self._inputs.finish(step, inputs)
        products = self._products(slot, qk.wait(0))
        is_rough = isa.any(self._series.may_miss_later(products)) if self._series else FALSE
        scores = self._scores(step, slot, has_strays, products).final()
        self._inputs.prefetch(step + 1)
        rows, _ = softmax.update_max(softmax.start(2), self._tile_max(slot, scores))
        if self._plan.adapts:
            is_rough = isa.any(softmax.is_far(rows))
        return _State(slot, *self._weigh(step, slot, rows, scores), zeros), is_rough

    def _later_key_tiles(self, state: _State, is_rough: Val) -> _State:
        plan, step = self._plan, constant(1)
        if plan.speculates or plan.adapts:
            step, state = self._speculate(state, is_rough)
            # Scales per key leave no registers for two ways to the maxima.
            if not plan.attention.scales_each_key(plan.attention.value_scale):
                return self._wary_tiles(step, state)
        return loop(step, self._walk.count, state, self._online_tile)

    def _next_products(
        self, step: Val, earlier: _State, vote: Val = FALSE
    ) -> tuple[Slot, WgmmaAccumulator, RegisterTile, Val, Val]:
        """The tile's slot, the PV product under way, the tile's QK product, and whether it has a stray page.

        The last is whether any of the consumer's threads has given a `vote`, which is counted while the products run.
        """
        slot, turns = earlier.slot.next(self._plan.tiling.stages), self._turns
        inputs = self._inputs.start(step)
        has_strays = self._shared.wait_for_keys(slot)
        turns.take()
        qk = self._start_qk(slot)
        pv = self._start_pv(earlier)
        turns.hand_over()
        has_votes = vote if vote.known is not None else turns.holds_in(1, vote)
        self._inputs.finish(step, inputs)
        return slot, pv, self._products(slot, qk.wait(1)), has_strays, has_votes

    def _speculate(self, first: _State, is_rough: Val) -> tuple[Val, _State]:
        """Guesses until that has failed too often, and not at all after a peaked tile. Returns the next step too.

        A branch that one warp takes costs the others as much as a look at the maxima, so all four decide together.
        """
        softmax, turns = self._softmax, self._turns
        end = self._walk.interior if self._series else self._walk.count
        # A series gains more, and where nothing is amended only an overflow fails.
        fewest = _FEWEST_GUESSED_TILES if softmax.amends and not self._series else 2

        def goes_on(carried: tuple[Val, _State, Val, Val]) -> Val:
            step, _, _, failures_left = carried
            return (step < end) & (failures_left > 0)

        def key_tile(carried: tuple[Val, _State, Val, Val]) -> tuple[Val, _State, Val, Val]:
            step, earlier, has_failed, failures_left = carried
            slot, pv, products, has_strays, have_failed = self._next_products(step, earlier, has_failed)
            state, fails = self._guess(step, earlier, slot, pv, products, has_strays)
            return step + 1, state, fails, failures_left - have_failed.to(I32, signed=False)

        def guess_if_flat() -> tuple[Val, _State]:
            state = replace(first, rows=softmax.spread_sums(first.rows))
            is_peaked = turns.holds_in(_PEAKED_THREADS, is_rough | softmax.is_peaked(state.rows))
            return loop_while(goes_on, (constant(1), state, FALSE, select(is_peaked, 0, _FAILURES)), key_tile)[:2]

        return update_if(end >= fewest, (constant(1), first), guess_if_flat)

    def _guess(
        self, step: Val, earlier: _State, slot: Slot, pv: WgmmaAccumulator, tile: RegisterTile, has_strays: Val
    ) -> tuple[_State, Val]:
        """Weighs a tile against the old maxima, and again if it stands out. Also tells whether it did."""
        softmax, isa, rows = self._softmax, self._frame.isa, earlier.rows
        weigh: Callable[[list[RowState], RegisterTile], RegisterTile]
        if self._series:  # It takes the products, and no mask.
            weigh, is_spoilt = self._series.weigh, has_strays
        else:
            weigh, is_spoilt = softmax.exp2, FALSE
            tile = self._scores(step, slot, has_strays, tile).final()
            self._inputs.prefetch(step + 1)
        if self._plan.adapts:
            weigh, is_spoilt = softmax.weigh_near_zero, softmax.is_far(rows)
        output, weights = self._finish_pv(earlier.slot, pv), weigh(rows, tile)
        scaled = self._value_scales(slot).applied(weights)
        summed, stands_out = softmax.speculate(rows, weights, scaled)
        # Were the packing moved past the branch, the weights would need registers beside the scores.
        guessed = _State(slot, summed, ptx("", updates=self._pack(step, scaled)), output)

        def redo() -> _State:
            scores = tile
            if self._series:
                scores = self._scores(step, slot, has_strays, RegisterTile(list(map(fenced, tile.rows)))).final()
            raised, corrections = softmax.update_max(rows, self._tile_max(slot, scores))
            weighed, words = self._weigh(step, slot, raised, scores)
            return _State(slot, softmax.spread_sums(weighed), words, output.scale_rows(corrections))

        fails = isa.any(stands_out | is_spoilt)
        return update_if(fails, guessed, redo), fails

    def _wary_tiles(self, step: Val, state: _State) -> _State:
        """A warp that must rescale O leaves the inner loop for that, so that the others take no branch."""

        def key_tile(carried: tuple[Val, _State, list[Val]]) -> tuple[tuple[Val, _State, list[Val]], Val]:
            step, earlier, _ = carried
            state, corrections, rescales = self._wary_tile(step, earlier)
            return (step + 1, state, corrections), (step + 1 < self._walk.count) & ~rescales

        def until_a_rescale(carried: tuple[Val, _State]) -> tuple[Val, _State]:
            step, state, corrections = repeat((*carried, _NO_CORRECTIONS), key_tile)
            is_needed = self._frame.isa.any(reduce(or_, (~own.equals(1) for own in corrections)))
            output = update_if(is_needed, state.output, partial(state.output.scale_rows, corrections))
            return step, replace(state, output=output)

        return loop_while(lambda carried: carried[0] < self._walk.count, (step, state), until_a_rescale)[1]

    def _wary_tile(self, step: Val, earlier: _State) -> tuple[_State, list[Val], Val]:
        """Readies the sums for the tile's maxima under the PV product. Also gives O's corrections, if it has any."""
        softmax, isa, rows = self._softmax, self._frame.isa, earlier.rows
        slot, pv, products, has_strays, _ = self._next_products(step, earlier)
        scores = self._scores(step, slot, has_strays, products)
        # Above a row_max that is not negative, only positive scores count.
        has_negatives = isa.any(reduce(or_, (row.row_max < 0 for row in rows)))

        def in_full() -> tuple[RegisterTile, list[Val], Val, list[RowState], list[Val]]:
            tile = scores.final()
            tile_max = either(has_negatives, quick, tile.row_max, tile.positive_row_max)
            rescales = softmax.needs_rescale(rows, tile_max, is_costly=True)
            raised = update_if(rescales, (rows, _NO_CORRECTIONS), partial(softmax.update_max, rows, tile_max))
            return tile, tile_max, rescales, *raised

        quick = scores.usual.positive_row_max()
        is_unusual = scores.are_unusual | has_negatives | softmax.needs_rescale(rows, quick, is_costly=True)
        usual = scores.usual, quick, FALSE, rows, _NO_CORRECTIONS
        tile, tile_max, rescales, states, corrections = update_if(is_unusual, usual, in_full)
        self._inputs.prefetch(step + 1)
        states = softmax.amend(states, tile_max)
        if not (softmax.amends and self._plan.has_a_long_pv):
            output = self._finish_pv(earlier.slot, pv)
            return _State(slot, *self._weigh(step, slot, states, tile), output), corrections, rescales
        exponents, keys = tile.map_rows(softmax.exponents, states).elements(), len(tile.rows[0])
        ready = fenced([*exponents, *(row.row_sum if row.excess is None else row.excess for row in states)])
        output = self._finish_pv(earlier.slot, pv)
        weights = RegisterTile([ready[:keys], ready[keys : 2 * keys]]).map(isa.exp2)
        state = _State(slot, softmax.add_row_sum(states, weights), self._pack(step, weights), output)
        return state, corrections, rescales

    def _online_tile(self, step: Val, earlier: _State) -> _State:
        """Finds the maxima and the weights under this consumer's own PV product."""
        slot, pv, products, has_strays, _ = self._next_products(step, earlier)
        scores = self._scores(step, slot, has_strays, products).final()
        self._inputs.prefetch(step + 1)
        softmax, tile_max = self._softmax, self._tile_max(slot, scores)
        rescales = softmax.needs_rescale(earlier.rows, tile_max)
        unchanged = earlier.rows, _NO_CORRECTIONS
        rows, corrections = update_if(rescales, unchanged, partial(softmax.update_max, earlier.rows, tile_max))
        weights = softmax.exp2(rows, scores)
        rows, output = softmax.amend(softmax.add_row_sum(rows, weights), tile_max), self._finish_pv(earlier.slot, pv)
        output = update_if(rescales, output, partial(output.scale_rows, corrections))
        return _State(slot, rows, self._pack(step, self._value_scales(slot).applied(weights)), output)

    def _scales(self, slot: Slot, scale: View | Symbolic | None) -> list[Val] | None:
        """The tile's, if each key has its own."""
        scales = per_key_scales(self._plan.attention)
        if not isinstance(scale, View) or scale not in scales:
            return None
        return SharedScales(self._shared.scales(slot, scales.index(scale))).of_keys(self._keys)

    def _value_scales(self, slot: Slot) -> ValueScales:
        """Read again for each use, as no registers are left to keep them."""
        return ValueScales(self._scales(slot, self._plan.attention.value_scale), self._score_mod)

    def _tile_max(self, slot: Slot, scores: RegisterTile) -> list[Val]:
        return self._value_scales(slot).raised(self._frame.isa, scores).row_max()

    def _weigh(self, step: Val, slot: Slot, rows: list[RowState], scores: RegisterTile) -> tuple[list[RowState], Words]:
        weights = self._softmax.exp2(rows, scores)
        return self._softmax.add_row_sum(rows, weights), self._pack(step, self._value_scales(slot).applied(weights))

    def _pack(self, step: Val, weights: RegisterTile) -> Words:
        # Only a second pass has a factor that follows the product.
        weights = self._factors.applied(weights, weights, self._walk.first_key(step), is_edge=True)
        return as_row_operand(self._softmax.pack(weights, self._keys))

    def _start_qk(self, slot: Slot) -> WgmmaAccumulator:
        shared, tiling = self._shared, self._plan.tiling
        keys = shared.keys.as_operand(shared.key_stage(slot.stage).address(I32), sums_over_keys=False)
        return WgmmaAccumulator(start_wgmma(self._plan.qk.dtype, self._queries, keys, (tiling.block_n, tiling.block_d)))

    def _start_pv(self, state: _State) -> WgmmaAccumulator:
        shared, tiling, slot = self._shared, self._plan.tiling, state.slot
        shared.value_ring.full(slot.stage).wait(slot.parity)
        values = shared.values.as_operand(shared.value_stage(slot.stage).address(I32), sums_over_keys=True)
        shape = tiling.block_dv, tiling.block_n
        return WgmmaAccumulator(start_wgmma(self._plan.pv.dtype, state.weights, values, shape, state.output.registers))

    def _finish_pv(self, slot: Slot, pv: WgmmaAccumulator) -> WgmmaAccumulator:
        output = pv.wait(0)
        self._shared.value_ring.empty(slot.stage).arrive(self._is_leader)
        return output

    def _products(self, slot: Slot, qk: WgmmaAccumulator) -> RegisterTile:
        """Also frees K's stage."""
        self._shared.key_ring.empty(slot.stage).arrive(self._is_leader)
        return qk.tile()

    def _scores(self, step: Val, slot: Slot, has_strays: Val, products: RegisterTile) -> _Scores:
        walk, first_key, changes = self._walk, self._walk.first_key(step), self._score_mod.changes_scores
        has_edges = walk.interior is not walk.count or self._plan.attention.checks_pages
        is_edge = (step >= walk.interior) | has_strays if has_edges else FALSE

        def modified() -> RegisterTile:
            return self._score_mod(products, first_key, has_edges, self._scales(slot, self._plan.attention.key_scale))

        def masked(scores: RegisterTile) -> RegisterTile:
            return update_if(is_edge, scores, partial(self._mask, scores, self._keys.shifted(first_key), has_strays))

        if changes.known:
            return _Scores(scores := modified(), is_edge, partial(masked, scores))
        return _Scores(products, is_edge | changes, lambda: masked(modified()))

    def store(self, results: list[RowResult], buffer: QoBuffer, destination: Destination) -> None:
        store = partial(buffer.store_results, self._work, self._softmax, self._rows, results)
        destination.select(self._work, store)
