"""Runs a batch of workgroups to its end, with all the waves that are at the same place in lockstep.

Where a branch parts them, the waves that are furthest behind run first, so that the others wait to be joined.
"""

from dataclasses import dataclass

import numpy as np

from rockgen.emulator.assembly import Instruction
from rockgen.emulator.control_flow import BARRIERS, ControlFlow
from rockgen.emulator.faults import Fault
from rockgen.emulator.instructions import CONDITIONS, Decoded
from rockgen.emulator.machine import SCC, Machine
from rockgen.emulator.numerics import Array
from rockgen.emulator.waits import Outstanding, wave_bits


@dataclass
class Code:
    flow: ControlFlow
    steps: list[list[Decoded]]  # of each block, those that do something
    last: list[Instruction]  # of each block
    marks_busy: list[bool]


@dataclass
class Cohort:
    waves: Array
    outstanding: Outstanding
    executed: int = 0  # instructions, along the longest way here

    def part(self, flags: Array) -> "Cohort":
        return Cohort(self.waves[flags], self.outstanding.copy(), self.executed)

    def absorb(self, other: "Cohort") -> None:
        self.outstanding.merge(other.outstanding, wave_bits(self.waves), wave_bits(other.waves))
        self.waves = np.sort(np.concatenate([self.waves, other.waves]))
        self.executed = max(self.executed, other.executed)


class Scheduler:
    def __init__(self, code: Code, machine: Machine, max_instructions: int) -> None:
        self.code, self.machine, self.max_instructions = code, machine, max_instructions
        self.per_group = machine.lds.waves_per_group
        groups = machine.count // self.per_group
        self.ready: dict[tuple[float, int], Cohort] = {}  # by rank and block
        self.blocked: dict[int, Cohort] = {}  # by the block that ends in their barrier
        self.waiting, self.ended = np.zeros(groups, int), np.zeros(groups, int)  # waves of each workgroup
        self.busy = np.zeros(machine.count, bool)
        self.executions = [0] * len(code.flow.blocks)
        self.instruction = code.last[0]  # the one that a Fault is about

    def run(self) -> None:
        m, flow = self.machine, self.code.flow
        self.ready[0, flow.entry] = Cohort(m.waves, Outstanding())
        running = None
        while self.ready:
            key = min(self.ready)
            index, cohort = key[1], self.ready.pop(key)
            if running is not cohort.waves or m.outstanding is not cohort.outstanding:
                running = cohort.waves
                m.run_on(running, cohort.outstanding)
            self._run_block(index, cohort)
            self._leave(index, cohort)

    def _run_block(self, index: int, cohort: Cohort) -> None:
        m, block, outstanding = self.machine, self.code.flow.blocks[index], cohort.outstanding
        sanitize = m.bus.sanitize
        try:
            for step in self.code.steps[index]:
                touched = sanitize and (step.reads | step.writes) & outstanding.registers
                if touched and (hazard := outstanding.hazard(step.reads, step.writes, step.queue)):
                    raise Fault(hazard, lane=0 if m.active is None else int(m.active[0].argmax()))
                if step.run:
                    step.run(m)
        except Fault:
            self.instruction = step.instruction
            raise
        self.instruction = self.code.last[index]
        self.executions[index] += m.count
        if self.code.marks_busy[index]:
            self.busy[m.rows] = True
        cohort.executed += block.stop - block.start
        if not block.can_exit:
            raise Fault("endless loop: no path leads from here to s_endpgm")
        if cohort.executed > self.max_instructions:
            raise Fault(f"endless loop? The wave has run more than {self.max_instructions} instructions")

    def _leave(self, index: int, cohort: Cohort) -> None:
        m, block, mnemonic = self.machine, self.code.flow.blocks[index], self.instruction.mnemonic
        if mnemonic == "s_endpgm":
            self.ended += self._per_group(cohort)
            self._release()
        elif mnemonic in BARRIERS:
            m.lds.reach_barrier(cohort.waves, cohort.outstanding)
            self.waiting += self._per_group(cohort)
            if index in self.blocked:
                cohort.absorb(self.blocked[index])
            self.blocked[index] = cohort
            self._release()
        elif block.taken is None or block.following is None:
            self._go(index, block.successors[0], cohort)
        else:
            register, on_zero = CONDITIONS[mnemonic.removeprefix("s_cbranch_")]
            words = 1 if register == SCC else m.lanes // 32
            taken = m.s[register : register + words, m.rows, 0].any(axis=0) != on_zero
            count = np.count_nonzero(taken)
            if 0 < count < m.count:
                self._go(index, block.taken, cohort.part(taken))
                self._go(index, block.following, cohort.part(~taken))
            else:
                self._go(index, block.taken if count else block.following, cohort)

    def _per_group(self, cohort: Cohort) -> Array:
        return np.bincount(cohort.waves // self.per_group, minlength=len(self.ended))

    def _go(self, origin: int, destination: int, cohort: Cohort) -> None:
        blocks = self.code.flow.blocks
        block = blocks[destination]
        key = (block.repeat_rank if block.rank <= blocks[origin].rank else block.rank, destination)
        if key in self.ready:
            cohort.absorb(self.ready[key])
        self.ready[key] = cohort

    def _release(self) -> None:
        """Lets the workgroups go on whose waves have all reached a barrier, which need not be the same one."""
        complete = (self.waiting > 0) & (self.waiting + self.ended == self.per_group)
        if not complete.any():
            return
        for index, cohort in list(self.blocked.items()):
            free = complete[cohort.waves // self.per_group]
            deserted = free & (self.ended[cohort.waves // self.per_group] > 0)
            if self.machine.bus.sanitize and deserted.any():
                self.instruction = self.code.last[index]
                message = "barrier divergence: another wave of the workgroup ended without reaching this barrier"
                raise Fault(message, wave=int(cohort.waves[deserted.argmax()]))
            if free.all():
                del self.blocked[index]
            elif free.any():
                self.blocked[index], cohort = cohort.part(~free), cohort.part(free)
            else:
                continue
            self._go(index, self.code.flow.blocks[index].successors[0], cohort)
        self.waiting[complete] = 0
        if races := self.machine.lds.races:
            races.pass_barrier(np.flatnonzero(complete).tolist())
