"""Hopper's latent schedule: where the planner takes it, and its values on the GPU."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import rockgen
from rockgen.core.extents import evaluate, plain
from rockgen.driver import emit
from rockgen.frontends.flags import parse_problem
from rockgen.passes.targets import lookup
from rockgen.verify.harness import run_program
from rockgen.verify.problems import check_problem
from support.gpu import ARCH
from support.serving import BF16, call_of, check, ints, paged, qkv, random

DEEPSEEK = "-t bf16 -latent_v -head_dim_qk 576 -head_dim_v 512"


def tiling(flags, perf_config=None):
    text = emit(parse_problem(flags), "gridwise", arch=ARCH, perf_config=perf_config)
    choices = text.split("tiling = {")[1].split("}")[0].split(", ")
    return {name: value.split(" ")[0] for name, _, value in (choice.partition(" = ") for choice in choices)}


def is_latent(tiling):
    return "warpgroups" in tiling and (int(tiling["waves"]), int(tiling["blockM"])) == (8, 64)


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ("-num_heads_q 128", None, True),
        ("-num_heads_q 16 -page_size 64", None, True),
        ("-num_heads_q 16", None, True),
        ("-num_heads_q 16", "warpgroups=0", False),
        ("-num_heads_q 128 -t e4m3", None, False),
        ("-num_heads_q 128 -kv_scale token", None, False),
        ("-num_heads_q 128 -kv_type e4m3 -kv_scale token -kv_scale_group 64", None, False),
        ("-num_heads_q 128", "blockN=16", False),
        ("-num_heads_q 128 -page_size 4", None, True),
        ("-num_heads_q 128 -page_size 64 -top_k 2048", None, True),
        ("-num_heads_q 128 -kv_type e4m3", None, False),
    ],
)
def test_where_it_is_taken(flags, config, expected):
    assert is_latent(tiling(f"{DEEPSEEK} -seq_len_q 1 -seq_len_k 4096 {flags}", config)) == expected


@pytest.mark.parametrize(("batch", "splits"), [(1, 32), (32, 2), (64, 1), (70, 4), (128, 1)])
def test_splits_fill_whole_rounds(batch, splits):
    from rockgen.passes.planning.choose import choose_plan
    from rockgen.passes.planning.splits import splits_at_launch
    from rockgen.passes.planning.tiling import PerfConfig

    q, k = (np.empty((batch, *shape, 576), BF16) for shape in ((128, 1), (1, 4096)))
    call = call_of(q, k, k[..., :512])
    static = choose_plan(call.spec.at(call.scalars), lookup(ARCH), PerfConfig({}))
    dynamic = replace(choose_plan(call.spec.typical(), lookup(ARCH), PerfConfig({})), attention=call.spec)
    assert static.splits == evaluate(plain(splits_at_launch(dynamic, {}).splits), call.scalars) == splits


@pytest.mark.parametrize(
    ("flags", "config", "reason"),
    [
        (DEEPSEEK, "blockN=128", "blockN must be 16, 32, 48 or 64"),
        (DEEPSEEK, "blockN=64,stages=3", "shared memory"),
        (DEEPSEEK, "blockDv=256", "blockDv must cover"),
        ("-transK -head_dim_qk 128 -head_dim_v 128", "waves=8,blockM=64", "unless V is the start of K"),
    ],
)
def test_a_configuration_that_cannot_fit_is_refused(flags, config, reason):
    with pytest.raises(rockgen.RockgenError, match=reason):
        tiling(f"{flags} -num_heads_q 64 -seq_len_q 1 -seq_len_k 512", f"warpgroups=1,{config}")


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's ptxas")
def test_ptxas_neither_spills_nor_serialises(tmp_path):
    q, k = np.empty((2, 128, 2, 576), BF16), np.empty((4, 1, 64, 576), BF16)
    options = {"block_table": ints([0, 1], [2, 3]), "last_valid_kv_index": ints(5, 99), "causal": "bottom_right"}
    program = rockgen.compile_attention(q, k, k[..., :512], arch=ARCH, **options)
    assert "wgmma" in program.kernels[0].assembly
    (tmp_path / "a.ptx").write_text(program.kernels[0].assembly)
    command = ["ptxas", "-v", "-arch", ARCH, "a.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == log.count("bytes spill stores") > 0
    assert "Performance Loss" not in log


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rows", "page"), [(128, 1, 64), (40, 3, 16), (16, 1, 48)])
def test_ragged_pages_whose_hidden_keys_are_nan(heads, rows, page):
    q, k, _ = qkv(4, heads, 1, rows, 576, 576, dtype=BF16)
    first, last = ints(0, 0, 70, 0), ints(575, -1, 301, 64)
    for sequence in range(4):
        k[sequence, :, last[sequence] + 1 :] = k[sequence, :, : first[sequence]] = np.nan
    k, table = paged((k,), page)
    table[0, 2] = -1
    (sinks,) = random(0, (heads,))
    masks = {"last_valid_kv_index": last, "first_valid_kv_index": first, "causal": "bottom_right"}
    check(q, k, k[..., :512], ARCH, block_table=table, sinks=sinks, **masks)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (f"{DEEPSEEK} -causal -prefix_offset 400,-2,0 -causal_look_back 130", "splits=1"),
        (f"{DEEPSEEK} -last_valid_kv_index 500,0,129 -softcap 5", "splits=3,balanced=1"),
        ("-latent_v -head_dim_qk 320 -head_dim_v 256 -with-attn-bias", "blockN=48"),
        ("-latent_v -head_dim_qk 392 -head_dim_v 328 -last_valid_kv_index 500,0,129 -split_kv 2", ""),
        ("-latent_v -head_dim_qk 96 -head_dim_v 72 -transO", "waves=8,blockM=64"),
    ],
)
def test_features_over_many_rounds(flags, config):
    problem = parse_problem(f"-g 3 -num_heads_q 48 -num_heads_kv 2 -seq_len_q 5 -seq_len_k 520 -return_lse {flags}")
    program = rockgen.compile(problem, arch=ARCH, perf_config=f"warpgroups=1,{config}", num_cu=3)
    assert is_latent(program.report["attentions"][0]["tiling"])
    outcome = check_problem(problem, lambda inputs: run_program(program, inputs))
    assert outcome.passed, outcome.reasons


@pytest.mark.gpu
def test_small_pages_with_strays():
    q, k = random(0, (3, 128, 1, 576), (3, 1, 300, 576), dtype=BF16)
    k, table = paged([k], 4)
    table[0, 20], table[2, 40] = -1, 10**6
    bounds = {"last_valid_kv_index": ints(299, 70, 250), "first_valid_kv_index": ints(3, 0, 9)}
    check(q, k, k[..., :512], ARCH, block_table=table, may_be_nan=True, **bounds)


@pytest.mark.gpu
@pytest.mark.parametrize("lasts", [(4999, 300, -1, 2100), (4999, *range(60, 1300, 61))])
def test_unequal_sequences_cut_to_one_length(lasts):
    q, k = random(0, (len(lasts), 128, 1, 576), (1, 1, 5056, 576), dtype=BF16)
    k, table = paged([k], 64)
    check(q, k, k[..., :512], ARCH, block_table=table.repeat(len(lasts), 0), last_valid_kv_index=ints(*lasts))
