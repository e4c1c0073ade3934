"""Launches with torch's stream and allocator. Private calls, as Inductor makes them, save microseconds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import attrgetter
from typing import Any

from rockgen.core.dtypes import DTYPES
from rockgen.core.views import row_major_strides
from rockgen.runtime.device import DeviceError
from rockgen.runtime.loaded import LoadedPlan

ResultLayout = tuple[tuple[int, ...], tuple[int, ...], Any]  # The shape, the strides and torch's type.

_kind = attrgetter("dtype", "device", "requires_grad", "layout", "is_nested")


def torch_launch(loaded: LoadedPlan) -> Callable[..., list[Any]]:
    """The function takes LoadedPlan's numbers, the addresses, the results that it is to make, and those that it is not.

    It adds to both lists, and returns that of the results.
    """
    torch, device, index, queue = sys.modules["torch"], loaded.device, loaded.device.index, loaded.queue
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

    def launch(numbers: Sequence[Any], addresses: list[int], layouts: Sequence[ResultLayout], results: Any) -> Any:
        if current_device() != index:
            with cuda.device(index):
                return launch(numbers, addresses, layouts, results)
        for shape, strides, dtype in layouts:
            results.append(tensor := empty(shape, strides, dtype))
            addresses.append(tensor.data_ptr())
        stream = current_stream(index)
        workspace = allocate(numbers[0], stream) if numbers[0] else 0
        try:
            queue(numbers, addresses, workspace, stream)
        except DeviceError:
            # torch gives a new thread its context only when it needs one itself.
            if (previous := device.enter()) is None:
                raise
            try:
                queue(numbers, addresses, workspace, stream)
            finally:
                device.leave(previous)
        finally:
            if workspace:  # torch hands it out again on this stream only, so after these kernels.
                release(workspace)
        return results

    return launch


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
