"""The kernels that go before and after those of any backward schedule: lists of tiles, and the end of exact sums."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from math import prod

from rockgen.core.backward_spec import BackwardSpec, InputGradient
from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import ceil_div, largest
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import View
from rockgen.passes.kernel.attention.sparse import IndexBlocks, table_shape
from rockgen.passes.kernel.attention.visibility import FIRST_ENTRY
from rockgen.passes.kernel.backward import exact_sums
from rockgen.passes.kernel.backward.input_gradient import is_shared
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.mask_condition import tile_condition
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.walk_listing import ListWalks
from rockgen.passes.kernel.schedules import tile_listing
from rockgen.passes.planning.score_tiles import ScoreTiles
from rockgen.passes.targets import Target


def mask_launches(
    spec: BackwardSpec, target: Target, terms: RowTerms, workspace: Callable[..., View], tilings: Sequence[ScoreTiles]
) -> Generator[KernelLaunch, None, list[BackwardSpec]]:
    """Returns the spec that the kernel of each tiling must have."""
    attention, specs = spec.attention, []
    if (blocks := attention.blocks) is not None:
        table = workspace(I32, *table_shape(attention, blocks))
        attention = replace(attention, blocks=(blocks := replace(blocks, table=table)))
        yield KernelLaunch("blocks", indexing := IndexBlocks(blocks), [table], indexing.workgroups, target.wave_size)

    def with_sums(gradient: InputGradient) -> InputGradient:
        if not (spec.is_deterministic and is_shared(attention, gradient)):
            return gradient
        layout = gradient.view.layout
        return replace(gradient, sums=workspace(I64, largest(layout.span - layout.offset, 0), exact_sums.DIGITS))

    spec = replace(spec, input_gradients=tuple(map(with_sums, spec.input_gradients)))
    for tiles in tilings:
        own = replace(attention, condition=tile_condition(attention, tiles, terms.lse))
        if own.condition is not None:
            own = replace(own, tile_lists=(lists := _lists(own, tiles, workspace)))
            sizes = prod(lists.shape[:3]), tile_listing.THREADS, tile_listing.list_bytes(target)
            yield KernelLaunch("row_tiles" if tiles.owns_keys else "key_tiles", ListWalks(own, tiles), [lists], *sizes)
        specs.append(replace(spec, attention=own))
    return specs


def _lists(attention: AttentionSpec, tiles: ScoreTiles, workspace: Callable[..., View]) -> View:
    """Entries of the batch and heads that share their masks share these too."""
    condition, bounds = attention.condition, attention.masks.bounds.values()
    assert condition is not None
    per_batch = attention.cu_seqlens_q or attention.cu_seqlens_k or any(bound.per_batch for bound in bounds)
    batch = (
        1 if tiles.starts(attention) else largest(attention.batch * (1 if per_batch else condition.follows_batch), 1)
    )
    heads = largest(attention.heads * (1 if any(bound.per_head for bound in bounds) else condition.follows_heads), 1)
    entries = FIRST_ENTRY + ceil_div(tiles.lengths(attention)[1], tiles.walked)
    return workspace(I32, batch, heads, tiles.per_entry(attention), entries)


def input_sums(spec: BackwardSpec) -> list[View]:
    """What the kernel that has the gradients of the score's inputs adds to."""
    return [view for gradient in spec.input_gradients for view in (gradient.view, gradient.sums) if view]


def finishing_launches(spec: BackwardSpec, target: Target) -> Iterator[KernelLaunch]:
    for gradient in spec.input_gradients:
        if gradient.sums is not None:
            work = exact_sums.RoundSums(gradient.view, gradient.sums)
            yield KernelLaunch(f"input{gradient.number}", work, [gradient.view], work.workgroups, exact_sums.THREADS)
