"""Where each element of a logical tensor lies in its buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from rockgen.core.dtypes import INDEX_TYPES, DType
from rockgen.core.extents import Extent, common_factor, power_factor

VECTOR_BYTES = 16  # The widest access, and the usual alignment of a buffer.


@dataclass(frozen=True)
class Mode:
    """One digit of an index: it takes `size` values, `stride` elements apart. Stride 0 broadcasts."""

    size: Extent
    stride: Extent


# The digits of one logical index, most significant first.
Axis = tuple[Mode, ...]


@dataclass(frozen=True)
class Layout:
    """Element (i0, i1, ...) lies at `offset` plus, for each digit of each index, digit times stride."""

    axes: tuple[Axis, ...]
    offset: Extent = 0

    @classmethod
    def strided(cls, shape: Sequence[Extent], strides: Sequence[Extent], offset: int = 0) -> Layout:
        return cls(tuple((Mode(size, stride),) for size, stride in zip(shape, strides, strict=True)), offset)

    @classmethod
    def row_major(cls, shape: Sequence[Extent]) -> Layout:
        return cls.strided(shape, row_major_strides(shape))

    @property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(prod(mode.size for mode in axis) for axis in self.axes)

    @property
    def modes(self) -> Iterator[Mode]:
        return (mode for axis in self.axes for mode in axis)

    @property
    def span(self) -> int:
        """One more than the largest position reached."""
        return self.offset + sum((mode.size - 1) * mode.stride for mode in self.modes) + 1

    def is_permutation(self) -> bool:
        """Whether every position below `span` is reached exactly once."""
        covered, modes = 1, [mode for mode in self.modes if mode.size != 1]
        while following := next((mode for mode in modes if mode.stride == covered), None):
            modes.remove(following)
            covered *= following.size
        return not modes and self.offset == 0

    def mapped(self, change: Callable[[Extent], Extent]) -> Layout:
        """With each size, stride and the offset changed."""
        axes = tuple(tuple(Mode(change(mode.size), change(mode.stride)) for mode in axis) for axis in self.axes)
        return Layout(axes, change(self.offset))

    def simplified(self) -> Layout:
        """The same map with the fewest modes."""
        return Layout(tuple(_coalesce(axis) for axis in self.axes), self.offset)

    def digits_in(self, buffer: Any) -> Any:
        """A writable NumPy view, with an axis for each mode, of the memory that starts at an array's first element."""
        from numpy.lib.stride_tricks import as_strided

        size = buffer.itemsize
        # NumPy's array interface cannot spell bf16 or fp8.
        start = as_strided(buffer.view(f"int{8 * size}"), [self.offset + 1], [size])[self.offset :]
        sizes, strides = [mode.size for mode in self.modes], [mode.stride * size for mode in self.modes]
        return as_strided(start, sizes, strides).view(buffer.dtype)

    def read(self, buffer: Any) -> Any:
        """The logical tensor in that memory. It is a view where each axis has one mode."""
        return self.digits_in(buffer).reshape(self.shape)


@dataclass(frozen=True)
class View:
    """A logical tensor in a buffer."""

    buffer: Any  # Its name in a front end's spec, and its ir.Value in a spec that was read from an op.
    dtype: DType
    layout: Layout
    alignment: int = VECTOR_BYTES  # Of the buffer's address, in bytes.

    @property
    def shape(self) -> tuple[Extent, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[Extent | None, ...]:
        return tuple(map(self.stride, range(len(self.layout.axes))))

    def stride(self, axis: int) -> Extent | None:
        """None where the axis has several modes."""
        modes = self.layout.axes[axis]
        return modes[0].stride if len(modes) == 1 else None

    def varies_along(self, axis: int) -> bool:
        return any(mode.stride for mode in self.layout.axes[axis])

    def vector_width(self, axis: int) -> int:
        """How many neighbours along `axis` one aligned access can take, starting at any multiple of that number."""
        inner = self.layout.axes[axis][-1]
        # Indices need only their natural alignment, so that they may be a slice.
        if inner.stride != 1 or self.dtype in INDEX_TYPES:
            return 1
        others = [mode.stride for mode in self.layout.modes if mode is not inner]
        widest = max(min(self.alignment, VECTOR_BYTES) // self.dtype.size, 1)
        return power_factor(common_factor(inner.size, self.layout.offset, *others), widest)

    def with_axes(self, *axes: Axis) -> View:
        return replace(self, layout=Layout(axes, self.layout.offset))

    def broadcast_to(self, shape: Sequence[Extent]) -> View:
        pairs = zip(self.layout.axes, self.shape, shape, strict=True)
        return self.with_axes(*(axis if own != 1 else (Mode(size, 0),) for axis, own, size in pairs))

    def with_unit_axis(self, axis: int) -> View:
        return self.with_axes(*self.layout.axes[:axis], (Mode(1, 0),), *self.layout.axes[axis:])

    def without_axis(self, axis: int) -> View:
        return self.with_axes(*self.layout.axes[:axis], *self.layout.axes[axis + 1 :])

    def narrowed(self, size: int) -> View:
        """The first elements along the last axis, which has one stride."""
        return self.with_axes(*self.layout.axes[:-1], (Mode(size, self.stride(-1)),))

    def with_modes(self, change: Callable[[Mode], Mode]) -> View:
        return self.with_axes(*(tuple(map(change, axis)) for axis in self.layout.axes))


def row_major_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _coalesce(axis: Axis) -> Axis:
    merged: list[Mode] = []
    for mode in axis:
        if mode.size == 1:
            continue
        if merged and merged[-1].stride == mode.size * mode.stride:
            merged[-1] = Mode(merged[-1].size * mode.size, mode.stride)
        else:
            merged.append(mode)
    return tuple(merged) or (Mode(1, 0),)
