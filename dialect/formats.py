"""Reading rock IR of any format, and printing it with the names of each attention's operands."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from torch_mlir import ir

from rockgen.core.masks import attribute_name
from rockgen.dialect import signature
from rockgen.dialect.attention_rules import SEGMENTS, TENSOR_OPERANDS, is_format_1
from rockgen.dialect.backward_rules import BACKWARD_SEGMENTS
from rockgen.dialect.operations import all_ops, bundle, replace_op, unbundle

_ATTENTIONS = ("rock.attention", "rock.gridwise_attention")
_FORMAT_1_OPERANDS = ("queries", "keys", "values", "lastValidKVIndex", "prefixOffset", "firstValidKVIndex")
# The op's line, and from the line that closes its region, the sizes of its operand groups.
_PRINTED_ATTENTION = re.compile(
    r'^( *)%\S+ = "rock\.(?:gridwise_)?attention(?:_backward)?"\((.*)\) \(\{$'
    r"(?=(?:\n.*)*?\n\1\}\) .*?operandSegmentSizes = array<i32: ([0-9, ]+)>)",
    re.MULTILINE,
)


def to_text(op: Any, **options: Any) -> str:
    """A module or an op as MLIR prints it, given the `options` of get_asm, with a comment on each attention's line.

    An SSA name would not do: one value may be two operands, or mean something else to another attention.
    """

    def with_names(found: re.Match[str]) -> str:
        groups = BACKWARD_SEGMENTS if '"rock.attention_backward"' in found[0] else SEGMENTS
        names = [name for name, size in zip(groups, found[3].split(","), strict=False) for _ in range(int(size))]
        return f"{found[0]}  // " + ", ".join(map(" = ".join, zip(names, found[2].split(", "), strict=False)))

    return _PRINTED_ATTENTION.sub(with_names, op.operation.get_asm(**options))


def migrated(source: str | bytes) -> str | bytes:
    """Format 1 as bytecode of format 2, in which each op keeps its location. Any other source is returned as it is."""
    if not (b"rock\0" in source if isinstance(source, bytes) else any(name in source for name in _ATTENTIONS)):
        return source
    # Parsing verifies, so the old ops can be read only where the dialect is unknown.
    with ir.Context() as context:
        context.enable_multithreading(False)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(source)
        old = [op for op in all_ops(module) if op.name in _ATTENTIONS and is_format_1(op)]
        if not old:
            return source
        for op in old:
            with op.location, ir.InsertionPoint(op):
                _name_operands(op)
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        return stream.getvalue()


def with_operands(op: Any, given: Mapping[str, ir.Value]) -> None:
    """Puts in an attention's place one that has these operands too, or instead, by their names in Python."""
    operands, groups = iter(op.operands), {}
    for name, size in zip(SEGMENTS, op.attributes["operandSegmentSizes"], strict=True):
        groups[name] = list(islice(operands, size))
    groups |= {attribute_name(name): [value] for name, value in given.items()}
    op.attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(list(map(len, groups.values())))
    replace_op(op, op.operation.name, [value for group in groups.values() for value in group])


def _name_operands(op: Any) -> None:
    """In format 1, `extras` named the last of the score inputs. What is malformed is left for the verifier."""
    *leading, variadic = op.attributes["operandSegmentSizes"]
    sizes = dict(zip(_FORMAT_1_OPERANDS, leading, strict=True)) | {"scoreInputs": variadic}
    operands, first = list(op.operands), sum(leading)
    names, inputs = signature.plain(op.attributes.get("extras")), unbundle(operands[first:])
    is_sound = isinstance(names, tuple) and first + variadic == len(operands) and len(names) <= len(inputs)
    if is_sound and len(TENSOR_OPERANDS.keys() & set(names)) == len(names):
        named = dict(zip(reversed(names), reversed(inputs), strict=False))
        score_inputs = bundle(inputs[: len(inputs) - len(names)])
        operands[first:] = [*(named[name] for name in SEGMENTS if name in named), *score_inputs]
        sizes |= dict.fromkeys(named, 1) | {"scoreInputs": len(score_inputs)}
        del op.attributes["extras"]
    op.attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([sizes.get(name, 0) for name in SEGMENTS])
    replace_op(op, op.name, operands)
