"""Plans for the wgmma pipeline, and Hopper's measured defaults."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from rockgen.core.dtypes import BF16, F16, F32
from rockgen.core.expr import KEY_INDEX
from rockgen.core.extents import ceil_div, highest, round_up
from rockgen.core.prefill_classes import MEDIUM_ROWS, TALLEST_HEAD_DIM, THIN_ROWS, has_tanh
from rockgen.core.spec import BATCH, HEAD_DIM, KEY, POSITION, ROW, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.bits import power_at_least
from rockgen.passes.planning.kernel_plan import Plan, is_key_major, page_group
from rockgen.passes.planning.staged_inputs import NARROWEST_COPY, StagedInput, choose_staged_inputs, is_skewed
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import MatrixInstruction, Target

WARPGROUP_WAVES = 4
WARPGROUP_ROWS = 64
PANEL_ELEMENTS, PANEL_ROW_BYTES = 64, 128  # One row of the 128-byte swizzle.
SWIZZLE_LINES = 8
SLAB_KEYS = 16  # A transposed V is a row of slabs, each with so many keys of every column.
MAX_COLUMNS = 256  # Of one wgmma, and of a TMA box.
BARRIER_BYTES = 512
# Registers per thread of a consumer and of the producer, by the number of consumer warpgroups.
REGISTER_SHARES = {1: (248, 56), 2: (240, 24), 3: (160, 32)}
QUANTISED_REGISTER_SHARES = REGISTER_SHARES | {2: (232, 40)}  # This producer also widens, or fetches scales.
SCALING_REGISTER_SHARES = (224, 56)  # One that does both, beside two consumers.
# The same for a lone consumer, by the number of workgroups on a multiprocessor.
RESIDENT_REGISTER_SHARES = {3: (136, 24), 2: (216, 40)}
RESERVED_LDS_BYTES = 1024  # What the driver keeps of each workgroup's shared memory.
THIRD_CONSUMER_GAINS = {64: 1.2, TALLEST_HEAD_DIM: 1.08}  # In rows per second, as measured for head dims up to these.
_CAPPED_GAIN = 1.05  # The same with a soft cap, up to a head dim of 128.
SHORT_RANGE, BRIEF_LENGTH = 256, 128
FIXED_ROUNDS = 2  # The query tiles that each workgroup has from the start.
_BOOKKEEPING_REGISTERS = 16
_SHORT_SCORE = 10  # Nodes, without constants. ALiBi has nine, and a soft cap with a bias seven.
_QUERY_MARGIN = 16  # Registers that must be left for Q to stay in them.


def panels(elements: int) -> int:
    return ceil_div(elements, PANEL_ELEMENTS)


@dataclass(frozen=True)
class WarpgroupPlan(Plan):
    """`waves` counts the consumers. One more warpgroup produces."""

    @property
    def consumers(self) -> int:
        return self.tiling.waves // WARPGROUP_WAVES

    @property
    def threads(self) -> int:
        return (self.tiling.waves + WARPGROUP_WAVES) * self.target.wave_size

    @property
    def rescales_queries(self) -> bool:
        """Whether a bf16 Q becomes f16, to which keys of 8 bits are quicker to widen."""
        attention = self.attention
        suits = attention.queries.dtype == BF16 and attention.keys.dtype.size == 1 and self.pv.dtype == F16
        return suits and not attention.known_product

    @property
    def qk(self) -> MatrixInstruction:
        return self.pv if self.rescales_queries else super().qk

    @property
    def uses_tma(self) -> bool:
        """Else the producer's threads copy the tiles themselves."""
        return _tma_serves(self.attention)

    @property
    def producer_warps(self) -> int:
        """Those that follow the query tiles."""
        return 2 + self.query_warps if self.uses_tma else WARPGROUP_WAVES

    @property
    def stream_warps(self) -> int:
        """Those of the copying producer that share a tile. Where it widens, half take K's and half take V's."""
        return WARPGROUP_WAVES // 2 if any(self.landing_bytes) else WARPGROUP_WAVES

    def tile_arrivals(self, is_keys: bool) -> int:
        """At a full stage's barrier: each of those warps', and each thread's that does not wait for its copies."""
        has_copies = not self.landing_bytes[not is_keys] or (is_keys and self.scale_bytes > 0)
        return 1 if self.uses_tma else self.stream_warps * (1 + has_copies * self.target.wave_size)

    @property
    def query_warps(self) -> int:
        """The producer warps that bring Q."""
        return self.prefetches_queries * (2 if self.uses_tma else self.stream_warps)

    @property
    def residents(self) -> int:
        """Workgroups on a multiprocessor. A lone consumer leaves it idle in each softmax and between query tiles."""
        if self.consumers > 1 or not self.uses_tma:
            return 1
        room = (self.target.lds_bytes + RESERVED_LDS_BYTES) // (self.lds_bytes + RESERVED_LDS_BYTES)
        needed = self._used_registers + self.tiling.block_d // 4 + _QUERY_MARGIN
        shares = RESIDENT_REGISTER_SHARES.items()
        return next((count for count, (registers, _) in shares if count <= room and needed <= registers), 1)

    @property
    def seats(self) -> int:
        """The workgroups that run at once."""
        return self.target.compute_units * self.residents

    @property
    def register_shares(self) -> tuple[int, int]:
        if self.residents > 1:
            return RESIDENT_REGISTER_SHARES[self.residents]
        if self.consumers == 2 and any(self.landing_bytes) and self.scale_bytes and self.tiling.block_dv <= 128:
            return SCALING_REGISTER_SHARES
        is_quantised = any(self.landing_bytes) or self.scale_bytes
        shares = QUANTISED_REGISTER_SHARES[self.consumers]
        # A balanced producer follows its place in the batch, and gets the registers that the consumers can spare.
        has_room = self._used_registers + self.tiling.block_d // 4 + _QUERY_MARGIN <= shares[0]
        return shares if is_quantised or (self.tiling.balanced and has_room) else REGISTER_SHARES[self.consumers]

    def _tile_bytes(self, operand: View, head_dim: int) -> int:
        lines, length = (head_dim, self.tiling.block_n) if is_key_major(operand) else (self.tiling.block_n, head_dim)
        return panels(length) * lines * PANEL_ROW_BYTES

    @property
    def key_tile_bytes(self) -> int:
        return self._tile_bytes(self.attention.keys, self.tiling.block_d)

    @property
    def value_tile_bytes(self) -> int:
        return self._tile_bytes(self.attention.values, self.tiling.block_dv)

    @property
    def qo_buffer_bytes(self) -> int:
        """A consumer's own space, for Q on its way in and O on its way out."""
        return panels(max(self.tiling.block_d, self.tiling.block_dv)) * WARPGROUP_ROWS * PANEL_ROW_BYTES

    @property
    def lands_by_tma(self) -> bool:
        """Whether TMA brings the bytes that the producer widens."""
        cache = self.attention.keys, self.attention.values
        suits = all(view.dtype.size == 1 and suits_tma(view) and not is_key_major(view) for view in cache)
        return suits and not self.uses_tma and not 0 < page_group(self.attention) < SWIZZLE_LINES

    @property
    def landing_bytes(self) -> tuple[int, int]:
        """For a tile of K and one of V as they are stored, where they must be widened."""
        keys, values, tiling = self.attention.keys, self.attention.values, self.tiling
        if self.lands_by_tma:
            key_line, value_line = (round_up(size, PANEL_ROW_BYTES) for size in (tiling.block_d, tiling.block_dv))
            return key_line * tiling.block_n, value_line * tiling.block_n
        return (
            self.key_tile_bytes // 2 * (keys.dtype != self.qk.dtype),
            self.value_tile_bytes // 2 * (values.dtype != self.pv.dtype),
        )

    @property
    def reworks_cache(self) -> bool:
        """Whether the producer does more to its tiles than to move them."""
        return all(self.landing_bytes)

    @property
    def may_prepare_cache(self) -> bool:
        """Whether an earlier kernel may do that work. Fixed splits promise no such workspace.

        Aligned tiles would make a packed sequence's bits depend on where it starts.
        """
        attention = self.attention
        slides_over_packed_keys = attention.masks.band is not None and attention.cu_seqlens_k
        return self.reworks_cache and not (attention.split_count or attention.merged_splits or slides_over_packed_keys)

    @cached_property
    def key_alignment(self) -> int:
        """A sequence's tiles start whole slabs apart in its copy. Only a look-back moves one from another."""
        slides = self.may_prepare_cache and self.attention.masks.band is not None
        return max(super().key_alignment, SLAB_KEYS * slides)

    @property
    def scale_bytes(self) -> int:
        return len(per_key_scales(self.attention)) * 2 * self.tiling.stages * self.tiling.block_n * F32.size

    @property
    def _pipeline_bytes(self) -> int:
        stages = self.tiling.stages * (self.key_tile_bytes + self.value_tile_bytes)
        producer = sum(self.landing_bytes) + self.scale_bytes
        return stages + self.consumers * self.qo_buffer_bytes + producer + BARRIER_BYTES

    @cached_property
    def staged_inputs(self) -> list[StagedInput]:
        return choose_staged_inputs(self.attention, self.tiling, self.target.lds_bytes - self._pipeline_bytes)

    @property
    def staged_bytes(self) -> int:
        """Of each consumer warp."""
        return sum(staged.warp_bytes for staged in self.staged_inputs)

    @property
    def lds_bytes(self) -> int:
        return self._pipeline_bytes + self.tiling.waves * self.staged_bytes

    @property
    def _score_registers(self) -> int:
        """A short score whose inputs are staged, or hold one value for a row, is computed almost in place."""
        score, staged = self.attention.score, [staged.view for staged in self.staged_inputs]
        if score is None:
            return 0
        is_in_place = [view in staged or not view.varies_along(KEY) for view in self.attention.broadcast_inputs]
        ops = [node.op for node in score.value.nodes() if node.op != "arith.constant"]
        functions = [op for op in ops if op.startswith("math.") and op != "math.absf"]
        if all(is_in_place) and not score.tables and len(ops) <= _SHORT_SCORE and functions in ([], ["math.tanh"]):
            return 8 * len(functions) + sum(max(8, 4 * view.dtype.size * (view in staged)) for view in score.inputs)
        return 16 + 16 * len(score.inputs)

    @property
    def spare_registers(self) -> int:
        return self.register_shares[0] - self._used_registers

    @property
    def _used_registers(self) -> int:
        """A consumer's, for O, one tile's scores and the previous tile's weights."""
        tiling, attention = self.tiling, self.attention
        region = max(self._score_registers, 16 * bool(attention.condition or attention.weight_factor))
        region += 24 * bool(per_key_scales(attention))
        return tiling.block_dv // 2 + tiling.block_n * 3 // 4 + region + _BOOKKEEPING_REGISTERS

    @property
    def holds_queries(self) -> bool:
        """Whether Q stays in registers, which spares shared memory's bandwidth and frees its buffer for the next Q."""
        return self.spare_registers - _QUERY_MARGIN >= self.tiling.block_d // 4 or not self.copies_queries

    @property
    def copies_queries(self) -> bool:
        return self.attention.queries.vector_width(HEAD_DIM) * 2 == VECTOR_BYTES

    @property
    def prefetches_queries(self) -> bool:
        """Whether the producers bring the next Q. They have too few registers to compute one."""
        return self.holds_queries and self.copies_queries and not self.attention.fused.queries

    @property
    def speculates(self) -> bool:
        """Whether the softmax skips the maxima. It then needs another consumer's products to run under.

        ALiBi, or a bias that hides the first keys, would make it start most tiles again. Factors of the weights
        would need registers until it knows.
        """
        return self.consumers > 1 and not (self.attention.scores_follow_keys or self.attention.weight_factor)

    @property
    def has_a_long_pv(self) -> bool:
        """Whether a tile's exponents, and not only its maxima, can be found under the PV product."""
        return self.consumers == 2 and self.tiling.block_dv >= 128 and not self.attention.may_yield_fill

    @property
    def has_room_for_a_series(self) -> bool:
        """Whether a soft cap may take one. Longer products hide the chip's own tanh, and are faster with it."""
        is_plain = not (self.staged_inputs or self.rescales_queries)
        return self.speculates and is_plain and self.tiling.block_d + self.tiling.block_dv <= 256

    @property
    def adapts(self) -> bool:
        """Whether it speculates on a stored bias, with no exact differences. Most are flat enough, but not all."""
        attention = self.attention
        is_stored = attention.score is not None and not attention.score.value.uses(KEY_INDEX)
        is_plain = not (attention.weight_factor or attention.omits_softmax or per_key_scales(attention))
        return self.consumers > 1 and attention.scores_follow_keys and is_stored and is_plain

    @property
    def has_one_key_tile(self) -> bool:
        return highest(self.attention.key_count) <= self.tiling.block_n

    @property
    def has_uneven_rounds(self) -> bool:
        """Whether query tiles may differ in length, and are more than those that the workgroups start with."""
        attention = self.attention
        varies = (
            (attention.masks.causal and highest(attention.key_count) > SHORT_RANGE)
            or attention.masks.bounds
            or attention.blocks
            or attention.condition
            or attention.cu_seqlens_q
            or attention.cu_seqlens_k
        )
        return bool(varies) and highest(self.workgroups) > FIXED_ROUNDS * self.seats

    def check(self) -> None:
        tiling, attention = self.tiling, self.attention
        if reason := why_no_warpgroups(attention):
            raise Unsupported(f"warpgroups cannot be used: {reason}")
        key_unit = PANEL_ELEMENTS if any(map(is_key_major, (attention.keys, attention.values))) else 16
        # A warp of the copying producer takes a quarter of the keys, eight at a time if they are bytes.
        key_unit = 32 if any(self.landing_bytes) else key_unit
        self._check_tiling(
            "warpgroups",
            (tiling.matrix == "16x8x16" and not tiling.direct_to_lds, "matrix and directToLds cannot be chosen"),
            (tiling.block_n % key_unit == 0, f"blockN must be a multiple of {key_unit}"),
            (self.uses_tma or tiling.block_n <= 128, "blockN must be at most 128 where TMA cannot load the cache"),
            (tiling.block_d % 16 == tiling.block_dv % 16 == 0, "blockD and blockDv must be multiples of 16"),
            (2 <= tiling.stages <= 8, "stages must be from 2 to 8"),
        )
        if self.spare_registers < (tiling.block_d // 4 if self.holds_queries else 0):
            raise Unsupported("with warpgroups, this tile does not fit a consumer's registers")

    def _check_tiling(self, pipeline: str, *own: tuple[bool, str]) -> None:
        """What holds for any type, and the pipeline's `own` conditions, each with the reason to refuse."""
        tiling, attention = self.tiling, self.attention
        for holds, reason in (
            (self.target.warpgroups, f"{self.target.name} has none"),
            (tiling.waves in (4, 8, 12), "waves must be 4, 8 or 12"),
            (tiling.block_m == 16 * tiling.waves, "blockM must be 16 times waves"),
            (tiling.key_waves == 1, "keyWaves must be 1"),
            (attention.shared_heads % tiling.packed_heads == 0, f"packedHeads must divide {attention.shared_heads}"),
            *own,
            (self.head_dim_chunks == 1, "blockD must cover the head dim"),
            (max(tiling.block_n, tiling.block_d, tiling.block_dv) <= MAX_COLUMNS, "no block may exceed 256"),
            (self.lds_bytes <= self.target.lds_bytes, f"{self.lds_bytes} bytes of shared memory are too many"),
        ):
            if not holds:
                raise Unsupported(f"with {pipeline}, {reason}")


def per_key_scales(attention: AttentionSpec) -> list[View]:
    """K's, then V's."""
    scales = attention.key_scale, attention.value_scale
    return [scale for scale in scales if isinstance(scale, View) and attention.scales_each_key(scale)]


def why_no_warpgroups(attention: AttentionSpec) -> str | None:
    if attention.has_group_scales:
        return "K and V must not have scales per group of columns"
    if attention.fused.computes_cache:
        return "K and V must lie in memory"
    cache = attention.keys, attention.values
    for operand, dtype in zip(cache, attention.product_dtypes, strict=True):
        if not {attention.queries.dtype, dtype} <= {F16, BF16} or (operand.dtype != dtype and operand.dtype.size > 1):
            return "Q must be f16 or bf16, and K and V of its type or of 8 bits"
    if attention.head_dim > MAX_COLUMNS:
        return f"the head dim is above {MAX_COLUMNS}"
    narrowest = min(operand.vector_width(HEAD_DIM) * operand.dtype.size for operand in cache)
    if narrowest < NARROWEST_COPY and not _tma_serves(attention):
        return f"where TMA cannot load K and V, each key's elements must lie in aligned runs of {NARROWEST_COPY} bytes"
    return None


def _tma_serves(attention: AttentionSpec) -> bool:
    cache, group = (attention.keys, attention.values), page_group(attention)
    if group and (group < SWIZZLE_LINES or any(map(is_key_major, cache))):
        return False
    is_as_stored = tuple(operand.dtype for operand in cache) == attention.product_dtypes
    return is_as_stored and not per_key_scales(attention) and all(map(suits_tma, cache))


def suits_tma(operand: View) -> bool:
    along, across = (POSITION, HEAD_DIM) if is_key_major(operand) else (HEAD_DIM, POSITION)
    is_plain = all(len(axis) == 1 for axis in operand.layout.axes)
    is_aligned = operand.vector_width(along) * operand.dtype.size == VECTOR_BYTES
    return is_plain and is_aligned and bool(operand.stride(across))


def is_thin(attention: AttentionSpec) -> bool:
    """Whether it is for the class of prefills with too few rows to fill the chip."""
    return (attention.is_dynamic or attention.is_typical) and attention.most_rows == THIN_ROWS


def has_brief_sequences(attention: AttentionSpec) -> bool:
    """Whether much of a tile of 128 rows and keys would be empty. Small workgroups then share a multiprocessor."""
    head_dim = max(attention.head_dim, attention.head_dim_v)
    if attention.rows > SHORT_RANGE or head_dim > 128:
        return False
    if attention.split_count or attention.merged_splits or not _tma_serves(attention):
        return False
    if attention.cu_seqlens_q is not None and attention.cu_seqlens_k is not None:
        # The keys of other sequences may be many, and a group of heads then needs a tall tile.
        is_alone = attention.cu_seqlens_k == attention.cu_seqlens_q or attention.shared_heads == 1
        return is_alone and attention.rows <= BRIEF_LENGTH
    # As measured. Large heads wait for memory, and small ones gain only what a causal mask lets them skip.
    most_keys = BRIEF_LENGTH if head_dim > 96 else SHORT_RANGE * attention.masks.causal
    return attention.score is None and 80 < attention.key_count <= most_keys


def third_consumer_pays(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> bool:
    packed = choices.get("packed_heads", attention.shared_heads)

    def busiest_rows(consumers: int) -> int:
        """What the workgroup with the most tiles computes, with the rows that pad them."""
        tiles = ceil_div(attention.most_rows * packed, consumers * WARPGROUP_ROWS)
        # With the splits fixed, a sequence must get the same tile in any batch.
        if not (attention.split_count or "splits" in choices or attention.is_typical):
            tiles = ceil_div(tiles * attention.queries.shape[BATCH] * attention.heads // packed, target.compute_units)
        return tiles * consumers * WARPGROUP_ROWS

    head_dim = max(attention.head_dim, attention.head_dim_v)
    gain = next((gain for limit, gain in THIRD_CONSUMER_GAINS.items() if head_dim <= limit), 0)
    is_long = attention.most_rows > MEDIUM_ROWS and attention.cu_seqlens_q is None and _tma_serves(attention)
    if has_tanh(attention.score) and head_dim <= 128 and is_long and not attention.scores_follow_keys:
        gain = max(gain, _CAPPED_GAIN)
    # A taller tile computes more scores above the diagonal.
    is_wasteful = attention.masks.causal and packed == 1 and attention.most_rows <= MEDIUM_ROWS
    if is_wasteful or any(is_skewed(view) and view.varies_along(ROW) for view in attention.broadcast_inputs):
        gain = min(gain, 1)
    return busiest_rows(3) < gain * busiest_rows(2)


def _fitted_key_tiles(attention: AttentionSpec, usual: Sequence[int]) -> Iterator[int]:
    """Each usual size, after the shortest that covers the keys in as many tiles."""
    keys = attention.key_count
    for size in usual:
        yield max(round_up(ceil_div(keys, ceil_div(keys, size)), 16), min(usual))
        yield size


def warpgroup_tilings(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """Best first."""
    packed = choices.get("packed_heads", attention.shared_heads)
    rows = attention.rows * packed
    block_d = round_up(attention.head_dim, 16)
    block_dv = round_up(ceil_div(attention.head_dim_v, ceil_div(attention.head_dim_v, MAX_COLUMNS)), 16)
    is_small = max(block_d, block_dv) <= 64
    may_be_tall = (is_small or _tma_serves(attention) or not attention.is_typical) and not is_thin(attention)
    is_tall = rows > 128 and may_be_tall and third_consumer_pays(attention, target, choices)
    # With the splits fixed, the longest sequence of a batch must not choose the others' tile.
    fits_keys = _tma_serves(attention) and not (attention.split_count or attention.merged_splits)
    is_brief = has_brief_sequences(attention)
    wave_counts = (4, 8, 12) if is_brief or rows <= WARPGROUP_ROWS else (12, 8, 4) if is_tall else (8, 4, 12)
    given_waves = choices.get("waves", choices.get("block_m", 0) // 16)
    # Measured: at a head dim of 256, 64 keys are 1% to 5% faster than the 80 that also fit.
    usual_keys = (64,) if block_dv == MAX_COLUMNS and rows > 128 and _tma_serves(attention) else (128, 96, 80, 64)
    for waves in sorted(wave_counts, key=lambda waves: waves != given_waves):
        # Three consumers have 160 registers each, which longer tiles would overrun.
        tile_keys: Sequence[int] = usual_keys if waves < 12 else (96, 80, 64) if is_small else (64,)
        if is_brief and waves == 4:
            tile_keys = (64,)
        elif fits_keys:
            tile_keys = list(dict.fromkeys(_fitted_key_tiles(attention, tile_keys)))
        tilings = [
            Tiling(
                block_m=16 * waves,
                block_n=block_n,
                block_d=block_d,
                block_dv=block_dv,
                waves=waves,
                key_waves=1,
                matrix="16x8x16",
                stages=stages,
                packed_heads=packed,
                warpgroups=True,
            )
            for block_n, stages in product(tile_keys, (3,) if is_small else (3, 2) if waves == 12 else (2,))
        ]
        # A shorter tile costs less than a bias that is read where it is used.
        yield from sorted(tilings, key=lambda tiling: -len(WarpgroupPlan(attention, target, tiling).staged_inputs))


def streams_by_tma(attention: AttentionSpec) -> bool:
    """Whether a ragged decode of dynamic sizes is quicker on warpgroups: its O is more than one wave's."""
    is_ragged = any(bound.per_batch for bound in attention.masks.bounds.values()) and attention.cu_seqlens_q is None
    is_large = attention.head_dim_v > 128 or attention.rows * attention.shared_heads > 16
    is_dealt = attention.is_typical and not (attention.merged_splits or attention.blocks or attention.condition)
    return is_large and is_ragged and is_dealt and _tma_serves(attention)


def decode_choices(attention: AttentionSpec) -> dict[str, Any]:
    """Three stages of about 32 KB: two workgroups share a multiprocessor, and their copies keep memory busy."""
    row_waves = ceil_div(attention.rows * attention.shared_heads, 16)
    key_bytes = attention.key_bytes
    if row_waves > 2 or attention.values_in_keys or key_bytes > 1024:
        return {}
    if attention.computes_cache_values or attention.has_group_scales:
        # Through registers, small workgroups overlap one's loads best with another's arithmetic.
        tile = {"block_m": 16 * row_waves, "block_n": 32, "waves": 2 * row_waves, "key_waves": 2, "stages": 1}
        whole = {"block_d": round_up(attention.head_dim, 32), "block_dv": round_up(attention.head_dim_v, 32)}
        return tile | whole if max(whole.values()) <= 128 else {}
    key_waves = min(power_at_least(1024 // key_bytes), 4 // row_waves)
    # A short range is all latency, so small workgroups that are all resident at once finish first.
    is_short = min(attention.key_count - 1, attention.masks.sliding_window_look_back or SHORT_RANGE) < SHORT_RANGE
    key_waves = min(key_waves, 2) if is_short else key_waves
    return {
        "block_m": 16 * row_waves,
        "block_n": 32 * key_waves,
        "waves": row_waves * key_waves,
        "key_waves": key_waves,
        "stages": 2 if is_short else 3,
        "direct_to_lds": True,
    }
