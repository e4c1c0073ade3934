"""A Llama decoder layer and a BERT layer, as torch-mlir exports them, run in kernels alone."""

import pytest

import rockgen
from rockgen.tools.rockgen_main import main
from support import gpu

pytest.importorskip("torch_mlir")
layers = pytest.importorskip("support.layers")

NAMES = ["decode", "prefill", "bert"]


@pytest.mark.parametrize("name", NAMES)
def test_values(name, chip):
    text, inputs, wanted = layers.exported(name)
    program = rockgen.compile(text, arch=chip)
    assert program.report["host_ops"] == [] and program.report["not_taken"] == []
    assert [fused["scatter"] for fused in program.report["fused"]].count(True) == len(program.plan.in_place)
    assert len(program.plan.in_place) == len(wanted) - 1
    assert sum(bool(fused["reductions"]) for fused in program.report["fused"]) == 2
    layers.assert_close(program(*inputs), wanted)


@pytest.mark.parametrize("name", ["decode", pytest.param("bert", marks=pytest.mark.full)])
def test_the_command_verifies_it(name, tmp_path):
    (tmp_path / "layer.mlir").write_text(layers.exported(name)[0])
    assert main([str(tmp_path / "layer.mlir"), "-arch", "gfx942", "-pv"]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_cuda_graph_replays_it(name):
    text, inputs, wanted = layers.exported(name)
    program = rockgen.compile(text, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    tensors = [torch.zeros_like(torch.from_numpy(array), device="cuda") for array in inputs]
    out, graph = [torch.empty_like(tensors[0]), *tensors[4:]], torch.cuda.CUDAGraph()
    program(*tensors, out=out)
    with torch.cuda.graph(graph):
        program(*tensors, out=out)
    for tensor, array in zip(tensors, inputs, strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    layers.assert_close([tensor.cpu().numpy() for tensor in out], wanted)
