"""A copy of the sequences of an 8-bit cache that many query tiles read, and the kernel that makes it.

The copy is widened or transposed, and has the stages' own layout, so a tile is a few plain runs of bytes. Sequences get
room in their order, for as long as it lasts. The attention's producer prepares what is left, to the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Extent, ceil_div, largest, smallest
from rockgen.core.spec import HEAD_DIM
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.attention.visibility import whole_sequence
from rockgen.passes.kernel.attention.work import locate_key
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import (
    FALSE,
    TRUE,
    Val,
    call,
    constant,
    divide_up,
    lane_index,
    maximum,
    minimum,
    select,
    vector,
)
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder
from rockgen.passes.planning.fp8_plan import INSTRUCTION
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, SWIZZLE_LINES
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.preparation import BLOCK_KEYS, LEAST_KEYS, READ_BYTES, least_readers

# The lines of a transposed tile. Each lane of a consumer gets four neighbours in O, to store at once.
OUTPUT_ORDER = ColumnOrder.in_runs(INSTRUCTION, VECTOR_BYTES, run=4, spread=False)
_SLAB_ORDER = (0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)
_WARPS = 8
_WORKGROUPS_PER_UNIT = 3
_LANES_PER_LINE = PANEL_ELEMENTS // READ_BYTES


@dataclass(frozen=True)
class Span:
    """A sequence's keys below `stop` are in the copy, each in the line of its number plus `shift`."""

    shift: Val
    stop: Val


@dataclass(frozen=True)
class PreparedCache:
    spans: View  # [B,2]
    keys: View | None  # The shapes are those of `prepared_shapes`.
    values: View
    room: Extent  # With none, the kernel is not launched.

    def span(self, frame: Frame, batch: Val) -> Span:
        def read() -> Span:
            return Span(*frame.tensor(self.spans).at(batch).load(I32, 2).elements())

        return update_if(constant(self.room) > 0, Span(constant(0), constant(0)), read)


@dataclass(frozen=True)
class _Sequence:
    number: Val
    begin: Val  # Of the keys that some row sees.
    end: Val
    first_key: Val
    first_line: Val
    lines: Val


