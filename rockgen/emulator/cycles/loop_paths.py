"""The instructions that a wave issues in a usual pass of the main loop, found with no values."""

from collections import deque
from dataclasses import dataclass, replace

from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.census import matrix_loops
from rockgen.emulator.control_flow import BARRIERS, ControlFlow, Loop, analyse
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.instructions import kind_of
from rockgen.emulator.matrix import matrix_flops

_WORK = ("buffer_", "global_", "ds_write", "ds_store")


@dataclass(frozen=True)
class WavePath:
    """What one group of a workgroup's waves runs."""

    entry: tuple[Instruction, ...]  # Once: its priority, and the barrier that puts it out of phase.
    body: tuple[Instruction, ...]
    taken: frozenset[int]  # The lines of the branches that it takes.

    @property
    def flops(self) -> int:
        return sum(matrix_flops(instruction.mnemonic) for instruction in self.body)


def wave_paths(kernel: KernelText) -> list[WavePath]:
    """One for all waves, or one for each half where the kernel puts them out of phase."""
    flow = analyse(kernel)
    walker = _Walker(kernel, flow)
    loops = [loop for _, loop in matrix_loops(kernel, flow)]
    if not loops:
        raise EmulatorError(f"kernel {kernel.name} has no loop with a matrix instruction")
    main = walker.path(loops[0])
    for other in loops[1:]:
        if walker.are_alternatives(loops[0], other):
            twin = walker.path(other)
            # Compilers copy loops too, but give the copies no priorities of their own.
            if twin.flops == main.flops and _texts(twin.entry) != _texts(main.entry):
                return sorted((main, twin), key=lambda path: path.body[0].line)
    barriers = [step for step in main.body if kind_of(step.mnemonic) == "barrier"]
    ends = [at for at, step in enumerate(barriers, 1) if step.mnemonic in BARRIERS]
    if len(ends) > 1 and walker.optional_barriers(loops[0]) == 1:
        return [main, replace(main, entry=(*main.entry, *barriers[: ends[0]]))]
    return [main]


def _texts(instructions: tuple[Instruction, ...]) -> list[str]:
    return [instruction.text for instruction in instructions]


class _Walker:
    def __init__(self, kernel: KernelText, flow: ControlFlow) -> None:
        self._flow, self._blocks = flow, flow.blocks
        self._code = [kernel.instructions[block.start : block.stop] for block in flow.blocks]

    def path(self, loop: Loop) -> WavePath:
        blocks = self._usual_pass(loop)
        steps = zip(blocks, [*blocks[1:], loop.header], strict=True)
        taken = (self._code[block][-1].line for block, to in steps if to != self._blocks[block].following)
        before = [step for block in self._way(self._flow.entry, loop.header)[:-1] for step in self._code[block]]
        priority = [step for step in before if step.mnemonic == "s_setprio"][-1:]
        return WavePath(
            tuple(priority), tuple(step for block in blocks for step in self._code[block]), frozenset(taken)
        )

    def _usual_pass(self, loop: Loop) -> list[int]:
        """The way round with all the products, loads and barriers, and the least else: so with no mask or rescaling."""

        def worth(block: int) -> tuple[int, int, int]:
            names = [step.mnemonic for step in self._code[block]]
            return sum(map(matrix_flops, names)), sum(name.startswith(_WORK + BARRIERS) for name in names), -len(names)

        best: dict[int, tuple[tuple[int, ...], list[int]]] = {loop.header: (worth(loop.header), [loop.header])}
        rounds = []
        for block in sorted(loop.blocks, key=lambda block: self._blocks[block].rank):
            total, way = best[block]
            for to in self._blocks[block].successors:
                if to == loop.header:
                    rounds.append((total, way))
                elif to in loop.blocks and self._blocks[to].rank > self._blocks[block].rank:
                    longer = tuple(map(sum, zip(total, worth(to), strict=True))), [*way, to]
                    best[to] = max(best.get(to, longer), longer)
        return max(rounds)[1]

    def _way(self, start: int, end: int) -> list[int]:
        """Through the fewest blocks, and never back to a loop's start. Empty where there is none."""
        ways, waiting = {start: [start]}, deque([start])
        while waiting and end not in ways:
            block = waiting.popleft()
            for to in self._blocks[block].successors:
                if to not in ways and self._blocks[to].rank > self._blocks[block].rank:
                    ways[to] = [*ways[block], to]
                    waiting.append(to)
        return ways.get(end, [])

    def are_alternatives(self, one: Loop, other: Loop) -> bool:
        return not self._way(one.header, other.header) and not self._way(other.header, one.header)

    def optional_barriers(self, loop: Loop) -> int:
        """How many more lie on one way to the loop than on another."""
        counts = {self._flow.entry: {0}}
        for block in sorted(range(len(self._blocks)), key=lambda block: self._blocks[block].rank):
            own = self._code[block][-1].mnemonic in BARRIERS
            for to in self._blocks[block].successors if block in counts else ():
                if self._blocks[to].rank > self._blocks[block].rank:
                    counts.setdefault(to, set()).update(count + own for count in counts[block])
        return max(counts[loop.header]) - min(counts[loop.header])
