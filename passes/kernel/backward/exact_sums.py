"""Sums of f32 numbers that have the same bits in whatever order their terms arrive.

Each sum is a fixed-point number over the range of f32, in digits of 32 bits. A digit lies in an i64, so that it takes
2^31 terms with no carry. A term is added to two neighbouring digits, and integers add up alike in any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.dtypes import F32, F64, I32, I64
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Tensor
from rockgen.passes.kernel.ir.values import Val, constant, fma, select
from rockgen.passes.kernel.isa.frame import Frame

DIGITS, THREADS = 8, 256
_DIGIT_BITS, _LAST_PLACE = 32, -128
_LEAST_EXPONENT = _LAST_PLACE + 127 + 23  # As an f32 stores it. A term below 2^-105 counts as 0.


def add_exactly(frame: Frame, result: Tensor, sums: Tensor, indices: Sequence[Val], term: Val) -> None:
    """`sums` has the digits of each position in the result's buffer. Infinities and NaN go straight to the result."""
    bits, isa = term.bitcast(I32), frame.isa
    exponent = bits >> 23 & 0xFF
    with when(exponent.equals(0xFF)):
        isa.atomic_add(result.at(*indices), term)
    with when((exponent >= _LEAST_EXPONENT) & (exponent < 0xFF)):
        shift = exponent - _LEAST_EXPONENT
        size = (bits & 0x7FFFFF | 0x800000).to(I64) << (shift % _DIGIT_BITS).to(I64)
        offset = sum((result.byte_offset(axis, index) for axis, index in enumerate(indices)), constant(0, I64))
        digit = sums.at(0, shift // _DIGIT_BITS) + offset * (DIGITS * I64.size // F32.size)
        for at, part in enumerate((size & 2**_DIGIT_BITS - 1, size >> _DIGIT_BITS)):
            with when(part > 0):
                isa.atomic_add(digit + at * I64.size, select(bits < 0, -part, part))


@dataclass(frozen=True)
class RoundSums:
    """The kernel that adds each sum to its element of the result."""

    result: View
    sums: View  # [positions,DIGITS]

    @property
    def workgroups(self) -> Extent:
        return ceil_div(self.sums.shape[0], THREADS)

    def emit(self, frame: Frame) -> None:
        position = frame.isa.workgroup_id().to(I64) * THREADS + frame.isa.thread.to(I64)
        with when(position < constant(self.sums.shape[0], I64)):
            digits, total = frame.tensor(self.sums).at() + position * (DIGITS * I64.size), constant(0, F64)
            for at in range(DIGITS):
                digit = (digits + at * I64.size).load(I64)
                total = fma(digit.to(F64), 2.0 ** (at * _DIGIT_BITS + _LAST_PLACE), total)
            element = frame.tensor(self.result).at() + position * F32.size
            result = element.load(F32) + total.to(F32)
            element.store(select(result.equals(result), result, math.nan))
