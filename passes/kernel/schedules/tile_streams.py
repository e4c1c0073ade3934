"""How a warp of the copying producer finds its keys of a tile, and moves their K or V to shared memory.

Copies of 16-bit elements go in place. Bytes land in a space of the warp's own first, by TMA or by cp.async, and are
widened from there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import I32, I64, DType
from rockgen.core.spec import HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.work import Work, locate_key
from rockgen.passes.kernel.ir.control import update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, select, vector
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx, read_neighbour, start_copy
from rockgen.passes.kernel.isa.warpgroups import Slot, publish_to_async_units, sync_warp
from rockgen.passes.kernel.schedules.tma_staging import SharedStorage, landing_tiles
from rockgen.passes.kernel.tiles.tma import Piece
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, PANEL_ROW_BYTES, SWIZZLE_LINES, WARPGROUP_WAVES, panels

_READS_AHEAD = 2  # Pieces that a thread has read from the landing space and not yet widened.


def current_lane() -> Val:
    """Read at each use. Else all that follows from it would be computed ahead, and the producer has few registers."""
    return ptx("mov.u32 $0, %laneid;", results=[I32])[0]


@dataclass(frozen=True)
class FoundKey:
    number: Val  # Negative where it is hidden.
    entry: Val  # Of the block table.


class KeyFinder:
    """Looks up the keys of one query tile's walk."""

    def __init__(self, frame: Frame, work: Work) -> None:
        self._work, self.table, self.visibility = work, work.page_table(frame), work.visibility(frame)
        self.walk = self.visibility.walk(work.split, work.splits)

    def find(self, step: Val, key: Val, is_wanted: Val, run: int = 1) -> FoundKey:
        """`key` counts from the tile's start. It stands for a run of keys, and is hidden only if they all are."""
        table, number = self.table, self.walk.first_key(step) + key
        is_wanted &= (step < self.walk.count) & (number + run > self.visibility.begin) & (number < self.visibility.end)
        entry = constant(0, table.table.dtype if table else I32)
        if table is not None:
            entry = update_if(is_wanted, entry, partial(table.entry, number))
        return FoundKey(select(is_wanted, number, -1), entry)

    def is_stray(self, key: FoundKey) -> Val:
        return self.table.is_stray(key.entry) if self.table else FALSE

    def is_read(self, key: FoundKey) -> Val:
        return (key.number >= 0) & ~self.is_stray(key)

    def locate(self, tensor: Tensor, key: FoundKey) -> tuple[Pointer, Val]:
        """Where the key starts in K, V or a scale, and whether it may be read."""
        batch, head = self._work.batch, self._work.head_of(tensor.operand)
        return locate_key(tensor, self.table, batch, head, key.number, key.entry), self.is_read(key)


