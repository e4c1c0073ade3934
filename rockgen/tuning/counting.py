"""Judges an AMD candidate with no GPU: checks it on the emulator, and counts its instructions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rockgen.core.extents import ceil_div
from rockgen.driver import cached_plan
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.census import census
from rockgen.emulator.errors import EmulatorError
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.targets.target import SIMDS
from rockgen.program import Program
from rockgen.tuning.attentions import plans_in
from rockgen.tuning.tiles import Bounds, batch_bounds, walk_tiles
from rockgen.verify.harness import require_small_problem, run_program
from rockgen.verify.problems import check_problem

# The weights of the ranking, in vector instructions. They are rough, which is why its rows are estimates.
MATRIX_FLOPS_PER_INSTRUCTION = 2048
TILES_PER_PROLOGUE = 1.5
LONE_WAVE_FACTOR = 1.5  # No other wave on its SIMD fills its waits.
SPILL_FACTOR = 2
# Extents keep their remainder by this, and with it the width of their loads.
_ALIGNMENT = 16


def estimate(problem: Problem, options: Options) -> float:
    """The instructions that the busiest compute unit issues. Raises if the configuration gives wrong results."""
    program = _compile(problem, options)
    with plans_in(read_source(problem), options) as [plan]:
        cost, small = _cost(problem, plan, program), cut_down(problem, plan)
    require_small_problem(small)
    outcome = check_problem(small, partial(run_program, _compile(small, options)))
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
    ends = problem.last_valid_kv_index or problem.prefix_offset
    groups = min(problem.g, 2 if ends else 1)

    def scaled(values: Sequence[int] | None) -> list[int] | None:
        if values is None:
            return None
        kept = (values[0], values[-1])[-groups:]
        return [max((value + 1) * keys // problem.seq_len_k - 1, min(value, 0)) for value in kept]

    def narrowed(look_back: int | None) -> int | None:
        return look_back if look_back is None or keys == problem.seq_len_k else min(look_back, keys * 2 // 3)

    return replace(
        problem,
        g=groups,
        num_heads_q=problem.num_heads_q // problem.num_heads_kv,
        num_heads_kv=1,
        seq_len_q=rows,
        seq_len_k=keys,
        last_valid_kv_index=scaled(problem.last_valid_kv_index),
        prefix_offset=scaled(problem.prefix_offset),
        sliding_window_look_back=narrowed(problem.sliding_window_look_back),
        causal_look_back=narrowed(problem.causal_look_back),
    )


def _cost(problem: Problem, plan: Plan, program: Program) -> float:
    tiling, target, resources = plan.tiling, plan.target, program.report["kernels"][0]
    tiles = walk_tiles(plan, batch_bounds(plan, {name: getattr(problem, name, None) for name in Bounds._fields}))
    mean = tiles.total("tiles") * plan.head_groups * plan.value_tiles / plan.workgroups
    longest = max(walk.tiles for rows in tiles.entries.values() for walks in rows for walk in walks)
    longest_share = mean if tiling.balanced else ceil_div(longest, tiling.splits)
    rounds = ceil_div(plan.workgroups, target.compute_units)
    steps = max(rounds * mean, longest_share) + rounds * TILES_PER_PROLOGUE + plan.merges * TILES_PER_PROLOGUE

    waves_by_registers = target.register_file // max(resources["registers"], 1)
    resident = min(rounds, target.lds_bytes // plan.lds_bytes)
    is_lone = min(waves_by_registers, resident * tiling.waves / SIMDS) < 2
    factor = (LONE_WAVE_FACTOR if is_lone else 1) * (SPILL_FACTOR if resources["spills"] else 1)
    return steps * _tile_instructions(plan, program) * factor


def _tile_instructions(plan: Plan, program: Program) -> float:
    tiling, kernel = plan.tiling, program.kernels[0]
    flops = 2 * tiling.block_m * tiling.block_n * (tiling.block_d * plan.head_dim_chunks + tiling.block_dv)
    try:
        others = census(kernel.assembly, kernel.name).per_mflop * flops / 1e6
    except EmulatorError:  # One tile needs no loop, and vector code has no matrix instruction.
        others = len(parse_kernel(kernel.assembly, kernel.name).instructions) * tiling.waves
    return others + flops / MATRIX_FLOPS_PER_INSTRUCTION
