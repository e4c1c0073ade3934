"""Common masks and score functions, as people write them. The kernel computes each, and nothing is stored per score."""

import math
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.nn.attention import flex_attention as flex  # noqa: E402

import rockgen.torch  # noqa: E402
from rockgen import calls as launches  # noqa: E402
from rockgen.frontends.keywords import attention_call  # noqa: E402
from rockgen.runtime.readers import read_array  # noqa: E402
from rockgen.torch import descriptions  # noqa: E402
from rockgen.torch.capture import rewriting  # noqa: E402

HEADS, HEAD_DIM = 2, 32
LONG, SHORT = 1030, 270  # Tiles are listed from 1024 keys on. Neither is a multiple of a tile.


def t5_buckets(distance):
    size = distance.abs()
    far = 8 + (torch.log(size.float() / 8) / math.log(100 / 8) * 8).long()
    return (distance > 0).long() * 16 + torch.where(size < 8, size, torch.min(far, torch.full_like(far, 15)))


# Each takes the tables, then for a score function the score, and the indices of batch, head, row and key.
MASKS = {
    "document": lambda t, b, h, i, j: (t.ids[b, i] == t.ids[b, j]) & (j <= i),
    "prefix-lm": lambda t, b, h, i, j: (j < t.lengths[b]) | (j <= i),
    "chunked": lambda t, b, h, i, j: (i // 200 == j // 200) & (j <= i),
    "sink-window": lambda t, b, h, i, j: (j <= i) & ((j < 4) | (i - j < 100)),
    "neighbourhood": lambda t, b, h, i, j: ((i // 24 - j // 24).abs() <= 2) & ((i % 24 - j % 24).abs() <= 2),
}
SCORES = {
    "relative-bias": lambda t, s, b, h, i, j: s + t.table[h, i - j + (LONG - 1)],
    "alibi": lambda t, s, b, h, i, j: s + t.slopes[h] * (j - i),
    "soft-cap": lambda t, s, b, h, i, j: 30 * torch.tanh(s / 30),
}


def sliced_prefix(t, b, h, i, j):
    mask = torch.ones(i.shape[0], j.shape[0], dtype=torch.bool, device=i.device).tril()
    mask[:, :170] = True
    return mask


def coordinates(t, b, h, i, j):
    points = torch.stack([j // 24, j % 24], -1)
    return (points[:, None] - points[None]).abs().amax(-1) <= 2


# These work on whole tensors, so FlexAttention cannot say them.
MASKS |= {"sliced-prefix": sliced_prefix, "coordinates": coordinates}
SCORES |= {"t5": lambda t, s, b, h, i, j: s + functional.embedding(t5_buckets(j - i), t.buckets).permute(2, 0, 1)}
PLAIN_FORMS, FLEX_FORMS = ("sdpa", "masked_fill", "where", "additive"), ("score_mod", "block_mask")
QUICK = {
    "document": ("sdpa", True),
    "prefix-lm": ("where", False),
    "chunked": ("additive", True),
    "sink-window": ("score_mod", False),
    "neighbourhood": ("block_mask", False),
    "relative-bias": ("score_mod", True),
    "alibi": ("masked_fill", False),
    "soft-cap": ("block_mask", False),
    "sliced-prefix": ("sdpa", True),
    "coordinates": ("masked_fill", False),
    "t5": ("sdpa", False),
}


def cases():
    for number, (name, quick) in enumerate(QUICK.items()):
        for form in (*PLAIN_FORMS, *FLEX_FORMS * (number < 8)):
            for dynamic in (False, True) if (name, form) != ("soft-cap", "sdpa") else ():
                yield pytest.param(name, form, dynamic, marks=[] if (form, dynamic) == quick else [pytest.mark.full])


def model_of(name, form, tables, blocks):
    def keeps(b, h, i, j):
        return MASKS[name](tables, b, h, i, j) if name in MASKS else j <= i

    def changed(score, b, h, i, j):
        return SCORES[name](tables, score, b, h, i, j) if name in SCORES else score

    def masked(score, *indices):
        return torch.where(keeps(*indices), changed(score, *indices), -torch.inf)

    def model(q, k, v):
        if form in FLEX_FORMS:
            return flex.flex_attention(q, k, v, changed if blocks else masked, blocks)
        b, h, j = (torch.arange(size, device=q.device) for size in q.shape[:3])
        indices = b[:, None, None, None], h[:, None, None], j[:, None], j
        mask = keeps(*indices)
        if form == "sdpa":
            mask = mask if name in MASKS else masked(0, *indices).to(q.dtype)
            return functional.scaled_dot_product_attention(q, k, v, mask)
        scores = changed(q @ k.mT / HEAD_DIM**0.5, *indices)
        if form == "masked_fill":
            scores = scores.masked_fill(~mask, -torch.inf)
        elif form == "where":
            scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
        else:
            scores = scores + torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -torch.inf)
        return scores.softmax(-1).to(v.dtype) @ v

    return model, keeps


@pytest.fixture
def graphs(monkeypatch):
    """The ATen graphs, with our calls in them."""
    found, rewrite = [], rewriting.rewrite
    monkeypatch.setattr(rewriting, "rewrite", lambda module, plans: found.append(module) or rewrite(module, plans))
    return found


def kernels_of(call):
    names, options, formulas = descriptions.read_description(call.description)
    keywords = {name: getattr(call, name) for name in ("q", "k", "v", *names)}
    program = launches.compile_call(attention_call(keywords | options, read_array, formulas), "gfx942")
    return [kernel.name for kernel in program.kernels]


@pytest.mark.parametrize(("name", "form", "dynamic"), list(cases()))
def test_the_kernel_computes_it(device, calls, graphs, name, form, dynamic):
    length = LONG if name in MASKS else SHORT
    q, k, v = (torch.randn(1, HEADS, length, HEAD_DIM).to(device, torch.float16) for _ in range(3))
    tables = SimpleNamespace(
        ids=torch.randint(0, 5, (1, length)).sort().values.to(device),
        lengths=torch.tensor([300]).to(device),
        table=torch.randn(HEADS, 2 * LONG - 1).to(device),
        slopes=torch.tensor([0.25, 2**-6]).to(device),
        buckets=torch.randn(32, HEADS).to(device, torch.float16),
    )
    written_out, keeps = model_of(name, "masked_fill", tables, None)
    blocks = flex.create_block_mask(keeps, 1, None, length, length, device) if form == "block_mask" else None
    model = torch.compile(model_of(name, form, tables, blocks)[0], backend="rockgen", dynamic=dynamic, fullgraph=True)
    torch.testing.assert_close(
        model(q, k, v).double(), written_out(q.double(), k.double(), v.double()), atol=5e-3, rtol=0
    )

    (call,) = calls
    values = [node.meta.get("val") for module in graphs for node in module.graph.nodes]
    for tensor in (item for item in (*values, *vars(call).values()) if isinstance(item, torch.Tensor)):
        assert sum(str(getattr(getattr(size, "node", None), "hint", size)) == str(length) for size in tensor.shape) < 2
    if name in ("chunked", "neighbourhood"):  # They divide by constants, and need no size from the call.
        assert "score_input" not in call.description
    assert bool(graphs) == (form in PLAIN_FORMS)
    if name in MASKS and not q.is_cuda:
        assert "rock_attention_tiles" in kernels_of(call)


def test_a_soft_cap_is_accurate_where_it_bends(device):
    """The scores of the keys that count lie near the cap, where an error of tanh's is multiplied most."""
    q, k, v = (torch.randn(1, HEADS, 256, HEAD_DIM).to(device, torch.float16) for _ in range(3))
    wanted = (50 * torch.tanh(q.double() @ k.double().mT * 5 / 50)).softmax(3) @ v.double()
    found = rockgen.torch.attention(q, k, v, scale=5.0, softcap=50.0)
    torch.testing.assert_close(found.double(), wanted, atol=4e-3, rtol=0)
