"""The constant tensors that go into a code object, so that its kernels need no parameter for them."""

from __future__ import annotations

from math import prod

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import BF16, DTYPES, I1
from rockgen.passes.match.tensors import Graph, round_to_bf16

LITERALS = ("tosa.const", "arith.constant")
# Assemblers take a constant as text. A larger one is a buffer that the program uploads.
MAX_EMBEDDED_BYTES = 16 << 20


def fits_code_object(value: ir.Value) -> bool:
    tensor = Graph().tensor(value)
    return tensor is not None and prod(tensor.shape) * DTYPES[tensor.type].size <= MAX_EMBEDDED_BYTES


def is_embedded(buffer: object) -> bool:
    return isinstance(buffer, ir.OpResult) and buffer.owner.operation.name in LITERALS and fits_code_object(buffer)


def embedded_bytes(buffer: ir.Value) -> bytes | None:
    """The tensor as it lies in memory, if it goes into the code object."""
    tensor = Graph().tensor(buffer) if is_embedded(buffer) else None
    if tensor is None or tensor.content is None:
        return None
    dtype, content = DTYPES[tensor.type], tensor.content
    if dtype == BF16:
        stored = (round_to_bf16(content).view(np.uint32) >> 16).astype("<u2")
    else:
        stored = content.astype("?" if dtype == I1 else f"<{'f' if dtype.is_float else 'i'}{dtype.size}")
    return np.broadcast_to(stored, tensor.size).tobytes()
