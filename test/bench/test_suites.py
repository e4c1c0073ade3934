"""The suites' shapes."""

from rockgen.bench.suites import SUITES, select_shapes


def test_a_name_stands_for_one_shape_in_all_suites():
    names = [shape.name for suite in SUITES for shape in select_shapes(suite)]
    assert len(set(names)) == len(names)
    assert len(select_shapes("models")) == len(list(SUITES["models"]())) >= 40


def test_a_baseline_runs_once_and_before_its_shapes():
    names = [shape.name for shape in select_shapes("serving", "fp8-per-token,fp8-decode-llama")]
    assert names == ["dynamic-decode-llama", "fp8-decode-llama", "fp8-per-token"]


def test_the_models_are_called_as_engines_call():
    for shape in select_shapes("models"):
        _, heads, _, depth = shape.arrays["q"].shape
        assert shape.problem.dynamic and shape.arrays["q"].strides[1:] == (depth, heads * depth, 1)
        assert {"flash3", "flashinfer-fa2", "flashinfer-fa3"} <= set(shape.peers)
