"""Finds reads of unwritten LDS, and accesses by two waves that no barrier orders.

An access that was not waited for when its wave reached a barrier is still under way after that barrier.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rockgen.emulator.faults import Fault
from rockgen.emulator.lds_patterns import Pattern
from rockgen.emulator.numerics import Array


@dataclass(eq=False)
class Visit:
    """One execution of a pattern by some workgroups of the batch."""

    pattern: Pattern
    groups: list[int]
    addresses: Array  # [wave, lane]


@dataclass(eq=False, frozen=True)
class History:
    """What a workgroup did since its last barrier. Workgroups that did the same share one. Sets of bytes are bits."""

    initialised: int = 0
    read: int = 0
    written: int = 0
    reads: frozenset[Pattern] = frozenset()
    writes: frozenset[Pattern] = frozenset()

    def after(self, pattern: Pattern) -> "History":
        if pattern in self.reads or pattern in self.writes:
            return self
        bits = pattern.bits
        if pattern.write:
            return History(self.initialised | bits, self.read, self.written | bits, self.reads, self.writes | {pattern})
        return History(self.initialised, self.read | bits, self.written, self.reads | {pattern}, self.writes)


class RaceDetector:
    def __init__(self, groups: int, waves_per_group: int) -> None:
        self.waves_per_group = waves_per_group
        self.histories = [History()] * groups
        self.carried: list[list[Pattern]] = [[] for _ in range(groups)]

    def visit(self, visit: Visit) -> None:
        histories, pattern = self.histories, visit.pattern
        if len(visit.groups) == len(histories) == histories.count(histories[0]):
            self._check(histories[0], pattern, 0)
            histories[:] = [histories[0].after(pattern)] * len(histories)
            return
        following: dict[History, History] = {}
        for group in visit.groups:
            history = histories[group]
            if history not in following:
                self._check(history, pattern, group)
                following[history] = history.after(pattern)
            histories[group] = following[history]

    def _check(self, history: History, pattern: Pattern, group: int) -> None:
        bits = pattern.bits
        if not pattern.write and bits & history.initialised != bits:
            missing = bits & ~history.initialised
            byte = (missing & -missing).bit_length() - 1
            wave, lane = pattern.lane_at(byte)
            raise self._fault(f"reads LDS byte {byte}, which nothing has written", group, wave, lane)
        if bits & history.written:
            self._check_against(history.writes, pattern, group)
        if pattern.write and bits & history.read:
            self._check_against(history.reads, pattern, group)

    def _check_against(self, earlier: frozenset[Pattern], pattern: Pattern, group: int) -> None:
        for other in sorted(earlier - pattern.compatible, key=lambda other: other.instruction.line):
            if met := pattern.meeting(other, same_wave=False):
                byte, wave, lane, other_wave = met
                message = (
                    f"LDS race: {'writes' if pattern.write else 'reads'} byte {byte}, which wave {other_wave} "
                    f"{'writes' if other.write else 'reads'} in {other.instruction} with no wait and barrier between"
                )
                raise self._fault(message, group, wave, lane)
            pattern.compatible.add(other)

    def check_arrival(self, visit: Visit, loads: Iterable[tuple[int, Pattern]]) -> None:
        """A load straight to LDS is not ordered with its own wave's LDS instructions until it is waited for."""
        groups = set(visit.groups)
        for load, group in {load: group for group, load in reversed(list(loads)) if group in groups}.items():
            if met := visit.pattern.meeting(load, same_wave=True):
                message = f"touches LDS byte {met[0]} before its load {load.instruction} was waited for"
                raise self._fault(message, group, met[1], met[2])

    def carry(self, group: int, pattern: Pattern) -> None:
        self.carried[group].append(pattern)

    def pass_barrier(self, groups: list[int]) -> None:
        fresh: dict[tuple[int, tuple[Pattern, ...]], History] = {}
        following: dict[tuple[History, tuple[Pattern, ...]], History] = {}
        for group in groups:
            history, carried = self.histories[group], tuple(self.carried[group])
            if (history, carried) not in following:
                start = History(history.initialised)
                for pattern in carried:
                    start = start.after(pattern)
                following[history, carried] = fresh.setdefault((history.initialised, carried), start)
            self.histories[group], self.carried[group] = following[history, carried], []

    def _fault(self, message: str, group: int, wave: int, lane: int) -> Fault:
        return Fault(message, wave=group * self.waves_per_group + wave, lane=lane)
