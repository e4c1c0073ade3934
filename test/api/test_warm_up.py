"""After rockgen.precompile, no call of the model waits for the compiler."""

from random import Random
from unittest import mock

import numpy as np
import pytest

import rockgen
from rockgen import calls, driver
from rockgen.driver import pipeline


def empty(*shape, dtype=np.float16):
    return np.empty(shape, dtype)


def paged_step(batch, rows, keys, tokens=None):
    tokens, (k_cache, v_cache) = tokens or batch * rows, empty(2, 8, 8, 16, 128)
    rockgen.append_kv(k_cache, v_cache, empty(tokens, 8, 128), empty(tokens, 8, 128), empty(tokens, dtype=np.int64))
    starts, lasts, table = (empty(*shape, dtype=np.int32) for shape in ([batch + 1], [batch], [batch, -(-keys // 16)]))
    options = {"cu_seqlens_q": starts, "last_valid_kv_index": lasts, "block_table": table, "causal": "bottom_right"}
    rockgen.attention(empty(tokens, 32, 128), k_cache, v_cache, **options)


def dense_step(batch, rows, keys, tokens=None):
    k, v = empty(2, batch, 1, keys, 16)
    rockgen.attention(
        empty(batch, 2, rows, 16), k, v, bias=empty(batch, 1, 1, keys), prefix_offset=empty(batch, dtype=np.int32)
    )


@pytest.mark.parametrize("step", [paged_step, dense_step])
def test_no_size_asks_for_another_program(step):
    with mock.patch.object(calls, "kept_program", side_effect=lambda spec, _: spec):
        found = rockgen.precompile(
            step, max_batch=40, max_rows=600, max_keys=3001, max_tokens=999, jobs=1, progress=False
        )
    dice = Random(0)
    with calls.recording(None) as requests:
        for _ in range(300):
            batch, keys = (round(most ** dice.random()) for most in (40, 3001))
            tokens = min(round(batch * (999 / batch) ** dice.random()), batch * 600)
            step(batch, tokens // batch, keys, tokens)
    assert len(requests) > 5 and {request.spec for request in requests} <= set(found)


@pytest.mark.parametrize("most_rows", [1500, 2000, 3000])
def test_each_class_of_a_long_prefill_is_found(most_rows):
    """At 2,000 rows it is thin again, after some lengths at which it is not."""

    def step(batch, rows, keys):
        rockgen.attention(empty(batch, 16, rows, 16), *empty(2, batch, 16, keys, 16), softcap=30)

    with mock.patch.object(calls, "kept_program", side_effect=lambda spec, _: spec):
        found = rockgen.precompile(step, max_batch=1, max_rows=most_rows, max_keys=500, jobs=1, progress=False)
    with calls.recording(None) as requests:
        for rows in range(300, most_rows, 90):
            step(1, rows, 500)
    assert len(requests) > 1 and {request.spec for request in requests} <= set(found)


@pytest.mark.parametrize(
    ("heads", "limits", "sizes"),
    [((140, 20), (1, 300, 200, None), (1, 192, 200)), ((2, 2), (8, 1500, 256, 8192), (7, 1153, 7))],
    ids=["thin only before a short class", "not thin only in one batch size"],
)
def test_a_narrow_class_of_a_long_prefill_is_found(heads, limits, sizes):
    def step(batch, rows, keys):
        k, v = empty(2, batch, heads[1], keys, 16)
        rockgen.attention(empty(batch, heads[0], rows, 16), k, v, bias=empty(1, 1, 1, keys))

    limits = dict(zip(("max_batch", "max_rows", "max_keys", "max_tokens"), limits, strict=True))
    with mock.patch.object(calls, "kept_program", side_effect=lambda spec, _: spec):
        found = rockgen.precompile(step, **limits, jobs=1, progress=False)
    with calls.recording(None) as requests:
        step(*sizes)
    assert next(iter(requests)).spec in found


def test_workers_compile_and_later_calls_do_not(empty_cache, capsys):
    def step(batch, rows, keys):
        k = np.ones((batch, 1, keys, 16), np.float16)
        return rockgen.attention(np.ones((batch, 1, rows, 16), np.float16), k, 3 * k, scale=0.3125)

    with mock.patch.object(pipeline, "compile_plan", side_effect=AssertionError):
        programs = rockgen.precompile(step, max_batch=3, max_rows=4, max_keys=100, jobs=2)
        with mock.patch.object(driver, "cached_plan", side_effect=AssertionError):
            assert all((step(*sizes) == 3).all() for sizes in ((1, 1, 1), (3, 3, 77), (2, 1, 100)))
    assert [program.arch for program in programs] == ["gfx942"] * 2
    assert capsys.readouterr().err.splitlines() == [f"rockgen: {done} of 2 programs are ready" for done in range(3)]


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda *_: None, {}, "made no call"),
        (None, {}, "step must be a function"),
        (dense_step, {"max_keys": 0}, "max_keys must be an integer of at least 1"),
        (dense_step, {"arch": "gfx1"}, "gfx1"),
    ],
)
def test_refusals(step, options, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.precompile(step, **{"max_batch": 1, "max_rows": 1, "max_keys": 1} | options)
    assert not calls.is_recording()
