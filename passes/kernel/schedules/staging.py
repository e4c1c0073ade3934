"""K and V on their way through LDS into a product: the loader, the tile and the product, fitted to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.extents import power_factor
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import lane_index
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.copy_pattern import CopyPattern, landing_tile
from rockgen.passes.kernel.tiles.gemm import Product, RowProduct
from rockgen.passes.kernel.tiles.loader import TileLoader
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import Blocks, ColumnOrder, Columns
from rockgen.passes.kernel.tiles.shared_tile import SharedTile
from rockgen.passes.planning.kernel_plan import Plan, is_key_major


@dataclass(frozen=True)
class Stream:
    isa: Isa
    loader: TileLoader
    tile: SharedTile
    product: Product
    order: ColumnOrder
    columns: Columns  # From the start of the tile.

    def multiply(self, rows: Sequence[Words], stage: Pointer, totals: Blocks) -> Blocks:
        return self.product.accumulate(self.isa, rows, self.tile, stage, totals)


def streams(frame: Frame, work: Work) -> tuple[Stream, Stream]:
    """K's and V's. Where V is read from K's tile, they have one loader."""
    plan, attention = work.plan, work.plan.attention
    first, key_order = _first_product(plan)
    second, value_order = _second_product(plan, key_order)
    readers = (first, second) if plan.shares_tile else (first,)
    keys = values = _tile(frame, work, attention.keys, plan.tiling.block_d, readers, key_order, rows_are_keys=True)
    if not plan.shares_tile:
        rows_are_keys = plan.reads_values_transposed or plan.reads_value_rows
        order = ColumnOrder() if rows_are_keys else value_order
        values = _tile(frame, work, attention.values, plan.tiling.block_dv, (second,), order, rows_are_keys, False)

    def stream(loader: TileLoader, tile: SharedTile, product: Product, order: ColumnOrder) -> Stream:
        wave_start = lane_index(product.wave_columns, frame.isa.thread // plan.target.wave_size)
        columns = Columns.of(product.instruction, product.columns, order, frame.isa.thread).shifted(wave_start)
        return Stream(frame.isa, loader, tile, product, order, columns)

    return stream(*keys, first, key_order), stream(*values, second, value_order)


def _first_product(plan: Plan) -> tuple[Product, ColumnOrder]:
    first, stored = plan.first, plan.lds_dtypes[0]
    key_run = VECTOR_BYTES // plan.second.dtype.size
    run = power_factor(plan.wave_depth // first.depth_groups, VECTOR_BYTES // stored.size)
    product = Product(
        first,
        plan.wave_keys,
        plan.tiling.block_d,
        run,
        wave_columns=powers(plan.tiling.key_waves, plan.wave_keys),
        wave_depths=powers(plan.depth_waves, first.depth_groups * run),
        stored=stored,
        depth_waves=plan.depth_waves,
    )
    return product, ColumnOrder.in_runs(first, plan.wave_keys, key_run, is_key_major(plan.attention.keys))


def _second_product(plan: Plan, key_order: ColumnOrder) -> tuple[Product, ColumnOrder]:
    second, depth = plan.second, plan.wave_value_depth
    longest = VECTOR_BYTES // second.dtype.size
    # A lane supplies the keys that the first product left it with.
    run = key_order.run if second.depth_groups > 1 else longest
    waves = powers(plan.tiling.key_waves, plan.wave_keys)
    wave_columns = powers(plan.depth_waves, depth)
    if plan.reads_value_rows:
        product = RowProduct(
            second,
            depth,
            plan.wave_keys,
            run,
            wave_columns=wave_columns,
            wave_depths=waves,
            stored=plan.lds_dtypes[1],
            row_order=key_order if plan.shares_tile else ColumnOrder(),
        )
        return product, product.column_order
    if plan.reads_values_transposed:
        order, read = ColumnOrder(), plan.target.transposed_read
    else:
        order, read = ColumnOrder.in_runs(second, depth, longest, spread=not is_key_major(plan.attention.values)), None
    return Product(second, depth, plan.wave_keys, run, wave_columns, waves, transposed_read=read), order


def _tile(
    frame: Frame,
    work: Work,
    operand: View,
    depth: int,
    readers: Sequence[Product],
    order: ColumnOrder,
    rows_are_keys: bool,
    is_keys: bool = True,
) -> tuple[TileLoader, SharedTile]:
    plan, isa, dtype = work.plan, frame.isa, readers[0].lds_dtype
    keys, key_major = plan.tiling.block_n, is_key_major(operand)
    lines, line_length = (depth, keys) if key_major else (keys, depth)
    transposes, read_width = key_major == rows_are_keys, readers[0].access.width
    pattern = CopyPattern(lines, line_length, operand.dtype, dtype, plan.threads, transposes, order, read_width)
    rows, row_length = (keys, depth) if rows_are_keys else (depth, keys)
    if plan.copies_by_wave:
        pattern, tile = landing_tile(isa, pattern, readers[0].access)
    else:
        tile = SharedTile(isa, rows, row_length * dtype.size, (*(reader.access for reader in readers), pattern.access))
    tensor, table = frame.tensor(operand), PageTable.of(frame, work)
    head = tensor.at(0 if table else work.batch, work.head_of(operand))
    return TileLoader(isa, tensor, head, pattern, tile, (is_keys, plan.shares_tile or not is_keys), table), tile
