"""A query tile: its rows, and the operands that come from registers, which are Q and the weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rockgen.core.conditions import lists_tiles
from rockgen.core.dtypes import F32
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, POSITION
from rockgen.core.views import View
from rockgen.passes.bits import apply, powers
from rockgen.passes.kernel.attention.visibility import ListedTiles, PackedRows, TileWalk, Visibility
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor, bits_type
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, lane_index, minimum, select, vector
from rockgen.passes.kernel.isa.base import Isa, Words, to_words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.computed_loader import ComputedOperand
from rockgen.passes.kernel.tiles.gemm import Gemm
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.targets import MatrixInstruction

_FETCHED_QUERY_BYTES = 640  # Of a lane. They lie in registers that O and the scores do not need yet.
_PASSING_L2_SIZES = 5.5  # Measured on an H100 whose L2 is full of written lines.


@dataclass(frozen=True)
class Row:
    """One query row of one head. A row past the end repeats the last one, and is not stored."""

    head: Val
    position: Val  # In Q, so with packed sequences from the start of the first.
    exists: Val
    ahead: int | None = None  # Of the lane's first row, in positions, where both are known to have the same head.
    is_padding: bool = False  # It exists in no lane and no tile.


@dataclass(frozen=True)
class Work:
    plan: Plan
    batch: Val
    first_head: Val
    first_row: Val  # Packed: heads vary fastest.
    first_value: Val  # Along V's head dim.
    split: Val
    splits: Val
    slot: Val  # Where the split's partial result goes: its number, or when balanced its number in the whole batch.
    sequence: PackedRows | None = None
    tiles: tuple[Val, Val] | None = None  # The split's first key tile and its end, where the splits are not equal.
    all_tiles: Val | None = None  # In f32, the key tiles that the whole kernel reads, where the scheduler knows them.

    def eviction_policy(self, isa: Isa, walk: TileWalk) -> Val | None:
        """For K and V. A long stream of such lines only delays the writing back of others, which then costs more."""
        plan = self.plan
        if not plan.reads_keys_once:
            return None
        most = _PASSING_L2_SIZES * plan.target.l2_bytes / (plan.tiling.block_n * plan.cache_bytes_per_key)
        tiles = walk.count.to(F32) * constant(plan.workgroups).to(F32) if self.all_tiles is None else self.all_tiles
        return isa.eviction_policy(tiles < most)

    def row(self, offset: Val | int) -> Row:
        plan, packed, exists = self.plan, self.first_row + offset, TRUE
        if self.sequence is not None:
            end = self.sequence.end * plan.tiling.packed_heads
            packed, exists = clamp(end - 1, 0, packed), packed < end
        elif plan.packed_rows % plan.tiling.block_m != 0:
            packed, exists = minimum(packed, plan.packed_rows - 1), packed < plan.packed_rows
        return Row(self.first_head + packed % plan.tiling.packed_heads, packed // plan.tiling.packed_heads, exists)

    def head_of(self, operand: View) -> Val:
        """The head of K, V or a scale that this workgroup's query heads read."""
        return self.first_head // (self.plan.attention.heads // operand.shape[HEAD])

    def entry_of(self, operand: View) -> Val:
        """The coordinate along the batch. Packed sequences all lie in entry 0."""
        return constant(0) if operand.shape[BATCH] == 1 else self.batch

    def page_table(self, frame: Frame) -> PageTable | None:
        pages = self.plan.attention.block_table
        return None if pages is None else PageTable(self.plan.attention, frame.tensor(pages), self.batch)

    def visibility(self, frame: Frame) -> Visibility:
        rows = self.row(0).position, self.row(self.plan.tiling.block_m - 1).position
        listed = None
        if (lists := self.plan.attention.tile_lists) is not None:
            tile = self.first_row // self.plan.tiling.block_m if self.sequence is None else self.sequence.tile
            group = self.first_head // self.plan.tiling.packed_heads
            listed = ListedTiles(frame, lists, self.batch, group, tile, lists_tiles(self.plan.attention))
        return Visibility(
            frame, self.plan, self.batch, self.first_head, rows, self.split, self.sequence, listed, self.tiles
        )


def locate_key(tensor: Tensor, table: PageTable | None, batch: Val, head: Val, key: Val, entry: Val) -> Pointer:
    """Where it starts in K, V or a scale. `entry` is the block table's for it."""
    if table is None:
        return tensor.at(batch, head) + tensor.byte_offset(POSITION, key)
    return tensor.at(0, head) + table.offset(tensor, entry, key)


