"""The serving flags: their errors, what they emit, and that -pv passes right kernels and no others."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.frontends.flags import parse_problem
from rockgen.frontends.keywords import linear_attention_call
from rockgen.tools.rockgen_main import main
from rockgen.verify.data import logical, scalars_of
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support.processes import run_python
from support.serving import attend_call

HEADS = "-num_heads_q 4 -num_heads_kv 2 -head_dim_qk 32 -head_dim_v 32"
SIZES = f"{HEADS} -g 2 -seq_len_q 2 -seq_len_k 96"
LONG = f"{HEADS} -t bf16 -g 2 -seq_len_q 2 -seq_len_k 4096"
PAGED = f"{LONG} -page_size 16 -last_valid_kv_index 4000,3000 -sliding_window_look_back 2500"


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda flags: (main(shlex.split(flags)), *capsys.readouterr())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dynamic --emit=tosa", "--emit=tosa needs a TOSA graph"),
        ("-linear --emit=tiles", "linear attention has no tiling"),
        ("-linear --emit-tuning-key", "linear attention has no tiling"),
        ("-sinks -dynamic=false", "-sinks needs a dynamic kernel"),
        ("-sinks model.mlir", "cannot go with the input file"),
        ("-page_size 0", "page_size must be from 1"),
        ("-pool_layout nhd", "-pool_layout requires -page_size"),
        ("-page_size 16 -cu_seqlens_k 0,5,9", "-page_size cannot be combined with -cu_seqlens_k"),
        ("-page_size 16 -last_valid_kv_index 96,0", "0 <= P < seq_len_k"),
        ("-latent_v -head_dim_v 64", "head_dim_v must not exceed head_dim_qk"),
        ("-latent_v -transK=false", "-latent_v cannot be combined with"),
        ("-kv_type e5m2", "-kv_type takes one of e4m3, e4m3fnuz"),
        ("-cu_seqlens_q 0,2", "expected 3, got 2"),
        ("-cu_seqlens_q 0,2,1", "cu_seqlens_q must rise from 0 to at most seq_len_q (2)"),
        ("-cu_seqlens_k 0,2,97", "cu_seqlens_k must rise from 0 to at most seq_len_k (96)"),
        ("-cu_seqlens 0,1,2 -cu_seqlens_q 0,1,2", "not both"),
        ("-first_valid_kv_index 1", "expected 2, got 1"),
        ("-bottom_right -prefix_offset 1,1", "-bottom_right cannot be combined with -prefix_offset"),
        ("-bias_broadcast heads", "some of batch,head,row,key"),
        ("-softcap 0", "softcap must be a positive"),
        ("-block_density 1.5", "block_density must be from 0 to 1"),
        ("-block_density 0.5 -block_size 24", "block_size must be a multiple of 16"),
        ("-block_density 0.5 -cu_seqlens_q 0,1,2", "-block_density cannot be combined with -cu_seqlens_q"),
        ("-block_lists", "-block_lists requires -block_density"),
        ("-dynamic -split_kv 5000", "split_kv must be from 1 to 4096"),
        ("-linear -causal", "needs seq_len_q equal to seq_len_k"),
        ("-linear -with-attn-bias", "-linear cannot be combined with -with-attn-bias"),
        ("-linear -sinks", "-linear cannot be combined with -sinks"),
        ("-dynamic -seq_len_k 1000000000 -pv", "too large to run"),
    ],
)
def test_errors_name_their_cause(command, flags, message):
    status, output, errors = command(f"{SIZES} {flags}")
    assert (status, output) == (1, "") and message in errors


def test_an_error_loads_neither_numpy_nor_mlir():
    code = f"""
        import sys
        from rockgen.tools.rockgen_main import main
        print(main("{SIZES} -page_size 16 -block_lists".split()), {{"numpy", "torch_mlir"}} & set(sys.modules))
    """
    assert run_python(code).endswith("1 set()")


def test_flags_that_are_off_leave_the_kernel_static():
    assert isinstance(parse_problem(f"{SIZES} -dynamic=false -sinks false"), rockgen.Problem)
    assert parse_problem(f"{SIZES} -block_density 0").block_density == 0


def test_the_report_has_the_features_of_a_cache_larger_than_memory(command):
    sizes = f"-arch gfx942 {HEADS} -g 4096 -seq_len_q 1 -seq_len_k 4800000 -split_kv 1"
    flags = f"{sizes} -page_size 48 -kv_type e4m3fnuz -kv_scale head -latent_v -alibi -softcap 9 -sinks -bottom_right"
    (attention,) = json.loads(command(f"{flags} --emit=report")[1])["attentions"]
    assert (attention["pageSize"], attention["typeK"], attention["batch"]) == (48, "f8E4M3FNUZ", None)
    assert all(attention[name] for name in ("latent", "keyScale", "alibi", "softcap", "sinks", "bottomRight"))
    assert command(f"{flags} -o call.mlir")[0] == 0
    assert "rock.gridwise_attention" in command("call.mlir -arch gfx942 --emit=gridwise")[1]


def test_the_manuals_example_passes(command):
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text().partition("### Serving flags")[2]
    flags, printed = re.search(r"\$ rockgen (.*?-pv)\n(.*?)```", manual, re.DOTALL).groups()
    assert command(flags.replace("\\\n", "") + " -kernel-repeats 2 -o decode.hsaco")[:2] == (0, printed)
    assert Path("decode.hsaco").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "flags",
    [
        "-t bf16 -latent_v -head_dim_qk 96 -head_dim_v 64 -page_size 48 -pool_layout nhd -seq_len_q 2 -seq_len_k 200 "
        "-bottom_right -kv_type e4m3 -kv_scale tensor -split_kv 3",
        "-cu_seqlens 0,5,5,70 -causal -alibi -softcap 30 -sinks -with-attn-bias -kv_scale head -return_lse",
        "-seq_len_q 40 -seq_len_k 200 -block_density 0.3 -block_size 32 -block_lists -first_valid_kv_index 20 "
        "-bias_broadcast head,row -bias_type bool -transO -transQ -return_lse",
        "-linear -seq_len_q 70 -seq_len_k 70 -causal -linear_eps 0.5 -transK",
        "-t i8 -seq_len_q 20 -seq_len_k 96 -page_size 16 -alibi -with-attn-scale -scale 0.5 -sinks -return_lse",
    ],
    ids=["latent", "packed", "sparse", "linear", "i8"],
)
def test_kernels_pass(arch, flags):
    problem = parse_problem(f"{HEADS} {flags}")
    outcome = check_problem(problem, partial(run_problem, problem, driver.compile(problem, arch=arch)))
    assert outcome.passed, outcome.reasons


def wrong_page(arguments):
    table = arguments["block_table"].copy()
    table[0, 150] = table[1, 150]
    return {"block_table": table}


def one_more_block(arguments):
    mask = arguments["block_mask"].copy()
    mask[1, 3, 0, np.argmin(mask[1, 3, 0])] = True
    return {"block_mask": mask}


def moved(name, step):
    return lambda arguments: {name: arguments[name] + np.array(step, np.int32)}


def without(name):
    return lambda _: {name: None}


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (PAGED, wrong_page),
        (PAGED, lambda given: {"block_table": given["block_table"].clip(0)}),
        (
            PAGED,
            lambda given: {"block_table": np.where(given["block_table"] < len(given["k"]), given["block_table"], -1)},
        ),
        (PAGED, moved("last_valid_kv_index", [0, -1])),
        (PAGED, moved("sliding_window_look_back", 1)),
        (f"{PAGED} -kv_type e4m3fnuz -sinks -alibi", moved("sliding_window_look_back", -1)),
        (f"{LONG} -latent_v -first_valid_kv_index 9,70", moved("first_valid_kv_index", [1, 0])),
        (f"{LONG} -bottom_right", lambda _: {"causal": False}),
        (f"{LONG} -cu_seqlens_k 0,2000,4096", moved("cu_seqlens_k", [0, 1, 0])),
        (f"{LONG} -block_density 0.5 -block_size 16", one_more_block),
        (f"{LONG} -block_density 0.5 -block_size 16 -block_lists", moved("block_counts", 1)),
        (f"{SIZES} -kv_type e4m3 -kv_scale token", lambda given: {"k_scale": np.roll(given["k_scale"], 1, axis=2)}),
        (f"{SIZES} -kv_type e4m3fnuz", lambda given: {"v": given["v"].view("float8_e4m3fn")}),
        (f"{SIZES} -t bf16 -softcap 50", without("softcap")),
        (f"{SIZES} -t bf16 -sinks", without("sinks")),
        (f"{SIZES} -t bf16 -alibi", without("alibi_slopes")),
        (f"{SIZES} -t bf16 -bias_broadcast batch,row", without("bias")),
        (f"{LONG} -linear", lambda given: {name: given[name][:, :, 1:] for name in "kv"}),
        (f"{SIZES} -linear", lambda given: {"k": np.maximum(given["k"], 0)}),
    ],
)
def test_the_check_fails_on_one_fault(flags, fault):
    problem = parse_problem(flags)
    names = [array.name for array in problem.call.inputs]
    options = {"describe": linear_attention_call} if problem.linear else {}
    options |= problem.options | {name: value for name, value in scalars_of(problem).items() if name.endswith("_scale")}

    def passes(change):
        def run(inputs):
            given = options | logical(problem, dict(zip(names, inputs, strict=True)))
            return [attend_call(**given | change(given)).output.astype(given["q"].dtype)]

        return check_problem(problem, run).passed

    assert passes(lambda _: {}) and not passes(fault)


@pytest.mark.parametrize(("sink", "is_denormal"), [(80, False), (88, True)])
def test_the_reference_knows_which_weights_a_sink_makes_denormal(sink, is_denormal):
    q, k = np.zeros((1, 1, 1, 8), np.float32), np.zeros((1, 1, 4, 8), np.float32)
    reference = attend_call(q, k, k + 1, sinks=np.float32([sink]))
    np.testing.assert_allclose(reference.output, 4 * np.exp(-sink))
    np.testing.assert_allclose(reference.underflow, 4 * np.exp(-sink) * is_denormal)
