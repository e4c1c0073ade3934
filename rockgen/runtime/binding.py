"""Checks a call's arrays against a plan, and works out every number that depends on them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES
from rockgen.core.extents import Extent, Plain, evaluate, round_up, smallest
from rockgen.core.views import row_major_strides
from rockgen.errors import RockgenError
from rockgen.runtime.plan import Buffer, Launch, Plan, Scalar

_WORKSPACE_ALIGNMENT = 256


class LaunchNumbers(NamedTuple):
    grid: tuple[int, ...]
    scalars: tuple[Any, ...]
    tensor_maps: tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...]
    """The offset, sizes and strides of each."""


class Binding(NamedTuple):
    """The first three have an entry per buffer, and `launches` one per step: None for one that is no launch."""

    shapes: list[tuple[int, ...]]
    strides: list[tuple[int, ...]]
    nbytes: list[int]
    """From the first element to the last."""
    launches: list[LaunchNumbers | None]
    workspace_offsets: list[int]
    """The place of each workspace buffer in one allocation."""
    workspace_bytes: int
    scalars: Mapping[str, Any]

    def launched(self, plan: Plan) -> list[tuple[Launch, LaunchNumbers]]:
        """The launches whose grid is not empty."""
        pairs = zip(plan.steps, self.launches, strict=True)
        return [(step, item) for step, item in pairs if isinstance(step, Launch) and item and 0 not in item.grid]


def check_counts(plan: Plan, inputs: Sequence[Any], out: Any) -> list[Any] | None:
    """Returns `out` as a list."""
    if len(inputs) != len(plan.arguments):
        names = ", ".join(plan.buffers[index].name for index in plan.arguments)
        raise RockgenError(f"{plan.name} takes {len(plan.arguments)} inputs ({names}), got {len(inputs)}")
    if out is None:
        for buffer in (plan.buffers[index] for index in plan.results if plan.buffers[index].is_updated):
            raise RockgenError(f"{plan.name} updates {buffer.name} in place, so it must be given in out")
        return None
    outputs = list(out) if isinstance(out, tuple | list) else [out]
    if len(outputs) != len(plan.results):
        raise RockgenError(f"out must hold one array per result ({len(plan.results)}), got {len(outputs)}")
    return outputs


def bind(plan: Plan, arrays: Sequence[Array], keywords: Mapping[str, Any]) -> Binding:
    """`arrays` describes the inputs, and then the outputs if the caller gave them."""
    scalars = {scalar.name: _checked_scalar(scalar, value) for scalar, value in given_scalars(plan, arrays, keywords)}
    binding = measure(plan, scalars)
    for number, low, high, complaint in limits(plan, binding):
        if not low <= number <= high:
            raise RockgenError(complaint.replace("{}", str(number)))
    for index, array in zip(plan.parameters, arrays, strict=False):
        _check_array(plan.buffers[index], array, binding.shapes[index], binding.strides[index])
    return binding


def missing_results(plan: Plan, binding: Binding, given: int) -> list[tuple[tuple[int, ...], str]]:
    """The shape and the type of each parameter after the first `given`."""
    return [(binding.shapes[index], plan.buffers[index].dtype) for index in plan.parameters[given:]]


def measure(plan: Plan, given: Mapping[str, Extent]) -> Binding:
    """From the plan's scalars. Where those are symbols, the numbers are expressions in them."""

    def values(extents: Sequence[Plain]) -> tuple[int, ...]:
        return tuple([extent if type(extent) is int else evaluate(extent, scalars) for extent in extents])

    def numbers_of(launch: Launch) -> LaunchNumbers:
        maps = ((values([map_.offset])[0], values(map_.sizes), values(map_.strides)) for map_ in launch.tensor_maps)
        return LaunchNumbers(values(launch.kernel.grid), values([value for _, value in launch.scalars]), tuple(maps))

    try:
        derived = {scalar.name: evaluate(scalar.value, given) for scalar in plan.scalars if scalar.value is not None}
        scalars = {**given, **derived}
        shapes = [values(buffer.shape) for buffer in plan.buffers]
        strides = [
            row_major_strides(shape) if buffer.strides is None else values(buffer.strides)
            for buffer, shape in zip(plan.buffers, shapes, strict=True)
        ]
        launches = [numbers_of(step) if isinstance(step, Launch) else None for step in plan.steps]
    except ZeroDivisionError:
        raise RockgenError(f"{plan.name} cannot run with {given}: a size divides by zero") from None
    nbytes = []
    for buffer, shape, steps in zip(plan.buffers, shapes, strides, strict=True):
        last = sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))
        span = prod(shape) if buffer.strides is None else (last + 1) * smallest(1, *shape)
        nbytes.append(span * DTYPES[buffer.dtype].size)
    starts, total, workspaces = {}, 0, plan.workspaces
    for index in (index for index in workspaces if plan.buffers[index].lies_in is None):
        starts[index] = total
        total += round_up(nbytes[index], _WORKSPACE_ALIGNMENT)
    offsets = [starts[index if (place := plan.buffers[index].lies_in) is None else place] for index in workspaces]
    return Binding(shapes, strides, nbytes, launches, offsets, total, scalars)


