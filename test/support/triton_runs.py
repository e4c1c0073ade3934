"""Runs Triton's kernels on the emulator, beside NumPy's result."""

from dataclasses import replace
from functools import cache
from unittest import mock

import ml_dtypes
import numpy as np
from triton._C.libtriton import amd
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from rockgen.bench import triton_kernels
from rockgen.emulator import Memory, decode

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i8": np.int8}
DTYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e4m3fnuz": ml_dtypes.float8_e4m3fnuz}
DTYPES |= {"e5m2": ml_dtypes.float8_e5m2, "e5m2fnuz": ml_dtypes.float8_e5m2fnuz}

flash_attention = cache(triton_kernels.flash_attention)


def compiled(build, arch, *arguments, **options):
    """Triton lacks RDNA 2, but its LLVM has it. So that gets gfx1100's LLVM IR, made with no matrix instruction."""
    if arch != "gfx1030":
        return build(arch, *arguments, **options)
    accelerate = amd.passes.ttgpuir.add_accelerate_matmul
    with mock.patch.object(amd.passes.ttgpuir, accelerate.__name__, lambda pm, _, *rest: accelerate(pm, arch, *rest)):
        # An option that has no effect keeps it apart from gfx1100's own kernel in Triton's cache.
        kernel = build("gfx1100", *arguments, **options, matrix_instr_nonkdim=64)
    backend = make_backend(GPUTarget("hip", "gfx1100", 32))
    source, retargeted = kernel.llvm_ir.replace("gpu11.00", "gpu10.30"), replace(backend.parse_options({}), arch=arch)
    return replace(kernel, assembly=backend.make_amdgcn(source, {}, retargeted))


def launch(kernel, inputs, outputs, assembly=None, **options):
    memory = Memory()
    addresses = [memory.map(name, array, name in outputs) for name, array in (inputs | outputs).items()]
    decoded = decode(assembly or kernel.assembly)
    # Triton does not avoid the errata. Its wait states, which are LLVM's, must pass.
    assert decoded.hazards == [] or assembly
    options = {"hazards": False} | options
    return decoded.launch(memory, kernel.arguments(addresses), kernel.grid, kernel.block, kernel.dynamic_lds, **options)


def run_attention(arch, dtype, *, edit=None, sanitize=True, **problem):
    """Returns the emulator's result, the exact one, and the counters. `edit` changes the assembly first."""
    problem = {"batch": 1, "heads_q": 4, "heads_kv": 2, "seq_q": 100, "seq_k": 150, "head_dim": 64} | problem
    kernel = compiled(flash_attention, arch, dtype, **{"tile": (64, 32), "warps": 4} | problem)
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((problem["batch"], problem[heads], problem[rows], problem["head_dim"])).astype(
            DTYPES[dtype]
        )
        for heads, rows in (("heads_q", "seq_q"), ("heads_kv", "seq_k"), ("heads_kv", "seq_k"))
    )
    o = np.full_like(q, np.nan)
    counters = launch(kernel, {"q": q, "k": k, "v": v}, {"o": o}, edit and edit(kernel.assembly), sanitize=sanitize)
    k, v = (np.repeat(x.astype(float), problem["heads_q"] // problem["heads_kv"], axis=1) for x in (k, v))
    scores = q.astype(float) @ k.swapaxes(2, 3) / np.sqrt(problem["head_dim"])
    if problem.get("causal"):
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return o.astype(float), weights @ v / weights.sum(axis=3, keepdims=True), counters
