"""From the first product to what the softmax sees: scale, the score region, then the masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from rockgen.core.dtypes import F32, I8, I32
from rockgen.core.expr import BATCH_INDEX, DIAGONAL, HEAD_INDEX, KEY_INDEX, ROW_INDEX, product
from rockgen.core.extents import Symbolic
from rockgen.core.spec import KEY, POSITION, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import Val, clamp, constant, minimum, select, vector
from rockgen.passes.kernel.isa.expressions import evaluate
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import Columns
from rockgen.passes.planning.kernel_plan import Plan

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


_WIDEST_EXPONENT = 60


class Scale:
    def __init__(self, frame: Frame, work: Work, scale: View | Symbolic) -> None:
        attention = work.plan.attention
        self._per_key = attention.scales_each_key(scale)
        if isinstance(scale, Symbolic):
            self.of_head = constant(scale, F32)
            return
        self._tensor, self._table = frame.tensor(scale), PageTable.of(frame, work)
        self._head = self._tensor.at(0 if self._table else work.batch, work.head_of(scale))
        if self._per_key:
            self._visibility = work.visibility(frame)
        else:
            self.of_head = self._head.load(scale.dtype).to(F32)

    def of_keys(self, keys: Columns, is_edge: bool) -> list[Val]:
        """A hidden key's scale may be NaN, and its page may not exist. It takes the nearest visible key's.

        A stray page, which only an edge tile can have, has scales of 1.
        """
        if not self._per_key:
            return [self.of_head] * len(keys.offsets)
        tensor, table, visibility = self._tensor, self._table, self._visibility
        nearest = [clamp(keys.first + offset, visibility.begin, visibility.end - 1) for offset in keys.offsets]

        def load(offset: Val) -> Val:
            return (self._head + offset).load(tensor.dtype).to(F32)

        if table is None:
            return [load(tensor.byte_offset(POSITION, key)) for key in nearest]
        scales = []
        for key in nearest:
            entry = table.entry(key)
            scale = load(table.offset(tensor, entry, key))
            scales.append(select(table.is_stray(entry), 1.0, scale) if is_edge else scale)
        return scales


class ValueScales:
    """V's scales for one tile, where each key has its own.

    The second product takes weight times scale, in 16 bits. So the softmax's reference follows the largest such
    product rather than the largest weight, and no size of scale underflows or overflows.
    """

    def __init__(self, scale: Scale | None, keys: Columns, score_scale: float, is_edge: bool) -> None:
        self._factors = scale.of_keys(keys, is_edge) if scale else None
        self._score_per_octave = math.log(2) / score_scale

    def raised(self, scores: list[list[Val]]) -> list[list[Val]]:
        """About the scores that the scaled weights would have."""
        if self._factors is None:
            return scores
        exponents = ((factor.bitcast(I32) >> 23 & 0xFF) - 127 for factor in self._factors)
        octaves = [clamp(exponent, -_WIDEST_EXPONENT, _WIDEST_EXPONENT).to(F32) for exponent in exponents]
        shifts = [octave * self._score_per_octave for octave in octaves]
        return [[score + shift for score, shift in zip(row, shifts, strict=True)] for row in scores]

    def applied(self, weights: list[list[Val]]) -> list[list[Val]]:
        if self._factors is None:
            return weights
        return [[weight * factor for weight, factor in zip(row, self._factors, strict=True)] for row in weights]


def add_partial_scores(frame: Frame, plan: Plan, scores: Scores) -> Scores:
    """Every wave gets the sums. The barrier that publishes the next tile also frees this space again."""
    if plan.depth_waves == 1:
        return scores
    isa, wave_size = frame.isa, plan.target.wave_size
    own = [score for row in scores for score in row]
    length = min(len(own), VECTOR_BYTES // F32.size)
    pieces, piece_bytes = len(own) // length, length * F32.size
    wave, start = (
        isa.thread // wave_size,
        frame.lds + plan.tiling.stages * (plan.key_tile_bytes + plan.value_tile_bytes),
    )

    def place(sender: Val, later: int, piece: int) -> Pointer:
        own_bytes = (sender * (pieces * wave_size) + isa.lane) * piece_bytes
        return start + own_bytes + (later * pieces + piece) * wave_size * piece_bytes

    for piece in range(pieces):
        place(wave, 0, piece).store(vector(own[piece * length :][:length]))
    isa.barrier()
    sums: list[Val] = []
    for piece in range(pieces):
        parts = (place(wave & -plan.depth_waves, later, piece).load(F32, length) for later in range(plan.depth_waves))
        sums += reduce(Val.__add__, parts).elements()
    return [sums[at : at + len(scores[0])] for at in range(0, len(sums), len(scores[0]))]
