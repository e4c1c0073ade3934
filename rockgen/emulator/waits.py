"""Memory operations that a wave has issued and not yet waited for, and the instructions that wait.

Loads take effect at once in the emulator. That is what a GPU computes provided that nothing touches their
destinations before the wait, which is checked here.
"""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import zip_longest
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rockgen.emulator.assembly import Instruction
from rockgen.emulator.faults import EmulatorError

if TYPE_CHECKING:
    from rockgen.emulator.lds_races import Visit

MAX_OUTSTANDING = 63  # no counter has over 6 bits: the wave stalls until the oldest operation is done


class Queue(IntEnum):
    VECTOR = 0  # in order; on CDNA it holds stores too
    LDS = 1  # in order
    ASYNC = 2  # gfx1250's copies to LDS, in order
    SCALAR = 3  # in any order, so only a wait for zero tells anything
    FLAT = 4  # the share that a flat load has in the LDS counter; in any order


# Accesses to LDS that are under way, each with a bit for every wave of the batch that has yet to wait for it.
Visits = Mapping["Visit", int]


def by_all(visits: Iterable["Visit"]) -> Visits:
    return dict.fromkeys(visits, -1)


def wave_bits(waves: np.ndarray) -> int:
    return sum(1 << wave for wave in waves.tolist())


class Entry(NamedTuple):
    registers: int  # a bit for each destination
    instruction: Instruction | None
    visits: Visits = MappingProxyType({})


_NOTHING = Entry(0, None)


class Outstanding:
    """The queues of waves that have come the same way."""

    def __init__(self) -> None:
        self.queues: list[list[Entry]] = [[] for _ in Queue]
        self.registers = 0
        self.after_signal: dict[Visit, int] | None = None  # between the two halves of a split barrier

    def issue(self, queue: Queue, entry: Entry) -> None:
        entries = self.queues[queue]
        entries.append(entry)
        self.registers |= entry.registers
        if len(entries) > MAX_OUTSTANDING and queue <= Queue.ASYNC:
            self.wait(queue, MAX_OUTSTANDING)

    def wait(self, queue: Queue, left: int) -> None:
        entries = self.queues[queue]
        if len(entries) > left and (left == 0 or queue <= Queue.ASYNC):
            del entries[: len(entries) - left]
            self.registers = 0
            for remaining in self.queues:
                for entry in remaining:
                    self.registers |= entry.registers

    def hazard(self, reads: int, writes: int, own_queue: Queue | None) -> str | None:
        """What is wrong with touching these registers now. A load may overwrite an earlier one of its own queue."""
        for queue, entries in enumerate(self.queues):
            in_order = queue == own_queue and (queue <= Queue.ASYNC or queue == Queue.FLAT)
            for entry in reversed(entries):
                if entry.registers & reads:
                    return f"reads a register before its load {entry.instruction} was waited for"
                if entry.registers & writes and not in_order:
                    return f"overwrites a register before its load {entry.instruction} was waited for"
        return None

    def visits(self, *queues: Queue) -> dict["Visit", int]:
        found: dict[Visit, int] = {}
        for queue in queues:
            for entry in self.queues[queue]:
                if entry.visits:
                    for visit, waves in entry.visits.items():
                        found[visit] = found.get(visit, 0) | waves
        return found

    def copy(self) -> "Outstanding":
        other = Outstanding()
        other.queues = [list(entries) for entries in self.queues]
        other.registers = self.registers
        other.after_signal = None if self.after_signal is None else dict(self.after_signal)
        return other

    def merge(self, other: "Outstanding", own_waves: int, other_waves: int) -> None:
        """Waits count from the youngest entry, so the queues are joined from that end, as LLVM joins them."""

        def unite(a: Visits, b: Visits) -> dict["Visit", int]:
            return {visit: (a.get(visit, 0) & own_waves) | (b.get(visit, 0) & other_waves) for visit in (*a, *b)}

        def join(a: Entry, b: Entry) -> Entry:
            return Entry(a.registers | b.registers, (a if a.registers else b).instruction, unite(a.visits, b.visits))

        for queue, theirs in enumerate(other.queues):
            pairs = zip_longest(self.queues[queue][::-1], theirs[::-1], fillvalue=_NOTHING)
            self.queues[queue] = [a if a is b else join(a, b) for a, b in pairs][::-1]
        self.registers |= other.registers
        if self.after_signal is not None or other.after_signal is not None:
            self.after_signal = unite(self.after_signal or {}, other.after_signal or {})


_LDS_COUNTER = (Queue.LDS, Queue.FLAT)
_COUNTERS = {"vmcnt": (Queue.VECTOR,), "lgkmcnt": (*_LDS_COUNTER, Queue.SCALAR), "expcnt": (), "vscnt": ()}
_SPLIT_COUNTERS = {"loadcnt": (Queue.VECTOR,), "dscnt": _LDS_COUNTER, "kmcnt": (Queue.SCALAR,), "storecnt": ()}
_SPLIT_COUNTERS |= {"expcnt": (), "samplecnt": (), "bvhcnt": (), "asynccnt": (Queue.ASYNC,), "xcnt": ()}
_COUNT = r"(0x[0-9a-f]{1,4}|0|[1-9][0-9]{0,4})"


def is_wait(mnemonic: str) -> bool:
    return mnemonic.startswith("s_wait") and mnemonic not in ("s_waitcnt_depctr", "s_wait_alu")


def parse_wait(instruction: Instruction, generation: int) -> list[tuple[Queue, int]]:
    """How many operations each queue may still hold after this instruction."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    counters = _SPLIT_COUNTERS if generation >= 12 else _COUNTERS
    counts = {}
    if mnemonic == "s_waitcnt" and re.fullmatch(rf"(\w+\({_COUNT}\)[ &]*)+", operands):
        counts = {name: int(count, 0) for name, count in re.findall(rf"(\w+)\({_COUNT}\)", operands)}
    elif found := re.fullmatch(rf"(?:null, )?{_COUNT}", operands):
        count, names = int(found[1], 0), mnemonic.split("_")[2:]
        counts = {names[0]: count >> 8, names[1]: count & 0xFF} if len(names) == 2 else dict.fromkeys(names, count)
    if not counts or counts.keys() - counters.keys():
        raise EmulatorError("this target has no such wait")
    return [(queue, count) for name, count in counts.items() for queue in counters[name]]
