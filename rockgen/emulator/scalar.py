"""The scalar ALU. In signatures, `scc` is the condition code, which no operand names."""

from dataclasses import replace

import numpy as np

from rockgen.emulator import operation_tables as ops
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.machine import EXEC, SCC, Step
from rockgen.emulator.numerics import I64, Array, from_f16, sign_extend
from rockgen.emulator.operands import Decoder, Operand
from rockgen.emulator.operation_tables import Function, Operation, Table, bind
from rockgen.emulator.vector_operations import VECTOR

SCALAR = Table()
_LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _nonzero(function: Function) -> Function:
    return lambda *sources: (result := function(*sources), result != 0)


def _signed(function: Function) -> Function:
    return lambda a, b: (result := function(a, b, dtype=I64), (result + 2**31) >> 32 != 0)


def _save_exec(function: Function) -> Function:
    return lambda a, mask: (mask.copy(), result := function(a, mask), result != 0)


def _write_exec(function: Function) -> Function:
    return lambda a, mask: (result := function(a, mask), result, result != 0)


def _shift_add(places: int) -> Function:
    return lambda a, b: ops.add_with_carry(a.astype(I64) << places, b)


def _define_width(size: int) -> None:
    unsigned, signed, last = f"u{size}", f"i{size}", size - 1

    def define(signature: str, suffix: str, accumulates: bool = False, /, **functions: Function) -> None:
        named = {f"s_{name}_{suffix}{size}": function for name, function in functions.items()}
        SCALAR.define(signature.replace("U", unsigned).replace("I", signed), accumulates, **named)

    def bit(place: Array) -> Array:
        return np.ones(1, f"u{size // 8}") << (place & last)

    field = _nonzero(lambda a, b: ops.extract(a, b & last, (b >> 16) & 0x7F))
    define("U <- U", "b", mov=lambda a: a, brev=ops.reverse_bits)
    define("U <- U scc U", "b", True, cmov=lambda a, scc, old: np.where(scc, a, old))
    define("U <- U U scc", "b", cselect=lambda a, b, scc: np.where(scc, a, b))
    define("U <- u32 u32", "b", bfm=lambda width, offset: (bit(width) - 1) << (offset & last))
    define("U <- u32 U", "b", True, bitset0=lambda a, old: old & ~bit(a), bitset1=lambda a, old: old | bit(a))
    define("U scc <- U", "b", **{"not": _nonzero(np.invert)})
    define("U scc <- U U", "b", **{name: _nonzero(function) for name, function in _LOGIC.items()})
    define("U scc <- U u32", "b", lshl=_nonzero(lambda a, b: a << (b & last)))
    define("U scc <- U u32", "b", lshr=_nonzero(lambda a, b: a >> (b & last)))
    define("I scc <- I i32", "i", ashr=_nonzero(lambda a, b: a >> (b & last)))
    define("U scc <- U u32", "u", bfe=field)
    define("I scc <- I u32", "i", bfe=field)
    define("u32 scc <- U", "b", bcnt1_i32=_nonzero(np.bitwise_count))
    define("u32 scc <- U", "b", bcnt0_i32=_nonzero(lambda a: np.bitwise_count(~a)))
    define("u32 <- U", "b", ff1_i32=ops.trailing_zeros, flbit_i32=ops.leading_zeros)
    define("u32 <- U", "u", clz_i32=ops.leading_zeros)
    define("scc <- U u32", "b", bitcmp0=lambda a, b: a & bit(b) == 0, bitcmp1=lambda a, b: a & bit(b) != 0)
    saving = _LOGIC | {"andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}
    define("U exec scc <- U exec", "b", **{f"{name}_saveexec": _save_exec(f) for name, f in saving.items()})
    define("U exec scc <- U exec", "b", **{f"{name}_wrexec": _write_exec(saving[name]) for name in ("andn1", "andn2")})
    define("U <- U U", "u", mul=np.multiply)
    for kind in "ui":
        comparisons = {f"cmp_{name}": function for name, function in ops.INTEGER_COMPARISONS.items()}
        define(f"scc <- {kind}{size} {kind}{size}", kind, **comparisons)


_define_width(32)
_define_width(64)
SCALAR.define("u32 scc <- u32 u32", s_add_u32=ops.add_with_carry, s_sub_u32=ops.subtract_with_borrow)
SCALAR.define("u32 scc <- u32 u32 scc", s_addc_u32=ops.add_with_carry, s_subb_u32=ops.subtract_with_borrow)
SCALAR.define("u32 scc <- u32 u32", **{f"s_lshl{places}_add_u32": _shift_add(places) for places in (1, 2, 3, 4)})
SCALAR.define("i32 scc <- i32 i32", s_add_i32=_signed(np.add), s_sub_i32=_signed(np.subtract))
SCALAR.define("i32 scc <- i32 i32", s_absdiff_i32=_nonzero(lambda a, b: np.abs(a - b)))
SCALAR.define("i32 scc <- i32", s_abs_i32=_nonzero(np.abs))
SCALAR.define("u64 <- u64 u64", s_add_u64=np.add, s_sub_u64=np.subtract)
SCALAR.define("u32 <- u32 u32", s_mul_i32=np.multiply, s_mul_hi_u32=ops.multiply_high)
SCALAR.define("i32 <- i32 i32", s_mul_hi_i32=ops.multiply_high)
SCALAR.define("i32 <- i32", s_flbit_i32=ops.leading_signs)
SCALAR.define("i32 <- u32", s_sext_i32_i8=lambda a: sign_extend(a, 8), s_sext_i32_i16=lambda a: sign_extend(a, 16))
SCALAR.define("f32 <- u32", s_cvt_hi_f32_f16=lambda a: from_f16(a >> 16))
SCALAR.define(
    "u32 <- u32 u32",
    s_pack_ll_b32_b16=lambda a, b: (a & 0xFFFF) | (b << 16),
    s_pack_lh_b32_b16=lambda a, b: (a & 0xFFFF) | (b & 0xFFFF0000),
    s_pack_hl_b32_b16=lambda a, b: (a >> 16) | (b << 16),
    s_pack_hh_b32_b16=lambda a, b: (a >> 16) | (b & 0xFFFF0000),
)
for _kind in ("u32", "i32"):
    SCALAR.define(f"{_kind} scc <- {_kind} {_kind}", **{f"s_min_{_kind}": lambda a, b: (np.minimum(a, b), a < b)})
    SCALAR.define(f"{_kind} scc <- {_kind} {_kind}", **{f"s_max_{_kind}": lambda a, b: (np.maximum(a, b), a >= b)})
for _kind in ("f32", "f16"):
    SCALAR.define(
        f"scc <- {_kind} {_kind}", **{f"s_cmp_{name}_{_kind}": f for name, f in ops.FLOAT_COMPARISONS.items()}
    )
# The scalar float unit does what the vector one does.
SCALAR.update(
    {
        f"s_{name[2:]}": operation
        for name, operation in VECTOR.items()
        if name.endswith(("_f32", "_f16", "f32_i32", "f32_u32")) and "mask" not in operation.results + operation.sources
    }
)


def _widen_immediate(d: Decoder) -> str:
    """Rewrites an instruction with a 16-bit immediate as its general form, and returns that form's name."""
    register, immediate = d.expect(2)
    if immediate.file != "constant" or not isinstance(immediate.value, int):
        raise EmulatorError("expected a 16-bit immediate")
    value = immediate.value & 0xFFFF
    immediate = replace(immediate, value=value if d.name.endswith("u32") else (value ^ 0x8000) - 0x8000)
    d.operands = [register, register, immediate] if d.name in ("s_addk_i32", "s_mulk_i32") else [register, immediate]
    return d.name.replace("k_", "_", 1).replace("mov_i32", "mov_b32")


def build_scalar(d: Decoder) -> Step | None:
    has_immediate = d.name.startswith(("s_movk_", "s_cmovk_", "s_addk_", "s_mulk_", "s_cmpk_"))
    operation = SCALAR.get(_widen_immediate(d) if has_immediate else d.name)
    return _bind(d, operation) if operation else None


def _bind(d: Decoder, operation: Operation) -> Step:
    implied = {"scc": (Operand("s", SCC), "u32"), "exec": (d.lane_mask(EXEC), f"u{d.target.lanes}")}
    kinds = operation.results + operation.sources
    written = d.expect(sum(kind not in implied for kind in kinds) - operation.accumulates)
    if any(operand.file in "va" for operand in written):
        raise EmulatorError("a scalar instruction cannot use a vector register")
    remaining = iter(written + written[:1])
    typed = [implied[kind] if kind in implied else (next(remaining), kind) for kind in kinds]
    results = [d.destination(*pair) for pair in typed[: len(operation.results)]]
    return bind(operation.function, [d.source(*pair) for pair in typed[len(results) :]], results)
