"""A rock layout as reshapes, slices and a permutation, which torch applies to a tensor of any strides with no copy.

Sizes may be symbolic. Each comparison that PyTorch cannot prove then becomes a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from rockgen.core.views import Layout
from rockgen.torch.capture.graph_nodes import example
from rockgen.torch.fallback import Declined


def select(tensor: Any, layout: Layout) -> Any:
    """Cuts the tensor's row-major index into digits, so that each of the layout's digits is a slice of one."""
    modes = [(mode.size, 0 if mode.size == 1 else mode.stride) for mode in layout.modes]
    moving, offset = [(size, stride) for size, stride in modes if stride != 0], layout.offset
    borders = _descending([1, tensor.numel(), *(stride for _, stride in moving)])
    # The tensor's own axes are kept apart where the layout allows, since joining them may take a copy.
    for own in (prod(tensor.shape[axis:]) for axis in range(1, tensor.dim())):
        is_nested = all((own % border if own > border else border % own) == 0 for border in borders)
        if is_nested and not any(stride < own < stride * (offset % own // stride + size) for size, stride in moving):
            borders = _descending([*borders, own])
    strides, used = borders[1:], [borders.index(stride) - 1 for _, stride in moving]
    if len(set(used)) < len(used) or any(outer % inner != 0 for outer, inner in pairwise(borders)):
        raise Declined("it reads a tensor in overlapping or uneven steps")
    tensor = tensor.reshape([outer // inner for outer, inner in pairwise(borders)])
    lengths = {digit: size for digit, (size, _) in zip(used, moving, strict=True)}
    for digit, (outer, inner) in enumerate(pairwise(borders)):
        start, length = offset % outer // inner, lengths.get(digit, 1)
        if start + length > tensor.shape[digit]:
            raise Declined("it reads a tensor in overlapping or uneven steps")
        tensor = tensor.narrow(digit, start, length)
    tensor = tensor.permute([*used, *(digit for digit in range(len(strides)) if digit not in used)])
    stored = tensor.reshape([size if stride != 0 else 1 for size, stride in modes])
    return stored.expand([size for size, _ in modes]).reshape(layout.shape)


def _descending(sizes: Sequence[Any]) -> list[Any]:
    """Each once. Symbolic sizes have no hash."""
    ordered = sorted(sizes, reverse=True)
    return [ordered[0], *(size for larger, size in pairwise(ordered) if size != larger)]


def digit_order(layout: Layout) -> list[int]:
    strides = [mode.stride for mode in layout.modes if mode.size != 1]
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def place(tensor: Any, layout: Layout, shape: Sequence[Any]) -> Any:
    digits = [mode.size for mode in layout.modes if mode.size != 1]
    return tensor.reshape(digits).permute(digit_order(layout)).reshape(shape)


def memory_order(tensor: Any) -> list[int]:
    strides = [example(stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def in_order(tensor: Any, order: list[int]) -> Any:
    """With the strides that later views were traced for."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
