"""From the first product to what the softmax sees: scale, the score region, then the masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from rockgen.core.dtypes import F32, I8, I32
from rockgen.core.expr import BATCH_INDEX, DIAGONAL, HEAD_INDEX, KEY_INDEX, ROW_INDEX, product
from rockgen.core.spec import KEY, AttentionSpec
from rockgen.passes.kernel.columns import Columns
from rockgen.passes.kernel.control import update_if
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.memory import Tensor
from rockgen.passes.kernel.scalar_region import evaluate
from rockgen.passes.kernel.scales import Scale
from rockgen.passes.kernel.values import Val, minimum, select
from rockgen.passes.kernel.visibility import Visibility
from rockgen.passes.kernel.work import Row, Work

Scores = list[list[Val]]  # For each row that a lane holds, in the order of Columns.offsets.

# Within these bounds a scale keeps the scores' order and can wait for the softmax's own multiplication.
_DEFERRABLE_SCALES = (2.0**-40, 2.0**40)


def deferred_scale(attention: AttentionSpec) -> float:
    """The part of the scale that the softmax applies."""
    defers = attention.score is None and _DEFERRABLE_SCALES[0] <= attention.scale <= _DEFERRABLE_SCALES[1]
    return attention.scale if defers else 1.0


class ScoreModifier:
    def __init__(
        self, frame: Frame, work: Work, rows: Sequence[Row], keys: Columns, attention: AttentionSpec | None = None
    ) -> None:
        attention = attention or work.plan.attention
        self._attention, self._batch, self._rows, self._keys = attention, work.batch, rows, keys
        self._isa = frame.isa
        self._inputs = [frame.tensor(operand) for operand in attention.score_inputs]
        self._isa, self._known_product = frame.isa, attention.known_product and frame.tensor(attention.known_product)
        self._key_scale = attention.key_scale and Scale(frame, work, attention.key_scale)
        self._positions = [row.position for row in rows]
        if attention.score and attention.score.value.uses(DIAGONAL):
            self._positions = list(map(work.visibility(frame).own_key, self._positions))
        self.deferred_scale = deferred_scale(attention)

    def __call__(self, scores: Scores, first_key: Val, is_edge: bool) -> Scores:
        if self._known_product:
            scores = self._mended(scores, self._known_product, self._keys.shifted(first_key))
        if self._key_scale:
            factors = self._key_scale.of_keys(self._keys.shifted(first_key), is_edge)
            scores = [[score * factor for score, factor in zip(row, factors, strict=True)] for row in scores]
        if (scale := self._attention.scale) != self.deferred_scale:
            scores = [[score * scale for score in row] for row in scores]
        if (score := self._attention.score) is None:
            return scores
        keys = self._keys.shifted(first_key)
        modified: Scores = []
        for row, position, row_scores in zip(self._rows, self._positions, scores, strict=True):
            inputs = [self._read(tensor, row, keys, is_edge) for tensor in self._inputs]
            if self._attention.queries.dtype == I8:
                row_scores = [score.to(I32) for score in row_scores]
            leaves = {BATCH_INDEX: self._batch, HEAD_INDEX: row.head, ROW_INDEX: position, DIAGONAL: position}
            modified.append([])
            for value, offset in zip(row_scores, keys.offsets, strict=True):
                leaves |= {product(value.dtype): value, KEY_INDEX: keys.first + offset}
                modified[-1].append(evaluate(self._isa, score.value, leaves, [values[offset] for values in inputs]))
        return modified

    def _mended(self, scores: Scores, product: Tensor, keys: Columns) -> Scores:
        """Reads the tile's product from memory if the computed one has a NaN."""

        def read() -> Scores:
            rows = []
            for row in self._rows:
                start, values = product.at(self._batch, row.head, row.position), []
                for number, offset in enumerate(keys.offsets):
                    if number % 8 == 0:
                        self._isa.fence_schedule()
                    key = self._existing(keys.first + offset, 1)
                    values.append((start + product.byte_offset(KEY, key)).load(product.dtype).to(F32))
                rows.append(values)
            return rows

        total = reduce(Val.__add__, (score for row in scores for score in row))
        return update_if(self._isa.any(~total.equals(total)), scores, read)

    def _existing(self, key: Val, length: int) -> Val:
        """An edge tile can reach past the last key. Its scores there are masked afterwards."""
        return minimum(key, self._attention.key_count - length)

    def _read(self, tensor: Tensor, row: Row, keys: Columns, is_edge: bool) -> dict[int, Val]:
        start = tensor.at(self._batch, row.head, row.position)
        if not tensor.operand.varies_along(KEY):
            return dict.fromkeys(keys.offsets, tensor.load_from(start)[0])
        length, runs = keys.runs(tensor.operand.vector_width(KEY))
        values: dict[int, Val] = {}
        for offset in runs:
            parts = [self._existing(keys.first + offset, length)] if is_edge else [keys.first, offset]
            loaded = tensor.load_from(start + tensor.split_offset(KEY, *parts), length)
            values.update(enumerate(loaded, offset))
        return values


class WeightFactors:
    """For graphs that set the probabilities of hidden keys to 0, after those have counted in the sum."""

    def __init__(self, frame: Frame, work: Work, rows: Sequence[Row], keys: Columns) -> None:
        self._factors = None
        if (factor := work.plan.attention.weight_factor) is not None:
            attention = replace(work.plan.attention, score=factor)
            self._factors = ScoreModifier(frame, work, rows, keys, attention)

    def applied(self, weights: Scores, products: Scores, first_key: Val, is_edge: bool) -> Scores:
        if self._factors is None:
            return weights
        rows, scale = (
            zip(weights, self._factors(products, first_key, is_edge), strict=True),
            self._factors.deferred_scale,
        )
        return [[weight * (factor * scale) for weight, factor in zip(*row, strict=True)] for row in rows]


def mask(
    scores: Scores, visibility: Visibility, rows: Sequence[Row], keys: Columns, fence: Callable[[], None] = lambda: None
) -> Scores:
    """Selects rather than adds, so that a NaN at a hidden key is gone. `fence` bounds how many lane masks are live."""
    masked: Scores = []
    for row, row_scores in zip(rows, scores, strict=True):
        begin, end = visibility.row_begin(row.position) - keys.first, visibility.row_end(row.position) - keys.first
        masked.append([])
        for number, (offset, score) in enumerate(zip(keys.offsets, row_scores, strict=True)):
            if number % 8 == 7:
                fence()
            keep = (end > offset) & (begin <= offset) if visibility.masks_low_keys else end > offset
            masked[-1].append(select(keep, score, -math.inf))
    return masked
