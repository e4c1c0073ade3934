"""A rough count of the cycles that a cooperative backward kernel takes. It serves only to rank tilings."""

from __future__ import annotations

from rockgen.core.extents import typical
from rockgen.passes.planning.gradient_plan import GradientPlan, instructions_for
from rockgen.passes.targets.target import SIMDS

_L2_BYTES = 8  # In a cycle, for each SIMD.
_SCORE_INSTRUCTIONS, _EXPRESSION_INSTRUCTIONS = 10, 12  # For each score. A transcendental counts as four.
_BARRIER_CYCLES = 350  # With the wait for the first reads after it.
_TILE_CYCLES = 4000  # To load what a workgroup holds, and to store its results.
_RELOAD_COST = 8  # Each lane reads a line of its own, and the products wait for it.
_FEW_WAVES = 1.2  # Workgroups that leave SIMDs to others must gain this much.


def launch_cycles(plan: GradientPlan) -> float:
    """Of a typical launch."""
    tiling, target = plan.tiling, plan.target
    waves = typical(plan.workgroups) * tiling.waves / (target.compute_units * SIMDS)
    waves = max(waves, tiling.waves / SIMDS)  # On the busiest SIMD.
    together = min(plan.waves_per_simd, waves, 4)
    # The units overlap well while one is far busier than the others. A lone wave overlaps them only if it is woven.
    power = 3 if together >= 2 or plan.is_woven else 1.5
    step = sum(cycles**power for cycles in _unit_cycles(plan)) ** (1 / power)
    covering = max(together, 1) * (2 if together * SIMDS >= 2 * tiling.waves else 1)  # Another workgroup does best.
    step += _BARRIER_CYCLES * (3 if tiling.stages == 1 else 1) / covering
    step *= _FEW_WAVES if tiling.waves < SIMDS else 1
    steps: float = typical(plan.most_steps)
    if plan.spec.attention.masks.causal:  # A tile that the diagonal crosses takes as long as a whole one.
        steps = (steps + plan.group * plan.held_length / plan.step_length) / 2
    steps /= typical(plan.splits)
    # Where workgroups differ in length, the chip waits for about half of the last one.
    return (step * steps + _TILE_CYCLES / max(together, 1)) * (waves / min(together, 1) + together / 2)


def _unit_cycles(plan: GradientPlan) -> tuple[float, ...]:
    """For one step of one wave, at its share of each: the matrix unit, the vector unit, LDS and L2."""
    target, instruction, attention, waves = plan.target, plan.instruction, plan.spec.attention, plan.tiling.waves
    products = plan.wave_rows * plan.step_length * plan.depth
    deepest = max(own.inner for own in instructions_for(plan.spec, target) if own.rows == instruction.rows)
    rate = target.product_rate * instruction.inner / deepest / {2: 1, 4: 4}[plan.dtype.size]

    def words(depth: int) -> float:
        """That a lane reads of a streamed operand."""
        return plan.step_length * depth / (instruction.columns * instruction.inner) * instruction.operand_words

    held = dict.fromkeys(("registers", "lds", "memory"), 0)
    for operand, place in enumerate(plan.places):
        held[place] += plan.lane_rows * plan.held_words(operand)
    tiles = (plan.tile_bytes(0) + plan.tile_bytes(1)) / waves
    read = words(plan.depth) + held["lds"] + plan.owns_keys * 2 * plan.step_length / instruction.column_groups
    turned = 0 if plan.reads_transposed or plan.dtype.size == 4 else words(sum(plan.widths.values()))
    per_score = _SCORE_INSTRUCTIONS + _EXPRESSION_INSTRUCTIONS * bool(attention.score or attention.weight_factor)
    per_score += 4 * (plan.registers > target.registers)  # Scores are then moved out of the accumulators' file.
    issued = plan.wave_rows * plan.step_length / target.wave_size * per_score + turned + read / 4 + 32
    issued += plan.products + plan.staging_registers
    return (
        products / rate,
        issued * (4 if target.wave_size == 64 else 1),
        (4 * target.wave_size * read + tiles) * SIMDS / (target.bank_row_bytes * target.lds_pools),
        (tiles + 4 * _RELOAD_COST * held["memory"] * 2 ** len(plan.parking_lanes)) / _L2_BYTES,
    )
