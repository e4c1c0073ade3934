"""The ops around an attention: as kernels against ONNX Runtime, and by ONNX's own node tests on the CPU."""

import pkgutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as cases

import rockgen
from rockgen import host
from rockgen.frontends.onnx.graph_walk import RULES
from support.onnx_models import agreeing, arrays_of, model, node, node_tests, normal

F32 = np.float32
BYTES = np.random.default_rng(0).integers(0, 256, 1024).astype(np.uint8)


def check(nodes, inputs, stored, *calls, **options):
    """All nodes are in one model, whose outputs are the names that start with `y`."""
    outputs = " ".join(name for item in nodes for name in item.output if name.startswith("y"))
    return agreeing(model(nodes, inputs, outputs, stored), *(calls or [inputs]), **options)


def test_shape_arithmetic_follows_the_sizes_of_each_call():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "rows"),
        node("Slice", "shape zeros twos", "leading"),
        node("Concat", "leading heads", "split", axis=0),
        node("Reshape", "x split", "parts"),
        node("Transpose", "parts", "y0", perm=[0, 2, 1, 3]),
        node("Range", "zero rows one", "places"),
        node("Concat", "leading minus", "wanted", axis=0),
        node("Equal", "wanted minus", "is_kept"),
        node("Where", "is_kept one wanted", "expanded"),
        node("Unsqueeze", "places minus", "column"),
        node("Expand", "column expanded", "y1"),
        node("Slice", "x minus end ones", "y2"),
        node("Slice", "x minus start ones back", "y3"),
        node("Trilu", "x one", "y4", upper=0),
        node("CumSum", "x one", "y5"),
    ]
    numbers = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "twos": [2], "minus": [-1], "heads": [2, -1]}
    stored = numbers | {"end": [2**63 - 1], "start": [-(2**63)], "back": [-2]}
    check(nodes, {"x": (F32, ["batch", "rows", 8])}, stored, {"x": normal(2, 5, 8)}, {"x": normal(3, 1, 8)})


def test_the_length_of_a_shortened_axis_is_never_minus_one():
    nodes = [
        node("Shape", "z", "start"),
        node("Slice", "x start end", "tail"),
        node("Shape", "tail", "shape"),
        node("Equal", "shape minus_one", "is_kept"),
        node("Where", "is_kept three shape", "sizes"),
        node("Expand", "three sizes", "y"),
    ]
    inputs, stored = {"x": (F32, ["total"]), "z": (F32, ["past"])}, {"three": [3], "end": [2**62], "minus_one": [-1]}
    check(nodes, inputs, stored, {"x": normal(7), "z": normal(2)})


def test_an_attention_over_a_shortened_axis_needs_its_length():
    nodes = [node("Slice", "x three end axis", "tail"), node("Attention", "tail tail tail")]
    stored = {"three": [3], "end": [2**62], "axis": [2]}
    source = model(nodes, {"x": (F32, ["batch", 2, "length", 8])}, stored=stored)
    with pytest.raises(rockgen.RockgenError, match=r"node 1 .* a higher least value"):
        rockgen.compile(source, arch="gfx942")
    assert len(agreeing(source, {"x": normal(2, 2, 9, 8)}, dims={"length": (4, 99)}).report["attentions"]) == 1


def test_the_tail_of_a_dynamic_axis():
    nodes = [node("Slice", "x three end axis", "tail"), node("Neg", "tail", "y0"), node("Softmax", "tail", "y1")]
    nodes += [node("Shape", "z", "start"), node("Slice", "x start end axis", "rest"), node("Neg", "rest", "y2")]
    inputs, stored = {"x": (F32, ["b", 2, "n", 8]), "z": (F32, ["m"])}, {"three": [3], "end": [2**62], "axis": [2]}
    check(nodes, inputs, stored, {"x": normal(2, 2, 9, 8), "z": normal(4)})


def test_onnx_runtimes_fused_ops():
    nodes = [
        node("ms.SkipLayerNormalization", "x skip gamma beta beta", "y0 _ _ y1"),
        node("ms.SkipSimplifiedLayerNormalization", "x skip gamma", "y2 _ _ y3", epsilon=0.1),
        node("SimplifiedLayerNormalization", "x gamma", "y4"),
        node("ms.FastGelu", "x beta", "fast"),
        node("ms.BiasGelu", "fast beta", "exact"),
        node("ms.QuickGelu", "exact", "y5"),
        node("ms.RotaryEmbedding", "x start cos sin", "y6", interleaved=1),
        node("ms.RotaryEmbedding", "x ids cos sin", "y7", num_heads=2, rotary_embedding_dim=4),
    ]
    inputs = {"x": normal(2, 3, 16), "skip": normal(2, 3, 16, seed=1), "start": np.array([4])}
    stored = {"gamma": normal(16), "beta": normal(16, seed=1), "cos": normal(9, 2), "sin": normal(9, 2, seed=1)}
    check(nodes, inputs | {"ids": np.array([[0, 1, 8], [5, 2, 2]])}, stored)


