"""No output and no verdict of the rockgen command passes off a part of a function as the whole."""

import numpy as np
import pytest

from rockgen.passes import parameters
from rockgen.tools.rockgen_main import main
from support.tosa_text import Inputs


@pytest.fixture
def rockgen(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        (tmp_path / "graph.mlir").write_text(text)
        return main(["graph.mlir", "-arch", "gfx942", *flags]), *capsys.readouterr()

    return run


def attend(q, k, v):
    return (q @ k.mT).softmax() @ v


def graph(results, name="main"):
    f = Inputs()
    f.name = name
    return f.text(*results(*f.qkv()))


@pytest.mark.parametrize("flags", ["-o x.hsaco", "--emit=binary -o x.bin", "--emit=asm -o x.s"])
@pytest.mark.parametrize(
    ("results", "reason"),
    [
        (lambda q, k, v: [attend(q, k, v).cast("f64").map("erf")], "ops outside the kernels (tosa.erf)"),
        (lambda q, k, v: [attend(q, k, v), k], "result 1 is a copy"),
        (lambda q, k, v: [k.slice(1, 0, 3).concat(q, axis=1)], "an update that starts from a copy"),
        (lambda q, k, v: [attend(q, k, v)] * 2, "result 1 is a copy"),
        (
            lambda q, k, v: [q.function.data(4, dtype="f64").map("abs")],
            "it has no kernel, only ops outside the kernels (tosa.abs)",
        ),
    ],
)
def test_kernels_that_are_not_the_whole_function_are_not_written(rockgen, tmp_path, flags, results, reason):
    status, _, errors = rockgen(graph(results), *flags.split())
    assert status == 1 and reason in errors and "--emit=program" in errors
    assert not list(tmp_path.glob("x.*"))


def test_a_constant_that_the_code_object_lacks_is_refused(rockgen, monkeypatch):
    monkeypatch.setattr(parameters, "MAX_EMBEDDED_BYTES", 64)
    text = graph(lambda q, k, v: [attend(q, k, v.function.const(np.cos(np.arange(96)).reshape(2, 6, 8), "f32"))])
    status, _, errors = rockgen(text, "-o", "x.hsaco")
    assert status == 1 and "a constant that a code object cannot hold (tensor<2x6x8xf32>" in errors


def test_a_function_without_a_kernel_fails_beside_one_that_has_one(rockgen):
    text = graph(lambda q, k, v: [q.function.data(4, dtype="f64").map("abs")], "plain") + graph(
        lambda *qkv: [attend(*qkv)]
    )
    status, output, errors = rockgen(text, "-pv")
    assert (status, output) == (1, "@plain:\n@main:\n[1 1 1]\n") and "no kernel was made for @plain" in errors
    assert rockgen(text, "-o", "x.hsaco")[0] == 1
    assert rockgen(text, "-o", "x.hsaco", "-fut", "main") == (0, "", "")
    status, _, errors = rockgen(text, "-ph", "-fut", "plain")
    assert status == 0 and "all of it runs on the host" in errors and "ran for" not in errors


def test_pv_says_why_a_softmax_was_not_taken(rockgen):
    status, output, errors = rockgen(graph(lambda q, k, v: [(q @ k.mT).softmax(axis=1) @ v]), "-pv")
    assert (status, output) == (0, "[1 1 1]\n")
    (remark,) = errors.splitlines()
    assert remark.startswith("rockgen: remark: graph.mlir:") and "softmax" in remark


def test_a_binary_of_several_kernels_says_so(rockgen):
    f = Inputs()
    text = f.text(attend(f.data(1, 1, 8), f.data(1, 256, 8), f.data(1, 256, 8)))
    status, _, errors = rockgen(text, "-o", "x.hsaco", "-perf_config", "splits=2")
    assert status == 0 and "@main takes 2 launches, in this order: main, main_merge" in errors


@pytest.mark.parametrize(("dtype", "heads"), [("i64", 1), ("i32", 12), ("i8", 2)])
def test_an_integer_mask_gets_zeros_and_ones_unless_a_range_is_given(rockgen, dtype, heads):
    f = Inputs()
    q, k, v = (f.data(2, heads, 8, 8) for _ in range(3))
    bias = (1 - f.argument(None, dtype, (2, 8)).cast("f32")) * float(np.finfo(np.float32).min)
    text = f.text((q @ k.mT + bias.reshape(2, 1, 1, 8)).softmax() @ v)

    def mask(*flags):
        status, output, errors = rockgen(text, "-pi", *flags)
        assert status == 0, errors
        return np.array(output.splitlines()[7].strip("[]").split(","), int).reshape(2, 8)

    assert all(set(row) == {0, 1} for row in mask("-pv"))
    assert set(mask("-rand_min_int", "2", "-rand_max_int", "3").flat) == {2}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_stock_bert_passes(rockgen):
    torch, fx, transformers = map(pytest.importorskip, ("torch", "torch_mlir.fx", "transformers"))
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, vocab_size=4, attn_implementation="eager")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = transformers.BertModel(config).encoder.layer[0]

        def forward(self, x, mask):
            result = self.layer(x, (1.0 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min)
            return result[0] if isinstance(result, tuple) else result

    torch.manual_seed(0)
    inputs = torch.zeros(2, 8, 32), torch.ones(2, 8, dtype=torch.int64)
    status, output, errors = rockgen(str(fx.export_and_import(Layer().eval(), *inputs, output_type="tosa")), "-pv")
    assert (status, output) == (0, "[1 1 1]\n"), errors
