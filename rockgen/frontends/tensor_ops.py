"""The tensor ops from which graph front ends build TOSA, with no MLIR. `tosa_text` prints them.

An extent is an int, a `core.polynomials` size or a sympy expression. The ops trust their arguments, so a front end
checks a file's shapes first. TOSA has no unsigned integers: they are printed signless, and the ops here make up for it.
"""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from rockgen.core.dtypes import F32, F64, I1, I8, I32, I64, INTEGER_OF_SIZE, DType
from rockgen.errors import require

ELIDED = "dense_resource"
_COMPARISONS = ("equal", "greater", "greater_equal")
_SIGNED_OPS = ("greater", "greater_equal", "maximum", "minimum", "intdiv", "abs")
_ATTRIBUTES = {"arithmetic_right_shift": "round = false"}


@dataclass(frozen=True, eq=False)
class Value:
    """The result of one op."""

    op: str
    shape: tuple[Any, ...]
    dtype: DType | None  # None for a shape operand.
    operands: tuple[Value, ...] = ()
    attributes: str = ""
    extents: dict[str, Any] = field(default_factory=dict)  # The attributes that hold an extent, or a list of them.
    given: Any = None  # A constant's elements, or the op's order, starts or axis, for those who compute it ahead.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> DType:
        assert self.dtype is not None
        return self.dtype

    @property
    def root(self) -> Value:
        """The first value that has the same elements in the same order."""
        return self.operands[0] if self.op == "tosa.reshape" else self


def _extents(shape: Sequence[Any]) -> tuple[Any, ...]:
    """In a normal form, so that equal extents compare equal."""
    expanded = (extent.expand() if hasattr(extent, "expand") else extent for extent in shape)
    return tuple(int(extent) if is_static(extent) else extent for extent in expanded)


def is_static(extent: Any) -> bool:
    return isinstance(extent, int | np.integer) or getattr(extent, "is_Integer", False)


def signless(dtype: DType) -> DType:
    return INTEGER_OF_SIZE[dtype.size] if dtype.is_unsigned else dtype


def argument(shape: Sequence[Any], dtype: DType) -> Value:
    return Value("argument", _extents(shape), dtype)


def constant(elements: Any, dtype: DType) -> Value:
    """A number has rank 0."""
    with np.errstate(over="ignore"):
        array = np.asarray(elements).astype(dtype.numpy)
    flat = array.reshape(-1)
    text = json.dumps(array.tolist()) if dtype == I1 else f'"0x{flat.tobytes().hex()}"'
    shape = _extents(array.shape)
    attributes = f"values = dense<{text}> : {type_text(shape, dtype)}"
    return Value("tosa.const", shape, dtype, attributes=attributes, given=array)


def weights(array: np.ndarray, dtype: DType) -> Value:
    """A constant whose elements stay out of the text. `Function.elided` says where they go once that is parsed."""
    attributes = f"values = {ELIDED}<weights{id(array)}> : {type_text(array.shape, dtype)}"
    return Value("tosa.const", array.shape, dtype, attributes=attributes, given=array)


def iota(extent: Any) -> Value:
    return Value("rock.iota", _extents([extent]), I64)


def size(extent: Any) -> Value:
    return Value("rock.size", (1,), I64, extents={"value": extent})


def _shape(extents: Sequence[Any], placeholder: int = 1) -> Value:
    numbers = [extent if is_static(extent) else placeholder for extent in _extents(extents)]
    values = f"dense<{numbers or ''}> : tensor<{len(numbers)}xindex>"
    return Value("tosa.const_shape", (len(numbers),), None, attributes=f"values = {values}")


def reshape(value: Value, shape: Sequence[Any]) -> Value:
    shape, root = _extents(shape), value.root
    return root if root.shape == shape else Value("tosa.reshape", shape, value.dtype, (root, _shape(shape)))


def with_rank(value: Value, rank: int) -> Value:
    return reshape(value, [*[1] * (rank - value.rank), *value.shape])


def transpose(value: Value, order: Sequence[int]) -> Value:
    shape = tuple(value.shape[axis] for axis in order)
    if (moved := [axis for axis in order if value.shape[axis] != 1]) == sorted(moved):
        return reshape(value, shape)
    permutation = f"perms = array<i32: {', '.join(map(str, order))}>"
    return Value("tosa.transpose", shape, value.dtype, (value,), permutation, given=order)


