"""Takes a source through the pipeline. Only a cache miss imports MLIR."""

from __future__ import annotations

import logging
from dataclasses import asdict
from types import ModuleType
from typing import Any

from rockgen import cache
from rockgen.driver import lookup
from rockgen.driver.options import Options, resolve
from rockgen.driver.source import Source, read_source
from rockgen.errors import RockgenError
from rockgen.forking import no_fork
from rockgen.frontends.onnx.model_file import Dims
from rockgen.program import Program
from rockgen.runtime.plan import Plan

__all__ = ["STAGES", "CompilerMissing", "Options", "Source", "compile", "emit", "read_source", "resolve"]

STAGES = ("tosa", "rock", "gridwise", "gpu", "llvm", "asm", "binary", "report")


class CompilerMissing(RockgenError):
    """The program is not in the cache, and this machine has no MLIR to compile it."""


@no_fork()
def compile(
    source: Any,
    *,
    arch: str | None = None,
    function: str | None = None,
    perf_config: str | None = None,
    num_cu: int | None = None,
    num_chiplets: int | None = None,
    dims: Dims | None = None,
) -> Program:
    """Compiles one function of `source`: MLIR text, a Path, an ir.Module, an onnx.ModelProto or a Problem.

    Without `arch`, the target is the GPU found, else the one that the graph names, else gfx942. `dims` gives
    named dimensions of an ONNX model a size, or a range as (least, greatest).
    """
    source, options = read_source(source, dims), resolve(arch, function, perf_config, num_cu, num_chiplets)
    return Program(lookup.tuned_plan(source, options, cached_plan))


@no_fork()
def cached_plan(source: Source, options: Options) -> Plan:
    key = cache.key(source.identity, asdict(options))
    if (plan := cache.fetch(key)) is not None:
        for note in plan.report.get("notes", ()):
            logging.getLogger("rockgen").warning("%s", note)
    else:
        plan = require_compiler().compile_plan(source, options)
        cache.store(key, plan)
    return plan


def is_cached(source: Source, options: Options) -> bool:
    return cache.fetch(cache.key(source.identity, asdict(options))) is not None


@no_fork()
def emit(
    source: Any,
    stage: str,
    *,
    arch: str | None = None,
    function: str | None = None,
    perf_config: str | None = None,
    num_cu: int | None = None,
    num_chiplets: int | None = None,
) -> str | bytes:
    """`source`, which may be IR of any earlier stage, at `stage`: all of its functions, unless one is named.

    `binary` gives bytes, `report` JSON, and the other stages text. `asm` and `binary` hold kernels only, so they
    refuse a function that has host ops.
    """
    if stage not in STAGES:
        raise RockgenError(f"unknown stage {stage!r}; the stages are {', '.join(STAGES)}")
    source, options = read_source(source), resolve(arch, function, perf_config, num_cu, num_chiplets)
    pipeline = require_compiler()
    return pipeline.emit(source, stage, options if stage in ("tosa", "rock") else lookup.tuned_options(source, options))


def require_compiler() -> ModuleType:
    """Returns the pipeline."""
    try:
        from rockgen.driver import pipeline
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch_mlir":
            raise
        raise CompilerMissing(
            f"this program is not in the cache ({cache.directory()}), and compiling needs torch-mlir, which is not "
            "installed: install it, or fill the cache with the same rockgen on another machine"
        ) from None
    return pipeline
