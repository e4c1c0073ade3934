"""Issues the resident waves' instructions, each as early as its unit, its waits and its barrier allow.

A workgroup's waves are dealt to the SIMDs in turn, so all four run the same code. This follows one of them, and gives
it its share of the banks and the cache. Of the waves that are ready, the one of the highest priority goes first, and
then the oldest.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain, cycle
from math import ceil, inf
from typing import NamedTuple

from rockgen.emulator.cycles.chip_timings import Timing
from rockgen.emulator.cycles.issue_costs import Activity, Cost
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.waits import MAX_OUTSTANDING, Queue


class Issue(NamedTuple):
    wave: int
    cost: Cost
    since: float  # When it became its wave's next instruction.
    held_by: Activity  # From then until `cycle`.
    cycle: float


class Wave:
    def __init__(self, entry: Sequence[Cost], body: Sequence[Cost]) -> None:
        self.code = chain(entry, cycle(body))
        self.next = next(self.code)
        self.mates: list[Wave] = []  # Of its workgroup, itself included.
        self.free: float = 0
        self.priority = 0
        self.signals: list[float] = []  # When it reached each barrier.
        self.arrivals: dict[Queue, deque[float]] = {queue: deque(maxlen=MAX_OUTSTANDING + 1) for queue in Queue}
        self.results: dict[int, float] = defaultdict(float)  # By register.
        self.ready: float = 0  # For `next`, but for the units and the barrier.
        self.held_by = Activity.WAIT_UNIT

    def advance(self, free: float) -> None:
        cost = self.next = next(self.code)
        self.free, self.held_by = free, Activity.WAIT_UNIT
        self.ready = max([free, *map(self.results.__getitem__, cost.reads)])
        for queue, left in cost.waits:
            arrivals = self.arrivals[queue]
            if len(arrivals) > left and arrivals[-left - 1] > self.ready:
                self.ready = arrivals[-left - 1]
                self.held_by = Activity.WAIT_LDS if queue == Queue.LDS else Activity.WAIT_MEMORY
        self.reach_barrier()

    def reach_barrier(self) -> None:
        if self.next.signals:
            self.signals.append(self.ready)


class _Pipe:
    """Serves instructions in order, and has places for a few that wait."""

    def __init__(self, places: int, turn: int) -> None:
        self._starts: deque[float] = deque([0] * places, maxlen=places)
        self._turn, self._free = turn, 0.0

    @property
    def has_place_from(self) -> float:
        return self._starts[0]

    def serve(self, now: float, cycles: float) -> float:
        self._starts.append(_next_turn(max(now, self._free), self._turn))
        return self.occupy(now, cycles)

    def occupy(self, now: float, cycles: float) -> float:
        self._free = max(now, self._free) + cycles
        return self._free


def _next_turn(at: float, turn: int) -> int:
    return ceil(at / turn) * turn


class Simd:
    def __init__(self, timing: Timing, workgroups: Sequence[list[Wave]]) -> None:
        self._timing, self._waves = timing, [wave for workgroup in workgroups for wave in workgroup]
        for workgroup in workgroups:
            for wave in workgroup:
                wave.mates = workgroup
                wave.reach_barrier()
        # When each is free.
        self._ports: dict[str | None, float] = defaultdict(float)
        self._matrix = self._transcendental = 0.0
        self._banks, self._cache = _Pipe(timing.lds_queue, timing.turn), _Pipe(timing.memory_queue, timing.turn)

    def run(self) -> Iterator[Issue]:
        """Without end, in the order of their cycles."""
        while True:
            first, chosen, held_by = inf, -1, Activity.WAIT_UNIT
            for number, wave in enumerate(self._waves):
                if wave.ready <= first:
                    at, reason = self._earliest(wave)
                    if at < first or (at == first and wave.priority > self._waves[chosen].priority):
                        first, chosen, held_by = at, number, reason
            if first == inf:
                raise EmulatorError("the modelled waves wait for each other at a barrier for ever")
            wave = self._waves[chosen]
            yield Issue(chosen, wave.next, wave.free, held_by, first)
            self._issue(wave, first)

    def _earliest(self, wave: Wave) -> tuple[float, Activity]:
        cost = wave.next
        if cost.awaits_barrier:
            count = len(wave.signals)
            reached = (mate.signals[count - 1] if 0 < count <= len(mate.signals) else inf for mate in wave.mates)
            return max(wave.ready, *reached), Activity.WAIT_BARRIER
        if cost.port is None:
            return wave.ready, wave.held_by
        at, activity = max(wave.ready, self._ports[cost.port]), cost.activity
        if activity is Activity.MATRIX or activity is Activity.EXCLUSIVE:
            at = max(at, self._matrix)
        elif activity is Activity.TRANSCENDENTAL:
            at = max(at, self._transcendental)
        elif activity is Activity.LDS and self._banks.has_place_from > at:
            return self._banks.has_place_from, Activity.WAIT_LDS
        elif activity is Activity.MEMORY and self._cache.has_place_from > at:
            return self._cache.has_place_from, Activity.WAIT_MEMORY
        return at, Activity.WAIT_UNIT

    def _issue(self, wave: Wave, now: float) -> None:
        cost, timing = wave.next, self._timing
        activity, arrival = cost.activity, now + timing.scalar_load_latency
        if activity is Activity.MATRIX:
            self._matrix = now + cost.unit_cycles
        elif activity is Activity.TRANSCENDENTAL:
            self._transcendental = now + cost.unit_cycles
        elif activity is Activity.LDS:
            arrival = self._banks.serve(now, cost.unit_cycles) + timing.lds_latency
        elif activity is Activity.MEMORY:
            self._banks.occupy(now, cost.lds_cycles)
            arrival = self._cache.serve(now, cost.unit_cycles) + timing.memory_latency
        elif cost.priority is not None:
            wave.priority = cost.priority
        if cost.queue is not None:
            wave.arrivals[cost.queue].append(_next_turn(arrival, timing.turn))
        for register in cost.writes:
            wave.results[register] = now + cost.latency
        self._ports[cost.port] = now + cost.cycles
        # A matrix instruction closes only the vector unit.
        wave.advance(now + (timing.turn if activity is Activity.MATRIX else cost.cycles))
