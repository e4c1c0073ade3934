"""The files in format1/ were written by the last release that had rock IR format 1, from the problems below."""

from dataclasses import replace
from pathlib import Path

import pytest
from torch_mlir import ir

import rockgen
from rockgen import dialect, driver
from rockgen.tools import opt_main, rockgen_main
from rockgen.verify.data import problem_inputs, scalars_of
from rockgen.verify.problems import check_results

FORMAT_1 = Path(__file__).parent / "format1"
SIZES = {"g": 2, "num_heads_q": 2, "seq_len_q": 3, "seq_len_k": 32, "head_dim_qk": 16, "head_dim_v": 16}
BASE = rockgen.Problem(**SIZES, last_valid_kv_index=[20, 7])
WINDOW = replace(BASE, sliding_window_look_back=5)
PAGED = replace(BASE, page_size=16, sinks=True, alibi=True, with_attn_bias=True, kv_type="e4m3fnuz", kv_scale="tensor")


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_1.iterdir()))
def test_format_1_compiles_and_runs(name):
    problem = PAGED if name.startswith("paged") else WINDOW
    program = rockgen.compile(FORMAT_1 / name, arch="gfx942")
    arrays = inputs = problem_inputs(problem)
    scalars = {name: value for name, value in scalars_of(problem).items() if name.endswith("_scale")}
    if problem.dynamic:
        named = dict(zip((argument.name for argument in problem.arguments), inputs, strict=True))
        arrays = [named[program.plan.buffers[index].name].copy() for index in program.plan.arguments]
    assert check_results(problem, inputs, [program(*arrays, **scalars)]).passed


@pytest.mark.parametrize("main", [opt_main.main, rockgen_main.main])
@pytest.mark.parametrize("name", ["paged.rock.mlir", "paged.rock.mlirbc"])
def test_the_commands_print_format_1_as_format_2(main, name, capsys):
    assert main([str(FORMAT_1 / name)]) == 0
    text = capsys.readouterr().out
    assert "extras" not in text
    assert "blockTable = %arg1, sinks = %arg7, keyScale = %arg26, valueScale = %arg27, scoreInputs = %0\n" in text
    assert "%0 = builtin.unrealized_conversion_cast %arg4, %arg5 :" in text
    module = ir.Module.parse(text, dialect.create_context())
    assert dialect.to_text(module).strip() == text.strip()


def test_a_context_of_ones_own_needs_the_dialects_parse():
    text, context = (FORMAT_1 / "paged.gridwise.mlir").read_text(), dialect.create_context()
    with pytest.raises(ir.MLIRError, match=r"format 1; open it with rockgen\.dialect\.parse"):
        ir.Module.parse(text, context)
    module = dialect.parse(text, context)
    *_, attention, _ = module.body.operations[0].body.blocks[0]
    assert list(attention.optional_operands) == ["lastValidKVIndex", "blockTable", "sinks", "keyScale", "valueScale"]
    assert len(attention.score_inputs) == 2


def test_errors_in_format_1_keep_their_lines():
    text = (FORMAT_1 / "window.rock.mlir").read_text()
    line = text[: text.index('"rock.attention"')].count("\n") + 1
    with pytest.raises(rockgen.RockgenError, match=rf"<input>:{line}:\d+: .*1 <= L < seq_len_k"):
        driver.emit(text.replace("LookBack = 5", "LookBack = 0"), "rock")
    with pytest.raises(rockgen.RockgenError, match=rf"<input>:{line}:\d+: .*undeclared"):
        driver.emit(text.replace('attention"(%', 'attention"(%no'), "rock")


@pytest.mark.parametrize("widths", [[], [8], [8, 16], [8, 16, 32, 32], [8, 16, 32, 64, 8]])
def test_a_launch_has_any_number_of_results(widths):
    with dialect.create_context() as context, ir.Location.unknown():
        module = ir.Module.create()
        types, ones = [ir.Type.parse(f"tensor<4xi{width}>") for width in widths], ir.DenseI64ArrayAttr.get([1, 1, 1])
        with ir.InsertionPoint(module.body):
            dialect.LaunchOp.build([], types, {"kernel": ir.SymbolRefAttr.get(["a", "b"]), "grid": ones, "block": ones})
        parsed = dialect.parse(str(module), context)
        assert [value.type for value in parsed.body.operations[0].outputs] == types
