"""From the QK product to what the softmax sees: scale, the score region, then the masks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import and_, itemgetter, or_

from rockgen.core.dtypes import F32, I8, I32
from rockgen.core.expr import IN_FULL_BLOCK, Expr
from rockgen.core.extents import Symbolic
from rockgen.core.spec import HEAD, KEY, POSITION, ROW, AttentionSpec, Score, by_column_group
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.attention.tile_expression import MOST_TANH_GAIN, Scope, StagedReads, TileExpression
from rockgen.passes.kernel.attention.tree_mask import within_tree
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, clamp, constant, fma, minimum, select, vector
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.kernel_plan import Plan

# Within these bounds a scale keeps the scores' order and can wait for the softmax's own multiplication.
_DEFERRABLE_SCALES = (2.0**-40, 2.0**40)
_USUAL_SLOPES = (2.0**-20, 2.0**10)  # Of a soft cap. Their fifth powers fit f32.
_WIDEST_EXPONENT = 60  # Of a scale of V, as far as the row's maximum follows it.


def deferred_scale(attention: AttentionSpec) -> float:
    """The part of the scale that the softmax applies."""
    if attention.score is None:
        return attention.scale if _keeps_order(attention.scale) and not attention.omits_softmax else 1.0
    return _last_factor(attention, attention.score)[1]


def _keeps_order(scale: float) -> bool:
    return _DEFERRABLE_SCALES[0] <= scale <= _DEFERRABLE_SCALES[1]


def _factored(node: Expr) -> tuple[Expr, float]:
    """The node as another times a constant that keeps the order, which may be 1."""
    if node.op == "arith.mulf" and node.dtype == F32:
        for rest, factor in (node.args, node.args[::-1]):
            if factor.op == "arith.constant" and _keeps_order(factor.value):
                return rest, factor.value
    return node, 1.0


def _last_factor(attention: AttentionSpec, score: Score) -> tuple[Expr, float]:
    """Such as a soft cap's. A fill must be rounded where the graph rounds it."""
    return (score.value, 1.0) if attention.may_yield_fill or attention.omits_softmax else _factored(score.value)


def before_softmax(attention: AttentionSpec, score: Score) -> Score:
    """The score less its deferred scale. It scales a float product itself, together with its own first factor."""
    scale = attention.scale

    def rebuilt(node: Expr, args: list[Expr]) -> Expr:
        rest, factor = _factored(node)
        if rest.op == "product" and rest.dtype == F32 and (factor == 1 or _keeps_order(scale)):
            return rest if scale * factor == 1 else rest * (scale * factor)
        return Expr(node.op, node.dtype, *args, value=node.value)

    return replace(score, value=_last_factor(attention, score)[0].fold({}, rebuilt))


def plain_cap(attention: AttentionSpec) -> tuple[float, float] | None:
    """The cap and the slope, where a score is cap * tanh(slope * product) and nothing else has a part in a weight."""
    others = attention.query_scale, attention.key_scale, attention.known_product, attention.weight_factor
    if attention.score is None or any(others) or attention.scales_each_key(attention.value_scale):
        return None
    value = before_softmax(attention, attention.score).value
    if value.op != "math.tanh" or value.dtype != F32 or attention.may_yield_fill or attention.omits_softmax:
        return None
    product, slope = _factored(value.args[0])
    cap = deferred_scale(attention)
    is_usual = cap <= MOST_TANH_GAIN and _USUAL_SLOPES[0] <= slope <= _USUAL_SLOPES[1]
    return (cap, slope) if product.op == "product" and is_usual else None


