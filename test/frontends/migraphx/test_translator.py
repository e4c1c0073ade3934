"""A file in the migraphx dialect goes wherever TOSA does, and a faulty one gets a message with its place."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.dialect import parsing
from rockgen.frontends.graph_formats import parse_graph
from rockgen.frontends.migraphx.op_rules import RULES
from rockgen.frontends.migraphx.translator import to_tosa
from rockgen.tools import aot_main, opt_main, rockgen_main, tune_main
from rockgen.verify.harness import run_program
from support import fuzzing
from support.migraphx_text import DECODE, function

RUN_LINE = (
    "--clone-harness -fut decode_wrapper --arch gfx942 -kernel-pipeline=migraphx,highlevel -host-pipeline mhal -c -ph "
    "-targets gfx942 -rand 1 -rand_type float -rand_min_int 3 -rand_max_int 4 -rand_type_int_for_inputs=3 "
    "-RMS_threshold 0.01 -relDiff_threshold 0.000004 --verifier clone"
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "graph.txt").write_text(DECODE)
    return tmp_path / "graph.txt"


def test_a_decode_folds_whole_and_agrees_with_numpy(path):
    program = rockgen.compile(path, arch="gfx90a")
    assert program.name == "decode" and not program.report["host_ops"]
    random = np.random.default_rng(0)
    qkv, k, v = (random.normal(size=shape).astype("f2") for shape in ((2, 6, 1, 16), (2, 1, 12, 16), (2, 1, 12, 16)))
    last = np.array([[4], [11]], "i4")
    scores = qkv[:, :4].astype("f8") @ k.mT / 4
    weights = np.exp(scores) * (np.arange(12) <= last[:, :, None, None])
    wanted = weights / weights.sum(-1, keepdims=True) @ v
    got = program(qkv, k.ravel(), v, last)
    np.testing.assert_allclose(got.reshape(4, 2, 1, 16).swapaxes(0, 1), wanted, atol=3e-3)


def test_the_manual_lists_every_op_and_its_example_compiles():
    page = (Path(__file__).parents[3] / "docs" / "migraphx.md").read_text()
    assert all(f"`{name}`" in page for name in RULES)
    assert "rock.attention" in driver.emit(page.split("```")[1].removeprefix("mlir"), "rock")


def test_the_graphs_attributes_are_honoured():
    planned = driver.emit(DECODE, "gridwise")
    assert 'arch = "gfx90a"' in planned and "numCU = 110" in planned and "blockN = 16" in planned


def test_the_flags_of_a_run_line(path, capfd):
    assert rockgen_main.main([str(path), *RUN_LINE.split(), "-pi"]) == 0
    assert capfd.readouterr().out.endswith("input arg3, shape 2x1:\n[3,  3]\n[1 1 1]\n")
    assert rockgen_main.main([str(path), *RUN_LINE.replace("--verifier clone", "-pv").split()]) == 1
    assert capfd.readouterr().out == "[1 1 0]\n"


def test_the_clone_verifier_fails_a_wrong_f16_result(path, capfd, monkeypatch):
    def off_in_one_place(program, inputs):
        (result,) = run_program(program, inputs)
        result.flat[5] += 0.03
        return [result]

    monkeypatch.setattr("rockgen.verify.graphs.run_program", off_in_one_place)
    assert rockgen_main.main([str(path), *RUN_LINE.split()]) == 1
    assert capfd.readouterr().out.endswith(" 0]\n")


@pytest.mark.parametrize("fp8", ["f8E4M3FN", "f8E5M2FNUZ"])
def test_the_reference_quantises_to_fp8(fp8, tmp_path):
    wide, narrow = "<16x16xf32, 16x1>", f"<16x16x{fp8}, 16x1>"
    lines = [
        f"%0 = migraphx.mul %a0, %a0 : {wide}, {wide} -> {wide}",
        f"%1 = migraphx.quantizelinear %0, %a1 : {wide}, {wide} -> {narrow}",
        f"%2 = migraphx.dot %a0, %a1 : {wide}, {wide} -> {wide}",
        f"%3 = migraphx.dequantizelinear %1, %2 : {narrow}, {wide} -> {wide}",
    ]
    (tmp_path / "f.mlir").write_text(function([wide] * 2, lines, {"%3": wide}))
    assert rockgen_main.main([str(tmp_path / "f.mlir"), "-arch", "gfx942", "-pv", "-relDiff_threshold", "1e-5"]) == 0


def test_the_other_commands(path, tmp_path, capfd):
    assert opt_main.main([str(path), "--migraphx-transform", "--migraphx-to-tosa", "--tosa-to-rock"]) == 0
    assert "lastValidKVIndex" in capfd.readouterr().out
    assert aot_main.main([str(path), "-arch", "gfx90a", "-name", "step", "-o", str(tmp_path)]) == 0
    assert "step" in (tmp_path / "step.h").read_text()
    assert rockgen_main.main([str(path), "--emit-tuning-key"]) == 0
    assert "-seq_len_k 12" in capfd.readouterr().out


@pytest.mark.full
def test_the_tuner(path, tmp_path):
    assert tune_main.main([str(path), "-arch", "gfx90a", "--space", "quick", "-o", str(tmp_path / "db.tsv")]) == 0
    assert "-seq_len_k 12" in (tmp_path / "db.tsv").read_text()


def test_pv_takes_unsigned_arguments_and_results(path, capfd):
    text = DECODE.replace("si32", "ui32").replace("{mhal.write_access})", ", !migraphx.shaped<2x1xui32, 1x1>)")
    end = "%9 = migraphx.neg %last : <2x1xui32, 1x1> -> <2x1xui32, 1x1>\nreturn %8, %9 : \\1, <2x1xui32, 1x1>"
    path.write_text(re.sub("return %8 : (.*)", end, text))
    assert rockgen_main.main([str(path), "-arch", "gfx942", "-pv"]) == 0
    assert capfd.readouterr().out == "[1 1 1]\n[1 1 1]\n"


def test_the_generic_form_of_an_op_means_the_same():
    types = ["<2x2xsi8, 2x1>", "<2x2xf32, 2x1>"] * 2
    custom = "migraphx.quant_dot %a0 scaled by %a1, %a2 scaled by %a3 : {} scaled by {}, {} scaled by {} -> {}"
    generic = '"migraphx.quant_dot"(%a0, %a2, %a1, %a3) <{{operandSegmentSizes = array<i32: 1, 1, 1, 1>}}> : '
    lines = custom.format(*types, types[1]), (generic + "({0}, {0}, {1}, {1}) -> {1}").format(*types)
    first, second = (driver.emit(function(types, [f"%r = {line}"], {"%r": types[1]}), "tosa") for line in lines)
    assert first == second


def test_a_test_harness_is_passed_over():
    wrapper = """func.func @decode_wrapper(%a: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
      %token, %results:2 = mhal.launch @decode (%a) : (tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>)
      mhal.await %token : !mhal.token
      return %results#0, %results#1 : tensor<2xf32>, tensor<2xf32> }"""
    copy = DECODE.replace("module attributes {", "module @__xmodule_ attributes {mhal.module, ")
    copy = copy.replace('kernel = "mixr"', "kernel, original_func = @decode")
    assert driver.emit(f"module {{ {DECODE} {wrapper} {copy} }}", "tosa") == driver.emit(DECODE, "tosa")


def test_tosa_that_only_mentions_the_dialect_stays_tosa():
    text = """// %0 = migraphx.abs %a : !migraphx.shaped<2xf32, 1>
    func.func @f(%a: tensor<2xf32>) -> tensor<2xf32> attributes {from = "= migraphx.abs"} {
      %0 = tosa.abs %a : (tensor<2xf32>) -> tensor<2xf32> loc("migraphx.abs")
      return %0 : tensor<2xf32> }"""
    assert "tosa.abs" in driver.emit(text, "tosa")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("migraphx.mul", "migraphx.convolution", "the op migraphx.convolution is not supported"),
        ("migraphx.softmax", "migraphx.softmx", "did you mean migraphx.softmax?"),
        ("migraphx.mul %0, %scale", "migraphx.attention %0 { ^bb0 }", "the op migraphx.attention is not supported"),
        ("%1 = migraphx.mul", "%t, %1 = mhal.launch @f", "the op mhal.launch is not supported"),
        ("%0, %scale :", "%0 %scale :", "migraphx.mul: expected "),
        ("%0, %scale :", "%0, %other :", "migraphx.mul: %other is not defined"),
        ("%scale = ", "%low = ", "%low is defined twice"),
        ("<1xf16, 1> -> <2x4", "<2xf16, 1> -> <2x4", "%scale is 1xf16, but its type says 2xf16"),
        ("%6{axis = 3", "%6{axis = 4", "migraphx.softmax: there is no axis 4 among 4"),
        ("%6{axis = 3 : i64}", "%6", "the attribute axis must be an integer"),
        ("10, 11]>", "10]>", "migraphx.literal: it is no tensor<12xsi32>"),
        ("dense<0xFC00>", "dense<0xFC000>", "0xFC000 does not fit in f16"),
        ("dense<0xFC00>", "dense_resource<__elided__>", "print the graph with its constants in place"),
        ("<2x1xsi32, 1x1>)", "<?x1xsi32, 1x1>)", "%last: !migraphx.shaped<?x1xsi32,1x1> is dynamic"),
        ("<2x1xsi32, 1x1>)", "<2x1xf4E2M1FN, 1x1>)", "the element type f4E2M1FN is not supported"),
        ("<2x1xsi32, 1x1>)", "<2x1xsi32, 1>)", "has 2 axes but 1 strides"),
        ("<2x1xsi32, 1x1>)", "<2x2xsi32, 1x1>)", "axes 0 and 1 overlap in memory"),
        ("<2x1xsi32, 1x1>)", f"<2x{2**61}xsi32, 1x2>)", "2^62 elements or more"),
        ("<2x1xsi32, 1x1>)", f"<{'1x' * 17}si32, 1>)", "17 axes, over the limit of 16"),
    ],
)
def test_a_fault_is_named_with_its_place(old, new, message):
    with pytest.raises(rockgen.RockgenError, match=re.escape(message)) as caught:
        driver.emit(DECODE.replace(old, new, 1), "tosa")
    assert re.match(rf"<input>:{DECODE[: DECODE.index(old)].count(chr(10)) + 1}:\d+: ", str(caught.value))


