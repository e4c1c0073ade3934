"""A call that skips the checks must launch what the checks would have launched, or fail as they would have."""

import gc
import random
import sys
import weakref
from contextvars import copy_context
from functools import cache
from unittest import mock

import numpy as np
import pytest

import rockgen
from rockgen import api, calls
from rockgen.core.dtypes import BY_ARRAY_NAME
from rockgen.core.expr import load, product
from rockgen.core.extents import plain
from rockgen.core.spec import Score
from rockgen.driver import lookup
from rockgen.frontends.keywords import attention_call
from rockgen.runtime import launcher
from rockgen.runtime.device import DeviceError
from rockgen.runtime.plan import Buffer, Kernel, Launch, Plan, Scalar
from rockgen.runtime.readers import read_array
from rockgen.runtime.torch_calls import tensor_check
from support import small_kernels
from support.fake_torch import FakeTorch, RecordingDevice, Tensor

pytest.importorskip("torch_mlir")


class Calls:
    def __init__(self, torch):
        self.torch, self.described = torch, 0

    def outcome(self, function, arguments, options):
        self.torch.start()
        try:
            results = function(*arguments, **options)
        except rockgen.RockgenError as error:
            return str(error), self.torch.launches
        assert not self.torch.held
        results = results if isinstance(results, tuple) else [results]
        return [vars(result) for result in results], self.torch.launches, self.torch.allocations

    def __call__(self, *arguments, function=None, **options):
        """Makes the call with the cache and without it."""
        function = function or rockgen.attention
        with mock.patch.object(launcher, "bind", wraps=launcher.bind) as slow:
            found = self.outcome(function, arguments, options)
        self.described += slow.call_count
        replays = function.launcher.replays if isinstance(function, rockgen.Program) else function.families
        last = replays.last
        with mock.patch.dict(replays, clear=True):
            assert found == self.outcome(function, arguments, options)
        replays.last = last
        return found

    def warm(self, *arguments, **options):
        for _ in range(3):
            before, found = self.described, self(*arguments, **options)
        assert self.described == before and found[1], found
        return found


@pytest.fixture
def call(monkeypatch):
    torch = FakeTorch()
    rockgen.compile_attention(*np.zeros((3, 1, 1, 1, 16), np.float16))  # The compiler must not import the fake.
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(calls, "as_op", mock.Mock(side_effect=rockgen.RockgenError("as an op")))
    for module in ("rockgen.calls", "rockgen.runtime.launcher"):
        monkeypatch.setattr(
            f"{module}.get_device", lambda _, at: RecordingDevice(at, lambda x: torch.launches.append(x))
        )
    yield Calls(torch)
    calls.kept_program.cache_clear()
    for function in (rockgen.attention, rockgen.attention_backward, rockgen.linear_attention, api._append_kv):
        function.families.clear()


def decode(keys, batch=2):
    return Tensor(batch, 8, 1, 64), Tensor(batch, 2, keys, 64), Tensor(batch, 2, keys, 64)


def test_a_growing_cache_is_described_a_few_times(call):
    grids = set()
    for keys in [*range(100, 140), *range(141, 70000, 997)]:
        grids.add(call(*decode(keys), prefix_offset=keys - 1, last_valid_kv_index=np.int64(keys - 2))[1][0].grid)
    assert call.described <= 5 and len(grids) > 3
    assert "0 <= P < seq_len_k" in call(*decode(99), prefix_offset=5, last_valid_kv_index=np.int64(99))[0]
    call(*decode(99), prefix_offset=2**40, last_valid_kv_index=np.int64(98))


def test_a_growing_mask_batch_and_prefill(call):
    for keys in range(60, 90):
        call(*decode(keys, batch=1 + keys % 3), bias=Tensor(1 + keys % 3, 1, 1, keys))
    assert call.described <= 10
    call.described = 0
    for rows in range(200, 4000, 190):
        q, k, v = (Tensor(1, 4, rows, 64, strides=(rows * 256, 64, 256, 1)) for _ in "qkv")
        call(q, k, v, causal=True, return_lse=True)
        call(q, k, v, function=rockgen.linear_attention)
    assert call.described <= 6