class ScoreMod:
    def __init__(
        self,
        frame: Frame,
        work: Work,
        rows: Sequence[Row],
        keys: Columns,
        attention: AttentionSpec | None = None,
        staged: StagedReads | None = None,
        query_factors: Sequence[Val] = (),
    ) -> None:
        """`query_factors` are what each row of Q has been divided by."""
        attention = attention or work.plan.attention
        self._attention, self._batch, self._rows, self._keys = attention, work.batch, rows, keys
        self._isa, self._known_product = frame.isa, attention.known_product and frame.tensor(attention.known_product)
        key_scale = None if by_column_group(attention.key_scale) else attention.key_scale
        self._key_scale = key_scale and Scale(frame, work, key_scale)
        self.deferred_scale = deferred_scale(attention)
        score = attention.score and before_softmax(attention, attention.score)
        scope = Scope.of(frame, work)
        self._score = TileExpression(frame, scope, rows, score, staged, self.deferred_scale) if score else None
        self.deferred_factors: list[Val] | None = None  # The softmax must multiply each row's scores by these too.
        self._row_factors, self._needs_factors = row_scales(frame, work, attention.query_scale, rows), FALSE
        if query_factors:
            self._row_factors = list(map(Val.__mul__, query_factors, self._row_factors))
        # Under wgmma the softmax is what the products wait for, so there K's scale alone is worth deferring.
        is_per_head = key_scale is not None and not attention.scales_each_key(key_scale)
        if attention.has_row_factors or query_factors or (is_per_head and work.plan.tiling.warpgroups):
            self._defer_row_factors(work.plan)

    def hold_invariants(self) -> None:
        if self._score:
            self._score.hold_invariants()

    def _defer_row_factors(self, plan: Plan) -> None:
        """Leaves to the softmax those that keep the scores' order, which at run time are nearly always all."""
        attention, (low, high) = self._attention, _DEFERRABLE_SCALES
        if self._key_scale and not attention.scales_each_key(attention.key_scale):
            self._row_factors = [factor * self._key_scale.of_head for factor in self._row_factors]
            self._key_scale = None
        self._needs_factors = TRUE
        if attention.score or attention.weight_factor or attention.omits_softmax:
            return
        if attention.scales_each_key(attention.value_scale) and not plan.tiling.warpgroups:
            return
        pairs = [((factor >= low) & (factor <= high), factor) for factor in self._row_factors]
        self.deferred_factors = [select(defers, factor, 1.0) for defers, factor in pairs]
        self._row_factors = [select(defers, 1.0, factor) for defers, factor in pairs]
        self._needs_factors = self._isa.any(~reduce(and_, (defers for defers, _ in pairs)))

    @property
    def changes_scores(self) -> Val:
        has_scale = self._key_scale or self._attention.scale != self.deferred_scale
        return TRUE if has_scale or self._score or self._known_product else self._needs_factors

    def __call__(
        self, scores: RegisterTile, first_key: Val, is_edge: bool, key_scales: list[Val] | None = None
    ) -> RegisterTile:
        """`key_scales` are the tile's, where the schedule has already loaded them."""
        if self._known_product:
            scores = self._mended(scores, self._known_product, self._keys.shifted(first_key))
        scores = update_if(self._needs_factors, scores, partial(scores.scale_rows, self._row_factors))
        if self._key_scale:
            key_scales = key_scales or self._key_scale.of_keys(self._keys.shifted(first_key), is_edge)
            scores = scores.map_columns(Val.__mul__, key_scales)
        if self._score is None:
            return scores if self._attention.scale == self.deferred_scale else scores * self._attention.scale
        if self._attention.queries.dtype == I8:
            scores = (scores * self._attention.scale).map(lambda value: value.to(I32))
        return RegisterTile(list(map(list, self._score.rows(self._keys.shifted(first_key), is_edge, scores))))

    def _mended(self, scores: RegisterTile, product: Tensor, keys: Columns) -> RegisterTile:
        """Reads the tile's product from memory if the computed one has a NaN."""

        def read_row(_: list[Val], row: Row) -> Iterator[Val]:
            start = product.at(self._batch, row.head, row.position)
            for number, offset in enumerate(keys.offsets):
                if number % 8 == 0:
                    self._isa.fence_schedule()
                key = minimum(keys.first + offset, self._attention.key_count - 1)
                yield (start + product.byte_offset(KEY, key)).load(product.dtype).to(F32)

        total = reduce(Val.__add__, scores.elements())
        return update_if(self._isa.any(~total.equals(total)), scores, lambda: scores.map_rows(read_row, self._rows))


