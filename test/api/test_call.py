"""What rockgen.attention takes, returns and refuses."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rockgen
from rockgen import calls, driver
from support.serving import OCP, call_of, check, ints, paged, qkv, reference

Q, K, V = qkv(2, 4, 2, 3, 32)
TABLE = np.zeros((2, 4), np.int32)

REFUSED = {
    "q must be a NumPy array or a torch tensor, got list": {"q": [[1.0]]},
    "q must be float16 or bfloat16 or float32 or float8.*, got float64": {"q": Q.astype(np.float64)},
    "v must have q's type, float16": {"v": V.astype(np.float32)},
    "k must have 4 axes": {"k": K[0]},
    "same positive head dim, got 32 and 8": {"k": K[..., :8]},
    "3 heads are not divisible by k's 2": {"q": Q[:, :3]},
    "k has 32 keys, but v has 5": {"v": V[:, :, :5]},
    "q has batch size 1, but k has 2": {"q": Q[:1]},
    "v must have a positive head dim": {"v": V[..., :0]},
    r"0 <= P < seq_len_k \(32\), got 32": {"last_valid_kv_index": 32},
    r"0 <= P < seq_len_k \(32\), got -1": {"last_valid_kv_index": [3, -1]},
    "last_valid_kv_index of shape .* does not broadcast": {"last_valid_kv_index": ints(1, 2, 3)},
    "prefix_offset must be int32 or int64": {"prefix_offset": np.zeros(2, np.float32)},
    "rectangular list of integers": {"first_valid_kv_index": [1.5, 2]},
    "sliding_window_look_back requires last_valid_kv_index": {"sliding_window_look_back": 3},
    "sliding_window_look_back must be an integer of at least 1": {"sliding_window_look_back": 0},
    "causal_look_back must be an integer of at least 0": {"causal_look_back": -1},
    "causal must be True, False or": {"causal": "yes"},
    "both place the diagonal": {"causal": "bottom_right", "prefix_offset": 1},
    "scale must be a finite number": {"scale": float("nan")},
    "softcap must be a finite number": {"softcap": 10**400},
    "sinks must hold numbers in the range": {"sinks": [10**400]},
    "softcap must be positive": {"softcap": 0},
    "split_kv must be an integer from 1": {"split_kv": 0},
    "bias of shape .* does not broadcast": {"bias": np.zeros((3, 31), np.float32)},
    "sinks must have shape": {"sinks": [1.0]},
    "alibi_slopes of shape .* does not broadcast": {"alibi_slopes": [1.0, 2.0]},
    "k_scale cannot vary along the head dim": {"k_scale": K},
    "out must be float16": {"out": np.empty(Q.shape, np.float32)},
    "must not share memory": {"out": np.lib.stride_tricks.as_strided(Q.copy(), strides=(0, 0, 0, 2))},
    "overlaps q": {"out": Q},
    "block_table must have shape": {"block_table": TABLE[0]},
    "q has batch size 2, but block_table has 1": {"block_table": TABLE[:1]},
    "block_table cannot be combined with cu_seqlens_k": {"block_table": TABLE, "cu_seqlens_k": [0, 1, 2]},
    "with cu_seqlens, q must be": {"cu_seqlens": [0, 1, 3]},
    "cu_seqlens_q must rise from 0": {"q": Q[:1], "cu_seqlens_q": [0, 2, 4]},
    "block_size must be a multiple of 16": {"block_mask": [True], "block_size": 24},
    "both block_counts and block_indices": {"block_counts": [1]},
    "gfx1": {"arch": "gfx1"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_its_cause(message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.attention(**{"q": Q, "k": K, "v": V, **REFUSED[message]})


@pytest.mark.parametrize(
    ("outputs", "lses"), [([], []), ([Q, Q[:1]], [Q[..., 0]] * 2), ([Q, Q], [Q[..., 0]]), (Q, Q[..., 0, 0])]
)
def test_merge_refuses_parts_that_do_not_fit(outputs, lses):
    with pytest.raises(rockgen.RockgenError, match="outputs must"):
        rockgen.merge_attention(outputs, lses)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_queries_give_empty_results(shape):
    batch = shape[0]
    output, lse = rockgen.attention(np.empty((*shape, 32), np.float16), K[:batch], V[:batch, ..., :8], return_lse=True)
    assert (output.shape, lse.shape) == ((*shape, 8), shape)


def test_an_empty_cache_gives_zeros(arch):
    sinks = np.float32([-np.inf, 1, 2, 3])
    output, lse = check(Q, K[:, :, :0], V[:, :, :0], arch, sinks=sinks)
    paged_output, paged_lse = rockgen.attention(
        Q, K, V, block_table=TABLE[:, :0], sinks=sinks, return_lse=True, arch=arch
    )
    assert not output.any() and not paged_output.any() and np.array_equal(lse, paged_lse)


def test_cpu_tensors():
    torch = pytest.importorskip("torch")
    q, k, v = (torch.from_numpy(array).bfloat16() for array in (Q, K, V))
    k, out = k.to(torch.float8_e4m3fn), torch.empty_like(q)
    output, lse = rockgen.attention(q, k, v, last_valid_kv_index=torch.tensor([7, 31]), return_lse=True, out=out)
    wanted = reference(*(tensor.float().numpy() for tensor in (q, k, v)), last_valid_kv_index=ints(7, 31))
    assert output is out and lse.dtype == torch.float32
    np.testing.assert_allclose(output.float(), wanted[0], atol=2e-2)
    np.testing.assert_allclose(lse, wanted[1], atol=1e-5)
    with pytest.raises(rockgen.RockgenError, match=r"requires a gradient, but .*float8_e4m3fn"):
        rockgen.attention(q, k, v.requires_grad_())


def test_a_cache_filled_from_shapes_serves_other_sizes_without_mlir(empty_cache):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():  # A view then has no base, and V must still be known for a slice of K.
        q, k = (torch.empty(64, *sizes, 48, dtype=torch.float16, device="meta") for sizes in ((2, 1), (1, 9000)))
        assert rockgen.attention(q, k, k[..., :32], arch="gfx942").shape == (64, 2, 1, 32)
    script = (
        "import sys; sys.modules.update(torch_mlir=None, torch=None); import numpy as np, rockgen\n"
        "k = np.ones((1, 1, 5, 48), np.float16)\n"
        "assert (rockgen.attention(np.ones((1, 2, 1, 48), np.float16), k, k[..., :32]) == 1).all()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)
    assert len(list(empty_cache.iterdir())) == 1


def test_each_stage_prints_parses_back_and_runs():
    k, v, table = paged([K.astype(OCP), V.astype(OCP)], 16)
    options = {"block_table": table, "k_scale": 0.5, "prefix_offset": np.array([9, 20]), "last_valid_kv_index": 30}
    options |= {"block_mask": np.array([[True, False]]), "block_size": 16, "softcap": 5.0}
    request = call_of(Q, k, v, **options)
    text = driver.Source(request.spec)
    for stage in ("rock", "gridwise", "gpu"):
        text = driver.emit(text, stage, arch="gfx942")
    program, results = rockgen.compile(text, arch="gfx942"), calls.host_results(request)
    inputs, outputs = calls.host_views(request, results)
    program(*inputs, out=outputs, **request.scalars)
    np.testing.assert_allclose(results[0], reference(Q, k, v, **options)[0], atol=3e-3)
    assert [kernel.name for kernel in program.kernels] == [f"rock_attention{end}" for end in ("_blocks", "", "_merge")]
