"""The pipeline: one function per stage, each working on the module in place.

Each stage imports its own pass, so that stopping early also starts faster.
"""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch_mlir import ir

from rockgen import dialect
from rockgen.dialect.operations import MAP_OPS
from rockgen.driver import modules, report
from rockgen.driver.host_ops import fold_kernel_operands, require_only_kernels, require_static_host_ops
from rockgen.driver.options import Options
from rockgen.driver.plan_builder import schedule
from rockgen.driver.source import Source
from rockgen.errors import RockgenError, Unsupported
from rockgen.frontends.problem import Problem
from rockgen.passes import codegen
from rockgen.passes.graph_options import is_written_for, named_arch, target_for
from rockgen.passes.parameters import LSE_FIRST
from rockgen.passes.targets import DEFAULT_TARGET, UnknownTarget, lookup
from rockgen.program import Program
from rockgen.program.resources import amd_resources
from rockgen.runtime.plan import Plan

if TYPE_CHECKING:
    from rockgen.passes.rock_to_gridwise import RockToGridwise

_OPS_WITH_ARCH = (
    "rock.gridwise_attention",
    "rock.attention_backward",
    "rock.merge_splits",
    "rock.append_kv",
    "rock.linear_attention",
    "rock.gemm",
    "rock.step",
    *MAP_OPS,
)
Result = TypeVar("Result")
_SPARE_REGISTERS = (0, 24, 56)


def _infer_shapes(module: ir.Module) -> None:
    from rockgen.passes.shape_inference import infer_shapes

    for function in modules.functions(module) if _stage_of(module) == "tosa" else ():
        infer_shapes(function)


def _fuse(module: ir.Module) -> None:
    if any(op.operation.name.startswith(("tosa.", "tensor.", "rock.iota")) for op in _function_ops(module)):
        from rockgen.passes.fuse_tosa import FuseTosa

        modules.run_pass(module, FuseTosa())


def _match(module: ir.Module, source: Source, options: Options) -> None:
    from rockgen.passes.tosa_to_rock import TosaToRock

    _infer_shapes(module)
    modules.run_pass(module, TosaToRock())
    _fuse(module)
    if not isinstance(source.content, Problem):
        return
    if source.content.return_lse:
        modules.functions(module)[0].attributes[LSE_FIRST] = ir.UnitAttr.get()
    if source.content.split_kv is None:
        return
    # split_kv promises that many partial results and no workspace, but not where their borders lie.
    for op in _function_ops(module, "rock.attention"):
        if "splitLength" in op.attributes:
            del op.attributes["splitLength"]
        if "splitKV" not in op.attributes:
            op.attributes["splitKV"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)


def _plan_grid(module: ir.Module, source: Source, options: Options) -> None:
    for function in modules.functions(module):
        modules.require_static_tensors(function)
        require_static_host_ops(function)
        fold_kernel_operands(function)
    modules.run_pass(module, planner(options))


def planner(options: Options) -> RockToGridwise:
    from rockgen.passes.rock_to_gridwise import RockToGridwise

    return RockToGridwise(
        arch=options.arch,
        perf_config=options.perf_config,
        num_cu=options.num_cu,
        num_chiplets=options.num_chiplets,
        spare_registers=options.spare_registers,
        tuned=options.tuned,
    )


def _build_kernels(module: ir.Module, source: Source, options: Options) -> None:
    from rockgen.passes.gridwise_to_gpu import GridwiseToGpu

    for function in modules.functions(module):
        fold_kernel_operands(function)
    modules.run_pass(module, GridwiseToGpu())


def _lower_kernels(module: ir.Module, source: Source, options: Options) -> None:
    codegen.lower_to_llvm(module)


_STAGES: dict[str, Callable[[ir.Module, Source, Options], None]] = {
    "rock": _match,
    "gridwise": _plan_grid,
    "gpu": _build_kernels,
    "llvm": _lower_kernels,
}
_ORDER = ["tosa", *_STAGES]


def compile_plan(source: Source, options: Options) -> Plan:
    return _without_spills(partial(_compile_plan, source), options)


def emit(source: Source, stage: str, options: Options) -> str | bytes:
    return _without_spills(partial(_emit, source, stage), options)


def _compile_plan(source: Source, options: Options) -> tuple[Plan, list[codegen.GeneratedKernel]]:
    with modules.opened(source, options.arch) as module, _collected_notes() as notes:
        function = modules.keep_only(module, options.function)
        _infer_shapes(module)
        modules.require_static_tensors(function)
        options = replace(options, arch=_target(module, options))
        _advance(module, source, options, "gridwise")
        described = report.describe_ops(_function_ops(module)) | {"not_taken": report.not_taken(module)}
        _advance(module, source, options, "llvm")
        problem = source.content if isinstance(source.content, Problem) else None
        kernels = codegen.generate(module)
        plan, host_ops = schedule(modules.functions(module)[0], kernels, str(options.arch), problem)
    return replace(plan, report=report.describe(plan, described, host_ops, notes)), kernels


