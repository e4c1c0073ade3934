"""Stream-ordered memory from hipMalloc.

hipMallocAsync crashes or returns zeroed memory on RDNA with ROCm 7 (ROCm/rocm-systems#10943).
"""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rockgen.runtime.hip_library import HipError, call, fetch

# From hip_runtime_api.h.
CAPTURE_MODE_RELAXED = 2
ERROR_OUT_OF_MEMORY = 2
STREAM_PER_THREAD = 2

_SMALLEST_BLOCK = 512


@contextmanager
def outside_capture() -> Iterator[None]:
    """A call may be inside a capture, which forbids allocating unless the thread relaxes it."""
    mode = ctypes.c_int(CAPTURE_MODE_RELAXED)
    call("hipThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("hipThreadExchangeStreamCaptureMode", ctypes.byref(mode))


class _Bin(NamedTuple):
    """Blocks that can stand for each other, since all work on them is in one order."""

    size: int
    stream: int  # A handle may come back, but HIP finishes a stream's work before it destroys it.
    thread: int | None  # Where each thread has a stream of its own under this handle.
    capture: int | None  # A graph may be replayed at any time, so its blocks stay its own for good.


class MemoryPool:
    """One GPU's blocks. A freed block goes to a later allocation on the same stream, so nothing has to wait.

    There is no lock, since the garbage collector may free a block in the middle of an allocation. A block changes hands
    by one append or pop.
    """

    def __init__(self, idle_limit: int) -> None:
        """Idle blocks go back to HIP, which waits for the GPU, when the pool must grow and they exceed `idle_limit`."""
        self._idle_limit = idle_limit
        self._idle: defaultdict[_Bin, list[int]] = defaultdict(list)
        self._lent: dict[int, list[int]] = {}

    def allocate(self, nbytes: int, stream: int) -> int:
        thread = threading.get_ident() if stream == STREAM_PER_THREAD else None
        key = _Bin(_block_size(nbytes), stream, thread, _capture_of(stream))
        blocks = self._idle[key]
        try:
            address = blocks.pop()
        except IndexError:
            address = self._grow(key.size, may_wait=key.capture is None)
        self._lent[address] = blocks
        return address

    def free(self, address: int) -> None:
        self._lent.pop(address).append(address)

    @outside_capture()
    def _grow(self, size: int, may_wait: bool) -> int:
        if may_wait and sum(key.size * len(blocks) for key, blocks in self._releasable()) > self._idle_limit:
            self._release()
        try:
            return fetch("hipMalloc", size)
        except HipError as error:
            if error.status != ERROR_OUT_OF_MEMORY or not may_wait:
                raise
        self._release()
        return fetch("hipMalloc", size)

    def _releasable(self) -> list[tuple[_Bin, list[int]]]:
        return [(key, blocks) for key, blocks in self._idle.copy().items() if key.capture is None]

    def _release(self) -> None:
        for _, blocks in self._releasable():
            with suppress(IndexError):
                while True:
                    call("hipFree", blocks.pop())


def _block_size(nbytes: int) -> int:
    """Eight sizes to a doubling, so that a growing length seldom needs a new block."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_BLOCK)
    return -(-nbytes // step) * step


def _capture_of(stream: int) -> int | None:
    status, capture = ctypes.c_int(), ctypes.c_ulonglong()
    call("hipStreamGetCaptureInfo", stream, ctypes.byref(status), ctypes.byref(capture))
    return capture.value if status.value else None
