"""The pool of processes for jobs that may crash, hang or ruin a GPU's context. The other jobs go on."""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from itertools import islice
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any, TypeVar

from rockgen.driver import CompilerMissing
from rockgen.errors import MachineError, RockgenError
from rockgen.runtime.device import DeviceError

if TYPE_CHECKING:
    from pebble import ProcessPool

Name = TypeVar("Name")
Job = Callable[[], Any]

_MOST_BY_DEFAULT = 16  # Each worker may hold a compiler and a GPU context.
_GRACE_SECONDS = 5
# What a job's own fault ends a process with. Any other signal comes from outside, as from the kernel's OOM killer.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGALRM)


@dataclass(frozen=True)
class Failure:
    reason: str
    kind: str = "error"
    """The pool's own kinds are "error", "crash" and "timeout"."""
    is_lasting: bool = True
    """Whether the job itself is to blame, so that another run would fail alike."""


def default_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_BY_DEFAULT)


class Workers:
    """Up to `count` processes, which start when they are needed and stay until `close`.

    Each is a pebble pool of one, so that a worker can be retired alone, and one that is killed holds no other's lock.
    """

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout
        self._idle: list[ProcessPool] = []

    def run(
        self, jobs: Mapping[Name, Job] | Iterable[tuple[Name, Job]], deadline: float = math.inf
    ) -> Generator[tuple[Name, Any]]:
        """Yields each job's value, or a Failure, as it ends. At `deadline` (monotonic) the rest is dropped.

        A job's MachineError is raised here, since the other jobs would fail alike.
        """
        pending = iter(jobs.items() if isinstance(jobs, Mapping) else jobs)
        busy: dict[Future[Any], tuple[Name, ProcessPool]] = {}
        try:
            while (patience := deadline - time.monotonic()) > 0:
                for name, job in islice(pending, self.count - len(busy)):
                    pool = self._take()
                    busy[pool.schedule(_attempt, (job, self.timeout), timeout=self.timeout)] = name, pool
                if not busy:
                    break
                for future in wait(busy, min(patience, 3600), FIRST_COMPLETED).done:
                    name, pool = busy.pop(future)
                    value, is_healthy = self._outcome(future)
                    if is_healthy:
                        self._idle.append(pool)
                    else:
                        _stop([pool])
                    if isinstance(value, MachineError):
                        raise value
                    yield name, value
        finally:
            _stop([pool for _, pool in busy.values()])

    def run_one(self, job: Job) -> Any:
        return dict(self.run({0: job}))[0]

    def close(self) -> None:
        _stop(self._idle)
        self._idle = []

    def _take(self) -> ProcessPool:
        from pebble import ProcessPool

        while self._idle:
            if (pool := self._idle.pop()).active:
                return pool
            _stop([pool])  # Its process has died since its last job.
        # A worker inherits the blocked signal, so Ctrl-C cannot reach it while it starts. The tracker would unblock it.
        resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            pool = ProcessPool(1, initializer=_initialize, context=multiprocessing.get_context("spawn"))
            pool.schedule(int)  # A pool starts with its first job.
        except (OSError, BrokenExecutor) as error:
            raise MachineError(f"cannot start a worker process: {error.__cause__ or error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pool

    def _outcome(self, future: Future[Any]) -> tuple[Any, bool]:
        from pebble import ProcessExpired

        try:
            return future.result()
        except TimeoutError:
            return Failure(f"no end after {self.timeout:g} s", "timeout"), False
        except BrokenExecutor:
            return Failure("its process ended before the job began", "crash", is_lasting=False), False
        except ProcessExpired as error:
            status = error.exitcode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if status < 0 and -status not in _CRASHES:
            return Failure(f"its process was ended from outside ({cause})", "crash", is_lasting=False), False
        return Failure(f"crashed ({cause})", "crash"), False


def _stop(pools: list[ProcessPool]) -> None:
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join()


def _initialize() -> None:
    gc.set_threshold(100_000)  # At the default of 700, collecting takes a seventh of compiling and emulating a kernel.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's handler would wait for LLVM, and look like a crash.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers fill the cores themselves.
    silence = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(silence, descriptor)


def _attempt(job: Job, timeout: float) -> tuple[Any, bool]:
    """The value, and whether this process can go on: after a fault on a GPU, every later call would fail too."""
    # Should the parent be killed, nobody else would end a job that hangs.
    signal.alarm(math.ceil(min(timeout + _GRACE_SECONDS, 2**30)))
    try:
        return job(), True
    except MachineError as error:
        return error, True
    except Exception as error:
        is_refusal = isinstance(error, RockgenError) and not isinstance(error, DeviceError)
        message = str(error).strip().partition("\n")[0][:400]
        reason = message if is_refusal else f"{type(error).__name__}: {message}"
        is_passing = isinstance(error, CompilerMissing | ImportError | MemoryError | OSError) or "OutOfMemory" in reason
        return Failure(reason, is_lasting=not is_passing), is_refusal
    finally:
        signal.alarm(0)
