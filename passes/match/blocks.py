"""Masks that keep or hide whole blocks of scores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rockgen.core.spec import SPARSE_UNIT
from rockgen.dialect.attention_rules import TENSOR_OPERANDS
from rockgen.passes.match.arithmetic import constant_array
from rockgen.passes.match.axes import Space
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.nodes import Node, const, index_value, postorder
from rockgen.passes.match.simplify import apply, as_index, rebuild, substitute

# In units. A larger block would allow no larger tile.
_STORED_SIDES = (16, 8, 4, 2, 1)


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
    kept = _in_steps(kept, math.gcd(*(stride for stride in _strides(kept, space.key) if stride > 1)))
    rows, keys = (math.gcd(*_strides(kept, axis)) for axis in (space.row, space.key))
    size = rows or math.gcd(keys, _STORED_SIDES[0] * SPARSE_UNIT), keys
    if any(side % SPARSE_UNIT for side in size):
        return None
    axes = _block_axes(space, size)
    kept = substitute(kept, {space.row: axes[2].index * size[0], space.key: axes[3].index * size[1]})
    if not kept.is_runtime:
        return Blocks(size, axes, constant_array(kept, axes))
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
