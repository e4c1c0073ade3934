"""AMD's CDNA and RDNA chips, and NVIDIA's from Ampere on."""

from dataclasses import replace

from rockgen.core.dtypes import BF16, F8_FNUZ, F8_OCP, F16, F32, I8, DType
from rockgen.passes.targets.matrix_instructions import (
    VECTOR_FMA,
    MatrixInstruction,
    mfma,
    mma,
    shared_dots,
    wmma_gfx1250,
    wmma_rdna3,
    wmma_rdna4,
)
from rockgen.passes.targets.target import Backend, BankPhase, DirectCopy, Erratum, PingPong, Target, TransposedRead

KIB, MIB = 1 << 10, 1 << 20

_CDNA_FLOATS = (
    mfma("f32.32x32x8f16", F16, 32, 8),
    mfma("f32.16x16x16f16", F16, 16, 16),
    mfma("f32.32x32x8bf16.1k", BF16, 32, 8),
    mfma("f32.16x16x16bf16.1k", BF16, 16, 16),
    mfma("f32.32x32x2f32", F32, 32, 2),
    mfma("f32.16x16x4f32", F32, 16, 4),
)
_CDNA3 = (*_CDNA_FLOATS, mfma("i32.32x32x16.i8", I8, 32, 16), mfma("i32.16x16x32.i8", I8, 16, 32))


def _mfma_fp8(dtype: DType) -> tuple[MatrixInstruction, ...]:
    """The same instructions read FNUZ on CDNA 3 and OCP on CDNA 4."""
    return mfma("f32.32x32x16.fp8.fp8", dtype, 32, 16), mfma("f32.16x16x32.fp8.fp8", dtype, 16, 32)


# A 16-byte read serves lanes 0-3 together with 20-23, and so on.
_WIDE_READS = {16: BankPhase((1, 2, 20))}

GFX90A = Target(
    name="gfx90a",
    vendor="amd",
    backend=Backend.AMDGPU,
    wave_size=64,
    compute_units=110,
    lds_bytes=64 * KIB,
    registers=256,
    max_registers=512,
    l2_bytes=8 * MIB,
    matrix_instructions=(*_CDNA_FLOATS, mfma("i32.32x32x8i8", I8, 32, 8), mfma("i32.16x16x16i8", I8, 16, 16)),
    read_phases=_WIDE_READS,
    grid_in_threads=True,
    streams_decode=True,
    buffer_loads=True,
    buffer_flags=0x00027000,
    packed_f32=True,
    flushes_denormals=True,
    ping_pong=PingPong(ahead=4, covering_head_dims=68, pace=1),
    read_ahead_words=16,
    dot_products=(F16,),
    errata=(Erratum.CLAUSE_REPLAY, Erratum.SHORTER_PATH),
)
# Its accumulators have a register file of their own, which the planner leaves as a reserve.
GFX908 = replace(
    GFX90A,
    name="gfx908",
    compute_units=120,
    max_registers=256,
    register_file=256,
    register_granule=4,
    max_waves=10,
    wave_counts=(4,),
    ping_pong=PingPong(ahead=4, covering_head_dims=90, pace=1, wave_rows=16),
    matrix_instructions=(
        *(instruction for instruction in GFX90A.matrix_instructions if instruction.dtype != BF16),
        mfma("f32.32x32x4bf16", BF16, 32, 4),
        mfma("f32.16x16x8bf16", BF16, 16, 8),
    ),
    packed_f32=False,
    flushes_denormals=False,
)
GFX942 = replace(
    GFX90A,
    name="gfx942",
    product_rate=256,
    native_fp8=F8_FNUZ,
    compute_units=304,
    chiplets=8,
    ping_pong=PingPong(ahead=8, covering_head_dims=146, pace=3, long_tiles=(128,)),
    flushes_denormals=False,
    l2_bytes=4 * MIB,
    matrix_instructions=(*_CDNA3, *_mfma_fp8(F8_FNUZ)),
    packed_conversions=(F8_FNUZ,),
)
GFX950 = replace(
    GFX942,
    name="gfx950",
    product_rate=512,
    native_fp8=F8_OCP,
    compute_units=256,
    lds_bytes=160 * KIB,
    matrix_instructions=(
        mfma("f32.32x32x16.f16", F16, 32, 16),
        mfma("f32.16x16x32.f16", F16, 16, 32),
        mfma("f32.32x32x16.bf16", BF16, 32, 16),
        mfma("f32.16x16x32.bf16", BF16, 16, 32),
        mfma("i32.32x32x32.i8", I8, 32, 32),
        mfma("i32.16x16x64.i8", I8, 16, 64),
        mfma("scale.f32.32x32x64.f8f6f4", F8_OCP, 32, 64),
        *_CDNA3,
        *_mfma_fp8(F8_OCP),
    ),
    read_phases={16: BankPhase((1, 2, 12, 20), 256), 8: BankPhase((1, 2, 4, 8, 16), 256)},
    packed_conversions=(F16, BF16, F8_OCP),
    dot_products=(F16, BF16),
    lane_swaps=(16, 32),
    ping_pong=PingPong(ahead=8, covering_head_dims=214, pace=1),
    direct_copy=DirectCopy.BY_WAVE,
    tile_keys=(128, 64, 32, 16),
    transposed_read=TransposedRead(4, ((4, 0, 0), (8, 0, 0), (0, 0, 1), (0, 0, 2))),
    errata=(Erratum.CLAUSE_REPLAY, Erratum.SHORTER_PATH, Erratum.PACKED_F32_OP_SEL),
)

