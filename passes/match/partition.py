"""Decides which tensors of a graph lie in memory. Each of the others is computed by the kernels that use it.

From the results backwards, a tensor joins the one kernel that uses it. One that several use is stored, unless it is a
view or costs next to nothing. A reduction joins its kernel if that can hold whole rows of it.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import MAX_EXTENT, common_factor, lowest, power_factor
from rockgen.core.polynomials import as_extent
from rockgen.passes.match.elements import Elements, element_count, row_major_position
from rockgen.passes.match.evaluate import MAX_UNROLLED, elementwise_inputs
from rockgen.passes.match.graph_ops import REDUCTIONS, RESHAPES, SIZE_OPS, VIEWS, dead_ops, source_of, unreshaped_tensor
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.nodes import Node, postorder
from rockgen.passes.match.quantised import is_quantised
from rockgen.passes.match.reductions import Reduction
from rockgen.passes.match.tensors import Graph, Tensor
from rockgen.passes.match.updates import update_of

_SLOW_FUNCTIONS = ("exp", "log", "pow", "tanh", "sin", "cos", "erf", "sigmoid", "rsqrt", "reciprocal", "gather")
_COSTLY = frozenset(f"tosa.{name}" for name in _SLOW_FUNCTIONS)
# What kernels do in f64, which is enough for a variance.
_IN_F64 = {*VIEWS, "tosa.gather"} - {*REDUCTIONS} | {
    f"tosa.{name}" for name in ("add", "sub", "mul", "negate", "select", "reduce_sum")
}
_LONGEST_RUN = 8
_MAX_LIGHT_OPS = 32
_MAX_KERNEL_OPS, _MAX_KERNEL_REDUCTIONS = (
    128,
    6,
)  # These keep a kernel's registers, and the time to compile it, bounded.


@dataclass(frozen=True)
class Domain:
    """What a kernel runs over. Its result is row-major in `axes`, or in those that are no columns."""

    axes: tuple[Axis, ...]
    columns: tuple[Axis, ...] = ()
    has_row_result: bool = False
    reductions: dict[Tensor, Reduction] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: Tensor) -> Domain:
        sizes = [size for size in tensor.shape if size != 1] or [1]
        return cls(tuple(Axis(f"axis {number:02}", size) for number, size in enumerate(sizes)))

    @property
    def position(self) -> Index:
        return row_major_position([axis for axis in self.axes if not (self.has_row_result and axis in self.columns)])

    def with_reduction(self, reduction: Reduction, position: Index) -> Domain | None:
        """Where each element reads the reduction at `position`. None if a row would not share one of its values."""
        reductions = {**self.reductions, reduction.result: reduction}
        if self.columns:
            fits = element_count(self.columns) == reduction.count and position.axes.isdisjoint(self.columns)
            return replace(self, reductions=reductions) if fits else None
        if element_count(self.axes) == reduction.result.size:
            columns = tuple(Axis(f"column {at}", size) for at, size in enumerate(reduction.sizes))
            return Domain(self.axes + columns, columns, True, reductions)
        if not position.is_strided or element_count(self.axes) != reduction.source.size:
            return None
        # A group norm's rows are made of parts of the result's axes.
        parts: dict[Axis, list[Axis]] = {}
        for axis in self.axes:
            cuts = dict.fromkeys([1, *(term.stride for term in position.terms if term.base == axis), axis.extent])
            sizes = [high // low for low, high in pairwise(cuts)][::-1]
            parts[axis] = [Axis(f"{axis.name}.{at}", size) for at, size in enumerate(sizes)]
        used = position.substitute({axis: row_major_position(own) for axis, own in parts.items()}).axes
        axes = tuple(part for own in parts.values() for part in own)
        columns = tuple(axis for axis in axes if axis not in used)
        return Domain(axes, columns, False, reductions) if element_count(columns) == reduction.count else None


class Partition:
    """Of a block as it is now. It stays valid while no op is erased."""

    def __init__(self, block: ir.Block) -> None:
        self.graph, dead = Graph(block, with_fp8=True), set(dead_ops(block))
        self.ops = [view.operation for view in block.operations if view.operation not in dead]
        self._order = {op_identity(op): number for number, op in enumerate(self.ops)}
        self._varying: set[ir.Value] = set()
        self._light: dict[Tensor, frozenset[Tensor]] = {}  # With the ops that compute it.
        self._inlined: set[Tensor] = set()
        self._domains: dict[Tensor, Domain] = {}
        for op in self.ops:
            self._look_at(op)
        self._decide()

    def is_stored(self, tensor: Tensor) -> bool:
        """One that is not may still be read from memory by an op that cannot compute it."""
        return tensor not in self._inlined

    def is_varying(self, tensor: Tensor) -> bool:
        """Whether it differs from call to call."""
        return tensor.value in self._varying or isinstance(tensor.value, ir.BlockArgument)

    def read(self, tensor: Tensor, position: Index) -> Node:
        """An element as a user computes it, from stored tensors."""
        return Elements(self.is_stored)(tensor, position)

    def element(self, tensor: Tensor, position: Index) -> Node:
        """Likewise as the kernel that stores it does."""
        return Elements(self.is_stored).own(tensor, position)

    def kernel_of(self, tensor: Tensor) -> tuple[Domain, Node] | None:
        """The domain and the element of a kernel that stores it, with its reductions."""
        domain = self._domains.get(tensor) or self._first_domain(tensor)
        node = self._evaluate(tensor, domain)
        if _is_better_flat(tensor, domain, node):
            domain = Domain((Axis("all", tensor.size),))
            node = self._evaluate(tensor, domain)
        return None if node.op == "load" and node.tensor is tensor else (domain, node)

    def epilogue(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that follow from it element by element, and through each of which alone it is used."""
        current = tensor
        found: list[Tensor] = []
        pending: list[int] = []
        while True:
            for number in {self._order[op_identity(op)] for op in self.users(current)} - {*pending}:
                heapq.heappush(pending, number)
            user = self._result(self.ops[heapq.heappop(pending)]) if pending else None
            if user is None or user.size != tensor.size or not can_fuse(user):
                return found
            if user.producer not in (*RESHAPES, "tosa.transpose") and not elementwise_inputs(user):
                return found
            found += [] if pending else [user]
            if self.is_stored(current := user):
                return found

    def users(self, tensor: Tensor) -> list[Any]:
        """Those among `ops`."""
        return [use.owner.operation for use in tensor.value.uses if op_identity(use.owner.operation) in self._order]

    def _result(self, op: Any) -> Tensor | None:
        return self.graph.tensor(op.result) if len(op.results) == 1 else None

    def _operands(self, op: Any) -> list[Tensor]:
        return [tensor for value in op.operands if (tensor := self.graph.tensor(value))]

    def _look_at(self, op: Any) -> None:
        tensor = self._result(op)
        is_ours = op.name.startswith("rock.") and (op.name not in SIZE_OPS or not _is_static_size(tensor))
        has_sizes = "rock.start" in op.attributes or (tensor is not None and not isinstance(tensor.size, int))
        follows = any(value in self._varying or isinstance(value, ir.BlockArgument) for value in op.operands)
        if is_ours or has_sizes or follows or len(op.regions):
            self._varying.update(op.results)
        if tensor is None or not can_fuse(tensor) or _long_reduction(tensor):
            return
        # Indices and masks, which follow from a few numbers.
        sources = [own for own in self._operands(op) if own.op is not None and not own.is_constant]
        if all(own in self._light for own in sources) and (op.name not in _COSTLY or not self.is_varying(tensor)):
            ops = frozenset([] if _is_view(tensor) else [tensor]).union(*(self._light[own] for own in sources))
            is_number = tensor.size == 1 and not self.is_varying(tensor)
            is_cheap = not tensor.dtype.is_float or op.name in ("tosa.cast", "tosa.select") or _is_view(tensor)
            if len(ops) <= _MAX_LIGHT_OPS and (is_number or (is_cheap and op.name not in _COSTLY)):
                self._light[tensor] = ops

    def _decide(self) -> None:
        """A kernel is named by the tensor that it stores, and by any op that reads that and may take it over."""
        kernels: dict[Tensor, set[tuple[Tensor, Hashable]]] = {}
        sizes: Counter[Tensor] = Counter()
        for op in reversed(self.ops):
            tensor = self._result(op)
            if tensor is None or not can_fuse(tensor) or update_of(tensor):
                update = tensor and update_of(tensor)
                for number, operand in enumerate(self._operands(op)):
                    kernels.setdefault(operand, set()).add((unreshaped_tensor(operand), op if update else (op, number)))
                continue
            users, reduction = kernels.pop(tensor, set()), _long_reduction(tensor)
            if not users:  # The inner one of two reductions.
                continue
            root = next(iter(users))[0] if len(users) == 1 else None
            if root is not None and sizes[root] >= _MAX_KERNEL_OPS:
                root = None
            if reduction:
                users = users if root and self._take_reduction(root, reduction) else {(tensor, None)}
            elif root or _is_view(tensor) or (tensor in self._light and not _is_operand(tensor, users)):
                self._inlined.add(tensor)
            else:
                users = {(tensor, None)}
            sizes[next(iter(users))[0]] += len(users) == 1 and not _is_view(tensor)
            for operand in [reduction.source] if reduction else self._operands(op):
                kernels.setdefault(operand, set()).update(users)

    def _first_domain(self, tensor: Tensor) -> Domain:
        domain, reduction = Domain.of(tensor), _long_reduction(tensor)
        return (reduction and domain.with_reduction(reduction, domain.position)) or domain

    def _take_reduction(self, root: Tensor, reduction: Reduction) -> bool:
        if root is reduction.result or not self.is_varying(reduction.result) or not can_fuse(root):
            return False
        domain = self._domains.get(root) or self._first_domain(root)
        loads = [node for node in postorder(self._evaluate(root, domain)) if node.tensor is reduction.result]
        if len(loads) != 1 or not loads[0].axes <= set(domain.axes) or len(domain.reductions) >= _MAX_KERNEL_REDUCTIONS:
            return False
        if wider := domain.with_reduction(reduction, loads[0].index):
            self._domains[root] = wider
        return wider is not None

    def _evaluate(self, tensor: Tensor, domain: Domain) -> Node:
        while True:
            elements = Elements(self.is_stored, domain.reductions, domain.columns)
            node = elements.own(tensor, domain.position)
            if not elements.tangled:
                return node
            self._inlined.remove(max(elements.tangled, key=lambda own: self._order[own.value]))


