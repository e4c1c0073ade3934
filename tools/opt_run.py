"""Parses, transforms and prints the input of rockgen-opt, part by part."""

from __future__ import annotations

import io
import re
import sys
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen import dialect
from rockgen.dialect.parsing import explained
from rockgen.errors import SourceError
from rockgen.frontends.graph_formats import parse_graph
from rockgen.tools.console import write_output
from rockgen.tools.opt_diagnostics import Diagnostic, capture, remarks_on_masks, render, unmet_expectations, with_notes
from rockgen.tools.opt_passes import Pass

_SPLIT_MARKER = "// -----"


def process(source: Any, name: str, passes: Sequence[Pass], flags: Mapping[str, Any]) -> tuple[bytes, bool]:
    """Returns the output and whether all went well. Diagnostics go to stderr."""
    outputs, succeeded, watcher = [], True, _Watcher(flags)
    lines = source.split("\n") if isinstance(source, str) else []
    for part in _parts(source) if flags.get("split_input_file") and isinstance(source, str) else [source]:
        try:
            output, diagnostics = _process_part(part, name, passes, flags, watcher)
        except (RuntimeError, UnicodeError) as error:
            raise explained(error, name) from None
        if flags.get("verify_diagnostics"):
            diagnostics = unmet_expectations(part if isinstance(part, str) else "", diagnostics)
        for diagnostic in diagnostics:
            print(render(diagnostic, name, lines), file=sys.stderr)
        succeeded &= all(diagnostic.severity != "error" for diagnostic in diagnostics)
        outputs.append(output)
    if flags.get("mlir_timing"):
        print(watcher.report(), file=sys.stderr)
    return f"{_SPLIT_MARKER}\n".encode().join(outputs), succeeded


def _parts(text: str) -> Iterator[str]:
    """Each part starts with blank lines in place of the earlier ones, so its line numbers are the file's."""
    skipped = 0
    for part in re.split(rf"^[ \t]*{_SPLIT_MARKER}[ \t]*$", text, flags=re.MULTILINE):
        yield "\n" * skipped + part
        skipped += part.count("\n")


def _process_part(
    part: Any, name: str, passes: Sequence[Pass], flags: Mapping[str, Any], watcher: _Watcher
) -> tuple[bytes, list[Diagnostic]]:
    context = dialect.create_context()
    context.allow_unregistered_dialects = bool(flags.get("allow_unregistered_dialect"))
    with context, ir.Location.unknown(), capture(context) as diagnostics:
        try:
            with watcher.timing("Parser"):
                module = parse_graph(part, name)
            for pass_ in passes:
                watcher.run(pass_, module)
                if pass_.name == "tosa-to-rock":
                    diagnostics += remarks_on_masks(module.operation)
        except SourceError as error:
            return b"", [*diagnostics, Diagnostic("error", error.reason, error.line, error.column)]
        except ir.MLIRError as error:
            if all(diagnostic.severity != "error" for diagnostic in diagnostics):
                own = [item for found in error.error_diagnostics for item in with_notes(found)]
                diagnostics += own or [Diagnostic("error", str(error))]
            return b"", diagnostics
        with watcher.timing("Output"):
            if not flags.get("emit_bytecode"):
                return _printed(module, flags).encode(), diagnostics
            buffer = io.BytesIO()
            module.operation.write_bytecode(buffer)
            return buffer.getvalue(), diagnostics


def _printed(op: Any, flags: Mapping[str, Any]) -> str:
    return dialect.to_text(op, **flags["printing"]).rstrip("\n") + "\n"


class _Watcher:
    """Prints the IR around passes, and times them. MLIR's own printing would show no operand names."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._dumps = count()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start

    def run(self, pass_: Pass, module: ir.Module) -> None:
        flags, manager = self._flags, PassManager("builtin.module")
        if isinstance(pass_.run, str):
            manager.add(pass_.run)
        else:
            manager.add(pass_.run, name=pass_.name)
        is_chosen = self._chooses("after", pass_)
        only_changes, only_failures = flags.get("mlir_print_ir_after_change"), flags.get("mlir_print_ir_after_failure")
        # Alone, each of those two flags applies to every pass.
        is_chosen = is_chosen or (bool(only_changes or only_failures) and "mlir_print_ir_after" not in flags)
        if self._chooses("before", pass_):
            self._dump("Before", pass_, module)
        before = {str(op) for op in self._scope(pass_, module)} if only_changes else set()
        try:
            with self.timing(pass_.name):
                manager.run(module.operation)
        except ir.MLIRError:
            if is_chosen:
                self._dump("After", pass_, module, outcome=" Failed")
            raise
        if is_chosen and not only_failures:
            self._dump("After", pass_, module, unchanged=before)

    def _chooses(self, when: str, pass_: Pass) -> bool:
        named = self._flags.get(f"mlir_print_ir_{when}", ())
        return self._flags.get(f"mlir_print_ir_{when}_all") or pass_.name in named

    def _scope(self, pass_: Pass, module: ir.Module) -> list[Any]:
        ops = [module.operation]
        for anchor in () if self._flags.get("mlir_print_ir_module_scope") else pass_.anchors:
            inner = (op.operation for outer in ops for block in outer.regions[0] for op in block)
            ops = [op for op in inner if anchor in (op.name, "any") and len(op.regions)]
        return ops

    def _dump(
        self, when: str, pass_: Pass, module: ir.Module, outcome: str = "", unchanged: Container[str] = ()
    ) -> None:
        label = pass_.name if isinstance(pass_.run, str) else f"{type(pass_.run).__name__}{outcome}: {pass_.name}"
        label += outcome * isinstance(pass_.run, str)
        for op in self._scope(pass_, module):
            if unchanged and str(op) in unchanged:
                continue
            text = f"// -----// IR Dump {when} {label} //----- //\n{_printed(op, self._flags)}\n"
            if folder := self._flags.get("mlir_print_ir_tree_dir"):
                Path(folder).mkdir(parents=True, exist_ok=True)
                write_output(text.encode(), f"{folder}/{next(self._dumps)}_{pass_.name}.mlir")
            else:
                sys.stderr.write(text)

    def report(self) -> str:
        total, rows = sum(self._seconds.values()), list(self._seconds.items())
        if self._flags.get("mlir_timing_display") == "list":
            rows.sort(key=lambda row: -row[1])
        rule = f"==={'-' * 73}==="
        lines = [rule, f"{'... Execution time report ...':>54}", rule, f"  Total Execution Time: {total:.4f} seconds"]
        lines += ["", "  ----Wall Time----  ----Name----"]
        lines += [f"  {seconds:8.4f} ({seconds / total:6.1%})  {name}" for name, seconds in [*rows, ("Total", total)]]
        return "\n".join(lines)
