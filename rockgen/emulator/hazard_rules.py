"""The dependencies that each chip leaves to software, as tables.

They come from the ISA manuals ("Manually Inserted Wait States", "Dependency Resolution", "WMMA data hazards") and from
LLVM's GCNHazardRecognizer and AMDGPUWaitSGPRHazards. Instructions that the emulator does not run have no rules.
`hazard_roles` says which instructions play the roles that the rules name.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from rockgen.emulator.hazard_roles import Actor
from rockgen.emulator.targets import Target


class Rule(NamedTuple):
    """Where the registers of the two roles overlap, `distance` must lie between the instructions."""

    first: str
    second: str
    distance: int
    unit: str = "wait state"  # the role that counts towards the distance
    ended_by: tuple[tuple[str, int], ...] = ()  # or else so many instructions of one of these roles
    unless: Callable[[Actor, Actor], bool] | None = None
    hidden_by: str = ""  # a role between the two that takes its registers out of the hazard


def _same_opcode(first: Actor, second: Actor) -> bool:
    return first.instruction.mnemonic == second.instruction.mnemonic


def _same_registers(first: Actor, second: Actor) -> bool:
    return first.roles["VALU write"] == second.roles["MFMA read of SrcC"]


def _accumulates(first: Actor, second: Actor) -> bool:
    """An MFMA forwards its whole result to the SrcC of another of the same opcode (llvm/llvm-project#218363)."""
    return _same_opcode(first, second) and _same_registers(first, second)


_GFX9 = (
    Rule("s_setreg", "s_setreg", 2),
    Rule("SALU write", "read of M0 by a load to LDS", 1),
    Rule("VALU write of an SGPR", "VMEM read", 5),
    Rule("VALU write of an SGPR", "lane select", 4),
    Rule("VALU write of an SGPR", "v_div_fmas", 4),
    Rule("VALU write of EXEC", "DPP instruction", 5),
    Rule("VALU write of EXEC", "MFMA", 4),
    Rule("VALU write", "DPP operand", 2),
    Rule("non-matrix VALU write", "MFMA read of SrcA or SrcB", 2),
)
_CDNA = (
    *_GFX9,
    Rule("non-matrix VALU write", "MFMA read of SrcC", 2),
    Rule("dot product's write", "dot product's read of SrcA or SrcB", 3),
    Rule("dot product's write", "VALU or memory access", 3, unless=_same_opcode),
    Rule("dot product's write", "MFMA read of SrcA or SrcB", 3),
    Rule("dot product's write", "MFMA read of SrcC", 3),
)

# gfx908's MFMAs write only AGPRs, which only v_accvgpr_read and v_accvgpr_write reach.
_CDNA1 = (
    *_GFX9,
    Rule("wide store's data", "VALU write", 1),
    Rule("VALU write of EXEC", "v_accvgpr_write", 4),
    Rule("non-matrix VALU write", "v_accvgpr_write's source", 2),
    Rule("v_accvgpr_write's result", "MFMA read of SrcC", 1),
    Rule("v_accvgpr_write's result", "MFMA read of SrcA or SrcB", 3),
    Rule("v_accvgpr_write's result", "v_accvgpr_read's source", 3),
    Rule("v_accvgpr_read's result", "VMEM read", 2),
    Rule("v_accvgpr_read's result", "LDS read", 2),
    Rule("MFMA write", "MFMA read of SrcA or SrcB", 4),
    Rule("MFMA write", "MFMA read of SrcC", 2, unless=_same_registers),
    *(
        rule
        for passes in (8, 16)
        for rule in (
            Rule(f"{passes}-pass MFMA's write", "v_accvgpr_read's source", passes + 2),
            Rule(f"{passes}-pass MFMA's write", "v_accvgpr_write's result", passes - 1),
            Rule(f"{passes}-pass MFMA's read of SrcC", "v_accvgpr_write's result", passes - 3),
        )
    ),
)
_CDNA2 = (*_CDNA, Rule("wide store's data", "VALU write", 1))
_CDNA3 = (
    *_CDNA,
    Rule("wide store's data", "VALU write", 2),
    Rule("wide store's data (SGPR offset)", "VALU write", 1),  # The manuals say 0; LLVM measured 1.
    Rule("VALU write of an SGPR", "VALU read", 2),
    Rule("VALU write of EXEC", "lane access", 4),
    Rule("VALU write", "v_readlane's source", 1),
    Rule("transcendental's write", "non-transcendental VALU read", 1),
    Rule("write shifted by op_sel or SDWA", "VALU read", 1),
    Rule("write shifted by op_sel or SDWA", "VALU write", 1),
)
_CDNA4 = (*_CDNA3, Rule("VALU write of EXEC", "permlane", 4), Rule("VALU write", "permlane operand", 2))

# Wait states after an MFMA, by its unit and passes. The columns: its result is read as an overlapping SrcC by XDL; the
# same by SGEMM; its result is used in any other way; its own SrcC is overwritten.
_MfmaWaits = Mapping[tuple[str, int], tuple[int, int, int, int]]
_MFMA_CDNA2: _MfmaWaits = {
    ("XDL", 8): (8, 8, 11, 7),
    ("XDL", 16): (16, 16, 19, 15),
    ("SGEMM", 8): (8, 8, 11, 7),
    ("SGEMM", 16): (16, 16, 19, 15),
}
_MFMA_CDNA3: _MfmaWaits = {
    ("XDL", 4): (5, 5, 7, 3),
    ("XDL", 8): (9, 9, 11, 7),
    ("SGEMM", 8): (0, 8, 10, 0),
    ("SGEMM", 16): (0, 16, 18, 0),
}
_MFMA_CDNA4: _MfmaWaits = {
    **_MFMA_CDNA3,
    ("XDL", 4): (6, 6, 8, 3),
    ("XDL", 8): (10, 10, 12, 7),
    ("XDL", 16): (18, 18, 20, 15),
}


def _mfma(table: _MfmaWaits) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for (unit, passes), (xdl_addend, sgemm_addend, result, overwrite) in table.items():
        mfma = f"{passes}-pass {unit} MFMA's"
        after_write = partial(Rule, f"{mfma} write", hidden_by="MFMA write")
        rules += (
            after_write("XDL read of SrcC", xdl_addend, unless=_accumulates),
            after_write("SGEMM read of SrcC", sgemm_addend, unless=_accumulates),
            after_write("MFMA read of SrcA or SrcB", result),
            after_write("VALU or memory access", result),
            Rule(f"{mfma} read of SrcC", "write by VALU or load", overwrite),
        )
    return tuple(rule for rule in rules if rule.distance)


# After a page fault a whole clause runs again, so none of it may overwrite what any of it reads.
_REPLAY = tuple(
    Rule(first, second, 1, f"non-{kind} instruction")
    for kind in ("SMEM", "VMEM")
    for first, second in (
        (f"{kind} load's address", f"{kind} load's write"),
        (f"{kind} load over its own address", f"{kind} instruction"),
        (f"{kind} load", f"{kind} load over its own address"),
    )
)

_RDNA = (
    Rule("WMMA write", "WMMA read of A or B", 1, "VALU instruction"),
    Rule("VALU write of EXEC", "permlane", 1, "non-v_nop VALU instruction"),
    Rule("any instruction but s_nop", "release of the VGPRs", 1),
)
_VGPR_WAITS = (("depctr_va_vdst(0)", 1), ("VMEM instruction", 1), ("LDS instruction", 1), ("transcendental", 2))
_RDNA3 = (*_RDNA, Rule("transcendental's write", "VALU read", 6, "VALU instruction", _VGPR_WAITS))


def _sgpr_wait(first: str, second: str, counter: str, *ended_by: str) -> Rule:
    """Once the VALU has read a pair of SGPRs, later writes to that pair have no interlock."""
    ends = tuple((role, 1) for role in ("buffer instruction", "SMEM instruction", *ended_by))
    return Rule(f"{first} that the VALU has read", second, 1, f"depctr_{counter}(0)", ends)


_RDNA4 = (
    *_RDNA,
    _sgpr_wait("SALU write of an SGPR", "SALU or VALU read", "sa_sdst"),
    _sgpr_wait("SALU write of a VCC", "SALU or VALU read", "sa_sdst", "write of VCC"),
    _sgpr_wait("VALU write of an SGPR", "VALU read", "va_sdst", "SALU read of an SGPR"),
    _sgpr_wait("VALU write of a VCC", "VALU read", "va_vcc", "SALU read of VCC", "write of VCC"),
)


def _coexecution(cycles: int) -> tuple[Rule, ...]:
    """gfx1250's vector ALU goes on while a WMMA runs, and has no interlock with it."""
    wmma, slots = f"{cycles}-cycle WMMA's", {4: 1, 8: 4, 16: 8}[cycles]
    return (
        Rule(f"{wmma} write", "WMMA read of A or B", slots + 1, "VALU instruction"),
        Rule(f"{wmma} write", "co-executing VALU access", slots, "VALU instruction"),
        Rule(f"{wmma} read of A or B", "co-executing VALU write", slots, "VALU instruction"),
    )


_GFX1250 = (
    *(rule for cycles in (4, 8, 16) for rule in _coexecution(cycles)),
    Rule("transcendental's write", "non-transcendental VALU read", 1, "VALU instruction"),
    Rule("transcendental's read", "co-executing VALU write", 1, "VALU instruction"),
)

_RULES = {
    "gfx908": _CDNA1,
    "gfx90a": _CDNA2 + _mfma(_MFMA_CDNA2),
    "gfx942": _CDNA3 + _mfma(_MFMA_CDNA3),
    "gfx950": _CDNA4 + _mfma(_MFMA_CDNA4),
    "gfx103": (),  # RDNA 2 interlocks everything that the emulator runs.
    "gfx110": _RDNA3,
    "gfx115": _RDNA,
    "gfx120": _RDNA4,
    "gfx125": _GFX1250,
}


def rules_of(target: Target) -> tuple[Rule, ...]:
    return _RULES[target.family] + (_REPLAY if target.may_replay else ())
