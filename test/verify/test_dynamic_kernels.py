"""-pv passes right dynamic kernels, and no others."""

from functools import partial

import numpy as np
import pytest

from rockgen import driver
from rockgen.frontends.flags import parse_problem
from rockgen.frontends.keywords import linear_attention_call
from rockgen.verify.data import logical, scalars_of
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support.serving import attend_call

HEADS = "-num_heads_q 4 -num_heads_kv 2 -head_dim_qk 32 -head_dim_v 32"
SIZES = f"{HEADS} -g 2 -seq_len_q 2 -seq_len_k 96"
LONG = f"{HEADS} -t bf16 -g 2 -seq_len_q 2 -seq_len_k 4096"
PAGED = f"{LONG} -page_size 16 -last_valid_kv_index 4000,3000 -sliding_window_look_back 2500"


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