def test_calls_that_cross_the_borders_of_short_and_light_classes(call):
    for rows, keys in [(150, 100), (192, 150), (193, 208), (200, 209), (256, 257), (257, 200), (200, 200), (192, 99)]:
        call(Tensor(2, 2, rows, 64), Tensor(2, 2, keys, 64), Tensor(2, 2, keys, 64).but(address=1 << 45))
    pool = Tensor(500, 2, 16, 64)
    for batch, pages in [(3, 10), (4, 20), (4, 4000), (5, 3000), (4, 30), (17, 30), (16, 30), (1, 4000)]:
        table, lasts = Tensor(batch, pages, dtype="int32"), Tensor(batch, dtype="int32")
        lengths = {"cu_seqlens": Tensor(batch + 1, dtype="int32"), "last_valid_kv_index": lasts}
        call(Tensor(batch, 8, 64), pool, pool.but(address=1 << 45), block_table=table, **lengths)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 30.0}], ids=["plain", "causal", "capped"])
def test_calls_that_cross_the_borders_of_long_prefills(call, monkeypatch, options):
    monkeypatch.setattr(calls, "kept_program", cache(program_of_scalars))
    dice, binaries = random.Random(0), set()
    for _ in range(150):
        batch = dice.choice([2, 3, 11, 22, 33, 34, 66, 67])
        rows = dice.choice([128, 192, 256, 384, 768, 1024, 2048]) + dice.randint(0, 1)
        binaries.add(call(*(Tensor(batch, 2, rows, 64) for _ in "qkv"), **options)[1][0].binary)
    assert len(binaries) > 3 and call.described < 50


def test_packed_calls_with_more_sequences_than_rows(call):
    pool = Tensor(500, 2, 16, 64)
    for batch, rows in [(40, 40), (50, 50), (50, 49), (60, 17), (60, 16), (30, 30), (30, 31), (70, 20), (20, 20)]:
        table, lasts = Tensor(batch, 30, dtype="int32"), Tensor(batch, dtype="int32")
        lengths = {"cu_seqlens": Tensor(batch + 1, dtype="int32"), "last_valid_kv_index": lasts}
        call(Tensor(rows, 8, 64), pool, pool.but(address=1 << 45), block_table=table, **lengths)


def test_pages_and_packed_rows_that_change_at_random(call):
    dice, pool = random.Random(0), Tensor(500, 2, 16, 64)
    for _ in range(60):
        batch = dice.randint(2, 9)
        table = Tensor(batch, dice.randint(2, 300), dtype="int32", strides=(300, 1))
        starts, lasts, q = Tensor(batch + 1, dtype="int32"), Tensor(batch, dtype="int32"), Tensor(batch * 3, 8, 64)
        call(q, pool, pool.but(address=1 << 45), block_table=table, cu_seqlens=starts, last_valid_kv_index=lasts)
    assert call.described <= 6


def test_appends_of_any_number_of_tokens(call):
    k_cache = Tensor(50, 2, 16, 64, strides=(4096, 64, 128, 1))
    v_cache, options = k_cache.but(address=k_cache.address + 4096), {"k_scale": None, "v_scale": None, "arch": None}
    for tokens in [*range(40, 0, -1), 0, 7]:
        given = Tensor(tokens, 2, 64), Tensor(tokens, 2, 64), Tensor(tokens, dtype="int64")
        assert len(call(k_cache, v_cache, *given, function=api._append_kv, **options)[1]) == (tokens > 0)
    assert call.described < 6
    assert "starts where k_cache does" in call(k_cache, k_cache.but(), *given, function=api._append_kv, **options)[0]
    shared = v_cache.but(strides=(64, 64, 128, 1))
    assert "must not share memory" in call(k_cache, shared, *given, function=api._append_kv, **options)[0]


