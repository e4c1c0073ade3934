"""The ops of a function that no kernel takes: cut out for the host, computed ahead, or refused."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from rockgen.core.dtypes import DTYPES
from rockgen.core.extents import Symbolic
from rockgen.dialect import signature
from rockgen.dialect.attributes import dense_elements
from rockgen.dialect.operations import BUNDLE, LITERALS, all_ops, producer
from rockgen.dialect.parsing import describe_location
from rockgen.driver import modules, report
from rockgen.errors import RockgenError
from rockgen.passes.host_lowering import to_linalg
from rockgen.passes.match.graph_ops import SIZE_OPS
from rockgen.passes.parameters import MAX_EMBEDDED_BYTES, RESHAPES, fits_code_object, unreshaped

_ADVICE = "--emit=program writes the whole function, and its `kernels` have the code"


def evaluate(ops: Sequence[ir.Operation], values: Sequence[ir.Value]) -> list[np.ndarray]:
    """`ops`, in their order, compute `values` from nothing."""
    from rockgen.runtime.host_function import HostFunction  # Most functions need no JIT.

    return HostFunction(outline(ops, [], values))([])


def fold_kernel_operands(function: Any) -> None:
    """Makes a literal of each computed constant that an attention reads, so that it can go into the code object."""
    ops = [op.operation for op in modules.body_ops(function)]
    varying = set(function.arguments)
    wanted: dict[ir.Value, None] = {}
    for op in ops:
        is_ours = _is_ours(op)
        for value in op.operands if is_ours and op.name != "rock.launch" else ():
            if value not in varying and value.owner.operation.name not in LITERALS and fits_code_object(value):
                wanted[value] = None
        if is_ours or any(value in varying for value in used_values(op)):
            varying.update(op.results)
    if not wanted:
        return
    sources = _ops_behind(wanted, ops)
    for value, array in zip(wanted, evaluate(sources, list(wanted)), strict=True):
        _replace_by_literal(value, array)
    for op in reversed(sources):
        if not any(list(result.uses) for result in op.results):
            op.erase()


def require_static_host_ops(function: Any) -> None:
    """Only kernels take dynamic sizes. A static rock.iota or rock.size that the host needs becomes a literal."""
    *ops, end = (op.operation for op in modules.body_ops(function))
    has_scalars = bool(signature.symbols(function))  # Without, a `?` is one that the host's ops work out themselves.
    for op in _ops_behind(end.operands, ops):
        if op.name in SIZE_OPS and op.result.type.has_static_shape:
            size = signature.size_of(op.result)
            if not isinstance(size, Symbolic):
                shape, dtype = op.result.type.shape, DTYPES[str(op.result.type.element_type)].numpy
                values = np.arange(shape[0]) if size is None else np.full(shape, size)
                _replace_by_literal(op.result, values.astype(dtype))
                op.erase()
        elif has_scalars and _needs_sizes_on_the_host(op):
            message = f"{op.name} is in no kernel, and the host runs only ops whose sizes are static"
            raise RockgenError("\n".join([describe_location(op.location) + message, *report.not_taken(function)]))


def _needs_sizes_on_the_host(op: ir.Operation) -> bool:
    return not _is_ours(op) and op.name not in RESHAPES and any(map(_is_dynamic, [*op.operands, *op.results]))


def _is_ours(op: ir.Operation) -> bool:
    return op.name.startswith("rock.") or op.name == BUNDLE


def _is_dynamic(value: ir.Value) -> bool:
    if isinstance(value.type, ir.ShapedType) and not value.type.has_static_shape:
        return True
    sliced = producer(value, "tosa.slice")
    return producer(value, "rock.size") is not None or (sliced is not None and "rock.start" in sliced.attributes)


def _replace_by_literal(value: ir.Value, array: np.ndarray) -> None:
    content = dense_elements(array, value.type)
    place = ir.InsertionPoint(value.owner.operation)
    literal = ir.Operation.create("arith.constant", [value.type], attributes={"value": content}, ip=place)
    value.replace_all_uses_with(literal.result)


def used_values(op: ir.Operation) -> list[ir.Value]:
    """The op's operands, and the values that its regions capture."""
    if not len(op.regions):
        return list(op.operands)
    nested = all_ops(op)
    inner = {result for child in nested for result in child.results}
    inner |= {arg for child in nested for region in child.regions for block in region for arg in block.arguments}
    return [value for child in nested for value in child.operands if value not in inner]


