"""The same counts for Triton's flash attention, compiled now in several configurations."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

import numpy as np

from rockgen.bench.amd_counts import (
    EMULATED_KEYS,
    PREFILL,
    DecodeCounts,
    PrefillCounts,
    conflicts_in_loop,
    count_loop,
    describe_tile,
    matrix_busy,
)
from rockgen.bench.shapes import Shape
from rockgen.bench.triton_kernels import TritonKernel, flash_attention
from rockgen.emulator import Counters, Memory, decode
from rockgen.frontends.problem import Problem
from rockgen.passes.targets import Target

TRITON = "Triton"


@dataclass(frozen=True)
class Configuration:
    rows: int
    keys: int
    waves: int
    stages: int

    def compile(self, target: Target, problem: Problem) -> TritonKernel:
        return flash_attention(
            target.name, problem.dtype, batch=problem.g, heads_q=problem.num_heads_q, heads_kv=problem.num_heads_kv,
            seq_q=problem.seq_len_q, seq_k=problem.seq_len_k, head_dim=problem.head_dim_qk, tile=(self.rows, self.keys),
            warps=self.waves, stages=self.stages, waves_per_eu=2, enable_fp_fusion=True,
        )  # fmt: skip


# By wave size. They include the tiles that rockgen picks.
PREFILL_CONFIGURATIONS = {
    64: [(128, 64, 4, 1), (256, 64, 8, 1), (256, 64, 8, 2), (256, 128, 8, 1), (256, 128, 8, 2), (256, 32, 8, 2)],
    32: [(128, 32, 8, 1), (128, 64, 8, 1), (256, 32, 16, 1), (256, 64, 16, 1), (256, 32, 16, 2), (256, 64, 16, 2)],
}
DECODE_CONFIGURATION = Configuration(16, 128, 4, 1)


def count_prefill(target: Target, problem: Problem = PREFILL) -> list[PrefillCounts]:
    """Of those that fit LDS: the one with the lowest census, the lowest that does not spill, and the busiest."""
    found = (_count(target, Configuration(*sizes), problem) for sizes in PREFILL_CONFIGURATIONS[target.wave_size])
    ranked = sorted(filter(None, found), key=lambda counts: counts.loop.census)
    leanest = min(ranked, key=lambda counts: counts.loop.spills > 0)
    return list(dict.fromkeys([ranked[0], leanest, max(ranked, key=lambda counts: counts.matrix_busy)]))


def _count(target: Target, configuration: Configuration, problem: Problem) -> PrefillCounts | None:
    kernel = configuration.compile(target, problem)
    if kernel.dynamic_lds > target.lds_bytes:
        return None
    loop = count_loop(target, kernel.assembly, kernel.name, kernel.block[0], kernel.dynamic_lds)
    small = replace(problem, g=1, num_heads_q=1, num_heads_kv=1, seq_len_q=configuration.rows, seq_len_k=EMULATED_KEYS)
    sample = configuration.compile(target, small)
    counters = _emulate(sample, small)
    conflicts = conflicts_in_loop(counters, sample.assembly, sample.name)
    busy = matrix_busy(
        kernel.assembly, kernel.name, configuration.waves, (sample.assembly, counters), kernel.dynamic_lds
    )
    return PrefillCounts(target.name, TRITON, describe_tile(*astuple(configuration)), loop, conflicts, busy)


def count_decode(target: Target, shape: Shape) -> DecodeCounts:
    """For a shape with no mask. A KV head's query heads become the rows, but this kernel cannot split the keys."""
    packed = replace(shape.problem, num_heads_q=shape.spec.kv_heads, seq_len_q=shape.spec.shared_heads)
    counters = _emulate(DECODE_CONFIGURATION.compile(target, packed), packed)
    return DecodeCounts.of(target, TRITON, shape, DECODE_CONFIGURATION.keys, counters, "kv")


def _emulate(kernel: TritonKernel, problem: Problem) -> Counters:
    """On zeros: the kernel's path does not depend on its data."""
    arrays = {name: np.zeros(array.shape, np.uint16) for name, array in problem.arrays.items()}
    memory = Memory()
    addresses = [memory.map(name, array, writable=name == "out") for name, array in arrays.items()]
    decoded, arguments = decode(kernel.assembly), kernel.arguments(addresses)
    return decoded.launch(memory, arguments, kernel.grid, kernel.block, kernel.dynamic_lds, sanitize=False)