def tile(value: Value, multiples: Sequence[Any]) -> Value:
    value = with_rank(value, len(multiples))
    if all(multiple == 1 for multiple in multiples):
        return value
    shape = _extents([own * multiple for own, multiple in zip(value.shape, multiples, strict=True)])
    return Value("tosa.tile", shape, value.dtype, (value, _shape(multiples)))


def expand(value: Value, shape: Sequence[Any]) -> Value:
    value = with_rank(value, len(shape))
    return tile(value, [wanted if own == 1 else 1 for own, wanted in zip(value.shape, shape, strict=True)])


def narrow(value: Value, axis: int, start: Any, length: Any, step: int = 1) -> Value:
    shape = _extents([*value.shape[:axis], length, *value.shape[axis + 1 :]])
    if shape == value.shape:
        return value
    starts = _extents([start if number == axis else 0 for number in range(value.rank)])
    named = {} if is_static(starts[axis]) else {"rock.start": starts}
    if step != 1:
        named["rock.steps"] = _extents([step if number == axis else 1 for number in range(value.rank)])
    operands = value, _shape(starts, 0), _shape(shape)
    return Value("tosa.slice", shape, value.dtype, operands, extents=named, given=starts)


def _along(op: str, shape: tuple[Any, ...], operands: Sequence[Value], axis: int) -> Value:
    return Value(op, shape, operands[0].dtype, tuple(operands), f"axis = {axis} : i32", given=axis)


def reverse(value: Value, axis: int) -> Value:
    return _along("tosa.reverse", value.shape, [value], axis)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    first = parts[0]
    shape = _extents([*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]])
    return first if len(parts) == 1 else _along("tosa.concat", shape, parts, axis)


def pad(value: Value, axis: int, count: int) -> Value:
    """With this many zeros at the end of an axis."""
    shape = _extents([*value.shape[:axis], value.shape[axis] + count, *value.shape[axis + 1 :]])
    padding = _shape([count if place == 2 * axis + 1 else 0 for place in range(2 * value.rank)])
    return Value("tosa.pad", shape, value.dtype, (value, padding, constant([0], value.type))) if count else value


def gather(rows: Value, index: Value) -> Value:
    """`rows[index]`, for an index that is in range."""
    values = reshape(rows, [1, rows.shape[0], prod(rows.shape[1:])])
    flat = reshape(index, [1, prod(index.shape)])
    gathered = Value("tosa.gather", (1, flat.shape[1], values.shape[2]), rows.dtype, (values, flat))
    return reshape(gathered, [*index.shape, *rows.shape[1:]])


def scatter(old: Value, index: Value, new: Value) -> Value:
    """`old` [N, K, C] with the rows `new` [N, W, C] at `index` [N, W], which is in range."""
    return Value("tosa.scatter", old.shape, old.dtype, (old, index, new))


def cast(value: Value, dtype: DType) -> Value:
    """A float goes to the nearest integer that the type has, ties to even. An integer wraps around."""
    if value.dtype == dtype:
        return value
    if value.type.is_unsigned:
        keeps_bits = not dtype.is_float and dtype.bits <= value.type.bits
        return cast(_reinterpreted(value, signless(value.type)) if keeps_bits else _widened(value), dtype)
    if dtype.is_unsigned:
        if value.type.is_float:
            value = clip(cast(value, _wider(dtype)), 0, 2**dtype.bits - 1)
        return _reinterpreted(cast(value, signless(dtype)), dtype)
    return Value("tosa.cast", value.shape, dtype, (value,))


def _reinterpreted(value: Value, dtype: DType) -> Value:
    return Value("tosa.identity", value.shape, dtype, (value,))


def _wider(unsigned: DType) -> DType:
    require(unsigned.bits < 64, "ui64 can only be moved, added, multiplied and cast to other integers")
    return I32 if unsigned.bits < 32 else I64


def _widened(value: Value) -> Value:
    """An unsigned value in a signed type that holds it."""
    extended = cast(_reinterpreted(value, signless(value.type)), _wider(value.type))
    return elementwise("bitwise_and", extended, 2**value.type.bits - 1)