def _ops_behind(values: Iterable[ir.Value], ops: Sequence[ir.Operation]) -> list[ir.Operation]:
    """Those of `ops` that the values depend on, in their order."""
    needed, found = set(values), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(used_values(op))
            found.append(op)
    return found[::-1]


def outline(ops: Sequence[ir.Operation], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Module:
    """A module on linalg, whose one function computes `outputs` from `inputs` with copies of `ops`."""
    module = ir.Module.create()
    signature = ([value.type for value in inputs], [value.type for value in outputs])
    block = func.FuncOp("host_ops", signature, ip=ir.InsertionPoint(module.body)).add_entry_block()
    copies = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for op in ops:
            clone = op.clone()
            for child in all_ops(clone):
                for index, operand in enumerate(child.operands):
                    if operand in copies:
                        child.operands[index] = copies[operand]
            copies.update(zip(op.results, clone.results, strict=True))
        func.ReturnOp([copies[value] for value in outputs])
    to_linalg(module)
    return module


def require_only_kernels(module: ir.Module, stage: str) -> None:
    """Code objects and assembly hold kernels only, so this refuses a function that its kernels do not compute."""
    functions = modules.functions(module)
    entries = {function.name.value for function in modules.entry_points(module)}
    for function in functions:
        name, launches = function.name.value, _launches(function)
        if not launches and name not in entries:
            continue
        if missing := _left_out(function):
            advice = _ADVICE + ("; -fut takes one function" if len(functions) > 1 else "")
            subject = "it has" if launches else "it has no kernel, only"
            message = f"the {stage} would not compute all of @{name}: {subject} {missing}. {advice}"
            raise RockgenError("\n".join([describe_location(function.location) + message, *report.not_taken(function)]))
        if len(launches) > 1:
            kernels = ", ".join(op.attributes["kernel"].value[-1] for op in launches)
            note = "@%s takes %d launches, in this order: %s; --emit=report lists their arguments and workspaces"
            logging.getLogger("rockgen").info(note, name, len(launches), kernels)


def _launches(function: Any) -> list[Any]:
    return [op for op in modules.body_ops(function) if op.operation.name == "rock.launch"]


def _left_out(function: Any) -> str | None:
    *ops, end = (op.operation for op in modules.body_ops(function))
    names = dict.fromkeys(op.name for op in _ops_behind(end.operands, ops))
    free = {*RESHAPES, *LITERALS, BUNDLE, "tosa.const_shape", "tensor.empty", "rock.launch"}
    if host_ops := [name for name in names if name not in free]:
        return f"ops outside the kernels ({', '.join(host_ops)})"
    returned = [unreshaped(value) for value in end.operands]
    for number, value in enumerate(returned):
        if not producer(value, "rock.launch", BUNDLE) or value in returned[:number]:
            return f"a result that no kernel writes (result {number} is a copy of an argument, constant or result)"
    for value in (value for op in _launches(function) for value in op.inputs[::-1][: op.option("updates", 0)]):
        if not producer(unreshaped(value), "rock.launch", BUNDLE) or len(list(unreshaped(value).uses)) > 1:
            return f"an update that starts from a copy ({value.type})"
    for value in (unreshaped(value) for op in _launches(function) for value in op.inputs):
        if producer(value, *LITERALS):
            limit = f"{MAX_EMBEDDED_BYTES >> 20} MiB"
            reasons = f"over {limit}, fp8, read by TMA, or one of several for a shared kernel"
            return f"a constant that a code object cannot hold ({value.type}: {reasons})"
    return None