class EdgeMask:
    """Selects rather than adds, so that a NaN at a hidden key is gone."""

    def __init__(
        self,
        frame: Frame,
        work: Work,
        visibility: Visibility,
        rows: Sequence[Row],
        staged: StagedReads | None = None,
        by_bits: bool = False,
    ) -> None:
        """`by_bits` is for wgmma's layout, where a lane has the first two of every eight keys."""
        self._by_bits = by_bits
        self._isa, self._table, self._visibility, self._rows = frame.isa, work.page_table(frame), visibility, rows
        condition = work.plan.attention.condition
        self._tree = work.plan.attention.tree_mask and partial(within_tree, frame, work, visibility, rows)
        self._hidden_score = 0.0 if work.plan.attention.omits_softmax else -math.inf
        root = condition.value if condition else None
        self._spares_full_blocks = root is not None and root.op == "arith.ori" and root.args[0] == IN_FULL_BLOCK
        if condition and self._spares_full_blocks:
            condition = replace(condition, value=condition.value.args[1])
        self._condition = TileExpression(frame, Scope.of(frame, work), rows, condition, staged) if condition else None
        self._reads_rows = any(view.varies_along(ROW) for view in work.plan.attention.condition_inputs)

    def __call__(self, scores: RegisterTile, keys: Columns, has_strays: Val) -> RegisterTile:
        isa, table, visibility = self._isa, self._table, self._visibility
        if self._condition is None:
            masked = self._within_bounds(scores, keys)
        else:
            # Most tiles that a condition cuts lie within the bounds.
            masked = update_if(self._meets_a_bound(keys), scores, partial(self._within_bounds, scores, keys))
            kept = partial(self._kept, self._condition, masked, keys)
            if self._spares_full_blocks:
                is_full = self._condition.compute(IN_FULL_BLOCK, [], self._rows[0], keys.first)
                masked = update_if(isa.any(~is_full), masked, kept)
            else:
                masked = kept()
        if self._tree:
            masked = self._tree(masked, keys, self._hidden_score)
        if table is None:
            return masked
        return update_if(
            has_strays, masked, lambda: table.mask_strays(isa, masked, keys, visibility.begin, visibility.end)
        )

    def _bounds(self, row: Row, keys: Columns) -> tuple[Val, Val]:
        """As offsets of the lane's keys."""
        visibility = self._visibility
        return visibility.row_begin(row.position) - keys.first, visibility.row_end(row.position) - keys.first

    def _meets_a_bound(self, keys: Columns) -> Val:
        bounds = [self._bounds(row, keys) for row in self._rows]
        cuts = [end <= max(keys.offsets) for _, end in bounds]
        cuts += [begin > min(keys.offsets) for begin, _ in bounds if self._visibility.masks_low_keys]
        return self._isa.any(reduce(or_, cuts))

    def _within_bounds(self, scores: RegisterTile, keys: Columns) -> RegisterTile:
        def mask_row(row_scores: list[Val], row: Row) -> Iterator[Val]:
            begin, end = self._bounds(row, keys)
            for number, (offset, score) in enumerate(zip(keys.offsets, row_scores, strict=True)):
                if number % 8 == 7:
                    self._isa.fence_schedule()  # Bounds how many lane masks are live.
                keep = (end > offset) & (begin <= offset) if self._visibility.masks_low_keys else end > offset
                yield select(keep, score, self._hidden_score)

        def mask_by_bits(row_scores: list[Val], row: Row) -> Iterator[Val]:
            """One instruction turns seven bits into predicates, each of which would take a comparison."""
            begin, end = self._bounds(row, keys)
            kept = _bits_below(end) & ~_bits_below(begin) if self._visibility.masks_low_keys else _bits_below(end)
            kept = self._isa.pinned(kept)
            for number, score in enumerate(row_scores):
                yield select((kept & 1 << number).equals(0), self._hidden_score, score)

        return scores.map_rows(mask_by_bits if self._by_bits and len(keys.offsets) <= 32 else mask_row, self._rows)

    def _kept(self, condition: TileExpression, scores: RegisterTile, keys: Columns) -> RegisterTile:
        """Key by key, so that what follows a key need not stay in registers. A stored mask is read row by row."""
        conditions, rows = list(condition.rows(keys, True)), [list(row) for row in scores.rows]
        places = list(product(range(len(rows)), range(len(keys.offsets))))
        for number, (row, column) in enumerate(places if self._reads_rows else sorted(places, key=itemgetter(1))):
            if number % 8 == 7:
                self._isa.fence_schedule()
            rows[row][column] = select(next(conditions[row]), rows[row][column], -math.inf)
        return RegisterTile(rows)


def _bits_below(bound: Val) -> Val:
    """A bit for each of the first 32 offsets among 0, 1, 8, 9, 16 and so on. It is set for those below the bound."""
    within = clamp(bound, 0, 128)
    count = within // 8 * 2 + minimum(within % 8, 2)
    return select(count < 32, (constant(1) << count) - 1, -1)


def weight_gain(attention: AttentionSpec) -> tuple[Score | None, float]:
    """The weight factor less its constant, and that. It multiplies O instead, as 16-bit weights have no room for it."""

    def split(node: Expr) -> tuple[Expr, float]:
        rest, gain = _factored(node)
        if rest is not node or node.op != "arith.mulf":
            return rest, gain
        (left, left_gain), (right, right_gain) = map(split, node.args)
        return left * right, left_gain * right_gain

    if attention.weight_factor is None:
        return None, 1.0
    value, gain = split(attention.weight_factor.value)
    return replace(attention.weight_factor, value=value), gain


