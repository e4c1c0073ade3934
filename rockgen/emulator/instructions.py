"""Turns one instruction into a closure over the machine."""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.control_flow import BARRIERS, EXITS, is_branch
from rockgen.emulator.faults import EmulatorError, Fault
from rockgen.emulator.lanes import build_lane_move
from rockgen.emulator.machine import EXEC, SCC, VCC, Machine, Step
from rockgen.emulator.matrix import build_matrix, is_matrix
from rockgen.emulator.memory_instructions import build_global_access, build_lds_access
from rockgen.emulator.operands import Decoder, Syntax
from rockgen.emulator.packed import build_packed
from rockgen.emulator.scalar import build_scalar
from rockgen.emulator.vector import build_vector
from rockgen.emulator.waits import Entry, Queue, is_wait, parse_wait

MAX_OPERAND_CHARACTERS = 400
_BUILDERS = {
    "valu": (build_vector, build_packed, build_lane_move),
    "salu": (build_scalar,),
    "matrix": (build_matrix,),
    "lds": (build_lds_access, build_lane_move),
    "vmem": (build_global_access,),
    "smem": (build_global_access,),
}
# These change only timing or caches, and the emulator has neither.
_HINTS = {"s_nop", "v_nop", "s_sleep", "s_setprio", "s_clause", "s_delay_alu", "s_waitcnt_depctr", "s_wait_alu"}
_HINTS |= {"s_set_inst_prefetch_distance", "s_inst_prefetch", "s_dcache_inv", "s_icache_inv", "s_code_end"}
_HINTS |= {"buffer_gl0_inv", "buffer_gl1_inv", "buffer_wbinvl1", "buffer_wbinvl1_vol", "buffer_invl2", "global_wb"}
_HINTS |= {"global_prefetch_b8", "s_set_vgpr_msb"}  # `high_registers` has applied the second
_COUNTED_HINTS = {"buffer_inv", "buffer_wbl2", "global_inv"}  # as a load is
_SET_OVERFLOW_MODE = re.compile(r"s_setreg_imm32_b32 hwreg\(HW_REG_(?:WAVE_)?MODE, 23, 1\), ([01])")
_ROUND_TO_NEAREST = re.compile(r"s_setreg_imm32_b32 hwreg\(HW_REG_(?:WAVE_)?MODE, [02], 2\), 0")  # as it is already
# gfx1250's modes for replays and for scheduling, which change only the waits that software owes.
_SET_WAIT_MODE = re.compile(r"s_setreg_imm32_b32 hwreg\(HW_REG_WAVE_(?:MODE, 25, 1\), 1|SCHED_MODE, 0, 2\), [02])")
_READ_CLUSTER = re.compile(r"s_getreg_b32 (\w+), hwreg\(HW_REG_IB_STS2, 6, 4\)")  # 0: the launch has no clusters
# The register that a conditional branch tests, and whether it branches on zero.
CONDITIONS = {"scc0": (SCC, True), "scc1": (SCC, False), "vccz": (VCC, True), "vccnz": (VCC, False)}
CONDITIONS |= {"execz": (EXEC, True), "execnz": (EXEC, False)}

# RDNA's names for CDNA's instructions.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(_e32|_e64)?(_dpp|_sdwa)?$", ""),
        (r"^v_dual_", "v_"),
        (r"_(nc|num)_", "_"),
        (r"^([sv])_add_co_ci_", r"\1_addc_co_"),
        (r"^([sv])_sub(rev)?_co_ci_", r"\1_subb\2_co_"),
        (r"^(s_\w+|v_mad)_co_", r"\1_"),
        (r"^s_(and|or)_not1_", r"s_\1n2_"),
        (r"^s_(and|or)_not0_", r"s_\1n1_"),
        (r"^ds_load", "ds_read"),
        (r"^ds_store", "ds_write"),
        (r"_2addr_stride64", "2st64"),
        (r"_2addr", "2"),
        (r"^v_clz_i32_u32", "v_ffbh_u32"),
        (r"^v_ctz_i32_b32", "v_ffbl_b32"),
        (r"^v_cls_i32", "v_ffbh_i32"),
        (r"^s_ctz_", "s_ff1_"),
        (r"^s_cls_i32$", "s_flbit_i32"),
        (r"_cvt_pk_rtz_", "_cvt_pkrtz_"),
        (r"_cvt_floor_", "_cvt_flr_"),
        (r"_dx9_zero_", "_legacy_"),
    )
]


@dataclass(frozen=True, slots=True)
class Decoded:
    instruction: Instruction
    run: Step | None  # None where it does nothing, or is the scheduler's to do
    reads: int = 0
    writes: int = 0
    queue: Queue | None = None
    parts: tuple[Syntax, ...] = ()  # two for a VOPD pair, none for control instructions


@lru_cache(maxsize=2048)
def canonical_name(mnemonic: str) -> str:
    for pattern, replacement in _RENAMES:
        mnemonic = pattern.sub(replacement, mnemonic, 1)
    return mnemonic


def kind_of(mnemonic: str) -> str:
    if mnemonic.startswith("v_"):
        return "matrix" if is_matrix(mnemonic) else "valu"
    if mnemonic.startswith("ds_"):
        return "lds"
    if mnemonic.startswith(("buffer_", "global_", "flat_", "scratch_")):
        return "control" if mnemonic in _HINTS or mnemonic in _COUNTED_HINTS else "vmem"
    if mnemonic.startswith(("s_load_", "s_buffer_load_")):
        return "smem"
    if is_branch(mnemonic):
        return "branch"
    if mnemonic.startswith("s_barrier"):
        return "barrier"
    if mnemonic.startswith("s_wait"):
        return "wait"
    return "control" if mnemonic in _HINTS or mnemonic in (*EXITS, "s_sendmsg") else "salu"


