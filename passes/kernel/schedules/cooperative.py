"""The schedule in which every wave both loads and multiplies. All targets have it.

It also serves as the second pass of an attention whose hidden keys have a finite score.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rockgen.core.conditions import highest_low_lse
from rockgen.core.dtypes import F32
from rockgen.core.extents import ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination, Epilogue, join_key_waves
from rockgen.passes.kernel.attention.plain_weights import weights_for
from rockgen.passes.kernel.attention.score_tile import (
    EdgeMask,
    Scale,
    ScoreMod,
    ValueScales,
    WeightFactors,
    add_partial_scores,
)
from rockgen.passes.kernel.attention.softmax import RowState
from rockgen.passes.kernel.attention.work import Row, Work, lane_rows, load_queries, share_weights
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, float_maximum, minimum
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.staging import InFlight, Staging
from rockgen.passes.kernel.tiles.parked_rows import ParkedRows
from rockgen.passes.kernel.tiles.register_tile import Accumulator
from rockgen.passes.planning.kernel_plan import Plan


@dataclass(frozen=True)
class Sums:
    """Over the keys so far."""

    rows: list[RowState]
    output: Accumulator


@dataclass(frozen=True)
class _State:
    sums: Sums
    in_flight: InFlight


class CooperativeMainloop:
    """One query tile's pass over its keys."""

    def __init__(self, frame: Frame, work: Work, destination: Destination) -> None:
        self._frame, self._isa, self._work = frame, frame.isa, work
        self._plan, attention = work.plan, work.plan.attention
        plan, visibility = work.plan, work.visibility(frame)
        self._staging = Staging(frame, work, visibility)
        self._keys = self._staging.keys.columns
        self._wave = frame.isa.thread // plan.target.wave_size
        self._rows = lane_rows(frame.isa, work, plan.pv, self._wave // (plan.tiling.waves // plan.row_waves))
        self._score_mod = ScoreMod(frame, work, self._rows, self._keys)
        self._mask = EdgeMask(frame, work, visibility, self._rows)
        self._factors = WeightFactors(frame, work, self._rows, self._keys)
        scale = attention.value_scale
        self._value_scale = Scale(frame, work, scale) if scale and attention.scales_each_key(scale) else None
        exact_sum = any((attention.lse, self._value_scale, attention.weight_factor))
        self._softmax = weights_for(frame.isa, plan, exact_sum, self._score_mod.deferred_factors)
        self._epilogue = Epilogue(frame, work, self._softmax, destination)

    def emit(self, to_store: Callable[[Row], Row] = lambda row: row) -> None:
        """`to_store` may keep a row from being written, by clearing its `exists`."""
        plan, staging = self._plan, self._staging
        # Loads return in order. Were Q's behind K's, each pass of the loop would wait for more tiles than it needs.
        # A Q that is computed is waited for before the loop, so K's loads must have started by then.
        started = staging.start() if plan.attention.fused.queries else None
        self._queries = self._load_queries(constant(0)) if plan.head_dim_chunks == 1 else None
        in_flight = started or staging.start()
        if plan.early_output_words:
            self._epilogue.fetch(self._rows, staging.values.columns.shifted(self._work.first_value))
        self._parked = None
        if self._queries is not None and plan.parked_query_bytes:
            start, length = self._frame.lds + plan.staged_bytes, plan.parked_query_registers // plan.lane_rows
            self._parked = ParkedRows(self._queries, length, plan.qk, start, self._isa.thread, plan.threads)
        sums = Sums(self._softmax.start(plan.lane_rows), staging.values.gemm.zeros(plan.lane_rows))
        sums = self._key_tiles(sums, in_flight)
        staging.drain()
        self._store(sums, to_store)

    def _key_tiles(self, sums: Sums, in_flight: InFlight) -> Sums:
        walk = self._staging.walk
        state = loop(0, walk.interior, _State(sums, in_flight), partial(self._key_tile, is_edge=False))
        if walk.interior is not walk.count:
            state = loop(walk.interior, walk.count, state, partial(self._key_tile, is_edge=True))
        return state.sums

    def _key_tile(self, step: Val, state: _State, is_edge: bool) -> _State:
        staging, softmax = self._staging, self._softmax
        in_flight = staging.advance(step, state.in_flight, is_edge)
        first_key = staging.walk.first_key(step)
        keys = self._keys.shifted(first_key)
        factors = self._value_scale.of_keys(keys, is_edge) if self._value_scale else None
        value_scales = ValueScales(factors, self._score_mod)

        qk = add_partial_scores(self._frame, self._plan, self._qk(step).tile())
        scores = self._score_mod(qk, first_key, is_edge)
        if is_edge:
            scores = self._mask(scores, keys, staging.has_strays)

        sums, tile_max = state.sums, value_scales.raised(self._frame.isa, scores).row_max()
        sums = update_if(softmax.needs_rescale(sums.rows, tile_max), sums, partial(self._rescaled, sums, tile_max))
        weights = softmax.exp2(sums.rows, scores)
        packed = softmax.pack(value_scales.applied(self._factors.applied(weights, qk, first_key, is_edge)), self._keys)
        output = self._pv(step, packed, sums.output)
        rows = softmax.amend(softmax.add_row_sum(sums.rows, weights, packed), tile_max)
        return _State(Sums(rows, output), in_flight)

    def _rescaled(self, sums: Sums, tile_max: list[Val]) -> Sums:
        raised, corrections = self._softmax.update_max(sums.rows, tile_max)
        return Sums(raised, sums.output.scale_rows(self._isa, corrections))

    def _qk(self, step: Val) -> Accumulator:
        staging, stage = self._staging, self._staging.key_stage(step)
        zeros = staging.keys.gemm.zeros(self._plan.lane_rows)
        if self._queries is not None:
            return staging.keys.multiply(self._parked.read() if self._parked else self._queries, stage, zeros)

        def add_chunk(chunk: Val, total: Accumulator) -> Accumulator:
            first_element = chunk * self._plan.tiling.block_d
            with staging.key_chunk(step, first_element, stage):
                queries = self._load_queries(first_element)
            return staging.keys.multiply(queries, stage, total)

        return loop(0, self._plan.head_dim_chunks, zeros, add_chunk)

    def _pv(self, step: Val, weights: list[Words], output: Accumulator) -> Accumulator:
        operands = [share_weights(self._isa, self._plan.pv, words, self._staging.keys.order.run) for words in weights]
        return self._staging.values.multiply(operands, self._staging.value_stage(step), output)

    def _load_queries(self, first_element: Val) -> list[Words]:
        return load_queries(self._frame, self._work, self._rows, self._staging.keys.gemm, first_element)

    def _rows_again(self) -> list[Row]:
        """From a value that ptxas cannot trace, as it would rather spill the first ones than compute them twice."""
        isa, plan = self._isa, self._plan
        if not plan.target.spares_registers:
            return self._rows
        wave = isa.read_lane(self._wave, constant(0))
        return lane_rows(isa, self._work, plan.pv, wave // (plan.tiling.waves // plan.row_waves))

    def _store(self, sums: Sums, to_store: Callable[[Row], Row]) -> None:
        frame, work, softmax = self._frame, self._work, self._softmax
        self._isa.let_next_kernel_start()
        results = join_key_waves(frame, work, softmax, softmax.finish(sums.rows, sums.output.tile()))
        with when((self._wave % self._plan.tiling.key_waves).equals(0)):
            rows, columns = self._rows_again(), self._staging.values.columns.shifted(work.first_value)
            self._epilogue.store(list(map(to_store, rows)), results, columns)


@dataclass(frozen=True)
class SecondPass:
    """The first pass skips the hidden keys, and leaves each row's LSE in a workspace.

    This one computes a row again, over all keys, only where that LSE is low enough for them to count. It never writes
    the workspace, so all workgroups that share a row decide alike.
    """

    plan: Plan  # Over all keys, with no splits of the compiler's own.
    hidden_score: float
    visible_lse: View  # [B,Hq,S,Sq], in f32.
    results: Destination  # O holds the first pass's rows. LSE holds nothing yet.

    def emit(self, frame: Frame) -> None:
        frame.isa.wait_for_previous_kernel()
        TileScheduler(frame, self.plan).for_each(None, lambda work, _: self._redo_low_rows(frame, work))

    def _redo_low_rows(self, frame: Frame, work: Work) -> None:
        isa, plan = frame.isa, self.plan

        def if_low(row: Row) -> Row:
            return replace(row, exists=row.exists & self._is_low(frame, work, row))

        # Each wave looks at all of the tile's rows, so the waves agree with no barrier.
        any_low = FALSE
        for round_ in range(ceil_div(plan.tiling.block_m, plan.target.wave_size)):
            row = work.row(minimum(isa.lane + round_ * plan.target.wave_size, plan.tiling.block_m - 1))
            is_low = self._is_low(frame, work, row)
            any_low |= row.exists & is_low
            self._keep_lse(frame, work, row, row.exists & ~is_low)
        with when(isa.any(any_low)):
            CooperativeMainloop(frame, work, self.results).emit(if_low)

    def _is_low(self, frame: Frame, work: Work, row: Row) -> Val:
        lses = frame.tensor(self.visible_lse)

        def with_split(split: Val, greatest: Val) -> Val:
            return float_maximum(greatest, lses.read(work.batch, row.head, split, row.position))

        if self.plan.splits == 1 or self.plan.attention.split_length is not None:
            return lses.read(work.batch, row.head, work.slot, row.position) <= highest_low_lse(self.hidden_score)
        # Splits with no fixed borders share out other keys in this pass, so all of a row's are computed again or none.
        return loop(0, self.plan.splits, constant(-math.inf, F32), with_split) <= highest_low_lse(self.hidden_score)

    def _keep_lse(self, frame: Frame, work: Work, row: Row, is_kept: Val) -> None:
        if self.results.lse is not None:
            place = work.batch, row.head, work.slot, row.position
            with when(is_kept & work.first_value.equals(0) & (frame.isa.thread < self.plan.target.wave_size)):
                self.results.store_lse(frame, place, frame.tensor(self.visible_lse).read(*place))
