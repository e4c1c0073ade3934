"""rockgen.attention beside a float64 reference that takes the same arguments and shares no code with it."""

import ml_dtypes
import numpy as np

import rockgen
from rockgen import calls
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array
from rockgen.verify.reference import Reference, attend

BF16, OCP, FNUZ = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
E5M2 = ml_dtypes.float8_e5m2
_UNIT_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-20}


def random(seed, *shapes, dtype=np.float16):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def qkv(batch, heads, kv_heads, rows, keys, depth=32, value_depth=None, dtype=np.float16):
    shapes = (batch, heads, rows, depth), (batch, kv_heads, keys, depth), (batch, kv_heads, keys, value_depth or depth)
    return random(rows + keys, *shapes, dtype=dtype)


def ramp(rows, keys, batch=1, heads=1, depth=32):
    """O is the mean of the kept keys' indices, and LSE the log of their count."""
    _, k, v = qkv(batch, heads, heads, rows, keys, depth)
    v[...] = np.arange(keys)[:, None]
    return np.zeros((batch, heads, rows, depth), np.float16), k, v


def ints(*values):
    return np.array(values, np.int32)


def paged(arrays, page, seed=0, spare=3):
    """Pools that hold each [B,H,Sk,...] array in shuffled pages, with NaN in the spare ones, and their table."""
    batch, heads, keys = arrays[0].shape[:3]
    pages = keys // page
    table = np.random.default_rng(seed).permutation(batch * pages + spare)[spare:].reshape(batch, pages)
    pools = []
    for array in arrays:
        pools.append(np.full((batch * pages + spare, heads, page, *array.shape[3:]), np.nan, array.dtype))
        pools[-1][table] = array.reshape(batch, heads, pages, page, *array.shape[3:]).swapaxes(1, 2)
    return *pools, table.astype(np.int32)


def call_of(q, k, v, describe=attention_call, **options):
    return describe({"q": q, "k": k, "v": v, **options}, read_array)


def attend_call(q, k, v, **options):
    """The reference's result, with Q's leading axes."""
    call = call_of(q, k, v, **options)
    result = attend(call.spec.at(call.scalars), {array.name: array.source for array in call.inputs})
    return Reference(*(array[0].swapaxes(0, 1) for array in vars(result).values())) if q.ndim == 3 else result


def emulate(q, k, v, arch, **options):
    """O, and the emulator's counters."""
    request = call_of(q, k, v, **options)
    results = calls.host_results(request)
    inputs, outputs = calls.host_views(request, results)
    _, counters = calls.compile_call(request, arch).emulate(*inputs, out=outputs, **request.scalars)
    return results[0], counters


def check(q, k, v, arch, *, perf_config=None, may_be_nan=False, **options):
    """Asserts that the call gives the reference's O and LSE, within what its roundings explain. Returns both."""
    options.setdefault("return_lse", True)
    results = rockgen.attention(q, k, v, arch=arch, perf_config=perf_config, **options)
    output, lse = results if options["return_lse"] else (results, None)
    wanted, wanted_lse, magnitude = reference(q, k, v, **options)
    assert output.dtype == q.dtype and output.shape == wanted.shape
    # The weights are rounded once, and so is the result.
    bound = 4 * _UNIT_ROUNDOFF[q.dtype.name] * magnitude + 2.0**-24 * (q.dtype == np.float16)
    is_nan = np.isnan(wanted) & may_be_nan
    assert np.isnan(output[is_nan]).all()
    excess = np.where(is_nan, 0, np.abs(output.astype(np.float64) - wanted) - bound)
    assert (excess <= 0).all(), f"O is off by {excess.max()} too much, first at {np.argwhere(~(excess <= 0))[0]}"
    if lse is not None:
        assert lse.dtype == np.float32
        np.testing.assert_allclose(lse, wanted_lse, rtol=2e-5, atol=2e-5, equal_nan=may_be_nan)
    return output, lse


def reference(q, k, v, **options):
    """O, LSE, and O for |V|."""
    result = attend_call(q, k, v, **options)
    return [result.output, result.lse, result.magnitude]