def broadcast_shape(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    rank = max(map(len, shapes))
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return tuple(next((extent for extent in extents if extent != 1), 1) for extents in zip(*padded, strict=True))


def fits(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    """Whether it broadcasts to `whole`."""
    aligned = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(own in (1, wanted) for own, wanted in aligned)


def checked_axis(axis: int, rank: int) -> int:
    """A negative one counts from the end."""
    require(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    return axis % rank


def require_alike(*values: Value) -> None:
    types = [value.type for value in values]
    require(len(set(types)) == 1, f"its operands must have one element type, got {types}")


def require_floats(*types: DType) -> None:
    require(all(dtype.is_float for dtype in types), f"it takes floats, got {list(types)}")


def elementwise(name: str, *given: Value | float) -> Value:
    """A number takes the type of the other operands, of which a select's condition is none."""
    dtype = next(item.type for item in given[name == "select" :] if isinstance(item, Value))
    values = [item if isinstance(item, Value) else constant(item, dtype) for item in given]
    if dtype.is_unsigned and name in _SIGNED_OPS:
        return cast(elementwise(name, *map(_widened, values)), I1 if name in _COMPARISONS else dtype)
    shape = broadcast_shape(*(value.shape for value in values))
    operands = [with_rank(value, len(shape)) for value in values]
    operands += {"mul": [constant([0], I8)], "negate": [constant([0], dtype)] * 2}.get(name, [])
    dtype = I1 if name in _COMPARISONS else dtype
    return Value(f"tosa.{name}", shape, dtype, tuple(operands), _ATTRIBUTES.get(name, ""))


def divide(left: Value, right: Value) -> Value:
    """A quotient of integers is rounded towards zero."""
    if left.type.is_float:
        return elementwise("mul", left, elementwise("reciprocal", right))
    if left.type.bits < 32:
        return cast(divide(cast(left, I32), cast(right, I32)), left.type)
    return elementwise("intdiv", left, right)


def square_root(value: Value) -> Value:
    return elementwise("reciprocal", elementwise("rsqrt", value))


def clip(value: Value, low: Value | float, high: Value | float) -> Value:
    return elementwise("minimum", elementwise("maximum", value, low), high)


def reduce_axis(name: str, value: Value, axis: int) -> Value:
    if value.type.is_unsigned and name in ("max", "min"):
        return cast(reduce_axis(name, _widened(value), axis), value.type)
    shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
    return _along(f"tosa.reduce_{name}", shape, [value], axis)


def argmax(value: Value, axis: int) -> Value:
    """The first place of the maximum, in i32. The axis is dropped."""
    found = _along("tosa.argmax", (*value.shape[:axis], *value.shape[axis + 1 :]), [value], axis)
    return replace(found, dtype=I32)


def softmax(value: Value, axis: int) -> Value:
    weights = elementwise("exp", elementwise("sub", value, reduce_axis("max", value, axis)))
    return divide(weights, reduce_axis("sum", weights, axis))


def matmul(left: Value, right: Value, dtype: DType | None = None, attributes: str = "") -> Value:
    """The leading axes broadcast. It sums in 32 bits or more, and gives `dtype`, or else the operands' type."""
    batch, zero = broadcast_shape(left.shape[:-2], right.shape[:-2]), constant([0], left.type)
    left, right = (
        reshape(expand(item, [*batch, *item.shape[-2:]]), [prod(batch), *item.shape[-2:]]) for item in (left, right)
    )
    shape, sums = (*left.shape[:2], right.shape[2]), F64 if left.type == F64 else F32 if left.type.is_float else I32
    product = Value("tosa.matmul", shape, sums, (left, right, zero, zero), attributes)
    return reshape(cast(product, dtype or left.type), [*batch, *product.shape[1:]])


def type_text(shape: Sequence[Any], dtype: DType | None) -> str:
    if dtype is None:
        return f"!tosa.shape<{shape[0]}>"
    return f"tensor<{''.join(f'{extent}x' if is_static(extent) else '?x' for extent in shape)}{signless(dtype)}>"


def postorder(roots: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """What the roots need, operands first, without what is known."""
    found: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            found[value] = None
        elif value not in found and value not in known:
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(found)
