"""A function's arguments and results lie in memory as their strides say."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import rockgen
from support.migraphx_text import function, shaped

# A shape, its strides, and the shape of its buffer.
LAYOUTS = [
    ((2, 1, 3), (3, 99, 1), (2, 1, 3)),
    ((4, 4), (1, 4), (16,)),
    ((2, 3, 4), (4, 8, 1), (24,)),
    ((2, 3, 4), (1, 8, 2), (24,)),
    ((3, 4), (7, 1), (21,)),
    ((2, 3, 2), (23, 7, 3), (46,)),
    ((5,), (2,), (10,)),
    ((2, 3, 4), (0, 1, 5), (20,)),
    ((2, 3), (0, 0), (1,)),
]


def seen(buffer, shape, strides):
    return as_strided(buffer, shape, [stride * buffer.itemsize for stride in strides])


def identity(argument_types, result_types):
    return rockgen.compile(
        function(argument_types, [], {f"%a{at}": t for at, t in enumerate(result_types)}), arch="gfx942"
    )


def test_arguments_and_results_follow_their_strides():
    buffers = [np.arange(1, np.prod(size) + 1, dtype="f4").reshape(size) for _, _, size in LAYOUTS]
    tensors = [seen(buffer, shape, strides) for buffer, (shape, strides, _) in zip(buffers, LAYOUTS, strict=True)]
    strided = [shaped(tensor, strides) for tensor, (_, strides, _) in zip(tensors, LAYOUTS, strict=True)]
    packed = list(map(shaped, tensors))

    reader = identity(strided, packed)
    assert [argument.shape for argument in reader.arguments] == [size for _, _, size in LAYOUTS]
    for got, wanted in zip(reader(*buffers), tensors, strict=True):
        np.testing.assert_array_equal(got, wanted)

    written = identity(packed, strided)(*map(np.ascontiguousarray, tensors))
    for got, tensor, (shape, strides, size) in zip(written, tensors, LAYOUTS, strict=True):
        wanted = np.zeros(size, "f4")
        seen(wanted, shape, strides)[...] = tensor
        np.testing.assert_array_equal(got, wanted, strict=True)
