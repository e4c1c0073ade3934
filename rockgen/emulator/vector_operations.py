"""What each lane of the vector ALU computes, under the CDNA names.

In signatures, `mask` is a scalar operand with a bit per lane, and `b32` and `b16` are bits that take -x and |x|.
"""

import numpy as np

from rockgen.emulator import numerics
from rockgen.emulator import operation_tables as ops
from rockgen.emulator.numerics import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Array,
    flush,
    fma,
    fma_f64,
    select,
    sign_extend,
    to_integer,
)
from rockgen.emulator.operation_tables import Function, Table

VECTOR = Table()


def _exponent(a: Array) -> Array:
    """Biased."""
    info = np.finfo(a.dtype)
    return ((a.view(f"u{a.itemsize}") >> info.nmant) & (2**info.nexp - 1)).astype(I32)


def _division_scale(value: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scales an operand by 2**64 (in f64, 2**128) either way, so that no step of the refinement is denormal."""
    is_single, tiny = value.dtype == F32, np.finfo(value.dtype).smallest_normal
    wide, step, far_apart, small = (F64, 2.0**64, 96, 23) if is_single else (np.longdouble, 2.0**128, 768, 53)
    small_reciprocal = np.abs(np.reciprocal(denominator.astype(wide))) < tiny
    small_quotient = np.abs(numerator.astype(wide) / denominator) < tiny
    up, down = value * step, value / step
    cases = [
        ((numerator == 0) | (denominator == 0), F32(np.nan), False),
        (_exponent(numerator) - _exponent(denominator) >= far_apart, np.where(value == denominator, up, value), True),
        (np.abs(denominator) < tiny, up, False),
        (small_reciprocal & small_quotient, np.where(value == denominator, down, value), True),
        (small_reciprocal, down, False),
        (small_quotient, np.where(value == numerator, up, value), True),
        (_exponent(numerator) <= small, up, False),
    ]
    scaled, flag = value, np.zeros((1, 1), bool)
    for condition, result, rescale in reversed(cases):
        scaled, flag = np.where(condition, result, scaled), np.where(condition, rescale, flag)
    return scaled, flag


def _division_last_step(a: Array, b: Array, c: Array, rescale: Array) -> Array:
    total, step, bias = (fma(a, b, c), 2.0**64, 127) if a.dtype == F32 else (fma_f64(a, b, c), 2.0**128, 1023)
    return total * np.where(rescale, np.where(_exponent(c) > bias, step, 1 / step), 1.0)


def _division_fix_up(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Gives the sign to `quotient`, and replaces it where an operand is special or the result out of range."""
    exact = numerator / denominator
    special = ~np.isfinite(exact) | (exact == 0)
    return np.where(special, exact, np.copysign(quotient, exact))


def _same(a: Array) -> Array:
    return a


def _define(kind: str, arity: int, suffix: str = "", /, **functions: Function) -> None:
    """Operations whose result and sources all have the type that ends their names."""
    named = {f"v_{name}_{suffix or kind}": function for name, function in functions.items()}
    VECTOR.define(f"{kind} <- " + f"{kind} " * arity, **named)


def _three(outer: Function, inner: Function) -> Function:
    return lambda a, b, c: outer(inner(a, b), c)


def _extremes(kind: str, least: Function, greatest: Function, low: str = "min", high: str = "max") -> None:
    _define(kind, 2, **{low: least, high: greatest})
    _define(kind, 3, **{f"{low}3": _three(least, least), f"{high}3": _three(greatest, greatest)})
    _define(kind, 3, **{low + high: _three(greatest, least), high + low: _three(least, greatest)})


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def _permute_bytes(a: Array, b: Array, selector: Array) -> Array:
    if (selector == selector.flat[0]).all():
        result = np.zeros(np.broadcast_shapes(a.shape, b.shape), U32)
        for place, choice in enumerate(int(selector.flat[0]).to_bytes(4, "little")):
            result |= _chosen_byte(a, b, choice) << (8 * place)
        return result
    result = np.zeros(np.broadcast_shapes(a.shape, b.shape, selector.shape), U32)
    for place in range(4):
        choices = np.minimum((selector >> (8 * place)) & 0xFF, 13)
        for choice in np.flatnonzero(np.bincount(choices.ravel())).tolist():
            result |= (_chosen_byte(a, b, choice) * (choices == choice)) << (8 * place)
    return result


def _chosen_byte(a: Array, b: Array, choice: int) -> Array:
    if choice < 8:
        return ((a if choice & 4 else b) >> (8 * (choice & 3))) & 0xFF
    if choice < 12:
        return (((a if choice & 2 else b) >> (31 if choice & 1 else 15)) & 1) * 0xFF
    return np.full((1, 1), 0 if choice == 12 else 0xFF, U32)


def _funnel(a: Array, b: Array, places: Array) -> Array:
    return (b >> places) | (a << (32 - places))


def _sum_of_differences(width: int) -> Function:
    def field(a: Array, first: int) -> Array:
        return ((a >> first) & (2**width - 1)).view(I32)

    return lambda a, b, c: sum((np.abs(field(a, at) - field(b, at)) for at in range(0, 32, width)), c)


def _product_24(a: Array, b: Array) -> Array:
    return np.multiply(sign_extend(a, 24), sign_extend(b, 24), dtype=I64)


def _multiply_add_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = np.multiply(a, b, dtype=c.dtype)
    total = product + c
    if c.dtype == U64:
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


for _size in (16, 32):
    _u, _i, _b = (f"{letter}{_size}" for letter in "uib")
    _define(_u, 1, _b, mov=_same, **{"not": np.invert})
    _define(_u, 2, _b, **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor})
    _define(_u, 2, _b, lshlrev=lambda a, b, last=_size - 1: b << (a & last))
    _define(_u, 2, _b, lshrrev=lambda a, b, last=_size - 1: b >> (a & last))
    _define(_i, 2, ashrrev=lambda a, b, last=_size - 1: b >> (a & last))
    VECTOR.define(f"{_u} <- {_b} {_b} mask", **{f"v_cndmask_{_b}": lambda a, b, mask: select(mask, b, a)})
    for _kind in (_u, _i):
        _define(_kind, 2, add=np.add, sub=np.subtract, subrev=lambda a, b: b - a, mul_lo=np.multiply)
        _define(_kind, 3, med3=_median)
        _extremes(_kind, np.minimum, np.maximum)
