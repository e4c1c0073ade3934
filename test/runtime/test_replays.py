"""A call that skips the checks must launch what the checks would have launched, or fail as they would have."""

import random
import sys
from unittest import mock

import numpy as np
import pytest

import rockgen
from rockgen.driver import lookup
from rockgen.runtime.device import DeviceError
from rockgen.runtime.torch_calls import tensor_check
from rockgen.serving import launch_cache, programs, running
from rockgen.serving.tracing import Trace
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
        with mock.patch.object(running, "_launch", wraps=running._launch) as slow:
            found = self.outcome(function, arguments, options)
        self.described += slow.call_count
        with mock.patch.multiple(launch_cache, _families={}, latest=launch_cache._no_replay):
            assert found == self.outcome(function, arguments, options)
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
    monkeypatch.setattr(launch_cache, "_families", {})
    monkeypatch.setattr(launch_cache, "latest", launch_cache._no_replay)
    for module in ("rockgen.serving.running", "rockgen.runtime.dispatch"):
        monkeypatch.setattr(
            f"{module}.get_device", lambda _, at: RecordingDevice(at, lambda x: torch.launches.append(x))
        )
    yield Calls(torch)
    programs.kept_program.cache_clear()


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


def test_pages_and_packed_rows_that_change_at_random(call):
    dice, pool = random.Random(0), Tensor(500, 2, 16, 64)
    for _ in range(60):
        batch = dice.randint(2, 9)
        table = Tensor(batch, dice.randint(2, 300), dtype="int32", strides=(300, 1))
        starts, lasts, q = Tensor(batch + 1, dtype="int32"), Tensor(batch, dtype="int32"), Tensor(batch * 3, 8, 64)
        call(q, pool, pool.but(address=1 << 45), block_table=table, cu_seqlens=starts, last_valid_kv_index=lasts)
    assert call.described <= 6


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


def test_a_latent_v_is_told_from_a_separate_one(call):
    q, k, _ = decode(512)
    latent = call.warm(q, k, k.but(shape=(2, 2, 512, 32)))
    assert call(q, k, k.but(shape=(2, 2, 512, 32), address=k.address + 64))[1][0].binary != latent[1][0].binary


def test_gradients_are_refused_by_the_mode_of_each_call(call):
    q, k, v = decode(512)
    call.torch.has_grad = False
    call.warm(q.but(requires_grad=True), k, v)
    call.torch.has_grad = True
    assert "requires a gradient" in call(q.but(requires_grad=True), k, v)[0]


def test_options_that_compare_equal_and_lists_that_change(call):
    arrays = decode(512)
    call.warm(*arrays, last_valid_kv_index=1, causal=False)
    for wrong in ({"last_valid_kv_index": True}, {"last_valid_kv_index": 1.0}, {"causal": 0}, {"arch": ["sm_90a"]}):
        assert not call(*arrays, **{"last_valid_kv_index": 1, "causal": False} | wrong)[1]
    assert call.warm(*arrays, k_scale=0.5) != call.warm(*arrays, k_scale=0.25)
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
    monkeypatch.setattr(lookup, "tuned_config", lambda chip, key, variant: "splits=3" * (key.seq_len_k == 505) or None)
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


def test_a_trace_admits_only_numbers_that_take_its_path():
    def work(x, y):
        if x % 4 == 0 or not y or (x, 1) == (y, 1):
            return 3 - x
        return (
            max(x, 2) * -y // 3 if -2 <= y < x and x != 5 else 7 % (x * x + 1) + y // 2 if x > 1.5 else [0, x][y >= 3]
        )

    pairs = [(x, y) for x in range(-3, 8) for y in range(-3, 8)]
    for pair in pairs:
        trace = Trace()
        result = trace.spell(work(*map(trace.input, "xy", pair)))
        assignments, conditions = trace.finish([result])
        code = compile(
            "\n".join([*assignments, f"found = {result} if {' and '.join(conditions)} else None"]), "", "exec"
        )
        for x, y in pairs:
            exec(code, names := {"x": x, "y": y})
            assert names["found"] == work(x, y) or (names["found"] is None and (x, y) != pair)
