"""The guards of a public call on GPU tensors: its own symbols and its borders, as expressions in what varies."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, INDEX_TYPES
from rockgen.core.extents import Extent, Symbolic, evaluate, plain
from rockgen.core.masks import BOUNDS
from rockgen.core.spec import HEAD
from rockgen.core.views import VECTOR_BYTES, row_major_strides
from rockgen.frontends.call import Call
from rockgen.runtime.binding import measure
from rockgen.runtime.host_arrays import is_torch
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.replays import Arguments, Guards, Number, Replay, numbers_in

Sizes = Container[tuple[int, ...]]  # Each a batch size, rows and keys.

_COMPARED = (("k", "v"), ("k_cache", "v_cache"))  # A call depends on whether these start at one address.


def can_replay(call: Call) -> bool:
    """A replay copies no list and clears no result, and the results that it is given come before those it makes."""
    is_made = [result.source is None for result in call.results]
    return not (call.zeros or any(array.is_list for array in call.inputs)) and is_made == sorted(is_made)


def replay_of(
    arguments: Arguments, call: Call, loaded: LoadedPlan, excluded: Sizes, varying: Collection[Number]
) -> Replay:
    """A call misses where its sizes are in `excluded`, unless they are this call's."""
    return _CallGuards(arguments, call, varying).replay(loaded, excluded)


def _ties(arguments: Arguments, call: Call) -> dict[Number, Extent]:
    """The extent that each number stands for, or None if it has no effect. Empty if that is not known of all."""
    numbers, viewed = numbers_in(arguments), {array.name for array, _, _ in call.seen}
    if call.is_unique or any(is_torch(value) and name not in viewed for name, value in arguments.by_name.items()):
        return {}
    single = [(name, axis) for (name, part, axis), size in numbers.items() if part == "shape" and size == 1]
    ties: dict[Number, Extent] = {(name, "stride", axis): None for name, axis in single}
    for bound in call.spec.symbols:
        if (name := bound.value.name) in BOUNDS and numbers[name, "value", 0] == call.scalars[name]:
            ties[name, "value", 0] = bound
    for array, shape, strides in call.seen:
        if array.origin is None:
            return {}
        for axis, origin in enumerate(array.origin):
            if origin is not None and numbers.get((array.name, "shape", origin), 0) > 1:
                if shape[axis] == 1 and axis != HEAD:  # An expanded axis: its size was checked, but is in no view.
                    return {}
                ties |= {(array.name, "shape", origin): shape[axis], (array.name, "stride", origin): strides[axis]}
    return ties


class _CallGuards(Guards):
    def __init__(self, arguments: Arguments, call: Call, varying: Collection[Number]) -> None:
        ties = _ties(arguments, call) if varying else {}
        free = {number: tie for number, tie in ties.items() if number in varying and not isinstance(tie, int)}
        super().__init__(arguments, free, unread=[number for number, tie in free.items() if tie is None])
        self._call, self._scalars = call, dict(call.scalars)  # As expressions in the free numbers.
        self._shapes = {result.name: list(result.shape) for result in call.results if result.source is None}
        for number in self._free:
            self._tie(number, free[number])
        if self._free:
            self._size_results()
            self._keep_spec(ties)

    def _tie(self, number: Number, extent: Symbolic) -> None:
        """The first number that stands for a symbol, or for that plus a constant, gives the symbol its value."""
        scalar, shift = extent.args if extent.op == "+" else (extent, 0)
        if scalar.op == "symbol" and isinstance(self._scalars[scalar.value.name], int):
            self._free[number] = self._sizes.narrowed(self._free[number], extent.low, extent.high, extent.factor)
            self._scalars[scalar.value.name] = self._free[number] - shift

    def _at(self, extent: Extent) -> Extent:
        return evaluate(plain(extent), self._scalars)

    def _size_results(self) -> None:
        """Those that the call makes are row-major."""
        for array, shape, strides in self._call.seen:
            if (sizes := self._shapes.get(array.name)) is not None:
                axes = [(axis, origin) for axis, origin in enumerate(array.origin or ()) if origin is not None]
                for axis, origin in axes:
                    sizes[origin] = self._at(shape[axis])
                for axis, origin in axes:
                    if isinstance(stride := strides[axis], Symbolic) and array.shape[axis] > 1:
                        self._scalars[stride.value.name] = value = row_major_strides(sizes)[origin]
                        self._sizes.require(value, stride.low, stride.high, stride.factor)

    def _keep_spec(self, ties: Mapping[Number, Extent]) -> None:
        call, sizes = self._call, self._sizes
        for number, extent in ties.items():
            if isinstance(extent, Symbolic):
                sizes.require_equal(self._number(number), self._at(extent))
        # An axis of no entry, or of one, has rules of its own.
        for extent, borders in [*call.borders, *((size, (1, 2)) for _, shape, _ in call.seen for size in shape)]:
            value = evaluate(plain(extent), call.scalars)
            low = max((border for border in borders if border <= value), default=None)
            high = min((border - 1 for border in borders if border > value), default=None)
            sizes.require(self._at(extent), low, high)
        for out in (result for result in call.results if result.source is not None):
            self._keep_from_overlapping_itself(out)

    def _keep_from_overlapping_itself(self, out: Array) -> None:
        reach = 1
        for axis in sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=out.strides.__getitem__):
            size, stride = (self._number((out.name, part, axis)) for part in ("shape", "stride"))
            self._sizes.require(stride - reach, 0, None)
            reach += (size - 1) * stride

    def replay(self, loaded: LoadedPlan, excluded: Sizes) -> Replay:
        call, tensors = self._call, self._tensors
        if excluded:
            self._avoid(excluded)
        # The width of a vector depends on the address, but indices are not read in vectors.
        indices = {array.name: array.itemsize for array, _, _ in call.seen if DTYPES[array.dtype] in INDEX_TYPES}
        self._keep_alignments({name: indices.get(name, VECTOR_BYTES) for name in tensors})
        for first, second in _COMPARED:
            if first in tensors and second in tensors:
                change = "!=" if tensors[first].data_ptr() == tensors[second].data_ptr() else "=="
                self._each.give_up_if(f"{self._address(first)} {change} {self._address(second)}")
        given = [array.name for array in call.inputs + call.outputs if array.source is not None]
        made = [(self._shapes[result.name], result.dtype) for result in call.results if result.source is None]
        return self._replay(loaded, measure(loaded.plan, self._scalars), given, made)

    def _avoid(self, excluded: Sizes) -> None:
        spec, sizes = self._call.spec, self._sizes
        extents = spec.batch, spec.rows, spec.key_count
        own, found = tuple(evaluate(plain(item), self._call.scalars) for item in extents), list(map(self._at, extents))
        if own in excluded:
            for extent, value in zip(found, own, strict=True):
                sizes.require_equal(extent, value)
        else:
            sizes.give_up_if(f"{sizes.value(tuple(found))} in {sizes.constant(excluded)}")
