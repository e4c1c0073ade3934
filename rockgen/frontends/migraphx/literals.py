"""The elements of a `dense<...>` attribute."""

from __future__ import annotations

import re
from math import prod

import numpy as np

from rockgen.core.dtypes import I1, DType
from rockgen.errors import RockgenError, require
from rockgen.frontends.migraphx.shaped_types import read_type
from rockgen.frontends.migraphx.syntax import Dense

_BYTES = re.compile(r'"0x((?:[0-9a-fA-F]{2})++)"')
_NUMBER = re.compile(r"(0x[0-9a-fA-F]{1,16})|(-?[0-9]{1,20})|-?[0-9]++\.[0-9]*+(?:[eE][-+]?[0-9]++)?")
_TRUTHS = {"true": "1", "false": "0"}


def elements_of(dense: Dense) -> np.ndarray:
    """In the attribute's shape, or of rank 0 where one element stands for all."""
    kind, _, text = dense.elements[:-1].partition("<")
    require(kind == "dense", f"its elements are a {kind[:40]}; print the graph with its constants in place")
    type_, text = read_type(dense.type), text.strip()
    if found := _BYTES.fullmatch(text):
        data = bytes.fromhex(found[1])
        require(type_.dtype != I1 and len(data) % type_.dtype.size == 0, f"its bytes are no list of {type_.dtype}")
        flat = np.frombuffer(data, type_.dtype.numpy)
    else:
        words = text.replace("[", " ").replace("]", " ").split(",")
        bits = [_bits(word.strip(), type_.dtype) for word in words]
        flat = np.array(bits, f"u{type_.dtype.size}").view(type_.dtype.numpy)
        require(text == words[0] or _brackets(text) == _nesting(type_.shape, flat.size), f"it is no {dense.type[:80]}")
    require(flat.size in (1, prod(type_.shape)), f"it has {flat.size} elements, but its type has {prod(type_.shape)}")
    return flat.reshape(type_.shape if flat.size > 1 else ())


def _brackets(text: str) -> str:
    return re.sub(r"[^][,]++", "", text)


def _nesting(shape: tuple[int, ...], count: int) -> str | None:
    """The brackets and commas of a list of this shape, if it has `count` elements."""
    if count != prod(shape):
        return None
    text = ""
    for extent in reversed(shape):
        text = f"[{','.join([text] * extent)}]"
    return text


def _bits(word: str, dtype: DType) -> int:
    """A hexadecimal number is a float's bits, as in 0xFC00 for -inf."""
    word = _TRUTHS.get(word, word)
    if (found := _NUMBER.fullmatch(word)) is None or not (found[1] or found[2] or dtype.is_float):
        raise RockgenError(f"{word[:40]!r} is no {dtype}")
    if dtype.is_float and not found[1]:
        with np.errstate(over="ignore"):
            return int(np.array(float(word)).astype(dtype.numpy).view(f"u{dtype.size}"))
    number, lowest = int(word, 16 if found[1] else 10), 0 if dtype.is_unsigned else -(2 ** (dtype.bits - 1))
    require(lowest <= number < 2**dtype.bits, f"{word} does not fit in {dtype}")
    return number % 2**dtype.bits
