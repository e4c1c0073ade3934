"""An attention's gradients in float64, and what rounding can change of them. It shares no arithmetic with the compiler.

With weights P and factors F: dV = (P F)^T dO, and a score's gradient is P (F dO V^T - delta), where a row's delta is
dO . O - dLSE. Q, K and the score's inputs get that times the score's derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockgen.core.backward_spec import BackwardSpec, InputGradient
from rockgen.core.expr import LOOKUPS, READS, product
from rockgen.core.spec import SPLIT
from rockgen.core.views import View
from rockgen.verify.chain_rule import derivatives
from rockgen.verify.floats import epsilon, least_result, underflow_of
from rockgen.verify.reference import Head, Sample, Softmax, Tensors, Values, read_lines, table_indices

_F32_EPSILON = epsilon("f32")
# Times the type's epsilon and the root of the terms' squares, this is at least 7 deviations of a sum's rounding error.
_SPREAD = 3


class Gradient:
    """Each element is a sum of terms."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        """A kernel rounds each term, and the sum, to `dtype`."""
        self.dtype = dtype
        self._parts = np.zeros((5, *shape))
        # Sums over the terms: of them, their magnitudes, their squares, their errors before that rounding, and of 1.
        self.values, self.magnitude, self._squares, self._error, self.terms = self._parts

    def allowance(self, is_random: bool) -> np.ndarray:
        """A bound on the error of a right kernel, which is 0 with no term. Random terms' roundings do not all agree."""
        rounded = self.magnitude
        if is_random:  # Rounding toward zero shrinks all terms, and so their sum.
            rounded = np.minimum(rounded, _SPREAD * np.sqrt(self._squares) + np.abs(self.values))
        summing = _F32_EPSILON * (4 + 2 * np.sqrt(self.terms)) * self.magnitude
        # What is rounded, first as a term and then as the sum, has the earlier error in it.
        error = epsilon(self.dtype) * (rounded + np.abs(self.values) / 2 + 2 * self._error) + summing + self._error
        return np.where(self.terms == 0, 0, error + least_result(self.dtype))

    def add_product(self, where: Any, left: np.ndarray, error: np.ndarray, kept: np.ndarray, right: np.ndarray) -> None:
        """`error` is that of `left`. Both are 0 where they are not `kept`."""
        right = read_lines(kept, right)
        self.values[where] += left @ right
        self.magnitude[where] += np.abs(left) @ np.abs(right)
        self._squares[where] += np.square(left) @ np.square(right)
        self._error[where] += error @ np.abs(right)
        self.terms[where] += kept.sum(axis=1)[:, None]

    def add_terms(self, indices: Sequence[Any], terms: Any, error: Any, kept: np.ndarray) -> None:
        """Those that are `kept`, each at its indices. An axis of one entry takes any index."""
        shape = self.values.shape
        places = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices) if shape[axis] > 1)
        places, terms, error = (np.broadcast_to(part, kept.shape)[kept] for part in (places, terms, error))
        for sums, added in zip(self._parts, (terms, np.abs(terms), np.square(terms), error, 1.0), strict=True):
            np.add.at(sums.reshape(-1), places, added)


def differentiate(spec: BackwardSpec, read: Callable[[View], Any], sample: Sample | None = None) -> list[Gradient]:
    """One for each of the results of a static spec. With a `sample`, as if dO and dLSE were 0 in all other rows.

    The values follow from the attention's own inputs. The O that is given only adds its error to the allowances.
    """
    attention, tensors = spec.attention, Tensors(spec.attention, read, spec)
    gradients = {view: Gradient(view.shape, view.dtype.name) for view in spec.results}
    with np.errstate(all="ignore"):
        for entry, number in np.ndindex(attention.batch, attention.heads) if sample is None else sample:
            head, rows = Head(attention, tensors, entry, number), None if sample is None else sample[entry, number]
            for row, where in head.row_groups(rows):
                _Rows(spec, head, gradients, head.softmax(row), where).add()
            if spec.sink_gradient and spec.lse_gradient and not len(head.key):  # Each row's LSE is the sink.
                positions = np.array(head.rows, int)[slice(None) if rows is None else rows]
                given = tensors.at(spec.lse_gradient, head.row_owner, number, positions).astype(np.float64)
                gradients[spec.sink_gradient].add_terms([number], given, 0, np.ones(len(positions), bool))
    return list(gradients.values())


