"""The passes, for a pipeline that is somebody else's. docs/embedding.md shows how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen import dialect
from rockgen.dialect.operations import find_ops
from rockgen.driver.options import resolve
from rockgen.driver.plan_builder import read_launch
from rockgen.errors import RockgenError
from rockgen.passes import codegen
from rockgen.passes.gridwise_to_gpu import GridwiseToGpu
from rockgen.passes.gridwise_to_launches import GridwiseToLaunches
from rockgen.passes.rock_to_gridwise import RockToGridwise
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.runtime.plan import Kernel, TensorMap

__all__ = [
    "GridwiseToGpu",
    "GridwiseToLaunches",
    "KernelLaunch",
    "RockToGridwise",
    "TosaToRock",
    "add_passes",
    "launches",
]


@dataclass(frozen=True)
class KernelLaunch:
    """The kernel's parameters are a pointer per input, a pointer per output, and then the tensor maps."""

    op: Any
    kernel: Kernel
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    dynamic_lds_bytes: int
    tensor_maps: tuple[TensorMap, ...]
    """The `buffer` of each counts the inputs and then the outputs."""


def add_passes(
    manager: PassManager,
    context: ir.Context,
    *,
    arch: str | None = None,
    perf_config: str | None = None,
    num_cu: int | None = None,
    num_chiplets: int | None = None,
) -> None:
    """Appends the passes that turn each attention of a TOSA module into `rock.launch` ops and a `gpu.module`.

    `manager` runs on the module, in `context`. This loads the rock dialect there, and turns its multithreading off.
    """
    if not isinstance(manager, PassManager) or not isinstance(context, ir.Context):
        raise RockgenError("add_passes takes a PassManager and a Context of torch_mlir")
    if not str(manager).startswith(("builtin.module(", "any(")):
        raise RockgenError(
            "the passes add a gpu.module beside the functions, so the manager must run on builtin.module"
        )
    options = resolve(arch, None, perf_config, num_cu, num_chiplets)
    dialect.load(context)
    planner = RockToGridwise(options.arch, options.perf_config, options.num_cu, options.num_chiplets)
    for name, step in (
        ("tosa-to-rock", TosaToRock()),
        ("rock-to-gridwise", planner),
        ("gridwise-to-gpu", GridwiseToGpu()),
    ):
        manager.add(_in_context(step), name)


def _in_context(step: Any) -> Any:
    def run(op: Any, pass_: Any) -> None:
        with op.context, ir.Location.unknown():
            step(op, pass_)

    return run


def launches(module: ir.Module) -> list[KernelLaunch]:
    """Each `rock.launch` of the module in program order, with its compiled kernel. The module is not changed."""
    ops = find_ops(module.operation, "rock.launch")
    with module.context, ir.Location.unknown():
        kernels = ir.Module.create()
        for op in find_ops(module.operation, "gpu.module"):
            if "rock.arch" in op.attributes:
                op.operation.clone(ip=ir.InsertionPoint(kernels.body))
        codegen.lower_to_llvm(kernels)
        generated = {kernel.name: kernel for kernel in codegen.generate(kernels)}
    found = []
    for op in ops:
        inputs, outputs = tuple(op.inputs), tuple(op.outputs)
        numbers = tuple(range(len(inputs) + len(outputs)))
        launch = read_launch(op.operation, generated, numbers[: len(inputs)], numbers[len(inputs) :])
        found.append(KernelLaunch(op, launch.kernel, inputs, outputs, launch.dynamic_lds_bytes, launch.tensor_maps))
    return found
