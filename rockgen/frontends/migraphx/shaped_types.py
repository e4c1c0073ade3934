"""`!migraphx.shaped<2x4xf16, 1x2>`: a shape with strides, and the memory that it stands for at a function's border.

Inside a function the strides change no value.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from rockgen.core.dtypes import DType, dtype_named
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.tensor_ops import Value

MAX_RANK, MAX_ELEMENTS_POWER = 16, 62
_TYPE = re.compile(r"([^<]*)<((?:[0-9]{1,19}x)*+)(\w+)(?:,((?:[0-9]{1,19}x)*+[0-9]{1,19}))?>")


@dataclass(frozen=True)
class Shaped:
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]

    @property
    def is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, _packed(self.shape), strict=True)
        return all(extent == 1 or stride == packed for extent, stride, packed in axes)

    @property
    def stored_axes(self) -> list[int]:
        """Those that step through memory, the slowest first."""
        axes = [axis for axis, extent in enumerate(self.shape) if extent > 1 and self.strides[axis]]
        return sorted(axes, key=lambda axis: -self.strides[axis])

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        """The shape itself for a row-major tensor. Any other is the flat memory that its strides reach into."""
        if self.is_row_major:
            return self.shape
        axes = self.stored_axes
        return (self.shape[axes[0]] * self.strides[axes[0]] if axes else 1,)

    def require_no_overlap(self) -> None:
        for outer, inner in pairwise(self.stored_axes):
            if self.strides[outer] < self.shape[inner] * self.strides[inner]:
                raise RockgenError(f"axes {outer} and {inner} overlap in memory, with the strides {list(self.strides)}")


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def read_type(text: str) -> Shaped:
    """A builtin tensor, as in a literal or in the dialect's first releases, is row-major."""
    text = "".join(text.split())
    require("?" not in text, f"{text[:80]} is dynamic, and the migraphx dialect is read with static shapes only")
    if (found := _TYPE.fullmatch(text)) is None:
        raise RockgenError(f"{text[:80]} is no type such as <2x4xf16, 4x1>")
    shape = tuple(map(int, found[2].split("x")[:-1]))
    require(len(shape) <= MAX_RANK, f"a tensor has {len(shape)} axes, over the limit of {MAX_RANK}")
    given = tuple(map(int, found[4].split("x"))) if found[4] else ()
    strides = _packed(shape) if found[1] == "tensor" and not given else given
    require(len(strides) == len(shape), f"{text[:80]} has {len(shape)} axes but {len(strides)} strides")
    require(all(shape), f"{text} has no elements")
    reach = max([prod(shape), *(extent * stride for extent, stride in zip(shape, strides, strict=True))])
    require(reach < 2**MAX_ELEMENTS_POWER, f"{text} has 2^{MAX_ELEMENTS_POWER} elements or more")
    return Shaped(shape, dtype_named(found[3][:80]), strides)


def from_memory(buffer: Value, type_: Shaped) -> Value:
    """The tensor that an argument stands for."""
    if type_.is_row_major:
        return buffer
    axes, value = type_.stored_axes, buffer
    for axis in axes:
        extent, stride = type_.shape[axis], type_.strides[axis]
        used = ops.narrow(value, value.rank - 1, 0, extent * stride)
        value = ops.reshape(used, [*value.shape[:-1], extent, stride])
    value = ops.narrow(value, value.rank - 1, 0, 1)
    value = ops.transpose(ops.reshape(value, value.shape[:-1]), [axes.index(axis) for axis in sorted(axes)])
    unrepeated = [extent if axis in axes else 1 for axis, extent in enumerate(type_.shape)]
    return ops.expand(ops.reshape(value, unrepeated), type_.shape)


def to_memory(value: Value, type_: Shaped) -> Value:
    """The buffer of a result. What its strides skip is zero."""
    if type_.is_row_major:
        return value
    axes = type_.stored_axes
    others = [axis for axis in range(value.rank) if axis not in axes]
    for axis in others:
        value = ops.narrow(value, axis, 0, 1)
    value = ops.reshape(ops.transpose(value, others + axes), [*(type_.shape[axis] for axis in axes), 1])
    for axis in reversed(axes):
        padded = ops.pad(value, value.rank - 1, type_.strides[axis] - value.shape[-1])
        value = ops.reshape(padded, [*padded.shape[:-2], prod(padded.shape[-2:])])
    return value
