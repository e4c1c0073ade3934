"""Moves tiles of K or V into LDS: `fetch` starts the loads, and `commit`, a tile later, writes them.

A copy pattern says which thread moves which part.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, reduce
from itertools import product
from operator import or_

from rockgen.core.dtypes import F32, I32, INTEGER_OF_SIZE, DType
from rockgen.core.extents import highest, lowest, power_factor
from rockgen.core.spec import HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.bits import log2, powers
from rockgen.passes.kernel.ir.control import update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor, bits_type
from rockgen.passes.kernel.ir.values import (
    FALSE,
    TRUE,
    Val,
    clamp,
    constant,
    lane_index,
    maximum,
    minimum,
    select,
    vector,
)
from rockgen.passes.kernel.isa.base import Isa, Words, to_words
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder
from rockgen.passes.kernel.tiles.shared_tile import PANEL_BYTES, Access, Place, SharedTile, Swizzle, panel_width
from rockgen.passes.planning.kernel_plan import is_key_major, scale_run
from rockgen.passes.targets.target import DirectCopy

Spot = tuple[int, int]  # A line of the tile in memory, and an element along it.
CACHE_LINE_BITS = 3  # Eight 16-byte loads.
_PHASE_BITS = 4  # LDS serves up to sixteen 16-byte writes together.
# A buffer load addresses a tile with 32 bits. Past this span, loads take 64-bit pointers.
BUFFER_SPAN = 1 << 30
OUT_OF_RANGE = 3 << 29


@dataclass(frozen=True)
class CopyPattern:
    """A thread moves patches of `patch_lines` lines by 16 bytes.

    Where LDS rows run across the lines, the thread transposes each patch in its registers.
    """

    lines: int
    line_length: int
    stored: DType
    dtype: DType  # In LDS.
    threads: int
    transposes: bool
    row_order: ColumnOrder
    read_width: int  # A transposing write is no wider, or the swizzle could not keep the reads' banks apart.
    run: int = field(default=0, kw_only=True)  # The elements of one load, where a GEMM sets them.
    is_panelwise: bool = field(default=False, kw_only=True)  # The lanes that LDS serves together stay in one panel.

    @property
    def unit(self) -> int:
        """Elements in 16 bytes of memory."""
        return max(VECTOR_BYTES // self.stored.size, self.run)

    @cached_property
    def patch_lines(self) -> int:
        if not self.transposes:
            return 1
        share = power_factor(self.lines) * power_factor(self.line_length // self.unit) // self.threads
        return min(max(share, 4 // self.dtype.size), max(self.read_width, 4) // self.dtype.size)

    @cached_property
    def lanes(self) -> tuple[Spot, ...]:
        """For each bit of the thread number. Threads past these bits have nothing to move."""
        along = [(0, element) for element in powers(power_factor(self.line_length // self.unit), self.unit)]
        across = [(line, 0) for line in powers(power_factor(self.lines // self.patch_lines), self.patch_lines)]
        if (self.run or self.is_panelwise) and not self.transposes:
            inside = min(log2(PANEL_BYTES // (self.unit * self.dtype.size)), len(along))
            rows = _PHASE_BITS - inside
            return tuple(along[:inside] + across[:rows] + along[inside:] + across[rows:])[: log2(self.threads)]
        first = CACHE_LINE_BITS if self.transposes else len(along)
        return tuple(along[:first] + across + along[first:])[: log2(self.threads)]

    @cached_property
    def patches(self) -> list[Spot]:
        """From a thread's own spot."""
        line_bits, element_bits = (reduce(or_, (spot[part] for spot in self.lanes), 0) for part in (0, 1))
        spots = product(range(0, self.lines, self.patch_lines), range(0, self.line_length, self.unit))
        return [(line, element) for line, element in spots if not (line & line_bits or element & element_bits)]

    @property
    def write_width(self) -> int:
        return min((self.patch_lines if self.transposes else self.unit) * self.dtype.size, VECTOR_BYTES)

    def writes(self, patch: Spot) -> Iterator[Place]:
        line, element = patch
        step = 1 if self.transposes else self.write_width // self.dtype.size
        return (self._place((line, element + offset)) for offset in range(0, self.unit, step))

    def _place(self, spot: Spot) -> Place:
        row, across = reversed(spot) if self.transposes else spot
        return self.row_order.position(row), across * self.dtype.size

    @cached_property
    def access(self) -> Access:
        steps = tuple(place for patch in self.patches for place in self.writes(patch))
        return Access(tuple(map(self._place, self.lanes)), steps, self.write_width, write=True)


