"""Plans for Hopper's latent schedule, in which two warpgroups share a tile's rows and split V's columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd
from typing import Any

from rockgen.core.dtypes import BF16, F16, F32
from rockgen.core.extents import power_factor, round_up
from rockgen.core.spec import HEAD_DIM, POSITION, AttentionSpec
from rockgen.core.views import VECTOR_BYTES
from rockgen.errors import Unsupported
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    MAX_COLUMNS,
    PANEL_ELEMENTS,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
    WarpgroupPlan,
    per_key_scales,
)
from rockgen.passes.planning.staged_inputs import StagedInput
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import Target

LATENT_WAVES = 2 * WARPGROUP_WAVES
ROW_NUMBERS = 4  # What a lane hands over besides its weights, in whole vectors. Its last six numbers go alone.


@dataclass(frozen=True)
class LatentPlan(WarpgroupPlan):
    @property
    def producer_warps(self) -> int:
        return 1 if self.uses_tma else WARPGROUP_WAVES

    @property
    def query_warps(self) -> int:
        return 0

    @property
    def tile_columns(self) -> int:
        """Of the one tile that serves as K and as V."""
        return max(self.tiling.block_d, self.tiling.block_dv)

    @property
    def key_tile_bytes(self) -> int:
        return self._tile_bytes(self.attention.keys, self.tile_columns)

    @property
    def value_tile_bytes(self) -> int:
        return 0

    @property
    def handover_bytes(self) -> int:
        """For a tile's weights and a few numbers per row, as the lanes hold them."""
        words = self.tiling.block_n // 4 + ROW_NUMBERS
        return words * F32.size * WARPGROUP_WAVES * self.target.wave_size

    @cached_property
    def staged_inputs(self) -> list[StagedInput]:
        return []

    @property
    def lds_bytes(self) -> int:
        return self.tiling.stages * self.key_tile_bytes + self.qo_buffer_bytes + self.handover_bytes + BARRIER_BYTES

    @property
    def copied_keys(self) -> int:
        """In a paged cache, the keys of one copy: as many as lie in one page. Else 0."""
        if not self.attention.block_table:
            return 0
        return power_factor(gcd(self.attention.keys.shape[POSITION], self.tiling.block_n))

    @cached_property
    def key_alignment(self) -> int:
        return max(super().key_alignment, self.copied_keys)

    @property
    def can_balance(self) -> bool:
        """A decode's heads may fill several tiles, and those all see about the same keys."""
        return self.attention.most_rows <= WARPGROUP_ROWS and self.has_one_range_per_sequence

    def check(self) -> None:
        tiling, attention = self.tiling, self.attention
        dtypes = {attention.queries.dtype, attention.keys.dtype, *attention.product_dtypes}
        for holds, reason in (
            (self.target.warpgroups, f"{self.target.name} has none"),
            (attention.values_in_keys, "blockM must be 16 times waves, unless V is the start of K"),
            (dtypes in ({F16}, {BF16}), "a latent attention's Q and K must be both f16 or both bf16"),
            (not attention.weight_factor, "a latent attention's weights must have no factor"),
            (not attention.has_group_scales, "K and V must not have scales per group of columns"),
            (
                attention.keys.vector_width(HEAD_DIM) * 2 == VECTOR_BYTES and not per_key_scales(attention),
                "a latent cache needs aligned rows and no scale per key",
            ),
            (self.copies_queries, "a latent attention's Q must have rows of whole, aligned 16-byte pieces"),
            (tiling.key_waves == 1, "keyWaves must be 1"),
            (attention.shared_heads % tiling.packed_heads == 0, f"packedHeads must divide {attention.shared_heads}"),
            (tiling.matrix == "16x8x16" and not tiling.direct_to_lds, "matrix and directToLds cannot be chosen"),
            (tiling.block_n in (16, 32, 48, 64), "blockN must be 16, 32, 48 or 64"),
            (tiling.block_d % 16 == 0 and self.head_dim_chunks == 1, "blockD must cover the head dim in steps of 16"),
            (tiling.block_dv in (128, 256, 384, 512), "blockDv must be 128, 256, 384 or 512"),
            (self.value_tiles == 1, "blockDv must cover V's head dim"),
            (2 <= tiling.stages <= 8, "stages must be from 2 to 8"),
            (self.lds_bytes <= self.target.lds_bytes, f"{self.lds_bytes} bytes of shared memory are too many"),
        ):
            if not holds:
                raise Unsupported(f"with warpgroups, {reason}")


def is_latent_tiling(tiling: Tiling) -> bool:
    """The rows leave a warpgroup over."""
    return tiling.warpgroups and (tiling.waves, tiling.block_m) == (LATENT_WAVES, WARPGROUP_ROWS)


def wants_latent_schedule(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> bool:
    if not (target.warpgroups and attention.values_in_keys):
        return False
    if (wanted := choices.get("warpgroups")) is not None:
        is_named = (choices.get("waves"), choices.get("block_m")) == (LATENT_WAVES, WARPGROUP_ROWS)
        return wanted and (is_named or attention.head_dim > MAX_COLUMNS)
    # A tile that is chosen without `warpgroups` is one of the cooperative schedule.
    return attention.head_dim > MAX_COLUMNS and choices.keys() <= {"splits", "balanced"}


def latent_warpgroup_tilings(attention: AttentionSpec) -> Iterator[Tiling]:
    """Best first. With fewer than 64 keys, reading Q from shared memory would hold up the first product."""
    for block_n, stages in product((64, 32, 16), (3, 2)):
        yield Tiling(
            block_m=WARPGROUP_ROWS,
            block_n=block_n,
            block_d=round_up(attention.head_dim, 16),
            block_dv=min(round_up(attention.head_dim_v, 2 * PANEL_ELEMENTS), 2 * MAX_COLUMNS),
            waves=LATENT_WAVES,
            key_waves=1,
            matrix="16x8x16",
            stages=stages,
            packed_heads=attention.shared_heads,
            warpgroups=True,
        )
