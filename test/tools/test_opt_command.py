import re

import pytest

from rockgen import Problem, driver
from rockgen.tools.opt_main import main

PROBLEM = Problem(seq_len_q=4, seq_len_k=16, head_dim_qk=8, head_dim_v=8, last_valid_kv_index=[3])
FUNCTION = "func.func @f(%x: f32) -> f32 {\n  %unused = arith.addf %x, %x : f32\n  return %x : f32\n}\n"
BROKEN = "func.func @f() -> f32 {\n  return %x : f32 COMMENT\n}\n"


@pytest.fixture
def opt(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        (tmp_path / "in.mlir").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(["in.mlir", *flags]), *capsys.readouterr()

    return run


def test_upstream_passes_run(opt):
    assert "arith.addf" in opt(FUNCTION)[1]
    assert "arith.addf" not in opt(FUNCTION, "--canonicalize=max-iterations=2")[1]


def test_a_function_pass_is_nested(opt):
    graph = "func.func @f(%x: tensor<2xf32>) {\n %y = tosa.exp %x : (tensor<2xf32>) -> tensor<2xf32>\n return\n}"
    assert "linalg.generic" in opt(graph, "--tosa-to-linalg")[1]


def test_utf16_and_bytecode_read_like_plain_text(opt, tmp_path):
    assert opt(FUNCTION, "-emit-bytecode", "-o", "out.mlirbc")[0] == 0
    assert opt((tmp_path / "out.mlirbc").read_bytes()) == opt(FUNCTION)
    assert opt(FUNCTION.replace("\n", "\r\n").encode("utf-16")) == opt(FUNCTION)
    status, _, errors = opt((tmp_path / "out.mlirbc").read_bytes()[:60])
    assert status == 1
    assert errors.startswith("rockgen-opt: error: in.mlir: this bytecode cannot be read")


def test_a_failure_keeps_the_old_output(opt, tmp_path):
    (tmp_path / "out.mlir").write_text("old")
    assert opt(BROKEN, "-o", "out.mlir")[0] == 1
    assert (tmp_path / "out.mlir").read_text() == "old"


@pytest.mark.parametrize(
    ("comment", "complaints"),
    [
        ("// expected-error {{undeclared SSA}}", []),
        ("", ["in.mlir:2:10: error: unexpected error: use of undeclared"]),
        ("// expected-error {{other text}}", ["unexpected error", 'expected error "other text" was not produced']),
        ("// expected-error @+1 {{undeclared}}", ["unexpected error", "was not produced"]),
        ("// expected-remark {{undeclared}}", ["unexpected error", "expected remark"]),
        ("// expected-error-re {{use {{(}} }}", ["invalid regular expression"]),
    ],
)
def test_verify_diagnostics(opt, comment, complaints):
    status, _, errors = opt(BROKEN.replace("COMMENT", comment), "-verify-diagnostics")
    assert status == bool(complaints)
    assert all(complaint in errors for complaint in complaints)


def test_an_expectation_on_valid_ir_fails(opt):
    assert opt("// expected-error @below {{anything}}\n" + FUNCTION, "-verify-diagnostics")[0] == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tosa-to-rok", "did you mean -tosa-to-rock?"),
        ("--split-input", "did you mean -split-input-file?"),
        ("--rock-to-gridwise=chip=gfx942", "has no option 'chip'; it has arch, perf-config"),
        ("--rock-to-gridwise=num-cu=many", "the option num-cu of --rock-to-gridwise takes an integer, got 'many'"),
        ("--rock-to-gridwise=arch=gfx000", "unknown arch 'gfx000'"),
        ("--cse=fast=1", "no such option fast"),
        ("--pass-pipeline=cse", "a pipeline has the form builtin.module(...)"),
        ("--pass-pipeline=builtin.module(gpu.module(tosa-to-rock))", "runs on the module or on its functions"),
        ("-mlir-print-ir-after=cs", "there is no such pass"),
        ("-mlir-elide-elementsattrs-if-larger=-1", "an integer that is not negative"),
        ("other.mlir", "takes one input file"),
    ],
)
def test_mistakes_are_named(opt, flag, message):
    status, output, errors = opt(FUNCTION, flag)
    assert (status, output) == (1, "")
    assert message in errors


