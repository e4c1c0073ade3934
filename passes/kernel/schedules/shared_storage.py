"""The warp-specialized schedule's shared memory: the rings of K and V tiles, and each consumer's buffer for Q and O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rockgen.core.dtypes import I32
from rockgen.core.spec import DEPTH
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import TRUE, Val, constant
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import STEP, MBarrier, Ring, SharedOperand, sync_warp
from rockgen.passes.kernel.tiles.tma import TmaTile
from rockgen.passes.planning.hopper import (
    PANEL_ELEMENTS,
    PANEL_ROW_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
    WarpgroupPlan,
    page_group,
)

_STRAY_FLAGS_START = 384  # Past the barriers of eight stages, and before the tile scheduler's space.
WARP_ROWS = 16
_PANEL_BYTES = WARPGROUP_ROWS * PANEL_ROW_BYTES
_UNIT = VECTOR_BYTES // 2


def tma_tiles(plan: WarpgroupPlan) -> tuple[TmaTile, TmaTile]:
    attention, tiling = plan.attention, plan.tiling
    return (
        TmaTile(attention.keys, tiling.block_n, tiling.block_d, page_group(attention)),
        TmaTile(attention.values, tiling.block_n, tiling.block_dv, page_group(attention)),
    )


class SharedStorage:
    def __init__(self, frame: Frame, plan: WarpgroupPlan) -> None:
        self.frame, self.plan = frame, plan
        self.keys, self.values = tma_tiles(plan)
        stages = plan.tiling.stages
        self._values_start = stages * self.keys.size
        self._buffers_start = self._values_start + stages * self.values.size
        self.key_ring = Ring(self.qo_buffer(constant(plan.consumers)).address(I32), stages)
        self.value_ring = Ring(self.key_ring.end, stages)
        self.cleaning = MBarrier(self.value_ring.end)  # Tells V's producer that a V tile has arrived.

    def stray_flag(self, stage: Val) -> Pointer:
        """An i32 that comes with a K tile: whether one of its pages lies outside the pool."""
        return self.qo_buffer(constant(self.plan.consumers)) + (stage * 4 + _STRAY_FLAGS_START)

    def key_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + stage * self.keys.size

    def value_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + (stage * self.values.size + self._values_start)

    def qo_buffer(self, consumer: Val) -> Pointer:
        return self.frame.lds + (consumer * self.plan.qo_buffer_bytes + self._buffers_start)


class QoBuffer:
    """A consumer's own shared memory, where Q and O change between whole lines and the products' layout.

    Each warp touches only its own 16 rows, so it waits for no other.
    """

    def __init__(self, shared: SharedStorage, warp: Val) -> None:
        """`warp` counts the consumers' warps."""
        self._frame, self._plan, self._isa = shared.frame, shared.plan, shared.frame.isa
        self._first_row = warp * WARP_ROWS
        start = shared.qo_buffer(warp // WARPGROUP_WAVES)
        self._own = start + warp % WARPGROUP_WAVES * (WARP_ROWS * PANEL_ROW_BYTES)
        self.as_operand = SharedOperand(start.address(I32), _PANEL_BYTES)

    def _at(self, row: Val, unit: Val, element: int) -> Pointer:
        """`unit` counts 16-byte pieces from `element`."""
        panel, within = divmod(element, PANEL_ELEMENTS)
        swizzled = (unit + within // _UNIT) ^ row % 8
        return self._own + (row * PANEL_ROW_BYTES + swizzled * VECTOR_BYTES) + panel * _PANEL_BYTES

    def _pieces(self, work: Work, head_dim: int) -> Iterator[tuple[Row, Val, int, Pointer]]:
        """Eight lanes take a line. Yields the row, the lane's first element as two parts, and its place here."""
        lane = self._isa.lane
        for first in range(0, WARP_ROWS, 4):
            row = work.row(self._first_row + lane // 8 + first)
            for element in range(0, head_dim, PANEL_ELEMENTS):
                yield row, lane % 8 * _UNIT, element, self._at(lane // 8 + first, lane % 8, element)

    def _fragment(self, element: int) -> Val:
        return self._at(self._isa.lane % WARP_ROWS, self._isa.lane // WARP_ROWS, element).address(I32)

    def fetch_queries(self, work: Work) -> None:
        queries, head_dim = self._frame.tensor(self._plan.attention.queries), self._plan.attention.head_dim
        sync_warp()
        for row, lane_element, element, place in self._pieces(work, self._plan.tiling.block_d):
            source = queries.at(work.batch, row.head, row.position) + queries.split_offset(DEPTH, lane_element, element)
            is_whole = element + PANEL_ELEMENTS <= head_dim
            self._isa.copy_to_shared(place, source, TRUE if is_whole else lane_element + element < head_dim)
        self._isa.close_copy_group()

    def wait_for_queries(self) -> None:
        self._isa.wait_for_copies(0)
        sync_warp()

    def read_queries(self) -> Words:
        load = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {operand_list(0, 4)}, [$4];"
        steps = range(0, self._plan.tiling.block_d, STEP)
        return [word for element in steps for word in ptx(load, self._fragment(element), results=[I32] * 4)]

    def store_output(self, work: Work, output: Tensor, words: Sequence[Val]) -> None:
        """`words` are O as a row operand: four per step."""
        block, head_dim = self._plan.tiling.block_dv, self._plan.attention.head_dim_v
        store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        sync_warp()
        for step in range(block // STEP):
            ptx(store, self._fragment(step * STEP), *words[4 * step : 4 * step + 4])
        sync_warp()
        pieces = list(self._pieces(work, block))
        lines = [place.load(I32, 4) for *_, place in pieces]
        for (row, lane_element, element, _), bits in zip(pieces, lines, strict=True):
            wanted = row.exists
            if element + PANEL_ELEMENTS > block:
                wanted &= lane_element + element < block
            if head_dim % block:
                wanted &= work.first_value + lane_element + element < head_dim
            with when(wanted):
                start = output.at(work.batch, row.head, work.slot, row.position)
                (start + output.split_offset(VALUE_AXIS, work.first_value + lane_element, element)).store(bits)
