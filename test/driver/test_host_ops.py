"""The ops that no kernel takes, and the float64 reference."""

import ml_dtypes
import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.core.dtypes import DTYPES
from rockgen.driver import modules
from rockgen.passes.host_lowering import to_linalg
from rockgen.runtime.host_function import HostFunction
from rockgen.runtime.plan import HostStep
from support import small_kernels
from support.oracle import run_oracle
from support.small_kernels import T, add, graph

A, B = np.random.default_rng(0).integers(-99, 99, (2, 2, 64)).astype(np.float32)


def compiled(source):
    return rockgen.compile(source, arch="gfx942")


def function(argument, result, body):
    signature = f"(%x: tensor<{argument}>) -> tensor<{result}>"
    return f"func.func @f{signature} {{\n{body}\n  return %r : tensor<{result}>\n}}"


def shape(name, extents):
    rank = len(extents)
    values = f"dense<{extents}> : tensor<{rank}xindex>"
    return f"  {name} = tosa.const_shape {{values = {values}}} : () -> !tosa.shape<{rank}>\n"


def test_an_op_between_two_launches():
    program = compiled(small_kernels.with_host_op())
    np.testing.assert_array_equal(program(A, B), np.abs(A + B) + B)
    assert program.report["host_ops"] == ["tosa.abs"]


def test_reshapes_dead_ops_and_ops_on_constants_are_no_host_ops():
    body = f"""
  %flat = tensor.collapse_shape %a [[0, 1]] : {T} into tensor<128xf32>
{shape("%shape", [2, 64])}
  %back = tosa.reshape %flat, %shape : (tensor<128xf32>, !tosa.shape<2>) -> {T}
  %dead = tosa.exp %b : ({T}) -> {T}
  %minus = "tosa.const"() <{{values = dense<-3.0> : {T}}}> : () -> {T}
  %three = tosa.abs %minus : ({T}) -> {T}
"""
    program = compiled(graph(body + add("%r", "%back", "%three")))
    np.testing.assert_array_equal(program(A, B), A + 3)
    assert program.report["host_ops"] == [] and len(program.plan.steps) == 1


def test_a_value_that_later_steps_use_is_computed_once():
    body = f"  %e = tosa.abs %a : ({T}) -> {T}\n  %m = tosa.add %e, %e : ({T}, {T}) -> {T}\n" + add("%s", "%m", "%b")
    program = compiled(graph(body + f"  %r = tosa.sub %s, %e : ({T}, {T}) -> {T}\n"))
    np.testing.assert_array_equal(program(A, B), np.abs(A) + B)
    assert [step.source.count("math.absf") for step in program.plan.steps if isinstance(step, HostStep)] == [1, 0]


def test_each_result_has_its_own_memory():
    body = add("%s", "%a", "%b") + f"  %c = arith.constant dense<1.0> : {T}\n"
    results = compiled(graph(body, "%s, %s, %a, %c"))(A, B)
    for result, expected in zip(results, (A + B, A + B, A, np.ones_like(A)), strict=True):
        np.testing.assert_array_equal(result, expected)
    assert len({array.ctypes.data for array in (*results, A)}) == 5


