"""Loads, stores and atomics on global, scratch and LDS memory, and how their type suffixes map bytes to registers."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from rockgen.emulator.addressing import Address, BufferAddress, PointerAddress, ScratchAddress, is_scaled
from rockgen.emulator.faults import EmulatorError, Fault, first_lane
from rockgen.emulator.lds_races import Visit
from rockgen.emulator.machine import M0, Machine, Reader, Step, Writer
from rockgen.emulator.numerics import I64, U8, U32, Array
from rockgen.emulator.operands import Decoder, Operand
from rockgen.emulator.waits import Entry, Queue, by_all

_SIZES = {"dword": 4, "byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2}
_SIZES |= {f"dwordx{words}": 4 * words for words in (2, 3, 4, 8, 16)}
_SIZES |= {f"b{8 * size}": size for size in (1, 2, 4, 8, 12, 16, 32, 64)}
_SIZES |= {f"{sign}{8 * size}": size for sign in "ui" for size in (1, 2)}
_SUFFIX = re.compile(r"(d16_(?:hi_)?)?([a-z0-9]+)(_d16(?:_hi)?)?")
ATOMICS: dict[str, tuple[type, Callable[[Array, Array], Array]]] = {
    name: (dtype, function)
    for names, dtype, function in (
        ("add add_u32", np.uint32, np.add),
        ("add_x2 add_u64", np.uint64, np.add),
        ("sub sub_u32", np.uint32, np.subtract),
        ("add_f32", np.float32, np.add),
        ("smax max_i32", np.int32, np.maximum),
        ("smin min_i32", np.int32, np.minimum),
        ("umax max_u32", np.uint32, np.maximum),
        ("umin min_u32", np.uint32, np.minimum),
        ("and and_b32", np.uint32, np.bitwise_and),
        ("or or_b32", np.uint32, np.bitwise_or),
        ("xor xor_b32", np.uint32, np.bitwise_xor),
        ("swap swap_b32", np.uint32, lambda old, new: new),
        ("cmpswap cmpswap_b32", np.uint32, lambda old, pair: np.where(old == pair[..., 1:], pair[..., :1], old)),
        ("inc inc_u32", np.uint32, lambda old, limit: (old + 1) * (old < limit)),
    )
    for name in names.split()
}
_NAME = re.compile(r"(buffer|global|flat|scratch)_(load_async_to_lds|load_lds|load|store|atomic)_(\w+)")
_CACHE_POLICY = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "nv", "th", "scope")
DROPPED = 0x7FFFFFFF
_NONE = Operand("none")
_LDS_NAME = re.compile(r"ds_(read|write)(2|2st64)?_(\w+?)(?:_tr_b(8|16))?")
_TRANSPOSING_LOADS = {"ds_read_tr16_b128": 2, "ds_read_tr8_b64": 1}  # gfx1250's, with the bytes of an element


@dataclass(frozen=True)
class Transfer:
    size: int
    signed: bool
    half: int | None  # of the register, for the d16 forms

    @property
    def registers(self) -> int:
        return max(self.size // 4, 1)

    def widen(self, data: Array) -> Array:
        """[wave, lane, byte] to [wave, lane, word]."""
        if self.size >= 4:
            return data.view(U32)
        return data.view(f"{'i' if self.signed else 'u'}{self.size}").astype(U32)

    def destination(self, d: Decoder, operand: Operand) -> Writer:
        half = operand.half if self.half is None or operand.half else self.half
        if half is None:
            index = d.register(operand, self.registers, "v", write=True)
            return lambda m, data: m.write_words(index, self.widen(data))
        d.register(operand, 1, "v", write=True, half=half)
        # With ECC on, as it is on CDNA cards, a d16 load zeroes the other half.
        keeps = not d.target.is_cdna
        write, shift = (
            d.destination(replace(operand, half=None), "u16" if keeps else "u32", half),
            16 * half * (not keeps),
        )
        return lambda m, data: write(m, (self.widen(data)[:, :, 0] & 0xFFFF) << shift)

    def source(self, d: Decoder, operand: Operand) -> Reader:
        half = (self.half or operand.half or 0) if self.size < 4 else None
        index = d.register(operand, self.registers, "v", half=half)
        first = 2 * (half or 0)

        def read(m: Machine) -> Array:
            return m.read_words(index, self.registers).view(U8)[:, :, first : first + self.size]

        return read


def parse_transfer(suffix: str, largest: int = 16) -> Transfer | None:
    found = _SUFFIX.fullmatch(suffix)
    if not found or _SIZES.get(found[2], largest + 1) > largest:
        return None
    size, d16 = _SIZES[found[2]], found[1] or found[3]
    if d16 and size > 2:
        return None
    return Transfer(size, found[2] in ("sbyte", "sshort", "i8", "i16"), int("hi" in d16) if d16 else None)


def build_global_access(d: Decoder) -> Step | None:
    if d.name.startswith("s_load_"):
        transfer = parse_transfer(d.name.removeprefix("s_load_"), 64)
        return _build_scalar_load(d, transfer) if transfer else None
    found = _NAME.fullmatch(d.name)
    if not found:
        return None
    space, action, suffix = found.groups()
    returns = "glc" in d.modifiers or "sc0" in d.modifiers or "RETURN" in d.modifiers.get("th", "")
    for name in _CACHE_POLICY:
        d.flag(name)
    if action == "atomic":
        return _build_atomic(d, space, suffix, returns) if suffix in ATOMICS else None
    transfer = parse_transfer(suffix)
    if transfer is None:
        return None
    if action == "store":
        return _build_store(d, space, transfer)
    if action == "load_async_to_lds":
        return _build_async_copy(d, transfer) if (space, d.target.family) == ("global", "gfx125") else None
    if action == "load_lds" or d.flag("lds"):
        return _build_load_to_lds(d, space, transfer)
    return _build_load(d, space, transfer)


def _address(d: Decoder, space: str, operands: list[Operand], offset: int) -> Address:
    if len(operands) != {"buffer": 3, "flat": 1}.get(space, 2):
        raise EmulatorError("wrong number of operands")
    if space == "buffer":
        return BufferAddress(d, operands[0], operands[1], operands[2], offset)
    build = ScratchAddress if space == "scratch" else PointerAddress
    return build(d, operands[0], _NONE if space == "flat" else operands[1], offset)


def _take(d: Decoder, place: int) -> Operand:
    if place >= len(d.operands):
        raise EmulatorError("wrong number of operands")
    return d.operands.pop(place)


def _build_load(d: Decoder, space: str, transfer: Transfer) -> Step:
    write = transfer.destination(d, _take(d, 0))
    address = _address(d, space, d.operands, d.integer("offset"))
    d.queue, entry = Queue.VECTOR, Entry(d.writes, d.instruction)

    def step(m: Machine) -> None:
        write(m, address(m, transfer.size).load(m, transfer.size))
        m.outstanding.issue(Queue.VECTOR, entry)
        if space == "flat":
            m.outstanding.issue(Queue.FLAT, entry)

    return step


def _build_store(d: Decoder, space: str, transfer: Transfer) -> Step:
    read = transfer.source(d, _take(d, 0 if space == "buffer" else 1))
    address = _address(d, space, d.operands, d.integer("offset"))
    entry = Entry(0, d.instruction) if d.target.is_cdna else None

    def step(m: Machine) -> None:
        address(m, transfer.size).store(m, read(m))
        if entry:
            m.outstanding.issue(Queue.VECTOR, entry)

    return step


def _build_load_to_lds(d: Decoder, space: str, transfer: Transfer) -> Step:
    """Lane l lands at M0 + offset + l * 4, or l * 16 past a dword. Lanes out of a buffer's range write zeros."""
    if not d.target.is_cdna:
        raise EmulatorError("this target cannot load straight to LDS")
    offset, base = d.integer("offset"), d.source(Operand("s", M0), "u32")
    address = _address(d, space, d.operands, offset)
    stride, instruction = 4 if transfer.size <= 4 else 16, d.instruction

    def step(m: Machine) -> None:
        data = transfer.widen(address(m, transfer.size).load(m, transfer.size)).view(U8)
        places = (base(m) & 0x3FFFF) + (m.lane_ids * stride + offset % 2**32)
        visits = m.lds.write(m, instruction, places, data, direct=True)
        m.outstanding.issue(Queue.VECTOR, Entry(0, instruction, by_all(visits)))

    return step


