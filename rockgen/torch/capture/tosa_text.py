"""TOSA with symbolic shapes, built and printed with no MLIR. The text is the key of a cached match."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import sympy  # type: ignore[import-untyped]

from rockgen.core.dtypes import F32, I1, I8, I64, DType
from rockgen.torch.capture.sizes import Symbols, plain_extent

ONE = sympy.Integer(1)
_COMPARISONS = ("equal", "greater", "greater_equal")
_TYPICAL = 4096


@dataclass(frozen=True, eq=False)
class Value:
    """The result of one op. Its extents are sympy expressions."""

    op: str
    shape: tuple[Any, ...]
    dtype: DType | None  # None for a shape operand.
    operands: tuple[Value, ...] = ()
    attributes: str = ""
    extents: dict[str, Any] = field(default_factory=dict)  # The attributes that hold an extent, or a list of them.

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
    return tuple(map(sympy.expand, shape))


def argument(shape: Sequence[Any], dtype: DType) -> Value:
    return Value("argument", _extents(shape), dtype)


def constant(elements: Any, dtype: DType) -> Value:
    """A number has rank 0."""
    with np.errstate(over="ignore"):
        array = np.asarray(elements).astype(dtype.numpy)
    flat = array.reshape(-1)
    text = json.dumps(array.tolist()) if dtype == I1 else f'"0x{flat.tobytes().hex()}"'
    shape = _extents(array.shape)
    return Value("tosa.const", shape, dtype, attributes=f"values = dense<{text}> : {_type(shape, dtype)}")


def iota(extent: Any) -> Value:
    return Value("rock.iota", _extents([extent]), I64)


def size(extent: Any) -> Value:
    return Value("rock.size", (ONE,), I64, extents={"value": extent})


def _shape(extents: Sequence[Any], placeholder: int = 1) -> Value:
    numbers = [int(extent) if extent.is_Integer else placeholder for extent in _extents(extents)]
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
    return Value("tosa.transpose", shape, value.dtype, (value,), permutation)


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
    named = {} if starts[axis].is_Integer else {"rock.start": starts}
    if step != 1:
        named["rock.steps"] = _extents([step if number == axis else 1 for number in range(value.rank)])
    return Value("tosa.slice", shape, value.dtype, (value, _shape(starts, 0), _shape(shape)), extents=named)


def reverse(value: Value, axis: int) -> Value:
    return Value("tosa.reverse", value.shape, value.dtype, (value,), f"axis = {axis} : i32")


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0]
    first = parts[0]
    shape = _extents([*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]])
    return first if len(parts) == 1 else Value("tosa.concat", shape, first.dtype, tuple(parts), f"axis = {axis} : i32")


def gather(rows: Value, index: Value) -> Value:
    """`rows[index]`, for an index that is in range."""
    values = reshape(rows, [1, rows.shape[0], prod(rows.shape[1:])])
    flat = reshape(index, [1, prod(index.shape)])
    gathered = Value("tosa.gather", (ONE, flat.shape[1], values.shape[2]), rows.dtype, (values, flat))
    return reshape(gathered, [*index.shape, *rows.shape[1:]])


def cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else Value("tosa.cast", value.shape, dtype, (value,))


def broadcast_shape(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    rank = max(map(len, shapes))
    padded = [[*[ONE] * (rank - len(shape)), *shape] for shape in shapes]
    return tuple(next((extent for extent in extents if extent != 1), ONE) for extents in zip(*padded, strict=True))


def elementwise(name: str, *given: Value | float) -> Value:
    """A number takes the type of the other operands, of which a select's condition is none."""
    dtype = next(item.type for item in given[name == "select" :] if isinstance(item, Value))
    values = [item if isinstance(item, Value) else constant(item, dtype) for item in given]
    shape = broadcast_shape(*(value.shape for value in values))
    operands = [with_rank(value, len(shape)) for value in values]
    operands += {"mul": [constant([0], I8)], "negate": [constant([0], dtype)] * 2}.get(name, [])
    return Value(f"tosa.{name}", shape, I1 if name in _COMPARISONS else dtype, tuple(operands))


