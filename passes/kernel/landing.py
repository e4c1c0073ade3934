"""Loads straight to LDS on AMD, where a wave's lanes land side by side.

A lane cannot choose its place in LDS. So the swizzle is applied backwards, to what it loads.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import log2, powers
from rockgen.passes.kernel.copy_pattern import CopyPattern, Spot
from rockgen.passes.kernel.isa import Isa
from rockgen.passes.kernel.memory import Pointer
from rockgen.passes.kernel.shared_tile import Access, SharedTile, panel_width
from rockgen.passes.kernel.swizzle import Swizzle
from rockgen.passes.kernel.values import Val, constant


@dataclass(frozen=True)
class LandingPattern(CopyPattern):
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


def landing_tile(isa: Isa, pattern: CopyPattern, reads: Access) -> tuple[CopyPattern, SharedTile]:
    """`pattern` in landing order, unless a wave would overrun a panel, and the tile that it fills."""
    row_bytes = pattern.line_length * pattern.dtype.size
    panel_bytes = power_factor(pattern.lines) * panel_width(row_bytes)
    if panel_bytes < isa.target.wave_size * VECTOR_BYTES:
        return pattern, SharedTile(isa, pattern.lines, row_bytes, (reads, pattern.access))
    # Only address bits that the threads cover may steer the swizzle, so that a patch moves all lanes alike.
    reach = min(pattern.threads * VECTOR_BYTES, panel_bytes)
    tile = SharedTile(isa, pattern.lines, row_bytes, (reads,), granule=VECTOR_BYTES, reach=reach)
    shape = {field.name: getattr(pattern, field.name) for field in fields(pattern)}
    landing = LandingPattern(**shape, swizzle=tile.swizzle, wave_start=constant(0))
    tile.prepare(landing.access)
    return replace(landing, wave_start=isa.uniform(tile.lane_offset(landing.access))), tile
