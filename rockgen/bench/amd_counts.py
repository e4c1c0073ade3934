"""Counts our AMD kernels: prefill's main loop from the assembly, and what needs running on the emulator."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import rockgen
from rockgen.bench.cycle_report import resident_workgroups
from rockgen.bench.results import OURS
from rockgen.bench.shapes import RAGGED, Shape
from rockgen.core.extents import ceil_div
from rockgen.core.views import VECTOR_BYTES
from rockgen.emulator import Counters, Memory, decode
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.census import Loop, census, main_loop
from rockgen.emulator.cycles import profile_loop
from rockgen.emulator.instructions import kind_of
from rockgen.emulator.targets import find_target
from rockgen.emulator.waits import Queue, is_wait, parse_wait
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import Target
from rockgen.program.resources import amd_resources
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.verify.data import problem_inputs

PREFILL = replace(Shape.of("prefill", (4, 32, 32, 4096, 4096, 128)).problem, dtype="f16", scale=None)
# Bank conflicts are counted on one workgroup with this many keys.
EMULATED_KEYS = 512
# Small enough to emulate, and large enough to fill every chip.
DECODE_SHAPES = (
    Shape.of("dense", (1, 8, 2, 1, 20480, 128)),
    Shape.of("ragged", (8, 8, 2, 1, 5000, 128), RAGGED),
    Shape.of("window", (8, 16, 4, 1, 8000, 64), f"{RAGGED} -sliding_window_look_back 1299"),
)


@dataclass(frozen=True)
class LoopCounts:
    census: float
    registers: int
    spills: int
    scratch_bytes: int
    lds_bytes: int
    waves_per_simd: float
    overlap: float
    """The share of the matrix instructions that issue while loads from memory are under way."""


@dataclass(frozen=True)
class PrefillCounts:
    arch: str
    contender: str
    configuration: str
    loop: LoopCounts
    bank_conflicts: int
    matrix_busy: float
    """The share of the loop's modelled cycles in which the matrix unit works."""


@dataclass(frozen=True)
class DecodeCounts:
    arch: str
    contender: str
    shape: str
    bytes_needed: int
    bytes_read: int
    bytes_in_wide_loads: int
    busy_workgroups: int
    compute_units: int
    visible_tiles: int
    bank_conflicts: int

    @classmethod
    def of(
        cls, target: Target, contender: str, shape: Shape, tile_keys: int, counters: Counters, cache: Sequence[str]
    ) -> DecodeCounts:
        """`cache` names the arguments that hold K and V."""
        sequences = shape.spec.sequences(shape.problem.lengths).elements()
        return cls(
            target.name,
            contender,
            shape.name,
            shape.cache_bytes,
            sum(counters.bytes_read_by_argument[name] for name in cache),
            sum(counters.load_widths[name][VECTOR_BYTES] for name in cache),
            counters.busy_workgroups,
            target.compute_units,
            shape.spec.kv_heads * sum(ceil_div(entry.visible().key_count(), tile_keys) for entry in sequences),
            counters.lds_bank_conflicts,
        )


