"""Turns the pass flags of rockgen-opt into passes."""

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

# One of ours, or upstream's as the text of a pipeline.
Pass = Callable[..., None] | str

# `a-to-b` is the dataclass AToB in rockgen.passes.a_to_b, and its fields are its options.
_ROCK_PASSES = ("tosa-to-rock", "rock-to-gridwise", "gridwise-to-gpu")
_COMMON_PASSES = ("canonicalize", "cse", "pass-pipeline")
_OPTION_READERS: dict[str, Callable[[str], Any]] = {
    "bool": flag_syntax.boolean,
    "int": flag_syntax.positive_integer,
    "float": flag_syntax.number,
}


def resolve_passes(
    requested: Sequence[tuple[str, str | None]], defaults: Mapping[str, Any], flag_names: Sequence[str]
) -> list[Pass]:
    """Each request is a name and its options. `flag_names` are further suggestions for a misspelt name."""
    passes: list[Pass] = []
    for name, options in requested:
        if name == "pass-pipeline":
            passes += [_pipeline_element(element, defaults) for element in _top_level(options or "")]
        elif name in _ROCK_PASSES:
            passes.append(_rock_pass(name, options or "", defaults))
        elif re.fullmatch(r"[\w-]+", name) and _is_registered(name):
            passes.append(_upstream(f"{name}{{{options}}}" if options else name))
        else:
            raise unknown_flag(name, [*_ROCK_PASSES, *_COMMON_PASSES, *flag_names])
    return passes


def _rock_pass(name: str, options: str, defaults: Mapping[str, Any]) -> Pass:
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
        try:
            targets.lookup(chosen["arch"])
        except targets.UnknownTarget as error:
            raise RockgenError(str(error)) from None
    return pass_class(**chosen)


def _pipeline_element(element: str, defaults: Mapping[str, Any]) -> Pass:
    found = re.fullmatch(r"([\w-]+)\s*(?:\{(.*)\})?", element, re.DOTALL)
    if found and found[1] in _ROCK_PASSES:
        return _rock_pass(found[1], found[2] or "", defaults)
    return _upstream(element)


def _top_level(pipeline: str) -> Iterator[str]:
    """The elements of `builtin.module(a, b{...}, func.func(c, d))`."""
    anchored = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", pipeline, re.DOTALL)
    if not anchored:
        raise RockgenError(f"a pipeline has the form builtin.module(...), got {pipeline!r}")
    depth = start = 0
    for position, character in enumerate(anchored[1]):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            yield anchored[1][start:position].strip()
            start = position + 1
    if rest := anchored[1][start:].strip():
        yield rest


def _upstream(element: str) -> str:
    """Nests a function pass, as mlir-opt does."""
    errors = []
    for candidate in (element, f"func.func({element})", f"gpu.module({element})"):
        if (error := _pipeline_error(candidate)) is None:
            return candidate
        errors.append(error)
    raise RockgenError(f"cannot run {element!r}: {errors[0]}")


def _is_registered(name: str) -> bool:
    return "does not refer to a registered pass" not in (_pipeline_error(name) or "")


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
