"""Compiles before the timing starts, on all cores. Every compiler here keeps its work in a cache on disk."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import rockgen
from rockgen.bench.shapes import Shape
from rockgen.errors import MachineError
from rockgen.runtime.device import current_device

# Each worker holds a GPU context, and for FlexAttention a shape's data.
_MAX_WORKERS = 12


@dataclass(frozen=True)
class Candidate:
    """One of our kernels. None is the default configuration."""

    shape: Shape
    perf_config: str | None = None

    def compile(self, arch: str | None) -> rockgen.Program:
        if self.shape.latent_dim is None:
            return rockgen.compile(self.shape.problem(), arch=arch, perf_config=self.perf_config)
        # Only rockgen.attention can take V as a slice of K. These arrays are never touched.
        shape = self.shape
        q, k = (
            np.empty((shape.batch, *sizes, shape.head_dim), ml_dtypes.bfloat16)
            for sizes in ((shape.heads_q, shape.rows), (shape.heads_kv, shape.keys))
        )
        return rockgen.compile_attention(q, k, k[..., : shape.latent_dim], arch=arch, perf_config=self.perf_config)

    def __str__(self) -> str:
        return f"{self.shape.name} {self.perf_config or ''}".strip()


def compile_all(candidates: Sequence[Candidate], arch: str) -> Iterator[tuple[Candidate, str | None]]:
    """Yields each candidate as it ends, with the reason if it cannot be compiled."""
    yield from _in_parallel([(_compile, candidate, arch) for candidate in candidates])


def warm_up(candidates: Sequence[Candidate], flex_shapes: Sequence[Shape], arch: str | None) -> Iterator[object]:
    """Yields as each job ends. The run itself does all of this again from the caches, and reports what fails."""
    jobs: list[tuple[Callable[..., Any], Any, Any]] = [(_compile_flex, shape, None) for shape in flex_shapes]
    jobs += [(_compile_and_load, candidate, arch) for candidate in candidates]
    if _workers(len(jobs)) > 1:
        yield from _in_parallel(jobs)


def _workers(jobs: int) -> int:
    return min(jobs, len(os.sched_getaffinity(0)), _MAX_WORKERS)


def _in_parallel(jobs: Sequence[tuple[Callable[..., Any], Any, Any]]) -> Iterator[tuple[Any, str | None]]:
    if _workers(len(jobs)) <= 1:
        yield from ((subject, work(subject, arch)) for work, subject, arch in jobs)
        return
    pool = ProcessPoolExecutor(_workers(len(jobs)), multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(work, subject, arch): subject for work, subject, arch in jobs}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenExecutor:
                yield futures[future], "a compiler process crashed"
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(candidate: Candidate, arch: str | None) -> str | None:
    try:
        candidate.compile(arch)
    except MachineError:
        raise
    except rockgen.RockgenError as error:
        return str(error)
    return None


def _compile_and_load(candidate: Candidate, arch: str | None) -> None:
    """NVIDIA's driver compiles PTX as it loads it."""
    with suppress(rockgen.RockgenError):
        plan = candidate.compile(arch).plan
        device = current_device(plan.vendor)
        with device.current():
            for launch in plan.launches:
                device.load(launch)


def _compile_flex(shape: Shape, _arch: None) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with suppress(Exception):
        import torch

        from rockgen.bench.cases import Case
        from rockgen.bench.peers import flex_attention

        with torch.no_grad():
            flex_attention(Case(shape))()
        torch.cuda.empty_cache()