def test_backward_passes_of_any_size(call):
    def backward(batch, rows, **options):
        q, out, d_out, k, v = (Tensor(batch, 2, rows, 16) for _ in range(5))
        lse = Tensor(batch, 2, rows, dtype="float32")
        return call(d_out, q, k, v, out, lse, function=rockgen.attention_backward, **options)

    for step in range(20):
        batch, rows = 2 + step % 3, 8 + 24 * step
        results, *_ = backward(batch, rows, bias=Tensor(2, rows, rows), gradients_of=("bias",))
        assert [result["shape"] for result in results] == [(batch, 2, rows, 16)] * 3 + [(2, rows, rows)]
    assert call.described <= 3
    call.described = 0
    for rows in range(5, 20):
        dq = Tensor(2, 2, rows, 16, strides=(rows * 96, 16, 96, 1))
        packed = {"dq": dq, "dk": dq.but(address=dq.address + 64), "dv": dq.but(address=dq.address + 128)}
        assert backward(2, rows, **packed)[1]
    assert call.described <= 3
    assert "dk overlaps dq" in backward(2, rows, **packed | {"dk": dq.but(address=dq.address + 32)})[0]
    for _ in range(3):
        assert backward(2, rows, dv=packed["dv"])[0][2]["address"] == packed["dv"].address


def test_listed_keys_whose_numbers_change(call):
    dice, pool = random.Random(0), Tensor(50, 1, 16, 64)
    for _ in range(40):
        batch, rows, listed = (dice.randint(1, 9) for _ in range(3))
        indices = {
            "block_table": Tensor(batch, 5, dtype="int32"),
            "key_indices": Tensor(batch, rows, listed, dtype="int32"),
        }
        assert call(Tensor(batch, 8, rows, 64), pool, pool, **indices)[1]
    assert call.described < 20


@pytest.mark.parametrize("keys", [[512], [500, 512]], ids=["fixed", "growing"])
def test_what_must_not_take_the_earlier_launch(call, keys):
    for count in keys:
        q, k, v = decode(count)
        first = call.warm(q, k, v)
    for changed in (
        (q, k.but(address=k.address + 8), v),
        (q, k, k),
        (q, k, v.but(strides=(0, *v.strides[1:]))),
        (q, k, v.but(shape=(2, 2, 511, 64))),
        (q, k.but(shape=(2, 2, 0, 64)), v.but(shape=(2, 2, 0, 64))),
        (q, k.but(shape=(2, 2, 2**30 + 1, 64)), v.but(shape=(2, 2, 2**30 + 1, 64))),
        (q, k.but(shape=(2, 512, 64), strides=k.strides[1:]), v),
        (q, k.but(dtype="float16"), v),
        (q, k.but(index=1), v),
        [array.but(index=1) for array in (q, k, v)],
        (q, k, v.but(requires_grad=True)),
    ):
        for _ in range(3):
            assert call(*changed) != first
        assert call(q, k, v) == first
    call.torch.stream = 99
    assert call(q, k, v)[1][0].stream == 99


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_scores_integers_take_one_program_wherever_they_start(call, monkeypatch, dtype):
    monkeypatch.setattr(calls, "kept_program", cache(program_of_scalars))
    score = Score(product().where(load(0, BY_ARRAY_NAME[dtype]).compare("eq", 1), 0), ("ids",))
    described = calls.launching(lambda q, k, v, ids: attention_call(locals(), read_array, score))
    arrays, ids = decode(512), Tensor(2, 1, 1, 512, dtype=dtype)
    (aligned,) = call.warm(*arrays, ids, function=described)[1]
    (shifted,) = call(*arrays, ids.but(address=ids.address + 8), function=described)[1]
    assert shifted.binary == aligned.binary