def count_loop(target: Target, assembly: str, name: str, threads: int, dynamic_lds: int = 0) -> LoopCounts:
    counted, used = census(assembly, name), amd_resources(assembly, name)
    lds_bytes = used["lds_bytes"] + dynamic_lds
    return LoopCounts(
        counted.per_mflop,
        used["registers"],
        used["spills"],
        used["scratch_bytes"],
        lds_bytes,
        target.waves_per_simd(threads // target.wave_size, used["registers"], lds_bytes),
        share_under_way(target, counted.loop, Queue.ASYNC if "_async_" in counted.loop.text else Queue.VECTOR),
    )


def share_under_way(target: Target, loop: Loop, queue: Queue) -> float:
    """The share of the loop's matrix instructions that issue while `queue` holds operations not yet waited for."""
    generation, issuing = find_target(target.name).generation, "lds" if queue == Queue.LDS else "vmem"
    outstanding, covered = 0, []
    # The first pass only fills the queue for the second.
    for instruction in loop.instructions * 2:
        kind = kind_of(instruction.mnemonic)
        if is_wait(instruction.mnemonic):
            limits = [count for waited, count in parse_wait(instruction, generation) if waited == queue]
            outstanding = min([outstanding, *limits])
        elif kind == issuing:
            outstanding += 1
        elif kind == "matrix":
            covered.append(outstanding > 0)
    steady = covered[len(covered) // 2 :]
    return sum(steady) / len(steady)


def conflicts_in_loop(counters: Counters, assembly: str, name: str) -> int:
    return sum(counters.lds_bank_conflicts_by_line[line] for line in main_loop(assembly, name).lines)


def matrix_busy(assembly: str, name: str, waves: int, sample: tuple[str, Counters], dynamic_lds: int = 0) -> float:
    """`sample` is the same kernel for a small problem, and its run. Its LDS instructions conflict alike, in order."""
    kernel, (small, counters) = parse_kernel(assembly, name), sample
    accesses = [
        [step.line for step in main_loop(text, name).instructions if kind_of(step.mnemonic) == "lds"]
        for text in (assembly, small)
    ]
    conflicts = {
        line: counters.lds_bank_conflicts_by_line[twin] / max(counters.executions_by_line[twin], 1)
        for line, twin in zip(*accesses, strict=False)
    }
    return profile_loop(kernel, waves, resident_workgroups(kernel, waves, dynamic_lds), conflicts).busy


def tiling_of(program: rockgen.Program) -> Tiling:
    return Tiling.from_choices(program.report["attentions"][0]["tiling"])


def count_prefill(target: Target, perf_config: str | None = None, problem: Problem = PREFILL) -> PrefillCounts:
    program = rockgen.compile(problem, arch=target.name, perf_config=perf_config)
    kernel, tiling = program.kernels[0], tiling_of(program)
    if tiling.block_d < problem.head_dim_qk or tiling.block_dv < problem.head_dim_v:
        raise RockgenError(f"a census needs tiles that hold whole head dims, unlike {tiling.to_perf_config()}")
    loop = count_loop(target, kernel.assembly, kernel.name, kernel.block[0])

    keys = max(EMULATED_KEYS, 2 * tiling.block_n)
    small = replace(problem, g=1, num_heads_q=1, num_heads_kv=1, seq_len_q=tiling.block_m, seq_len_k=keys)
    alike = replace(tiling, packed_heads=1, splits=1, balanced=False).to_perf_config()
    program = rockgen.compile(small, arch=target.name, perf_config=alike)
    assembly, counters = program.kernels[0].assembly, emulate_attention(program, small)
    conflicts = conflicts_in_loop(counters, assembly, kernel.name)
    busy = matrix_busy(kernel.assembly, kernel.name, tiling.waves, (assembly, counters))
    configuration = describe_tile(tiling.block_m, tiling.block_n, tiling.waves, tiling.stages)
    configuration += ", direct to LDS" * tiling.direct_to_lds + f" ({perf_config})" * bool(perf_config)
    return PrefillCounts(target.name, OURS, configuration, loop, conflicts, busy)


def describe_tile(rows: int, keys: int, waves: int, stages: int) -> str:
    return f"{rows}x{keys}, {waves} waves, {stages} stage{'s' * (stages > 1)}"


def count_decode(target: Target, shape: Shape) -> DecodeCounts:
    problem = shape.problem
    program = rockgen.compile(problem, arch=target.name)
    cache = [buffer.name for buffer in program.arguments[1:3]]
    return DecodeCounts.of(target, OURS, shape, tiling_of(program).block_n, emulate_attention(program, problem), cache)


def emulate_attention(program: rockgen.Program, problem: Problem) -> Counters:
    """Runs the first kernel alone, so that the workgroups that merge its splits do not count as busy."""
    plan, launch, memory = program.plan, program.plan.launches[0], Memory()
    given = dict(zip(plan.arguments, problem_inputs(problem), strict=True))
    arrays, addresses = [], []
    for index in launch.inputs + launch.outputs:
        buffer = plan.buffers[index]
        arrays.append(aligned_empty(cast(tuple[int, ...], buffer.shape), buffer.dtype))
        if index in given:
            arrays[-1][...] = given[index].reshape(arrays[-1].shape)
        addresses.append(memory.map(buffer.name, arrays[-1], writable=index in launch.outputs))
    kernel = program.kernels[0]
    arguments = struct.pack(f"<{len(addresses)}Q", *addresses)
    grid, block = (cast(tuple[int, int, int], extents) for extents in (kernel.grid, kernel.block))
    return decode(kernel.assembly, kernel.name).launch(memory, arguments, grid, block)
