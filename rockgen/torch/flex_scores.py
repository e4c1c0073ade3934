"""FlexAttention's score_mod and mask_mod as expressions. Floats are computed in f32, as in PyTorch's kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from rockgen.core.dtypes import BY_ARRAY_NAME, F32, I1, I32, I64, KERNEL_TYPES, DType
from rockgen.core.expr import INDICES, Expr, constant, load, lookup, product
from rockgen.torch.fallback import Declined


@dataclass(frozen=True)
class _Table:
    """A captured tensor, with the indices of its first axes."""

    number: int
    dtype: DType
    rank: int
    indices: tuple[Expr, ...] = ()

    def indexed(self, indices: Sequence[Any]) -> _Table | Expr:
        is_index = (isinstance(at, int) or (isinstance(at, Expr) and at.dtype in (I32, I64)) for at in indices)
        if not all(is_index):
            raise Declined("it indexes a captured tensor with a slice, a mask or another tensor")
        taken = (*self.indices, *(at if isinstance(at, Expr) else constant(at, I32) for at in indices))
        if len(taken) < self.rank:
            return _Table(self.number, self.dtype, self.rank, taken)
        return _widened(lookup(self.number, self.dtype, *taken, wraps=True))


def translated(mod: Any, query: Any, captured: Sequence[Any], first_number: int, *, takes_score: bool) -> Expr:
    """`mod` is a graph, and the tensors are fake. Its inputs are the captured values, counted from `first_number`."""
    with query.fake_mode, torch.no_grad(), TransformGetItemToIndex():
        scalars = [query.new_zeros((), dtype=dtype) for dtype in [torch.float32] * takes_score + [torch.int32] * 4]
        module = make_fx(mod, decomposition_table=core_aten_decompositions())(*scalars, *captured)
    module.graph.eliminate_dead_code()
    numbers = iter(range(first_number - len(scalars), first_number + len(captured)))
    leaves = [product()] * takes_score + list(INDICES)
    values: dict[Any, Any] = {}
    for node in module.graph.nodes:
        args, named = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            number = next(numbers) - first_number
            values[node] = (
                leaves[number] if number < 0 else node.users and _input(captured[number], number + first_number)
            )
        elif node.op == "get_attr":
            values[node] = _literal(getattr(module, node.target))
        elif node.op == "call_function":
            values[node] = _called(node, args, named)
    (result,) = torch.utils._pytree.tree_leaves(args)
    return _cast(result, F32 if takes_score else I1)


def _stored_type(value: Any) -> DType:
    if not isinstance(value, torch.Tensor):
        return I1 if isinstance(value, bool | torch.SymBool) else I64 if isinstance(value, int | torch.SymInt) else F32
    if (dtype := BY_ARRAY_NAME.get(str(value.dtype).removeprefix("torch."))) not in KERNEL_TYPES:
        raise Declined(f"it computes with {value.dtype}")
    return dtype


def _input(value: Any, number: int) -> Any:
    if isinstance(value, torch.Tensor) and value.dim():
        return _Table(number, _stored_type(value), value.dim())
    return value if isinstance(value, int | float) else _widened(load(number, _stored_type(value)))


def _literal(tensor: Any) -> Expr:
    if tensor.dim():
        raise Declined("it makes a tensor of its own: make that outside, and let the function capture it")
    with _disable_current_modes():
        return _cast(tensor.item(), F32 if tensor.is_floating_point() else _stored_type(tensor))


def _widened(value: Expr) -> Expr:
    return value.to(F32) if value.dtype.is_float else value


def _cast(value: Any, dtype: DType) -> Expr:
    if isinstance(value, int | float):
        half = 1 << dtype.bits - 1
        return constant(
            bool(value) if dtype == I1 else value if dtype.is_float else (int(value) + half) % (2 * half) - half, dtype
        )
    if not isinstance(value, Expr):
        raise Declined("it computes with a whole captured tensor, and not with one element of it")
    if value.dtype == dtype:
        return value
    if dtype == I1:
        return value.compare("une" if value.dtype.is_float else "ne", 0)
    if value.dtype == I1:
        return Expr("arith.uitofp" if dtype.is_float else "arith.extui", dtype, value)
    return Expr("arith.fptosi", dtype, value) if value.dtype.is_float and not dtype.is_float else value.to(dtype)


def _common(values: Sequence[Any]) -> list[Expr]:
    """In a type that holds them all."""

    def own(value: Any) -> DType:
        if isinstance(value, int):
            return I32 if abs(value) < 2**31 else I64
        return value.dtype if isinstance(value, Expr) else F32

    dtype = max([I32, *map(own, values)], key=lambda dtype: (dtype.is_float, dtype.bits))
    return [_cast(value, dtype) for value in values]


def _called(node: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].strip("_")
    name, example = _ALIASES.get(name, name), node.meta.get("val")
    if name in ("index", "select") and isinstance(args[0], _Table) and (name == "index" or args[1] == 0):
        return args[0].indexed(args[1] if name == "index" else args[2:])
    if name in ("alias", "clone", "detach", "lift_fresh_copy") or (
        name == "view" and not example.dim() and isinstance(args[0], Expr)
    ):
        return args[0]
    if isinstance(example, torch.Tensor) and example.dim():
        raise Declined(f"it applies {node.target} to more than one element")
    dtype = F32 if (stored := _stored_type(example)).is_float else stored
    if name in _COMPARISONS:
        left, right = _common(args)
        return left.compare(_COMPARISONS[name][left.dtype.is_float], right)
    if name in ("to_copy", "scalar_tensor", "full", "full_like"):
        return _cast(args[name.startswith("full")], dtype)
    if name == "isnan":
        return _cast(args[0], F32).compare("une", _cast(args[0], F32))
    if name == "where":
        return _cast(args[1], dtype).where(_cast(args[0], I1), _cast(args[2], dtype))
    if name == "pow" and type(args[1]) in (int, float) and args[1] in (1, 2, 3, 4):
        return reduce(_multiplied, [_cast(args[0], dtype)] * int(args[1]))
    if name == "clamp":
        low, high = [*args[1:], None, None][:2]
        steps = ("maximum", named.get("min", low)), ("minimum", named.get("max", high))
        ends = ((step, _cast(end, dtype)) for step, end in steps if end is not None)
        return reduce(lambda value, end: _clamped(value, *end), ends, _cast(args[0], dtype))
    name = {"floor": "floor_divide", "trunc": "trunc_divide"}.get(named.get("rounding_mode", ""), name)
    operation = (_FLOAT_OPS if dtype.is_float else _INTEGER_OPS).get(name) or _OPS.get(name)
    if operation is None or named.keys() - {"alpha", "rounding_mode"}:
        raise Declined(f"it uses {node.target}, which a kernel cannot compute on {dtype.array_name}")
    operands = [_cast(arg, dtype) for arg in args]
    if "alpha" in named:
        operands[1] *= named["alpha"]
    return operation(*operands)


def _clamped(value: Expr, step: str, end: Expr) -> Expr:
    """At the end itself the value keeps all the gradient. A maximum would share it out, or at 0 count as relu."""
    is_constant = end.op == "arith.constant"
    if not value.dtype.is_float or (is_constant and (end.value != 0 or step == "minimum")):
        return _OPS[step](value, end)
    is_past = value.compare("olt" if step == "maximum" else "ogt", end)
    return end.where(is_past if is_constant else is_past.apply("arith.ori", end.compare("une", end)), value)


def _by_type(floats: str, integers: str, booleans: str) -> Callable[[Expr, Expr], Expr]:
    def operation(left: Expr, right: Expr) -> Expr:
        return left.apply(
            f"arith.{floats if left.dtype.is_float else booleans if left.dtype == I1 else integers}", right
        )

    return operation


def _op(name: str) -> Callable[..., Expr]:
    return lambda first, *others: first.apply(name, *others)


def _is_rounded_up(left: Expr, right: Expr) -> Expr:
    """Whether dividing toward zero gives more than the floor."""
    rest = left.apply("arith.remsi", right)
    return rest.compare("ne", 0).apply("arith.andi", rest.apply("arith.xori", right).compare("slt", 0))


def _floor_divided(left: Expr, right: Expr) -> Expr:
    quotient = left.apply("arith.divsi", right)
    return (quotient - 1).where(_is_rounded_up(left, right), quotient)


def _remainder(left: Expr, right: Expr) -> Expr:
    rest = left.apply("arith.remsi", right)
    return (rest + right).where(_is_rounded_up(left, right), rest)


def _divided(left: Expr, right: Expr) -> Expr:
    """A score is divided by a constant with a multiplication, which takes a tenth of the instructions."""
    is_plain = right.op == "arith.constant" and 1e-30 < abs(right.value) < 1e30 and left.uses(product())
    return left * (1 / right.value) if is_plain else left.apply("arith.divf", right)


def _inverse(value: Expr) -> Expr:
    return constant(1, F32).apply("arith.divf", value)


def _negated(value: Expr) -> Expr:
    return value.apply("arith.negf")


_multiplied = _by_type("mulf", "muli", "andi")
_ALIASES = {
    **{f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")},
    **{"floordiv": "floor_divide", "mod": "remainder", "truediv": "div", "sym_max": "maximum", "sym_min": "minimum"},
    **{
        "sym_float": "to_copy",
        "local_scalar_dense": "to_copy",
        "bitwise_left_shift": "lshift",
        "bitwise_right_shift": "rshift",
    },
}
_COMPARISONS = {name: (f"s{name}", f"o{name}") for name in ("lt", "le", "gt", "ge")} | {
    "eq": ("eq", "oeq"),
    "ne": ("ne", "une"),
}
_OPS: dict[str, Callable[..., Expr]] = {
    "add": _by_type("addf", "addi", "ori"),
    "sub": operator.sub,
    "mul": _multiplied,
    "maximum": _by_type("maximumf", "maxsi", "ori"),
    "minimum": _by_type("minimumf", "minsi", "andi"),
    "relu": lambda value: _OPS["maximum"](value, constant(0, value.dtype)),
}
_INTEGER_OPS: dict[str, Callable[..., Expr]] = {
    **{name: _op(f"arith.{name}i") for name in ("and", "or", "xor")},
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda value: value),
    "not": lambda value: value.apply("arith.xori", 1 if value.dtype == I1 else -1),
    "neg": lambda value: constant(0, value.dtype) - value,
    "abs": _op("math.absi"),
    "sign": lambda value: value.apply("arith.maxsi", -1).apply("arith.minsi", 1),
    "lshift": _op("arith.shli"),
    "rshift": _op("arith.shrsi"),
    "floor_divide": _floor_divided,
    "trunc_divide": _op("arith.divsi"),
    "remainder": _remainder,
    "fmod": _op("arith.remsi"),
}
_FLOAT_OPS: dict[str, Callable[..., Expr]] = {
    **{
        name: _op(f"math.{name}")
        for name in ("ceil", "floor", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
    },
    "abs": _op("math.absf"),
    "round": _op("math.roundeven"),
    "pow": _op("math.powf"),
    "neg": _negated,
    "div": _divided,
    "reciprocal": _inverse,
    "floor_divide": lambda left, right: left.apply("arith.divf", right).apply("math.floor"),
    "exp2": partial(_op("math.powf"), constant(2, F32)),
    "log2": lambda value: value.apply("math.log") * math.log2(math.e),
    "log1p": lambda value: (value + 1).apply("math.log"),
    "sigmoid": lambda value: _inverse(_negated(value).apply("math.exp") + 1),
}
