"""rockgen.linear_attention."""

import ml_dtypes
import numpy as np
import pytest

import rockgen
from rockgen.calls import compile_call, host_results, host_views
from rockgen.frontends.keywords import linear_attention_call
from support.serving import attend_call, call_of

# Weights, the state and O are each rounded once, and V is within [-1, 1].
TOLERANCES = {np.float16: 3 * 2**-11, ml_dtypes.bfloat16: 3 * 2**-8, np.float32: 4e-6}


def arrays(dtype, batch, heads, kv_heads, rows, keys, depth, value_depth):
    generator = np.random.default_rng(0)
    q, k = (3 * generator.standard_normal((batch, *shape, depth)) for shape in ((heads, rows), (kv_heads, keys)))
    v = np.sin(generator.uniform(0, 9, (batch, kv_heads, 1, value_depth)) + np.arange(keys)[:, None] / 90)
    v = 0.7 * v + generator.uniform(-0.3, 0.3, v.shape)
    return [array.astype(dtype) for array in (q, k, v)]


def check(arch, q, k, v, **options):
    found = rockgen.linear_attention(q, k, v, arch=arch, **options)
    assert found.dtype == q.dtype
    expected = attend_call(q, k, v, describe=linear_attention_call, **options).output
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=TOLERANCES[q.dtype.type])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "depth", "value_depth"), [(np.float16, 64, 64), (ml_dtypes.bfloat16, 128, 40), (np.float32, 20, 7)]
)
def test_values(arch, causal, dtype, depth, value_depth):
    for length in (1, 64, 331):
        check(arch, *arrays(dtype, 2, 4, 2, length, length, depth, value_depth), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_strides_and_eps(arch, causal):
    q, k, v = (array.swapaxes(1, 2).copy().swapaxes(1, 2) for array in arrays(np.float16, 1, 3, 1, 150, 150, 32, 32))
    check(arch, q, k.swapaxes(2, 3).copy().swapaxes(2, 3), v, causal=causal, eps=900.0)


def test_a_causal_row_sees_exactly_its_prefix(arch):
    zeros = np.zeros((1, 1, 200, 64), np.float16)
    found = rockgen.linear_attention(
        zeros, zeros, zeros + np.arange(200, dtype=np.float16)[:, None], causal=True, arch=arch
    )
    np.testing.assert_allclose(found[0, 0], np.broadcast_to(np.arange(200)[:, None] / 2, (200, 64)), rtol=2**-9)


def test_sums_past_the_range_of_f16(arch):
    q, k, v = arrays(np.float16, 1, 1, 1, 5, 3000, 64, 64)
    check(arch, q + np.float16(100), k + np.float16(100), v)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "depth", "value_depth"), [(np.float16, 64, 64), (ml_dtypes.bfloat16, 128, 40), (np.float32, 20, 7)]
)
@pytest.mark.parametrize("is_infinite", [True, False])
def test_minus_infinity_is_a_feature_of_zero(arch, causal, dtype, depth, value_depth, is_infinite):
    q, k, v = arrays(dtype, 1, 4, 2, 270, 270, depth, value_depth)
    lowest = -np.inf if is_infinite else ml_dtypes.finfo(dtype).min
    k[0, 0, 120:] = k[0, 1, :, 3] = k[0, 1, 200, 5:] = q[0, 1, ::3, 2:9] = lowest
    k[0, 1, :140] = q[0, 3, 77] = -np.inf  # These leave some rows no weight at all.
    check(arch, q, k, v, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "depth", "value_depth"), [(np.float16, 64, 64), (ml_dtypes.bfloat16, 128, 40)])
def test_the_largest_keys(arch, causal, dtype, depth, value_depth):
    q, k, v = arrays(dtype, 1, 4, 2, 160, 160, depth, value_depth)
    k[0, 0, 100::50, ::7] = q[0, 2:, ::5, 3] = min(float(ml_dtypes.finfo(dtype).max), 1e30)
    check(arch, q, k, v, causal=causal)


@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_a_later_key_does_not_reach_a_causal_row(arch, poison):
    q, k, v = arrays(np.float16, 1, 4, 2, 270, 270, 64, 64)
    wanted = attend_call(q, k, v, describe=linear_attention_call, causal=True).output[:, :, :150]
    k[:, :, 150, 9] = poison
    found = rockgen.linear_attention(q, k, v, causal=True, arch=arch)
    np.testing.assert_allclose(found[:, :, :150], wanted, rtol=0, atol=TOLERANCES[np.float16])
    assert np.isnan(found[:, :, 150:]).all()


@pytest.mark.parametrize(("dtype", "depth", "value_depth"), [(np.float16, 64, 16), (np.float32, 20, 7)])
def test_a_value_that_is_not_finite_reaches_only_its_column_of_later_rows(arch, dtype, depth, value_depth):
    q, k, v = arrays(dtype, 1, 4, 2, 150, 150, depth, value_depth)
    k[0, 1, :, 0] = -np.inf
    wanted = attend_call(q, k, v, describe=linear_attention_call, causal=True).output
    for head, key, column, poison in (0, 70, 3, np.inf), (0, 149, 0, np.nan), (1, 5, 6, -np.inf), (1, 128, 1, np.nan):
        v[0, head, key, column], wanted[0, 2 * head : 2 * head + 2, key:, column] = poison, np.nan
    found = rockgen.linear_attention(q, k, v, causal=True, arch=arch)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCES[dtype])


def test_both_steps_use_the_pipeline_on_hopper():
    q, k, v = arrays(np.float16, 1, 1, 1, 256, 256, 128, 128)
    steps = compile_call(call_of(q, k, v, describe=linear_attention_call), "sm_90a").plan.launches
    assert [step.kernel.name.rsplit("_", 1)[1] for step in steps if step.tensor_maps] == ["state", "apply"]


@pytest.mark.parametrize(("rows", "causal"), [(1, False), (2**19, False), (2**19, True)])
def test_too_much_work_for_the_emulator_is_refused(rows, causal):
    k = np.broadcast_to(np.zeros(1024, np.float16), (1, 1, 2**19, 1024))
    with pytest.raises(rockgen.RockgenError, match="too large for the emulator"):
        rockgen.linear_attention(k[:, :, :rows], k, k[..., :256], causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_work_is_linear_in_the_length(causal):
    def flops(length):
        request = call_of(
            *arrays(np.float16, 1, 1, 1, length, length, 64, 64), describe=linear_attention_call, causal=causal
        )
        inputs, outputs = host_views(request, host_results(request))
        return compile_call(request, "gfx942").emulate(*inputs, out=outputs, **request.scalars)[1].matrix_flops

    assert 3.5 < flops(4096) / flops(1024) < 4.5


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((1, 2, 2, 3, 4, 8, 8), {"causal": True}, "a key per row"),
        ((1, 2, 2, 3, 0, 8, 8), {}, "at least one key"),
        ((1, 3, 2, 3, 3, 8, 8), {}, "not divisible"),
        ((1, 2, 2, 3, 3, 8, 8), {"eps": -1}, "must not be negative"),
    ],
)
def test_bad_input_is_named(sizes, options, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.linear_attention(*arrays(np.float16, *sizes), **options)


def test_an_empty_batch():
    assert rockgen.linear_attention(*arrays(np.float16, 0, 2, 2, 3, 3, 8, 16)).shape == (0, 2, 3, 16)
