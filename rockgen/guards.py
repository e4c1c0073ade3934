"""The fast path of a public call on GPU tensors: guards that tell that it is like an earlier one, and then its launch.

The extents, strides and integers that have been seen to vary become symbols. The call's own symbols, its borders and
the plan's numbers are expressions in them, and a call is like the earlier one where each of those stays in its range.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import lcm
from numbers import Integral
from struct import Struct
from typing import Any

import numpy as np

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, I64, INDEX_TYPES
from rockgen.core.extents import OPERATORS, Extent, Symbolic, common_factor, evaluate, highest, lowest, plain, symbol
from rockgen.core.masks import BOUNDS
from rockgen.core.spec import HEAD
from rockgen.core.views import VECTOR_BYTES, row_major_strides
from rockgen.frontends.call import Call
from rockgen.runtime.binding import limits, measure
from rockgen.runtime.host_arrays import is_torch
from rockgen.runtime.loaded import LoadedPlan, Picker, picker
from rockgen.runtime.readers import from_torch
from rockgen.runtime.torch_calls import result_layouts, tensor_check, torch_launch

Replay = Callable[[tuple[Any, ...]], list[Any] | None]
"""Takes the arguments. Gives the results, or None and no launch for a call that misses the guards."""

Number = tuple[str, str, int]  # An argument's name; "value", "shape" or "stride"; and an axis.

_MOST_GROUPS = 4096
_MOST_REPLAYS = 64
_IMMUTABLE = (type(None), bool, float, str, tuple, np.floating, np.bool_, np.dtype, type)
_ON_INTEGERS = OPERATORS | {"min": min, "max": max}
_UNBOUNDED = 1 << 256


@dataclass
class Group:
    """The calls with the same keywords, the same types of arguments, and the same options."""

    replays: list[Replay] = field(default_factory=list)  # The one used last comes first. It is replaced, never changed.
    seen: dict[LoadedPlan, tuple[dict[Number, int], set[Number]]] = field(default_factory=dict)
    """By program: the numbers of its last call, and those that have changed."""

    def learn(self, arguments: Mapping[str, Any], call: Call, loaded: LoadedPlan, excluded: Container[Any]) -> None:
        """Takes note of a call that no replay served. A program's second call shows what varies, and gets a replay."""
        numbers, is_first = _numbers_in(arguments), loaded not in self.seen
        last, varying = self.seen.get(loaded, (numbers, set()))
        varying = varying | {number for number, value in numbers.items() if last.get(number) != value}
        self.seen[loaded] = numbers, varying
        if not is_first:
            replay = _Guards(arguments, call, varying).replay(loaded, excluded)
            self.replays = [replay, *self.replays[: _MOST_REPLAYS - 1]]


# By the keywords and the types of the arguments: what picks the options out of them, and by those the groups.
Families = dict[Hashable, tuple[Callable[[Any], Hashable], dict[Hashable, Group]]]


def group_of(families: Families, key: Hashable, values: tuple[Any, ...]) -> Group | None:
    """None where an argument could change without a sign."""
    places = [place for place, value in enumerate(values) if not is_torch(value) and not _is_integer(value)]
    if not all(_is_immutable(values[place]) for place in places):
        return None
    options, groups = families.setdefault(key, (operator.itemgetter(*places) if places else len, {}))
    if len(groups) >= _MOST_GROUPS:
        groups.clear()
    return groups.setdefault(options(values), Group())


def can_replay(call: Call) -> bool:
    """A replay copies no list and clears no result, and the results that it is given come before those it makes."""
    is_made = [result.source is None for result in call.results]
    return not (call.zeros or any(array.is_list for array in call.inputs)) and is_made == sorted(is_made)


def _is_immutable(value: object) -> bool:
    return isinstance(value, _IMMUTABLE) or type(value).__name__ == "dtype"  # torch's.


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _numbers_in(arguments: Mapping[str, Any]) -> dict[Number, int]:
    found = {(name, "value", 0): int(value) for name, value in arguments.items() if _is_integer(value)}
    for part, read in (("shape", operator.attrgetter("shape")), ("stride", operator.methodcaller("stride"))):
        for name, value in arguments.items():
            found |= {(name, part, axis): item for axis, item in enumerate(read(value) if is_torch(value) else ())}
    return found


