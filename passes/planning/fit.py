"""Refuses a plan that cannot be built, with the reason."""

from __future__ import annotations

from rockgen.core.extents import MAX_EXTENT
from rockgen.errors import Unsupported
from rockgen.passes.bits import is_power
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.registers import register_estimate, register_limit

MAX_WORKGROUPS = (1 << 31) - 1
MAX_THREADS = 1024
MAX_STAGES = 8
MAX_MATRIX_STEPS = 4096  # Per wave and tile. The tile's code is unrolled, so this bounds the compile time.


def check_fit(plan: Plan) -> None:
    _check_shape(plan)
    check_grid(plan)
    _check_resources(plan)


def check_grid(plan: Plan) -> None:
    """The rules that hold for any schedule."""
    _check_extents(plan)
    _check_splits(plan)
    _check_blocks(plan)


def _check_blocks(plan: Plan) -> None:
    """A tile must lie in one sparse block."""
    if (blocks := plan.attention.blocks) is None:
        return
    tiling = plan.tiling
    _require(blocks.keys % tiling.block_n == 0, f"blockN must divide the {blocks.keys} keys of a sparse block")
    _require(
        plan.attention.most_rows <= blocks.rows or blocks.rows * tiling.packed_heads % tiling.block_m == 0,
        f"blockM must divide the {blocks.rows} rows of a sparse block, times the packed heads",
    )


def _check_extents(plan: Plan) -> None:
    attention = plan.attention
    extents = (*attention.queries.shape, *attention.values.shape, plan.packed_rows)
    _require(max(extents) <= MAX_EXTENT, f"an extent of {max(extents)} is past the limit of {MAX_EXTENT}")
    limit = (1 << 32) // plan.threads - 1 if plan.target.grid_in_threads else MAX_WORKGROUPS
    _require(
        plan.workgroups <= limit,
        f"needs {plan.workgroups} workgroups, past the limit of {limit}; split the batch over several calls",
    )


def _check_shape(plan: Plan) -> None:
    tiling, first, second = plan.tiling, plan.first, plan.second
    _require(is_power(tiling.waves), f"waves must be a power of two, got {tiling.waves}")
    _require(plan.threads <= MAX_THREADS, f"{tiling.waves} waves exceed {MAX_THREADS} threads")
    _require(tiling.waves % tiling.key_waves == 0, f"keyWaves must divide waves, got {tiling.key_waves}")
    _require(plan.row_waves > 0, f"blockM must be a multiple of {second.rows}, got {tiling.block_m}")
    for name, size, unit in (
        ("blockM", tiling.block_m, plan.row_waves * second.rows),
        ("blockN", tiling.block_n, tiling.key_waves * max(16, second.columns, second.depth)),
        ("blockD", tiling.block_d, plan.depth_waves * max(16, first.depth, 32 // first.dtype.size)),
        ("blockDv", tiling.block_dv, max(16, second.columns)),
    ):
        _require(size % unit == 0, f"{name} must be a multiple of {unit} for these waves and types, got {size}")
    is_whole = plan.shares_tile if plan.attention.values_in_keys else plan.depth_chunks == plan.value_tiles == 1
    _require(
        plan.depth_waves == 1 or (is_power(plan.depth_waves) and is_power(tiling.block_dv) and is_whole),
        "blockM may leave waves over only where they can split a whole head dim that is a power of two",
    )
    _require(tiling.key_waves == 1 or is_power(plan.wave_keys), "with keyWaves above 1, blockN must be a power of two")
    _require(
        plan.attention.shared_heads % tiling.packed_heads == 0,
        f"packedHeads must divide the {plan.attention.shared_heads} heads that share their keys and bounds",
    )
    _require(tiling.stages <= MAX_STAGES, f"stages must be at most {MAX_STAGES}, got {tiling.stages}")
    _require(not tiling.direct_to_lds or bool(plan.target.direct_copy), f"{plan.target.name} has no directToLds")
    _require(
        plan.direct or not tiling.direct_to_lds,
        "directToLds needs two or more stages, and 16-bit K and V whose rows are whole, aligned 16-byte pieces",
    )
    _require(plan.direct or tiling.stages <= 2, "more than two stages need directToLds")


def _check_splits(plan: Plan) -> None:
    attention, tiling = plan.attention, plan.tiling
    wanted = attention.split_count
    _require(wanted in (None, tiling.splits), f"splits must be the op's splitKV, {wanted}, got {tiling.splits}")
    _require(
        not tiling.balanced or (plan.merges and plan.can_balance),
        "balanced needs splits of the compiler's own, one query tile, and bounds that all heads share",
    )


def _check_resources(plan: Plan) -> None:
    target = plan.target
    _require(
        plan.lds_bytes <= target.lds_bytes,
        f"the tiling needs {plan.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}",
    )
    # The estimate is rough, and a few spills are the user's to choose.
    _require(
        register_estimate(plan) <= register_limit(plan) * 5 // 4,
        f"the tiling needs about {register_estimate(plan)} registers per lane, and has {register_limit(plan)}",
    )
    steps = sum(
        plan.wave_rows * plan.wave_keys * depth // (instruction.rows * instruction.columns * instruction.depth)
        for instruction, depth in zip(plan.instructions, (plan.wave_depth, plan.wave_value_depth), strict=True)
    )
    _require(steps <= MAX_MATRIX_STEPS, f"a wave's tile takes {steps} instructions, past {MAX_MATRIX_STEPS}")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
