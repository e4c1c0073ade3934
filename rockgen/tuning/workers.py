"""Processes that run jobs which may crash or hang. One that does is replaced, and the other jobs go on."""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from rockgen.errors import MachineError, RockgenError

Name = TypeVar("Name")

_GRACE_SECONDS = 5
# What a job's own fault ends a process with. Any other signal comes from outside, as from the kernel's OOM killer.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGALRM)


@dataclass(frozen=True)
class Failure:
    reason: str
    is_lasting: bool = True
    """Whether the job itself is to blame, so that another run would fail alike."""


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            # In a session of its own, it does not see Ctrl-C, which would look like a crash of its job.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.job: Any = None
        self.due = 0.0

    def stop(self) -> int:
        self.connection.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()


class Workers:
    """Up to `count` processes, which start when they are needed and stay until `close`."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def run(self, jobs: Mapping[Name, Callable[[], Any]], deadline: float = math.inf) -> Iterator[tuple[Name, Any]]:
        """Yields each job's value, or a Failure, as it ends. At `deadline` (monotonic) the rest is dropped.

        A job's MachineError is raised here.
        """
        pending = deque(jobs)
        try:
            while (pending or self._busy) and time.monotonic() < deadline:
                while pending and len(self._busy) < self.count:
                    self._start(name := pending.popleft(), jobs[name])
                patience = min(deadline, *(worker.due for worker in self._busy)) - time.monotonic()
                ready = wait([worker.connection for worker in self._busy], min(max(patience, 0), 3600))
                for worker in list(self._busy):
                    if worker.connection in ready or time.monotonic() >= worker.due:
                        yield worker.job, self._finish(worker)
        finally:
            while self._busy:
                self._busy.pop().stop()

    def run_one(self, job: Callable[[], Any]) -> Any:
        return dict(self.run({0: job}))[0]

    def close(self) -> None:
        while self._idle or self._busy:
            (self._idle or self._busy).pop().stop()

    def _start(self, name: Any, job: Callable[[], Any]) -> None:
        while self._idle and self._idle[-1].connection.poll():  # It has died since its last job.
            self._idle.pop().stop()
        worker = self._idle.pop() if self._idle else _Worker()
        self._busy.append(worker)
        worker.job, worker.due = name, time.monotonic() + self.timeout
        with suppress(OSError):
            worker.connection.send((job, self.timeout))

    def _finish(self, worker: _Worker) -> Any:
        self._busy.remove(worker)
        if not worker.connection.poll():
            worker.stop()
            return Failure(f"no end after {self.timeout:g} s")
        try:
            value, is_healthy = worker.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(1)
            status = worker.stop()
            if status < 0 and -status not in _CRASHES:
                return Failure(f"its process was ended from outside ({signal.strsignal(-status)})", is_lasting=False)
            return Failure(f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})")
        if is_healthy:
            self._idle.append(worker)
        else:
            worker.stop()
        if isinstance(value, MachineError):  # The other jobs would fail alike.
            raise value
        return value


def serve(descriptor: int) -> None:
    """A worker's life, which ends with its parent's."""
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        while True:
            job, timeout = connection.recv()
            # Should the parent be killed, nobody else would end a job that hangs.
            signal.alarm(min(math.ceil(timeout) + _GRACE_SECONDS, 2**30))
            answer = _attempt(job)
            signal.alarm(0)
            connection.send(answer)


def _attempt(job: Callable[[], Any]) -> tuple[Any, bool]:
    """The value, and whether this process can go on: after a fault on a GPU, every later call would fail too."""
    from rockgen.driver import CompilerMissing
    from rockgen.runtime.device import DeviceError

    try:
        return job(), True
    except MachineError as error:
        return error, True
    except Exception as error:
        is_refusal = isinstance(error, RockgenError) and not isinstance(error, DeviceError)
        message = str(error).strip().partition("\n")[0][:400]
        reason = message if is_refusal else f"{type(error).__name__}: {message}"
        is_lasting = (
            not isinstance(error, CompilerMissing | ImportError | MemoryError | OSError) and "OutOfMemory" not in reason
        )
        return Failure(reason, is_lasting), is_refusal
