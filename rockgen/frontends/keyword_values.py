"""Reads a call's keywords, and checks those that are plain values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import F64, FLOAT_TYPES, FP8_TYPES, DType
from rockgen.errors import RockgenError, require

Read = Callable[[str, Any, Sequence[DType], bool], Array]
"""Takes a keyword, its value, the types that it may have, and whether it may be a list."""

WIDE_FLOATS = (*FLOAT_TYPES, F64)
ANY_FLOATS = (*FLOAT_TYPES, *FP8_TYPES)
_FLOAT32_MAX = 2.0**128 - 2.0**104


class Keywords:
    def __init__(self, keywords: Mapping[str, Any], read: Read) -> None:
        self.get, self.read = keywords.get, read

    def array(self, name: str, dtypes: Sequence[DType], takes_list: bool = True) -> Array | None:
        return None if (value := self.get(name)) is None else self.read(name, value, dtypes, takes_list)


def require_writable(array: Array) -> None:
    if array.overlaps_itself() or not getattr(getattr(array.source, "flags", None), "writeable", True):
        raise RockgenError(f"{array.name} must be writable, and its elements must not share memory")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_integer(name: str, value: Any, least: int, most: float = math.inf) -> int | None:
    if value is not None and not (is_integer(value) and least <= value <= most):
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise RockgenError(f"{name} must be an integer {wanted}, got {value!r}")
    return None if value is None else int(value)


def checked_number(name: str, value: Any) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) <= _FLOAT32_MAX:
            return float(value)
    raise RockgenError(f"{name} must be a finite number in the range of float32, got {value!r}")


def checked_boolean(name: str, value: Any, wanted: str = "True or False") -> bool:
    # NumPy's boolean has Python's name.
    require(type(value).__name__ == "bool", f"{name} must be {wanted}, got {value!r}")
    return bool(value)


def checked_softcap(value: Any) -> float | None:
    cap = None if value is None else checked_number("softcap", value)
    require(cap is None or cap > 1 / _FLOAT32_MAX, f"softcap must be positive, or None for no cap, got {cap}")
    return cap
