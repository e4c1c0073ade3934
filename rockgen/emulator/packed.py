"""Vector instructions on several values per lane: packed math, mixed precision, dot products and fp8."""

import re
from dataclasses import replace

import numpy as np

from rockgen.emulator import numerics
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.machine import Machine, Reader, Step
from rockgen.emulator.numerics import F32, F64, I64, U32, Array, fma
from rockgen.emulator.operands import Decoder, Operand, then, to_bits
from rockgen.emulator.operation_tables import bind
from rockgen.emulator.vector import clamped, sdwa_field
from rockgen.emulator.vector_operations import VECTOR

_MIXED = re.compile(r"v_fma_mix(?:_f32(?:_(bf16))?|(lo|hi)_(f16|bf16))")
_DOT = re.compile(r"v_dot([24])(c|acc)?_(f32|f16|bf16|i32|u32)_(f16|bf16|i16|u16|i8|u8|iu8)")
_WIDEN_8 = re.compile(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8)")
_NARROW_8 = re.compile(r"v_cvt_(scalef32_)?pk_(fp8|bf8)_(f32|f16|bf16)")


def build_packed(d: Decoder) -> Step | None:
    if d.name.startswith("v_pk_"):
        return _build_pair(d)
    builders = ((_MIXED, _build_mixed), (_DOT, _build_dot), (_WIDEN_8, _build_widen), (_NARROW_8, _build_narrow))
    for pattern, build in builders:
        if found := pattern.fullmatch(d.name):
            return build(d, *found.groups(""))
    return None


def _element(d: Decoder, operand: Operand, kind: str, high: int, negate: int = 0) -> Reader:
    """One of the two values of a packed operand. A constant is the lower one of 32-bit pairs."""
    operand = replace(operand, negate=operand.negate != bool(negate))
    if kind.endswith("16"):
        return d.source(operand, kind, high)
    high *= operand.file == "v" or d.target.family != "gfx125"  # There, 32 bits of a scalar serve as both.
    if operand.file == "constant":
        return d.source(replace(operand, value=0) if high else operand, kind)
    if operand.count != 2:
        raise EmulatorError("expected a pair of registers")
    return d.source(replace(operand, index=operand.index + high, count=1), kind)


def _build_pair(d: Decoder) -> Step | None:
    is_move = d.name == "v_pk_mov_b32"
    operation = VECTOR.get(d.name.replace("_pk", "", 1))
    if operation is None or len({*operation.results, *operation.sources}) != 1 or operation.sources[0][1:] == "64":
        return None
    kind, count = operation.results[0], 2 if is_move else len(operation.sources)
    result, *inputs = d.expect(1 + count - operation.accumulates)
    inputs += [result] * operation.accumulates
    halves = []
    for choice, default, sign in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        choices = zip(inputs, d.integers(choice, count, default), d.integers(sign, count), strict=True)
        halves.append([_element(d, operand, kind, high, negate) for operand, high, negate in choices])
    low, high = (halves[0][:1], halves[0][1:]) if is_move else halves
    function = clamped(operation.function, kind) if d.flag("clamp") else operation.function
    if kind.endswith("16"):
        write = d.destination(result, "u32")

        def half(m: Machine, sources: list[Reader]) -> Array:
            values = function(*[read(m) for read in sources])
            return to_bits(m.saturate(values, numerics.LARGEST_F16) if kind == "f16" else values, kind)

        return lambda m: write(m, half(m, low) | (half(m, high) << 16))
    first = d.register(result, 2, "v", write=True)
    write_low, write_high = (d.destination(Operand("v", first + word), kind) for word in (0, 1))

    def step(m: Machine) -> None:
        upper = function(*[read(m) for read in high])
        upper = upper.copy() if is_move else upper
        write_low(m, function(*[read(m) for read in low]))
        write_high(m, upper)

    return step


def _build_mixed(d: Decoder, widened: str, half: str, narrowed: str) -> Step:
    short = widened or narrowed or "f16"
    result, *inputs = d.expect(4)
    choices = zip(inputs, d.integers("op_sel_hi", 3), d.integers("op_sel", 3), strict=True)
    sources = [d.source(x, short, high) if narrow else d.source(x, "f32") for x, narrow, high in choices]
    write = d.destination(result, narrowed or "f32", int(half == "hi"))

    def function(a: Array, b: Array, c: Array) -> Array:
        return fma(a, b, c).astype(F32)

    return bind(clamped(function, "f32") if d.flag("clamp") else function, sources, [write])


