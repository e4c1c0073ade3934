"""The list of one kind of tile's work in a packed batch: work_listing.py writes it, and the other kernels read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rockgen.core.dtypes import I32
from rockgen.core.extents import Extent
from rockgen.core.views import View
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, vector
from rockgen.passes.kernel.isa.frame import Frame

LINE_WORDS = 8


class Item(NamedTuple):
    """One split of one query tile, for all groups of heads."""

    sequence: Val  # The batch size stands for the rows after the last sequence.
    start: Val  # The sequence's rows.
    end: Val
    first_row: Val  # The tile's, with its heads packed.
    split: Val
    splits: Val
    slot: Val  # Of its partial result, if the tile has several splits.


class Counts(NamedTuple):
    items: Val
    slots: Val
    units: Val  # How many a kernel may take whose workgroups stay on theirs.
    key_tiles: Val  # Of all items, as the bits of an f32.


def load_line(pointer: Pointer) -> list[Val]:
    return [word for first in range(0, LINE_WORDS, 4) for word in (pointer + first * I32.size).load(I32, 4).elements()]


def store_line(pointer: Pointer, words: Sequence[Val]) -> None:
    words = [*words, *[constant(0)] * (LINE_WORDS - len(words))]
    for first in range(0, len(words), 4):
        (pointer + first * I32.size).store(vector(words[first : first + 4]))


@dataclass(frozen=True)
class WorkList:
    """A first line with a tile counter and the counts, a line for each item, and a copy of it for each slot."""

    table: View
    items: Extent  # The room for them. With none, the kind's kernel is not launched.
    slots: Extent
    is_first: Extent  # 1 if no other kind's kernel runs between the listing and this kind's.
    is_last: Extent  # Likewise between this kind's and the merge.

    def counts(self, frame: Frame) -> Counts:
        words = frame.tensor(self.table).at(0, 4).load(I32, 4).elements()
        return Counts(*map(frame.isa.uniform, words[: len(Counts._fields)]))

    def write_counts(self, frame: Frame, counts: Counts) -> None:
        """Also clears the counter."""
        store_line(frame.tensor(self.table).at(0), (*[constant(0)] * 4, *counts))

    def item_line(self, frame: Frame, number: Val) -> Pointer:
        return frame.tensor(self.table).at(number + 1)

    def slot_line(self, frame: Frame, slot: Val) -> Pointer:
        return self.item_line(frame, slot + self.items)


def read_item(frame: Frame, line: Pointer) -> Item:
    """For a whole wave."""
    return Item(*map(frame.isa.uniform, load_line(line)[: len(Item._fields)]))
