"""Checks the arguments of rockgen.merge_attention, and makes its call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import (
    FLOAT_TYPES,
)
from rockgen.core.spec import (
    SPLIT,
    MergeSpec,
)
from rockgen.core.views import row_major_strides
from rockgen.errors import require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import (
    Read,
)


def merge_call(keywords: Mapping[str, Any], read: Read) -> Call:
    """Both arrays are contiguous."""
    outputs, lses = (read(name, keywords[name], FLOAT_TYPES, False) for name in ("outputs", "lses"))
    require(
        len(outputs.shape) > 1 and lses.shape == outputs.shape[:-1] and 0 not in (outputs.shape[0], outputs.shape[-1]),
        "outputs must be [parts,...,Dv] with parts and Dv positive, and lses the same less the last axis, "
        f"got {list(outputs.shape)} and {list(lses.shape)}",
    )
    count, *leading, head_dim = outputs.shape
    output, lse = Array.row_major("out", outputs.shape[1:], outputs.dtype), Array.row_major("lse", leading, "f32")
    call = Call(outputs.device, [output, lse])
    call.check_device(lses)
    if (total := math.prod(leading)) == 0:
        return call

    def reshaped(array: Array, *shape: int) -> Array:
        return array._replace(shape=(1, 1, *shape), strides=row_major_strides((1, 1, *shape)), origin=None)

    parts, rows = call.extent("parts", count, typical=4), call.extent("rows", total, typical=1024)
    call.spec = MergeSpec(
        call.rows(reshaped(outputs, count, total, head_dim), 1, 1, parts, rows),
        call.view(reshaped(lses, count, total), (1, 1, parts, rows), inner=3),
        call.rows(reshaped(output, total, head_dim), 1, 1, rows).with_unit_axis(SPLIT),
        call.view(reshaped(lse, total), (1, 1, rows), inner=2).with_unit_axis(SPLIT),
    )
    return call
