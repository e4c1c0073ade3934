"""The rockgen command. MLIR and NumPy are imported only once the flags are known to be right."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rockgen.core.masks import BOUNDS
from rockgen.errors import RockgenError
from rockgen.frontends.flag_syntax import (
    CommandLine,
    Flag,
    describe,
    integer,
    integers,
    non_negative_number,
    number,
    one_of,
    parse,
    positive_integer,
)
from rockgen.frontends.flags import BACKWARD_FLAGS, DYNAMIC_FLAGS, PROBLEM_FLAGS, STATIC_FLAGS, problem_from_values
from rockgen.frontends.problem import Problem
from rockgen.passes import targets
from rockgen.tools.console import (
    COMPILE_FLAGS,
    HELP_FLAGS,
    compile_options,
    input_file,
    is_terminal,
    note,
    print_help_or_version,
    read_input,
    run_command,
    write_output,
)
from rockgen.tuning import SPACES

if TYPE_CHECKING:
    import numpy as np

    from rockgen.core.spec import Lengths
    from rockgen.driver import Options, Source
    from rockgen.program import Program
    from rockgen.verify.compare import Outcome, Thresholds

_PRINTED_AT_ONCE = 2**16
STAGES = ("tosa", "rock", "gridwise", "gpu", "llvm", "asm", "binary", "program", "report", "tiles")


def _seed(text: str) -> int | str:
    if text in ("fixed", "none"):
        return text
    if not (text.isascii() and text.isdigit() and len(text) <= 100):
        raise ValueError("a seed, fixed or none")
    return int(text)


def _sizes(text: str) -> dict[str, int]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(name and size.isascii() and size.isdigit() and len(size) <= 18 for name, _, size in pairs):
        raise ValueError("a list such as arg0_dim0=2,arg1_dim2=300")
    return {name: int(size) for name, _, size in pairs}


OUTPUT_FLAGS = (
    Flag("emit", f"what to write: {', '.join(STAGES)}; rock by default", one_of(*STAGES), "STAGE"),
    Flag("emit-tuning-key", "write the key by which a tuning database knows each attention"),
    Flag("emit-tuning-space", f"write the configurations to try: {', '.join(SPACES)}", one_of(*SPACES), "KIND"),
    Flag("o", "the output file, stdout by default; x.hsaco implies -emit binary", str, "FILE"),
    *HELP_FLAGS,
)
RUN_FLAGS = (
    Flag("pv", "run, compare with a float64 reference and print [1 1 1] per result", aliases=("pv_with_mlir",)),
    Flag("ph", "run", aliases=("host-harness",)),
    Flag("pr", "run and print the results", aliases=("print-results",)),
    Flag("pvr", "-pv, and print the reference", aliases=("print-validation-results",)),
    Flag("pi", "run and print the inputs", aliases=("print-inputs",)),
    Flag("kernel-repeats", "run N times; the results must be the same each time", positive_integer, "N"),
)
DATA_FLAGS = (
    Flag("rand", "a seed (1 by default), fixed for a repeating pattern, or none for all ones", _seed, "SEED"),
    Flag("rand_type", "float (default), or int for whole numbers in float tensors too", one_of("float", "int"), "KIND"),
    Flag("rand_min", "lower end for floats, -1 by default", number, "X"),
    Flag("rand_max", "upper end for floats, 1 by default", number, "X"),
    Flag("rand_min_int", "lower end for integers, -5 by default", integer, "N"),
    Flag("rand_max_int", "upper end for integers, not included; 5 by default", integer, "N"),
    Flag("rand_type_int_for_inputs", "a file's arguments that get integers of that range", integers, "N,..."),
    Flag("sizes", "values for the ? of a file's graph, small ones by default", _sizes, "NAME=N,..."),
)
THRESHOLD_FLAGS = (
    Flag("RMS_threshold", "limit on the RMS error over the largest value", non_negative_number, "X", key="rms"),
    Flag("absDiff_threshold", "limit on the largest error", non_negative_number, "X", key="absolute"),
    Flag("relDiff_threshold", "limit on the largest relative error", non_negative_number, "X", key="relative"),
    Flag("atol", "with -rtol: limit each error to atol + rtol * |reference|", non_negative_number, "X"),
    Flag("rtol", "see -atol", non_negative_number, "X"),
)

# rocmlir-gen's choices of reference. There is one here, so each of them means -pv.
_VERIFIERS = one_of("cpp", "cpu", "gpu", "mlir", "mlir-strict", "clone", "none")
_OTHER_VERIFY_FLAGS = (
    Flag("pv_with_cpp", "", key="pv", aliases=("pv_with_gpu", "pv-strict", "pv-f64")),
    Flag("verifier", "", lambda text: _VERIFIERS(text) != "none" and text, key="pv"),
)
# These steer parts of rocMLIR that rockgen lacks, and change no result.
IGNORED_FLAGS = (
    Flag("reverse_grid", ""),
    Flag("apply-bufferization-pipeline", ""),
    Flag("schedule_version", "", integer),
    Flag("clone-harness", ""),
    Flag("c", ""),
    *(Flag(name, "", str) for name in ("kernel-pipeline", "host-pipeline", "targets")),
    Flag("print-verify-results", "", one_of("always", "failure", "summary", "off"), aliases=("p_verify",)),
    *(Flag(name, "", one_of("infer", "on", "off")) for name in ("mfma", "wmma", "dot", "atomic_add")),
)

_SECTIONS = {
    "The problem": STATIC_FLAGS,
    "Serving (the kernels of rockgen.attention, where -split_kv gives merged results)": DYNAMIC_FLAGS,
    "Training (the kernels of rockgen.attention_backward)": BACKWARD_FLAGS,
    "Compiling": COMPILE_FLAGS,
    "Output": OUTPUT_FLAGS,
    "Running (AMD kernels on the emulator, NVIDIA kernels on a GPU)": RUN_FLAGS,
    "Input data": DATA_FLAGS,
    "Thresholds for -pv (by default, what rounding in the result's type can explain)": THRESHOLD_FLAGS,
}
ALL_FLAGS = (*(flag for flags in _SECTIONS.values() for flag in flags), *_OTHER_VERIFY_FLAGS, *IGNORED_FLAGS)

_USAGE = """usage: rockgen [FILE | -] [flags]

