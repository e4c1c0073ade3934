"""Tilings for head dims that are too long for one wave: latent attention, and on Hopper any such decode."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from rockgen.core.extents import round_up
from rockgen.core.spec import AttentionSpec
from rockgen.passes.bits import power_at_least
from rockgen.passes.planning.plan import LONG_HEAD_DIM, matrix_pairs
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import Target

DEPTH_WAVES = (4, 8)  # Eight where registers are short.
SHORTEST_LATENT = 256


def latent_tilings(attention: AttentionSpec, target: Target) -> Iterator[Tiling]:
    """Best first. Several waves share each row, and each takes its part of both head dims."""
    is_latent = attention.values_in_keys and attention.head_dim_v >= SHORTEST_LATENT
    # With a V of its own, a tile is too large for the other targets' LDS.
    is_decode = target.warpgroups and attention.rows * attention.shared_heads <= 32
    if not (is_latent or (is_decode and attention.head_dim_v > LONG_HEAD_DIM)):
        return
    pairs = matrix_pairs(attention, target)
    rows = min(second.rows for _, second in pairs)
    block_dv = power_at_least(attention.head_dim_v)
    is_tall = attention.rows * attention.shared_heads > rows
    # A byte takes half the LDS, so a tile of the same size holds twice the keys.
    longest = 64 if attention.keys.dtype.size == 1 else 32
    # Latent tiles are small enough for two workgroups on a unit. One alone needs a third stage to keep memory busy.
    stagings = [(2, True), (1, False)] if is_latent else [(3, True), (2, True), (1, False)]
    pipelines = list(product((longest, longest // 2, 16), stagings))
    for depth_waves in DEPTH_WAVES:
        shapes = [
            (round_up(max(attention.head_dim, block_dv), depth_waves * max(16, first.depth)), second.name)
            for first, second in pairs
            if second.rows == rows
        ]
        shapes.sort(key=lambda shape: shape[0])
        for (block_d, matrix), row_waves, pipeline in product(shapes, (2, 1) if is_tall else (1,), pipelines):
            block_n, (stages, direct) = pipeline
            yield Tiling(
                block_m=row_waves * rows,
                block_n=block_n,
                block_d=block_d,
                block_dv=block_dv,
                waves=row_waves * depth_waves,
                key_waves=1,
                matrix=matrix,
                stages=stages,
                packed_heads=attention.shared_heads,
                direct_to_lds=direct,
            )