def reduce_axis(name: str, value: Value, axis: int) -> Value:
    shape = (*value.shape[:axis], ONE, *value.shape[axis + 1 :])
    return Value(f"tosa.reduce_{name}", shape, value.dtype, (value,), f"axis = {axis} : i32")


def matmul(left: Value, right: Value) -> Value:
    """The leading axes broadcast. It sums in f32, and gives the operands' type."""
    batch, zero = broadcast_shape(left.shape[:-2], right.shape[:-2]), constant([0], left.type)
    left, right = (
        reshape(expand(item, [*batch, *item.shape[-2:]]), [prod(batch), *item.shape[-2:]]) for item in (left, right)
    )
    product = Value("tosa.matmul", (*left.shape[:2], right.shape[2]), F32, (left, right, zero, zero))
    return reshape(cast(product, left.type), [*batch, *product.shape[1:]])


def _type(shape: Sequence[Any], dtype: DType | None) -> str:
    if dtype is None:
        return f"!tosa.shape<{shape[0]}>"
    return f"tensor<{''.join(f'{extent}x' if extent.is_Integer else '?x' for extent in shape)}{dtype}>"


class Function:
    """What `result` needs, in a normal form: values and symbols are numbered as they are first used."""

    def __init__(self, result: Value, symbols: Symbols) -> None:
        values = _postorder(result)
        extents = [extent for value in values for extent in value.shape if value.dtype]
        extents += [item for value in values for item in sympy.flatten(value.extents.values())]
        by_input = list(symbols.nodes).index
        self.symbols = list(dict.fromkeys(s for item in extents for s in sorted(item.free_symbols, key=by_input)))
        self.names = {symbol: f"n{number}" for number, symbol in enumerate(self.symbols)}
        self.numbers: dict[Value, int] = {}  # Each op's location has its number.
        arguments = [value for value in values if value.op == "argument"]
        signature = []
        lines: dict[str, int] = {}
        for number, value in enumerate(arguments):
            self.numbers[value] = number
            signature.append(f'%v{number}: {self._described(value, f"v{number}")} loc("{number}")')
        for symbol, name in self.names.items():
            (low, high), factor = symbols.limits(symbol), symbols.factors.get(symbol, 1)
            typical = min(max(_TYPICAL, low), high)
            limits = f"rock.range = [{low}, {high}], rock.typical = {typical}, rock.multiple_of = {factor}"
            signature.append(f'%{name}: i64 {{rock.name = "{name}", {limits}}}')
        for value in values:
            if value.op != "argument":
                self.numbers[value] = lines.setdefault(self._line(value), len(arguments) + len(lines))
        body = "".join(f'  %v{number} = {line} loc("{number}")\n' for line, number in lines.items())
        end = f"return %v{self.numbers[result]} : {_type(result.shape, result.dtype)}"
        self.text = f"func.func @attention({', '.join(signature)}) -> ({self._described(result)}) {{\n{body}  {end}\n}}"

    def plain(self, extents: Any) -> Any:
        return list(map(self.plain, extents)) if isinstance(extents, tuple) else plain_extent(extents, self.names)

    def _described(self, value: Value, name: str = "out") -> str:
        shape = json.dumps(self.plain(value.shape))
        return f'{_type(value.shape, value.dtype)} {{rock.name = "{name}", rock.shape = {shape}}}'

    def _line(self, value: Value) -> str:
        has_shape = value.op == "rock.iota" or not _is_static(value)
        extents = value.extents | ({"rock.shape": value.shape} if has_shape else {})
        attributes = [value.attributes] * bool(value.attributes)
        attributes += [f"{name} = {json.dumps(self.plain(extent))}" for name, extent in extents.items()]
        operands = ", ".join(f"%v{self.numbers[operand]}" for operand in value.operands)
        types = ", ".join(_type(operand.shape, operand.dtype) for operand in value.operands)
        return f'"{value.op}"({operands}) {{{", ".join(attributes)}}} : ({types}) -> {_type(value.shape, value.dtype)}'


def _is_static(value: Value) -> bool:
    return value.dtype is None or all(extent.is_Integer for extent in value.shape)


def _postorder(root: Value) -> list[Value]:
    found: dict[Value, None] = {}
    stack = [(root, False)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            found[value] = None
        elif value not in found:
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(found)
