"""Operands of a product that lie in no memory: a TensorExpr computes their elements as they are loaded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rockgen.core.dtypes import I1, I32
from rockgen.core.expr import LOOKUPS, Expr
from rockgen.core.extents import Extent
from rockgen.core.runs import only_moves
from rockgen.core.spec import HEAD_DIM, POSITION
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.control import update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor, bits_type
from rockgen.passes.kernel.ir.values import Val, clamp, constant, create, maximum, minimum, vector
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import ElementRun, Known
from rockgen.passes.kernel.tiles.loader import CopyPattern, TileLoader, TileSpan
from rockgen.passes.kernel.tiles.shared_tile import SharedTile


class ComputedOperand:
    """Gives `width` neighbours along an axis as the bits that a load from the view would give."""

    def __init__(self, frame: Frame, view: View, expression: TensorExpr, axis: int, width: int) -> None:
        self._frame, self._view, self._expression, self._width = frame, view, expression, width
        self._run = ElementRun(frame, expression, axis, width)
        self._is_moved = width * view.dtype.size == VECTOR_BYTES and only_moves(expression, view.dtype, axis)
        nodes = dict.fromkeys(expression.value.nodes())
        self._lookups = [node for node in nodes if node.op in LOOKUPS and node.dtype != I1]

    def fetch(self, coordinates: Sequence[Val]) -> list[Val]:
        """Starts all loads, and uses none but those that others take their indices from."""
        if self._is_moved:
            return [self.address(coordinates).load_bits(VECTOR_BYTES)]
        known: Known = {}
        for node in self._lookups:
            self._run.evaluate(node, coordinates, known)
        return [vector(known[node]) for node in self._lookups] + self._run.loads(coordinates)

    def bits(self, coordinates: Sequence[Val], fetched: Sequence[Val] | None = None) -> Val:
        fetched = self.fetch(coordinates) if fetched is None else fetched
        if self._is_moved:
            return fetched[0]
        given = {node: elements.elements() for node, elements in zip(self._lookups, fetched, strict=False)}
        values = self._run.values(coordinates, given, fetched[len(given) :])
        return vector(values).to(self._view.dtype).bitcast(bits_type(self._width * self._view.dtype.size)[0])

    def address(self, coordinates: Sequence[Val]) -> Pointer:
        """Of the elements, where the expression `only_moves` them."""
        known: Known = {}

        def first(node: Expr) -> Val:
            return self._run.evaluate(node, coordinates, known)[0]

        def inside(index: Expr, size: Extent) -> Val:
            start = first(index)
            return clamp(start, 0, constant(size - len(known[index]), index.dtype)).to(I32)

        def address_of(node: Expr) -> Pointer:
            if node.op in ("arith.extf", "arith.truncf"):
                return address_of(node.args[0])
            if node.op == "arith.select":
                chosen, other = (address_of(arg).value for arg in node.args[1:])
                return Pointer(create("llvm.select", [chosen.type], [first(node.args[0]), chosen, other]).result)
            tensor = self._frame.tensor(self._expression.inputs[node.value])
            if node.op == "input":
                return tensor.at(*coordinates)
            return tensor.at(*map(inside, node.args, tensor.operand.shape))

        return address_of(self._expression.value)


class ComputedLoader(TileLoader):
    """`fetch` loads what the expression reads, and `commit` computes it."""

    def __init__(
        self,
        frame: Frame,
        view: View,
        expression: TensorExpr,
        leading: Sequence[Val],
        pattern: CopyPattern,
        tile: SharedTile,
        roles: tuple[bool, bool],
    ) -> None:
        """`leading` are the coordinates before the key: the batch entry and the head."""
        nowhere = Pointer(frame.lds.value)
        super().__init__(frame.isa, Tensor(view, nowhere), nowhere, pattern, tile, roles)
        self._uses_buffer, self._leading = False, leading
        self._operand = ComputedOperand(frame, view, expression, POSITION if self._key_major else HEAD_DIM, self._width)

    def _coordinates(self, span: TileSpan) -> Iterator[list[Val]]:
        """Of each load. One that falls outside repeats the nearest inside, and is cleared in the end."""
        key_width, element_width = (self._width, 1) if self._key_major else (1, self._width)
        last = self._tensor.operand.shape[HEAD_DIM] - element_width
        for key, element in self._loads():
            position = maximum(span.nearest(span.first_key + self._key + key), 0) & -key_width
            column = span.first_element + self._element + element
            yield [*self._leading, position, minimum(column, last) if self._is_padded else column]

    def fetch(self, span: TileSpan) -> list[Val]:
        def pieces() -> list[Val]:
            return [piece for coordinates in self._coordinates(span) for piece in self._operand.fetch(coordinates)]

        if span.is_inside:
            return pieces()
        # These loads give only their types, and are never used.
        nothing = [
            constant(0, piece.dtype, piece.length) for piece in self._operand.fetch(next(self._coordinates(span)))
        ]
        return update_if(self._is_busy & (span.first_key < span.end), nothing * len(list(self._loads())), pieces)

    def commit(self, loaded: Sequence[Val], span: TileSpan, stage: Pointer, is_edge: bool) -> None:
        places = list(self._coordinates(span))
        count = len(loaded) // len(places)
        bits = [self._operand.bits(place, loaded[at * count :][:count]) for at, place in enumerate(places)]
        super().commit(bits, span, stage, is_edge)

    def copy(self, span: TileSpan, stage: Pointer) -> None:
        """For an expression that only moves elements, where each lane copies from an address of its own."""
        pattern = self._pattern
        with when(self._is_busy):
            for (key, element), place in zip(pattern.patches, self._coordinates(span), strict=True):
                destination = self._tile.at(stage, pattern.access, next(pattern.writes((key, element))))
                wanted = span.holds(self._key + key) & self._in_head(span, element)
                self._isa.copy_to_shared(destination, self._operand.address(place), wanted)