def test_later_messages_point_into_the_file_too(path, capfd):
    path.write_text(DECODE.replace("axis = 3", "axis = 1"))
    assert opt_main.main([str(path), "--tosa-to-rock"]) == 0
    line = DECODE[: DECODE.index("migraphx.dot %7")].count("\n") + 1
    assert f"{path}:{line}:10: remark: " in capfd.readouterr().err
    path.write_text(DECODE.replace("axis = 3", "axis = 9").replace("    %7", "// expected-error @+1 {{no axis 9}}\n%7"))
    assert opt_main.main([str(path), "-verify-diagnostics"]) == 0


def test_a_file_that_is_cut_short_is_refused():
    for length in range(DECODE.index("{mhal.read"), len(DECODE) - 2, 29):
        with pytest.raises(rockgen.RockgenError, match=r"<input>:\d+:\d+: "):
            to_tosa(DECODE[:length], "<input>")


def test_the_graph_limits_hold(monkeypatch):
    with pytest.raises(rockgen.RockgenError, match="nested over 256 deep"):
        driver.emit(DECODE.replace("[1]", "[" * 5000 + "]" * 5000), "tosa")
    monkeypatch.setattr(parsing, "MAX_OPS", 10)
    with pytest.raises(rockgen.RockgenError, match=r"<input>:2\d: the graph has over 10 ops"):
        driver.emit(DECODE + " ", "tosa")


