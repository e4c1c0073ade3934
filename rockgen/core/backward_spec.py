"""BackwardSpec: the gradients of an attention, with its weights computed again from the LSE."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.spec import AttentionSpec, Lengths, Spec
from rockgen.core.views import View


@dataclass(frozen=True)
class InputGradient:
    """Of one input of the score."""

    number: int  # Among the score's inputs.
    view: View  # In f32, and indexed as that input is. Scores that share an element of it add up there.
    sums: View | None = None  # For the kernels alone: where they add up instead, if the order must not matter.


@dataclass(frozen=True)
class BackwardSpec(Spec):
    """An empty row and a hidden key get a gradient of 0, whatever they hold."""

    attention: AttentionSpec  # Its O and LSE are read. It has no pages, no quantised tensor and no splits.
    output_gradient: View  # dO [B,Hq,Sq,Dv]
    query_gradient: View  # dQ, dK and dV have the shapes and types of Q, K and V.
    key_gradient: View
    value_gradient: View
    lse_gradient: View | None = None  # [B,Hq,Sq], in f32. It is given, as dO is.
    # [B,Hq,Sq], in f32: the weight of this attention in a merge. O, dO and dLSE are then the merge's, but not the LSE.
    share: View | None = None
    sink_gradient: View | None = None  # [Hq], in f32.
    input_gradients: tuple[InputGradient, ...] = ()
    is_deterministic: bool = False  # Every run must give the same bits.
    sink_place: int = 0  # So many input gradients come before that of the sinks, among a program's results.

    @property
    def inputs(self) -> list[View]:
        given = self.output_gradient, self.lse_gradient, self.share
        return [*self.attention.inputs, *self.attention.results, *(view for view in given if view is not None)]

    @property
    def results(self) -> list[View]:
        others = [gradient.view for gradient in self.input_gradients]
        if self.sink_gradient:
            others.insert(self.sink_place, self.sink_gradient)
        return [self.query_gradient, self.key_gradient, self.value_gradient, *others]

    @property
    def operation(self) -> str:
        return "attention_backward"

    def flops(self, lengths: Lengths) -> int:
        """Of five products over the visible scores, however many the kernels take."""
        attention = self.attention
        return 2 * attention.score_count(lengths) * (3 * attention.head_dim + 2 * attention.head_dim_v)