def limits(plan: Plan, binding: Binding) -> Iterator[tuple[Extent, int, int, str]]:
    """Each number that has a range, its ends, and the complaint about a value outside them."""
    yield from ((evaluate(item[0], binding.scalars), *item[1:]) for item in plan.requirements)
    for buffer, shape, strides in zip(plan.buffers, binding.shapes, binding.strides, strict=True):
        complaint = f"{buffer.name} would have a negative extent or stride, or one past 64 bits: {{}}"
        yield from ((number, 0, _integers("i64")[1], complaint) for number in shape + strides)
    for step, launch in binding.launched(plan):
        # HIP counts a grid in threads, in 32 bits.
        name, most = step.kernel.name, 2**31 - 1 if plan.vendor == "nvidia" else (2**32 - 1) // step.kernel.block[0]
        advice = "split the batch over several calls"
        yield launch.grid[0], 0, most, f"{name} needs {{}} workgroups, past the limit of {most}; {advice}"
        for number, (dtype, _) in zip(launch.scalars, step.scalars, strict=True):
            if dtype != "f32":
                yield number, *_integers(dtype), f"a parameter of {name} must fit in an {dtype}, got {{}}"


def _integers(dtype: str) -> tuple[int, int]:
    """The least and the greatest."""
    half = 1 << DTYPES[dtype].bits - 1
    return -half, half - 1


def range_of(scalar: Scalar) -> tuple[int, int, int]:
    """Of an integer: its least and greatest value, and a number that divides it."""
    least, greatest = _integers(scalar.dtype)
    low, high, factor = scalar.limits or (least, greatest, 1)
    return max(low, least), min(high, greatest), factor


