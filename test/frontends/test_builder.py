"""The builder's graph, run by upstream's lowering, against the NumPy reference. They share no code."""

import numpy as np
import pytest
from torch_mlir.passmanager import PassManager

from rockgen import dialect, host
from rockgen.frontends import tosa
from rockgen.frontends.flags import parse_problem
from rockgen.verify.data import problem_inputs
from rockgen.verify.partials import merge
from rockgen.verify.problems import logical_results, reference_of

SIZES = "-g 2 -num_heads_q 6 -num_heads_kv 2 -seq_len_q 3 -seq_len_k 11 -head_dim_qk 4 -head_dim_v 5 -return_lse"
VARIANTS = [
    "-t bf16 -transQ -transK -transV -transO -with-attn-scale -with-attn-bias -transBias -scale 0.25",
    "-t i8 -causal_look_back 1 -with-attn-bias",
    "-t f32 -last_valid_kv_index 9,4 -sliding_window_look_back 4 -prefix_offset 6,2 -causal_look_back 3",
    "-prefix_offset 2147483647,0 -causal_look_back 2147483647",
    "-split_kv 4",
    "-seq_len_k 5000 -last_valid_kv_index 4999,4100 -sliding_window_look_back 9",
]


@pytest.mark.parametrize("flags", VARIANTS)
def test_graph_computes_the_reference(flags):
    problem = parse_problem(f"{SIZES} {flags}")
    inputs = problem_inputs(problem)
    merged = merge(*logical_results(problem, host.evaluate(problem, inputs)), "f64")
    reference = reference_of(problem, inputs)
    np.testing.assert_allclose(merged.output, reference.output, atol=1e-12)
    np.testing.assert_allclose(merged.lse, reference.lse, atol=1e-12)


def test_each_split_takes_its_own_run_of_keys():
    problem = parse_problem("-seq_len_q 1 -seq_len_k 7 -head_dim_qk 1 -head_dim_v 1 -return_lse -split_kv 3")
    output, lse = host.evaluate(problem, [np.zeros(1), np.zeros(7), np.arange(7.0)])
    np.testing.assert_allclose(output.reshape(-1), [1, 4, 6])
    np.testing.assert_allclose(np.exp(lse).reshape(-1), [3, 3, 1])


@pytest.mark.parametrize("flags", VARIANTS)
def test_graph_is_valid_tosa(flags):
    context = dialect.create_context()
    module = tosa.build(parse_problem(f"{SIZES} {flags}"), context)
    target = "specification_version=1.1.draft profiles=pro_int,pro_fp extensions=bf16,int64"
    pipeline = f"builtin.module(tosa-attach-target{{{target}}},tosa-validate{{strict-op-spec-alignment}})"
    PassManager.parse(pipeline, context).run(module.operation)
    names = {op.operation.name for op in module.body.operations[0].entry_block.operations}
    assert {name for name in names if not name.startswith("tosa.")} == {"func.return"}


@pytest.mark.parametrize("length", [2**20, 2**30 - 1])
def test_graph_stays_small_at_any_length(length):
    problem = parse_problem(f"-seq_len_q {length} -seq_len_k {length} -head_dim_qk 1 -head_dim_v 1 -causal")
    assert len(str(tosa.build(problem, dialect.create_context()))) < 80_000
