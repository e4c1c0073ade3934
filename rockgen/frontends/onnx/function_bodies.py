"""The bodies of the ops that have no rule: the model's own functions, and those that ONNX defines by other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
from onnx import defs, helper

from rockgen.dialect.parsing import MAX_OPS
from rockgen.errors import RockgenError, require
from rockgen.frontends.onnx.model_file import nested_nodes, shown
from rockgen.frontends.onnx.node_rules import RULES
from rockgen.frontends.tensor_ops import Value


def _domain(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else shown(item.domain)


def op_name(node: Any) -> str:
    return f"{_domain(node)}.{shown(node.op_type)}".removeprefix(".")


def opsets_of(owner: Any) -> dict[str, int]:
    return {_domain(item): item.version for item in owner.opset_import}


def _key(node: Any) -> tuple[Any, ...]:
    return node.domain, node.op_type, node.overload


class Functions:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._own = {(item.domain, item.name, item.overload): item for item in model.functions}
        self._check_size()

    def has(self, node: Any) -> bool:
        return _key(node) in self._own

    def _check_size(self) -> None:
        """Calls of calls multiply, so they are counted before any is followed."""
        calls = {key: list(map(_key, nested_nodes(item.node))) for key, item in self._own.items()}
        counts: dict[Any, int] = {}
        try:
            for key in TopologicalSorter(calls).static_order():
                counts[key] = min(1 + sum(counts[callee] for callee in calls.get(key, ())), MAX_OPS + 1)
        except CycleError as error:
            raise RockgenError(f"the function {shown(error.args[1][0][1])} calls itself") from None
        total = sum(counts.get(_key(node), 1) for node in nested_nodes(self._model.graph.node))
        require(total <= MAX_OPS, f"the graph has over {MAX_OPS:,} ops; compile it in parts")

    def body(
        self, node: Any, inputs: Sequence[Value | None], attributes: Mapping[Any, Any], opsets: Mapping[str, int]
    ) -> tuple[Any, dict[Any, Any]]:
        """The FunctionProto, and the call's attributes with their defaults."""
        if own := self._own.get(_key(node)):
            return own, {item.name: item for item in own.attribute_proto} | dict(attributes)
        version = min(opsets.get("", 0), defs.onnx_opset_version())
        if (schema := _function_schema(node, version)) is None:
            raise RockgenError(f"the op is not supported{self._others(node, version)}")
        call = helper.make_node(schema.name, list(map(shown, node.input)), list(map(shown, node.output)))
        for name, item in attributes.items():
            call.attribute.append(item)
            call.attribute[-1].name = shown(name)
        defaults = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
        try:
            return _standard_body(schema, call, inputs, version), defaults | dict(attributes)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
            raise RockgenError(f"ONNX gives no body for it: {shown(str(error).splitlines()[0])}") from None

    def _others(self, node: Any, version: int) -> str:
        """So that one try tells of all."""
        nodes = (item for body in (self._model.graph, *self._own.values()) for item in nested_nodes(body.node))
        others = {op_name(item): item for item in nodes if not self.has(item)}
        known = {*RULES, "If", op_name(node)}
        lacking = sorted(
            name for name, item in others.items() if name not in known and not _function_schema(item, version)
        )
        return f", nor are the model's {', '.join(lacking[:20])}" if lacking else ""


def _function_schema(node: Any, version: int) -> Any:
    if _domain(node) or version < 1 or not defs.has(name := shown(node.op_type), version, ""):
        return None
    schema: Any = defs.get_schema(name, version, "")
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _standard_body(schema: Any, call: Any, inputs: Sequence[Value | None], version: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    onnx.checker.check_node(call, context)
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    chosen = max((own for own in versions if own <= version), default=min(versions))
    if schema.has_function:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(chosen))
    types = [_type_of(value).SerializeToString() for value in inputs]
    data = schema.get_context_dependent_function_with_opset_version(chosen, call.SerializeToString(), types)
    require(data, "not for these inputs")
    return onnx.FunctionProto.FromString(data)


def _type_of(value: Value | None) -> Any:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.type.numpy), shape)
