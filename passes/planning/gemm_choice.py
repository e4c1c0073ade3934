"""Chooses a GEMM's tiling: of those that fit, the one with the fewest estimated cycles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from operator import le
from typing import Any

from rockgen.core.dtypes import F32
from rockgen.core.extents import ceil_div, highest, lowest, typical
from rockgen.core.gemm_spec import GemmSpec
from rockgen.errors import Unsupported
from rockgen.passes.planning.gemm_operands import with_stored_operands
from rockgen.passes.planning.gemm_plan import (
    MAX_STAGES,
    MIN_LINES,
    GemmPlan,
    matrix_instructions,
    operands_of,
    why_no_warpgroups,
)
from rockgen.passes.planning.hopper import BARRIER_BYTES, MAX_COLUMNS, PANEL_ROW_BYTES, WARPGROUP_ROWS
from rockgen.passes.planning.tiling import GemmTiling, PerfConfig
from rockgen.passes.targets import Target
from rockgen.passes.targets.target import SIMDS

# A dynamic number of rows has a kernel for up to each of these, and one for more.
ROW_LIMITS = (16, 64, 512)
_MANY_ROWS = 4096
_UNKNOWN_EXTENT = 1024  # What any other dynamic size is planned for.
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)

# Per compute unit. They need only rank the tilings: they fit an H200's times, and are of the right order on others.
_FLOPS_PER_CYCLE = 2048  # Of 16-bit products; wgmma does twice as many.
_L2_BYTES_PER_CYCLE = 64
_MEMORY_BYTES_PER_CYCLE = 14
_LDS_BYTES_PER_CYCLE = 128
_CACHE_LINE_BYTES, _SHORT_LINE_COST = 128, 1.25  # Of loads that leave the rest of a line to a later tile.
_LANES_PER_CYCLE = 128
_LOAD_CYCLES = 1800
_STEP_CYCLES = 60  # What a barrier and the loop cost.
_TILE_CYCLES = 1500  # To start a tile and to store it.
_SUM_CYCLES, _SPLIT_CYCLES = 2000, 150  # The kernel that adds the splits, and each of those.
_SUMMED_BYTES_PER_CYCLE = 4  # Written and read again.


def choose_gemm_plans(gemm: GemmSpec, target: Target, config: PerfConfig) -> list[GemmPlan]:
    """One for each class of its number of rows, the fewest first."""
    low, high = lowest(gemm.rows), highest(gemm.rows)
    plans: list[GemmPlan] = []
    for most in [*(limit for limit in ROW_LIMITS if low <= limit < high), high]:
        prepared, _ = with_stored_operands(gemm, target, most, lambda dtype, size: None)
        plan = _choose(prepared, target, config, most, most if low == high else min(most, _MANY_ROWS))
        if plans and (plans[-1].tiling, plans[-1].gemm) == (plan.tiling, plan.gemm):
            plans.pop()
        plans.append(plan)
    return plans


def _choose(gemm: GemmSpec, target: Target, config: PerfConfig, most_rows: int, rows: int) -> GemmPlan:
    choices = config.choices
    has_wgmma = not any(why_no_warpgroups(operand, target) for operand in operands_of(gemm))
    tilings = _warpgroup_tilings if choices.get("warpgroups", has_wgmma) else _cooperative_tilings
    plans, refusals = [], []
    for tiling in dict.fromkeys(replace(tiling, **choices) for tiling in tilings(gemm, target, rows, choices)):
        try:
            plan = _with_stages(GemmPlan(gemm, target, tiling, most_rows), choices)
            plan.check()
            plans.append(plan)
        except Unsupported as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]

    def excess(plan: GemmPlan) -> int:
        return max(plan.registers + config.spare_registers - plan.most_registers, 0)

    least = min(map(excess, plans))
    splits = [choices["splits"]] if "splits" in choices else _SPLITS
    options = [(plan, count) for plan in plans if excess(plan) == least for count in splits]
    plan, count = min(options, key=lambda option: _cycles(option[0], option[1], rows))
    plan = replace(plan, tiling=replace(plan.tiling, splits=count))
    plan.check()
    return plan


def _planned(extent: Any) -> int:
    return extent if isinstance(extent, int) else max(typical(extent), min(highest(extent), _UNKNOWN_EXTENT))


def _sizes_up_to(extent: int, sizes: tuple[int, ...]) -> list[int]:
    """Of ascending sizes, those up to the first that holds `extent`."""
    return [size for before, size in zip((0, *sizes), sizes, strict=False) if before < extent]


def _cooperative_tilings(gemm: GemmSpec, target: Target, rows: int, choices: dict[str, Any]) -> Iterator[GemmTiling]:
    instructions = matrix_instructions(gemm.dtype, target)
    size, lines = instructions[0].dtype.size, (MIN_LINES, 32, 64, 128, 256)
    heights = _sizes_up_to(rows, lines)[-3:]
    widths = _sizes_up_to(_planned(gemm.columns), lines)[-4:]
    lengths = (64, 128, 256, 512) if rows <= WARPGROUP_ROWS else (64, 128, 256)
    depths = _sizes_up_to(_planned(gemm.inner), tuple(length // size for length in lengths))
    smallest = MIN_LINES * max(min(own.columns for own in instructions), 8)  # Of a wave's shares.
    for height, width, depth in product(heights, widths, depths):
        height, width = choices.get("block_m", height), choices.get("block_n", width)
        for waves in (4, 8) if height * width >= 64 * 64 else (min(height * width // smallest, 4),):
            waves = choices.get("waves", waves)
            # The squarest share reads the least from LDS.
            columns = min((1, 2, 4, 8, 16), key=lambda count: width / count + height * count / waves)
            columns = choices.get("column_waves", min(max(columns, waves * MIN_LINES // height), waves))
            share = height * columns // waves, width // columns, depth
            fitting = (own for own in instructions if all(map(le, (own.rows, own.columns, own.inner), share)))
            yield GemmTiling(height, width, depth, waves, columns, next(fitting, instructions[-1]).name, stages=2)


def _warpgroup_tilings(gemm: GemmSpec, target: Target, rows: int, choices: dict[str, Any]) -> Iterator[GemmTiling]:
    instruction = matrix_instructions(gemm.dtype, target)[0]
    panel = PANEL_ROW_BYTES // gemm.dtype.size
    heights = _sizes_up_to(rows, (WARPGROUP_ROWS, 2 * WARPGROUP_ROWS))
    for height, width in product(heights, (256, 192, 128, 112, 96, 80, 64, 48, 32, 16, 8)):
        height = choices.get("block_m", height)
        # A stage of a narrow tile is deeper, so that its barriers serve as many bytes.
        lines = min(rows, height) + width
        depth = _sizes_up_to(_planned(gemm.inner), (panel, 2 * panel, 4 * panel))[: 1 + (lines < 192) + (lines <= 80)][
            -1
        ]
        depth = min(depth, MAX_COLUMNS)
        yield GemmTiling(height, width, depth, max(height // 16, 1), 1, instruction.name, stages=2, warpgroups=True)


def _with_stages(plan: GemmPlan, choices: dict[str, Any]) -> GemmPlan:
    """Copies that bypass the registers can run further ahead."""
    tiling, room = plan.tiling, plan.target.lds_bytes - BARRIER_BYTES
    if tiling.warpgroups:
        tiling = replace(tiling, stages=min(max(room // sum(plan.tile_bytes), 2), MAX_STAGES // 2))
    elif choices.get("direct_to_lds", plan.can_copy_directly):
        tiling = replace(tiling, direct_to_lds=True, stages=min(max(room // 2 // sum(plan.tile_bytes), 2), 4))
    return replace(plan, tiling=replace(tiling, **choices))


def _operand_cycles(plan: GemmPlan) -> float:
    """Of the vector instructions that widen or compute one tile of each."""
    total = 0
    for operand, lines, in_lds in zip(plan.operands, plan.tile_lines, plan.lds_dtypes, strict=True):
        if not operand.is_stored:
            total += lines * operand.steps
        elif operand.source.dtype != plan.dtype:
            total += lines * 2 * (plan.row_waves if in_lds != plan.dtype else 1)
    return total * plan.tiling.block_k / _LANES_PER_CYCLE


def _cycles(plan: GemmPlan, splits: int, rows: int) -> float:
    gemm, tiling, units = plan.gemm, plan.tiling, plan.target.compute_units
    batch = gemm.batch if isinstance(gemm.batch, int) else max(typical(gemm.batch), 1)
    columns, inner = _planned(gemm.columns), _planned(gemm.inner)
    tiles = batch * ceil_div(rows, tiling.block_m) * ceil_div(columns, tiling.block_n) * splits
    steps, rounds = ceil_div(ceil_div(inner, tiling.block_k), splits), ceil_div(tiles, units)
    left_size, right_size = (operand.source.dtype.size for operand in plan.operands)

    rate = _FLOPS_PER_CYCLE * (1 + tiling.warpgroups) / {1: 0.5, 2: 1, 4: 8}[plan.dtype.size]
    together = min(plan.residents, rounds)
    products = 2 * tiling.block_m * tiling.block_n * tiling.block_k / rate * max(SIMDS / (tiling.waves * together), 1)
    loaded = (min(rows, tiling.block_m) * left_size + min(columns, tiling.block_n) * right_size) * tiling.block_k
    sharing = tiling.waves // 4 if tiling.warpgroups else plan.row_waves
    read = (tiling.block_m * tiling.column_waves + tiling.block_n * sharing) * tiling.block_k * plan.dtype.size
    # One wave on a SIMD would mostly wait for its own results.
    vector = _operand_cycles(plan) * max(2 * SIMDS / (tiling.waves * together), 1)
    written = 0 if tiling.warpgroups else sum(plan.tile_bytes)
    costs = (
        products,
        vector,
        loaded / _L2_BYTES_PER_CYCLE,
        (read + written) / _LDS_BYTES_PER_CYCLE,
    )
    # They overlap, but not perfectly.
    step = max(costs) + (sum(costs) - max(costs)) / 8 + _STEP_CYCLES / together
    step = max(step, _LOAD_CYCLES / (together * (tiling.stages - 1)))
    in_chip = rounds * (steps * step + _TILE_CYCLES / min(together, 2))
    streamed = batch * inner * (rows * left_size + columns * right_size) / (_MEMORY_BYTES_PER_CYCLE * units)
    if tiling.block_k * right_size < _CACHE_LINE_BYTES < inner * right_size and not plan.operands[1].is_transposed:
        streamed *= _SHORT_LINE_COST
    cycles = max(in_chip, streamed) + min(in_chip, streamed) / 8
    if splits > 1:
        cycles += _SUM_CYCLES + splits * _SPLIT_CYCLES
        cycles += splits * batch * rows * columns * F32.size / (_SUMMED_BYTES_PER_CYCLE * units)
    return cycles
