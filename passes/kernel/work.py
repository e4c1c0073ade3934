"""What a workgroup works on, from its number in the grid."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import Extent, ceil_div, largest
from rockgen.core.spec import HEAD
from rockgen.core.views import View
from rockgen.passes.kernel.balance import find_share
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.packing import PackedRows, find_sequence
from rockgen.passes.kernel.values import TRUE, Val, clamp, constant, maximum, minimum, select
from rockgen.passes.kernel.visibility import Visibility
from rockgen.passes.planning.plan import Plan


@dataclass(frozen=True)
class Row:
    """One query row of one head. A row past the end repeats the last one, and is not stored."""

    head: Val
    position: Val  # In Q, so with packed sequences from the start of the first.
    exists: Val


@dataclass(frozen=True)
class Work:
    plan: Plan
    batch: Val
    first_head: Val
    first_row: Val  # Packed: heads vary fastest.
    first_value: Val  # Along V's head dim.
    split: Val
    splits: Val
    slot: Val  # Where the split's partial result goes: its number, or when balanced its number in the whole batch.
    sequence: PackedRows | None = None

    def row(self, offset: Val | int) -> Row:
        plan, packed, exists = self.plan, self.first_row + offset, TRUE
        if self.sequence is not None:
            end = self.sequence.end * plan.tiling.packed_heads
            packed, exists = clamp(end - 1, 0, packed), packed < end
        elif plan.packed_rows % plan.tiling.block_m != 0:
            packed, exists = minimum(packed, plan.packed_rows - 1), packed < plan.packed_rows
        return Row(self.first_head + packed % plan.tiling.packed_heads, packed // plan.tiling.packed_heads, exists)

    def head_of(self, operand: View) -> Val:
        """The head of K, V or a scale that this workgroup's query heads read."""
        return self.first_head // (self.plan.attention.heads // operand.shape[HEAD])

    def visibility(self, frame: Frame) -> Visibility:
        rows = self.row(0).position, self.row(self.plan.tiling.block_m - 1).position
        return Visibility(frame, self.plan, self.batch, self.first_head, rows, self.split, self.sequence)


def locate_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """Workgroups that read the same keys run together, and under a causal mask the longest start first."""
    attention, tiling = plan.attention, plan.tiling
    if attention.cu_seqlens_q is not None:
        return _locate_packed_work(frame, plan, number)
    is_triangular = attention.masks.causal and plan.row_tiles != 1
    if plan.target.chiplets > 1 and plan.row_tiles != 1 and not attention.masks.causal:
        number = _keep_neighbours_on_a_chiplet(number, plan.workgroups, plan.target.chiplets)
    value_tile, number = _divide(frame, number, plan.value_tiles)
    row_tile, number = _longest_first(frame, plan, number) if is_triangular else _divide(frame, number, plan.row_tiles)
    group, number = _divide(frame, number, plan.head_groups)
    if tiling.balanced:
        slot = number
        batch, split, splits = find_share(frame, plan, slot)
    else:
        split, batch = _divide(frame, number, plan.splits)
        batch, slot, splits = constant(0) if attention.batch == 1 else batch, split, constant(plan.splits)
    first_head = group * tiling.packed_heads
    return Work(plan, batch, first_head, row_tile * tiling.block_m, value_tile * tiling.block_dv, split, splits, slot)


def _locate_packed_work(frame: Frame, plan: Plan, number: Val) -> Work:
    """The last tiles start first: a prefill's are its longest."""
    tiling, digits = plan.tiling, []
    for size in (plan.value_tiles, plan.head_groups, plan.splits):
        digit, number = _divide(frame, number, size)
        digits.append(digit)
    value_tile, group, split = digits
    batch, sequence, first_row = find_sequence(frame, plan, plan.query_tiles - 1 - number)
    first_head, first_value = group * tiling.packed_heads, value_tile * tiling.block_dv
    return Work(plan, batch, first_head, first_row, first_value, split, constant(plan.splits), split, sequence)


def _divide(frame: Frame, number: Val, size: Extent) -> tuple[Val, Val]:
    """The remainder and the quotient. Only the vector unit divides by a run-time number."""
    if isinstance(size, int):
        return number % size, number // size
    quotient = frame.isa.uniform(number // size)
    return number - quotient * size, quotient


def _keep_neighbours_on_a_chiplet(number: Val, workgroups: Extent, chiplets: int) -> Val:
    """The hardware deals workgroups to the chiplets in turn, and each has its own L2."""
    each = workgroups // chiplets
    return select(number < each * chiplets, number % chiplets * each + number // chiplets, number)


def _longest_first(frame: Frame, plan: Plan, number: Val) -> tuple[Val, Val]:
    """The row tile, and the number of its head group among those of the whole batch.

    A section of groups goes down through its row tiles together. Most have as many KV heads as there are chiplets,
    which mixes long tiles with short ones. The last is as large as L2 serves, so that no long tile starts late.
    """
    attention, target, tiles = plan.attention, plan.target, plan.row_tiles
    groups = attention.batch * plan.splits * plan.head_groups
    narrow = target.chiplets * (attention.shared_heads // plan.tiling.packed_heads)
    in_l2 = largest(1, target.l2_bytes // 2 // attention.key_bytes // largest(attention.key_count, 1))
    early = largest(ceil_div(groups, narrow) - in_l2, 0) * narrow

    group, from_longest = _divide(frame, maximum(number - early * tiles, 0), largest(groups - early, 1))
    if early != 0:
        early_tile, section = _divide(frame, number // narrow, tiles)
        is_early = number < early * tiles
        from_longest = select(is_early, early_tile, from_longest)
        group = select(is_early, section * narrow + number % narrow, group + early)
    return tiles - 1 - from_longest, group
