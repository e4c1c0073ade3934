"""How the cooperative schedule brings K and V through LDS, ahead of the products that read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rockgen.core.extents import power_factor
from rockgen.core.spec import by_column_group
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, lane_index, select
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.computed_loader import ComputedLoader
from rockgen.passes.kernel.tiles.gemm import Gemm, TransposingGemm
from rockgen.passes.kernel.tiles.loader import CopyPattern, GroupScales, TileLoader, TileSpan, wave_copy_tile
from rockgen.passes.kernel.tiles.register_tile import Accumulator, ColumnOrder, Columns
from rockgen.passes.kernel.tiles.shared_tile import PANEL_BYTES, SharedTile, Stage
from rockgen.passes.planning.kernel_plan import Plan, is_key_major


@dataclass(frozen=True)
class Stream:
    """The loader, the tile and the product of K or of V, fitted to each other."""

    isa: Isa
    loader: TileLoader
    tile: SharedTile
    gemm: Gemm
    order: ColumnOrder
    columns: Columns  # From the start of the tile.

    def multiply(self, rows: Sequence[Words], stage: Pointer, totals: Accumulator) -> Accumulator:
        return self.gemm.accumulate(self.isa, rows, self.tile, stage, totals)


@dataclass(frozen=True)
class InFlight:
    """What is on its way for K and for V: the next tile, and the pages of the one that is fetched after it."""

    tiles: tuple[Sequence[Val], Sequence[Val]] = ((), ())
    pages: tuple[Sequence[Val], Sequence[Val]] = ((), ())


class Staging:
    def __init__(self, frame: Frame, work: Work, visibility: Visibility) -> None:
        self._frame, self._isa, self._work, self._plan = frame, frame.isa, work, work.plan
        self._visibility, self.walk = visibility, visibility.walk(work.split, work.splits)
        self.keys, self.values = _streams(frame, work)
        self.has_strays = FALSE
        self._policy = work.eviction_policy(frame.isa, self.walk) if work.plan.direct else None
        self._tiles_ahead = work.plan.tiling.stages - 1 if work.plan.direct else 1
        self._is_whole = work.plan.head_dim_chunks == 1  # Else K comes through key_chunk.
        self._values_lag = work.plan.tiling.ping_pong  # A step then brings V's tile of the step before.

    def start(self) -> InFlight:
        """Fetches the first tiles, and meanwhile settles `has_strays` and `walk`."""
        in_flight = InFlight(pages=self._look_up(constant(0)))
        for step in range(self._tiles_ahead):
            in_flight = self._fetch(constant(step), in_flight)
        if table := self._work.page_table(self._frame):
            if self._plan.attention.checks_pages:
                self.has_strays = table.has_strays(self._isa, *self._visibility.key_range(self.walk))
            # With a stray page all tiles count as edges, so the main loop never has to look for one.
            self.walk = replace(self.walk, interior=select(self.has_strays, 0, self.walk.interior))
        return in_flight

    def advance(self, step: Val, in_flight: InFlight, is_edge: bool) -> InFlight:
        """After this the step's tile is in LDS, and a later one on its way."""
        self._publish(step, in_flight, is_edge)
        return self._fetch(step + self._tiles_ahead, in_flight)

    def publish_first(self, in_flight: InFlight) -> InFlight:
        """With the two below in place of `advance`, where a tile is written while the one before it is read."""
        if not self._plan.direct:
            in_flight = self.stage_next(constant(-1), in_flight, is_edge=True)
        self.publish_next()
        return in_flight

    def stage_next(self, step: Val, in_flight: InFlight, is_edge: bool) -> InFlight:
        """May run beside the step's reads. `is_edge` is that of the step's own tile, whose V it writes."""
        if self._plan.direct:
            return self._fetch(step + self._tiles_ahead, in_flight)
        if self._plan.attention.block_table or step.known == -1:
            self._commit(step + 1, in_flight, is_edge)
            return self._fetch(step + 2, in_flight)
        # Where no branch can skip a load, the waits count exactly. So one operand is always on its way.
        own, following, later = (self._span(step + ahead, constant(0)) for ahead in range(3))
        self.keys.loader.commit(in_flight.tiles[0], following, self.key_stage(step + 1), is_edge)
        keys = self.keys.loader.fetch(later)
        own, following = (replace(span, first_element=self._work.first_value) for span in (own, following))
        self.values.loader.commit(in_flight.tiles[1], own, self.value_stage(step), is_edge)
        return replace(in_flight, tiles=(keys, self.values.loader.fetch(following)))

    def publish_next(self) -> None:
        if self._plan.direct:
            self._isa.wait_for_copies(self._tiles_ahead - 1)
        self._isa.barrier()

    def drain(self) -> None:
        """Copies past the last tile must end before LDS is used for anything else."""
        if self._plan.copies_by_wave:
            self._isa.wait_for_copies(0)

    @contextmanager
    def key_chunk(self, step: Val, first_element: Val, stage: Pointer) -> Iterator[None]:
        """Brings a part of a long head dim into LDS. The body runs while it loads."""
        loader, span = self.keys.loader, self._span(step, first_element)
        loaded = loader.fetch(replace(span, pages=loader.look_up(span)))
        yield
        self._isa.barrier()
        loader.commit(loaded, span, stage, is_edge=True)
        self._isa.barrier()

    def _span(self, step: Val, first_element: Val) -> TileSpan:
        visibility, walk = self._visibility, self.walk
        end = select(step < walk.count, visibility.end, 0)
        begin = visibility.begin if visibility.starts_early else None
        return TileSpan(
            walk.first_key(step), begin, end, first_element, has_strays=self.has_strays, policy=self._policy
        )

    def _of_values(self, step: Val, key_span: TileSpan) -> tuple[Val, TileSpan] | None:
        """V's step and span, if the step brings a tile of V."""
        if self._plan.shares_tile or (self._values_lag and step.known == 0):
            return None
        step, span = (step - 1, self._span(step - 1, constant(0))) if self._values_lag else (step, key_span)
        return step, replace(span, first_element=self._work.first_value)

    def key_stage(self, step: Val) -> Pointer:
        return Stage.at(self._frame.lds, step % self._plan.tiling.stages * self._plan.key_tile_bytes)

    def value_stage(self, step: Val) -> Pointer:
        plan = self._plan
        if plan.shares_tile:
            return self.key_stage(step)
        start = plan.tiling.stages * plan.key_tile_bytes
        if self._values_lag:  # It then shares no address with K, and its start may be too far for an offset.
            return Stage.at(self._frame.lds, step % plan.tiling.stages * plan.value_tile_bytes + start)
        return Stage.at(self._frame.lds + start, step % plan.tiling.stages * plan.value_tile_bytes)

    def _look_up(self, step: Val) -> tuple[list[Val], list[Val]]:
        if self._plan.attention.block_table is None:
            return [], []
        span = self._span(step, constant(0))
        values = self._of_values(step, span)
        return (
            self.keys.loader.look_up(span) if self._is_whole else [],
            self.values.loader.look_up(values[1]) if values else [],
        )

    def _fetch(self, step: Val, earlier: InFlight) -> InFlight:
        # After a load that may be skipped, LLVM could wait for V's pages only by waiting for all of K's tile too.
        pages = [list(map(self._isa.pinned, own)) for own in earlier.pages]
        key_span = replace(self._span(step, constant(0)), pages=pages[0])
        values = self._of_values(step, key_span)
        values = values and (values[0], replace(values[1], pages=pages[1]))
        if self._plan.direct:
            # A buffer load past the last tile reads nothing, and with no branch the waits can count exactly.
            oldest = values[0] if values else step
            with when(TRUE if self._plan.copies_by_wave else oldest < self.walk.count):
                self.keys.loader.copy(key_span, self.key_stage(step))
                if values:
                    self.values.loader.copy(values[1], self.value_stage(values[0]))
            self._isa.close_copy_group()
            tiles: tuple[list[Val], list[Val]] = [], []
        else:
            tiles = (
                self.keys.loader.fetch(key_span) if self._is_whole else [],
                self.values.loader.fetch(values[1]) if values else [],
            )
        in_flight = InFlight(tiles, self._look_up(step + 1))
        self._isa.fence_schedule()
        return in_flight

    def _publish(self, step: Val, in_flight: InFlight, is_edge: bool) -> None:
        """Makes the step's tile visible to all waves, and so frees the stage of the one before."""
        if not self._plan.direct:
            if self._plan.tiling.stages == 1:
                self._isa.barrier()
            self._commit(step, in_flight, is_edge)
        self.publish_next()

    def _commit(self, step: Val, in_flight: InFlight, is_edge: bool) -> None:
        span = self._span(step, constant(0))
        if self._is_whole:
            self.keys.loader.commit(in_flight.tiles[0], span, self.key_stage(step), is_edge)
        if values := self._of_values(step, span):
            self.values.loader.commit(in_flight.tiles[1], values[1], self.value_stage(values[0]), is_edge)


