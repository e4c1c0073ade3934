"""How an integer changes along a run of neighbouring elements. That tells which accesses can be wide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rockgen.core.dtypes import F32, DType
from rockgen.core.expr import Expr
from rockgen.core.extents import Extent, common_factor, power_factor
from rockgen.core.map_spec import REDUCE
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.core.views import VECTOR_BYTES, Layout, View

_LARGEST_FACTOR = 2**31


@dataclass(frozen=True)
class Run:
    """Element i has the value `offsets[i]` plus some multiple of `factor`, the same for all.

    The factor is a power of two, so this also holds where the integers wrap around.
    """

    factor: int
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, factor: int, offsets: Sequence[int]) -> Run:
        factor = power_factor(factor, _LARGEST_FACTOR)
        return cls(factor, tuple(offset - offsets[0] // factor * factor for offset in offsets))

    @classmethod
    def uniform(cls, length: int, factor: int = 1) -> Run:
        return cls.of(factor, [0] * length)

    @classmethod
    def of_number(cls, number: Extent, length: int) -> Run:
        return cls.of(0, [number] * length) if isinstance(number, int) else cls.uniform(length, common_factor(number))

    @classmethod
    def of_neighbours(cls, length: int) -> Run:
        return cls(length, tuple(range(length)))

    @property
    def is_uniform(self) -> bool:
        return len(set(self.offsets)) == 1

    @property
    def divisor(self) -> int:
        """Of all its values."""
        return power_factor(common_factor(self.factor, *self.offsets))

    def __add__(self, other: Run) -> Run:
        return Run.of(min(self.factor, other.factor), [a + b for a, b in zip(self.offsets, other.offsets, strict=True)])

    def times(self, number: Extent) -> Run | None:
        if isinstance(number, int):
            return Run.of(self.factor * number, [offset * number for offset in self.offsets])
        return Run.uniform(len(self.offsets), self.divisor * common_factor(number)) if self.is_uniform else None

    def block_within(self, size: int) -> Run | None:
        """With the least factor that divides `size` and that all offsets are below, if there is one."""
        for bit in range(min(self.factor, power_factor(size)).bit_length()):
            if len({offset >> bit for offset in self.offsets}) == 1:
                return Run.of(1 << bit, self.offsets)
        return None

    def divided(self, divisor: int, is_exact: bool) -> tuple[Run | None, Run | None]:
        """The quotient and the remainder, of values that are not negative, by `divisor` or else a multiple of it."""
        if is_exact and self.factor % divisor == 0:
            quotient = Run.of(self.factor // divisor, [offset // divisor for offset in self.offsets])
            return quotient, Run.of(0, [offset % divisor for offset in self.offsets])
        if self.block_within(divisor) is None:
            return None, None
        return Run.uniform(len(self.offsets)), Run.of(min(self.factor, power_factor(divisor)), self.offsets)

    def has_whole_pieces(self, width: int) -> bool:
        """Whether each `width` elements in turn are consecutive, from a multiple of `width` on."""
        starts = self.offsets[::width]
        is_aligned = self.factor % width == 0 and all(start % width == 0 for start in starts)
        return is_aligned and all(offset == starts[at // width] + at % width for at, offset in enumerate(self.offsets))


def position_run(layout: Layout, indices: Sequence[Run | None]) -> Run | None:
    """Of the positions at which a layout has the elements with these indices."""
    given = [run for run in indices if run is not None]
    total = Run.of_number(layout.offset, len(given[0].offsets)) if given else None
    for (outermost, *inner), rest in zip(layout.axes, indices, strict=True):
        digits = []
        for mode in reversed(inner):
            is_exact = isinstance(mode.size, int)
            rest, digit = rest.divided(common_factor(mode.size), is_exact) if rest else (None, None)
            digits.append((digit, mode.stride))
        for digit, stride in [*digits, (rest, outermost.stride)]:
            if stride != 0:
                term = digit and digit.times(stride)
                total = total + term if total and term else None
    return total


def run_along(view: View, axis: int, length: int) -> Run | None:
    """Of the positions of `length` neighbours along an axis."""
    indices = [Run.of_neighbours(length) if at == axis else Run.uniform(length) for at in range(len(view.shape))]
    return position_run(view.layout, indices)


def runs_of(expression: TensorExpr, axis: int, length: int, sizes: Mapping[int, Extent]) -> dict[Expr, Run | None]:
    """Of each node, for `length` neighbours along an axis. `sizes` has the inputs that are extents, by their numbers.

    A node that is no integer has a run only if it is uniform.
    """
    runs: dict[Expr, Run | None] = {}
    for node in expression.value.nodes():
        known = [run for arg in node.args if (run := runs[arg]) is not None]
        run = None
        if node == coordinate(axis):
            run = Run.of_neighbours(length)
        elif node.op == "input" and node.value in sizes:
            run = Run.of_number(sizes[node.value], length)
        elif node.op == "input":
            run = None if expression.inputs[node.value].varies_along(axis) else Run.uniform(length)
        elif node.op == "arith.constant" and not node.dtype.is_float:
            run = Run.of_number(int(node.value), length)
        elif len(known) == len(node.args) and node.op not in ("product", REDUCE):
            is_integer = all(not item.dtype.is_float and item.dtype.bits >= 32 for item in node.args[-1:])
            run = _of_integers(node, known) if known and is_integer else None
            run = run or (Run.uniform(length) if all(own.is_uniform for own in known) else None)
        runs[node] = run
    return runs


def _of_integers(node: Expr, args: list[Run]) -> Run | None:
    left, right = args[0], args[-1]
    numbers = [arg.value if arg.op == "arith.constant" else None for arg in node.args]
    length = len(left.offsets)
    match node.op.removeprefix("arith."):
        case "addi":
            return left + right
        case "subi":
            return left + Run.of(right.factor, [-offset for offset in right.offsets])
        case "muli" if numbers != [None, None]:
            return right.times(numbers[0]) if numbers[1] is None else left.times(numbers[1])
        case "muli" if left.is_uniform and right.is_uniform:
            return Run.uniform(length, left.divisor * right.divisor)
        case "trunci" if node.dtype.bits >= 32:
            return left
        case "extsi" if left.block_within(_LARGEST_FACTOR):
            return left
        case "divui" if right.is_uniform:
            return left.divided(numbers[1] or right.divisor, bool(numbers[1]))[0]
        case "select" if left.is_uniform:
            factor = min(args[1].factor, right.factor)
            return run if (run := Run.of(factor, right.offsets)) == Run.of(factor, args[1].offsets) else None
        case "cmpi" if node.value in ("sge", "slt", "sgt", "sle") and (left.is_uniform or right.is_uniform):
            # Within one block, the offsets decide wherever the blocks do not.
            factor = min(left.factor, right.factor)
            first, second = (Run.of(factor, run.offsets).offsets for run in args)
            is_strict = node.value in ("sgt", "sle")
            outcomes = {a >= b + is_strict for a, b in zip(first, second, strict=True)}
            is_one_block = all(0 <= offset < factor for offset in first + second)
            return Run.uniform(length) if is_one_block and len(outcomes) == 1 else None
    return None


def only_moves(expression: TensorExpr, dtype: DType, axis: int) -> bool:
    """Whether each 16 bytes along the axis are a copy of 16 aligned bytes of some input, as in a concatenation."""
    length = VECTOR_BYTES // dtype.size
    runs = runs_of(expression, axis, length, {})

    def is_uniform(node: Expr) -> bool:
        return (run := runs[node]) is not None and run.is_uniform

    def moves(node: Expr) -> bool:
        if node.op in ("arith.extf", "arith.truncf"):
            return node.dtype in (dtype, F32) and moves(node.args[0])
        if node.op == "arith.select":
            return is_uniform(node.args[0]) and all(map(moves, node.args[1:]))
        if node.op not in ("input", "lookup") or node.dtype != dtype:
            return False
        along = {at: runs[arg] for at, arg in enumerate(node.args) if not is_uniform(arg)}
        along = along if node.args else {axis: Run.of_neighbours(length)}
        widths = (
            run and run.has_whole_pieces(length) and expression.inputs[node.value].vector_width(at)
            for at, run in along.items()
        )
        return list(widths) == [length]

    return moves(expression.value)
