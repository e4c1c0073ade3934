"""Tests the check of gradients itself, on a model of a kernel that rounds as a right one may, and on faults in it."""

import numpy as np
import pytest

from rockgen.frontends.flags import parse_problem
from rockgen.verify.data import DataOptions, logical
from rockgen.verify.floats import numpy_type, smallest_normal
from rockgen.verify.problems import check_problem

DIMS = "-backward -head_dim_qk 16 -head_dim_v 8"


def rounded(values, dtype, toward_zero):
    if toward_zero and dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32)
    return values.astype(numpy_type(dtype)).astype(np.float32)


def model(problem, inputs, fault="", toward_zero=False):
    """For one sequence and one KV head. A fault that starts with a gradient's name is in that one alone."""
    named = logical(problem, dict(zip((array.name for array in problem.call.inputs), inputs, strict=True)))
    arrays = {name: array.astype(np.float32) for name, array in named.items()}
    q, k, v, d_out = (arrays[name] for name in ("q", "k", "v", "d_out"))
    q, k, d_out = (
        array if fault == f"NaN in {name}" else np.nan_to_num(array)
        for name, array in (("q", q), ("k", k), ("d_out", d_out))
    )
    scale, cap, lse = np.float32(problem.scale or 1), problem.softcap, arrays["lse"][..., None]
    scores = q @ k.mT * scale
    slope = 1 - np.tanh(scores / cap) ** 2 if cap and fault != "no slope" else 1
    scores = (np.tanh(scores / cap) * cap if cap else scores) + arrays.get("bias", 0)
    row, key = np.arange(problem.seq_len_q)[:, None], np.arange(problem.seq_len_k)
    distance = row + (problem.prefix_offset or [0])[0] - key
    kept = (distance >= 0) & (distance <= (problem.causal_look_back or np.inf)) | (not problem.causal)
    delta = (np.nan_to_num(d_out) * arrays["out"]).sum(-1, keepdims=True) * (fault != "no delta")
    if problem.d_lse and fault != "no d_lse":
        delta = delta - arrays["d_lse"][..., None]

    def terms(name):
        own = kept
        if fault == f"{name} lacks a score":
            own = kept & ((row != row[-1]) | (key != key[-1]))
        elif fault == f"{name} lacks the last term":
            own = kept & (key != key[-1] if name == "dq" else row != row[-1])
        elif fault == f"{name} lacks a tile":
            own = kept & ((row // 16 != row[-1] // 16) | (key // 16 != key[-1] // 16 - 1))
        elif fault == f"{name} has a wider window":
            own = (distance >= 0) & (distance <= problem.causal_look_back + 1)
        with np.errstate(all="ignore"):
            weights = np.where(own, np.exp(scores - lse), 0)
            return weights, np.where(own, weights * (d_out @ v.mT - delta), 0)

    def operand(values):
        values = rounded(values, problem.dtype, toward_zero)
        return np.where((np.abs(values) < smallest_normal(problem.dtype)) & (fault == "flushes"), 0, values)

    heads = slice(-1 if fault == "lacks a head" else None)
    results = [
        operand(terms("dq")[1] * slope) @ k * scale,
        (operand(terms("dk")[1] * slope).mT @ q)[:, heads].sum(1, keepdims=True) * scale,
        (operand(terms("dv")[0]).mT @ d_out).sum(1, keepdims=True),
    ]
    if fault == "hidden keys get a little":
        results[2] += np.float32(1e-6) * ~kept.any(0)[:, None]
    results = [rounded(result, problem.dtype, toward_zero).astype(numpy_type(problem.dtype)) for result in results]
    further = {"bias": lambda: terms("bias")[1].sum(1, keepdims=True)}
    further["sinks"] = lambda: -(np.exp(arrays["sinks"][:, None, None] - lse) * delta)[:, :, heads].sum((0, 2, 3))
    return results + [further[name]() for name in problem.gradients_of or ()]


def check(flags, data=None, **faults):
    problem = parse_problem(f"{DIMS} {flags}")
    return check_problem(problem, lambda inputs: model(problem, inputs, **faults), data)


def failures(outcome):
    return [name for name, verdict in zip(outcome.results, outcome.verdicts, strict=True) if not verdict.passed]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    "flags",
    [
        "-seq_len_q 1 -seq_len_k 1 -head_dim_v 1",
        "-seq_len_q 2 -seq_len_k 5000 -head_dim_qk 1 -head_dim_v 1",
        "-seq_len_q 500 -seq_len_k 3 -d_lse -head_dim_qk 64 -scale -0.04",
        "-seq_len_q 90 -seq_len_k 120 -num_heads_q 2 -prefix_offset -9 -causal_look_back 40 -softcap 1.5 -sinks -d_lse"
        " -bias_broadcast head -gradients_of sinks,bias",
    ],
)
@pytest.mark.parametrize(
    "data", [DataOptions(), DataOptions(rand_type="int"), DataOptions(rand="fixed"), DataOptions(rand_min=0)], ids=str
)
def test_a_right_kernel_passes(dtype, flags, data):
    outcome = check(f"-t {dtype} {flags}", data, toward_zero=data.rand_min is None)
    assert outcome.passed, outcome.reasons


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
@pytest.mark.parametrize("fault", ["lacks a tile", "has a wider window"])
def test_a_wrong_walk_fails_in_its_own_gradient(name, fault):
    flags = "-t bf16 -seq_len_q 20 -seq_len_k 2020 -prefix_offset 2000 -causal_look_back 1900 -num_heads_q 2"
    assert failures(check(flags, fault=f"{name} {fault}")) == [name]


@pytest.mark.parametrize(("name", "sizes"), [("dq", (16, 2000)), ("dk", (2000, 16)), ("dv", (2000, 16))])
def test_one_term_among_thousands_fails(name, sizes):
    flags = "-t bf16 -seq_len_q {} -seq_len_k {}".format(*sizes)
    assert failures(check(flags, fault=f"{name} lacks the last term")) == [name]


@pytest.mark.parametrize(
    ("fault", "flags", "failing"),
    [
        ("no delta", "", ["dq", "dk"]),
        ("no d_lse", "-d_lse", ["dq", "dk"]),
        ("no slope", "-softcap 50", ["dq", "dk"]),
        ("lacks a head", "-num_heads_q 8", ["dk"]),
        ("lacks a head", "-sinks -gradients_of sinks -num_heads_q 2", ["dk", "d_sinks"]),
        ("bias lacks a score", "-bias_broadcast head -gradients_of bias", ["d_bias"]),
        ("NaN in k", "-prefix_offset -9", ["dq"]),
        ("NaN in q", "-prefix_offset -9", ["dk"]),
        ("NaN in d_out", "-prefix_offset -9", ["dv"]),
        ("hidden keys get a little", "-prefix_offset -9", ["dv"]),
        ("flushes", "-t f16", ["dq", "dk", "dv"]),
    ],
)
def test_a_missing_term_and_a_leak_fail(fault, flags, failing):
    sizes = "-seq_len_q 2 -seq_len_k 4000" if fault == "flushes" else "-seq_len_q 100 -seq_len_k 100"
    outcome = check(f"-t bf16 {sizes} {flags}", fault=fault)
    assert failures(outcome) == failing
