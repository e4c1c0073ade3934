"""The GEMM's values on every target, and what its AMD kernels do."""

import math
import re
from random import Random

import numpy as np
import pytest

import rockgen
from rockgen.passes.targets import TARGETS, lookup
from support import gemm_graphs
from support.gemm_graphs import FUSED, Exact, product
from support.tosa_text import Dynamic, Function

TYPES = ("f16", "bf16", "f32", "i8", "f8E4M3FN")


def run(program, *inputs, **scalars):
    if program.plan.can_emulate:
        return program.emulate(*inputs, **scalars)
    return program(*inputs, **scalars), None


def check(arch, graph, *arguments, config=None, **options):
    """Returns the program, and the emulator's counters."""
    f = Exact()
    result, wanted = graph(f, *arguments)
    program = rockgen.compile(f.text(result), arch=arch, perf_config=config and f"rock:gemm:{config}", **options)
    assert not program.plan.report["host_ops"]
    found, counters = run(program, *f.inputs)
    if graph is gemm_graphs.gated:  # It rounds to bf16 twice.
        np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=2**-7, atol=1e-6)
    else:
        np.testing.assert_array_equal(found.astype(np.float64), wanted.astype(found.dtype).astype(np.float64))
    return program, counters


@pytest.mark.parametrize(
    "problem",
    [
        (2, 40, 72, 104, "f16", ""),
        (1, 72, 40, 136, "bf16", "lr"),
        (1, 3, 37, 53, "f32", "r"),
        (1, 24, 20, 40, "f32", "l"),
        (2, 20, 48, 80, "i8", ""),
        (1, 32, 48, 75, "i8", "lr"),
        (1, 17, 32, 144, "f8E4M3FN", ""),
        (1, 1, 1, 1, "f16", ""),
        (3, 5, 1, 200, "bf16", "r"),
    ],
    ids=str,
)
def test_types_sizes_and_transposes(chip, problem):
    check(chip, product, *problem)


@pytest.mark.parametrize("graph", FUSED, ids=lambda graph: graph.__name__)
def test_fused_work(chip, graph):
    program, _ = check(chip, graph, config="splits=1")
    assert len(program.kernels) == FUSED[graph]


@pytest.mark.parametrize("turned", ["", "lr"])
def test_large_tiles_at_their_edges(chip, turned):
    check(chip, product, 1, 136, 264, 72, "f16", turned, config="blockM=128,blockN=128")


@pytest.mark.parametrize("splits", [3, 8])
def test_splits_are_summed_before_the_epilogue(arch, splits):
    """With 8, some splits have no tile."""
    program, _ = check(arch, gemm_graphs.bias_relu_residual, 5, 40, 328, config=f"splits={splits},blockK=64")
    assert [kernel.name for kernel in program.kernels] == ["main", "main_sum"]


def test_zero_points_leave_the_products_in_i8(arch):
    """These sums are past what an f32 holds exactly."""
    program, _ = check(arch, gemm_graphs.zero_points)
    assert [(gemm["type"], gemm["fused"]) for gemm in program.plan.report["gemms"]] == [("i8", ["epilogue"])]


@pytest.mark.parametrize("stored", ["i8", "f8E4M3FN"])
def test_scales_move_to_the_sum_and_leave_products_of_8_bits(arch, stored):
    program, _ = check(arch, gemm_graphs.both_quantised, stored)
    assert [(gemm["type"], gemm["fused"]) for gemm in program.plan.report["gemms"]] == [(stored, ["epilogue"])]


def test_more_tiles_than_one_group_or_one_round(arch):
    check(arch, product, 2, 1100, 24, 16, config="blockM=64,blockN=16", num_cu=5, num_chiplets=4)


def test_infinities_do_not_leak_past_the_edges(arch):
    f = Exact()
    (x, _), (w, _) = f.pair(1, 5, 48, low=1), f.pair(1, 48, 40, low=1)
    text = f.text(x.slice(2, 0, 40) @ w.slice(1, 0, 40))
    f.inputs[0][..., 40:] = f.inputs[1][:, 40:] = np.nan
    f.inputs[0][0, 2, 39] = np.inf
    found, _ = run(rockgen.compile(text, arch=arch), *f.inputs)
    np.testing.assert_array_equal(found, f.inputs[0][..., :40] @ f.inputs[1][:, :40])


