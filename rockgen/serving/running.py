"""Runs a request where its arrays are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from rockgen.driver.options import Options, resolve, sized_for
from rockgen.errors import RockgenError
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS
from rockgen.program import Program
from rockgen.program.dtypes import DTYPES
from rockgen.runtime import host_arrays
from rockgen.runtime.binding import ArrayInfo, bind, check_addresses
from rockgen.runtime.device import get_device
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.torch_calls import stream_getter
from rockgen.serving import launch_cache
from rockgen.serving.arrays import HOST, Array
from rockgen.serving.programs import compile_call, compile_request, kept_program, tuned_options
from rockgen.serving.replay import Recording, Replay
from rockgen.serving.request import Request

__all__ = ["compile_ahead", "compile_call", "host_results", "host_views", "run"]

Describe = Callable[[Any], Request]


def run(describe: Describe, arguments: Any, arch: str | None, perf_config: str | None) -> list[Any]:
    """`arguments` is a named tuple that starts with its required arrays."""
    context = describe, arch, perf_config
    if (results := launch_cache.replay(arguments, context)) is not None:
        return results
    # Without an arch, the arrays decide the target.
    options = resolve(DEFAULT_TARGET.name if arch is None else arch, None, perf_config, None, None)
    request = describe(arguments)
    if request.device == HOST:
        return _run_on_host(request, arguments, options)
    if request.device == "meta" and not request.is_empty:
        compile_ahead(request, arch, perf_config)
    if request.device == "meta" or request.is_empty:
        return [_tensor_for(result, request.device) for result in request.results]
    device = get_device("amd" if sys.modules["torch"].version.hip else "nvidia", arguments[0].device.index)
    if arch is None:
        options = resolve(device.arch, None, perf_config, None, None)
    if device.arch in TARGETS:
        options = sized_for(device, options)
    loaded = _program(request, options)._dispatcher.load(device.vendor, device.index)
    results = _launch(request, arguments[0].device, loaded)
    if all(view.device is not None for view in request.views):
        launch_cache.learn(arguments, context, loaded, partial(_record, arguments, context, request, options, loaded))
    return results


def compile_ahead(request: Request, arch: str | None, perf_config: str | None) -> Program:
    return compile_request(request, resolve(arch, None, perf_config, None, None))


def _program(request: Request, options: Options) -> Program:
    return kept_program(request.call, tuned_options(request, options))


def _tensor_for(result: Array, device: Any) -> Any:
    if result.source is not None:
        return result.source
    torch = sys.modules["torch"]
    return torch.empty(result.shape, dtype=getattr(torch, DTYPES[result.dtype].array_name), device=device)


def _launch(request: Request, place: Any, loaded: LoadedPlan) -> list[Any]:
    torch, plan = sys.modules["torch"], loaded.plan
    infos = [ArrayInfo(view.shape, view.strides, view.dtype) for view in request.views + request.result_views]
    binding = bind(plan, infos, request.scalars)
    lists = [view.name for view in request.views if view.device is None]
    if lists and torch.cuda.is_current_stream_capturing():
        raise RockgenError(f"{lists[0]} is a list, which a captured graph cannot copy: pass a tensor on the GPU")
    inputs = [torch.from_numpy(view.source).to(place) if view.device is None else view.source for view in request.views]
    results = [_tensor_for(result, place) for result in request.results]
    addresses = [tensor.data_ptr() for tensor in inputs + results]
    check_addresses(plan, binding, addresses[: len(inputs) + (request.results[0].source is not None)])
    # The workspace goes back on return. torch hands it out again on this stream only, so after these kernels.
    workspace = torch.empty(binding.workspace_bytes, dtype=torch.uint8, device=place)
    loaded.run(binding, addresses, workspace.data_ptr(), stream_getter()(place.index))
    return results


def _record(
    arguments: Any, context: Any, request: Request, options: Options, loaded: LoadedPlan, varying: Collection[str]
) -> Replay:
    recording, (describe, *_) = Recording(arguments, context, varying), context
    traced = describe(recording.arguments)
    tuned_options(traced, options)
    # The comparison also pins every number that the kernels were compiled for.
    return recording.finish(traced, loaded) if traced.call == request.call else lambda *_: None


def _run_on_host(request: Request, arguments: Any, options: Options) -> list[Any]:
    results = host_results(request)
    if not request.is_empty:
        inputs, outputs = host_views(request, results)
        _program(request, options)(*inputs, out=outputs, **request.scalars)
    if host_arrays.is_torch(arguments[0]):
        results = [host_arrays.to_torch(result) for result in results]
    return results if request.results[0].source is None else [arguments.out, *results[1:]]


def host_results(request: Request) -> list[np.ndarray]:
    return [
        host_arrays.aligned_empty(result.shape, result.dtype) if result.source is None else result.source
        for result in request.results
    ]


def host_views(request: Request, results: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The inputs and the `out` of the request's program."""

    def viewed(array: np.ndarray, view: Array) -> np.ndarray:
        strides = [stride * array.itemsize for stride in view.strides]
        # NumPy's array interface cannot spell bf16 or fp8.
        bits = array.view(f"int{8 * array.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, view.shape, strides).view(array.dtype)

    return [viewed(view.source, view) for view in request.views], list(map(viewed, results, request.result_views))