def decode_instruction(kernel: KernelText, instruction: Instruction) -> Decoded:
    try:
        if len(instruction.text) > MAX_OPERAND_CHARACTERS:
            raise EmulatorError("the line is too long")
        return _decode_control(kernel, instruction) or _decode_operation(kernel, instruction)
    except EmulatorError as error:
        raise EmulatorError(f"{instruction}: {error}") from None


def _decode_operation(kernel: KernelText, instruction: Instruction) -> Decoded:
    if found := _READ_CLUSTER.fullmatch(instruction.text):
        d, step = _build(kernel, instruction, "s_mov_b32", f"{found[1]}, 0")
        return Decoded(instruction, step, d.reads, d.writes, parts=(d.syntax,))
    operands, paired, partner = instruction.operands.partition(" :: ")
    d, step = _build(kernel, instruction, instruction.mnemonic, operands)
    if not paired:
        step = _updating_exec(step) if d.writes >> EXEC & 3 else step
        return Decoded(instruction, step, d.reads, d.writes, d.queue, (d.syntax,))
    mnemonic, _, operands = partner.partition(" ")
    other, other_step = _build(kernel, instruction, mnemonic, operands)
    if not instruction.mnemonic.startswith("v_dual_") or not mnemonic.startswith("v_dual_"):
        raise EmulatorError("only v_dual instructions come in pairs")
    register = d.register(d.operands[0], 1, "v", write=True)
    pair = _dual(step, other_step, register if d.writes & other.reads else None)
    return Decoded(instruction, pair, d.reads | other.reads, d.writes | other.writes, parts=(d.syntax, other.syntax))


def _build(kernel: KernelText, instruction: Instruction, mnemonic: str, operands: str) -> tuple[Decoder, Step]:
    d = Decoder(kernel, instruction, canonical_name(mnemonic), operands)
    for build in _BUILDERS.get(kind_of(d.name), ()):
        if step := build(d):
            d.finish()
            return d, step
    raise EmulatorError(f"unknown instruction for {kernel.target.name}")


def _dual(first: Step, second: Step, shared: int | None) -> Step:
    """VOPD. Where the second half reads `shared`, the destination of the first, it gets the old value."""

    def run(m: Machine) -> None:
        if shared is None:
            first(m)
            second(m)
            return
        old = m.v[shared, m.rows].copy()
        first(m)
        new = m.v[shared, m.rows].copy()
        m.v[shared, m.rows] = old
        second(m)
        m.v[shared, m.rows] = new

    return run


def _updating_exec(step: Step) -> Step:
    def run(m: Machine) -> None:
        step(m)
        m.exec_changed()

    return run


def _decode_control(kernel: KernelText, instruction: Instruction) -> Decoded | None:
    mnemonic, generation = instruction.mnemonic, kernel.target.generation
    if mnemonic.startswith("s_barrier"):
        known = ("s_barrier_signal -1", "s_barrier_wait -1") if generation >= 12 else ("s_barrier",)
        if instruction.text not in known:
            raise EmulatorError(f"unknown barrier for {kernel.target.name}")
        return Decoded(instruction, _check_signalled if mnemonic == BARRIERS[1] else _signal)
    if mnemonic in _HINTS or instruction.text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)":
        return Decoded(instruction, None)
    if mnemonic in ("s_branch", "s_endpgm") or _ROUND_TO_NEAREST.fullmatch(instruction.text):
        return Decoded(instruction, None)
    if generation >= 12 and _SET_WAIT_MODE.fullmatch(instruction.text):
        return Decoded(instruction, None)
    if mnemonic == "s_trap":
        return Decoded(instruction, _trap)
    if found := _SET_OVERFLOW_MODE.fullmatch(instruction.text):
        return Decoded(instruction, lambda m: _set_overflow_mode(m, found[1] == "1"))
    if mnemonic in _COUNTED_HINTS:
        return Decoded(instruction, lambda m: m.outstanding.issue(Queue.VECTOR, Entry(0, instruction)))
    if mnemonic.startswith("s_cbranch_") and mnemonic[10:] in CONDITIONS:
        return Decoded(instruction, None, reads=1 << CONDITIONS[mnemonic[10:]][0])
    if not is_wait(mnemonic):
        return None
    limits = parse_wait(instruction, generation)

    def wait(m: Machine) -> None:
        for queue, left in limits:
            m.outstanding.wait(queue, left)

    return Decoded(instruction, wait)


def _set_overflow_mode(m: Machine, saturate: bool) -> None:
    if m.saturating is None:
        m.saturating = np.zeros(m.s.shape[1:], bool)
    m.saturating[m.rows] = saturate


def _signal(m: Machine) -> None:
    m.outstanding.after_signal = m.outstanding.visits(Queue.VECTOR, Queue.ASYNC, Queue.LDS)


def _check_signalled(m: Machine) -> None:
    if m.outstanding.after_signal is None:
        raise Fault("deadlock: waits at a barrier that the wave has not signalled")


def _trap(m: Machine) -> None:
    raise Fault("the kernel traps")
