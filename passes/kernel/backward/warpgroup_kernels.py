"""The kernels of the backward pass on Hopper's wgmma pipeline.

One owns tiles of keys. It computes dK and dV, and adds to the sums of dQ, which a short kernel then rounds. Or it
leaves dQ to a second kernel of the same pipeline, which owns tiles of rows. Those that a launch does not choose get no
workgroups.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Extent, highest, smallest
from rockgen.core.views import Layout, View
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.part_launches import finishing_launches, input_sums, mask_launches
from rockgen.passes.kernel.backward.query_sums import QuerySums, RoundQuerySums
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.split_sums import SplitSums
from rockgen.passes.kernel.backward.warpgroup_consumers import Consumer
from rockgen.passes.kernel.backward.warpgroup_order import TaskScheduler
from rockgen.passes.kernel.backward.warpgroup_producers import BackwardStorage, Producers, operand_tiles
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import constant, int_attribute
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import publish_to_async_units
from rockgen.passes.kernel.scheduler.tile_scheduler import TileCounter
from rockgen.passes.planning.hopper import REGISTER_SHARES, WARPGROUP_WAVES
from rockgen.passes.planning.warpgroup_backward_plan import CONSUMERS, THREADS, Pipeline, WarpgroupBackwardTiling
from rockgen.passes.targets import Target


@dataclass(frozen=True)
class WarpgroupGradients:
    pipeline: Pipeline
    terms: RowTerms
    counter: TileCounter
    sums: QuerySums | None = None
    partials: tuple[View, ...] = ()  # Take the place of the gradients in a launch that splits.

    def emit(self, frame: Frame) -> None:
        isa, pipeline = frame.isa, self.pipeline
        shared, scheduler = BackwardStorage(frame, pipeline, self.terms), TaskScheduler(frame, pipeline, self.counter)
        # Without this promise, ptxas does not know how many registers there are to hand over.
        frame.function.attributes["nvvm.minctasm"] = int_attribute(1)
        with when(isa.thread.equals(0)):
            shared.initialize()
            scheduler.initialize()
            publish_to_async_units()
        isa.barrier()
        isa.wait_for_previous_kernel()
        warp = isa.read_lane(isa.thread // isa.target.wave_size, constant(0))
        consumer_registers, producer_registers = REGISTER_SHARES[CONSUMERS]
        with when(warp < WARPGROUP_WAVES):
            ptx(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
            Producers(shared).emit(scheduler, warp)
            ptx("exit;")
        with when(warp >= WARPGROUP_WAVES):
            ptx(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
            Consumer(shared, self.sums, self.partials, warp - WARPGROUP_WAVES).emit(scheduler)
            isa.let_next_kernel_start()


def warpgroup_kernels(
    spec: BackwardSpec, target: Target, choices: dict[str, Any], terms: RowTerms, workspace: Callable[..., View]
) -> Iterator[KernelLaunch]:
    tiling = WarpgroupBackwardTiling.from_choices(choices)
    is_apart, (keys, rows) = tiling.is_apart(spec), tiling.pipelines(spec)
    tiles = [keys.score_tiles, *([rows.score_tiles] if highest(is_apart) else [])]
    key_spec, *row_spec = yield from mask_launches(spec, target, terms, workspace, tiles)
    keys, counter = replace(keys, spec=key_spec), TileCounter(workspace(I32, 1), 1)
    split = SplitSums.of(keys.results, keys.splits(target), workspace)
    cleared = [*split.cleared(spec.attention.cu_seqlens_k), *input_sums(key_spec)]

    def launch(suffix: str, kernel: WarpgroupGradients, is_chosen: Extent, *views: list[View]) -> KernelLaunch:
        pipeline, (writes, adds_to) = kernel.pipeline, views
        grid = smallest(pipeline.numbers(target), target.compute_units) * is_chosen, THREADS, pipeline.lds_bytes(target)
        tiles = operand_tiles(pipeline)
        return KernelLaunch(suffix, kernel, writes, *grid, [counter.count, *adds_to], tiles, overlaps_previous=True)

    if highest(is_fused := 1 - is_apart):
        shape = QuerySums.shape(spec.attention)
        buffer = workspace(F32, prod(shape) * is_fused)
        sums = QuerySums(replace(buffer, layout=Layout.row_major(shape).simplified()))
        kernel = WarpgroupGradients(replace(keys, adds_queries=True), terms, counter, sums, split.partials)
        yield launch("dqdkdv", kernel, is_fused, split.writes, [*cleared, buffer])
        rounding = RoundQuerySums(key_spec, sums, terms)
        grid = rounding.workgroups * is_fused, rounding.threads
        yield KernelLaunch("dq_round", rounding, [spec.query_gradient], *grid, overlaps_previous=True)
    if row_spec:
        yield launch(
            "dkdv", WarpgroupGradients(keys, terms, counter, None, split.partials), is_apart, split.writes, cleared
        )
        kernel = WarpgroupGradients(replace(rows, spec=row_spec[0]), terms, counter)
        yield launch("dq", kernel, is_apart, [spec.query_gradient], [])
    yield from split.launches(target)
    yield from finishing_launches(key_spec, target)
