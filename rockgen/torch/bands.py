"""Reads a mask function, (batch, head, row, key) -> kept, by calling it on symbolic indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Band:
    """A row sees `ahead` keys after its own and `behind` keys before it. None is all of them.

    Each of `groups` cuts the positions into runs, such as packed sequences, and a row sees only the keys of its own.
    """

    device = None

    def __init__(self, ahead: int | None = None, behind: int | None = None, groups: tuple[Any, ...] = ()) -> None:
        self.ahead, self.behind, self.groups = ahead, behind, groups

    def __and__(self, other: Any) -> Band:
        if not isinstance(other, Band):
            raise TypeError("not a band")
        return Band(_least(self.ahead, other.ahead), _least(self.behind, other.behind), self.groups + other.groups)

    def __or__(self, other: Any) -> Band:
        if not isinstance(other, Band) or self.groups or other.groups:
            raise TypeError("not a band")
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        shared = self & other
        if shared.ahead is not None and shared.behind is not None and shared.ahead + shared.behind < -1:
            raise TypeError("two bands with a gap between them")
        return Band(_most(self.ahead, other.ahead), _most(self.behind, other.behind))

    @property
    def is_empty(self) -> bool:
        return self.ahead is not None and self.behind is not None and self.ahead + self.behind < 0

    def __bool__(self) -> bool:
        raise TypeError("a band is no single truth value")

    def to(self, _device: Any) -> Band:
        return self


def band_of(function: Callable[..., Any]) -> Band | None:
    """None unless it keeps all keys, or those from some distance before each row up to some distance after it."""
    try:
        band = function(_Index(0, 0, known=False), _Index(0, 0, known=False), _Index(1, 0), _Index(0, 1))
    except Exception:  # A function that does more than compare row and key fails on these in its own way.
        return None
    if not isinstance(band, Band):
        return None
    return band if band.behind is None or band.ahead is not None else None


def grouping(function: Callable[..., Any], group: Any) -> Callable[..., Any]:
    """The same mask function, which `band_of` reads as `group`, although it looks its indices up in a tensor."""

    def mask(batch: Any, head: Any, row: Any, key: Any) -> Any:
        if not isinstance(row, _Index):
            return function(batch, head, row, key)
        if (row.rows, row.keys, row.constant, key.rows, key.keys, key.constant) != (1, 0, 0, 0, 1, 0):
            raise TypeError("not the row and the key")
        return Band(groups=(group,))

    return mask


def _least(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _most(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else max(first, second)


class _Index:
    """rows * row + keys * key + constant."""

    def __init__(self, rows: int, keys: int, constant: int = 0, known: bool = True) -> None:
        self.rows, self.keys, self.constant, self.known = rows, keys, constant, known

    def _plus(self, other: Any, sign: int) -> _Index:
        other = _Index(0, 0, other) if isinstance(other, int) else other
        if not isinstance(other, _Index) or not self.known or not other.known:
            raise TypeError("not a sum of row and key")
        return _Index(
            self.rows + sign * other.rows, self.keys + sign * other.keys, self.constant + sign * other.constant
        )

    def __add__(self, other: Any) -> _Index:
        return self._plus(other, 1)

    def __sub__(self, other: Any) -> _Index:
        return self._plus(other, -1)

    def __neg__(self) -> _Index:
        return _Index(0, 0)._plus(self, -1)

    def __ge__(self, other: Any) -> Band:
        gap = self._plus(other, -1)
        if (gap.rows, gap.keys) == (1, -1):
            return Band(ahead=gap.constant)
        if (gap.rows, gap.keys) == (-1, 1):
            return Band(behind=gap.constant)
        if min(gap.rows, gap.keys, gap.constant) >= 0:
            return Band()
        raise TypeError("not a distance between row and key")

    def __le__(self, other: Any) -> Band:
        return _Index(0, 0)._plus(other, 1).__ge__(self)

    def __gt__(self, other: Any) -> Band:
        return self._plus(1, -1).__ge__(other)

    def __lt__(self, other: Any) -> Band:
        return self._plus(1, 1).__le__(other)

    def __eq__(self, other: Any) -> bool:
        raise TypeError("not an inequality")

    def __abs__(self) -> _Magnitude:
        return _Magnitude(self)

    def new_ones(self, *_: Any, **__: Any) -> Band:
        return Band()


class _Magnitude:
    def __init__(self, index: _Index) -> None:
        self.index = index

    def __le__(self, limit: int) -> Band:
        return self.index.__le__(limit) & self.index.__ge__(-limit)

    def __lt__(self, limit: int) -> Band:
        return self.__le__(limit - 1)
