"""The warp-specialized schedule's staging of a score's or a condition's inputs, such as a bias.

Read where they are used, they would make every tile wait for memory. So each consumer warp brings its part of a tile
into shared memory of its own beforehand. It waits for no other warp, and the producer takes no part.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from rockgen.core.dtypes import I32, I64
from rockgen.core.spec import KEY
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.tile_expression import StagedReads
from rockgen.passes.kernel.attention.visibility import TileWalk
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, minimum
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx, start_copy, start_partial_copy
from rockgen.passes.kernel.isa.warpgroups import sync_warp
from rockgen.passes.kernel.schedules.tma_staging import SharedStorage
from rockgen.passes.kernel.tiles.register_tile import Columns
from rockgen.passes.planning.staged_inputs import LINE_BYTES, WARP_ROWS, StagedInput

_ROW_LANES = 4  # Those that hold one row's scores.
_MATRIX_ROWS = 8  # Of ldmatrix, and from a lane's first row to its second.


class InputStaging:
    """For one query tile. `start`, `finish` and `prefetch` are called in this order for each key tile."""

    def __init__(
        self, shared: SharedStorage, work: Work, walk: TileWalk, warp: Val, rows: Sequence[Row], keys: Columns
    ) -> None:
        self._isa, self._walk, self._plan = shared.frame.isa, walk, shared.plan
        self._lines: list[_KeyLine] = []
        self._tiles: list[_RowTile | _SkewedTile] = []
        start = shared.staged_inputs(warp)
        for staged in shared.plan.staged_inputs:
            if staged.follows_rows:
                kind = _SkewedTile if staged.is_skewed else _RowTile
                self._tiles.append(kind(shared, work, staged, start, rows, keys))
            else:
                self._lines.append(_KeyLine(shared, work, staged, start, rows, keys))
            start += staged.warp_bytes
        self.reads: StagedReads = {buffer.staged.view: buffer.read for buffer in (*self._lines, *self._tiles)}

    def _is_read(self, buffer: _Buffer, step: Val) -> Val:
        """A condition is computed only in edge tiles, and a stray page can make any tile one."""
        return TRUE if buffer.staged.is_of_score or self._plan.attention.checks_pages else step >= self._walk.interior

    def prefetch(self, step: Val) -> None:
        """Starts the copies of a tile's rows, once those of the tile before have been read."""
        for tile in self._tiles:
            sync_warp()
            with when((step < self._walk.count) & self._is_read(tile, step)):
                tile.start_copies(self._walk.first_key(step))
                self._isa.close_copy_group()

    def start(self, step: Val) -> list[list[Val]]:
        """Starts the loads of what follows the keys alone. They take few registers, and end under the products."""
        return [
            update_if(self._is_read(line, step), line.nothing, partial(line.load, self._walk, step))
            for line in self._lines
        ]

    def finish(self, step: Val, loaded: list[list[Val]]) -> None:
        """After this the tile can be read."""
        for line, elements in zip(self._lines, loaded, strict=True):
            with when(self._is_read(line, step)):
                sync_warp()
                line.store(elements)
                sync_warp()
        for tile in self._tiles:
            tile.first_key = self._walk.first_key(step)
        if self._tiles:
            self._isa.wait_for_copies(0)
            sync_warp()


