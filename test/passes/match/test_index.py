"""The index algebra against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rockgen.passes.match.arithmetic import index_array
from rockgen.passes.match.index import Axis, Index, flatten, unflatten

AXES = [Axis("a", 12), Axis("b", 7)]
STEPS = st.lists(
    st.tuples(st.sampled_from(["//", "%", "*", "+", "a", "b"]), st.integers(1, 12), st.booleans()), max_size=7
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(STEPS)
def test_arithmetic(steps):
    a, b = np.indices((12, 7))
    index, wanted = AXES[0].index * 7 + AXES[1].index, a * 7 + b
    for op, number, is_negative in steps:
        signed = -number if is_negative else number
        index, wanted = (
            {
                "//": x // number,
                "%": x % number,
                "*": x * signed,
                "+": x + signed,
                "a": x + u * signed,
                "b": x + v * signed,
            }[op]
            for x, u, v in ((index, AXES[0].index, AXES[1].index), (wanted, a, b))
        )
    assert (index_array(index, AXES) == wanted).all()
    assert index.range[0] <= wanted.min() <= wanted.max() <= index.range[1]
    if index.is_strided and index.offset >= 0:
        assert (index.layout(AXES).read(np.arange(wanted.max() + 1)) == wanted).all()


def test_coordinates_recombine():
    position = Axis("a", 3000).index + Index(5)
    assert flatten(unflatten(position, (3, 7, 149)), (3, 7, 149)) == position
