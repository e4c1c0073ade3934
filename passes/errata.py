"""Keeps AMDGPU assembly away from the chips' faults that the pinned LLVM does not know."""

from __future__ import annotations

import re
from typing import NamedTuple

_DUAL_PAIR = re.compile(r"^([ \t]*)v_dual_(\w+) ([^:\n]+) :: v_dual_(\w+) ([^;\n]+).*$", re.MULTILINE)
_VECTOR_REGISTER = re.compile(r"v(\d+)")
# Only the multiply-add is known to fail. The multiply and the add select their halves in the same way.
_HIGH_HALF_OF_SRC1 = re.compile(r"^\s*v_pk_(?:fma|mul|add)_f32 .* op_sel:\[[01],1", re.MULTILINE)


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
