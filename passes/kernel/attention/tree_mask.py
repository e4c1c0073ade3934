"""A draft tree's mask, over the last keys of a sequence. Only edge tiles apply it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.values import Val, clamp, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile

_LOADS_IN_FLIGHT = 16


def within_tree(
    frame: Frame,
    work: Work,
    visibility: Visibility,
    rows: Sequence[Row],
    scores: RegisterTile,
    keys: Columns,
    fill: float,
) -> RegisterTile:
    """A few keys at a time, each under a branch, which skips those before the tree and bounds the registers."""
    assert work.plan.attention.tree_mask is not None
    mask = frame.tensor(work.plan.attention.tree_mask)
    last, first = mask.operand.shape[-1] - 1, keys.first - visibility.tree_start

    def masked(part: list[list[Val]], offsets: Sequence[int]) -> list[list[Val]]:
        def kept(row: Row, score: Val, node: Val) -> Val:
            # Were it the same in every tile, the row's address would take registers from the main loop.
            own = clamp(select(first + max(offsets) < 0, 0, row.position) - visibility.first_row, 0, last)
            return select((node < 0) | mask.read(work.batch, own, clamp(node, 0, last)), score, fill)

        return [
            [kept(row, score, first + offset) for score, offset in zip(own, offsets, strict=True)]
            for row, own in zip(rows, part, strict=True)
        ]

    found, step = [list(row) for row in scores.rows], max(_LOADS_IN_FLIGHT // len(rows), 1)
    for start in range(0, len(keys.offsets), step):
        offsets, part = keys.offsets[start : start + step], [row[start : start + step] for row in found]
        meets_tree = (first + max(offsets) >= 0) & (keys.first + min(offsets) < visibility.end)
        for row, new in zip(
            found, update_if(frame.isa.any(meets_tree), part, partial(masked, part, offsets)), strict=True
        ):
            row[start : start + step] = new
    return RegisterTile(found)
