"""Waves that split the first product's depth add up their scores through LDS."""

from __future__ import annotations

from functools import reduce

from rockgen.core.dtypes import F32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.memory import Pointer
from rockgen.passes.kernel.scores import Scores
from rockgen.passes.kernel.values import Val, vector
from rockgen.passes.planning.plan import Plan


def add_partial_scores(frame: Frame, plan: Plan, scores: Scores) -> Scores:
    """Every wave gets the sums. The barrier that publishes the next tile also frees this space again."""
    if plan.depth_waves == 1:
        return scores
    isa, wave_size = frame.isa, plan.target.wave_size
    own = [score for row in scores for score in row]
    length = min(len(own), VECTOR_BYTES // F32.size)
    pieces, piece_bytes = len(own) // length, length * F32.size
    wave, start = (
        isa.thread // wave_size,
        frame.lds + plan.tiling.stages * (plan.key_tile_bytes + plan.value_tile_bytes),
    )

    def place(sender: Val, later: int, piece: int) -> Pointer:
        own_bytes = (sender * (pieces * wave_size) + isa.lane) * piece_bytes
        return start + own_bytes + (later * pieces + piece) * wave_size * piece_bytes

    for piece in range(pieces):
        place(wave, 0, piece).store(vector(own[piece * length :][:length]))
    isa.barrier()
    sums: list[Val] = []
    for piece in range(pieces):
        parts = (place(wave & -plan.depth_waves, later, piece).load(F32, length) for later in range(plan.depth_waves))
        sums += reduce(Val.__add__, parts).elements()
    return [sums[at : at + len(scores[0])] for at in range(0, len(sums), len(scores[0]))]
