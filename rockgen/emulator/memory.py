"""Global memory: the host arrays that a kernel may touch, at their real addresses."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rockgen.emulator.faults import EmulatorError, Fault
from rockgen.emulator.numerics import U8, Array


@dataclass(eq=False)
class Region:
    name: str
    start: int
    data: Array  # its bytes, in place
    writable: bool
    owner: Array | None = None  # the mapped array, kept alive
    counted: bool = True
    stop: int = field(init=False)

    def __post_init__(self) -> None:
        self.stop = self.start + len(self.data)

    def has_element_at(self, address: int) -> bool:
        """Tells interleaved views of one allocation apart."""
        if self.owner is None:
            return True
        rest = address - self.start
        for stride, extent in sorted(zip(self.owner.strides, self.owner.shape, strict=True), reverse=True):
            rest -= stride and stride * min(rest // stride, extent - 1)
        return rest < self.owner.itemsize


def _host_bytes(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), U8) if count else np.empty(0, U8)


class Memory:
    """The arguments of a launch. Nothing is copied: the kernel reads and writes the arrays themselves."""

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def map(self, name: str, array: np.ndarray, writable: bool = False) -> int:
        """Opens `array`, from its first byte to its last, to the kernel, and returns its address."""
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise EmulatorError(f"argument {name} must be a NumPy array of numbers")
        if writable and not array.flags.writeable:
            raise EmulatorError(f"argument {name} is a read-only array, and cannot be mapped as writable")
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        if array.size and any(reach < 0 for reach in reaches):
            raise EmulatorError(f"argument {name} has a negative stride")
        address = array.ctypes.data
        data = _host_bytes(address, sum(reaches) + array.itemsize if array.size else 0)
        self.regions.append(Region(name, address, data, writable, array if array.size else None))
        return address

    def map_range(self, name: str, address: int, nbytes: int, writable: bool = False) -> int:
        """The same for raw host memory, which the caller keeps alive."""
        if nbytes < 0 or address < 0 or address + nbytes >= 2**48 or (nbytes and not address):
            raise EmulatorError(f"argument {name}: {nbytes} bytes at {address:#x} are no range of host memory")
        self.regions.append(Region(name, address, _host_bytes(address, nbytes), writable))
        return address


class Bus:
    """One launch's traffic to global memory. Addresses are int64 [wave, lane]; data is [wave, lane, byte]."""

    def __init__(self, regions: list[Region], sanitize: bool) -> None:
        self.regions = sorted(regions, key=lambda region: -region.start)
        self.sanitize = sanitize
        self.read_bytes: Counter[tuple[str, int]] = Counter()  # by argument and bytes per lane
        self.written_bytes: Counter[str] = Counter()

    def load(self, addresses: Array, size: int, active: Array | None, width: int | None = None) -> Array:
        """`width` is the instruction's bytes per lane, where this is only a part of it."""
        chosen = addresses if active is None else addresses[active]
        values = None
        for region, part in self._route(chosen, size, active, False):
            found = gather(region.data, (chosen if part is None else chosen[part]) - region.start, size)
            if region.counted:
                self.read_bytes[region.name, width or size] += found.size
            if part is None:
                values = found
            else:
                values = np.zeros((*chosen.shape, size), U8) if values is None else values
                values[part] = found
        if values is None:
            return np.zeros((*addresses.shape, size), U8)
        return values if active is None else expand(values, active)

    def store(self, addresses: Array, values: Array, active: Array | None) -> None:
        if active is not None:
            addresses, values = addresses[active], values[active]
        for region, part in list(self._route(addresses, values.shape[-1], active, True)):
            offsets, data = (addresses, values) if part is None else (addresses[part], values[part])
            scatter(region.data, offsets - region.start, data)
            self.written_bytes[region.name] += data.size

    def _route(
        self, addresses: Array, size: int, active: Array | None, write: bool
    ) -> Iterator[tuple[Region, Array | None]]:
        """Each region that is touched, with flags for its share of the addresses, or None for all of them."""
        if not addresses.size:
            return
        if region := self._holder(int(addresses.min()), int(addresses.max()) + size, write):
            yield region, None
            return
        left = np.ones(addresses.shape, bool)
        while left.any():
            place = int(left.argmax())
            address = int(addresses.flat[place])
            region = self._holder(address, address + size, write)
            if region is None:
                place = place if active is None else int(np.flatnonzero(active)[place])
                row, lane = divmod(place, (addresses if active is None else active).shape[1])
                raise Fault(self._describe(address, size, write), row=row, lane=lane)
            part = left & (addresses >= region.start) & (addresses <= region.stop - size)
            left &= ~part
            yield region, part

    def _holder(self, start: int, stop: int, write: bool) -> Region | None:
        holders = [r for r in self.regions if r.start <= start and stop <= r.stop and (r.writable or not write)]
        if len(holders) > 1:
            holders = [region for region in holders if region.has_element_at(start)] or holders
        return holders[0] if holders else None

    def _describe(self, address: int, size: int, write: bool) -> str:
        access = f"{'writes' if write else 'reads'} {size} bytes"
        if holder := self._holder(address, address + size, False):
            return f"{access} at byte {address - holder.start} of read-only argument {holder.name}"
        nearest = min(self.regions, key=lambda region: max(region.start - address, address - region.stop))
        return (
            f"{access} outside every argument, at {address % 2**64:#x}: byte {address - nearest.start} "
            f"of {nearest.name}, which has {len(nearest.data)}"
        )


def _items(data: Array, offsets: Array, size: int) -> tuple[Array, Array]:
    """`data` as items of `size` bytes, and each offset's item. NumPy moves aligned items five times as fast."""
    phase = int(offsets.flat[0]) % size if offsets.size else 0
    if size & (size - 1) == 0:
        shifted = offsets - phase if phase else offsets
        if not np.bitwise_or.reduce(shifted, axis=None) & (size - 1):
            items = np.ndarray(((len(data) - phase) // size,), f"V{size}", data.data, phase)
            return items, shifted >> (size.bit_length() - 1)
    return np.ndarray((len(data) - size + 1,), f"V{size}", data.data, strides=(1,)), offsets


def gather(data: Array, offsets: Array, size: int) -> Array:
    """The `size` bytes at each offset, on a new last axis."""
    items, indices = _items(data, offsets, size)
    found = items.take(indices) if items.flags.c_contiguous else np.ascontiguousarray(items[indices])
    return found.view(U8).reshape(*offsets.shape, size)


def scatter(data: Array, offsets: Array, values: Array) -> None:
    items, indices = _items(data, offsets, values.shape[-1])
    items[indices] = np.ascontiguousarray(values).view(items.dtype)[..., 0]


def expand(values: Array, active: Array) -> Array:
    """[lane, byte] values of the active lanes as [wave, lane, byte], with zeros elsewhere."""
    size = values.shape[-1]
    result = np.zeros((*active.shape, size), U8)
    result.view(f"V{size}").reshape(-1)[np.flatnonzero(active)] = values.view(f"V{size}")[:, 0]
    return result
