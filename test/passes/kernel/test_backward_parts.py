"""Masks, score expressions and their inputs in the backward pass, against autograd in float64."""

import math

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.core.dtypes import F32, KERNEL_TYPES
from rockgen.core.expr import HEAD_INDEX, IN_FULL_BLOCK, KEY_INDEX, ROW_INDEX, lookup, product
from rockgen.core.spec import Score
from rockgen.frontends.backward_call import backward_call
from rockgen.frontends.flags import parse_problem
from rockgen.runtime import emulated
from rockgen.runtime.readers import read_array
from support import gpu

torch = pytest.importorskip("torch")

HEAD_DIM, DTYPE = 32, np.float16
full = pytest.mark.full


class Case:
    """`modify` takes the scaled products, the four indices and the float arrays of `wanted`, as tensors."""

    def __init__(self, batch=2, heads=2, rows=150, keys=200):
        self.random = np.random.default_rng(0)
        shapes = [(batch, heads, rows, HEAD_DIM)] * 2 + [(batch, 1, keys, HEAD_DIM)] * 2
        self.d_out, self.q, self.k, self.v = (self.random.standard_normal(shape).astype(DTYPE) for shape in shapes)

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def check(self, arch, modify, score=None, tables=(), wanted=(), **options):
        """What no score uses holds NaN. Returns the gradients."""
        given = {**options, **{f"table{at}": table for at, table in enumerate(tables)}}
        leaves = [torch.tensor(x).double().requires_grad_() for x in (self.q, self.k, self.v, *map(given.get, wanted))]
        q, k, v, *further = leaves
        products = q @ k.mT / HEAD_DIM**0.5
        scores = modify(products, *map(torch.tensor, np.indices(products.shape, sparse=True)), *further)
        is_empty, is_hidden = scores.isneginf().all(3, keepdim=True), scores.isneginf().all(2).all(1)[:, None, :, None]
        out = scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0) @ v
        expected = torch.autograd.grad(out, leaves, torch.tensor(self.d_out).double())

        for name, unused in (("q", is_empty), ("d_out", is_empty), ("k", is_hidden), ("v", is_hidden)):
            given[name] = np.where(unused.numpy(), DTYPE("nan"), getattr(self, name))
        given |= {"out": out.detach().numpy().astype(DTYPE), "lse": scores.detach().logsumexp(3).float().numpy()}
        found = run(arch, given | {"gradients_of": wanted}, score, len(tables))
        for name, ours, theirs in zip(("q", "k", "v", *wanted), found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-3 * theirs.abs().max().item(), err_msg=name)
        return found


def run(arch, keywords, score, tables):
    def described():
        inputs = (read_array(f"table{at}", keywords[f"table{at}"], KERNEL_TYPES) for at in range(tables))
        return backward_call(keywords, read_array, score and Score(score, tuple(inputs)))

    if arch == gpu.ARCH:
        calls.compile_call(described(), arch)
        gpu.cuda_torch()
        keywords |= {name: torch.from_numpy(x).cuda() for name, x in keywords.items() if isinstance(x, np.ndarray)}
    results, _ = calls.run(described(), keywords["q"], {"arch": arch})
    return [np.asarray(result.cpu() if arch == gpu.ARCH else result) for result in results]


def keeping(keeps):
    return lambda scores, *indices: scores.where(keeps(*indices), -math.inf)


