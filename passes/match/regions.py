"""Turns a node into the TensorExpr that an op's region holds. Floats are computed in f32, or in f64 outside a score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rockgen.core.dtypes import DTYPES, F32, F64, I8, I32, I64, ROUNDED_FROM, DType
from rockgen.core.expr import Expr, constant, load, lookup, product
from rockgen.core.map_spec import REDUCE
from rockgen.core.polynomials import Size, as_extent, highest, lowest
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.core.views import Layout, View
from rockgen.passes.match.arithmetic import as_type, limits
from rockgen.passes.match.index import Axis, Index, unflatten
from rockgen.passes.match.lookups import table_axes
from rockgen.passes.match.nodes import REDUCE_NODE, Node, postorder
from rockgen.passes.match.simplify import fits

_ON_FLOATS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "maximum", "minimum", "maxnum", "minnum")},
    **{name: f"math.{name}" for name in ("ceil", "floor", "exp", "log", "tanh", "sin", "cos", "erf", "rsqrt")},
    "negate": "arith.negf",
    "abs": "math.absf",
    "pow": "math.powf",
}
_ON_INTEGERS = {
    **{name: f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor")},
    "intdiv": "arith.divsi",
    "quotient": "arith.divui",
    "maximum": "arith.maxsi",
    "minimum": "arith.minsi",
    "logical_left_shift": "arith.shli",
    "logical_right_shift": "arith.shrui",
    "arithmetic_right_shift": "arith.shrsi",
    "abs": "math.absi",
    "clz": "math.ctlz",
}
_PREDICATES = {"equal": ("eq", "oeq"), "greater": ("sgt", "ogt"), "greater_equal": ("sge", "oge")}


def tensor_expr(
    root: Node,
    axes: Sequence[Axis],
    coordinates: Sequence[Expr] | None = None,
    views: Mapping[Node, View] | None = None,
) -> TensorExpr:
    """A narrow float's value is an f32. An input's buffer is the graph's value, or an extent that is used as a number.

    `coordinates` stand for the axes in a region with indices of its own. `views` replace what some loads read.
    """
    nodes = list(postorder(root))
    writer = _Writer(axes, coordinates)
    tables = {node.args[0] for node in nodes if node.op == "lookup"}
    values: dict[Node, Expr] = {}
    for node in (node for node in nodes if node.op == "load" and node.index.is_strided):
        view = (views or {}).get(node) or view_of(node, table_axes(node) if node in tables else axes)
        values[node] = load(writer.number_of(view, node in tables), view.dtype)
    for node in nodes:
        if node.op == "lookup":
            table, *indices = (values[arg] for arg in node.args)
            values[node] = writer.widened(lookup(table.value, table.dtype, *(index.to(I32) for index in indices)))
        elif node not in tables:
            args = [values[arg] for arg in node.args]
            values[node] = writer.widened(values[node] if node in values else writer.write(node, args))
    return TensorExpr(values[root], tuple(view for view, _ in writer.inputs))


def view_of(node: Node, axes: Sequence[Axis]) -> View:
    """What a strided load reads. The axes that it does not use have extent 1."""
    return View(node.tensor.value, node.tensor.dtype, node.index.layout(axes, broadcast=True).mapped(as_extent))


def size_view(size: Size, rank: int) -> View:
    dtype = I32 if fits((lowest(size), highest(size)), "i32") else I64
    return View(as_extent(size), dtype, Layout.row_major([1] * rank).simplified())


class _Writer:
    def __init__(self, axes: Sequence[Axis], coordinates: Sequence[Expr] | None) -> None:
        self._coordinates = dict(zip(axes, coordinates or map(coordinate, range(len(axes))), strict=True))
        # An index divides only what is not negative. A score's kernel finds that out itself.
        self._division = "arith.divsi" if coordinates else "arith.divui"
        self._has_f64 = not coordinates
        self.inputs: dict[tuple[View, bool], int] = {}

    def number_of(self, view: View, is_table: bool = False) -> int:
        return self.inputs.setdefault((view, is_table), len(self.inputs))

    def widened(self, value: Expr) -> Expr:
        return value.to(F32) if value.dtype.is_float and not (self._has_f64 and value.dtype == F64) else value

    def write(self, node: Node, args: list[Expr]) -> Expr:
        dtype = DTYPES[node.type]
        is_double = self._has_f64 and dtype == F64
        if node.constant is not None:
            return constant(node.constant, F64) if is_double else _constant(node.constant, dtype)
        if node.op == "index":
            return self._index(node.index).to(dtype)
        if node.op == "score":
            return product(dtype)
        if node.op == "load":
            shape = node.tensor.shape
            whole = View(node.tensor.value, dtype, Layout.row_major(shape).simplified().mapped(as_extent))
            indices = (self._index(index).to(I32) for index in unflatten(node.index, shape))
            return lookup(self.number_of(whole, is_table=True), dtype, *indices)
        # The normal form drops casts between wide floats.
        args = [arg.to(F64 if is_double else F32) if arg.dtype.is_float else arg for arg in args]
        return args[0].to(F64) if is_double and node.op == "cast" else _operation(node.op, dtype, args)

    def _index(self, index: Index, dtype: DType | None = None) -> Expr:
        width = dtype or (I32 if is_narrow(index) else I64)

        def number(size: Size) -> Expr:
            if isinstance(size, int):
                return constant(size, width)
            view = size_view(size, len(self._coordinates))
            return load(self.number_of(view), view.dtype).to(width)

        total = number(index.offset) if index.offset else None
        for base, stride, factor in index.terms:
            term = self._coordinates[base].to(width) if isinstance(base, Axis) else self._index(base, width)
            if stride != 1:
                term = term.apply(self._division, number(stride))
            if factor != 1:
                term *= number(factor)
            total = term if total is None else total + term
        return constant(0, width) if total is None else total


def _operation(op: str, dtype: DType, args: list[Expr]) -> Expr:
    first, *others = args
    is_float = first.dtype.is_float
    if op.startswith(REDUCE_NODE):
        combiner = (_ON_FLOATS if is_float else _ON_INTEGERS)[op.removeprefix(REDUCE_NODE)]
        return Expr(REDUCE, first.dtype, first, value=combiner.removeprefix("arith."))
    match op:
        case "select":
            return args[1].where(first, args[2])
        case "cast":
            return _cast(first, dtype)
        case "round":
            return _cast(first, dtype).where(first.compare("ole", ROUNDED_FROM), first)
        case "equal" | "greater" | "greater_equal":
            return first.compare(_PREDICATES[op][is_float], args[1])
        case "not":
            return first.apply("arith.xori", _constant(-1, dtype))
        case "negate" if not is_float:
            return constant(0, dtype) - first
        case "reciprocal":
            return constant(1, F32).apply("arith.divf", first)
        case "sigmoid":
            one = constant(1, F32)
            return one.apply("arith.divf", one + first.apply("arith.negf").apply("math.exp"))
    return first.apply((_ON_FLOATS if is_float else _ON_INTEGERS)[op], *others)


def _cast(value: Expr, dtype: DType) -> Expr:
    if dtype.is_float:
        is_exact = value.dtype == I8 and dtype.bits == 16
        return value.to(F32).to(dtype).to(F32) if dtype.bits < 32 and not is_exact else value.to(F32)
    if not value.dtype.is_float:
        return value.to(dtype)
    # TOSA rounds to nearest and saturates. The largest integer may be no f32, so it is selected.
    low, high = limits(dtype.name)
    rounded = value.apply("math.roundeven").apply("arith.maximumf", low)
    return constant(high, dtype).where(rounded.compare("oge", high + 1), Expr("arith.fptosi", dtype, rounded))


def _constant(value: float, dtype: DType) -> Expr:
    if dtype.is_float:
        return constant(float(as_type(np.float64(value), dtype.name)), F32)
    return constant(bool(value) if dtype.bits == 1 else value, dtype)


def is_narrow(index: Index) -> bool:
    """Whether i32 holds the index and all its parts."""

    def most(size: Size) -> int:
        return max(-lowest(size), highest(size))

    terms = (most(factor) * (most(base.extent) // max(lowest(stride), 1)) for base, stride, factor in index.terms)
    reach = max([most(index.offset) + sum(terms), *map(most, index.sizes)])
    return fits((0, reach), "i32") and all(isinstance(base, Axis) or is_narrow(base) for base, _, _ in index.terms)
