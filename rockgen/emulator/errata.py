"""Instructions that some chips execute wrongly, wherever they stand."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rockgen.emulator.assembly import KernelText
from rockgen.emulator.instructions import Decoded
from rockgen.emulator.operands import Operand, Syntax, register_bits


class Erratum(NamedTuple):
    targets: tuple[str, ...]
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
        ("gfx1100", "gfx1101", "gfx1151"),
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
        ("gfx1100", "gfx1101"),
        ("v_mad_u64_u32", "v_mad_i64_i32"),
        _overwrites_a_factor,
        "forwards a wrong value where the result overlaps a factor (LLVM's MADIntraFwdBug)",
    ),
)


def find_errata(kernel: KernelText, code: Sequence[Decoded]) -> list[str]:
    errata = [erratum for erratum in _ERRATA if kernel.target.name in erratum.targets]
    return [
        f"{step.instruction}: erratum: {kernel.target.name} {erratum.effect}"
        for step in code
        for erratum in errata
        if step.instruction.mnemonic.startswith(erratum.mnemonics) and erratum.applies(kernel, step)
    ]
