"""The few operations in which instruction sets differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

from rockgen.core.dtypes import BF16, F8_E5M2, F8_FNUZ, F16, F32, FP8_TYPES, I8, I32, QUANTISED_TYPES, DType
from rockgen.passes.bits import powers
from rockgen.passes.kernel.ir.control import loop
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, absolute, constant, divide_up, maximum, minimum, select, vector
from rockgen.passes.targets import MatrixInstruction, Target

Words = list[Val]  # Packed elements in 32-bit registers, the first element lowest.
_ZERO_BYTE = 4  # In pick_bytes with a zero as the high word.


def from_words(words: Sequence[Val], dtype: DType) -> Val:
    return vector(words).bitcast(dtype)


def to_words(value: Val) -> Words:
    return value.bitcast(I32).elements()


def rounded(values: Val, dtype: DType) -> Val:
    """f32 values as a result stores them. fp8 comes as bytes, and saturates."""
    if dtype not in FP8_TYPES:
        return values.to(dtype)
    return vector([_to_fp8(value, dtype).to(I8) for value in values.elements()])


def _to_fp8(value: Val, dtype: DType) -> Val:
    """To nearest even, with integers, so that every chip writes every format."""
    limits, bits = dtype.limits, value.bitcast(I32)
    dropped, size = 23 - limits.nmant, absolute(value)
    # Added to this, a denormal lands in the last bits of the mantissa.
    anchor = 2.0 ** (limits.minexp + dropped)
    denormal = (size + anchor).bitcast(I32) - ((limits.minexp + dropped + 127) << 23)
    size_bits = minimum(size.bitcast(I32), constant(float(limits.max), F32).bitcast(I32))
    rebiased = size_bits + (size_bits >> dropped & 1) + ((1 << dropped - 1) - 1 - ((limits.minexp + 126) << 23))
    magnitude, sign = select(size < 2.0**limits.minexp, denormal, rebiased >> dropped), bits >> 24 & 0x80
    if dtype == F8_FNUZ:  # The sign alone is NaN.
        return select(value.equals(value), select(magnitude.equals(0), 0, magnitude | sign), 0x80)
    return select(value.equals(value), magnitude | sign, 0x7F)


class Isa(ABC):
    """Made inside a kernel, whose thread number it holds."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.thread = self._thread_id()
        self.lane = self.thread % target.wave_size

    def reread_thread(self, threads: int) -> None:
        """In a loop around a whole tile, so that nothing that follows from the number is hoisted, and then spilled.

        What comes after the loop cannot use the number.
        """
        self.thread = self.pinned(self.thread) % threads
        self.lane = self.thread % self.target.wave_size

    @abstractmethod
    def _thread_id(self) -> Val: ...

    @abstractmethod
    def workgroup_id(self) -> Val: ...

    @abstractmethod
    def barrier(self) -> None:
        """Waits for the workgroup, and orders its LDS accesses."""

    @abstractmethod
    def uniform(self, value: Val) -> Val:
        """An i32 that is the same in all lanes, marked so that it may live in a scalar register."""

    @abstractmethod
    def any(self, condition: Val) -> Val:
        """Whether the condition holds in some lane of the wave."""

    @abstractmethod
    def read_lane(self, word: Val, lane: Val) -> Val: ...

    @abstractmethod
    def atomic_add(self, pointer: Pointer, value: Val) -> None:
        """Of an f32 or an integer, in the device's own global memory. A denormal may count as 0."""

    def swap_lanes(self, word: Val, distance: int) -> tuple[Val, Val]:
        """This lane's word and that of the lane `distance` away under XOR, in either order."""
        return word, self.read_lane(word, self.lane ^ distance)

    def reduce_lanes(self, value: Val, distances: Sequence[int], combine: Callable[[Val, Val], Val]) -> Val:
        for distance in distances:
            value = combine(*(word.bitcast(value.dtype) for word in self.swap_lanes(value.bitcast(I32), distance)))
        return value

    def running_total(self, value: Val) -> Val:
        """The sum of an i32 over this lane and those below it."""
        lanes = self.target.wave_size
        for distance in powers(lanes):
            value += select(self.lane >= distance, self.read_lane(value, (self.lane - distance) & lanes - 1), 0)
        return value

    def stride(self, start: Val, stop: Val, step: Val, body: Callable[[Val], None]) -> None:
        """`for number in range(start, stop, step): body(number)`, for a whole wave."""
        turns = self.uniform(divide_up(maximum(stop - start, 0), step))
        loop(0, turns, None, lambda turn, _: body(start + turn * step))

    def wave_maximum(self, value: Val) -> Val:
        """Of an i32. The result is uniform."""
        return self.uniform(self.reduce_lanes(value, powers(self.target.wave_size), maximum))

    @abstractmethod
    def approximate(self, function: Literal["exp2", "log2", "rcp", "sqrt", "tanh"], value: Val) -> Val:
        """One instruction on an f32. Not every target has tanh."""

    def exp2(self, value: Val) -> Val:
        return self.approximate("exp2", value)

    def log2(self, value: Val) -> Val:
        return self.approximate("log2", value)

    def reciprocal(self, value: Val) -> Val:
        return self.approximate("rcp", value)

    @abstractmethod
    def pick_bytes(self, low: Val, high: Val, picks: Sequence[int]) -> Val:
        """A word of four of the eight bytes in `low` and `high`."""

    @abstractmethod
    def multiply(self, instruction: MatrixInstruction, rows: Sequence[Words], columns: Words, total: Val) -> Val:
        """`total` plus one instruction's product. `rows` has an operand for each row that the lane holds."""

    @abstractmethod
    def read_transposed(self, pointer: Pointer) -> Words:
        """The target's transposed LDS read."""

    def pack(self, elements: Sequence[Val], dtype: DType) -> Words:
        """Rounds f32 values to nearest. An fp8 type must be in `packed_conversions`, and must hold them."""
        per_word = 4 // dtype.size
        groups = [elements[start : start + per_word] for start in range(0, len(elements), per_word)]
        return [self._pack_fp8(group) if per_word == 4 else vector(group).to(dtype).bitcast(I32) for group in groups]

    @abstractmethod
    def _pack_fp8(self, elements: Sequence[Val]) -> Val:
        """Four f32 values as a word of the chip's own e4m3."""

    def pack_probabilities(self, elements: Sequence[Val], dtype: DType, may_truncate: bool) -> Words:
        """Like pack, with any shortcut that rounds ties either way. Values that may be truncated are not negative."""
        return self.pack(elements, dtype)

    def sums_packed(self, dtype: DType) -> bool:
        """Whether add_packed exists and costs no more than adding in f32."""
        return False

    def add_packed(self, total: Val, word: Val, dtype: DType) -> Val:
        raise NotImplementedError

    def bytes_of(self, word: Val) -> list[Val]:
        return word.bitcast(I8).elements()

    def byte_to_f32(self, value: Val) -> Val:
        """Of an i32 in the range of an i8."""
        return value.to(F32)

    def convert(self, words: Words, source: DType, dtype: DType) -> Words:
        if source == dtype:
            return words
        if source in QUANTISED_TYPES:
            pairs = (pair for word in words for pair in self._widen_bytes(word, source))
            return [word for pair in pairs for word in self._pack_exactly(pair, dtype)]
        elements = [element.to(F32) for word in words for element in word.bitcast(source).elements()]
        return self.pack(elements, dtype)

    def convert_scaled(self, words: Words, source: DType, dtype: DType, factors: Sequence[Val]) -> Words:
        """Like convert from 8 bits, with an f32 factor for each element."""
        elements = (
            element for word in words for pair in self._widen_bytes(word, source) for element in pair.elements()
        )
        return self.pack([element.to(F32) * factor for element, factor in zip(elements, factors, strict=True)], dtype)

    def _widen_bytes(self, word: Val, source: DType) -> list[Val]:
        """The word's four values as two vectors of f16 or f32: exact, NaN and subnormals included."""
        if source == self.target.native_fp8:
            return self._widen_native_fp8(word)
        if source == I8:  # Under the exponent of 1024, an f16's last byte counts ones.
            unsigned, exponent = word ^ 0x80808080, constant(0x64)
            return [
                self.pick_bytes(unsigned, exponent, (at, 4, at + 1, 4)).bitcast(F16) - (1024 + 128) for at in (0, 2)
            ]
        # Moved into an f16's fields, the bits are the value times a power of two. Only NaN needs more.
        pairs = []
        for first in (0, 2):
            top = self.pick_bytes(word, constant(0), (_ZERO_BYTE, first, _ZERO_BYTE, first + 1))
            if source == F8_E5M2:  # It is the top half of an f16.
                pairs.append(top.bitcast(F16))
                continue
            magnitude = top >> 1 & 0x3F803F80
            if source == F8_FNUZ:  # NaN is the sign alone: only a magnitude of zero does not carry.
                is_nan = top >> 1 & ~(magnitude + 0x3F803F80) & 0x40004000
                nan_bits, factor = is_nan | is_nan - (is_nan >> 7), 2.0**7
            else:  # NaN is all ones, which alone carries into the exponent's top bit.
                nan_bits, factor = magnitude + 0x00800080 & 0x40004000, 2.0**8
            pairs.append((top & 0x80008000 | magnitude | nan_bits).bitcast(F16) * factor)
        return pairs

    @abstractmethod
    def _widen_native_fp8(self, word: Val) -> list[Val]: ...

    def _pack_exactly(self, pair: Val, dtype: DType) -> Words:
        """For two values that the type holds, so that nothing needs rounding."""
        if pair.dtype == dtype:
            return pair.bitcast(I32).elements()
        low, high = (element.to(F32) for element in pair.elements())
        if dtype == BF16:
            return [self.pick_bytes(low.bitcast(I32), high.bitcast(I32), (2, 3, 6, 7))]
        return self.pack([low, high], dtype)

    def transpose(self, words: Sequence[Val], dtype: DType) -> Words:
        """Transposes the square of elements in one word from each of as many rows."""
        if dtype.size == 4:
            return list(words)
        halves = ((0, 1, 4, 5), (2, 3, 6, 7))
        if dtype.size == 2:
            return [self.pick_bytes(words[0], words[1], picks) for picks in halves]
        interleavings = ((0, 4, 1, 5), (2, 6, 3, 7))
        pairs = [[self.pick_bytes(words[row], words[row + 1], picks) for row in (0, 2)] for picks in interleavings]
        return [self.pick_bytes(low, high, picks) for low, high in pairs for picks in halves]

    def fence_schedule(self) -> None:  # noqa: B027
        """Keeps the instruction scheduler from moving anything across this point."""

    def fence_products(self) -> None:  # noqa: B027
        """Like fence_schedule, but plain arithmetic may cross."""

    def set_priority(self, level: int) -> None:  # noqa: B027
        """Among the waves of a SIMD. The highest level issues first."""

    def leave_matrix_unit_to_products(self) -> None:  # noqa: B027
        """The kernel is to have no vector instruction that waits for the matrix unit, though it then has more."""

    def pinned(self, value: Val) -> Val:
        """The same value, which must have been computed by this point."""
        return value

    def opaque(self, value: Val) -> Val:
        """The same value, which the optimizer must compute once instead of folding its parts into each use."""
        return value

    def wait_for_reads(self, values: Sequence[Val]) -> None:  # noqa: B027
        """For reads of LDS that are first used after a barrier, and whose bytes a copy then overwrites."""

    def factor_pair(self, factor: Val) -> tuple[Val, Val]:
        """Two copies of an f32, to be used in turn, where that lets multiplications issue in pairs."""
        return factor, factor

    def load_in_range(self, base: Pointer, size: Val, offsets: Sequence[Val], width: int) -> list[Val]:
        """Loads `width` bytes at each offset, and zeros where that is not below `size`. Needs buffer loads."""
        raise NotImplementedError

    def copy_in_range(self, base: Pointer, size: Val, offsets: Sequence[Val], destinations: Sequence[Pointer]) -> None:
        """Like load_in_range for 16 bytes, but straight to LDS, from each destination on. See DirectCopy.BY_WAVE."""
        raise NotImplementedError

    def copy_to_shared(self, destination: Pointer, source: Pointer, wanted: Val, policy: Val | None = None) -> None:
        """Starts a 16-byte copy, or a fill with zeros where it is not wanted. Needs DirectCopy.BY_LANE.

        With an `eviction_policy`, the destination must come from `in_lanes`.
        """
        raise NotImplementedError

    def eviction_policy(self, evicts_first: Val) -> Val:
        """What tells L2 whether to drop a copy's lines before any others. Needs `eviction_hints`."""
        raise NotImplementedError

    def in_lanes(self, shared: Pointer) -> Pointer:
        """The same address, with no part of it in a register that the lanes share."""
        raise NotImplementedError

    def close_copy_group(self) -> None:
        raise NotImplementedError

    def wait_for_copies(self, groups_left: int) -> None:
        raise NotImplementedError

    def let_next_kernel_start(self) -> None:  # noqa: B027
        """Lets a kernel that calls wait_for_previous_kernel be launched while this one runs."""

    def wait_for_previous_kernel(self) -> None:  # noqa: B027
        """Where launches can overlap, waits until the previous kernel's results are in memory."""
