"""Puts ops that have been emitted into another order, so that a schedule can weave its parts together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from torch_mlir import ir

Result = TypeVar("Result")
Op: TypeAlias = ir.Operation

# These only name registers, or become part of another instruction.
_FREE = {"arith.constant", "vector.extract", "vector.from_elements", "llvm.bitcast", "llvm.getelementptr"}
_FREE |= {"llvm.extractvalue", "llvm.inline_asm", "arith.extf"}


def recorded(emit: Callable[[], Result]) -> tuple[Result, list[Op]]:
    """Also returns the ops that `emit` has added to the block."""
    block = ir.InsertionPoint.current.block
    before = len(block.operations)
    result = emit()
    return result, [op.operation for op in list(block.operations)[before:]]


def is_instruction(op: Op) -> bool:
    return op.name not in _FREE


def varying(ops: Iterable[Op], *seeds: Op) -> set[Op]:
    """Those that follow the block's arguments, or the seeds. In a loop, LLVM takes the others out."""
    block, found = ir.InsertionPoint.current.block, set(seeds)
    for op in ops:
        owners = [value.owner for value in op.operands]
        if op.regions or any(at == block if isinstance(at, ir.Block) else at.operation in found for at in owners):
            found.add(op)
    return found


def inputs_of(op: Op) -> Iterator[Op]:
    for value in op.operands:
        if not isinstance(owner := value.owner, ir.Block):
            yield owner.operation
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.operations):
        yield from inputs_of(inner.operation)


class Reordering:
    """Moves each op to the block's end in turn. It knows which values an op needs, and nothing of memory."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._block = ir.InsertionPoint.current.block
        self._waiting = {op: list(inputs_of(op)) for op in ops}

    def needs(self, op: Op) -> list[Op]:
        """The ops that must move with this one, in a sound order. It is the last, unless it has moved."""
        found: dict[Op, None] = {}
        stack = [op] if op in self._waiting else []
        while stack:
            missing = [other for other in self._waiting[stack[-1]] if other in self._waiting and other not in found]
            if missing:
                stack += reversed(missing)
            else:
                found[stack.pop()] = None
        return list(found)

    def place(self, *ops: Op) -> None:
        for op in ops:
            for needed in self.needs(op):
                del self._waiting[needed]
                self._block.append(needed)

    def finish(self) -> None:
        self.place(*self._waiting)
