"""Puts the elementwise work around each rock.attention into maps over its own axes, which its kernels can take over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cmp_to_key
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import FP8_TYPES
from rockgen.core.extents import typical
from rockgen.core.fused_work import OPERANDS
from rockgen.core.map_spec import MapSpec
from rockgen.core.polynomials import Undecided, as_extent
from rockgen.core.views import View
from rockgen.dialect import signature
from rockgen.dialect.conversion import placed_value, read_view, written_view
from rockgen.dialect.map_conversion import build_map
from rockgen.dialect.operations import BUNDLE, producer
from rockgen.passes.match.elements import Elements
from rockgen.passes.match.evaluate import elementwise_inputs
from rockgen.passes.match.graph_ops import Element, dead_ops, is_pure, position_in_user
from rockgen.passes.match.index import Axis
from rockgen.passes.match.maps import stored_expr
from rockgen.passes.match.matcher import Matcher, layout_along
from rockgen.passes.match.nodes import Node, load, postorder
from rockgen.passes.match.operand_views import attentions_of, element_of, with_shared_heads
from rockgen.passes.match.partition import Partition
from rockgen.passes.match.product_chains import chains
from rockgen.passes.match.products import Product
from rockgen.passes.match.rewrite import block_order, rewrite
from rockgen.passes.match.tensors import KERNEL_FLOATS, Graph, Tensor

MOST_FUSED_NODES = 96  # Each is unrolled for all of a lane's elements.
LONG_CACHE = 2**22  # Elements. Reading them takes about as long as a launch.


def join_products(block: ir.Block) -> None:
    """Two products with elementwise work between them become an attention with no softmax."""
    graph, matcher = Graph(block), Matcher(set(dead_ops(block)))
    done: set[ir.Value] = set()
    for chain in chains(block):
        tensor = graph.tensor(chain.second.result)
        if done.isdisjoint((chain.first.result, chain.second.result)) and (product := tensor and Product.of(tensor)):
            with suppress(Undecided):
                if found := matcher.match_chain(product, chain):
                    rewrite(found)
                    done.add(chain.second.result)


def fuse_operands(block: ir.Block) -> None:
    attentions = attentions_of(block)
    partition = Partition(block) if attentions else None
    for op in attentions:
        assert partition is not None
        # A latent V is read from K's tile, and pages and scales need K and V in memory.
        is_latent = read_view(op.keys).buffer == read_view(op.values).buffer
        is_stored = is_latent or op.block_table or op.key_scale or op.value_scale or op.has("headDimV")
        for number in range(1 if is_stored else len(OPERANDS)):
            with ir.InsertionPoint(op), op.location, suppress(Undecided):
                op.operands[number] = _computed(op.operands[number], partition, is_cache=number > 0)


def _computed(operand: ir.Value, partition: Partition, is_cache: bool) -> ir.Value:
    """A map with the operand's value, or else the operand."""
    view = read_view(operand)
    found = element_of(view, partition.graph)
    # As a kernel of its own, the map of a broadcast would store each copy.
    if found is None or view.dtype in FP8_TYPES or any(own.stride == 0 and own.size != 1 for own in view.layout.modes):
        return operand
    (tensor, position), axes = found
    node = Elements(lambda own: partition.is_stored(own) or _is_new_part(own, partition))(tensor, position)
    if node is load(tensor, position) or not partition.is_varying(tensor) or not _is_short(node):
        return operand
    if is_cache:
        node, axes = with_shared_heads(node, axes)
    return _map(node, axes, tensor, {})


def _is_new_part(tensor: Tensor, partition: Partition) -> bool:
    """Whether it is computed, and is joined to a long cache. A small kernel for it spares every other key that work."""
    for user in partition.users(tensor):
        whole = partition.graph.tensor(user.result) if user.name == "tosa.concat" else None
        if whole and typical(as_extent(whole.size)) >= max(LONG_CACHE, 8 * typical(as_extent(tensor.size))):
            return partition.read(tensor, Axis("all", tensor.size).index).op != "load"
    return False


