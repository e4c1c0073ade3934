"""Tests the comparison itself, on a model of a kernel that rounds as badly as a right one may, and on faults in it."""

from dataclasses import replace

import numpy as np
import pytest

from rockgen import RockgenError
from rockgen.frontends.flags import parse_problem
from rockgen.verify.compare import Expected, Thresholds, compare
from rockgen.verify.data import DataOptions, logical, problem_inputs
from rockgen.verify.floats import numpy_type, smallest_normal
from rockgen.verify.problems import check_problem, check_results, reference_of

DIMS = "-head_dim_qk 16 -head_dim_v 8"


def toward_zero(values, dtype):
    dropped = {"f16": 13, "bf16": 16, "f32": 0}[dtype]
    return (values.view(np.uint32) >> dropped << dropped).view(np.float32)


def model(problem, inputs, last=0, first=0, diagonal=0, band=0, padding=0, ignores_nan=True, lift=2048):
    """The first four faults move one border by that many keys. `padding` lets keys of zeros into the softmax.

    Like gfx90a, it flushes denormal weights, which are `lift` times larger until then.
    """
    arrays = {buffer.name: array.astype(np.float32) for buffer, array in zip(problem.arguments, inputs, strict=True)}
    views = {name: np.nan_to_num(view) if ignores_nan else view for name, view in logical(problem, arrays).items()}
    k, v = (np.pad(views[name], [(0, 0), (0, 0), (0, padding), (0, 0)]) for name in "kv")
    scores = views["q"] @ k.swapaxes(2, 3)
    if problem.dtype == "i8":
        scores = (scores - arrays["quant_bias"]) * arrays["quant_scale"]
    scores = scores * np.float32(problem.scale or 1) * views.get("scale", 1) + views.get("bias", 0)
    j, i = np.arange(k.shape[2]), np.arange(problem.seq_len_q)[:, None]
    p, offset = (np.reshape(arrays.get(name, 0), (-1, 1, 1, 1)) for name in ("last_valid_kv_index", "prefix_offset"))
    kept = np.ones(scores.shape, bool)
    if problem.last_valid_kv_index:
        kept &= j <= p + last
    if problem.sliding_window_look_back:
        kept &= j >= p - problem.sliding_window_look_back - first
    if problem.causal:
        kept &= j <= i + offset + diagonal
    if problem.causal_look_back is not None:
        kept &= j >= i + offset - problem.causal_look_back - band
    owner = j * problem.splits // len(j) == np.arange(problem.splits)[:, None, None]
    scores = np.where(kept[:, :, None] & owner, scores[:, :, None], -np.inf)
    largest = np.maximum(scores.max(axis=4, keepdims=True), -1e30)
    weights = toward_zero(np.exp(scores - largest), problem.float_type)
    weights[weights * lift < smallest_normal(problem.float_type)] = 0
    total = weights.sum(axis=4, keepdims=True)
    with np.errstate(divide="ignore"):
        results = [weights @ v[:, :, None] / np.where(total == 0, 1, total), np.log(total) + largest]
    pairs = zip(results, problem.results, strict=False)
    return [result.astype(numpy_type(buffer.dtype)).reshape(buffer.shape) for result, buffer in pairs]


def check(flags, data=None, thresholds=None, **faults):
    problem = parse_problem(f"{DIMS} {flags}")
    return check_problem(problem, lambda inputs: model(problem, inputs, **faults), data, thresholds)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8"])
@pytest.mark.parametrize(
    "flags",
    [
        "-seq_len_q 1 -seq_len_k 1 -head_dim_v 1",
        "-seq_len_q 1 -seq_len_k 70000 -return_lse",
        "-seq_len_q 300 -seq_len_k 300 -causal -with-attn-scale -with-attn-bias -transBias -transQ -transV -return_lse",
        "-seq_len_q 9 -seq_len_k 384 -head_dim_qk 576 -scale -0.04 -num_heads_q 2",
        "-seq_len_q 40 -seq_len_k 383 -g 3 -last_valid_kv_index 17,0,382 -return_lse -split_kv 8",
        "-seq_len_q 4 -seq_len_k 64 -causal -last_valid_kv_index 2 -sliding_window_look_back 1 -return_lse",
    ],
)
@pytest.mark.parametrize(
    "data", [DataOptions(), DataOptions(rand_type="int"), DataOptions(rand="fixed"), DataOptions(rand_min=0)], ids=str
)
def test_a_right_kernel_passes(dtype, flags, data):
    outcome = check(f"-t {dtype} {flags}", data)
    assert outcome.passed, outcome.reasons


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8"])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("border", ["last", "first", "diagonal", "band"])
@pytest.mark.parametrize("extra", ["", "-head_dim_v 1", "-return_lse -split_kv 8"])
def test_one_wrong_key_among_thousands_fails(dtype, border, step, extra):
    cache = "-last_valid_kv_index 19000 -sliding_window_look_back 18000"
    masks = cache if border in ("last", "first") else "-prefix_offset 19000 -causal_look_back 18000"
    flags = f"-t {dtype} -seq_len_q 1 -seq_len_k 20000 {masks} {extra}"
    assert not check(flags, **{border: step}).passed


@pytest.mark.parametrize(("lift", "passes"), [(1, False), (64, False), (2048, True)])
def test_flushed_f16_weights_fail(lift, passes):
    """Each key but the first weighs 5e-7 of it."""
    problem = parse_problem(f"{DIMS} -transK -seq_len_q 1 -seq_len_k 4096")
    q, k, v = inputs = [np.zeros(buffer.shape, np.float16) for buffer in problem.arguments]
    q[..., 0], k[0, 0, 0], v[0, 1:] = 1, 14.5, 1
    assert check_results(problem, inputs, model(problem, inputs, lift=lift)).passed == passes


