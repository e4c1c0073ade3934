"""The attention kernel in which every wave both loads and multiplies. All targets have it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rockgen.passes.kernel.attention.epilogue import Destination, Epilogue, RowResult, join_key_waves
from rockgen.passes.kernel.attention.scores import (
    Scale,
    ScoreModifier,
    ValueScales,
    WeightFactors,
    add_partial_scores,
    mask,
)
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowState
from rockgen.passes.kernel.attention.work import Row, Work, lane_rows, load_queries, share_weights
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.schedules.staging import streams
from rockgen.passes.kernel.tiles.loader import TileSpan
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import Blocks, rows_of, scale_rows
from rockgen.passes.kernel.tiles.shared_tile import Stage


@dataclass(frozen=True)
class _Fetched:
    """What is on its way for K and for V: the next tile, and the pages of the one that is fetched after it."""

    tiles: tuple[Sequence[Val], Sequence[Val]] = ((), ())
    pages: tuple[Sequence[Val], Sequence[Val]] = ((), ())


@dataclass(frozen=True)
class _State:
    rows: list[RowState]
    output: Blocks
    fetched: _Fetched


class FlashKernel:
    def __init__(self, frame: Frame, work: Work, destination: Destination) -> None:
        self._frame, self._isa, self._work, self._destination = frame, frame.isa, work, destination
        self._plan = plan = work.plan
        self._visibility = work.visibility(frame)
        self._walk = self._visibility.walk(work.split, work.splits)
        self._keys, self._values = streams(frame, work)
        self._table, self._has_strays = PageTable.of(frame, work), FALSE
        self._wave = frame.isa.thread // plan.target.wave_size
        self._rows = lane_rows(frame.isa, work, plan.second, self._wave // (plan.tiling.waves // plan.row_waves))
        self._modifier = ScoreModifier(frame, work, self._rows, self._keys.columns)
        self._factors = WeightFactors(frame, work, self._rows, self._keys.columns)
        scale = plan.attention.value_scale
        self._value_scale = Scale(frame, work, scale) if scale and plan.attention.scales_each_key(scale) else None
        exact_total = any((plan.attention.lse, self._value_scale, plan.attention.weight_factor))
        self._softmax = OnlineSoftmax(
            frame.isa, plan.second, self._modifier.deferred_scale, exact_total, plan.attention.may_yield_fill
        )
        self._holds_queries = plan.depth_chunks == 1

    def emit(self, to_store: Callable[[Row], Row] = lambda row: row) -> None:
        """`to_store` may keep a row from being written, by clearing its `exists`."""
        plan, walk = self._plan, self._walk
        if self._holds_queries:
            self._queries = load_queries(self._frame, self._work, self._rows, self._keys.product, constant(0))
        # Loads return in order. Were Q's behind these, each pass of the loop would wait for more tiles than it needs.
        fetched = _Fetched(pages=self._look_up(constant(0)))
        for step in range(self._tiles_ahead):
            fetched = self._fetch(constant(step), fetched)
        if self._table:
            # With a stray page all tiles count as edges, so the main loop never has to look for one.
            self._has_strays = self._table.has_strays(self._isa, self._visibility, walk)
            walk = replace(walk, interior=select(self._has_strays, 0, walk.interior))
        state = _State(self._softmax.start(plan.lane_rows), self._values.product.zeros(plan.lane_rows), fetched)
        state = loop(0, walk.interior, state, partial(self._tile, is_edge=False))
        if walk.interior is not walk.count:
            state = loop(walk.interior, walk.count, state, partial(self._tile, is_edge=True))
        self._finish(state, to_store)

    def _tile(self, step: Val, state: _State, is_edge: bool) -> _State:
        plan, softmax, keys = self._plan, self._softmax, self._keys
        self._publish(step, state.fetched, is_edge)
        fetched = self._fetch(step + self._tiles_ahead, state.fetched)

        first_key = self._walk.first_key(step)
        columns = keys.columns.shifted(first_key)
        scales = ValueScales(self._value_scale, columns, self._modifier.deferred_scale, is_edge)
        products = add_partial_scores(self._frame, plan, rows_of(plan.first, self._first_product(step)))
        scores = self._modifier(products, first_key, is_edge)
        if is_edge:
            scores = mask(scores, self._visibility, self._rows, columns, self._isa.fence_schedule)
            if self._table:
                without = partial(self._table.mask_strays, scores, self._visibility, columns, self._isa.fence_schedule)
                scores = update_if(self._has_strays, scores, without)

        peaks = softmax.peaks(scales.raised(scores))
        state = update_if(
            softmax.outgrown(state.rows, peaks),
            replace(state, fetched=_Fetched()),
            partial(self._rescale, state, peaks),
        )
        weights = softmax.exponentiate(state.rows, scores)
        kept = self._factors.applied(weights, products, first_key, is_edge)
        packed = softmax.pack(scales.applied(kept), keys.columns)

        operands = [share_weights(self._isa, plan.second, words, keys.order.run) for words in packed]
        output = self._values.multiply(operands, self._value_stage(step), state.output)
        return _State(softmax.add_up(state.rows, weights, packed), output, fetched)

    def _rescale(self, state: _State, peaks: list[Val]) -> _State:
        rows, corrections = self._softmax.follow(state.rows, peaks)
        factors, twins = zip(*map(self._isa.factor_pair, corrections), strict=True)
        return _State(rows, scale_rows(self._plan.second, state.output, factors, twins), _Fetched())

    def _first_product(self, step: Val) -> Blocks:
        keys, stage = self._keys, self._key_stage(step)
        zeros = keys.product.zeros(self._plan.lane_rows)
        if self._holds_queries:
            return keys.multiply(self._queries, stage, zeros)

        def add_chunk(chunk: Val, totals: Blocks) -> Blocks:
            span = self._span(step, chunk * self._plan.tiling.block_d)
            loaded = keys.loader.fetch(replace(span, pages=keys.loader.look_up(span)))
            queries = load_queries(self._frame, self._work, self._rows, keys.product, span.first_element)
            self._isa.barrier()
            keys.loader.commit(loaded, span, stage, is_edge=True)
            self._isa.barrier()
            return keys.multiply(queries, stage, totals)

        return loop(0, self._plan.depth_chunks, zeros, add_chunk)

    @property
    def _tiles_ahead(self) -> int:
        return self._plan.tiling.stages - 1 if self._plan.direct else 1

    def _span(self, step: Val, first_element: Val) -> TileSpan:
        visibility, walk = self._visibility, self._walk
        end = select(step < walk.count, visibility.end, 0)
        begin = visibility.begin if visibility.starts_early else None
        return TileSpan(walk.first_key(step), begin, end, first_element, has_strays=self._has_strays)

    def _key_stage(self, step: Val) -> Pointer:
        return Stage.at(self._frame.lds, step % self._plan.tiling.stages * self._plan.key_tile_bytes)

    def _value_stage(self, step: Val) -> Pointer:
        plan = self._plan
        if plan.shares_tile:
            return self._key_stage(step)
        first = self._frame.lds + plan.tiling.stages * plan.key_tile_bytes
        return Stage.at(first, step % plan.tiling.stages * plan.value_tile_bytes)

    def _look_up(self, step: Val) -> tuple[list[Val], list[Val]]:
        if self._plan.attention.block_table is None:
            return [], []
        span = self._span(step, constant(0))
        return (
            self._keys.loader.look_up(span) if self._holds_queries else [],
            [] if self._plan.shares_tile else self._values.loader.look_up(span),
        )

    def _fetch(self, step: Val, earlier: _Fetched) -> _Fetched:
        key_span = replace(self._span(step, constant(0)), pages=earlier.pages[0])
        value_span = replace(key_span, first_element=self._work.first_value, pages=earlier.pages[1])
        if self._plan.direct:
            # A buffer load past the last tile reads nothing, and with no branch the waits can count exactly.
            with when(TRUE if self._plan.copies_by_wave else step < self._walk.count):
                self._keys.loader.copy(key_span, self._key_stage(step))
                if not self._plan.shares_tile:
                    self._values.loader.copy(value_span, self._value_stage(step))
            self._isa.close_copy_group()
            tiles: tuple[list[Val], list[Val]] = [], []
        else:
            tiles = (
                self._keys.loader.fetch(key_span) if self._holds_queries else [],
                [] if self._plan.shares_tile else self._values.loader.fetch(value_span),
            )
        fetched = _Fetched(tiles, self._look_up(step + 1))
        self._isa.fence_schedule()
        return fetched

    def _publish(self, step: Val, fetched: _Fetched, is_edge: bool) -> None:
        """Makes the step's tile visible to all waves, and so frees the stage of the one before."""
        if self._plan.direct:
            self._isa.wait_for_copies(self._tiles_ahead - 1)
        else:
            if self._plan.tiling.stages == 1:
                self._isa.barrier()
            span, (keys, values) = self._span(step, constant(0)), fetched.tiles
            if self._holds_queries:
                self._keys.loader.commit(keys, span, self._key_stage(step), is_edge)
            if not self._plan.shares_tile:
                span = replace(span, first_element=self._work.first_value)
                self._values.loader.commit(values, span, self._value_stage(step), is_edge)
        self._isa.barrier()

    def _finish(self, state: _State, to_store: Callable[[Row], Row]) -> None:
        frame, work, softmax = self._frame, self._work, self._softmax
        if self._plan.copies_by_wave:
            self._isa.wait_for_copies(0)
        self._isa.let_next_kernel_start()
        results = [
            RowResult(row.reference, softmax.row_total(row), softmax.row_values(values))
            for row, values in zip(state.rows, rows_of(self._plan.second, state.output), strict=True)
        ]
        results = join_key_waves(frame, work, softmax, results)
        with when((self._wave % self._plan.tiling.key_waves).equals(0)):
            columns = self._values.columns.shifted(work.first_value)
            Epilogue(frame, work, softmax, self._destination).store(list(map(to_store, self._rows)), results, columns)