def fuse_results(block: ir.Block) -> None:
    attentions = [op for op in attentions_of(block) if op.splitKV == 1]
    partition = Partition(block) if attentions else None
    read: set[ir.Value] = set()  # By the new maps. These results have a user more than the partition knows.
    for op in attentions:
        assert partition is not None
        for result in op.results:
            if written_view(result).buffer not in read:
                with suppress(Undecided):
                    read |= _fuse_result(op, result, partition)


def _fuse_result(op: Any, result: ir.Value, partition: Partition) -> set[ir.Value]:
    """Returns what the map reads."""
    found = element_of(written_view(result), partition.graph)
    if found is None or found[0][0].type not in KERNEL_FLOATS:
        return set()
    element, axes = found
    own = {load(*element): read_view(result)}
    lse = element_of(written_view(op.lse), partition.graph) if op.lse is not None and result == op.output else None
    for tensor, position in reversed(list(_followers(element, partition))):
        node, layout = partition.element(tensor, position), layout_along(position, axes)
        loads = [leaf for leaf in postorder(node) if leaf.op == "load"]
        if node in own or own.keys().isdisjoint(loads) or not (layout and layout.is_permutation() and _is_short(node)):
            continue
        inputs = {leaf.tensor.value for leaf in loads if leaf not in own and not (lse and leaf is load(*lse[0]))}
        if _move_behind(op, inputs):
            anchor = written_view(op.lse).buffer.owner if lse else op
            with ir.InsertionPoint.after(anchor.operation), tensor.op.location:
                value = _map(node, axes, tensor, own)
                tensor.value.replace_all_uses_with(placed_value(value, layout.mapped(as_extent), tensor.value))
            for size in filter(None, (producer(given, "rock.size") for given in value.owner.opview.inputs)):
                if size.result not in inputs:
                    size.move_before(op)
            return {leaf.tensor.value for leaf in loads}
    return set()


def _followers(element: Element, partition: Partition) -> Iterator[Element]:
    """Where the element goes in each tensor that could be stored in place of its own."""
    ends, positions = partition.epilogue(element[0]), dict([element])
    pending = [element[0]]
    while pending and not positions.keys() >= {*ends}:
        source = pending.pop(0)
        for use in source.value.uses:
            user = use.owner.operation
            tensor = partition.graph.tensor(user.result) if len(user.results) == 1 else None
            if tensor is not None and tensor not in positions and tensor.size == source.size:
                moved = (
                    positions[source]
                    if elementwise_inputs(tensor)
                    else position_in_user(tensor, source, positions[source])
                )
                if moved is not None:
                    positions[tensor] = moved
                    pending += [tensor] * (tensor is not ends[-1])
    return ((tensor, positions[tensor]) for tensor in ends if tensor in positions)


def _move_behind(op: Any, inputs: set[ir.Value]) -> bool:
    """Moves the attention, with all that follows from it, until `inputs` are there. False if they need it."""
    producers = [value.owner.operation for value in inputs if isinstance(value, ir.OpResult)]
    later = [other for other in producers if not other.is_before_in_block(op)]
    if not later:
        return True
    last = later[0]
    for other in later:
        last = other if last.is_before_in_block(other) else last
    moving, pending = {op.operation}, list(op.results)
    while pending:
        for user in (use.owner.operation for use in pending.pop().uses):
            if user.block != last.block:
                return False
            if user not in moving and not last.is_before_in_block(user):
                moving.add(user)
                pending += user.results
    if not moving.isdisjoint(later) or not all(
        is_pure(own) or own.name.startswith(("rock.", BUNDLE)) for own in moving
    ):
        return False
    for other in sorted(moving, key=cmp_to_key(block_order), reverse=True):
        other.move_after(last)
    return True


def _is_short(node: Node) -> bool:
    return sum(1 for _ in postorder(node)) <= MOST_FUSED_NODES


def _map(node: Node, axes: Sequence[Axis], like: Tensor, views: Mapping[Node, View]) -> ir.Value:
    """At the insertion point, with the element type of `like`."""
    shape = tuple(as_extent(axis.extent) for axis in axes)
    spec = MapSpec(shape, stored_expr(node, axes, like.dtype, views))
    value = build_map(spec, signature.tensor_type(shape, like.value.type.element_type))
    signature.declare_shape(value, shape)
    return value
