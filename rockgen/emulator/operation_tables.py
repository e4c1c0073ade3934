"""Tables of pure operations: result types, source types and a function of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockgen.emulator.machine import Machine, Reader, Step, Writer
from rockgen.emulator.numerics import F64, I32, I64, U8, U32, U64, Array

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    results: tuple[str, ...]
    sources: tuple[str, ...]
    function: Function
    accumulates: bool = False  # its last source is its destination, and is not written out


class Table(dict[str, Operation]):
    def define(self, signature: str, accumulates: bool = False, /, **functions: Function) -> None:
        """`signature` is "results <- sources", such as "u32 mask <- u32 u32"."""
        results, sources = (tuple(side.split()) for side in signature.split("<-"))
        self.update({name: Operation(results, sources, function, accumulates) for name, function in functions.items()})


def bind(function: Function, sources: Sequence[Reader], results: Sequence[Writer]) -> Step:
    if len(results) == 1:
        (write,) = results
        if len(sources) == 1:
            (a,) = sources
            return lambda m: write(m, function(a(m)))
        if len(sources) == 2:
            a, b = sources
            return lambda m: write(m, function(a(m), b(m)))
        return lambda m: write(m, function(*[read(m) for read in sources]))

    def step(m: Machine) -> None:
        for write, value in zip(results, function(*[read(m) for read in sources]), strict=True):
            write(m, value)

    return step


_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)


def reverse_bits(a: Array) -> Array:
    return _REVERSED_BYTES[a.byteswap().view(U8)].view(a.dtype)


def leading_zeros(a: Array) -> Array:
    """-1 for zero."""
    if a.dtype == U64:
        high, low = (a >> 32).astype(U32), a.astype(U32)
        return np.where(high != 0, leading_zeros(high), np.where(low != 0, leading_zeros(low) + 32, -1))
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(F64))[1])


def leading_signs(a: Array) -> Array:
    return leading_zeros((a ^ (a >> 31)).view(U32))


def trailing_zeros(a: Array) -> Array:
    """-1 for zero."""
    return np.where(a == 0, -1, np.bitwise_count(~a & (a - 1)).astype(I32))


def multiply_high(a: Array, b: Array) -> Array:
    return np.multiply(a, b, dtype=U64 if a.dtype == U32 else I64) >> 32


def extract(a: Array, offset: Array, width: Array) -> Array:
    """A bit field, sign-extended where `a` is signed."""
    size = 8 * a.itemsize
    spare = (size - np.minimum(width, size)).astype(a.dtype)
    return ((a >> offset.astype(a.dtype)) << spare >> spare) * (width != 0)


def add_with_carry(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    total = a.astype(I64) + b + carry
    return total, total > 0xFFFFFFFF


def subtract_with_borrow(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    total = a.astype(I64) - b - borrow
    return total, total < 0


INTEGER_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lg": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
FLOAT_COMPARISONS: dict[str, Function] = INTEGER_COMPARISONS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    "neq": np.not_equal,
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
}
del FLOAT_COMPARISONS["ne"]
