"""Conv as a product of gathered patches, for the embeddings of image and speech transformers."""

from __future__ import annotations

from math import prod

from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.indexing_nodes import take
from rockgen.frontends.onnx.node_rules import Node, indices, rule, static, swapped
from rockgen.frontends.onnx.shape_nodes import padded
from rockgen.frontends.tensor_ops import Value, elementwise


@rule("Conv")
def _conv(
    node: Node,
    data: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    ops.require_floats(data.type)
    require(auto_pad in ("NOTSET", "VALID"), f"auto_pad = {auto_pad} is not supported")
    require(3 <= data.rank == weights.rank <= 5, "the data and the weights must both have 3, 4 or 5 axes")
    count, (features, channels, *kernel) = data.rank - 2, (static(size, "the weights' shape") for size in weights.shape)
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * (2 * count)
    is_valid = len(strides) == len(dilations) == len(pads) / 2 == count and min(pads) >= 0
    require(is_valid and min(group, *kernel, *strides, *dilations) > 0, "its attributes do not fit its operands")
    require(features % group == 0, f"{features} features do not make {group} groups")
    patches = node.shaped(data, "the data", [None, group * channels, *[None] * count])
    for at in reversed(range(count)):  # Each axis becomes two: the patches, and the places in one.
        patches = padded(patches, 2 + at, pads[at], pads[count + at], ops.constant(0, data.type))
        room = patches.shape[2 + at] - (kernel[at] - 1) * dilations[at] - 1
        node.dimensions.require(room, 0, 2**31 - 1, "its kernel does not fit the data: it leaves {} elements")
        starts = elementwise("mul", indices(room // strides[at] + 1, 0, 2), min(strides[at], 2**31 - 1))
        steps = elementwise("mul", indices(kernel[at], 1, 2), min(dilations[at], 2**31 - 1))
        patches = take(patches, 2 + at, elementwise("add", starts, steps))
    batch, sizes, depth = data.shape[0], patches.shape[2::2], channels * prod(kernel)
    patches = ops.transpose(patches, [0, *range(2, patches.rank, 2), *range(1, patches.rank, 2)])
    rows = swapped(ops.reshape(patches, [batch * prod(sizes), group, depth]), 0, 1)
    product = node.matmul(rows, swapped(ops.reshape(weights, [group, features // group, depth])))
    result = ops.reshape(swapped(product, 0, 1), [batch, *sizes, features])
    result = node.apply("add", result, node.shaped(bias, "the bias", [features])) if bias else result
    return ops.transpose(result, [0, count + 1, *range(1, count + 1)])
