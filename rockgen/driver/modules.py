"""A source as an MLIR module: opening it, choosing among its functions, and what their signatures must be."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.passmanager import PassManager

from rockgen.core.dtypes import find_dtype
from rockgen.core.spec import Spec
from rockgen.dialect import signature
from rockgen.dialect.operations import run_pipeline
from rockgen.dialect.parsing import describe_location, reading, source_name
from rockgen.driver.source import Source
from rockgen.errors import RockgenError
from rockgen.frontends import rock, tosa
from rockgen.frontends.graph_formats import parse_graph
from rockgen.frontends.problem import Problem
from rockgen.passes.graph_options import ARCH, NUM_CHIPLETS, NUM_CU
from rockgen.passes.targets import DEFAULT_TARGET
from rockgen.runtime.plan import SCALAR_FORMATS


@contextmanager
def opened(source: Source, arch: str | None = None) -> Iterator[ir.Module]:
    """The source as a verified module, inside a context of its own. `arch` is recorded in a problem's function."""
    with reading(source.name) as context:
        if isinstance(source.content, Problem):
            yield tosa.build(source.content, context, arch)
        elif isinstance(source.content, Spec):
            module = rock.build(source.content, arch or DEFAULT_TARGET.name)
            module.operation.verify()
            yield module
        else:
            yield parse_graph(source.content, source.name)


def run_pass(module: ir.Module, python_pass: Any) -> None:
    manager = PassManager("builtin.module")
    manager.add(python_pass, type(python_pass).__name__)
    manager.run(module.operation)


def functions(module: ir.Module) -> list[func.FuncOp]:
    return [op for op in module.body.operations if isinstance(op, func.FuncOp) and not op.is_external]


def body_ops(function: func.FuncOp) -> list[ir.OpView]:
    return [op for block in function.body.blocks for op in block.operations]


def inline_calls(module: ir.Module) -> None:
    if any(op.operation.name == "func.call" for function in functions(module) for op in body_ops(function)):
        _inherit_chips(module)
        run_pipeline(module, "inline{default-pipeline=}")


def _inherit_chips(module: ir.Module) -> None:
    """A wrapper is compiled for the chip that the kernel function inside it names."""
    by_name = {function.name.value: function for function in functions(module)}
    calls = [(caller, op) for caller in by_name.values() for op in body_ops(caller) if op.operation.name == "func.call"]
    for (caller, call), spellings in product(calls, (ARCH, NUM_CU, NUM_CHIPLETS)):
        if (callee := by_name.get(call.callee.value)) and not any(name in caller.attributes for name in spellings):
            for name in (name for name in spellings if name in callee.attributes):
                caller.attributes[name] = callee.attributes[name]


def entry_points(module: ir.Module) -> list[func.FuncOp]:
    """The functions that are marked as kernels, else the public ones, else all."""
    public = [function for function in functions(module) if "sym_visibility" not in function.attributes]
    return list(filter(_is_kernel, functions(module))) or public or functions(module)


def entry_point_names(source: Source) -> list[str]:
    with opened(source) as module:
        if not (names := [function.name.value for function in entry_points(module)]):
            raise RockgenError(f"{source.name} holds no function")
        return names


def _is_kernel(function: func.FuncOp) -> bool:
    return "rock.kernel" in function.attributes or "kernel" in function.attributes


def keep_only(module: ir.Module, name: str | None) -> func.FuncOp:
    """Erases the other functions. Without a name, the choice must be plain: the only one, or the only kernel."""
    chosen = _choose(functions(module), name)
    if "sym_visibility" in chosen.attributes:
        del chosen.attributes["sym_visibility"]
    name = chosen.name.value
    inline_calls(module)
    for function in functions(module):
        if function.name.value != name:
            function.erase()
    (function,) = functions(module)
    return function


def _choose(candidates: list[func.FuncOp], name: str | None) -> func.FuncOp:
    names, source = ", ".join(function.name.value for function in candidates), source_name.get()
    if not candidates:
        raise RockgenError(f"{source} holds no function")
    if name is not None:
        # rocmlir-gen's --clone-harness adds NAME_wrapper, and the commands after it ask for that.
        for wanted, function in product((name, name.removesuffix("_wrapper")), candidates):
            if function.name.value == wanted:
                return function
        raise RockgenError(f"{source} has no function '{name}'; it has {names}")
    public = [function for function in candidates if "sym_visibility" not in function.attributes]
    for narrowed in (candidates, public, list(filter(_is_kernel, candidates))):
        if len(narrowed) == 1:
            return narrowed[0]
    raise RockgenError(f"{source} holds several functions ({names}): name one with function= or -fut")


def require_static_tensors(function: func.FuncOp) -> None:
    """A dynamic tensor or a scalar is allowed where the signature describes it."""
    where = describe_location(function.location)
    if len(function.body.blocks) != 1:
        raise RockgenError(f"{where}@{function.name.value} has branches; its body must be one block")
    for kind, types in (("argument", function.type.inputs), ("result", function.type.results)):
        for index, type_ in enumerate(types):
            entry = signature.entry(function, kind[:3], index)
            is_tensor = isinstance(type_, ir.RankedTensorType) and find_dtype(str(type_.element_type))
            is_scalar = kind == "argument" and "name" in entry and str(type_) in SCALAR_FORMATS
            if is_scalar or (is_tensor and "shape" in entry):
                continue
            require_buffer_type(type_, f"{where}{kind} {index} of @{function.name.value}")


def require_buffer_type(type_: ir.Type, what: str) -> None:
    if not isinstance(type_, ir.RankedTensorType | ir.UnrankedTensorType):
        raise RockgenError(f"{what} must be a tensor, got {type_}")
    if isinstance(type_, ir.UnrankedTensorType):
        raise RockgenError(f"{what} has the dynamic shape {type_}: give it a rank, with `?` for each size that varies")
    if not type_.has_static_shape:
        raise RockgenError(f"{what} has the dynamic shape {type_}, whose sizes do not follow from the arguments' axes")
    if find_dtype(str(type_.element_type)) is None:
        raise RockgenError(f"{what} has the element type {type_.element_type}, which is not supported")