@dataclass(frozen=True)
class WaveCopyPattern(CopyPattern):
    """Thread numbers follow LDS addresses: along a panel's row, down the panel, then on to the next panel.

    A lane cannot choose its place in LDS. So the swizzle is applied backwards, to what it loads.
    """

    swizzle: Swizzle
    wave_start: Val  # Where the wave's first lane writes.

    @property
    def _panel_width(self) -> int:
        return panel_width(self.line_length * self.dtype.size)

    @cached_property
    def lanes(self) -> tuple[Spot, ...]:
        width, size = self._panel_width, self.dtype.size
        addresses = powers(power_factor(self.lines) * width // VECTOR_BYTES, VECTOR_BYTES)
        places = (divmod(self.swizzle.undo(address), width) for address in addresses)
        within = [(self.row_order.index(row), byte // size) for row, byte in places]
        panels = [(0, byte // size) for byte in powers(power_factor(self.line_length * size // width), width)]
        return tuple(within + panels)[: log2(self.threads)]

    def destinations(self, tile: SharedTile, stage: Pointer) -> list[Pointer]:
        """For each patch, where the wave's first lane writes."""
        return [stage + self.wave_start + tile.step_offset(next(self.writes(patch))) for patch in self.patches]


def wave_copy_tile(isa: Isa, pattern: CopyPattern, *reads: Access) -> tuple[CopyPattern, SharedTile]:
    """`pattern` in the order of a copy by wave, unless a wave would overrun a panel, and the tile that it fills."""
    row_bytes = pattern.line_length * pattern.dtype.size
    panel_bytes = power_factor(pattern.lines) * panel_width(row_bytes)
    if panel_bytes < isa.target.wave_size * VECTOR_BYTES:
        return pattern, SharedTile(isa, pattern.lines, row_bytes, (*reads, pattern.access))
    # Only address bits that the threads cover may steer the swizzle, so that a patch moves all lanes alike.
    reach = min(pattern.threads * VECTOR_BYTES, panel_bytes)
    tile = SharedTile(isa, pattern.lines, row_bytes, reads, granule=VECTOR_BYTES, reach=reach)
    shape = {own.name: getattr(pattern, own.name) for own in fields(pattern)}
    by_wave = WaveCopyPattern(**shape, swizzle=tile.swizzle, wave_start=constant(0))
    tile.prepare(by_wave.access)
    return replace(by_wave, wave_start=isa.uniform(tile.lane_offset(by_wave.access))), tile


@dataclass(frozen=True)
class TileSpan:
    """Where a tile starts, and the keys that may be loaded: none, for a tile past the last."""

    first_key: Val
    begin: Val | None  # None when no tile starts before it.
    end: Val
    first_element: Val  # Along the head dim.
    pages: Sequence[Val] = ()  # What the loader's look_up gave for this tile.
    has_strays: Val = FALSE  # Whether an edge tile's pages may lie outside the pool.
    is_inside: bool = False  # It starts inside the operand, so loads of the nearest elements need no branch.
    policy: Val | None = None  # Of eviction, for direct copies.

    def holds(self, key: Val) -> Val:
        """`key` counts from the tile's start."""
        before_end = key < self.end - self.first_key
        return before_end if self.begin is None else before_end & (key >= self.begin - self.first_key)

    def nearest(self, key: Val) -> Val:
        """The closest key that may be loaded. It counts from the start of all keys."""
        return minimum(key, self.end - 1) if self.begin is None else clamp(key, self.begin, self.end - 1)


@dataclass(frozen=True)
class GroupScales:
    """Of groups of columns. They come with the tile, which LDS gets already scaled."""

    tensor: Tensor
    head: Pointer


class TileLoader:
    """Nothing outside the operand is read. LDS gets zeros past the head dim, and in stray pages, and for V at keys
    outside the span: a NaN there would survive its weight of zero."""

    def __init__(
        self,
        isa: Isa,
        tensor: Tensor,
        head: Pointer,
        pattern: CopyPattern,
        tile: SharedTile,
        roles: tuple[bool, bool],
        table: PageTable | None = None,
        scales: GroupScales | None = None,
    ) -> None:
        """`roles` say whether the tile serves as K, and whether as V."""
        self._isa, self._tensor, self._head, self._pattern, self._tile = isa, tensor, head, pattern, tile
        (self._is_keys, self._is_values), self._table = roles, table
        operand, self._scales = tensor.operand, scales
        self._key_major = is_key_major(operand)
        self._width = pattern.run or operand.vector_width(POSITION if self._key_major else HEAD_DIM)
        self._key_count, tile_head_dim = self._key_and_element((pattern.lines, pattern.line_length))
        self._is_padded = operand.shape[HEAD_DIM] % tile_head_dim != 0
        lanes = [self._key_and_element(spot) for spot in pattern.lanes]
        self._key, self._element = (lane_index(tuple(spot[part] for spot in lanes), isa.thread) for part in (0, 1))
        busy_threads = 1 << len(pattern.lanes)
        self._is_busy = TRUE if busy_threads == pattern.threads else isa.thread < busy_threads

        size, key_stride = tensor.dtype.size, operand.stride(POSITION)
        key_bytes = (sum((mode.size - 1) * mode.stride for mode in operand.layout.axes[HEAD_DIM]) + 1) * size
        self._key_stride = (key_stride or 0) * size
        self._uses_buffer = (
            isa.target.buffer_loads
            and key_stride is not None
            and table is None
            and highest(self._key_count * self._key_stride + key_bytes) <= BUFFER_SPAN
        )
        # When keys do not interleave, the buffer's size alone cuts off those past the end, at no cost per lane.
        self._size_ends_tile = self._uses_buffer and not self._key_major and lowest(self._key_stride - key_bytes) >= 0
        # A thread's keys, cut down to the start of the groups that lie in one page.
        self._scale_spots = list(self._loads(scale_run(operand, scales.tensor.operand))) if scales else []
        self._groups = sorted({key & -table.group for key, _ in (*self._loads(), *self._scale_spots)}) if table else []

    def _key_and_element(self, spot: Spot) -> Spot:
        return (spot[1], spot[0]) if self._key_major else spot

    def _loads(self, width: int = 0) -> Iterator[Spot]:
        """Each load's key and element, from the thread's own."""
        pattern = self._pattern
        for line, element in pattern.patches:
            for patch_line in range(pattern.patch_lines):
                for offset in range(0, pattern.unit, width or self._width):
                    yield self._key_and_element((line + patch_line, element + offset))

    def _in_head(self, span: TileSpan, element: int) -> Val:
        if not self._is_padded:
            return TRUE
        return span.first_element + self._element + element < self._tensor.operand.shape[HEAD_DIM]

    def look_up(self, span: TileSpan) -> list[Val]:
        """Starts to read the pages of a tile. Only those of keys that may be loaded are ever followed."""
        if self._table is None:
            return []
        keys = (span.nearest(self._group_start(span, group)) for group in self._groups)
        return [self._table.entry(maximum(key, 0)) for key in keys]

    def _group_start(self, span: TileSpan, group: int) -> Val:
        assert self._table is not None
        return span.first_key + (self._key & -self._table.group) + group

    def _offset_of(self, span: TileSpan, key: int, position: Val, scales: Tensor | None = None) -> Val:
        """Of a position in the same page as the thread's `key`: in the operand, or in its `scales`."""
        tensor = scales or self._tensor
        if self._table is None:
            return tensor.byte_offset(POSITION, position)
        return self._table.offset(tensor, self._entry(span.pages, key), position)

    def _entry(self, pages: Sequence[Val], key: int) -> Val:
        assert self._table is not None
        return pages[self._groups.index(key & -self._table.group)]

    def _is_stray(self, pages: Sequence[Val], key: int) -> Val:
        return FALSE if self._table is None else self._table.is_stray(self._entry(pages, key))

    def _key_offset(self, span: TileSpan, key: int) -> Val:
        """In parts, so that what the loads share, and what no tile changes, is computed once."""
        if self._table is None:
            return self._tensor.split_offset(POSITION, span.first_key, self._key, key)
        group = self._table.group
        within = self._tensor.split_offset(POSITION, self._key % group, key % group)
        return self._offset_of(span, key, self._group_start(span, key & -group)) + within

    def fetch(self, span: TileSpan) -> list[Val]:
        """The bits of each load, and after them any scales."""
        if not self._uses_buffer:
            return self._fetch_by_pointer(span) + self._fetch_scales(span)
        loaded = self._isa.load_in_range(*self._buffer(span), self._width * self._tensor.dtype.size)
        return loaded + self._fetch_scales(span)

    def _fetch_scales(self, span: TileSpan) -> list[Val]:
        """A hidden key's may be NaN, so it takes the nearest visible key's."""
        if self._scales is None:
            return []
        tensor, head, columns = self._scales.tensor, self._scales.head, self._tensor.operand.shape[HEAD_DIM]

        def load(key: int, element: int) -> Val:
            position = span.nearest(span.first_key + self._key + key)
            column = minimum(span.first_element + self._element + element, columns - 1)
            across = tensor.byte_offset(HEAD_DIM, column // (columns // tensor.operand.shape[HEAD_DIM]))
            return (head + self._offset_of(span, key, position, tensor) + across).load(tensor.dtype)

        nothing = [constant(0, tensor.dtype)] * len(self._scale_spots)
        wanted = self._is_busy & (span.first_key < span.end)
        return update_if(wanted, nothing, lambda: [load(*spot) for spot in self._scale_spots])

    def _buffer(self, span: TileSpan, skips_early_keys: bool = False) -> tuple[Pointer, Val, list[Val]]:
        """The tile's base, its size and each load's offset."""
        tensor, remaining = self._tensor, span.end - span.first_key
        offsets = []
        for key, element in self._loads():
            wanted = self._is_busy & self._in_head(span, element)
            if not self._size_ends_tile:
                wanted &= self._key + key < remaining
            if skips_early_keys and span.begin is not None:
                wanted &= self._key + key >= span.begin - span.first_key
            offset = tensor.split_offset(POSITION, self._key, key, dtype=I32)
            offset += tensor.split_offset(HEAD_DIM, span.first_element + self._element, element, dtype=I32)
            offsets.append(select(wanted, offset, OUT_OF_RANGE))
        # Not a clamp, which LLVM would compute with a vector instruction.
        keys = minimum(span.end, span.first_key + self._key_count) - minimum(span.end, span.first_key)
        size = keys * self._key_stride if self._size_ends_tile else constant(BUFFER_SPAN)
        return self._head + tensor.byte_offset(POSITION, span.first_key), size, offsets

    def _fetch_by_pointer(self, span: TileSpan) -> list[Val]:
        """Loads that fall outside repeat the nearest one inside, and commit clears them."""
        tensor, size = self._tensor, self._width * self._tensor.dtype.size
        key_width, element_width = (self._width, 1) if self._key_major else (1, self._width)

        def load(key: int, element: int) -> Val:
            position = span.nearest(span.first_key + self._key + key)
            if self._is_padded:
                last = tensor.operand.shape[HEAD_DIM] - element_width
                across = tensor.byte_offset(HEAD_DIM, minimum(span.first_element + self._element + element, last))
            else:
                across = tensor.split_offset(HEAD_DIM, span.first_element + self._element, element)
            return (self._head + self._offset_of(span, key, position & -key_width) + across).load_bits(size)

        nothing = [constant(0, *bits_type(size)) for _ in self._loads()]
        wanted = self._is_busy & (span.first_key < span.end)
        return update_if(wanted, nothing, lambda: [load(*spot) for spot in self._loads()])

    def commit(self, loaded: Sequence[Val], span: TileSpan, stage: Pointer, is_edge: bool) -> None:
        pattern = self._pattern
        with when(self._is_busy):
            if is_edge:
                loaded = update_if(span.has_strays, list(loaded), partial(self._without_strays, loaded, span))
            cleared = [
                self._clear(bits, spot, span, is_edge) for bits, spot in zip(loaded, self._loads(), strict=False)
            ]
            per_line, scales = pattern.unit // self._width, loaded[len(cleared) :]
            count = len(scales) * per_line // len(cleared)
            lines = (
                self._words(cleared[line * per_line :][:per_line], scales[line * count :][:count])
                for line in range(len(cleared) // per_line)
            )
            for patch in pattern.patches:
                pieces = self._pieces([next(lines) for _ in range(pattern.patch_lines)])
                for place, words in zip(pattern.writes(patch), pieces, strict=True):
                    self._tile.at(stage, pattern.access, place).store(vector(words))

    def _without_strays(self, loaded: Sequence[Val], span: TileSpan) -> list[Val]:
        """Reads the entries again: to keep them from the fetch would take registers from every tile."""
        pages = self.look_up(span)
        pairs = zip(loaded, (*self._loads(), *self._scale_spots), strict=True)
        return [select(self._is_stray(pages, key), 0, bits) for bits, (key, _) in pairs]

    def _clear(self, bits: Val, spot: Spot, span: TileSpan, is_edge: bool) -> Val:
        key, element = spot
        if self._is_keys and not self._uses_buffer:
            bits = select(self._in_head(span, element), bits, 0)
        if not (self._is_values and is_edge) or (self._uses_buffer and not self._key_major and span.begin is None):
            return bits
        if not self._key_major:
            return select(span.holds(self._key + key), bits, 0)
        elements = bits.bitcast(INTEGER_OF_SIZE[self._tensor.dtype.size]).elements()
        kept = [select(span.holds(self._key + (key + step)), value, 0) for step, value in enumerate(elements)]
        return vector(kept).bitcast(bits.dtype)

    def _words(self, loads: list[Val], scales: Sequence[Val]) -> Words:
        """16 bytes of one line, in the type of the product."""
        words = to_words(vector([element for bits in loads for element in bits.elements()]))
        if scales:
            factors = [scale.to(F32) for scale in scales for _ in range(self._pattern.unit // len(scales))]
            return self._isa.convert_scaled(words, self._pattern.stored, self._pattern.dtype, factors)
        return self._isa.convert(words, self._pattern.stored, self._pattern.dtype)

    def _pieces(self, lines: list[Words]) -> list[Words]:
        """A patch, as its writes take it."""
        pattern = self._pattern
        if not pattern.transposes:
            count = pattern.write_width // 4
            return [lines[0][start : start + count] for start in range(0, len(lines[0]), count)]
        side = 4 // pattern.dtype.size
        pieces: list[Words] = []
        for column in zip(*lines, strict=True):
            squares = [self._isa.transpose(column[at : at + side], pattern.dtype) for at in range(0, len(column), side)]
            pieces += map(list, zip(*squares, strict=True))
        return pieces

    def copy(self, span: TileSpan, stage: Pointer) -> None:
        """Starts loads that go straight to LDS, in place of fetch and commit."""
        tensor, pattern = self._tensor, self._pattern
        if self._uses_buffer and isinstance(pattern, WaveCopyPattern):
            with when(self._is_busy):
                destinations = pattern.destinations(self._tile, stage)
                self._isa.copy_in_range(*self._buffer(span, self._is_values), destinations)
            return
        if self._isa.target.direct_copy is DirectCopy.BY_WAVE:  # No buffer describes this tile: use the registers.
            self.commit(self.fetch(span), span, stage, is_edge=True)
            return
        with when(self._is_busy):
            # Counted from the thread's own key, no copy has an address or a bound to keep in registers between tiles.
            is_frugal = self._isa.target.spares_registers
            stage = stage if span.policy is None else self._isa.in_lanes(stage)
            own = replace(span, first_key=self._isa.opaque(span.first_key + self._key)) if is_frugal else span
            for key, element in pattern.patches:
                if is_frugal and self._table is None:
                    along = tensor.split_offset(POSITION, own.first_key, key)
                else:
                    along = self._key_offset(span, key)
                across = tensor.split_offset(HEAD_DIM, span.first_element + self._element, element)
                destination = self._tile.at(stage, pattern.access, next(pattern.writes((key, element))))
                holds = own.holds(constant(key)) if is_frugal else span.holds(self._key + key)
                wanted = holds & self._in_head(span, element) & ~self._is_stray(span.pages, key)
                self._isa.copy_to_shared(destination, self._head + along + across, wanted, span.policy)
