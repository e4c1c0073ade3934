"""Turns a mask's condition into bounds on the key index, or into whole blocks of scores that it keeps or hides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, cast

import numpy as np

from rockgen.core.polynomials import Size, highest
from rockgen.core.spec import SPARSE_UNIT
from rockgen.dialect.attention_rules import TENSOR_OPERANDS
from rockgen.passes.match.arithmetic import constant_array
from rockgen.passes.match.axes import Space
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.inequalities import MAX_FACTORS, Linear, Lineariser
from rockgen.passes.match.mask_conditions import Condition
from rockgen.passes.match.nodes import Node, const, index_value, load, postorder
from rockgen.passes.match.simplify import COMPARISONS, apply, as_index, fits, rebuild, substitute
from rockgen.passes.match.tensors import Tensor

# In units. A larger block would allow no larger tile.
_STORED_SIDES = (16, 8, 4, 2, 1)


@dataclass(frozen=True, eq=False)
class Bound:
    """`key <= value` or `key >= value`, where the row index is added to the value if it `follows_row`."""

    is_upper: bool
    follows_row: bool
    value: Linear
    condition: Condition

    @property
    def is_narrowed(self) -> bool:
        """Whether it reads an i64 through a cast to i32."""
        nodes = postorder(*(node for node, _ in self.value.terms))
        return any((node.op, node.type) == ("cast", "i32") and node.args[0].type == "i64" for node in nodes)

    @property
    def is_compared_in_i64(self) -> bool:
        return all(node.args[0].type == "i64" for node in postorder(self.condition.predicate) if node.op in COMPARISONS)


class _Table:
    """Stands in for the tensor of a per-batch constant that the graph does not hold as such."""

    type, producer = "i64", ""

    def __init__(self, content: np.ndarray) -> None:
        self.content = content


def bounds_of(condition: Condition, space: Space, lineariser: Lineariser) -> list[Bound] | None:
    """The bounds that say the same as the condition."""
    forms = lineariser.inequalities(condition)
    # A condition on something else than the key may always hold, as `row >= 0` does.
    bounds = [
        bound
        for form in forms or ()
        if (bound := _bound_of(form, condition, space, lineariser)) or form.span(lineariser.any_input)[0] < 0
    ]
    if forms is not None and None not in bounds:
        return cast(list[Bound], bounds)
    if (kept := _stored_table(condition, space)) is not None:
        return _bounds_of_table(kept, condition, space)
    return _bounds_of_diagonals(condition, space)


def stored_blocks(condition: Condition, space: Space) -> tuple[Blocks, list[Bound]] | None:
    """A stored mask as blocks, and the causal bound that cuts them if there is one."""
    if not is_static([space.row, space.key]) or (kept := _stored_table(condition, space)) is None:
        return None
    if blocks := blocks_of_table(kept, space, None):
        return blocks, []
    offset = int(np.max(_last_keys(kept) - np.arange(kept.shape[2]), where=kept.any(axis=3), initial=-kept.shape[2]))
    blocks = blocks_of_table(kept, space, offset) if kept.shape[2] == space.row.extent > 1 else None
    return (blocks, [Bound(True, True, Linear(Index(offset)), condition)]) if blocks else None


def from_indices(bounds: list[Bound], space: Space) -> Node | None:
    """The predicate that says the same as bounds that are single numbers."""
    kept = const(True, "i1")
    for bound in bounds:
        room = (bound.value.index + space.row.index * bound.follows_row - space.key.index) * (2 * bound.is_upper - 1)
        if bound.value.terms or not fits(room.limits, "i32"):
            return None
        kept = apply("and", "i1", kept, apply("greater_equal", "i1", index_value(room, "i32"), const(0, "i32")))
    return kept


def why_no_bounds(condition: Condition, space: Space) -> str:
    predicate = condition.predicate
    if predicate.has_score:
        return "the mask depends on the scores"
    if not predicate.is_runtime:
        return "the constant mask is not a triangle, a band, a range of keys or a set of blocks"
    if any(node.op == "load" and node.value is None and space.key in node.axes for node in postorder(predicate)):
        return "the mask is run-time data that varies along the keys"
    return "the mask does not compare the key index with a per-batch bound, or with the row index plus such a bound"


def _stored_table(condition: Condition, space: Space) -> np.ndarray | None:
    """Where a constant mask keeps keys, if that takes no more room than the graph has given it.

    A dynamic axis is at its longest. A shorter one has the start of that table, and so the same bounds.
    """
    predicate = condition.predicate
    if (
        predicate.is_runtime
        or space.split in predicate.axes
        or not is_static(predicate.axes & {space.batch})
        or (space.key not in predicate.axes and space.key.extent != 1)
    ):
        return None
    stored = max((len(node.value) for node in postorder(predicate) if node.op == "load"), default=0)
    if prod(highest(axis.extent) for axis in predicate.axes) > stored:
        return None
    return constant_array(predicate, space.scores) == condition.truth


def _last_keys(kept: np.ndarray) -> np.ndarray:
    return kept.shape[3] - 1 - kept[..., ::-1].argmax(axis=3)


def _bounds_of_diagonals(condition: Condition, space: Space) -> list[Bound] | None:
    """Any function of `key - row` alone is a band if the diagonals that it keeps are neighbours."""

    def against_zero(node: Node) -> Node | None:
        left, right = map(as_index, node.args) if node.op in COMPARISONS else (None, None)
        if left and right and fits((left - right).limits, "i64"):
            return apply(node.op, "i1", index_value(left - right, "i64"), const(0, "i64"))
        return None

    if condition.predicate.is_runtime or not is_static([space.row, space.key]):
        return None
    kept, ahead = rebuild(condition.kept, against_zero), space.key.index - space.row.index
    for node in postorder(kept):
        if node.op in ("load", "score") or (node.index - ahead * _factor(node.index, space.key)).terms:
            return None
    diagonal, least = Axis("diagonal", space.row.extent + space.key.extent - 1), 1 - space.row.extent
    values = constant_array(substitute(kept, {space.row: Index(), space.key: diagonal.index + least}), [diagonal])
    found = np.flatnonzero(np.broadcast_to(values, diagonal.extent))
    if not len(found) or found[-1] - found[0] >= len(found):
        return None
    lower = Bound(False, True, Linear(Index(int(found[0]) + least)), condition)
    upper = Bound(True, True, Linear(Index(int(found[-1]) + least)), condition)
    return [lower, upper] if found[0] else [upper] if len(found) < diagonal.extent else []


def _bound_of(form: Linear, condition: Condition, space: Space, lineariser: Lineariser) -> Bound | None:
    key, row = _factor(form.index, space.key), _factor(form.index, space.row)
    if not (isinstance(key, int) and isinstance(row, int)):
        return None
    rest = form - Linear(space.key.index * key + space.row.index * row)
    if space.key.extent == 1:
        # The only key is 0, so it may stand on whichever side makes a bound.
        node, truth = condition
        looks_back = node.op in COMPARISONS and node.args[truth].op == "index" and node.args[truth].value
        leading = row or next((factor for _, factor in lineariser.expand(rest).terms), -1 if looks_back else 1)
        key = -1 if leading > 0 else 1
    if abs(key) != 1 or row not in (0, -key) or rest.index.axes & {space.key, space.row, space.split}:
        return None
    if sum(abs(factor) for _, factor in rest.terms) > MAX_FACTORS:
        return None
    return Bound(key < 0, row != 0, rest * -key, condition)


def _factor(index: Index, axis: Axis) -> Size:
    return sum(factor for base, stride, factor in index.terms if base == axis and stride == 1)


def _bounds_of_table(kept: np.ndarray, condition: Condition, space: Space) -> list[Bound] | None:
    """Takes the tightest bounds of each kind around the kept keys. They are the mask if they keep no more keys."""
    keys = kept.shape[3]
    count, rows = kept.sum(axis=3), np.arange(kept.shape[2])
    first, last = kept.argmax(axis=3), _last_keys(kept)
    limits: dict[tuple[bool, bool], Any] = {}
    for follows_row in (False, True) if len(rows) > 1 else (False,):
        shift = rows * follows_row
        limits[False, follows_row] = np.min(first - shift, axis=2, where=count > 0, initial=keys)
        limits[True, follows_row] = np.max(last - shift, axis=2, where=count > 0, initial=-len(rows))

    def counts_match(kinds: list[tuple[bool, bool]]) -> bool:
        low, high = np.zeros_like(count), np.full_like(count, keys - 1)
        for is_upper, follows_row in kinds:
            edge = limits[is_upper, follows_row][..., None] + rows * follows_row
            low, high = (low, np.minimum(high, edge)) if is_upper else (np.maximum(low, edge), high)
        return np.array_equal(np.maximum(high - low + 1, 0), count)

    kinds = list(limits)
    if not counts_match(kinds):
        return None
    for kind in limits:
        fewer = [other for other in kinds if other != kind]
        # A lower bound folds only together with the upper bound that anchors it.
        if counts_match(fewer) and not (kind[0] and (False, kind[1]) in kinds):
            kinds = fewer
    return [Bound(*kind, _per_head(limits[kind], space), condition) for kind in kinds]


def _per_head(values: np.ndarray, space: Space) -> Linear:
    if values.min() == values.max():
        return Linear(Index(int(values.min())))
    batches, heads = values.shape
    position = space.batch.index * (heads * (batches > 1)) + space.head.index * (heads > 1)
    return Linear(terms=((load(cast(Tensor, _Table(values.reshape(-1))), position), 1),))


@dataclass(frozen=True, eq=False)
class Blocks:
    """Which blocks of `size` rows and keys are kept: a constant over `axes`, or where a load is not 0."""

    size: tuple[int, int]
    axes: list[Axis]
    kept: np.ndarray | Node
    is_inverted: bool = False

    @property
    def first_keys(self) -> np.ndarray | None:
        """The first kept key of each block of rows, if each is known to have one."""
        if isinstance(self.kept, Node) or not self.kept.any(axis=3).all():
            return None
        return self.kept.argmax(axis=3) * self.size[1]


def blocks_of(kept: Node, space: Space) -> Blocks | None:
    """Of a predicate that reads the row and the key only through their blocks' numbers."""
    if space.key not in kept.axes or space.split in kept.axes or kept.has_score:
        return None
    if not all(isinstance(stride, int) for axis in (space.row, space.key) for stride in _strides(kept, axis)):
        return None
    if any(node.index.sizes for node in postorder(kept) if node.op != "load"):
        return None
    kept = _in_steps(kept, math.gcd(*(stride for stride in _strides(kept, space.key) if stride > 1)))
    rows, keys = (math.gcd(*_strides(kept, axis)) for axis in (space.row, space.key))
    size = rows or math.gcd(keys, _STORED_SIDES[0] * SPARSE_UNIT), keys
    if any(side % SPARSE_UNIT for side in size):
        return None
    axes = _block_axes(space, size)
    kept = substitute(kept, {space.row: axes[2].index * size[0], space.key: axes[3].index * size[1]})
    if not kept.is_runtime:
        is_listed = kept.is_array and is_static([space.row, space.key])
        return Blocks(size, axes, constant_array(kept, axes)) if is_listed else None
    is_inverted = kept.op == "not"
    kept = kept.args[0] if is_inverted else kept
    if kept.op == "equal" and 0 in (arg.constant for arg in kept.args):
        kept, is_inverted = kept.args[kept.args[0].constant == 0], not is_inverted
    return (
        Blocks(size, axes, kept, is_inverted)
        if kept.op == "load" and kept.type in TENSOR_OPERANDS["blockMask"][1]
        else None
    )


