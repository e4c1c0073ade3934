"""Which thread moves which part of a K or V tile from memory to LDS."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from operator import or_

from rockgen.core.dtypes import DType
from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import log2, powers
from rockgen.passes.kernel.columns import ColumnOrder
from rockgen.passes.kernel.shared_tile import Access, Place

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
