"""Keeps assembly away from the faults that the pinned LLVM does not know: those of AMD's chips, and one of ptxas."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

_DUAL_PAIR = re.compile(r"^([ \t]*)v_dual_(\w+) ([^:\n]+) :: v_dual_(\w+) ([^;\n]+).*$", re.MULTILINE)
_VECTOR_REGISTER = re.compile(r"v(\d+)")
# Only the multiply-add is known to fail. The multiply and the add select their halves in the same way.
_HIGH_HALF_OF_SRC1 = re.compile(r"^\s*v_pk_(?:fma|mul|add)_f32 .* op_sel:\[[01],1", re.MULTILINE)
_REGISTERS = re.compile(r"\b([vas])(?:(\d+)|\[(\d+):(\d+)\])")
_MEMORY = re.compile(r"(?P<vector>buffer_|global_|flat_|scratch_)|(?P<scalar>s_load_|s_buffer_load_)")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_HIGH_REGISTER = re.compile(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])? /\*(v[^*]+)\*/")  # The comment has the whole number.
_NEAR_JUMPS = ("s_branch", "s_cbranch")
_FAR_JUMPS = ("s_setpc", "s_set_pc", "s_add_pc")  # Past the 128 KiB that s_branch reaches.
_ENDS_PATH = ("s_branch", "s_endpgm", *_FAR_JUMPS)
_FAR_LABEL = re.compile(r"([\w.$]+)-\.Lpost_(?:get|add)pc")
_WMMA_SLOTS = {"fp8": 1, "bf8": 1, "f16": 4, "bf16": 4, "iu8": 8}
_RETURNS_A_VALUE = re.compile(r"\w+_load_(?!lds_)(?!.* lds\b)|\w+_atomic_.* (glc|sc0)\b")


class _Half(NamedTuple):
    """One of the two operations of a v_dual pair."""

    name: str
    result: str
    sources: list[str]

    @classmethod
    def parse(cls, name: str, operands: str) -> _Half:
        result, *sources = (operand.strip() for operand in operands.split(","))
        return cls(name, result, sources)

    @property
    def parities(self) -> list[int | None]:
        """Of SRC0 and SRC1, where they are vector registers. fmamk has its constant between them."""
        sources = self.sources[::2] if self.name == "fmamk_f32" else self.sources[:2]
        return [int(found[1]) % 2 if (found := _VECTOR_REGISTER.fullmatch(source)) else None for source in sources]

    def alone(self) -> str:
        name, operands = self.name, [self.result, *self.sources]
        if name == "cndmask_b32":
            operands.append("vcc_lo")
        elif name == "dot2acc_f32_bf16":  # It exists only in pairs.
            name = "dot2_f32_bf16"
            operands.append(self.result)
        return f"v_{name} {', '.join(operands)}"


def split_same_parity_pairs(assembly: str) -> str:
    """Issues a v_dual pair as two instructions where its SRC0s, or its SRC1s, are both even or both odd registers.

    Such a pair may read one of them before an earlier write lands (llvm/llvm-project#220348). A longer stream keeps
    every wait that LLVM counted, and s_delay_alu is only a hint.
    """

    def split(found: re.Match[str]) -> str:
        indent, x, y = found[1], _Half.parse(found[2], found[3]), _Half.parse(found[4], found[5])
        if not any(a is not None and a == b for a, b in zip(x.parities, y.parities, strict=False)):
            return found[0]
        # A pair reads before it writes. LLVM made it of two instructions in a row, so one order does the same.
        first, second = (y, x) if x.result in y.sources else (x, y)
        assert first.result not in second.sources, found[0]
        return f"{indent}{first.alone()}\n{indent}{second.alone()}"

    return _DUAL_PAIR.sub(split, assembly)


def selects_high_half(assembly: str) -> bool:
    """Whether a packed f32 operation takes SRC1's high half for its low result, as in ROCm/rocMLIR#2459."""
    return _HIGH_HALF_OF_SRC1.search(assembly) is not None


def _registers(text: str) -> set[tuple[str, int]]:
    return {
        (file, number)
        for file, only, first, last in _REGISTERS.findall(text)
        for number in range(int(only or first), int(only or last) + 1)
    }


def _labels(code: list[str]) -> dict[str, int]:
    return {text[:-1]: index for index, text in enumerate(code) if text.endswith(":")}


def _successors(code: list[str], labels: dict[str, int], index: int) -> list[int]:
    """The lines that may run next. A far jump names its label itself, or in the sum just before it."""
    following = [] if code[index].startswith(_ENDS_PATH) or index + 1 == len(code) else [index + 1]
    if code[index].startswith(_NEAR_JUMPS):
        return [labels[code[index].split()[1]], *following]
    if code[index].startswith(_FAR_JUMPS):
        block = takewhile(lambda text: not text.endswith(":"), code[index::-1])
        return [labels[label] for label in set(_FAR_LABEL.findall(" ".join(block)))]
    return following


def pad_coexecution(assembly: str) -> str:
    """Adds v_nops where gfx1250's vector ALU would touch the registers of a WMMA or a transcendental that still runs.

    LLVM does so too, but overlooks the results of a v_dual pair, and may count along the longer of two paths.
    """
    lines = assembly.split("\n")
    code = [_HIGH_REGISTER.sub(r"\1", line.partition(";")[0].strip()) for line in lines]
    labels = _labels(code)
    padding: dict[int, int] = defaultdict(int)
    for first, text in enumerate(code):
        if not (slots := _busy_slots(text)):
            continue
        stack, seen = [(first + 1, 0)], set()
        while stack:
            index, between = place = stack.pop()
            if index == len(code) or between > slots or place in seen:
                continue
            seen.add(place)
            if code[index].startswith("v_"):
                missing = _slots_needed(text, code[index], slots) - between
                padding[index], between = max(padding[index], missing), between + 1
            stack += [(successor, between) for successor in _successors(code, labels, index)]
    return "\n".join("\tv_nop\n" * padding[index] + line for index, line in enumerate(lines))


def _busy_slots(code: str) -> int:
    """The vector instructions that can issue before this one has ended."""
    if code.startswith("v_wmma"):
        return _WMMA_SLOTS.get(code.split()[0].rpartition("_")[2], 0)
    return int(bool(_TRANSCENDENTAL.match(code)))


def _slots_needed(first: str, second: str, slots: int) -> int:
    result, *sources = map(_vector_registers, first.split(",")[:3])
    if second.startswith("v_wmma") and first.startswith("v_wmma"):
        return slots + 1 if result & _vector_registers(",".join(second.split(",")[1:3])) else 0
    if _TRANSCENDENTAL.match(first) and _TRANSCENDENTAL.match(second):
        return 0
    halves = [half.partition(",") for half in second.split(" :: ")]
    written, read = (_vector_registers(" ".join(half[part] for half in halves)) for part in (0, 2))
    used = read | written if first.startswith("v_wmma") else read
    return slots if result & used or any(source & written for source in sources) else 0


def _vector_registers(text: str) -> set[tuple[str, int]]:
    return {register for register in _registers(text) if register[0] == "v"}


def break_unreplayable_clauses(assembly: str) -> str:
    """Ends a run of memory instructions with an s_nop before it overwrites one of its own addresses.

    With XNACK on, a page fault runs them all again. LLVM ends such clauses too, but looks only five instructions back.
    """
    lines: list[str] = []
    clause: str | None = None
    read: set[tuple[str, int]] = set()
    written: set[tuple[str, int]] = set()
    for line in assembly.split("\n"):
        code = line.partition(";")[0].strip()
        if memory := _MEMORY.match(code):
            result, _, sources = code.partition(",") if _RETURNS_A_VALUE.match(code) else ("", "", code)
            reads, writes = _registers(sources), _registers(result)
            if memory.lastgroup != clause or not written:
                read, written = set(), set()
            elif (read | reads) & (written | writes):
                lines.append("\ts_nop 0")
                read, written = set(), set()
            clause, read, written = memory.lastgroup, read | reads, written | writes
        elif code and not code.startswith(".") and not code.endswith(":"):
            clause = None
        lines.append(line)
    return "\n".join(lines)


_LDS_ACCESS = re.compile(r"ds_(read|write|load|store)")
_LDS_WAIT = re.compile(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_\w*dscnt (0x0|0x\w+00|0)$")


def wait_for_lds_at_barriers(assembly: str) -> str:
    """Restores a barrier's wait for the wave's own LDS accesses, wherever some path reaches it without one.

    At the head of a loop, LLVM may drop that wait as needless before it has seen the end of the loop.
    """
    lines = assembly.split("\n")
    code = [line.partition(";")[0].strip() for line in lines]
    labels = _labels(code)
    stack, seen = [index for index, text in enumerate(code) if _LDS_ACCESS.match(text)], set()
    while stack:
        index = stack.pop()
        if index in seen or _LDS_WAIT.match(text := code[index]):
            continue
        seen.add(index)
        if text == "s_barrier" or text.startswith("s_barrier_signal"):
            lines[index] = f"\t{'s_waitcnt lgkmcnt(0)' if text == 's_barrier' else 's_wait_dscnt 0x0'}\n{lines[index]}"
        else:
            stack += _successors(code, labels, index)
    return "\n".join(lines)


_LOOK_BACK = 20  # The most wait states that any hazard needs, and so how far LLVM looks.


def _wait_states(code: str) -> int:
    return int(code.split()[1], 0) + 1 if code.startswith("s_nop") else int(not code.endswith(":"))


def _longest_wait(first: str, second: str) -> int:
    """No less than the wait states that must lie between two instructions."""
    shared = _registers(first.replace("vcc", "s[106:107]")) & _registers(second.replace("vcc", "s[106:107]"))
    if not shared or first.startswith("s_") or second.startswith("s_"):
        return 0
    if first.startswith("v_mfma"):
        accumulates = first.partition(",")[0] == second.partition(",")[0]
        return 0 if accumulates else 12 if "_16x16x" in first else _LOOK_BACK
    return 5 if first.startswith("v_") and any(file == "s" for file, _ in shared) else 3


def _branches_after(code: list[str], branch: int) -> int:
    """In the same block. They do not run if this one is taken, but LLVM counts a whole block."""
    following = takewhile(lambda text: text.startswith(_NEAR_JUMPS), code[branch + 1 : branch + 3])
    return 0 if code[branch].startswith(_ENDS_PATH) else len(list(following))


def _path_lengths(code: list[str], labels: dict[str, int], branch: int) -> dict[int, set[int]]:
    """The wait states from before a branch to each line near it, by every path and as LLVM counts that path."""
    lengths: dict[int, set[int]] = defaultdict(set)
    stack = [(branch, 0)]
    while stack:
        index, length = stack.pop()
        if length <= 2 * _LOOK_BACK and length not in lengths[index]:
            lengths[index].add(length)
            length += _wait_states(code[index])
            for successor in _successors(code, labels, index):
                skipped = 0 if successor == index + 1 else _branches_after(code, index)
                stack += [(successor, length + extra) for extra in range(skipped + 1)]
    return lengths


def pad_shorter_paths(assembly: str) -> str:
    """Adds an s_nop where two paths of different length lead from an instruction to one that may have to wait for it.

    LLVM's search for hazards enters each block once, so it may count the wait states of the longer path.
    """
    lines = assembly.split("\n")
    stripped = (line.partition(";")[0].strip() for line in lines)
    listed = {n: text for n, text in enumerate(stripped) if text.endswith(":") or text[:1].isalpha()}
    numbers, code = list(listed), list(listed.values())
    labels = _labels(code)
    padding: dict[int, int] = defaultdict(int)
    for branch in (index for index, text in enumerate(code) if text.startswith(_NEAR_JUMPS)):
        for second, lengths in _path_lengths(code, labels, branch).items():
            if len(lengths) == 1 or second == branch:
                continue
            first, gap, spread = branch - 1, min(lengths), max(lengths) - min(lengths)
            while first >= 0 and gap < _LOOK_BACK and not code[first].startswith(_ENDS_PATH):
                missing = min(spread, _longest_wait(code[first], code[second]) - gap)
                padding[numbers[second]] = max(padding[numbers[second]], missing)
                first, gap = first - 1, gap + _wait_states(code[first])
    for number, missing in padding.items():
        lines[number] = "".join(f"\ts_nop {min(left, 8) - 1}\n" for left in range(missing, 0, -8)) + lines[number]
    return "\n".join(lines)


_NARROW_EXTREMUM = re.compile(r"\b(min|max)\.([us])16\s+([^,;]+),\s*([^,;]+),\s*([^,;]+);")


def widen_extrema(ptx: str) -> str:
    """Does each 16-bit min and max in 32 bits.

    LLVM narrows small tile counts to 16 bits. CUDA 13.0's ptxas merges such a max with a nearby comparison into one
    VIMNMX.U16x2 that writes both halves' results to the same predicate, and a loop that branches on it can hang.
    """

    def widened(found: re.Match[str]) -> str:
        name, sign, result, left, right = found.groups()
        return (
            f"{{ .reg .b32 a, b; cvt.{sign}32.{sign}16 a, {left}; cvt.{sign}32.{sign}16 b, {right}; "
            f"{name}.{sign}32 a, a, b; cvt.u16.u32 {result}, a; }}"
        )

    return _NARROW_EXTREMUM.sub(widened, ptx)
