"""FlexAttention on our kernels, against its definition written out on dense tensors."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import flex_attention as pytorch  # noqa: E402

import rockgen.torch  # noqa: E402
from rockgen.torch import flex_attention  # noqa: E402
from support.gradients import assert_same_gradients, leaves  # noqa: E402

HEADS, HEAD_DIM = 2, 32


def operands(device, rows=100, keys=100, batch=2, kv_heads=1):
    shapes = (batch, rows, HEADS, HEAD_DIM), *[(batch, keys, kv_heads, HEAD_DIM)] * 2
    return [torch.randn(shape).to(device, torch.float16).transpose(1, 2) for shape in shapes]


def written_out(q, k, v, score_mod=None, keeps=None):
    scores = q.double() @ k.double().mT / HEAD_DIM**0.5
    indices = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    scores = scores if score_mod is None else score_mod(scores, *indices)
    scores = scores if keeps is None else scores.masked_fill(~keeps(*indices), -torch.inf)
    return scores.softmax(3).nan_to_num() @ v.double(), scores.logsumexp(3)


def assert_close(found, wanted):
    torch.testing.assert_close(found.double(), wanted, atol=5e-3, rtol=0)


def test_it_follows_its_captured_tensors_at_any_length(device, calls):
    for length in (100, 77, 90):
        q, k, v = operands(device, length, length)
        ids, bias = torch.randint(0, 3, (2, length)).to(device), torch.randn(HEADS, 128).to(device)

        def score_mod(score, b, h, i, j, bias=bias):
            return 5 * torch.tanh(score / 5) + bias[h, (j - i) // 3] + (j - i) % 5 * 0.25

        def keeps(b, h, i, j, ids=ids):
            return (ids[b, i] == ids[b, j]) & ~(j > i + 9)

        blocks = pytorch.create_block_mask(keeps, 2, None, length, length, device, BLOCK_SIZE=64)
        output, aux = flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=pytorch.AuxRequest(lse=True)
        )
        for found, wanted in zip((output, aux.lse), written_out(q, k, v, score_mod, keeps), strict=True):
            assert_close(found, wanted)
        assert output.stride() == q.stride()
    assert len(calls) == 3 and len({call.description for call in calls}) == 1


def test_blocks_hide_keys_and_a_full_block_ignores_mask_mod(device, calls):
    q, k, v = operands(device, 256, 1100, batch=1)
    lists = [[1, 2], [[8, 0], [3, 1]], [2, 0], [[5, 2], [0, 0]]]
    lists = [torch.tensor(item, dtype=torch.int32, device=device)[None, None] for item in lists]
    lists[1::2] = [torch.nn.functional.pad(indices, (0, 7)) for indices in lists[1::2]]
    blocks = pytorch.BlockMask.from_kv_blocks(*lists, 128, lambda b, h, i, j: (i + j) % 3 == 0, (256, 1100))

    def keeps(b, h, i, j):
        is_partial = torch.where(i < 128, j // 128 == 8, (j // 128 == 1) | (j // 128 == 3))
        return is_partial & ((i + j) % 3 == 0) | (i < 128) & ((j // 128 == 2) | (j // 128 == 5))

    assert_close(flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), written_out(q, k, v, keeps=keeps)[0])
    assert len(calls) == 1


@torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=True)  # As torch 2.11 has it.
def test_a_number_in_a_closure_may_change(device, calls):
    q, k, v = operands(device, 20, 40, kv_heads=HEADS)
    for window, gain in ((3, 0.5), (7, 1.5), (12, 0.25)):

        def score_mod(score, b, h, i, j, window=window, gain=gain):
            return torch.where((i - j).abs() <= window, score * gain, -torch.inf)

        assert_close(flex_attention(q, k[:1], v[:1], score_mod), written_out(q, k[:1], v[:1], score_mod)[0])
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("function", "backend"),
    [(pytorch.flex_attention, "rockgen"), (flex_attention, "rockgen"), (flex_attention, "eager")],
)
def test_it_runs_on_our_kernels_inside_a_compiled_model(device, calls, function, backend):
    q, k, v = operands(device, 48, 48, kv_heads=HEADS)
    slopes = torch.rand(HEADS).to(device)

    def score_mod(score, b, h, i, j):
        return score - slopes[h] * (i - j).abs()

    def model(q, k, v):
        return function(q * 2, k, v, score_mod).transpose(1, 2).view(2, 48, -1)

    output = torch.compile(model, backend=backend, fullgraph=backend == "rockgen")(q, k, v)
    assert_close(output, written_out(q * 2, k, v, score_mod)[0].transpose(1, 2).flatten(2))
    assert len(calls) == 1


@pytest.mark.parametrize("decomposes", [False, True])
def test_it_runs_on_our_kernels_after_export(calls, decomposes):
    q, k, v = operands("cpu", 48, 48, kv_heads=HEADS)

    def keeps(b, h, i, j):
        return i // 20 == j // 20

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Buffer(torch.rand(HEADS))
            self.blocks = pytorch.create_block_mask(keeps, None, None, 48, 48, "cpu")

        def score_mod(self, score, b, h, i, j):
            return score - self.slopes[h] * (i - j).abs()

        def forward(self, q, k, v):
            return pytorch.flex_attention(q, k, v, self.score_mod, self.blocks)

    model = Model()
    program = torch.export.export(model, (q, k, v))
    module = (program.run_decompositions() if decomposes else program).module()
    (finding,) = rockgen.torch.rewrite_flex_attention(module)
    assert finding.reason is None
    output = (torch.compile(module, backend="rockgen") if decomposes else module)(q, k, v)
    assert_close(output, written_out(q, k, v, model.score_mod, keeps)[0])
    assert len(calls) == 1


def test_a_compiled_model_warns_of_what_stays_with_pytorch(calls, caplog):
    q, k, v = operands("cpu", 8, 8, kv_heads=HEADS)

    def score_mod(score, b, h, i, j):
        return torch.atan(score)

    output = torch.compile(pytorch.flex_attention, backend="rockgen")(q, k, v, score_mod)
    assert_close(output, written_out(q, k, v, score_mod)[0])
    assert not calls and "stays with PyTorch" in caplog.text and "aten.atan" in caplog.text
    (finding,) = rockgen.torch.explain(pytorch.flex_attention, q, k, v)
    assert finding.reason is None


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_cannot_be_translated_stays_with_pytorch_and_says_why(calls, caplog):
    q, k, v = operands("cpu", 8, 8, kv_heads=HEADS)

    def score_mod(score, b, h, i, j):
        return torch.atan(score)

    assert_close(flex_attention(q, k, v, score_mod), written_out(q, k, v, score_mod)[0])
    assert not calls and "aten.atan" in caplog.text
    (finding,) = rockgen.torch.explain(pytorch.flex_attention, q, k, v, score_mod)
    assert "aten.atan" in finding.reason
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(q, k[:, :1], v[:, :1])


@pytest.mark.gpu
def test_a_graph_replays_with_a_changed_table(request):
    device = "meta" if request.config.getoption("--compile-ahead") else "cuda"
    q, k, v = operands(device, 2048, 2048)
    ids = (torch.arange(2048) // 700).to(device)

    def score_mod(score, b, h, i, j):
        return torch.where(ids[i] == ids[j], score, -torch.inf)

    with rockgen.torch.target("sm_90a"):
        flex_attention(q, k, v, score_mod, enable_gqa=True)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = flex_attention(q, k, v, score_mod, enable_gqa=True)
        ids.copy_(torch.arange(2048) // 300 % 2)
        graph.replay()
        assert_close(output, written_out(q, k, v, score_mod)[0])


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_captured_tensors_and_the_lse_have_gradients(is_compiled, device, backward_calls):
    def keeps(b, h, i, j):
        return (j <= i) & (j > i - 20)

    def score_mod(table, gain):
        return lambda score, b, h, i, j: torch.tanh(score) * gain + table[h, i - j]

    def ours(q, k, v, *captured):
        lse = pytorch.AuxRequest(lse=True)
        output, aux = flex_attention(q, k, v, score_mod(*captured), blocks, enable_gqa=True, return_aux=lse)
        return output, aux.lse

    blocks = pytorch.create_block_mask(keeps, None, None, 40, 40, device, BLOCK_SIZE=32)
    inputs = [item.requires_grad_() for item in operands(device, 40, 40, 1)] + leaves((HEADS, 64), (), device=device)
    function = torch.compile(ours, backend="rockgen") if is_compiled else ours
    assert_same_gradients(function, lambda *x: written_out(*x[:3], score_mod(*x[3:]), keeps), inputs, 1e-2)
    assert [len(call.gradients_of) for call in backward_calls] == [2]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 0

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize("cut", [torch.detach, lambda x: x.data, torch.no_grad()(torch.neg), Reversed.apply])
@pytest.mark.parametrize("trains", ["q", "gain", None])
def test_a_score_with_a_gradient_of_its_own_stays_with_pytorch(cut, trains, backward_calls, monkeypatch, caplog):
    monkeypatch.setattr(pytorch, "flex_attention", lambda *_, **__: "PyTorch's")  # It has no gradients on the CPU.
    caplog.set_level("DEBUG", "rockgen")
    q, k, v = operands("meta", 8, 8, kv_heads=HEADS)
    gain = torch.ones((), device="meta", requires_grad=trains == "gain")
    output = flex_attention(q.requires_grad_(trains == "q"), k, v, lambda score, *_: score + cut(score * gain))
    assert isinstance(output, str) == ("detaches a value" in caplog.text) == bool(trains)
