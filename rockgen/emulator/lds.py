"""The LDS of a batch of workgroups."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from rockgen.emulator.assembly import Instruction
from rockgen.emulator.faults import Fault, first_lane
from rockgen.emulator.lds_patterns import IDLE, Pattern, Patterns
from rockgen.emulator.lds_races import RaceDetector, Visit
from rockgen.emulator.memory import expand, gather, scatter
from rockgen.emulator.numerics import GARBAGE, U8, U32, Array
from rockgen.emulator.waits import Outstanding, Queue, by_all, wave_bits


class RunningWaves(Protocol):
    """The part of a Machine that says who makes an access."""

    waves: Array
    rows: slice | Array
    count: int
    lanes: int
    active: Array | None
    outstanding: Outstanding


class Lds:
    """Addresses are u32 [wave, lane] for the running waves; data is [wave, lane, byte]."""

    def __init__(self, groups: int, waves_per_group: int, size: int, patterns: Patterns, sanitize: bool) -> None:
        self.size, self.waves_per_group, self.patterns = size, waves_per_group, patterns
        stride = (size + 15) // 16 * 16
        self.data = np.full(groups * stride // 4, GARBAGE, U32).view(U8)
        self.bases = (np.arange(groups * waves_per_group) // waves_per_group * stride)[:, None]
        self.all_groups = list(range(groups))
        self.races = RaceDetector(groups, waves_per_group) if sanitize else None
        self.conflicts: Counter[int] = Counter()  # by line

    def read(
        self, m: RunningWaves, instruction: Instruction, addresses: Array, size: int
    ) -> tuple[Array, tuple[Visit, ...]]:
        visits = self._visit(m, instruction, addresses, size, False, False)
        offsets = addresses + self.bases[m.rows]
        if m.active is None:
            return gather(self.data, offsets, size), visits
        if not visits:
            return np.zeros((*offsets.shape, size), U8), visits
        return expand(gather(self.data, offsets[m.active], size), m.active), visits

    def write(
        self, m: RunningWaves, instruction: Instruction, addresses: Array, data: Array, direct: bool = False
    ) -> tuple[Visit, ...]:
        visits = self._visit(m, instruction, addresses, data.shape[2], True, direct)
        offsets = addresses + self.bases[m.rows]
        if m.active is None:
            scatter(self.data, offsets, data)
        elif visits:
            scatter(self.data, offsets[m.active], data[m.active])
        if self.races and any(visit.pattern.shape.waves_overlap for visit in visits):
            self._check_agreement(m, addresses, offsets, data)
        return visits

    def _check_agreement(self, m: RunningWaves, addresses: Array, offsets: Array, data: Array) -> None:
        """Waves may write the same bytes in one instruction if they write the same values."""
        active = np.ones(offsets.shape, bool) if m.active is None else m.active
        lost = (gather(self.data, offsets * active, data.shape[2]) != data).any(axis=2) & active
        if lost.any():
            row, lane = first_lane(lost)
            message = f"LDS race: writes byte {addresses[row, lane]}, to which another wave writes a different value"
            raise Fault(message, row=row, lane=lane)

    def _visit(
        self, m: RunningWaves, instruction: Instruction, addresses: Array, size: int, write: bool, direct: bool
    ) -> tuple[Visit, ...]:
        if int((addresses if m.active is None else addresses * m.active).max()) + size > self.size:
            outside = (addresses.astype(int) + size > self.size) & (True if m.active is None else m.active)
            if outside.any():
                row, lane = first_lane(outside)
                access = f"{'writes' if write else 'reads'} {size} bytes at LDS address {addresses[row, lane]}"
                raise Fault(f"{access}, outside the workgroup's {self.size} bytes", row=row, lane=lane)
        visits = []
        for groups, common in self._by_pattern(m, addresses if m.active is None else addresses | ~m.active * U32(IDLE)):
            if pattern := self.patterns.find(instruction, common, size, write):
                visits.append(Visit(pattern, groups, common))
                if pattern.shape.conflicts:
                    self.conflicts[instruction.line] += pattern.shape.conflicts * len(groups)
        if self.races:
            loads = {} if direct else m.outstanding.visits(Queue.VECTOR, Queue.ASYNC)
            for visit in visits:
                for load, unwaited in loads.items():
                    if load.pattern.bits & visit.pattern.bits:
                        self.races.check_arrival(visit, self._share(load, unwaited))
                self.races.visit(visit)
            if m.outstanding.after_signal is not None:
                m.outstanding.after_signal |= by_all(visits)
        return tuple(visits)

    def _by_pattern(self, m: RunningWaves, addresses: Array) -> list[tuple[list[int], Array]]:
        """Sorts the running workgroups by their [wave, lane] addresses."""
        groups = self.all_groups
        if m.count < len(self.bases):
            present, place = np.unique(m.waves // self.waves_per_group, return_inverse=True)
            groups, running = present.tolist(), addresses
            if m.count < len(groups) * self.waves_per_group:
                addresses = np.full((len(groups) * self.waves_per_group, m.lanes), IDLE, U32)
                addresses[place * self.waves_per_group + m.waves % self.waves_per_group] = running
        addresses = addresses.reshape(len(groups), self.waves_per_group, m.lanes)
        if len(groups) == 1 or (addresses == addresses[0]).all():
            return [(groups, addresses[0].copy())]
        alike = defaultdict(list)
        for number, common in enumerate(addresses):
            alike[common.tobytes()].append(number)
        return [([groups[number] for number in numbers], addresses[numbers[0]].copy()) for numbers in alike.values()]

    def reach_barrier(self, waves: Array, outstanding: Outstanding) -> None:
        """Notes the accesses of `waves` that will still be under way after the barrier."""
        visits, outstanding.after_signal = outstanding.after_signal, None
        if not self.races or not visits:
            return
        arrived = wave_bits(waves)
        for visit, unwaited in visits.items():
            for group, pattern in self._share(visit, arrived & unwaited):
                self.races.carry(group, pattern)

    def _share(self, visit: Visit, waves: int) -> Iterator[tuple[int, Pattern]]:
        """What `waves` (a bit each) do in a visit, by workgroup."""
        count, pattern = self.waves_per_group, visit.pattern
        everyone = 2**count - 1
        for group in visit.groups:
            members = (waves >> (group * count)) & everyone
            if members == everyone:
                yield group, pattern
            elif members:
                addresses = np.where((members >> np.arange(count)[:, None]) & 1, visit.addresses, IDLE)
                if part := self.patterns.find(pattern.instruction, addresses, pattern.shape.size, pattern.write):
                    yield group, part
