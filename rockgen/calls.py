"""Compiles a call's spec, and runs the program where the call's arrays are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rockgen import driver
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
from rockgen.runtime.arrays import read_array
from rockgen.runtime.binding import ArrayInfo, bind, check_addresses
from rockgen.runtime.device import get_device
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.torch_calls import stream_getter

_CACHED_PROGRAMS = 1024


def run(describe: Callable[..., Call], keywords: Mapping[str, Any]) -> list[Any]:
    """`keywords` starts with the required arrays."""
    arch, perf_config, first = keywords["arch"], keywords.get("perf_config"), next(iter(keywords.values()))
    # Without an arch, the arrays decide the target.
    options = resolve(DEFAULT_TARGET.name if arch is None else arch, None, perf_config, None, None)
    call = describe(keywords, read_array)
    if call.device == HOST:
        results = host_results(call)
        if call.spec is not None:
            inputs, outputs = host_views(call, results)
            _program(call, options)(*inputs, out=outputs, **call.scalars)
        if host_arrays.is_torch(first):
            results = [host_arrays.to_torch(result) for result in results]
        return results if call.results[0].source is None else [keywords["out"], *results[1:]]
    if call.device == "meta" and call.spec is not None:
        compile_call(call, arch, perf_config)
    if call.device == "meta" or call.spec is None:
        return [_tensor_for(result, call.device) for result in call.results]
    device = get_device("amd" if sys.modules["torch"].version.hip else "nvidia", first.device.index)
    if arch is None:
        options = resolve(device.arch, None, perf_config, None, None)
    if device.arch in TARGETS:
        options = sized_for(device, options)
    return _launch(call, first.device, _program(call, options)._dispatcher.load(device.vendor, device.index))


def compile_call(call: Call, arch: str | None, perf_config: str | None = None) -> Program:
    return _compile(call.spec, _tuned_options(call, resolve(arch, None, perf_config, None, None)))


def _program(call: Call, options: Options) -> Program:
    return kept_program(call.spec, _tuned_options(call, options))


def _compile(spec: Spec, options: Options) -> Program:
    if not options.tuned:
        return Program(driver.cached_plan(driver.read_source(spec), options))
    return Program(lookup.tuned_plan(driver.read_source(spec), options, driver.cached_plan))


kept_program = lru_cache(_CACHED_PROGRAMS)(_compile)


def _tuned_options(call: Call, options: Options) -> Options:
    """A fixed split promises the same bits in any batch, so no row of a database applies to it."""
    if not lookup.tuned_sizes() or call.spec.operation != "attention" or call.spec.merged_splits:
        return options
    return lookup.tuned_options(driver.Source(call.spec, scalars=call.scalars), options)


def _tensor_for(result: Array, device: Any) -> Any:
    if result.source is not None:
        return result.source
    torch = sys.modules["torch"]
    return torch.empty(result.shape, dtype=getattr(torch, DTYPES[result.dtype].array_name), device=device)


def _launch(call: Call, place: Any, loaded: LoadedPlan) -> list[Any]:
    torch, plan = sys.modules["torch"], loaded.plan
    infos = [ArrayInfo(view.shape, view.strides, view.dtype) for view in call.inputs + call.outputs]
    binding = bind(plan, infos, call.scalars)
    lists = [view.name for view in call.inputs if view.is_list]
    if lists and torch.cuda.is_current_stream_capturing():
        raise RockgenError(f"{lists[0]} is a list, which a captured graph cannot copy: pass a tensor on the GPU")
    inputs = [torch.from_numpy(view.source).to(place) if view.is_list else view.source for view in call.inputs]
    results = [_tensor_for(result, place) for result in call.results]
    addresses = [tensor.data_ptr() for tensor in inputs + results]
    check_addresses(plan, binding, addresses[: len(inputs) + (call.results[0].source is not None)])
    # The workspace goes back on return. torch hands it out again on this stream only, so after these kernels.
    workspace = torch.empty(binding.workspace_bytes, dtype=torch.uint8, device=place)
    loaded.run(binding, addresses, workspace.data_ptr(), stream_getter()(place.index))
    return results


def host_results(call: Call) -> list[np.ndarray]:
    return [
        host_arrays.aligned_empty(result.shape, result.dtype) if result.source is None else result.source
        for result in call.results
    ]


def host_views(call: Call, results: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The inputs and the `out` of the call's program."""

    def viewed(array: np.ndarray, view: Array) -> np.ndarray:
        return Layout.strided(view.shape, view.strides).read(array)

    return [viewed(view.source, view) for view in call.inputs], list(map(viewed, results, call.outputs))
