"""Linear attention as launches of the attention kernel.

With phi = elu + 1, row i is the mean of V under the weights phi(q_i) . phi(k_j). That is two softmaxes:

1. For each feature d, the mean M[d] of V under the weights phi(k_jd), and their sum z[d]. This is an attention whose
   queries are the identity and whose scores are log phi(k); its LSE is log z.
2. The mean of M under the weights phi(q_id) z[d]: an attention whose keys are the identity.

The sums stay logarithms, so no length overflows f16. Under a causal mask, positions come in chunks of D. Step 1 runs
per chunk, a scan merges the chunks before each, and a third attention covers a row's own chunk.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import F32, DType
from rockgen.core.expr import KEY_INDEX, ROW_INDEX, Expr, load, product
from rockgen.core.extents import MAX_EXTENT, Extent, Symbolic, ceil_div, plain
from rockgen.core.masks import Bound, Masks
from rockgen.core.spec import BATCH, HEAD, HEAD_DIM, AttentionSpec, Score
from rockgen.core.views import Layout, Mode, View
from rockgen.dialect import signature
from rockgen.dialect.conversion import read_spec, read_view
from rockgen.passes.kernel.attention.chunk_scan import ChunkScan, FeatureMap, SpreadNans
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.merge import Merge
from rockgen.passes.kernel.ir.values import create, ir_type
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.splits import splits_at_launch
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target
from rockgen.passes.workspaces import workspace

Step = tuple[str, Plan | FeatureMap | ChunkScan | Merge | SpreadNans]  # A kernel, and what its name ends in.


@dataclass(frozen=True)
class LinearAttention:
    queries: View
    keys: View
    values: View
    output: View
    target: Target
    identity: View  # [D,D]
    sinks: View | None  # log(epsilon) for each head.

    @classmethod
    def read_from(cls, op: Any, target: Target) -> LinearAttention:
        """Makes the constants that the kernels need, before the op."""
        spec = read_spec(op)
        queries, epsilon = spec.queries, spec.linear_eps
        for elements in dict.fromkeys(math.prod(view.shape) for view in (queries, spec.keys, spec.output)):
            if isinstance(elements, Symbolic):  # The kernels number the elements with 32 bits.
                complaint = f"linear attention takes {MAX_EXTENT} elements a tensor, got {{}}"
                signature.add_requirement(op.operation.parent, plain(elements), 0, MAX_EXTENT, complaint)
        with ir.InsertionPoint(op):
            identity = _constant(np.eye(queries.shape[HEAD_DIM]), queries.dtype)
            sinks = _constant(np.full(queries.shape[HEAD], math.log(epsilon)), F32) if epsilon else None
        return cls(queries, spec.keys, spec.values, spec.output, target, identity, sinks)

    def steps(self, causal: bool) -> Iterator[Step]:
        if causal:
            yield from self._causal_steps()
            return
        state = self._state(1, self.values.dtype)
        yield "state", self._plan(self._summing(state))
        yield "apply", self._plan(self._applying(state, self.output, None, _feature_score))

    def _causal_steps(self) -> Iterator[Step]:
        batch, heads, rows, chunk = self.queries.shape
        chunks = ceil_div(rows, chunk)
        own, before = self._state(chunks, F32), self._state(chunks, self.values.dtype)
        summing = replace(self._summing(own), split_count=2, split_length=chunk)
        yield "state", replace(self._plan(summing, warpgroups=False), splits_at_launch=chunks)
        yield "scan", ChunkScan(own, before)

        def earlier_score(score: Expr, row: Expr, key: Expr, log_sum: Expr) -> Expr:
            return _in_chunk(_feature_score(score, row, key, log_sum), row, key, chunk)

        # Chunk c's state stands at keys c * D onward, so a band around the diagonal holds all that a row sees.
        parts = Destination(
            workspace(F32, batch, heads, 2, rows, self.values.shape[HEAD_DIM]), workspace(F32, batch, heads, 2, rows)
        )
        earlier = self._applying(before, *_slot(parts, 0), earlier_score)
        band = replace(
            earlier, masks=Masks(causal=True, prefix_offset=Bound(chunk - 1), causal_look_back=2 * chunk - 2)
        )
        yield "earlier", self._plan(band)

        queries, keys, values = (workspace(view.dtype, *view.shape) for view in (self.queries, self.keys, self.values))
        yield "queries", FeatureMap(self.queries, queries)
        yield "keys", FeatureMap(self.keys, keys)
        yield "values", FeatureMap(self.values, values, of_values=True)
        within = _attention(
            queries, keys, values, *_slot(parts, 1), lambda score, row, key: _in_chunk(_log(score), row, key, chunk)
        )
        yield "within", self._plan(replace(within, masks=Masks(causal=True, causal_look_back=chunk - 1), split_count=1))
        yield "merge", Merge(parts, Destination(self.output, None), 2)
        yield "nans", SpreadNans(own.output, self.values, self.output)

    def _state(self, chunks: Extent, dtype: DType) -> Destination:
        """M and log z."""
        batch, heads, _, depth = self.keys.shape
        rows = batch, heads, chunks, depth
        return Destination(workspace(dtype, *rows, self.values.shape[HEAD_DIM]), workspace(F32, *rows))

    def _identities(self, count: Extent) -> View:
        """For each sequence and KV head, `count` identities below each other."""
        batch, heads = ((Mode(self.keys.shape[axis], 0),) for axis in (BATCH, HEAD))
        rows, columns = self.identity.layout.axes
        return replace(self.identity, layout=Layout((batch, heads, (Mode(count, 0), *rows), columns)).simplified())

    def _summing(self, state: Destination) -> AttentionSpec:
        attention = _attention(
            self._identities(1), self.keys, self.values, state.output, state.lse, lambda score, *_: _log_feature(score)
        )
        batch, heads, keys, features = self.keys.layout.axes
        return replace(attention, known_product=self.keys.with_axes(batch, heads, features, keys))

    def _applying(
        self, state: Destination, output: View, lse: View | None, score: Callable[..., Expr]
    ) -> AttentionSpec:
        assert state.lse is not None
        batch, heads, chunks, depth, value_depth = state.output.shape
        features, group = chunks * depth, self.queries.shape[HEAD] // heads
        means = replace(state.output, layout=Layout.row_major((batch, heads, features, value_depth)).simplified())
        entries, kv_heads, row, feature = Layout.row_major((batch, heads, 1, features)).axes
        log_sums = replace(state.lse, layout=Layout((entries, (*kv_heads, Mode(group, 0)), row, feature)).simplified())
        attention = _attention(self.queries, self._identities(chunks), means, output, lse, score, log_sums)
        *rows, columns = self.queries.layout.axes
        repeated = Layout((*rows, (Mode(chunks, 0), *columns)), self.queries.layout.offset).simplified()
        return replace(attention, sinks=self.sinks, split_count=1, known_product=replace(self.queries, layout=repeated))

    def _plan(self, attention: AttentionSpec, **choices: Any) -> Plan:
        plan = choose_plan(attention.typical(), self.target, PerfConfig(choices), keeps_signature=False)
        plan = replace(plan, attention=attention)
        return splits_at_launch(plan, choices) if attention.is_dynamic else plan


def _attention(
    queries: View,
    keys: View,
    values: View,
    output: View,
    lse: View | None,
    score: Callable[..., Expr],
    *score_inputs: View,
) -> AttentionSpec:
    """`score` takes the product, the row, the key and the inputs."""
    loads = (load(number, view.dtype) for number, view in enumerate(score_inputs))
    expression = score(product(), ROW_INDEX, KEY_INDEX, *loads)
    return AttentionSpec(queries, keys, values, output, lse, values.dtype, score=Score(expression, score_inputs))


def _log(value: Expr) -> Expr:
    return value.apply("math.log")


def _log_feature(value: Expr) -> Expr:
    return _log(value + 1).where(value.compare("ogt", 0), value)


def _feature_score(query: Expr, _row: Expr, _key: Expr, log_sum: Expr) -> Expr:
    return _log_feature(query) + log_sum


def _in_chunk(score: Expr, row: Expr, key: Expr, chunk: int) -> Expr:
    return score.where(row.apply("arith.divsi", chunk).compare("eq", key.apply("arith.divsi", chunk)), -math.inf)


def _slot(parts: Destination, number: int) -> tuple[View, View]:
    def one(operand: View | None) -> View:
        assert operand is not None
        batch, heads, (slots,), *rest = operand.layout.axes
        return replace(operand, layout=Layout((batch, heads, (Mode(1, 0),), *rest), number * slots.stride))

    return one(parts.output), one(parts.lse)


def _constant(array: np.ndarray, dtype: DType) -> View:
    tensor = ir.RankedTensorType.get(array.shape, ir_type(dtype))
    numbers = {number: ir.FloatAttr.get(ir_type(dtype), number) for number in np.unique(array).tolist()}
    content = ir.DenseElementsAttr.get([numbers[number] for number in array.ravel().tolist()], type=tensor)
    return read_view(create("arith.constant", [tensor], attributes={"value": content}).result)
