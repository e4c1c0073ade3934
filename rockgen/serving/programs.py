"""The program for a request: compiled or cached, with the tiles that a tuning database has for its shape."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

from rockgen import driver
from rockgen.driver.options import Options
from rockgen.passes.planning.key import TuningKey, Variant
from rockgen.program import Program
from rockgen.serving.call import Call
from rockgen.serving.operands import DEPTH, HEAD, POSITION
from rockgen.serving.request import Request
from rockgen.serving.tracing import is_among
from rockgen.tuning import lookup
from rockgen.tuning.keys import Chip

_CACHED_PROGRAMS = 1024
_LENGTHS = {"last_valid_kv_index", "prefix_offset"}
_PLAIN = {"q", "k", "v", "bias", "scale", "causal", "bottom_right", "sliding_window_look_back", "causal_look_back"}
_EXTRA_SCALARS = {"first_valid_kv_index", "k_scale", "v_scale"}


def source_of(call: Call) -> driver.Source:
    return driver.Source(call, f"rockgen.{'merge_attention' if call.operation == 'merge' else call.operation}")


def compile_call(
    call: Call,
    arch: str | None,
    perf_config: str | None = None,
    num_cu: int | None = None,
    num_chiplets: int | None = None,
) -> Program:
    """With no regard to the databases."""
    return driver.compile(source_of(call), arch=arch, perf_config=perf_config, num_cu=num_cu, num_chiplets=num_chiplets)


def compile_request(request: Request, options: Options) -> Program:
    return _compile(request.call, tuned_options(request, options))


def _compile(call: Call, options: Options) -> Program:
    if not options.tuned:
        return compile_call(call, options.arch, options.perf_config, options.num_cu, options.num_chiplets)
    return Program(lookup.tuned_plan(source_of(call), options, driver.cached_plan))


kept_program = lru_cache(_CACHED_PROGRAMS)(_compile)


def tuned_options(request: Request, options: Options) -> Options:
    """A fixed split promises the same bits in any batch, so no row of a database applies to it."""
    if request.operation != "attention" or options.perf_config is not None or request.options["split_kv"]:
        return options
    arrays, scalars = {view.name: view for view in request.views}, request.scalars
    keys = scalars["pages"] * arrays["k"].shape[POSITION] if "pages" in scalars else scalars["keys"]
    sizes = scalars["sequences"], scalars.get("rows", 1), keys
    if not is_among(sizes, lookup.tuned_sizes()):
        return options
    named = {*arrays, *dict(request.call.options), *(scalars.keys() & (_LENGTHS | _EXTRA_SCALARS))}
    has_extras = bool(named - _PLAIN - _LENGTHS) or any(arrays[name].dtype != arrays["q"].dtype for name in "kv")
    variant = Variant(lengths=bool(named & _LENGTHS), extras=has_extras)
    chip = Chip.named(options.arch, options.num_cu, options.num_chiplets)
    config = lookup.tuned_config(chip, _key(request, arrays, *sizes), variant)
    return options if config is None else replace(options, tuned=(("", config),))


def _key(request: Request, arrays: dict[str, Any], batch: int, rows: int, keys: int) -> TuningKey:
    q, k, v, output = arrays["q"], arrays["k"], arrays.get("v", arrays["k"]), request.result_views[0]
    return TuningKey(
        dtype=q.dtype,
        trans_q=q.strides[DEPTH] != 1,
        trans_k=k.strides[DEPTH] == 1,
        trans_v=v.strides[DEPTH] != 1,
        trans_o=output.strides[DEPTH] != 1,
        causal=request.options["causal"],
        return_lse=len(request.results) > 1,
        sliding_window_look_back=request.options["sliding_window_look_back"],
        causal_look_back=request.options["causal_look_back"],
        num_heads_q=q.shape[HEAD],
        num_heads_kv=max(k.shape[HEAD], v.shape[HEAD]),
        g=int(batch),
        seq_len_q=int(rows),
        seq_len_k=int(keys),
        head_dim_qk=q.shape[DEPTH],
        head_dim_v=output.shape[DEPTH],
        with_attn_bias="bias" in arrays,
    )