for _kind in ("u16", "i16"):
    _define(_kind, 3, mad=lambda a, b, c: a * b + c, mad_legacy=lambda a, b, c: a * b + c)
for _kind in ("u32", "i32"):
    _define(_kind, 2, mul_hi=ops.multiply_high)
    VECTOR.define(f"{_kind} <- {_kind} u32 u32", **{f"v_bfe_{_kind}": lambda a, b, c: ops.extract(a, b & 31, c & 31)})
    _short, _long = f"{_kind[0]}16", f"{_kind[0]}64"
    VECTOR.define(f"{_kind} <- {_short} {_short} {_kind}", **{f"v_mad_{_kind}_{_short}": lambda a, b, c: a * b + c})
    VECTOR.define(f"{_long} mask <- {_kind} {_kind} {_long}", **{f"v_mad_{_long}_{_kind}": _multiply_add_64})
    VECTOR.define(f"{_kind} <- {_short}", **{f"v_cvt_{_kind}_{_short}": _same})

VECTOR.define(
    "u32 <- u32",
    v_accvgpr_read_b32=_same,
    v_accvgpr_write_b32=_same,
    v_accvgpr_mov_b32=_same,
    v_bfrev_b32=ops.reverse_bits,
    v_ffbh_u32=ops.leading_zeros,
    v_ffbl_b32=ops.trailing_zeros,
)
VECTOR.define("i32 <- i32", v_ffbh_i32=ops.leading_signs)
VECTOR.define(
    "u32 <- u32 u32",
    v_xnor_b32=lambda a, b: ~(a ^ b),
    v_bcnt_u32_b32=lambda a, b: np.bitwise_count(a) + b,
    v_bfm_b32=lambda a, b: ((1 << (a & 31)) - 1) << (b & 31),
    v_mul_u32_u24=lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    v_mul_hi_u32_u24=lambda a, b: ops.multiply_high(a & 0xFFFFFF, b & 0xFFFFFF),
    v_mul_i32_i24=_product_24,
    v_mul_hi_i32_i24=lambda a, b: _product_24(a, b) >> 32,
    v_cvt_pk_u16_u32=lambda a, b: np.minimum(a, 0xFFFF) | (np.minimum(b, 0xFFFF) << 16),
)
VECTOR.define(
    "u32 <- i32 i32",
    v_cvt_pk_i16_i32=lambda a, b: (np.clip(a, -32768, 32767) & 0xFFFF) | (np.clip(b, -32768, 32767) << 16),
)
VECTOR.define(
    "u32 <- u32 u32 u32",
    v_add3_u32=lambda a, b, c: a + b + c,
    v_or3_b32=lambda a, b, c: a | b | c,
    v_xor3_b32=lambda a, b, c: a ^ b ^ c,
    v_and_or_b32=lambda a, b, c: (a & b) | c,
    v_xad_u32=lambda a, b, c: (a ^ b) + c,
    v_lshl_add_u32=lambda a, b, c: (a << (b & 31)) + c,
    v_lshl_or_b32=lambda a, b, c: (a << (b & 31)) | c,
    v_add_lshl_u32=lambda a, b, c: (a + b) << (c & 31),
    v_mad_u32_u24=lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    v_mad_i32_i24=lambda a, b, c: _product_24(a, b) + c,
    v_sad_u32=lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    v_sad_u8=_sum_of_differences(8),
    v_sad_u16=_sum_of_differences(16),
    v_bfi_b32=lambda a, b, c: (a & b) | (~a & c),
    v_perm_b32=_permute_bytes,
)
VECTOR.define(
    "u32 <- u32 u32 u16",
    v_alignbit_b32=lambda a, b, c: _funnel(a, b, c & 31),
    v_alignbyte_b32=lambda a, b, c: _funnel(a, b, 8 * (c & 3)),
)
for _signature, _add, _subtract in (("u32 u32", "add", "sub"), ("u32 u32 mask", "addc", "subb")):
    VECTOR.define(
        f"u32 mask <- {_signature}",
        **{
            f"v_{_add}_co_u32": ops.add_with_carry,
            f"v_{_subtract}_co_u32": ops.subtract_with_borrow,
            f"v_{_subtract}rev_co_u32": lambda a, b, *borrow: ops.subtract_with_borrow(b, a, *borrow),
        },
    )
