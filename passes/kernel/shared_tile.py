"""A tile in LDS: panels of rows, swizzled for the accesses that it will see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from rockgen.core.extents import power_factor
from rockgen.passes.kernel.isa import Isa
from rockgen.passes.kernel.memory import Pointer
from rockgen.passes.kernel.swizzle import Pattern, find_swizzle
from rockgen.passes.kernel.values import Val, lane_index

Place = tuple[int, int]  # A row, and a byte in it.
PANEL_BYTES = 128  # A cache line.


@dataclass(frozen=True)
class Access:
    """Each thread touches `width` bytes at its own place plus each step. The two never set the same bit."""

    lanes: tuple[Place, ...]  # For each bit of the thread number.
    steps: tuple[Place, ...]
    width: int
    write: bool


@dataclass(frozen=True)
class Stage(Pointer):
    """One of a tile's copies in LDS. Its parts stay apart, so that tiles of one shape share their address registers."""

    first: Pointer
    distance: Val

    @classmethod
    def at(cls, first: Pointer, distance: Val) -> Stage:
        return cls((first + distance).value, first, distance)


def panel_width(row_bytes: int) -> int:
    return power_factor(row_bytes, PANEL_BYTES)


class SharedTile:
    """A row is cut into power-of-two panels, so that any length swizzles like a power of two."""

    def __init__(
        self, isa: Isa, rows: int, row_bytes: int, accesses: Sequence[Access], granule: int = 1, reach: int = 1 << 30
    ) -> None:
        """The swizzle keeps pieces of `granule` bytes whole, and repeats every `reach` bytes."""
        target, self._isa = isa.target, isa
        self._panel_width = panel_width(row_bytes)
        self._panel_bytes = rows * self._panel_width
        patterns = tuple(
            Pattern(
                tuple(map(self._within_panel, access.lanes)),
                reduce(or_, map(self._within_panel, access.steps)),
                target.bank_phase(access.width, access.write),
            )
            for access in accesses
        )
        granule = max(granule, *(access.width for access in accesses))
        self.swizzle = find_swizzle(patterns, granule, target.bank_row_bytes, reach)
        self._lanes: dict[Access, tuple[Val, int, Val]] = {}
        for access in accesses:
            self.prepare(access)

    def prepare(self, access: Access) -> None:
        """Computes the thread's own address, once and outside any loop."""
        swizzled = tuple(self.swizzle(self._within_panel(place)) for place in access.lanes)
        panel = lane_index(tuple(byte // self._panel_width for _, byte in access.lanes), self._isa.thread)
        self._lanes[access] = (
            lane_index(swizzled, self._isa.thread),
            reduce(or_, swizzled, 0),
            panel * self._panel_bytes,
        )

    def _within_panel(self, place: Place) -> int:
        row, byte = place
        return row * self._panel_width + byte % self._panel_width

    def lane_offset(self, access: Access, flipped: int = 0) -> Val:
        lane, _, panel = self._lanes[access]
        return (lane ^ flipped) + panel

    def step_offset(self, step: Place) -> int:
        return self.swizzle(self._within_panel(step)) + step[1] // self._panel_width * self._panel_bytes

    def at(self, base: Pointer, access: Access, step: Place) -> Pointer:
        """As much of the step as possible stays a constant, which becomes the instruction's offset."""
        flipped = self.swizzle(self._within_panel(step)) & self._lanes[access][1]
        own = self.lane_offset(access, flipped)
        if isinstance(base, Stage) and base.distance.known is None:
            own = self._isa.opaque(own + base.distance)
            base = base.first
        return base + own + (self.step_offset(step) - flipped)
