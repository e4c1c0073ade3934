"""The kernel's entry: sets up the barriers and gives each warpgroup its role and its share of the registers."""

from __future__ import annotations

from dataclasses import replace

from torch_mlir import ir

from rockgen.passes.kernel.control import when
from rockgen.passes.kernel.epilogue import Destination
from rockgen.passes.kernel.frame import Frame, Signature
from rockgen.passes.kernel.hopper.barriers import publish_to_async_units
from rockgen.passes.kernel.hopper.consumer import Consumer
from rockgen.passes.kernel.hopper.dealing import PRODUCER_WARPS, DealOnDemand, deal_without_counter
from rockgen.passes.kernel.hopper.pipeline import Pipeline, tma_tiles
from rockgen.passes.kernel.hopper.producer import produce_keys, produce_values
from rockgen.passes.kernel.hopper.tile_counter import TileCounter
from rockgen.passes.kernel.nvptx import ptx
from rockgen.passes.kernel.values import constant, int_attribute
from rockgen.passes.planning.hopper import REGISTER_SHARES, WARPGROUP_WAVES, WarpgroupPlan


def persistent_signature(plan: WarpgroupPlan, signature: Signature, counter: TileCounter | None) -> Signature:
    maps = [tile.tensor_map(list(signature.inputs).index(tile.operand.buffer)) for tile in tma_tiles(plan)]
    deal = DealOnDemand if counter else deal_without_counter(plan)
    signature = replace(signature, workgroups=deal.workgroups(plan), tensor_maps=maps)
    return counter.added_to(signature) if counter else signature


def emit_warpgroup_kernel(
    frame: Frame, plan: WarpgroupPlan, destination: Destination, counter: TileCounter | None
) -> None:
    # Without this promise, ptxas does not know how many registers there are to hand over.
    ir.InsertionPoint.current.block.owner.attributes["nvvm.minctasm"] = int_attribute(1)
    isa, pipeline = frame.isa, Pipeline(frame, plan, counter)
    with when(isa.thread.equals(0)):
        for ring in (pipeline.key_ring, pipeline.value_ring):
            ring.initialize(plan.tiling.waves)
        pipeline.cleaning.initialize(1)
        pipeline.deal.initialize()
        publish_to_async_units()
    isa.barrier()
    pipeline.deal.wait_for_inputs()

    # Read from one lane, the warp's number is known to be uniform, and so is all that follows from it.
    warp = isa.read_lane(isa.thread // plan.target.wave_size, constant(0))
    consumer_registers, producer_registers = REGISTER_SHARES[plan.consumers]
    with when(warp < WARPGROUP_WAVES):
        if plan.consumers > 1:
            ptx(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
        for number, produce in enumerate((produce_keys, produce_values)):
            with when(warp.equals(number)):
                produce(pipeline)
        if isinstance(pipeline.deal, DealOnDemand):
            with when(warp.equals(PRODUCER_WARPS)):
                pipeline.deal.draw_all()
        # If the consumers' code could follow this, ptxas would keep their addresses out of the uniform registers.
        ptx("exit;")
    with when(warp >= WARPGROUP_WAVES):
        if plan.consumers > 1:
            ptx(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
        Consumer(pipeline, warp - WARPGROUP_WAVES, destination).emit()
        isa.let_next_kernel_start()
