"""Times a Llama decode layer against PyTorch: `python -m support.layer_timing DIRECTORY BATCH...`.

Programs that the directory lacks are compiled first, which needs MLIR and no GPU.
"""

import sys
from pathlib import Path
from statistics import median

import torch

import rockgen
from support.layers import LlamaLayer

STEPS, REPLAYS = 10, 7


def layer_and_inputs(batch, device):
    with torch.device(device):
        layer = LlamaLayer(4096, 32, 8, 14336, window=1024).half().requires_grad_(False)
        return layer, layer.example(batch, length=2048, start=1500)


def compile_layer(batch):
    from torch_mlir import fx

    layer, inputs = layer_and_inputs(batch, "meta")
    weights = dict(layer.named_parameters())

    class WithWeightArguments(torch.nn.Module):
        def forward(self, *tensors):
            return torch.func.functional_call(layer, dict(zip(weights, tensors[6:], strict=True)), tensors[:6])

    examples = [torch.empty_like(tensor, device="cpu") for tensor in (*inputs, *weights.values())]
    return rockgen.compile(
        str(fx.export_and_import(WithWeightArguments(), *examples, output_type="tosa")), arch="sm_90a"
    )


def microseconds(step):
    step()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(STEPS):
            step()
    for _ in range(1 + REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / STEPS)
    return round(median(times[1:]), 1)


def time_layer(program, batch):
    layer, inputs = layer_and_inputs(batch, "cuda")
    layer.mutates, own = True, [*(tensor.clone() for tensor in inputs), *layer.parameters()]
    out, compiled = [torch.empty_like(own[0]), *own[4:6]], torch.compile(layer, dynamic=False)
    ours = microseconds(lambda: program(*own, out=out))
    torch.testing.assert_close(out, list(layer(*inputs)), rtol=0, atol=1e-2)
    inductor, eager = microseconds(lambda: compiled(*inputs)), microseconds(lambda: layer(*inputs))
    print(f"batch {batch}: rockgen {ours}, Inductor {inductor}, eager {eager} microseconds", flush=True)


if __name__ == "__main__":
    for batch in map(int, sys.argv[2:]):
        if not (path := Path(sys.argv[1]) / f"layer{batch}.rockgen").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            compile_layer(batch).save(path)
        if torch.cuda.is_available():
            time_layer(rockgen.load(path), batch)
