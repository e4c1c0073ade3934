"""What a call tells the compiler of the tensors that a score reads."""

import numpy as np
import pytest

from rockgen.core.spec import KEY, ROW
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array


@pytest.mark.parametrize("shape", [(2, 1, 1, 24), (2, 1, 24, 1), (24, 24)])
def test_an_input_varies_only_along_its_own_axes(shape):
    q, k, v = np.zeros((3, 2, 4, 24, 16), np.float16)
    (view,) = attention_call({"q": q, "k": k, "v": v, "bias": np.ones(shape, "f4")}, read_array).spec.score_inputs
    assert [view.varies_along(axis) for axis in (ROW, KEY)] == [size > 1 for size in shape[-2:]]
