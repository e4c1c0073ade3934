"""Turns the pass flags of rockgen-opt into a flat list of passes."""

from __future__ import annotations

import dataclasses
import importlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.dialect import create_context
from rockgen.errors import RockgenError
from rockgen.frontends import flag_syntax
from rockgen.frontends.flag_syntax import unknown_flag
from rockgen.passes import targets

# `a-to-b` is the dataclass AToB in rockgen.passes.a_to_b, and its fields are its options.
_ROCK_PASSES = ("tosa-to-rock", "fuse-tosa", "rock-to-gridwise", "gridwise-to-launches", "gridwise-to-gpu")
# rocmlir-opt's way to TOSA, which reading the file has gone already.
_DONE_BY_READING = ("migraphx-transform", "migraphx-realize-int4", "migraphx-to-tosa", "migraphx-tosa-simplify")
_COMMON_PASSES = ("canonicalize", "cse", "pass-pipeline")
_OPTION_READERS: dict[str, Callable[[str], Any]] = {
    "bool": flag_syntax.boolean,
    "int": flag_syntax.positive_integer,
    "float": flag_syntax.number,
}
_NESTING = re.compile(r"\s*([\w.]+)\s*\((.*)\)\s*", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[..., None] | str  # One of ours, or upstream's as the text of a pipeline.
    anchors: tuple[str, ...] = ()  # The ops under which it is nested, outermost first.


def resolve_passes(
    requested: Sequence[tuple[str, str | None]], defaults: Mapping[str, Any], flag_names: Sequence[str]
) -> list[Pass]:
    """Each request is a name and its options. `flag_names` are further suggestions for a misspelt name."""
    passes: list[Pass] = []
    for name, options in requested:
        if name == "pass-pipeline":
            anchored = _NESTING.fullmatch(options or "")
            if not anchored or anchored[1] not in ("builtin.module", "any"):
                raise RockgenError(f"a pipeline has the form builtin.module(...), got {options or ''!r}")
            passes += _pipeline(anchored[2], (), defaults)
        elif name in _ROCK_PASSES:
            passes.append(Pass(name, _rock_pass(name, options or "", defaults)))
        elif name in _DONE_BY_READING:
            continue
        elif is_pass(name):
            passes.append(_upstream(f"{name}{{{options}}}" if options else name, ()))
        else:
            raise unknown_flag(name, [*_ROCK_PASSES, *_COMMON_PASSES, *flag_names])
    return passes


def is_pass(name: str) -> bool:
    if name in _ROCK_PASSES or not re.fullmatch(r"[\w-]+", name):
        return name in _ROCK_PASSES
    return "does not refer to a registered pass" not in (_pipeline_error(name) or "")


def _rock_pass(name: str, options: str, defaults: Mapping[str, Any]) -> Callable[..., None]:
    module = importlib.import_module(f"rockgen.passes.{name.replace('-', '_')}")
    pass_class = getattr(module, name.title().replace("-", ""))
    types = {field.name: str(field.type) for field in dataclasses.fields(pass_class) if field.default != ()}
    chosen = {key: value for key, value in defaults.items() if key in types}
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise RockgenError(f"cannot split the options of --{name}: {str(error).lower()}") from None
    for word in words:
        option, equals, text = word.partition("=")
        if (key := option.replace("-", "_")) not in types:
            known = ", ".join(field.replace("_", "-") for field in types) or "none"
            raise RockgenError(f"--{name} has no option {option!r}; it has {known}")
        read = next((reader for kind, reader in _OPTION_READERS.items() if kind in types[key]), str)
        try:
            chosen[key] = read(text if equals or read is not flag_syntax.boolean else "true")
        except ValueError as wanted:
            raise RockgenError(f"the option {option} of --{name} takes {wanted}, got {text!r}") from None
    if "arch" in chosen:
        targets.lookup(chosen["arch"])
    return pass_class(**chosen)


def _pipeline(text: str, anchors: tuple[str, ...], defaults: Mapping[str, Any]) -> Iterator[Pass]:
    for element in _elements(text):
        found = re.fullmatch(r"([\w-]+)\s*(?:\{(.*)\})?", element, re.DOTALL)
        if nested := _NESTING.fullmatch(element):
            yield from _pipeline(nested[2], (*anchors, nested[1]), defaults)
        elif found and found[1] in _DONE_BY_READING:
            continue
        elif not found or found[1] not in _ROCK_PASSES:
            yield _upstream(element, anchors)
        elif anchors in ((), ("func.func",), ("any",)):
            # Ours change only functions, and add kernels beside them. So one run on the module does for all functions.
            yield Pass(found[1], _rock_pass(found[1], found[2] or "", defaults), anchors)
        else:
            raise RockgenError(f"{found[1]} runs on the module or on its functions, not on {anchors[-1]}")


def _elements(pipeline: str) -> Iterator[str]:
    """Those of `a, b{...}, func.func(c, d)`."""
    depth = start = 0
    for position, character in enumerate(pipeline):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            yield pipeline[start:position].strip()
            start = position + 1
    if rest := pipeline[start:].strip():
        yield rest


def _upstream(element: str, anchors: tuple[str, ...]) -> Pass:
    """Nests a function pass, as mlir-opt does."""
    errors = []
    for nesting in [anchors] if anchors else [(), ("func.func",), ("gpu.module",)]:
        text = "(".join([*nesting, element]) + ")" * len(nesting)
        if (error := _pipeline_error(text)) is None:
            return Pass(element.partition("{")[0].strip(), text, nesting)
        errors.append(error)
    raise RockgenError(f"cannot run {element!r}: {errors[0]}")


def _pipeline_error(element: str) -> str | None:
    """A pass on the wrong kind of op is refused only once it runs, so it is tried on an empty module."""
    with create_context(), ir.Location.unknown():
        manager = PassManager("builtin.module")
        try:
            manager.add(element)
        except ValueError as error:
            return str(error).strip().splitlines()[0].rpartition("error: ")[2]
        try:
            manager.run(ir.Module.create().operation)
        except ir.MLIRError as error:
            return next((found.message for found in error.error_diagnostics if "schedule" in found.message), None)
    return None
