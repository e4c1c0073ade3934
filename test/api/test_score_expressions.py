"""A dynamic kernel takes any score expression, and not only those that a keyword writes."""

import numpy as np
import pytest

from rockgen import calls
from rockgen.core.dtypes import F16, F32, I64
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, KEY_INDEX, ROW_INDEX, load, lookup, product
from rockgen.core.spec import Score
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array
from rockgen.verify.reference import attend

BATCH, HEADS, HEAD_DIM = 2, 2, 32


def expression():
    waved = product().apply("math.sin") * load(0, F16).to(F32) + (HEAD_INDEX * 2 - BATCH_INDEX).to(F32) * product()
    return waved.where((ROW_INDEX + KEY_INDEX).apply("arith.remsi", 3).compare("ne", 1), -np.inf)


def written_out(q, k, v, gains, last):
    products = q @ k.swapaxes(2, 3) / HEAD_DIM**0.5
    batch, head, row, key = np.indices(products.shape)
    scores = np.sin(products) * gains + (head * 2 - batch) * products
    weights = np.exp(scores) * ((row + key) % 3 != 1) * (key <= last)
    return weights / weights.sum(axis=3, keepdims=True) @ v


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_one_program_computes_it_at_any_size(chip):
    random, specs = np.random.default_rng(0), set()
    for rows, keys in ((70, 136), (90, 200)):
        shapes = [(BATCH, HEADS, length, HEAD_DIM) for length in (rows, keys, keys)] + [(BATCH, 1, rows, keys)]
        arrays = q, k, v, gains = [random.standard_normal(shape).astype(np.float16) for shape in shapes]

        keywords = {"q": q, "k": k, "v": v, "last_valid_kv_index": keys - 7, "arch": chip}
        call = attention_call(keywords, read_array, Score(expression(), (read_array("gains", gains, [F16]),)))
        specs.add(call.spec)
        (output,), _ = calls.run(call, q, keywords)
        wanted = written_out(*(array.astype(np.float64) for array in arrays), keys - 7)
        np.testing.assert_allclose(output, wanted, atol=4e-3)
    (spec,) = specs
    assert spec.is_dynamic


@pytest.mark.parametrize("wraps", [False, True])
def test_a_table_is_read_at_computed_indices_that_never_leave_it(wraps):
    random, specs = np.random.default_rng(0), set()
    distance = ROW_INDEX.to(I64) - KEY_INDEX.to(I64)
    score = product() + lookup(0, F16, HEAD_INDEX, distance, wraps=wraps).to(F32)
    for length, size in ((40, 9), (60, 30)):
        q, k, v = random.standard_normal((3, 1, HEADS, length, HEAD_DIM)).astype(np.float16)
        table, keywords = random.standard_normal((HEADS, size)).astype(np.float16), {"q": q, "k": k, "v": v}
        call = attention_call(keywords, read_array, Score(score, (read_array("table", table, [F16]),)))
        specs.add(call.spec)
        (output,), _ = calls.run(call, q, keywords)

        place = np.subtract(*np.indices((length, length)))
        place = np.where((place < -size) | (place >= size), -1, place) if wraps else place.clip(0, size - 1)
        weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / HEAD_DIM**0.5 + table[:, place])
        wanted = weights / weights.sum(axis=3, keepdims=True) @ v
        np.testing.assert_allclose(output, wanted, atol=4e-3)
        buffers = {name: array.source for name, array in call.arrays.items()}
        np.testing.assert_allclose(attend(call.spec.at(call.scalars), buffers).output, wanted, atol=1e-9)
    assert len(specs) == 1
