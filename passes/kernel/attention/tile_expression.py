"""A score or a condition on a lane's share of a tile.

What follows only the row, only the key, or only the distance between them, is computed once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial, reduce
from operator import or_

from rockgen.core.dtypes import F32, I1, I32, I64, INTEGER_OF_SIZE
from rockgen.core.expr import BATCH_INDEX, DIAGONAL, HEAD_INDEX, IN_FULL_BLOCK, KEY_INDEX, LOOKUPS, ROW_INDEX, Expr
from rockgen.core.extents import highest
from rockgen.core.narrowing import may_wrap, narrowed
from rockgen.core.spec import HEAD, KEY, ROW, AttentionSpec, Score
from rockgen.core.views import View
from rockgen.passes.kernel.attention.sparse import PresentKeys
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.values import Val, fma, lane_index, minimum
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.expressions import look_up, operate
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.kernel_plan import Plan

# The chip's own tanh has about 16 good bits. Up to this factor, it moves a weight about as far as rounding to f16 does.
MOST_TANH_GAIN = 64
# For the inputs that a schedule has brought near: the current tile's values in a lane's row of a given number.
StagedReads = Mapping[View, Callable[[int], list[Val]]]


class Follows(Flag):
    """What a node's value changes with, inside a tile."""

    NOTHING = 0
    ROW = auto()
    KEY = auto()
    BOTH = ROW | KEY


@dataclass(frozen=True)
class Scope:
    """What an expression needs to know of the kernel and of the tile that it is computed in."""

    attention: AttentionSpec
    batch: Val
    own_keys: Callable[[], Callable[[Val], Val]]  # Reads the bounds. What it gives finds a row's DIAGONAL.
    has_one_head: bool = True
    has_short_weights: bool = False  # They are rounded to 16 bits or fewer.
    shares_lookups: bool = False
    aligns_keys: bool = True  # The tile starts where an input's widest load may.
    is_full: Callable[[Val], Val] | None = None  # IN_FULL_BLOCK, by a key.
    indices: Mapping[Expr, Val] = field(default_factory=dict)  # Further leaves, which hold for the whole tile.

    @classmethod
    def of(cls, frame: Frame, work: Work) -> Scope:
        plan = work.plan

        def is_full(key: Val) -> Val:
            return PresentKeys(frame, plan.attention, work.batch, work.first_head, work.row(0).position).is_full(key)

        return cls(
            plan.attention,
            work.batch,
            lambda: work.visibility(frame).own_key,
            has_one_head=plan.tiling.packed_heads == 1,
            has_short_weights=plan.pv.dtype.size <= 2,
            shares_lookups=shares_lookups(plan),
            is_full=is_full,
        )


