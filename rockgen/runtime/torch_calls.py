"""Launches with torch's stream and allocator. Private calls, as Inductor makes them, save microseconds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter
from typing import Any

from rockgen.core.dtypes import DTYPES
from rockgen.core.views import row_major_strides
from rockgen.runtime.device import DeviceError
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.script import Script, indented, listed

ResultLayout = tuple[tuple[int, ...], tuple[int, ...], Any]  # The shape, the strides and torch's type.

_kind = attrgetter("dtype", "device", "requires_grad", "layout", "is_nested")


def write_launch(script: Script, loaded: LoadedPlan, addresses: Sequence[str], filled: Sequence[str]) -> None:
    """Ends a script that has LoadedPlan's `numbers`, and the `layouts` of the results that lack `addresses`.

    It returns the results: those that are `filled`, and then those that it has made.
    """
    torch, constant, index = sys.modules["torch"], script.constant, loaded.device.index
    cuda = torch.cuda
    current_device = _private("_cuda_getDevice") or cuda.current_device
    current_stream = _private("_cuda_getCurrentRawStream") or (lambda index: cuda.current_stream(index).cuda_stream)
    empty = _private("_dynamo.guards._empty_strided_cuda") or (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    )
    allocate = _private("_cuda_cudaCachingAllocator_raw_alloc") or (
        lambda size, stream: cuda.caching_allocator_alloc(size, None, stream)
    )
    release = _private("_cuda_cudaCachingAllocator_raw_delete") or cuda.caching_allocator_delete
    script.add(
        f"if {constant(current_device)}() != {index:d}:",
        f"    with {constant(cuda.device)}({index:d}): return {script.call}",
    )
    places = range(len(loaded.plan.parameters) - len(addresses))
    made = [script.variable(f"{constant(empty)}(*layouts[{place}])") for place in places]
    given = [*addresses, *(script.variable(f"{tensor}.data_ptr()") for tensor in made)]
    script.add(
        f"stream = {constant(current_stream)}({index:d})",
        f"workspace = numbers[0] and {constant(allocate)}(numbers[0], stream)",
        "try:",
        *indented(loaded.queueing(script, given)),
        f"except {constant(DeviceError)} as error:",
        f"    {constant(partial(_queue_again, loaded))}(error, numbers, {listed(given)}, workspace, stream)",
        "finally:",
        # torch hands it out again on this stream only, so after these kernels.
        f"    if workspace: {constant(release)}(workspace)",
        f"return [{', '.join([*filled, *made])}]",
    )


def launch_function(loaded: LoadedPlan, given: int) -> Callable[..., list[Any]]:
    """It takes the `numbers`, the `layouts` and so many addresses, and returns the results that it has made."""
    addresses = [f"a{place}" for place in range(given)]
    script = Script("numbers", "layouts", *addresses)
    write_launch(script, loaded, addresses, [])
    return script.function()


def _queue_again(loaded: LoadedPlan, error: DeviceError, *arguments: Any) -> None:
    """torch gives a new thread its context only when it needs one itself."""
    if (previous := loaded.device.enter()) is None:
        raise error
    try:
        loaded.queue(*arguments)
    finally:
        loaded.device.leave(previous)


def result_layouts(results: Iterable[tuple[Sequence[Any], str]]) -> list[ResultLayout]:
    """Takes the shape and the type of each."""
    torch = sys.modules["torch"]
    return [
        (tuple(shape), row_major_strides(shape), getattr(torch, DTYPES[dtype].array_name)) for shape, dtype in results
    ]


def tensor_check(tensors: Sequence[Any], layouts: Sequence[Sequence[list[int | None]]]) -> Callable[..., bool]:
    """One call that tells whether other tensors have these types, devices, needs for a gradient, and layouts.

    A layout is a shape and strides, where None admits any value.
    """
    shapes, strides = map(list, zip(*layouts, strict=True))
    # Not every torch has this call.
    with suppress(TypeError):
        guards = _private("_dynamo.guards.TensorGuards")
        check = guards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
        if check(*tensors):
            return check
    types, kinds = list(map(type, tensors)), list(map(_kind, tensors))

    def fits(tensor: Any, shape: list[int | None], steps: list[int | None]) -> bool:
        pairs = zip(shape + steps, (*tensor.shape, *tensor.stride()), strict=True)
        return len(tensor.shape) == len(shape) and all(wanted in (None, found) for wanted, found in pairs)

    def check_slowly(*others: Any) -> bool:
        is_alike = list(map(type, others)) == types and list(map(_kind, others)) == kinds
        return is_alike and all(map(fits, others, shapes, strides))

    return check_slowly


def _private(path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules["torch"]._C)
