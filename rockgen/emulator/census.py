"""The static loop census: how many other instructions a kernel's main loop spends per MFLOP of matrix work."""

from collections import Counter
from dataclasses import dataclass

from rockgen.emulator import control_flow
from rockgen.emulator.assembly import Instruction, KernelText, parse_kernel, parse_kernels
from rockgen.emulator.control_flow import ControlFlow, analyse
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.instructions import kind_of
from rockgen.emulator.matrix import is_matrix, matrix_flops


@dataclass(frozen=True)
class Loop:
    """Every block of a loop, wherever LLVM placed it, in the order of the text."""

    kernel: str
    instructions: tuple[Instruction, ...]

    @property
    def lines(self) -> frozenset[int]:
        """Keys for the counters that go by line."""
        return frozenset(instruction.line for instruction in self.instructions)

    @property
    def text(self) -> str:
        return "\n".join(instruction.text for instruction in self.instructions)


@dataclass(frozen=True)
class Census:
    """One wave's instructions in one pass over a loop, untaken branches included. A VOPD pair counts once."""

    loop: Loop
    valu: int
    lds: int
    vmem: int
    matrix: int
    flops: int
    by_mnemonic: Counter[str]

    @property
    def per_mflop(self) -> float:
        return (self.valu + self.lds + self.vmem) * 1e6 / self.flops


def census(assembly: str, name: str | None = None) -> Census:
    """Of the main loop: among the innermost loops with matrix instructions, the one with the lowest count.

    Without `name`, the loops of all the kernels in the text compete.
    """
    kernels = parse_kernels(assembly) if name is None else [parse_kernel(assembly, name)]
    counts = [count for kernel in kernels for count, _ in matrix_loops(kernel, analyse(kernel))]
    if not counts:
        raise EmulatorError("the assembly has no loop with a matrix instruction")
    return min(counts, key=lambda count: count.per_mflop)


def main_loop(assembly: str, name: str | None = None) -> Loop:
    return census(assembly, name).loop


def matrix_loops(kernel: KernelText, flow: ControlFlow) -> list[tuple[Census, control_flow.Loop]]:
    """The innermost loops with matrix instructions, the lowest count first."""
    code = [kernel.instructions[block.start : block.stop] for block in flow.blocks]
    working = {index for index, block in enumerate(code) if any(matrix_flops(step.mnemonic) for step in block)}
    loops = [loop for loop in flow.loops if loop.blocks & working]
    counted = [
        (_count(Loop(kernel.name, tuple(step for index in sorted(loop.blocks) for step in code[index]))), loop)
        for loop in loops
        if not any(other.blocks < loop.blocks for other in loops)
    ]
    return sorted(counted, key=lambda pair: pair[0].per_mflop)


def _count(loop: Loop) -> Census:
    mnemonics = [instruction.mnemonic for instruction in loop.instructions]
    kinds = Counter(map(kind_of, mnemonics))
    flops = sum(matrix_flops(mnemonic) for mnemonic in mnemonics if is_matrix(mnemonic))
    by_mnemonic = Counter(mnemonic.removesuffix("_e32").removesuffix("_e64") for mnemonic in mnemonics)
    return Census(loop, kinds["valu"], kinds["lds"], kinds["vmem"], kinds["matrix"], flops, by_mnemonic)
