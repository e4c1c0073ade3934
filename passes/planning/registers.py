"""How many registers a plan needs, judged before any code is made.

The constants are fitted to the counts that LLVM reports on AMD, and ptxas on NVIDIA.
"""

from __future__ import annotations

from rockgen.core.dtypes import F32, DType
from rockgen.core.extents import ceil_div, power_factor
from rockgen.core.spec import DEPTH, KEY, POSITION
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.planning.kernel_plan import Plan, is_key_major
from rockgen.passes.targets.target import SIMDS, Backend

PTX_ADDRESS_REGISTERS = 28
PTX_TRANSPOSE_REGISTERS = 8  # Where the loader turns K's tile on its way to shared memory.
VALUE_ROW_REGISTERS = 32  # Where each lane transposes the rows of V that it has read.


def register_estimate(plan: Plan) -> int:
    """Registers per lane at the loop's fullest point."""
    queries = plan.lane_rows * plan.wave_depth // plan.first.depth * plan.first.operand_words
    held = plan.accumulator_registers + queries + _scores(plan) + 4 * plan.lane_rows
    attention = plan.attention
    held += _scores(plan) * sum(map(attention.scales_each_key, (attention.key_scale, attention.value_scale)))
    held += VALUE_ROW_REGISTERS * plan.reads_value_rows
    return held + _WORKING_SETS[plan.target.backend](plan)


def register_limit(plan: Plan) -> int:
    """More than four waves put two on a SIMD, and so on."""
    return min(plan.target.max_registers, plan.target.register_file // ceil_div(plan.tiling.waves, SIMDS))


def _scores(plan: Plan) -> int:
    return plan.wave_rows * plan.wave_keys // plan.target.wave_size


def _probabilities(plan: Plan) -> int:
    return plan.lane_rows * plan.wave_keys // plan.second.depth * plan.second.operand_words


def _score_inputs(plan: Plan) -> int:
    return sum(
        _scores(plan) * max(operand.dtype.size * operand.vector_width(KEY), 4) // (4 * operand.vector_width(KEY)) + 4
        for operand in plan.attention.score_inputs
        if operand.varies_along(KEY)
    )


def _load_width(operand: View) -> int:
    return operand.vector_width(POSITION if is_key_major(operand) else DEPTH)


def _load_words(operand: View) -> int:
    return max(_load_width(operand) * operand.dtype.size // 4, 1)


def _streamed(plan: Plan) -> list[tuple[View, DType, int, bool]]:
    """K, and V unless it is read from K's tile: the type in LDS, the depth, and whether the loader transposes."""
    keys, values = plan.attention.keys, plan.attention.values
    turns_values = not (is_key_major(values) or plan.reads_values_transposed or plan.reads_value_rows)
    both = [
        (keys, plan.lds_dtypes[0], plan.tiling.block_d, is_key_major(keys)),
        (values, plan.lds_dtypes[1], plan.tiling.block_dv, turns_values),
    ]
    return both[:1] if plan.shares_tile else both


def _staged_words(plan: Plan, operand: View) -> int:
    """For each load on its way through registers: its data, its offset, and a page's address."""
    return _load_words(operand) + (3 if plan.attention.block_table else 1)


def _ptx_working_set(plan: Plan) -> int:
    keys, staged = plan.tiling.block_n, 0
    for operand, _, depth, _ in () if plan.direct else _streamed(plan):
        pieces = power_factor(keys) * power_factor(depth * operand.dtype.size // VECTOR_BYTES)
        staged += keys * depth // (min(plan.threads, pieces) * _load_width(operand)) * _staged_words(plan, operand)
    staged += PTX_TRANSPOSE_REGISTERS * is_key_major(plan.attention.keys)
    operands = 4 * plan.first.operand_words
    return max(_probabilities(plan), _score_inputs(plan)) + operands + staged + PTX_ADDRESS_REGISTERS


def _loads(plan: Plan, operand: View, dtype: DType, depth: int, transposes: bool) -> int:
    """Per thread and tile, as CopyPattern deals them out. A size that is no power of two leaves threads idle."""
    keys = plan.tiling.block_n
    lines, length = (depth, keys) if is_key_major(operand) else (keys, depth)
    patch_lines = 4 // dtype.size if transposes else 1
    patches = power_factor(lines // patch_lines) * power_factor(length * operand.dtype.size // VECTOR_BYTES)
    return keys * depth // (min(plan.threads, patches) * _load_width(operand))


def _amd_working_set(plan: Plan) -> int:
    attention, tiling, first = plan.attention, plan.tiling, plan.first
    staged = sum(
        _loads(plan, operand, dtype, depth, transposes) * (1 if plan.direct else _staged_words(plan, operand))
        for operand, dtype, depth, transposes in _streamed(plan)
    )
    if plan.depth_chunks > 1 and _load_width(attention.keys) * attention.keys.dtype.size < 4:
        # The offsets of these many loads change with each part of the head dim, so none is kept.
        staged -= _loads(plan, *_streamed(plan)[0])
    query_width = attention.queries.vector_width(DEPTH)
    query_loads = plan.lane_rows * tiling.block_d // (first.depth_groups * query_width)
    has_edges = bool(attention.masks.bounds or attention.masks.causal or attention.key_count % tiling.block_n)
    has_inputs, holds_queries = bool(attention.score_inputs), plan.depth_chunks == 1
    is_wide = holds_queries and first.operand_words >= 8
    has_narrow_loads = any(_load_width(operand) * operand.dtype.size < VECTOR_BYTES for operand, *_ in _streamed(plan))
    allowances = (
        (8, True),  # LDS addresses.
        (12, has_edges),  # A second loop, and the mask's bounds.
        # Wide operands need runs of free registers, which whatever else is live breaks up.
        (8, is_wide and (has_edges or has_inputs)),
        (8, is_wide and has_narrow_loads),
        (32, has_inputs and holds_queries and plan.second.dtype == F32),
        (12, tiling.key_waves > 1),
        (_scores(plan) // 2, attention.score is not None),
        # Q is loaded within the loop, and its narrow loads take a register each before they are packed.
        (20 + (query_loads if query_width * first.dtype.size < 4 else 0), not holds_queries),
        # In vector code, LLVM reads a whole row of V's tile ahead.
        (max(40, tiling.block_dv // 2), plan.second.depth == 1),
    )
    operands = plan.target.read_ahead_words + max(first.operand_words, plan.second.operand_words, 4)
    extra = sum(count for count, applies in allowances if applies)
    return max(_probabilities(plan), _score_inputs(plan)) + operands + staged + extra


_WORKING_SETS = {Backend.AMDGPU: _amd_working_set, Backend.NVPTX: _ptx_working_set}