def can_fuse(tensor: Tensor) -> bool:
    """Whether a fused kernel can compute the tensor's op."""
    if tensor.producer in SIZE_OPS:
        return True
    if tensor.op is None or not (inputs := tensor.inputs(1)):
        return False
    types = {str(getattr(value.type, "element_type", "")) for value in (*tensor.op.operands, tensor.value)}
    is_float_cast = tensor.producer == "tosa.cast" and tensor.dtype.is_float and inputs[0].dtype.is_float
    if "f64" in types and tensor.producer not in _IN_F64 and not is_float_cast:
        return False
    if tensor.producer in ("tosa.gather", "tosa.concat", "tosa.pad"):
        is_pad = tensor.producer == "tosa.pad"
        if is_pad and (tensor.shape_operand(1) is None or not tensor.graph.tensor(tensor.op.operands[2])):
            return False
        if tensor.producer == "tosa.concat":
            return bool(tensor.inputs())
        # A gather reads some element, so its table must have one.
        return bool(is_pad or tensor.inputs()) and lowest(as_extent(inputs[0].size)) > 0
    return bool(elementwise_inputs(tensor) or Reduction.of(tensor) or _is_view(tensor) or is_quantised(tensor))


def _is_better_flat(tensor: Tensor, domain: Domain, element: Node) -> bool:
    """Short or odd lines would need narrow accesses."""
    size, line = as_extent(tensor.size), as_extent(domain.axes[-1].extent)
    if domain.columns or lowest(size) > MAX_EXTENT or common_factor(line) % _LONGEST_RUN == 0:
        return False
    nodes = list(postorder(element))
    moves = any(
        node.op == "load" and node.tensor.size == tensor.size and node.index != domain.position for node in nodes
    )
    if isinstance(size, int) and power_factor(line, _LONGEST_RUN) < power_factor(size, _LONGEST_RUN):
        return not moves or line < _LONGEST_RUN
    return not moves and all(node.op != "lookup" and node.is_strided for node in nodes)


