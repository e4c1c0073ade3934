"""Refuses a plan that cannot be built, with the reason, and judges its registers before any code is made.

The estimate's constants are fitted to the counts that LLVM reports on AMD, and ptxas on NVIDIA.
"""

from __future__ import annotations

from rockgen.core.dtypes import F32, DType
from rockgen.core.expr import READS
from rockgen.core.extents import MAX_EXTENT, ceil_div, power_factor
from rockgen.core.runs import only_moves, run_along
from rockgen.core.spec import HEAD_DIM, KEY, POSITION, by_column_group
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.bits import is_power
from rockgen.passes.planning.kernel_plan import Plan, is_key_major, scale_run
from rockgen.passes.planning.ping_pong_plan import Phases, why_no_ping_pong
from rockgen.passes.targets.target import SIMDS, Backend

MAX_WORKGROUPS = (1 << 31) - 1
MAX_THREADS = 1024
MAX_STAGES = 8
MAX_MATRIX_STEPS = 4096  # Per wave and tile. The tile's code is unrolled, so this bounds the compile time.
PTX_ADDRESS_REGISTERS = 28
PTX_TRANSPOSE_REGISTERS = 8  # Where the loader turns K's tile on its way to shared memory.
VALUE_ROW_REGISTERS = 32  # Where each lane transposes the rows of V that it has read.


def check_fit(plan: Plan) -> None:
    _check_shape(plan)
    check_grid(plan)
    _check_resources(plan)


def check_grid(plan: Plan) -> None:
    """The rules that hold for any schedule."""
    _check_extents(plan)
    _check_splits(plan)
    _check_blocks(plan)
    if plan.tiling.ping_pong and (reason := why_no_ping_pong(plan)):
        raise Unsupported(reason)


def _check_blocks(plan: Plan) -> None:
    """A tile must lie in one sparse block."""
    if (blocks := plan.attention.blocks) is None:
        return
    tiling = plan.tiling
    if plan.attention.cu_seqlens_k is not None:
        is_free = Plan(plan.attention, plan.target, tiling).key_alignment == 1
        require(is_free, "the sparse blocks of packed keys need operands that are not loaded in runs of keys")
    require(blocks.keys % tiling.block_n == 0, f"blockN must divide the {blocks.keys} keys of a sparse block")
    require(
        plan.attention.most_rows <= blocks.rows or blocks.rows * tiling.packed_heads % tiling.block_m == 0,
        f"blockM must divide the {blocks.rows} rows of a sparse block, times the packed heads",
    )


def _check_extents(plan: Plan) -> None:
    attention = plan.attention
    extents = (*attention.queries.shape, *attention.values.shape, plan.packed_rows)
    require(max(extents) <= MAX_EXTENT, f"an extent of {max(extents)} is past the limit of {MAX_EXTENT}")
    limit = (1 << 32) // plan.threads - 1 if plan.target.grid_in_threads else MAX_WORKGROUPS
    require(
        plan.workgroups <= limit,
        f"needs {plan.workgroups} workgroups, past the limit of {limit}; split the batch over several calls",
    )


