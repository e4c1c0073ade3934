"""A model goes wherever TOSA does, and a faulty one gets a message with its name and place."""

import inspect
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import helper

import rockgen
from rockgen import driver
from rockgen.dialect import parsing
from rockgen.driver import modules
from rockgen.frontends.graph_formats import parse_graph
from rockgen.frontends.onnx.graph_walk import RULES, to_tosa
from rockgen.passes.shape_inference import infer_shapes
from rockgen.tools import aot_main, opt_main, rockgen_main, tune_main
from support import fuzzing
from support.onnx_models import agreeing, model, node, node_tests, normal

F32 = np.float32
ROWS = {"x": (F32, ["rows", 32])}
STEP = model(
    [node("ms.GroupQueryAttention", "q k k past past_v last total", "y new_k new_v", num_heads=2, kv_num_heads=1)],
    {
        "q": (np.float16, ["batch size", "rows", 32]),
        "k": (np.float16, ["batch size", "rows", 16]),
        **dict.fromkeys(["past", "past_v"], (np.float16, ["batch size", 1, 48, 16])),
        "last": (np.int32, ["batch size"]),
        "total": (np.int32, []),
    },
    "y new_k new_v",
)
FIXED = ["-dims", "batch size=2,rows=1"]


@pytest.fixture
def path(tmp_path):
    onnx.save(STEP, tmp_path / "step.bin")
    return str(tmp_path / "step.bin")


def tosa_of(source, **dims):
    return driver.emit(driver.read_source(source, dims or None), "tosa")


def test_pv_at_sizes_of_its_own_or_the_users(path, capfd):
    assert rockgen_main.main([path, "-arch", "gfx942", "-pv", "-sizes", "rows=3"]) == 0
    output = capfd.readouterr()
    assert output.out.count("[1 1 1]") == 3 and "batch_size=2,rows=3" in output.err


def test_the_other_commands(path, tmp_path, capfd):
    assert opt_main.main([path, *FIXED, "--tosa-to-rock"]) == 0
    assert "lastValidKVIndex" in capfd.readouterr().out
    assert aot_main.main([path, *FIXED, "-arch", "gfx90a", "-name", "step", "-o", str(tmp_path)]) == 0
    assert "void *new_k" in (tmp_path / "step.h").read_text()
    assert aot_main.main([path, "-arch", "gfx90a", "-name", "any", "-o", str(tmp_path)]) == 0
    assert "int64_t rows;" in (tmp_path / "any.h").read_text()
    assert rockgen_main.main([path, *FIXED, "--emit-tuning-key"]) == 0
    assert "-seq_len_k 48" in capfd.readouterr().out


def test_c_parameters_keep_dotted_names(tmp_path):
    onnx.save(model([node("Neg", "past.0.key")], {"past.0.key": normal(4)}), path := tmp_path / "m.onnx")
    assert aot_main.main([str(path), "-arch", "gfx90a", "-name", "step", "-o", str(tmp_path)]) == 0
    assert "void *past_0_key" in (tmp_path / "step.h").read_text()


def test_a_dynamic_model_goes_on_from_its_printed_tosa(path, capfd):
    assert opt_main.main([path]) == 0
    assert "lastValidKVIndex" in driver.emit(capfd.readouterr().out, "rock")


@pytest.mark.full
def test_the_tuner(path, tmp_path):
    assert tune_main.main([path, *FIXED, "-arch", "gfx90a", "-o", str(tmp_path / "db.tsv")]) == 0
    assert "-seq_len_k 48" in (tmp_path / "db.tsv").read_text()


def test_dimensions_that_a_node_ties_become_one_and_a_call_is_checked():
    nodes = [
        node("Concat", "past x", "all", axis=0),
        node("Add", "all bias", "sum"),
        node("Shape", "x", "rows", end=1),
        node("Slice", "table zero rows", "places", name="positions"),
        node("Add", "x places", "z"),
        node("Neg", "sum"),
    ]
    inputs = {"past": (F32, ["past", 32]), **ROWS, "bias": (F32, ["total", 1])}
    source = model(nodes, inputs, "y z", {"table": normal(4, 32), "zero": [0]})
    program = agreeing(source, {"past": normal(2, 32), "x": normal(3, 32), "bias": normal(5, 1)})
    with pytest.raises(rockgen.RockgenError, match=r"bias must have shape \[5, 1\]"):
        program(normal(2, 32), normal(3, 32), normal(6, 1))
    with pytest.raises(rockgen.RockgenError, match=r"node 'positions' \(Slice\): its slice would leave -1"):
        program(normal(2, 32), normal(5, 32), normal(7, 1))


