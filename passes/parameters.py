"""What kernels are called, in which order they take their buffers, and which constants they hold instead.

A function that is one attention and nothing else gives its kernel its own signature: every argument, used or not, and
then the results as they are returned.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import inf, prod
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import DTYPES
from rockgen.dialect import signature as described
from rockgen.dialect.operations import BUNDLE, LITERALS, find_ops, producer
from rockgen.passes.match.tensors import Graph
from rockgen.passes.targets import Target
from rockgen.passes.targets.target import Backend

RESHAPES = frozenset(
    {"tosa.reshape", "tosa.identity", "tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "tensor.cast"}
)
# On a function: its kernels take LSE before O, as those of rocmlir-gen do.
LSE_FIRST = "rock.lse_first"
_PLUMBING = RESHAPES | {"rock.bound", "rock.view", "rock.place", BUNDLE, "func.return"}
# Assemblers take a constant as text. A larger one is a buffer that the program uploads.
MAX_EMBEDDED_BYTES = 16 << 20


class KernelNames:
    """A function's first attention has its name, and later ones a number after it."""

    def __init__(self, module: Any) -> None:
        self._functions = {op.attributes["sym_name"].value for op in find_ops(module, "func.func")}
        self._stems: set[str] = set()
        self._kernels: set[str] = set()

    def stem(self, op: Any, target: Target, suffix: str = "") -> str:
        own = _function_name(op)
        # What each assembler takes as an identifier.
        plain = re.sub(r"[^\w.]" if target.backend is Backend.AMDGPU else r"\W", "_", own, flags=re.ASCII)
        plain = plain if re.match(r"(?!llvm\.)[A-Za-z]|_.", plain) else f"kernel_{plain}"
        stem = next(name for name in numbered(plain + suffix) if self._is_free(name, self._stems, own))
        self._stems.add(stem)
        return stem

    def claim(self, op: Any, wanted: str) -> str:
        """The merge kernel of @f must not take the name of @f_merge."""
        name = next(name for name in numbered(wanted) if self._is_free(name, self._kernels, _function_name(op)))
        self._kernels.add(name)
        return name

    def _is_free(self, name: str, taken: set[str], own: str) -> bool:
        return name not in taken and (name == own or name not in self._functions)


def numbered(name: str) -> Iterator[str]:
    return (f"{name}_{number}" if number else name for number in count())


def _function_name(op: Any) -> str:
    parent = op.operation.parent
    while parent is not None and parent.name != "func.func":
        parent = parent.parent
    return "rock_attention" if parent is None else parent.attributes["sym_name"].value


def whole_arguments(op: Any, fused: Sequence[Any] = ()) -> list[ir.Value]:
    """The function's arguments, if each can be a parameter, and `op` with those `fused` into it is all the work."""
    function = op.operation.parent
    if not _has_plain_signature(function):
        return []
    block = function.regions[0].blocks[0]
    varying = {*block.arguments, *op.results}
    for other in (view.operation for view in block.operations):
        if other != op.operation and any(operand in varying for operand in other.operands):
            if other.name not in _PLUMBING and other not in fused:
                return []
            varying.update(other.results)
    return [value for value in block.arguments if all(size > 0 for size in value.type.shape)]


def _has_plain_signature(function: ir.Operation) -> bool:
    """Static tensors only. A described signature has its own order."""
    return function.name == "func.func" and all(
        isinstance(value.type, ir.RankedTensorType)
        and value.type.has_static_shape
        and "name" not in described.description(value)
        for value in function.regions[0].blocks[0].arguments
    )


def arranged(op: Any, signature: Any, arguments: list[ir.Value], written: Container[Any]) -> Any:
    """A kernel's `signature` with `arguments` first, and results in the function's order."""
    buffers = [*signature.inputs, *signature.outputs]
    mapped = [buffers[fields["parameter"]] for fields in signature.tensor_maps]
    read_through = {unreshaped(buffer): buffer for buffer in signature.inputs}
    leading = [read_through.get(argument, argument) for argument in arguments]
    inputs = leading + [buffer for buffer in signature.inputs if buffer not in leading]
    function, outputs = op.operation.parent, list(signature.outputs)
    if _has_plain_signature(function) and LSE_FIRST not in function.attributes:
        # A launch lists last what it updates.
        outputs.sort(key=lambda buffer: (buffer in written, _result_number(buffer)))
    maps = [
        {**fields, "parameter": (inputs + outputs).index(buffer)}
        for fields, buffer in zip(signature.tensor_maps, mapped, strict=True)
    ]
    return replace(signature, inputs=inputs, outputs=outputs, tensor_maps=maps)


def unreshaped(buffer: Any) -> Any:
    while producer(buffer, *RESHAPES):
        buffer = buffer.owner.operands[0]
    return buffer


def _result_number(buffer: Any) -> float:
    """Where the function first returns the buffer."""
    numbers = [inf]
    for use in buffer.uses if isinstance(buffer, ir.Value) else ():
        user = use.owner.operation
        if user.name == "func.return":
            numbers.append(use.operand_number)
        elif user.name in RESHAPES:
            numbers.append(_result_number(user.result))
    return min(numbers)


def fits_code_object(value: ir.Value) -> bool:
    tensor = Graph().tensor(value)
    return tensor is not None and prod(tensor.shape) * DTYPES[tensor.type].size <= MAX_EMBEDDED_BYTES


def is_embedded(buffer: Any) -> bool:
    return producer(buffer, *LITERALS) is not None and fits_code_object(buffer)


def embedded_bytes(buffer: ir.Value) -> bytes | None:
    """The tensor as it lies in memory, if it goes into the code object."""
    return literal_bytes(buffer) if is_embedded(buffer) else None


def literal_bytes(value: ir.Value) -> bytes | None:
    """Of a constant whose elements can be read."""
    tensor = Graph(with_fp8=True).tensor(value)
    if tensor is None or tensor.content is None:
        return None
    return np.broadcast_to(tensor.content.astype(tensor.dtype.numpy), tensor.size).tobytes()
