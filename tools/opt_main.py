"""The rockgen-opt command: runs passes on IR, as mlir-opt does."""

from __future__ import annotations

from collections.abc import Sequence

from rockgen.errors import RockgenError
from rockgen.frontends.flag_syntax import Flag, describe, integer, one_of, parse, positive_integer
from rockgen.tools.console import (
    DIMS_FLAG,
    HELP_FLAGS,
    is_terminal,
    print_help_or_version,
    read_input,
    run_command,
    write_output,
)

_USAGE = """usage: rockgen-opt [FILE | -] [passes] [flags]

Parses and verifies MLIR text or bytecode, runs the passes in the order given, and prints the result.
An ONNX model or the migraphx dialect becomes TOSA as it is read.

Passes:
  --tosa-to-rock                  find the attentions in TOSA and fold their masks
  --fuse-tosa                     put the rest of the graph into fused kernels
  --rock-to-gridwise[="OPTIONS"]  choose target, tiles and grid: arch=, perf-config=, num-cu=, num-chiplets=
  --gridwise-to-launches          split each attention into steps of one kernel each
  --gridwise-to-gpu               emit the kernels, after splitting what is not split yet
  --NAME[="OPTIONS"]              an upstream pass, such as --canonicalize or --cse
  --pass-pipeline="PIPELINE"      a pipeline in MLIR's syntax; the passes above may stand under func.func too
"""

_PASS_DEFAULTS = (
    Flag("arch", "the target, for passes whose options name none", str, "NAME"),
    Flag("perf_config", "likewise, the tuning configuration", str, "CONFIG"),
    Flag("num_cu", "likewise, the number of compute units", positive_integer, "N"),
    Flag("num_chiplets", "likewise, the number of chiplets", positive_integer, "N"),
)
_GENERAL = (
    Flag("o", "the output file, stdout by default", str, "FILE"),
    *_PASS_DEFAULTS,
    Flag("split-input-file", "treat the parts between '// -----' lines as separate inputs"),
    Flag("verify-diagnostics", "check diagnostics against expected-error, -warning, -remark and -note comments"),
    Flag("allow-unregistered-dialect", "accept ops of unknown dialects"),
    Flag("mlir-disable-threading", "changes nothing: passes always run on one thread"),
    Flag("emit-bytecode", "write bytecode"),
    DIMS_FLAG,
    *HELP_FLAGS,
)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def _limit(text: str) -> int:
    if integer(text) < 0:
        raise ValueError("an integer that is not negative")
    return int(text)


# Their keys are the options of get_asm.
_PRINTING = (
    Flag("mlir-print-op-generic", "print every op in generic form", key="print_generic_op_form"),
    Flag("mlir-print-debuginfo", "print locations", key="enable_debug_info"),
    Flag("mlir-pretty-debuginfo", "print them in a form that does not parse back", key="pretty_debug_info"),
    Flag("mlir-print-local-scope", "print attributes and locations in place, without aliases", key="use_local_scope"),
    Flag("mlir-print-assume-verified", "do not verify before printing", key="assume_verified"),
    Flag("mlir-print-skip-regions", "leave out the ops' regions", key="skip_regions"),
    Flag("mlir-use-nameloc-as-prefix", "name values after their locations", key="use_name_loc_as_prefix"),
    Flag(
        "mlir-elide-elementsattrs-if-larger",
        "leave out larger constants",
        _limit,
        "N",
        "large_elements_limit",
    ),
    Flag("mlir-elide-resource-strings-if-larger", "leave out longer resources", _limit, "N", "large_resource_limit"),
)
_WATCHING = (
    Flag("mlir-print-ir-before", "print the IR before these passes", _names, "A,B"),
    Flag("mlir-print-ir-after", "print the IR after these passes", _names, "A,B"),
    Flag("mlir-print-ir-before-all", "print the IR before each pass"),
    Flag("mlir-print-ir-after-all", "print the IR after each pass"),
    Flag("mlir-print-ir-after-change", "print after a pass only if it changed the IR"),
    Flag("mlir-print-ir-after-failure", "print after a pass only if it failed"),
    Flag("mlir-print-ir-module-scope", "print the whole module for a nested pass too"),
    Flag("mlir-print-ir-tree-dir", "write each of those prints to a file in this folder", str, "DIR"),
    Flag("mlir-timing", "print the time that each pass took"),
    Flag("mlir-timing-display", "list sorts by time; tree keeps the pipeline's order", one_of("list", "tree"), "MODE"),
)
_SECTIONS = {"Flags": _GENERAL, "Printing": _PRINTING, "Watching the passes, on stderr": _WATCHING}
_FLAGS = (*_GENERAL, *_PRINTING, *_WATCHING)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen-opt", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    requested: list[tuple[str, str | None]] = []
    line = parse(_joined(arguments), _FLAGS, on_unknown=lambda name, options: requested.append((name, options)))
    values = line.values
    if print_help_or_version("rockgen-opt", values, lambda: _USAGE + describe(_SECTIONS)):
        return 0
    if len(line.positional) > 1:
        raise RockgenError(f"takes one input file, got {' and '.join(map(repr, line.positional))}")
    if values.get("emit_bytecode") and values.get("split_input_file"):
        raise RockgenError("-emit-bytecode writes one module, so it cannot go with -split-input-file")
    destination = values.get("o", "-")
    if values.get("emit_bytecode") and is_terminal(destination):
        raise RockgenError("bytecode is not written to a terminal; use -o FILE")

    # MLIR takes a while to load, so help and flag errors come first.
    from rockgen.tools.opt_passes import is_pass, resolve_passes
    from rockgen.tools.opt_run import process

    defaults = {flag.key: values[flag.key] for flag in _PASS_DEFAULTS if flag.key in values}
    passes = resolve_passes(requested, defaults, [flag.name for flag in _FLAGS])
    for watched in (*values.get("mlir_print_ir_before", ()), *values.get("mlir_print_ir_after", ())):
        if not is_pass(watched):
            raise RockgenError(f"cannot print the IR around {watched!r}: there is no such pass")
    values["printing"] = {flag.key: values[flag.key] for flag in _PRINTING if flag.key in values}
    (name,) = line.positional or ["-"]
    source = read_input(name, values)
    output, succeeded = process(source.content, source.name, passes, values)
    # A failure leaves an existing file as it was. On stdout, the parts that worked still go to FileCheck.
    if succeeded or destination == "-":
        write_output(output, destination)
    return 0 if succeeded else 1


def _joined(arguments: Sequence[str]) -> list[str]:
    """Attaches a pipeline given as a word of its own, so that it keeps its place among the passes."""
    words: list[str] = []
    for word in arguments:
        if words and words[-1] in ("-pass-pipeline", "--pass-pipeline"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words
