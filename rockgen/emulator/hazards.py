"""Finds instructions that follow one they depend on too closely, and those that some chips execute wrongly."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rockgen.emulator.assembly import KernelText
from rockgen.emulator.control_flow import ControlFlow, instruction_edges
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.hazard_roles import Actor, cast, pairs_read_by_valu
from rockgen.emulator.hazard_rules import Rule, rules_of
from rockgen.emulator.instructions import Decoded
from rockgen.emulator.operands import Operand, Syntax, register_bits

Edges = Mapping[int, list[int]]


def find_hazards(kernel: KernelText, code: Sequence[Decoded], flow: ControlFlow) -> list[str]:
    """A message for each pair of instructions, in the order of the later one's line."""
    if not rules_of(kernel.target):
        return []
    successors, predecessors = instruction_edges(flow)
    valu_has_read = _pairs_read_so_far(code, successors) if kernel.target.family == "gfx120" else {}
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


class Erratum(NamedTuple):
    families: tuple[str, ...]
    mnemonics: tuple[str, ...]  # how they start
    applies: Callable[[KernelText, Decoded], bool]
    effect: str


def _vopd_sources(half: Syntax) -> tuple[Operand, ...]:
    """SRC0 and VSRC1, where it has one. The literal of v_fmamk stands between them."""
    return half.operands[1::2] if "fmamk" in half.name else half.operands[1:3]


def _sources_share_parity(kernel: KernelText, step: Decoded) -> bool:
    if len(step.parts) != 2:
        return False
    pairs = zip(_vopd_sources(step.parts[0]), _vopd_sources(step.parts[1]), strict=False)
    return any(x.file == y.file == "v" and x.index != y.index and x.index % 2 == y.index % 2 for x, y in pairs)


def _crosses_halves(kernel: KernelText, step: Decoded) -> bool:
    return re.match(r"\[ *0, *1", step.parts[0].modifiers.get("op_sel", "")) is not None


def _shifts_by_last_register(kernel: KernelText, step: Decoded) -> bool:
    amount = step.parts[0].operands[1]
    return amount.file == "v" and amount.index % 8 == 7 and amount.index + 1 == kernel.vector_registers


def _overwrites_a_factor(kernel: KernelText, step: Decoded) -> bool:
    result, _, a, b, _ = (register_bits(kernel, operand) for operand in step.parts[0].operands)
    return bool(result & (a | b))


_ERRATA = (
    Erratum(
        ("gfx110", "gfx115"),
        ("v_dual_",),
        _sources_share_parity,
        "can read a stale value, as the same source of both halves is an even VGPR, or an odd one "
        "(llvm/llvm-project#220348)",
    ),
    Erratum(
        ("gfx950",),
        ("v_pk_fma_f32", "v_pk_mul_f32", "v_pk_add_f32"),
        _crosses_halves,
        "can read 0 for src1 where the low result takes src0's low half and src1's high half (ROCm/rocMLIR#2459)",
    ),
    Erratum(
        ("gfx90a",),
        ("v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64"),
        _shifts_by_last_register,
        "misreads the amount of a 64-bit shift from the last VGPR that is allocated (LLVM's Shift64HighRegBug)",
    ),
    Erratum(
        ("gfx110",),
        ("v_mad_u64_u32", "v_mad_i64_i32"),
        _overwrites_a_factor,
        "forwards a wrong value where the result overlaps a factor (LLVM's MADIntraFwdBug)",
    ),
)


def find_errata(kernel: KernelText, code: Sequence[Decoded]) -> list[str]:
    errata = [erratum for erratum in _ERRATA if kernel.target.family in erratum.families]
    return [
        f"{step.instruction}: erratum: {kernel.target.name} {erratum.effect}"
        for step in code
        for erratum in errata
        if step.instruction.mnemonic.startswith(erratum.mnemonics) and erratum.applies(kernel, step)
    ]
