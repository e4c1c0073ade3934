"""Which thread moves which part of a K or V tile from memory to LDS."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from itertools import product
from operator import or_

from rockgen.core.dtypes import DType
from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import log2, powers
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder
from rockgen.passes.kernel.tiles.shared_tile import Access, Place, SharedTile, Swizzle, panel_width

Spot = tuple[int, int]  # A line of the tile in memory, and an element along it.
CACHE_LINE_BITS = 3  # Eight 16-byte loads.


@dataclass(frozen=True)
class CopyPattern:
    """A thread moves patches of `patch_lines` lines by 16 bytes.

    Where LDS rows run across the lines, the thread transposes each patch in its registers.
    """

    lines: int
    line_length: int
    stored: DType
    dtype: DType  # In LDS.
    threads: int
    transposes: bool
    row_order: ColumnOrder
    read_width: int  # A transposing write is no wider, or the swizzle could not keep the reads' banks apart.

    @property
    def unit(self) -> int:
        """Elements in 16 bytes of memory."""
        return VECTOR_BYTES // self.stored.size

    @cached_property
    def patch_lines(self) -> int:
        if not self.transposes:
            return 1
        share = power_factor(self.lines) * power_factor(self.line_length // self.unit) // self.threads
        return min(max(share, 4 // self.dtype.size), max(self.read_width, 4) // self.dtype.size)

    @cached_property
    def lanes(self) -> tuple[Spot, ...]:
        """For each bit of the thread number. Threads past these bits have nothing to move."""
        along = [(0, element) for element in powers(power_factor(self.line_length // self.unit), self.unit)]
        across = [(line, 0) for line in powers(power_factor(self.lines // self.patch_lines), self.patch_lines)]
        first = CACHE_LINE_BITS if self.transposes else len(along)
        return tuple(along[:first] + across + along[first:])[: log2(self.threads)]

    @cached_property
    def patches(self) -> list[Spot]:
        """From a thread's own spot."""
        line_bits, element_bits = (reduce(or_, (spot[part] for spot in self.lanes), 0) for part in (0, 1))
        spots = product(range(0, self.lines, self.patch_lines), range(0, self.line_length, self.unit))
        return [(line, element) for line, element in spots if not (line & line_bits or element & element_bits)]

    @property
    def write_width(self) -> int:
        return min((self.patch_lines if self.transposes else self.unit) * self.dtype.size, VECTOR_BYTES)

    def writes(self, patch: Spot) -> Iterator[Place]:
        line, element = patch
        step = 1 if self.transposes else self.write_width // self.dtype.size
        return (self._place((line, element + offset)) for offset in range(0, self.unit, step))

    def _place(self, spot: Spot) -> Place:
        row, across = reversed(spot) if self.transposes else spot
        return self.row_order.position(row), across * self.dtype.size

    @cached_property
    def access(self) -> Access:
        steps = tuple(place for patch in self.patches for place in self.writes(patch))
        return Access(tuple(map(self._place, self.lanes)), steps, self.write_width, write=True)


@dataclass(frozen=True)
class WaveCopyPattern(CopyPattern):
    """Thread numbers follow LDS addresses: along a panel's row, down the panel, then on to the next panel."""

    swizzle: Swizzle
    wave_start: Val  # Where the wave's first lane lands.

    @property
    def _panel_width(self) -> int:
        return panel_width(self.line_length * self.dtype.size)

    @cached_property
    def lanes(self) -> tuple[Spot, ...]:
        width, size = self._panel_width, self.dtype.size
        addresses = powers(power_factor(self.lines) * width // VECTOR_BYTES, VECTOR_BYTES)
        places = (divmod(self.swizzle.undo(address), width) for address in addresses)
        within = [(self.row_order.index(row), byte // size) for row, byte in places]
        panels = [(0, byte // size) for byte in powers(power_factor(self.line_length * size // width), width)]
        return tuple(within + panels)[: log2(self.threads)]

    def destinations(self, tile: SharedTile, stage: Pointer) -> list[Pointer]:
        """For each patch, where the wave's first lane lands."""
        return [stage + self.wave_start + tile.step_offset(next(self.writes(patch))) for patch in self.patches]


def wave_copy_tile(isa: Isa, pattern: CopyPattern, reads: Access) -> tuple[CopyPattern, SharedTile]:
    """`pattern` in the order of a copy by wave, unless a wave would overrun a panel, and the tile that it fills."""
    row_bytes = pattern.line_length * pattern.dtype.size
    panel_bytes = power_factor(pattern.lines) * panel_width(row_bytes)
    if panel_bytes < isa.target.wave_size * VECTOR_BYTES:
        return pattern, SharedTile(isa, pattern.lines, row_bytes, (reads, pattern.access))
    # Only address bits that the threads cover may steer the swizzle, so that a patch moves all lanes alike.
    reach = min(pattern.threads * VECTOR_BYTES, panel_bytes)
    tile = SharedTile(isa, pattern.lines, row_bytes, (reads,), granule=VECTOR_BYTES, reach=reach)
    shape = {field.name: getattr(pattern, field.name) for field in fields(pattern)}
    by_wave = WaveCopyPattern(**shape, swizzle=tile.swizzle, wave_start=constant(0))
    tile.prepare(by_wave.access)
    return replace(by_wave, wave_start=isa.uniform(tile.lane_offset(by_wave.access))), tile
