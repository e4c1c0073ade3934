"""Judges an AMD candidate with no GPU: checks it on the emulator, and models its cycles."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rockgen.core.extents import ceil_div, round_up
from rockgen.core.masks import BOUNDS
from rockgen.driver import cached_plan
from rockgen.driver.attentions import plans_in
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.census import census
from rockgen.emulator.cycles import profile_loop
from rockgen.emulator.faults import EmulatorError
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.targets.target import SIMDS
from rockgen.program import Program
from rockgen.tuning.key_tiles import KeyTiles
from rockgen.verify.harness import require_small_problem, run_problem
from rockgen.verify.problems import check_problem

# The weights of what lies outside the model. They are rough, which is one reason why the rows are estimates.
TILES_PER_PROLOGUE = 1.5
SPILL_FACTOR = 2
# Where there is no loop to model, or no figures for the chip, instructions are counted.
MATRIX_FLOPS_PER_INSTRUCTION = 2048
LONE_WAVE_FACTOR = 1.5  # No other wave on its SIMD fills its waits.
# Extents keep their remainder by this, and with it the width of their loads.
_ALIGNMENT = 16


def estimate(problem: Problem, options: Options) -> float:
    """The modelled cycles of the busiest compute unit. Raises if the configuration gives wrong results."""
    program = _compile(problem, options)
    with plans_in(read_source(problem), options) as [plan]:
        cost, small = _cost(problem, plan, program), cut_down(problem, plan)
    require_small_problem(small)
    outcome = check_problem(small, partial(run_problem, small, _compile(small, options)))
    if not outcome.passed:
        raise RockgenError(f"wrong results: {outcome.reasons[0]}")
    return cost


def _compile(problem: Problem, options: Options) -> Program:
    return Program(cached_plan(read_source(problem), options))


def cut_down(problem: Problem, plan: Plan) -> Problem:
    """A problem that the emulator runs in a second, and that still has whole and partial tiles along both axes."""

    def shortened(extent: int, least: int) -> int:
        return min(extent, least + _ALIGNMENT + (extent - least) % _ALIGNMENT)

    tiling = plan.tiling
    rows = shortened(problem.seq_len_q, ceil_div(tiling.block_m, tiling.packed_heads))
    keys = shortened(problem.seq_len_k, (tiling.stages + 2) * tiling.block_n)
    keys = min(round_up(keys, problem.page_size or 1), problem.seq_len_k)
    groups = min(problem.g, 2 if any(problem.lengths.values()) else 1)
    changes: dict[str, Any] = {"g": groups, "seq_len_q": rows, "seq_len_k": keys, "num_heads_kv": 1}
    for name in filter(problem.lengths.get, BOUNDS):
        values = getattr(problem, name)
        kept = (values[0], values[-1])[-groups:]
        changes[name] = [max((value + 1) * keys // problem.seq_len_k - 1, min(value, 0)) for value in kept]
    for name, look_back in problem.spec.masks.look_backs.items() if keys < problem.seq_len_k else ():
        changes[name] = min(look_back, keys * 2 // 3)
    for name, total in (("cu_seqlens_q", rows), ("cu_seqlens_k", keys)):
        changes[name] = problem.lengths[name] and [0, *[total // 3] * (groups - 1), total]
    return replace(problem, num_heads_q=problem.num_heads_q // problem.num_heads_kv, **changes)


def _cost(problem: Problem, plan: Plan, program: Program) -> float:
    tiling, target, resources = plan.tiling, plan.target, program.report["kernels"][_main_kernel(program)]
    walks = list(KeyTiles(plan, problem.lengths).counted())
    mean = sum(walk.tiles * times for walk, times in walks) * plan.value_tiles / plan.workgroups
    longest = max((walk.tiles for walk, _ in walks), default=0)
    longest_share = mean if tiling.balanced else ceil_div(longest, tiling.splits)
    # On RDNA a workgroup's four SIMDs are those of two compute units.
    rounds = ceil_div(plan.workgroups * target.lds_pools, target.compute_units)
    steps = max(rounds * mean, longest_share) + rounds * TILES_PER_PROLOGUE + plan.merges * TILES_PER_PROLOGUE
    fitting = int(target.waves_per_simd(tiling.waves, resources["registers"], plan.lds_bytes) * SIMDS) // tiling.waves
    cycles = _tile_cycles(plan, program, max(min(rounds, fitting), 1))
    return steps * cycles * (SPILL_FACTOR if resources["spills"] else 1)


def _main_kernel(program: Program) -> int:
    """The other kernels add a suffix to its name."""
    names = [kernel.name for kernel in program.kernels]
    return names.index(min(names, key=len))


def _tile_cycles(plan: Plan, program: Program, resident: int) -> float:
    """That a compute unit spends on one tile of one of its `resident` workgroups."""
    tiling, kernel = plan.tiling, program.kernels[_main_kernel(program)]
    text = parse_kernel(kernel.assembly, kernel.name)
    flops = 2 * tiling.block_m * tiling.block_n * (tiling.block_d * plan.head_dim_chunks + tiling.block_dv)
    with suppress(EmulatorError):
        profile = profile_loop(text, tiling.waves, resident)
        return profile.cycles * flops / (profile.flops * tiling.waves * resident)
    try:
        others = census(kernel.assembly, kernel.name).per_mflop * flops / 1e6
    except EmulatorError:  # One tile needs no loop, and vector code has no matrix instruction.
        others = len(text.instructions) * tiling.waves
    waves = resident * tiling.waves
    turn = SIMDS if text.target.is_cdna else 1
    factor = LONE_WAVE_FACTOR if waves < 2 * SIMDS else 1
    return (others + flops / MATRIX_FLOPS_PER_INSTRUCTION) * turn / min(waves, SIMDS) * factor
