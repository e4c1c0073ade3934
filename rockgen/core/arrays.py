"""An array as shape, strides and address, whichever library it is from. No element is ever read."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from rockgen.core.dtypes import DTYPES
from rockgen.core.views import VECTOR_BYTES, row_major_strides
from rockgen.errors import RockgenError

HOST = "cpu"


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: str  # As MLIR spells it, where it has a spelling.
    address: int = 0
    device: str | None = None  # None for the values of a list, which go wherever they are needed.
    source: Any = None  # A NumPy array on the host, else the tensor. None for one that is yet to be made.
    origin: tuple[int | None, ...] | None = None  # For each axis, which one it is of the caller's array, if any.

    @classmethod
    def row_major(cls, name: str, shape: Sequence[int], dtype: str) -> Array:
        return cls(name, tuple(shape), row_major_strides(shape), dtype, origin=tuple(range(len(shape))))

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def is_list(self) -> bool:
        """Whether its values were given as a list, so that the host may read them."""
        return self.device is None and self.source is not None

    def axes(self, *order: int | None) -> Array:
        """A view with these axes, where None adds one of extent 1."""

        def picked(items: Sequence[Any], added: int | None) -> tuple[Any, ...]:
            return tuple(added if axis is None else items[axis] for axis in order)

        origin = None if self.origin is None else picked(self.origin, None)
        return self._replace(shape=picked(self.shape, 1), strides=picked(self.strides, 0), origin=origin)

    def padded(self, rank: int) -> Array:
        return self.axes(*[None] * (rank - len(self.shape)), *range(len(self.shape)))

    def broadcast(self, shape: Sequence[int], axes: str) -> Array:
        """As NumPy does it. `axes` names them for the error."""
        array = self.padded(len(shape))
        sizes = list(zip(array.shape, shape, strict=False))
        if len(array.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise RockgenError(f"{self.name} of shape {list(self.shape)} does not broadcast to {axes} = {list(shape)}")
        strides = (stride if size == wanted else 0 for (size, wanted), stride in zip(sizes, array.strides, strict=True))
        return array._replace(shape=tuple(shape), strides=tuple(strides))

    def varies_along(self, axis: int) -> bool:
        return self.shape[axis] > 1 and self.strides[axis] != 0

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def vector_width(self, axis: int, limit: int = VECTOR_BYTES) -> int:
        """How many neighbours along a contiguous axis one aligned access can take."""
        strides = [stride for other, stride in enumerate(self.strides) if other != axis and self.shape[other] > 1]
        width = min(limit, VECTOR_BYTES // self.itemsize)
        while width > 1 and (
            self.address % (width * self.itemsize) or any(number % width for number in (self.shape[axis], *strides))
        ):
            width //= 2
        return width

    def interleaves_with(self, other: Array) -> bool:
        """Whether each keeps to its own part of a stretch that repeats, as the slices of a packed QKV do."""

        def reach(array: Array, period: int) -> int:
            steps = (
                (size - 1, stride * array.itemsize) for size, stride in zip(array.shape, array.strides, strict=True)
            )
            return array.itemsize + sum(count * step for count, step in steps if step % period)

        for period in filter(None, (stride * self.itemsize for stride in self.strides)):
            distance = (other.address - self.address) % period
            if reach(self, period) <= distance <= period - reach(other, period):
                return True
        return False

    def overlaps_itself(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return prod(self.shape) > 0
            reach += (size - 1) * stride
        return False
