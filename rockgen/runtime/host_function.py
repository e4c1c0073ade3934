"""A function on linalg, compiled for this CPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from math import prod
from typing import Self

import numpy as np
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

from rockgen.core.dtypes import dtype_named
from rockgen.dialect.parsing import parse, reading
from rockgen.errors import RockgenError
from rockgen.passes.host_lowering import to_llvm, widen

_ENTRY = "rockgen_host_entry"
_SAVED = "<host step>"


class HostFunction:
    """Takes and returns NumPy arrays. Results have the function's types, or float64 for floats with `in_float64`."""

    def __init__(self, module: ir.Module, in_float64: bool = False, quantises: bool = False) -> None:
        """Consumes `module`, which holds one function. `quantises` is as in `widen`."""
        (function,) = (op for op in module.body.operations if op.operation.name == "func.func" and not op.is_external)
        declared = _array_types(function.type.results)
        widen(module, ir.F64Type.get() if in_float64 else ir.F32Type.get(), not in_float64, quantises)
        self._arguments, self._results = _array_types(function.type.inputs), _array_types(function.type.results)
        self._returned = [
            computed if in_float64 and computed.kind == "f" else dtype
            for (_, dtype), (_, computed) in zip(declared, self._results, strict=True)
        ]
        for name in [name for name in function.attributes if name != "function_type"]:
            del function.attributes[name]
        function.attributes["sym_name"] = ir.StringAttr.get(_ENTRY)
        read_only = ir.DictAttr.get({"bufferization.writable": ir.BoolAttr.get(False)})
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([read_only] * len(self._arguments))
        self._scratch_bytes = to_llvm(module)
        try:
            self._engine = ExecutionEngine(module, opt_level=2)
        except RuntimeError:
            raise RockgenError("the ops outside the kernels could not be compiled for the host") from None
        if not (address := self._engine.raw_lookup(_ENTRY)):
            raise RockgenError("the ops outside the kernels need a runtime function that this machine lacks")
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    @classmethod
    def from_text(cls, text: str) -> Self:
        with reading(_SAVED):
            return cls(parse(text, _SAVED))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        returned = sum(prod(shape) * dtype.itemsize for shape, dtype in self._results)
        _require_memory(self._scratch_bytes + returned)
        arrays = []
        for index, (value, (shape, dtype)) in enumerate(zip(inputs, self._arguments, strict=True)):
            if value.size != prod(shape):
                raise RockgenError(f"input {index} must have shape {list(shape)}, got {list(value.shape)}")
            with np.errstate(invalid="ignore"):
                arrays.append(np.require(value.astype(dtype, copy=False), requirements=("C", "A")))
        results = [np.empty(shape, dtype) for shape, dtype in self._results]
        # The engine's wrapper takes the address of each parameter.
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays + results]
        self._entry((ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers)))
        with np.errstate(over="ignore", invalid="ignore"):
            # Only the low bit of a stored i1 is defined.
            results = [np.asarray(r.view(np.uint8) & 1) if r.dtype == bool else r for r in results]
            return [result.astype(dtype, copy=False) for result, dtype in zip(results, self._returned, strict=True)]


def _require_memory(nbytes: int) -> None:
    """The compiled code never checks what malloc returns. Reserving the bytes touches none of them."""
    try:
        if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError
        np.empty(nbytes, np.uint8)
    except MemoryError:
        raise RockgenError(
            f"the ops outside the kernels need {nbytes / 2**30:,.1f} GiB, more than this process can have; "
            "run a smaller graph, or see in the report why no kernel takes them"
        ) from None


def _array_types(types: Sequence[ir.Type]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(tuple(type_.shape), dtype_named(str(type_.element_type)).numpy) for type_ in types]
