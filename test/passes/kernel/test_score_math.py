"""Each math op of the score region, against NumPy. With one key, LSE is the region's value."""

import math

import numpy as np
import pytest

import rockgen

ROWS = 256
GRAPH = """
!column = tensor<1x1x{rows}x1xf32>
!one = tensor<1x1x1x1xf32>
func.func @f(%q: !column, %k: !one, %y: !column) -> (!column, tensor<1x1x{rows}xf32>) {{
  %o:2 = "rock.attention"(%q, %k, %k, %q, %y) ({{
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x: f32, %z: f32):
    %r = {op} : f32
    "rock.yield"(%r) : (f32) -> ()
  }}) {{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 2>, resultSegmentSizes = array<i32: 1, 1>}}
    : (!column, !one, !one, !column, !column) -> (!column, tensor<1x1x{rows}xf32>)
  return %o#0, %o#1 : !column, tensor<1x1x{rows}xf32>
}}
"""
WIDE = np.concatenate([np.linspace(-12, 12, ROWS - 6), [0, 1e-6, -0.249, 0.251, 2.5, -3.5]])
POSITIVE = np.concatenate([np.geomspace(1e-30, 1e30, ROWS - 2), [1, 1.5]])
EXPONENTS = np.resize([0, 1, 2, 3, -1, -2], ROWS)


@pytest.mark.parametrize(
    ("op", "x", "function"),
    [
        ("math.exp %x", WIDE, np.exp),
        ("math.log %x", np.append(POSITIVE[1:], 1e-40), np.log),
        ("math.sqrt %x", POSITIVE, np.sqrt),
        ("math.rsqrt %x", POSITIVE, lambda x: x**-0.5),
        ("math.tanh %x", np.append(WIDE[2:], [200, -200]), np.tanh),
        ("math.erf %x", WIDE, np.vectorize(math.erf)),
        ("math.sin %x", WIDE * 1000, np.sin),
        ("math.cos %x", WIDE * 1000, np.cos),
        ("math.floor %x", WIDE, np.floor),
        ("math.ceil %x", WIDE, np.ceil),
        ("math.roundeven %x", WIDE, np.round),
        ("math.absf %x", WIDE, np.abs),
        ("math.powf %x, %z", WIDE + 0.01, lambda x: x**EXPONENTS),
        ("arith.divf %z, %x", POSITIVE, lambda x: EXPONENTS / x),
        ("arith.maximumf %z, %x", WIDE, lambda x: np.maximum(x, EXPONENTS)),
        ("arith.minnumf %z, %x", WIDE, lambda x: np.minimum(x, EXPONENTS)),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_an_op_keeps_the_accuracy_of_f32(arch, op, x, function):
    program = rockgen.compile(GRAPH.format(rows=ROWS, op=op), arch=arch)
    x, y = (values.astype(np.float32).reshape(1, 1, ROWS, 1) for values in (x, EXPONENTS))
    _, lse = program(x, np.ones((1, 1, 1, 1), np.float32), y)
    np.testing.assert_allclose(lse.ravel(), function(x.ravel().astype(np.float64)), rtol=4e-6, atol=5e-7)


def test_a_power_has_the_special_cases_of_c(arch):
    """A tanh keeps the infinite ones finite."""
    numbers = [0.0, 0.5, 1, 2, 2.5, 3, np.inf]
    numbers = np.float32([*numbers, *np.negative(numbers), 2.0**24 + 2, np.nan])
    x, y = (values.reshape(1, 1, ROWS, 1) for values in np.meshgrid(numbers, numbers))
    graph = GRAPH.replace("%r = {op}", "%p = math.powf %x, %z : f32\n%r = math.tanh %p").format(rows=ROWS)
    _, lse = rockgen.compile(graph, arch=arch)(x, np.ones((1, 1, 1, 1), np.float32), y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(lse.ravel(), np.tanh(np.float_power(x, y)).ravel(), rtol=4e-6, atol=5e-7)
