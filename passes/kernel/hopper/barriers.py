"""How the warps of the pipeline wait for each other."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.dtypes import I32
from rockgen.passes.kernel.nvptx import ptx
from rockgen.passes.kernel.values import Val, constant, select

WARPGROUP_THREADS = 128
MBARRIER_BYTES = 8


def _if_set(flag: str, statement: str) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, {flag}, 0; @p {statement} }}"


@dataclass(frozen=True)
class MBarrier:
    address: Val

    def initialize(self, arrivals: int) -> None:
        ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", self.address)

    def arrive(self, is_leader: Val) -> None:
        ptx(_if_set("$1", "mbarrier.arrive.shared::cta.b64 _, [$0];"), self.address, is_leader.to(I32, signed=False))

    def expect(self, size: int) -> None:
        """Arrives, and holds the phase open until `size` bytes have been copied."""
        ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", self.address)

    def wait(self, parity: Val) -> None:
        poll = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
        ptx(f"{{ .reg .pred done; again: {poll} @!done bra again; }}", self.address, parity)


@dataclass(frozen=True)
class Slot:
    """A position in a ring of stages."""

    stage: Val
    parity: Val

    @classmethod
    def first(cls) -> Slot:
        return cls(constant(0), constant(0))

    def next(self, stages: int) -> Slot:
        wraps = self.stage.equals(stages - 1)
        return Slot(select(wraps, 0, self.stage + 1), select(wraps, self.parity ^ 1, self.parity))


@dataclass(frozen=True)
class Ring:
    """Per stage, a barrier that says it is full and one that says every consumer warp is done with it."""

    address: Val
    stages: int

    @property
    def end(self) -> Val:
        return self.address + 2 * self.stages * MBARRIER_BYTES

    def full(self, stage: Val | int) -> MBarrier:
        return MBarrier(self.address + stage * MBARRIER_BYTES)

    def empty(self, stage: Val | int) -> MBarrier:
        return self.full(stage + self.stages)

    def initialize(self, consumer_warps: int) -> None:
        for stage in range(self.stages):
            self.full(stage).initialize(1)
            self.empty(stage).initialize(consumer_warps)


class Turns:
    """The consumers issue their products in turn, so that one's softmax runs under the others' products."""

    def __init__(self, consumer: Val, consumers: int) -> None:
        self._consumer, self._consumers = consumer, consumers
        # Barrier 0 is the workgroup's.
        self._own, self._next = consumer + 1, select(consumer.equals(consumers - 1), 1, consumer + 2)

    def begin(self) -> None:
        if self._consumers > 1:
            is_last = self._consumer.equals(self._consumers - 1).to(I32, signed=False)
            ptx(_if_set("$0", f"bar.arrive 1, {2 * WARPGROUP_THREADS};"), is_last)

    def take(self) -> None:
        if self._consumers > 1:
            ptx(f"bar.sync $0, {2 * WARPGROUP_THREADS};", self._own)

    def hand_over(self) -> None:
        if self._consumers > 1:
            ptx(f"bar.arrive $0, {2 * WARPGROUP_THREADS};", self._next)

    def gather(self) -> None:
        """Waits for this consumer's four warps."""
        ptx(f"bar.sync $0, {WARPGROUP_THREADS};", self._own + self._consumers)


def sync_warp() -> None:
    ptx("bar.warp.sync 0xffffffff;")


def publish_to_async_units() -> None:
    """Ordinary writes to shared memory need this before TMA or wgmma may touch the same bytes."""
    ptx("fence.proxy.async.shared::cta;")