class _Rows:
    """Some rows of one head."""

    def __init__(
        self, spec: BackwardSpec, head: Head, gradients: dict[View, Gradient], softmax: Softmax, where: tuple[Any, ...]
    ) -> None:
        self._spec, self._head, self._gradients, self._softmax, self._where = spec, head, gradients, softmax, where
        keys, lse = softmax.kept.sum(axis=1), np.nan_to_num(softmax.lse, neginf=0)
        # What a weight can lose in f32: in its score, in the LSE and in the exponential.
        self._wide = _F32_EPSILON * (4 * softmax.score_bound + 2 * np.abs(lse) + 16 + 2 * np.sqrt(keys))[:, None]
        self._has_keys = keys[:, None] > 0

    def _rows_of(self, view: View) -> np.ndarray:
        owner, head, positions = self._where
        indices = (owner, head, 0, positions) if len(view.shape) > SPLIT + 2 else self._where
        return np.where(self._has_keys, self._head.tensors.at(view, *indices).astype(np.float64), 0)

    def add(self) -> None:
        spec, head, softmax, attention = self._spec, self._head, self._softmax, self._spec.attention
        kept, weights, factors, dtype = softmax.kept, softmax.weights, softmax.factors, attention.queries.dtype.name
        d_out, values = self._rows_of(spec.output_gradient), read_lines(kept, head.values)
        applied, lost = weights * factors, self._wide * weights + underflow_of(weights, "f32")
        self._add_to_keys(spec.value_gradient, applied, (lost + underflow_of(weights, dtype)) * np.abs(factors), d_out)

        dot_error = _F32_EPSILON * (4 + math.sqrt(attention.head_dim_v))
        delta, delta_error = self._delta(d_out, applied @ values, dot_error)
        differences = np.where(kept, factors * (d_out @ values.T) - delta, 0)
        d_scores = weights * differences
        error = weights * (dot_error * np.abs(factors) * (np.abs(d_out) @ np.abs(values).T) + delta_error)
        error += lost * np.abs(differences)

        def chained(slope: Any, size: Any) -> tuple[np.ndarray, np.ndarray]:
            passed_on = error * np.abs(slope) + self._wide * np.abs(d_scores) * size
            return np.where(kept, d_scores * slope, 0), np.where(kept, passed_on, 0)

        slopes: Values = derivatives(attention.score.value, softmax.nodes) if attention.score else {product(): (1, 0)}
        d_products, product_error = chained(*slopes.get(product(), (0, 0)))
        product_error += 2 * underflow_of(np.abs(d_products), dtype)
        d_products, product_error = attention.scale * d_products, abs(attention.scale) * product_error
        self._gradients[spec.query_gradient].add_product(self._where, d_products, product_error, kept, head.keys)
        self._add_to_keys(spec.key_gradient, d_products, product_error, self._rows_of(attention.queries))
        for wanted in spec.input_gradients:
            for node in (node for node in slopes if node.op in READS and node.value == wanted.number):
                self._gradients[wanted.view].add_terms(self._indices(wanted, node), *chained(*slopes[node]), kept)
        if spec.sink_gradient and attention.sinks:
            share = np.exp(float(head.tensors.at(attention.sinks, head.head)) - softmax.lse)[:, None]
            error = share * (delta_error + self._wide * np.abs(delta)) + underflow_of(share, "f32") * np.abs(delta)
            counts = np.isfinite(softmax.lse)[:, None]
            self._gradients[spec.sink_gradient].add_terms([head.head], -share * delta, error, counts)

    def _delta(self, d_out: np.ndarray, output: np.ndarray, dot_error: float) -> tuple[np.ndarray, np.ndarray]:
        """And its error, as columns."""
        spec, terms = self._spec, d_out * output
        d_lse = np.zeros((len(output), 1))
        if spec.lse_gradient:
            given = self._head.tensors.at(spec.lse_gradient, *self._where)[:, None]
            d_lse += np.where(np.isneginf(self._softmax.lse)[:, None], 0, given)
        rounding = (d_out * (self._rows_of(spec.attention.output) - output)).sum(axis=1, keepdims=True)
        error = np.abs(rounding) + dot_error * (np.abs(terms).sum(axis=1, keepdims=True) + np.abs(d_lse))
        return terms.sum(axis=1, keepdims=True) - d_lse, error

    def _add_to_keys(self, view: View, weights: np.ndarray, error: np.ndarray, rows: np.ndarray) -> None:
        head, attention = self._head, self._spec.attention
        owner, own_head = 0 if attention.cu_seqlens_k else head.entry, head.head * view.shape[1] // attention.heads
        where = owner, own_head, slice(head.positions[0], head.positions[-1] + 1)
        self._gradients[view].add_product(where, weights.T, error.T, self._softmax.kept.T, rows)

    def _indices(self, wanted: InputGradient, read: Any) -> Sequence[Any]:
        """Of the element that each score reads."""
        head = self._head
        if read.op not in LOOKUPS:
            return head.entry, head.head, self._where[-1][:, None], head.positions
        indices = [self._softmax.nodes[arg][0] for arg in read.args]
        return table_indices(wanted.view, indices, read.op == "wrapping_lookup")
