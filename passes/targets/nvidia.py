"""NVIDIA's Hopper."""

from rockgen.core.dtypes import BF16, F8_OCP, F16, F32, I8
from rockgen.passes.targets.matrix_instructions import mma
from rockgen.passes.targets.target import Backend, DirectCopy, Target, TransposedRead

SM_90A = Target(
    name="sm_90a",
    vendor="nvidia",
    backend=Backend.NVPTX,
    ptx_version=80,
    wave_size=32,
    compute_units=132,
    lds_bytes=227 << 10,
    registers=255,
    max_registers=255,
    l2_bytes=50 << 20,
    matrix_instructions=(
        mma("f32.f16.f16.f32", F16, 16),
        mma("f32.bf16.bf16.f32", BF16, 16),
        mma("s32.s8.s8.s32", I8, 32),
        mma("f32.tf32.tf32.f32", F32, 8),
    ),
    packed_conversions=(F16, BF16),
    transposed_read=TransposedRead(8, ((0, 0, 1), (0, 1, 0), (0, 2, 0), (0, 0, 2), (0, 0, 4))),
    direct_copy=DirectCopy.BY_LANE,
    native_fp8=F8_OCP,
    warpgroups=True,
    early_launch=True,
    dynamic_lds=True,
    splits_in_rounds=True,
)
