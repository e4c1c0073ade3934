"""Matrix instructions as records.

Both products of an attention have query rows on one side. The other side's *columns* are keys in the QK product
and V's head dim in PV. AMD instructions take the rows as their B operand and NVIDIA's as A, so that on both a
lane's scores are already the operand that it must supply to the PV product.

The order of the summed index is free as long as both operands agree, so a record says only which lanes share it out.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rockgen.core.dtypes import F32, I32, DType
from rockgen.passes.bits import LaneMap, powers


@dataclass(frozen=True)
class MatrixInstruction:
    op: str  # The MLIR op, or what the target's emitter calls it.
    dtype: DType
    rows: int
    columns: int
    inner: int
    row_lanes: LaneMap  # A lane's first row, in the row operand and in the result.
    column_lanes: LaneMap  # A lane's first column in the result.
    registers: tuple[tuple[int, int], ...]  # Each result register's (row, column), from the lane's first.
    operand_column_lanes: LaneMap  # The column that a lane supplies.
    inner_lanes: LaneMap  # The share of the inner dim that a lane supplies. All zero: every lane supplies all of it.

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}x{self.inner}"

    @property
    def result_dtype(self) -> DType:
        return F32 if self.dtype.is_float else I32

    @property
    def lane_rows(self) -> tuple[int, ...]:
        return tuple(sorted({row for row, _ in self.registers}))

    @property
    def column_groups(self) -> int:
        """How many lanes hold results of one row."""
        return 1 << sum(map(bool, self.column_lanes))

    @property
    def inner_groups(self) -> int:
        return 1 << sum(map(bool, self.inner_lanes))

    @property
    def operand_words(self) -> int:
        """32-bit registers that a lane supplies per row or column."""
        return self.inner // self.inner_groups * self.dtype.size // 4


def _columns(*columns: int) -> tuple[tuple[int, int], ...]:
    return tuple((0, column) for column in columns)


def mfma(op: str, dtype: DType, size: int, inner: int) -> MatrixInstruction:
    """CDNA: 64 lanes, results in runs of four."""
    groups = 64 // size
    across, within = powers(size) + (0,) * len(powers(groups)), (0,) * len(powers(size))
    registers = _columns(*(index // 4 * 4 * groups + index % 4 for index in range(size // groups)))
    return MatrixInstruction(
        f"rocdl.mfma.{op}", dtype, size, size, inner,
        across, within + powers(groups, 4), registers, across, within + powers(groups),
    )  # fmt: skip


def wmma_rdna3(op: str, dtype: DType) -> MatrixInstruction:
    """Both half-waves supply the same operands and take alternate columns."""
    across = (1, 2, 4, 8, 0)
    return MatrixInstruction(
        f"rocdl.wmma.{op}", dtype, 16, 16, 16, across, (0, 0, 0, 0, 1), _columns(*range(0, 16, 2)), across, (0,) * 5
    )


def wmma_rdna4(op: str, dtype: DType) -> MatrixInstruction:
    across = (1, 2, 4, 8, 0)
    return MatrixInstruction(
        f"rocdl.wmma.{op}", dtype, 16, 16, 16, across, (0, 0, 0, 0, 8), _columns(*range(8)), across, (0, 0, 0, 0, 1)
    )


def wmma_gfx1250(op: str, dtype: DType, inner: int) -> MatrixInstruction:
    """RDNA 4's layout, at other depths."""
    return replace(wmma_rdna4(op, dtype), op=f"amdgcn.wmma.{op}", inner=inner)


def shared_dots(op: str, dtype: DType) -> MatrixInstruction:
    """For a chip with no matrix unit: vector products of a word each, on a column that DPP takes from another lane.

    So a word that is read from LDS serves eight instructions. Each half-wave has eight of the columns.
    """
    rows, columns, inner = (1, 2, 4, 8, 0), (1, 2, 4, 0, 8), 16 // dtype.size
    return MatrixInstruction(op, dtype, 16, 16, inner, rows, (0, 0, 0, 0, 8), _columns(*range(8)), columns, (0,) * 5)


def mma(op: str, dtype: DType, inner: int) -> MatrixInstruction:
    """NVIDIA's m16n8. A warp's share of a wgmma result repeats this layout."""
    quad = (0, 0, 1, 2, 4)
    registers = ((0, 0), (0, 1), (8, 0), (8, 1))
    return MatrixInstruction(op, dtype, 16, 8, inner, quad, (2, 4, 0, 0, 0), registers, quad, (1, 2, 0, 0, 0))


# Plain multiply-adds on 32 lanes, for f32 on chips whose matrix units lack it.
VECTOR_FMA = MatrixInstruction(
    "fma", F32, 4, 8, 1, (1, 2, 0, 0, 0), (0, 0, 1, 2, 4), _columns(0), (0, 0, 1, 2, 4), (0,) * 5
)