def _emit(source: Source, stage: str, options: Options) -> tuple[str | bytes, list[codegen.GeneratedKernel]]:
    with modules.opened(source, options.arch) as module:
        if options.function is not None or not modules.functions(module):
            modules.keep_only(module, options.function)
        if stage == "tosa" and _stage_of(module) == "tosa":
            return dialect.to_text(module), []
        modules.inline_calls(module)
        if stage == "report":
            names = [function.name.value for function in modules.functions(module)]
            programs = [Program(compile_plan(source, replace(options, function=name))) for name in names]
            return json.dumps(report.combine([program.report for program in programs]), indent=2) + "\n", []
        if stage in _ORDER and _ORDER.index(_stage_of(module)) > _ORDER.index(stage):
            raise RockgenError(f"cannot emit {stage}: {source.name} is already at the {_stage_of(module)} stage")
        if stage != "rock":
            options = replace(options, arch=_target(module, options))
        _advance(module, source, options, stage if stage in _ORDER else "llvm")
        if stage in _ORDER:
            return dialect.to_text(module), []
        require_only_kernels(module, "assembly" if stage == "asm" else "binary")
        kernels = codegen.generate(module)
    code = {kernel.assembly: kernel.binary for kernel in kernels}
    if not code:
        raise RockgenError(f"{source.name} holds nothing that a kernel computes, so there is none to emit")
    if stage == "binary" and len(code) > 1:
        raise RockgenError(f"{source.name} holds several gpu.modules, which do not make one binary")
    return "\n".join(code) if stage == "asm" else next(iter(code.values())), kernels


def advance_to_rock(module: ir.Module, source: Source, options: Options) -> str:
    """For those who only look at the attentions. Returns the target."""
    if options.function is not None or not modules.functions(module):
        modules.keep_only(module, options.function)
    modules.inline_calls(module)
    _infer_shapes(module)
    for function in modules.functions(module):
        modules.require_static_tensors(function)
    _advance(module, source, options, "rock")
    return _target(module, options)


def other_chips(source: Source, arch: str) -> list[str]:
    """The chips other than `arch` that the source's functions name, as they spell them."""
    with modules.opened(source) as module:
        others = [op for op in modules.functions(module) if not is_written_for(op, lookup(arch))]
        return list(dict.fromkeys(str(named_arch(op)) for op in others))


def _advance(module: ir.Module, source: Source, options: Options, goal: str) -> None:
    if (start := _stage_of(module)) == "rock" != goal:  # It may have been through tosa-to-rock alone.
        _fuse(module)
    for stage in _ORDER[_ORDER.index(start) + 1 : _ORDER.index(goal) + 1]:
        _STAGES[stage](module, source, options)


def _function_ops(module: ir.Module, name: str | None = None) -> list[Any]:
    ops = [op for function in modules.functions(module) for op in modules.body_ops(function)]
    return [op for op in ops if name in (None, op.operation.name)]


def _gpu_modules(module: ir.Module) -> list[Any]:
    return [op for op in module.body.operations if op.operation.name == "gpu.module"]


def _stage_of(module: ir.Module) -> str:
    names = {op.operation.name for op in _function_ops(module)}
    unplanned = {op.operation.name for op in _function_ops(module) if "arch" not in op.attributes}
    if "rock.attention" in names or unplanned.intersection(_OPS_WITH_ARCH):
        return "rock"
    if names.intersection(_OPS_WITH_ARCH):
        return "gridwise"
    if gpu_modules := _gpu_modules(module):
        return "llvm" if all("targets" in op.attributes for op in gpu_modules) else "gpu"
    return "tosa"


def _target(module: ir.Module, options: Options) -> str:
    """IR past the rock stage has its target. Before that the option decides, then the graph."""
    planned = [_known_arch(op, "arch") for op in _function_ops(module) if op.operation.name in _OPS_WITH_ARCH]
    planned += [_known_arch(op, "rock.arch") for op in _gpu_modules(module)]
    if fixed := sorted({arch for arch in planned if arch}):
        if len(fixed) > 1:
            raise RockgenError(f"this IR is planned for several targets: {', '.join(fixed)}")
        if options.arch not in (None, fixed[0]):
            raise RockgenError(f"this IR is already planned for {fixed[0]}, not for {options.arch}: name that arch")
        return fixed[0]
    chosen = {}
    for function in modules.functions(module):
        try:
            chosen[function.name.value] = target_for(function, options.arch).name, named_arch(function)
        except Unsupported as refusal:
            raise RockgenError(f"{modules.describe_location(function.location)}{refusal}") from None
    named = {arch: name for name, (arch, spelling) in chosen.items() if spelling}
    if len(named) > 1:
        listed = ", ".join(f"@{name} for {arch}" for arch, name in named.items())
        raise RockgenError(f"the functions ask for several targets ({listed}): give -fut, or one -arch for all")
    return next(iter(named), options.arch or DEFAULT_TARGET.name)


def _known_arch(op: Any, attribute: str) -> str | None:
    try:
        return lookup(op.attributes[attribute].value).name
    except (KeyError, AttributeError, UnknownTarget):
        return None


@contextmanager
def _collected_notes() -> Iterator[list[str]]:
    """What the passes say about hints, so that a cache hit can say it again."""
    notes: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return True

    logger = logging.getLogger("rockgen")
    logger.addFilter(collect)
    try:
        yield notes
    finally:
        logger.removeFilter(collect)


def _without_spills(
    build: Callable[[Options], tuple[Result, list[codegen.GeneratedKernel]]], options: Options
) -> Result:
    """The planner only estimates registers, so where LLVM finds that an AMD default spills, it is planned again.

    Returns the first result that does not spill, or else the one that spills least. A chosen tiling stands.
    """
    if options.perf_config or options.tuned:
        return build(options)[0]
    attempts: list[tuple[int, Result]] = []
    for spare in _SPARE_REGISTERS:
        result, kernels = build(replace(options, spare_registers=spare))
        if not (spills := sum(map(_spills, kernels))):
            return result
        attempts.append((spills, result))
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _spills(kernel: codegen.GeneratedKernel) -> int:
    return amd_resources(kernel.assembly, kernel.name)["spills"] if ".amdgpu_metadata" in kernel.assembly else 0
