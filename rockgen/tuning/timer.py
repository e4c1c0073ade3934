"""Times a call on the GPU: replays of a captured graph, each after a flush of L2, between two events."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from statistics import median
from typing import Any

import torch

_WARM_UPS = 3
_FLUSH_BYTES = 256 << 20
_PROBE_BYTES = 2 << 30
# Under load a card lowers its clock within a fraction of a second, which would count against whoever is timed next.
REST_SECONDS = 0.3
_MATMUL_SIZE = 8192


class Timer:
    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        self._stream = torch.cuda.Stream()

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Any]:
        """The graph, and its output as one replay leaves it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UPS):
                call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            output = call()
        graph.call = call  # It owns tensors that the replays read, such as a module's mask.
        for tensor in output if isinstance(output, tuple) else [output]:
            tensor.fill_(torch.nan)
        graph.replay()
        torch.cuda.synchronize()
        return graph, output

    def microseconds(self, graph: Any) -> float:
        time.sleep(REST_SECONDS)
        events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(_WARM_UPS + self.repeats)]
        for start, end in events:
            self._flush.zero_()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return median(1000 * start.elapsed_time(end) for start, end in events[_WARM_UPS:])

    def read_bandwidth(self) -> float:
        """Bytes per second of the faster of two sums over a buffer far larger than L2."""
        data = torch.randn(_PROBE_BYTES // 4, device="cuda")
        sums = (data.sum, lambda: data.view(-1, 1 << 14).sum(1))
        return _PROBE_BYTES / min(self.microseconds(self.capture(call)[0]) for call in sums) * 1e6

    def matmul_rate(self) -> float:
        """Operations per second of the library's product of two large bf16 matrices."""
        left, right = torch.randn(2, _MATMUL_SIZE, _MATMUL_SIZE, dtype=torch.bfloat16, device="cuda")
        return 2 * _MATMUL_SIZE**3 / self.microseconds(self.capture(lambda: left @ right.mT)[0]) * 1e6

    @cached_property
    def ceilings(self) -> tuple[float, float]:
        return self.read_bandwidth(), self.matmul_rate()
