"""Recognises one attention, starting from its second product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from typing import Any

from rockgen.core.polynomials import Undecided, common_divisor, lowest
from rockgen.core.views import Layout
from rockgen.passes.match.axes import Frame, Readings, Space
from rockgen.passes.match.evaluate import Evaluator
from rockgen.passes.match.folding import Folded, Scores, fold_masks
from rockgen.passes.match.graph_ops import Element
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.lookups import with_lookups
from rockgen.passes.match.nodes import Node, const, load, operation, postorder
from rockgen.passes.match.outputs import Copies, EarlyUsers, Results
from rockgen.passes.match.pages import Pages
from rockgen.passes.match.product_chains import LONGEST_HEAD_DIM, Chain, one_kernel_pays
from rockgen.passes.match.products import Operand, Product, trace_operand
from rockgen.passes.match.roundings import with_roundings
from rockgen.passes.match.simplify import apply, rebuild, substitute
from rockgen.passes.match.softmax_proof import Softmax, score_candidates, without_zeroing
from rockgen.passes.match.tensors import KERNEL_FLOATS, Tensor

Strided = tuple[Tensor, Layout]
_MAX_EXTENT = 2**31 - 1


class Refusal(Enum):
    """Why a product is no attention's second one, in the order in which matching finds out."""

    PRODUCT = "its second product has a shape that nothing describes, zero points or a type that no kernel takes"
    SIZES = "what it computes depends on how its dynamic sizes compare"
    VALUES = "V is no strided view of an f16, bf16 or f32 tensor"
    SOFTMAX = "the weights are not exp(s) / sum(exp(s)) over the axis that the second product sums"
    GUARD = "a guard gives a row that is empty, or has NaN or extreme scores, a value that no kernel computes"
    SINK = "the column that is joined to the scores is no view of a tensor of sinks"
    SCORES = "the scores are not elementwise work on one product of Q and K whose keys are V's"
    HEAD_DIM = "a head dim is dynamic"
    LAYOUT = "Q, K, V, the scores' other inputs and the result fit no common batch, head, row and key axes"


def furthest(*refusals: Refusal) -> Refusal:
    """Of several attempts, the one that came closest explains most."""
    return max(refusals, key=list(Refusal).index)


@dataclass(frozen=True)
class Attention:
    """All that it takes to build the op."""

    anchor: Tensor
    space: Space
    operands: list[tuple[Operand, Layout]]
    extras: dict[str, Strided]
    masks: Folded
    output: Strided
    lse: Strided | None
    early_users: EarlyUsers
    multiplies_in_f32: bool
    scores: Scores


@dataclass(frozen=True)
class _Found:
    """An attention in terms of the graph's own axes."""

    product: Product
    operands: list[Operand]
    sinks: Operand | None
    scores: Scores
    depth: Axis
    column: Axis
    output: Element
    lse: tuple[Element, EarlyUsers] | None


