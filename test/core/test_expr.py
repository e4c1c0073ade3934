import operator
import pickle

import pytest

from rockgen.core.dtypes import F16, F32, I8, I32, I64
from rockgen.core.expr import KEY_INDEX, ROW_INDEX, SCALAR_OPS, constant, load, product
from support.processes import run_python

OPS = {"arith.addf": operator.add, "arith.mulf": operator.mul, "arith.subi": operator.sub, "arith.sitofp": float}


def with_distance(factor=0.5):
    return product() + (ROW_INDEX - KEY_INDEX).to(F32) * factor


def compute(node, args):
    return node.value if node.op == "arith.constant" else OPS[node.op](*args)


def test_expressions_of_one_structure_are_one():
    assert len({with_distance(), with_distance(), with_distance(0.25)}) == 2
    assert constant(1, I32) != constant(1, I64) != constant(1, F32)
    assert constant(-1, I32) != constant(-2, I32)  # Python hashes these two numbers alike.
    assert ROW_INDEX - KEY_INDEX != KEY_INDEX - ROW_INDEX


def test_the_sign_of_a_zero_counts():
    assert constant(0.0, F32) != constant(-0.0, F32)


def test_fold_gives_the_value():
    assert with_distance().fold({product(): 2.0, ROW_INDEX: 7, KEY_INDEX: 4}, compute) == 3.5


def test_leaves_are_found_and_replaced_all_at_once():
    assert with_distance().uses(KEY_INDEX) and not with_distance().uses(load(0, F32))
    assert (ROW_INDEX - KEY_INDEX).replaced({ROW_INDEX: KEY_INDEX, KEY_INDEX: ROW_INDEX}) == KEY_INDEX - ROW_INDEX


@pytest.mark.parametrize(
    ("source", "wanted", "op"),
    [(F16, F32, "extf"), (F32, F16, "truncf"), (I8, I32, "extsi"), (I64, I32, "trunci"), (I32, F32, "sitofp")],
)
def test_a_cast_is_the_op_that_mlir_has_for_it(source, wanted, op):
    cast = load(0, source).to(wanted)
    assert (cast.op, cast.dtype) == (f"arith.{op}", wanted) and cast.op in SCALAR_OPS
    assert cast.to(wanted) is cast


def doubled(count):
    value = product()
    for _ in range(count):
        value = value + value
    return value


def test_a_deep_expression_with_shared_parts_is_walked_once_a_node():
    value = doubled(3000)
    assert value.fold({product(): 1}, compute) == 2**3000
    assert repr(value).count("arith.addf") == 3000
    assert value == doubled(3000) != doubled(2999)


def test_an_expression_keeps_its_identity_in_another_process():
    code = f"""
        import pickle
        from rockgen.core.expr import KEY_INDEX, ROW_INDEX
        print(pickle.loads({pickle.dumps(ROW_INDEX - KEY_INDEX)!r}) in {{ROW_INDEX - KEY_INDEX}})
    """
    assert run_python(code, PYTHONHASHSEED="1") == "True"
