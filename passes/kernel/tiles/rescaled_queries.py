"""A bf16 Q as f16, for the product with keys of 8 bits. Hopper widens those to f16 in a quarter of the instructions.

A power of two moves each row to the top of f16's range. Every element down to 2^-32 of the row's largest stays exact,
and a smaller one is off by at most 2^-40 of the largest, which is far below what the sums in f32 lose.
"""

from __future__ import annotations

from functools import reduce

from rockgen.core.dtypes import F16, F32, I32
from rockgen.passes.kernel.ir.values import Val, maximum, select
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.nvptx import ptx

_BIAS, _TOP_EXPONENT = 127, 15
_ROW_MATES = (1, 2)


def rescaled_to_f16(isa: Isa, operand: Words) -> tuple[Words, list[Val]]:
    """A row operand, whose words take turns between the lane's two rows. Also what each row's scores then lack."""
    exponents = [_excess(isa, operand[row::2]) for row in range(2)]
    scales = [(_BIAS - exponent) * (0x10001 << 7) for exponent in exponents]
    scaled = [_pairwise("mul.rn", word, scales[number % 2]) for number, word in enumerate(operand)]
    halves = [half.bitcast(F32) for word in scaled for half in (word << 16, word & 0xFFFF0000)]
    return isa.pack(halves, F16), [(_BIAS + exponent << 23).bitcast(F32) for exponent in exponents]


def _excess(isa: Isa, row: Words) -> Val:
    """In powers of two. It is 0 for a row of zeros, whose factor the softmax can then take like the others'."""
    largest = isa.reduce_lanes(reduce(_larger, row), _ROW_MATES, _larger)
    magnitude = _larger(largest, largest >> 16) & 0x7FFF
    return select(magnitude.equals(0), 0, maximum((magnitude >> 7) - (_BIAS + _TOP_EXPONENT), 1 - _BIAS))


def _larger(left: Val, right: Val) -> Val:
    """In magnitude, with any sign. It passes over a NaN."""
    return _pairwise("max.xorsign.abs", left, right)


def _pairwise(operation: str, left: Val, right: Val) -> Val:
    return ptx(f"{operation}.bf16x2 $0, $1, $2;", left, right, results=[I32], pure=True)[0]