_WMMA = (("f32.16x16x16.f16", F16), ("f32.16x16x16.bf16", BF16), ("i32.16x16x16.iu8", I8))

GFX1100 = Target(
    name="gfx1100",
    vendor="amd",
    backend=Backend.AMDGPU,
    wave_size=32,
    compute_units=96,
    lds_bytes=64 * KIB,
    registers=256,
    max_registers=256,
    register_file=1536,
    register_granule=24,
    max_waves=16,
    lds_pools=2,
    wave_counts=(16, 8, 4),
    l2_bytes=6 * MIB,
    matrix_instructions=(*(wmma_rdna3(*kind) for kind in _WMMA), VECTOR_FMA),
    read_phases=_WIDE_READS,
    grid_in_threads=True,
    streams_decode=True,
    buffer_loads=True,
    buffer_flags=0x31027000,
    dot_products=(F16, BF16),
    lane_swaps=(16,),
    pairs_need_two_banks=True,
    ping_pong=PingPong(ahead=3),
    read_ahead_words=16,
    errata=(Erratum.DUAL_SOURCE_PARITY,),
)
# It can widen fp8 too, but LLVM prints v_cvt_pk_f32_fp8 in a form that its own assembler refuses here.
GFX1201 = replace(
    GFX1100,
    name="gfx1201",
    product_rate=256,
    compute_units=64,
    read_phases={},
    pairs_need_two_banks=False,
    ping_pong=PingPong(ahead=4),
    errata=(),
    l2_bytes=8 * MIB,
    matrix_instructions=(*(wmma_rdna4(*kind) for kind in (*_WMMA, ("f32.16x16x16.fp8_fp8", F8_OCP))), VECTOR_FMA),
    packed_conversions=(F8_OCP,),
)

GFX1102 = replace(GFX1100, name="gfx1102", compute_units=32, register_file=1024, register_granule=16, l2_bytes=2 * MIB)
# It has nothing for bf16, which is widened to f32.
GFX1030 = replace(
    GFX1102,
    name="gfx1030",
    product_rate=64,
    compute_units=80,
    l2_bytes=4 * MIB,
    matrix_instructions=(
        shared_dots("v_dot2c_f32_f16", F16),
        shared_dots("v_dot4c_i32_i8", I8),
        shared_dots("v_fmac_f32", F32),
        VECTOR_FMA,
    ),
    tile_keys=(32, 16),
    ping_pong=None,
    read_ahead_words=8,
    dot_products=(F16,),
    pairs_need_two_banks=False,
    errata=(),
)
GFX1250 = replace(
    GFX1201,
    name="gfx1250",
    product_rate=1024,
    compute_units=256,
    chiplets=8,
    lds_bytes=320 * KIB,
    lds_pools=1,
    registers=512,
    max_registers=512,
    register_file=1024,
    register_granule=16,
    wave_counts=(8, 4),
    l2_bytes=4 * MIB,
    matrix_instructions=(
        wmma_gfx1250("f32.16x16x32.f16", F16, 32),
        wmma_gfx1250("f32.16x16x32.bf16", BF16, 32),
        wmma_gfx1250("i32.16x16x64.iu8", I8, 64),
        wmma_gfx1250("f32.16x16x64.fp8.fp8", F8_OCP, 64),
        wmma_gfx1250("f32.16x16x4.f32", F32, 4),
    ),
    read_phases={16: BankPhase((1, 2, 4, 8), 256), 8: BankPhase((1, 2, 4, 8, 16), 256)},
    write_row_bytes=256,
    buffer_flags=0,
    packed_f32=True,
    packed_conversions=(F16, BF16, F8_OCP),
    dot_products=(),
    ping_pong=PingPong(ahead=12, covering_head_dims=256, pace=2, wave_rows=32),
    tall_waves=True,
    errata=(Erratum.COEXECUTION,),
    direct_copy=DirectCopy.BY_LANE,
    transposed_read=TransposedRead(8, ((0, 0, 1), (0, 0, 2), (0, 0, 4))),
)