def _is_operand(tensor: Tensor, users: set[tuple[Tensor, Hashable]]) -> bool:
    """Of an op that may need it in memory anyway."""
    return any(own is tensor and isinstance(reader, tuple) for own, reader in users)


def op_identity(op: Any) -> Hashable:
    """An op's own hash changes when one of its operands is replaced."""
    return op.results[0] if len(op.results) else op.name


def _is_view(tensor: Tensor) -> bool:
    if tensor.producer == "tosa.cast":
        return tensor.dtype.is_float and (tensor.inputs() or [tensor])[0].dtype.bits < tensor.dtype.bits
    if tensor.producer in ("tosa.pad", "tosa.concat"):
        return len(set(tensor.op.operands)) == 1
    return source_of(tensor, Index()) is not None


def _long_reduction(tensor: Tensor) -> Reduction | None:
    """A short sum of integers, which flattens the coordinates of an indexing op, is written out instead."""
    if (reduction := Reduction.of(tensor)) is None or (reduction.count == 1 and tensor.producer != "tosa.argmax"):
        return None
    is_sum = tensor.producer == "tosa.reduce_sum" and not tensor.dtype.is_float
    return None if is_sum and isinstance(reduction.count, int) and reduction.count <= MAX_UNROLLED else reduction


def _is_static_size(tensor: Tensor | None) -> bool:
    value = tensor and tensor.op.attributes.get("value")
    return tensor is not None and (value is None or isinstance(value, ir.IntegerAttr))
