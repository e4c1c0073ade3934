"""Compiles a call's spec, and runs the program where the call's arrays are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from rockgen import driver, guards
from rockgen.core.arrays import HOST, Array
from rockgen.core.dtypes import DTYPES
from rockgen.core.spec import Spec
from rockgen.core.views import Layout
from rockgen.driver import lookup
from rockgen.driver.options import Options, resolve, sized_for
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS
from rockgen.program import Program
from rockgen.runtime import host_arrays
from rockgen.runtime.device import Device, get_device
from rockgen.runtime.launcher import Launcher, OnTorch
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.replays import Arguments, Replays

_CACHED_PROGRAMS = 1024
P = ParamSpec("P")


class Request(NamedTuple):
    """A program that a call has asked for."""

    spec: Spec
    options: Options
    gpu: tuple[str, int] | None  # The vendor and the index of the one that is to run it.


_recording: ContextVar[tuple[str | None, dict[Request, None]] | None] = ContextVar("recording", default=None)


@contextmanager
def recording(arch: str | None) -> Iterator[dict[Request, None]]:
    """Inside, a call only adds its request, and its results hold anything. `arch` is for those that name none."""
    requests: dict[Request, None] = {}
    token = _recording.set((arch, requests))
    try:
        yield requests
    finally:
        _recording.reset(token)


def is_recording() -> bool:
    return _recording.get() is not None


def launching(describe: Callable[P, Call]) -> Callable[P, Any]:
    """Makes a function that describes a call run it. A call like an earlier one only passes that one's guards."""
    replays, recorded = Replays(), _recording.get
    name, parameters = describe.__name__.lstrip("_"), list(signature(describe).parameters)
    is_append = name == "append_kv"
    fills_none = frozenset(("dq", "dk", "dv") if name.endswith("backward") else ("out",)).isdisjoint
    # Every call asks this, so it is torch's own function where torch came first.
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling if sys.modules.get("torch") else _is_compiling

    def in_full(arrays: Any, keywords: Any) -> Any:
        call, named = describe(*arrays, **keywords), dict(zip(parameters, arrays, strict=False)) | keywords
        results, loaded = run(call, named[parameters[0]], keywords)
        if loaded is not None:
            arguments = Arguments(named, len(arrays))
            replays.learn(arguments, loaded, partial(guards.replay_of, arguments, call, loaded, _tuned_sizes(call)))
        return results

    @wraps(describe)
    def function(*arrays: P.args, **keywords: P.kwargs) -> Any:
        if is_compiling():
            return as_op(name, arrays, keywords)
        if recorded() or not (results := replays.last(arrays, keywords) or replays.search(arrays, keywords)):
            values = (*arrays, *keywords.values())
            if is_traced(values) or (name == "attention" and _draws_seed(values, keywords)):
                return as_op(name, arrays, keywords)
            results = (_hidden(in_full) if "torch._dynamo" in sys.modules else in_full)(arrays, keywords)
        if is_append:
            _mark_written(arrays[:1] if arrays[1] is None else arrays[:2])
        elif not fills_none(keywords):
            _mark_written(results)
        return results[0] if len(results) == 1 else tuple(results)

    function.families = replays  # type: ignore[attr-defined]
    return function


def _mark_written(arrays: Sequence[Any]) -> None:
    """A backward pass that has saved one of them then fails, where it would give a wrong gradient."""
    if (torch := sys.modules.get("torch")) is not None:
        torch._C._increment_version([array for array in arrays if isinstance(array, torch.Tensor)])


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_traced(values: Sequence[Any]) -> bool:
    """Whether PyTorch must see the call: for autograd, for DTensors, or for its tracers and transforms."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if torch.compiler.is_dynamo_compiling() or any(type(value).__name__ == "DTensor" for value in values):
        return True
    if torch.is_grad_enabled() and _requires_gradient(values):
        # Below autograd the op would only make this call again.
        return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return False
    is_wrapped, is_fake = torch._C._functorch.is_functorch_wrapped_tensor, torch._subclasses.fake_tensor.is_fake
    leaves = torch.utils._pytree.tree_leaves(values)
    return any(isinstance(value, torch.Tensor) and (is_wrapped(value) or is_fake(value)) for value in leaves)


def _requires_gradient(values: Sequence[Any]) -> bool:
    return any(
        _requires_gradient(value) if isinstance(value, list | tuple) else getattr(value, "requires_grad", False)
        for value in values
    )


def _draws_seed(values: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """The op takes one from torch's generator."""
    rate = keywords.get("dropout_p")
    has_none = isinstance(rate, Real) and rate != 0 and keywords.get("dropout_seed") is None
    return has_none and host_arrays.is_torch(keywords.get("q", values[0]))