def test_a_region_that_captures_values_and_a_call():
    source = """
func.func private @twice(%x: tensor<2xf32>) -> tensor<2xf32> {
  %r = arith.addf %x, %x : tensor<2xf32>
  return %r : tensor<2xf32>
}
func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %y = call @twice(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %r = scf.for %i = %zero to %three step %one iter_args(%sum = %x) -> tensor<2xf32> {
    %next = arith.addf %sum, %y : tensor<2xf32>
    scf.yield %next : tensor<2xf32>
  }
  return %r : tensor<2xf32>
}"""
    x = np.float32([1, 2])
    assert compiled(source)(x).tolist() == [7, 14]
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_narrow_floats_are_summed_in_f32_and_rounded_where_the_graph_casts(name, dtype):
    total = f"%r = tosa.reduce_sum %x {{axis = 0 : i32}} : (tensor<4096x{name}>) -> tensor<1x{name}>"
    result = compiled(function(f"4096x{name}", f"1x{name}", total))(np.ones(4096, dtype))
    assert result.dtype == dtype and result[0] == 4096

    there = f"%n = tosa.cast %x : (tensor<3xf32>) -> tensor<3x{name}>\n"
    there += f"%a = tosa.abs %n : (tensor<3x{name}>) -> tensor<3x{name}>\n"
    source = function("3xf32", "3xf32", there + f"%r = tosa.cast %a : (tensor<3x{name}>) -> tensor<3xf32>")
    x = np.float32([1 / 3, 1000.1, 0.1])
    np.testing.assert_array_equal(compiled(source)(x), x.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(run_oracle(source, [x]), x.astype(np.float64))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("f32", np.float32([1.5, -2, 3, 4])),
        ("bf16", np.array([1.5, -2, 3, -np.inf], ml_dtypes.bfloat16)),
        ("f16", np.float16([1.5, -2, 3, -np.inf])),
        ("i1", np.array([True, False, False, True])),
        ("i64", np.int64([2**40, -2, 3, 4])),
    ],
)
def test_constants_in_resources(name, values):
    type_ = f"tensor<4x{name}>"
    body = f"""%c = "tosa.const"() <{{values = dense_resource<blob> : {type_}}}> : () -> {type_}
      %r = tosa.concat %x, %c {{axis = 0 : i32}} : ({type_}, {type_}) -> tensor<8x{name}>"""
    resources = f'{{-# dialect_resources: {{ builtin: {{ blob: "0x08000000{values.tobytes().hex()}" }} }} #-}}'
    result = compiled(function(f"4x{name}", f"8x{name}", body) + resources)(values[::-1])
    assert result.tobytes() == values[::-1].tobytes() + values.tobytes()


def test_slices_comparisons_and_library_functions():
    body = f"""{shape("%start", [0, 1])}{shape("%size", [2, 2])}
      %s = tosa.slice %x, %start, %size : (tensor<2x4xf32>, !tosa.shape<2>, !tosa.shape<2>) -> tensor<2x2xf32>
      %e = tosa.erf %s : (tensor<2x2xf32>) -> tensor<2x2xf32>
      %t = tosa.tanh %s : (tensor<2x2xf32>) -> tensor<2x2xf32>
      %r = tosa.greater %e, %t : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xi1>"""
    source, x = function("2x4xf32", "2x2xi1", body), np.float32([[0, 1, -1, 0], [0, -0.5, 0.5, 0]])
    assert compiled(source)(x).tolist() == run_oracle(source, [x]).tolist() == [[True, False], [False, True]]


def test_the_reference_computes_in_float64():
    source = function("2xf16", "2xf16", "%r = tosa.exp %x : (tensor<2xf16>) -> tensor<2xf16>")
    np.testing.assert_allclose(run_oracle(source, [np.float16([1, 20])]), np.exp([1.0, 20.0]), rtol=1e-14)
    with pytest.raises(rockgen.RockgenError, match=r"input 0 must have shape \[2\]"):
        run_oracle(source, [np.zeros(3)])


def test_an_op_that_upstream_cannot_lower_is_named():
    custom = 'tosa.custom %x {domain_name = "d", implementation_attrs = "", operator_name = "o"}'
    with pytest.raises(rockgen.RockgenError, match=r"<input>:2:6: .*tosa\.custom"):
        compiled(function("2xf32", "2xf32", f"%r = {custom} : (tensor<2xf32>) -> tensor<2xf32>"))


@pytest.mark.parametrize("name", ["f8E4M3FN", "f8E5M2FNUZ"])
def test_the_host_rounds_to_fp8(name):
    values = np.float32([2.0**power * step / 32 for power in (-16, -9, -7, 0, 5) for step in range(-64, 64)])
    wide, narrow = (f"tensor<{values.size}x{own}>" for own in ("f32", name))
    text = f"""func.func @f(%x: {wide}) -> {wide} {{
      %0 = tosa.cast %x : ({wide}) -> {narrow}
      %1 = tosa.cast %0 : ({narrow}) -> {wide}
      return %1 : {wide}
    }}"""
    with modules.opened(driver.read_source(text)) as module:
        to_linalg(module)
        (found,) = HostFunction(module)([values])
    np.testing.assert_array_equal(found, values.astype(DTYPES[name].numpy).astype("f4"))