class TileStream(ABC):
    """A warp takes whole quarters of a tile's keys, and neighbouring lanes one key's part of a panel."""

    def __init__(self, shared: SharedStorage, work: Work, finder: KeyFinder, rank: Val, is_keys: bool) -> None:
        self._shared, self._work, self._finder, self._rank, self._is_keys = shared, work, finder, rank, is_keys
        self._isa, self._plan = isa, plan = shared.frame.isa, shared.plan
        self._policy = work.eviction_policy(isa, finder.walk)
        tile = shared.keys if is_keys else shared.values
        self._tensor, self._block = shared.frame.tensor(tile.operand), tile.head_dim
        self._dtype: DType = (plan.qk if is_keys else plan.pv).dtype
        self.stage = shared.key_stage if is_keys else shared.value_stage
        self.widens = tile.operand.dtype != self._dtype
        self.quarters, self.quarter_keys = range(WARPGROUP_WAVES // plan.stream_warps), tile.keys // WARPGROUP_WAVES
        self._unit = VECTOR_BYTES // tile.operand.dtype.size
        self._lanes_per_key = lanes_per_key = PANEL_ELEMENTS // self._unit
        self._lane_unit, self._first_element = isa.lane % lanes_per_key, constant(0) if is_keys else work.first_value
        self._lane_row = self._row_of(isa.lane // lanes_per_key)
        self._rounds = range(0, self.quarter_keys, plan.target.wave_size // lanes_per_key)  # The first key of each.

    def _row_of(self, group: Val) -> Val:
        """In a round, of each group of lanes that share a key."""
        return group

    def first_row(self, quarter: int) -> Val:
        return self._rank * (len(self.quarters) * self.quarter_keys) + quarter * self.quarter_keys

    @abstractmethod
    def find(self, step: Val) -> list[FoundKey]:
        """What the thread must know to start that tile."""

    @abstractmethod
    def start(self, quarter: int, keys: Sequence[FoundKey], slot: Slot | None = None) -> None:
        """Into the stage if there is a slot, and else into the landing space."""

    @abstractmethod
    def close_group(self) -> None:
        """Follows each quarter that lands, even one that is not started."""

    @abstractmethod
    def wait(self, quarter: int, parity: Val, first_key: Val) -> None:
        """Until it has landed."""

    @abstractmethod
    def _landed(self, quarter: int, key: int, panel: int) -> Pointer:
        """The thread's 16 bytes of that piece."""

    def _for_copies(self, place: Pointer) -> Pointer:
        return place

    def _place(self, slot: Slot, quarter: int, key: int, panel: int, half: int = 0) -> Pointer:
        """In the stage. `key` counts from the thread's own row, and a widened piece has two halves."""
        row, key = self.first_row(0) + self._lane_row, key + quarter * self.quarter_keys
        unit = (self._lane_unit * (1 + self.widens) ^ row % SWIZZLE_LINES) ^ (key % SWIZZLE_LINES | half)
        own = self.stage(slot.stage) + (row * PANEL_ROW_BYTES + unit * VECTOR_BYTES)
        return self._for_copies(own) + (panel * self._plan.tiling.block_n + key) * PANEL_ROW_BYTES

    def _pieces(self) -> list[tuple[int, int]]:
        return [(key, panel) for key in self._rounds for panel in range(panels(self._block))]

    def widen(self, quarter: int, slot: Slot) -> None:
        pieces = self._pieces()
        read = [self._landed(quarter, *piece).load(I32, 4) for piece in pieces[:_READS_AHEAD]]
        for number, piece in enumerate(pieces):
            words = self._isa.convert(read[number].elements(), self._tensor.dtype, self._dtype)
            read += [self._landed(quarter, *later).load(I32, 4) for later in pieces[number + _READS_AHEAD :][:1]]
            for half in range(2):
                self._place(slot, quarter, *piece, half).store(vector(words[4 * half :][:4]))


class CopyStream(TileStream):
    """By cp.async. Each thread hands a key's address to the lanes that copy it, and widens what it has copied."""

    def find(self, step: Val) -> list[FoundKey]:
        """One of each quarter. The lanes that copy a key together find their own keys, one for each round."""
        lane = current_lane()
        key = lane % self._lanes_per_key * self._rounds.step + lane // self._lanes_per_key
        has_key = TRUE if self.quarter_keys == self._plan.target.wave_size else key < self.quarter_keys
        return [self._finder.find(step, self.first_row(quarter) + key, has_key) for quarter in self.quarters]

    def _for_copies(self, place: Pointer) -> Pointer:
        return place if self._policy is None else self._isa.in_lanes(place)

    def _landed(self, quarter: int, key: int, panel: int) -> Pointer:
        pieces, size = self._pieces(), self._plan.target.wave_size * VECTOR_BYTES
        own = self._rank * (len(self.quarters) * len(pieces) * size) + self._isa.lane * VECTOR_BYTES
        first = self._for_copies(self._shared.landing(self._is_keys) + own)
        return first + (quarter * len(pieces) + pieces.index((key, panel))) * size

    def start(self, quarter: int, keys: Sequence[FoundKey], slot: Slot | None = None) -> None:
        own_key, is_read = self._finder.locate(self._tensor, keys[quarter])
        # No address has its top bit set, so that can tell the other lanes not to read.
        low, high = own_key.address(I64).bitcast(I32).elements()
        high = select(is_read, high, -1)
        first_element = self._first_element + current_lane() % self._lanes_per_key * self._unit
        for row in self._rounds:
            words = [read_neighbour(word, row // self._rounds.step, self._lanes_per_key) for word in (low, high)]
            source = vector(words).bitcast(I64)
            for panel in range(panels(self._block)):
                place = self._place(slot, quarter, row, panel) if slot else self._landed(quarter, row, panel)
                for byte, offset, size, is_inside in self._copies(first_element, panel):
                    start_copy(place + byte, source + offset, size, (words[1] >= 0) & is_inside, self._policy)

    def _copies(self, first_element: Val, panel: int) -> Iterator[tuple[int, Val, int, Val]]:
        """A thread's 16 bytes, as wide as their alignment allows: each copy's start here and in the key, its size,
        and whether it lies inside the head dim."""
        operand = self._tensor.operand
        width, size, head_dim = operand.vector_width(HEAD_DIM), operand.dtype.size, operand.shape[HEAD_DIM]
        is_whole = (panel + 1) * PANEL_ELEMENTS <= (head_dim - 1) % self._block + 1
        for within in range(0, self._unit, width):
            element = panel * PANEL_ELEMENTS + within
            is_inside = TRUE if is_whole else first_element + element < head_dim
            yield within * size, self._tensor.split_offset(HEAD_DIM, first_element, element), width * size, is_inside

    def close_group(self) -> None:
        self._isa.close_copy_group()

    def wait(self, quarter: int, parity: Val, first_key: Val) -> None:
        self._isa.wait_for_copies(len(self.quarters) - 1)


class TmaLanding(TileStream):
    """Bytes that TMA brings: each quarter as one box, or as a few pieces of pages. A lane finds each."""

    def __init__(self, shared: SharedStorage, work: Work, finder: KeyFinder, rank: Val, is_keys: bool) -> None:
        super().__init__(shared, work, finder, rank, is_keys)
        self._tile, self._map = landing_tiles(self._plan)[not is_keys], shared.frame.tensor_maps[not is_keys]
        self._piece_keys = self._tile.page_group or self._tile.keys
        self._quarter_pieces = self._tile.keys // self._piece_keys

    def _row_of(self, group: Val) -> Val:
        """Two rows share a pass over the banks. These meet neither in the landing space nor in the stage."""
        return group >> 1 ^ (group & 1) * 0b101

    def find(self, step: Val) -> list[FoundKey]:
        lane, keys = current_lane(), self._piece_keys
        has_piece = lane < len(self.quarters) * self._quarter_pieces
        return [self._finder.find(step, self.first_row(0) + lane * keys, has_piece, keys)]

    def _number(self, quarter: int) -> Val:
        return self._rank * len(self.quarters) + quarter

    def _landing(self, quarter: int) -> Pointer:
        return self._shared.landing(self._is_keys) + self._number(0) * self._tile.size + quarter * self._tile.size

    def _landed(self, quarter: int, key: int, panel: int) -> Pointer:
        line_panel, half = divmod(panel, 2)
        unit = self._lane_unit ^ self._lane_row ^ half * self._lanes_per_key
        own = self._landing(0) + (self._lane_row * PANEL_ROW_BYTES + unit * VECTOR_BYTES)
        return own + (quarter * self._tile.size + (line_panel * self._tile.keys + key) * PANEL_ROW_BYTES)

    def start(self, quarter: int, keys: Sequence[FoundKey], slot: Slot | None = None) -> None:
        """What is not read comes from past the end, which gives zeros."""
        (key,), operand, table = keys, self._tensor.operand, self._finder.table
        end = operand.shape[POSITION]
        entry, position = (table.page(key.entry), key.number % end) if table else (self._work.batch, key.number)
        number = current_lane() - quarter * self._quarter_pieces & self._plan.target.wave_size - 1
        piece = Piece(number, entry, select(self._finder.is_read(key), position, end))
        places = self._landing(quarter).address(I32), self._shared.landed(self._is_keys, self._number(quarter))
        sync_warp()
        self._tile.load(self._map, self._work.head_of(operand), piece, self._first_element, *places, self._policy)

    def close_group(self) -> None:
        """Its barriers count the bytes."""

    def wait(self, quarter: int, parity: Val, first_key: Val) -> None:
        """A hidden key's NaN in V would survive a weight of zero, so it is cleared."""
        self._shared.landed(self._is_keys, self._number(quarter)).wait(parity)
        if self._is_keys:
            return
        visibility, first_key = self._finder.visibility, first_key + self.first_row(quarter)
        begin, end = visibility.begin - first_key, visibility.allowed[1] - first_key
        with when((begin > 0) | (end < self._tile.keys)):
            self._tile.clear_outside(self._landing(quarter), begin, end, current_lane())
            publish_to_async_units()
            sync_warp()
