"""Basic blocks, their loops, and an order in which diverged waves meet again."""

from dataclasses import dataclass, field

from rockgen.emulator.assembly import KernelText
from rockgen.emulator.faults import EmulatorError

BARRIERS = ("s_barrier", "s_barrier_wait")
EXITS = ("s_endpgm", "s_trap")
MAX_LOOP_DEPTH = 32


@dataclass
class Block:
    start: int
    stop: int
    taken: int | None = None  # the block that its branch goes to
    following: int | None = None  # the block that it falls into
    rank: int = 0  # after every block that leads to it, back edges aside; a loop's blocks are adjacent
    repeat_rank: float = 0.0  # of a loop's header: just after the loop's last block
    can_exit: bool = False

    @property
    def successors(self) -> list[int]:
        return [block for block in (self.following, self.taken) if block is not None]


@dataclass
class Loop:
    header: int
    blocks: frozenset[int]


@dataclass
class ControlFlow:
    blocks: list[Block]
    entry: int
    loops: list[Loop] = field(default_factory=list)


def is_branch(mnemonic: str) -> bool:
    return mnemonic == "s_branch" or mnemonic.startswith("s_cbranch_")


def analyse(kernel: KernelText) -> ControlFlow:
    flow = _split(kernel)
    reachable = _postorder([flow.entry], {index: block.successors for index, block in enumerate(flow.blocks)})
    _rank(flow, reachable[::-1], 0, 0)
    exits = [index for index in reachable if not flow.blocks[index].successors]
    for index in exits:
        last = kernel.instructions[flow.blocks[index].stop - 1]
        if last.mnemonic not in EXITS:
            raise EmulatorError(f"{last}: the kernel runs past its last instruction")
    for index in _postorder(exits, _reverse({index: flow.blocks[index].successors for index in reachable})):
        flow.blocks[index].can_exit = True
    return flow


def instruction_edges(flow: ControlFlow) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """The successors and the predecessors of each instruction that can be reached."""
    successors: dict[int, list[int]] = {}
    edges = {index: block.successors for index, block in enumerate(flow.blocks)}
    for number in sorted(_postorder([0, flow.entry], edges)):
        block = flow.blocks[number]
        successors |= {index: [index + 1] for index in range(block.start, block.stop - 1)}
        successors[block.stop - 1] = [flow.blocks[to].start for to in block.successors]
    return successors, _reverse(successors)


def _split(kernel: KernelText) -> ControlFlow:
    code = kernel.instructions
    entry = kernel.preload_entry if kernel.setting("user_sgpr_kernarg_preload_length", 0) else 0
    if entry >= len(code):
        raise EmulatorError(f"kernel {kernel.name} has no instructions after its preload header")
    starts, destinations = {0, entry, len(code)}, {}
    for index, instruction in enumerate(code):
        if is_branch(instruction.mnemonic):
            destinations[index] = kernel.labels.get(instruction.operands, len(code))
            if destinations[index] == len(code):
                raise EmulatorError(f"{instruction}: no instruction has this label")
            starts |= {destinations[index], index + 1}
        elif instruction.mnemonic in BARRIERS + EXITS:
            starts.add(index + 1)
    ordered = sorted(starts)
    numbers = {start: number for number, start in enumerate(ordered[:-1])}
    blocks = [Block(start, ordered[number + 1]) for start, number in numbers.items()]
    for block in blocks:
        block.taken = numbers.get(destinations.get(block.stop - 1, -1))
        if code[block.stop - 1].mnemonic not in ("s_branch", *EXITS):
            block.following = numbers.get(block.stop)
            if block.following is None and block.taken is not None:
                raise EmulatorError(f"{code[-1]}: the kernel runs past its last instruction")
    return ControlFlow(blocks, numbers[entry])


def _postorder(roots: list[int], edges: dict[int, list[int]], seen: set[int] | None = None) -> list[int]:
    seen = set() if seen is None else seen
    order: list[int] = []
    stack = [(-1, iter(roots))]
    while stack:
        child = next((node for node in stack[-1][1] if node not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(edges[child])))
    return order[:-1]


def _reverse(edges: dict[int, list[int]]) -> dict[int, list[int]]:
    sources: dict[int, list[int]] = {node: [] for node in edges}
    for node, successors in edges.items():
        for successor in successors:
            sources[successor].append(node)
    return sources


def _rank(flow: ControlFlow, nodes: list[int], rank: int, depth: int) -> int:
    """Ranks strongly connected components in topological order, and each loop's inside without its back edges."""
    if depth > MAX_LOOP_DEPTH:
        raise EmulatorError(f"loops are nested more than {MAX_LOOP_DEPTH} deep")
    inside = set(nodes[1:] if depth else nodes)
    edges = {node: [to for to in flow.blocks[node].successors if to in inside] for node in nodes}
    sources = _reverse(edges)
    seen: set[int] = set()
    for head in _postorder(nodes[:1], edges)[::-1]:
        component = _postorder([head], sources, seen)[::-1]
        if len(component) > 1 or (component and head in edges[head]):
            flow.loops.append(Loop(head, frozenset(component)))
            rank = _rank(flow, component, rank, depth + 1)
            flow.blocks[head].repeat_rank = rank - 0.5
        elif component:
            flow.blocks[head].rank = rank
            rank += 1
    return rank
