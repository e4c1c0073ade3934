"""Loops and branches whose state is any nest of lists, tuples and dataclasses of values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from torch_mlir import ir

from rockgen.core.dtypes import I32
from rockgen.passes.kernel.ir.values import Val, constant, create, index, ir_type

State = TypeVar("State")


def loop(
    start: Val | int, stop: Val | int, state: State, body: Callable[[Val, State], State], unroll: int = 1
) -> State:
    """`for step in range(start, stop): state = body(step, state)`."""
    start, stop = index(start), index(stop)
    if start.known is not None and stop.known is not None and stop.known - start.known <= 1:
        return body(start, state) if stop.known > start.known else state
    leaves = list(leaves_of(state))
    types = [ir_type(leaf.dtype, leaf.length) for leaf in leaves]
    # A tile's code is long and already scheduled, so LLVM must not copy it.
    unrolling = "disable = true" if unroll == 1 else f"count = {unroll} : i32"
    annotation = ir.Attribute.parse(f"#llvm.loop_annotation<unroll = <{unrolling}>>")
    op = create("scf.for", types, [start, stop, constant(1), *leaves], {"loop_annotation": annotation}, regions=1)
    block = op.regions[0].blocks.append(ir_type(I32), *types)
    with ir.InsertionPoint(block):
        step, *carried = block.arguments
        _yield(body(Val(step, I32), _rebuild(state, iter(carried))))
    return _rebuild(state, iter(op.results))


def repeat(state: State, body: Callable[[State], tuple[State, Val]]) -> State:
    """Runs `body` once, and again for as long as it returns true beside the new state."""
    leaves = list(leaves_of(state))
    types = [ir_type(leaf.dtype, leaf.length) for leaf in leaves]
    op = create("scf.while", types, leaves, regions=2)
    first, second = (region.blocks.append(*types) for region in op.regions)
    with ir.InsertionPoint(first):
        updated, again = body(_rebuild(state, iter(first.arguments)))
        create("scf.condition", operands=[again, *leaves_of(updated)])
    with ir.InsertionPoint(second):
        create("scf.yield", operands=list(second.arguments))
    return _rebuild(state, iter(op.results))


def loop_while(holds: Callable[[State], Val], state: State, body: Callable[[State], State]) -> State:
    """`while holds(state): state = body(state)`, with the test at the loop's end."""

    def tested(state: State) -> tuple[State, Val]:
        state = body(state)
        return state, holds(state)

    return update_if(holds(state), state, lambda: repeat(state, tested))


def update_if(condition: Val, state: State, update: Callable[[], State]) -> State:
    """`update() if condition else state`, as a real branch."""
    return either(condition, state, update, lambda: state)


def either(condition: Val, model: State, chosen: Callable[[], State], otherwise: Callable[[], State]) -> State:
    """`chosen() if condition else otherwise()`. Both give values of the types that `model` has."""
    if condition.known is not None:
        return chosen() if condition.known else otherwise()
    op = create("scf.if", [ir_type(leaf.dtype, leaf.length) for leaf in leaves_of(model)], [condition], regions=2)
    for region, branch in zip(op.regions, (chosen, otherwise), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            _yield(branch())
    return _rebuild(model, iter(op.results))


@contextmanager
def when(condition: Val) -> Iterator[None]:
    """Code that runs only where the condition holds. Values made inside cannot be used after it."""
    if condition.known is True:
        yield
        return
    op = create("scf.if", [], [condition], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        _yield(())


def leaves_of(state: Any) -> Iterator[Val]:
    if isinstance(state, Val):
        yield state
    elif isinstance(state, list | tuple):
        for item in state:
            yield from leaves_of(item)
    elif is_dataclass(state):
        for field in fields(state):
            yield from leaves_of(getattr(state, field.name))


def _yield(state: Any) -> None:
    create("scf.yield", operands=list(leaves_of(state)))


def _rebuild(model: Any, values: Iterator[ir.Value]) -> Any:
    if isinstance(model, Val):
        return Val(next(values), model.dtype, model.length)
    if isinstance(model, list | tuple):
        return type(model)(_rebuild(item, values) for item in model)
    if is_dataclass(model) and not isinstance(model, type) and list(leaves_of(model)):
        return replace(model, **{field.name: _rebuild(getattr(model, field.name), values) for field in fields(model)})
    return model