def test_dims_fixes_a_size_or_a_range():
    source = model([node("Neg", "x")], ROWS)
    assert "tensor<7x32xf32>" in tosa_of(source, rows=7)
    assert "rock.range = [2, 9]" in tosa_of(source, rows=(2, 9))
    assert len({driver.read_source(source, {"rows": size}).identity for size in (7, 8)}) == 2
    for dims, message in [({"row": 7}, "no input has a dimension 'row'.*'rows'"), ({"rows": -1}, "must be a size")]:
        with pytest.raises(rockgen.RockgenError, match=message):
            tosa_of(source, **dims)
    with pytest.raises(rockgen.RockgenError, match="ONNX model, which <input> is not"):
        rockgen.compile("func.func @f() { return }", dims={"rows": 1})


def test_dims_chooses_a_branch_by_an_input():
    source = model([node("If", "is_cached", **branches_on("x"))], {"is_cached": np.array([True]), **ROWS})
    assert "tosa.exp" in tosa_of(source, is_cached=1) and "tosa.exp" not in tosa_of(source, is_cached=0)
    assert "is_cached" not in tosa_of(source, is_cached=1)
    with pytest.raises(rockgen.RockgenError, match="its condition must be known"):
        tosa_of(source)


def branches_on(value):
    return {
        f"{name}_branch": helper.make_graph([node(op, value, name)], name, [], [onnx.ValueInfoProto(name=name)])
        for name, op in (("then", "Exp"), ("else", "Neg"))
    }


def function(name, nodes, **options):
    return helper.make_function("local", name, ["a"], ["b"], nodes, [helper.make_opsetid("", 23)], **options)


def call(name, given, result, **attributes):
    return helper.make_node(name, [given], [result], domain="local", **attributes)


def test_functions_branches_and_nodes_out_of_order():
    leaky = node("LeakyRelu", "a", "b")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    nodes = [
        node("If", "is_wide", **branches_on("soft")),
        node("Elu", "leaked", "soft"),
        call("Leak", "x", "leaked", slope=0.25),
        node("Shape", "x", "width", start=1),
        node("Greater", "width limit", "is_wide"),
    ]
    source = model(nodes, ROWS, stored={"limit": 40}, functions=[function("Leak", [leaky], attributes=["slope"])])
    x = normal(3, 32)
    np.testing.assert_allclose(
        rockgen.compile(source, arch="gfx942")(x), np.where(x > 0, -x, -np.expm1(x / 4)), 1e-5, 1e-6
    )


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    source, path = (
        model([node("Add", "x w")], {"x": normal(32, 32)}, stored={"w": normal(32, 32)}),
        tmp_path / "model/m.onnx",
    )
    onnx.save(source, path, save_as_external_data=True, location="m.data")
    return path


def test_external_weights_are_read_anew_when_they_change_and_never_printed(external):
    zeros = np.zeros((32, 32), F32)
    assert np.array_equal(rockgen.compile(external, arch="gfx942")(zeros), normal(32, 32))
    normal(32, 32, seed=1).tofile(external.with_suffix(".data"))
    assert np.array_equal(rockgen.compile(external, arch="gfx942")(zeros), normal(32, 32, seed=1))
    assert len(to_tosa(driver.read_source(external).content).text) < 1000


def test_a_model_and_its_weights_may_both_be_links_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert tosa_of(tmp_path / "snapshot/m.onnx") == tosa_of(external)


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("location", "../outside", "not in the model's own folder"),
        ("location", "{folder}/outside", "not in the model's own folder"),
        ("location", "link", "not in the model's own folder"),
        ("location", "gone", "'gone' is missing"),
        ("offset", "8", "lie outside 'm.data'"),
        ("offset", "x", "does not make a tensor"),
        ("length", "12", "takes 4096 bytes"),
    ],
)
def test_faulty_external_weights(external, tmp_path, field, text, message):
    (tmp_path / "outside").write_bytes(bytes(4096))
    external.with_name("link").symlink_to(tmp_path / "outside")
    source = onnx.load(external, load_external_data=False)
    next(item for item in source.graph.initializer[0].external_data if item.key == field).value = text.format(
        folder=tmp_path
    )
    external.write_bytes(source.SerializeToString())
    with pytest.raises(rockgen.RockgenError, match=rf"m\.onnx: initializer 'w': .*{message}"):
        rockgen.compile(external, arch="gfx942")