def _build_async_copy(d: Decoder, transfer: Transfer) -> Step:
    """Each lane names its own place in LDS. The offset moves both addresses."""
    offset, place, instruction = d.integer("offset"), d.source(_take(d, 0), "u32"), d.instruction
    address = _address(d, "global", d.operands, offset)

    def step(m: Machine) -> None:
        with _without_dropped_lanes(m, place(m)):
            data = address(m, transfer.size).load(m, transfer.size)
            visits = m.lds.write(m, instruction, place(m) + U32(offset % 2**32), data, direct=True)
        m.outstanding.issue(Queue.ASYNC, Entry(0, instruction, by_all(visits)))

    return step


@contextmanager
def _without_dropped_lanes(m: Machine, addresses: Array) -> Iterator[None]:
    """The chip drops a write outside LDS. Only at DROPPED, where Triton aims to mask a lane, is that no fault."""
    active, kept = m.active, addresses != DROPPED
    if not kept.all():
        m.active = kept if active is None else kept & active
    try:
        yield
    finally:
        m.active = active


def _build_atomic(d: Decoder, space: str, name: str, returns: bool) -> Step:
    dtype, function = ATOMICS[name]
    size = np.dtype(dtype).itemsize
    word = Transfer(size, False, None)
    result = _take(d, 0) if returns and space != "buffer" else None
    operand = _take(d, 0 if space == "buffer" else 1)
    read = Transfer(2 * size if "cmpswap" in name else size, False, None).source(d, operand)
    write = word.destination(d, result or replace(operand, count=word.registers)) if returns else None
    address = _address(d, space, d.operands, d.integer("offset"))
    entry = Entry(d.writes, d.instruction) if returns or d.target.is_cdna else None

    def step(m: Machine) -> None:
        places, operands = address(m, size), read(m)
        left = np.ones(places.addresses.shape, bool) if places.active is None else places.active.copy()
        before = np.zeros((*left.shape, size), U8)
        while left.any():
            # Each round serves the first waiting lane of every address.
            firsts = np.unique(places.addresses[left], return_index=True)[1]
            places.active = np.zeros_like(left)
            places.active.flat[np.flatnonzero(left)[firsts]] = True
            old = places.load(m, size)
            places.store(m, function(old.view(dtype), operands.view(dtype)).view(U8))
            before |= old
            left &= ~places.active
        if write:
            write(m, before)
        if entry:
            m.outstanding.issue(Queue.VECTOR, entry)

    return step


