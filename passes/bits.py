"""Powers of two, and index maps that are linear in the bits of a thread's number."""

from __future__ import annotations

from collections.abc import Iterable

# What each bit of a thread's number contributes to an index. The contributions of the set bits are XORed.
LaneMap = tuple[int, ...]


def apply(lanes: LaneMap, thread: int) -> int:
    index = 0
    for bit, image in enumerate(lanes):
        if thread >> bit & 1:
            index ^= image
    return index


def powers(count: int, first: int = 1) -> LaneMap:
    """The bits of a number below `count`, a power of two, each scaled by `first`."""
    return tuple(first << bit for bit in range(log2(count)))


def rank(vectors: Iterable[int]) -> int:
    """How many of the bit vectors are independent under XOR."""
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        if vector:
            basis.append(vector)
    return len(basis)


def log2(power: int) -> int:
    return power.bit_length() - 1


def power_at_least(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def is_power(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0