def test_external_weights_need_the_models_path(external):
    with pytest.raises(rockgen.RockgenError, match="must be given by its path"):
        tosa_of(external.read_bytes())


FAULTS = {
    r"node 'first' \(Det\): the op is not supported, nor are the model's com.microsoft.MoE": [
        node("Det", "x", "d", name="first"),
        node("ms.MoE", "d"),
    ],
    r"node 0 \(Softmax\): the attribute base is not supported": [node("Softmax", "x", base=2)],
    "the attribute axis must be int, got float": [node("Softmax", "x", axis=1.0)],
    "there is no axis 2 among 2": [node("Softmax", "x", axis=2)],
    "its input right is missing": [node("Add", "x")],
    "the value 'w' is not defined": [node("Add", "x w")],
    "depends on its own output": [node("Neg", "y", "z"), node("Neg", "z")],
    r"node 0 \(Reshape\): the shape must be known": [node("Reshape", "x n")],
    "must be equal, but they are 2 and 32": [node("Cast", "n", "f", to=1), node("Add", "x f")],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_has_its_place(message):
    with pytest.raises(rockgen.RockgenError, match=f"^<model>: .*{message}"):
        tosa_of(model(FAULTS[message], ROWS | {"n": np.array([1, 2])}))


def test_a_damaged_file_and_a_missing_extra(path, tmp_path, capfd, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(STEP.SerializeToString()[:200])
    assert rockgen_main.main([str(tmp_path / "cut.onnx")]) == 1
    assert "cut.onnx: this ONNX model is damaged" in capfd.readouterr().err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert rockgen_main.main([path]) == 1
    assert "step.bin is an ONNX model, and reading it needs the onnx extra" in capfd.readouterr().err


def test_small_files_cannot_ask_for_endless_work():
    def chain(first, op, count, last):
        steps = [
            node(op, f"t{at} t{at}", f"t{at + 1}", **({"axis": 0} if op == "Concat" else {})) for at in range(count)
        ]
        return [*first, *steps, last]

    twice = [function(f"F{at}", [call(f"F{at + 1}", "a", "t"), call(f"F{at + 1}", "t", "b")]) for at in range(60)]
    deep = [function(f"F{at}", [call(f"F{at + 1}", "a", "b")]) for at in range(500)]
    sizes = [node("Shape", "x", "rows", end=1), node("Add", "rows one", "t0")]
    bombs = {
        "over 1,000,000 ops": ([call("F0", "x", "y")], twice),
        "nested over": ([call("F0", "x", "y")], deep),
        "calls itself": ([call("F0", "x", "y")], [function("F0", [call("F0", "a", "b")])]),
        "too large": (chain([node("Neg", "x", "t0")], "Concat", 99, node("Neg", "t99")), []),
        "must be known": (chain(sizes, "Mul", 40, node("ConstantOfShape", "t40")), []),
        "a range of": ([node("Range", "one huge one")], []),
    }
    start = time.process_time()
    for message, (nodes, functions) in bombs.items():
        with pytest.raises(rockgen.RockgenError, match=message):
            tosa_of(model(nodes, ROWS, stored={"one": [1], "huge": [2**40]}, functions=functions))
    assert time.process_time() - start < 10


def read(source):
    try:
        module = parse_graph(driver.read_source(source).content, "<fuzzed>")
        list(map(infer_shapes, modules.functions(module)))
    except parsing.ir.MLIRError as error:
        raise rockgen.RockgenError(str(error)) from None


def test_fuzzed_bytes(fuzz):
    nodes = [node("MatMul", "x w", "p"), node("Reshape", "p shape", "h"), node("Elu", "h", alpha=0.5)]
    originals = STEP, model(nodes, ROWS, stored={"w": normal(32, 1), "shape": [1, -1]})

    def mutate(random):
        data = bytearray(random.choice(originals).SerializeToString())
        for _ in range(random.choice((1, 1, 2, 4))):
            at = random.randrange(1, len(data))
            data[at] = random.choice((random.randrange(256), random.randrange(16), data[at] ^ 1 << random.randrange(8)))
        return bytes(data)

    with parsing.reading("<fuzzed>"):
        fuzz(200, mutate, read)


def test_any_op_on_any_inputs(fuzz):
    def drawn(random, name):
        """Mostly alike, so that a rule gets past its first checks."""
        is_index = any(word in name for word in ("ax", "shape", "start", "end", "seq", "ind", "ids", "pads", "rep"))
        dtype = random.choice([np.int64 if is_index else F32] * 12 + [np.float16, np.int32, np.uint8, bool, np.float64])
        rank = random.choice((0, 1, 1, 1, 2) if is_index else (0, 1, 2, 2, 3, 3, 3, 4, 4))
        shape = [random.choice((2, 2, 2, 2, 2, 1, 4, 0)) for _ in range(rank)]
        if random.random() < (0.7 if is_index else 0.2):
            return np.array([number(random) for _ in range(np.prod(shape, dtype=int))]).astype(dtype).reshape(shape)
        return dtype, [random.choice((size, size, size, "n", "m")) for size in shape]

    def number(random):
        return random.choice(
            [*fuzzing.NUMBERS[:13], -(2**63), 2**63 - 1] if random.random() < 0.1 else (0, 1, 1, 1, 2, -1)
        )

    def mutate(random):
        op = random.choice(sorted(RULES))
        names, given, attributes = [], {}, {}
        for item in list(inspect.signature(RULES[op]).parameters.values())[1:]:
            is_given = item.default is item.empty or random.random() < (0.8 if "heads" in item.name else 0.2)
            if item.kind != item.KEYWORD_ONLY:
                names.append(item.name if is_given else "_")
                given |= {item.name: drawn(random, item.name)} if is_given else {}
            elif is_given:
                texts = "", "tanh", "circular", "PER_TENSOR", "ab,bc->ac", "...a,...a->..."
                kinds = {"int": number(random), "flo": float(number(random)), "str": random.choice(texts)}
                attributes[item.name] = kinds.get(item.annotation[:3], [number(random), number(random)])
        inputs = {name: like for name, like in given.items() if isinstance(like, tuple)}
        stored = {name: like for name, like in given.items() if name not in inputs}
        return model([node(op.replace("com.microsoft", "ms"), " ".join(names), **attributes)], inputs, stored=stored)

    with parsing.reading("<fuzzed>"), np.errstate(all="ignore"):
        fuzz(1000, mutate, read)


def changed_attention(random):
    """A valid one, with another size, type, attribute or input."""
    original = random.choice([STEP, random.choice([*node_tests("attention").values()][::2]).model])
    source = onnx.ModelProto.FromString(original.SerializeToString())
    op, inputs = source.graph.node[0], source.graph.input
    for _ in range(random.choice((1, 1, 2, 3))):
        tensor, number = random.choice(inputs).type.tensor_type, random.choice((0, 1, 1, 2, 3, 48, -1, 2**31, 2**62))
        dim = random.choice(tensor.shape.dim or [onnx.TensorShapeProto.Dimension()])
        match random.randrange(6):
            case 0:
                dim.dim_value = number
            case 1 | 2:
                dim.dim_param = random.choice("nm")
            case 3:
                tensor.elem_type = random.randrange(20)
            case 4:
                kinds = inspect.get_annotations(RULES[f"{op.domain}.{op.op_type}".removeprefix(".")])
                name = random.choice([name for name, kind in kinds.items() if kind.startswith(("int", "float"))])
                op.attribute.append(helper.make_attribute(name, number if "int" in kinds[name] else float(number)))
            case 5:
                op.input.extend([""] * random.choice((0, 0, 1, 5, 11)))
                op.input[random.randrange(len(op.input))] = random.choice(["", random.choice(inputs).name])
    return source


def test_changed_attentions_reach_rock_ir_or_are_refused(fuzz):
    fuzz(20, changed_attention, lambda source: driver.emit(source, "rock"))
