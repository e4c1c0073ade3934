"""What each instruction asks of the compute unit."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from rockgen.emulator.assembly import Instruction
from rockgen.emulator.cycles.chip_timings import Timing
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.hazard_roles import TRANSCENDENTAL
from rockgen.emulator.instructions import kind_of
from rockgen.emulator.operands import parse_integer
from rockgen.emulator.targets import Target
from rockgen.emulator.waits import Queue, is_wait, parse_wait

_REGISTERS = re.compile(r"\bv(?:([0-9]{1,3})\b|\[([0-9]{1,3}):([0-9]{1,3})\])")
_WORDS = re.compile(r"_(?:dwordx([234])|[bfiu](64|96|128))(?:_|$)")


class Activity(Enum):
    """What a wave spends a cycle on, with its letter in a timeline."""

    MATRIX = "M", "matrix instructions"
    VECTOR = "v", "vector instructions"
    TRANSCENDENTAL = "e", "transcendentals"
    EXCLUSIVE = "p", "packed f32 and dot products"
    LDS = "d", "LDS instructions"
    MEMORY = "g", "memory instructions"
    SCALAR = "s", "scalar instructions, branches and s_nop"
    WAIT_UNIT = ".", "waiting for a unit or a result"
    WAIT_LDS = "l", "waiting for LDS"
    WAIT_MEMORY = "w", "waiting for memory"
    WAIT_BARRIER = "b", "waiting at a barrier"


@dataclass(slots=True)
class Cost:
    instruction: Instruction
    activity: Activity
    port: str | None  # Takes one instruction a turn, from any wave.
    cycles: int  # Until its wave can issue the next, and for a vector instruction until any wave can.
    unit_cycles: float = 0  # Of the matrix unit, the transcendental one, the banks or the cache.
    lds_cycles: float = 0  # Of a load that writes to LDS.
    queue: Queue | None = None
    waits: tuple[tuple[Queue, int], ...] = ()
    priority: int | None = None
    signals: bool = False
    awaits_barrier: bool = False
    reads: tuple[int, ...] = ()  # Vector registers, where the hardware waits for results.
    writes: tuple[int, ...] = ()
    latency: int = 0


@dataclass(frozen=True)
class Pricer:
    target: Target
    timing: Timing
    sharers: int  # The SIMDs that use the banks and the cache at once.
    conflicts: Mapping[int, float]  # By line: the extra cycles of one wave's access.

    def costs(self, instructions: Iterable[Instruction], taken: frozenset[int]) -> Iterator[Cost]:
        for instruction in instructions:
            try:
                if instruction.mnemonic != "s_delay_alu":  # It takes no turn, and says what `reads` does.
                    yield self._cost(instruction, instruction.line in taken)
            except EmulatorError as error:
                raise EmulatorError(f"{instruction}: {error}") from None

    def _cost(self, instruction: Instruction, is_taken: bool) -> Cost:
        name, timing, kind = instruction.mnemonic, self.timing, kind_of(instruction.mnemonic)
        if kind in ("matrix", "valu"):
            cost = self._vector(instruction, kind == "matrix")
        elif kind in ("lds", "vmem"):
            cost = self._lds(instruction) if kind == "lds" else self._memory(instruction)
        else:
            return self._scalar(instruction, kind, is_taken)
        if timing.vector_latency:
            cost.reads = _registers(instruction.operands)
            if cost.port == "vector":
                cost.writes = _registers(" ".join(half.split(",")[0] for half in instruction.operands.split("::")))
                is_slow = TRANSCENDENTAL.match(name)
                cost.latency = timing.transcendental_latency if is_slow else cost.cycles - 1 + timing.vector_latency
        return cost

    def _vector(self, instruction: Instruction, is_matrix: bool) -> Cost:
        name, timing = instruction.mnemonic, self.timing
        if is_matrix:
            busy, closed = timing.matrix_cycles(name)
            return Cost(instruction, Activity.MATRIX, "vector", closed, busy)
        if TRANSCENDENTAL.match(name):
            cycles = timing.turn if timing.has_transcendental_unit else timing.transcendental
            return Cost(instruction, Activity.TRANSCENDENTAL, "vector", cycles, timing.transcendental)
        activity = Activity.EXCLUSIVE if name.startswith(timing.exclusive) else Activity.VECTOR
        return Cost(instruction, activity, "vector", timing.turn)

    def _lds(self, instruction: Instruction) -> Cost:
        name, target = instruction.mnemonic, self.target
        places = 2 if re.match(r"ds_(read|write)2|ds_\w+_2addr", name) else 1
        banks = target.read_banks if name.startswith(("ds_read", "ds_load")) else target.write_banks
        cycles = (
            self._bank_cycles(places * _words(name), banks) + self.conflicts.get(instruction.line, 0) * self.sharers
        )
        return Cost(instruction, Activity.LDS, "lds", self.timing.turn, cycles, queue=Queue.LDS)

    def _bank_cycles(self, words: int, banks: int) -> float:
        """No more than 32 lanes are served at once."""
        return max(words / banks, 1 / 32) * self.target.lanes * self.sharers

    def _memory(self, instruction: Instruction) -> Cost:
        name, words = instruction.mnemonic, _words(instruction.mnemonic)
        cycles = words * 4 * self.target.lanes / self.timing.memory_bytes * self.sharers
        cost = Cost(instruction, Activity.MEMORY, "memory", self.timing.turn, cycles)
        cost.queue = Queue.VECTOR if self.target.is_cdna or "_store" not in name else None
        cost.queue = Queue.ASYNC if "_async_" in name else cost.queue
        if "_load_lds" in name or "_async_" in name or instruction.operands.endswith(" lds"):
            cost.lds_cycles = self._bank_cycles(words, self.target.write_banks)
        return cost

    def _scalar(self, instruction: Instruction, kind: str, is_taken: bool) -> Cost:
        name, timing = instruction.mnemonic, self.timing
        cost = Cost(instruction, Activity.SCALAR, None, timing.turn)
        if not name.startswith(("s_", "buffer_", "global_")):
            raise EmulatorError("this is no AMDGPU instruction")
        if kind == "branch":
            cost.cycles = timing.taken_branch if is_taken else timing.turn
        elif kind == "barrier":
            cost.signals, cost.awaits_barrier = name != "s_barrier_wait", name != "s_barrier_signal"
        elif is_wait(name):
            cost.waits = tuple(parse_wait(instruction, self.target.generation))
        elif name == "s_nop":
            cost.cycles *= 1 + (parse_integer(instruction.operands) & 15)
        elif name == "s_setprio":
            cost.priority = parse_integer(instruction.operands) & 3
        elif kind in ("salu", "smem"):
            cost.port, cost.queue = "scalar", Queue.SCALAR if kind == "smem" else None
        return cost


def _words(mnemonic: str) -> int:
    """That each lane moves to or from one address."""
    found = _WORDS.search(mnemonic)
    return 1 if not found else int(found[1]) if found[1] else int(found[2]) // 32


def _registers(operands: str) -> tuple[int, ...]:
    spans = ((int(one or first), int(one or last)) for one, first, last in _REGISTERS.findall(operands))
    return tuple(register for first, last in spans for register in range(first, last + 1))
