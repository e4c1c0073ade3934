"""From a rock.attention_backward to its spec, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch_mlir import ir

from rockgen.core.backward_spec import BackwardSpec, InputGradient
from rockgen.dialect.conversion import build_attention, read_spec, read_view, written_view
from rockgen.dialect.operations import unbundled_results
from rockgen.dialect.ops import BackwardOp
from rockgen.errors import Unsupported


def build_backward(spec: BackwardSpec, values: Mapping[str, ir.Value], results: Sequence[ir.Type]) -> list[ir.Value]:
    """As conversion.build_op, but returns the op's results, in the spec's order."""
    attention, types = spec.attention, dict(zip(spec.results, results, strict=True))
    given = {"output": attention.output, "lse": attention.lse}
    given |= {"output_gradient": spec.output_gradient, "lse_gradient": spec.lse_gradient, "share": spec.share}
    written = [*spec.results[:3], spec.sink_gradient, *(gradient.view for gradient in spec.input_gradients)]

    def create(*operands: ir.Value, attributes: dict[str, Any], **parts: Any) -> Any:
        wanted = (values[attention.score_inputs[gradient.number].buffer] for gradient in spec.input_gradients)
        if numbers := [parts["score_inputs"].index(value) for value in wanted]:
            attributes["gradientsOf"] = ir.DenseI64ArrayAttr.get(numbers)
        parts |= {name: view and values[view.buffer] for name, view in given.items()}
        return BackwardOp.build(
            *operands,
            results=[view and types[view] for view in written],
            attributes=attributes | {"deterministic": spec.is_deterministic},
            **parts,
        )

    op = build_attention(attention, values, create)
    made = dict(zip(filter(None, written), unbundled_results(op.results), strict=True))
    return [made[view] for view in spec.results]


def read_backward(op: Any) -> BackwardSpec:
    attention = read_spec(op)

    def input_gradient(number: int, gradient: ir.Value) -> InputGradient:
        view = read_view(op.score_inputs[number])
        if view not in attention.score_inputs:
            raise Unsupported(f"has no gradient for score input {number}, which the score does not read")
        return InputGradient(attention.score_inputs.index(view), written_view(gradient))

    return BackwardSpec(
        attention,
        read_view(op.output_gradient),
        written_view(op.query_gradient),
        written_view(op.key_gradient),
        written_view(op.value_gradient),
        lse_gradient=None if op.lse_gradient is None else read_view(op.lse_gradient),
        share=None if op.share is None else read_view(op.share),
        sink_gradient=None if op.sink_gradient is None else written_view(op.sink_gradient),
        input_gradients=tuple(map(input_gradient, op.attributes.get("gradientsOf", ()), op.input_gradients)),
        is_deterministic=op.has("deterministic"),
    )