class TileExpression:
    def __init__(
        self,
        frame: Frame,
        scope: Scope,
        rows: Sequence[Row],
        score: Score,
        staged: StagedReads | None = None,
        gain: float = 1,
        others: Sequence[Expr] = (),
    ) -> None:
        """`gain` is what the value will yet be multiplied by. `others` share the score's inputs and nodes."""
        attention, self._staged = scope.attention, staged or {}
        self._isa, self._scope, self._rows, self._score = frame.isa, scope, rows, score
        self._tensors, self._has_one_head = [frame.tensor(view) for view in score.inputs], scope.has_one_head
        self._ends = highest(attention.rows), highest(attention.key_count)
        self.value, *self.others = roots = [narrowed(root, *self._ends) for root in (score.value, *others)]
        self.nodes = list(dict.fromkeys(node for root in roots for node in root.nodes()))
        self._own_key = scope.own_keys() if DIAGONAL in self.nodes else None
        self.follows: dict[Expr, Follows] = {}
        for node in self.nodes:
            self.follows[node] = reduce(or_, (self.follows[arg] for arg in node.args), self._leaf_follows(node))
        self._diagonal = {
            node for node, step in self._steps().items() if step == 0 and self.follows[node] == Follows.BOTH
        }
        is_coarse = frame.isa.target.has_tanh and scope.has_short_weights
        gains = _gains(list(self.value.nodes()), gain) if is_coarse else {}
        self._coarse = {node for node in gains if node.op == "math.tanh" and gains[node] <= MOST_TANH_GAIN}
        self._fused = _fused_terms(self.nodes)
        self._held: list[dict[Expr, Val]] = [{} for _ in rows]

    def hold_invariants(self) -> None:
        """Computes now what is the same in all key tiles. LLVM leaves what follows a load inside the loop."""
        for row, values in zip(self._rows, self._held, strict=True):
            for node in self.nodes:
                if Follows.KEY not in self.follows[node]:
                    values[node] = self.compute(node, [values[arg] for arg in node.args], row)

    def _steps(self) -> dict[Expr, int | None]:
        """By how much each node changes from a score to the next on its diagonal, where that is a constant."""
        steps: dict[Expr, int | None] = {}
        for node in self.nodes:
            known = [step for arg in node.args if (step := steps[arg]) is not None]
            if node in (ROW_INDEX, KEY_INDEX, DIAGONAL):
                steps[node] = 1
            elif node.op == "input":
                steps[node] = None if any(map(self._score.inputs[node.value].varies_along, (ROW, KEY))) else 0
            elif node.op == "product" or node == IN_FULL_BLOCK or len(known) < len(node.args):
                steps[node] = None
            elif node.op in ("arith.addi", "arith.subi"):
                steps[node] = known[0] + known[1] * (1 if node.op == "arith.addi" else -1)
            elif node.op == "arith.muli" and (factors := [arg for arg in node.args if arg.op == "arith.constant"]):
                steps[node] = sum(known) * factors[0].value
            elif node.op == "arith.trunci" or (node.op == "arith.extsi" and not may_wrap(node.args[0], *self._ends)):
                steps[node] = known[0]
            else:
                steps[node] = None if any(known) else 0
        return steps

    def _leaf_follows(self, node: Expr) -> Follows:
        if node.op == "input":
            view = self._score.inputs[node.value]
            by_row = view.varies_along(ROW) or (view.varies_along(HEAD) and not self._has_one_head)
            return Follows(by_row * Follows.ROW.value | view.varies_along(KEY) * Follows.KEY.value)
        if node == IN_FULL_BLOCK:
            return Follows.KEY
        if node in self._scope.indices:
            return Follows.NOTHING
        if node.op != "index" or node == BATCH_INDEX or (node == HEAD_INDEX and self._has_one_head):
            return Follows.BOTH if node.op == "product" else Follows.NOTHING
        return Follows.KEY if node == KEY_INDEX else Follows.ROW

    def rows(self, keys: Columns, is_edge: bool, products: RegisterTile | None = None) -> Iterator[Iterator[Val]]:
        """The values of each row, whose code is emitted as they are taken."""
        return ((values[0] for values in row) for row in self.rows_with_others(keys, is_edge, products))

    def rows_with_others(
        self, keys: Columns, is_edge: bool, products: RegisterTile | None = None
    ) -> Iterator[Iterator[list[Val]]]:
        """Likewise, with those of `others` after each value."""
        per_tile = dict(self._held[0])
        per_key: list[dict[Expr, Val]] = [{} for _ in keys.offsets]
        per_diagonal: dict[int, dict[int, dict[Expr, Val]]] = {}  # Then by the number of the row.
        dealt = self._look_up_together(keys) if self._scope.shares_lookups else {}

        def values_of(number: int, row: Row) -> Iterator[list[Val]]:
            per_row = dict(self._held[number])
            loaded = {
                at: self._read(at, number, keys, is_edge)
                for at in sorted({node.value for node in self.nodes if node.op == "input"})
                if number == 0 or self._leaf_follows(Expr("input", self._tensors[at].dtype, value=at)) & Follows.ROW
            }
            for column, offset in enumerate(keys.offsets):
                known = {
                    Follows.NOTHING: per_tile,
                    Follows.ROW: per_row,
                    Follows.KEY: per_key[column],
                    Follows.BOTH: {},
                }
                # Only later rows take a value over, since a row that does not exist has the position of another.
                diagonal = {} if row.ahead is None else per_diagonal.setdefault(offset - row.ahead, {})
                known[Follows.BOTH] |= next((shared for at, shared in diagonal.items() if at < number), {})
                for node in self.nodes:
                    if node in (values := known[self.follows[node]]):
                        continue
                    if node.op == "input":
                        values[node] = loaded[node.value][offset]
                    elif node.op == "product":
                        assert products is not None
                        values[node] = products.rows[number][column]
                    elif node in dealt:
                        values[node] = dealt[node](offset)
                    elif node in self._fused:
                        at = self._fused[node]
                        args = [known[self.follows[arg]][arg] for arg in (*node.args[at].args, node.args[1 - at])]
                        if node.op == "arith.subf":
                            negated = 0 if at else 2
                            args[negated] = -args[negated]
                        values[node] = fma(*args)
                    elif node == KEY_INDEX:
                        values[node] = keys.first + offset
                    else:
                        args = [known[self.follows[arg]][arg] for arg in node.args]
                        values[node] = self.compute(node, args, row, keys.first)  # A tile lies in one sparse block.
                diagonal[number] = {node: known[Follows.BOTH][node] for node in self._diagonal}
                yield [known[self.follows[root]][root] for root in (self.value, *self.others)]

        return (values_of(number, row) for number, row in enumerate(self._rows))

    def _look_up_together(self, keys: Columns) -> dict[Expr, Callable[[int], Val]]:
        """The wave reads a table that follows only the key in a few loads, with a key per lane.

        For each such look-up, a function then fetches the value at one of the lane's offsets from the lane that has it.
        """
        isa, wave = self._isa, self._isa.target.wave_size
        lookups = [node for node in self.nodes if node.op in LOOKUPS and self.follows[node] == Follows.KEY]
        if not lookups or keys.lanes is None or sum(keys.lanes) + max(at % wave for at in keys.offsets) >= wave:
            return {}
        # A key's lane is its remainder. Lanes that were the same for all tiles would be hoisted, and then spilled.
        start, values = keys.first - lane_index(keys.lanes, isa.thread), {}
        first = start + ((isa.lane - start) & (wave - 1))
        for part in sorted({offset // wave for offset in keys.offsets}):
            key = minimum(first + part * wave, self._scope.attention.key_count - 1)
            compute = partial(self.compute, row=self._rows[0], key=key)
            values[part] = {node: node.fold({}, compute) for node in lookups}

        def fetch(node: Expr, offset: int) -> Val:
            return _from_lane(isa, values[offset // wave][node], (keys.first + offset % wave) & (wave - 1))

        return {node: partial(fetch, node) for node in lookups}

    def compute(self, node: Expr, args: Sequence[Val], row: Row, key: Val | None = None) -> Val:
        """One node for one score, whose key must exist."""
        if node.op == "input":
            place = self._scope.batch, row.head, row.position
            return self._tensors[node.value].read(*place, 0 if key is None else key)
        if node.op in LOOKUPS:
            return look_up(self._tensors[node.value], args, wraps=node.op == "wrapping_lookup")
        if node == IN_FULL_BLOCK and key is not None and self._scope.is_full:
            return self._scope.is_full(key)
        if node in self._coarse:
            return self._isa.approximate("tanh", args[0].to(F32)).to(node.dtype)
        if node.op != "index":
            return operate(self._isa, node, args)
        if node == DIAGONAL and self._own_key:
            return self._own_key(row.position)
        if node == KEY_INDEX and key is not None:
            return key
        return {BATCH_INDEX: self._scope.batch, HEAD_INDEX: row.head, **self._scope.indices}.get(node, row.position)

    def _read(self, number: int, row_number: int, keys: Columns, is_edge: bool) -> dict[int, Val]:
        tensor, row = self._tensors[number], self._rows[row_number]
        if tensor.operand in self._staged:
            return dict(zip(keys.offsets, self._staged[tensor.operand](row_number), strict=True))
        start = tensor.at(self._scope.batch, row.head, row.position)
        if not tensor.operand.varies_along(KEY):
            return dict.fromkeys(keys.offsets, tensor.load_from(start)[0])
        length, runs = keys.runs(tensor.operand.vector_width(KEY) if self._scope.aligns_keys else 1)
        last = self._scope.attention.key_count - length
        values: dict[int, Val] = {}
        for offset in runs:
            # An edge tile can reach past the last key. Its scores there are masked afterwards.
            parts = [minimum(keys.first + offset, last)] if is_edge else [keys.first, offset]
            loaded = tensor.load_from(start + tensor.split_offset(KEY, *parts), length)
            values.update(enumerate(loaded, offset))
        return values


def shares_lookups(plan: Plan) -> bool:
    """A warpgroup has so few registers to spare that ptxas waits for each load before it starts the next."""
    return plan.tiling.warpgroups


def _from_lane(isa: Isa, value: Val, lane: Val) -> Val:
    if value.dtype == I1:
        return isa.read_lane(value.to(I32, signed=False), lane) > 0
    bits = value.bitcast(I64 if value.dtype.size == 8 else INTEGER_OF_SIZE[value.dtype.size])
    moved = isa.read_lane(bits.to(I32), lane).to(bits.dtype, signed=False)
    if bits.dtype == I64:
        moved |= isa.read_lane((bits >> 32).to(I32), lane).to(I64, signed=False) << 32
    return moved.bitcast(value.dtype)


def _fused_terms(nodes: Sequence[Expr]) -> dict[Expr, int]:
    """The sums that take in the multiplication of one term, and its number.

    Only terms that follow the product do. Arithmetic on indices and inputs must round as it is written.
    """
    inexact: set[Expr] = set()
    fused = {}
    for node in nodes:
        if node.op == "product" or inexact.intersection(node.args):
            inexact.add(node)
        terms = [at for at, arg in enumerate(node.args) if arg.op == "arith.mulf" and arg in inexact]
        # Of two such terms, which may be equal, neither is: their difference would not be zero.
        if node.op in ("arith.addf", "arith.subf") and node.dtype == F32 and len(terms) == 1:
            fused[node] = terms[0]
    return fused


def _gains(nodes: Sequence[Expr], last: float) -> dict[Expr, float]:
    """At most how far the score moves when a node moves by 1."""
    gains = dict.fromkeys(nodes, 0.0) | {nodes[-1]: last}
    for node in reversed(nodes):
        numbers = [abs(arg.value) for arg in node.args if arg.op == "arith.constant"]
        factor = numbers[0] if node.op == "arith.mulf" and numbers else math.inf
        if node.op in ("arith.addf", "arith.subf", "arith.negf", "arith.extf", "arith.truncf", "arith.select"):
            factor = 1.0 if node.dtype.is_float else math.inf
        for arg in node.args:
            gains[arg] += gains[node] * factor
    return gains
