"""Writes an expression as the scalar ops of a score or bound region. All float arithmetic is in f32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from rockgen.core.dtypes import DTYPES, ROUNDED_FROM
from rockgen.core.polynomials import Polynomial, Size, highest, lowest
from rockgen.dialect.conversion import lookup_op
from rockgen.passes.match.arithmetic import as_type, limits
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.nodes import Node, postorder
from rockgen.passes.match.simplify import fits

_ON_FLOATS = {
    "add": arith.addf,
    "sub": arith.subf,
    "mul": arith.mulf,
    "negate": arith.negf,
    "maximum": arith.maximumf,
    "minimum": arith.minimumf,
    "maxnum": arith.maxnumf,
    "minnum": arith.minnumf,
    "abs": math.absf,
    "pow": math.powf,
    **{name: getattr(math, name) for name in ("ceil", "floor", "exp", "log", "tanh", "sin", "cos", "erf", "rsqrt")},
}
_ON_INTEGERS = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "intdiv": arith.divsi,
    "maximum": arith.maxsi,
    "minimum": arith.minsi,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "logical_left_shift": arith.shli,
    "logical_right_shift": arith.shrui,
    "arithmetic_right_shift": arith.shrsi,
    "abs": math.absi,
    "clz": math.ctlz,
}
_PREDICATES = {
    "equal": (arith.CmpFPredicate.OEQ, arith.CmpIPredicate.eq),
    "greater": (arith.CmpFPredicate.OGT, arith.CmpIPredicate.sgt),
    "greater_equal": (arith.CmpFPredicate.OGE, arith.CmpIPredicate.sge),
}


def emit_expressions(
    roots: Sequence[Node], coordinates: Mapping[Axis | Polynomial, ir.Value], leaves: Mapping[Node, ir.Value]
) -> list[ir.Value]:
    """At the current insertion point. The block has an argument for each axis, size, load and score."""
    values: dict[Node, ir.Value] = {}
    for node in postorder(*roots):
        if node in leaves:
            values[node] = _widened(leaves[node])
        elif node.constant is not None:
            values[node] = _constant(node.constant, node.type)
        elif node.op == "index":
            width = "i32" if _is_narrow(node.index) else "i64"
            values[node] = _resize(_index(node.index, coordinates, width), node.type)
        else:
            values[node] = _operation(node, [values[arg] for arg in node.args])
    return [values[root] for root in roots]


def _operation(node: Node, args: list[ir.Value]) -> ir.Value:
    is_float = node.args[0].is_float
    match node.op:
        case "select":
            return arith.select(*args)
        case "lookup":
            return _widened(lookup_op(args[0], [_resize(index, "i32") for index in args[1:]]))
        case "cast":
            return _cast(args[0], is_float, node.type)
        case "round":
            is_low = arith.cmpf(arith.CmpFPredicate.OLE, args[0], _constant(ROUNDED_FROM, "f32"))
            return arith.select(is_low, _cast(args[0], True, node.type), args[0])
        case "equal" | "greater" | "greater_equal":
            on_floats, on_integers = _PREDICATES[node.op]
            return arith.cmpf(on_floats, *args) if is_float else arith.cmpi(on_integers, *args)
        case "not":
            return arith.xori(args[0], _constant(-1, node.type))
        case "negate" if not is_float:
            return arith.subi(_constant(0, node.type), args[0])
        case "reciprocal":
            return arith.divf(_constant(1, "f32"), args[0])
        case "sigmoid":
            one = _constant(1, "f32")
            return arith.divf(one, arith.addf(one, math.exp(arith.negf(args[0]))))
    return (_ON_FLOATS if is_float else _ON_INTEGERS)[node.op](*args)


def _cast(value: ir.Value, from_float: bool, type_: str) -> ir.Value:
    if DTYPES[type_].is_float:
        value = value if from_float else arith.sitofp(ir.F32Type.get(), value)
        return _to_f32(arith.truncf(ir.Type.parse(type_), value)) if DTYPES[type_].bits < 32 else value
    if not from_float:
        return _resize(value, type_)
    # TOSA rounds to nearest and saturates. The largest integer may be no f32, so it is selected.
    low, high = limits(type_)
    rounded = arith.maximumf(math.roundeven(value), _constant(low, "f32"))
    too_large = arith.cmpf(arith.CmpFPredicate.OGE, rounded, _constant(float(high + 1), "f32"))
    return arith.select(too_large, _constant(high, type_), arith.fptosi(ir.Type.parse(type_), rounded))


def _widened(value: ir.Value) -> ir.Value:
    return _to_f32(value) if isinstance(value.type, ir.FloatType) else value


def _to_f32(value: ir.Value) -> ir.Value:
    bits = value.type.width
    return value if bits == 32 else (arith.extf if bits < 32 else arith.truncf)(ir.F32Type.get(), value)


def _resize(value: ir.Value, type_: str) -> ir.Value:
    bits, wanted = value.type.width, DTYPES[type_].bits
    return value if bits == wanted else (arith.extsi if bits < wanted else arith.trunci)(ir.Type.parse(type_), value)


def _constant(value: float, type_: str) -> ir.Value:
    if DTYPES[type_].is_float:
        return arith.constant(ir.F32Type.get(), float(as_type(np.float64(value), type_)))
    return arith.constant(ir.Type.parse(type_), int(bool(value) if type_ == "i1" else value))


def _is_narrow(index: Index) -> bool:
    """Whether i32 holds the index and all its parts."""

    def most(size: Size) -> int:
        return max(-lowest(size), highest(size))

    terms = (most(factor) * (most(base.extent) // max(lowest(stride), 1)) for base, stride, factor in index.terms)
    reach = max([most(index.offset) + sum(terms), *map(most, index.sizes)])
    return fits((0, reach), "i32") and all(isinstance(base, Axis) or _is_narrow(base) for base, _, _ in index.terms)


def _index(index: Index, coordinates: Mapping[Axis | Polynomial, ir.Value], type_: str) -> ir.Value:
    def number(size: Size) -> ir.Value:
        return _constant(size, type_) if isinstance(size, int) else _resize(coordinates[size], type_)

    total = number(index.offset) if index.offset else None
    for base, stride, factor in index.terms:
        term = _resize(coordinates[base], type_) if isinstance(base, Axis) else _index(base, coordinates, type_)
        if stride != 1:
            term = arith.divsi(term, number(stride))
        if factor != 1:
            term = arith.muli(term, number(factor))
        total = term if total is None else arith.addi(total, term)
    return _constant(0, type_) if total is None else total
