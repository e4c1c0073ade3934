"""Warpgroup products. They run in the background until `wait` hands their registers back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.dtypes import F32, DType
from rockgen.passes.kernel.isa import Words
from rockgen.passes.kernel.nvptx import operand_list, ptx
from rockgen.passes.kernel.values import Val
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, PANEL_ROW_BYTES

STEP = 16  # The depth of one instruction.
# A descriptor's high word: 1024 bytes from one group of eight lines to the next, and the 128-byte swizzle.
_DESCRIPTOR_HIGH = 8 * PANEL_ROW_BYTES // 16 | 1 << 30


@dataclass(frozen=True)
class SharedOperand:
    address: Val
    panel_bytes: int
    transposed: bool = False  # The depth runs across the lines, not along them.

    @property
    def descriptor(self) -> Val:
        """The low word: the address and the distance between panels, both in units of 16 bytes."""
        return (self.address >> 4) + ((self.panel_bytes // 16 if self.transposed else 1) << 16)

    def advance(self, register: str, descriptor: str, step: int) -> str:
        """PTX that leaves the descriptor for one step in `register`."""
        panel, element = divmod(step * STEP, PANEL_ELEMENTS)
        offset = step * STEP * PANEL_ROW_BYTES if self.transposed else panel * self.panel_bytes + element * 2
        return f"add.s32 low, {descriptor}, {offset // 16}; mov.b64 {register}, {{low, {_DESCRIPTOR_HIGH}}};"


def start_product(
    dtype: DType,
    rows: Words | SharedOperand,
    columns: SharedOperand,
    shape: tuple[int, int],
    totals: Sequence[Val] = (),
) -> list[Val]:
    """`shape` is (columns, depth). Rows in registers have four words a step. Without `totals`, it starts from zero."""
    width, depth = shape
    count = width // 2
    column_descriptor, first_row = f"${count}", count + 1
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for step in range(depth // STEP):
        lines.append(columns.advance("b", column_descriptor, step))
        if isinstance(rows, SharedOperand):
            lines.append(rows.advance("a", f"${first_row}", step))
            left, layouts = "a", f"0, {int(columns.transposed)}"
        else:
            left, layouts = operand_list(first_row + 4 * step, 4), f"{int(columns.transposed)}"
        adds = int(bool(totals) or step > 0)
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} "
            f"{operand_list(0, count)}, {left}, b, {adds}, 1, 1, {layouts};"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    inputs = [columns.descriptor, *([rows.descriptor] if isinstance(rows, SharedOperand) else rows)]
    return ptx("\n\t".join(lines), *inputs, updates=totals, results=() if totals else [F32] * count)


def wait(products_left: int, registers: Sequence[Val]) -> list[Val]:
    """The registers pass through the wait, which keeps LLVM from moving their uses before it."""
    return ptx(f"wgmma.wait_group.sync.aligned {products_left};", updates=registers)
