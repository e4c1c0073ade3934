"""Takes the mask out of a score, so that a kernel can skip the tiles that it hides and spare those that it keeps."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rockgen.core.expr import Expr, constant, product
from rockgen.core.extents import Extent, highest, largest, one_if_below
from rockgen.core.spec import AttentionSpec, HiddenKeys, Score

# Listing the tiles takes a launch, about as long as a workgroup needs for three key tiles. It pays from these sizes on.
FEWEST_ROWS = 129
MANY_KEYS = 1024
FEWEST_KEYS, MANY_SCORES = 257, 2**25

_MARGIN = 128  # This far below a row's LSE, 2^30 keys together weigh less than the smallest f32.
_MILDEST_FILL = -9000.0  # -10000, after some rounding.
_OUTWEIGHS_ANY = -(2.0**25)  # Whatever made up for half of this would have no fractional bits left in f32.
_ROUNDING = 2.0**-7  # More than any float type's, relative.


class Masked(NamedTuple):
    """A value equals `kept` where the condition holds. Elsewhere it is at most `ceiling`, or NaN."""

    kept: Expr
    condition: Expr | None = None
    ceiling: float = -math.inf


def lists_tiles(spec: AttentionSpec) -> Extent:
    """1 where a launch first lists the tiles that the spec's condition leaves, else 0."""
    if spec.merged_splits:  # The order of the tiles decides the bits, which must not follow the other sequences.
        return 1
    scores = spec.queries.shape[0] * spec.heads * spec.rows * spec.key_count
    is_large = one_if_below(MANY_SCORES - 1, scores) * one_if_below(FEWEST_KEYS - 1, spec.key_count)
    return one_if_below(FEWEST_ROWS - 1, spec.rows) * largest(one_if_below(MANY_KEYS - 1, spec.key_count), is_large)


def highest_low_lse(fill: float) -> float:
    """Up to which a fill counts in its row. Rounded up: near the lowest f32, the margin is far less than one step."""
    with np.errstate(over="ignore"):
        return float(np.nextafter(np.float32(fill + _MARGIN), np.float32(math.inf)))


def with_condition_apart(spec: AttentionSpec) -> AttentionSpec:
    """The same attention, whose `condition` has what its score masked without a look at the product."""
    # A split_count promises one kernel and no workspace.
    if spec.score is None or spec.condition or spec.split_count or spec.most_rows < FEWEST_ROWS:
        return spec
    if spec.is_typical or spec.omits_softmax or not highest(lists_tiles(spec)):
        return spec
    kept, condition, ceiling = mask_apart(spec)
    if condition is None:
        return spec
    hidden = spec.hidden
    if ceiling > -math.inf:
        hidden = hidden or HiddenKeys(ceiling, spec.score, keeps_masks=True)
        hidden = replace(hidden, highest_score=max(hidden.highest_score, ceiling))
    score = None if kept == product() else Score.among(kept, spec.score.inputs)
    return replace(spec, score=score, condition=Score.among(condition, spec.score.inputs), hidden=hidden)


def mask_apart(spec: AttentionSpec) -> Masked:
    """Its score, over the same inputs."""
    if spec.score is None:
        return Masked(product())
    found: dict[int, Masked] = {}
    reads_product: set[int] = set()
    for node in spec.score.value.nodes():
        if node.op == "product" or any(id(arg) in reads_product for arg in node.args):
            reads_product.add(id(node))
        is_static = not node.args or id(node.args[0]) not in reads_product
        # A NaN at a hidden key survives a sum, and must then zero its row.
        carries = node.dtype.is_float and not (spec.zeroes_nan_rows and node.op in ("arith.addf", "arith.subf"))
        masked = _masked(node, [found[id(arg)] for arg in node.args], is_static) if carries else None
        found[id(node)] = masked if masked and masked.ceiling <= _MILDEST_FILL else Masked(node)
    return found[id(spec.score.value)]


def _masked(node: Expr, args: list[Masked], has_static_choice: bool) -> Masked | None:
    """None where the op does not carry its operands' masks over to its result."""
    if node.op == "arith.select" and has_static_choice:
        choice = node.args[0]
        for kept, fill, condition in ((args[1], args[2], choice), (args[2], args[1], choice.apply("arith.xori", 1))):
            if (number := _number(fill)) is not None and number <= _MILDEST_FILL:
                return Masked(kept.kept, _both(kept.condition, condition), max(kept.ceiling, number))
    if node.op in ("arith.extf", "arith.truncf"):
        first = args[0]
        is_exact = node.op == "arith.extf" or _number(first._replace(condition=None)) in (0, -math.inf)
        cast = constant(first.kept.value, node.dtype) if is_exact and first.kept.op == "arith.constant" else None
        ceiling = first.ceiling * (1 if node.op == "arith.extf" else 1 - _ROUNDING)
        return Masked(cast or Expr(node.op, node.dtype, first.kept), first.condition, ceiling)
    if node.op in ("arith.mulf", "arith.divf"):
        value, factor = args[::-1] if node.op == "arith.mulf" and _number(args[0]) is not None else args
        if value.condition and 0 < (gain := _number(factor) or 0) < math.inf:
            scaled = value.ceiling * (gain if node.op == "arith.mulf" else 1 / gain) * (1 - _ROUNDING)
            ceiling = max(scaled, -3e38) if value.ceiling > -math.inf else scaled
            return Masked(value.kept.apply(node.op, factor.kept), value.condition, ceiling)
    if node.op in ("arith.addf", "arith.subf"):
        left, right = (
            arg if arg.ceiling <= _OUTWEIGHS_ANY and (at == 0 or node.op == "arith.addf") else Masked(whole)
            for at, (arg, whole) in enumerate(zip(args, node.args, strict=True))
        )
        if left.condition or right.condition:
            total = left.kept if _number(Masked(right.kept)) == 0 else left.kept.apply(node.op, right.kept)
            return Masked(total, _both(left.condition, right.condition), max(left.ceiling, right.ceiling) / 2)
    return None


def _number(value: Masked) -> float | None:
    return value.kept.value if value.condition is None and value.kept.op == "arith.constant" else None


def _both(left: Expr | None, right: Expr | None) -> Expr | None:
    return left.apply("arith.andi", right) if left and right else left or right
