"""When a cache of bytes is made ready for wgmma once, in a workspace, rather than by each query tile that reads it.

Under a 16-bit Q, K and V are widened. Under an fp8 Q, V is transposed.
"""

from __future__ import annotations

from math import prod

from rockgen.core.extents import Extent, largest, one_if_below, round_up, smallest
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, AttentionSpec
from rockgen.passes.planning.fp8_plan import WIDE_PIECE, Fp8Plan
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, SLAB_KEYS, WarpgroupPlan, panels
from rockgen.passes.planning.kernel_plan import Plan

LEAST_KEYS = 2048  # Of a sequence. A shorter one does not make up for the launch.
# Transposing saves so little that the launch also needs this many scores for each multiprocessor.
_LEAST_SCORES = 1 << 22
BLOCK_KEYS = SLAB_KEYS  # What one warp copies at a time.
READ_BYTES = 8
_QUERY_SIZES = 16  # About the workspace's bound.
_MOST_BYTES = 256 << 20

Shape = tuple[Extent, ...]


def least_readers(plan: Plan) -> int:
    """The rows, of all heads, that must read a key on average. With fewer, writing it out costs more than it saves."""
    if not isinstance(plan, Fp8Plan):
        # Beside a wide Q's reads, widening overruns the bandwidth of shared memory.
        return 1536 if plan.tiling.block_d > 128 else 6144
    return 6144 if plan.tiling.block_dv > WIDE_PIECE else 12288


def prepared_shapes(plan: Plan, room: Extent) -> tuple[Shape, Shape]:
    """Of the copies of K and V, whose tiles lie as in shared memory. K's is empty where it has no copy."""
    attention = plan.attention
    if isinstance(plan, Fp8Plan):
        return (), (attention.kv_heads, room // SLAB_KEYS, plan.tiling.block_dv, SLAB_KEYS)
    keys, values = (
        (attention.kv_heads, panels(head_dim), room, PANEL_ELEMENTS)
        for head_dim in (attention.head_dim, attention.head_dim_v)
    )
    return keys, values


def _most_readers(attention: AttentionSpec) -> Extent:
    """A bound on any sequence's mean, from what the host knows."""
    rows, keys, masks = attention.rows, attention.key_count, attention.masks
    if masks.causal:
        rows = smallest(rows, largest(keys // 2, rows - keys // 2))
    if masks.band is not None:
        rows = smallest(rows, masks.band + 1)
    return rows * attention.shared_heads


def prepared_keys(plan: Plan) -> Extent:
    """The workspace's room, or 0. A block table may be far wider than any sequence, so the rows bound it too."""
    attention, cache, least = plan.attention, (plan.attention.keys, plan.attention.values), least_readers(plan)
    if not (isinstance(plan, WarpgroupPlan) and plan.may_prepare_cache and plan.value_tiles == 1):
        return 0
    sees_ranges = not (attention.blocks or attention.condition)
    sees_ranges &= not any(bound.per_head for bound in attention.masks.bounds.values())
    is_plain = all(
        view.vector_width(HEAD_DIM) >= READ_BYTES and view.shape[HEAD] == attention.kv_heads for view in cache
    )
    if not (sees_ranges and is_plain) or attention.most_rows * attention.shared_heads < least:
        return 0
    readers, keys = _most_readers(attention), attention.key_count
    # A sequence's first tile may start before its keys, and its last one end after them.
    margin = round_up(plan.key_alignment + plan.tiling.block_n, BLOCK_KEYS) + BLOCK_KEYS
    all_keys = keys * (1 if attention.cu_seqlens_k else attention.batch) + attention.batch * margin
    shapes = [shape for shape in prepared_shapes(plan, BLOCK_KEYS) if shape]
    key_bytes = sum(map(prod, shapes)) // BLOCK_KEYS * plan.pv.dtype.size
    by_rows = attention.rows * attention.shared_heads * attention.queries.shape[BATCH] * (_QUERY_SIZES // len(shapes))
    room = smallest(all_keys, by_rows, _MOST_BYTES // key_bytes) // BLOCK_KEYS * BLOCK_KEYS
    if isinstance(plan, Fp8Plan):
        room *= one_if_below(
            _LEAST_SCORES * plan.target.compute_units // attention.kv_heads // largest(readers, 1), all_keys
        )
    return room * one_if_below(least - 1, readers) * one_if_below(LEAST_KEYS - 1, keys)
