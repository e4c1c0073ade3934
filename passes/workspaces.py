"""The buffers that pass from one of an attention's kernels to the next."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.conditions import lists_tiles
from rockgen.core.dtypes import F32, I32, DType
from rockgen.core.extents import Extent, ceil_div, largest, one_if_below, round_up
from rockgen.core.spec import AttentionSpec, SparseBlocks
from rockgen.core.views import Layout, View
from rockgen.dialect.signature import tensor_type
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.sparse import table_shape
from rockgen.passes.kernel.attention.visibility import FIRST_ENTRY
from rockgen.passes.kernel.ir.values import ir_type
from rockgen.passes.kernel.scheduler.tile_scheduler import TileCounter
from rockgen.passes.kernel.scheduler.work_list import LINE_WORDS, WorkList
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.planning.hopper import FIXED_ROUNDS, PANEL_ROW_BYTES, WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.preparation import prepared_shapes
from rockgen.passes.planning.splits import streams, stretches

_LINE_BYTES = 128  # Rows that start elsewhere are written in parts of sectors, which L2 must first read.


@dataclass(frozen=True, eq=False)
class Workspace:
    type: ir.Type
    size: Extent | None = None  # In elements, where the type does not say.

    @classmethod
    def of(cls, dtype: DType, *shape: Extent) -> Workspace:
        if all(isinstance(extent, int) for extent in shape):
            return cls(tensor_type(shape, ir_type(dtype)))
        return cls(tensor_type([prod(shape)], ir_type(dtype)), prod(shape))


def workspace(dtype: DType, *shape: Extent) -> View:
    return View(Workspace.of(dtype, *shape), dtype, Layout.row_major(shape).simplified())


def partial_results(plan: Plan, results: Destination) -> Destination:
    """Where the splits leave what the merge reads. Beside a large row_max, an f32 LSE has no bits for log(row_sum)."""
    attention, balanced = plan.attention, plan.tiling.balanced
    dealt = attention.batch + stretches(plan) if streams(plan) else attention.batch * plan.splits
    batch, slots = (1, dealt) if balanced else (attention.queries.shape[0], plan.splits)
    rows = batch, attention.heads, slots, attention.rows
    output, lse = workspace(F32, *rows, attention.head_dim_v), workspace(F32, *rows)
    shares = workspace(I32, attention.batch, 2) if balanced else None
    if plan.splits_at_launch is None:
        buffer = Workspace.of(F32, 2, *rows)
        return Destination(output, _moved(lse, buffer, 0), shares, totals=_moved(lse, buffer, prod(rows)))

    # The partial results share one buffer, which is empty where a launch does not split.
    firsts = workspace(I32, attention.batch) if balanced and streams(plan) else None
    output_start = round_up((3 if firsts else 2) * attention.batch, _LINE_BYTES // F32.size) if balanced else 0
    lse_start = output_start + prod(output.shape)
    totals_start = lse_start + prod(rows)
    buffer = Workspace.of(F32, (totals_start + prod(rows)) * one_if_below(1, plan.splits))
    return Destination(
        _moved(output, buffer, output_start),
        _moved(lse, buffer, lse_start),
        shares and _moved(shares, buffer, 0),
        unsplit=results,
        totals=_moved(lse, buffer, totals_start),
        firsts=firsts and _moved(firsts, buffer, 2 * attention.batch),
    )


def partial_tiles(plan: Plan, slots: Extent, results: Destination) -> Destination:
    """Likewise for a kind of tile in a packed batch, where only the tiles that are split take room."""
    rows = 1, plan.head_groups, slots, plan.tiling.block_m
    output, lse = workspace(F32, *rows, plan.attention.head_dim_v), workspace(F32, *rows)
    lse_start = prod(output.shape)
    buffer = Workspace.of(F32, slots * (plan.head_groups * plan.tiling.block_m * (plan.attention.head_dim_v + 2)))
    totals = _moved(lse, buffer, lse_start + prod(rows))
    return Destination(_moved(output, buffer, 0), _moved(lse, buffer, lse_start), None, results, totals, by_tile=True)


def work_list(items: Extent, slots: Extent, is_first: Extent, is_last: Extent) -> WorkList:
    return WorkList(workspace(I32, 1 + items + slots, LINE_WORDS), items, slots, is_first, is_last)


def prepared_cache(plan: Plan, room: Extent) -> PreparedCache:
    spans = workspace(I32, plan.attention.batch, 2)
    key_shape, value_shape = prepared_shapes(plan, room)
    keys = workspace(plan.qk.dtype, *key_shape) if key_shape else None
    values = workspace(plan.pv.dtype, *value_shape)
    unit = values.dtype.size
    keys_start = round_up(plan.attention.batch * (2 * I32.size // unit), PANEL_ROW_BYTES // unit)
    values_start = keys_start + (prod(keys.shape) if keys else 0)
    buffer = Workspace.of(values.dtype, (values_start + prod(values.shape)) * one_if_below(0, room))
    keys = keys and _moved(keys, buffer, keys_start)
    return PreparedCache(_moved(spans, buffer, 0), keys, _moved(values, buffer, values_start), room)


def _moved(operand: View, buffer: Workspace, start: Extent) -> View:
    return replace(operand, buffer=buffer, layout=replace(operand.layout, offset=start))


def block_table(attention: AttentionSpec, blocks: SparseBlocks) -> View:
    """For each block of rows, lists over the blocks of keys. See kernel/attention/sparse.py."""
    return workspace(I32, *table_shape(attention, blocks))


def tile_lists(plan: Plan) -> View:
    """For each query tile, a list of key tiles. It is empty in a call that lists none. See ListedTiles."""
    attention = plan.attention
    assert attention.condition is not None
    others: list[Any] = [*attention.masks.bounds.values(), *([attention.blocks] if attention.blocks else [])]
    per_batch = attention.cu_seqlens_k is not None or any(other.per_batch for other in others)
    batch = largest(attention.batch * (1 if per_batch else attention.condition.follows_batch), 1)
    per_head = any(other.per_head for other in others)
    groups = largest(plan.head_groups * (1 if per_head else attention.condition.follows_heads), 1)
    batch, tiles = (batch, plan.row_tiles) if attention.cu_seqlens_q is None else (1, plan.query_tiles)
    entries = FIRST_ENTRY + ceil_div(attention.key_count, plan.tiling.block_n)
    return workspace(I32, batch * lists_tiles(attention), groups, tiles, entries)


def tile_counter(plan: Plan) -> TileCounter | None:
    if not (isinstance(plan, WarpgroupPlan) and plan.has_uneven_rounds) or (plan.tiling.balanced and streams(plan)):
        return None
    is_needed = one_if_below(FIXED_ROUNDS * plan.seats, plan.workgroups)
    return TileCounter(workspace(I32, is_needed), is_needed)