def test_each_class_of_dynamic_rows(arch):
    def graph(f):
        x, w = f.data(f.length("rows"), 1024, dtype="f16"), f.data(32, 1024, dtype="f16")
        return f.text(x @ w.mT + f.data(32, dtype="f16"))

    program, random = rockgen.compile(graph(Dynamic()), arch=arch), np.random.default_rng(0)
    (gemm,) = program.plan.report["gemms"]
    assert gemm["rows"] is None
    assert len(gemm["tilings"]) > 1
    for rows in (1, *(limit + more for limit in gemm["rowLimits"][:2] for more in (0, 1))):
        x, w, bias = (random.integers(-1, 2, shape).astype(np.float16) for shape in ((rows, 1024), (32, 1024), 32))
        np.testing.assert_array_equal(run(program, x, w, bias)[0], x @ w.T + bias)


def test_dynamic_batches_that_share_their_weights(arch):
    f = Dynamic(described=False)
    batch, rows = f.length("b"), f.length("s")
    x, w = f.data(batch, rows, 16, dtype="f16"), f.data(16, 24, dtype="f16")
    program = rockgen.compile(f.text((x.reshape(batch * rows, 16) @ w).reshape(batch, rows, 24)), arch=arch)
    random = np.random.default_rng(0)
    for shape in ((3, 7), (1, 1)):
        x, w = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((*shape, 16), (16, 24)))
        np.testing.assert_array_equal(run(program, x, w)[0], x @ w)


def test_an_empty_inner_dim_gives_zeros(arch):
    f = Dynamic()
    inner = f.length("k")
    text = f.text(f.data(1, 200, inner, dtype="f16") @ f.data(1, inner, 208, dtype="f16"))
    text = text.replace("rock.range = [1,", "rock.range = [0,")
    x, w = np.zeros((1, 200, 0), np.float16), np.zeros((1, 0, 208), np.float16)
    np.testing.assert_array_equal(run(rockgen.compile(text, arch=arch), x, w)[0], x @ w)


def test_every_size_dynamic(arch):
    f = Dynamic()
    batch, rows, columns, inner = f.length("b"), f.length("m", high=64), f.length("n"), f.length("k")
    program = rockgen.compile(f.text(f.data(batch, rows, inner) @ f.data(batch, inner, columns)), arch=arch)
    random = np.random.default_rng(0)
    for batch, rows, columns, inner in ((1, 1, 1, 1), (2, 13, 35, 77)):
        x, w = (
            random.integers(-2, 3, (batch, *shape)).astype(np.float32) for shape in ((rows, inner), (inner, columns))
        )
        np.testing.assert_array_equal(run(program, x, w)[0], x @ w)


def test_operands_that_would_be_redone_get_a_pass(arch):
    program, _ = check(arch, gemm_graphs.int4_weights, 520, 72, 128, config="splits=1,blockM=128,blockN=128")
    assert [kernel.name for kernel in program.kernels] == ["main_operand", "main"]


def test_constant_weights_are_laid_out_for_wide_loads():
    program, counters = check("gfx942", gemm_graphs.constant_weights, 40, 56, config="splits=1")
    assert len(program.kernels) == 1
    assert {width for widths in counters.load_widths.values() for width in widths} == {16}
    assert "v_perm" not in program.kernels[0].assembly


def test_large_constants_stay_out_of_ptx():
    f = Exact()
    result, _ = gemm_graphs.constant_weights(f, 400, 200)
    program = rockgen.compile(f.text(result), arch="sm_90a", perf_config="rock:gemm:warpgroups=0")
    assert len(program.plan.constants) == 1
    assert len(program.kernels[0].assembly) < 400 * 200