VECTOR.define("u64 <- u64", v_mov_b64=_same)
VECTOR.define("u64 <- u32 u64", v_lshlrev_b64=lambda a, b: b << (a & 63), v_lshrrev_b64=lambda a, b: b >> (a & 63))
VECTOR.define("i64 <- i32 i64", v_ashrrev_i64=lambda a, b: b >> (a & 63))
VECTOR.define("u64 <- u64 u32 u64", v_lshl_add_u64=lambda a, b, c: (a << (b & 7)) + c)
VECTOR.define("u64 <- u64 u64", v_add_u64=np.add, v_sub_u64=np.subtract, v_mul_u64=np.multiply)
_define("bf16", 2, add=np.add, mul=np.multiply, min=np.fmin, max=np.fmax)
_define("bf16", 3, fma=fma)
_define("u32", 3, mad=lambda a, b, c: a * b + c)
for _kind in ("u32", "i32"):
    _define(_kind, 3, add_min=_three(np.minimum, np.add), add_max=_three(np.maximum, np.add))
    _long = f"{_kind[0]}64"
    _define(_long, 2, min=np.minimum, max=np.maximum)


def _dot_f16(a: Array, b: Array, total: Array) -> Array:
    x, y = (numerics.from_f16(word & 0xFFFF) for word in (a, b))
    return total.astype(F64) + x * y + numerics.from_f16(a >> 16) * numerics.from_f16(b >> 16)


def _dot_i8(a: Array, b: Array, total: Array) -> Array:
    return sum((sign_extend(a >> at, 8) * sign_extend(b >> at, 8) for at in range(0, 32, 8)), total)


# The forms with DPP. `packed` has the others. A product of two f16 is exact in f32.
VECTOR.define("f32 <- u32 u32 f32", True, v_dot2c_f32_f16=_dot_f16)
VECTOR.define("i32 <- u32 u32 i32", True, v_dot4c_i32_i8=_dot_i8)


def _classify(smallest_normal: float) -> Function:
    def test(a: Array, classes: Array) -> Array:
        size = np.abs(a)
        order = (size > 0).astype(I32) + (size >= smallest_normal) + np.isinf(a)
        quiet = (a.view(f"u{a.itemsize}") >> (np.finfo(a.dtype).nmant - 1)).astype(I32) & 1
        place = np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - order, 6 + order))
        return (classes >> place) & 1 != 0

    return test


def _flushed(function: Function) -> Function:
    return lambda a: flush(function(flush(a)))


