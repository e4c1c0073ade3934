"""The picture of the key tiles, against what the compiled kernel does on the emulator."""

import math
import re

import numpy as np
import pytest

import rockgen
from rockgen.core.views import Layout
from rockgen.emulator.census import main_loop
from rockgen.emulator.matrix import matrix_flops
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main
from rockgen.verify.data import problem_inputs

SIZES = "-head_dim_qk 32 -head_dim_v 32"
ROWS, KEYS = 64, 32
CONFIG = f"blockM={ROWS},blockN={KEYS},waves=2,keyWaves=1,matrix=32x32x8"


def picture(capsys, flags, config=CONFIG):
    assert main(["-arch", "gfx942", *flags.split(), "-perf_config", config, "--emit=tiles"]) == 0
    return capsys.readouterr().out


def marks(text):
    return re.findall(r"rows +\d+-\d+ +([#/.]+)", text)


@pytest.mark.parametrize(
    ("flags", "splits"),
    [
        ("-transK -seq_len_q 200 -seq_len_k 300 -g 2 -prefix_offset 90,-70 -causal_look_back 170", 1),
        ("-seq_len_q 3 -seq_len_k 400 -g 3 -last_valid_kv_index 399,130,0 -sliding_window_look_back 203", 3),
        ("-transK -seq_len_q 70 -seq_len_k 250 -num_heads_q 6 -num_heads_kv 2 -prefix_offset 100", 1),
        ("-page_size 16 -seq_len_q 70 -seq_len_k 250 -g 2 -first_valid_kv_index 37,0 -bottom_right", 1),
        ("-cu_seqlens_q 0,70,70,200 -cu_seqlens_k 0,141,150,400 -bottom_right -causal_look_back 150", 1),
    ],
)
def test_the_picture_counts_the_tiles_that_the_kernel_runs(capsys, flags, splits):
    problem, config = parse_problem(f"{flags} {SIZES}"), f"{CONFIG},splits={splits}"
    text = picture(capsys, f"{flags} {SIZES}", config)
    whole, masked = map(int, re.search(r"(\d+) whole, / (\d+) masked", text).groups())
    program = rockgen.compile(problem, arch="gfx942", perf_config=config)
    result = problem.arrays["out"]
    out = [Layout.strided(result.shape, result.strides).read(np.empty(math.prod(result.shape), np.float16))]
    dynamic = {"out": out, **problem.scalars} if problem.dynamic else {}
    _, counters = program.emulate(*problem_inputs(problem), sanitize=False, **dynamic)

    tile_flops = 2 * ROWS * KEYS * (32 + 32)
    kernel = program.kernels[0]
    unmasked = main_loop(kernel.assembly, kernel.name).instructions
    in_unmasked_loop = sum(matrix_flops(step.mnemonic) * counters.executions_by_line[step.line] for step in unmasked)
    assert (counters.matrix_flops, in_unmasked_loop) == ((whole + masked) * tile_flops, whole * tile_flops)
    drawn = "".join(marks(text)) * problem.num_heads_kv
    assert (drawn.count("#"), drawn.count("/")) == (whole, masked)
    assert whole and masked


def test_a_causal_mask_is_a_triangle(capsys):
    text = picture(capsys, f"-causal -seq_len_q 192 -seq_len_k 192 {SIZES}")
    assert marks(text) == ["//....", "##//..", "####//"]
    assert "# 6 whole, / 6 masked, . 6 skipped (33.3%)" in text


def test_a_long_problem_fits_a_screen_and_keeps_exact_totals(capsys):
    text = picture(capsys, f"-causal -seq_len_q {2**18} -seq_len_k {2**18} {SIZES}")
    tiles = 2**18 // ROWS
    assert len(marks(text)) == 32 and len(marks(text)[0]) <= 96
    assert all(re.fullmatch(r"#*/+\.*", line) for line in marks(text))
    assert f"# {tiles * (tiles - 1)} whole, / {2 * tiles} masked" in text


def test_a_file_takes_its_lengths_from_the_flag(capsys, tmp_path):
    flags = f"-seq_len_q 1 -seq_len_k 256 -g 2 -sliding_window_look_back 63 -transK {SIZES}"
    graph = tmp_path / "graph.mlir"
    assert main([*flags.split(), "--emit=tosa", "-o", str(graph)]) == 0
    assert marks(picture(capsys, f"{graph} -last_valid_kv_index 255,40")) == ["......##", "#/......"]
