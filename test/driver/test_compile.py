"""rockgen.compile and emit: sources, stages, options and errors."""

import json
import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from torch_mlir import ir

import rockgen
from rockgen.driver import STAGES, emit
from rockgen.runtime.device import find_device
from support.oracle import run_oracle
from support.processes import run_python

SMALL = rockgen.Problem(seq_len_q=2, seq_len_k=40, head_dim_qk=16, head_dim_v=16, last_valid_kv_index=[30])
LONG = replace(SMALL, seq_len_k=4096, return_lse=True)
ABS = "func.func @{}(%x: tensor<{t}>) -> tensor<{t}> {{\n  %r = tosa.abs %x : (tensor<{t}>) -> tensor<{t}>\n  return %r : tensor<{t}>\n}}\n"  # noqa: E501
without_gpu = pytest.mark.skipif(find_device() is not None, reason="the GPU found would be the target")


def inputs_of(problem):
    random = np.random.default_rng(0)
    return [random.normal(size=b.shape).astype(np.float16) / 2 for b in problem.arguments[:3]] + [np.int32([30])]


@pytest.fixture(scope="module")
def stages():
    return {stage: emit(SMALL, stage, arch="gfx942") for stage in STAGES}


def test_importing_rockgen_imports_nothing_heavy():
    code = "import rockgen; print({'numpy', 'torch', 'torch_mlir'} & set(sys.modules), 'compile' in dir(rockgen))"
    assert run_python(code) == "set() True"


def test_a_problem_names_its_buffers_and_matches_the_oracle(stages):
    program, inputs = rockgen.compile(SMALL, arch="gfx942"), inputs_of(SMALL)
    for ours, declared in zip(program.arguments + program.results, SMALL.arguments + SMALL.results, strict=True):
        assert (ours.name, ours.shape, ours.dtype) == (declared.name, declared.shape, declared.dtype)
    np.testing.assert_allclose(program(*inputs), run_oracle(SMALL, inputs), atol=1e-3)
    assert program.report == json.loads(stages["report"])
    assert (program.kernels[0].binary, program.kernels[0].assembly) == (stages["binary"], stages["asm"])


def test_the_report_says_what_the_assembly_says(stages):
    report = json.loads(stages["report"])
    (kernel,), (attention,) = report["kernels"], report["attentions"]
    assert [argument["name"] for argument in kernel["arguments"]] == ["q", "k", "v", "last_valid_kv_index", "o"]
    assert f".amdhsa_group_segment_fixed_size {kernel['lds_bytes']}\n" in stages["asm"]
    assert re.search(rf"\.vgpr_count: +{kernel['registers']}\n", stages["asm"]) and kernel["spills"] == 0
    assert attention["lastValidKVIndex"] and not attention["causal"] and report["host_ops"] == []


def test_an_nvidia_report_comes_from_ptxas():
    pytest.importorskip("triton")
    program = rockgen.compile(SMALL, arch="sm_90a")
    assert program.plan.report["kernels"][0]["registers"] is None
    assert 16 < program.report["kernels"][0]["registers"] <= 255


@pytest.mark.parametrize("stage", STAGES[:5])
def test_every_stage_compiles_to_the_same_code(stages, stage):
    assert emit(stages[stage], stage, arch="gfx942").strip() == stages[stage].strip()
    assert rockgen.compile(stages[stage], arch="gfx942").kernels[0].binary == stages["binary"]


def test_stages_and_targets_do_not_go_back(stages):
    with pytest.raises(rockgen.RockgenError, match="already at the gridwise stage"):
        emit(stages["gridwise"], "rock", arch="gfx942")
    with pytest.raises(rockgen.RockgenError, match="already planned for gfx942, not for gfx950"):
        rockgen.compile(stages["gpu"], arch="gfx950")


def test_a_module_and_its_context_are_left_alone(stages):
    with ir.Context() as context:
        module = ir.Module.parse(stages["tosa"])
        assert rockgen.compile(module, arch="gfx942").kernels[0].binary == stages["binary"]
        assert str(module) == stages["tosa"] and not context.is_dialect_loaded("rock")