@pytest.mark.parametrize("graph", [gemm_graphs.int8_weights, gemm_graphs.int4_weights], ids=["int8", "int4"])
def test_quantised_weights_are_read_once_in_wide_loads(graph):
    program, counters = check("gfx942", graph, 4, 64, 256, config="splits=1")
    assert not sum(counters.lds_bank_conflicts_by_line.values())
    assert dict(counters.load_widths["arg1"]) == {16: math.prod(program.arguments[1].shape)}


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("turned", ["", "r"])
def test_amd_defaults_for_a_projection(chip, rows, turned):
    """No spills, no bank conflicts, 16-byte loads, and products while the loads are in flight."""
    if not lookup(chip).buffer_loads:
        pytest.skip("counts AMD's instructions")
    f = Function()
    x, w = f.argument(None, "bf16", (1, rows, 4096)), f.argument(None, "bf16", (1, 4096, 4096))
    program = rockgen.compile(f.text(x @ (w if turned else w.mT)), arch=chip)
    assert [kernel["spills"] for kernel in program.report["kernels"]] == [0] * len(program.kernels)
    products = program.kernels[0].assembly.split("\nmain:")[1].split(".Lfunc_end")[0]
    after_the_loads = re.split(r"(?:buffer|global)_load.*\n", products)[-1]
    before_their_wait = re.split(r"vmcnt\(0\)|(?:load|async)cnt 0x0|s_endpgm", after_the_loads)[0]
    assert re.search(r"v_(mfma|wmma|fma|dot)", before_their_wait)

    (tiling,) = program.report["gemms"][0]["tilings"]
    config = ",".join(f"{name}={value}" for name, value in (tiling | {"splits": 1}).items())
    sizes = min(rows, tiling["blockM"]), tiling["blockN"], 2 * tiling["blockK"]
    _, counters = check(chip, product, 1, *sizes, "bf16", turned, config=config)
    assert not sum(counters.lds_bank_conflicts_by_line.values())
    assert {width for widths in counters.load_widths.values() for width in widths} == {16}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("blockK=24", "must be powers of two"),
        ("blockM=256,blockN=256,blockK=128", "bytes of LDS"),
        ("warpgroups=1", "gfx942 has no wgmma"),
        ("directToLds=1", "cannot copy these operands straight to LDS"),
        ("matrix=8x8x8", "has no 8x8x8 instruction"),
        ("splits=99", "splits must be at most 32"),
        ("blockk=64", "did you mean blockK"),
    ],
)
def test_refused_tilings(config, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        check("gfx942", product, 1, 256, 256, 256, config=config)


def drawn_tiling(dice):
    choices = {
        "blockM": [16, 32, 64, 128],
        "blockN": [16, 32, 64, 128],
        "blockK": [16, 32, 64, 128],
        "waves": [1, 2, 4, 8],
        "splits": [1, 2, 5],
        "stages": [2, 3],
        "directToLds": [0, 1],
    }
    return ",".join(f"{name}={dice.choice(choices[name])}" for name in dice.sample(list(choices), dice.randint(0, 4)))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 80))])
def test_drawn_problems_and_tilings(seed):
    dice = Random(seed)
    arch = dice.choice([name for name, target in TARGETS.items() if target.vendor == "amd"])
    sizes = [dice.randint(1, 9) * dice.choice([1, 2, 8, 16]) for _ in range(3)]
    graph, arguments = dice.choice(
        [
            *[(product, (dice.randint(1, 2), *sizes, dice.choice(TYPES), dice.choice(["", "l", "r", "lr"])))] * 4,
            (gemm_graphs.bias_relu_residual, sizes),
            (gemm_graphs.int8_weights, (*sizes, dice.choice(["i8", "f8E4M3FN", "f32"]))),
            (gemm_graphs.int4_weights, (*sizes[:2], 32 * dice.randint(1, 5))),
        ]
    )
    for config in (drawn_tiling(dice), drawn_tiling(dice), None):
        try:
            check(arch, graph, *arguments, config=config)
            break
        except rockgen.RockgenError as refusal:
            if config is None or "'rock.gemm' op" not in str(refusal):
                raise
