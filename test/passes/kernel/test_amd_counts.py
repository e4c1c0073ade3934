"""What stands in for timing on AMD: counts from the assembly and the emulator, on each family of targets."""

import json
from dataclasses import replace
from functools import partial

import pytest

import rockgen
from rockgen.bench.amd_counts import (
    PREFILL,
    count_decode,
    count_loop,
    count_prefill,
    emulate_attention,
    share_under_way,
    tiling_of,
)
from rockgen.bench.amd_report import FAMILIES
from rockgen.bench.cycle_report import resident_workgroups
from rockgen.bench.shapes import RAGGED, Shape
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.census import census, main_loop
from rockgen.emulator.cycles import profile_loop
from rockgen.emulator.cycles.chip_timings import TIMINGS
from rockgen.emulator.waits import Queue
from rockgen.passes.targets import lookup
from rockgen.tools.bench_main import main
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem

# The lowest census known of Triton 3.9 and FlyDSL 0.5, without spills and with them.
PEER_CENSUS = {"gfx90a": 375, "gfx942": 243, "gfx950": 201, "gfx1100": 801, "gfx1201": 546}
SPILLING_PEER_CENSUS = {"gfx942": 238, "gfx950": 174}
each_family = pytest.mark.parametrize("chip", [lookup(name) for name in FAMILIES], ids=FAMILIES)


@each_family
def test_the_main_loop_is_leaner_than_the_peers(chip):
    counts = count_prefill(chip)
    assert counts.loop.census <= 0.9 * PEER_CENSUS[chip.name]
    assert counts.loop.census <= SPILLING_PEER_CENSUS.get(chip.name, PEER_CENSUS[chip.name])
    assert (counts.loop.spills, counts.loop.scratch_bytes) == (0, 0)
    assert counts.loop.waves_per_simd >= 2
    assert counts.loop.overlap == 1 or chip.name == "gfx950"  # Its copies end within a phase: see the next test.
    assert counts.bank_conflicts == 0
    (kernel,) = rockgen.compile(PREFILL, arch=chip.name).kernels
    assert kernel.grid[0] >= chip.compute_units
    assert share_under_way(chip, main_loop(kernel.assembly), Queue.LDS) >= 0.85
    assert "s_cbranch_execnz" not in kernel.assembly


@each_family
def test_no_product_waits_for_loads_that_take_twice_the_models_latency(chip, monkeypatch):
    program, timing = rockgen.compile(PREFILL, arch=chip.name), TIMINGS[chip.name]
    kernel = parse_kernel(program.kernels[0].assembly, None)

    def cycles(latency):
        monkeypatch.setitem(TIMINGS, chip.name, replace(timing, memory_latency=latency))
        return profile_loop(kernel, tiling_of(program).waves).cycles

    at_once = cycles(0)
    assert cycles(2 * timing.memory_latency) <= at_once < cycles(2 * at_once)


def test_gfx1250s_copies_are_counted_on_their_own_counter():
    chip = lookup("gfx1250")
    (kernel,) = rockgen.compile(replace(PREFILL, head_dim_qk=32, head_dim_v=32), arch=chip.name).kernels
    assert "_async_" in main_loop(kernel.assembly).text
    assert count_loop(chip, kernel.assembly, kernel.name, kernel.block[0]).overlap == 1


@each_family
@pytest.mark.parametrize(("dim", "trans_k", "trans_v"), [(128, False, False), (64, True, True)])
def test_other_layouts_overlap_their_loads_and_meet_no_conflict(chip, dim, trans_k, trans_v):
    problem = replace(PREFILL, head_dim_qk=dim, head_dim_v=dim, trans_k=trans_k, trans_v=trans_v)
    counts = count_prefill(chip, problem=problem)
    assert (counts.bank_conflicts, counts.loop.spills) == (0, 0)
    assert counts.loop.overlap == 1
    assert counts.loop.waves_per_simd >= 2


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gfx1250", "pingPong=0,blockN=32"),
        *(pytest.param(name, None, marks=pytest.mark.full) for name in ("gfx908", "gfx1250")),
    ],
)
def test_the_newer_families_meet_no_conflict(name, config):
    assert count_prefill(lookup(name), config).bank_conflicts == 0


def test_gfx950_uses_what_it_added():
    assembly = rockgen.compile(PREFILL, arch="gfx950").kernels[0].assembly
    assert all(word in main_loop(assembly).text for word in ("32x32x16", " offen lds", "ds_read_b64_tr_b16"))
    assert "v_permlane32_swap" in assembly and "ds_write" not in assembly


def test_a_third_stage_keeps_a_whole_tile_under_way_at_the_barrier():
    (kernel,) = rockgen.compile(PREFILL, arch="gfx950", perf_config="blockN=64,stages=3").kernels
    loop = census(kernel.assembly)
    waits = [line for line in loop.loop.text.splitlines() if "vmcnt" in line]
    assert waits == [f"s_waitcnt vmcnt({loop.vmem}) lgkmcnt(0)"]