@pytest.mark.parametrize(("split_kv", "kernels", "partials"), [(None, 2, 1), (1, 1, 1), (4, 1, 4)])
def test_split_kv_is_kept_to(split_kv, kernels, partials):
    problem = replace(LONG, split_kv=split_kv)
    program = rockgen.compile(problem, arch="gfx942")
    assert len(program.kernels) == kernels and bool(program.plan.workspaces) == (kernels == 2)
    assert program.results[1].shape == (partials, 2)
    assert "splitLength" not in emit(problem, "rock")


@without_gpu
@pytest.mark.parametrize(
    ("in_graph", "given", "expected"),
    [("gfx90a:xnack-", None, "gfx90a"), ("gfx90a", "gfx950", "gfx950"), ("##ARCH##", None, "gfx942")],
)
def test_the_choice_of_target(in_graph, given, expected):
    source = ABS.format("f", t="2xf32").replace("> {", f'> attributes {{rock.arch = "{in_graph}"}} {{', 1)
    assert rockgen.compile(source, arch=given).arch == expected


def test_several_functions(stages):
    attention = stages["tosa"].strip().removeprefix("module {").removesuffix("}")
    source = attention + attention.replace("@rock_attention", "@other") + ABS.format("plain", t="2xf64")
    with pytest.raises(rockgen.RockgenError, match=r"several functions \(rock_attention, other, plain\)"):
        rockgen.compile(source)
    assert rockgen.compile(source, function="plain")(np.float64([-1, 2])).tolist() == [1, 2]
    assert emit(source, "rock").count('"rock.attention"') == 2
    assert emit(source, "rock", function="other").count("func.func") == 1
    report = json.loads(emit(source, "report", arch="gfx942"))
    assert [item["function"] for item in report["attentions"]] == ["rock_attention", "other"]
    assert report["host_ops"] == ["tosa.abs"]


def test_a_note_about_a_hint_is_repeated_on_a_cache_hit(caplog, empty_cache):
    with caplog.at_level(logging.WARNING, "rockgen"):
        for _ in range(2):
            program = rockgen.compile(SMALL, arch="gfx942", perf_config="attn:v1:32,32,32,8,32,32,8,1")
    assert caplog.messages == program.report["notes"] * 2 != []


def test_errors_name_the_file_line_and_column(tmp_path):
    path = tmp_path / "my graph.mlir"
    path.write_text(ABS.format("f", t="2xf32").replace("tosa.abs %x", "tosa.abs %y"))
    with pytest.raises(rockgen.RockgenError, match=re.escape(f"{path}:2:17: use of undeclared SSA value")):
        rockgen.compile(path)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            ABS.format("f", t="?x4xf64"),
            {},
            "tosa.abs is in no kernel, and the host runs only ops whose sizes are static",
        ),
        (ABS.format("f", t="*xf32"), {}, "dynamic shape"),
        ("func.func @f(%x: f32) { return }", {}, "argument 0 of @f must be a tensor, got f32"),
        ("func.func @f(%x: tensor<2xi4>) { return }", {}, "element type i4"),
        (ABS.format("f", t="2xf32"), {"function": "g"}, "has no function 'g'; it has f"),
        ("", {}, "holds no function"),
        (b"ML\xefR\x0d", {}, "<input>: "),
        ("graph.mlir", {}, "pass pathlib.Path"),
        (42, {}, "the source must be .* got int"),
        (SMALL, {"arch": "gfx1"}, "unknown arch 'gfx1'; the known ones are .*gfx942"),
        (SMALL, {"arch": 942}, "arch must be a string"),
        (SMALL, {"num_cu": 0}, "num_cu must be a positive"),
        (SMALL, {"perf_config": "blokM=32"}, "did you mean blockM"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.compile(source, **options)


def test_there_is_no_binary_without_a_kernel():
    with pytest.raises(rockgen.RockgenError, match="it has no kernel"):
        emit(ABS.format("f", t="2xf64"), "binary")
