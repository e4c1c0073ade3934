"""Parses, transforms and prints the input of rockgen-opt, part by part."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.dialect import create_context
from rockgen.dialect.parsing import explained, parse
from rockgen.tools.diagnostics import Diagnostic, capture, remarks_on_masks, render
from rockgen.tools.expectations import unmet_expectations
from rockgen.tools.opt_passes import Pass

_SPLIT_MARKER = "// -----"


def process(source: str | bytes, name: str, passes: Sequence[Pass], flags: Mapping[str, Any]) -> tuple[bytes, bool]:
    """Returns the output and whether all went well. Diagnostics go to stderr."""
    outputs, succeeded = [], True
    lines = source.split("\n") if isinstance(source, str) else []
    for part in _parts(source) if flags.get("split_input_file") and isinstance(source, str) else [source]:
        try:
            output, diagnostics = _process_part(part, name, passes, flags)
        except (RuntimeError, UnicodeError) as error:
            raise explained(error, name) from None
        if flags.get("verify_diagnostics"):
            diagnostics = unmet_expectations(part if isinstance(part, str) else "", diagnostics)
        for diagnostic in diagnostics:
            print(render(diagnostic, name, lines), file=sys.stderr)
        succeeded &= all(diagnostic.severity != "error" for diagnostic in diagnostics)
        outputs.append(output)
    return f"{_SPLIT_MARKER}\n".encode().join(outputs), succeeded


def _parts(text: str) -> Iterator[str]:
    """Each part starts with blank lines in place of the earlier ones, so its line numbers are the file's."""
    skipped = 0
    for part in re.split(rf"^[ \t]*{_SPLIT_MARKER}[ \t]*$", text, flags=re.MULTILINE):
        yield "\n" * skipped + part
        skipped += part.count("\n")


def _process_part(
    part: str | bytes, name: str, passes: Sequence[Pass], flags: Mapping[str, Any]
) -> tuple[bytes, list[Diagnostic]]:
    context = create_context()
    context.allow_unregistered_dialects = bool(flags.get("allow_unregistered_dialect"))
    with context, ir.Location.unknown(), capture(context) as diagnostics:
        try:
            module = parse(part, name)
            manager = PassManager("builtin.module")
            for pass_ in passes:
                if isinstance(pass_, str):
                    manager.add(pass_)
                else:
                    manager.add(pass_, name=type(pass_).__name__)
                if type(pass_).__name__ == "TosaToRock":
                    manager.add(lambda op, _: diagnostics.extend(remarks_on_masks(op)), name="RemarksOnMasks")
            manager.run(module.operation)
        except ir.MLIRError as error:
            if all(diagnostic.severity != "error" for diagnostic in diagnostics):
                diagnostics.append(Diagnostic("error", str(error)))
            return b"", diagnostics
        return _printed(module, flags), diagnostics


def _printed(module: ir.Module, flags: Mapping[str, Any]) -> bytes:
    if flags.get("emit_bytecode"):
        buffer = io.BytesIO()
        module.operation.write_bytecode(buffer)
        return buffer.getvalue()
    text = module.operation.get_asm(
        print_generic_op_form=bool(flags.get("mlir_print_op_generic")),
        enable_debug_info=bool(flags.get("mlir_print_debuginfo")),
        use_local_scope=bool(flags.get("mlir_print_local_scope")),
    )
    return text.rstrip("\n").encode() + b"\n"
