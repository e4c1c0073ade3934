"""Tells from a graph's content which format it is in, and reads it as an MLIR module."""

from __future__ import annotations

import re

from torch_mlir import ir

from rockgen.dialect.attributes import dense_elements
from rockgen.dialect.parsing import parse
from rockgen.frontends.onnx.model_file import ModelFile

# Comments and strings are passed over, but not the quoted name of an op in generic form.
_MIGRAPHX = re.compile(r'(!migraphx\.shaped|=\s*+migraphx\.|"migraphx\.\w++"\s*+\()|//.*+|"(?:[^"\\\n]++|\\.)*+"?')


def parse_graph(content: str | bytes | ModelFile, name: str) -> ir.Module:
    """In the current context. What is not MLIR of our own dialects becomes TOSA first."""
    if isinstance(content, ModelFile):
        return _onnx_module(content)
    if isinstance(content, str) and "migraphx." in content and any(found[1] for found in _MIGRAPHX.finditer(content)):
        from rockgen.frontends.migraphx.translator import to_tosa

        content = to_tosa(content, name)
    return parse(content, name)


def _onnx_module(file: ModelFile) -> ir.Module:
    file.require_onnx()
    from rockgen.frontends.onnx.graph_walk import to_tosa

    text, elided = to_tosa(file)
    module = ir.Module.parse(text)
    for number, op in enumerate(module.body.operations[0].entry_block.operations):
        if number in elided:
            op.attributes["values"] = dense_elements(elided[number], op.result.type)
    return module