def lane_rows(isa: Isa, work: Work, instruction: MatrixInstruction, row_wave: Val) -> list[Row]:
    wave_rows = work.plan.wave_rows
    first = row_wave * wave_rows + lane_index(instruction.row_lanes, isa.thread)
    blocks = range(0, wave_rows, instruction.rows)
    offsets, heads = [block + row for block in blocks for row in instruction.lane_rows], work.plan.tiling.packed_heads
    most = work.plan.attention.most_rows * heads
    return [
        replace(work.row(first + at), ahead=None if at % heads else at // heads, is_padding=at >= most)
        for at in offsets
    ]


def load_queries(frame: Frame, work: Work, rows: Sequence[Row], gemm: Gemm, first_element: Val) -> list[Words]:
    """Straight from memory, as each lane needs them, with zeros past the head dim."""
    attention, instruction = work.plan.attention, gemm.instruction
    width = min(gemm.run, attention.queries.vector_width(HEAD_DIM))
    lane_start, in_vector = operand_start(frame.isa, gemm, first_element)

    def load(row: Row, element: int) -> Val:
        queries = frame.tensor(attention.queries)
        start = queries.at(work.batch, row.head, row.position) + in_vector
        return load_run(queries, start, lane_start, element, width, gemm.inner)

    operands = []
    for row in rows:
        elements = [gemm.inner_index(0, element) for element in range(0, gemm.lane_inner, width)]
        if not attention.fused.queries:
            loads = [load(row, element) for element in elements]
        elif row.is_padding:
            loads = [constant(0, *bits_type(width * attention.queries.dtype.size))] * len(elements)
        else:
            places = [(row, lane_start + in_vector + element) for element in elements]
            loads = list(computed_queries(frame, work, places, width, gemm.inner))
        words = to_words(vector([part for bits in loads for part in bits.elements()]))
        operands.append(frame.isa.convert(words, attention.queries.dtype, instruction.dtype))
    return operands


def operand_start(isa: Isa, gemm: Gemm, first_element: Val) -> tuple[Val, Val]:
    """The first element of a row that the lane supplies, and a zero to add to the row's address."""
    lanes = tuple(gemm.inner_index(group, 0) for group in gemm.instruction.inner_lanes)
    if gemm.head_dim_waves > 1:
        lanes += gemm.wave_inner
    lane_start = first_element + lane_index(lanes, isa.thread)
    # A lone row would be loaded into scalar registers, which are too few.
    return lane_start, isa.opaque(constant(0)) if gemm.instruction.inner_groups == 1 else constant(0)


def load_run(tensor: Tensor, row: Pointer, lane_start: Val, element: int, width: int, block: int) -> Val:
    """The bits of `width` neighbours in a row, which is padded to whole blocks with zeros."""
    head_dim, size = tensor.operand.shape[HEAD_DIM], width * tensor.dtype.size
    if head_dim % block == 0:
        return (row + tensor.split_offset(HEAD_DIM, lane_start, element)).load_bits(size)
    wanted = lane_start + element
    bits = (row + tensor.byte_offset(HEAD_DIM, minimum(wanted, head_dim - width))).load_bits(size)
    return select(wanted < head_dim, bits, 0)


def computed_queries(
    frame: Frame, work: Work, places: Sequence[tuple[Row, Val]], width: int, block: int
) -> Iterator[Val]:
    """Of a Q that has an expression: the bits of `width` elements at each place, which is a row and a column.

    The head dim is padded to whole blocks with zeros. Many places are fetched together, so that they wait only once.
    """
    queries, expression = work.plan.attention.queries, work.plan.attention.fused.queries
    assert expression is not None
    operand, head_dim = ComputedOperand(frame, queries, expression, HEAD_DIM, width), queries.shape[HEAD_DIM]
    waiting: list[tuple[Val, list[Val], list[Val]]] = []
    for number, (row, column) in enumerate(places, 1):
        exists, column = (column < head_dim, minimum(column, head_dim - width)) if head_dim % block else (TRUE, column)
        coordinates = [work.entry_of(queries), row.head, row.position, column]
        waiting.append((exists, coordinates, operand.fetch(coordinates)))
        size = sum(max(piece.dtype.size * piece.length, 4) for *_, pieces in waiting for piece in pieces)
        if number == len(places) or size >= _FETCHED_QUERY_BYTES:
            yield from (select(exists, operand.bits(at, pieces), 0) for exists, at, pieces in waiting)
            waiting = []


def share_weights(isa: Isa, instruction: MatrixInstruction, weights: Words, key_run: int) -> Words:
    """Where every lane supplies the whole inner dim, collects a row's weights from the lanes that computed them."""
    if instruction.inner_groups == instruction.column_groups:
        return weights
    mates = tuple(
        lane for lane, column in zip(powers(isa.target.wave_size), instruction.column_lanes, strict=True) if column
    )
    sources = [isa.lane & ~sum(mates) | constant(apply(mates, group)) for group in range(instruction.column_groups)]
    run = key_run * instruction.dtype.size // 4
    return [
        isa.read_lane(word, source)
        for start in range(0, len(weights), run)
        for source in sources
        for word in weights[start : start + run]
    ]
