"""A dynamic spec as rock IR: one function, whose signature describes its tensors in terms of its scalars."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from rockgen.core.append_spec import AppendSpec
from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.spec import SPLIT, MergeSpec, Spec
from rockgen.core.views import View
from rockgen.dialect.append_conversion import build_append
from rockgen.dialect.attributes import to_attribute
from rockgen.dialect.backward_conversion import build_backward
from rockgen.dialect.conversion import build_op
from rockgen.dialect.signature import scalar_entry, tensor_type


def build(spec: Spec, arch: str) -> ir.Module:
    """In the current context. Only a merge and an append need `arch`, as they have no stage before their target."""
    forward = spec.attention if isinstance(spec, BackwardSpec) else spec
    unsplit = {} if isinstance(spec, AppendSpec) else {view: view.without_axis(SPLIT) for view in forward.results}
    tensors: dict[str, View] = {}
    for view in spec.inputs:
        tensors.setdefault(view.buffer, unsplit.get(view, view))
    results = [unsplit.get(view, view) for view in spec.results]
    inputs = [*map(_type_of, tensors.values()), *(ir.Type.parse(symbol.dtype.name) for symbol in spec.symbols)]
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(f"rock_{spec.operation}", (inputs, list(map(_type_of, results))))
    function.attributes["arg_attrs"] = to_attribute([*map(_entry, tensors.values()), *map(scalar_entry, spec.symbols)])
    updated = {"rock.updated": isinstance(spec, AppendSpec)}
    function.attributes["res_attrs"] = to_attribute([_entry(view) | updated for view in results])
    with ir.InsertionPoint(function.add_entry_block()):
        names = [*tensors, *(symbol.value.name for symbol in spec.symbols)]
        given = dict(zip(names, function.arguments, strict=True)), function.type.results
        if isinstance(spec, BackwardSpec):
            func.ReturnOp(build_backward(spec, *given))
            return module
        op = build_append(spec, *given) if isinstance(spec, AppendSpec) else build_op(spec, *given)
        if isinstance(spec, MergeSpec | AppendSpec):
            op.attributes["arch"] = to_attribute(arch)
        func.ReturnOp(list(op.results))
    return module


def _type_of(view: View) -> ir.Type:
    return tensor_type(view.shape, ir.Type.parse(view.dtype.name))


def _entry(view: View) -> dict[str, Any]:
    return {
        "rock.name": view.buffer,
        **{f"rock.{name}": getattr(view, name) for name in ("shape", "strides", "alignment")},
    }
