"""Tells batch, heads, splits and rows apart in the flat batch and row axes of the two products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from rockgen.core.polynomials import divides, magnitude
from rockgen.passes.match.graph_ops import Element
from rockgen.passes.match.index import Axis, Digit, Index, is_static, unflatten
from rockgen.passes.match.nodes import Node, postorder
from rockgen.passes.match.products import Operand

Digits = tuple[Digit, ...]


@dataclass(frozen=True)
class Space:
    """The axes of a rock.attention."""

    batch: Axis
    head: Axis
    split: Axis
    row: Axis
    key: Axis
    # The graph has cut K and V into one piece per split.
    given_splits: bool

    @property
    def scores(self) -> list[Axis]:
        return [self.batch, self.head, self.row, self.key]

    @property
    def rows(self) -> list[Axis]:
        return [self.batch, self.head, *([self.split] if self.split.extent > 1 else []), self.row]


@dataclass(frozen=True)
class Frame:
    """One reading of the graph: the digits of its axes that make up each of ours, most significant first."""

    batch: Digits
    head: Digits
    split: Digits
    row: Digits
    graph_key: Axis
    given_splits: bool = False

    @property
    def space(self) -> Space:
        batch, head, split, row = (
            Axis(name, prod(digit.size for digit in getattr(self, name))) for name in ("batch", "head", "split", "row")
        )
        keys = self.graph_key.extent * (split.extent if self.given_splits else 1)
        return Space(batch, head, split, row, Axis("key", keys), self.given_splits)

    def indices(self, *, for_results: bool = False) -> dict[Axis, Index]:
        """The graph's axes in terms of ours."""
        space, length = self.space, self.graph_key.extent
        split = space.key.index // length if self.given_splits and not for_results else space.split.index
        indices = {self.graph_key: space.key.index % length}
        for digits, index in (
            (self.batch, space.batch.index),
            (self.head, space.head.index),
            (self.split, split),
            (self.row, space.row.index),
        ):
            for digit, value in zip(digits, unflatten(index, [digit.size for digit in digits]), strict=True):
                assert isinstance(digit.base, Axis)
                indices[digit.base] = indices.get(digit.base, Index()) + value * digit.stride
        return indices


