"""Writes TOSA functions as text, with NumPy-like operators and broadcasting."""

import json
import math

import ml_dtypes
import numpy as np

from rockgen.core.extents import plain, symbol
from rockgen.core.polynomials import as_extent, as_size

DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
DTYPES |= {
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
}


def is_static(*sizes):
    return all(isinstance(size, int | np.integer) for size in sizes)


def _broadcast(*shapes):
    padded = [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
    axes = [set(sizes) - {1} or {1} for sizes in zip(*padded, strict=True)]
    return tuple(size for (size,) in axes)


class Function:
    def __init__(self, name="main"):
        self.name, self.arguments, self.inputs, self.lines, self.resources = name, [], [], [], []

    def argument(self, data, dtype, shape=None):
        """`data` is kept in `inputs`. With None, give a `shape`."""
        if data is not None:
            self.inputs.append(np.asarray(data).astype(DTYPES[dtype]))
            shape = self.inputs[-1].shape
        self.arguments.append(Value(self, f"%arg{len(self.arguments)}", shape, dtype))
        return self.arguments[-1]

    def op(self, name, operands, shape, dtype, attributes=""):
        result = Value(self, f"%{len(self.lines)}", shape, dtype)
        names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
        self.lines.append(f'{result.name} = "{name}"({names}) {{{attributes}}} : ({types}) -> {result.type}')
        return result

    def const(self, data, dtype, shape=None, resource=False):
        """With `shape`, a splat."""
        array = np.asarray(data).astype(DTYPES[dtype])
        shape = array.shape if shape is None else shape
        content = f'dense<"0x{array.tobytes().hex()}">'
        if dtype == "i1":
            content = f"dense<{str(array.tolist()).lower()}>"
        if resource:
            content = f"dense_resource<blob{len(self.resources)}>"
            self.resources.append(f'blob{len(self.resources)}: "0x08000000{array.tobytes().hex()}"')
        return self.op("tosa.const", [], shape, dtype, f"values = {content} : {Value(self, '', shape, dtype).type}")

    def shape(self, sizes):
        sizes = [int(size) for size in sizes]
        return self.op("tosa.const_shape", [], sizes, None, f"values = dense<{sizes}> : tensor<{len(sizes)}xindex>")

    def arange(self, count, dtype="i32"):
        return self.const(np.arange(count), dtype)

    def text(self, *results):
        arguments = ", ".join(f"{x.name}: {x.type}" for x in self.arguments)
        names, types = ", ".join(x.name for x in results), ", ".join(x.type for x in results)
        body = "\n  ".join([*self.lines, f"return {names} : {types}"])
        blobs = f"{{-# dialect_resources: {{builtin: {{{', '.join(self.resources)}}}}} #-}}\n" * bool(self.resources)
        return f"func.func @{self.name}({arguments}) -> ({types}) {{\n  {body}\n}}\n{blobs}"


class Inputs(Function):
    """With seeded random arguments."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def data(self, *shape, dtype="f32"):
        return self.argument(self.random.uniform(-1, 1, shape), dtype)

    def qkv(self, dtype="f32"):
        return self.data(2, 3, 8, dtype=dtype), self.data(2, 6, 8, dtype=dtype), self.data(2, 6, 8, dtype=dtype)


class Dynamic(Inputs):
    """Its sizes are scalars, and the graph has `?` for them. With `at`, they are those numbers instead.

    A graph that is not `described` has no rock.shape, and computes its shapes with TOSA's ops.
    """

    def __init__(self, described=True, at=None):
        super().__init__()
        self.described, self.at, self.scalars = described, at, {}

    def length(self, name, high=2**30):
        if self.at:
            return self.at[name]
        return as_size(self.scalars.setdefault(name, symbol(name, low=1, high=high, typical=64)))

    def data(self, *shape, dtype="f32"):
        return super().data(*shape, dtype=dtype) if self.at else self.argument(None, dtype, shape)

    def integers(self, values, *shape, dtype="i32"):
        return self.argument(np.resize(values, shape) if self.at else None, dtype, shape)

    def op(self, name, operands, shape, dtype, attributes=""):
        if dtype and not is_static(*shape) and self.described:
            attributes = ", ".join(filter(None, [attributes, f"rock.shape = {_spelt(shape)}"]))
        return super().op(name, operands, shape, dtype, attributes)

    def shape(self, sizes):
        if is_static(*sizes) or self.described:
            return super().shape([size if is_static(size) else 1 for size in sizes])
        return self.op("tosa.concat_shape", [self._dim(plain(as_extent(size))) for size in sizes], sizes, None)

    def _dim(self, extent):
        if isinstance(extent, int):
            return self.shape([extent])
        if isinstance(extent, tuple):
            name = {"+": "add", "-": "sub", "*": "mul", "floordiv": "div_floor"}[extent[0]]
            return self.op(f"tosa.{name}_shape", [self._dim(side) for side in extent[1:]], [1], None)
        size = self.length(extent)
        holder = next(x for x in self.arguments if size in x.shape)
        return self.op("tosa.dim", [holder], [1], None, f"axis = {holder.shape.index(size)} : i32")

    def arange(self, count, dtype="i64"):
        return super().arange(count, dtype) if self.at else self.op("rock.iota", [], [count], "i64").cast(dtype)

    def number(self, size, dtype="i64"):
        if self.at:
            return self.const([size], dtype)
        return self.op("rock.size", [], [1], "i64", f"value = {_spelt(size)}").cast(dtype)

    def text(self, *results):
        text = super().text(*results)
        if self.at or not self.described:
            return text
        arguments = [f"{x.name}: {x.type} {{rock.shape = {_spelt(x.shape)}}}" for x in self.arguments]
        for name, scalar in self.scalars.items():
            arguments.append(
                f'%{name}: i32 {{rock.name = "{name}", rock.range = [1, {scalar.high}], rock.typical = 64}}'
            )
        return f"func.func @{self.name}({', '.join(arguments)}{text[text.index(') -> (') :]}"


def _spelt(sizes):
    extents = [plain(as_extent(size)) for size in sizes] if isinstance(sizes, tuple | list) else plain(as_extent(sizes))
    return json.dumps(extents)


class Value:
    def __init__(self, function, name, shape, dtype):
        self.function, self.name, self.shape, self.dtype = function, name, tuple(shape), dtype
        self.rank = len(self.shape)
        self.type = (
            f"tensor<{''.join(f'{size}x' if is_static(size) else '?x' for size in shape)}{dtype}>"
            if dtype
            else f"!tosa.shape<{self.rank}>"
        )

    def map(self, name, *others, dtype=None, attributes=""):
        """An elementwise op, where the others may be numbers or have a lower rank."""
        last = next(x for x in (*others[::-1], self) if isinstance(x, Value))
        operands = [x if isinstance(x, Value) else self.function.const(x, last.dtype) for x in (self, *others)]
        shape = _broadcast(*(x.shape for x in operands))
        operands = [x.reshape(*[1] * (len(shape) - x.rank), *x.shape) for x in operands]
        if name == "mul":
            operands.append(self.function.const([0], "i8"))
        return self.function.op(f"tosa.{name}", operands, shape, dtype or last.dtype, attributes)

    def like(self, other):
        return other if isinstance(other, Value) else self.function.const(other, self.dtype, [1] * self.rank)

    def __add__(self, other):
        return self.map("add", self.like(other))

    def __sub__(self, other):
        return self.map("sub", self.like(other))

    def __rsub__(self, other):
        return self.like(other) - self

    def __mul__(self, other):
        return self.map("mul", self.like(other))

    def __truediv__(self, other):
        return self * self.like(other).map("reciprocal")

    def __gt__(self, other):
        return self.map("greater", self.like(other), dtype="i1")

    def __ge__(self, other):
        return self.map("greater_equal", self.like(other), dtype="i1")

    def __lt__(self, other):
        return self.like(other) > self

    def __le__(self, other):
        return self.like(other) >= self

    def equals(self, other):
        return self.map("equal", self.like(other), dtype="i1")

    def __and__(self, other):
        return self.map("logical_and", other)

    def __or__(self, other):
        return self.map("logical_or", other)

    def __invert__(self):
        return self.map("logical_not")

    def __matmul__(self, other):
        *batch, rows, depth = self.shape
        count, columns = math.prod(batch), other.shape[-1]
        zero = self.function.const([0], self.dtype)
        operands = [self.reshape(count, rows, depth), other.reshape(count, depth, columns), zero, zero]
        product = self.function.op(
            "tosa.matmul", operands, (count, rows, columns), {"i8": "i32"}.get(self.dtype, "f32")
        )
        return (product if self.dtype == "i8" else product.cast(self.dtype)).reshape(*batch, rows, columns)

    def minimum(self, other):
        return self.map("minimum", self.like(other))

    def maximum(self, other):
        return self.map("maximum", self.like(other))

    def fill(self, hidden, value=-math.inf):
        return hidden.map("select", self.like(value), self)

    def cast(self, dtype):
        return self if dtype == self.dtype else self.function.op("tosa.cast", [self], self.shape, dtype)

    def reshape(self, *shape):
        shape = [math.prod(self.shape) // -math.prod(shape) if size == -1 else size for size in shape]
        if tuple(shape) == self.shape:
            return self
        return self.function.op("tosa.reshape", [self, self.function.shape(shape)], shape, self.dtype)

    def permute(self, *order):
        perms = f"perms = array<i32: {', '.join(map(str, order))}>"
        return self.function.op("tosa.transpose", [self], [self.shape[axis] for axis in order], self.dtype, perms)

    @property
    def mT(self):
        return self.permute(*range(self.rank - 2), self.rank - 1, self.rank - 2)

    def tile(self, *multiples):
        shape = [size * multiple for size, multiple in zip(self.shape, multiples, strict=True)]
        return self.function.op("tosa.tile", [self, self.function.shape(multiples)], shape, self.dtype)

    def times_ones(self, *shape):
        """A broadcast as MIGraphX writes it."""
        return self * self.function.const(1, self.dtype, shape)

    def slice(self, axis, start, size):
        starts = [start * (number == axis) for number in range(self.rank)]
        shape = [size if number == axis else old for number, old in enumerate(self.shape)]
        operands = [self, self.function.shape(starts), self.function.shape(shape)]
        start = f"rock.start = {_spelt(starts)}" if not is_static(start) and self.function.described else ""
        return self.function.op("tosa.slice", operands, shape, self.dtype, start)

    def concat(self, *others, axis=-1):
        axis %= self.rank
        shape = [*self.shape[:axis], sum(x.shape[axis] for x in (self, *others)), *self.shape[axis + 1 :]]
        return self.function.op("tosa.concat", [self, *others], shape, self.dtype, f"axis = {axis} : i32")

    def pad(self, *sides, value=0):
        """Before and after each axis in turn."""
        shape = list(map(sum, zip(self.shape, sides[::2], sides[1::2], strict=True)))
        operands = [self, self.function.shape(sides), self.function.const([value], self.dtype)]
        return self.function.op("tosa.pad", operands, shape, self.dtype)

    def reverse(self, axis):
        return self.function.op("tosa.reverse", [self], self.shape, self.dtype, f"axis = {axis} : i32")

    def scatter(self, indices, new):
        return self.function.op("tosa.scatter", [self, indices, new], self.shape, self.dtype)

    def argmax(self, axis):
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return self.function.op("tosa.argmax", [self], shape, "i32", f"axis = {axis} : i32")

    def repeat(self, count, axis):
        """Each element `count` times in a row."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        spread = self.reshape(-1, 1, math.prod(after)).tile(1, count, 1)
        return spread.reshape(*before, self.shape[axis] * count, *after)

    def take(self, indices):
        """Along the first axis."""
        rows, indices, shape = self.reshape(1, self.shape[0], -1), indices.cast("i32"), indices.shape + self.shape[1:]
        taken = (1, math.prod(indices.shape), rows.shape[2])
        return self.function.op("tosa.gather", [rows, indices.reshape(1, -1)], taken, self.dtype).reshape(*shape)

    def reduce(self, name, axis=-1):
        axis %= self.rank
        shape = [1 if number == axis else size for number, size in enumerate(self.shape)]
        return self.function.op(f"tosa.reduce_{name}", [self], shape, self.dtype, f"axis = {axis} : i32")

    def softmax(self, axis=-1):
        weights = (self - self.reduce("max", axis)).map("exp")
        return weights / weights.reduce("sum", axis)

    def logsumexp(self):
        largest = self.reduce("max")
        return (self - largest).map("exp").reduce("sum").map("log") + largest
