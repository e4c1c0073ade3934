"""What the planner and the kernel may ask of a chip."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from rockgen.core.dtypes import DType
from rockgen.core.extents import round_up
from rockgen.passes.bits import LaneMap, powers
from rockgen.passes.targets.matrix_instructions import MatrixInstruction

SIMDS = 4  # That a workgroup's waves are dealt to: those of a compute unit, an RDNA workgroup processor or an SM.
WARPGROUP_MIN_ROWS = 33  # With fewer, wgmma does not pay.


class Erratum(Enum):
    """A fault of a chip that the pinned LLVM does not avoid. passes/workarounds.py has the conditions."""

    DUAL_SOURCE_PARITY = "a v_dual pair whose sources have the same register parity can read a stale value"
    PACKED_F32_OP_SEL = "v_pk_fma_f32 can drop the low sum where op_sel picks the high half of its second source"
    CLAUSE_REPLAY = "a page fault replays a clause of memory instructions, with any address that it has overwritten"
    COEXECUTION = "a vector instruction touches the registers of a WMMA or a transcendental that still runs"
    SHORTER_PATH = "a result is read too early on the shorter of two paths, as software must count the wait states"


class Backend(Enum):
    """LLVM's code generator, which brings the instruction set and the assembler."""

    AMDGPU = "amdgpu"
    NVPTX = "nvptx"


class DirectCopy(Enum):
    """How a 16-byte load bypasses the registers."""

    BY_WAVE = "a buffer load puts a wave's lanes side by side in LDS"
    BY_LANE = "each lane names its own source and its own place in LDS"


@dataclass(frozen=True)
class BankPhase:
    """The lanes that LDS serves together, and the bytes that its banks span."""

    lanes: LaneMap  # Lane numbers that generate the first phase under XOR.
    row_bytes: int = 128


@dataclass(frozen=True)
class TransposedRead:
    """An LDS read that turns rows of 16-bit elements into a column per lane."""

    elements: int  # What each lane addresses, and what it receives.
    # For the low lane bits, whose data each one selects: (column, inner group, element). Higher bits select their own.
    address_lanes: tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class PingPong:
    """What the schedule of that name must know of a chip's timing. The cycle model has the figures behind these."""

    ahead: int  # Products that cover the latency of LDS twice.
    # Both are 0 where a product leaves no cycles open to vector instructions.
    covering_head_dims: int = 0  # K's and V's together, in 16 bits, from which the products outlast the softmax.
    pace: int = 0  # With this many other vector instructions each, transcendentals just fill those cycles.
    # Where only workgroups of two waves to a SIMD gain, and the usual tiles do not make those: a wave's rows.
    wave_rows: int = 0
    long_tiles: tuple[int, ...] = ()  # Keys that it prefers to the target's usual ones, where LDS holds them.


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str  # Whose driver launches the kernels.
    backend: Backend
    wave_size: int
    compute_units: int  # Of the usual card; -num_cu overrides it.
    lds_bytes: int  # The most that one workgroup can have.
    registers: int  # Per lane, with two waves on a SIMD.
    max_registers: int  # Per lane, with one.
    l2_bytes: int  # Of one chiplet.
    matrix_instructions: tuple[MatrixInstruction, ...]  # Best first.
    chiplets: int = 1
    product_rate: int = 128  # The 16-bit multiplications of a SIMD in a cycle.
    register_file: int = 512  # Per lane, shared by the waves on a SIMD.
    register_granule: int = 8
    max_waves: int = 8  # On a SIMD.
    lds_pools: int = 1  # How many times lds_bytes the SIMDs share.
    wave_counts: tuple[int, ...] = (8, 4)  # That a default's workgroup may have, best first.
    tile_keys: tuple[int, ...] = (64, 32, 16)  # That a default's tile may have, best first.
    read_phases: dict[int, BankPhase] = field(default_factory=dict, hash=False)  # By access width, where irregular.
    write_row_bytes: int = 128  # What the banks span for a write.
    buffer_loads: bool = False  # Loads through a descriptor, which give zeros past its size.
    buffer_flags: int = 0  # That descriptor's last word.
    packed_f32: bool = False  # One instruction does two f32 multiplies or adds.
    packed_conversions: tuple[DType, ...] = ()  # Types that two f32 round to in one instruction.
    dot_products: tuple[DType, ...] = ()  # Types with a two-element dot product into f32.
    lane_swaps: tuple[int, ...] = ()  # XOR distances that a vector instruction crosses without LDS.
    pairs_need_two_banks: bool = False  # Two vector instructions issue as one only if they share no register bank.
    flushes_denormals: bool = False  # In the 16-bit operands of matrix instructions and dot products.
    read_ahead_words: int = 0  # Per lane, that LDS reads fill ahead of the products. 0: the assembler's choice.
    reads_per_fence: int = 4  # Between the points that ptxas moves no product across. Fewer cost speed; more spill.
    ping_pong: PingPong | None = None
    transposed_read: TransposedRead | None = None
    direct_copy: DirectCopy | None = None
    native_fp8: DType | None = None  # The e4m3 format that an instruction widens.
    warpgroups: bool = False  # wgmma and TMA.
    tall_waves: bool = False  # LDS keeps up with the matrix unit only if each read serves two instructions' rows.
    spares_registers: bool = False  # Q may wait in LDS, and addresses are computed anew rather than kept.
    has_tanh: bool = False  # As one instruction, which is less accurate than f32.
    eviction_hints: bool = False  # A copy can tell L2 to drop its lines before any others.
    early_launch: bool = False  # A kernel may start while the one before it still runs.
    dynamic_lds: bool = False  # LDS is asked for at launch, as CUDA grants more than 48 KiB in no other way.
    grid_in_threads: bool = False  # The driver counts a grid in threads, in 32 bits, and not in workgroups.
    ptx_version: int | None = None  # Ten times the oldest that has the chip, so that any of its drivers loads it.
    streams_decode: bool = False  # Decode gains more by reading each key once than by a second wave on a SIMD.
    splits_in_rounds: bool = False  # Decode is fastest with one round of resident workgroups, or with many.
    errata: tuple[Erratum, ...] = ()

    def bank_phase(self, width: int, write: bool) -> BankPhase:
        if not write and width in self.read_phases:
            return self.read_phases[width]
        row_bytes = self.write_row_bytes if write else 128
        return BankPhase(powers(min(row_bytes // max(width, 4), 32)), row_bytes)

    def waves_per_simd(self, waves: int, registers: int, lds_bytes: int) -> float:
        """The occupancy of workgroups of `waves` waves."""
        by_registers = min(self.register_file // round_up(max(registers, 1), self.register_granule), self.max_waves)
        workgroups = min(by_registers * SIMDS // waves, self.lds_pools * self.lds_bytes // max(lds_bytes, 1))
        return workgroups * waves / SIMDS

    @property
    def bank_row_bytes(self) -> int:
        return max([128, *(phase.row_bytes for phase in self.read_phases.values())])
