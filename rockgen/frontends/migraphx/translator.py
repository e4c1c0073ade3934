"""Turns a file in the dialect into TOSA text, whose ops have the places of those that they come from."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from lark import Token

from rockgen.dialect.parsing import check_limits
from rockgen.errors import RockgenError, SourceError, require
from rockgen.frontends import tensor_ops, tosa_text
from rockgen.frontends.migraphx import syntax
from rockgen.frontends.migraphx.op_rules import RULES, Rule, Use
from rockgen.frontends.migraphx.shaped_types import Shaped, from_memory, read_type, to_memory
from rockgen.frontends.tensor_ops import Value
from rockgen.passes.graph_options import ARCH, NUM_CHIPLETS, NUM_CU

_PREFIX = "migraphx."
_KEPT_ATTRIBUTES = (ARCH, NUM_CU, NUM_CHIPLETS, ("rock.kernel", "kernel"))


@lru_cache(maxsize=1)  # A run with -pv opens its source several times.
def to_tosa(text: str, name: str) -> str:
    check_limits(text, name)
    try:
        functions = syntax.parse_functions(text)
    except syntax.SyntaxFault as fault:
        reason = str(fault) if fault.op is None else _lack(fault.op) or f"{fault.op}: {fault}"
        raise SourceError(name, fault.line, fault.column, reason) from None
    return "\n".join(_Translator(name).function(function) for function in functions)


def _lack(op: str) -> str | None:
    if op.startswith(_PREFIX) and op.removeprefix(_PREFIX) in RULES:
        return None
    close = difflib.get_close_matches(op[:100].rpartition(".")[2], RULES, n=1, cutoff=0.8)
    return f"the op {op[:100]} is not supported" + (f"; did you mean {_PREFIX}{close[0]}?" if close else "")


class _Translator:
    """Of one function."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values: dict[str, Value] = {}
        self._places: dict[Value, str] = {}

    def function(self, function: syntax.Function) -> str:
        arguments = [self._argument(name, type_) for name, type_ in function.arguments]
        for op in function.ops:
            self._op(op)
        with self._at(function.end, "return"):
            returned = self._operands(function.returned, function.returned_types)
            promised = len(function.result_types)
            require(len(returned) == promised, f"the function has {promised} results, not {len(returned)}")
        results = [self._result(value, type_) for value, type_ in zip(returned, function.result_types, strict=True)]
        name = f"{function.visibility} {function.name}" if function.visibility == "private" else function.name
        text = tosa_text.Function(arguments, results).text(name, self._places.__getitem__, (), {}, _kept(function))
        return f"{text} loc({_place(function.name)})"

    @contextmanager
    def _at(self, token: Token, subject: str) -> Iterator[None]:
        try:
            yield
        except RockgenError as error:
            reason = f"{subject[:100]}: {error}" if subject else str(error)
            raise SourceError(self._source, token.line or 0, token.column or 0, reason) from None

    def _placed(self, value: Value, token: Token) -> Value:
        self._places |= dict.fromkeys(tensor_ops.postorder([value], self._places), _place(token))
        return value

    def _define(self, name: Token, value: Value, token: Token) -> None:
        require(name not in self._values, f"{name[:100]} is defined twice")
        self._values[name] = self._placed(value, token)

    def _argument(self, name: Token, text: Token) -> Value:
        with self._at(name, name):
            (type_ := read_type(text)).require_no_overlap()
            buffer = tensor_ops.argument(type_.buffer_shape, type_.dtype)
            self._define(name, from_memory(buffer, type_), name)
            return self._placed(buffer, name)

    def _result(self, value: Value, text: Token) -> Value:
        with self._at(text, "the function's result"):
            (type_ := read_type(text)).require_no_overlap()
            _require_type(value, type_, "the returned value")
            return self._placed(to_memory(value, type_), text)

    def _op(self, op: syntax.Op) -> None:
        name = op.name.strip('"')
        with self._at(op.name, ""):
            require((lack := _lack(name)) is None, str(lack))
        with self._at(op.name, name):
            rule: Rule = RULES[name.removeprefix(_PREFIX)]
            operands, result = self._operands(op.operands, op.operand_types), read_type(op.result_type)
            counts = " or ".join(map(str, rule.counts))
            require(len(operands) in rule.counts, f"it takes {counts} operands, got {len(operands)}")
            if len(operands) == 4 and name != op.name:  # The generic form has the scales last.
                operands[1:3] = operands[2], operands[1]
            value = rule.build(Use(result, op.attributes), *operands)
            _require_type(value, result, "its result")
            self._define(op.result, value, op.name)

    def _operands(self, names: Sequence[Token], types: Sequence[Token]) -> list[Value]:
        require(len(names) == len(types), f"it has {len(names)} operands, but types for {len(types)}")
        for name, text in zip(names, types, strict=True):
            require(name in self._values, f"{name[:100]} is not defined")
            _require_type(self._values[name], read_type(text), name[:100])
        return [self._values[name] for name in names]


def _place(token: Token) -> str:
    return tosa_text.place(token.line or 0, token.column or 0)


def _require_type(value: Value, type_: Shaped, what: str) -> None:
    if (value.shape, value.dtype) != (type_.shape, type_.dtype):
        found, written = ("x".join(map(str, (*item.shape, item.dtype))) for item in (value, type_))
        raise RockgenError(f"{what} is {found}, but its type says {written}")


def _kept(function: syntax.Function) -> str:
    """The attributes that steer the compiler. A function's own come before its module's."""
    kept: dict[str, Any] = {}
    for spellings in _KEPT_ATTRIBUTES:
        holder = function.attributes if function.attributes.keys() & spellings else function.module_attributes
        kept |= {name: holder[name] for name in spellings if name in holder}
    return ", ".join(name if value is None else f"{name} = {_attribute(value)}" for name, value in kept.items())


def _attribute(value: Any) -> str:
    """What is neither a string nor an integer becomes an empty list, which the attribute's reader then refuses."""
    is_plain = abs(value) < 2**63 if isinstance(value, int) else isinstance(value, str) and value.startswith('"')
    return str(value) if is_plain else "[]"
