"""Ops that only move elements, with where each element comes from and goes, and ops that are dead."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.polynomials import Size, highest, lowest, surely_at_most
from rockgen.passes.match.index import Index, flatten, unflatten
from rockgen.passes.match.tensors import Tensor

Element = tuple[Tensor, Index]

RESHAPES = ("tosa.reshape", "tosa.identity", "tensor.expand_shape", "tensor.collapse_shape", "tensor.cast")
REDUCTIONS = tuple(f"tosa.reduce_{name}" for name in ("max", "min", "sum", "product", "all", "any"))
_SELECTIONS = ("tosa.slice", "tensor.extract_slice", "tosa.tile", "tosa.concat", "tosa.pad", *REDUCTIONS)
VIEWS = (*RESHAPES, *_SELECTIONS, "tosa.transpose", "tosa.reverse")
SIZE_OPS = ("rock.iota", "rock.size")
_WITH_EFFECTS = ("tosa.custom", "tosa.variable", "tosa.yield", "tosa.assert")


def source_of(tensor: Tensor, position: Index) -> Element | None:
    """The element that a view reads, or None if the tensor is no view."""
    if tensor.producer not in VIEWS or not (inputs := tensor.inputs(1)):
        return None
    source, attributes = inputs[0], tensor.op.attributes
    if _keeps_order(tensor, source):
        return source, position
    coordinates = unflatten(position, tensor.shape)
    match tensor.producer:
        case "tosa.transpose":
            order = list(attributes["perms"])
            coordinates = [coordinates[order.index(axis)] for axis in range(len(order))]
        case "tosa.reverse":
            axis = attributes["axis"].value
            coordinates[axis] = coordinates[axis] * -1 + (source.shape[axis] - 1)
        case "tosa.tile":
            sizes = zip(coordinates, source.shape, tensor.shape, strict=True)
            coordinates = [coordinate % size if size != tiled else coordinate for coordinate, size, tiled in sizes]
        case "tosa.slice" if (starts := tensor.starts) is not None:
            is_complete = len(starts) == len(tensor.steps) == len(coordinates)
            if not is_complete or any(highest(margin) < 0 for margin in tensor.margins(source)):
                return None
            sliced = zip(coordinates, tensor.steps, starts, strict=True)
            coordinates = [coordinate * step + start for coordinate, step, start in sliced]
        case "tensor.extract_slice" if len(tensor.op.operands) == 1:
            starts, steps = list(attributes["static_offsets"]), list(attributes["static_strides"])
            sliced = zip(unflatten(position, list(attributes["static_sizes"])), steps, starts, strict=True)
            coordinates = [coordinate * step + start for coordinate, step, start in sliced]
        case "tosa.pad" if (padding := tensor.shape_operand(1)) is not None:
            sides = zip(source.shape, padding[::2], padding[1::2], strict=True)
            if tuple(map(sum, sides)) != tensor.shape:
                return None
            coordinates = [coordinate - low for coordinate, low in zip(coordinates, padding[::2], strict=True)]
            ends = zip((coordinate.range for coordinate in coordinates), source.shape, strict=True)
            if any(highest(high) < 0 or surely_at_most(size, low) for (low, high), size in ends):
                filler = tensor.graph.tensor(tensor.op.operands[2])
                return (filler, Index()) if filler else None
            if not all(map(is_within, coordinates, source.shape)):
                return None
        case "tosa.concat":
            return _part_of_concat(tensor, coordinates)
        case _:
            return None
    return source, flatten(coordinates, source.shape)


def unreshaped_tensor(tensor: Tensor) -> Tensor:
    while tensor.producer in RESHAPES and (inputs := tensor.inputs(1)):
        tensor = inputs[0]
    return tensor


def position_in_user(user: Tensor, source: Tensor, position: Index) -> Index | None:
    """Where an element goes in a view that holds each element once, or None if the user is no such view."""
    if user.producer not in VIEWS or user.op.operands[0] != source.value:
        return None
    if _keeps_order(user, source):
        return position
    if user.producer != "tosa.transpose":
        return None
    coordinates = unflatten(position, source.shape)
    return flatten([coordinates[axis] for axis in user.op.attributes["perms"]], user.shape)


def broadcast_position(operand: Tensor, result: Tensor, position: Index) -> Index:
    """The element of an elementwise op's operand that its result reads."""
    if operand.size == result.size:
        return position
    return flatten(unflatten(position, result.shape), operand.shape) if operand.size != 1 else Index()


def along_axis(reduction: Tensor, source: Tensor, position: Index, coordinate: Index) -> Index:
    """The position in a reduction's operand of one of the elements that make up its result at `position`."""
    coordinates = unflatten(position, reduction.shape)
    coordinates[reduction.op.attributes["axis"].value] = coordinate
    return flatten(coordinates, source.shape)


def is_within(coordinate: Index, extent: Size) -> bool:
    return lowest(coordinate.range[0]) >= 0 and surely_at_most(coordinate.extent, extent)


def _keeps_order(view: Tensor, source: Tensor) -> bool:
    if view.producer == "tensor.extract_slice" and min(view.op.attributes["static_strides"], default=1) < 1:
        return False
    if view.producer == "tosa.pad":
        return view.shape == source.shape and not any(view.shape_operand(1) or [1])
    return view.producer in RESHAPES or (view.size == source.size and view.producer in _SELECTIONS)


def _part_of_concat(tensor: Tensor, coordinates: list[Index]) -> Element | None:
    """Copies of one tensor are a tile, and a slice that lies in one part reads that part."""
    axis, parts = tensor.op.attributes["axis"].value, tensor.inputs() or []
    if len(set(parts)) == 1:
        coordinates[axis] %= parts[0].shape[axis]
        return parts[0], flatten(coordinates, parts[0].shape)
    for part in parts:
        if is_within(coordinates[axis], part.shape[axis]):
            return part, flatten(coordinates, part.shape)
        coordinates[axis] -= part.shape[axis]
    return None


def is_pure(op: Any) -> bool:
    """Only TOSA's value ops, tensor views and constants count: any other op may have an effect."""
    name = op.name
    if name.startswith("tosa."):
        return not name.startswith(_WITH_EFFECTS) and not op.regions
    return name in VIEWS or name in ("arith.constant", "rock.view", "rock.place", *SIZE_OPS)


def dead_ops(block: ir.Block) -> list[Any]:
    """The ops whose results reach nothing with an effect, users first."""
    dead: dict[Any, None] = {}
    for view in reversed(list(block.operations)):
        op = view.operation
        if is_pure(op) and all(use.owner.operation in dead for result in op.results for use in result.uses):
            dead[op] = None
    return list(dead)