def blocks_of_table(kept: np.ndarray, space: Space, offset: int | None) -> Blocks | None:
    """Of a stored mask. With an `offset`, the blocks are cut by the causal mask `key <= row + offset`."""
    rows, keys = kept.shape[2:]
    allowed = np.broadcast_to(True, (rows, keys)) if offset is None else np.tri(rows, keys, offset, dtype=bool)
    found, room = (_sums(mask, SPARSE_UNIT, SPARSE_UNIT) for mask in (kept, allowed))
    for sides in sorted(itertools.product(_STORED_SIDES, repeat=2), key=math.prod, reverse=True):
        counts = _sums(found, *sides)
        if np.array_equal(counts, _sums(room, *sides) * (counts > 0)):
            size = sides[0] * SPARSE_UNIT, sides[1] * SPARSE_UNIT
            return Blocks(size, _block_axes(space, size), counts > 0)
    return None


def _in_steps(kept: Node, step: int) -> Node:
    """`key < 128` is `key // 128 < 1`, and so a condition on blocks."""

    def divided(node: Node) -> Node | None:
        left, right = map(as_index, node.args) if node.op in ("greater", "greater_equal") else (None, None)
        gap = left and right and left - right - (node.op == "greater")
        if gap and len(gap.terms) == 1 and gap.terms[0].stride == 1 and not (gap // step).nesting:
            return apply("greater_equal", "i1", index_value(gap // step, "i64"), const(0, "i64"))
        return None

    return rebuild(kept, divided) if step else kept


def _strides(root: Node, axis: Axis) -> Iterator[int]:
    terms = [term for node in postorder(root) for term in node.index.terms]
    for base, stride, _ in terms:
        if isinstance(base, Index):
            terms += base.terms
        elif base == axis:
            yield stride


def _block_axes(space: Space, size: tuple[int, int]) -> list[Axis]:
    sides = zip((space.row, space.key), size, strict=True)
    return [space.batch, space.head, *(Axis(f"{axis.name} block", -(-axis.extent // side)) for axis, side in sides)]


def _sums(values: np.ndarray, rows: int, keys: int) -> np.ndarray:
    """Over each block of the last two axes. A strip at a time, so that no wider copy is made of a large mask."""
    starts = range(0, values.shape[-2], rows)
    strips = np.stack([values[..., start : start + rows, :].sum(axis=-2, dtype=np.int32) for start in starts], axis=-2)
    return np.add.reduceat(strips, range(0, values.shape[-1], keys), axis=-1)
