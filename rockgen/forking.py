"""Makes a fork wait until no other thread is compiling.

A child has none of its parent's other threads, so a lock that one of them held would stay locked for ever. Compiling
takes locks that we cannot reset: those of Python's imports, of `cached_property` and of LLVM.
"""

from __future__ import annotations

# Handlers run in reverse order before a fork. That of logging takes a lock which compiling needs, so it must be older.
import logging  # noqa: F401
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Then the fork goes ahead, since the compiling thread may itself be waiting for the one that forks.
PATIENCE_SECONDS = 30


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: Counter[int] = Counter()
        self._forks = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: thread in self._inside or not self._forks)
            self._inside[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= Counter([thread])
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside.keys() <= {threading.get_ident()}, PATIENCE_SECONDS)

    def reopen(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def reset(self) -> None:
        thread = threading.get_ident()
        self._changed, self._forks = threading.Condition(), 0
        self._inside = +Counter({thread: self._inside[thread]})


_gate = _Gate()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.reopen, after_in_child=_gate.reset)
no_fork = _gate.entered