def _check_shape(plan: Plan) -> None:
    tiling, qk, pv = plan.tiling, plan.qk, plan.pv
    require(is_power(tiling.waves), f"waves must be a power of two, got {tiling.waves}")
    require(plan.threads <= MAX_THREADS, f"{tiling.waves} waves exceed {MAX_THREADS} threads")
    require(tiling.waves % tiling.key_waves == 0, f"keyWaves must divide waves, got {tiling.key_waves}")
    require(plan.row_waves > 0, f"blockM must be a multiple of {pv.rows}, got {tiling.block_m}")
    for name, size, unit in (
        ("blockM", tiling.block_m, plan.row_waves * pv.rows),
        ("blockN", tiling.block_n, tiling.key_waves * max(16, pv.columns, pv.inner)),
        ("blockD", tiling.block_d, plan.head_dim_waves * max(16, qk.inner, 32 // qk.dtype.size)),
        ("blockDv", tiling.block_dv, max(16, pv.columns)),
    ):
        require(size % unit == 0, f"{name} must be a multiple of {unit} for these waves and types, got {size}")
    is_whole = plan.shares_tile if plan.attention.values_in_keys else plan.head_dim_chunks == plan.value_tiles == 1
    require(
        plan.head_dim_waves == 1 or (is_power(plan.head_dim_waves) and is_power(tiling.block_dv) and is_whole),
        "blockM may leave waves over only where they can split a whole head dim that is a power of two",
    )
    require(tiling.key_waves == 1 or is_power(plan.wave_keys), "with keyWaves above 1, blockN must be a power of two")
    require(
        plan.attention.shared_heads % tiling.packed_heads == 0,
        f"packedHeads must divide the {plan.attention.shared_heads} heads that share their keys and bounds",
    )
    require(tiling.stages <= MAX_STAGES, f"stages must be at most {MAX_STAGES}, got {tiling.stages}")
    require(not tiling.direct_to_lds or bool(plan.target.direct_copy), f"{plan.target.name} has no directToLds")
    require(
        plan.direct or not tiling.direct_to_lds,
        "directToLds needs two or more stages, and 16-bit K and V whose rows are whole, aligned 16-byte pieces",
    )
    require(plan.direct or tiling.stages <= 2, "more than two stages need directToLds")


def _check_splits(plan: Plan) -> None:
    attention, tiling = plan.attention, plan.tiling
    wanted = attention.split_count
    require(wanted in (None, tiling.splits), f"splits must be the op's splitKV, {wanted}, got {tiling.splits}")
    require(
        not tiling.balanced or (plan.merges and plan.can_balance),
        "balanced needs splits of the compiler's own, one query tile, and bounds that all heads share",
    )


def _check_resources(plan: Plan) -> None:
    target = plan.target
    require(
        plan.lds_bytes <= target.lds_bytes,
        f"the tiling needs {plan.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}",
    )
    # The estimate is rough, and a few spills are the user's to choose. So are any number, where no tile is smaller.
    require(
        register_estimate(plan) <= register_limit(plan) * 5 // 4 or _is_smallest(plan),
        f"the tiling needs about {register_estimate(plan)} registers per lane, and has {register_limit(plan)}",
    )
    steps = sum(
        plan.wave_rows * plan.wave_keys * head_dim // (instruction.rows * instruction.columns * instruction.inner)
        for instruction, head_dim in zip(plan.instructions, (plan.wave_head_dim, plan.wave_head_dim_v), strict=True)
    )
    require(steps <= MAX_MATRIX_STEPS, f"a wave's tile takes {steps} instructions, past {MAX_MATRIX_STEPS}")


def _is_smallest(plan: Plan) -> bool:
    """Whether a wave's tile is as small as a default's gets."""
    qk, pv = plan.instructions
    has_least_keys = plan.wave_keys <= max(16, pv.columns, pv.inner)
    has_least_head_dims = plan.wave_head_dim <= max(32, qk.inner) and plan.wave_head_dim_v <= 32
    return plan.wave_rows == pv.rows and has_least_keys and has_least_head_dims


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def register_estimate(plan: Plan) -> int:
    """Registers per lane at the loop's fullest point."""
    parked = plan.parked_query_registers
    queries = plan.query_registers - parked + min(parked, 2 * plan.lane_rows * plan.qk.operand_words)
    held = plan.accumulator_registers + queries + _scores(plan) + 4 * plan.lane_rows
    attention = plan.attention
    held += _scores(plan) * sum(map(attention.scales_each_key, (attention.key_scale, attention.value_scale)))
    held += (
        _group_scales(plan)
        + _fused_reads(plan)
        + plan.early_output_words
        + 2 * plan.lane_rows * attention.has_row_factors
    )
    held += VALUE_ROW_REGISTERS * plan.reads_value_rows
    return held + _WORKING_SETS[plan.target.backend](plan)


def _group_scales(plan: Plan) -> int:
    """Those on their way with a tile, and their addresses. The f32 values of one line wait for them."""
    count = 0
    for scale, streamed in zip((plan.attention.key_scale, plan.attention.value_scale), _streamed(plan), strict=False):
        if groups := by_column_group(scale):
            run = scale_run(streamed[0], groups)
            count += VECTOR_BYTES + 3 * ceil_div(_loads(plan, *streamed) * _load_width(streamed[0]), run)
    return count


def _fused_reads(plan: Plan) -> int:
    """How many more the expressions for K and V fetch than a plain load would, and the f32 values of one load."""
    count, fused = 0, plan.attention.fused
    for expression, streamed in zip((fused.keys, fused.values), _streamed(plan), strict=False):
        operand, loads = streamed[0], _loads(plan, *streamed)
        if expression is None or only_moves(expression, operand.dtype, HEAD_DIM):
            continue
        width, axis = _load_width(operand), POSITION if is_key_major(operand) else HEAD_DIM
        for node in {node for node in expression.value.nodes() if node.op in READS}:
            view = expression.inputs[node.value]
            run = None if node.args else run_along(view, axis, width)
            words = ceil_div(node.dtype.size * (len(set(run.offsets)) if run else width), 4)
            # A thread's loads differ in their keys, so they share what does not follow those.
            count += words * (loads if node.args or view.varies_along(POSITION) else 1)
        count += width - loads * _load_words(operand)
    return count


def register_limit(plan: Plan) -> int:
    """More than four waves put two on a SIMD, and so on."""
    return min(plan.target.max_registers, plan.target.register_file // ceil_div(plan.tiling.waves, SIMDS))


def _scores(plan: Plan) -> int:
    return plan.wave_rows * plan.wave_keys // plan.target.wave_size


def _probabilities(plan: Plan) -> int:
    return plan.lane_rows * plan.wave_keys // plan.pv.inner * plan.pv.operand_words


def _score_inputs(plan: Plan) -> int:
    attention = plan.attention
    tables = sum(len(score.tables) for score in (attention.score, attention.condition) if score)
    return min(tables, 2) * _scores(plan) + sum(
        _scores(plan) * max(operand.dtype.size * operand.vector_width(KEY), 4) // (4 * operand.vector_width(KEY)) + 4
        for operand in (*attention.broadcast_inputs, *attention.condition_inputs)
        if operand.varies_along(KEY)
    )


def _load_width(operand: View) -> int:
    return operand.vector_width(POSITION if is_key_major(operand) else HEAD_DIM)


def _load_words(operand: View) -> int:
    return max(_load_width(operand) * operand.dtype.size // 4, 1)


def _streamed(plan: Plan) -> list[tuple[View, DType, int, bool]]:
    """K, and V unless it is read from K's tile: the type in LDS, the inner dim, and whether the loader transposes."""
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
    for operand, _, head_dim, _ in () if plan.direct else _streamed(plan):
        pieces = power_factor(keys) * power_factor(head_dim * operand.dtype.size // VECTOR_BYTES)
        staged += keys * head_dim // (min(plan.threads, pieces) * _load_width(operand)) * _staged_words(plan, operand)
    staged += PTX_TRANSPOSE_REGISTERS * is_key_major(plan.attention.keys)
    if plan.target.spares_registers and plan.attention.masks.look_backs:
        staged += plan.lane_rows  # Each row's first key. Hopper's defaults have the room.
    attention = plan.attention
    if plan.target.spares_registers and (attention.blocks or attention.cu_seqlens_k or attention.scores_follow_keys):
        staged += 2 * plan.lane_rows  # A walk through listed blocks, a sequence's borders, or each row's place.
    operands = 4 * plan.qk.operand_words
    if plan.target.spares_registers and plan.qk.dtype == F32:
        operands = 3 * operands + _scores(plan)  # They and the weights are split into tf32 parts.
    return max(_probabilities(plan), _score_inputs(plan)) + operands + staged + PTX_ADDRESS_REGISTERS


def _loads(plan: Plan, operand: View, dtype: DType, head_dim: int, transposes: bool) -> int:
    """Per thread and tile, as CopyPattern deals them out. A size that is no power of two leaves threads idle."""
    keys = plan.tiling.block_n
    lines, length = (head_dim, keys) if is_key_major(operand) else (keys, head_dim)
    patch_lines = 4 // dtype.size if transposes else 1
    patches = power_factor(lines // patch_lines) * power_factor(length * operand.dtype.size // VECTOR_BYTES)
    return keys * head_dim // (min(plan.threads, patches) * _load_width(operand))


def _amd_working_set(plan: Plan) -> int:
    attention, tiling, qk = plan.attention, plan.tiling, plan.qk
    staged = sum(
        _loads(plan, operand, dtype, head_dim, transposes) * (1 if plan.direct else _staged_words(plan, operand))
        for operand, dtype, head_dim, transposes in _streamed(plan)
    )
    if plan.head_dim_chunks > 1 and _load_width(attention.keys) * attention.keys.dtype.size < 4:
        # The offsets of these many loads change with each part of the head dim, so none is kept.
        staged -= _loads(plan, *_streamed(plan)[0])
    query_width = attention.queries.vector_width(HEAD_DIM)
    query_loads = plan.lane_rows * tiling.block_d // (qk.inner_groups * query_width)
    has_edges = bool(attention.masks.bounds or attention.masks.causal or attention.key_count % tiling.block_n)
    has_edges |= attention.condition is not None
    has_inputs, holds_queries = bool(attention.score_inputs), plan.head_dim_chunks == 1
    is_wide = holds_queries and qk.operand_words >= 8
    has_narrow_loads = any(_load_width(operand) * operand.dtype.size < VECTOR_BYTES for operand, *_ in _streamed(plan))
    allowances = (
        (8, True),  # LDS addresses.
        (8 if tiling.ping_pong else 12, has_edges),  # A second loop, and the mask's bounds.
        # Wide operands need runs of free registers, which whatever else is live breaks up.
        (8, is_wide and (has_edges or has_inputs)),
        (8, is_wide and has_narrow_loads),
        (32, has_inputs and holds_queries and plan.pv.dtype == F32),
        (12, tiling.key_waves > 1),
        (_scores(plan) // 2, bool(attention.score or attention.condition or attention.weight_factor)),
        # Q is loaded within the loop, and its narrow loads take a register each before they are packed.
        (20 + (query_loads if query_width * qk.dtype.size < 4 else 0), not holds_queries),
        # In vector code, LLVM reads a whole row of V's tile ahead.
        (max(40, tiling.block_dv // 2), plan.pv.inner == 1),
    )
    operand = max(qk.operand_words, plan.pv.operand_words, 4)
    passing = max(_probabilities(plan), _score_inputs(plan))
    if tiling.ping_pong:  # The weights are gone before the next scores come.
        passing = max(passing, Phases.of(plan).ahead * plan.pv.operand_words)
    else:
        passing += plan.target.read_ahead_words
    return passing + operand + staged + sum(count for count, applies in allowances if applies)


_WORKING_SETS = {Backend.AMDGPU: _amd_working_set, Backend.NVPTX: _ptx_working_set}
