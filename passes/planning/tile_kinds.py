"""The kinds of tile among which the sequences of a packed batch are dealt, and how much work each kind can get.

The host knows the batch's totals alone. So these are bounds, which hold for any lengths that give those totals.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import eq, ge

from rockgen.core.extents import (
    Extent,
    Symbolic,
    ceil_div,
    evaluate,
    highest,
    largest,
    one_if_below,
    plain,
    smallest,
    typical,
)
from rockgen.core.row_classes import LONG_PREFILL, ROW_CLASSES, SHORT_CLASSES, row_class
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import Mode
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.hopper import WARPGROUP_ROWS, has_brief_sequences
from rockgen.passes.planning.kernel_plan import DECODE_ROWS, Plan
from rockgen.passes.planning.latent_plan import LatentPlan
from rockgen.passes.planning.splits import MAX_SPLITS, is_light, lengths_differ, resident_workgroups, streams
from rockgen.passes.planning.tiling import PerfConfig, Tiling

# A split sees at least this many keys for each row of the partial results that it writes.
KEYS_PER_PARTIAL_ROW = 4
_FEW_TILES = 8
_PROMPT_ROUNDS = 2  # A causal prompt's tiles are all cut like its longest, which is up to twice their mean.


@dataclass(frozen=True)
class TileKind:
    """A kernel, and the sequences that it takes: those of more than `above_rows` rows, up to `most_rows`."""

    plan: Plan
    above_rows: Extent
    most_rows: Extent

    @property
    def workgroups_per_item(self) -> int:
        return self.plan.head_groups * self.plan.value_tiles

    @property
    def resident_items(self) -> float:
        return resident_workgroups(self.plan) / self.workgroups_per_item

    @property
    def decode_rounds(self) -> int:
        """How often the splits of its decodes fill the chip. On an H200, a second round slows the wgmma pipeline."""
        return 1 if self.plan.tiling.warpgroups and not isinstance(self.plan, LatentPlan) else 2

    @property
    def has_costly_splits(self) -> bool:
        """The latent schedule overlaps nothing with the start and the end of a split, whose partial rows are long."""
        return isinstance(self.plan, LatentPlan)

    @property
    def tiles_per_split(self) -> int:
        """The fewest."""
        if self.plan.tiling.warpgroups:
            return 2
        return max(2, KEYS_PER_PARTIAL_ROW * self.plan.tiling.block_m // self.plan.tiling.block_n)

    @property
    def query_tiles(self) -> Extent:
        """The rows after the last sequence count as one more."""
        attention, tiling = self.plan.attention, self.plan.tiling
        if attention.cu_seqlens_q is None:
            return self.plan.query_tiles * one_if_below(self.above_rows, self.most_rows)
        sequences = smallest(attention.batch + 1, attention.rows // (self.above_rows + 1))
        each = ceil_div(self.most_rows * tiling.packed_heads, tiling.block_m)
        tiles = smallest(sequences * each, sequences * self.plan.spare_tiles + self.plan.packed_rows // tiling.block_m)
        return tiles * one_if_below(self.above_rows, self.most_rows)

    @property
    def is_small(self) -> Extent:
        """1 if even full sequences would leave each unit so few key tiles that their true lengths hardly matter."""
        most = int(_FEW_TILES * self.resident_items)
        return one_if_below(self.query_tiles, most // largest(self.plan.most_tiles, 1) + 1)

    @property
    def _most_splits(self) -> Extent:
        return largest(1, smallest(self.plan.most_tiles // self.tiles_per_split, MAX_SPLITS))

    def _dealt_splits(self, rounds: int) -> int:
        """With room for the rounding of each sequence's share."""
        return int(rounds * self.resident_items * 1.01) + 1

    @property
    def items(self) -> Extent:
        """The splits of all query tiles. Costly ones are not cut in proportion, so they take no share from prompts."""
        rounds = (sum if self.has_costly_splits else max)((self.decode_rounds, _PROMPT_ROUNDS))
        return smallest(self.query_tiles + self._dealt_splits(rounds), self.query_tiles * self._most_splits)

    @property
    def slots(self) -> Extent:
        """The splits of the tiles that have several."""
        most = smallest(2 * self._dealt_splits(self.decode_rounds), self.query_tiles * self._most_splits)
        return most * one_if_below(1, self._most_splits)


def wants_kinds(plan: Plan, config: PerfConfig, lists_keys: bool = False) -> bool:
    """A chosen tiling takes all sequences. The tuner spells out the default, which stays what it is."""
    if not can_deal(plan.attention) or is_light(plan) or config.choices.keys() & {"splits", "balanced"}:
        return False
    if plan.attention.cu_seqlens_q is None and not _gains_from_a_list(plan, lists_keys):
        return False
    default = choose_plan(plan.attention.typical(), plan.target, PerfConfig({})) if config.choices else plan
    return without_splits(default.tiling) == without_splits(plan.tiling)


