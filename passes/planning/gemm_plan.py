"""What follows from a GEMM, a target and a tiling: how its operands are loaded, its sizes and its grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

from rockgen.core.dtypes import BF16, F8_E5M2, F8_OCP, F16, F32, F64, FLOAT_TYPES, FP8_TYPES, I8, QUANTISED_TYPES, DType
from rockgen.core.extents import Extent, ceil_div, common_factor, highest, lowest, power_factor, round_up, smallest
from rockgen.core.gemm_spec import INNER, LINE, GemmSpec
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.core.views import VECTOR_BYTES, Mode, View
from rockgen.errors import Unsupported
from rockgen.passes.bits import is_power
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    MAX_COLUMNS,
    PANEL_ROW_BYTES,
    SWIZZLE_LINES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
)
from rockgen.passes.planning.kernel_plan import MAX_READING_WAVES, is_key_major
from rockgen.passes.planning.tiling import GemmTiling
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.target import SIMDS

MIN_LINES = 16
MAX_STAGES = 24
MAX_SPLITS = 32
WGMMA_TYPES = (F16, BF16, I8, F8_OCP, F8_E5M2)
_BOOKKEEPING_REGISTERS = 32


def matrix_instructions(dtype: DType, target: Target) -> list[MatrixInstruction]:
    """Those for this type, best first, or else for a type that holds all its values."""
    for wanted in (dtype, *([F16] if dtype in FP8_TYPES else []), *([F32] if dtype.is_float else [])):
        if found := [instruction for instruction in target.matrix_instructions if instruction.dtype == wanted]:
            return found
    raise Unsupported(f"{target.name} has no instruction for {dtype} products")


@dataclass(frozen=True)
class GemmOperand:
    expression: TensorExpr
    shape: tuple[Extent, ...]  # [B,lines,K]
    dtype: DType

    @cached_property
    def source(self) -> View:
        """The input that sets the order of the loads: the one with the most bytes. It has the operand's shape."""

        def weight(view: View) -> int:
            sizes = (highest(mode.size) for axis in view.layout.axes[LINE:] for mode in axis if mode.stride)
            return prod(sizes) * view.dtype.size

        return max(self.expression.broadcast_inputs.values(), key=weight).broadcast_to(self.shape)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether neighbouring lines, rather than one line's elements, are neighbours in memory."""
        strides = [[mode.stride for mode in axis if mode.stride][-1:] for axis in self.source.layout.axes[LINE:]]
        return is_key_major(self.source.with_unit_axis(0)) or strides[0] == [1] != strides[1]

    @cached_property
    def is_stored(self) -> bool:
        """Whether its elements are those of `source`, perhaps in a type that the loader converts."""
        node = self.expression.value
        while node.op == "arith.extf" or (node.op == "arith.truncf" and node.dtype == self.dtype not in FP8_TYPES):
            (node,) = node.args
        if node.op == "arith.sitofp" and node.args[0].dtype == I8 and self.dtype in FLOAT_TYPES:
            (node,) = node.args
        return node.op == "input" and (node.dtype == self.dtype or (self.dtype in FLOAT_TYPES and node.dtype != F64))

    @cached_property
    def steps(self) -> int:
        """The operations that compute an element."""
        return sum(bool(node.args) for node in self.expression.value.nodes())

    @property
    def can_be_fused(self) -> bool:
        """Whether the loader can compute it."""
        views = self.expression.broadcast_inputs.values()
        return self.is_stored or (not self.expression.tables and any(map(_varies_in_a_tile, views)))

    @property
    def varies_along_batch(self) -> bool:
        inputs = self.expression.broadcast_inputs.values()
        return self.expression.value.uses(coordinate(0)) or any(view.varies_along(0) for view in inputs)

    @property
    def contiguous_axis(self) -> int:
        return LINE if self.is_transposed else INNER

    @property
    def load_width(self) -> int:
        """The elements of one load. A computed operand takes as many as 16 bytes of its source stand for."""
        if self.is_stored:
            return self.source.vector_width(self.contiguous_axis)
        last = self.source.layout.axes[self.contiguous_axis][-1]
        is_packed = last == Mode(2, 0)
        bits = min(self.source.dtype.size * 8 >> is_packed, self.dtype.bits)
        return power_factor(common_factor(self.shape[self.contiguous_axis]), VECTOR_BYTES * 8 // bits)

    @property
    def has_wide_loads(self) -> bool:
        return self.load_width * self.source.dtype.size == VECTOR_BYTES

    def is_plain_copy(self, dtype: DType) -> bool:
        return self.is_stored and self.source.dtype == dtype and self.has_wide_loads

    @cached_property
    def for_tma(self) -> View | None:
        """With its batch as two axes, if a tensor map can describe it."""
        batch, *others = self.source.layout.axes
        if len(batch) > 2 or not self.is_plain_copy(self.dtype):
            return None
        if not all(len(axis) == 1 and (axis[0].stride or axis[0].size == 1) for axis in others):
            return None
        outer, inner = (Mode(1, 0), *batch)[-2:]
        return self.source.with_axes((outer,), (inner,), *others)


def _varies_in_a_tile(view: View) -> bool:
    return view.varies_along(LINE) or view.varies_along(INNER)


def operands_of(gemm: GemmSpec) -> tuple[GemmOperand, GemmOperand]:
    left, right = gemm.operand_shapes
    return GemmOperand(gemm.left, left, gemm.dtype), GemmOperand(gemm.right, right, gemm.dtype)


def why_no_warpgroups(operand: GemmOperand, target: Target) -> str | None:
    if not target.warpgroups:
        return f"{target.name} has no wgmma"
    if operand.dtype not in WGMMA_TYPES:
        return f"its types are {', '.join(map(str, WGMMA_TYPES))}"
    if lowest(operand.shape[INNER]) == 0:
        return "the TMA cannot describe an inner dim that may be empty"
    if operand.for_tma is None:
        return "the TMA needs operands that are stored, in lines that start at multiples of 16 bytes"
    if operand.is_transposed and operand.source.dtype.size == 1:
        return "wgmma cannot transpose bytes"
    return None


@dataclass(frozen=True)
class GemmPlan:
    gemm: GemmSpec
    target: Target
    tiling: GemmTiling
    most_rows: int  # Of the calls that it serves.

    @cached_property
    def operands(self) -> tuple[GemmOperand, GemmOperand]:
        return operands_of(self.gemm)

    @cached_property
    def instruction(self) -> MatrixInstruction:
        instructions = matrix_instructions(self.gemm.dtype, self.target)
        for instruction in instructions:
            if instruction.name == self.tiling.matrix:
                return instruction
        names = ", ".join(instruction.name for instruction in instructions)
        raise Unsupported(f"{self.target.name} has no {self.tiling.matrix} instruction for this type, only {names}")

    @property
    def dtype(self) -> DType:
        """Of the products."""
        return self.gemm.dtype if self.tiling.warpgroups else self.instruction.dtype

    @property
    def sums_each_tile_apart(self) -> bool:
        """A wgmma in fp8 keeps only about 14 bits of its sums, so each tile's starts from zero and is added in f32."""
        return self.tiling.warpgroups and self.dtype in FP8_TYPES

    @property
    def threads(self) -> int:
        return (self.tiling.waves + WARPGROUP_WAVES * self.tiling.warpgroups) * self.target.wave_size

    @property
    def row_waves(self) -> int:
        return self.tiling.waves // self.tiling.column_waves

    @property
    def wave_rows(self) -> int:
        return self.tiling.block_m // self.row_waves

    @property
    def wave_columns(self) -> int:
        return self.tiling.block_n // self.tiling.column_waves

    @property
    def row_tiles(self) -> Extent:
        return 1 if self.most_rows <= self.tiling.block_m else ceil_div(self.gemm.rows, self.tiling.block_m)

    @property
    def column_tiles(self) -> Extent:
        return ceil_div(self.gemm.columns, self.tiling.block_n)

    @property
    def inner_tiles(self) -> Extent:
        return ceil_div(self.gemm.inner, self.tiling.block_k)

    @property
    def split_tiles(self) -> Extent:
        """The inner tiles of each split. The last ones may have fewer."""
        return ceil_div(self.inner_tiles, self.tiling.splits)

    @property
    def output_tiles(self) -> Extent:
        """With each split counted."""
        return self.gemm.batch * self.row_tiles * (self.column_tiles * self.tiling.splits)

    @property
    def workgroups(self) -> Extent:
        if self.tiling.warpgroups:  # They take one tile after another.
            return smallest(self.output_tiles, self.target.compute_units * self.residents)
        return self.output_tiles

    @property
    def tile_lines(self) -> tuple[int, int]:
        """That LDS holds of each operand. A wgmma reads on past the last row, and those sums are dropped."""
        rows, most = self.tiling.block_m, min(highest(self.gemm.rows), self.most_rows)
        if self.tiling.warpgroups and not self.operands[0].is_transposed:
            rows = min(rows, round_up(most, SWIZZLE_LINES))
        return rows, self.tiling.block_n

    @cached_property
    def lds_dtypes(self) -> tuple[DType, DType]:
        """Weights of 8 bits stay so in LDS where few waves read each, and are widened after the read."""
        right = self.operands[1]
        is_bytes = right.is_stored and right.source.dtype in QUANTISED_TYPES and not right.is_transposed
        keeps_bytes = is_bytes and self.dtype.size == 2 and self.row_waves <= MAX_READING_WAVES
        return self.dtype, right.source.dtype if keeps_bytes else self.dtype

    @property
    def tile_bytes(self) -> tuple[int, int]:
        pairs = zip(self.tile_lines, self.lds_dtypes, strict=True)
        left, right = (lines * self.tiling.block_k * dtype.size for lines, dtype in pairs)
        return left, right

    @property
    def lds_bytes(self) -> int:
        tiling = self.tiling
        if not tiling.warpgroups:
            return tiling.stages * sum(self.tile_bytes)
        left, right = (tiling.stages * size for size in self.tile_bytes)
        return left + max(right, tiling.block_m * PANEL_ROW_BYTES) + BARRIER_BYTES

    @property
    def run(self) -> int:
        """The neighbours along the inner dim that a lane reads from LDS at once."""
        return min(self.tiling.block_k // self.instruction.inner_groups, VECTOR_BYTES // self.lds_dtypes[1].size)

    @property
    def step_words(self) -> int:
        """What a lane holds of each of its lines for one step through a tile."""
        return max(self.instruction.operand_words, self.run * self.dtype.size // 4)

    def reads_transposed(self, operand: GemmOperand) -> bool:
        """Whether it lies in LDS as it does in memory and the read turns it, rather than the write."""
        read = self.target.transposed_read
        return operand.is_transposed and read is not None and self.dtype.size == 2 and self.run % read.elements == 0

    @property
    def can_copy_directly(self) -> bool:
        return self.target.direct_copy is not None and all(
            operand.is_plain_copy(dtype) and operand.is_transposed == self.reads_transposed(operand)
            for operand, dtype in zip(self.operands, self.lds_dtypes, strict=True)
        )

    @property
    def registers(self) -> int:
        """An estimate, per lane."""
        instruction, tiling = self.instruction, self.tiling
        sums = self.wave_rows * self.wave_columns // self.target.wave_size
        if tiling.warpgroups:
            return sums * (1 + self.sums_each_tile_apart) + 2 * _BOOKKEEPING_REGISTERS
        lines = self.wave_rows // instruction.rows * len(instruction.lane_rows)
        lines += self.wave_columns // instruction.columns
        loads = sum(map(self._load_registers, self.operands, self.tile_lines))
        loads += loads // 2 * any(not operand.is_stored for operand in self.operands)  # Then two tiles are held.
        copies = 4 if instruction.op.startswith("f32.tf32") else 2  # Two steps, and a step's two tf32 parts.
        return sums + copies * lines * self.step_words + loads + _BOOKKEEPING_REGISTERS

    def _load_registers(self, operand: GemmOperand, lines: int) -> int:
        """What is in flight, and its addresses."""
        source, width = operand.source, operand.load_width
        elements = max(lines * self.tiling.block_k // self.threads, VECTOR_BYTES // source.dtype.size, width)
        if not operand.is_stored:  # One load at a time is widened to f32.
            return elements // width * (4 + 4 * len(operand.expression.inputs)) + 2 * width
        data = 0 if self.tiling.direct_to_lds else ceil_div(width * source.dtype.size, 4)
        addresses = 1 if self.target.buffer_loads and len(source.layout.axes[LINE]) == 1 else 2
        return elements // width * (data + addresses)

    @property
    def most_registers(self) -> int:
        """Per lane. One wave on a SIMD could have more, but LLVM would move values between the two files."""
        waves = ceil_div(self.tiling.waves, SIMDS)  # A producer hands most of its own over.
        return min(self.target.registers, self.target.register_file // waves)

    @property
    def residents(self) -> int:
        """Workgroups on a compute unit."""
        if self.tiling.warpgroups:
            return 1
        waves = self.target.waves_per_simd(self.tiling.waves, self.registers, self.lds_bytes)
        return max(int(waves * SIMDS) // self.tiling.waves, 1)

    def check(self) -> None:
        tiling, target = self.tiling, self.target
        (self._check_warpgroups if tiling.warpgroups else self._check_cooperative)()
        _require(2 <= tiling.stages <= MAX_STAGES, f"stages must be from 2 to {MAX_STAGES}")
        _require(tiling.splits <= MAX_SPLITS, f"splits must be at most {MAX_SPLITS}")
        _require(
            self.lds_bytes <= target.lds_bytes,
            f"this tiling needs {self.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}",
        )
        _require(self.registers <= 2 * self.most_registers, "this tiling needs far more registers than a lane has")

    def _check_cooperative(self) -> None:
        tiling, instruction = self.tiling, self.instruction
        sizes = (tiling.block_m, tiling.block_n, tiling.block_k, tiling.waves, tiling.column_waves)
        _require(all(map(is_power, sizes)), "blockM, blockN, blockK, waves and columnWaves must be powers of two")
        _require(tiling.column_waves <= tiling.waves <= 16, "waves must be from columnWaves to 16")
        _require(min(sizes[:3]) >= MIN_LINES, f"blockM, blockN and blockK must be at least {MIN_LINES}")
        _require(
            self.wave_rows >= instruction.rows
            and self.wave_columns >= instruction.columns
            and tiling.block_k >= instruction.inner,
            f"a wave's share of the tile must hold a {instruction.name} instruction",
        )
        if tiling.direct_to_lds:
            _require(self.can_copy_directly, f"{self.target.name} cannot copy these operands straight to LDS")
        else:
            _require(tiling.stages == 2, "without directToLds, stages must be 2")

    def _check_warpgroups(self) -> None:
        tiling = self.tiling
        for operand in self.operands:
            reason = why_no_warpgroups(operand, self.target)
            _require(reason is None, f"warpgroups cannot take this GEMM: {reason}")
        panel = PANEL_ROW_BYTES // self.dtype.size
        unit = panel if self.operands[1].is_transposed else SWIZZLE_LINES * (2 if self.dtype == I8 else 1)
        _require(tiling.block_m in (WARPGROUP_ROWS, 2 * WARPGROUP_ROWS), "with warpgroups, blockM must be 64 or 128")
        _require(
            self.wave_rows * WARPGROUP_WAVES == WARPGROUP_ROWS and tiling.column_waves == 1,
            "with warpgroups, waves must be blockM / 16, and columnWaves 1",
        )
        for name, size, factor in (("blockN", tiling.block_n, unit), ("blockK", tiling.block_k, panel)):
            _require(size % factor == 0, f"with warpgroups, {name} must be a multiple of {factor}")
            _require(size <= MAX_COLUMNS, f"with warpgroups, {name} must be at most {MAX_COLUMNS}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Unsupported(message)