class WeightFactors:
    """What multiplies the weights after they have counted in their row's sum, such as dropout. Less `weight_gain`."""

    def __init__(self, frame: Frame, work: Work, rows: Sequence[Row], keys: Columns) -> None:
        attention = replace(work.plan.attention, score=weight_gain(work.plan.attention)[0])
        self._factors = ScoreMod(frame, work, rows, keys, attention) if attention.score else None
        if self._factors:
            self._factors.hold_invariants()

    def applied(self, weights: RegisterTile, qk: RegisterTile, first_key: Val, is_edge: bool) -> RegisterTile:
        if self._factors is None:
            return weights
        scale = self._factors.deferred_scale
        return weights.map(lambda weight, factor: weight * (factor * scale), self._factors(qk, first_key, is_edge))


def row_scales(frame: Frame, work: Work, scale: View | Symbolic | None, rows: Sequence[Row]) -> list[Val]:
    """Q's or O's, for each row."""
    if not isinstance(scale, View):
        return [constant(1 if scale is None else scale, F32)] * len(rows)
    tensor, sharing = frame.tensor(scale), work.plan.attention.heads // scale.shape[HEAD]
    return [tensor.read(work.batch, row.head // sharing, row.position).to(F32) for row in rows]


class Scale:
    """Of a quantised cache. K's multiplies the scores, and V's the weights or, per head, the result."""

    def __init__(self, frame: Frame, work: Work, scale: View | Symbolic) -> None:
        attention = work.plan.attention
        self._per_key = attention.scales_each_key(scale)
        if isinstance(scale, Symbolic):
            self.of_head = constant(scale, F32)
            return
        self._tensor, self._table = frame.tensor(scale), work.page_table(frame)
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

    The PV product takes weight times scale, in 16 bits or 8. So the softmax's row_max follows the largest such
    product rather than the largest weight, and no scale from 2^-60 to 2^60 underflows or overflows.
    """

    def __init__(self, factors: list[Val] | None, score_mod: ScoreMod) -> None:
        self._factors, self._row_factors = factors, score_mod.deferred_factors
        self._score_per_octave = math.log(2) / score_mod.deferred_scale

    def raised(self, isa: Isa, scores: RegisterTile) -> RegisterTile:
        """About the scores that the scaled weights would have."""
        if self._factors is None:
            return scores
        exponents = ((factor.bitcast(I32) >> 23 & 0xFF) - 127 for factor in self._factors)
        octaves = [clamp(exponent, -_WIDEST_EXPONENT, _WIDEST_EXPONENT).to(F32) for exponent in exponents]
        shifts = [octave * self._score_per_octave for octave in octaves]
        if self._row_factors is None:
            return scores.map_columns(Val.__add__, shifts)
        inverses = list(map(isa.reciprocal, self._row_factors))
        return scores.map_rows(lambda row, inverse: map(fma, shifts, [inverse] * len(row), row), inverses)

    def applied(self, weights: RegisterTile) -> RegisterTile:
        return weights if self._factors is None else weights.map_columns(Val.__mul__, self._factors)


def add_partial_scores(frame: Frame, plan: Plan, scores: RegisterTile) -> RegisterTile:
    """Waves that split the head dim add up their scores through LDS. The next tile's barrier frees that space."""
    if plan.head_dim_waves == 1:
        return scores
    isa, wave_size = frame.isa, plan.target.wave_size
    own = scores.elements()
    dtype = plan.qk.result_dtype
    length = min(len(own), VECTOR_BYTES // dtype.size)
    pieces, piece_bytes = len(own) // length, length * dtype.size
    wave = isa.thread // wave_size
    start = frame.lds + plan.tiling.stages * (plan.key_tile_bytes + plan.value_tile_bytes)

    def place(sender: Val, later: int, piece: int) -> Pointer:
        own_bytes = (sender * (pieces * wave_size) + isa.lane) * piece_bytes
        return start + own_bytes + (later * pieces + piece) * wave_size * piece_bytes

    for piece in range(pieces):
        place(wave, 0, piece).store(vector(own[piece * length :][:length]))
    isa.barrier()
    sums: list[Val] = []
    for piece in range(pieces):
        parts = (
            place(wave & -plan.head_dim_waves, later, piece).load(dtype, length) for later in range(plan.head_dim_waves)
        )
        sums += reduce(Val.__add__, parts).elements()
    columns = len(scores.rows[0])
    return RegisterTile([sums[at : at + columns] for at in range(0, len(sums), columns)])