def test_a_latent_v_is_told_from_a_separate_one(call):
    q, k, _ = decode(512)
    latent = call.warm(q, k, k.but(shape=(2, 2, 512, 32)))
    assert call(q, k, k.but(shape=(2, 2, 512, 32), address=k.address + 64))[1][0].binary != latent[1][0].binary


def test_a_tangent_is_refused_after_calls_without_one(call):
    call.warm(*(arguments := decode(512)))
    call.torch.autograd.forward_ad._current_level = 0
    assert "has a tangent" in call(*arguments)[0]


def test_the_mode_of_each_call_decides_whether_autograd_sees_it(call):
    q, k, v = decode(512)
    call.torch.has_grad = False
    call.warm(q.but(requires_grad=True), k, v)
    call.torch.has_grad = True
    assert "as an op" in call(q.but(requires_grad=True), k, v)[0]


def test_options_that_compare_equal_and_lists_that_change(call):
    arrays = decode(512)
    call.warm(*arrays, last_valid_kv_index=1, causal=False)
    for wrong in ({"last_valid_kv_index": True}, {"last_valid_kv_index": 1.0}, {"causal": 0}, {"arch": ["sm_90a"]}):
        assert not call(*arrays, **{"last_valid_kv_index": 1, "causal": False} | wrong)[1]
    assert call.warm(*arrays, k_scale=0.5) != call.warm(*arrays, k_scale=0.25)
    blocks = {"block_mask": Tensor(2, 8, 1, 4, dtype="bool")}
    call.warm(*arrays, **blocks, block_size=(128, 128))
    assert not call(*arrays, **blocks, block_size=(128, 128.0))[1]
    for _ in range(3):  # With no blocks, nothing reads it.
        assert call(*arrays, block_size=([128], [128]))[1]
    for kind in (list, tuple):
        lasts = [3, 4]
        launches = [call(*arrays, last_valid_kv_index=kind(lasts)) for lasts[0] in (3, 3, 3, 5)]
        assert launches[2] != launches[3]
        call.torch.is_capturing = True
        assert "a captured graph cannot copy" in call(*arrays, last_valid_kv_index=kind(lasts))[0]
        call.torch.is_capturing = False


def test_out_is_kept_apart_from_a_cache_that_grows_into_it(call):
    q, k, v = decode(512)
    out = q.but(address=k.address + 2 * 2 * 520 * 64 * 2)
    for keys in range(512, 523):
        found = call(q, Tensor(2, 2, keys, 64, address=k.address), Tensor(2, 2, keys, 64), out=out)
        assert ("overlaps k" in found[0]) == (keys > 520)
    assert "overlaps q" in call(q, k, v, out=q)[0]


def test_a_growing_cache_meets_the_tuned_row_of_one_length(call, monkeypatch):
    monkeypatch.setattr(lookup, "tuned_sizes", lambda: frozenset({(2, 1, 505)}))
    monkeypatch.setattr(lookup, "tuned_config", lambda chip, key, variant: "splits=3" * ("505" in key.split()) or None)
    binaries = [call(*decode(keys))[1][0].binary for keys in (501, 502, 503, 505, 505, 505, 506)]
    assert len(set(binaries[:3] + binaries[6:])) == len(set(binaries[3:6])) == 1 and binaries[0] != binaries[3]


def test_a_thread_with_no_context_is_given_one(call, monkeypatch):
    arrays, events = decode(8000), []
    wanted = call.warm(*arrays)[1]

    def launch(launched):
        if "leave" in events or not events:
            raise DeviceError("invalid context")
        events.append(launched)

    monkeypatch.setattr(RecordingDevice, "context_events", events)
    call.torch.start()
    call.torch.launches = mock.Mock(append=launch)
    rockgen.attention(*arrays)
    assert [getattr(event, "grid", event) for event in events] == ["enter", *(item.grid for item in wanted), "leave"]
    assert not call.torch.held


