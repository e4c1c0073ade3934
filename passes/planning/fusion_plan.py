"""Which of the maps around an attention its kernels compute. Each of the others is a kernel of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rockgen.core.extents import typical
from rockgen.core.spec import AttentionSpec
from rockgen.errors import Unsupported
from rockgen.passes.planning.kernel_plan import Plan

CACHE = ("keys", "values")
# How many workgroups may each compute the same element of K or V. A kernel of its own reads and writes it once more,
# and takes a launch. Work that only moves elements costs little more than its addresses.
MOST_REPEATS, MOST_REPEATED_MOVES = 4, 16


def choose_fused(attention: AttentionSpec, plan_with: Callable[[Sequence[str]], Plan]) -> list[str]:
    """`attention` has all the work that could be fused, and `plan_with` plans it with only some, by their names."""
    names = list(attention.fused.given)
    if not (attention.fused.queries or attention.fused.computes_cache):
        return names
    apart = plan_with([name for name in names if name not in CACHE])
    if attention.fused.computes_cache and _cache_pays(attention, apart):
        try:
            return _less_reloaded_queries(names, plan_with(names))
        except Unsupported:  # The user's tiling needs K and V in memory.
            pass
    return _less_reloaded_queries([name for name in names if name not in CACHE], apart)


def _less_reloaded_queries(names: list[str], plan: Plan) -> list[str]:
    """Where the head dim comes in parts, Q is loaded again for every tile of keys."""
    return [name for name in names if name != "queries" or plan.head_dim_chunks == 1]


def _cache_pays(attention: AttentionSpec, apart: Plan) -> bool:
    """Hopper's pipelines copy K and V with no register in between, and are worth a pass over them."""
    repeats = typical(apart.row_tiles) * apart.value_tiles * apart.head_groups // attention.kv_heads
    return not apart.tiling.warpgroups and repeats <= (
        MOST_REPEATS if attention.computes_cache_values else MOST_REPEATED_MOVES
    )