def given_scalars(plan: Plan, arrays: Sequence[Array], keywords: Mapping[str, Any]) -> list[tuple[Scalar, Any]]:
    """Each scalar that a call must give, and its unchecked value. The arrays' sizes and strides may be symbols."""
    given = [(plan.buffers[index], array) for index, array in zip(plan.parameters, arrays, strict=False)]
    wanted = {scalar.name: scalar for scalar in plan.scalars if scalar.value is None}
    for name in keywords.keys() - wanted.keys():
        raise RockgenError(f"{plan.name} has no parameter '{name}'")
    scalars, unused = dict(keywords), {}

    def read_strides(buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> None:
        for name, size, stride in zip(buffer.strides or (), shape, strides, strict=False):
            if isinstance(name, str) and name not in scalars:
                limits = wanted[name].limits if name in wanted else None
                if limits and (size == 1 or 0 in shape):  # No index uses this stride, so an array may have any.
                    unused[name] = round_up(max(limits[0], 0), limits[2])
                else:
                    scalars[name] = stride

    for buffer, array in given if wanted else ():
        if len(array.shape) == len(buffer.shape):
            for extent, value in zip(buffer.shape, array.shape, strict=True):
                if isinstance(extent, str):
                    scalars.setdefault(extent, value)
            read_strides(buffer, array.shape, array.strides)
        elif not all(isinstance(extent, int) for extent in buffer.shape):
            raise RockgenError(f"{buffer.name} must have {len(buffer.shape)} axes, got shape {list(array.shape)}")
    # A result that the caller did not give is row-major.
    for index in plan.results:
        buffer = plan.buffers[index]
        if buffer.strides is not None and not any(buffer is seen for seen, _ in given):
            _require_scalars(plan, [name for name in buffer.shape if isinstance(name, str)], scalars)
            shape = [evaluate(size, scalars) for size in buffer.shape]
            read_strides(buffer, shape, row_major_strides(shape))
    scalars = unused | scalars
    _require_scalars(plan, list(wanted), scalars)
    return [(scalar, scalars[name]) for name, scalar in wanted.items()]


def _require_scalars(plan: Plan, names: list[str], scalars: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in scalars]:
        raise RockgenError(f"{plan.name} needs a value for {', '.join(missing)}")


def _checked_scalar(scalar: Scalar, value: Any) -> Any:
    name, dtype = scalar.name, scalar.dtype
    if dtype == "f32" and isinstance(value, numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise RockgenError(f"{name} must fit in an f32") from None
    if not isinstance(value, int) and isinstance(value, numbers.Integral):
        value = int(value)
    low, high = _integers(dtype)
    if not isinstance(value, int) or not low <= value <= high:
        raise RockgenError(f"{name} must fit in an {dtype}, got {value!r}")
    low, high, factor = range_of(scalar)
    if not low <= value <= high:
        raise RockgenError(f"{name} must be from {low} to {high}, got {value}")
    if value % factor:
        raise RockgenError(f"{name} must be a multiple of {factor}, but is {value % factor} past one")
    return value


def _check_array(buffer: Buffer, array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if array.dtype != buffer.dtype:
        raise RockgenError(f"{buffer.name} must have type {buffer.dtype}, got {array.dtype}")
    if array.shape != shape and (buffer.strides is not None or not _is_plain_reshape(array.shape, shape)):
        raise RockgenError(f"{buffer.name} must have shape {list(shape)}, got {list(array.shape)}")
    wanted = row_major_strides(array.shape) if buffer.strides is None else strides
    axes = zip(array.shape, array.strides, wanted, strict=True)
    if 0 not in shape and any(extent > 1 and stride != right for extent, stride, right in axes):
        layout = "be contiguous" if buffer.strides is None else f"have strides {list(wanted)}"
        raise RockgenError(f"{buffer.name} must {layout}, got strides {list(array.strides)}")


def _is_plain_reshape(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Either is flat, or `given` only splits the first axis, as [B,H,S,D] does that of [B*H,S,D]."""
    if prod(given) != prod(wanted):
        return False
    return len(given) <= 1 or len(wanted) <= 1 or (len(given) > len(wanted) and given[1 - len(wanted) :] == wanted[1:])


def check_addresses(plan: Plan, binding: Binding, addresses: Sequence[int]) -> None:
    """`addresses` is as `arrays` was."""
    indices = plan.parameters
    buffers = [plan.buffers[index] for index in indices]

    def array_at(place: int) -> Array:
        index = indices[place]
        return Array("", binding.shapes[index], binding.strides[index], buffers[place].dtype, addresses[place])

    for buffer, address in zip(buffers, addresses, strict=False):
        if address % buffer.alignment:
            raise RockgenError(f"{buffer.name} must start at a multiple of {buffer.alignment} bytes, got {address:#x}")
    if pair := overlap_in(plan, addresses, [binding.nbytes[index] for index in indices], array_at):
        raise RockgenError(f"out for {buffers[pair[0]].name} overlaps {buffers[pair[1]].name}")


def must_lie_apart(plan: Plan, given: int) -> list[tuple[int, int]]:
    """Among the first `given` parameters: the place of a result that is written whole, and that of an earlier one."""
    results = [at for at in range(len(plan.arguments), given) if not plan.buffers[plan.parameters[at]].is_updated]
    return [(at, other) for at in results for other in range(at)]


def overlap_in(
    plan: Plan, addresses: Sequence[int], spans: Sequence[int], array_at: Callable[[int], Array]
) -> tuple[int, int] | None:
    """Two parameters that share memory. A result may update its argument in place, or lie between another's lines."""
    for at, other in must_lie_apart(plan, len(addresses)):
        distance = addresses[at] - addresses[other]
        is_in_place = distance == 0 and plan.in_place.get(plan.parameters[at]) == plan.parameters[other]
        meets = -spans[at] < distance < spans[other] and not is_in_place
        if meets and (other < len(plan.arguments) or not array_at(at).interleaves_with(array_at(other))):
            return at, other
    return None