def test_a_recorded_call_launches_nothing_while_another_thread_serves(call):
    arrays, other_thread = decode(512), copy_context()
    with calls.recording(None) as requests:
        other_thread.run(call.warm, *arrays)
        assert not call.outcome(rockgen.attention, arrays, {})[1] and requests


def test_calls_keep_no_tensor_and_leave_nothing_for_the_collector(call):
    """Servers switch it off."""
    references = []
    rockgen.attention(*decode(500), last_valid_kv_index=[3, 4])
    gc.collect(1)
    gc.disable()
    try:
        for _ in range(3):  # A list keeps a call off the fast path.
            rockgen.attention(*decode(500), last_valid_kv_index=[3, 4])
        assert gc.collect(0) == 0
        for keys in (501, 502, 503):
            arrays = decode(keys)
            references += map(weakref.ref, (*arrays, rockgen.attention(*arrays)))
        del arrays
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_a_tensor_that_is_given_twice(call):
    q, k, v = decode(512)
    call.warm(q, k, k)
    assert "but v has 500" in call(q, k, v.but(shape=(2, 2, 500, 64), address=k.address))[0]


def test_torchs_own_check_refuses_all_that_ours_does():
    torch = pytest.importorskip("torch")
    q, k = torch.zeros(2, 3), torch.zeros(2, 5, 4)
    check = tensor_check([q, k], [([2, 3], [3, 1]), ([2, None, 4], [None, 4, 1])])
    assert check(q.clone(), torch.zeros(2, 9, 4))
    for other in (
        k.half(),
        k.to("meta"),
        k.clone().requires_grad_(),
        k[0],
        k[:1],
        k[..., :3],
        k[:, ::2],
        k.to_sparse(),
    ):
        assert not check(q, other)
    assert not check(q.mT.contiguous().mT, k) and not check(q, k.numpy())


LAYOUTS = {
    "dense": lambda b, h, s, pad: Tensor(b, h, s, 64),
    "padded": lambda b, h, s, pad: Tensor(b, h, s, 64, strides=(h * s * (64 + pad), s * (64 + pad), 64 + pad, 1)),
    "key-major": lambda b, h, s, pad: Tensor(b, h, s, 64, strides=(h * 64 * (s + pad), 64 * (s + pad), 1, s + pad)),
}


