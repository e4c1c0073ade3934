"""rockgen.precompile: finds every program that a model's calls can ask for, and compiles them side by side."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product

from rockgen import calls, driver, workers
from rockgen.core.extents import MAX_EXTENT, ceil_div
from rockgen.core.prefill_classes import MEDIUM_ROWS, THIN_ROWS
from rockgen.core.row_classes import FEW_SEQUENCES, ROW_CLASSES, SHORT_CLASSES
from rockgen.driver.options import resolve
from rockgen.errors import require
from rockgen.frontends.keyword_values import checked_integer
from rockgen.frontends.keywords import KEY_RUN
from rockgen.program import Program

_WORKER = "import pickle, sys; from rockgen.calls import kept_program; kept_program(*pickle.load(sys.stdin.buffer))"


def precompile(
    step: Callable[[int, int, int], object],
    *,
    max_batch: int,
    max_rows: int,
    max_keys: int,
    max_tokens: int | None = None,
    arch: str | None = None,
    jobs: int | None = None,
    progress: bool | Callable[[int, int], object] = True,
) -> list[Program]:
    """Compiles, caches and loads all that `step(batch, rows, keys)` calls, at any sizes up to these.

    `step` runs many times, and its calls of rockgen.attention and its kin then launch nothing. `max_tokens` bounds
    the rows of a whole batch. `progress` may be a function, which takes the programs done and their total.
    """
    limits = {"max_batch": max_batch, "max_rows": max_rows, "max_keys": max_keys}
    for name, value in (limits | {"max_tokens": max_tokens, "jobs": jobs}).items():
        require(checked_integer(name, value, 1) or name not in limits, f"{name} must be given")
    require(callable(step), f"step must be a function of (batch, rows, keys), got {step!r}")
    with calls.recording(arch and resolve(arch).arch) as requests:
        for sizes in dict.fromkeys(_sizes(max_batch, max_rows, max_keys, max_tokens or MAX_EXTENT)):
            step(*sizes)
    require(requests, "step made no call of rockgen.attention or its kin, so there is nothing to compile")
    report = progress if callable(progress) else _print_progress if progress else lambda *_: None
    programs: dict[calls.Request, Program] = {}
    report(0, len(requests))
    for request in _compiled(list(requests), jobs or workers.default_count()):
        # Where the worker has failed, this compiles again and raises the error.
        programs[request] = program = calls.kept_program(request.spec, request.options)
        if request.gpu is not None:
            program.launcher.load(*request.gpu)
        report(len(programs), len(requests))
    return [programs[request] for request in requests]


def _sizes(max_batch: int, max_rows: int, max_keys: int, max_tokens: int) -> Iterator[tuple[int, int, int]]:
    """Both ends of each class that has kernels of its own."""
    row_ends = [most + step for most, _ in ROW_CLASSES for step in (0, 1)]
    row_ends += [end for span, _ in SHORT_CLASSES for end in (span.start - 1, span.start, span.stop - 1, span.stop)]
    row_ends += [MEDIUM_ROWS, MEDIUM_ROWS + 1]
    key_ends = [min(most, max_keys) for most in (2, max_keys, *(most for _, most in SHORT_CLASSES))]
    lengths = sorted({keys for most in key_ends for keys in _of_each_alignment(most)})
    longest = _of_each_alignment(max_keys)
    for batch, rows in product([*range(1, FEW_SEQUENCES + 2), max_batch], sorted({*row_ends, max_rows})):
        batch = min(batch, max_batch, max_tokens)
        most_rows = min(max_rows, ceil_div(max_tokens, batch))
        # The batches between these differ only in when they stop being light, or thin.
        is_end = batch in (1, 2, FEW_SEQUENCES + 1, max_batch)
        for keys in lengths if is_end else longest if rows >= most_rows else [max_keys]:
            yield batch, min(rows, most_rows), keys
    # Where a prefill stops being thin depends on its heads, so its tokens go up in small steps.
    shortest = tokens = ROW_CLASSES[-1][0] + 1
    while tokens < min(max_tokens, THIN_ROWS) and max_rows >= shortest:
        tokens = min(tokens * 5 // 4, max_tokens)
        for batch in (min(count, max_batch) for count in (ceil_div(tokens, max_rows), tokens // shortest)):
            for keys in longest:
                yield batch, min(ceil_div(tokens, batch), max_rows), keys


def _of_each_alignment(most_keys: int) -> list[int]:
    return [keys for keys in (most_keys, most_keys - 1, most_keys - most_keys % KEY_RUN) if keys > 0]


def _compiled(requests: Sequence[calls.Request], jobs: int) -> Iterator[calls.Request]:
    """Each, once it is in the cache or a worker has tried to put it there.

    The workers are plain processes. Those of multiprocessing would run the caller's script again, and an engine's
    daemon process cannot have any.
    """
    missing = [own for own in requests if not driver.is_cached(driver.read_source(own.spec), own.options)]
    if jobs == 1 or len(missing) < 2:
        yield from requests
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}

    def compile_apart(request: calls.Request) -> calls.Request:
        given = pickle.dumps((request.spec, request.options))
        subprocess.run([sys.executable, "-c", _WORKER], input=given, env=environment, capture_output=True, check=False)
        return request

    pool = ThreadPoolExecutor(jobs)
    try:
        running = [pool.submit(compile_apart, request) for request in missing]
        yield from (request for request in requests if request not in missing)
        yield from (future.result() for future in as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)


def _print_progress(done: int, total: int) -> None:
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    print(f"rockgen: {done} of {total} programs are ready", end=end, file=sys.stderr, flush=True)
