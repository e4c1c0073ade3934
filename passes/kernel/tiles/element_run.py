"""A tensor expression on a run of neighbouring elements, with accesses as wide as their positions allow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import F8_E5M2, F32, FP8_TYPES, I1, I8, I32, INDEX_TYPES, DType
from rockgen.core.expr import LOOKUPS, Expr
from rockgen.core.extents import common_factor, power_factor
from rockgen.core.runs import Run, position_run, run_along, runs_of
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.ir.pointers import SizeTensor, Tensor
from rockgen.passes.kernel.ir.values import Val, absolute, clamp, constant, select, vector
from rockgen.passes.kernel.isa.base import Isa, rounded
from rockgen.passes.kernel.isa.expressions import look_up, operate, unless_empty
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.byte_arithmetic import widened_byte

_E5M2_OVERFLOW = 61440  # Half a step above the largest number.
# A node's value for each element, or one value where all have the same. fp8 comes as bytes.
Known = dict[Expr, list[Val]]


class ElementRun:
    """`length` neighbours along `axis`. They all exist, and start at a multiple of `length`, a power of two."""

    def __init__(self, frame: Frame, expression: TensorExpr, axis: int, length: int) -> None:
        self._isa, self._expression, self._axis, self._length = frame.isa, expression, axis, length
        self._tensors = [frame.tensor(view) for view in expression.inputs]
        sizes = {at: tensor.extent for at, tensor in enumerate(self._tensors) if isinstance(tensor, SizeTensor)}
        self._runs = runs_of(expression, axis, length, sizes)
        self.run = self._runs[expression.value]  # Of the expression's own values.

    def loads(self, coordinates: Sequence[Val]) -> list[Val]:
        """What `values` reads, look-ups aside, so that it can be fetched ahead."""
        return [piece for number in self._expression.broadcast_inputs for piece in self._load(number, coordinates)]

    def values(
        self,
        coordinates: Sequence[Val],
        given: Mapping[Expr, Sequence[Val]] | None = None,
        loaded: Sequence[Val] | None = None,
    ) -> list[Val]:
        """`coordinates` are the first element's. `given` has the values of nodes such as the product."""
        known: Known = {node: list(values) for node, values in (given or {}).items()}
        pieces = iter(loaded or ())
        for number, view in self._expression.broadcast_inputs.items() if loaded is not None else ():
            known[Expr("input", view.dtype, value=number)] = self._access(number).elements(pieces)
        return self.evaluate(self._expression.value, coordinates, known)

    def evaluate(self, root: Expr, coordinates: Sequence[Val], known: Known) -> list[Val]:
        """Any node of the expression. What is not yet `known` is added there."""
        stack = [root]
        while stack:
            if (node := stack[-1]) in known:
                stack.pop()
            elif missing := [arg for arg in node.args if arg not in known]:
                stack += reversed(missing)
            elif node.op == "arith.sitofp" and (node.args[0].dtype, node.dtype) == (I8, F32):
                known[node] = [self._byte_as_float(node.args[0], known, at) for at in range(len(known[node.args[0]]))]
            else:
                known[node] = self._compute(node, [known[arg] for arg in node.args], coordinates)
        return self._for_each(known[root])

    def _byte_as_float(self, node: Expr, known: Known, at: int) -> Val:
        return self._isa.byte_to_f32(widened_byte(node, lambda inner: self._for_each(known[inner])[at]))

    def _for_each(self, values: list[Val]) -> list[Val]:
        return values * (self._length // len(values))

    def _compute(self, node: Expr, args: list[list[Val]], coordinates: Sequence[Val]) -> list[Val]:
        if node.op == "input":
            return self._access(node.value).elements(iter(self._load(node.value, coordinates)))
        if node.op in LOOKUPS:
            return self._look_up(node, args)
        if node.op == "arith.extf" and node.args[0].dtype in FP8_TYPES:
            return [value.to(node.dtype) for value in _from_fp8(self._isa, args[0], node.args[0].dtype)]
        if node.op == "arith.truncf" and node.dtype in FP8_TYPES:
            return [_to_fp8(value.to(F32), node.dtype) for value in args[0]]
        if _is_sigmoid(node):  # An exact division would branch for divisors that cannot occur.
            return list(map(self._isa.reciprocal, args[1]))
        if node.op == "index":
            first = next(value for axis, value in enumerate(coordinates) if coordinate(axis) == node)
        elif node.op == "arith.constant":
            first = constant(node.value, node.dtype)
        elif self._runs[node] is not None or all(len(values) == 1 for values in args):
            first = operate(self._isa, node, [values[0] for values in args])
        else:
            return [operate(self._isa, node, each) for each in zip(*map(self._for_each, args), strict=True)]
        run = self._runs[node]
        return [first] if run is None or run.is_uniform else [first + (at - run.offsets[0]) for at in run.offsets]

    def _access(self, number: int) -> _Access:
        tensor = self._tensors[number]
        return _Access(self._isa, tensor, run_along(tensor.operand, self._axis, self._length), self._length)

    def _load(self, number: int, coordinates: Sequence[Val]) -> list[Val]:
        tensor, access = self._tensors[number], self._access(number)
        if isinstance(tensor, SizeTensor):
            return list(tensor.load_from(tensor.pointer))
        if access.run is not None:
            return access.load(coordinates)
        return [piece for each in _neighbours(coordinates, self._axis, self._length) for piece in access.load(each)]

    def _look_up(self, node: Expr, args: list[list[Val]]) -> list[Val]:
        """A run that lies outside the table reads the nearest run inside."""
        tensor, wraps = self._tensors[node.value], node.op == "wrapping_lookup"
        runs, shape = [self._runs[arg] for arg in node.args], tensor.operand.shape
        if all(len(values) == 1 for values in args):
            return [look_up(tensor, [values[0] for values in args], wraps)]
        blocks = [run and run.block_within(common_factor(size)) for run, size in zip(runs, shape, strict=True)]
        access = _Access(
            self._isa, tensor, None if wraps else position_run(tensor.operand.layout, blocks), self._length
        )
        if access.run is None:
            return [look_up(tensor, each, wraps) for each in zip(*map(self._for_each, args), strict=True)]
        first = []
        for values, block, size in zip(args, blocks, shape, strict=True):
            assert block is not None
            last = constant(size - block.factor, values[0].dtype)
            first.append((clamp(values[0] - block.offsets[0], 0, last) + block.offsets[0]).to(I32))
        return access.elements(iter(unless_empty(tensor, lambda: access.load(first))))


class _Access:
    """The aligned pieces of a tensor that hold a run of positions. With no run, each element is a piece."""

    def __init__(self, isa: Isa, tensor: Tensor, run: Run | None, length: int) -> None:
        self._isa, self._tensor, self.run, self._length = isa, tensor, run, length
        self._offsets, self._width, view = (run.offsets if run else (0,)), 1, tensor.operand
        if run is not None:
            widest = power_factor(run.factor, max(min(view.alignment, VECTOR_BYTES) // view.dtype.size, 1))
            # Indices need only their natural alignment, so that they may be a slice.
            widths = [1 << bit for bit in range(widest.bit_length() * (view.dtype not in INDEX_TYPES))] or [1]
            self._width = min(filter(self._is_inside, widths), key=lambda width: (len(self._starts(width)), width))

    @property
    def _is_in_words(self) -> bool:
        return self._tensor.dtype == I8 and self._width >= 4

    def _split(self, piece: Val) -> Any:
        return [byte for word in piece.elements() for byte in self._isa.bytes_of(word)] if self._is_in_words else piece

    def _starts(self, width: int) -> list[int]:
        return sorted({offset - offset % width for offset in self._offsets})

    def _is_inside(self, width: int) -> bool:
        """A piece may hold elements that the run does not want, but must not pass the buffer's end."""
        buffer = self._tensor.operand.buffer
        if all(start + width - 1 in self._offsets for start in self._starts(width)):
            return True
        return isinstance(buffer, ir.Value) and prod(size for size in buffer.type.shape if size > 0) % width == 0

    def load(self, first: Sequence[Val]) -> list[Val]:
        """`first` has the first element's indices."""
        pointer, dtype = self._tensor.at(*first), _stored_type(self._tensor.dtype)
        distances = [(start - self._offsets[0]) * dtype.size for start in self._starts(self._width)]
        dtype, length = (I32, self._width // 4) if self._is_in_words else (dtype, self._width)
        return [(pointer + distance).load(dtype, length) for distance in distances]

    def elements(self, pieces: Iterator[Val]) -> list[Val]:
        if self.run is None:
            found = [next(pieces) for _ in range(self._length)]
        else:
            loaded = {start: self._split(next(pieces)) for start in self._starts(self._width)}
            offsets = self._offsets[: 1 if self.run.is_uniform else None]
            found = [loaded[offset - offset % self._width][offset % self._width] for offset in offsets]
        return [~byte.equals(0) for byte in found] if self._tensor.dtype == I1 else found


def store_run(tensor: Tensor, coordinates: Sequence[Val], axis: int, values: Sequence[Val]) -> None:
    """Writes a run as ElementRun takes it. Floats are rounded to the tensor's type."""
    store_elements(tensor, coordinates, axis, values, run_along(tensor.operand, axis, len(values)))


def store_elements(
    tensor: Tensor, coordinates: Sequence[Val], axis: int, values: Sequence[Val], positions: Run | None
) -> None:
    """Likewise for neighbours whose positions are known to be such a run."""
    view, length, width = tensor.operand, len(values), 1
    if positions is not None and view.dtype not in INDEX_TYPES:
        width = min(length, max(min(view.alignment, VECTOR_BYTES) // view.dtype.size, 1))
        while not positions.has_whole_pieces(width):
            width //= 2
    for at, each in list(enumerate(_neighbours(coordinates, axis, length)))[::width]:
        piece = vector(values[at : at + width])
        piece = rounded(piece, view.dtype) if piece.dtype.is_float else piece.to(_stored_type(view.dtype), signed=False)
        if positions is None:
            tensor.at(*each).store(piece)
        else:
            (tensor.at(*coordinates) + (positions.offsets[at] - positions.offsets[0]) * view.dtype.size).store(piece)


def _is_sigmoid(node: Expr) -> bool:
    if node.op != "arith.divf" or node.dtype != F32 or node.args[1].op != "arith.addf":
        return False
    one, (addend, power) = node.args[0], node.args[1].args
    return one.op == "arith.constant" and one.value == 1 and addend == one and power.op == "math.exp"


def _neighbours(coordinates: Sequence[Val], axis: int, length: int) -> Iterator[list[Val]]:
    return ([*coordinates[:axis], coordinates[axis] + at, *coordinates[axis + 1 :]] for at in range(length))


def _stored_type(dtype: DType) -> DType:
    return I8 if dtype.size == 1 else dtype


def _to_fp8(value: Val, dtype: DType) -> Val:
    """It saturates, unless the type has infinities."""
    byte = rounded(value, dtype)
    return select(absolute(value) >= _E5M2_OVERFLOW, byte + 1, byte) if dtype == F8_E5M2 else byte


def _from_fp8(isa: Isa, values: list[Val], dtype: DType) -> list[Val]:
    padded = values + values[:1] * (-len(values) % 4)
    words = [vector(padded[at : at + 4]).bitcast(I32) for at in range(0, len(padded), 4)]
    return [word.bitcast(F32) for word in isa.convert(words, dtype, F32)][: len(values)]
