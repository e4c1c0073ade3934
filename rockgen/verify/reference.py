"""A spec's result in float64, straight from docs/masks.md. It shares no arithmetic with the compiler."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from rockgen.core.dtypes import FP8_TYPES
from rockgen.core.expr import (
    BATCH_INDEX,
    DIAGONAL,
    HEAD_INDEX,
    IN_FULL_BLOCK,
    KEY_INDEX,
    LOOKUPS,
    ROW_INDEX,
    Expr,
    load,
    product,
)
from rockgen.core.masks import Bound
from rockgen.core.spec import AttentionSpec, Score, SparseBlocks, Spec
from rockgen.core.views import View
from rockgen.verify.floats import largest, largest_denormals, least_result, smallest_normal, underflow_of

Sample = Mapping[tuple[int, int], np.ndarray]  # Rows, from their sequence's start, by batch entry and head.
Values = dict[Expr, tuple[Any, Any]]  # Each node's value, and the size that its rounding error is relative to.

_SCORES_AT_ONCE = 2**20
_BY_SUFFIX = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "abs": np.abs}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name + kind: function for name, function in _BY_SUFFIX.items() for kind in "fi"},
    **{name: getattr(np, name) for name in ("ceil", "floor", "exp", "log", "sqrt", "tanh", "sin", "cos")},
    **dict.fromkeys(("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi"), lambda value: value),
    **dict.fromkeys(("maximumf", "maxsi"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi"), np.minimum),
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "negf": np.negative,
    "divf": np.divide,
    "powf": np.float_power,  # np.power takes a square root for 0.5, which is NaN at -inf.
    "roundeven": np.rint,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "erf": np.vectorize(math.erf),
    "remsi": np.fmod,
    "divsi": lambda left, right: (left - np.fmod(left, right)) // right,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": np.left_shift,
    "select": np.where,
}


@dataclass(frozen=True)
class Reference:
    """Arrays of shape [B,Hq,Sq,Dv] or [B,Hq,Sq], merged over any splits. All but O and LSE serve to bound errors."""

    output: np.ndarray
    lse: np.ndarray
    magnitude: np.ndarray  # O for |V|: the size of the terms that each element sums.
    kept_keys: np.ndarray
    score_bound: np.ndarray  # No score of the row, nor any partial sum of one, is larger in magnitude.
    underflow: np.ndarray  # The share of the row that its smallest probabilities may lose.
    largest_value: np.ndarray
    denormal_values: np.ndarray  # The most that V's denormals add to an element. gfx90a reads them as zero.
    sees_past_pool: np.ndarray  # The rows that a block table makes NaN.

    def underflow_error(self, dtype: str) -> np.ndarray:
        """A bound on what each row of O loses at the low end of its type, in its weights, in V and in itself."""
        error = self.underflow * self.largest_value + self.denormal_values + least_result(dtype)
        return np.where(self.kept_keys == 0, 0, error)[..., None]


def attend(spec: AttentionSpec, buffers: Mapping[str, np.ndarray]) -> Reference:
    """`spec` is static. Each of `buffers` is an array that starts where the buffer of that name does."""
    return attend_to_some(spec, lambda view: view.layout.read(buffers[view.buffer]), None)


def attend_to_some(spec: AttentionSpec, read: Callable[[View], Any], sample: Sample | None) -> Reference:
    """Only the rows of `sample` are filled in. What `read` gives for a view need only have a shape and be indexed."""
    rows, tensors = spec.queries.shape[:3], Tensors(spec, read)
    output, magnitude = np.zeros((2, *rows, spec.head_dim_v))
    kept, bound, underflow, peak, denormal = np.zeros((5, *rows))
    lse = np.zeros(rows) + (tensors.at(spec.sinks, np.arange(spec.heads))[:, None] if spec.sinks else -np.inf)
    result = Reference(output, lse, magnitude, kept, bound, underflow, peak, denormal, np.zeros(rows, bool))
    with np.errstate(all="ignore"):
        for entry, head in np.ndindex(spec.batch, spec.heads) if sample is None else sample:
            Head(spec, tensors, entry, head).attend(result, sample and sample[entry, head])
    if spec.output.dtype in FP8_TYPES:
        np.clip(output, -largest(spec.output.dtype.name), largest(spec.output.dtype.name), out=output)
    if spec.linear_eps is not None:
        # The state is a mean of V in V's type, so it can be a denormal where no value is.
        underflow[...], denormal[...] = 0, smallest_normal(spec.values.dtype.name)
    return result


def table_indices(view: View, indices: list[Any], wraps: bool) -> tuple[Any, ...]:
    """Where a look-up reads."""

    def inside(index: Any, size: int) -> Any:
        if wraps:
            return np.where((-size <= index) & (index < size), index % size, size - 1)
        return np.clip(index, 0, size - 1)

    return tuple(map(inside, indices, view.shape))


def read_lines(kept: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The right operand of a product, with 0 in the lines that no kept element of the left one multiplies."""
    return np.where(kept.any(axis=0, keepdims=True).T, right, 0)


