"""A call: its spec, and the arrays and numbers that the spec's buffers and symbols stand for.

Sizes and strides become symbols, in a few classes. So calls that differ only in them have one spec, and one program.
A call also records the borders of its classes, from which rockgen/guards.py tells whether another call is like it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, I32, I64, INDEX_TYPES
from rockgen.core.extents import MAX_EXTENT, Extent, Symbolic, symbol
from rockgen.core.spec import HEAD, HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES, Layout, View
from rockgen.errors import RockgenError

_MAX_STRIDE_BYTES = 1 << 39
# Lines of K or V this close together let a whole tile be addressed with 32 bits.
_NEAR_STRIDE_BYTES = 1 << 20


@dataclass
class Call:
    device: str | None
    results: list[Array]  # As the caller gets them.
    spec: Any = None  # None where there is nothing to compute.
    arrays: dict[str, Array] = field(default_factory=dict)  # By buffer, as the kernels see them.
    scalars: dict[str, Any] = field(default_factory=dict)
    seen: list[tuple[Array, Sequence[Extent], Sequence[Extent]]] = field(default_factory=list)  # Sizes and strides.
    borders: list[tuple[Extent, Sequence[int]]] = field(default_factory=list)
    is_unique: bool = False  # The borders do not tell which other sizes and strides would give this spec.
    zeros: Collection[str] = ()  # The results that no kernel writes, and that hold zeros.

    @property
    def inputs(self) -> list[Array]:
        """The program's arguments."""
        return [self.arrays[name] for name in dict.fromkeys(view.buffer for view in self.spec.inputs)]

    @property
    def outputs(self) -> list[Array]:
        return [self.arrays[view.buffer] for view in self.spec.results]

    def written(self, results: Sequence[Any]) -> list[Any]:
        """Takes an item for each of `results`, and gives one for each of `outputs`."""
        return [item for item, result in zip(results, self.results, strict=True) if result.name not in self.zeros]

    def depends_on(self, extent: Extent, *borders: int) -> None:
        """The spec, or whether there is an error, depends on which of these numbers the extent reaches."""
        self.borders.append((extent, borders))

    def scalar(self, scalar: Symbolic, value: float) -> Symbolic:
        self.scalars[scalar.value.name] = value
        return scalar

    def extent(
        self, name: str, value: int, typical: int, low: int = 1, high: int = MAX_EXTENT, factor: int = 1
    ) -> Symbolic:
        if value > high:
            raise RockgenError(f"the number of {name} must be at most {high}, got {value}")
        return self.scalar(symbol(name, I32, low, high, min(typical, high), factor), value)

    def view(
        self,
        array: Array,
        shape: Sequence[Extent],
        *,
        inner: int | None = None,
        run: int | None = 1,
        line: int | None = None,
        zeros: Collection[int] = (),
    ) -> View:
        """A view whose strides are symbols, but for 1 along `inner` and 0 along `zeros`.

        One load takes `run` neighbours along `inner` or only one, and with None as many as the layout allows. For K
        and V, `line` is the axis that steps from one line of a tile to the next, and no other stride is 0.
        """
        self.check_device(array)
        run = 1 if DTYPES[array.dtype] in INDEX_TYPES else run  # Kernels read those one at a time.
        widest = min(run or VECTOR_BYTES, VECTOR_BYTES // array.itemsize)
        width = 1 if inner is None else array.vector_width(inner, widest)
        # A growing cache passes through every alignment along its keys, and only the best gets kernels of its own.
        width = 1 if run and width < widest else width
        inner_size = 1 if inner is None or not isinstance(shape[inner], int) else array.shape[inner]
        near = _NEAR_STRIDE_BYTES // array.itemsize
        symbols: list[Extent] = []
        strides = []
        for axis, (extent, size, stride) in enumerate(zip(shape, array.shape, array.strides, strict=True)):
            if axis == inner or extent == 1 or axis in zeros:
                strides.append(int(axis == inner))
                symbols.append(strides[-1])
                continue
            # No index uses the stride of an axis with one entry, so it must not make a kernel of its own.
            stride = stride if size > 1 else max(inner_size, width)
            low, high = 0 if line is None else width, _MAX_STRIDE_BYTES // array.itemsize
            if axis == line and inner_size <= stride <= near:
                low, high = max(inner_size, width), near
            if stride > high:
                raise RockgenError(f"{array.name} has a stride of {stride} elements, past the limit of {high}")
            strides.append(stride)
            symbols.append(self.scalar(symbol(f"{array.name}_stride{axis}", I64, low, high, low, width), stride))
            self.depends_on(symbols[-1], 1, 2, *((inner_size, near + 1) if axis == line else ()))
        wider = widest if run else 2 * width
        if inner is not None and width < widest and array.address % (wider * array.itemsize) == 0:
            steps = (step for axis, step in enumerate(symbols) if axis != inner and array.shape[axis] > 1)
            self.depends_on(sum(number % wider for number in (shape[inner], *steps)), 1)
        self.seen.append((array, shape, symbols))
        sizes = tuple(1 if extent == 1 else size for extent, size in zip(shape, array.shape, strict=True))
        self.arrays[array.name] = array._replace(shape=sizes, strides=tuple(strides))
        return View(array.name, DTYPES[array.dtype], Layout.strided(shape, symbols), width * array.itemsize)

    def rows(self, array: Array, *leading: Extent) -> View:
        """A view that is read in vectors along its last axis, where its layout allows."""
        shape, last = (*leading, array.shape[-1]), len(leading)
        if array.is_contiguous_along(last):
            return self.view(array, shape, inner=last, run=None)
        return self.view(array, shape)

    def cache(self, array: Array, entries: Extent, positions: Extent, key_run: int) -> View:
        """K or V. One load may take `key_run` keys, where they are neighbours."""
        shape = entries, array.shape[HEAD], positions, array.shape[HEAD_DIM]
        zeros = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis] == 0]
        if is_key_major(array):
            return self.view(array, shape, inner=POSITION, run=key_run, line=HEAD_DIM, zeros=zeros)
        if array.is_contiguous_along(HEAD_DIM):
            return self.view(array, shape, inner=HEAD_DIM, run=None, line=POSITION, zeros=zeros)
        return self.view(array, shape, line=POSITION, zeros=zeros)

    def check_device(self, array: Array) -> None:
        if array.device not in (None, self.device):
            raise RockgenError(
                f"all arrays must be on one device, but {array.name} is on {array.device}, not {self.device}"
            )


def is_key_major(array: Array) -> bool:
    return not array.is_contiguous_along(HEAD_DIM) and array.is_contiguous_along(POSITION)
