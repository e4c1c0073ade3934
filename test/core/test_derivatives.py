"""Derivatives of expressions against PyTorch's autograd, also at ties, kinks and poles."""

import math

import pytest

from rockgen.core.derivatives import constant_apart, derivative
from rockgen.core.dtypes import F16, F32, I32
from rockgen.core.expr import ROW_INDEX, SCALAR_OPS, Expr, load, lookup, product
from rockgen.core.spec import Score
from rockgen.frontends.scores import capped

torch = pytest.importorskip("torch")

X, Y = product(), load(0, F32)
POINTS = [-2.5, -1.0, -0.3, 0.0, 0.7, 1.0, 2.0]
UNARY = {"negf": "neg", "absf": "abs", "roundeven": "round"}
UNARY |= {name: name for name in ["ceil", "floor", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos"]}
BINARY = {"addf": "add", "subf": "sub", "mulf": "mul", "divf": "div", "powf": "pow"}
BINARY |= {"maximumf": "maximum", "minimumf": "minimum", "maxnumf": "maximum", "minnumf": "minimum"}
OTHERS = {"select": "where", "andi": "logical_and", "ori": "logical_or", "xori": "logical_xor"}


def compute(node, args):
    name = node.op.split(".")[1]
    if name == "constant":
        return torch.tensor(node.value, dtype=torch.float64 if node.dtype.is_float else torch.bool)
    if name == "cmpf":
        is_unordered = args[0].isnan() | args[1].isnan()
        if node.value == "ord":
            return ~is_unordered
        return getattr(torch, node.value[1:])(*args) | (is_unordered & (node.value[0] == "u"))
    return args[0] if name in ("extf", "truncf") else getattr(torch, (UNARY | BINARY | OTHERS)[name])(*args)


def check(expression, function=None):
    x, y = (part.clone().requires_grad_() for part in torch.cartesian_prod(*[torch.tensor(POINTS).double()] * 2).T)
    value = function(x, y) if function else expression.fold({X: x, Y: y}, compute)
    for variable, wanted in zip((X, Y), torch.autograd.grad(value.sum(), (x, y), materialize_grads=True), strict=True):
        slope = derivative(expression, variable)
        found = torch.zeros_like(x) + (0 if slope is None else slope.fold({X: x, Y: y}, compute))
        is_number = wanted.isfinite() & value.isfinite()
        assert is_number.sum() > 5
        torch.testing.assert_close(found[is_number], wanted[is_number])


def op_named(name):
    return next(op for op in SCALAR_OPS if op.endswith(f".{name}"))


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_op_follows_autograd(name):
    op = op_named(name)
    if name in UNARY:
        check((X * Y).apply(op) * X)
        return
    for operands in ((X, Y), (X * 2, X * Y), (X, 3.0), (X, 2.0), (X, 1.0 + 2**-20)):
        if not (name.startswith("m") and name != "mulf" and operands[1] == 2.0):  # That is a clamp.
            check(operands[0].apply(op, operands[1]))


def test_no_op_on_floats_is_left_out():
    on_integers = "addi subi muli divsi divui remsi maxsi minsi shli shrsi shrui cmpi absi ctlz extsi extui trunci"
    no_slope = "constant cmpf bitcast sitofp uitofp fptosi fptoui"
    named = [*UNARY, *BINARY, *OTHERS, "extf", "truncf", *on_integers.split(), *no_slope.split()]
    assert set(map(op_named, named)) == SCALAR_OPS
    assert derivative(Expr("arith.fptosi", I32, X).to(F32), X) is None
    assert derivative(Expr("arith.bitcast", F32, Expr("arith.bitcast", I32, X)), X) is None
    check((X * Y).to(F16).apply("math.tanh").to(F32))


def test_a_bound_that_is_a_constant_is_a_clamp_or_a_relu():
    check(X.apply("arith.maximumf", -1).apply("arith.minimumf", 1) * Y, lambda x, y: x.clamp(-1, 1) * y)
    check(X.apply("arith.maximumf", 0).apply("math.sqrt") * Y, lambda x, y: x.relu().sqrt() * y)


def test_the_side_that_a_select_does_not_take_adds_nothing():
    """Not even the NaN that autograd gives for the first of these."""
    is_positive = X.compare("ogt", 0)
    check(X.apply("math.log").where(is_positive, Y), lambda x, y: torch.where(x > 0, x.clamp(min=0.1).log(), y))
    check(X.where(is_positive, 0).apply("math.sqrt") + Y)
    check((X.where(is_positive, -math.inf) * 2).apply("math.exp") * Y)
    check((X * Y).where(is_positive, Y.where(Y.compare("olt", 0), 1)) * X)
    check(X.where(is_positive, 0) + (X * X).where(Y.compare("olt", 0), 1))


def test_a_cap_shares_its_tanh_and_leaves_its_constants_outside():
    score = capped(Score(X * 0.25), 30.0).value
    rest, number = constant_apart(derivative(score, X))
    assert number == pytest.approx(0.25)
    assert [node.op for node in rest.nodes() if node not in set(score.nodes())] == [
        "arith.constant",
        "arith.mulf",
        "arith.subf",
    ]


def test_each_look_up_is_a_variable_of_its_own():
    first, second = (lookup(0, F32, ROW_INDEX + step) for step in (0, 1))
    assert derivative(X * first + second, first) == X
    assert constant_apart(derivative(X * first - second, second))[1] == -1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.clamp(min=0) * y,
        lambda x, y: x.clamp_min(0) * y,
        lambda x, y: x.clamp(0, 1) + y.clamp(max=0),
        lambda x, y: x.clamp(min=y) + x.clamp(max=y * 2),
        lambda x, y: x.relu() * y,
    ],
)
def test_the_kinks_of_a_score_mod_are_pytorch_s(function):
    from rockgen.torch.flex_scores import translated

    with torch._subclasses.FakeTensorMode():
        scalar = torch.zeros(())
    check(translated(lambda x, b, h, i, j, y: function(x, y), scalar, [scalar], 0, takes_score=True), function)
