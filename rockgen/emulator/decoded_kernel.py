"""A kernel, decoded once and launched many times, and the counters of what a launch did."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from rockgen.emulator.abi import Dispatch, Extents, check_descriptor, link_constants
from rockgen.emulator.assembly import KernelText, parse_kernel
from rockgen.emulator.control_flow import analyse
from rockgen.emulator.faults import Fault, SanitizerError
from rockgen.emulator.hazards import find_errata, find_hazards
from rockgen.emulator.instructions import decode_instruction, kind_of
from rockgen.emulator.lds import Lds
from rockgen.emulator.lds_patterns import Patterns
from rockgen.emulator.machine import Machine
from rockgen.emulator.matrix import is_matrix, matrix_flops
from rockgen.emulator.memory import Bus, Memory, Region
from rockgen.emulator.numerics import Array
from rockgen.emulator.scheduler import Code, Scheduler

DEFAULT_MAX_INSTRUCTIONS = 20_000_000  # per wave
BATCH_LANES = 16384  # enough to hide Python's cost per instruction
BATCH_BYTES = 64 * 2**20


@dataclass
class Counters:
    """Instructions count once per wave. Bytes count once per active lane in range, and once per wave for scalar loads.

    Lines are those of the assembly text, from 1. A name or line that did nothing reads as 0.
    """

    bytes_read_by_argument: Counter[str] = field(default_factory=Counter)
    bytes_written_by_argument: Counter[str] = field(default_factory=Counter)
    load_widths: dict[str, Counter[int]] = field(default_factory=dict)  # argument: bytes per lane: bytes
    matrix_flops: int = 0
    instructions: Counter[str] = field(default_factory=Counter)  # by kind
    executions_by_line: Counter[int] = field(default_factory=Counter)
    lds_bank_conflicts_by_line: Counter[int] = field(default_factory=Counter)  # extra cycles
    workgroups: int = 0
    busy_workgroups: int = 0

    @property
    def bytes_read(self) -> int:
        return self.bytes_read_by_argument.total()

    @property
    def bytes_written(self) -> int:
        return self.bytes_written_by_argument.total()

    @property
    def lds_bank_conflicts(self) -> int:
        return self.lds_bank_conflicts_by_line.total()

    def __add__(self, other: "Counters") -> "Counters":
        if not isinstance(other, Counters):
            return NotImplemented
        names = (entry.name for entry in fields(self) if entry.name != "load_widths")
        widths = {
            name: self.load_widths.get(name, Counter()) + other.load_widths.get(name, Counter())
            for name in self.load_widths | other.load_widths
        }
        return Counters(load_widths=widths, **{name: getattr(self, name) + getattr(other, name) for name in names})

    def __radd__(self, other: int) -> "Counters":
        """So that sum() works."""
        return self + Counters() if other == 0 else NotImplemented


def decode(assembly: str, name: str | None = None) -> "DecodedKernel":
    """Decodes the kernel `name` of LLVM's assembly text, or its only kernel."""
    text = parse_kernel(assembly, name)
    return DecodedKernel(text, link_constants(assembly, text.instructions))