class _Buffer(ABC):
    """Holds the input as it is stored. Past the last key it repeats the last ones, whose scores are masked."""

    first_key: Val  # Of the tile that it holds.

    def __init__(
        self, shared: SharedStorage, work: Work, staged: StagedInput, start: Pointer, rows: Sequence[Row], keys: Columns
    ) -> None:
        self.staged, self._start, self._keys = staged, start, keys
        self._tensor, self._lane = shared.frame.tensor(staged.view), shared.frame.isa.lane
        self._sources = [self._tensor.at(work.batch, row.head, row.position) for row in rows]
        self._size, self._key_count = staged.view.dtype.size, work.plan.attention.key_count

    @abstractmethod
    def _at(self, number: int, row: Val, lane_byte: Val, byte: int) -> Pointer:
        """In row `row` of the warp's first or second eight. The two parts of the byte's number share no bit."""

    def _source(self, number: int, key: Val, length: int) -> Pointer:
        return self._sources[number] + self._tensor.byte_offset(KEY, minimum(key, self._key_count - length))

    def read(self, number: int) -> list[Val]:
        """For the lane's first or second row, in the order of its keys."""
        lane, size, offsets = self._lane, self._size, self._keys.offsets
        if size != 2:
            pairs = (self._at(number, lane // _ROW_LANES, self._keys.first * size, at * size) for at in offsets[::2])
            return [element for pair in pairs for element in self._tensor.load_from(pair, 2)]
        load, words = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {operand_list(0, 4)}, [$4];", []
        for byte in range(0, self.staged.row_bytes, LINE_BYTES):
            place = self._at(number, lane % _MATRIX_ROWS, lane // _MATRIX_ROWS * VECTOR_BYTES, byte)
            words += ptx(load, place.address(I32), results=[I32] * 4)
        return [element for word in words for element in word.bitcast(self._tensor.dtype).elements()][: len(offsets)]


class _KeyLine(_Buffer):
    """An input that all rows share, at any stride and alignment. Each lane loads every 32nd key."""

    def _at(self, number: int, row: Val, lane_byte: Val, byte: int) -> Pointer:
        return self._start + lane_byte + byte

    @property
    def _rounds(self) -> range:
        return range(0, self.staged.row_bytes // self._size, 32)

    @property
    def nothing(self) -> list[Val]:
        return [constant(0, I64 if self._size == I64.size else I32)] * len(self._rounds)

    def load(self, walk: TileWalk, step: Val) -> list[Val]:
        """As PTX, since LLVM would move a load down to its use."""
        first = walk.first_key(step) + self._lane
        sources = (self._source(0, first + key, 1).address(I64) for key in self._rounds)
        load = f"ld.global.u{8 * self._size} $0, [$1];"
        return [ptx(load, source, results=[self.nothing[0].dtype])[0] for source in sources]

    def store(self, elements: Sequence[Val]) -> None:
        for key, element in zip(self._rounds, elements, strict=True):
            place = self._start + self._lane * self._size + key * self._size
            ptx(f"st.shared.u{8 * self._size} [$0], $1;", place.address(I32), element)


class _RowTile(_Buffer):
    """Panels of one line for each row. The four lanes that hold a row's scores also copy it."""

    def _at(self, number: int, row: Val, lane_byte: Val, byte: int) -> Pointer:
        # Two lines span the banks. Eight rows then differ in their 16-byte unit, and four in their pair of units.
        swizzle = (row & 2 | row >> 2) * VECTOR_BYTES
        panel, within = divmod(byte, LINE_BYTES)
        own = self._start + (row * LINE_BYTES + (lane_byte ^ swizzle ^ within))
        return own + (panel * WARP_ROWS + number * _MATRIX_ROWS) * LINE_BYTES

    def start_copies(self, first_key: Val) -> None:
        length, row, part = self.staged.view.vector_width(KEY), self._lane // _ROW_LANES, self._lane % _ROW_LANES
        size = length * self._size
        for number in range(len(self._sources)):
            for byte in range(0, self.staged.row_bytes, _ROW_LANES * size):
                source = self._source(number, first_key + part * length + byte // self._size, length)
                start_copy(self._at(number, row, part * size, byte), source, size, TRUE)


class _SkewedTile(_Buffer):
    """For rows of any length. Each is copied in the aligned units that hold it, and is read element by element."""

    def _at(self, number: int, row: Val, lane_byte: Val, byte: int) -> Pointer:
        pitch = self.staged.row_bytes
        return self._start + (row * pitch + lane_byte) + (number * _MATRIX_ROWS * pitch + byte)

    def _address(self, number: int, first_key: Val) -> tuple[Val, Val]:
        """Of the row's first element, and how far that lies into its unit."""
        address = (self._sources[number] + self._tensor.byte_offset(KEY, first_key)).address(I64)
        return address, address.to(I32) & (VECTOR_BYTES - 1)

    def start_copies(self, first_key: Val) -> None:
        left = minimum(self._key_count - first_key, self.staged.row_bytes) * self._size
        with when(left >= self.staged.row_bytes):
            self._start_copies(first_key, None)
        with when(left < self.staged.row_bytes):
            self._start_copies(first_key, left)

    def _start_copies(self, first_key: Val, left: Val | None) -> None:
        """Where the rows end nearby, only the bytes that are `left` of them are read."""
        row, own, pitch = self._lane // _ROW_LANES, self._lane % _ROW_LANES * VECTOR_BYTES, self.staged.row_bytes
        for number in range(len(self._sources)):
            address, skew = self._address(number, first_key)
            source = address + (own - skew).to(I64)
            for byte in range(0, pitch, LINE_BYTES):
                read = constant(VECTOR_BYTES) if left is None else clamp(left + skew - own - byte, 0, VECTOR_BYTES)
                with when(TRUE if byte + LINE_BYTES <= pitch else own < pitch - byte):
                    start_partial_copy(self._at(number, row, own, byte), source + byte, VECTOR_BYTES, read)

    def read(self, number: int) -> list[Val]:
        own = self._address(number, self.first_key)[1] + self._keys.first * self._size
        places = (self._at(number, self._lane // _ROW_LANES, own, at * self._size) for at in self._keys.offsets)
        return [self._tensor.load_from(place)[0] for place in places]
