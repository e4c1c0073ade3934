"""The reference on a sample of a problem whose data stays in torch."""

import numpy as np
import pytest

from rockgen.frontends.flags import parse_problem
from rockgen.runtime.host_arrays import to_numpy
from rockgen.verify.problems import reference_of

SIZES = "-g 3 -num_heads_q 8 -num_heads_kv 2 -seq_len_q 60 -seq_len_k 64 -head_dim_qk 16 -head_dim_v 8"


@pytest.mark.parametrize(
    "flags",
    [
        "-t i8 -transQ -with-attn-scale -with-attn-bias -transBias -prefix_offset 0,3,-9",
        "-t bf16 -page_size 16 -pool_layout nhd -kv_type e4m3 -kv_scale token -last_valid_kv_index 5,63,40 -sinks",
        "-cu_seqlens_q 0,0,55,60 -cu_seqlens_k 0,9,30,64 -bottom_right -latent_v -alibi -kv_scale tensor",
        "-block_density 0.5 -block_size 16 -block_lists -bias_type bool",
    ],
    ids=["static", "pages", "packed", "sparse"],
)
def test_the_sample_is_part_of_the_whole_reference(flags):
    pytest.importorskip("torch")
    from rockgen.verify.samples import SampledProblem

    problem = parse_problem(f"{SIZES} {flags}")
    sampled = SampledProblem(problem, "cpu")
    whole = reference_of(problem, list(map(to_numpy, sampled.inputs)))
    where = tuple(map(to_numpy, sampled.where))
    assert 100 < len(where[0]) < whole.lse.size and np.abs(whole.output[where]).mean() > 0.05
    assert [index[-1] + 1 for index in where] == list(whole.lse.shape)
    np.testing.assert_allclose(sampled.output, whole.output[where], atol=1e-12)
    np.testing.assert_allclose(sampled.lse, whole.lse[where], atol=1e-12)
