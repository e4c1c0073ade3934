"""Runs tosa-to-rock on a graph, and compares a compiled graph with the oracle."""

from types import SimpleNamespace

import numpy as np
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

import rockgen
from rockgen import dialect
from rockgen.dialect.attention_rules import TENSOR_OPERANDS
from rockgen.passes.tosa_to_rock import TosaToRock
from support.oracle import run_oracle

_FREE = (
    "rock.",
    "builtin.",
    "func.",
    "arith.constant",
    "tosa.const",
    "tosa.reshape",
    "tensor.expand_shape",
    "tensor.collapse_shape",
)
# A few roundings of the result's type, relative to the largest result.
_TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2.4e-2}


def match(text):
    """The `attentions` found, the `host_ops` left and the `text` of the result."""
    with dialect.create_context():
        module = ir.Module.parse(text)
        passes = PassManager()
        passes.add(TosaToRock(), name="tosa-to-rock")
        passes.run(module.operation)
        ops = [op for function in module.body for op in function.regions[0].blocks[0]]
        return SimpleNamespace(
            attentions=[_describe(op) for op in ops if op.operation.name == "rock.attention"],
            host_ops=[op.operation.name for op in ops if not op.operation.name.startswith(_FREE)],
            text=str(module),
        )


def only_attention(text):
    """The attention of a graph that must be nothing else."""
    found = match(text)
    assert len(found.attentions) == 1, found.text
    assert not found.host_ops, found.text
    return found.attentions[0]


def _describe(op):
    masks = {
        "P": op.lastValidKVIndex is not None,
        "L": op.slidingWindowLookBack,
        "causal": op.causal,
        "offset": op.prefixOffset is not None,
        "C": op.causalLookBack,
        "F": op.firstValidKVIndex is not None,
    }
    return SimpleNamespace(
        masks={name: value for name, value in masks.items() if value is not None and value is not False},
        unfolded=op.unfolded,
        batch=op.queries.type.shape[0],
        heads=tuple(value.type.shape[1] for value in (op.queries, op.keys, op.values)),
        rows=op.queries.type.shape[2],
        keys=op.keys.type.shape[2],
        has_lse=op.lse is not None,
        splits=(op.splitKV, op.option("splitLength")),
        scale=op.option("scale", 1.0),
        probability_type=str(op.option("probabilityType", "")),
        extras={
            name: tuple(value.type.shape) for name, value in op.optional_operands.items() if name in TENSOR_OPERANDS
        },
        block_size=tuple(op.attributes.get("blockSize", ())),
        region=_visible_ops(op.score.blocks[0]),
        score_inputs=len(op.score_inputs),
        has_second_pass=op.hiddenScore is not None,
    )


def _visible_ops(block):
    """Those that the score of a visible key needs."""
    *steps, end = block
    needed = {end.operands[0]}
    for step in reversed(steps):
        needed.update(step.operands if step.result in needed else ())
    return [step.operation.name for step in steps if step.result in needed]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check_values(text, inputs, precision=None, program=None):
    """The kernels give the oracle's values, where an empty row's NaN may be 0 or -inf. Returns their results."""
    results = as_tuple((program or rockgen.compile(text, arch="gfx942"))(*inputs))
    for found, wanted in zip(results, as_tuple(run_oracle(text, inputs)), strict=True):
        tolerance = _TOLERANCE[precision or found.dtype.name] if found.dtype.kind not in "bi" else 0
        found, is_empty = found.astype(np.float64), np.isnan(wanted)
        assert np.isin(found[is_empty], (0, -np.inf)).all()
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(found[~is_empty], wanted[~is_empty], rtol=0, atol=tolerance * size)
    return results
