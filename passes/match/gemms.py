"""Replaces each tosa.matmul with a rock.gemm, which takes over the elementwise work on its operands and its result."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core import expr
from rockgen.core.dtypes import BF16, DTYPES, F16, F32, F64, FLOAT_TYPES, I8, I32, QUANTISED_TYPES, DType
from rockgen.core.gemm_spec import COLUMN, GemmSpec
from rockgen.core.polynomials import as_extent, highest
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import View
from rockgen.dialect.attributes import set_attributes
from rockgen.dialect.conversion import placed_value
from rockgen.dialect.gemm_conversion import build_gemm
from rockgen.dialect.operations import NOT_TAKEN
from rockgen.dialect.parsing import describe_location
from rockgen.errors import RockgenError
from rockgen.passes.match.constants import MAX_FOLDED_ELEMENTS
from rockgen.passes.match.graph_ops import REDUCTIONS, VIEWS, Element, position_in_user, source_of
from rockgen.passes.match.index import Axis, Index, flatten
from rockgen.passes.match.maps import stored_expr
from rockgen.passes.match.nodes import Node, load, postorder
from rockgen.passes.match.partition import Partition
from rockgen.passes.match.products import MATMULS, Product
from rockgen.passes.match.regions import tensor_expr
from rockgen.passes.match.tensors import Graph, Tensor
from rockgen.passes.match.weights import with_packed_constants
from rockgen.passes.match.zero_points import take_out_zero_points

_OPERAND_TYPES = (*FLOAT_TYPES, *QUANTISED_TYPES)
# These keep a kernel's registers, and the time to compile it, bounded: it has a copy for each element of a lane.
_MAX_OPERAND_NODES, _MAX_EPILOGUE_NODES = 40, 64
_MAX_I8_TERMS = 2**17 - 1  # An i32 holds the sum of so many products.


def fuse_gemms(block: ir.Block) -> None:
    if not (matmuls := [view.operation for view in block.operations if view.operation.name in MATMULS]):
        return
    graph = Graph(block)
    for op in matmuls:
        take_out_zero_points(graph.tensor(op.result))
    matcher = _GemmMatcher(partition := Partition(block))
    for op in (op for op in partition.ops if op.name in MATMULS):
        matcher.rewrite(op)


class _GemmMatcher:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition

    def rewrite(self, op: Any) -> None:
        tensor = self._partition.graph.tensor(op.result)
        product = tensor and Product.of(tensor)
        if not product or any(product.zero_points):
            return
        if not self._partition.is_varying(product.result) and product.result.size <= MAX_FOLDED_ELEMENTS:
            return
        if any(operand.dtype not in _OPERAND_TYPES for operand in product.operands):
            return
        axes, position, operands = self._operands(product)
        if not position.is_strided:
            raise RockgenError(
                f"{describe_location(op.location)}this product's sizes {list(product.result.shape)} are not surely "
                "positive; give the dynamic sizes in them a higher least value, or fix them"
            )
        batch, rows, columns, inner = axes
        nodes, scales = zip(*(_without_scale(node, inner) for node in operands), strict=True)
        dtype = _product_type(product, *nodes)
        nodes = tuple(map(_unwidened, nodes)) if dtype == I8 else nodes
        left, right = (
            stored_expr(node, [batch, lines, inner], dtype) for node, lines in zip(nodes, (rows, columns), strict=True)
        )
        *_, ((result, place), node) = self._endings(product.result, position, axes[:3])
        output = View(None, result.dtype, place.layout(axes[:3]).mapped(as_extent))
        factors = [tensor_expr(scale, axes[:3]) for scale in scales if scale is not None]
        epilogue = _on_the_sum(tensor_expr(node, axes[:3]), product.result, dtype, factors)
        with ir.InsertionPoint(result.op), op.location:
            left, right = (with_packed_constants(operand, result.graph) for operand in (left, right))
            gemm = GemmSpec(left, right, dtype, as_extent(inner.extent), epilogue, output)
            built = build_gemm(gemm)
            set_attributes(built, {NOT_TAKEN: op.attributes.get(NOT_TAKEN)})
            result.value.replace_all_uses_with(placed_value(built.output, output.layout, result.value))

    def _operands(self, product: Product) -> tuple[list[Axis], Index, list[Node]]:
        """The axes, the product's position and both operands. A batch that shares its weights becomes more rows."""
        shape = product.result.shape
        axes = list(map(Axis, ("batch", "row", "column", "inner"), (*shape, product.length)))
        position = flatten([axis.index for axis in axes[:3]], shape)
        left, right = map(self._operand, product.elements(position, axes[3].index))
        batch, row = axes[:2]
        if batch.extent != 1 and batch not in right.axes:
            rows = Axis("row", prod(shape[:2]))
            joined = position.substitute({batch: rows.index // row.extent, row: rows.index % row.extent})
            if (on_rows := self._operand(product.elements(joined, axes[3].index)[0])).is_strided:
                return [Axis("batch", 1), rows, *axes[2:]], joined, [on_rows, right]
        return axes, position, [left, right]

    def _operand(self, element: Element) -> Node:
        """A norm is left to its own kernel, which holds the row anyway."""
        nodes = list(postorder(node := self._partition.read(*element)))
        follows_reduction = any(own.op == "load" and own.tensor.producer in REDUCTIONS for own in nodes)
        if node.is_strided and _has_no_tables(node) and len(nodes) <= _MAX_OPERAND_NODES and not follows_reduction:
            return node
        while not self._partition.is_stored(element[0]) and (source := source_of(*element)) and source[1].is_strided:
            element = source
        return load(*element)

    def _endings(self, product: Tensor, position: Index, axes: list[Axis]) -> Iterator[tuple[Element, Node]]:
        """The tensors that the GEMM could store, the product first, each with its value."""
        element, own = (product, position), load(product, position)
        yield element, own
        for tensor in self._partition.epilogue(product):
            element = self._followed(element, tensor)
            if not element[1].is_strided:
                return
            nodes = list(postorder(node := self._partition.element(*element)))
            # Of a gated pair of products, the later one multiplies.
            products = {other for other in nodes if other.op == "load" and other.tensor.producer in MATMULS}
            if products != {own} or len(nodes) > _MAX_EPILOGUE_NODES:
                return
            is_widened = node.op == "cast" and DTYPES[node.args[0].type].bits < tensor.dtype.bits
            is_turned = element[1].layout(axes).axes[COLUMN][-1].stride not in (0, 1)
            is_returned = any(op.name == "func.return" for op in self._partition.users(tensor))
            is_needed = is_returned or self._partition.is_stored(tensor)
            if tensor.dtype != F64 and (is_needed or not (tensor.producer in VIEWS or is_widened or is_turned)):
                yield element, node

    def _followed(self, element: Element, end: Tensor) -> Element:
        """The element's place in `end`, which all of its tensor's uses lead to."""
        tensor, position = element
        while tensor is not end:
            user = tensor.graph.tensor(self._partition.users(tensor)[0].result)
            assert user is not None
            tensor, position = user, position_in_user(user, tensor, position) or position
        return tensor, position


def _without_scale(operand: Node, inner: Axis) -> tuple[Node, Node | None]:
    """Quantised values, and their scale where that is the same along the inner dim. It then multiplies the sum."""
    scaled = operand
    while scaled.op == "cast" and DTYPES[scaled.type] in FLOAT_TYPES and scaled.args[0].is_float:
        (scaled,) = scaled.args
    for values, scale in (scaled.args, scaled.args[::-1]) if scaled.op == "mul" and scaled.is_float else ():
        if inner not in scale.axes and DTYPES[_unwidened(values).type] in QUANTISED_TYPES:
            return values, scale
    return operand, None


def _on_the_sum(expression: TensorExpr, product: Tensor, dtype: DType, factors: list[TensorExpr]) -> TensorExpr:
    """With the sum of products of this type, times the factors, where it reads the product."""
    number = next(at for at, view in enumerate(expression.inputs) if view.buffer == product.value)
    summed, inputs = expr.product(F32 if dtype.is_float else I32), list(expression.inputs)
    summed = summed.to(F32) if product.dtype.is_float else summed
    for factor in factors:
        summed *= factor.value.renumbered({at: at + len(inputs) for at in range(len(factor.inputs))})
        inputs += factor.inputs
    value = expression.value.replaced({expr.load(number, product.dtype): summed.to(product.dtype)})
    return TensorExpr.among(value, inputs)


def _has_no_tables(node: Node) -> bool:
    return all(own.op != "lookup" for own in postorder(node))


def _product_type(product: Product, *operands: Node) -> DType:
    """The narrowest that holds both operands exactly. A graph may widen them only to get f32 sums."""
    if not product.result.dtype.is_float:
        return I8
    pairs = zip((DTYPES[_unwidened(node).type] for node in operands), product.operands, strict=True)
    types = {dtype if dtype in _OPERAND_TYPES else tensor.dtype for dtype, tensor in pairs}
    if len(types) == 1 and (I8 not in types or highest(product.length) <= _MAX_I8_TERMS):
        return types.pop()
    wide = types - {*QUANTISED_TYPES}
    return wide.pop() if len(wide) == 1 else F32 if wide else BF16 if product.operands[0].dtype == BF16 else F16


def _unwidened(node: Node) -> Node:
    """Without its casts to wider floats."""
    while node.op == "cast" and node.is_float:
        source = DTYPES[node.args[0].type]
        if source not in _OPERAND_TYPES or source.bits >= DTYPES[node.type].bits:
            break
        (node,) = node.args
    return node