@pytest.mark.parametrize(
    ("flags", "dumps"),
    [
        ("-mlir-print-ir-before-all", ["Before canonicalize", "Before cse"]),
        ("-mlir-print-ir-after-all", ["After canonicalize", "After cse"]),
        ("-mlir-print-ir-before=cse -mlir-print-ir-after=canonicalize", ["After canonicalize", "Before cse"]),
        ("-mlir-print-ir-after=cse,canonicalize -mlir-print-ir-after-change", ["After canonicalize"]),
        ("-mlir-print-ir-after-all -mlir-print-ir-after-change", ["After canonicalize"]),
        ("-mlir-print-ir-after-failure", []),
    ],
)
def test_the_ir_is_printed_around_passes(opt, flags, dumps):
    status, output, errors = opt(FUNCTION, "--canonicalize", "--cse", *flags.split())
    assert (status, re.findall(r"IR Dump (.*) //-", errors)) == (0, dumps)
    assert ("arith.addf" in errors) == ("Before canonicalize" in dumps)
    assert "IR Dump" not in output


def test_the_ir_is_printed_after_a_failure(opt):
    flags = "--cse", "--rock-to-gridwise=perf-config=blockM=3", "-mlir-print-ir-after-failure"
    status, _, errors = opt(driver.emit(PROBLEM, "rock"), *flags)
    assert (status, re.findall(r"IR Dump (.*) //-", errors)) == (1, ["After RockToGridwise Failed: rock-to-gridwise"])
    assert "lastValidKVIndex = " in errors


def test_prints_have_a_scope_and_may_go_to_files(opt, tmp_path):
    flags = "--pass-pipeline=builtin.module(func.func(cse))", "-mlir-print-ir-after-all"
    assert "//\nfunc.func" in opt(FUNCTION, *flags)[2]
    assert "//\nmodule" in opt(FUNCTION, *flags, "-mlir-print-ir-module-scope", "-mlir-disable-threading")[2]
    assert not opt(FUNCTION, *flags, "-mlir-print-ir-tree-dir=dumps")[2]
    assert "func.func" in (tmp_path / "dumps" / "0_cse.mlir").read_text()


def test_timing_lists_each_pass(opt):
    errors = opt(FUNCTION, "--tosa-to-rock", "--cse", "-mlir-timing")[2]
    assert re.findall(r"%\)  (.*)", errors) == ["Parser", "tosa-to-rock", "cse", "Output", "Total"]


def test_large_constants_and_resources_are_elided(opt):
    text = """%0 = arith.constant dense<[11, 12, 13]> : tensor<3xi32>
    %1 = arith.constant dense_resource<blob> : tensor<2xi32>
    {-# dialect_resources: {builtin: {blob: "0x040000000100000002000000"}} #-}"""
    assert "[11, 12, 13]" in opt(text, "-mlir-elide-elementsattrs-if-larger=3")[1]
    assert "[11, 12, 13]" not in opt(text, "-mlir-elide-elementsattrs-if-larger=2")[1]
    assert "0x04" in opt(text)[1]
    assert "0x04" not in opt(text, "-mlir-elide-resource-strings-if-larger=4")[1]


def test_our_passes_nest_under_functions(opt):
    text, passes = driver.emit(PROBLEM, "tosa"), "tosa-to-rock,rock-to-gridwise{arch=gfx950},cse,gridwise-to-gpu"
    text = text.strip().removesuffix("}") + text.partition("\n")[2].replace("@rock_attention", "@other")
    nested = opt(text, f"--pass-pipeline=builtin.module(func.func({passes}))")
    assert nested == opt(text, f"--pass-pipeline=builtin.module({passes})")
    assert re.findall(r"gpu.func @(\w+)", nested[1]) == ["rock_attention", "other"]
