"""Sums of f32 numbers that have the same bits in whatever order their terms arrive.

Each sum is a fixed-point number over the range of f32, in digits of 32 bits. A digit lies in an i64, so that it takes
2^31 terms with no carry. A term is added to two neighbouring digits, and integers add up alike in any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from rockgen.core.dtypes import F32, F64, I32, I64
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Tensor
from rockgen.passes.kernel.ir.values import Val, absolute, constant, emit, fma, maximum, minimum, select
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.frame import Frame

DIGITS, THREADS = 8, 256
_DIGIT_BITS, _LAST_PLACE = 32, -126
_LEAST_EXPONENT = _LAST_PLACE + 127 + 23  # As an f32 stores it. A smaller term loses its last bits.


def add_exactly(isa: Isa, result: Tensor, sums: Tensor, terms: Sequence[tuple[Sequence[Val], Val]]) -> None:
    """Each term comes with its indices in the result. `sums` has the digits of each position in the result's buffer.

    Infinities and NaN go straight to the result.
    """
    for indices, term in terms:
        bits = term.bitcast(I32)
        shift = (bits >> 23 & 0xFF) - _LEAST_EXPONENT
        mantissa, shift = (bits & 0x7FFFFF | 0x800000) >> maximum(-shift, 0), maximum(shift, 0)
        mantissa = select(bits < 0, -mantissa, mantissa)
        digit = minimum(shift // _DIGIT_BITS, DIGITS - 2)
        whole = mantissa.to(I64) << (shift - digit * _DIGIT_BITS).to(I64)
        low, high = whole & 2**_DIGIT_BITS - 1, emit("arith.shrsi", I64, whole, constant(_DIGIT_BITS, I64))
        offset = sum((result.byte_offset(axis, index) for axis, index in enumerate(indices)), constant(0, I64))
        pointer = sums.at(0, digit) + offset * (DIGITS * I64.size // F32.size)
        isa.atomic_add(pointer, low)
        isa.atomic_add(pointer + I64.size, high)
    with when(reduce(or_, (~(absolute(term) < math.inf) for _, term in terms))):
        for indices, term in terms:
            isa.atomic_add(result.at(*indices), select(absolute(term) < math.inf, 0.0, term))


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
