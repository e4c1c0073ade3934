"""Reads MLIR into a module, and turns what goes wrong into errors that name the source.

MLIR's parser and printer both recurse with no limit of their own, so what they would not survive is refused first.
Run as a program, this module reads bytecode from stdin, so that a crash ends that process and not the compiler.
"""

from __future__ import annotations

import re
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import NoReturn

from torch_mlir import ir

from rockgen.dialect import create_context
from rockgen.dialect.formats import migrated
from rockgen.errors import RockgenError
from rockgen.forking import no_fork

MAX_OPS = 1_000_000
MAX_DEPTH = 256
MAX_AFFINE_CHARACTERS = 4096
MAX_ALIAS_GROWTH = 2**24  # Characters beyond the length of the whole text.
NODE = "onnx: "  # Starts a location that names a part of a model.

source_name = ContextVar("source_name", default="<input>")

_MAX_MESSAGE = 600
_REFUSED = 3  # The exit status of a trial that finds fault with the bytecode.
_TRIAL_SECONDS, _TRIAL_BYTES_PER_SECOND = 20, 2**22
_NO_STRUCTURE = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//[^\n]*|->|[<>]=')
_BRACKET = re.compile(r"([(\[{<])|[)\]}>]")
_RESULT = re.compile(r"%[\w$.-]++(?::[0-9]++)?\s*+=")
_LONG_EXPRESSION = re.compile(rf"affine_(?:map|set)\s*+<[^<>]{{{MAX_AFFINE_CHARACTERS}}}|(?:-\s*+){{{MAX_DEPTH}}}")
_ALIAS = re.compile(r"[#!][\w$.-]++")
_ALIAS_DEFINITION = re.compile(rf"({_ALIAS.pattern})\s*+=")
_END_OF_ALIASES = re.compile(r"\n[A-Za-z%\"]")
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_CLAUSE = rf"(\w+)(?:\(((?:{_STRING}|[^()\"]++|\([^()]*+\))*+)\)|<(\w+)>)"
_OP = re.compile(
    rf"{_STRING}|//[^\n]*+|(?<=[=\s])(?P<name>tosa\.\w++)(?P<operands>(?:[\s,]*+%[\w$.#-]++)*+)"
    rf"(?P<clauses>(?:\s++{_CLAUSE})++)(?P<gap>\s*+)(?:(?P<brace>\{{)(?=\s*+[\w.\"]++\s*+[=,}}])|(?=:))"
)
_CPU_SECONDS, _BYTES_PER_CPU_SECOND = 4, 2**24
_SPARE_BYTES = 2**30


@contextmanager
def reading(name: str) -> Iterator[ir.Context]:
    """A context of its own, with the rock dialect, for the work on the source that errors call `name`."""
    token = source_name.set(name)
    try:
        with no_fork(), create_context() as context, ir.Location.unknown():
            yield context
    except ir.MLIRError as error:
        lines = [describe_location(item.location) + item.message[:_MAX_MESSAGE] for item in error.error_diagnostics]
        raise RockgenError("\n".join(lines[:5]) or f"{name}: {error.message}") from None
    except (RuntimeError, UnicodeError) as error:
        raise explained(error, name) from None
    finally:
        source_name.reset(token)


def parse(content: str | bytes, name: str) -> ir.Module:
    """Text or bytecode, in the current context."""
    if isinstance(content, str):
        check_limits(content, name)
        return ir.Module.parse(migrated(_OP.sub(_with_attribute_dictionary, content)))
    if name != "<module>":  # Bytecode that MLIR has only just written is whole.
        _try_bytecode(content, name)
    return ir.Module.parse(migrated(content))


def check_limits(text: str, name: str) -> None:
    _Text(text, name).check()


def describe_location(location: ir.Location) -> str:
    """The start of a message: `file:line:column: `, or the file and a model's node."""
    if named := re.search(rf'"{NODE}([^"]*)"', str(location)):
        return f"{source_name.get()}: {named[1]}: "
    found = re.search(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)', str(location))
    if found is None or found[2] == "0":
        return f"{source_name.get()}: "
    return f"{source_name.get() if found[1] == '-' else found[1]}:{found[2]}:{found[3]}: "


def explained(error: Exception, name: str) -> Exception:
    """The RockgenError for what only an odd graph makes Python or the bindings raise. Any other error stays itself."""
    if isinstance(error, RecursionError):
        return RockgenError(f"{name}: the graph is nested too deeply; flatten it")
    if isinstance(error, UnicodeError) or "str_from_cstr" in str(error):
        return RockgenError(f"{name}: a name or a string in the graph is not UTF-8")
    return error


