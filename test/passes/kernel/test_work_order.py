"""Whatever the order of the work, and whoever takes it, each tile is computed."""

import re

import numpy as np
import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.passes.targets import TARGETS
from rockgen.runtime.binding import measure
from rockgen.verify.harness import run_program
from rockgen.verify.problems import check_problem
from support import gpu
from support.serving import call_of


@pytest.mark.parametrize(
    ("keys", "config"),
    [(136, None), (40_000, None), (100_000, None), (40_000, "packedHeads=1"), (40_000, "splits=2")],
    ids=["all-in-l2", "some-in-l2", "one-in-l2", "unpacked", "split"],
)
def test_a_causal_batch_of_more_heads_than_l2_holds(arch, keys, config):
    """The keys past the last row cost nothing, but they decide how many heads advance together."""
    q = np.zeros((3, 10, 136, 32), np.float16)
    k, v = np.zeros((2, 3, 5, keys, 32), np.float16)
    v[:, :, :136] = (np.arange(136) + 8 * np.arange(15).reshape(3, 5, 1))[..., None]
    config = ",".join(filter(None, ["blockM=64,waves=4", config]))
    o = rockgen.attention(q, k, v, causal=True, arch=arch, perf_config=config)
    means = np.arange(136) / 2 + 8 * np.arange(15).repeat(2).reshape(3, 10, 1)
    np.testing.assert_allclose(o, np.broadcast_to(means[..., None], o.shape), rtol=2**-10)


def causal(batch, flags="", depth=64):
    sizes = f"-seq_len_q 300 -seq_len_k 304 -head_dim_qk {depth} -head_dim_v {depth}"
    return parse_problem(f"-transK -g {batch} {sizes} {flags}")


@pytest.mark.parametrize(
    ("flags", "batch", "draws"),
    [
        ("-causal", 88, False),
        ("-causal", 89, True),
        ("", 500, False),
        ("-last_valid_kv_index " + "5," * 88 + "5", 89, True),
    ],
    ids=["two-rounds", "more", "all-alike", "lengths"],
)
def test_only_many_unequal_items_are_drawn_from_a_counter(flags, batch, draws):
    assert TARGETS[gpu.ARCH].compute_units * 2 == 88 * 3
    program = rockgen.compile(causal(batch, flags, depth=128), arch=gpu.ARCH)
    assert ("atom." in program.kernels[0].assembly) == draws
    assert len(program.kernels) - 1 == len(program.plan.workspaces) == draws


def test_the_counter_is_the_calls_own_and_is_cleared_in_stream_order():
    plan = rockgen.compile(causal(89, "-causal", depth=128), arch=gpu.ARCH).plan
    clearing, attention = plan.launches
    assert list(clearing.outputs) == plan.workspaces == [attention.inputs[-1]]
    assert (clearing.overlaps_previous, attention.overlaps_previous) == (False, True)
    ptx = attention.kernel.assembly
    assert ptx.index("griddepcontrol.wait") < ptx.index("atom.")
    assert not re.search(r"^(\.\w+ )*\.global", ptx, re.MULTILINE), "launches would share this memory"


@pytest.mark.parametrize(("batch", "launches"), [(264, 1), (265, 2)])
def test_a_dynamic_call_that_draws_nothing_has_no_counter(batch, launches):
    q = np.zeros((batch, 1, 40, 16), np.float16)
    request = call_of(q, q, q, causal=True, split_kv=1)
    plan = rockgen.compile_attention(q, q, q, causal=True, split_kv=1, arch=gpu.ARCH, perf_config="warpgroups=1").plan
    binding = measure(plan, request.scalars)
    assert len(binding.launched(plan)) == launches
    assert bool(binding.workspace_bytes) == (launches == 2)


@pytest.mark.parametrize(("batch", "grid"), [(88, 132), (89, 132 + 3), (176, 3 * 132), (400, 3 * 132 + 12)])
def test_a_given_split_kv_keeps_to_one_kernel_and_no_workspace(batch, grid):
    program = rockgen.compile(causal(batch, "-causal -split_kv 1", depth=128), arch=gpu.ARCH)
    assert [kernel.grid for kernel in program.kernels] == [(grid, 1, 1)]
    assert not program.plan.workspaces


@pytest.mark.gpu
@pytest.mark.parametrize("num_cu", [1, 2, 7, 8, 14, 15])
@pytest.mark.parametrize("flags", ["", "-split_kv 1"], ids=["counter", "halves"])
@pytest.mark.parametrize("depth", [64, 256], ids=["q-in-registers", "q-in-lds"])
def test_any_number_of_rounds(num_cu, depth, flags):
    problem = causal(5, f"-prefix_offset 0,-300,-140,4,0 {flags}", depth)
    program = rockgen.compile(problem, arch=gpu.ARCH, num_cu=num_cu, perf_config="blockM=128,waves=8")
    outcome = check_problem(problem, lambda inputs: run_program(program, inputs))
    assert outcome.passed, outcome.reasons


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [1, 131, 132, 133, 263, 264, 265, 397, 1000])
def test_a_dynamic_kernel_with_any_number_of_items(tiles):
    q, k = np.zeros((tiles, 1, 40, 16), np.float16), np.zeros((tiles, 1, 16, 16), np.float16)
    v, last = k + np.arange(16, dtype=np.float16)[:, None], np.arange(tiles, dtype=np.int32) % 16
    o = rockgen.attention(q, k, v, last_valid_kv_index=last, arch=gpu.ARCH, perf_config="warpgroups=1")
    assert (o == last.reshape(-1, 1, 1, 1) / 2).all()
