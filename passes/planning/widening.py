"""When a cache of bytes is widened once, into a workspace, rather than by each query tile that reads it."""

from __future__ import annotations

from rockgen.core.extents import Extent, one_if_below, round_up, smallest
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WarpgroupPlan, panels
from rockgen.passes.planning.kernel_plan import Plan

# The rows, of all heads, that must read a key on average. With fewer, writing it out costs more than it saves.
LEAST_READERS = 3072
LEAST_KEYS = 2048  # Of a sequence. A shorter one does not make up for the launch.
BLOCK_KEYS = 16  # What one warp widens at a time.
READ_BYTES = 8
_KEYS_PER_ROW = 8  # The workspace's bound, for each row that shares a KV head. It makes about 16 times Q's size.
_MOST_BYTES = 256 << 20


def widened_keys(plan: Plan) -> Extent:
    """The workspace's room, or 0. A block table may be far wider than any sequence, so the rows bound it too."""
    attention, cache = plan.attention, (plan.attention.keys, plan.attention.values)
    if not (isinstance(plan, WarpgroupPlan) and all(plan.landing_bytes) and plan.value_tiles == 1):
        return 0
    sees_ranges = not (attention.blocks or attention.condition)
    sees_ranges &= not any(bound.per_head for bound in attention.masks.bounds.values())
    is_plain = all(
        view.vector_width(HEAD_DIM) >= READ_BYTES and view.shape[HEAD] == attention.kv_heads for view in cache
    )
    if not (sees_ranges and is_plain) or attention.most_rows * attention.shared_heads < LEAST_READERS:
        return 0
    readers, keys = attention.rows * attention.shared_heads, attention.key_count
    # A sequence's first tile may start before its keys, and its last one end after them.
    margin = round_up(plan.key_alignment + plan.tiling.block_n, BLOCK_KEYS) + BLOCK_KEYS
    all_keys = keys * (1 if attention.cu_seqlens_k else attention.batch) + attention.batch * margin
    key_bytes = sum(operand.shape[HEAD] * panels(operand.shape[HEAD_DIM]) * PANEL_ROW_BYTES for operand in cache)
    room = smallest(all_keys, readers * attention.queries.shape[BATCH] * _KEYS_PER_ROW, _MOST_BYTES // key_bytes)
    return (
        room // BLOCK_KEYS * BLOCK_KEYS * one_if_below(LEAST_READERS - 1, readers) * one_if_below(LEAST_KEYS - 1, keys)
    )
