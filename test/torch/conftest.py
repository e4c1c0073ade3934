"""A test that takes `device` runs on the CPU, where attention is emulated, and on a GPU if there is one."""

import contextlib
from types import SimpleNamespace

import pytest

import rockgen
from support import gpu

torch = pytest.importorskip("torch")
descriptions = pytest.importorskip("rockgen.torch.descriptions")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    is_ahead = request.param == "cuda" and request.config.getoption("--compile-ahead")
    if request.param == "cuda" and not is_ahead:
        gpu.cuda_torch()
    with rockgen.torch.target(gpu.ARCH) if is_ahead else contextlib.nullcontext():
        yield "cpu" if is_ahead else request.param


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()


def as_keywords(options):
    """A matched attention in the words of rockgen.attention. Its bias is a tensor that the score reads per key."""
    if "description" not in options:
        return options
    _, fixed, formulas = descriptions.read_description(options["description"])
    read = [options[name] for name in (formulas.score.inputs if formulas.score else ())]
    bias = next((tensor for tensor in read if tensor.dim() and tensor.shape[-1] > 1), None)
    return {**vars(formulas.masks), **fixed, **options, "formulas": formulas, "bias": bias}


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that ran our dynamic kernels."""
    made = []

    def record(function):
        def recorded(q, k, v, **options):
            result = function(q, k, v, **options)
            made.extend([] if q.is_meta else [SimpleNamespace(q=q, k=k, v=v, **as_keywords(options))])
            return result

        return recorded

    for name in ("attention", "linear_attention"):
        monkeypatch.setattr(rockgen, name, record(getattr(rockgen, name)))
    monkeypatch.setattr(descriptions, "described_attention", record(descriptions.described_attention))
    return made


@pytest.fixture
def backward_calls(inference, monkeypatch):
    """Turns gradients on, and gives the keywords of each call that ran our backward kernels."""
    made = []

    def record(function):
        def recorded(d_out, *arrays, **options):
            results = function(d_out, *arrays, **options)
            made.extend([] if d_out.is_meta else [SimpleNamespace(d_out=d_out, **options)])
            return results

        return recorded

    monkeypatch.setattr(rockgen, "attention_backward", record(rockgen.attention_backward))
    monkeypatch.setattr(descriptions, "described_backward", record(descriptions.described_backward))
    with torch.enable_grad():
        yield made
