"""Turns a model into TOSA, node by node. Each op has the name of the node that it comes from as its location."""

from __future__ import annotations

import json
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from onnx import AttributeProto, helper

from rockgen.core.extents import MAX_EXTENT
from rockgen.core.polynomials import Undecided, lowest
from rockgen.dialect.parsing import MAX_OPS, NODE
from rockgen.dialect.signature import CONDITIONS
from rockgen.errors import RockgenError, require
from rockgen.frontends import tensor_ops, tosa_text
from rockgen.frontends.onnx import convolution, grouped_query, quantised_nodes  # noqa: F401  They add all the rules.
from rockgen.frontends.onnx.dimensions import Dimensions, Learnt, is_manageable
from rockgen.frontends.onnx.function_bodies import Functions, op_name, opsets_of
from rockgen.frontends.onnx.known_values import KnownValues
from rockgen.frontends.onnx.model_file import ModelFile, nested_nodes, shown
from rockgen.frontends.onnx.node_rules import RULES, Node, apply_rule
from rockgen.frontends.onnx.stored_tensors import MAX_RANK, PACKED, element_type, stored_value
from rockgen.frontends.tensor_ops import Value

_MAX_NESTING = 32
_PLAIN_ATTRIBUTES = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS)


class Translation(NamedTuple):
    text: str
    elided: dict[int, np.ndarray]  # As `tosa_text.Function` has them.


class _PlacedError(RockgenError):
    """It already says where it is."""


@dataclass(frozen=True)
class _Scope:
    """The graph, a branch, or one call of a function."""

    opsets: Mapping[str, int]
    values: MutableMapping[Any, Any] = field(default_factory=dict)
    attributes: Mapping[Any, Any] = field(default_factory=dict)  # Those of the call.
    outer: tuple[str, ...] = ()  # The places of the nodes that it lies in.


_translations: WeakKeyDictionary[ModelFile, Translation] = WeakKeyDictionary()


def to_tosa(file: ModelFile) -> Translation:
    """A run with -pv opens its source several times, so the result lives as long as the file."""
    if file not in _translations:
        walk = _Walk(file)
        while file not in _translations:
            with suppress(Learnt):
                _translations[file] = walk.translation()
    return _translations[file]


