"""Small ONNX models, ONNX's own node tests, and ONNX Runtime as the oracle."""

import importlib
import warnings
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rockgen

CONTRIB = "com.microsoft"


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` leaves one out. `ms.` stands for ONNX Runtime's domain."""
    names = [["" if name == "_" else name for name in text.split()] for text in (inputs, outputs)]
    return helper.make_node(op.removeprefix("ms."), *names, domain=CONTRIB * op.startswith("ms."), **attributes)


def declared(name, like):
    """`like` is an array, or its type and a shape that may hold names."""
    dtype, shape = like if isinstance(like, tuple) else (like.dtype, like.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model(nodes, inputs, outputs="y", stored=None, opset=23, functions=()):
    if isinstance(outputs, str):
        outputs = dict.fromkeys(outputs.split())
    graph = helper.make_graph(
        nodes,
        "main",
        [declared(*item) for item in inputs.items()],
        [onnx.ValueInfoProto(name=name) if like is None else declared(name, like) for name, like in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()],
    )
    opsets = [helper.make_opsetid(*item) for item in (("", opset), (CONTRIB, 1), ("local", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11, functions=functions)


def session(source):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(program, feeds):
    """A list of the results, from the inputs by their names."""
    results = program(*(feeds[argument.name] for argument in program.arguments))
    return list(results) if isinstance(results, tuple) else [results]


def assert_same(results, expected, tolerance=2e-5):
    assert len(results) == len(expected)
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)


def agreeing(source, *calls, arch="gfx942", tolerance=2e-5, **options):
    """The program, once it has given ONNX Runtime's results for each call, from kernels alone."""
    program, oracle = rockgen.compile(source, arch=arch, **options), session(source)
    assert program.report["host_ops"] == []
    for feeds in calls:
        assert_same(run(program, feeds), oracle.run(None, feeds), tolerance)
    return program


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@cache
def node_tests(module):
    """Those of one of ONNX's files of cases, which adds them to a list as it is imported."""
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    start, state = len(cases), np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"onnx.backend.test.case.node.{module}")
    np.random.set_state(state)
    return {case.name.removeprefix("test_"): case for case in cases[start:]}


def arrays_of(case):
    """The inputs and the expected results."""
    return [
        [numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item) for item in side]
        for side in case.data_sets[0]
    ]