@pytest.mark.parametrize("seed", range(6))
def test_random_neighbours_of_a_call(call, monkeypatch, seed):
    """One program stands for all, under the spec's name, so that hundreds of specs cost no compiler."""
    monkeypatch.setattr(calls, "kept_program", cache(program_of_scalars))
    dice = random.Random(seed)
    cache_of = LAYOUTS[list(LAYOUTS)[seed % 3]]
    choices = {
        "batch": [1, 2, 3, 5],
        "rows": [1, 2, 4, 5, 16, 17, 128, 129, 300],
        "keys": [1, 7, 8, 64, 65, 128, 136, 300],
        "pad": [0, 0, 1, 2, 4, 8, 1 << 20],
        "last": [0, 6, 64, -1],
        "slip": [0, 0, 0, 0, 1],
    }
    now, hits = {name: dice.choice(values) for name, values in choices.items()}, 0
    for _ in range(400):
        name = dice.choice(list(choices))
        now[name] = dice.choice(choices[name])
        batch, rows, keys, pad, last, slip = now.values()
        options = [
            {"last_valid_kv_index": last},
            {"bias": Tensor(batch, 1, rows, keys + slip), "return_lse": True},
            {"out": Tensor(batch, 4, rows, 64, strides=(256 * (rows - slip), 64 * rows, 64, 1))},
            {"k_scale": Tensor(batch + slip, 2, dtype="float32", strides=(0, 1))},
            {"block_mask": Tensor(batch, 1, -(-rows // 128), -(-keys // 128) + slip, dtype="bool")},
            {"alibi_slopes": Tensor(batch + slip, 4, dtype="float32")},
        ][seed]
        before = call.described
        found = call(Tensor(batch, 4, rows, 64), *(cache_of(batch, 2, keys, pad) for _ in "kv"), **options)
        hits += bool(found[1]) and call.described == before
    assert hits > 20


@pytest.mark.parametrize("has_out", [False, True])
def test_random_neighbours_of_a_programs_call(call, has_out):
    program, dice = rockgen.compile_attention(*decode(512), last_valid_kv_index=3, arch="sm_90a"), random.Random(0)
    choices = {
        "batch": [1, 2, 3, 5],
        "keys": [0, 1, 7, 64, 300, 9000, 2**30 + 1],
        "pad": [0, 0, 0, 8, 16, 1, 1 << 20],
        "last": [0, 6, -1, 2**31, 6, 0, 6.0],
        "slip": [0] * 5 + [1],
        "shift": [0] * 5 + [8],
        "place": [1 << 44] * 3 + [(1 << 45) + 4096],
    }
    now, hits = {name: values[0] for name, values in choices.items()}, 0
    for _ in range(600):
        name = dice.choice(list(choices))
        now[name] = dice.choice(choices[name])
        batch, keys, pad, last, slip, shift, place = now.values()
        k, v = (LAYOUTS["padded"](batch, 2, length, pad) for length in (keys, keys + slip))
        options = {"out": Tensor(batch, 8, 1, 64, address=place)} if has_out else {}
        arrays, before = (Tensor(batch, 8, 1, 64), k.but(address=(1 << 45) + shift), v), call.described
        found = call(*arrays, function=program, last_valid_kv_index=last, **options)
        hits += bool(found[1]) and call.described == before
    assert hits > 100


def test_a_program_tells_the_signs_of_zero_apart(call):
    program, arrays = small_kernels.dynamic_program("sm_90a"), [Tensor(3, 64, dtype="float32") for _ in "ab"]
    assert call.warm(*arrays, function=program, factor=0.0) != call(*arrays, function=program, factor=-0.0)


@pytest.mark.parametrize("name", ["n0", "x1", "stream", "c2 = 1 // 0", "')\n"])
def test_a_programs_names_stay_text(call, name):
    scalars, buffer = (Scalar(name, "i32"), Scalar(f"{name} ", "i32")), Buffer(name, (name,), "f32")
    kernel = Kernel(name, b"", "", (("ceildiv", name, 64), 1, 1), (64, 1, 1), 0)
    launch = Launch(kernel, (0,), (1,), (("i32", f"{name} "),))
    program = rockgen.Program(Plan(name, "sm_90a", (buffer, buffer), (0,), (1,), (launch,), (), scalars))
    for size in range(64, 640, 64):
        (launched,) = call(Tensor(size, dtype="float32"), function=program, **{f"{name} ": size + 1})[1]
        assert launched.grid == (size // 64, 1, 1) and launched.parameters[16:] == np.int32(size + 1).tobytes()
    assert call.described == 2


def program_of_scalars(spec, _):
    """Its one launch takes every pointer and every scalar of the spec."""
    views = {view.buffer: view for view in spec.inputs} | {view.buffer: view.without_axis(2) for view in spec.results}
    buffers = [
        Buffer(name, tuple(map(plain, view.shape)), view.dtype.name, tuple(map(plain, view.strides)), view.alignment)
        for name, view in views.items()
    ]
    places, count = tuple(range(len(buffers))), len(spec.results)
    scalars = tuple(Scalar(symbol.value.name, symbol.dtype.name) for symbol in spec.symbols)
    kernel = Kernel("k", spec.key.encode(), "", (1, 1, 1), (64, 1, 1), 0)
    launch = Launch(kernel, places[:-count], places[-count:], tuple((item.dtype, item.name) for item in scalars))
    return rockgen.Program(Plan("p", "sm_90a", tuple(buffers), launch.inputs, launch.outputs, (launch,), (), scalars))
