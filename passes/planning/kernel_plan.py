"""What follows from an attention, a target and a tiling: sizes and the grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockgen.core.dtypes import F16, F32, FP8_TYPES, QUANTISED_TYPES, DType
from rockgen.core.extents import Extent, ceil_div, one_if_below, power_factor, round_up, smallest, typical
from rockgen.core.runs import only_moves
from rockgen.core.spec import HEAD_DIM, KEY, POSITION, AttentionSpec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.target import DirectCopy

PAGE_GROUP = 16  # The most neighbouring keys that share one look-up of their page.
LONG_HEAD_DIM = 256
DECODE_ROWS = 16  # Query rows per head, up to which an attention counts as decode.
MAX_READING_WAVES = 2  # Up to this many waves may each convert or transpose the same part of a tile.
_EARLY_OUTPUT_ROWS, _EARLY_OUTPUT_WORDS = 32, 36
TF32_REGISTERS = 80  # For the parts of f32 operands, and for tiles that pass through registers.
ROW_REGISTERS = 8  # A row's softmax and its bounds.
WORKING_REGISTERS = 63  # What ptxas needs for addresses, operands and weights.


def matrix_pairs(attention: AttentionSpec, target: Target) -> list[tuple[MatrixInstruction, MatrixInstruction]]:
    """The instructions that the two products can use together, best first. They must lay results out alike.

    A chip with no instruction for this fp8 type widens it, exactly, to f16. One whose instructions take more keys
    than a sparse block allows widens to a type that has smaller ones.
    """
    block_keys = attention.blocks.keys if attention.blocks and attention.blocks.keys % 16 == 0 else 0
    widened = [(F16, F16)] if attention.probability_dtype in FP8_TYPES else []
    for qk_dtype, pv_dtype in (attention.product_dtypes, *widened, (F32, F32)):
        pairs = []
        for pv in target.matrix_instructions:
            qks = [
                qk
                for qk in target.matrix_instructions
                if qk.dtype == qk_dtype and (qk.rows, qk.columns) == (pv.rows, pv.columns)
            ]
            if pv.dtype == pv_dtype and qks:
                pairs.append((min(qks, key=lambda qk: qk != pv), pv))
        if any(block_keys % max(pv.inner, pv.columns) == 0 for _, pv in pairs):
            return pairs
    raise Unsupported(f"{target.name} has no instruction for f32 products")


def is_key_major(operand: View) -> bool:
    """Whether neighbouring keys, rather than one key's elements, are neighbours in memory."""
    inner_key, inner_element = (operand.layout.axes[axis][-1] for axis in (POSITION, HEAD_DIM))
    return inner_key.stride == 1 and inner_element.stride != 1