class Readings:
    """The frames that fit an attention. Each computes the same; they differ in what folds and in what is reported."""

    def __init__(
        self, axes: Sequence[Axis], operands: Sequence[Operand], score: Node, softmax: Element | None, sinks: Index
    ) -> None:
        self._outer, self._inner, self._key, depth = axes
        self._queries, self._keys, self._values = (operand.address for operand in operands)
        self._sinks, self._table = sinks, operands[1].pages.entry.index if operands[1].pages else Index()
        self._leaves = [node for node in postorder(score) if node.index.terms]
        self._softmax = _coordinates(softmax, self._key) if softmax else []
        self._of_queries = [_coordinates(element, depth) for element in operands[0].trail if len(element[0].shape) > 3]
        self._of_keys = [_coordinates(element, depth) for element in operands[1].trail if len(element[0].shape) > 3]
        cutting = [self._keys, self._values, *self._softmax, *(leaf.index for leaf in self._leaves)]
        cutting += [self._queries, sinks, *(index for shape in self._of_queries + self._of_keys for index in shape)]
        self._digits = _cut(self._outer, cutting) + _cut(self._inner, cutting)

    def usual(self) -> Frame:
        return self._frame((), None)

    def with_splits(self) -> Iterator[Frame]:
        """A split is an axis along which Q repeats: either K and V are cut along it, or a mask picks its keys."""
        for digit in reversed(self._digits) if is_static([self._key]) else ():
            if (
                isinstance(digit.size, int)
                and not self._queries.uses(digit)
                and self._keys.uses(digit) == self._values.uses(digit)
            ):
                yield replace(self._frame((digit,), None), given_splits=self._keys.uses(digit))

    def with_other_rows(self, frame: Frame) -> Iterator[Frame]:
        """For graphs that fold heads into the row axis, or rows into the batch, where only a mask tells."""
        free = tuple(digit for digit in self._digits if self._is_shared(digit) and digit not in frame.split)
        inner = tuple(digit for digit in free if digit.base == self._inner)
        for rows in dict.fromkeys([inner, *((digit,) for digit in reversed(free))]):
            if rows and rows != frame.row:
                yield replace(self._frame(frame.split, rows), given_splits=frame.given_splits)

    def flat(self) -> Frame:
        """Cuts no axis, so it fits even tensors that cut one axis in ways that exclude each other."""
        return Frame(_cut(self._outer, []), (), (), _cut(self._inner, []), self._key)

    def _is_shared(self, digit: Digit) -> bool:
        return not self._keys.uses(digit) and not self._values.uses(digit)

    def _frame(self, split: Digits, rows: Digits | None) -> Frame:
        digits = [digit for digit in self._digits if digit not in split]
        if rows is None:
            rows = self._rows(digits, split)
        digits = [digit for digit in digits if digit not in rows]
        # A block table has a row per batch entry, and there is a sink per head.
        batch = tuple(filter(self._table.uses, digits)) or self._batch(digits, split)
        batch = tuple(digit for digit in batch if not self._sinks.uses(digit))
        # A kernel has a fixed number of heads.
        if any(digit not in batch and not isinstance(digit.size, int) for digit in digits):
            batch = tuple(digit for digit in digits if digit in batch or not isinstance(digit.size, int))
        heads = [digit for digit in digits if digit not in batch]
        # Query heads that share a KV head must be neighbours.
        heads.sort(key=lambda digit: -self._keys.uses(digit) - self._values.uses(digit))
        return Frame(batch, tuple(heads), split, rows, self._key)

    def _rows(self, digits: list[Digit], split: Digits) -> Digits:
        rows = [digit for digit in digits if digit.base == self._inner and self._is_shared(digit)]
        shape = _without(self._softmax, split)
        if len(shape) > 2 and (last := [digit for digit in digits if shape[-1].uses(digit)]) == [
            digit for digit in rows if shape[-1].uses(digit)
        ]:
            rows = last
        # An axis of Q that runs over KV heads and over some of the rows is the axis of its heads.
        for index in (index for shape in self._of_queries for index in shape[1:]):
            if any(index.uses(digit) and not self._is_shared(digit) for digit in digits):
                rows = [digit for digit in rows if not index.uses(digit)]
        return tuple(digit for digit in rows if not self._sinks.uses(digit))

    def _batch(self, digits: list[Digit], split: Digits) -> Digits:
        for found in (self._softmax, *reversed(self._of_queries), *reversed(self._of_keys)):
            shape = _without(found, split)
            if len(shape) > 2 and shape[0].axes <= {self._outer}:
                return tuple(digit for digit in digits if shape[0].uses(digit))
        own = [digit for digit in digits if not self._is_shared(digit)]
        bounds = [leaf.index for leaf in self._leaves if not leaf.is_float and leaf.axes == {self._outer}]
        bounded = tuple(digit for digit in own if any(bound.uses(digit) for bound in bounds))
        return bounded or (tuple(own) if own == digits else ())


def _coordinates(element: Element, dropped: Axis) -> list[Index]:
    """A tensor's coordinates, less the one that is `dropped`."""
    coordinates = unflatten(element[1], element[0].shape)
    if found := [number for number, index in enumerate(coordinates) if index.terms == dropped.index.terms]:
        del coordinates[found[-1]]
    return coordinates


def _without(coordinates: list[Index], digits: Digits) -> list[Index]:
    return [index for index in coordinates if not any(index == digit.index for digit in digits)]


def _cut(axis: Axis, indices: Sequence[Index]) -> Digits:
    """The axis in digits, cut wherever one of the indices cuts it and the earlier cuts allow."""
    cuts = {1, axis.extent}
    for index in indices:
        for base, stride, _ in index.terms:
            if base == axis and all(divides(stride, cut) or divides(cut, stride) for cut in cuts):
                cuts.add(stride)
    return tuple(Digit(axis, low, high // low) for low, high in pairwise(sorted(cuts, key=magnitude)))[::-1]
