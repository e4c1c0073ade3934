"""The consumers of the wgmma pipeline where both products are in fp8.

An fp8 wgmma truncates its sums to about 14 bits, which over many keys would lose the later ones. So each tile's PV
starts from zero and is added to O in f32. That addition also rescales O, so each tile has a scale of its own for free.

The softmax takes longer than these products. So they start as early as registers allow, and run under its last part.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat

from rockgen.core.dtypes import F32, I32
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination, Epilogue
from rockgen.passes.kernel.attention.score_tile import EdgeMask, ScoreMod
from rockgen.passes.kernel.attention.softmax import RowResult, RowState
from rockgen.passes.kernel.attention.tile_softmax import TileSoftmax
from rockgen.passes.kernel.attention.work import Work, lane_rows
from rockgen.passes.kernel.ir.control import loop, update_if
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, fma
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Slot, Turns, fenced, start_wgmma, swap_banks, wait_for_wgmma
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.prepared_cache import OUTPUT_ORDER
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, as_row_operand
from rockgen.passes.kernel.schedules.transposing_staging import TransposingStorage
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WARPGROUP_WAVES

_Place = tuple[Slot, Val]  # In the rings of K and V, and the parity of Q's.
_Weighed = tuple[list[RowState], Words, list[Val]]  # With the weights, and the first piece of PV under way.
_NO_TURNS = Turns(constant(0), consumers=1)


def consume_in_fp8(shared: TransposingStorage, scheduler: TileScheduler, warp: Val, destination: Destination) -> None:
    turns = Turns(warp // WARPGROUP_WAVES, shared.plan.consumers)
    turns.begin()

    def query_tile(work: Work, place: _Place) -> _Place:
        mainloop = _Mainloop(shared, work, warp, turns)
        place, results = mainloop.attend(place)
        mainloop.store(results, destination)
        return place

    scheduler.for_each((Slot.first(), constant(0)), query_tile)


def _added(output: list[Val], corrections: list[Val], piece: list[Val]) -> list[Val]:
    """Row by row, so that neighbours share the read of their correction.

    ptxas would put this off until after the next product starts, and spill for want of the piece's registers.
    """
    rows = zip(WgmmaAccumulator(output).tile().rows, corrections, WgmmaAccumulator(piece).tile().rows, strict=True)
    sums = [ptx("", updates=list(map(fma, old, repeat(correction), new))) for old, correction, new in rows]
    return fenced(WgmmaAccumulator.of(RegisterTile(sums)).registers)


@dataclass(frozen=True)
class _State:
    slot: Slot
    scores: WgmmaAccumulator  # Of the tile in that slot, and may be on their way. The rest is of the tiles before it.
    rows: list[RowState]
    floors: list[Val]
    output: list[Val]  # In the order of a WgmmaAccumulator.


class _Mainloop:
    """One query tile's pass over its keys."""

    def __init__(self, shared: TransposingStorage, work: Work, warp: Val, turns: Turns) -> None:
        self._shared, self._work, self._turns, self._consumer = shared, work, turns, warp // WARPGROUP_WAVES
        self._frame, self._plan = frame, plan = shared.frame, shared.plan
        visibility = work.visibility(frame)
        self._walk = visibility.walk(work.split, work.splits)
        self._rows = lane_rows(frame.isa, work, plan.pv, warp)
        self._keys = self._columns(plan.tiling.block_n)
        self._score_mod = ScoreMod(frame, work, self._rows, self._keys)
        self._changes_scores = self._score_mod.changes_scores
        if self._changes_scores.known is None and isinstance(plan.attention.query_scale, View):
            # All four warps must take the same wait for a product.
            self._changes_scores = turns.holds_in(1, self._changes_scores)
        self._mask = EdgeMask(frame, work, visibility, self._rows)
        self._softmax = TileSoftmax(frame.isa, plan, exact_sum=True, row_factors=self._score_mod.deferred_factors)
        self._queries = QoBuffer(frame, plan, shared.qo_buffer, warp).as_operand
        self._is_leader = frame.isa.lane.equals(0)

    def _columns(self, keys: int) -> Columns:
        return Columns.of(self._plan.qk, keys, ColumnOrder(), self._frame.isa.thread)

    def attend(self, place: _Place) -> tuple[_Place, list[RowResult]]:
        (slot, parity), plan = place, self._plan
        start, zeros = self._softmax.start(2), [constant(0, F32)] * (plan.tiling.block_dv // 2)

        def all_tiles() -> tuple[_Place, list[RowState], list[Val]]:
            self._shared.delivery_ring.full(self._consumer).wait(parity)
            has_strays = self._shared.wait_for_keys(slot)
            scores = self._scores(constant(0), [self._start_qk(slot, part) for part in plan.parts[::-1]], has_strays)
            state = _State(slot, scores, start, [row.row_max for row in start], zeros)
            state = loop(1, self._walk.count, state, self._key_tile)
            swap_banks(state.output)
            state = self._key_tile(None, state)
            return (state.slot, parity ^ 1), state.rows, state.output

        place, rows, output = update_if(self._walk.count > 0, (place, start, zeros), all_tiles)
        return place, self._softmax.finish(rows, WgmmaAccumulator(output).tile())

    def _key_tile(self, following: Val | None, state: _State) -> _State:
        """Adds the state's tile to O, and starts the QK product of the `following` step.

        The consumers take turns at what lasts longest: a long tile's exponentials, or a short one's products.
        """
        plan, shared, stage = self._plan, self._shared, state.slot.stage
        slot, keys, is_last = state.slot.next(plan.tiling.stages), range(plan.tiling.block_n), following is None
        shared.transposed_ring.full(stage).wait(state.slot.parity)
        scores = state.scores.wait(0).tile()
        shared.key_ring.empty(stage).arrive(self._is_leader)
        if is_last:
            shared.delivery_ring.empty(self._consumer).arrive(self._is_leader)
        is_long, turns = len(plan.parts) == 2, _NO_TURNS if is_last else self._turns
        weigh = self._weigh_long if is_long else self._weigh_short
        rows, weights, first_piece = weigh(stage, self._softmax.start_tile(scores, state.floors), scores, turns)

        # Two pieces of PV are under way at a time, and after the last of them comes what QK has registers for.
        pieces = deque([first_piece, *(self._start_pv(stage, weights, keys, own) for own in plan.pieces[1:2])])
        has_strays = FALSE if is_last else shared.wait_for_keys(slot)
        parts, qk = [] if is_last else plan.parts[::-1], []
        output: list[Val] = []
        for number in range(len(plan.pieces)):
            if len(pieces) == 1:
                qk = [self._start_qk(slot, part) for part in parts[: plan.overlaps_products]]
            if number == 0:
                rows, floors, corrections = self._softmax.join(state.rows, rows, state.floors)
            piece = wait_for_wgmma(len(pieces) - 1 + len(qk), pieces.popleft())
            if not pieces:
                shared.transposed_ring.empty(stage).arrive(self._is_leader)
            if not pieces and plan.summing_columns:
                piece, totals = piece[:-4], piece[-4::2]
                rows = [replace(row, row_sum=row.row_sum + total) for row, total in zip(rows, totals, strict=True)]
            output += _added(state.output[len(output) :][: len(piece)], corrections, piece)
            pieces += [self._start_pv(stage, weights, keys, own) for own in plan.pieces[number + 2 :][:1]]
        qk += [self._start_qk(slot, part) for part in parts[len(qk) :]]
        if not is_long:
            turns.hand_over()
        pending = state.scores if following is None else self._scores(following, qk, has_strays)
        return _State(slot, pending, rows, floors, output)

    def _weigh_short(self, stage: Val, rows: list[RowState], scores: RegisterTile, turns: Turns) -> _Weighed:
        [keys] = self._plan.parts
        rows, weights = self._exp2(rows, scores, keys)
        words = self._pack(weights)
        fenced([*words, *self._sums(rows)])
        turns.take()
        return rows, words, self._start_pv(stage, words, keys, self._plan.pieces[0])

    def _weigh_long(self, stage: Val, rows: list[RowState], scores: RegisterTile, turns: Turns) -> _Weighed:
        """The second part's weights are packed only when the first's have left them their registers."""
        (first, second), columns = self._plan.parts, self._plan.pieces[0]
        turns.take()
        rows, weights = self._exp2(rows, scores, first)
        words = self._pack(weights)
        piece = self._start_pv(stage, words, first, columns)
        rows, weights = self._exp2(rows, scores, second)
        fenced([*weights.elements(), *self._sums(rows)])
        turns.hand_over()
        piece, others = wait_for_wgmma(0, piece), self._pack(weights)
        return rows, words + others, self._start_pv(stage, others, second, columns, piece)

    def _exp2(self, rows: list[RowState], scores: RegisterTile, keys: range) -> tuple[list[RowState], RegisterTile]:
        weights = self._softmax.exp2(rows, RegisterTile([row[keys.start // 4 : keys.stop // 4] for row in scores.rows]))
        return rows if self._plan.summing_columns else self._softmax.add_row_sum(rows, weights), weights

    def _sums(self, rows: list[RowState]) -> list[Val]:
        return [] if self._plan.summing_columns else [row.row_sum for row in rows]

    def _pack(self, weights: RegisterTile) -> Words:
        return ptx("", updates=as_row_operand(self._softmax.pack(weights, self._columns(4 * len(weights.rows[0])))))

    def _start_pv(self, stage: Val, weights: Words, keys: range, columns: range, sums: Sequence[Val] = ()) -> list[Val]:
        values = self._shared.transposed_operand(stage, keys.start, columns.start)
        return start_wgmma(self._plan.pv.dtype, weights, values, (len(columns), len(keys)), sums)

    def _start_qk(self, slot: Slot, part: range) -> list[Val]:
        address = self._shared.key_stage(slot.stage).address(I32) + part.start * PANEL_ROW_BYTES
        keys = self._shared.keys.as_operand(address, sums_over_keys=False)
        return start_wgmma(self._plan.qk.dtype, self._queries, keys, (len(part), self._plan.tiling.block_d))

    def _scores(self, step: Val, qk: list[list[Val]], has_strays: Val) -> WgmmaAccumulator:
        """`qk` has the last part first, as the last piece of PV had the others' registers.

        Only a tile that needs work waits here, so the others branch under QK.
        """
        products = WgmmaAccumulator([register for part in reversed(qk) for register in part])
        walk, first_key = self._walk, self._walk.first_key(step)
        has_edges = walk.interior is not walk.count or self._plan.attention.checks_pages
        is_edge = (step >= walk.interior) | has_strays if has_edges else FALSE

        def changed() -> WgmmaAccumulator:
            scores = self._score_mod(products.wait(0).tile(), first_key, has_edges)
            masked = partial(self._mask, scores, self._keys.shifted(first_key), has_strays)
            return WgmmaAccumulator.of(update_if(is_edge, scores, masked))

        return update_if(is_edge | self._changes_scores, products, changed)

    def store(self, results: list[RowResult], destination: Destination) -> None:
        """Straight from the registers, since the next Q is on its way to the consumer's buffer."""
        frame, work = self._frame, self._work
        columns = Columns.of(self._plan.pv, self._plan.tiling.block_dv, OUTPUT_ORDER, frame.isa.thread)
        Epilogue(frame, work, self._softmax, destination).store(self._rows, results, columns.shifted(work.first_value))