class _Text:
    def __init__(self, text: str, name: str) -> None:
        self._name, self._length = name, len(text)
        self._bare = _NO_STRUCTURE.sub(lambda found: '""' if found[0][0] == '"' else " ", text)

    def check(self) -> None:
        for result in islice(_RESULT.finditer(self._bare), MAX_OPS, None):
            self._refuse(result.start(), f"the graph has over {MAX_OPS:,} ops; compile it in parts")
        self._depth(0, len(self._bare))
        if found := _LONG_EXPRESSION.search(self._bare):
            self._refuse(found.start(), "this affine expression is too long; split it into several")
        self._check_aliases()

    def _refuse(self, position: int, reason: str) -> NoReturn:
        line = self._bare.count("\n", 0, position) + 1
        raise RockgenError(f"{self._name}:{line}: {reason}")

    def _depth(self, start: int, end: int) -> int:
        depth = deepest = 0
        for bracket in _BRACKET.finditer(self._bare, start, end):
            depth = depth + 1 if bracket[1] else max(depth - 1, 0)
            deepest = max(deepest, depth)
            if depth > MAX_DEPTH:
                self._refuse(bracket.start(), f"brackets are nested over {MAX_DEPTH} deep; flatten the graph")
        return deepest

    def _check_aliases(self) -> None:
        """Aliases of aliases nest, and grow, with no bracket to show it."""
        definitions = list(_ALIAS_DEFINITION.finditer(self._bare))
        ends = [definition.start() for definition in definitions[1:]] + [len(self._bare)]
        depths: dict[str, int] = {}
        sizes: dict[str, int] = {}
        for definition, end in zip(definitions, ends, strict=False):
            alias, start = definition[1], definition.end()
            if ops := _END_OF_ALIASES.search(self._bare, start, end):
                end = ops.start()
            used = [name for name in _ALIAS.findall(self._bare, start, end) if name in depths]
            depths[alias] = self._depth(start, end) + max((depths[name] for name in used), default=0)
            sizes[alias] = end - start + sum(sizes[name] for name in used)
            # Call stacks in locations are the deepest aliases of real graphs, at two levels a frame.
            if depths[alias] > 4 * MAX_DEPTH or sizes[alias] > self._length + MAX_ALIAS_GROWTH:
                self._refuse(start, f"{alias[:100]} nests too many other aliases; flatten it, or strip the debug info")


def _try_bytecode(data: bytes, name: str) -> None:
    """MLIR trusts bytecode, and a damaged byte can crash or hang its reader. So another process reads it first."""
    command = [sys.executable, "-P", "-m", "rockgen.dialect.parsing"]
    try:
        seconds = _TRIAL_SECONDS + len(data) / _TRIAL_BYTES_PER_SECOND
        trial = subprocess.run(command, input=data, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        reason = "MLIR did not finish reading it"
    except (OSError, TypeError):
        return  # An embedded interpreter may have no executable.
    else:
        if trial.returncode >= 0 and trial.returncode != _REFUSED:
            return
        reason = trial.stdout.decode(errors="replace").strip() or "it crashes MLIR's reader"
    raise RockgenError(f"{name}: this bytecode cannot be read ({reason}); write it again, or as text")


def _with_attribute_dictionary(op: re.Match[str]) -> str:
    """Later MLIR releases write TOSA's attributes as clauses: `axis(3)` becomes `{axis = 3 : i32}`.

    Every line keeps its number. What is not understood stays as it is, for MLIR's parser to report.
    """
    if op["name"] is None:
        return op[0]
    clauses = {name: text or word for name, text, word in re.findall(_CLAUSE, op["clauses"])}
    if op["name"] == "tosa.cast" and clauses.get("input_unsigned") == "true":
        return op[0]  # Our MLIR would take the attribute and ignore it.
    head = '"tosa.const"()' if op["name"] == "tosa.const" else op["name"] + op["operands"]
    entries = ", ".join(f"{name} = {_attribute(name, text)}" for name, text in clauses.items())
    written = f"{head} {{{entries}{', ' if op['brace'] else '} '}"
    return written + "\n" * (op[0].count("\n") - written.count("\n"))


def _attribute(name: str, text: str) -> str:
    if text.startswith("["):
        return f"array<{'i32' if name == 'perms' else 'i64'}: {text.strip('[]')}>"
    return f"{text} : i32" if name == "axis" and ":" not in text else text


def _lower_limit(which: int, value: int) -> None:
    soft, hard = resource.getrlimit(which)
    resource.setrlimit(which, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))


def _read_stdin() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    data = sys.stdin.buffer.read()
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, _CPU_SECONDS + len(data) // _BYTES_PER_CPU_SECOND + min(len(data) >> 17, 120))
    _lower_limit(resource.RLIMIT_DATA, _SPARE_BYTES + 4 * len(data) + min(200 * len(data), 8 * _SPARE_BYTES))
    with create_context() as context:
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(migrated(data))
            text = module.operation.get_asm(large_elements_limit=16, large_resource_limit=64, enable_debug_info=True)
            _Text(text, "<bytecode>").check()
            return 0
        except ir.MLIRError as error:
            print(error.error_diagnostics[0].message[:300] if error.error_diagnostics else error.message)
        except RockgenError as error:
            print(str(error).partition(": ")[2])
        except (RuntimeError, UnicodeError, MemoryError):
            print("it is damaged")
    return _REFUSED


if __name__ == "__main__":
    sys.exit(_read_stdin())