class Matcher:
    def __init__(self, dead: set[Any]) -> None:
        self._evaluate, self._dead = Evaluator(), dead
        self._folded: dict[tuple[Scores, Space], Folded] = {}

    def match(self, product: Product, weights: int) -> Attention | Refusal:
        """The attention whose probabilities are operand `weights` of the product, or why there is none."""
        refusals = []
        for paged in (True, False):
            try:
                for outcome in self._attempts(product, weights, paged):
                    if isinstance(outcome, Attention):
                        return outcome
                    refusals.append(outcome)
            except Undecided:
                return Refusal.SIZES
        return furthest(Refusal.VALUES, *refusals)

    def match_chain(self, product: Product, chain: Chain) -> Attention | None:
        """The two products as an attention with no softmax."""
        position, (outer, inner, column) = product.result_axes(chain.weights)
        key = Axis("summed", product.length)
        elements = product.elements(position, key.index)
        values = trace_operand(self._evaluate, elements[1 - chain.weights])
        weight = self._evaluate(*elements[chain.weights])
        if values is None or product.result.type not in KERNEL_FLOATS or not weight.is_strided:
            return None
        first = product.result.graph.tensor(chain.first.result)
        if first is None or first.size != outer.extent * inner.extent * key.extent:  # It would be computed many times.
            return None
        output = Copies(self._evaluate, product.result, key, self._dead).of_product(position)
        for queries, keys, depth, score in self._first_products(weight, inner, key, None):
            if queries.tensor.is_constant and keys.tensor.is_constant:
                return None
            is_short = is_static([depth, column]) and max(depth.extent, column.extent) <= LONGEST_HEAD_DIM
            if is_short and not any(
                node.op == "load" and node.tensor.value in chain.between for node in postorder(score)
            ):
                operands, scores = [queries, keys, values], Scores(score, omits_softmax=True)
                found = _Found(product, operands, None, scores, depth, column, output, None)
                origin = next(iter(self._evaluate.origins[weight]), None)
                best = self._best_reading(found, Readings([outer, inner, key, depth], operands, score, origin, Index()))
                batch = outer.extent if outer in keys.position.axes | values.position.axes else 1
                rows = outer.extent * inner.extent if batch == 1 else inner.extent
                pays = one_kernel_pays(batch, rows, key.extent, (depth.extent, column.extent))
                return best if best and (pays or best.masks.skips_tiles) else None
        return None

    def _attempts(self, product: Product, weights: int, paged: bool) -> Iterator[Attention | Refusal]:
        """Before each step, it yields the refusal that stands if the step fails."""
        position, (outer, inner, column) = product.result_axes(weights)
        key = Axis("summed", product.length)
        elements = product.elements(position, key.index)
        values = trace_operand(self._evaluate, elements[1 - weights], paged=paged)
        if values is None or values.tensor.type == "i8" or paged != bool(values.pages):
            return
        yield Refusal.SOFTMAX
        probability = self._evaluate(*elements[weights])
        for candidate in score_candidates(self._evaluate, probability, key):
            origin = next(reversed(self._evaluate.origins[candidate.exponential or candidate.score]), None)
            unzeroed, kept = without_zeroing(probability, candidate.score)
            softmax = Softmax(self._evaluate, candidate, load(product.result, position), unzeroed)
            results = Results(self._evaluate, softmax, product.result, key, self._dead)
            if (output := results.output(position)) is None:
                yield Refusal.GUARD if softmax.is_normalised else Refusal.SOFTMAX
                continue
            yield Refusal.SINK
            sinks = candidate.sink and trace_operand(self._evaluate, candidate.sink)
            if candidate.sink and not sinks:
                continue
            yield Refusal.SCORES
            result = self._evaluate(*output)
            scores, zeroes_nan_rows = softmax.counted_score(result), softmax.zeroes_nan_rows(result)
            if not scores.is_strided:
                continue
            is_plain = scores is candidate.score and not kept and not candidate.exponential
            lse = results.lse(outer.extent * inner.extent) if is_plain else None
            scores = with_roundings(scores, self._evaluate.origins)
            gained = apply("mul", "f32", scores, const(softmax.gain or 1, "f32"))
            for queries, keys, depth, score in self._first_products(gained, inner, key, values.pages):
                if not is_static([depth, column]):
                    yield Refusal.HEAD_DIM
                    continue
                operands, axes = [queries, keys, values], [outer, inner, key, depth]
                described = Scores(score, kept, zeroes_nan_rows)
                found = _Found(product, operands, sinks, described, depth, column, output, lse)
                readings = Readings(axes, operands, score, origin, sinks.position if sinks else Index())
                yield self._best_reading(found, readings) or Refusal.LAYOUT

    def _first_products(
        self, scores: Node, inner: Axis, key: Axis, pages: Pages | None
    ) -> Iterator[tuple[Operand, Operand, Axis, Node]]:
        """Each way to read a product in the scores as Q times K. Other products stay as inputs of the score region."""
        for node in postorder(scores):
            product = Product.of(node.tensor) if node.op == "load" else None
            if product is None or (key.extent != 1 and key not in node.axes):
                continue
            depth = Axis("depth", product.length)
            elements, fixed = product.elements(node.index, depth.index), frozenset([depth, key, inner])
            first = int(key in elements[0][1].axes or (key.extent == 1 and inner in elements[1][1].axes))
            queries = trace_operand(self._evaluate, elements[first], fixed)
            keys = trace_operand(self._evaluate, elements[1 - first], fixed, paged=pages is not None)
            if queries is None or keys is None or key in queries.position.axes or keys.pages != pages:
                continue
            is_integer = {queries.tensor.type == "i8", keys.tensor.type == "i8", node.type == "i32", not node.is_float}
            if len(is_integer) > 1:
                continue
            scaled = operation("score", "f32" if node.is_float else "i32")
            for factor in queries.factors + keys.factors:
                scaled = apply("mul", "f32", scaled, factor)
            if any(product.zero_points):
                queries = replace(queries, zero_point=product.zero_points[first])
                keys = replace(keys, zero_point=product.zero_points[1 - first])
                scaled = operation("cast", "i32", operation("score", "f32"))
            yield queries, keys, depth, rebuild(scores, {node: scaled}.get)

    def _best_reading(self, found: _Found, readings: Readings) -> Attention | None:
        frame = readings.usual()
        best = self._read(found, frame)
        may_split = not (found.sinks or found.operands[1].pages or found.scores.omits_softmax)
        for other in readings.with_splits() if may_split else ():
            split = self._read(found, other)
            if split and (not best or _is_better_split(split, best)):
                frame, best = other, split
                break
        for other in readings.with_other_rows(frame) if best is None or any(_cost(best)) else ():
            causal = self._read(found, other)
            if causal and causal.masks.offsets and not _cost(causal)[1] and (not best or _cost(causal) < _cost(best)):
                best = causal
        return best or self._read(found, readings.flat())

    def _read(self, found: _Found, frame: Frame) -> Attention | None:
        space, indices = frame.space, frame.indices()
        if max(lowest(axis.extent) for axis in space.scores) > _MAX_EXTENT:
            return None
        score, kept = substitute(found.scores.score, indices), found.scores.kept
        if not score.is_strided:
            return None
        scores = replace(found.scores, score=score, kept=kept and substitute(kept, indices))
        if (scores, space) not in self._folded:
            self._folded[scores, space] = with_lookups(fold_masks(scores, space), space, self._evaluate)
        masks = self._folded[scores, space]
        if frame.given_splits:
            masks = replace(masks, split_length=frame.graph_key.extent)
        if any(space.split in node.axes for node in masks.region) or (frame.split and masks.split_length is None):
            return None
        inputs = _input_layouts(found, space, indices)
        output = placed(found.output, frame, [*space.rows, found.column])
        if inputs is None or output is None:
            return None
        lse = placed(found.lse[0], frame, space.rows) if found.lse else None
        early_users = found.lse[1] if found.lse and lse else EarlyUsers()
        in_f32 = all(tensor.type in ("f32", "f64") for tensor in (*found.product.operands, output[0]))
        if scores.omits_softmax:  # Nothing bounds such weights, so they keep the graph's type.
            in_f32 = found.product.operands[0].type != found.operands[2].tensor.type
        return Attention(found.product.result, space, *inputs, masks, output, lse, early_users, in_f32, scores)


