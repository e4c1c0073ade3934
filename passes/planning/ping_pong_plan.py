"""What can take the ping-pong schedule, and how its work is dealt to the two phases."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.spec import AttentionSpec
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.targets import MatrixInstruction, Target

# Shorter ones wait for memory, or never reach the steps that have no mask and no rescaling.
LEAST_ROWS, LEAST_KEYS = 129, 512
# How much longer than the softmax the products must take to cover the staging, or a score expression, too.
_MARGIN = 1.3
_FEW_PRODUCTS = 3


def wants_ping_pong(attention: AttentionSpec, target: Target, pv: MatrixInstruction) -> bool:
    """The vector unit is closed during an f32 product, and packing fp8 waits for the matrix unit."""
    span = min([attention.key_count, *attention.masks.look_backs.values()])
    is_long = attention.rows >= LEAST_ROWS and span >= LEAST_KEYS
    is_usual = not (attention.omits_softmax or attention.fused.keys or attention.fused.values)
    if target.ping_pong is None or not (is_long and is_usual) or pv.dtype.size != 2 or not is_amd_matrix(pv):
        return False
    head_dims, covering = attention.head_dim + attention.head_dim_v, target.ping_pong.covering_head_dims
    if target.ping_pong.wave_rows and 4 * head_dims < 3 * covering:  # The plain schedule then has more waves.
        return False
    # With no time to spare for it, a score expression gains more from packed f32.
    return attention.score is None or 0 < _MARGIN * covering <= head_dims


def is_amd_matrix(instruction: MatrixInstruction) -> bool:
    return ".mfma." in instruction.op or ".wmma." in instruction.op


def why_no_ping_pong(plan: Plan) -> str | None:
    attention, tiling = plan.attention, plan.tiling
    if plan.target.ping_pong is None:
        return f"{plan.target.name} has no pingPong"
    needs = {
        "two or more stages": tiling.stages > 1,
        "a matrix unit for these types": is_amd_matrix(plan.pv),
        "waves that each hold whole rows of scores": tiling.key_waves
        == plan.head_dim_waves
        == plan.head_dim_chunks
        == 1,
        "a tile of V apart from K's": not plan.shares_tile,
        "weights with no factors": not (attention.weight_factor or attention.scales_each_key(attention.value_scale)),
    }
    return next((f"pingPong needs {need}" for need, is_met in needs.items() if not is_met), None)


@dataclass(frozen=True)
class Phases:
    ahead: int  # Products between an LDS read and the one that takes it.
    lead: int  # Products that overlap the start of the other wave's, while that waits for its first reads.
    stages_beside_softmax: bool  # Else between the products.
    addresses_beside_softmax: bool  # Those of the reads of LDS. Else each comes just before its read.

    @classmethod
    def of(cls, plan: Plan) -> Phases:
        assert plan.target.ping_pong is not None
        record, tiling = plan.target.ping_pong, plan.tiling
        operand_bytes = tiling.block_d * plan.qk.dtype.size + tiling.block_dv * plan.pv.dtype.size
        usual_bytes = 2 * record.covering_head_dims * (1 if plan.attention.score is None else 2)
        is_crowded = 2 * plan.accumulator_registers >= plan.target.registers
        ahead = min(record.ahead, _FEW_PRODUCTS) if is_crowded else record.ahead
        # Where the softmax is the longer phase, it must start as soon as the other wave's has ended.
        lead = ahead // 2 if operand_bytes >= usual_bytes else 0
        has_time = 0 < _MARGIN * usual_bytes <= operand_bytes
        # Where nothing runs beside a product, an early address would only take a register.
        addresses_early = bool(record.pace) and (has_time or not plan.direct)
        return cls(ahead, lead, has_time and not plan.direct, addresses_early)
