"""Where each lane of a buffer, global, flat or scratch instruction goes."""

from dataclasses import dataclass

import numpy as np

from rockgen.emulator.faults import EmulatorError, Fault, first_lane
from rockgen.emulator.machine import Machine, Reader, join_words
from rockgen.emulator.memory import expand, gather, scatter
from rockgen.emulator.numerics import I64, U32, Array
from rockgen.emulator.operands import Decoder, Operand

ADD_THREAD_ID = 1 << 23  # in the last word of a buffer descriptor; marks gfx90a's scratch buffer
_DATA_FORMAT = {9: 0xF << 15, 10: 0x7F << 12, 11: 0x3F << 12, 12: 0x3F << 12}
_RAW_BOUNDS, _NO_BOUNDS = 3, 2  # RDNA's OOB_SELECT


@dataclass
class Places:
    addresses: Array
    active: Array | None
    private: bool = False
    room: Array | None = None  # bytes left in the buffer, where some lane has only a part of its access in range

    def load(self, m: Machine, size: int) -> Array:
        if self.private:
            offsets, active = self._scratch(m, size)
            return expand(gather(m.scratch.reshape(-1), offsets, size), active)
        if self.room is None:
            return m.bus.load(self.addresses, size, self.active)
        words = [m.bus.load(self.addresses + at, 4, self._with_room(at), size) for at in range(0, size, 4)]
        return np.concatenate(words, axis=2)

    def store(self, m: Machine, data: Array) -> None:
        if self.private:
            offsets, active = self._scratch(m, data.shape[2])
            scatter(m.scratch.reshape(-1), offsets, data[active])
        elif self.room is None:
            m.bus.store(self.addresses, data, self.active)
        else:
            for at in range(0, data.shape[2], 4):
                m.bus.store(self.addresses + at, data[:, :, at : at + 4], self._with_room(at))

    def _with_room(self, at: int) -> Array:
        assert self.room is not None and self.active is not None
        return self.active & (self.room >= at + 4)

    def _scratch(self, m: Machine, size: int) -> tuple[Array, Array]:
        active = np.ones(self.addresses.shape, bool) if self.active is None else self.active
        length = m.scratch.shape[2]
        outside = active & ((self.addresses < 0) | (self.addresses + size > length))
        if outside.any():
            row, lane = first_lane(outside)
            raise Fault(f"byte {self.addresses[row, lane]} is outside the lane's scratch memory", row=row, lane=lane)
        return ((m.waves[:, None] * m.lanes + m.lane_ids) * length + self.addresses)[active], active


class BufferAddress:
    """A raw buffer access. Each dword is out of range unless it ends within the descriptor's size.

    The scalar offset counts towards that size. The CDNA manuals leave it out of their formula, but RDNA's have it,
    and AMD's simulator, which was matched to gfx950 hardware, has it too.
    """

    def __init__(self, d: Decoder, vector: Operand, descriptor: Operand, scalar: Operand, offset: int) -> None:
        if d.flag("offen") == (vector.file == "none"):
            raise EmulatorError("a buffer access needs offen with an offset register, or neither")
        self.vector, self.scalar, self.offset = d.source(vector, "u32"), d.source(scalar, "u32"), offset % 2**32
        self.descriptor, self.generation = d.register(descriptor, 4, "s"), d.target.generation
        self.is_long = d.target.family == "gfx125"  # 57 bits of address and 45 of size

    def __call__(self, m: Machine, size: int) -> Places:
        low, high, records, flags = m.s[self.descriptor : self.descriptor + 4, m.rows]
        base, scalar = (
            join_words(low, high & (0x1FFFFFF if self.is_long else 0xFFFF)).view(I64),
            self.scalar(m).astype(I64),
        )
        offsets = m.spread((self.vector(m) + U32(self.offset)).astype(I64))
        if self.generation <= 10 and (flags & ADD_THREAD_ID).all():
            return Places(offsets + (base + scalar) // m.lanes, m.active, private=True)
        addresses, limit = offsets + (base + scalar), self._size(m, high, records, flags) - scalar
        inside = offsets <= limit - size
        if inside.all():
            return Places(addresses, m.active)
        started = offsets <= limit - min(size, 4)
        active = started if m.active is None else started & m.active
        return Places(addresses, active, room=limit - offsets if (active & ~inside).any() else None)

    def _size(self, m: Machine, high: Array, records: Array, flags: Array) -> Array:
        if self.is_long:
            if (strided := flags >> 6 != 0).any():
                raise Fault("the descriptor is not that of a raw buffer", row=int(strided.argmax()))
            return (join_words(records, flags) << 7 | high >> 25).view(I64)
        bounds = (flags >> 28) & 3 if self.generation > 9 else _RAW_BOUNDS
        unusable = (flags & _DATA_FORMAT[self.generation] == 0) | (bounds < _NO_BOUNDS) | (high >> 31 != 0)
        unusable |= flags & (ADD_THREAD_ID | 3 << 30) != 0
        if unusable.any():
            wanted = unusable & (records != 0) & (True if m.active is None else m.active.any(axis=1, keepdims=True))
            if wanted.any():
                row = int(wanted.argmax())
                raise Fault(f"the descriptor (flags {flags[row, 0]:#x}) is not that of a raw buffer", row=row)
        if self.generation == 9:
            return records.astype(I64)
        return np.where((bounds == _NO_BOUNDS) & (records != 0), I64(2**40), records)


def is_scaled(d: Decoder) -> bool:
    """Whether the offset in a register counts accesses, not bytes."""
    return d.target.family == "gfx125" and d.flag("scale_offset")


class PointerAddress:
    """global_ and flat_: a 64-bit address per lane, or a scalar base and a 32-bit offset per lane."""

    def __init__(self, d: Decoder, vector: Operand, scalar: Operand, offset: int) -> None:
        narrow = "i32" if d.target.family == "gfx125" else "u32"
        self.vector = d.source(vector, "u64" if scalar.file == "none" else narrow)
        self.is_scaled = is_scaled(d)
        self.scalar, self.offset = d.source(scalar, "i64"), offset

    def __call__(self, m: Machine, size: int) -> Places:
        vector = self.vector(m).astype(I64) * size if self.is_scaled else self.vector(m).astype(I64)
        return Places(m.spread(vector + (self.scalar(m) + self.offset)), m.active)


class ScratchAddress:
    def __init__(self, d: Decoder, vector: Operand, scalar: Operand, offset: int) -> None:
        self.terms: list[Reader] = [d.source(operand, "i32") for operand in (vector, scalar)]
        self.offset, self.is_scaled = offset, is_scaled(d)

    def __call__(self, m: Machine, size: int) -> Places:
        vector = self.terms[0](m).astype(I64) * (size if self.is_scaled else 1)
        return Places(m.spread(vector + self.terms[1](m) + self.offset), m.active, private=True)


Address = BufferAddress | PointerAddress | ScratchAddress
