"""What a graph's arguments are for, read from its rock IR. This chooses input data only, never the reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch_mlir import ir

from rockgen.core.views import Layout
from rockgen.driver import Source, modules
from rockgen.errors import RockgenError
from rockgen.passes.tosa_to_rock import TosaToRock

_ATTENTIONS = ("rock.attention", "rock.gridwise_attention")
BOUNDS = ("last_valid_kv_index", "prefix_offset", "first_valid_kv_index")


@dataclass(frozen=True)
class Operand:
    """An argument as an attention sees it."""

    argument: int
    layout: Layout


@dataclass(frozen=True)
class Attention:
    """An operand is None if ops other than views compute it. `bounds` lists the arguments that each bound uses."""

    heads: int
    rows: int
    keys: int
    multiply_adds: int
    causal: bool
    queries: Operand | None
    values: Operand | None
    score_inputs: tuple[Operand | None, ...]
    scores_use_indices: bool
    bounds: dict[str, set[int]] = field(default_factory=dict)
    per_key: frozenset[int] = frozenset()
    """The arguments behind the score inputs that have a value for each key."""


def entry_points(source: Source) -> list[str]:
    """The functions to run when none is named: those marked as kernels, else the public ones, else all."""
    with modules.opened(source) as module:
        if not (functions := modules.entry_points(module)):
            raise RockgenError(f"{source.name} holds no function")
        return [function.name.value for function in functions]


def attentions_of(source: Source, function: str) -> list[Attention]:
    with modules.opened(source) as module:
        chosen = modules.keep_only(module, function)
        modules.run_pass(module, TosaToRock())
        return [_describe(op) for op in modules.body_ops(chosen) if op.operation.name in _ATTENTIONS]


def _describe(op: ir.OpView) -> Attention:
    batch, heads, rows, depth = op.queries.type.shape
    _, _, keys, width = op.values.type.shape
    visible = min(keys, (op.slidingWindowLookBack or keys) + 1)
    row, key = list(op.score.blocks[0].arguments)[3:5]
    return Attention(
        heads=batch * heads,
        rows=rows,
        keys=keys,
        multiply_adds=batch * heads * rows * visible * (depth + width),
        causal=op.causal,
        queries=_operand(op.queries),
        values=_operand(op.values),
        score_inputs=tuple(map(_operand, op.score_inputs)),
        scores_use_indices=bool([*row.uses, *key.uses]),
        bounds={name: set(_sources(value)) for name in BOUNDS if (value := getattr(op, name)) is not None},
        per_key=frozenset(number for value in op.score_inputs if _varies_by_key(value) for number in _sources(value)),
    )


def _varies_by_key(value: ir.Value) -> bool:
    if isinstance(value, ir.OpResult) and value.owner.operation.name == "rock.view":
        return any(mode.stride and mode.size > 1 for mode in value.owner.opview.layout.axes[-1])
    return value.type.shape[-1] > 1


def _operand(value: ir.Value) -> Operand | None:
    layout = Layout.row_major(value.type.shape)
    if isinstance(value, ir.OpResult) and value.owner.operation.name == "rock.view":
        layout, value = value.owner.opview.layout, value.owner.operands[0]
    return Operand(value.arg_number, layout) if isinstance(value, ir.BlockArgument) else None


def _sources(value: ir.Value) -> Iterator[int]:
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(value, ir.BlockArgument):
            yield value.arg_number
        else:
            pending += value.owner.operands
