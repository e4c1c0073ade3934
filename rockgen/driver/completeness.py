"""Code objects and assembly hold kernels only. This refuses a function that its kernels alone do not compute."""

from __future__ import annotations

import logging
from typing import Any

from torch_mlir import ir

from rockgen.dialect.bundles import BUNDLE
from rockgen.driver import modules, report
from rockgen.driver.outlining import used_values
from rockgen.errors import RockgenError
from rockgen.passes.constants import LITERALS, MAX_EMBEDDED_BYTES
from rockgen.passes.parameters import RESHAPES, unreshaped

_ADVICE = "--emit=program writes the whole function, and its `kernels` have the code"


def require_only_kernels(module: ir.Module, stage: str) -> None:
    """`module` is at the gpu stage or later."""
    functions = modules.functions(module)
    entries = {function.name.value for function in modules.entry_points(module)}
    for function in functions:
        name, launches = function.name.value, _launches(function)
        if not launches and name not in entries:
            continue
        if missing := _left_out(function):
            advice = _ADVICE + ("; -fut takes one function" if len(functions) > 1 else "")
            subject = "it has" if launches else "it holds no attention, only"
            message = f"the {stage} would not compute all of @{name}: {subject} {missing}. {advice}"
            raise RockgenError(
                "\n".join([modules.describe_location(function.location) + message, *report.not_taken(function)])
            )
        if len(launches) > 1:
            kernels = ", ".join(op.attributes["kernel"].value[-1] for op in launches)
            note = "@%s takes %d launches, in this order: %s; --emit=report lists their arguments and workspaces"
            logging.getLogger("rockgen").info(note, name, len(launches), kernels)


def _launches(function: Any) -> list[Any]:
    return [op for op in modules.body_ops(function) if op.operation.name == "rock.launch"]


def _left_out(function: Any) -> str | None:
    *ops, end = (op.operation for op in modules.body_ops(function))
    needed, names = set(end.operands), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(used_values(op))
            names.append(op.name)
    free = {*RESHAPES, *LITERALS, BUNDLE, "tosa.const_shape", "tensor.empty", "rock.launch"}
    if host_ops := [name for name in dict.fromkeys(reversed(names)) if name not in free]:
        return f"ops outside the kernels ({', '.join(host_ops)})"
    returned = [unreshaped(value) for value in end.operands]
    for number, value in enumerate(returned):
        if not _is_made_by(value, "rock.launch") or value in returned[:number]:
            return f"a result that no kernel writes (result {number} is a copy of an argument, constant or result)"
    for value in (unreshaped(value) for op in _launches(function) for value in op.inputs):
        if _is_made_by(value, *LITERALS):
            limit = f"{MAX_EMBEDDED_BYTES >> 20} MiB"
            return f"a constant that a code object cannot hold ({value.type}: over {limit}, fp8, or read by TMA)"
    return None


def _is_made_by(value: ir.Value, *names: str) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name in names