class _Walk:
    def __init__(self, file: ModelFile) -> None:
        self._file, self._model = file, file.parsed()
        self._dimensions, self._known = Dimensions(file.dims), KnownValues()
        self._places: dict[Value, str] = {}
        self._stored: dict[Any, Value] = {}
        graph = self._model.graph
        self._declared = {item.name: item.type.tensor_type for item in (*graph.value_info, *graph.output)}
        with self._at(""):
            self._functions = Functions(self._model)

    def translation(self) -> Translation:
        graph, scope = self._model.graph, _Scope(opsets_of(self._model))
        self._places.clear()
        stored = {tensor.name for tensor in graph.initializer}
        given = [(item, self._input(item, scope)) for item in graph.input if item.name not in stored]
        arguments = {value: item for item, value in given if value.op == "argument"}
        with self._at(""):
            self._dimensions.check_fixed_names()
            results = self._graph(graph, scope)
        for item, value in zip(graph.output, results, strict=True):
            with self._at(f"output '{shown(item.name)}'"):
                require(0 not in value.shape or value.op == "argument", f"it has the empty shape {list(value.shape)}")
        function, scalars = tosa_text.Function(list(arguments), results), self._dimensions.scalars
        conditions = [[*condition, complaint] for condition, complaint in self._dimensions.conditions.items()]
        text = function.text(
            "@" + re.sub(r"^(?=\d)|\W", "_", shown(graph.name) or "main"),
            lambda value: f'"{NODE}{self._places[value]}"',
            [shown(item.name) for item in (*arguments.values(), *graph.output)],
            {
                name: f"rock.range = [{own.low}, {own.high}], rock.typical = {own.typical}"
                for name, own in scalars.items()
            },
            f"{CONDITIONS} = {json.dumps(conditions)}" if conditions else "",
        )
        return Translation(text, function.elided)

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        start = f"{self._file.name}: {place}: " if place else f"{self._file.name}: "
        try:
            yield
        except _PlacedError:
            raise
        except RockgenError as error:
            raise _PlacedError(f"{start}{error}") from None
        except Undecided as error:
            raise _PlacedError(f"{start}{error}; fix those sizes with dims") from None

    def _placed(self, value: Value, place: str) -> Value:
        """Also holds the graph's limits, for each op that the value adds."""
        self._dimensions.place = f"{place}: "
        for own in tensor_ops.postorder([value], self._places):
            self._places[own] = place
            require(own.rank <= MAX_RANK + 2, f"it makes a tensor of over {MAX_RANK} axes")
            for size in own.shape:
                require(is_manageable(size), "it makes a size that is too intricate; fix the inputs' sizes with dims")
                self._dimensions.require(size, 0, None, "it would make an axis of {} elements")
            count = prod(max(lowest(size), 1) for size in own.shape)
            require(count <= MAX_EXTENT**2, f"it makes a tensor of the shape {list(own.shape)}, which is too large")
        require(value.rank <= MAX_RANK, f"it makes a tensor of over {MAX_RANK} axes")
        require(len(self._places) <= MAX_OPS, f"the graph has over {MAX_OPS:,} ops; compile it in parts")
        return value

    def _input(self, item: Any, scope: _Scope) -> Value:
        name, tensor = shown(item.name), item.type.tensor_type
        with self._at(place := f"input '{name}'"):
            require(item.name not in scope.values, "it is declared twice")
            require(item.type.HasField("tensor_type"), "it must be a tensor")
            require(tensor.HasField("shape"), "it has no shape; give it one, with a name for each size that varies")
            require(len(tensor.shape.dim) <= MAX_RANK, f"it has over {MAX_RANK} axes")
            shape, dtype = self._dimensions.of_input(tensor.shape.dim, name), element_type(tensor.elem_type)
            value = tensor_ops.argument(shape, dtype)
            if prod(shape) == 1 and not dtype.is_float and (number := self._dimensions.fixed_input(name)) is not None:
                value = tensor_ops.constant(np.full(shape, number), dtype)
            scope.values[item.name] = self._placed(value, place)
        return value

    def _graph(self, graph: Any, scope: _Scope) -> list[Value]:
        require(not graph.sparse_initializer, "sparse initializers are not supported")
        scope.values.update({tensor.name: tensor for tensor in graph.initializer})
        names = [item.name for item in graph.output]
        self._nodes(graph.node, names, scope)
        return [self._value(name, scope) for name in names]

    def _value(self, name: Any, scope: _Scope) -> Value:
        """An initializer is read when it is first used."""
        require(scope.values.get(name) is not None, f"the value '{shown(name)}' is not defined")
        if isinstance(found := scope.values[name], Value):
            return found
        with self._at(place := f"initializer '{shown(name)}'"):
            value = self._stored.get(name) if not scope.outer else None
            scope.values[name] = value = self._placed(value or self._tensor(found), place)
            if not scope.outer:
                self._stored[name] = value
            return value

    def _tensor(self, tensor: Any) -> Value:
        value = stored_value(tensor, self._file)
        if tensor.data_type in PACKED:
            self._known.widened.add(value)
        return value

    def _nodes(self, nodes: Sequence[Any], wanted: Sequence[Any], scope: _Scope) -> None:
        """Only those that the wanted values need. Tools that edit models do not always keep the nodes in order."""
        require(len(scope.outer) <= _MAX_NESTING, f"functions and branches are nested over {_MAX_NESTING} deep")
        makers: dict[Any, int] = {}
        for number, node in enumerate(nodes):
            for name in filter(None, node.output):
                require(name not in makers, f"the value '{shown(name)}' is defined twice")
                makers[name] = number
        needs: dict[int, list[int]] = {}
        pending = [makers[name] for name in wanted if name in makers]
        while pending:
            if (number := pending.pop()) not in needs:
                needs[number] = [makers[name] for name in _used_names(nodes[number]) if name in makers]
                pending += needs[number]
        is_sorted = all(earlier < number for number, own in needs.items() for earlier in own)
        try:
            order = sorted(needs) if is_sorted else list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise RockgenError(
                f"{_place(nodes[error.args[1][0]], error.args[1][0])} depends on its own output"
            ) from None
        for number in order:
            place = _place(nodes[number], number)
            with self._at(place := f"{place} in {scope.outer[0]}" if scope.outer else place):
                self._node(nodes[number], place, scope)

    def _node(self, proto: Any, place: str, scope: _Scope) -> None:
        op, inputs = op_name(proto), [self._value(name, scope) if name else None for name in proto.input]
        attributes = {item.name: own for item in proto.attribute if (own := _resolved(item, scope)) is not None}
        self._dimensions.place = f"{place}: "
        results: Sequence[Value | None]
        if op == "If":
            results = self._branch(inputs, attributes, replace(scope, outer=(*scope.outer, place)))
        elif op in RULES and not (self._functions.has(proto) and not op.startswith("com.microsoft.")):
            outputs = [None if scope.outer else self._declared_shape(name) for name in proto.output]
            node = Node(op, scope.opsets.get("", 1), self._dimensions, self._known, outputs)
            results = apply_rule(
                node, inputs, {shown(name): self._attribute(item) for name, item in attributes.items()}
            )
        else:
            body, attributes = self._functions.body(proto, inputs, attributes, scope.opsets)
            values = dict(zip(body.input, [*inputs, *[None] * len(body.input)], strict=False))
            inner = _Scope({**scope.opsets, **opsets_of(body)}, values, attributes, (*scope.outer, place))
            wanted = [own for own, name in zip(body.output, proto.output, strict=False) if name]
            self._nodes(body.node, wanted, inner)
            results = [inner.values.get(name) for name in body.output]
        for number, name in enumerate(proto.output):
            if name and (value := results[number] if number < len(results) else None):
                scope.values[name] = self._placed(self._known.simplified(self._placed(value, place)), place)
            else:
                require(not name, f"its output {number} is not supported")

    def _branch(self, inputs: Sequence[Value | None], attributes: Mapping[Any, Any], scope: _Scope) -> list[Value]:
        truth = self._known.of(inputs[0]) if inputs and inputs[0] else None
        if truth is None or truth.size != 1:
            raise RockgenError(
                "its condition must be known when the model is compiled; fix the input or the sizes behind it with dims"
            )
        name = "then_branch" if truth.item() else "else_branch"
        require(name in attributes, f"its attribute {name} is missing")
        return self._graph(attributes[name].g, replace(scope, values=ChainMap({}, scope.values)))

    def _attribute(self, item: Any) -> Any:
        if item.type == AttributeProto.TENSOR:
            return self._tensor(item.t)
        if item.type == AttributeProto.STRING:
            return shown(item.s)
        require(item.type in _PLAIN_ATTRIBUTES, f"the attribute {shown(item.name)} has a type that is not supported")
        return helper.get_attribute_value(item)

    def _declared_shape(self, name: Any) -> list[Any] | None:
        """A name that no input has stays a string."""
        if name not in self._declared:
            return None
        sizes: list[Any] = []
        for dim in self._declared[name].shape.dim:
            named = self._dimensions.named(shown(dim.dim_param))
            sizes.append(
                dim.dim_value if dim.dim_value > 0 else shown(dim.dim_param) or None if named is None else named
            )
        return sizes


def _resolved(attribute: Any, scope: _Scope) -> Any:
    return scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute


def _used_names(node: Any) -> Iterator[Any]:
    for own in nested_nodes([node]):
        yield from own.input
        yield from (item.name for attribute in own.attribute for item in attribute.g.output)


def _place(node: Any, number: int) -> str:
    return f"node '{shown(node.name)}' ({op_name(node)})" if node.name else f"node {number} ({op_name(node)})"
