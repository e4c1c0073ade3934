"""Binds the vector ALU's operations to their operands, through op_sel, SDWA, DPP, clamp and output scaling."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.lanes import Dpp
from rockgen.emulator.machine import EXEC, VCC, Machine, Reader, Step, Writer
from rockgen.emulator.numerics import I64, LARGEST_F16, U32, Array, sign_extend
from rockgen.emulator.operands import Decoder, Operand, from_bits, saturated, then, to_bits, with_signs
from rockgen.emulator.operation_tables import Function, Operation, bind
from rockgen.emulator.vector_operations import VECTOR

# SDWA's fields: their first bit and their width.
_FIELDS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}
_SATURATING = ("v_add_", "v_sub_", "v_subrev_", "v_mad_u16", "v_mad_i16", "v_mul_lo_u16")


def build_vector(d: Decoder) -> Step | None:
    operation = _find(d)
    if operation is None:
        return None
    parts = _connect(d, operation)
    return Dpp(d).apply(*parts) if d.instruction.mnemonic.endswith("_dpp") else bind(*parts)


def _find(d: Decoder) -> Operation | None:
    name = d.name
    if name.startswith("v_cmpx_"):
        name = name.replace("cmpx", "cmp")
        if not d.target.is_cdna:
            d.operands.insert(0, d.lane_mask(EXEC))
    elif name.startswith("v_s_"):
        name = name.replace("v_s_", "v_")
    elif name.startswith("v_div_fmas_") or (name == "v_cndmask_b32" and len(d.operands) == 3):
        d.operands.append(d.lane_mask(VCC))
    elif name in ("v_bitop3_b32", "v_bitop3_b16"):
        kind = "u" + name[-2:]
        return Operation((kind,), (kind,) * 3, _truth_table(d.integer("bitop3")))
    elif d.instruction.mnemonic.startswith("v_mad_nc_"):  # It has no carry.
        d.operands.insert(1, Operand("none"))
    elif name == "v_bitop2_b32":  # Only in pairs, with 0 for its third source.
        function = _truth_table(d.integer("bitop3"))
        return Operation(("u32",), ("u32",) * 2, lambda a, b: function(a, b, np.zeros((1, 1), U32)))
    return VECTOR.get(name)


def _truth_table(table: int) -> Function:
    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros((1, 1), U32)
        for row in range(8):
            if table >> row & 1:
                result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
        return result

    return function


def _connect(d: Decoder, operation: Operation) -> tuple[Function, list[Reader], list[Writer]]:
    kinds, count = operation.sources, len(operation.results)
    operands = d.expect(count + len(kinds) - operation.accumulates)
    inputs = operands[count:] + operands[: operation.accumulates]
    if operands[0].file == "s" and operation.results[0] != "mask" and not d.name.startswith("v_s_"):
        raise EmulatorError("the destination must be a vector register")
    if d.name.startswith("v_s_") and any(operand.file in "va" for operand in operands):
        raise EmulatorError("a scalar instruction cannot use a vector register")
    if d.instruction.mnemonic.endswith("_sdwa"):
        sources = [_sdwa_source(d, *pair, place) for place, pair in enumerate(zip(inputs, kinds, strict=True))]
        results = [_sdwa_destination(d, operands[0], operation.results[0])]
    else:
        *high, high_result = _selected_halves(d, len(kinds) - kinds.count("mask"))
        high += [0]
        sources = [_source(d, operand, kinds[place], high[place]) for place, operand in enumerate(inputs)]
        # On CDNA only the 16-bit instructions that have op_sel keep the other half of their destination.
        keeps = (
            not d.target.is_cdna or (len(kinds) == 3 and "legacy" not in d.name) or d.name[2:] in ("add_i16", "sub_i16")
        )
        results = [d.destination(operands[0], operation.results[0], high_result, keeps)]
    results += [d.destination(operands[place], operation.results[place]) for place in range(1, count)]
    if d.name == "v_cvt_pk_f16_f32":
        sources = [saturated(read, LARGEST_F16) for read in sources]
    if d.name.startswith("v_cmpx_") and d.target.is_cdna:
        results[0] = _both(results[0], d.destination(d.lane_mask(EXEC), "mask"))
    return _with_output_modifiers(d, operation), sources, results


def _both(first: Writer, second: Writer) -> Writer:
    def write(m: Machine, values: Array) -> None:
        first(m, values)
        second(m, values)

    return write


def _selected_halves(d: Decoder, sources: int) -> list[int]:
    return d.integers("op_sel", 4)[: sources + 1] if "op_sel" in d.modifiers else [0] * (sources + 1)


def _source(d: Decoder, operand: Operand, kind: str, high: int) -> Reader:
    if kind not in ("b16", "b32"):
        return d.source(operand, kind, high)
    if isinstance(operand.value, float) and d.name == "v_pack_b32_f16":
        operand = replace(operand, value=int(to_bits(np.array([operand.value]), "f16")[0]))
    read = d.source(replace(operand, negate=False, absolute=False), "u" + kind[1:], high)
    return _with_sign_bit(read, operand, int(kind[1:]))


def _with_sign_bit(read: Reader, operand: Operand, size: int) -> Reader:
    sign = 1 << (size - 1)
    if operand.absolute:
        read = then(read, lambda bits: bits & (sign - 1))
    return then(read, lambda bits: bits ^ sign) if operand.negate else read


def sdwa_field(d: Decoder, modifier: str) -> tuple[int, int]:
    name = d.modifiers.pop(modifier, "DWORD")
    if name not in _FIELDS:
        raise EmulatorError(f"unknown {modifier} '{name}'")
    return _FIELDS[name]


def _sdwa_source(d: Decoder, operand: Operand, kind: str, place: int) -> Reader:
    if kind == "mask" or kind.endswith("64"):
        return d.source(operand, kind)
    first, width = sdwa_field(d, f"src{place}_sel")

    def field(bits: Array) -> Array:
        bits = (bits >> first) & (2**width - 1)
        bits = sign_extend(bits, width).view(U32) if operand.extend else bits
        return bits & 0xFFFF if kind.endswith("16") else bits

    read = then(d.bits(operand, kind), field)
    if kind in ("b16", "b32"):
        return _with_sign_bit(read, operand, int(kind[1:]))
    return with_signs(then(read, lambda bits: from_bits(bits, kind)), operand)


def _sdwa_destination(d: Decoder, operand: Operand, kind: str) -> Writer:
    if kind == "mask" or kind.endswith("64"):
        return d.destination(operand, kind)
    first, width = sdwa_field(d, "dst_sel")
    unused = d.modifiers.pop("dst_unused", "UNUSED_PRESERVE")
    write, field = d.destination(operand, "u32"), (2**width - 1) << first
    if unused == "UNUSED_PAD":
        return lambda m, values: write(m, (to_bits(values, kind) << first) & field)
    if unused == "UNUSED_SEXT":
        return lambda m, values: write(m, sign_extend(to_bits(values, kind), width) << first)
    if unused != "UNUSED_PRESERVE":
        raise EmulatorError(f"unknown dst_unused '{unused}'")
    old = d.bits(operand)
    return lambda m, values: write(m, ((to_bits(values, kind) << first) & field) | (old(m) & (field ^ 0xFFFFFFFF)))


def clamped(function: Function, kind: str) -> Function:
    """Floats to [0, 1], with NaN to 0; integers to their type's range."""
    if "f" in kind:
        return lambda *sources: np.fmin(np.fmax(function(*sources), 0), 1)
    size = int(kind[1:])
    least = -(2 ** (size - 1)) if kind[0] == "i" else 0
    return lambda *sources: np.clip(function(*[x.astype(I64) for x in sources]), least, least + 2**size - 1)


def _after(function: Function, convert: Callable[[Array], Array]) -> Function:
    return lambda *sources: convert(function(*sources))


def _with_output_modifiers(d: Decoder, operation: Operation) -> Function:
    function, kind = operation.function, operation.results[0]
    if not d.modifiers or len(operation.results) > 1:
        return function
    if "f" in kind and ("mul" in d.modifiers or "div" in d.modifiers):
        factor = d.integer("mul", 1) / max(d.integer("div", 1), 1)
        function = _after(function, lambda values: values * factor)
    if ("f" in kind or d.name.startswith(_SATURATING)) and d.flag("clamp"):
        function = clamped(function, kind)
    return function
