"""gridwise-to-gpu: emits each step's kernel, and leaves a launch in its place.

    %o = "rock.step"(%q, %k, %v) {kind = "attention", name = "f", arch = "gfx942", grid = ..., work = {...}}

becomes

    %o = "rock.launch"(%q, %k, %v) {kernel = @rock_kernels::@f, grid = ...}
    gpu.module @rock_kernels attributes {rock.arch = "gfx942"} { gpu.func @f(...) kernel {...} }

Ops that are not yet steps go through gridwise-to-launches first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import Extent
from rockgen.dialect import LaunchOp
from rockgen.dialect.attributes import to_attribute
from rockgen.dialect.operations import LITERALS, erase_with_bundles, find_ops, producer, rewrite_each
from rockgen.dialect.signature import enclosing_function, plain, resolve, size_of
from rockgen.passes.graph_options import planned_target
from rockgen.passes.gridwise_to_launches import GridwiseToLaunches
from rockgen.passes.kernel.ir.values import create
from rockgen.passes.kernel.isa.frame import Signature, kernel_frame
from rockgen.passes.parameters import KernelNames, embedded_bytes, numbered
from rockgen.passes.steps import read_work
from rockgen.passes.targets import Target

KERNEL_MODULE = "rock_kernels"
_MAX_WEIGHTS_IN_PTX = 64 << 10  # The driver takes about two seconds to read a MiB of them.
_KEPT_ATTRIBUTES = ("grid", "block", "workspaceSizes", "updates")


@dataclass(frozen=True)
class GridwiseToGpu:
    def __call__(self, module: Any, pass_: Any) -> None:
        if GridwiseToLaunches()(module, pass_):
            rewrite_each(find_ops(module, "rock.step"), pass_, _Emitter(module).lower)


def _likeness(step: Any) -> Hashable:
    """All that a step's kernel depends on, but for what it holds of its inputs."""
    attributes = tuple((name, step.attributes[name]) for name in step.attributes if name != "name")
    return step.operation.parent, attributes, tuple(value.type for value in (*step.inputs, *step.outputs))


class _Emitter:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._kernel_modules: dict[str, ir.Operation] = {}
        self._names = KernelNames(module)
        # Steps that differ only in their buffers, as those of equal layers do, share a kernel.
        self._emitted: dict[Hashable, tuple[str, list[tuple[str, Extent]]]] = {}
        self._literals: defaultdict[Hashable, set[ir.Attribute]] = defaultdict(set)  # By a likeness and an input.
        for step in find_ops(module, "rock.step"):
            for number, value in enumerate(step.inputs):
                if literal := producer(value, *LITERALS):
                    self._literals[_likeness(step), number].add(literal.attributes[LITERALS[literal.operation.name]])

    def lower(self, step: Any) -> None:
        target, read = planned_target(step), len(step.inputs) - step.option("updates", 0)
        inputs, updated, outputs = step.inputs[:read], step.inputs[read:], step.outputs
        signature, module = self._signature(step, inputs, outputs), self._kernel_module(target)
        held = tuple(signature.constants.get(buffer) or signature.sizes.get(buffer) for buffer in inputs)
        if (key := (_likeness(step), held)) not in self._emitted:
            work = read_work(step, inputs + outputs, target)
            signature = replace(signature, name=self._names.claim(step, signature.name))
            with ir.InsertionPoint(module.regions[0].blocks[0]), kernel_frame(target, signature) as frame:
                work.emit(frame)
            self._emitted[key] = signature.name, [(dtype.name, number) for number, dtype in frame.scalars]
        name, scalars = self._emitted[key]
        attributes = {
            **{name: step.attributes.get(name) for name in _KEPT_ATTRIBUTES},
            "kernel": ir.SymbolRefAttr.get([module.attributes["sym_name"].value, name]),
            "scalars": scalars or None,
            "dynamicLdsBytes": (target.dynamic_lds and signature.lds_bytes) or None,
            "tensorMaps": list(signature.tensor_maps) or None,
            "overlapsPrevious": signature.overlaps_previous and target.early_launch,
        }
        with ir.InsertionPoint(step):
            launch = LaunchOp.build([*signature.inputs, *updated], [value.type for value in outputs], attributes)
        for old, new in zip(outputs, launch.outputs, strict=True):
            old.replace_all_uses_with(new)
        erase_with_bundles(step)
        for unused in [constant for constant in (*signature.constants, *signature.sizes) if not list(constant.uses)]:
            unused.owner.erase()

    def _signature(self, step: Any, inputs: list[ir.Value], outputs: list[ir.Value]) -> Signature:
        """Constants go into the code object and sizes among the scalars, so neither is a pointer."""
        maps = [{item.name: item.attr for item in fields} for fields in step.attributes.get("tensorMaps", ())]
        # A tensor map is encoded on the host, from a parameter's address.
        mapped = [(inputs + outputs)[fields["parameter"].value] for fields in maps]
        likeness = _likeness(step)
        # Each layer's own weights stay out, or no two layers could share the code.
        shared = [buffer for at, buffer in enumerate(inputs) if len(self._literals[likeness, at]) == 1]
        contents = {buffer: embedded_bytes(buffer) for buffer in shared if buffer not in mapped}
        constants = {buffer: data for buffer, data in contents.items() if data is not None}
        if step.option("kind") in ("gemm", "map") and planned_target(step).ptx_version:
            constants = {buffer: data for buffer, data in constants.items() if len(data) <= _MAX_WEIGHTS_IN_PTX}
        sizes = {buffer: size for buffer in inputs if (size := size_of(buffer)) is not None}
        inputs = [buffer for buffer in inputs if buffer not in constants and buffer not in sizes]
        for fields, buffer in zip(maps, mapped, strict=True):
            fields["parameter"] = (inputs + outputs).index(buffer)
        name, grid = step.option("name"), step.attributes["grid"]
        threads, lds_bytes = step.attributes["block"][0], step.option("ldsBytes", 0)
        workgroups = resolve(plain(grid[0]), enclosing_function(outputs[0]))
        overlaps = step.has("overlapsPrevious")
        return Signature(name, inputs, outputs, workgroups, threads, lds_bytes, maps, overlaps, constants, sizes)

    def _kernel_module(self, target: Target) -> ir.Operation:
        """One per target, so that all kernels are compiled and linked together."""
        if target.name not in self._kernel_modules:
            symbols = ir.SymbolTable(self._module)
            name = next(name for name in numbered(KERNEL_MODULE) if name not in symbols)
            attributes = {"sym_name": to_attribute(name), "rock.arch": to_attribute(target.name)}
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                module = create("gpu.module", attributes=attributes, regions=1)
            module.regions[0].blocks.append()
            self._module.attributes["gpu.container_module"] = ir.UnitAttr.get()
            self._kernel_modules[target.name] = module
        return self._kernel_modules[target.name]
