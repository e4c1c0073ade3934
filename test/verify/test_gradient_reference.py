"""The float64 gradients against PyTorch's autograd."""

import numpy as np
import pytest
import torch

from rockgen.core.dtypes import F32, I32
from rockgen.core.expr import KEY_INDEX, ROW_INDEX, SCALAR_OPS, load, lookup, product
from rockgen.core.spec import Score
from rockgen.frontends.backward_call import backward_call
from rockgen.passes.targets import DEFAULT_TARGET
from rockgen.runtime.readers import read_array
from rockgen.verify.backward_data import backward_inputs, gradients_of, poisoned_inputs
from rockgen.verify.data import DataOptions, logical
from rockgen.verify.gradient_reference import differentiate
from rockgen.verify.sweep import drawing
from support.autograd import autograd

S, X = product(), load(0, F32)
POSITIVE = S * S + X * X + 0.5
UNARY = {"absf": torch.abs, "roundeven": torch.round}
UNARY |= {name: getattr(torch, name) for name in ("ceil", "floor", "exp", "tanh", "erf", "sin", "cos")}
BINARY = {"subf": torch.sub, "maximumf": torch.maximum, "minimumf": torch.minimum}
BINARY |= {"maxnumf": torch.fmax, "minnumf": torch.fmin}
SCORES = {
    **{name: ((S + X).apply(f"math.{name}"), lambda s, x, f=f: f(s + x)) for name, f in UNARY.items()},
    **{name: (S.apply(f"arith.{name}", X), f) for name, f in BINARY.items()},
    **{
        name: (POSITIVE.apply(f"math.{name}"), lambda s, x, name=name: getattr(torch, name)(s * s + x * x + 0.5))
        for name in ("log", "sqrt", "rsqrt")
    },
    "negf": ((S * X).apply("arith.negf"), lambda s, x: -s * x),
    "divf": (S.apply("arith.divf", POSITIVE), lambda s, x: s / (s * s + x * x + 0.5)),
    "powf": (POSITIVE.apply("math.powf", X), lambda s, x: (s * s + x * x + 0.5) ** x),
    "select": (S.apply("math.sqrt").where(S.compare("ogt", 0), X), lambda s, x: torch.where(s > 0, s.abs().sqrt(), x)),
}


def arrays_of(problem, inputs):
    return logical(problem, dict(zip((array.name for array in problem.call.inputs), inputs, strict=True)))


@pytest.mark.parametrize("number", [*range(24), *(pytest.param(at, marks=pytest.mark.full) for at in range(24, 300))])
def test_the_features_crossed(number, monkeypatch):
    monkeypatch.setitem(drawing._BACKWARD_WORK, "amd", 2**20)
    problem = drawing.draw(1, number, [DEFAULT_TARGET], backward=True).problem
    inputs = poisoned_inputs(problem) if number % 2 else backward_inputs(problem, DataOptions())
    clean = {name: np.nan_to_num(array.astype(np.float64)) if array.dtype.kind in "fV" else array
             for name, array in arrays_of(problem, inputs).items()}  # fmt: skip
    for ours, wanted in zip(gradients_of(problem, inputs), autograd(problem, clean), strict=True):
        np.testing.assert_allclose(ours.values.reshape(wanted.shape), wanted, rtol=1e-6, atol=1e-6)
        assert not ours.allowance(is_random=True)[ours.terms == 0].any()


def check_score(score, formula, x):
    random = np.random.default_rng(0)
    given = {name: random.uniform(-1, 1, (1, 1, 6, 4)).astype(np.float32) for name in ("q", "k", "v", "d_out", "out")}
    given |= {"x": random.uniform(-1, 1, x).astype(np.float32), "lse": np.zeros((1, 1, 6), np.float32)}
    call = backward_call(given | {"gradients_of": ("x",), "scale": 1}, read_array, Score(score, ("x",)))
    found = differentiate(call.spec.at(call.scalars), lambda view: view.layout.read(given[view.buffer]))
    q, k, v, x = leaves = [torch.tensor(given[name], dtype=torch.float64, requires_grad=True) for name in "qkvx"]
    output = formula(q @ k.mT, x).softmax(-1) @ v
    wanted = torch.autograd.grad(output, leaves, torch.tensor(given["d_out"]).double())
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.values.reshape(theirs.shape), theirs, atol=1e-12)


@pytest.mark.parametrize("name", SCORES)
def test_the_derivative_of_each_op(name):
    check_score(*SCORES[name], x=(6, 6))


def test_each_float_op_has_a_case():
    names = {name.partition(".")[2] for name in SCALAR_OPS if name.endswith("f") or name.startswith("math.")}
    assert names - {"cmpf", "extf", "truncf", "addf", "mulf", "absi", "ctlz"} <= SCORES.keys()


@pytest.mark.parametrize("wraps", [False, True])
def test_a_table_sums_over_the_scores_that_read_an_entry(wraps):
    distance = torch.arange(6)[:, None] - torch.arange(6)
    index = torch.where((distance < -4) | (distance > 3), 3, distance) if wraps else distance.clamp(0, 3)
    check_score(S * lookup(0, F32, (ROW_INDEX - KEY_INDEX).to(I32), wraps=wraps), lambda s, x: s * x[index], x=4)
