"""Plans for the wgmma pipeline with both products in fp8."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rockgen.core.dtypes import F8_OCP
from rockgen.core.extents import ceil_div, round_up
from rockgen.core.spec import HEAD_DIM, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    MAX_COLUMNS,
    PANEL_ROW_BYTES,
    SWIZZLE_LINES,
    WARPGROUP_ROWS,
    WarpgroupPlan,
)
from rockgen.passes.planning.kernel_plan import page_group
from rockgen.passes.planning.staged_inputs import StagedInput
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.matrix_instructions import mma

INSTRUCTION = mma("f32.e4m3.e4m3.f32", F8_OCP, 32)  # A warp's share of the wgmma.
TILE_KEYS = PANEL_ROW_BYTES  # They fill one line of V's transposed tile.
PIECE_COLUMNS = 64  # Of one PV product. Two such are in flight.
STORED_COLUMNS = 128  # Of O, that pass through shared memory at once.
MAX_STAGES = 4
_SWIZZLE_BYTES = SWIZZLE_LINES * PANEL_ROW_BYTES
_REGISTER_SHARES = {1: (248, 56), 2: (232, 40)}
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
        return 3 + self.query_warps

    @property
    def query_warps(self) -> int:
        return int(self.prefetches_queries)

    def _tile_bytes(self, operand: View, head_dim: int) -> int:
        return round_up(head_dim, PANEL_ROW_BYTES) * TILE_KEYS

    @property
    def qo_buffer_bytes(self) -> int:
        line = max(self.tiling.block_d, 2 * min(self.tiling.block_dv, STORED_COLUMNS))
        return round_up(line, PANEL_ROW_BYTES) * WARPGROUP_ROWS

    @cached_property
    def staged_inputs(self) -> list[StagedInput]:
        return []

    @property
    def transposed_start(self) -> int:
        return round_up(super().lds_bytes, _SWIZZLE_BYTES)

    @property
    def transposed_bytes(self) -> int:
        return self.tiling.block_dv * TILE_KEYS

    @property
    def lds_bytes(self) -> int:
        return self.transposed_start + self.tiling.stages * self.transposed_bytes + BARRIER_BYTES

    @property
    def spare_registers(self) -> int:
        """Beside O, a tile's weights, and either its scores or the two pieces of PV, which take as many."""
        attention = self.attention
        region = 0 if attention.score is None else 16 + 16 * len(attention.score_inputs)
        region = max(region, 16 * bool(attention.condition))
        used = self.tiling.block_dv // 2 + TILE_KEYS // 8 + TILE_KEYS // 2 + region + _BOOKKEEPING_REGISTERS
        return self.register_shares[0] - used

    @property
    def overlaps_products(self) -> bool:
        """Whether QK can start while the last piece of PV still has its registers."""
        return self.spare_registers >= PIECE_COLUMNS // 2

    @property
    def holds_queries(self) -> bool:
        return self.spare_registers - PIECE_COLUMNS // 2 >= self.tiling.block_d // 8

    @property
    def copies_queries(self) -> bool:
        return True

    def check(self) -> None:
        tiling, attention = self.tiling, self.attention
        if reason := why_no_fp8_warpgroups(attention):
            raise Unsupported(f"warpgroups cannot be used: {reason}")
        for holds, reason in (
            (self.target.warpgroups, f"{self.target.name} has none"),
            (tiling.waves in (4, 8), "waves must be 4 or 8"),
            (tiling.block_m == 16 * tiling.waves, "blockM must be 16 times waves"),
            (tiling.key_waves == 1, "keyWaves must be 1"),
            (attention.shared_heads % tiling.packed_heads == 0, f"packedHeads must divide {attention.shared_heads}"),
            (tiling.matrix == INSTRUCTION.name and not tiling.direct_to_lds, "matrix and directToLds cannot be chosen"),
            (tiling.block_n == TILE_KEYS, f"blockN must be {TILE_KEYS}"),
            (tiling.block_d % 32 == tiling.block_dv % 32 == 0, "blockD and blockDv must be multiples of 32"),
            (self.head_dim_chunks == 1, "blockD must cover the head dim"),
            (max(tiling.block_d, tiling.block_dv) <= MAX_COLUMNS, "no block may exceed 256"),
            (2 <= tiling.stages <= MAX_STAGES, f"stages must be from 2 to {MAX_STAGES}"),
            (self.lds_bytes <= self.target.lds_bytes, f"{self.lds_bytes} bytes of shared memory are too many"),
        ):
            if not holds:
                raise Unsupported(f"with warpgroups in fp8, {reason}")
        if self.spare_registers < 0:
            raise Unsupported("with warpgroups, this tile does not fit a consumer's registers")


def has_fp8_products(attention: AttentionSpec) -> bool:
    """In the format that wgmma takes."""
    return attention.probability_dtype == INSTRUCTION.dtype


def why_no_fp8_warpgroups(attention: AttentionSpec) -> str | None:
    if attention.fused.computes_cache:
        return "K and V must lie in memory"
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


def fp8_tilings(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """Best first."""
    packed = choices.get("packed_heads", attention.shared_heads)
    waves = choices.get("waves", choices.get("block_m", 0) // 16)
    waves = waves or (8 if attention.rows * packed > WARPGROUP_ROWS else 4)
    for columns in (MAX_COLUMNS, MAX_COLUMNS // 2):
        for stages in (3, 2):
            yield Tiling(
                block_m=16 * waves,
                block_n=TILE_KEYS,
                block_d=round_up(attention.head_dim, 32),
                block_dv=round_up(ceil_div(attention.head_dim_v, ceil_div(attention.head_dim_v, columns)), 32),
                waves=waves,
                key_waves=1,
                matrix=INSTRUCTION.name,
                stages=stages,
                packed_heads=packed,
                warpgroups=True,
            )