AMD_TARGETS = (
    GFX908,
    GFX90A,
    GFX942,
    GFX950,
    GFX1030,
    replace(GFX1030, name="gfx1031", compute_units=40, l2_bytes=3 * MIB),
    replace(GFX1030, name="gfx1032", compute_units=32, l2_bytes=2 * MIB),
    replace(GFX1030, name="gfx1033", compute_units=8, l2_bytes=MIB),
    replace(GFX1030, name="gfx1034", compute_units=16, l2_bytes=MIB),
    replace(GFX1030, name="gfx1035", compute_units=12, l2_bytes=2 * MIB),
    replace(GFX1030, name="gfx1036", compute_units=2, l2_bytes=256 * KIB),
    GFX1100,
    replace(GFX1100, name="gfx1101", compute_units=60, l2_bytes=4 * MIB),
    GFX1102,
    replace(GFX1102, name="gfx1103", compute_units=12),
    replace(GFX1102, name="gfx1150", compute_units=16),
    replace(GFX1100, name="gfx1151", compute_units=40, l2_bytes=2 * MIB),
    replace(GFX1102, name="gfx1152", compute_units=8, l2_bytes=MIB),
    replace(GFX1102, name="gfx1153", compute_units=4, l2_bytes=MIB),
    replace(GFX1201, name="gfx1200", compute_units=32, l2_bytes=4 * MIB),
    GFX1201,
    GFX1250,
)

SM_80 = Target(
    name="sm_80",
    product_rate=256,
    vendor="nvidia",
    backend=Backend.NVPTX,
    ptx_version=80,
    wave_size=32,
    compute_units=108,
    lds_bytes=163 * KIB,
    registers=255,
    max_registers=255,
    l2_bytes=40 * MIB,
    matrix_instructions=(
        mma("f32.f16.f16.f32", F16, 16),
        mma("f32.bf16.bf16.f32", BF16, 16),
        mma("s32.s8.s8.s32", I8, 32),
        mma("f32.tf32.tf32.f32", F32, 8),
    ),
    packed_conversions=(F16, BF16),
    transposed_read=TransposedRead(8, ((0, 0, 1), (0, 1, 0), (0, 2, 0), (0, 0, 2), (0, 0, 4))),
    direct_copy=DirectCopy.BY_LANE,
    tall_waves=True,
    spares_registers=True,
    read_ahead_words=8,
    reads_per_fence=7,
    has_tanh=True,
    dynamic_lds=True,
    splits_in_rounds=True,
)
# LDS keeps up with its slower matrix units. On Blackwell, ptxas would also spill a tall wave.
SM_86 = replace(
    SM_80,
    name="sm_86",
    product_rate=64,
    reads_per_fence=4,
    tall_waves=False,
    compute_units=82,
    lds_bytes=99 * KIB,
    l2_bytes=6 * MIB,
)
SM_89 = replace(
    SM_86,
    name="sm_89",
    ptx_version=81,
    compute_units=128,
    l2_bytes=72 * MIB,
    packed_conversions=(F16, BF16, F8_OCP),
    native_fp8=F8_OCP,
)
SM_90A = replace(
    SM_89,
    name="sm_90a",
    product_rate=320,  # Without wgmma.
    ptx_version=80,
    compute_units=132,
    lds_bytes=227 * KIB,
    l2_bytes=50 * MIB,
    spares_registers=False,
    read_ahead_words=0,
    warpgroups=True,
    eviction_hints=True,
    early_launch=True,
)
SM_120 = replace(SM_89, name="sm_120", ptx_version=87, compute_units=170, l2_bytes=96 * MIB, early_launch=True)

NVIDIA_TARGETS = (
    SM_80,
    SM_86,
    SM_89,
    SM_90A,
    # Its ptxas takes more registers for the same code, so defaults leave it 24.
    replace(
        SM_120,
        name="sm_100",
        product_rate=320,
        registers=231,
        ptx_version=86,
        compute_units=148,
        lds_bytes=227 * KIB,
        l2_bytes=126 * MIB,
    ),
    SM_120,
)
# The driver compiles PTX for any later chip, so these take that of an older one with as much shared memory.
NVIDIA_SIBLINGS = {
    "sm_87": "sm_80",
    "sm_90": "sm_90a",
    "sm_101": "sm_100",
    "sm_103": "sm_100",
    "sm_110": "sm_100",
    "sm_121": "sm_120",
}