@pytest.mark.parametrize("piece", ["loc(", "loc(()", "<", "dense<", '"', "#a", "1x", "%a,", " ", "a<", "=", "\\"])
def test_long_repeats_take_no_long_time(piece):
    start = time.process_time()
    for place in ("%0 = ", "{axes = ", "dense<", "<2x"):
        try:
            driver.emit(DECODE.replace(place, place + piece * 30_000, 1), "tosa")
        except rockgen.RockgenError as error:
            assert len(str(error)) < 1000
    assert time.process_time() - start < 3


def test_mutated_files(fuzz):
    fuzz(150, lambda random: fuzzing.mutated_text(random, DECODE), lambda text: driver.emit(text, "rock"))


def test_any_op_on_any_types(fuzz):
    """What the rules take is valid TOSA, so MLIR's verifier never complains of an op that the file lacks."""
    elements = ["f32", "f16", "bf16", "f64", "f8E4M3FN", "i1", "si8", "ui8", "i16", "si32", "ui32", "i64", "ui64"]
    shapes = ["2x2x{}, 2x1"] * 6 + ["{}", "1x{}, 0", "2x1x{}, 1x1", "2x4x{}, 1x2", "1x2x2x{}, 4x2x1"]

    def draw(random):
        name, shared = random.choice(sorted(RULES)), random.choice(elements)
        kinds = [
            random.choice([shared] * 3 + [random.choice(elements)])
            for _ in range(random.choice(RULES[name].counts) + 1)
        ]
        *types, result = (f"<{random.choice(shapes).format(kind)}>" for kind in kinds)
        axis = random.choice([0, 1, -1])
        attributes = f"axis = {axis}, axes = [{axis}], permutation = [1, 0], starts = [{axis}], ends = [2], alpha = 0.5"
        attributes += f", value = dense<1> : tensor<{shared}>"
        uses = ", ".join(f"%a{at}" for at in range(len(types)))
        line = f"%r = migraphx.{name}({uses}) {{{attributes}}} : ({', '.join(types)}) -> {result}"
        return function(types, [line], {"%r": result})

    def use(text):
        try:
            parse_graph(text, "<input>")
        except rockgen.RockgenError as error:
            assert "migraphx." in str(error), f"{error}\n{text}"
            raise

    with parsing.reading("<input>"):
        fuzz(1000, draw, use)
