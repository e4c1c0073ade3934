"""Widens e4m3, exactly, NaN and subnormals included. A chip's own instruction knows only its own format."""

from __future__ import annotations

from rockgen.core.dtypes import BF16, F8_FNUZ, F16, F32, FP8_TYPES, I1, I16, I32, DType
from rockgen.passes.kernel.ir.values import Val, call, constant, emit
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.nvptx import ptx

_ZERO_BYTE = 4  # In pick_bytes with a zero as the high word.


def convert(isa: Isa, words: Words, source: DType, dtype: DType) -> Words:
    """Like Isa.convert, but the source may be fp8."""
    if source == dtype or source not in FP8_TYPES:
        return isa.convert(words, source, dtype)
    pairs = (pair for word in words for pair in _pairs(isa, word, source))
    return [word for pair in pairs for word in _words(isa, pair, dtype)]


def _pairs(isa: Isa, word: Val, source: DType) -> list[Val]:
    """The word's four values, as two vectors of f16 or f32."""
    if source != isa.target.native_fp8:
        return _pairs_by_bits(isa, word, source)
    if isa.target.vendor == "amd":
        return [call("amdgcn.cvt.pk.f32.fp8", F32, word, constant(high, I1), length=2) for high in (False, True)]
    halves = word.to(I16), (word >> 16).to(I16)
    return [ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", half, results=[I32], pure=True)[0].bitcast(F16) for half in halves]


def _pairs_by_bits(isa: Isa, word: Val, source: DType) -> list[Val]:
    """Moved into an f16's fields, the bits are the value times a power of two. Only NaN needs more."""
    pairs = []
    for first in (0, 2):
        top = isa.pick_bytes(word, constant(0), (_ZERO_BYTE, first, _ZERO_BYTE, first + 1))
        magnitude = top >> 1 & 0x3F803F80
        if source == F8_FNUZ:  # NaN is the sign alone: only a magnitude of zero does not carry.
            is_nan = top >> 1 & ~(magnitude + 0x3F803F80) & 0x40004000
            nan_bits, factor = is_nan | is_nan - (is_nan >> 7), 2.0**7
        else:  # NaN is all ones, which alone carries into the exponent's top bit.
            nan_bits, factor = magnitude + 0x00800080 & 0x40004000, 2.0**8
        pairs.append((top & 0x80008000 | magnitude | nan_bits).bitcast(F16) * factor)
    return pairs


def _words(isa: Isa, pair: Val, dtype: DType) -> Words:
    """Every value fits every wider type, so nothing needs rounding."""
    if pair.dtype == dtype:
        return pair.bitcast(I32).elements()
    low, high = (element.to(F32) for element in pair.elements())
    if dtype == BF16:
        return [isa.pick_bytes(low.bitcast(I32), high.bitcast(I32), (2, 3, 6, 7))]
    if dtype == F16:
        return [emit("rocdl.cvt.pkrtz", F16, low, high, length=2).bitcast(I32)]
    return [low.bitcast(I32), high.bitcast(I32)]
