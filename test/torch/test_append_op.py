"""append_kv as an op: PyTorch knows that it changes the pools, so it orders and keeps the call."""

import pytest

import rockgen

torch = pytest.importorskip("torch")

import rockgen.torch  # noqa: E402


def arguments():
    pools, new = torch.zeros(3, 2, 4, 2, 8).transpose(2, 3), torch.randn(2, 3, 2, 8)
    return pools[:, 0], pools[:, 1], *new, torch.tensor([9, -1, 2])


def test_the_op_declares_what_it_does():
    k_cache, _, k, _, slots = given = arguments()
    torch.library.opcheck(torch.ops.rockgen.append_kv.default, given, test_utils=("test_schema", "test_faketensor"))
    rockgen.torch.append_kv(k_cache, None, k, None, slots.tolist(), k_scale=2)
    assert torch.equal(k_cache[2, :, 1], k[0] / 2) and k_cache.count_nonzero() == 32


def test_a_compiled_function_sees_the_pools_before_and_after():
    def step(k_cache, v_cache, k, v, slots):
        before = v_cache.sum()
        rockgen.append_kv(k_cache, v_cache, k, v, slots)
        return before, v_cache[0, :, 2].clone()

    k_cache, _, k, v, _ = given = arguments()
    before, after = torch.compile(step, backend="aot_eager", fullgraph=True)(*given)
    assert before == 0 and torch.equal(after, v[2]) and torch.equal(k_cache[2, :, 1], k[0])
