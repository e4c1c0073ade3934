"""Upstream's lowering of the kernels to the llvm dialect."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.dialect.operations import find_ops
from rockgen.passes.targets import Target, lookup
from rockgen.passes.targets.target import Backend

CODE_OBJECT_VERSION = 500  # Version 6 needs ROCm 6.2, and adds only generic targets.
TENSOR_MAP_BYTES = 128


def lower_to_llvm(module: Any) -> None:
    """Lowers each gpu.module that has no target yet, in place, and attaches its target."""
    for kernels in find_ops(module.operation, "gpu.module"):
        if "targets" not in kernels.attributes and "rock.arch" in kernels.attributes:
            target = lookup(kernels.attributes["rock.arch"].value)
            conversion, attribute = _BACKENDS[target.backend](target)
            passes = f"gpu.module(cse, convert-scf-to-cf, {conversion}, reconcile-unrealized-casts)"
            pipeline = PassManager.parse(passes, kernels.context)
            pipeline.enable_verifier(False)
            pipeline.run(kernels.operation)
            kernels.attributes["targets"] = ir.Attribute.parse(f"[{attribute}]", kernels.context)
            for function in find_ops(kernels, "llvm.func"):
                _leave_tensor_maps_in_place(function)


def _rocdl(target: Target) -> tuple[str, str]:
    wave = "" if target.wave_size == 64 else ", flags = {no_wave64}"
    attribute = f'#rocdl.target<O = 3, chip = "{target.name}", abi = "{CODE_OBJECT_VERSION}"{wave}>'
    return f"convert-gpu-to-rocdl{{chipset={target.name}}}", attribute


def _nvvm(target: Target) -> tuple[str, str]:
    return "convert-gpu-to-nvvm", f'#nvvm.target<O = 3, chip = "{target.name}", features = "+ptx{target.ptx_version}">'


_BACKENDS = {Backend.AMDGPU: _rocdl, Backend.NVPTX: _nvvm}  # Each gives its pass and its target attribute.


def _leave_tensor_maps_in_place(function: Any) -> None:
    """A tensor map is passed by value, and TMA reads it where the launch put it. Only an llvm.func can say so."""
    if "arg_attrs" in function.attributes:
        with function.context:
            arguments = [{item.name: item.attr for item in argument} for argument in function.attributes["arg_attrs"]]
            for argument, value in zip(arguments, function.regions[0].blocks[0].arguments, strict=True):
                if str(value.type) == "!llvm.ptr":
                    argument["llvm.byval"] = ir.Attribute.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>")
                    argument["nvvm.grid_constant"] = ir.UnitAttr.get()
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(argument) for argument in arguments])