def as_op(name: str, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    from rockgen.torch.custom_ops import traced

    return traced(name, arrays, keywords)


@lru_cache
def _hidden(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where torch.compile gives up on a frame, it still traces what that calls, which here is the whole compiler."""
    return sys.modules["torch"].compiler.disable(function)


def run(call: Call, first: Any, keywords: Mapping[str, Any]) -> tuple[list[Any], LoadedPlan | None]:
    """`first` is the first array as it was given. Returns the results, and what a replay could launch again."""
    default_arch, requests = _recording.get() or (None, None)
    options, device = _options_for(call, first, keywords, default_arch)
    if requests is not None and call.spec is not None:
        gpu = None if device is None else (device.vendor, device.index)
        requests[Request(call.spec, _tuned_options(call, options), gpu)] = None
    is_idle = requests is not None or call.spec is None
    if call.device == HOST:
        results = host_results(call)
        if not is_idle:
            inputs, outputs = host_views(call, results)
            _program(call, options)(*inputs, out=outputs, **call.scalars)
        if host_arrays.is_torch(first):
            results = [host_arrays.to_torch(result) for result in results]
        pairs = zip(results, call.results, strict=True)
        return [made if result.source is None else keywords.get(result.name) for made, result in pairs], None
    if device is None and not is_idle:
        _compile(call.spec, _tuned_options(call, options))
    if device is None or is_idle:
        return _tensors_for(call, call.device), None
    launcher = _program(call, options).launcher
    loaded = launcher.load(device.vendor, device.index)
    results = _launch(call, first.device, launcher, loaded)
    return results, loaded if guards.can_replay(call) else None


def _options_for(
    call: Call, first: Any, keywords: Mapping[str, Any], default_arch: str | None
) -> tuple[Options, Device | None]:
    """Also the GPU, if one is to run the call. Without an arch, the arrays decide the target."""
    arch, perf_config = keywords.get("arch"), keywords.get("perf_config")
    if call.device == "meta":
        return resolve(default_arch if arch is None else arch, None, perf_config), None
    options = resolve(default_arch or DEFAULT_TARGET.name if arch is None else arch, None, perf_config)
    if call.device == HOST or call.spec is None:
        return options, None
    device = get_device("amd" if sys.modules["torch"].version.hip else "nvidia", first.device.index)
    if arch is None:
        options = resolve(device.arch, None, perf_config)
    return sized_for(device, options) if device.arch in TARGETS else options, device


def compile_call(call: Call, arch: str | None, perf_config: str | None = None) -> Program:
    return _compile(call.spec, _tuned_options(call, resolve(arch, None, perf_config, None, None)))


def _program(call: Call, options: Options) -> Program:
    return kept_program(call.spec, _tuned_options(call, options))


def _compile(spec: Spec, options: Options) -> Program:
    if not options.tuned:
        return Program(driver.cached_plan(driver.read_source(spec), options))
    return Program(lookup.tuned_plan(driver.read_source(spec), options, driver.cached_plan))


kept_program = lru_cache(_CACHED_PROGRAMS)(_compile)


def _tuned_sizes(call: Call) -> frozenset[tuple[int, ...]]:
    """A fixed split promises the same bits in any batch, so no row of a database applies to it."""
    return lookup.tuned_sizes() if call.spec.operation == "attention" and not call.spec.merged_splits else frozenset()


def _tuned_options(call: Call, options: Options) -> Options:
    if not _tuned_sizes(call):
        return options
    return lookup.tuned_options(driver.Source(call.spec, scalars=call.scalars), options)


def _tensors_for(call: Call, device: Any) -> list[Any]:
    tensors = [_tensor_for(result, device) for result in call.results]
    return [
        own.zero_() if result.name in call.zeros else own for own, result in zip(tensors, call.results, strict=True)
    ]


def _tensor_for(result: Array, device: Any) -> Any:
    if result.source is not None:
        return result.source
    torch = sys.modules["torch"]
    return torch.empty(result.shape, dtype=getattr(torch, DTYPES[result.dtype].array_name), device=device)


def _launch(call: Call, place: Any, launcher: Launcher, loaded: LoadedPlan) -> list[Any]:
    torch = sys.modules["torch"]
    lists = [array for array in call.inputs if array.is_list]
    if lists and torch.cuda.is_current_stream_capturing():
        kind = "a list" if lists[0].source.ndim else "a number"
        raise RockgenError(f"{lists[0].name} is {kind}, which a captured graph cannot copy: pass a tensor on the GPU")
    inputs = [torch.from_numpy(array.source).to(place) if array.is_list else array.source for array in call.inputs]
    results = _tensors_for(call, place)
    pairs = zip(call.inputs + call.outputs, inputs + call.written(results), strict=True)
    launcher.run(OnTorch(loaded), [array._replace(address=tensor.data_ptr()) for array, tensor in pairs], call.scalars)
    return results


def host_results(call: Call) -> list[np.ndarray]:
    arrays = [
        host_arrays.aligned_empty(result.shape, result.dtype) if result.source is None else result.source
        for result in call.results
    ]
    for array, result in zip(arrays, call.results, strict=True):
        if result.name in call.zeros:
            array[...] = 0
    return arrays


def host_views(call: Call, results: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The inputs and the `out` of the call's program."""

    def viewed(array: np.ndarray, view: Array) -> np.ndarray:
        return Layout.strided(view.shape, view.strides).read(array)

    return [viewed(view.source, view) for view in call.inputs], list(map(viewed, call.written(results), call.outputs))
