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

from rockgen.dialect import Layout, Mode, YieldOp
from rockgen.dialect.symbols import Extent
from rockgen.passes.attention import BATCH, DEPTH, HEAD, Attention, Bound, Operand
from rockgen.passes.bits import ceil_div
from rockgen.passes.dtypes import F32, I32, DType
from rockgen.passes.kernel.epilogue import Destination
from rockgen.passes.kernel.linear import ChunkScan, FeatureMap
from rockgen.passes.kernel.merge import Merge
from rockgen.passes.kernel.values import Val, create, emit, ir_type, select
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.plan import Plan
from rockgen.passes.planning.splits import splits_at_launch
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target
from rockgen.passes.workspaces import workspace

Step = tuple[str, Plan | FeatureMap | ChunkScan | Merge]  # A kernel, and what its name ends in.


@dataclass(frozen=True)
class LinearAttention:
    queries: Operand
    keys: Operand
    values: Operand
    output: Operand
    target: Target
    identity: Operand  # [D,D]
    sinks: Operand | None  # log(epsilon) for each head.

    @classmethod
    def read_from(cls, op: Any, target: Target) -> LinearAttention:
        """Makes the constants that the kernels need, before the op."""
        queries, keys, values = map(Operand.read_from, op.operands)
        epsilon = op.attributes["epsilon"].value if "epsilon" in op.attributes else 0
        with ir.InsertionPoint(op):
            identity = _constant(np.eye(queries.shape[DEPTH]), queries.dtype)
            sinks = _constant(np.full(queries.shape[HEAD], math.log(epsilon)), F32) if epsilon else None
        return cls(queries, keys, values, Operand.written_to(op.output).with_unit_axis(2), target, identity, sinks)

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

        def earlier_score(score: Val, row: Val, key: Val, log_sum: Val) -> Val:
            return _in_chunk(_feature_score(score, row, key, log_sum), row, key, chunk)

        # Chunk c's state stands at keys c * D onward, so a band around the diagonal holds all that a row sees.
        parts = Destination(
            workspace(F32, batch, heads, 2, rows, self.values.shape[DEPTH]), workspace(F32, batch, heads, 2, rows)
        )
        earlier = self._applying(before, *_slot(parts, 0), earlier_score)
        band = replace(earlier, causal=True, offset=Bound(constant=chunk - 1), causal_look_back=2 * chunk - 2)
        yield "earlier", self._plan(band)

        queries, keys = (workspace(operand.dtype, *operand.shape) for operand in (self.queries, self.keys))
        yield "queries", FeatureMap(self.queries, queries)
        yield "keys", FeatureMap(self.keys, keys)
        within = _attention(
            queries,
            keys,
            self.values,
            *_slot(parts, 1),
            lambda score, row, key: _in_chunk(_log(score), row, key, chunk),
        )
        yield "within", self._plan(replace(within, causal=True, causal_look_back=chunk - 1, split_count=1))
        yield "merge", Merge(parts, Destination(self.output, None), 2)

    def _state(self, chunks: Extent, dtype: DType) -> Destination:
        """M and log z."""
        batch, heads, _, depth = self.keys.shape
        rows = batch, heads, chunks, depth
        return Destination(workspace(dtype, *rows, self.values.shape[DEPTH]), workspace(F32, *rows))

    def _identities(self, count: Extent) -> Operand:
        """For each sequence and KV head, `count` identities below each other."""
        batch, heads = ((Mode(self.keys.shape[axis], 0),) for axis in (BATCH, HEAD))
        rows, columns = self.identity.layout.axes
        return replace(self.identity, layout=Layout((batch, heads, (Mode(count, 0), *rows), columns)).simplified())

    def _summing(self, state: Destination) -> Attention:
        attention = _attention(
            self._identities(1), self.keys, self.values, state.output, state.lse, lambda score, *_: _log_feature(score)
        )
        batch, heads, keys, features = self.keys.layout.axes
        transposed = Layout((batch, heads, features, keys), self.keys.layout.offset)
        return replace(attention, known_product=replace(self.keys, layout=transposed))

    def _applying(
        self, state: Destination, output: Operand, lse: Operand | None, score: Callable[..., Val]
    ) -> Attention:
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

    def _plan(self, attention: Attention, **choices: Any) -> Plan:
        plan = choose_plan(attention.typical(), self.target, PerfConfig(choices), keeps_signature=False)
        plan = replace(plan, attention=attention)
        return splits_at_launch(plan, choices) if attention.is_dynamic else plan


def _attention(
    queries: Operand,
    keys: Operand,
    values: Operand,
    output: Operand,
    lse: Operand | None,
    score: Callable[..., Val],
    *score_inputs: Operand,
) -> Attention:
    """`score` takes the product, the row, the key and the inputs."""
    dtypes = [F32, I32, I32, I32, I32, *(operand.dtype for operand in score_inputs)]
    holder = ir.Operation.create("scf.execute_region", regions=1, ip=False)
    body = holder.regions[0].blocks.append(*map(ir_type, dtypes))
    with ir.InsertionPoint(body):
        product, _, _, *rest = map(Val, body.arguments, dtypes)
        YieldOp(score(product, *rest).value)
    return Attention(
        queries, keys, values, output, lse, scale=1.0, score_body=body, score_inputs=score_inputs,
        probability_dtype=values.dtype, last_key=None, first_key=None, offset=None, window_look_back=None,
        causal=False, causal_look_back=None, split_count=None, split_length=None,
    )  # fmt: skip


def _log(value: Val) -> Val:
    return emit("math.log", F32, value)


def _log_feature(value: Val) -> Val:
    return select(value > 0, _log(value + 1), value)


def _feature_score(query: Val, _row: Val, _key: Val, log_sum: Val) -> Val:
    return _log_feature(query) + log_sum


def _in_chunk(score: Val, row: Val, key: Val, chunk: int) -> Val:
    return select((row // chunk).equals(key // chunk), score, -math.inf)


def _slot(parts: Destination, number: int) -> tuple[Operand, Operand]:
    def one(operand: Operand | None) -> Operand:
        assert operand is not None
        batch, heads, (slots,), *rest = operand.layout.axes
        return replace(operand, layout=Layout((batch, heads, (Mode(1, 0),), *rest), number * slots.stride))

    return one(parts.output), one(parts.lse)


def _constant(array: np.ndarray, dtype: DType) -> Operand:
    tensor = ir.RankedTensorType.get(array.shape, ir_type(dtype))
    numbers = {number: ir.FloatAttr.get(ir_type(dtype), number) for number in np.unique(array).tolist()}
    content = ir.DenseElementsAttr.get([numbers[number] for number in array.ravel().tolist()], type=tensor)
    return Operand.read_from(create("arith.constant", [tensor], attributes={"value": content}).result)
