"""The backward pipeline's shared memory, and the three warps that fill it.

The first has the TMA stream tiles. The second brings their rows' terms, and clears what must not reach a product. The
third loads the owned tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from operator import or_

from rockgen.core.dtypes import F32, I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.backward.owned_tile import walks_follow_heads
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_gradient import finite_words, hides_anywhere
from rockgen.passes.kernel.backward.warpgroup_order import Step, Task, TaskScheduler
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, minimum, select, vector
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.warpgroups import (
    MBARRIER_BYTES,
    MBarrier,
    Ring,
    Slot,
    publish_to_async_units,
    store_if,
    sync_warp,
)
from rockgen.passes.kernel.tiles.tma import Piece, TmaTile
from rockgen.passes.planning.warpgroup_backward_plan import CONSUMER_WARPS, Pipeline


def operand_tiles(pipeline: Pipeline) -> list[TmaTile]:
    """The owned pair, and then the streamed one."""
    return [
        TmaTile(view, view.dtype, lines, head_dim, 0)
        for pair, lines in zip(pipeline.operands, (pipeline.owned_lines, pipeline.step), strict=True)
        for view, head_dim in zip(pair, pipeline.head_dims, strict=True)
    ]


@dataclass(frozen=True)
class TileRing:
    """A stage has a tile of one or two operands. It is ready once they have landed and a warp has checked them."""

    operands: list[TmaTile]
    tensor_maps: list[Pointer]
    start: Pointer
    ring: Ring

    @property
    def end(self) -> Val:
        return self.ring.end + self.ring.stages * MBARRIER_BYTES

    def at(self, stage: Val, side: Val | int = 0) -> Pointer:
        return self.start + (stage * sum(tile.size for tile in self.operands) + side * self.operands[0].size)

    def checked(self, stage: Val | int) -> MBarrier:
        return MBarrier(self.ring.end + stage * MBARRIER_BYTES)

    def initialize(self) -> None:
        self.ring.initialize(CONSUMER_WARPS, len(self.operands))
        for stage in range(self.ring.stages):
            self.checked(stage).initialize(1)

    def wait_until_free(self, slot: Slot) -> None:
        self.ring.empty(slot.stage).wait(slot.parity ^ 1)

    def wait_until_ready(self, slot: Slot) -> None:
        self.checked(slot.stage).wait(slot.parity)
        self.ring.full(slot.stage).wait(slot.parity)

    def release(self, slot: Slot, is_leader: Val) -> None:
        """For a consumer warp."""
        sync_warp()
        self.ring.empty(slot.stage).arrive(is_leader)

    def next(self, slot: Slot) -> Slot:
        return slot.next(self.ring.stages)


class BackwardStorage:
    def __init__(self, frame: Frame, pipeline: Pipeline, terms: RowTerms) -> None:
        self.frame, self.pipeline, self.row_terms = frame, pipeline, terms
        self.term_views = [view for view in (terms.lse, terms.delta, terms.log_sum) if view]
        tiles, maps, stages = operand_tiles(pipeline), list(frame.tensor_maps), pipeline.stages(frame.isa.target)
        second, streamed, self._gradients, self._strips, self._terms, barriers = accumulate(pipeline.regions(stages))
        first = TileRing(tiles[:1], maps[:1], frame.lds, Ring((frame.lds + barriers).address(I32), stages[0]))
        self.owned = first, TileRing(tiles[1:2], maps[1:2], frame.lds + second, Ring(first.end, stages[1]))
        self.streamed = TileRing(tiles[2:], maps[2:], frame.lds + streamed, Ring(self.owned[1].end, stages[2]))

    def initialize(self) -> None:
        for ring in (*self.owned, self.streamed):
            ring.initialize()
        for stage in range(2):
            self.gradients_stored(stage).initialize(CONSUMER_WARPS)

    def gradients(self, stage: Val) -> Pointer:
        """Two panels with a line for each row: dS of each consumer's keys, or dS and P of the keys that they share."""
        return self.frame.lds + (stage * self.pipeline.gradient_tile_bytes + self._gradients)

    def gradients_stored(self, stage: Val | int) -> MBarrier:
        return MBarrier(self.streamed.end + stage * MBARRIER_BYTES)

    def strip(self, number: Val) -> Pointer:
        """Where a warp's share of a piece of dQ waits to be added."""
        return self.frame.lds + (number * self.pipeline.strip_bytes + self._strips)

    def terms(self, stage: Val, number: int) -> Pointer:
        """One of `term_views`, for a stage's rows. Within each 16, those of one consumer lane are neighbours."""
        pipeline = self.pipeline
        return self.frame.lds + (stage * pipeline.term_bytes + (number * pipeline.step * F32.size + self._terms))