def _build_scalar_load(d: Decoder, transfer: Transfer) -> Step:
    result, base, extra = d.expect(3)
    if extra.file in "va" or base.file != "s":
        raise EmulatorError("a scalar load's address must be scalar")
    for name in _CACHE_POLICY:
        d.flag(name)
    read_base, read_extra = d.source(base, "i64"), d.source(extra, "i32" if extra.file == "constant" else "u32")
    offset, first = d.integer("offset"), d.register(result, transfer.registers, "s", write=True)
    entry, alignment = Entry(d.writes, d.instruction), min(transfer.size, 4)
    scale = transfer.size if is_scaled(d) else 1

    def step(m: Machine) -> None:
        addresses = (read_base(m) + read_extra(m).astype(I64) * scale + offset) & -alignment
        words = transfer.widen(m.bus.load(addresses, transfer.size, None))
        m.s[first : first + transfer.registers, m.rows] = words.transpose(2, 0, 1)
        m.outstanding.issue(Queue.SCALAR, entry)

    return step


def build_lds_access(d: Decoder) -> Step | None:
    if d.target.family == "gfx125" and (turned := _TRANSPOSING_LOADS.get(d.name)):
        return _build_read(d, Transfer(8 * turned, False, None), [d.integer("offset") % 2**16], turned)
    found = _LDS_NAME.fullmatch(d.name)
    transfer = found and parse_transfer(found[3])
    if not found or not transfer:
        return None
    if (found[2] and transfer.size not in (4, 8)) or (
        found[4] and (found[1], found[2], found[3]) != ("read", None, "b64")
    ):
        return None
    if found[2]:
        unit = transfer.size * (64 if found[2] == "2st64" else 1)
        offsets = [d.integer(name) * unit for name in ("offset0", "offset1")]
    else:
        offsets = [d.integer("offset")]
    if min(offsets) < 0 or max(offsets) >= 2**20:
        raise EmulatorError("offset is out of range")
    if found[1] == "write":
        return _build_write(d, transfer, offsets)
    return _build_read(d, transfer, offsets, int(found[4] or 0) // 8)


def _transpose(m: Machine, data: Array, element: int) -> Array:
    """Each 16 lanes read the rows of a matrix 16 elements wide, one after another, and each gets a column."""
    if m.active is not None and (partial := ~m.active & m.active.any(axis=1, keepdims=True)).any():
        row, lane = first_lane(partial)
        raise Fault("a transposing LDS read needs every lane of the wave active", row=row, lane=lane)
    if m.lanes == 32:  # Squares of 8. For bytes, a square's rows come from lanes 0-3 and 8-11, or 4-7 and 12-15.
        squares = data.view(f"u{element}").reshape(-1, 2, 2, 4, 8)
        squares = squares.transpose(0, 1, 4, 2, 3) if element == 2 else squares.transpose(0, 2, 4, 1, 3)
        return squares.copy().view(U8).reshape(data.shape)
    rows = data.view(f"u{element}").reshape(-1, 8 // element, 16)
    columns = np.empty((len(rows), 16, 8 // element), rows.dtype)
    for place in range(8 // element):
        columns[:, :, place] = rows[:, place]
    return columns.view(U8).reshape(data.shape)


def _build_read(d: Decoder, transfer: Transfer, offsets: list[int], transposed: int) -> Step:
    result, address = d.expect(2)
    index, instruction = d.register(address, 1, "v"), d.instruction
    if len(offsets) == 1:
        writers = [transfer.destination(d, result)]
    else:
        d.register(result, 2 * transfer.registers, "v", write=True)
        parts = [Operand(result.file, result.index + part * transfer.registers, transfer.registers) for part in (0, 1)]
        writers = [transfer.destination(d, part) for part in parts]
    d.queue, registers = Queue.LDS, d.writes

    def step(m: Machine) -> None:
        base = m.v[index, m.rows]
        reads = [m.lds.read(m, instruction, base + offset, transfer.size) for offset in offsets]
        visits: tuple[Visit, ...] = ()
        for write, (data, visited) in zip(writers, reads, strict=True):
            write(m, _transpose(m, data, transposed) if transposed else data)
            visits += visited
        m.outstanding.issue(Queue.LDS, Entry(registers, instruction, by_all(visits)))

    return step


def _build_write(d: Decoder, transfer: Transfer, offsets: list[int]) -> Step:
    address, *values = d.expect(1 + len(offsets))
    index, instruction = d.register(address, 1, "v"), d.instruction
    readers, may_drop = [transfer.source(d, value) for value in values], d.target.family == "gfx125"

    def step(m: Machine) -> None:
        visits: tuple[Visit, ...] = ()
        with _without_dropped_lanes(m, m.v[index, m.rows]) if may_drop else nullcontext():
            for offset, read in zip(offsets, readers, strict=True):
                visits += m.lds.write(m, instruction, m.v[index, m.rows] + offset, read(m))
        m.outstanding.issue(Queue.LDS, Entry(0, instruction, by_all(visits)))

    return step
