"""Scalar expressions: a score as a function of its product, indices and inputs, a key bound, or an extent.

An operation is named as the MLIR op that computes it, so a region and its expression convert both ways. Extents are
exact integers that the host computes; extents.py builds those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from rockgen.core.dtypes import F32, I1, I32, DType

Value = TypeVar("Value")

_ARITH = """
    constant select cmpf cmpi bitcast extf truncf extsi extui trunci sitofp uitofp fptosi fptoui
    addf subf mulf divf negf maximumf minimumf maxnumf minnumf
    addi subi muli divsi divui remsi maxsi minsi andi ori xori shli shrsi shrui
"""
_MATH = "absf absi ceil floor roundeven ctlz exp log powf sqrt rsqrt tanh erf sin cos"
SCALAR_OPS = frozenset([f"arith.{name}" for name in _ARITH.split()] + [f"math.{name}" for name in _MATH.split()])
LOOKUPS = ("lookup", "wrapping_lookup")
READS = ("input", *LOOKUPS)  # The nodes whose `value` numbers an input.


class Expr:
    """An immutable node. Nodes of the same structure are equal.

    The leaves are `product`, `index` (`value` names it), `input` (`value` numbers it), `symbol` and `arith.constant`.
    A comparison's `value` is its predicate, such as "slt". A look-up's numbers its table.
    """

    __slots__ = ("_hash", "_label", "args", "dtype", "op", "value")

    def __init__(self, op: str, dtype: DType, *args: Any, value: Any = None) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        self._label = op, dtype.name, len(args), value.hex() if type(value) is float else value  # -0.0 is not 0.0.
        self._hash = hash((self._label, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expr) or self._hash != other._hash:
            return False
        if not self.args:
            return self._label == other._label
        pairs, seen = [(self, other)], set()
        while pairs:
            left, right = pairs.pop()
            if not (isinstance(left, Expr) and isinstance(right, Expr) and left._label == right._label):
                if isinstance(left, Expr) or left != right:
                    return False
            elif left is not right and (id(left), id(right)) not in seen:
                seen.add((id(left), id(right)))
                pairs += zip(left.args, right.args, strict=True)
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """The hash of a string differs between processes."""
        return partial(type(self), value=self.value), (self.op, self.dtype, *self.args)

    def __add__(self, other: Any) -> Any:
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Any:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Any) -> Any:
        return self._arithmetic("mul", other)

    def _arithmetic(self, name: str, other: Expr | float) -> Expr:
        return self.apply(f"arith.{name}{'f' if self.dtype.is_float else 'i'}", other)

    def apply(self, op: str, *others: Expr | float) -> Expr:
        """An op whose operands and result all have this type."""
        return Expr(op, self.dtype, self, *map(self._like, others))

    def compare(self, predicate: str, other: Expr | float) -> Expr:
        return Expr("arith.cmpf" if self.dtype.is_float else "arith.cmpi", I1, self, self._like(other), value=predicate)

    def where(self, condition: Expr, otherwise: Expr | float) -> Expr:
        return Expr("arith.select", self.dtype, condition, self, self._like(otherwise))

    def _like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def to(self, dtype: DType) -> Expr:
        """Integers are signed. A float becomes only another float."""
        if dtype == self.dtype:
            return self
        if dtype.is_float and not self.dtype.is_float:
            return Expr("arith.sitofp", dtype, self)
        widening, narrowing = ("arith.extf", "arith.truncf") if dtype.is_float else ("arith.extsi", "arith.trunci")
        return Expr(widening if dtype.bits > self.dtype.bits else narrowing, dtype, self)

    def nodes(self) -> Iterator[Expr]:
        """Each node once, after its arguments. A graph's expression may be too deep for recursion."""
        seen: set[int] = set()
        stack = [(self, False)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif id(node) not in seen:
                seen.add(id(node))
                stack.append((node, True))
                stack += [(arg, False) for arg in reversed(node.args) if isinstance(arg, Expr)]

    def uses(self, leaf: Expr) -> bool:
        return any(not node.args and node == leaf for node in self.nodes())

    def fold(self, leaves: Mapping[Expr, Value], compute: Callable[[Expr, list[Value]], Value]) -> Value:
        """The expression's value. `compute` gives that of every other node, from those of its arguments."""
        values: dict[int, Value] = {}
        for node in self.nodes():
            is_given = not node.args and node in leaves
            values[id(node)] = leaves[node] if is_given else compute(node, [values[id(arg)] for arg in node.args])
        return values[id(self)]

    def replaced(self, leaves: Mapping[Expr, Expr]) -> Expr:
        return self.fold(leaves, lambda node, args: Expr(node.op, node.dtype, *args, value=node.value))

    def renumbered(self, numbers: Mapping[int, int]) -> Expr:
        """With new numbers for its inputs and tables."""

        def rebuilt(node: Expr, args: list[Expr]) -> Expr:
            return Expr(node.op, node.dtype, *args, value=numbers[node.value] if node.op in READS else node.value)

        return self.fold({}, rebuilt)

    def __repr__(self) -> str:
        steps: list[str] = []

        def spell(node: Expr, args: list[str]) -> str:
            words = args if node.value is None else [repr(node.value), *args]
            steps.append(f"t{len(steps)}: {node.dtype} = {node.op}({', '.join(words)})")
            return f"t{len(steps) - 1}"

        self.fold({}, spell)
        return f"Expr({'; '.join(steps)})"


def constant(number: float, dtype: DType) -> Expr:
    return Expr("arith.constant", dtype, value=float(number) if dtype.is_float else int(number))


def product(dtype: DType = F32) -> Expr:
    """Q.K times the scale: an f32, or the i32 of an i8 product."""
    return Expr("product", dtype)


def load(number: int, dtype: DType) -> Expr:
    """The element, at the expression's own indices, of one of the inputs that come with it."""
    return Expr("input", dtype, value=number)


def lookup(number: int, dtype: DType, *indices: Expr, wraps: bool = False) -> Expr:
    """An element of an input that is a table, with an integer index for each of its axes. No `load` may name it too.

    An index is clamped to its axis. With `wraps`, one from -size to -1 counts from the end, and any other that lies
    outside reads the last element.
    """
    widest = max([I32, *(index.dtype for index in indices)], key=lambda dtype: dtype.bits)
    return Expr(LOOKUPS[wraps], dtype, *(index.to(widest) for index in indices), value=number)


BATCH_INDEX, HEAD_INDEX, ROW_INDEX, KEY_INDEX = INDICES = tuple(
    Expr("index", I32, value=name) for name in ("batch", "head", "row", "key")
)
DIAGONAL = Expr("index", I32, value="diagonal")  # The row's own place among the keys.
IN_FULL_BLOCK = Expr("rock.in_full_block", I1)  # Whether the score's sparse block is one of those listed as full.