class DecodedKernel:
    def __init__(self, text: KernelText, constants: list[Region]) -> None:
        check_descriptor(text)
        self._constants = constants
        self.name, self.arch = text.name, text.target.name
        self._text, self._patterns = text, Patterns(text.target)
        self._decoded = decoded = [decode_instruction(text, instruction) for instruction in text.instructions]
        flow = analyse(text)
        steps = [[step for step in decoded[b.start : b.stop] if step.run or step.reads] for b in flow.blocks]
        matrix = [any(is_matrix(step.instruction.mnemonic) for step in block) for block in steps]
        products = [any("fma" in s.instruction.text or "_dot" in s.instruction.text for s in block) for block in steps]
        looping = {index for loop in flow.loops for index in loop.blocks}
        looped_products = [flag and index in looping for index, flag in enumerate(products)]
        busy = next((flags for flags in (matrix, looped_products) if any(flags)), products)
        self._code = Code(flow, steps, [text.instructions[block.stop - 1] for block in flow.blocks], busy)

    @cached_property
    def hazards(self) -> list[str]:
        """A message for each pair of instructions with too few wait states between them, on any path."""
        return find_hazards(self._text, self._decoded, self._code.flow)

    @cached_property
    def errata(self) -> list[str]:
        """A message for each instruction that the chip is known to execute wrongly."""
        return find_errata(self._text, self._decoded)

    def launch(
        self,
        memory: Memory,
        arguments: bytes,
        grid: Extents,
        block: Extents,
        dynamic_lds: int = 0,
        sanitize: bool = True,
        max_instructions: int | None = DEFAULT_MAX_INSTRUCTIONS,
        hazards: bool = True,
    ) -> Counters:
        """Runs `grid` workgroups of `block` threads on the packed explicit `arguments`.

        `max_instructions` limits each wave; None lifts the limit. Addresses are checked even without `sanitize`.
        Without `hazards`, the sanitizer lets a kernel with hazards or errata run.
        """
        dispatch = Dispatch(self._text, bytes(arguments), grid, block, dynamic_lds)
        if sanitize and hazards and (findings := self.errata + self.hazards):
            others = f" (and {len(findings) - 1} more)" if len(findings) > 1 else ""
            raise SanitizerError(f"{self.name}: {findings[0]}{others}")
        bus = Bus(memory.regions + dispatch.regions() + self._constants, sanitize)
        total = math.prod(dispatch.grid)
        counters, executions = Counters(workgroups=total), np.zeros(len(self._code.steps), np.int64)
        batch = self._batch_size(dispatch, total)
        for first in range(0, total, batch):
            groups = np.arange(first, min(first + batch, total))
            done = self._run(dispatch, bus, groups, 2**63 if max_instructions is None else max_instructions)
            executions += done.executions
            counters.busy_workgroups += int(done.busy.reshape(len(groups), -1).any(axis=1).sum())
            counters.lds_bank_conflicts_by_line += done.machine.lds.conflicts
            del done
        self._count(counters, bus, executions.tolist())
        return counters

    def _batch_size(self, dispatch: Dispatch, total: int) -> int:
        lanes = dispatch.waves_per_group * self._text.target.lanes
        lane_bytes = 4 * self._text.vector_registers + self._text.setting("private_segment_fixed_size", 0)
        most = max(min(BATCH_LANES // lanes, BATCH_BYTES // (lanes * lane_bytes + dispatch.lds_bytes + 1)), 1)
        return max(math.ceil(total / max(math.ceil(total / most), 1)), 1)

    def _run(self, dispatch: Dispatch, bus: Bus, groups: Array, max_instructions: int) -> Scheduler:
        text, per_group = self._text, dispatch.waves_per_group
        lds = Lds(len(groups), per_group, dispatch.lds_bytes, self._patterns, bus.sanitize)
        registers, scratch = max(text.vector_registers, 3), text.setting("private_segment_fixed_size", 0)
        machine = Machine(len(groups) * per_group, text.target.lanes, registers, scratch, bus, lds)
        dispatch.start(machine, groups)
        scheduler = Scheduler(self._code, machine, max_instructions)
        try:
            with np.errstate(all="ignore"):
                scheduler.run()
        except Fault as fault:
            group, wave = divmod(int(machine.waves[fault.row]) if fault.wave is None else fault.wave, per_group)
            ids = tuple(int(axis) for axis in dispatch.group_ids(groups[group]))
            place = f"workgroup {ids}, wave {wave}" + ("" if fault.lane is None else f", lane {fault.lane}")
            raise SanitizerError(f"{self.name}: {scheduler.instruction}, {place}: {fault}") from None
        return scheduler

    def _count(self, counters: Counters, bus: Bus, executions: list[int]) -> None:
        for (name, width), count in bus.read_bytes.items():
            counters.bytes_read_by_argument[name] += count
            counters.load_widths.setdefault(name, Counter())[width] += count
        counters.bytes_written_by_argument = bus.written_bytes
        for block, waves in zip(self._code.flow.blocks, executions, strict=True):
            for instruction in self._text.instructions[block.start : block.stop] if waves else ():
                counters.executions_by_line[instruction.line] = waves
                counters.instructions[kind_of(instruction.mnemonic)] += waves
                counters.matrix_flops += waves * matrix_flops(instruction.mnemonic)