class _Sheet:
    """Extents as cells, of which the first are given. A cell is computed again only when one that it reads changes."""

    def __init__(self, given: Sequence[Extent], values: Sequence[int]) -> None:
        self.values: list[Any] = list(values)
        self._cells: dict[tuple[type, Any], int] = {(Symbolic, extent): cell for cell, extent in enumerate(given)}
        self._readers: list[list[tuple[int, Callable[..., int], int, int]]] = [[] for _ in given]
        self._given = len(given)
        self._ranges: dict[int, range] = {}
        self._equal: list[tuple[int, int]] = []
        self._packed: list[tuple[int, Callable[..., bytes], Picker]] = []

    def cell(self, extent: Any) -> int:
        if (key := (type(extent), extent)) not in self._cells:
            value = extent
            if isinstance(extent, Symbolic):
                apply, (left, right) = _ON_INTEGERS[extent.op], map(self.cell, extent.args)
                value = apply(self.values[left], self.values[right])
                for read in {left, right}:
                    self._readers[read].append((len(self.values), apply, left, right))
            self._cells[key] = len(self.values)
            self.values.append(value)
            self._readers.append([])
        return self._cells[key]

    def packed(self, layout: Struct, *extents: Extent) -> Hashable:
        """What names a cell that holds these as bytes."""
        name, pick = object(), self.picker(extents)
        self.values[cell := self.cell(name)] = layout.pack(*pick(self.values))
        if any(isinstance(extent, Symbolic) for extent in extents):
            self._packed.append((cell, layout.pack, pick))
        return name

    def picker(self, extents: Sequence[Any]) -> Picker:
        return picker(map(self.cell, extents))

    def require(self, extent: Extent, low: int, high: int, factor: int = 1, *, is_promise: bool = False) -> None:
        """What the extent's own range settles is left out, unless this is the promise of that range."""
        if is_promise or lowest(extent) < low or highest(extent) > high or common_factor(extent) % factor:
            old = self._ranges.get(cell := self.cell(extent), range(-_UNBOUNDED, _UNBOUNDED))
            low, factor = max(low, old.start), lcm(factor, old.step)
            self._ranges[cell] = range(low + -low % factor, min(high + 1, old.stop), factor)

    def require_equal(self, left: Extent, right: Extent) -> None:
        if left != right:
            self._equal.append((self.cell(left), self.cell(right)))

    def updater(self) -> Callable[[list[Any], list[int]], list[Any] | None]:
        """Takes all values, and new ones for the given cells. Gives all new values, or None if a requirement fails."""
        readers, count, packed, contains = self._readers, self._given, self._packed, operator.contains
        first = sorted({step for steps in readers[:count] for step in steps}, key=operator.itemgetter(0))
        ranges, ranged = list(self._ranges.values()), picker(self._ranges)
        lefts, rights = (picker(pair[side] for pair in self._equal) for side in (0, 1))

        def updated(values: list[Any], given: list[int]) -> list[Any] | None:
            values, pending = values.copy(), first.copy()
            values[:count] = given
            try:
                for cell, apply, left, right in pending:
                    if (value := apply(values[left], values[right])) != values[cell]:
                        values[cell] = value
                        pending += readers[cell]
            except ZeroDivisionError:
                return None
            if lefts(values) != rights(values) or not all(map(contains, ranges, ranged(values))):
                return None
            for cell, pack, pick in packed:
                values[cell] = pack(*pick(values))
            return values

        return updated


