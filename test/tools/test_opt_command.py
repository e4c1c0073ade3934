import pytest

from rockgen.tools.opt_main import main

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
        ("other.mlir", "takes one input file"),
    ],
)
def test_mistakes_are_named(opt, flag, message):
    status, output, errors = opt(FUNCTION, flag)
    assert (status, output) == (1, "")
    assert message in errors
