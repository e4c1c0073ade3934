"""The consumers of the wgmma pipeline where both products are in fp8.

An fp8 wgmma truncates its sums to about 14 bits, which over many keys would lose the later ones. So each tile's PV
starts from zero and is added to O in f32. That addition also rescales O, so each tile has a scale of its own for free.

The softmax takes longer than these products. So they start as early as registers allow, and run under its last part.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from rockgen.core.dtypes import F32, I32
from rockgen.passes.kernel.attention.epilogue import Destination, Epilogue
from rockgen.passes.kernel.attention.score_tile import EdgeMask, ScoreMod
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowResult, RowState
from rockgen.passes.kernel.attention.work import Work, lane_rows
from rockgen.passes.kernel.ir.control import loop, update_if
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, fma, maximum, minimum, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Slot, Turns, start_wgmma, wait_for_wgmma
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.prepared_cache import OUTPUT_ORDER
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, as_row_operand
from rockgen.passes.kernel.schedules.transposing_staging import TransposingStorage
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WARPGROUP_WAVES

_Place = tuple[Slot, Val]  # In the rings of K and V, and the parity of Q's.


def consume_in_fp8(shared: TransposingStorage, scheduler: TileScheduler, warp: Val, destination: Destination) -> None:
    turns = Turns(warp // WARPGROUP_WAVES, shared.plan.consumers)
    turns.begin()

    def query_tile(work: Work, place: _Place) -> _Place:
        mainloop = _Mainloop(shared, work, warp, turns)
        place, results = mainloop.attend(place)
        mainloop.store(results, destination)
        return place

    scheduler.for_each((Slot.first(), constant(0)), query_tile)


def _after(slot: Slot, words: Words) -> Slot:
    """The same slot, as no weight or sum has a sign bit, even a NaN. ptxas cannot tell, so it computes them first."""
    return replace(slot, parity=slot.parity ^ select(reduce(and_, words) < 0, constant(1), 0)) if words else slot


@dataclass(frozen=True)
class _State:
    slot: Slot
    scores: RegisterTile  # Of the tile in that slot. The rest is of the tiles before it.
    rows: list[RowState]
    peaks: list[Val]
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
        self._mask = EdgeMask(frame, work, visibility, self._rows)
        self._softmax = OnlineSoftmax(frame.isa, plan, exact_sum=True, row_factors=self._row_factors())
        self._queries = QoBuffer(frame, plan, shared.qo_buffer, warp).as_operand
        self._is_leader = frame.isa.lane.equals(0)

    def _row_factors(self) -> list[Val] | None:
        """A long tile fills the registers. ptxas places it without spills only if it cannot see these to be equal."""
        factors = self._score_mod.deferred_factors
        if len(self._plan.parts) == 1:
            return factors
        thread, factors = ptx("", updates=[self._frame.isa.thread])[0], factors or [constant(1, F32)] * 2
        return [select(thread < self._plan.threads + row, factor, 0.0) for row, factor in enumerate(factors)]

    def _columns(self, keys: int) -> Columns:
        return Columns.of(self._plan.qk, keys, ColumnOrder(), self._frame.isa.thread)

    def attend(self, place: _Place) -> tuple[_Place, list[RowResult]]:
        (slot, parity), ring = place, self._shared.delivery_ring
        start, zeros = self._softmax.start(2), [constant(0, F32)] * (self._plan.tiling.block_dv // 2)

        def all_tiles() -> tuple[_Place, list[RowState], list[Val]]:
            ring.full(self._consumer).wait(parity)
            has_strays = self._shared.wait_for_keys(slot)
            qk = [self._start_qk(slot, part) for part in reversed(self._plan.parts)]
            scores = self._scores(constant(0), slot, qk, has_strays)
            state = _State(slot, scores, start, [row.row_max for row in start], zeros)
            state = loop(1, self._walk.count, state, self._key_tile)
            ring.empty(self._consumer).arrive(self._is_leader)
            state = self._key_tile(None, state)
            return (state.slot, parity ^ 1), state.rows, state.output

        place, rows, output = update_if(self._walk.count > 0, (place, start, zeros), all_tiles)
        return place, self._softmax.finish(rows, WgmmaAccumulator(output).tile())

    def _key_tile(self, following: Val | None, state: _State) -> _State:
        """Adds the state's tile to O, and leaves the scores of the `following` step.

        The consumers take turns at what lasts longest: a long tile's exponentials, or a short one's products.
        """
        plan, shared, slot = self._plan, self._shared, state.slot.next(self._plan.tiling.stages)
        # The last part's QK comes first, as the piece of PV has the registers of the other.
        parts = [] if following is None else plan.parts[::-1]
        early, is_long, is_short = parts[: plan.overlaps_products], len(parts) == 2, len(parts) == 1
        rows, peaks, corrections = self._softmax.follow_tile(state.rows, state.peaks, self._tile_max(state.scores))
        if is_long:
            self._turns.take()
        weights: Words = []
        piece: list[Val] = []
        has_strays = FALSE
        for part in plan.parts:
            rows, words = self._weigh(rows, state.scores, part)
            # Left to itself, ptxas adds the weights up late. That holds their registers, or the turn.
            sums = [] if plan.summing_columns else [row.row_sum.bitcast(I32) for row in rows]
            if part is plan.parts[0]:
                own = _after(state.slot, [*words, *sums] if sums and not plan.overlaps_products else [])
                shared.transposed_ring.full(own.stage).wait(own.parity)
            if is_short:
                self._turns.take()
            if early and part is plan.parts[-1]:
                has_strays = shared.wait_for_keys(_after(slot, sums if is_long else []))
            if is_long and sums and part is plan.parts[-1]:
                self._turns.hand_over()
            piece = self._start_pv(state.slot, words, part, plan.pieces[0], piece and wait_for_wgmma(0, piece))
            weights += words

        output: list[Val] = []
        for columns in plan.pieces[1:]:
            earlier, piece = piece, self._start_pv(state.slot, weights, range(plan.tiling.block_n), columns, [])
            output += self._added(state, corrections, len(output), wait_for_wgmma(1, earlier))
        if is_long and plan.summing_columns:
            self._turns.hand_over()

        qk = [self._start_qk(slot, part) for part in early]
        if parts and not early:
            has_strays = shared.wait_for_keys(slot)
        piece = wait_for_wgmma(len(qk), piece)
        shared.transposed_ring.empty(state.slot.stage).arrive(self._is_leader)
        if plan.summing_columns:
            piece, totals = piece[:-4], piece[-4::2]
            rows = [replace(row, row_sum=row.row_sum + total) for row, total in zip(rows, totals, strict=True)]
        output += self._added(state, corrections, len(output), piece)
        qk += [self._start_qk(slot, part) for part in parts[len(qk) :]]
        if is_short:
            self._turns.hand_over()
        scores = state.scores if following is None else self._scores(following, slot, qk, has_strays)
        return _State(slot, scores, rows, peaks, output)

    def _tile_max(self, scores: RegisterTile) -> list[Val]:
        """Only integers have a maximum of three. They keep the order of floats, unless all are negative."""
        bits = [[score.bitcast(I32) for score in row] for row in scores.rows]
        greatest = [maximum(maximum(*row[::2]), maximum(*row[1::2])) for row in bits]

        def mended() -> list[Val]:
            return [select(own < 0, minimum(*row), own) for own, row in zip(greatest, bits, strict=True)]

        greatest = update_if(self._frame.isa.any((greatest[0] | greatest[1]) < 0), greatest, mended)
        return [own.bitcast(F32) for own in greatest]

    def _weigh(self, rows: list[RowState], scores: RegisterTile, part: range) -> tuple[list[RowState], Words]:
        own = RegisterTile([row[part.start // 4 : part.stop // 4] for row in scores.rows])
        weights = self._softmax.exp2(rows, own)
        if not self._plan.summing_columns:
            rows = self._softmax.add_row_sum(rows, weights)
        return rows, ptx("", updates=as_row_operand(self._softmax.pack(weights, self._columns(len(part)))))

    def _start_pv(self, slot: Slot, weights: Words, keys: range, columns: range, totals: list[Val]) -> list[Val]:
        values = self._shared.transposed_operand(slot.stage, keys.start, columns.start)
        return start_wgmma(self._plan.pv.dtype, weights, values, (len(columns), len(keys)), totals)

    def _added(self, state: _State, corrections: list[Val], start: int, piece: list[Val]) -> list[Val]:
        """O's registers from `start` on."""
        earlier = state.output[start:][: len(piece)]

        def added() -> list[Val]:
            pairs = enumerate(zip(earlier, piece, strict=True))
            return ptx("", updates=[fma(old, corrections[at // 2 % 2], new) for at, (old, new) in pairs])

        # ptxas would put the additions off until after the next product starts, and spill for want of the piece's
        # registers. It moves nothing out of a branch, and cannot tell that this one is always taken.
        return update_if(ptx("", updates=[state.slot.stage])[0] < self._plan.tiling.stages, earlier, added)

    def _start_qk(self, slot: Slot, part: range) -> list[Val]:
        address = self._shared.key_stage(slot.stage).address(I32) + part.start * PANEL_ROW_BYTES
        keys = self._shared.keys.as_operand(address, sums_over_keys=False)
        return start_wgmma(self._plan.qk.dtype, self._queries, keys, (len(part), self._plan.tiling.block_d))

    def _scores(self, step: Val, slot: Slot, qk: list[list[Val]], has_strays: Val) -> RegisterTile:
        """`qk` has the last part first. Also frees K's stage."""
        products = WgmmaAccumulator([register for part in reversed(qk) for register in part]).wait(0).tile()
        self._shared.key_ring.empty(slot.stage).arrive(self._is_leader)
        walk, first_key = self._walk, self._walk.first_key(step)
        has_edges = walk.interior is not walk.count or self._plan.attention.checks_pages
        scores = self._score_mod(products, first_key, has_edges)
        if not has_edges:
            return scores
        masked = partial(self._mask, scores, self._keys.shifted(first_key), has_strays)
        return update_if((step >= walk.interior) | has_strays, scores, masked)

    def store(self, results: list[RowResult], destination: Destination) -> None:
        """Straight from the registers, since the next Q is on its way to the consumer's buffer."""
        frame, work = self._frame, self._work
        columns = Columns.of(self._plan.pv, self._plan.tiling.block_dv, OUTPUT_ORDER, frame.isa.thread)
        Epilogue(frame, work, self._softmax, destination).store(self._rows, results, columns.shifted(work.first_value))
