"""A default that spills, because the estimate was too low, is planned again."""

import rockgen
from rockgen import driver
from rockgen.frontends.flags import parse_problem
from rockgen.program.resources import amd_resources

PROBLEM = parse_problem(
    "-t bf16 -g 2 -num_heads_q 16 -seq_len_q 333 -seq_len_k 8191 -head_dim_qk 128 -head_dim_v 128 "
    "-transK -softcap 30 -alibi -with-attn-bias -causal"
)


def spills(assembly):
    return amd_resources(assembly, "rock_attention")["spills"]


def test_a_default_that_spills_is_planned_again(empty_cache):
    # A configuration, even an empty one, is the user's choice.
    assert spills(driver.emit(PROBLEM, "asm", arch="gfx1201", perf_config="rock:v1:")) > 0
    assembly = rockgen.compile(PROBLEM, arch="gfx1201").kernels[0].assembly
    assert spills(assembly) == 0
    assert driver.emit(PROBLEM, "asm", arch="gfx1201") == assembly
