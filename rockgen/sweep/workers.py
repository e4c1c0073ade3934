"""Samples run in processes of their own, since a fault may abort LLVM, hang, or ruin a GPU's context."""

from __future__ import annotations

import enum
import multiprocessing
import os
import re
import signal
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rockgen.errors import MachineError, RockgenError
from rockgen.sweep.sample import Sample


class Place(enum.Enum):
    """Where a sample runs, once it is compiled."""

    EMULATOR = enum.auto()
    GPU = enum.auto()
    NOWHERE = enum.auto()


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str

    def resembles(self, other: Failure) -> bool:
        """The compiler's errors must agree in words too, or shrinking would end at some invalid configuration."""
        words = [re.sub(r"\d+", "", failure.message)[:120] for failure in (self, other)]
        return self.kind == other.kind and (self.kind != "compile" or words[0] == words[1])


class Stopped(Exception):
    """The sweep is over, and so is this worker."""


class Worker:
    def __init__(self, place: Place, timeout: float) -> None:
        self._place, self._timeout = place, timeout
        self._process: Any = None
        self._pipe: Any = None
        self._lock, self._stopped = threading.Lock(), False

    def check(self, sample: Sample) -> tuple[Sample, Failure | None]:
        """Returns the sample with its configuration settled."""
        self._start()
        try:
            self._pipe.send(sample)
            while self._pipe.poll(self._timeout):
                reply = self._pipe.recv()
                if isinstance(reply, Sample):
                    sample = reply
                    continue
                if isinstance(reply, RockgenError):
                    raise reply
                if reply is not None and reply.kind == "GPU":
                    self._kill()
                return sample, reply
            failure = Failure("timeout", f"no result after {self._timeout:g} s")
        except (EOFError, OSError):
            self._process.join()
            failure = Failure("crash", f"the process ended with status {self._process.exitcode}")
        self._kill()
        if self._stopped:
            raise Stopped
        return sample, failure

    def stop(self) -> None:
        """Any thread may call this."""
        with self._lock:
            self._stopped = True
            if self._process is not None:
                self._process.kill()

    def _start(self) -> None:
        with self._lock:
            if self._stopped:
                raise Stopped
            if self._process is None:
                context = multiprocessing.get_context("spawn")
                self._pipe, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, self._place), daemon=True)
                process.start()
                theirs.close()
                self._process = process

    def _kill(self) -> None:
        with self._lock:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any, place: Place) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers fill the cores themselves.
    with suppress(EOFError, OSError):
        while True:
            pipe.send(_answer(pipe.recv(), place, pipe))


def _answer(sample: Sample, place: Place, pipe: Any) -> Failure | RockgenError | None:
    from rockgen.driver import CompilerMissing
    from rockgen.sweep.checking import check
    from rockgen.sweep.settling import settle

    try:
        sample = settle(sample)
        pipe.send(sample)
        return check(sample, place)
    except (CompilerMissing, MachineError) as error:
        return error
    except RockgenError as error:
        return Failure("compile", str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Failure("compile", f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}")
