"""Plans for the wgmma pipeline with both products in fp8."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Any

from rockgen.core.dtypes import F8_OCP
from rockgen.core.extents import ceil_div, round_up
from rockgen.core.spec import HEAD_DIM, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.planning.hopper import (
    MAX_COLUMNS,
    PANEL_ROW_BYTES,
    SLAB_KEYS,
    SWIZZLE_LINES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
    WarpgroupPlan,
    third_consumer_pays,
)
from rockgen.passes.planning.kernel_plan import page_group
from rockgen.passes.planning.staged_inputs import StagedInput
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.matrix_instructions import mma

INSTRUCTION = mma("f32.e4m3.e4m3.f32", F8_OCP, 32)  # A warp's share of the wgmma.
PART_KEYS = 128  # Each of the producer's warps transposes 32.
# O's columns come from one PV product if they are at most so many. Else from narrow ones, two at a time.
WIDE_PIECE, NARROW_PIECE = 128, 64
MAX_STAGES = 4
SMALL_HEAD_DIM = 64  # Up to here a third consumer gains more than a long tile.
LONG_RANGE = 2048  # Keys, from which a masked attention gains by tiles of two parts.
_REGISTER_SHARES = {1: (248, 56), 2: (232, 40), 3: (160, 32)}
_BOOKKEEPING_REGISTERS = 20


@dataclass(frozen=True)
class Fp8Plan(WarpgroupPlan):
    """An fp8 wgmma reads both operands along the inner dim, so V has a second ring, of transposed tiles."""

    @cached_property
    def instructions(self) -> tuple[MatrixInstruction, MatrixInstruction]:
        return INSTRUCTION, INSTRUCTION

    @property
    def uses_tma(self) -> bool:
        return True

    @property
    def residents(self) -> int:
        return 1

    @property
    def register_shares(self) -> tuple[int, int]:
        return _REGISTER_SHARES[self.consumers]

    @property
    def producer_warps(self) -> int:
        return WARPGROUP_WAVES

    @cached_property
    def parts(self) -> list[range]:
        """A tile's keys. The first part's PV product runs under the second's softmax."""
        keys = self.tiling.block_n
        return [range(first, min(first + PART_KEYS, keys)) for first in range(0, keys, PART_KEYS)]

    @property
    def summing_columns(self) -> int:
        """Constant ones after V's, by which the PV product sums the weights. An LSE needs them before rounding."""
        return 0 if self.attention.lse else SWIZZLE_LINES

    @cached_property
    def pieces(self) -> list[range]:
        """The columns of each PV product."""
        columns = self.tiling.block_dv
        starts = range(0, columns, WIDE_PIECE if columns <= WIDE_PIECE else NARROW_PIECE)
        return [range(*ends) for ends in pairwise([*starts, columns + self.summing_columns])]

    def _tile_bytes(self, operand: View, head_dim: int) -> int:
        return round_up(head_dim, PANEL_ROW_BYTES) * self.tiling.block_n

    @property
    def qo_buffer_bytes(self) -> int:
        """Only Q passes through it."""
        return round_up(self.tiling.block_d, PANEL_ROW_BYTES) * WARPGROUP_ROWS

    @cached_property
    def staged_inputs(self) -> list[StagedInput]:
        return []

    @property
    def slab_bytes(self) -> int:
        return (self.tiling.block_dv + self.summing_columns) * SLAB_KEYS

    @property
    def slabs(self) -> int:
        """Of a tile."""
        return self.tiling.block_n // SLAB_KEYS

    @property
    def reworks_cache(self) -> bool:
        return True

    @property
    def lds_bytes(self) -> int:
        return super().lds_bytes + self.tiling.stages * self.slabs * self.slab_bytes

    def _left_beside(self, registers: int) -> int:
        return self.register_shares[0] - self.tiling.block_dv // 2 - registers - _BOOKKEEPING_REGISTERS

    @property
    def spare_registers(self) -> int:
        """Beside O and the more of: a tile's scores; a part's weights, the PV products and the next part's scores."""
        attention, keys = self.attention, self.tiling.block_n
        region = 0 if attention.score is None else 16 + 16 * len(attention.score_inputs)
        region = max(region, 16 * bool(attention.condition))
        products = len(self.parts[0]) // 8 + (sum(map(len, self.pieces[-2:])) + keys - len(self.parts[0])) // 2
        return self._left_beside(max(keys // 2 + region, products))

    @property
    def overlaps_products(self) -> bool:
        """Whether the next tile's QK can start while the last piece of PV still has its registers."""
        keys = len(self.parts[-1])
        return self._left_beside(keys // 8 + (keys + len(self.pieces[-1])) // 2) >= 0

    @property
    def holds_queries(self) -> bool:
        return False

    def check(self) -> None:
        tiling, attention = self.tiling, self.attention
        if reason := why_no_fp8_warpgroups(attention):
            raise Unsupported(f"warpgroups cannot be used: {reason}")
        self._check_tiling(
            "warpgroups in fp8",
            (tiling.matrix == INSTRUCTION.name and not tiling.direct_to_lds, "matrix and directToLds cannot be chosen"),
            (tiling.block_n % 32 == 0, "blockN must be a multiple of 32"),
            (tiling.block_d % 32 == tiling.block_dv % 32 == 0, "blockD and blockDv must be multiples of 32"),
            (2 <= tiling.stages <= MAX_STAGES, f"stages must be from 2 to {MAX_STAGES}"),
        )
        if self.spare_registers < 0:
            raise Unsupported("with warpgroups, this tile does not fit a consumer's registers")


def has_fp8_products(attention: AttentionSpec) -> bool:
    """In the format that wgmma takes."""
    return attention.probability_dtype == INSTRUCTION.dtype


def why_no_fp8_warpgroups(attention: AttentionSpec) -> str | None:
    if attention.fused.computes_cache:
        return "K and V must lie in memory"
    if attention.omits_softmax:
        return "in fp8, the weights must come from a softmax"
    if any(map(attention.scales_each_key, (attention.key_scale, attention.value_scale))):
        return "in fp8, K and V must not have a scale per key"
    if 0 < page_group(attention) < SWIZZLE_LINES:
        return f"in fp8, pages must hold a multiple of {SWIZZLE_LINES} keys"
    if attention.head_dim > MAX_COLUMNS:
        return f"the head dim is above {MAX_COLUMNS}"
    cache = attention.keys, attention.values
    is_aligned = all(operand.vector_width(HEAD_DIM) == VECTOR_BYTES for operand in (attention.queries, *cache))
    is_plain = all(len(axis) == 1 for operand in cache for axis in operand.layout.axes)
    if not (is_aligned and is_plain and all(operand.stride(-2) for operand in cache)):
        return "in fp8, each row of Q, K and V must lie together in aligned runs of 16 bytes"
    return None


def _key_tiles(attention: AttentionSpec, waves: int) -> Iterator[int]:
    """Best first. A long tile has less work per score, and wastes more on the diagonal."""
    # With the splits fixed, the longest sequence of a batch must not choose the others' tile.
    if not (attention.split_count or attention.merged_splits or attention.blocks or attention.condition):
        masks = attention.masks
        keys = max(masks.most_keys(attention.key_count, attention.rows), 1)
        has_edges = bool(masks.given or attention.cu_seqlens_k)
        if waves == 2 * WARPGROUP_WAVES and attention.score is None and (keys >= LONG_RANGE or not has_edges):
            yield MAX_COLUMNS if has_edges else _fitted(keys, MAX_COLUMNS)
        if not has_edges:
            yield _fitted(keys, PART_KEYS)
    yield from (PART_KEYS, PART_KEYS // 2)


def _fitted(keys: int, longest: int) -> int:
    """The shortest tile that covers the keys in as many steps."""
    return round_up(ceil_div(keys, ceil_div(keys, longest)), INSTRUCTION.inner)


def fp8_tilings(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """Best first."""
    packed = choices.get("packed_heads", attention.shared_heads)
    rows, is_small = attention.rows * packed, max(attention.head_dim, attention.head_dim_v) <= SMALL_HEAD_DIM
    is_tall = is_small and rows > 2 * WARPGROUP_ROWS and third_consumer_pays(attention, target, choices)
    usual = (12, 8, 4) if is_tall else (8, 4) if rows > WARPGROUP_ROWS else (4,)
    given = choices.get("waves", choices.get("block_m", 0) // 16)
    for waves, columns in product((given,) if given else usual, (MAX_COLUMNS, MAX_COLUMNS // 2)):
        for block_n, stages in product(_key_tiles(attention, waves), (3, 2)):
            yield Tiling(
                block_m=16 * waves,
                block_n=block_n,
                block_d=round_up(attention.head_dim, 32),
                block_dv=round_up(ceil_div(attention.head_dim_v, ceil_div(attention.head_dim_v, columns)), 32),
                waves=waves,
                key_waves=1,
                matrix=INSTRUCTION.name,
                stages=stages,
                packed_heads=packed,
                warpgroups=True,
            )
