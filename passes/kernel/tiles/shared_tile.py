"""A tile in LDS: panels of rows, under the XOR swizzle that spares its reads and writes any bank conflict.

Every address here is linear in the bits of the thread number. So an access is free of conflicts exactly when the
lanes served together differ in as many independent ways in their bank as in their address: a test on ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

from rockgen.core.extents import power_factor
from rockgen.passes.bits import LaneMap, apply, log2, rank
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, lane_index
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.targets.target import BankPhase


@dataclass(frozen=True)
class Pattern:
    """An access, in bytes before swizzling."""

    lanes: LaneMap
    step_bits: int  # The address bits that differ between the instructions that use this pattern.
    phase: BankPhase


@dataclass(frozen=True)
class Swizzle:
    """XORs into an address one image for each of its bits. An image lies below its bit, so this is one to one."""

    images: LaneMap = ()

    def __call__(self, address: int) -> int:
        return address ^ apply(self.images, address)

    def undo(self, swizzled: int) -> int:
        """Each round settles one more bit, from the top."""
        return reduce(lambda address, _: swizzled ^ apply(self.images, address), self.images, swizzled)


def conflicts(pattern: Pattern, swizzle: Swizzle) -> int:
    """log2 of the number of turns that one phase takes."""
    together = [swizzle(apply(pattern.lanes, lane)) for lane in pattern.phase.lanes]
    return rank(together) - rank(address % pattern.phase.row_bytes for address in together)


def _address_registers(pattern: Pattern, swizzle: Swizzle) -> int:
    """Steps that flip a bit which lanes also flip cannot be an instruction's offset."""
    lane_bits = reduce(or_, map(swizzle, pattern.lanes), 0)
    steps = (1 << bit for bit in range(pattern.step_bits.bit_length()) if pattern.step_bits >> bit & 1)
    return 1 << rank(swizzle(step) & lane_bits for step in steps)


@cache
def find_swizzle(patterns: tuple[Pattern, ...], granule: int, bank_row_bytes: int, reach: int) -> Swizzle:
    """The fewest conflicts, then the fewest address registers.

    Pieces of `granule` bytes stay whole, and address bits from `reach` up steer nothing.
    """
    varied = reduce(or_, (apply(pattern.lanes, lane) for pattern in patterns for lane in pattern.phase.lanes), 0)
    # Where writes span fewer banks than reads, the bits between the two may steer lower ones.
    lowest = log2(min(pattern.phase.row_bytes for pattern in patterns))
    free_bits = [bit for bit in range(lowest, varied.bit_length()) if varied >> bit & 1 and 1 << bit < reach]

    def cost(images: list[int]) -> tuple[int, int, int]:
        swizzle = Swizzle(tuple(images))
        return (
            sum(conflicts(pattern, swizzle) for pattern in patterns),
            sum(_address_registers(pattern, swizzle) for pattern in patterns),
            sum(image.bit_count() for image in images),
        )

    def descend(order: list[int]) -> list[int]:
        images = [0] * varied.bit_length()
        for bit in order * 2:
            choices = range(0, min(bank_row_bytes, 1 << bit), granule)
            images = min(([*images[:bit], image, *images[bit + 1 :]] for image in choices), key=cost)
        return images

    best = descend(free_bits)
    for turn in range(1, len(free_bits)):
        if cost(best)[0]:
            best = min(best, descend(free_bits[turn:] + free_bits[:turn]), key=cost)
    return Swizzle(tuple(best))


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