_TRANSCENDENTALS: dict[str, Function] = {
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda a: (1 / np.sqrt(a.astype(F64))).astype(a.dtype),
    "sin": lambda a: np.sin(a.astype(F64) * (2 * np.pi)).astype(a.dtype),
    "cos": lambda a: np.cos(a.astype(F64) * (2 * np.pi)).astype(a.dtype),
}
for _kind, _normal in (("f16", 2.0**-14), ("f32", 2.0**-126), ("f64", 2.0**-1022)):
    _integer = "i16" if _kind == "f16" else "i32"
    _define(_kind, 1, floor=np.floor, ceil=np.ceil, trunc=np.trunc, rndne=np.rint, **_TRANSCENDENTALS)
    _define(_kind, 1, frexp_mant=lambda a: np.frexp(a)[0])
    _define(_kind, 2, add=np.add, sub=np.subtract, subrev=lambda a, b: b - a, mul=np.multiply)
    _extremes(_kind, np.fmin, np.fmax)
    _extremes(_kind, np.minimum, np.maximum, "minimum", "maximum")
    VECTOR.define(f"{_kind} <- {_kind} {_integer}", **{f"v_ldexp_{_kind}": np.ldexp})
    VECTOR.define(f"{_integer} <- {_kind}", **{f"v_frexp_exp_{_integer}_{_kind}": lambda a: np.frexp(a)[1]})
    VECTOR.define(f"mask <- {_kind} u{_integer[1:]}", **{f"v_cmp_class_{_kind}": _classify(_normal)})
    VECTOR.define(f"mask <- {_kind} {_kind}", **{f"v_cmp_{n}_{_kind}": f for n, f in ops.FLOAT_COMPARISONS.items()})
    for _unsigned in (False, True):
        _whole = _integer.replace("i", "u") if _unsigned else _integer
        _dtype = np.dtype(f"{_whole[0]}{int(_whole[1:]) // 8}").type
        VECTOR.define(f"{_kind} <- {_whole}", **{f"v_cvt_{_kind}_{_whole}": lambda a: a.astype(F64)})
        VECTOR.define(f"{_whole} <- {_kind}", **{f"v_cvt_{_whole}_{_kind}": lambda a, to=_dtype: to_integer(a, to)})
for _kind, _below_one in (("f16", 1 - 2.0**-11), ("f32", 1 - 2.0**-24)):
    _define(_kind, 1, fract=lambda a, limit=_below_one: np.minimum(a - np.floor(a), limit))
    _define(_kind, 3, fma=fma, fmaak=fma, fmamk=fma, med3=_median, div_fixup=_division_fix_up)
    VECTOR.define(f"{_kind} <- {_kind} {_kind} {_kind}", True, **{f"v_fmac_{_kind}": fma})
for _kind in ("u16", "i16", "u32", "i32", "u64", "i64"):
    VECTOR.define(f"mask <- {_kind} {_kind}", **{f"v_cmp_{n}_{_kind}": f for n, f in ops.INTEGER_COMPARISONS.items()})
for _to, _from in (("f16", "f32"), ("f32", "f16"), ("f32", "bf16"), ("f32", "f64"), ("f64", "f32")):
    VECTOR.define(f"{_to} <- {_from}", **{f"v_cvt_{_to}_{_from}": _same})


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    return flush(flush(flush(a) * flush(b)) + flush(c))


# The f32 transcendental unit has no denormals.
_define("f32", 1, **{name: _flushed(function) for name, function in _TRANSCENDENTALS.items()})
_define("f32", 1, rcp_iflag=_flushed(np.reciprocal), exp=lambda a: np.exp2(np.maximum(a, -126)) * (a >= -126))
_define("f32", 2, mul_legacy=lambda a, b: np.where((a == 0) | (b == 0), F32(0), a * b))
_define("f32", 3, mad=_multiply_add, madak=_multiply_add, madmk=_multiply_add)
VECTOR.define("f32 <- f32 f32 f32", True, v_mac_f32=_multiply_add)
for _kind in ("f32", "f64"):
    VECTOR.define(f"{_kind} mask <- {_kind} {_kind} {_kind}", **{f"v_div_scale_{_kind}": _division_scale})
    VECTOR.define(f"{_kind} <- {_kind} {_kind} {_kind} mask", **{f"v_div_fmas_{_kind}": _division_last_step})
_define("f64", 1, fract=lambda a: np.minimum(a - np.floor(a), 1 - 2.0**-53))
_define("f64", 3, fma=numerics.fma_f64, fmaak=numerics.fma_f64, fmamk=numerics.fma_f64, div_fixup=_division_fix_up)
VECTOR.define("f64 <- f64 f64 f64", True, v_fmac_f64=numerics.fma_f64)
VECTOR.define(
    "f32 <- u32", **{f"v_cvt_f32_ubyte{n}": lambda a, n=n: ((a >> 8 * n) & 255).astype(F32) for n in range(4)}
)
VECTOR.define("i32 <- f32", v_cvt_flr_i32_f32=lambda a: to_integer(np.floor(a), I32))
VECTOR.define("u32 <- b16 b16", v_pack_b32_f16=lambda a, b: a | (b << 16))
for _name, _round in (
    ("pkrtz_f16", numerics.to_f16_toward_zero),
    ("pk_f16", numerics.to_f16),
    ("pk_bf16", numerics.to_bf16),
):
    VECTOR.define("u32 <- f32 f32", **{f"v_cvt_{_name}_f32": lambda a, b, to=_round: to(a) | (to(b) << 16)})
