"""The grammar of a file in the dialect, and the records that it parses into. Types and literals stay text."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import lark
from lark import Token

# The parser is LALR and builds the records as it goes, so it neither recurses nor backtracks.
_GRAMMAR = r"""
start: _item*
_item: module | function
module: ("module" | "builtin.module") SYMBOL? [_ATTRIBUTES dictionary] "{" _item* "}"
function: "func.func" [VISIBILITY] SYMBOL "(" arguments ")" results [_ATTRIBUTES dictionary] "{" body end "}"
arguments: (argument ("," argument)*)?
argument: VALUE ":" TYPE [dictionary]
results: ("->" (TYPE | "(" (TYPE dictionary? ("," TYPE dictionary?)*)? ")"))?
body: op* | LAUNCH
end: RETURN values ":" types

op: VALUE "=" OP inputs [dictionary] ":" signature
inputs: values | "(" values ")" ("<" dictionary ">")? | "(" dense ")"
values: VALUE (("," | _SCALED_BY) VALUE)*
      |
signature: TYPE (("," | _SCALED_BY) TYPE)* (("->" | "to") TYPE)? | "(" (TYPE ("," TYPE)*)? ")" "->" TYPE
types: TYPE ("," TYPE)*

dictionary: "{" (entry ("," entry)*)? "}"
entry: (WORD | STRING) ("=" _attribute)?
_attribute: STRING | WORD | number | array | dictionary | dense
number: NUMBER (":" WORD)?
array: "[" (_attribute ("," _attribute)*)? "]"
dense: DENSE ":" TYPE

_ATTRIBUTES: "attributes"
_SCALED_BY: /scaled\s++by/
VISIBILITY: "private" | "public" | "nested"
RETURN: /(func\.)?return/
OP: /[a-z_][\w.]*+|"[a-z_][\w.]*+"/
VALUE: /%[\w$.#-]++/
LAUNCH.2: /%\w++,[^=\n]{1,200}=\s*+mhal\.launch\s[^\n]*+\s++mhal\.await\s[^\n]*+/
SYMBOL: /@([a-zA-Z_][\w$.]*+|"[ !#-\[\]-~]++")/
TYPE: /(!migraphx\.shaped\s*+|tensor\s*+)?<[^<>{}]*+>/
DENSE.2: /dense\w*+<[^<>]*+>/
WORD: /[a-zA-Z_#@][\w$.]*+(<[^<>]*+>)?/
NUMBER: /-?(0x[0-9a-fA-F]{1,16}|[0-9]{1,20}(\.[0-9]*+([eE][-+]?[0-9]++)?)?)/
STRING: /"([^"\\\n]|\\["\\nt]|\\[0-9a-fA-F]{2})*+"/
LOCATION.3: /(#[\w.]++\s*+=\s*+)?loc\(("[^"\n]*+"|[^()"]|\(("[^"\n]*+"|[^()"]|\([^()]*+\))*+\))*+\)/
%ignore LOCATION
%ignore /\s++/
%ignore /\/\/[^\n]*+/
"""
_SEVERAL_RESULTS = re.compile(r"(?::[0-9]++|(?:,\s*+%[\w$.-]++)++)\s*+=\s*+([\w.]++)")
_PHRASES = {
    "VALUE": "a %value",
    "TYPE": "a type",
    "OP": "an op's name",
    "SYMBOL": "an @name",
    "RETURN": "'return'",
    "WORD": "a name",
    "LAUNCH": "a %value",
    "DENSE": "dense<...>",
    "_SCALED_BY": "'scaled by'",
    "$END": "the end of the file",
}


class SyntaxFault(Exception):
    """`op` is the name of the op that the text goes wrong in, if any."""

    def __init__(self, message: str, line: int, column: int, op: str | None) -> None:
        super().__init__(message)
        self.line, self.column, self.op = line, column, op


@dataclass(frozen=True)
class Dense:
    elements: str
    type: str


@dataclass(frozen=True)
class Op:
    """In its attributes, a string keeps its quotes and a unit is None."""

    result: Token
    name: Token
    operands: list[Token]
    attributes: dict[str, Any]
    operand_types: list[Token]
    result_type: Token


@dataclass(frozen=True)
class Function:
    name: Token
    visibility: str | None
    arguments: list[tuple[Token, Token]]
    result_types: list[Token]
    attributes: dict[str, Any]
    ops: list[Op]
    end: Token
    returned: list[Token]
    returned_types: list[Token]
    module_attributes: dict[str, Any] = field(default_factory=dict)


class _Records(lark.Transformer[Token, list[Function]]):
    arguments = body = values = types = signature = array = inputs = list
    dictionary = dict

    def start(self, items: list[list[Function]]) -> list[Function]:
        return [function for item in items for function in item]

    def module(self, children: list[Any]) -> list[Function]:
        attributes, *items = (child for child in children if not isinstance(child, Token))
        # rocMLIR's test harness has a copy of the function in such a module, and a wrapper that only launches it.
        functions = [] if "mhal.module" in (attributes or {}) else self.start(items)
        return [replace(f, module_attributes=(attributes or {}) | f.module_attributes) for f in functions]

    def function(self, children: list[Any]) -> list[Function]:
        visibility, name, arguments, results, attributes, ops, end = children
        if ops and isinstance(ops[0], Token):
            return []
        return [Function(name, visibility, arguments, results, attributes or {}, ops, *end)]

    def end(self, children: list[Any]) -> list[Any]:
        return children

    def argument(self, children: list[Any]) -> tuple[Token, Token]:
        return children[0], children[1]

    def results(self, children: list[Any]) -> list[Token]:
        return [child for child in children if isinstance(child, Token)]

    def op(self, children: list[Any]) -> Op:
        result, name, (operands, *properties), attributes, (*operand_types, result_type) = children
        if isinstance(operands, Dense):
            operands, properties = [], [{"value": operands}]
        return Op(result, name, operands, dict(*properties) | (attributes or {}), operand_types, result_type)

    def entry(self, children: list[Any]) -> tuple[str, Any]:
        return children[0].strip('"'), children[1] if len(children) > 1 else None

    def number(self, children: list[Token]) -> int | float:
        text = children[0]
        return float(text) if "." in text else int(text, 16 if "x" in text else 10)

    def dense(self, children: list[Token]) -> Dense:
        return Dense(*children)


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", transformer=_Records(), g_regex_flags=re.ASCII)


def parse_functions(text: str) -> Any:
    """Those of all the file's modules."""
    try:
        return _parser().parse(text)
    except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
        raise _fault(error, text) from None


def _fault(error: Any, text: str) -> SyntaxFault:
    has_ended = getattr(error, "token", None) is not None and error.token.type == "$END"
    position = error.pos_in_stream or 0
    rest = text[position : position + 30].split()
    got = _PHRASES["$END"] if has_ended or not rest else repr(rest[0])
    expected = getattr(error, "accepts", None) or getattr(error, "expected", None) or getattr(error, "allowed", ())
    spellings = {terminal.name: terminal.pattern for terminal in _parser().terminals}
    phrases = {
        _PHRASES.get(name) or (repr(spellings[name].value) if spellings[name].type == "str" else f"a {name.lower()}")
        for name in expected
    }
    pending = [item for item in error.state.value_stack if isinstance(item, Token) and item.type == "OP"]
    of_several_results = _SEVERAL_RESULTS.match(text, position)
    op = pending[-1].strip('"') if pending else of_several_results[1] if of_several_results else None
    return SyntaxFault(f"expected {' or '.join(sorted(phrases))}, got {got}", error.line, error.column, op)