def _cost(attention: Attention) -> tuple[int, int]:
    """How many masks stay explicit, and how many bounds differ between heads."""
    masks, head = attention.masks, attention.space.head
    bounds = masks.last_valid + masks.offsets + masks.first_valid
    per_head = [head in bound.index.axes or any(head in node.axes for node, _ in bound.terms) for bound in bounds]
    return len(masks.reasons), sum(per_head)


def _is_better_split(split: Attention, whole: Attention) -> bool:
    """Q may as well be shared by a batch. Masks speak for a split, and so do LSEs over adjoining runs of keys."""
    is_one_run = all(len(layout.axes[2]) == 1 for _, layout in split.operands[1:])
    return _cost(split) < _cost(whole) or (_cost(split) == _cost(whole) and split.lse is not None and is_one_run)


def layout_along(position: Index, axes: list[Axis]) -> Layout | None:
    return position.layout(axes) if position.is_strided and position.axes <= set(axes) else None


def _input_layouts(
    found: _Found, space: Space, indices: dict[Axis, Index]
) -> tuple[list[tuple[Operand, Layout]], dict[str, Strided]] | None:
    """Of Q, K and V, and of the extra operands."""
    queries, keys, values = (operand.position.substitute(indices) for operand in found.operands)
    leading, key = space.batch, space.key
    extras: dict[str, tuple[Tensor, Layout | None]] = {}
    if found.sinks:
        extras["sinks"] = found.sinks.tensor, layout_along(found.sinks.position.substitute(indices), [space.head])
    if pages := found.operands[1].pages:
        table = pages.entry.index.substitute(indices)
        leading, key, page = pages.pool, *split_by_use(space.key, table)
        if not is_static([key]):
            return None
        in_pages = {space.key: page.index * key.extent + key.index}
        keys, values, table = (position.substitute(in_pages) for position in (keys, values, table))
        extras["block_table"] = pages.entry.tensor, layout_along(table, [space.batch, page])
    layouts = [layout_along(queries, [space.batch, space.head, space.row, found.depth])]
    for position, last in ((keys, found.depth), (values, found.column)):
        group, head = split_by_use(space.head, position)
        layouts.append(
            layout_along(position.substitute({space.head: head.index * group.extent}), [leading, head, key, last])
        )
    operands = [(operand, layout) for operand, layout in zip(found.operands, layouts, strict=True) if layout]
    strided = {name: (tensor, layout) for name, (tensor, layout) in extras.items() if layout}
    return (operands, strided) if len(operands) == 3 and len(strided) == len(extras) else None


def split_by_use(axis: Axis, position: Index) -> tuple[Axis, Axis]:
    """The axis as the runs along which the position stays the same, and the number of a run."""
    run = reduce(common_divisor, (stride for base, stride, _ in position.terms if base == axis), axis.extent)
    return Axis(f"{axis.name} in run", run), Axis(f"{axis.name} run", axis.extent // run)


def placed(element: Element, frame: Frame, axes: list[Axis]) -> Strided | None:
    tensor, position = element
    layout = layout_along(position.substitute(frame.indices(for_results=True)), axes)
    return (tensor, layout) if layout and layout.is_permutation() and layout.span == tensor.size else None
