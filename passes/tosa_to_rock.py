"""tosa-to-rock: replaces each attention in a TOSA graph with a rock.attention or a rock.linear_attention.

Before:

    %s = tosa.matmul %q, %k_transposed
    %hidden = tosa.greater %key_range, %p
    %masked = tosa.select %hidden, %minus_infinity, %s
    ...                                    // softmax
    %o = tosa.matmul %probabilities, %v

After:

    %q4 = "rock.view"(%q)                  // likewise K, V and P
    %o4 = "rock.attention"(%q4, %k4, %v4, %p2) ({ rock.yield %score })
    %o = "rock.place"(%o4)

docs/folding.md says what folds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from rockgen import dialect
from rockgen.dialect.operations import NOT_TAKEN, all_ops
from rockgen.passes.match.evaluate import ELEMENTWISE
from rockgen.passes.match.graph_ops import REDUCTIONS, VIEWS, dead_ops
from rockgen.passes.match.linear import linear_attentions
from rockgen.passes.match.matcher import Matcher, Refusal, furthest
from rockgen.passes.match.products import PRODUCTS, Product
from rockgen.passes.match.rewrite import rewrite, rewrite_linear
from rockgen.passes.match.tensors import Graph

_KEEPS_EXPONENTIAL = frozenset([*ELEMENTWISE, *VIEWS, "tosa.gather"]) - frozenset(REDUCTIONS)


@dataclass(frozen=True)
class TosaToRock:
    """It never fails: what it does not recognise stays as it is, with the reason in `NOT_TAKEN`."""

    def __call__(self, op: ir.Operation, pass_: Any = None) -> None:
        dialect.load(op.context)
        with op.context:
            # Inner blocks come first, as a conversion may erase the dead op that holds one.
            for block in [block for holder in all_ops(op) for region in holder.regions for block in region]:
                _convert_linear(block)
                _convert(block)


def _convert_linear(block: ir.Block) -> None:
    is_changed = False
    for found in linear_attentions(block):
        if found.floor:
            reason = (
                "this linear attention is in no attention kernel: its denominator is clamped (add a constant instead)"
            )
            found.anchor.op.attributes[NOT_TAKEN] = ir.StringAttr.get(reason)
        else:
            rewrite_linear(found)
            is_changed = True
    for op in dead_ops(block) if is_changed else ():
        op.erase()


def _convert(block: ir.Block) -> None:
    exponentials = _Exponentials(block)
    if not exponentials.products:
        return
    dead = set(dead_ops(block))
    graph, matcher, done = Graph(block), Matcher(dead), set()
    refusals: dict[ir.Operation, Refusal] = {}
    for op, weights in exponentials.products:
        if op in dead or op in done:
            continue
        tensor = graph.tensor(op.result)
        product = tensor and Product.of(tensor)
        found = matcher.match(product, weights) if product else Refusal.PRODUCT
        if isinstance(found, Refusal):
            refusals[op] = furthest(found, refusals.get(op, found))
        else:
            rewrite(found)
            done.add(op)
    for op in exponentials.second_products(refusals.keys() | done):
        if op not in done:
            op.attributes[NOT_TAKEN] = ir.StringAttr.get(
                f"this softmax is in no attention kernel: {refusals[op].value}"
            )
    # Erased last, since what the matcher has learnt refers to these ops.
    for op in dead_ops(block) if done else ():
        op.erase()


class _Exponentials:
    """Follows each exponential of a block through elementwise ops and views."""

    def __init__(self, block: ir.Block) -> None:
        # The products that may be an attention's second one, each with the operand that may be the probabilities.
        self.products: list[tuple[ir.Operation, int]] = []
        self._source: dict[ir.Value, ir.Operation] = {}
        self._summed: set[ir.Operation] = set()
        self._after_product: set[ir.Value] = set()
        factors: dict[ir.Value, list[int]] = {}
        for view in block.operations:
            op = view.operation
            name, operands = op.name, list(op.operands)
            marked = [number for number, value in enumerate(operands) if value in self._source]
            if name in PRODUCTS or not self._after_product.isdisjoint(operands):
                self._after_product.update(op.results)
            is_exponential = name in ("tosa.exp", "tosa.pow")
            if is_exponential or (marked and name in _KEEPS_EXPONENTIAL):
                self._source[op.result] = op if is_exponential else self._source[operands[marked[0]]]
                factors[op.result] = (
                    marked if name == "tosa.mul" else factors.get(operands[0], []) * (name == "tosa.cast")
                )
            elif marked and name in PRODUCTS:
                sides = marked
                if name == "tosa.reduce_sum":
                    self._summed.add(self._source[operands[0]])
                    sides = factors[operands[0]]
                self.products += [(op, side) for side in sides if side < 2]

    def second_products(self, among: set[ir.Operation]) -> Iterator[ir.Operation]:
        """Those that follow what looks like a softmax of a product: its exponential is summed."""
        found: dict[ir.Operation, list[ir.Operation]] = {}
        for op, side in self.products:
            source = self._source[op.operands[0 if op.name == "tosa.reduce_sum" else side]]
            if op in among and source in self._summed and source.result in self._after_product:
                found.setdefault(source, []).append(op)
        for ops in found.values():
            # The softmax's own sum looks like a product too, where a mask multiplies the exponentials.
            yield from [op for op in ops if op.name != "tosa.reduce_sum"] or ops[-1:]