def _gains_from_a_list(plan: Plan, lists_keys: bool) -> bool:
    """Ragged sequences of a few rows that are not one stream of keys.

    Where the rows list their keys, the work is listed beside the kernel that finds those.
    """
    pays = lists_keys or (typical(plan.packed_rows) >= WARPGROUP_ROWS and not streams(plan))
    attention = plan.attention
    extends_a_cache = attention.masks.causal and highest(attention.key_count) > SHORT_CLASSES[-1][1]
    is_few = attention.most_rows <= (ROW_CLASSES[-1][0] if extends_a_cache else DECODE_ROWS)
    return plan.tiling.warpgroups and pays and is_few and lengths_differ(plan) and plan.has_one_range_per_sequence


def choose_kinds(own: Plan, config: PerfConfig) -> tuple[list[Tiling], list[int]]:
    """The tilings from few rows to many, and the most rows of each but the last.

    `own` suits the mean number of rows, and is among them. Each is what such a sequence would get in a call by itself.
    """
    attention = own.attention
    if attention.cu_seqlens_q is None:
        return [without_splits(own.tiling)], []
    mean, decode, chunk = row_class(typical(attention.rows)), ROW_CLASSES[0], ROW_CLASSES[-1]

    def tiling_for(sizes: tuple[int, int]) -> Tiling:
        plan = own if sizes == mean else choose_plan(_typical_at(attention, *sizes), own.target, config)
        return without_splits(plan.tiling)

    def most_rows(tiling: Tiling, rows: int) -> int:
        return max(rows, tiling.block_m // tiling.packed_heads)

    # Hopper's kinds run side by side, each started early by the one before, so it keeps to three that grow taller.
    has_few = own.target.warpgroups
    # The tile of brief sequences serves a few rows better than a decode's does.
    is_brief = mean == chunk and own.tiling.warpgroups and has_brief_sequences(attention.typical())
    others = () if is_brief else ROW_CLASSES[:1] if has_few else ROW_CLASSES
    tilings = {sizes: tiling_for(sizes) for sizes in {mean, *([] if mean == decode else [*others, LONG_PREFILL])}}
    if has_few and len({tiling.block_m for tiling in tilings.values()}) == 2 and mean[0] < chunk[0]:
        tilings[chunk] = tiling_for(chunk)
    is_redundant = ge if has_few else eq
    kinds: list[tuple[Tiling, int]] = []
    for (rows, _), tiling in sorted(tilings.items()):
        while kinds and (is_redundant(kinds[-1][0].block_m, tiling.block_m) or kinds[-1][1] >= most_rows(tiling, rows)):
            if (earlier := kinds.pop()[0]) == tilings[mean]:
                tiling = earlier
        kinds.append((tiling, most_rows(tiling, rows)))
    return [tiling for tiling, _ in kinds], [rows for _, rows in kinds[:-1]]


def without_splits(tiling: Tiling) -> Tiling:
    return replace(tiling, splits=1, balanced=False)


def can_deal(attention: AttentionSpec) -> bool:
    """Fixed splits promise the same bits in any batch. Lists of tiles and a second pass are for one tiling."""
    is_dynamic = isinstance(attention.batch if attention.cu_seqlens_q is None else attention.rows, Symbolic)
    return (
        is_dynamic
        and not attention.blocks
        and not any(
            (
                attention.split_count,
                attention.merged_splits,
                attention.condition,
                attention.hidden,
                attention.omits_softmax,
            )
        )
    )


def _typical_at(attention: AttentionSpec, rows: int, batch: int) -> AttentionSpec:
    chosen = {plain(attention.rows): rows, plain(attention.batch): batch}
    sizes = {symbol.value.name: chosen.get(symbol.value.name, symbol.typical) for symbol in attention.symbols}

    def sized(mode: Mode) -> Mode:
        return Mode(evaluate(plain(mode.size), sizes), mode.stride)

    spec = attention.with_views(lambda view: view.with_modes(sized))
    return replace(spec, row_limit=attention.most_rows, is_typical=True)


def tile_kinds(plans: Sequence[Plan], row_limits: Sequence[int], own: int) -> list[TileKind]:
    """In the order of their launches. One sequence alone has the mean length, so the other kinds get nothing."""
    attention = plans[own].attention
    is_mixed = one_if_below(1, attention.batch)
    borders = [
        smallest(limit * is_mixed if number < own else limit + (1 - is_mixed) * attention.rows, attention.rows)
        for number, limit in enumerate(row_limits)
    ]
    ranges = pairwise([0, *borders, attention.rows])
    kinds = [TileKind(plan, *rows) for plan, rows in zip(plans, ranges, strict=True)]
    return [kind for kind in reversed(kinds) if kind.query_tiles != 0]