def _byte(d: Decoder, operand: Operand, place: int, signed: bool) -> Reader:
    return then(d.bits(operand), lambda bits: (bits >> (8 * place)).astype(np.int8 if signed else np.uint8))


def _build_dot(d: Decoder, length: str, accumulates: str, total: str, element: str) -> Step:
    result, a, b, *rest = d.expect(3 if accumulates else 4)
    signs = d.integers("neg_lo", 3), d.integers("neg_hi", 3)
    if element.endswith("8"):
        signed = signs[0] if element == "iu8" else [element == "i8"] * 2
        terms = [_byte(d, x, n, bool(signed[side])) for n in range(4) for side, x in enumerate((a, b))]
    else:
        choices = d.integers("op_sel", 3), d.integers("op_sel_hi", 3, 1)
        terms = [
            _element(d, x, element, choices[n][side], signs[n][side]) for n in (0, 1) for side, x in enumerate((a, b))
        ]
    if len(terms) != 2 * int(length):
        raise EmulatorError("unknown instruction")
    addend = rest[0] if rest else result
    wide = F64 if "f" in total else I64

    def function(start: Array, *factors: Array) -> Array:
        products = (np.multiply(x, y, dtype=wide) for x, y in zip(factors[::2], factors[1::2], strict=True))
        return sum(products, start)

    start = d.source(replace(addend, negate=addend.negate != bool(signs[0][2])), total)
    dot = clamped(function, total) if d.flag("clamp") else function
    return bind(dot, [start, *terms], [d.destination(result, total)])


def _format_8(d: Decoder, name: str) -> str:
    return f"{name}_fnuz" if d.target.fp8_is_fnuz else name


def _scale(d: Decoder, operands: list[Operand]) -> Reader:
    """Only the exponent of a conversion's scale counts."""
    read = d.source(operands[0] if operands else Operand("constant", value=1.0), "f32")
    return then(read, lambda scale: (scale.view(U32) & 0x7F800000).view(F32))


def _build_widen(d: Decoder, scaled: str, pair: str, kind: str, name: str) -> Step:
    result, source, *scale = d.expect(3 if scaled else 2)
    choice = d.integers("op_sel", 4)
    first = sdwa_field(d, "src0_sel")[0] + 8 * d.integer("byte_sel")
    first += 16 * (choice[0] or source.half or 0) if pair else 8 * (choice[0] + 2 * choice[1])
    if first > (16 if pair else 24) or first < 0:
        raise EmulatorError("the selected byte is out of range")
    table = numerics.value_table(_format_8(d, name))
    sources = [d.bits(source, half=first // 16), _scale(d, scale)]

    def value(bits: Array, factor: Array, place: int = 0) -> Array:
        return table.take((bits >> (first + 8 * place)) & 0xFF) * factor

    if not pair:
        return bind(value, sources, [d.destination(result, kind, choice[2])])
    size = 32 if kind == "f32" else 16

    def both(bits: Array, factor: Array) -> Array:
        low, high = (to_bits(value(bits, factor, place), kind).astype(f"u{size // 4}") for place in (0, 1))
        return low | (high << size)

    return bind(both, sources, [d.destination(result, f"u{2 * size}")])


def _build_narrow(d: Decoder, scaled: str, name: str, kind: str) -> Step:
    values = 2 if kind == "f32" else 1
    result, *inputs = d.expect(1 + values + bool(scaled))
    pair = [d.source(x, kind) for x in inputs[:2]] if values == 2 else [_element(d, inputs[0], kind, n) for n in (0, 1)]
    high, name = d.integers("op_sel", 4)[len(inputs)], _format_8(d, name)
    scale, largest = _scale(d, inputs[values:]), numerics.largest(name)
    write = d.destination(result, "u16", high)

    def step(m: Machine) -> None:
        a, b = (numerics.to_8_bits(m.saturate(read(m) / scale(m), largest), name) for read in pair)
        write(m, a | (b << 8))

    return step
