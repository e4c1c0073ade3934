"""--emit-tuning-key and --emit-tuning-space."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rockgen.driver.attentions import attentions_in
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.frontends.flags import parse_problem
from rockgen.frontends.tuning_keys import parse_key, stated_key
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.key import tuning_key
from rockgen.passes.planning.space import QUICK_SIZE, tuning_space
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.tools.rockgen_main import main
from support.processes import run_python

SIZES = "-seq_len_q 5 -seq_len_k 96 -head_dim_qk 32 -head_dim_v 16"
WINDOW = f"-arch gfx942 -g 2 -num_heads_q 4 -num_heads_kv 2 -transK {SIZES} -last_valid_kv_index 7,9"


@pytest.fixture
def output(capsys):
    def run(flags):
        assert main(flags.split()) == 0
        return capsys.readouterr().out

    return run


def test_a_key_has_rocmlirs_format(output):
    assert output(f"{WINDOW} -sliding_window_size 31 --emit-tuning-key") == (
        "gfx942\t304\t8\t-t f16 -transQ false -transK true -transV false -transO false -causal false -return_lse false "
        "-split_kv 1 -sliding_window_look_back 31 -num_heads_q 4 -num_heads_kv 2 -g 2 -seq_len_q 5 -seq_len_k 96 "
        "-head_dim_qk 32 -head_dim_v 16 -with-attn-scale false -with-attn-bias false -transBias false\n"
    )
    assert "look_back" not in output(f"{WINDOW} --emit-tuning-key")
    assert output(f"{WINDOW} -num_cu 80 -num_chiplets 4 --emit-tuning-key").startswith("gfx942\t80\t4\t-t")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    dtype=st.sampled_from(["f16", "bf16", "f32", "i8"]),
    switches=st.lists(st.booleans(), min_size=6, max_size=6),
    look_backs=st.tuples(st.none() | st.integers(1, 8), st.none() | st.integers(0, 99)),
    splits=st.integers(1, 3),
    rows=st.integers(1, 2),
)
def test_a_keys_problem_gives_the_same_key(dtype, switches, look_backs, splits, rows):
    names = "trans_q", "trans_k", "trans_v", "trans_o", "with_attn_scale", "trans_bias"
    window, look_back = (-1 if value is None else value for value in look_backs)
    flags = f"-t {dtype} -causal -return_lse -split_kv {splits} -with-attn-bias -num_heads_q 6 -num_heads_kv 3 -g 2"
    flags += f" -sliding_window_look_back {window} -causal_look_back {look_back}"
    flags += f" -seq_len_q {rows} -seq_len_k 9 -head_dim_qk 7 -head_dim_v 5"
    problem = replace(parse_problem(flags), **dict(zip(names, switches, strict=True)))
    key = stated_key(problem)
    assert parse_problem(key) == problem
    assert parse_key(key) == tuning_key(problem.spec)
    # One row has no order to transpose, which only the stated key shows.
    assert (parse_key(key) == key) == (rows > 1 or not (problem.trans_q or problem.trans_o or problem.trans_bias))


def test_a_dynamic_key_holds_each_feature_and_gives_itself_back(output):
    features = [
        "-dynamic",
        "-dynamic -split_kv 1",
        "-dynamic -t i8 -with-attn-scale",
        "-page_size 16",
        "-page_size 40 -pool_layout nhd",
        "-latent_v",
        "-kv_type e4m3",
        "-kv_type i8 -kv_scale_group 16",
        "-t e4m3fnuz -q_scale token -kv_scale head",
        "-out_type e5m2 -out_scale tensor",
        *(f"-kv_type e4m3fnuz -kv_scale {kind}" for kind in ("tensor", "head", "token")),
        "-cu_seqlens_q 0,1,5",
        "-cu_seqlens_q 0,1,5 -cu_seqlens_k 0,90,96",
        "-bottom_right -causal_look_back 3",
        "-bias_broadcast batch,row",
        "-bias_type bool",
        "-alibi",
        "-softcap 30",
        "-sinks",
        "-block_density 0.1 -block_size 16,32",
        "-block_density 0.1 -block_lists",
    ]
    keys = [stated_key(parse_problem(f"{WINDOW.removeprefix('-arch gfx942')} {flags}")) for flags in features]
    assert len(set(keys)) == len(features)
    assert [stated_key(parse_problem(key)) for key in keys] == keys == list(map(parse_key, keys))
    assert output(f"{WINDOW} -page_size 16 --emit-tuning-key").endswith(
        "-transBias false -dynamic true -page_size 16\n"
    )


@pytest.mark.parametrize("flags", ["-page_size 16 -kv_type e4m3", "-cu_seqlens_q 0,1,5 -sinks", "-alibi -split_kv 3"])
def test_a_dynamic_space_starts_with_the_default_and_holds_what_compiles(output, flags):
    flags = f"{WINDOW} -seq_len_k 4096 {flags}"
    default, *others = output(f"{flags} --emit-tuning-space=quick").splitlines()
    planned = [output(f"{flags} --emit=gridwise -perf_config {config}") for config in (default, *others)]
    assert planned[0] == output(f"{flags} --emit=gridwise") and len(set(planned)) == len(planned) > 3


@pytest.mark.parametrize(
    "flags",
    [
        f"{WINDOW} -sliding_window_look_back 31 -return_lse -split_kv 2",
        f"-arch gfx950 -t i8 -transQ -transV -with-attn-bias -transBias -causal {SIZES}",
        f"-arch sm_90a -t bf16 -transO -with-attn-scale -g 2 -prefix_offset 1,2 -causal_look_back 3 -scale 2 {SIZES}",
    ],
)
def test_a_file_has_the_key_of_the_flags_that_wrote_it(output, flags, tmp_path):
    for stage in ("tosa", "gridwise"):
        output(f"{flags} --emit={stage} -o {tmp_path}/graph.mlir")
        assert output(f"{tmp_path}/graph.mlir --emit-tuning-key") == output(f"{flags} --emit-tuning-key")


def test_a_key_needs_no_compiler():
    code = f"from rockgen.tools.rockgen_main import main; main({WINDOW.split()} + ['--emit-tuning-key'])"
    assert run_python(code, without=["torch_mlir"]).startswith("gfx942\t")


@pytest.mark.parametrize("name", ["gfx942", "gfx1201", "sm_90a"])
@pytest.mark.parametrize("rows", ["-seq_len_q 2048 -causal", "-seq_len_q 1 -last_valid_kv_index 5,9"])
def test_the_spaces_nest_and_hold_only_what_the_planner_takes(name, rows):
    problem = parse_problem(f"{rows} -g 2 -num_heads_q 4 -transK -seq_len_k 2048 -head_dim_qk 64 -head_dim_v 64")
    with attentions_in(read_source(problem), Options(name)) as ([attention], target):
        quick, full, exhaustive = (tuning_space(attention, target, kind) for kind in ("quick", "full", "exhaustive"))
        assert quick[0] == choose_plan(attention, target, PerfConfig({})).tiling
        assert 4 <= len(quick) <= QUICK_SIZE < len(full) < len(exhaustive) == len(set(exhaustive))
        assert full[: len(quick)] == quick and exhaustive[: len(full)] == full
        assert {tiling.warpgroups for tiling in quick} == {False, target.warpgroups}
        for tiling in quick + exhaustive[::97]:
            assert choose_plan(attention, target, PerfConfig.parse(tiling.to_perf_config())).tiling == tiling


def test_a_space_keeps_a_fixed_split_count(output, tmp_path):
    flags = f"{WINDOW} -return_lse -split_kv 2"
    configs = output(f"{flags} --emit-tuning-space=full").splitlines()
    assert {PerfConfig.parse(config).choices["splits"] for config in configs} == {2}
    output(f"{flags} -o {tmp_path}/graph.mlir")
    assert output(f"{tmp_path}/graph.mlir --emit-tuning-space=full").splitlines() == configs


def test_a_file_without_an_attention_has_no_key(capsys, tmp_path):
    (graph := tmp_path / "none.mlir").write_text("func.func @f(%x: tensor<2xf32>) { return }")
    assert main([str(graph), "--emit-tuning-key"]) == 1
    assert "none.mlir holds no attention" in capsys.readouterr().err
