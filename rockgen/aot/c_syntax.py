"""Pieces of text that are valid in both C99 and C++11."""

from __future__ import annotations

import re
import struct
import textwrap
from collections.abc import Collection, Iterable, Sequence

SCALAR_TYPES = {"i32": "int32_t", "i64": "int64_t", "f32": "float"}
_WORDS_PER_LINE = 5
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue decltype default delete do double dynamic_cast else enum errno explicit
    export extern false float for friend goto if inline int linux long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unix unsigned using virtual void volatile while xor xor_eq
"""


def are_identifiers(names: Sequence[str], taken: Collection[str] = ()) -> bool:
    """A saved program may name things anything. These are distinct, and look like no macro or type."""
    is_plain = all(re.fullmatch("[a-z][a-zA-Z0-9_]*(?<!_t)", name) for name in names)
    return is_plain and len(set(names) - {*taken, *_KEYWORDS.split()}) == len(names)


def array(name: str, data: bytes) -> str:
    """Words compile faster than bytes and are aligned. The padding ends PTX with a zero."""
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))]
    lines = (",".join(words[start : start + _WORDS_PER_LINE]) for start in range(0, len(words), _WORDS_PER_LINE))
    return f"static const uint64_t {name}[] = {{\n" + ",\n".join(lines) + "};"


def string(text: str) -> str:
    plain = (chr(byte) if chr(byte) in "_ " or bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def block(opening: str, statements: Iterable[str]) -> str:
    return f"{opening} {{\n".lstrip() + textwrap.indent("\n".join(statements), "  ") + "\n}"
