"""Mutated tuning configurations are taken, or refused with a clear error."""

import pytest

from rockgen import driver
from rockgen.errors import Unsupported
from rockgen.frontends.flags import parse_problem
from rockgen.passes.planning.tiling import PerfConfig
from support import fuzzing
from support.fuzzing import FLAGS

CONFIG = "rock:v1:blockM=16,blockN=64,blockD=32,blockDv=32,waves=4,keyWaves=4,matrix=16x16x16,stages=1,splits=2"


@pytest.mark.parametrize(
    "config", [CONFIG, "attn:v2:32,64,128,8,32,32,4,1,1,2,1", "attn:mPerBlockG0=64,nPerBlockG0=32"]
)
def test_the_syntax_of_perf_config(fuzz, config):
    fuzz(500, lambda random: fuzzing.mutated_text(random, config), PerfConfig.parse, Unsupported)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_the_values_of_perf_config(fuzz, arch):
    rock = driver.emit(parse_problem(FLAGS), "rock")
    names = ["blockM", "blockN", "blockD", "blockDv", "waves", "keyWaves", "stages", "packedHeads", "splits"]

    def mutate(random):
        sizes = [f"{name}={random.choice([*fuzzing.NUMBERS[1:12], 999999])}" for name in random.sample(names, 2)]
        return ",".join(sizes[: random.randint(1, 2)] + random.sample(["warpgroups=1", "balanced=1", "", ""], 1))

    fuzz(30, mutate, lambda config: driver.emit(rock, "gridwise", arch=arch, perf_config=config))