class _Guards:
    """What another call must have in common with this one."""

    def __init__(self, arguments: Mapping[str, Any], call: Call, varying: Collection[Number]) -> None:
        self._arguments, self._call, self._numbers = arguments, call, _numbers_in(arguments)
        self._tensors = {name: value for name, value in arguments.items() if is_torch(value)}
        self._free: dict[Number, Extent] = {}  # The numbers that may change. All others must stay as they are.
        self._scalars = dict(call.scalars)  # As expressions in those.
        self._shapes = {result.name: list(result.shape) for result in call.results if result.source is None}
        ties = self._ties() if varying else {}
        for number, extent in ties.items():
            if number in varying and (extent is None or isinstance(extent, Symbolic)):
                self._set_free(number, extent)
        # An integer is always read, and a shape or strides where one of its numbers may change.
        self._parts = {number[:2] for number in self._numbers if number in self._free or number[1] == "value"}
        read = {number: value for number, value in self._numbers.items() if number[:2] in self._parts}
        given = [self._free.get(number, symbol(repr(number), I64)) for number in read]
        self._sheet = sheet = _Sheet(given, list(read.values()))
        self._found = list(read.values())
        for (number, value), cell in zip(read.items(), given, strict=True):
            if number in self._free and cell.low > -(2**63):
                sheet.require(cell, cell.low, cell.high, cell.factor, is_promise=True)
            elif number not in self._free and number[1] == "value":
                sheet.require_equal(cell, value)
        if self._free:
            self._size_results()
            self._keep_spec(ties)

    def _ties(self) -> dict[Number, Extent]:
        """The extent that each number stands for, or None if it has no effect. Empty if that is not known of all."""
        call, numbers = self._call, self._numbers
        if call.is_unique or self._tensors.keys() - {array.name for array, _, _ in call.seen}:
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

    def _set_free(self, number: Number, extent: Symbolic | None) -> None:
        """The first number that stands for a symbol, or for that plus a constant, gives the symbol its value."""
        self._free[number] = symbol(repr(number), I64)
        if extent is not None:
            scalar, shift = extent.args if extent.op == "+" else (extent, 0)
            if scalar.op == "symbol" and isinstance(self._scalars[scalar.value.name], int):
                self._free[number] = symbol(repr(number), I64, extent.low, extent.high, factor=extent.factor)
                self._scalars[scalar.value.name] = self._free[number] - shift

    def _number(self, number: Number) -> Extent:
        return self._free.get(number, self._numbers[number])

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
                        self._sheet.require(value, stride.low, stride.high, stride.factor)

    def _keep_spec(self, ties: Mapping[Number, Extent]) -> None:
        call, sheet = self._call, self._sheet
        for number, extent in ties.items():
            if isinstance(extent, Symbolic):
                sheet.require_equal(self._number(number), self._at(extent))
        # An axis of no entry, or of one, has rules of its own.
        for extent, borders in [*call.borders, *((size, (1, 2)) for _, shape, _ in call.seen for size in shape)]:
            value = evaluate(plain(extent), call.scalars)
            low = max((border for border in borders if border <= value), default=-_UNBOUNDED)
            high = min((border for border in borders if border > value), default=_UNBOUNDED)
            sheet.require(self._at(extent), low, high - 1)
        for out in (result for result in call.results if result.source is not None):
            self._keep_from_overlapping_itself(out)

    def _keep_from_overlapping_itself(self, out: Array) -> None:
        reach = 1
        for axis in sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=out.strides.__getitem__):
            size, stride = (self._number((out.name, part, axis)) for part in ("shape", "stride"))
            self._sheet.require(stride - reach, 0, _UNBOUNDED)
            reach += (size - 1) * stride

    def replay(self, loaded: LoadedPlan, excluded: Container[Any]) -> Replay:
        """A call misses where its batch, rows and keys are in `excluded`, unless they are this call's."""
        call, sheet, plan, arguments = self._call, self._sheet, loaded.plan, self._arguments
        binding = measure(plan, self._scalars)
        for number, low, high, _ in limits(plan, binding):
            sheet.require(number, low, high)
        sizes = [self._at(size) for size in (call.spec.batch, call.spec.rows, call.spec.key_count)] if excluded else []
        sizes_of, numbers_of = sheet.picker(sizes), sheet.picker(loaded.numbers(binding, sheet.packed))
        if (own_sizes := sizes_of(sheet.values)) in excluded:
            for size, value in zip(sizes, own_sizes, strict=True):
                sheet.require_equal(size, value)
            excluded = ()
        results = [result for result in call.results if result.source is None]
        made = result_layouts((tuple(self._shapes[result.name]), result.dtype) for result in results)
        layout_pickers = [(sheet.picker(shape), sheet.picker(strides), dtype) for shape, strides, dtype in made]
        results_vary = any(isinstance(size, Symbolic) for shape in self._shapes.values() for size in shape)

        # The program's own arguments come first.
        names = [array.name for array in call.inputs + call.outputs if array.source is not None]
        count, has_out = len(names), call.results[0].source is not None
        first_out, is_updated = len(plan.arguments), plan.buffers[plan.results[0]].is_updated
        spans_of = sheet.picker([binding.nbytes[index] for index in plan.parameters[:count]] if has_out else [])
        names += [name for name in self._tensors if name not in names]
        has_others = len(names) > count
        places, tensors = list(arguments), [self._tensors[name] for name in names]
        tensors_of = picker(map(places.index, names))
        integers, shaped, strided = (
            [place for place, name in enumerate(places) if (name, part) in self._parts]
            for part in ("value", "shape", "stride")
        )
        check = tensor_check(tensors, [self._layout(name) for name in names])
        torch = sys.modules["torch"]
        needs_no_grad, is_grad_enabled = any(tensor.requires_grad for tensor in tensors), torch.is_grad_enabled
        forward_ad = torch.autograd.forward_ad  # No guard sees a tangent, but there is none outside a dual level.

        # The width of a vector depends on the address, but indices are not read in vectors.
        indices = {array.name: array.itemsize for array, _, _ in call.seen if DTYPES[array.dtype] in INDEX_TYPES}
        moduli = [indices.get(name, VECTOR_BYTES) for name in names]
        addresses = [tensor.data_ptr() for tensor in tensors]
        residues = list(map(operator.mod, addresses, moduli))
        k, v = (names.index(name) if name in names else 0 for name in "kv")
        is_latent, has_residues = addresses[k] == addresses[v], any(residues)
        launch, updated = torch_launch(loaded), sheet.updater()

        def layouts_of(values: list[Any]) -> list[Any]:
            return [(shape(values), strides(values), dtype) for shape, strides, dtype in layout_pickers]

        # Of the last call. Threads share it, so it is replaced whole.
        state = self._found, sheet.values, numbers_of(sheet.values), layouts_of(sheet.values)

        def replay(arguments: tuple[Any, ...]) -> list[Any] | None:
            nonlocal state
            tensors = tensors_of(arguments)
            if not check(*tensors) or (needs_no_grad and is_grad_enabled()) or forward_ad._current_level >= 0:
                return None
            addresses, bits = [], 0
            for tensor in tensors:
                addresses.append(address := tensor.data_ptr())
                bits |= address
            if (bits % VECTOR_BYTES or has_residues) and [*map(operator.mod, addresses, moduli)] != residues:
                return None
            if (addresses[k] == addresses[v]) is not is_latent:
                return None
            last, values, numbers, layouts = state
            if last:
                found = []
                for place in integers:
                    found.append(int(arguments[place]))
                for place in shaped:
                    found += arguments[place].shape
                for place in strided:
                    found += arguments[place].stride()
                if found != last:
                    if (changed := updated(values, found)) is None or (excluded and sizes_of(changed) in excluded):
                        return None
                    values = changed
                    numbers, layouts = numbers_of(values), layouts_of(values) if results_vary else layouts
                    state = found, values, numbers, layouts
            if has_others:
                del addresses[count:]
            if not has_out:
                return launch(numbers, addresses, layouts)
            if not is_updated and _results_overlap(tensors, addresses, spans_of(values), first_out):
                return None
            return [*tensors[first_out:count], *launch(numbers, addresses, layouts)]

        return replay

    def _layout(self, name: str) -> list[list[int | None]]:
        """A tensor's shape and strides, with None for what may change."""
        tensor = self._tensors[name]
        return [
            [None if (name, part, axis) in self._free else number for axis, number in enumerate(numbers)]
            for part, numbers in (("shape", tensor.shape), ("stride", tensor.stride()))
        ]


def _results_overlap(tensors: Sequence[Any], addresses: Sequence[int], spans: Sequence[int], first: int) -> bool:
    """The results start at `first`, and may lie between each other."""
    for at in range(first, len(addresses)):
        start, end = addresses[at], addresses[at] + spans[at]
        for other in range(at):
            meets = addresses[other] < end and start < addresses[other] + spans[other]
            if meets and (
                other < first or not from_torch("", tensors[at]).interleaves_with(from_torch("", tensors[other]))
            ):
                return True
    return False
