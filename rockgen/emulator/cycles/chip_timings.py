"""The cycles that each family of chips takes. No figure is fitted to a kernel. The sources are:

[calculator]  ROCm/amd_matrix_instruction_calculator: `cycles`, `coexec` and `coexec_delay` of each instruction
[LLVM]        llvm/lib/Target/AMDGPU: the latencies in SISchedule.td, and `isNeverCoissue`
[tutorials]   ROCm/gfx950-gluon-tutorials: docs/lds_throughput.md, and the READMEs of attention and v8_sliceMN
[profiler]    ROCm Compute Profiler's performance model: the scheduler
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rockgen.emulator.faults import EmulatorError

SIMDS = 4  # That a workgroup's waves are dealt to.
_MATRIX = re.compile(r"v_(?:mfma|wmma)_(?:scale_)?[a-z]+[0-9]+_([0-9x]+)_?([a-z][a-z0-9]*)(_1k)?")


class MatrixCycles(NamedTuple):
    busy: int
    closed: int  # The first of them, in which no vector instruction can issue.


def _forms(busy: int, closed: int, *names: str) -> dict[str, MatrixCycles]:
    return dict.fromkeys(names, MatrixCycles(busy, closed))


def _mfma(busy: int, closed: int | None, depth: int, *types: str) -> dict[str, MatrixCycles]:
    """The 32x32 forms, and the 16x16 ones, which are twice as deep and take half as long. None: closed throughout."""
    return {
        f"{size}x{size}x{depth * 32 // size}_{element}": MatrixCycles(cycles, closed or cycles)
        for size, cycles in ((32, busy), (16, busy // 2))
        for element in types
    }


@dataclass(frozen=True)
class Timing:
    family: str
    matrix: Mapping[str, MatrixCycles] = field(repr=False)  # By shape and type. [calculator]
    # Between a SIMD's turns. In each it issues one instruction of each kind, from different waves. [profiler]
    turn: int = 4
    transcendental: int = 16  # [LLVM]
    has_transcendental_unit: bool = False  # Else they hold the vector unit for all their cycles.
    exclusive: tuple[str, ...] = ("v_dot", "v_pk_fma_f32", "v_pk_mul_f32", "v_pk_add_f32")  # Wait for an MFMA. [LLVM]
    vector_latency: int = 0  # Where the hardware waits for results. Elsewhere the code has s_nops for that.
    transcendental_latency: int = 0
    taken_branch: int = 32  # [LLVM]
    scalar_load_latency: int = 20  # [LLVM]
    memory_latency: int = 320  # [LLVM]
    memory_bytes: int = 64  # In a cycle, through a compute unit's L1 cache. [tutorials]
    memory_queue: int = 3  # Instructions of one SIMD that may wait for that cache: four have 12 places. [tutorials]
    lds_latency: int = 50  # After the banks have served it. [tutorials]
    lds_queue: int = 4  # Instructions of one SIMD that may wait for the banks: a pair has 8 places. [tutorials]
    simds_per_unit: int = 4  # That share those banks and that cache.

    def matrix_cycles(self, mnemonic: str) -> MatrixCycles:
        found = _MATRIX.match(mnemonic)
        form = f"{found[1]}_{found[2].replace('bf8', 'fp8')}" if found else ""
        if form not in self.matrix:
            raise EmulatorError(f"the cycle model has no figure for {mnemonic} on {self.family}")
        return self.matrix[form]


_CDNA1 = Timing("CDNA 1", _mfma(64, 8, 8, "f16", "i8") | _mfma(64, 8, 4, "bf16") | _mfma(64, 8, 2, "f32"))
_CDNA2 = Timing("CDNA 2", _mfma(64, 4, 8, "f16", "bf16", "i8") | _mfma(64, 4, 4, "bf16") | _mfma(64, 4, 2, "f32"))
_CDNA3 = Timing(
    "CDNA 3",
    _mfma(32, 4, 8, "f16", "bf16")
    | _mfma(32, 4, 16, "i8", "fp8")
    | _mfma(32, 4, 4, "xf32")
    | _mfma(64, None, 2, "f32"),
)
# The calculator lacks it. The new forms' cycles are [LLVM]'s, and the closed ones and the transcendentals' [tutorials].
_CDNA4 = Timing(
    "CDNA 4",
    {**_CDNA3.matrix, **_mfma(32, 8, 16, "f16", "bf16"), **_mfma(32, 8, 32, "i8"), **_mfma(64, 8, 64, "f8f6f4")},
    transcendental=8,
)
# A wave of 32 lanes issues in one cycle. The figures of LDS and the cache are CDNA's, for want of others.
_RDNA3 = Timing(
    "RDNA 3",
    _forms(32, 32, "16x16x16_f16", "16x16x16_bf16", "16x16x16_iu8") | _forms(16, 16, "16x16x16_iu4"),
    turn=1,
    transcendental=4,
    has_transcendental_unit=True,
    exclusive=(),
    vector_latency=5,  # [LLVM]
    transcendental_latency=10,  # [LLVM]
    simds_per_unit=2,
)
_RDNA4 = replace(
    _RDNA3,
    family="RDNA 4",
    matrix=_forms(16, 16, "16x16x16_f16", "16x16x16_bf16")
    | _forms(8, 8, "16x16x16_iu8", "16x16x16_iu4", "16x16x32_iu4", "16x16x16_fp8"),
    transcendental_latency=9,  # [LLVM]
)
# The calculator lacks it. [LLVM] has the cycles, and as many open ones as its hazards count vector instructions.
_GFX1250 = replace(
    _RDNA4,
    family="gfx1250",
    matrix=_forms(8, 4, "16x16x32_f16", "16x16x32_bf16")
    | _forms(4, 3, "16x16x64_fp8")
    | _forms(16, 8, "16x16x64_iu8")
    | _forms(16, 16, "16x16x4_f32"),
)

TIMINGS = {
    "gfx908": _CDNA1,
    "gfx90a": _CDNA2,
    "gfx942": _CDNA3,
    "gfx950": _CDNA4,
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"), _RDNA3),
    **dict.fromkeys(("gfx1200", "gfx1201"), _RDNA4),
    "gfx1250": _GFX1250,
}


def find_timing(chip: str) -> Timing:
    if chip not in TIMINGS:
        raise EmulatorError(f"the cycle model has no figures for {chip}; it has them for {', '.join(TIMINGS)}")
    return TIMINGS[chip]
