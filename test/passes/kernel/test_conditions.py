"""A mask that is computed from the indices and small tables, or read from a tensor, skips the tiles that it hides."""

import math

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.core.dtypes import F16, F32, I1, I32, I64, KERNEL_TYPES
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, KEY_INDEX, ROW_INDEX, load, lookup, product
from rockgen.core.spec import Score
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array
from support import gpu

HEAD_DIM = 32
ROW, KEY = ROW_INDEX.to(I64), KEY_INDEX.to(I64)


def both(left, right):
    return left.apply("arith.andi", right)


def either(left, right):
    return left.apply("arith.ori", right)


def near(left, right, reach):
    return (left - right).apply("math.absi").compare("sle", reach)


def documents(random, batch, keys):
    """Ids that do not fit 32 bits, and are in no order."""
    ids = random.permutation(8)[np.sort(random.integers(0, 4, (batch, keys)))] << 40
    same = lookup(0, I64, BATCH_INDEX, ROW).compare("eq", lookup(0, I64, BATCH_INDEX, KEY))
    return same, [ids], lambda b, h, i, j: ids[b, i] == ids[b, j]


def prefix(random, batch, keys):
    lengths = random.integers(1, keys // 2, batch).astype(np.int32)
    kept = either(KEY_INDEX.compare("slt", lookup(0, I32, BATCH_INDEX)), ROW.compare("sge", KEY))
    return kept, [lengths], lambda b, h, i, j: (j < lengths[b]) | (i >= j)


def sink_and_window(random, batch, keys):
    window = both(ROW.compare("sle", KEY - 300), (KEY - ROW).compare("slt", HEAD_INDEX.to(I64) * 150 + 400))
    return (
        either(KEY.compare("slt", 4), window),
        [],
        lambda b, h, i, j: (j < 4) | (j - i >= 300) & (j - i < h * 150 + 400),
    )


def neighbourhood(random, batch, keys):
    y, x = (near(ROW.apply(op, 24), KEY.apply(op, 24), 3) for op in ("arith.divsi", "arith.remsi"))
    return both(y, x), [], lambda b, h, i, j: (abs(i // 24 - j // 24) <= 3) & (abs(i % 24 - j % 24) <= 3)


def wrapping(random, batch, keys):
    """The product overflows, so the ends of its interval say nothing."""
    kept = ((KEY_INDEX - ROW_INDEX) * 2**23).compare("sgt", 2**30)
    return kept, [], lambda b, h, i, j: (j - i).astype(np.int32) * np.int32(2**23) > 2**30


def stored(random, batch, keys):
    """One score decides a tile that is otherwise hidden, or otherwise whole."""
    mask = np.zeros((300, keys), bool)
    mask[:, 256:768] = True
    mask[random.integers(0, 300, 6), random.integers(0, keys, 6)] ^= True
    return load(0, I1), [mask], lambda b, h, i, j: mask[i, j]


def operands(random, batch=2, heads=2, kv_heads=1, rows=300, keys=1100):
    shapes = [(batch, heads, rows, HEAD_DIM), *[(batch, kv_heads, keys, HEAD_DIM)] * 2]
    q, k, v = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    return q * 2, k, v


def written_out(q, k, v, keeps, fill=-np.inf):
    scores = q.astype(float) @ k.swapaxes(2, 3).astype(float) / HEAD_DIM**0.5
    scores = np.where(keeps(*np.indices(scores.shape, sparse=True)), scores, fill)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True).clip(min=-1e30))
    return weights / weights.sum(axis=3, keepdims=True).clip(min=1e-30) @ v.astype(float)


def run(arch, q, k, v, score=None, tables=(), **options):
    """Returns the output and the names of the kernels."""
    keywords = {"q": q, "k": k, "v": v, **options, **{f"table{at}": table for at, table in enumerate(tables)}}

    def described():
        inputs = (read_array(f"table{at}", keywords[f"table{at}"], KERNEL_TYPES) for at in range(len(tables)))
        return attention_call(keywords, read_array, score and Score(score, tuple(inputs)))

    program = calls.compile_call(described(), arch)
    if arch == gpu.ARCH:
        torch = gpu.cuda_torch()
        keywords |= {name: torch.from_numpy(x).cuda() for name, x in keywords.items() if isinstance(x, np.ndarray)}
    (output,), _ = calls.run(described(), keywords["q"], {"arch": arch})
    return np.asarray(output.cpu() if arch == gpu.ARCH else output), [kernel.name for kernel in program.kernels]


@pytest.mark.parametrize("mask", [documents, prefix, sink_and_window, neighbourhood, wrapping, stored])
def test_a_computed_mask_keeps_just_its_keys(arch, mask):
    random = np.random.default_rng(0)
    q, k, v = operands(random)
    condition, tables, keeps = mask(random, 2, 1100)
    output, kernels = run(arch, q, k, v, product().where(condition, -math.inf), tables)
    assert "rock_attention_tiles" in kernels
    np.testing.assert_allclose(output, written_out(q, k, v, keeps), atol=4e-3)


@pytest.mark.parametrize("keys", [200, 1100])
def test_key_ranges_take_any_values_and_combine_with_bounds(chip, keys):
    random = np.random.default_rng(1)
    q, k, v = operands(random, keys=keys)
    ranges = np.arange(300)[:, None] * 2 + np.sort(random.integers(-100, 300, (2, 300, 2)))
    ranges[0, 3], ranges[0, 4], ranges[1, 5] = (-(2**62), 2**62), (2**32, 2**32 + 9), (9, 8)
    last = np.array([keys - 1, keys - 70], np.int32)
    output, _ = run(chip, q, k, v, key_ranges=ranges, last_valid_kv_index=last)

    def keeps(b, h, i, j):
        return (ranges[b, i, 0] <= j) & (j <= ranges[b, i, 1]) & (j <= last[b])

    np.testing.assert_allclose(output, written_out(q, k, v, keeps), atol=4e-3)


@pytest.mark.parametrize("heads", [1, 8])
def test_rows_share_a_bias_along_a_diagonal(chip, heads):
    """With packed heads a lane's rows are fewer positions apart. Its last rows do not exist."""
    random = np.random.default_rng(6)
    q, k, v = operands(random, batch=1, heads=heads, rows=205 // heads, keys=150)
    table = random.standard_normal((heads, 300)).astype(np.float32)
    bias = lookup(0, F32, HEAD_INDEX, (KEY * -1 + ROW).to(I32), wraps=True) + lookup(
        0, F32, HEAD_INDEX, (ROW + KEY).apply("arith.divsi", 2)
    )
    output, _ = run(chip, q, k, v, product() + bias, [table])
    h, i, j = np.indices((heads, q.shape[2], 150))
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / HEAD_DIM**0.5 + table[h, i - j] + table[h, (i + j) // 2])
    np.testing.assert_allclose(output, weights / weights.sum(3, keepdims=True) @ v, atol=4e-3)


def test_only_a_small_multiple_of_tanh_takes_the_coarse_instruction():
    q, k, v = operands(np.random.default_rng(7), rows=1, keys=64)
    for cap, dtype, is_coarse in ((50.0, np.float16, True), (500.0, np.float16, False), (50.0, np.float32, False)):
        program = rockgen.compile_attention(*(x.astype(dtype) for x in (q, k, v)), softcap=cap, arch=gpu.ARCH)
        assert any("tanh.approx" in kernel.assembly for kernel in program.kernels) == is_coarse


def test_hidden_tiles_are_never_read(arch):
    """A weight of zero would not stop their NaN."""
    q, k, v = operands(np.random.default_rng(2), batch=1)
    mask = np.broadcast_to(np.arange(1100) // 100 == 4, (300, 1100)).copy()
    wanted = written_out(q, k, v, lambda b, h, i, j: mask[i, j])
    v[:, :, :256] = v[:, :, 640:] = np.nan
    np.testing.assert_allclose(run(arch, q, k, v, bias=mask)[0], wanted, atol=4e-3)


def test_splits_share_a_list_over_packed_sequences(arch):
    random = np.random.default_rng(3)
    q, k, v = operands(random, batch=1, rows=500, keys=500)
    starts, ranges = np.array([0, 70, 70, 500], np.int32), np.arange(500, dtype=np.int32)[:, None] + np.int32([-200, 9])
    output, _ = run(arch, q, k, v, cu_seqlens=starts, causal=True, key_ranges=ranges, split_kv=2)
    wanted = written_out(q, k, v, lambda b, h, i, j: ((i < 70) == (j < 70)) & (j <= i) & (j >= i - 200))
    np.testing.assert_allclose(output, wanted, atol=4e-3)


def test_a_finite_fill_counts_in_a_row_that_keeps_no_key(arch):
    q, k, v = operands(np.random.default_rng(4), batch=1)
    score = product().where(near(ROW, KEY + 40, 20), -1e9)
    output, kernels = run(arch, q, k, v, score, last_valid_kv_index=1049)
    assert {"rock_attention_tiles", "rock_attention_hidden"} <= set(kernels)
    wanted = written_out(q, k[:, :, :1050], v[:, :, :1050], lambda b, h, i, j: abs(i - j - 40) <= 20, -1e9)
    np.testing.assert_allclose(output, wanted, atol=4e-3)


def test_a_decode_gets_no_launch_more():
    q, k, v = operands(np.random.default_rng(5), rows=1)
    program = rockgen.compile_attention(q, k, v, bias=np.ones(1100, bool), arch="gfx942")
    assert not any("tiles" in kernel.name for kernel in program.kernels)


def test_key_ranges_of_another_shape_are_refused():
    q, k, v = operands(np.random.default_rng(5), rows=4, keys=8)
    for shape, message in (((2, 4, 1), "must have shape"), ((2, 3, 2), "does not broadcast")):
        with pytest.raises(rockgen.RockgenError, match=f"key_ranges.*{message}"):
            rockgen.attention(q, k, v, key_ranges=np.zeros(shape, np.int32))


@pytest.mark.parametrize("arch", ["gfx942"])
def test_lanes_may_share_the_tables_that_follow_the_key(arch, monkeypatch, tmp_path):
    """Hopper's way to read them, here on any target. Each width of an element crosses the lanes in its own way."""
    from rockgen.passes.kernel.attention import tile_expression

    monkeypatch.setenv("ROCKGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tile_expression, "shares_lookups", lambda plan: True)
    moved, from_lane = set(), tile_expression._from_lane
    monkeypatch.setattr(tile_expression, "_from_lane", lambda *args: moved.add(args[1].dtype) or from_lane(*args))
    random = np.random.default_rng(0)
    q, k, v = operands(random, batch=1, heads=1, rows=150, keys=1030)
    ids = random.integers(-1, 1, 1030) << 40 | random.integers(0, 2, 1030) << 31
    flags, levels = random.random(1030) < 0.1, random.standard_normal(1030).astype(np.float16)
    same = lookup(0, I64, ROW).compare("eq", lookup(0, I64, KEY))
    kept = both(either(same, lookup(1, I1, KEY)), lookup(2, F16, KEY).to(F32).compare("ogt", -1))
    output, _ = run(arch, q, k, v, product().where(kept, -math.inf), [ids, flags, levels])
    assert moved == {I64, I1, F16}
    wanted = written_out(q, k, v, lambda b, h, i, j: ((ids[i] == ids[j]) | flags[j]) & (levels[j] > -1))
    np.testing.assert_allclose(output, wanted, atol=4e-3)
