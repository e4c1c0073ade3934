"""A rock layout as reshapes, slices and a permutation, which torch applies to a tensor of any strides with no copy."""

from __future__ import annotations

from itertools import pairwise
from math import prod
from typing import Any

from rockgen.core.views import Layout
from rockgen.torch.fallback import Declined


def selection(shape: list[int], layout: Layout) -> dict[str, Any]:
    """Cuts the tensor's row-major index into digits, so that each of the layout's digits is a slice of one."""
    modes, offset = [(mode.size, mode.stride) for mode in layout.modes], layout.offset
    moving = [(size, stride) for size, stride in modes if stride]
    borders = {1, prod(shape), *(stride for _, stride in moving)}
    # The tensor's own axes are kept apart where the layout allows, since joining them may take a copy.
    for own in (prod(shape[axis:]) for axis in range(len(shape))):
        is_nested = all(max(own, border) % min(own, border) == 0 for border in borders)
        if is_nested and not any(stride < own < stride * (offset % own // stride + size) for size, stride in moving):
            borders.add(own)
    strides = sorted(borders, reverse=True)
    digits = [outer // inner for outer, inner in pairwise(strides)]
    starts = [offset % outer // inner for outer, inner in pairwise(strides)]
    sizes = {stride: size for size, stride in moving}
    lengths = [sizes.get(stride, 1) for stride in strides[1:]]
    fits = all(start + length <= digit for start, length, digit in zip(starts, lengths, digits, strict=True))
    if not fits or len(sizes) < len(moving) or any(outer % inner for outer, inner in pairwise(strides)):
        raise Declined("it reads a tensor in overlapping or uneven steps")
    used = [strides.index(stride) - 1 for _, stride in moving]
    return {
        "digits": digits,
        "starts": starts,
        "lengths": lengths,
        "order": used + [digit for digit in range(len(digits)) if digit not in used],
        "stored": [size if stride else 1 for size, stride in modes],
        "repeated": [size for size, _ in modes],
        "shape": list(layout.shape),
    }


def select(tensor: Any, steps: dict[str, Any]) -> Any:
    tensor = tensor.reshape(steps["digits"])
    for digit, (start, length) in enumerate(zip(steps["starts"], steps["lengths"], strict=True)):
        tensor = tensor.narrow(digit, start, length)
    return tensor.permute(steps["order"]).reshape(steps["stored"]).expand(steps["repeated"]).reshape(steps["shape"])


def placement(layout: Layout) -> dict[str, Any]:
    modes = [mode for mode in layout.modes if mode.size > 1]
    return {
        "digits": [mode.size for mode in modes],
        "order": sorted(range(len(modes)), key=lambda digit: -modes[digit].stride),
    }


def place(tensor: Any, steps: dict[str, Any], shape: list[int]) -> Any:
    return tensor.reshape(steps["digits"]).permute(steps["order"]).reshape(shape)
