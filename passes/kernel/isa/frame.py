"""A kernel's frame: its gpu.func, its parameters and its LDS."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import I64, DType
from rockgen.core.extents import Extent, Symbolic
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.pointers import GLOBAL, SHARED, Pointer, SizeTensor, Tensor, pointer_type
from rockgen.passes.kernel.ir.values import PARAMETER, create, int_attribute, ir_type
from rockgen.passes.kernel.isa.amdgpu import AmdGpu
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.nvptx import Nvptx
from rockgen.passes.targets import Target
from rockgen.passes.targets.target import Backend

_ISAS: dict[Backend, type[Isa]] = {Backend.AMDGPU: AmdGpu, Backend.NVPTX: Nvptx}
_THREADS_WITH_ALL_REGISTERS = 256  # On a multiprocessor.


@dataclass(frozen=True)
class Signature:
    """A kernel's parameters and how it is launched. Buffers are told apart by identity."""

    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    workgroups: Extent
    threads: int
    lds_bytes: int = 0
    tensor_maps: Sequence[dict[str, Any]] = ()
    overlaps_previous: bool = False
    constants: Mapping[Any, bytes] = field(default_factory=dict)  # Buffers that lie in the code object.
    sizes: Mapping[Any, Extent] = field(default_factory=dict)  # Buffers of one extent, which is a scalar parameter.


@dataclass(frozen=True)
class Frame:
    function: ir.Operation
    isa: Isa
    lds: Pointer
    pointers: dict[Any, Pointer]
    tensor_maps: Sequence[Pointer]
    scalars: dict[tuple[Symbolic, DType], ir.Value] = field(default_factory=dict)  # Those used so far.
    sizes: dict[Any, Extent] = field(default_factory=dict)

    def tensor(self, operand: View) -> Tensor:
        if operand.buffer in self.sizes:
            return SizeTensor(operand, _address_of(None, GLOBAL), self.sizes[operand.buffer])
        return Tensor(operand, self.pointers[operand.buffer])


@contextmanager
def kernel_frame(target: Target, signature: Signature) -> Iterator[Frame]:
    """Creates the kernel at the insertion point, and moves that into its body."""
    lds_name = _declare_lds(target, signature)
    constants = {
        buffer: _declare_constant(f"{signature.name}_constant{number}", data)
        for number, (buffer, data) in enumerate(signature.constants.items())
    }
    buffers = [*signature.inputs, *signature.outputs]
    types = [pointer_type(GLOBAL)] * len(buffers) + [ir.Type.parse("!llvm.ptr")] * len(signature.tensor_maps)
    read_only, written = (ir.Attribute.parse(text) for text in ("{llvm.noalias, llvm.readonly}", "{llvm.noalias}"))
    tensor_map = ir.Attribute.parse("{llvm.align = 64 : i64}")
    # A kernel that starts early must not treat its predecessor's results as constant.
    input_kind = ir.DictAttr.get() if signature.overlaps_previous else read_only
    kinds = [input_kind] * len(signature.inputs) + [written] * len(signature.outputs)
    attributes = {
        "sym_name": ir.StringAttr.get(signature.name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
        "kernel": ir.UnitAttr.get(),
        "known_block_size": ir.DenseI32ArrayAttr.get([signature.threads, 1, 1]),
        "arg_attrs": ir.ArrayAttr.get(kinds + [tensor_map] * len(signature.tensor_maps)),
    }
    # Where LDS limits the resident workgroups anyway, ptxas must not spill in order to fit more.
    resident = target.lds_bytes // max(signature.lds_bytes, 1)
    if target.dynamic_lds and resident * signature.threads <= _THREADS_WITH_ALL_REGISTERS:
        attributes["nvvm.minctasm"] = int_attribute(resident)
    function = create("gpu.func", attributes=attributes, regions=1)
    body = function.regions[0].blocks.append(*types)
    with ir.InsertionPoint(body):
        pointers = [Pointer(argument) for argument in body.arguments]
        lds, isa = _address_of(lds_name, SHARED), _ISAS[target.backend](target)
        frame = Frame(function, isa, lds, dict(zip(buffers, pointers, strict=False)), pointers[len(buffers) :])
        frame.pointers.update({buffer: _address_of(symbol, GLOBAL) for buffer, symbol in constants.items()})
        frame.sizes.update(signature.sizes)

        def parameter(number: Symbolic, dtype: DType) -> ir.Value:
            if (number, dtype) not in frame.scalars:
                frame.scalars[number, dtype] = body.add_argument(ir_type(dtype), function.location)
            return frame.scalars[number, dtype]

        token = PARAMETER.set(parameter)
        try:
            yield frame
        finally:
            PARAMETER.reset(token)
        create("gpu.return")
    _declare_scalars(function, len(buffers), len(frame.scalars))


def _declare_scalars(function: ir.Operation, pointers: int, scalars: int) -> None:
    """The scalars were appended as the body came to need them. They belong before the tensor maps."""
    body, kinds = function.regions[0].blocks[0], list(function.attributes["arg_attrs"])
    for _ in kinds[pointers:]:
        tensor_map = body.arguments[pointers]
        tensor_map.replace_all_uses_with(body.add_argument(tensor_map.type, function.location))
        body.erase_argument(pointers)
    kinds[pointers:pointers] = [ir.DictAttr.get()] * scalars
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(kinds)
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(body.arguments.types), []))


def _declare_lds(target: Target, signature: Signature) -> ir.Attribute | None:
    if not signature.lds_bytes:
        return None
    size, linkage = (0, "external") if target.dynamic_lds else (signature.lds_bytes, "internal")
    return _declare_global(f"{signature.name}_lds", size, linkage, SHARED, alignment=1024)


def _declare_constant(name: str, data: bytes) -> ir.Attribute:
    data += bytes(-len(data) % VECTOR_BYTES)  # LLVM may widen a load up to the alignment.
    content = {"constant": ir.UnitAttr.get(), "value": ir.StringAttr.get(data)}
    return _declare_global(name, len(data), "internal", GLOBAL, VECTOR_BYTES, **content)


def _declare_global(name: str, size: int, linkage: str, space: int, alignment: int, **content: Any) -> ir.Attribute:
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "global_type": ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{size} x i8>")),
        "linkage": ir.Attribute.parse(f"#llvm.linkage<{linkage}>"),
        "addr_space": int_attribute(space),
        "alignment": int_attribute(alignment, I64),
    }
    create("llvm.mlir.global", attributes=attributes | content, regions=1)
    return ir.FlatSymbolRefAttr.get(name)


def _address_of(symbol: ir.Attribute | None, space: int) -> Pointer:
    if symbol is None:
        return Pointer(create("llvm.mlir.zero", [pointer_type(space)]).result)
    return Pointer(create("llvm.mlir.addressof", [pointer_type(space)], attributes={"global_name": symbol}).result)
