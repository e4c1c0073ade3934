"""A K or V tile as TMA writes it and wgmma reads it: panels of 128-byte lines under the 128-byte swizzle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rockgen.core.dtypes import I16, I32, I64, DType
from rockgen.core.extents import ceil_div
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, divide_up, maximum, minimum, select, vector
from rockgen.passes.kernel.isa.nvptx import ptx, ptx_with_policy
from rockgen.passes.kernel.isa.warpgroups import MBarrier, SharedOperand
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, PANEL_ROW_BYTES
from rockgen.passes.planning.kernel_plan import is_key_major

_UNIT = VECTOR_BYTES // 2  # Elements that the swizzle keeps together.
_UNITS_PER_LINE = PANEL_ELEMENTS // _UNIT
_LOAD = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class Piece:
    """The keys that a lane copies: from `position` on, in a batch entry or a page. Dense tiles are the first lane's."""

    lane: Val
    entry: Val
    position: Val


@dataclass(frozen=True)
class TmaTile:
    operand: View
    dtype: DType  # In shared memory, where a quantised cache may have been widened.
    keys: int
    head_dim: int
    page_group: int  # In a paged cache, the keys of one copy. Else 0.

    @property
    def _key_major(self) -> bool:
        return is_key_major(self.operand)

    @property
    def _axes(self) -> tuple[int, ...]:
        """Innermost first."""
        return (POSITION, HEAD_DIM, HEAD, BATCH) if self._key_major else (HEAD_DIM, POSITION, HEAD, BATCH)

    @property
    def _lines(self) -> int:
        return self.head_dim if self._key_major else self.keys

    @property
    def _box_lines(self) -> int:
        return self.page_group or self._lines

    @property
    def _panel_elements(self) -> int:
        return PANEL_ROW_BYTES // self.dtype.size

    @property
    def _panels(self) -> int:
        return ceil_div(self.keys if self._key_major else self.head_dim, self._panel_elements)

    @property
    def _panel_bytes(self) -> int:
        return self._lines * PANEL_ROW_BYTES

    @property
    def size(self) -> int:
        return self._panels * self._panel_bytes

    def tensor_map(self, parameter: int) -> dict[str, Any]:
        """A broadcast axis becomes one of extent 1."""
        operand = self.operand
        modes = [operand.layout.axes[axis][0] for axis in self._axes]
        return {
            "parameter": parameter,
            "offset": operand.layout.offset * operand.dtype.size,
            "type": operand.dtype.name,
            "sizes": [mode.size if mode.stride else 1 for mode in modes],
            "strides": [mode.stride * operand.dtype.size or VECTOR_BYTES for mode in modes[1:]],
            "box": [self._panel_elements, self._box_lines, 1, 1],
            "swizzle": PANEL_ROW_BYTES,
        }

    def _coordinates(self, head: Val, piece: Piece, first_element: Val) -> list[Val]:
        start = {POSITION: piece.position, HEAD_DIM: first_element, HEAD: head, BATCH: piece.entry}
        return [start[axis] if self.operand.varies_along(axis) else constant(0) for axis in self._axes]

    def prefetch(self, tensor_map: Pointer, head: Val, piece: Piece) -> None:
        """A dense tile, as far as L2."""
        along, *others = self._coordinates(head, piece, constant(0))
        prefetch = "cp.async.bulk.prefetch.tensor.4d.L2.global [$0, {$1, $2, $3, $4}];"
        with when(piece.lane.equals(0)):
            for panel in range(self._panels):
                ptx(prefetch, tensor_map.address(I64), along + panel * self._panel_elements, *others)

    def load(
        self,
        tensor_map: Pointer,
        head: Val,
        piece: Piece,
        first_element: Val,
        address: Val,
        barrier: MBarrier,
        policy: Val | None = None,
    ) -> None:
        """The whole warp calls this. What lies outside the tensor arrives as zeros."""
        along, *others = self._coordinates(head, piece, first_element)
        with when(piece.lane.equals(0)):
            barrier.expect(self.size)
        with when(piece.lane < self._lines // self._box_lines):
            if self.page_group:
                address += piece.lane * (self.page_group * PANEL_ROW_BYTES)
            for panel in range(self._panels):
                places = address + panel * self._panel_bytes, tensor_map.address(I64)
                operands = *places, along + panel * self._panel_elements, *others, barrier.address
                ptx_with_policy(_LOAD, " [$0], [$1, {$2, $3, $4, $5}], [$6]", operands, policy)

    def clear_outside(self, tile: Pointer, begin: Val, end: Val, lane: Val) -> None:
        """One warp zeroes the keys outside [begin, end), counted from the tile's start."""
        if not self._key_major:
            for hidden in ((constant(0), minimum(begin, self.keys)), (maximum(end, 0), constant(self.keys))):
                self._clear_lines(tile, *hidden, lane)
            return

        def clear(step: Val, _: None) -> None:
            unit = step * 32 + lane
            line, place = unit // _UNITS_PER_LINE % self._lines, tile + unit * VECTOR_BYTES
            panel = unit // (_UNITS_PER_LINE * self._lines)
            key = panel * PANEL_ELEMENTS + (unit ^ line) % _UNITS_PER_LINE * _UNIT
            elements = enumerate(place.load(I16, _UNIT).elements())
            place.store(vector([select((key + at >= begin) & (key + at < end), value, 0) for at, value in elements]))

        loop(0, self.size // (32 * VECTOR_BYTES), None, clear)

    def clear_line_if(self, is_wanted: Val, tile: Pointer, line: Val) -> None:
        """Each lane has a line of its own. They start at different places in it, and so in different banks."""

        def clear(unit: Val, _: None) -> None:
            place = tile + (line * PANEL_ROW_BYTES + (unit + line) % _UNITS_PER_LINE * VECTOR_BYTES)
            for panel in range(self._panels):
                (place + panel * self._panel_bytes).store(constant(0, I32, 4))

        with when(is_wanted):
            loop(0, _UNITS_PER_LINE, None, clear)

    def _clear_lines(self, tile: Pointer, begin: Val, end: Val, lane: Val) -> None:
        lines_per_step = 32 // _UNITS_PER_LINE

        def clear(step: Val, _: None) -> None:
            first_line = begin + step * lines_per_step
            with when(first_line + lane // _UNITS_PER_LINE < end):
                place = tile + (first_line * PANEL_ROW_BYTES + lane * VECTOR_BYTES)
                for panel in range(self._panels):
                    (place + panel * self._panel_bytes).store(constant(0, I32, 4))

        loop(0, divide_up(maximum(end - begin, 0), lines_per_step), None, clear)

    def as_operand(self, address: Val, sums_over_keys: bool) -> SharedOperand:
        return SharedOperand(address, self._panel_bytes, transposed=sums_over_keys != self._key_major)