def _streams(frame: Frame, work: Work) -> tuple[Stream, Stream]:
    """K's and V's. Where V is read from K's tile, they have one loader."""
    plan, attention = work.plan, work.plan.attention
    qk, key_order = _qk_gemm(plan)
    pv, value_order = _pv_gemm(plan, key_order)
    readers = (qk, pv) if plan.shares_tile else (qk,)
    keys = values = _tile(frame, work, attention.keys, plan.tiling.block_d, readers, key_order, rows_are_keys=True)
    if not plan.shares_tile:
        rows_are_keys = plan.reads_values_transposed or plan.reads_value_rows
        order = ColumnOrder() if rows_are_keys else value_order
        values = _tile(frame, work, attention.values, plan.tiling.block_dv, (pv,), order, rows_are_keys, False)

    def stream(loader: TileLoader, tile: SharedTile, gemm: Gemm, order: ColumnOrder) -> Stream:
        wave_start = lane_index(gemm.wave_columns, frame.isa.thread // plan.target.wave_size)
        columns = Columns.of(gemm.instruction, gemm.columns, order, frame.isa.thread).shifted(wave_start)
        return Stream(frame.isa, loader, tile, gemm, order, columns)

    return stream(*keys, qk, key_order), stream(*values, pv, value_order)


def _qk_gemm(plan: Plan) -> tuple[Gemm, ColumnOrder]:
    qk, stored = plan.qk, plan.lds_dtypes[0]
    key_run = VECTOR_BYTES // plan.pv.dtype.size
    run = power_factor(plan.wave_head_dim // qk.inner_groups, VECTOR_BYTES // stored.size)
    gemm = Gemm(
        qk,
        plan.wave_keys,
        plan.tiling.block_d,
        run,
        wave_columns=powers(plan.tiling.key_waves, plan.wave_keys),
        wave_inner=powers(plan.head_dim_waves, qk.inner_groups * run),
        stored=stored,
        head_dim_waves=plan.head_dim_waves,
    )
    return gemm, ColumnOrder.in_runs(qk, plan.wave_keys, key_run, is_key_major(plan.attention.keys))


def _pv_gemm(plan: Plan, key_order: ColumnOrder) -> tuple[Gemm, ColumnOrder]:
    pv, head_dim = plan.pv, plan.wave_head_dim_v
    longest = VECTOR_BYTES // pv.dtype.size
    # A lane supplies the keys that the QK product left it with.
    run = key_order.run if pv.inner_groups > 1 else longest
    waves = powers(plan.tiling.key_waves, plan.wave_keys)
    wave_columns = powers(plan.head_dim_waves, head_dim)
    if plan.reads_value_rows:
        gemm = TransposingGemm(
            pv,
            head_dim,
            plan.wave_keys,
            run,
            wave_columns=wave_columns,
            wave_inner=waves,
            stored=plan.lds_dtypes[1],
            row_order=key_order if plan.shares_tile else ColumnOrder(),
        )
        return gemm, gemm.column_order
    if plan.reads_values_transposed:
        order, read = ColumnOrder(), plan.target.transposed_read
    else:
        order, read = ColumnOrder.in_runs(pv, head_dim, longest, spread=not is_key_major(plan.attention.values)), None
    return Gemm(pv, head_dim, plan.wave_keys, run, wave_columns, waves, transposed_read=read), order


def _tile(
    frame: Frame,
    work: Work,
    operand: View,
    head_dim: int,
    readers: Sequence[Gemm],
    order: ColumnOrder,
    rows_are_keys: bool,
    is_keys: bool = True,
) -> tuple[TileLoader, SharedTile]:
    plan, isa, dtype = work.plan, frame.isa, readers[0].lds_dtype
    keys, key_major = plan.tiling.block_n, is_key_major(operand)
    lines, line_length = (head_dim, keys) if key_major else (keys, head_dim)
    transposes, read_width = key_major == rows_are_keys, readers[0].access.width
    pattern = CopyPattern(lines, line_length, operand.dtype, dtype, plan.threads, transposes, order, read_width)
    pattern = replace(pattern, is_panelwise=plan.target.write_row_bytes > PANEL_BYTES)
    rows, row_length = (keys, head_dim) if rows_are_keys else (head_dim, keys)
    if plan.copies_by_wave:
        pattern, tile = wave_copy_tile(isa, pattern, readers[0].access)
    else:
        tile = SharedTile(isa, rows, row_length * dtype.size, (*(reader.access for reader in readers), pattern.access))
    roles, scales = (is_keys, plan.shares_tile or not is_keys), None
    if expression := plan.attention.fused.keys if is_keys else plan.attention.fused.values:
        leading = work.entry_of(operand), work.head_of(operand)
        return ComputedLoader(frame, operand, expression, leading, pattern, tile, roles), tile
    tensor, table = frame.tensor(operand), work.page_table(frame)
    head = tensor.at(0 if table else work.batch, work.head_of(operand))
    if groups := by_column_group(plan.attention.key_scale if is_keys else plan.attention.value_scale):
        factors = frame.tensor(groups)
        scales = GroupScales(factors, factors.at(0 if table else work.batch, work.head_of(groups)))
    return TileLoader(isa, tensor, head, pattern, tile, roles, table, scales), tile
