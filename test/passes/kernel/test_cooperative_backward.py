"""The cooperative backward kernels against float64, in each form that a tiling can give them."""

import numpy as np
import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support import gpu
from support.serving import random

SIZES = "-g 2 -num_heads_q 2 -num_heads_kv 1 -seq_len_q 70 -seq_len_k 100 -head_dim_qk 64 -head_dim_v 64 -scale 0.125"
SMALL = "dqWaves=2,dqBlockM=64,dkvWaves=2,dkvBlockN=64"
# The flags, the tuning choices, and the AMD target of a usual run.
CASES = {
    "plain": ("-t bf16 -transK", "", None),
    "window": ("-t f16 -transK -causal_look_back 40 -bottom_right -seq_len_q 150", SMALL, "gfx950"),
    "bounds": ("-t bf16 -transK -last_valid_kv_index 50,80 -first_valid_kv_index 3,40 -softcap 5", SMALL, None),
    "splits": ("-t f16 -transK -seq_len_q 270 -seq_len_k 520 -cu_seqlens_q 0,20,150 -cu_seqlens_k 0,200,237 "
               "-head_dim_qk 16 -head_dim_v 16 -alibi -gradients_of alibi_slopes",
               "dkvBlockM=16,dqBlockN=16", "gfx1201"),
    "stored mask": ("-t bf16 -transK -bias_type bool -g 1 -head_dim_qk 32 -head_dim_v 32", SMALL, "gfx1250"),
    "bias": ("-t f16 -transK -with-attn-bias -gradients_of bias -causal", "dqStages=1,dkvStages=1", None),
    "blocks": ("-t bf16 -transK -block_density 0.5 -block_size 32,32 -dropout 0.2", "dqDirectToLds=0", None),
    "odd and transposed": ("-t f16 -head_dim_qk 33 -head_dim_v 20 -transQ -transV -causal", SMALL, None),
    "parked": ("-t f16 -transK -head_dim_v 32 -g 1", f"{SMALL},dqHeld=half,dkvHeld=lds,dkvApart=1", "gfx1100"),
    "reloaded": ("-t bf16 -transK -head_dim_qk 40 -causal", "dqHeld=memory,dkvHeld=memory", None),
    "192 with 128": ("-t bf16 -transK -head_dim_qk 192 -head_dim_v 128 -causal", "", None),
    "256": ("-t f16 -transK -head_dim_qk 256 -head_dim_v 256 -g 1", "", None),
    "f32": ("-t f32 -transK -causal -head_dim_qk 48 -head_dim_v 32 -g 1", "", None),
}  # fmt: skip
AMD = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250")


def cases():
    for number, (name, (*_, usual)) in enumerate(CASES.items()):
        yield from (pytest.param(name, arch, marks=() if arch == usual else pytest.mark.full) for arch in AMD)
        # Hopper also runs the older chips' PTX.
        yield from (
            pytest.param(name, arch, marks=pytest.mark.gpu) for arch in (gpu.ARCH, ("sm_80", "sm_86")[number % 2])
        )


@pytest.mark.parametrize(("name", "arch"), list(cases()))
def test_gradients_match(name, arch):
    flags, choices, _ = CASES[name]
    problem = parse_problem(f"-backward {SIZES} {flags}")
    program = rockgen.compile(problem, arch=arch, perf_config=f"warpgroups=0,{choices}")
    if arch not in AMD:
        gpu.require()
    outcome = check_problem(problem, lambda inputs: run_problem(problem, program, inputs))
    assert outcome.passed, outcome.verdicts


def exact(d_out, q, k, v):
    """O and the LSE, and then the gradients by query head."""
    d_out, q, k, v = (
        np.repeat(array.astype(np.float64), q.shape[1] // array.shape[1], 1) for array in (d_out, q, k, v)
    )
    scale = q.shape[-1] ** -0.5
    weights = np.exp(q @ k.mT * scale)
    lse, weights = np.log(weights.sum(-1)), weights / weights.sum(-1, keepdims=True)
    out = weights @ v
    ds = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True)) * scale
    return (out.astype(np.float32), lse.astype(np.float32)), (ds @ k, ds.mT @ q, weights.mT @ d_out)


def relative_error(found, wanted, axis=None):
    return np.max(np.linalg.norm(found - wanted, axis=axis) / np.linalg.norm(wanted, axis=axis))


def test_k_and_v_may_differ_in_their_heads(arch):
    d_out, q, k, v = random(0, (1, 6, 40, 16), (1, 6, 40, 32), (1, 2, 50, 32), (1, 3, 50, 16))
    results, (dq, dk, dv) = exact(d_out, q, k, v)
    wanted = dq, dk.reshape(1, 2, 3, 50, 32).sum(2), dv.reshape(1, 3, 2, 50, 16).sum(2)
    found = rockgen.attention_backward(d_out, q, k, v, *results, arch=arch, perf_config="warpgroups=0")
    assert max(map(relative_error, found, wanted)) < 1e-3


@pytest.mark.parametrize("arch", ["gfx90a", gpu.arch_param(gpu.ARCH)])
@pytest.mark.parametrize(("d_out_size", "v_size", "qk_size"), [(2**-10, 2**-10, 2**12), (2**10, 2**12, 2**-12)])
def test_f16_keeps_a_ds_that_lies_outside_its_range(arch, d_out_size, v_size, qk_size):
    """Q and K have their size in different columns, so the scores stay small and dQ and dK fit f16."""
    d_out, q, k, v = random(0, *[(1, 1, 160, 32)] * 4, dtype=np.float32)
    d_out, v = (np.copysign(1 + abs(array), array) * size for array, size in ((d_out, d_out_size), (v, v_size)))
    d_out[:, :, :100] /= 16  # Later rows outgrow the first ones' factor.
    q[..., :16], k[..., 16:] = 0, 0
    q, k = (np.sign(array) * (1 + abs(array)) * qk_size for array in (q, k))
    d_out, q, k, v = (array.astype(np.float16) for array in (d_out, q, k, v))
    results, wanted = exact(d_out, q, k, v)
    found = rockgen.attention_backward(d_out, q, k, v, *results, arch=arch, perf_config="warpgroups=0")
    assert all(relative_error(*pair, axis=-1) < 2e-3 for pair in zip(found, wanted, strict=True))