def scale_run(operand: View, groups: View) -> int:
    """How many neighbours in memory share a scale of a group of columns, up to the 16 that are moved together."""
    return 1 if is_key_major(operand) else power_factor(operand.shape[HEAD_DIM] // groups.shape[HEAD_DIM], VECTOR_BYTES)


def page_group(attention: AttentionSpec) -> int:
    """How many keys from a tile's start lie in one page. 0 without pages."""
    return power_factor(attention.keys.shape[POSITION], PAGE_GROUP) if attention.block_table else 0


@dataclass(frozen=True)
class Plan:
    attention: AttentionSpec
    target: Target
    tiling: Tiling
    splits_at_launch: Extent | None = None  # Takes the place of the tiling's splits, which are then only typical.

    @cached_property
    def instructions(self) -> tuple[MatrixInstruction, MatrixInstruction]:
        pairs = matrix_pairs(self.attention, self.target)
        for pair in pairs:
            if pair[1].name == self.tiling.matrix:
                return pair
        names = ", ".join(pv.name for _, pv in pairs)
        raise Unsupported(f"{self.target.name} has no {self.tiling.matrix} instruction for these types, only {names}")

    @property
    def qk(self) -> MatrixInstruction:
        return self.instructions[0]

    @property
    def pv(self) -> MatrixInstruction:
        return self.instructions[1]

    @property
    def threads(self) -> int:
        return self.tiling.waves * self.target.wave_size

    @property
    def head_dim_waves(self) -> int:
        """Waves that share rows and split both head dims: where those are long, the ones that the rows leave over."""
        tiling = self.tiling
        if tiling.key_waves > 1 or not (self.attention.values_in_keys or self.attention.head_dim_v > LONG_HEAD_DIM):
            return 1
        return max(tiling.waves * self.pv.rows // tiling.block_m, 1)

    @property
    def row_waves(self) -> int:
        return self.tiling.waves // (self.tiling.key_waves * self.head_dim_waves)

    @property
    def wave_head_dim(self) -> int:
        return self.tiling.block_d // self.head_dim_waves

    @property
    def wave_head_dim_v(self) -> int:
        return self.tiling.block_dv // self.head_dim_waves

    @property
    def wave_rows(self) -> int:
        return self.tiling.block_m // self.row_waves

    @property
    def wave_keys(self) -> int:
        return self.tiling.block_n // self.tiling.key_waves

    @property
    def packed_rows(self) -> Extent:
        return self.attention.rows * self.tiling.packed_heads

    @property
    def row_tiles(self) -> Extent:
        return ceil_div(self.packed_rows, self.tiling.block_m)

    @property
    def head_groups(self) -> int:
        return self.attention.heads // self.tiling.packed_heads

    @property
    def head_dim_chunks(self) -> int:
        return ceil_div(self.attention.head_dim, self.tiling.block_d)

    @property
    def value_tiles(self) -> int:
        return ceil_div(self.attention.head_dim_v, self.tiling.block_dv)

    @property
    def query_tiles(self) -> Extent:
        """Of all sequences. The rows after the last packed one count as another."""
        if self.attention.cu_seqlens_q is None:
            return self.attention.batch * self.row_tiles
        return self.packed_rows // self.tiling.block_m + (self.attention.batch + 1) * self.spare_tiles

    @property
    def spare_tiles(self) -> int:
        """For each packed sequence: one if it can end inside a tile."""
        return int(self.tiling.packed_heads % self.tiling.block_m != 0)

    @property
    def busy_query_tiles(self) -> Extent:
        """The first so many may see keys. A lone packed sequence starts at a tile's border, so it needs no more."""
        if self.attention.cu_seqlens_q is None:
            return self.query_tiles
        return smallest(self.query_tiles, self.row_tiles + one_if_below(1, self.attention.batch) * self.query_tiles)

    @property
    def unsplit_workgroups(self) -> Extent:
        return self.query_tiles * (self.head_groups * self.value_tiles)

    @property
    def splits(self) -> Extent:
        return self.splits_at_launch or self.tiling.splits

    @property
    def workgroups(self) -> Extent:
        return self.unsplit_workgroups * self.splits

    @property
    def merges(self) -> bool:
        """Whether the splits are ours, so that a second kernel merges them."""
        return self.tiling.splits > 1 and (self.attention.split_count or 1) == 1

    @cached_property
    def key_alignment(self) -> int:
        """Tiles start at multiples of this, so that operands whose keys are neighbours can load several at once."""
        attention = self.attention
        widths = [operand.vector_width(POSITION) for operand in (attention.keys, attention.values)]
        widths += [operand.vector_width(KEY) for operand in (*attention.broadcast_inputs, *attention.condition_inputs)]
        return max(page_group(attention), *widths)

    @property
    def most_tiles(self) -> Extent:
        """The most key tiles that one query tile can see."""
        attention, keys = self.attention, self.attention.key_count
        rows = smallest(attention.rows, ceil_div(self.tiling.block_m, self.tiling.packed_heads) + 1)
        return ceil_div(attention.masks.most_keys(keys, attention.rows, rows, self.key_alignment), self.tiling.block_n)

    def _can_read_value_rows(self, size: int) -> bool:
        """Whether each wave can afford to transpose V in its registers, from whole words of elements this size."""
        return (
            self.row_waves <= MAX_READING_WAVES
            and not any(map(is_key_major, (self.attention.keys, self.attention.values)))
            and self.wave_head_dim_v * size % (4 * self.pv.columns) == 0
        )

    @cached_property
    def keeps_bytes(self) -> bool:
        """Whether a cache of 8 bits stays so in LDS, and is widened after the read."""
        attention = self.attention
        is_bytes = {attention.keys.dtype, attention.values.dtype} <= {
            *QUANTISED_TYPES
        } and not attention.has_group_scales
        return is_bytes and self.qk.dtype.size == self.pv.dtype.size == 2 and self._can_read_value_rows(1)

    @property
    def lds_dtypes(self) -> tuple[DType, DType]:
        if self.keeps_bytes:
            return self.attention.keys.dtype, self.attention.values.dtype
        return self.qk.dtype, self.pv.dtype

    @cached_property
    def shares_tile(self) -> bool:
        """Whether V is read from K's tile."""
        keys, values = self.lds_dtypes
        return (
            self.attention.values_in_keys
            and keys == values
            and not self.attention.has_group_scales
            and self.head_dim_chunks == self.value_tiles == 1
            and self.tiling.block_dv <= self.tiling.block_d
            and self._can_read_value_rows(values.size)
        )

    @property
    def reads_value_rows(self) -> bool:
        """Whether V lies in LDS as it does in memory, and each lane transposes what it has read."""
        return self.keeps_bytes or self.shares_tile

    @property
    def reads_values_transposed(self) -> bool:
        """Whether V lies in LDS as it does in memory and the read turns it, rather than the write."""
        read, pv = self.target.transposed_read, self.pv
        return (
            read is not None
            and not self.reads_value_rows
            and pv.dtype.size == 2
            and not is_key_major(self.attention.values)
            and self.wave_keys % (pv.inner_groups * read.elements) == 0
        )

    def _is_plain_copy(self, operand: View, dtype: DType, expression: TensorExpr | None) -> bool:
        whole_vectors = operand.vector_width(HEAD_DIM) * dtype.size == VECTOR_BYTES
        # A copy by wave needs one buffer for the tile, and a tile for each operand.
        by_lane = self.target.direct_copy is DirectCopy.BY_LANE
        is_served = by_lane or not (self.attention.block_table or self.reads_value_rows)
        if expression and not (by_lane and only_moves(expression, dtype, HEAD_DIM)):
            return False
        return self.tiling.direct_to_lds and operand.dtype == dtype and whole_vectors and is_served

    @property
    def keys_direct(self) -> bool:
        is_plain = self._is_plain_copy(self.attention.keys, self.lds_dtypes[0], self.attention.fused.keys)
        return is_plain and self.head_dim_chunks == 1

    @property
    def values_direct(self) -> bool:
        lies_as_in_memory = self.reads_values_transposed or self.reads_value_rows
        is_plain = self._is_plain_copy(self.attention.values, self.lds_dtypes[1], self.attention.fused.values)
        return is_plain and lies_as_in_memory

    @property
    def direct(self) -> bool:
        """Whether both operands go straight to LDS. One alone would gain nothing: the other sets the pace."""
        return self.keys_direct and self.values_direct and self.tiling.stages > 1

    @property
    def copies_by_wave(self) -> bool:
        return self.direct and self.target.direct_copy is DirectCopy.BY_WAVE

    @property
    def key_tile_bytes(self) -> int:
        return self.tiling.block_n * self.tiling.block_d * self.lds_dtypes[0].size

    @property
    def value_tile_bytes(self) -> int:
        return 0 if self.shares_tile else self.tiling.block_n * self.tiling.block_dv * self.lds_dtypes[1].size

    @property
    def accumulator_registers(self) -> int:
        return self.wave_rows * self.wave_head_dim_v // self.target.wave_size

    @property
    def early_output_words(self) -> int:
        """A decode is short, so it fetches before its loop what the work on O reads, if that takes few registers."""
        work = self.attention.fused.output
        if (
            work is None
            or typical(self.packed_rows) > _EARLY_OUTPUT_ROWS
            or (self.merges and not self.splits_at_launch)
        ):
            return 0
        sizes = [view.dtype.size for view in work.broadcast_inputs.values() if view.varies_along(HEAD_DIM)]
        words = self.accumulator_registers * sum(sizes) // 4 + self.lane_rows * (len(work.inputs) - len(sizes))
        return words * (words <= _EARLY_OUTPUT_WORDS)

    @property
    def lane_rows(self) -> int:
        return self.wave_rows // self.pv.rows * len(self.pv.lane_rows)

    @property
    def query_registers(self) -> int:
        return self.lane_rows * self.wave_head_dim // self.qk.inner * self.qk.operand_words

    @property
    def staged_bytes(self) -> int:
        return self.tiling.stages * (self.key_tile_bytes + self.value_tile_bytes)

    @property
    def parked_query_registers(self) -> int:
        """So much of Q waits in LDS, after the tiles, that the rest, O, the scores and the rows' state leave room."""
        is_prefill = self.row_waves == self.tiling.waves > MAX_READING_WAVES and self.head_dim_chunks == 1
        if not (self.target.spares_registers and is_prefill):
            return 0
        scores = self.wave_rows * self.wave_keys // self.target.wave_size
        held = self.query_registers + self.accumulator_registers + scores + ROW_REGISTERS * self.lane_rows
        held += TF32_REGISTERS * (self.qk.dtype == F32)
        excess = max(held + WORKING_REGISTERS - self.target.registers, 0)
        return min(round_up(excess, 4 * self.lane_rows), self.query_registers)

    @property
    def parked_query_bytes(self) -> int:
        return 4 * self.parked_query_registers * self.threads

    @property
    def lds_bytes(self) -> int:
        tiling = self.tiling
        tiles = self.staged_bytes + self.parked_query_bytes
        if self.head_dim_waves > 1:  # After the tiles lie each wave's partial scores.
            return tiles + tiling.waves * self.wave_rows * tiling.block_n * F32.size
        # At the end, key waves hand over their accumulators and two numbers per row in the same space.
        handing = (tiling.waves - self.row_waves) * self.target.wave_size
        return max(tiles, handing * (self.accumulator_registers + 4 * self.lane_rows) * 4)

    @property
    def cache_bytes_per_key(self) -> int:
        attention = self.attention
        return attention.head_dim * attention.keys.dtype.size if attention.values_in_keys else attention.key_bytes

    @property
    def reads_keys_once(self) -> bool:
        """Whether this is a decode whose K and V may pass through L2, and leave it what it holds."""
        attention, tiling = self.attention, self.tiling
        is_decode_kind = attention.cu_seqlens_q is not None and tiling.key_waves > 1
        # Two query tiles of a sequence run side by side.
        is_decode = attention.most_rows <= min(DECODE_ROWS, 2 * tiling.block_m // attention.shared_heads)
        return self.target.eviction_hints and (is_decode or is_decode_kind)

    @property
    def can_balance(self) -> bool:
        has_one_tile = self.attention.most_rows * self.tiling.packed_heads <= self.tiling.block_m
        return has_one_tile and self.has_one_range_per_sequence

    @property
    def has_one_range_per_sequence(self) -> bool:
        attention = self.attention
        return not (
            attention.cu_seqlens_q
            or attention.blocks
            or attention.condition
            or any(bound.per_head for bound in attention.masks.bounds.values())
        )