def window(case, size):
    return {"causal_look_back": size // 16}, lambda b, h, i, j: (j <= i) & (j >= i - size // 16)


def padding(case, size):
    first, last = np.int32([size // 2 + 3]), np.int32([size // 2 + size // 8])
    return {
        "first_valid_kv_index": first,
        "last_valid_kv_index": last,
    }, lambda b, h, i, j: (j >= first[0]) & (j <= last[0])


def packed(case, size):
    starts = np.int32([0, 9, 9, *range(70, size, size // 9), size])
    ids = torch.tensor(np.searchsorted(starts, np.arange(size), "right"))
    return {"cu_seqlens": starts}, lambda b, h, i, j: ids[i] == ids[j]


def key_ranges(case, size):
    ranges = np.arange(size, dtype=np.int32)[::-1, None] + np.int32([-20, 9])
    ranges[5] = 9, 8
    ends = torch.tensor(ranges)
    return {"key_ranges": ranges}, lambda b, h, i, j: (ends[i, 0] <= j) & (j <= ends[i, 1])


def stored(case, size):
    mask = np.zeros((size, size), bool)
    mask[size // 2 :, : size // 4] = True
    mask[3, -7], mask[-1, 3] = True, False
    return {"bias": mask}, lambda b, h, i, j: torch.tensor(mask)[i, j]


def blocks(case, size, side=128):
    count = -(-size // side)
    mask = np.roll(np.eye(count, dtype=bool), 1, 1)[None, None]
    mask[0, 0, 1] = False
    return {"block_mask": mask, "block_size": side}, lambda b, h, i, j: torch.tensor(mask)[0, 0, i // side, j // side]


def tree(case, size):
    mask = np.eye(size, dtype=bool)
    for node in range(1, size):
        mask[node] |= mask[max(node - case.random.integers(1, 9), node - node % 50)]
    return {"tree_mask": mask}, lambda b, h, i, j: torch.tensor(mask)[i, j]


def small_blocks(case, size):
    return blocks(case, size, 48)


@pytest.mark.parametrize(
    "mask",
    [
        key_ranges,
        blocks,
        *(pytest.param(mask, marks=full) for mask in (window, padding, packed, stored, small_blocks, tree)),
    ],
)
def test_a_mask_skips_tiles_in_both_directions(mask, monkeypatch):
    case, flops, launch = Case(1, 1, 1000, 1000), [], emulated._launch

    def counted(*args, **checks):
        flops.append((counters := launch(*args, **checks)).matrix_flops)
        return counters

    monkeypatch.setattr(emulated, "_launch", counted)
    options, keeps = mask(case, 1000)
    case.check("gfx942", keeping(keeps), **options)
    # With no mask, dQ's kernel would take three products, and the other four.
    shares = np.sort(flops)[-2:] / (2 * HEAD_DIM * 1000**2 * np.array([3, 4]))
    assert 0 < shares.min() <= shares.max() < 0.4


@pytest.mark.parametrize("mask", [key_ranges, stored, blocks, small_blocks, packed])
@full
def test_a_mask_combines_with_bounds(arch, mask):
    case = Case(1, 2, 300, 300)
    options, keeps = mask(case, 300)
    case.check(arch, keeping(lambda b, h, i, j: keeps(b, h, i, j) & (j <= i)), causal=True, **options)


@full
def test_blocks_count_from_each_packed_sequence_and_end_with_the_pattern(arch):
    case, starts = Case(1, 2, 300, 300), np.int32([0, 37, 300])
    mask = case.random.random((2, 2, 3, 4)) < 0.6
    padded = torch.tensor(np.pad(mask, [(0, 0), (0, 0), (0, 9), (0, 9)]))

    def keeps(b, h, i, j):
        own = (i >= 37).long()
        return (own == (j >= 37)) & padded[own, h, (i - 37 * own) // 64, (j - 37 * own) // 64]

    case.check(arch, keeping(keeps), cu_seqlens=starts, block_mask=mask, block_size=64)


@full
def test_a_tree_lies_over_the_last_keys_that_p_keeps(arch):
    case, last = Case(rows=20), np.int32([199, 90])
    options, is_ancestor = tree(case, 20)

    def keeps(b, h, i, j):
        node = j - torch.tensor(last)[b] + 19
        return (node < 0) | (node < 20) & is_ancestor(b, h, i, node.clamp(0, 19))

    case.check(arch, keeping(keeps), last_valid_kv_index=last, **options)


@full
def test_an_exact_sum_has_the_range_of_f32_and_keeps_an_infinity(arch):
    case, zeros = Case(1, 2, 40, 70), np.zeros((1, 2, 40), np.float32)
    given = {"q": case.q * 0, "k": case.k, "v": case.v, "d_out": case.q * 0, "out": case.q * 0, "lse": zeros}
    given |= {"bias": zeros[0, 0, :, None].copy(), "gradients_of": ("bias",), "deterministic": True}
    # Each weight is 1, so each score's gradient is that of its row's LSE.
    d_lse = case.floats(1, 2, 40) * np.float32(2) ** np.linspace(-108, 118, 40, dtype=np.float32)
    d_lse[0, 0, 7], d_lse[0, :, 9] = -np.inf, (np.inf, -np.inf)
    with np.errstate(invalid="ignore"):
        wanted = 70 * d_lse.astype(float).sum((0, 1))
    found = run(arch, given | {"d_lse": d_lse}, None, 0)[3][:, 0]
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@full
def test_a_score_knows_its_full_blocks(arch):
    case = Case(1, 1, 256, 256)
    lists = {
        "block_counts": [1, 1],
        "block_indices": [[0], [1]],
        "full_block_counts": [0, 1],
        "full_block_indices": [[0], [0]],
    }
    is_kept = IN_FULL_BLOCK.apply("arith.ori", (ROW_INDEX - KEY_INDEX).apply("arith.remsi", 3).compare("eq", 0))
    modify = keeping(lambda b, h, i, j: (i // 128 > j // 128) | (i // 128 == j // 128) & ((i - j) % 3 == 0))
    options = {name: np.int32([[numbers]]) for name, numbers in lists.items()}
    case.check(arch, modify, product().where(is_kept, -math.inf), block_size=128, **options)


@full
def test_a_finite_fill_counts_in_a_row_that_keeps_no_key(arch):
    is_near = (ROW_INDEX - KEY_INDEX - 140).apply("math.absi").compare("sle", 20)
    Case(1, 1, 300, 200).check(
        arch, lambda s, b, h, i, j: s.where((i - j - 140).abs() <= 20, -1e9), product().where(is_near, -1e9)
    )


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 200), *(pytest.param(shape, marks=full) for shape in ((2, 2, 150, 200), (150, 200), (2, 150, 1)))],
)
def test_a_bias_and_slopes_get_their_gradients_under_a_cap(arch, shape, deterministic):
    case = Case()
    bias, slopes = case.floats(*shape), np.float32([0.01, 0.05])
    if shape[-1] > 1:
        bias[..., 17] = -np.inf
    wanted = ("alibi_slopes", "bias") if shape[-1] > 1 else ("alibi_slopes",)

    def modify(scores, b, h, i, j, slopes, bias=torch.tensor(bias)):  # noqa: B008
        return ((scores / 2).tanh() * 2 - slopes[h] * (i - j).abs() + bias).where(j <= i, -math.inf)

    options = {"bias": bias, "alibi_slopes": slopes, "softcap": 2.0, "causal": True, "deterministic": deterministic}
    case.check(arch, modify, wanted=wanted, **options)


@full
@pytest.mark.parametrize("deterministic", [False, True])
def test_tables_get_their_gradients(arch, deterministic):
    """One of distances, one per row and one that is read twice."""
    case = Case(2, 2, 40, 270)
    distance = lookup(0, F32, HEAD_INDEX, ROW_INDEX - KEY_INDEX + 8)
    gain, keys = lookup(1, F32, ROW_INDEX), lookup(2, F32, KEY_INDEX - 5, wraps=True) * lookup(2, F32, KEY_INDEX)

    def modify(scores, b, h, i, j, distances, gains, levels):
        return scores * gains[i].sin() + distances[h, (i - j + 8).clamp(0, 15)] + levels[j - 5] * levels[j]

    tables = case.floats(2, 16), case.floats(40), case.floats(270)
    score, wanted = product() * gain.apply("math.sin") + distance + keys, ("table0", "table1", "table2")
    case.check(arch, modify, score, tables, wanted, deterministic=deterministic)


def test_a_deterministic_gradient_does_not_follow_the_order_of_the_additions(arch):
    def gradient(order):
        case = Case(5, 1, 40, 70)
        case.d_out, case.q, case.k, case.v = (x[order] for x in (case.d_out, case.q, case.k, case.v))
        score, tables = product() + lookup(0, F32, KEY_INDEX, wraps=True), [case.floats(50)]

        def modify(scores, b, h, i, j, levels):
            return scores + levels[j.clamp(max=49)]

        return case.check(arch, modify, score, tables, ("table0",), deterministic=True)[3]

    np.testing.assert_array_equal(gradient([0, 1, 2, 3, 4]), gradient([3, 0, 4, 2, 1]))


def test_an_input_gradient_takes_no_coarse_tanh():
    flags = "-backward -transK -seq_len_q 64 -seq_len_k 64 -head_dim_qk 16 -head_dim_v 16 -softcap 30 -with-attn-bias"
    program = rockgen.compile(parse_problem(f"{flags} -gradients_of bias"), arch="sm_80")
    entries = dict(entry.split("(", 1) for entry in program.kernels[0].assembly.split(".entry ")[1:])
    coarse = {name for name, body in entries.items() if "tanh.approx" in body}
    assert coarse == {"rock_attention_backward_sums"}  # The forward loop, for rows whose fill absorbs their scores.