@dataclass(frozen=True)
class PrepareCache:
    """Each warp shares out the room for itself, a sequence per lane, and then takes its blocks of each sequence."""

    plan: Plan
    copy: PreparedCache

    @property
    def workgroups(self) -> Extent:
        blocks = self.copy.room // BLOCK_KEYS * self.plan.attention.kv_heads
        return smallest(ceil_div(blocks, _WARPS), _WORKGROUPS_PER_UNIT * self.plan.target.compute_units)

    @property
    def threads(self) -> int:
        return _WARPS * self.plan.target.wave_size

    def emit(self, frame: Frame) -> None:
        """It may run beside the kernel that lists the work, and then outlasts that one."""
        frame.isa.let_next_kernel_start()
        rounds = ceil_div(self.plan.attention.batch, self.plan.target.wave_size)
        loop(0, rounds, constant(0), partial(self._take_sequences, frame))
        frame.isa.wait_for_previous_kernel()

    def _take_sequences(self, frame: Frame, round_: Val, taken: Val) -> Val:
        isa, plan, room = frame.isa, self.plan, constant(self.copy.room)
        batch, lanes = plan.attention.batch, plan.target.wave_size
        number = round_ * lanes + isa.lane
        rows, seen = whole_sequence(frame, plan, number)
        keys, first_key = seen.end - seen.begin, seen.begin & -plan.key_alignment
        first_and_last = (seen.row_end(rows.start) - seen.begin).to(F32) + (seen.end - seen.row_begin(rows.end - 1)).to(
            F32
        )
        reads = (rows.end - rows.start).to(F32) * first_and_last * (plan.attention.shared_heads / 2)
        pays = (number < batch) & (keys >= LEAST_KEYS) & (reads >= keys.to(F32) * least_readers(plan))
        wanted = divide_up(minimum(maximum(seen.end - first_key, 0), room) + plan.tiling.block_n, BLOCK_KEYS)
        wanted = select(pays, wanted * BLOCK_KEYS, 0)
        through = isa.running_total(wanted) + taken
        first_line = minimum(through - wanted, room)
        own = _Sequence(number, seen.begin, seen.end, first_key, first_line, minimum(through, room) - first_line)
        with when((isa.workgroup_id() * self.threads + isa.thread < lanes) & (number < batch)):
            span = vector([first_line - first_key, select(own.lines > 0, first_key + own.lines, 0)])
            frame.tensor(self.copy.spans).at(number).store(span)

        def take(lane: Val, _: None) -> None:
            with when(isa.read_lane(own.lines, lane) > 0):
                self._take_blocks(frame, _Sequence(*(isa.read_lane(value, lane) for value in vars(own).values())))

        loop(0, isa.wave_maximum(select(own.lines > 0, isa.lane + 1, 0)), None, take)
        return minimum(isa.read_lane(through, constant(lanes - 1)), room)

    def _take_blocks(self, frame: Frame, sequence: _Sequence) -> None:
        """The blocks of all sequences and heads go round the warps."""
        isa, heads = frame.isa, self.plan.attention.kv_heads
        warp = isa.workgroup_id() * _WARPS + isa.thread // self.plan.target.wave_size
        warps = constant(largest(self.workgroups, 1) * _WARPS)
        first = (warp + warps - sequence.first_line // BLOCK_KEYS * heads % warps) % warps

        def take(block: Val) -> None:
            prepare = self._widen_block if self.copy.keys else self._transpose_block
            prepare(frame, sequence, block % heads, block // heads * BLOCK_KEYS)

        isa.stride(first, sequence.lines // BLOCK_KEYS * heads, warps, take)

    def _locate(
        self, frame: Frame, sequence: _Sequence, head: Val, lines: Sequence[Val], operand: View
    ) -> list[tuple[Pointer, Val]]:
        """Where each line's key starts, and whether it counts. Hidden keys and stray pages become zeros."""
        attention, tensor = self.plan.attention, frame.tensor(operand)
        pages = attention.block_table
        table = None if pages is None else PageTable(attention, frame.tensor(pages), sequence.number)
        found = []
        for line in lines:
            # Each load is of some visible key, so that none needs a branch and all are in flight together.
            key = maximum(minimum(sequence.first_key + line, sequence.end - 1), sequence.begin)
            entry = table.entry(key) if table else constant(0)
            is_read = key.equals(sequence.first_key + line) & ~(table.is_stray(entry) if table else FALSE)
            found.append((locate_key(tensor, table, sequence.number, head, key, entry), is_read))
        return found

    def _read(self, frame: Frame, operand: View, key: tuple[Pointer, Val], element: Val, size: int) -> Val:
        (start, is_read), head_dim = key, operand.shape[HEAD_DIM]
        source = start + frame.tensor(operand).byte_offset(HEAD_DIM, minimum(element, head_dim - size))
        return select(is_read & (element < head_dim), source.load_bits(size), 0)

    def _widen_block(self, frame: Frame, sequence: _Sequence, head: Val, first: Val) -> None:
        isa, attention, unit = frame.isa, self.plan.attention, frame.isa.lane % _LANES_PER_LINE
        starts = range(0, BLOCK_KEYS, self.plan.target.wave_size // _LANES_PER_LINE)
        lines = [first + start + isa.lane // _LANES_PER_LINE for start in starts]
        pieces = []
        assert self.copy.keys is not None
        for operand, copy in ((attention.keys, self.copy.keys), (attention.values, self.copy.values)):
            for line, key in zip(lines, self._locate(frame, sequence, head, lines, operand), strict=True):
                for panel in range(copy.shape[1]):
                    bits = self._read(frame, operand, key, panel * PANEL_ELEMENTS + unit * READ_BYTES, READ_BYTES)
                    place = frame.tensor(copy).at(head, panel, sequence.first_line + line)
                    pieces.append((bits, operand, copy, place + (unit ^ line % SWIZZLE_LINES) * VECTOR_BYTES))
        for bits, operand, copy, place in pieces:
            place.store(vector(isa.convert(bits.elements(), operand.dtype, copy.dtype)))

    def _transpose_block(self, frame: Frame, sequence: _Sequence, head: Val, first: Val) -> None:
        """A lane takes four columns of each key. The keys get the order that transposing_staging.py gives them."""
        isa, values, columns = frame.isa, self.plan.attention.values, self.plan.tiling.block_dv
        keys = self._locate(frame, sequence, head, [first + key for key in _SLAB_ORDER], values)
        slab = frame.tensor(self.copy.values).at(head, (sequence.first_line + first) // BLOCK_KEYS)
        starts = range(0, columns, self.plan.target.wave_size * I32.size)
        reads = [[self._read(frame, values, key, isa.lane * I32.size + at, I32.size) for key in keys] for at in starts]
        # Two lanes trade their even and odd columns, so that together they store whole sectors.
        picks, column = select((isa.lane & 1).equals(0), 0x6420, 0x3175), isa.lane // 2 * 8 + isa.lane % 2
        own_line = lane_index(tuple(map(OUTPUT_ORDER.position, (1, 8, 16, 32, 64))), isa.lane)
        for start, words in zip(starts, reads, strict=True):
            words = [call("nvvm.prmt", I32, *isa.swap_lanes(word, 1), picks) for word in words]
            squares = [isa.transpose(words[at : at + 4], values.dtype) for at in range(0, BLOCK_KEYS, 4)]
            with when(TRUE if start + starts.step <= columns else column + start < columns):
                for at, line in enumerate(zip(*squares, strict=True)):
                    (slab + (own_line + OUTPUT_ORDER.position(start + 2 * at)) * BLOCK_KEYS).store(vector(line))