class Producers:
    def __init__(self, shared: BackwardStorage) -> None:
        self._shared, self._frame, self._pipeline = shared, shared.frame, shared.pipeline
        self._lane, self._attention = shared.frame.isa.lane, shared.pipeline.attention

    def emit(self, scheduler: TaskScheduler, warp: Val) -> None:
        with when(warp.equals(0)):
            scheduler.led_by().for_each_task(Slot.first(), partial(self._follow, self._stream))
        with when(warp.equals(1)):
            check = self._check_rows if self._pipeline.owns_keys else self._check_streamed_keys
            scheduler.for_each_task(Slot.first(), partial(self._follow, check))
        with when(warp.equals(2)):
            scheduler.for_each_task([Slot.first()] * 2, self._load_owned)

    def _follow(self, take: Callable[[Task, Step, Slot], None], task: Task, slot: Slot) -> Slot:
        def advance(step: Step, slot: Slot) -> Slot:
            take(task, step, slot)
            sync_warp()  # No lane may fall a whole phase behind the first.
            return self._shared.streamed.next(slot)

        return task.for_each_step(slot, advance)

    def _load(self, tiles: TileRing, slot: Slot, task: Task, head: Val, first: Val) -> None:
        tiles.wait_until_free(slot)
        piece, full = Piece(self._lane, task.tile.batch, first), tiles.ring.full(slot.stage)
        for side, (tile, tensor_map) in enumerate(zip(tiles.operands, tiles.tensor_maps, strict=True)):
            address = tiles.at(slot.stage, side).address(I32)
            tile.load(tensor_map, task.head_of(tile.operand, head), piece, constant(0), address, full)

    def _stream(self, task: Task, step: Step, slot: Slot) -> None:
        self._load(self._shared.streamed, slot, task, step.head, step.first)

    def _load_owned(self, task: Task, slots: list[Slot]) -> list[Slot]:
        rings, piece = self._shared.owned, Piece(self._lane, task.tile.batch, task.tile.first)
        for ring in (ring for ring in rings if ring.ring.stages == 1):
            (tile,), (tensor_map,) = ring.operands, ring.tensor_maps
            tile.prefetch(tensor_map, task.head_of(tile.operand, task.first_head), piece)
        # The second operand is free first, unless the first has more stages.
        for side in (0, 1) if rings[0].ring.stages > 1 else (1, 0):
            self._load(rings[side], slots[side], task, task.first_head, task.tile.first)
            if side == 0 and self._pipeline.adds_queries:
                self._clear_keys(rings[0], slots[0], task.tile.walk(task.first_head).key_range, task.tile.first)
            self._approve(rings[side], slots[side])
        sync_warp()
        return [ring.next(slot) for ring, slot in zip(rings, slots, strict=True)]

    def _approve(self, tiles: TileRing, slot: Slot) -> None:
        sync_warp()
        tiles.checked(slot.stage).arrive(self._lane.equals(0))

    def _check_streamed_keys(self, task: Task, step: Step, slot: Slot) -> None:
        streamed = self._shared.streamed
        streamed.wait_until_free(slot)
        self._clear_keys(streamed, slot, step.walk.key_range, step.first)
        self._approve(streamed, slot)

    def _clear_keys(self, tiles: TileRing, slot: Slot, seen: tuple[Val, Val], first: Val) -> None:
        """A hidden key's NaN would survive its dS of zero, and reach dQ."""
        attention, tile, keys = self._attention, tiles.operands[0], tiles.at(slot.stage, 0)
        # The heads of a group may see different ranges.
        is_anywhere, (begin, end) = hides_anywhere(attention) or walks_follow_heads(attention), seen
        is_cut = (first < begin) | ((end < attention.key_count) & (end - first < tile.keys))

        def make_finite(turn: Val, _: None) -> None:
            places = [keys + ((turn * 4 + part) * 32 + self._lane) * VECTOR_BYTES for part in range(4)]
            for place, words in zip(places, [place.load(I32, 4) for place in places], strict=True):
                place.store(vector(finite_words(words.elements(), tile.dtype)))

        with when(TRUE if is_anywhere else is_cut):
            tiles.ring.full(slot.stage).wait(slot.parity)
            if is_anywhere:
                loop(0, tile.size // (4 * 32 * VECTOR_BYTES), None, make_finite)
            else:
                tile.clear_outside(keys, begin - first, end - first, self._lane)
            publish_to_async_units()

    def _check_rows(self, task: Task, step: Step, slot: Slot) -> None:
        """Rows past the sequence's end count as empty. What an empty row holds must not reach dK or dV."""
        frame, streamed, lane, count = self._frame, self._shared.streamed, self._lane, self._pipeline.step
        rows, batch = constant(self._attention.rows), task.tile.batch
        starts = [frame.tensor(view).at(batch, step.head) for view in self._shared.term_views]
        found, dirty = [], []
        for first in range(0, count, 32):
            row, is_in_tile = step.first + lane + first, TRUE if first + 32 <= count else lane < count - first
            lse, *others = ((start + minimum(row, rows - 1) * F32.size).load(F32) for start in starts)
            exists = row < task.tile.rows[1]
            lse = select(exists, lse, math.inf)
            found.append((first, is_in_tile, [lse, *(select(exists, other, 0.0) for other in others)]))
            dirty.append(lse.equals(math.inf) & is_in_tile & (row < rows))  # Past the tensor, the TMA gives zeros.
        streamed.wait_until_free(slot)
        place = (lane & 17 | (lane & 6) << 1 | (lane & 8) >> 2) * F32.size
        for first, is_in_tile, values in found:
            for number, value in enumerate(values):
                address = self._shared.terms(slot.stage, number).address(I32) + place + first * F32.size
                store_if(is_in_tile, address, value.bitcast(I32))
        with when(frame.isa.any(reduce(or_, dirty))):
            streamed.ring.full(slot.stage).wait(slot.parity)
            for (first, *_), is_dirty in zip(found, dirty, strict=True):
                for side, tile in enumerate(streamed.operands):
                    tile.clear_line_if(is_dirty, streamed.at(slot.stage, side), lane + first)
            publish_to_async_units()
        self._approve(streamed, slot)