def test_a_result_below_the_least_normal_f16_is_checked():
    problem = parse_problem(f"{DIMS} -transK -seq_len_q 1 -seq_len_k 8")
    inputs = [np.zeros(buffer.shape, np.float16) for buffer in problem.arguments]
    inputs[2][0, 0] = 2**-12
    (right,) = model(problem, inputs)
    assert check_results(problem, inputs, [right]).passed and not check_results(problem, inputs, [0 * right]).passed


def test_a_window_moved_by_one_key_fails():
    assert not check("-t bf16 -seq_len_q 1 -seq_len_k 9000 -prefix_offset 8500 -causal_look_back 7999", diagonal=1,
                     band=-1).passed  # fmt: skip


@pytest.mark.parametrize("extra", ["", "-scale -3", "-t i8"])
def test_padding_in_the_softmax_fails(extra):
    assert not check(f"-t bf16 -seq_len_q 1 -seq_len_k 20001 {extra}", padding=1).passed


def test_multiplying_hidden_values_by_zero_fails():
    outcome = check("-seq_len_q 1 -seq_len_k 8 -last_valid_kv_index 6", ignores_nan=False)
    assert "NaN or never written" in outcome.reasons[0]


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_a_product_that_drops_one_column_fails(scale):
    problem = parse_problem(f"-t bf16 -seq_len_q 1 -seq_len_k 1000 -head_dim_qk 128 -head_dim_v 64 -scale {scale}")
    keep = np.arange(128) != 77
    assert not check_problem(problem, lambda inputs: model(problem, [inputs[0] * keep, *inputs[1:]])).passed


@pytest.mark.parametrize(
    ("result", "value", "reason"),
    [
        (0, np.nan, "is NaN or was never written"),
        (1, np.nan, "is NaN or was never written"),
        (0, 1, "has LSE = -inf but O is not 0"),
        (1, -65504, "has a finite LSE below every score"),
    ],
)
def test_a_wrong_idle_split_fails(result, value, reason):
    problem = parse_problem(f"{DIMS} -seq_len_q 1 -seq_len_k 64 -last_valid_kv_index 3 -return_lse -split_kv 4")

    def run(inputs):
        results = model(problem, inputs)
        results[result][2] = value
        return results

    outcome = check_problem(problem, run)
    assert list(map(str, outcome.verdicts)) == ["[0 0 0]"]
    assert outcome.reasons == [f"split 2 of batch entry 0, head 0, row 0 {reason}"]


@pytest.mark.parametrize(("name", "printed"), [("rms", "[0 1 1]"), ("absolute", "[1 0 1]"), ("relative", "[1 1 0]")])
def test_each_threshold_rules_its_own_check(name, printed):
    (verdict,) = check("-seq_len_q 8 -seq_len_k 64", thresholds=Thresholds(**{name: 1e-9})).verdicts
    assert str(verdict) == printed


@pytest.mark.parametrize(
    ("found", "wanted", "passes"),
    [
        ([-np.inf, 1], [-np.inf, 1], True),
        ([-np.inf, 2], [-np.inf, 1], False),
        ([-1e30, 1], [-np.inf, 1], False),
        ([np.inf, 1], [-np.inf, 1], False),
        ([np.nan, 1], [0, 1], False),
        ([np.nan, 1], [np.nan, 1], False),
    ],
)
def test_nan_and_infinity_hide_nothing(found, wanted, passes):
    expected = Expected(np.array(wanted, float), "f32", magnitude=1.0, allowance=0.01)
    assert compare("x", np.array(found), expected).passed == passes


@pytest.mark.parametrize(("last", "mean"), [(64, 16), (2**31 - 1, 16), (-1, 0), (-(2**31), 0), (4, 2)])
def test_reference_takes_any_run_time_p(last, mean):
    problem = parse_problem("-seq_len_q 1 -seq_len_k 33 -head_dim_qk 1 -head_dim_v 1 -last_valid_kv_index 0")
    inputs = [np.zeros((1, 1, 1)), np.ones((1, 1, 33)), np.arange(33.0).reshape(1, 33, 1), np.int32([last])]
    assert reference_of(problem, inputs).output.item() == pytest.approx(mean)


def test_data_follows_the_rand_flags():
    problem = parse_problem(f"{DIMS} -seq_len_q 8 -seq_len_k 64")

    def keys(**options):
        return problem_inputs(problem, DataOptions(**options))[1]

    assert np.array_equal(keys(rand=3), keys(rand=3))
    assert not np.array_equal(keys(rand=3), keys(rand=4))
    assert set(keys(rand="none").flat) == {1}
    assert set(keys(rand="fixed").flat) == {0.5, -1, 0.75}
    assert set(keys(rand_type="int", rand_min_int=2, rand_max_int=5).flat) == {2, 3, 4}
    assert 2 <= keys(rand_min=2, rand_max=3).min() < keys(rand_min=2, rand_max=3).max() <= 3
    with pytest.raises(RockgenError, match=r"rand_min \(2\) must not exceed rand_max \(1\)"):
        keys(rand_min=2)
    with pytest.raises(RockgenError, match="does not fit in int8"):
        problem_inputs(replace(problem, dtype="i8"), DataOptions(rand_max_int=200))