Compiles an attention, described by flags or by the MLIR in FILE, to a GPU kernel. Flags take one dash or two.

  rockgen -seq_len_q 1 -seq_len_k 1024 -head_dim_qk 128 -head_dim_v 128 -last_valid_kv_index 700 -pv
  rockgen model.mlir -arch gfx950 -o model.hsaco
"""


@dataclass(frozen=True)
class _Output:
    stage: str
    destination: str


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, ALL_FLAGS)
    values = line.values
    if print_help_or_version("rockgen", values, lambda: _USAGE + describe(_SECTIONS)):
        return 0
    if not arguments:
        raise RockgenError("Value for: seq_len_q not specified; give the sizes or a file (--help says how)")
    runs = any(values.get(flag.key) for flag in RUN_FLAGS)
    if "arch" in values:
        targets.lookup(values["arch"])
    options, output = compile_options(values), _output(values, runs)
    takes_data = runs or values.get("emit") == "tiles"
    name = input_file(line, [flag for flag in PROBLEM_FLAGS if flag.key not in BOUNDS])
    source = problem_from_values(values, line.notes) if name is None else _file_source(name, line, takes_data)
    if isinstance(source, Problem) and source.dynamic and output is not None and output.stage == "tosa":
        raise RockgenError("--emit=tosa needs a TOSA graph, but a dynamic kernel starts at --emit=rock")
    ignored = [f"-{flag.name} has no effect in rockgen" for flag in IGNORED_FLAGS if flag.key in values]
    for message in line.notes + ignored:
        note(message)

    if line.positional and options["arch"] is None:
        _note_overridden_arch(source)
    if runs and not _run_each_function(source, options, values):
        return 1
    if output is not None:
        content = _emit(source, output.stage, options, values)
        if output.stage == "binary" and output.destination.lower().endswith(".hsaco") and content[:4] != b"\x7fELF":
            note(f"{output.destination} holds PTX, as the target is NVIDIA's")
        write_output(content, output.destination)
    return 0


def _note_overridden_arch(source: Any) -> None:
    from rockgen.driver.options import resolve

    if (found := resolve().arch) is None:
        return
    with suppress(ImportError):  # A cached program runs without MLIR.
        from rockgen.driver.pipeline import other_chips

        for named in other_chips(source, found):
            note(f"{source.name} names {named}, but the target is this machine's {found}; -arch chooses another")


def _output(values: Mapping[str, Any], runs: bool) -> _Output | None:
    """A run writes IR only on request."""
    asked = [name for name in ("emit", "emit-tuning-key", "emit-tuning-space") if values.get(name.replace("-", "_"))]
    if len(asked) > 1:
        raise RockgenError(f"--{asked[0]} and --{asked[1]} cannot go together")
    if runs and not asked and "o" not in values:
        return None
    destination = values.get("o", "-")
    if not destination:
        raise RockgenError("-o needs a file name")
    if asked and asked != ["emit"]:
        return _Output(asked[0].removeprefix("emit-"), destination)
    stage = values.get("emit", "binary" if destination.lower().endswith(".hsaco") else "rock")
    if stage in ("binary", "program"):
        if is_terminal(destination):
            raise RockgenError(f"--emit={stage} is not written to a terminal; use -o FILE")
        if runs and destination == "-":
            raise RockgenError(f"--emit={stage} cannot share stdout with a run; use -o FILE")
    return _Output(stage, destination)


def _file_source(name: str, line: CommandLine, takes_data: bool) -> Source:
    for bound in BOUNDS:
        if bound in line.values and not takes_data:
            line.notes.append(f"-{bound} is run-time data: beside a file it matters only with -pv or -ph")
    destination = Path(line.values.get("o", ""))
    source = read_input(name, line.values)
    if name != "-" and destination.is_file() and destination.samefile(name):
        raise RockgenError(f"-o would overwrite the input file {name!r}")
    return source


def _emit(source: Problem | Source, stage: str, options: Mapping[str, Any], values: Mapping[str, Any]) -> str | bytes:
    if stage in ("tuning-key", "tuning-space", "tiles"):
        if isinstance(source, Problem) and source.linear:
            raise RockgenError("linear attention has no tiling to tune or draw")
        if isinstance(source, Problem) and source.backward:
            raise RockgenError("only a forward pass is tuned or drawn; --emit=report has the backward pass's tiling")
        return _emit_tuning(source, stage, options, values)
    from rockgen import driver
    from rockgen.program import saved

    if stage == "program":
        return saved.encode(driver.compile(source, **options).plan)
    content = driver.emit(source, stage, **options)
    return content.rstrip("\n") + "\n" if isinstance(content, str) else content


def _emit_tuning(given: Problem | Source, what: str, flags: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    from rockgen.driver import read_source, resolve

    source, options = read_source(given), resolve(**flags)
    if what == "tuning-key":
        text = _tuning_keys(given, options)
    elif what == "tuning-space":
        from rockgen.driver.attentions import spaces

        found = spaces(source, options, values["emit_tuning_space"])
        text = "".join(f"# {key}\n" * (len(found) > 1) + "\n".join(configs) + "\n" for key, configs in found.items())
    else:
        lengths = given.lengths if isinstance(given, Problem) else {name: values.get(name) for name in BOUNDS}
        text = _tile_pictures(source, options, lengths)
    if not text:
        raise RockgenError(f"{source.name} holds no attention, or is past the gridwise stage")
    return text


def _tuning_keys(source: Problem | Source, options: Options) -> str:
    from rockgen.driver.database import Chip
    from rockgen.frontends.tuning_keys import stated_key

    if isinstance(source, Problem):
        chip, keys = Chip.named(options.arch, options.num_cu, options.num_chiplets), [stated_key(source)]
    else:
        from rockgen.driver.attentions import graph_keys

        chip, found = graph_keys(source, options)
        keys = list(dict.fromkeys(key for key, _ in found))
    return "".join("\t".join(map(str, (*chip, key))) + "\n" for key in keys)


def _tile_pictures(source: Source, options: Options, lengths: Lengths) -> str:
    from rockgen.driver import attentions, lookup
    from rockgen.tuning.key_tiles import draw

    with attentions.plans_in(source, lookup.tuned_options(source, options)) as plans:
        if any(plan.attention.masks.last_valid_kv_index for plan in plans) and not lengths["last_valid_kv_index"]:
            note("the cache is drawn full; -last_valid_kv_index gives other lengths")
        return "\n".join(dict.fromkeys(draw(plan, lengths) for plan in plans))


class _NoKernel(RockgenError):
    """It fails the run, but the file's other functions are still checked."""