@pytest.mark.full
def test_an_optimised_encoders_embedding_and_product():
    nodes = [
        node("ms.EmbedLayerNormalization", "ids mask words places kinds gamma gamma mask", "y0 y1"),
        node("ms.FusedMatMul", "y0 y0", "y2", transB=1, alpha=0.25),
    ]
    inputs = {"ids": np.array([[3, 0, 6], [1, 1, 2]], np.int32), "mask": np.array([[1, 1, 0], [1, 0, 0]], np.int32)}
    check(nodes, inputs, {"words": normal(7, 8), "places": normal(5, 8), "kinds": normal(2, 8), "gamma": normal(8)})


@pytest.mark.parametrize("bits", [4, *(pytest.param(bits, marks=pytest.mark.full) for bits in (2, 8))])
def test_weights_of_a_few_bits(bits):
    sizes = {"K": 40, "N": 6, "block_size": 16, "bits": bits}
    nodes = [
        node("ms.MatMulNBits", "x b scales zeros _ bias", "y0", **sizes),
        node("ms.MatMulNBits", "x b scales", "y1", **sizes),
        node("ms.GatherBlockQuantized", "table ids scales zeros", "y2", block_size=16, bits=bits),
    ]
    packed, zeros = BYTES[: 36 * bits].reshape(6, 3, -1), BYTES[-6 * -(-3 * bits // 8) :].reshape(6, -1)
    stored = {"b": packed, "table": packed.reshape(6, -1), "zeros": zeros, "scales": normal(6, 3) / 2**bits}
    check(nodes, {"x": normal(2, 40), "ids": np.array([5, 0, -2])}, stored | {"bias": normal(6)}, tolerance=1e-4)


@pytest.mark.full
def test_a_dynamically_quantised_product():
    nodes = [node("DynamicQuantizeLinear", "x", "bytes y0 zero"), node("MatMulInteger", "bytes w zero shift", "y1")]
    stored = {"w": BYTES[:96].reshape(16, 6), "shift": BYTES[-6:]}
    check(nodes, {"x": (F32, ["rows", 16])}, stored, {"x": normal(3, 16)})


@pytest.mark.full
def test_convolutions_of_patches_and_of_speech():
    nodes = [
        node("Conv", "image patch bias", "y0", strides=[4, 4]),
        node("Conv", "sound taps bias", "y1", strides=[2], pads=[2, 1], dilations=[2], group=2),
    ]
    inputs = {"image": (F32, ["batch", 3, "height", 8]), "sound": (F32, ["batch", 4, "time"])}
    stored = {"patch": normal(6, 3, 4, 4), "taps": normal(6, 2, 3), "bias": normal(6)}
    check(nodes, inputs, stored, {"image": normal(2, 3, 13, 8), "sound": normal(2, 4, 11)})


def _with_constant_sizes(case):
    """A node test gives shapes and axes as inputs, where an exporter stores them."""
    source, arguments = onnx.ModelProto.FromString(case.model.SerializeToString()), []
    op = source.graph.node[0].op_type
    for number, (item, array) in enumerate(zip(source.graph.input, arrays_of(case)[0], strict=True)):
        is_size = array.dtype == np.int64 and array.size <= 8 and not op.startswith(("Gather", "Scatter"))
        if op in ("Range", "If", "ConstantOfShape") or (number and (is_size or op in ("CumSum", "Dropout"))):
            source.graph.initializer.append(numpy_helper.from_array(array, item.name))
        else:
            arguments.append(array)
    return source, arguments


# The host computes in f64, so it rounds neither to fp8 nor at a tie that only f32 has.
_ELSEWHERE = {"attention", "rotaryembedding", "tensorscatter", "cast", "castlike", "dynamicquantizelinear"}
_BY_THEIR_BODIES = {"elu", "softplus", "hardswish", "mish", "leakyrelu", "groupnormalization", "reducel2", "if"}
_BY_OTHER_NAMES = {"instancenorm"}
MODULES = [
    item.name
    for item in pkgutil.iter_modules(cases.__path__)
    if item.name.replace("_", "") in {*map(str.lower, RULES), *_BY_THEIR_BODIES, *_BY_OTHER_NAMES} - _ELSEWHERE
]


@pytest.mark.full
@pytest.mark.parametrize("module", MODULES)
def test_a_node_test_is_refused_or_right(module):
    passed = 0
    for name, case in node_tests(module).items():
        if any(word in name for word in ("expanded", "_e4m3", "_e5m2", "_seq", "_opt")):
            continue
        try:
            results = host.evaluate(*_with_constant_sizes(case))
        except rockgen.RockgenError:
            continue
        for result, wanted in zip(results, arrays_of(case)[1], strict=True):
            tolerance = 2e-2 if wanted.itemsize == 2 else 1e-4
            found = result.astype(wanted.dtype).astype(float)
            np.testing.assert_allclose(found, wanted.astype(float), tolerance, tolerance, err_msg=name, strict=True)
        passed += 1
    assert passed
