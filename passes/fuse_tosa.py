"""fuse-tosa: puts into kernels what tosa-to-rock has left of a graph.

    %squares = tosa.mul %x, %x
    %sum = tosa.reduce_sum %squares
    ...
    %y = tosa.mul %x, %inverse_root

becomes

    %y = "rock.map"(%x) ({ ... "rock.reduce"(%square) {kind = "addf"} ... }) {shape = [8, 4096], columns = [1]}

docs/fusion.md says what is fused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from rockgen import dialect
from rockgen.dialect.operations import find_ops
from rockgen.passes.match.attention_fusion import fuse_operands, fuse_results, join_products
from rockgen.passes.match.cache_scales import take_cache_scales
from rockgen.passes.match.gemms import fuse_gemms
from rockgen.passes.match.graph_ops import dead_ops
from rockgen.passes.match.maps import fuse_the_rest

# Each takes what it can of a block, and may leave dead ops.
STEPS: tuple[Callable[[ir.Block], None], ...] = (
    join_products,
    take_cache_scales,
    fuse_results,
    fuse_gemms,  # Its epilogue takes a bias for less than the attention's loads would.
    fuse_operands,
    # The plain kernels come last.
    fuse_the_rest,
)


@dataclass(frozen=True)
class FuseTosa:
    """It never fails: what no kernel can compute stays as it is."""

    def __call__(self, op: ir.Operation, pass_: Any = None) -> None:
        dialect.load(op.context)
        with op.context:
            for function in [op] if op.name == "func.func" else find_ops(op, "func.func"):
                if len(function.regions[0].blocks) == 1:
                    _fuse(function.regions[0].blocks[0])


def _fuse(block: ir.Block) -> None:
    for step in STEPS:
        step(block)
        for op in dead_ops(block):
            op.erase()
