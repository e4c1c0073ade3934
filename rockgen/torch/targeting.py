"""Which target host and meta tensors are compiled for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import torch

from rockgen import calls
from rockgen.driver.options import resolve
from rockgen.passes.targets import TARGETS

_arch: ContextVar[str | None] = ContextVar("arch", default=None)


@contextmanager
def target(arch: str) -> Iterator[None]:
    """Inside, calls on CPU and meta tensors compile their kernels for `arch` and cache them.

    CPU tensors run on that target's emulator, or on the default one if it has none. GPU tensors are not affected.
    """
    token = _arch.set(resolve(arch, None, None, None, None).arch)
    try:
        yield
    finally:
        _arch.reset(token)


def is_named() -> bool:
    return _arch.get() is not None


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward pass, which may run later or in another thread: it keeps this target, and this recording."""
    if not is_named() and not calls.is_recording():
        return function
    context = copy_context()
    return lambda *given: context.copy().run(function, *given)


def run(function: Callable[..., Any], *tensors: Any, arch: str | None = None, **options: Any) -> Any:
    """Calls rockgen.attention, or one of its kin, for `arch` or else the target in force."""
    if arch is not None:
        return function(*tensors, **options, arch=arch)
    if tensors[0].is_cuda:
        return function(*tensors, **options)
    arch = _arch.get()
    if arch is not None and TARGETS[arch].vendor != "amd" and not tensors[0].is_meta:
        twins: dict[int, Any] = {}
        function(
            *(_on_meta(tensor, twins) for tensor in tensors),
            **{name: _on_meta(value, twins) for name, value in options.items()},
            arch=arch,
        )
        arch = None
    return function(*tensors, **options, arch=arch)


def run_or_trace(function: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
    """`run`, for code that torch.compile may trace. There the function becomes its op, which finds the target."""
    return function(*tensors, **options) if torch.compiler.is_compiling() else run(function, *tensors, **options)


def _on_meta(value: Any, twins: dict[int, Any]) -> Any:
    """The same view of a tensor with no elements. Tensors that share memory still do."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    whole = torch.empty(storage.nbytes() // value.element_size(), dtype=value.dtype, device="meta")
    whole = twins.setdefault(hash((storage.data_ptr(), value.dtype)), whole)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())