def _run_each_function(source: Problem | Source, options: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Compiles, runs and prints as the flags in `values` say. Returns False on a mismatch."""
    if isinstance(source, Problem):
        return _print_run(*_run_problem(source, options, values), values)
    if options["function"] is not None:
        return _print_run(*_run_graph(source, options, values), values)
    from rockgen.driver.modules import entry_point_names

    names, passed = entry_point_names(source), True
    for name in names:
        if len(names) > 1:
            write_output(f"@{name}:\n")
        try:
            passed &= _print_run(*_run_graph(source, {**options, "function": name}, values), values)
        except _NoKernel as error:
            print(f"rockgen: error: {error}", file=sys.stderr)
            passed = False
    return passed


def _checks(values: Mapping[str, Any]) -> bool:
    return bool(values.get("pv") or values.get("pvr"))


def _from_flags(record: type, values: Mapping[str, Any]) -> Any:
    return record(**{field.name: values[field.name] for field in fields(record) if field.name in values})


def _run_problem(problem: Problem, options: Mapping[str, Any], values: Mapping[str, Any]) -> tuple[Program, Outcome]:
    from rockgen import driver
    from rockgen.verify import compare, data, harness, problems

    drawn = _from_flags(data.DataOptions, values)
    harness.require_small_problem(problem)
    program = driver.compile(problem, **options)
    run = partial(harness.run_problem, problem, program)
    if _checks(values):
        outcome = problems.check_problem(problem, run, drawn, _from_flags(compare.Thresholds, values))
    else:
        inputs = problems.drawn_inputs(problem, drawn)
        names = [result.name for result in program.results] if problem.backward else ["o", "lse"]
        named = list(zip(names, run(inputs), strict=False))
        # LSE first, as in the kernel's arguments.
        outcome = compare.Outcome(inputs, dict(named if problem.backward else reversed(named)))
    harness.require_same_results(partial(run, outcome.inputs), values.get("kernel_repeats", 1))
    return program, outcome


def _run_graph(source: Source, options: Mapping[str, Any], values: Mapping[str, Any]) -> tuple[Program, Outcome]:
    from rockgen import driver
    from rockgen.core.extents import evaluate
    from rockgen.verify import compare, data, graph_data, graph_sizes, graphs, harness

    drawn = _from_flags(data.DataOptions, values)
    program = driver.compile(source, **options)
    for remark in program.plan.report.get("not_taken", ()):
        print(f"rockgen: remark: {remark}", file=sys.stderr)
    if not program.kernels:
        problem = f"no kernel was made for @{program.name}"
        if _checks(values):
            raise _NoKernel(f"{problem}, so there is nothing to check: rockgen found nothing that a kernel can compute")
        note(f"{problem}: all of it runs on the host")
    sizes: Mapping[str, int] = {}
    if program.plan.scalars:  # The data and the reference are those of the static graph.
        source, sizes = graph_sizes.static_graph(source, program.name, values.get("sizes", {}))
        note(f"@{program.name} runs with -sizes {','.join(f'{name}={size}' for name, size in sizes.items())}")
    elif "sizes" in values:
        note(f"-sizes has no effect: @{program.name} is static")
    arguments, outputs = (
        [replace(buffer, shape=tuple(evaluate(size, sizes) for size in buffer.shape)) for buffer in buffers]
        for buffers in (program.arguments, program.results)
    )
    harness.require_small_buffers(arguments, outputs)
    attentions = graph_data.attentions_of(source, program.name)
    reference = graphs.GraphReference(source, program.name) if _checks(values) else None
    harness.require_small_attentions(attentions)
    inputs = graph_data.graph_inputs(arguments, attentions, drawn, values)
    if reference is not None:
        outcome = graphs.check_graph(program, reference, attentions, inputs, _graph_thresholds(program, values))
    else:
        results = enumerate(harness.run_program(program, inputs))
        outcome = compare.Outcome(inputs, {f"result {index}": result for index, result in results})
    harness.require_same_results(partial(harness.run_program, program, inputs), values.get("kernel_repeats", 1))
    return program, outcome


def _graph_thresholds(program: Program, values: Mapping[str, Any]) -> Thresholds:
    """rocMLIR's verifier makes no relative check of f16, so its tests give limits that only f32 can meet."""
    from rockgen.verify.compare import Thresholds

    thresholds = _from_flags(Thresholds, values)
    if values.get("pv") == "clone" and "relative" in values and any(out.dtype == "f16" for out in program.results):
        note("--verifier clone applies no -relDiff_threshold to f16 results, so the default limit holds")
        return replace(thresholds, relative=None)
    return thresholds


def _print_run(program: Program, outcome: Outcome, values: Mapping[str, Any]) -> bool:
    """Returns False on a mismatch."""
    if values.get("pi"):
        _print_arrays("input ", {b.name: array for b, array in zip(program.arguments, outcome.inputs, strict=True)})
    write_output("".join(f"{verdict}\n" for verdict in outcome.verdicts))
    if values.get("pr"):
        _print_arrays("", outcome.results)
    if values.get("pvr"):
        _print_arrays("reference for ", outcome.references)
    for reason in outcome.reasons:
        print(f"rockgen: mismatch: {reason}", file=sys.stderr)
    if not any(map(values.get, ("pv", "pvr", "pr", "pi"))) and program.kernels:
        note(f"{program.name} ran for {program.arch}; -pv checks the results and -pr prints them")
    return outcome.passed or not _checks(values)


def _print_arrays(prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """A heading, then all elements on one line, spaced as rocMLIR's scripts expect them."""
    for name, array in arrays.items():
        write_output(f"{prefix}{name}, shape {'x'.join(map(str, array.shape))}:\n[")
        flat, spelling = array.reshape(-1), "d" if array.dtype.kind in "biu" else "g"
        for start in range(0, flat.size, _PRINTED_AT_ONCE):
            chunk = flat[start : start + _PRINTED_AT_ONCE].tolist()
            write_output(",  " * bool(start) + ",  ".join(format(value + 0, spelling) for value in chunk))
        write_output("]\n")
