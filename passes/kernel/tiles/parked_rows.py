"""A product's row operand that waits in LDS between tiles, where registers cannot hold it beside the accumulators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, vector
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.targets import MatrixInstruction

_PIECE_WORDS = VECTOR_BYTES // 4


class LazyRow(Sequence[Val]):
    """Reads a word when it is first asked for, so that it takes a register only around its products."""

    def __init__(self, length: int, word: Callable[[int], Val]) -> None:
        self._places, self._word = range(length), word

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._word, self._places[at])) if isinstance(at, slice) else self._word(self._places[at])


class ParkedRows:
    """The last words of each row. A thread has its own 16-byte pieces, each an operand in register order."""

    def __init__(
        self, rows: Sequence[Words], length: int, instruction: MatrixInstruction, start: Pointer, seat: Val, seats: int
    ) -> None:
        """Parks `length` words of each row. Threads that have the same words may share a seat."""
        self._own, self._stride = start + seat * VECTOR_BYTES, seats * VECTOR_BYTES
        self._length, self._height = length, len(instruction.lane_rows)
        self._kept = [row[: -self._length] for row in rows]
        words = {
            self._place(number, at): word
            for number, row in enumerate(rows)
            for at, word in enumerate(row[-self._length :])
        }
        for first in range(0, len(words), _PIECE_WORDS):
            piece = vector([words[first + at] for at in range(_PIECE_WORDS)])
            (self._own + first // _PIECE_WORDS * self._stride).store(piece)

    def _place(self, row: int, word: int) -> int:
        block, within = divmod(row, self._height)
        return (block * self._length + word) * self._height + within

    def read(self) -> list[Words]:
        @cache
        def piece(number: int) -> Words:
            return (self._own + number * self._stride).load_bits(VECTOR_BYTES).elements()

        def whole(row: int, kept: Words) -> Words:
            def word(at: int) -> Val:
                if at < len(kept):
                    return kept[at]
                number, within = divmod(self._place(row, at - len(kept)), _PIECE_WORDS)
                return piece(number)[within]

            return cast(Words, LazyRow(len(kept) + self._length, word))

        return [whole(row, kept) for row, kept in enumerate(self._kept)]