class Softmax(NamedTuple):
    """Of some rows of a head, over its keys."""

    scores: np.ndarray  # -inf where a key is not kept.
    kept: np.ndarray
    weights: np.ndarray
    factors: Any  # The spec's `weight_factor`.
    lse: np.ndarray
    score_bound: np.ndarray
    nodes: Values  # Those of the spec's `score`.


class Tensors:
    def __init__(self, spec: AttentionSpec, read: Callable[[View], Any], whole: Spec | None = None) -> None:
        """`whole` is a spec that holds the attention, and has more inputs."""
        self._spec, self._arrays = spec, {view: read(view) for view in (whole or spec).inputs}
        # Neighbouring query heads read the same keys.
        self.cache = lru_cache(2)(self._cache)

    def at(self, view: View, *indices: Any) -> Any:
        """An axis of one entry broadcasts."""
        array = self._arrays[view]
        return array[tuple(index if size > 1 else index * 0 for index, size in zip(indices, array.shape, strict=False))]

    def look_up(self, view: View, indices: list[Any], wraps: bool) -> Any:
        return self._arrays[view][table_indices(view, indices, wraps)]

    def span(self, starts: View | None, entry: int, length: int) -> tuple[int, range]:
        """Where a sequence lies: the index on the first axis, and the positions."""
        if starts is None:
            return entry, range(length)
        return 0, range(length)[self.at(starts, entry) : self.at(starts, entry + 1)]

    def pages(self, entry: int, positions: np.ndarray) -> np.ndarray:
        table = self._spec.block_table
        return (
            np.zeros_like(positions) if table is None else self.at(table, entry, positions // self._spec.keys.shape[2])
        )

    def _cache(self, view: View, scale: Any, entry: int, head: int, keys: range) -> np.ndarray:
        """K or V at these positions, times its scale. A page outside the pool holds zeros."""
        positions, owner, exists = np.arange(keys.start, keys.stop), np.array(entry), np.array([True])
        if self._spec.block_table is not None:
            pages = self.pages(entry, positions)
            exists = (pages >= 0) & (pages < view.shape[0])
            owner, positions = np.where(exists, pages, 0), positions % view.shape[2]
        stored = self.at(view, owner, head, positions).astype(np.float64)
        if isinstance(scale, View):
            scale = self.at(scale, owner, head, positions).astype(np.float64)
            scale = scale[:, None] if scale.ndim == 1 else np.repeat(scale, view.shape[3] // scale.shape[1], axis=1)
        return np.where(exists[:, None], stored if scale is None else stored * scale, 0)


class Head:
    """One query head of one sequence, and the keys that P, L and F leave it."""

    def __init__(self, spec: AttentionSpec, tensors: Tensors, entry: int, head: int) -> None:
        self.spec, self.tensors, self.entry, self.head, masks = spec, tensors, entry, head, spec.masks
        self.row_owner, self.rows = tensors.span(spec.cu_seqlens_q, entry, spec.rows)
        key_owner, keys = tensors.span(spec.cu_seqlens_k, entry, spec.key_count)
        last = self._bound(masks.last_valid_kv_index, len(keys) - 1)
        first = max(self._bound(masks.first_valid_kv_index, 0), last - (masks.sliding_window_look_back or 2**80), 0)
        self.first_own_key = self.offset = min(max(last + 1, 0), len(keys)) - len(self.rows)
        if masks.causal and not masks.bottom_right:
            self.offset = self._bound(masks.prefix_offset, 0)
        allowed = keys[first : max(last + 1, 0)]
        self.positions = np.arange(allowed.start, allowed.stop)
        self.key = self.positions - keys.start
        self.pages = tensors.pages(entry, self.positions)
        self.keys, self.values = (
            tensors.cache(view, scale, key_owner, head * view.shape[1] // spec.heads, allowed)
            for view, scale in ((spec.keys, spec.key_scale), (spec.values, spec.value_scale))
        )

    def _bound(self, bound: Bound | None, default: int) -> int:
        if bound is None or bound.constant is not None:
            return default if bound is None else cast(int, bound.value)
        inputs = [self.tensors.at(view, self.entry, self.head) for view in bound.inputs]
        return int(self._evaluate(bound.value, {}, inputs)[bound.value][0])

    def row_groups(self, sampled_rows: Any) -> Iterator[tuple[np.ndarray, tuple[Any, ...]]]:
        """As many rows as fit in memory, as a column, and their place in [B,Hq,Sq]."""
        rows = np.arange(len(self.rows)) if sampled_rows is None else sampled_rows
        step = max(_SCORES_AT_ONCE // max(len(self.key), 1), 1)
        for start in range(0, len(rows) if len(self.key) else 0, step):
            row = rows[start : start + step, None]
            yield row, (self.row_owner, self.head, row[:, 0] + self.rows.start)

    @property
    def _is_past_pool(self) -> np.ndarray:
        return self.pages >= self.spec.keys.shape[0]

    def softmax(self, row: np.ndarray) -> Softmax:
        spec, (scores, bound), nodes = self.spec, self._products(row), Values()
        if spec.score is not None:
            products = {node: (scores, bound) for node in spec.score.value.nodes() if node == product(node.dtype)}
            nodes = self._of_scores(spec.score, row, products)
            scores, bound = nodes[spec.score.value]
        if spec.key_indices is not None:
            scores = scores + np.log(self._times_listed(row))
        kept = np.broadcast_to(self._kept(row) & (scores != -np.inf), (len(row), len(self.key)))
        scores = np.where(kept, np.where(self._is_past_pool, np.nan, scores), -np.inf)
        sink = float(self.tensors.at(spec.sinks, self.head)) if spec.sinks else np.log(spec.linear_eps or 0)
        top = np.nan_to_num(np.maximum(scores.max(axis=1, keepdims=True), sink), nan=np.nan, neginf=0)
        weights = np.exp(scores - top)
        total = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
        weights /= np.where(total == 0, 1, total)
        factor = spec.weight_factor
        factors = self._of_scores(factor, row, {})[factor.value][0] if factor else 1
        bound = np.broadcast_to(bound, kept.shape).max(axis=1, where=kept, initial=0)
        return Softmax(scores, kept, weights, factors, (top + np.log(total))[:, 0], bound, nodes)

    def attend(self, result: Reference, sampled_rows: Any) -> None:
        weight_type = self.spec.probability_dtype.name
        for row, where in self.row_groups(sampled_rows):
            scores, kept, weights, factors, result.lse[where], result.score_bound[where], _ = self.softmax(row)
            values, applied = read_lines(kept, self.values), weights * factors
            result.output[where], result.magnitude[where] = applied @ values, np.abs(applied) @ np.abs(values)
            result.kept_keys[where], result.largest_value[where] = kept.sum(axis=1), np.abs(values).max(initial=0)
            result.sees_past_pool[where] = (kept & self._is_past_pool).any(axis=1)
            relative = np.where(kept, np.exp(scores - scores.max(axis=1, keepdims=True)), 0)
            lost = underflow_of(relative, weight_type) * weights.max(axis=1, keepdims=True) * np.abs(factors)
            # A sink can be the largest score too. The keys are weighed against it in f32.
            result.underflow[where] = np.maximum(lost, underflow_of(weights, "f32")).sum(axis=1)
            if self.spec.probability_dtype not in FP8_TYPES:  # No chip flushes those.
                result.denormal_values[where] = np.abs(applied) @ largest_denormals(values, weight_type)
            divisor = self._row_scale(self.spec.output_scale, where[2])
            result.output[where] /= divisor
            result.magnitude[where] /= np.abs(divisor)
            for sizes in (result.largest_value, result.denormal_values):
                sizes[where] /= np.abs(divisor[:, 0])

    def _row_scale(self, scale: Any, positions: np.ndarray) -> np.ndarray:
        """Q's or O's, as a column."""
        if not isinstance(scale, View):
            return np.full((len(positions), 1), 1.0 if scale is None else scale)
        head = self.head * scale.shape[1] // self.spec.heads
        return self.tensors.at(scale, self.row_owner, head, positions).astype(np.float64)[:, None]

    def _products(self, row: np.ndarray) -> tuple[np.ndarray, Any]:
        """The scaled products of Q and K, and the sum of the sizes of each one's terms."""
        spec, position = self.spec, row + self.rows.start
        queries = self.tensors.at(spec.queries, self.row_owner, self.head, position[:, 0]).astype(np.float64)
        queries = queries * self._row_scale(spec.query_scale, position[:, 0])
        if spec.linear_eps is not None:
            return np.log(_features(queries) @ _features(self.keys).T), 0.0
        scores = spec.scale * queries @ self.keys.T
        # An integer product is exact.
        bound = abs(spec.scale) * np.abs(queries) @ np.abs(self.keys).T if spec.queries.dtype.is_float else abs(scores)
        return scores, bound

    def _of_scores(self, score: Score, row: np.ndarray, products: Values) -> Values:
        spec, position = self.spec, row + self.rows.start
        diagonal = row + self.offset + (self.positions - self.key)[0]
        indices = {ROW_INDEX: position, KEY_INDEX: self.positions, DIAGONAL: diagonal}
        if spec.blocks and spec.blocks.has_full_blocks:
            indices[IN_FULL_BLOCK] = self._listed(row, 2)
        leaves = {leaf: (index, np.abs(index)) for leaf, index in indices.items()}
        inputs: list[Any] = list(score.inputs)
        for number, view in score.broadcast_inputs.items():
            inputs[number] = self.tensors.at(view, self.entry, self.head, position, self.positions)
        return self._evaluate(score.value, leaves | products, inputs)

    def _evaluate(self, expression: Expr, leaves: Values, inputs: list[Any]) -> Values:
        given: dict[Expr, Any] = {BATCH_INDEX: np.int64(self.entry), HEAD_INDEX: np.int64(self.head)}
        loads = (node for node in expression.nodes() if node.op == "input")
        given |= {load(node.value, node.dtype): _widened(inputs[node.value], node) for node in loads}
        known = leaves | {leaf: (value, np.abs(value)) for leaf, value in given.items()}
        for node in (node for node in expression.nodes() if node not in known):
            args = [known[arg] for arg in node.args]
            if node.op in LOOKUPS:
                found = self.tensors.look_up(inputs[node.value], [arg[0] for arg in args], node.op == "wrapping_lookup")
                known[node] = _widened(found, node), np.abs(_widened(found, node))
            else:
                known[node] = _compute(node, args)
        return known

    def _kept(self, row: np.ndarray) -> np.ndarray:
        masks, blocks, at = self.spec.masks, self.spec.blocks, self.tensors.at
        kept, distance = self.pages >= 0, row + self.offset - self.key
        if masks.causal:
            kept = kept & (distance >= 0) & (masks.causal_look_back is None or distance <= masks.causal_look_back)
        if (tree := self.spec.tree_mask) is not None and len(self.rows) <= tree.shape[2]:
            node = self.key - self.first_own_key
            kept = kept & ((node < 0) | at(tree, self.entry, row, np.maximum(node, 0)))
        if self.spec.key_indices is not None:
            kept = kept & (self._times_listed(row) > 0)
        if blocks is None:
            return kept
        if self.spec.cu_seqlens_q or self.spec.cu_seqlens_k:  # Blocks past the pattern are absent.
            counts = (*blocks.given[0].shape[2:], np.inf)
            kept = kept & (row // blocks.rows < counts[0]) & (self.key // blocks.keys < counts[1])
            row = np.minimum(row, counts[0] * blocks.rows - 1)
        if len(blocks.given) == 1:
            key_block = np.minimum(self.key // blocks.keys, blocks.given[0].shape[3] - 1)
            marks = at(blocks.given[0], self.entry, self.head, row // blocks.rows, key_block)
            return kept & ((marks == 0) == blocks.is_inverted)
        return kept & (self._listed(row, 0) | (blocks.has_full_blocks and self._listed(row, 2)))

    def _times_listed(self, row: np.ndarray) -> np.ndarray:
        lists = self.tensors.at(cast(View, self.spec.key_indices), self.row_owner, row[:, 0] + self.rows.start)
        inside = (own[np.isin(own, self.key)] - self.key[0] for own in lists)
        return np.array([np.bincount(own, minlength=len(self.key)) for own in inside])

    def _listed(self, row: np.ndarray, first: int) -> np.ndarray:
        """By the counts and the lists that are given from `first` on."""
        blocks = cast(SparseBlocks, self.spec.blocks)
        place, block = (self.entry, self.head, row // blocks.rows), self.key // blocks.keys
        counts, lists = (self.tensors.at(view, *place)[:, 0] for view in blocks.given[first : first + 2])
        return np.array([np.isin(block, own[: max(count, 0)]) for count, own in zip(counts, lists, strict=True)])


def _widened(values: Any, node: Expr) -> np.ndarray:
    """Floats keep 64 bits, whatever their type."""
    return np.asarray(values).astype(np.float64 if node.dtype.is_float else node.dtype.numpy)


def _compute(node: Expr, args: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """A node's value, and the size that its rounding error is relative to."""
    name, values, sizes = node.op.partition(".")[2], [arg[0] for arg in args], [arg[1] for arg in args]
    if name == "constant":
        value = node.value
    elif name in ("extui", "uitofp"):
        value = np.asarray(values[0]).astype(f"uint{max(node.args[0].dtype.bits, 8)}")
    elif name == "shrui":
        value = (np.asarray(values[0]).astype(f"uint{node.dtype.bits}") >> np.uint8(values[1])).astype(np.int64)
    elif name.startswith("cmp"):
        value = getattr(operator, node.value[-2:])(*values)
    else:
        value = _FUNCTIONS[name](*values)
    # An integer is exact. Only a cast narrows it, and a multiplication, which a hash lets overflow.
    is_typed = node.dtype.is_float or name in ("trunci", "muli") or node.dtype.bits == 1
    value = _widened(value, node) if is_typed else np.int64(value)
    if name in ("addf", "subf", "mulf", "select"):
        return value, np.where(values[0], *sizes[1:]) if name == "select" else _FUNCTIONS[name.replace("sub", "add")](
            *sizes
        )
    return value, sizes[0] + 1 if name == "tanh" else np.abs(value)


def _features(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values + 1, np.exp(np.minimum(values, 0)))
