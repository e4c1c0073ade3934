"""Triton kernels compiled for AMD targets with no GPU: the benchmark's peer, and the emulator's outside witness."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

LOG2_E = math.log2(math.e)
_TRITON_TYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "i8": "i8", "i32": "i32"}
_TRITON_TYPES |= {"e4m3": "fp8e4nv", "e5m2": "fp8e5", "e4m3fnuz": "fp8e4b8", "e5m2fnuz": "fp8e5b16"}


@dataclass(frozen=True)
class TritonKernel:
    """A compiled kernel and what its launch needs."""

    name: str
    assembly: str
    binary: bytes
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_lds: int
    llvm_ir: str

    def arguments(self, addresses: Sequence[int]) -> bytes:
        """Packs the tensors' addresses, then the two null scratch pointers that Triton appends."""
        return struct.pack(f"<{len(addresses) + 2}Q", *addresses, 0, 0)


def compile_kernel(
    function: Any,
    arch: str,
    pointers: dict[str, str],
    constants: dict[str, Any],
    grid: tuple[int, int, int],
    *,
    buffer_loads: bool = True,
    **options: Any,
) -> TritonKernel:
    """Compiles `function`, whose leading parameters are `pointers` (name to element type) and the rest `constants`.

    Pointers get the hints that Triton's launcher gives an aligned tensor; `buffer_loads` adds "under 2 GB".
    """
    lanes = 64 if arch.startswith("gfx9") else 32
    signature = {name: "*" + _TRITON_TYPES[dtype] for name, dtype in pointers.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    hints = [["tt.divisibility", 16]] + ([["tt.pointer_range", 32]] if buffer_loads else [])
    source = ASTSource(function, signature, constants, {(index,): hints for index in range(len(pointers))})
    compiled = triton.compile(source, target=GPUTarget("hip", arch, lanes), options=options)
    block = (compiled.metadata.num_warps * lanes, 1, 1)
    assembly, binary = compiled.asm["amdgcn"], compiled.asm["hsaco"]
    return TritonKernel(
        compiled.metadata.name, assembly, binary, grid, block, compiled.metadata.shared, compiled.asm["llir"]
    )


@triton.jit
def _matmul(  # type: ignore[no-untyped-def]
    a, b, c,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), c.dtype.element_ty)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + depth[None, :], (rows < M) & (depth[None, :] < K), 0.0)
        right = tl.load(b + depth[:, None] * N + columns, (depth[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=c.dtype.element_ty)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(
    arch: str,
    dtype: str,
    m: int,
    n: int,
    k: int,
    *,
    tile: tuple[int, int, int] = (64, 64, 32),
    warps: int = 4,
    stages: int = 2,
    **options: Any,
) -> TritonKernel:
    """c[m,n] = a[m,k] @ b[k,n], all contiguous; c is i32 for i8 and f32 otherwise."""
    pointers = {"a": dtype, "b": dtype, "c": "i32" if dtype == "i8" else "f32"}
    constants = {"M": m, "N": n, "K": k, "BLOCK_M": tile[0], "BLOCK_N": tile[1], "BLOCK_K": tile[2]}
    grid = (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]), 1)
    return compile_kernel(_matmul, arch, pointers, constants, grid, num_warps=warps, num_stages=stages, **options)


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    total, peak, weight, query, k, v, rows, first, last,
    SEQ_Q: tl.constexpr, SEQ_K: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, BLOCK_N: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Folds keys [first, last) into the running softmax. Only EDGE tiles pay for masks."""
    dims = tl.arange(0, DIM)
    keys = tl.arange(0, BLOCK_N)
    for start in range(first, last, BLOCK_N):
        key_tile = k + start * DIM + (keys[None, :] * DIM + dims[:, None])
        value_tile = v + start * DIM + (keys[:, None] * DIM + dims[None, :])
        if EDGE:
            present = start + keys < SEQ_K
            scores = tl.dot(query, tl.load(key_tile, present[None, :], 0.0), input_precision="ieee")
            visible = present[None, :]
            if CAUSAL:
                visible = visible & (start + keys[None, :] <= rows[:, None])
            scores = tl.where(visible, scores, float("-inf"))
            values = tl.load(value_tile, present[:, None], 0.0)
        else:
            scores = tl.dot(query, tl.load(key_tile), input_precision="ieee")
            values = tl.load(value_tile)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        probabilities = tl.math.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.math.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(probabilities, 1)
        total = tl.dot(probabilities.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return total, peak, weight


@triton.jit
def _flash_attention(  # type: ignore[no-untyped-def]
    q, k, v, o,
    GROUP: tl.constexpr, SEQ_Q: tl.constexpr, SEQ_K: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    rows = first_row + tl.arange(0, BLOCK_M)
    tile = head * (SEQ_Q * DIM) + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    present = rows[:, None] < SEQ_Q
    query = tl.load(q + tile, present, 0.0)
    k += head // GROUP * (SEQ_K * DIM)
    v += head // GROUP * (SEQ_K * DIM)
    total = tl.zeros((BLOCK_M, DIM), tl.float32)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    weight = tl.zeros((BLOCK_M,), tl.float32)
    if CAUSAL:
        whole = tl.minimum(first_row, SEQ_K) // BLOCK_N * BLOCK_N
        last = tl.minimum(first_row + BLOCK_M, SEQ_K)
    else:
        whole = SEQ_K // BLOCK_N * BLOCK_N
        last = SEQ_K
    total, peak, weight = _attend(
        total, peak, weight, query, k, v, rows, 0, whole, SEQ_Q, SEQ_K, DIM, SCALE, CAUSAL, BLOCK_N, False
    )
    if CAUSAL or SEQ_K % BLOCK_N != 0:
        total, peak, weight = _attend(
            total, peak, weight, query, k, v, rows, whole, last, SEQ_Q, SEQ_K, DIM, SCALE, CAUSAL, BLOCK_N, True
        )
    tl.store(o + tile, (total * (1.0 / weight)[:, None]).to(o.dtype.element_ty), present)


def flash_attention(
    arch: str,
    dtype: str,
    *,
    batch: int,
    heads_q: int,
    heads_kv: int,
    seq_q: int,
    seq_k: int,
    head_dim: int,
    causal: bool = False,
    tile: tuple[int, int] = (128, 64),
    warps: int = 4,
    stages: int = 1,
    **options: Any,
) -> TritonKernel:
    """o = softmax(q @ k.T / sqrt(head_dim)) @ v on contiguous [batch, heads, seq, head_dim]; arguments q, k, v, o.

    `causal` lets row i see keys 0..i. `options` go to Triton: waves_per_eu, matrix_instr_nonkdim, kpack.
    """
    constants = {
        "GROUP": heads_q // heads_kv,
        "SEQ_Q": seq_q,
        "SEQ_K": seq_k,
        "DIM": head_dim,
        "SCALE": LOG2_E / math.sqrt(head_dim),
        "CAUSAL": causal,
        "BLOCK_M": tile[0],
        "BLOCK_N": tile[1],
    }
    grid = (triton.cdiv(seq_q, tile[0]), batch * heads_q, 1)
    pointers = dict.fromkeys("qkvo", dtype)
    return compile_kernel(
        _flash_attention, arch, pointers, constants, grid, num_warps=warps, num_stages=stages, **options
    )
