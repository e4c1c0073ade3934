"""Finds instructions that follow one they depend on too closely, on any path through the kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rockgen.emulator.assembly import KernelText
from rockgen.emulator.control_flow import ControlFlow, instruction_edges
from rockgen.emulator.errors import EmulatorError
from rockgen.emulator.hazard_roles import Actor, cast, pairs_read_by_valu
from rockgen.emulator.hazard_rules import Rule, rules_of
from rockgen.emulator.instructions import Decoded

Edges = Mapping[int, list[int]]


def find_hazards(kernel: KernelText, code: Sequence[Decoded], flow: ControlFlow) -> list[str]:
    """A message for each pair of instructions, in the order of the later one's line."""
    successors, predecessors = instruction_edges(flow)
    valu_has_read = _pairs_read_so_far(code, successors) if kernel.target.generation == 12 else {}
    actors: dict[int, Actor] = {}
    players: dict[str, dict[int, int]] = defaultdict(dict)  # of each role: instructions and their registers
    for index in successors:
        try:
            actors[index] = actor = cast(kernel, code[index], valu_has_read.get(index, 0))
        except EmulatorError as error:
            raise EmulatorError(f"{code[index].instruction}: {error}") from None
        for role, registers in actor.roles.items():
            if registers:
                players[role][index] = registers
    players["wait state"] = {index: actor.wait_states for index, actor in actors.items()}
    worst: dict[tuple[int, int], tuple[int, Rule]] = {}
    for rule in rules_of(kernel.target):
        # Either end gives the same pairs, so the walks start at the rarer one.
        forward = len(players[rule.first]) <= len(players[rule.second])
        starts, ends = (rule.first, rule.second) if forward else (rule.second, rule.first)
        for start, end, gap in _pairs(rule, players, starts, ends, successors if forward else predecessors):
            first, second = (start, end) if forward else (end, start)
            if rule.unless and rule.unless(actors[first], actors[second]):
                continue
            if rule.distance - gap > worst.get((second, first), (0,))[0]:
                worst[second, first] = rule.distance - gap, rule
    return [_message(actors[first], actors[second], *worst[second, first]) for second, first in sorted(worst)]


def _pairs(
    rule: Rule, players: Mapping[str, Mapping[int, int]], starts: str, ends: str, edges: Edges
) -> Iterator[tuple[int, int, int]]:
    """Each start and end that share a register within the rule's distance, and what lies between them."""
    targets, units, hiding = players[ends], players[rule.unit], players[rule.hidden_by]
    is_weighted = rule.unit == "wait state"
    enders = [players[role] for role, _ in rule.ended_by]
    needed = tuple(count for _, count in rule.ended_by)
    for start, at_start in players[starts].items():
        stack = [(index, at_start, 0, needed) for index in edges[start]]
        seen = set()
        while stack:
            state = index, registers, gap, left = stack.pop()
            if state in seen:
                continue
            seen.add(state)
            if targets.get(index, 0) & registers:
                yield start, index, gap
            registers &= ~hiding.get(index, 0)
            gap += units[index] if is_weighted else index in units
            if enders:
                left = tuple([count - (index in ender) for count, ender in zip(left, enders, strict=True)])
            if registers and gap < rule.distance and all(left):
                for following in edges[index]:
                    stack.append((following, registers, gap, left))


def _pairs_read_so_far(code: Sequence[Decoded], successors: Edges) -> dict[int, int]:
    """For each instruction, the pairs of SGPRs that the VALU reads in it or on some path to it."""
    read = {index: pairs_read_by_valu(code[index]) for index in successors}
    changed = True
    while changed:
        changed = False
        for index, following in successors.items():
            for to in following:
                if read[index] & ~read[to]:
                    read[to] |= read[index]
                    changed |= to < index
    return read


def _message(first: Actor, second: Actor, missing: int, rule: Rule) -> str:
    plural = "s" * (missing > 1)
    return (
        f"{second.instruction}: hazard: {missing} {rule.unit}{plural} missing after {first.instruction}; "
        f"{rule.distance} must lie between {rule.first} and {rule.second}"
    )