@each_family
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        (Shape.of("ragged", (3, 8, 2, 1, 9984, 64), RAGGED), {}),
        (Shape.of("window", (3, 4, 1, 1, 1200, 128), f"{RAGGED} -sliding_window_look_back 498"), {"trans_k": False}),
        (Shape.of("many-heads", (2, 128, 1, 1, 256, 64)), {"trans_v": True}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_decode_reads_visible_keys_once_and_fills_the_chip(chip, shape, layout):
    counts = count_decode(chip, replace(shape, problem=replace(shape.problem, **layout)))
    # Where keys are neighbours in memory, a load at either end of a range may hold up to seven hidden ones.
    slack = 2 * 7 * shape.spec.batch * shape.spec.kv_heads * shape.spec.head_dim * 2 if layout else 0
    assert counts.bytes_needed <= counts.bytes_read <= counts.bytes_needed + slack
    assert counts.bytes_in_wide_loads == counts.bytes_read
    assert counts.busy_workgroups >= min(chip.compute_units, counts.visible_tiles)
    assert counts.bank_conflicts == 0


def test_decode_at_head_dim_256_meets_no_conflict():
    shape = Shape.of("long-heads", (2, 8, 2, 1, 512, 256))
    assert count_decode(lookup("gfx942"), shape).bank_conflicts == 0


@pytest.mark.parametrize(("name", "least"), [("gfx942", 0.54), ("gfx950", 0.34)])
def test_a_latent_decode_of_many_heads_runs_two_padded_workgroups_on_a_unit(name, least):
    problem = Shape.of("latent", (2, 64, 1, 1, 128, 576), "-head_dim_v 512 -latent_v -split_kv 1").problem
    program = rockgen.compile(problem, arch=name)
    kernel, tiling = parse_kernel(program.kernels[0].assembly, None), tiling_of(program)
    assert (tiling.block_d, resident_workgroups(kernel, tiling.waves)) == (640, 2)
    assert profile_loop(kernel, tiling.waves, 2).busy >= least
    assert check_problem(problem, partial(run_problem, problem, program)).passed


@each_family
def test_only_edge_tiles_are_masked(chip):
    small = {"g": 1, "num_heads_q": 1, "num_heads_kv": 1, "seq_len_q": 512, "seq_len_k": 512}
    problem = replace(PREFILL, **small, head_dim_qk=32, head_dim_v=32, causal=True, causal_look_back=300)
    program = rockgen.compile(problem, arch=chip.name)
    tiling, loop = tiling_of(program), census(program.kernels[0].assembly)
    # What is left picks the reference of a row that has outgrown it.
    assert sum(count for name, count in loop.by_mnemonic.items() if "cndmask" in name) <= 3
    whole_tiles = 0
    for first_row in range(0, 512, tiling.block_m):
        seen_by_all = range(max(first_row + tiling.block_m - 1 - 300, 0), first_row + 1)
        starts = range(max(first_row - 300, 0), 512, tiling.block_n)
        whole_tiles += sum(start in seen_by_all and start + tiling.block_n - 1 in seen_by_all for start in starts)
    barrier = next(step for step in loop.loop.instructions if step.mnemonic.startswith("s_barrier"))
    assert emulate_attention(program, problem).executions_by_line[barrier.line] == whole_tiles * tiling.waves > 0


def test_the_counts_notice_a_wait_that_comes_too_early():
    assembly = rockgen.compile(PREFILL, arch="gfx942").kernels[0].assembly
    stalled = assembly.replace(" offen\n", " offen\n\ts_waitcnt vmcnt(0)\n")
    assert share_under_way(lookup("gfx942"), main_loop(stalled), Queue.VECTOR) == 0


@pytest.mark.parametrize(
    ("name", "waves", "registers", "lds_kib", "expected"),
    [
        ("gfx942", 4, 250, 32, 2),
        ("gfx942", 4, 257, 32, 1),
        ("gfx942", 4, 100, 33, 1),
        ("gfx950", 8, 128, 64, 4),
        ("gfx1100", 4, 256, 16, 5),
        ("gfx1100", 16, 100, 64, 8),
    ],
)
def test_occupancy(name, waves, registers, lds_kib, expected):
    assert lookup(name).waves_per_simd(waves, registers, lds_kib * 1024) == expected


def test_the_command_counts_beside_triton(capfd, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("rockgen.bench.amd_peer.PREFILL_CONFIGURATIONS", {64: [(256, 64, 8, 1)]})
    monkeypatch.setattr("rockgen.bench.amd_report.DECODE_SHAPES", [Shape.of("dense", (1, 4, 1, 1, 512, 64))])
    assert main(["--count", "--arch", "gfx950", "--json", str(tmp_path / "counts.json")]) == 0
    output = capfd.readouterr().out
    assert output.startswith("Counts, not times") and output.count("| gfx950 Triton ") == 2
    counts = json.loads((tmp_path / "counts.json").read_text())
    ours, theirs = counts["prefill"]
    assert 100 < ours["loop"]["census"] < theirs["loop"]["census"]
    assert [(row["bytes_read"], row["busy_workgroups"]) for row in counts["decode"]] == [(131072, 4), (131072, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_90a"], "only AMD kernels can be counted"),
        (["--shapes", "decode-*"], "counting has its own shapes"),
        (["--arch", "gfx942", "--perf-config", "blockD=64"], "a census needs tiles that hold whole head dims"),
    ],
)
def test_what_cannot_be_counted(capfd, arguments, message):
    assert main(["--count", *arguments]) == 1
    assert message in capfd.readouterr().err
