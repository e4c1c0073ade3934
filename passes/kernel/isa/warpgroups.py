"""Hopper's asynchronous operations: the barriers at which warps wait for each other, and warpgroup products.

A product runs in the background until `wait_for_wgmma` hands its registers back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockgen.core.dtypes import F32, FLAG_NAMES, I32, I64, DType
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, PANEL_ROW_BYTES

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

    def arrive_after_copies(self) -> None:
        """Each thread arrives once its cp.async copies so far have landed."""
        ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.address)

    def expect(self, size: int) -> None:
        """Arrives, and holds the phase open until `size` bytes have been copied."""
        ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", self.address)

    def copy(self, runs: Sequence[tuple[Pointer, Pointer]], size: int, is_leader: Val) -> None:
        """Starts copies of `size` bytes to shared memory, and holds the phase open for them. It does not arrive."""
        flag, expect = is_leader.to(I32, signed=False), "mbarrier.expect_tx.relaxed.cta.shared::cta.b64"
        ptx(_if_set("$1", f"{expect} [$0], {len(runs) * size};"), self.address, flag)
        copy = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], {size}, [$0];"
        for destination, source in runs:
            ptx(_if_set("$1", copy), self.address, flag, destination.address(I32), source.address(I64))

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

    def initialize(self, consumer_warps: int, producer_warps: int = 1) -> None:
        for stage in range(self.stages):
            self.full(stage).initialize(producer_warps)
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

    def holds_in(self, threads: int, condition: Val) -> Val:
        """Like `gather`. Tells all of the consumer's threads whether the condition holds in at least so many."""
        own = self._own + self._consumers
        count = f"setp.ne.u32 p, $2, 0; bar.red.popc.u32 n, $1, {WARPGROUP_THREADS}, p; setp.ge.u32 p, n, {threads};"
        # Only after a warp's vote does ptxas take it to be uniform, and keep what follows from it in uniform registers.
        vote = "vote.sync.any.pred p, p, 0xffffffff; selp.u32 $0, 1, 0, p;"
        text = f"{{ .reg .pred p; .reg .u32 n; {count} {vote} }}"
        return ~ptx(text, own, condition.to(I32, signed=False), results=[I32])[0].equals(0)


def store_if(condition: Val, address: Val, word: Val, bits: int = 32) -> None:
    """To shared memory. A branch that lanes may take apart can cost every such address its uniform register."""
    ptx(_if_set("$0", f"st.shared.b{bits} [$1], $2;"), condition.to(I32, signed=False), address, word)


def store_line_if(condition: Val, destination: Pointer, words: Val) -> None:
    """Up to four words to global memory. Under a branch, each store would wait for its address to be worked out."""
    store = f"v{words.length}.b32 [$1], {operand_list(2, words.length)}" if words.length > 1 else "b32 [$1], $2"
    flag = condition.to(I32, signed=False)
    ptx(_if_set("$0", f"st.global.{store};"), flag, destination.address(I64), *words.elements())


def add_in_bulk(is_leader: Val, destination: Pointer, source: Pointer, size: Val) -> None:
    """Has the TMA add `size` bytes of f32 in shared memory to those in global memory, each atomically."""
    add = _if_set("$0", "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$2], $3;")
    flag = is_leader.to(I32, signed=False)
    ptx(f"{add} cp.async.bulk.commit_group;", flag, destination.address(I64), source.address(I32), size)


def wait_for_bulk_additions(only_reads: bool) -> None:
    """This thread's. Once they have read their sources, those may be overwritten."""
    ptx(f"cp.async.bulk.wait_group{'.read' * only_reads} 0;")


@dataclass(frozen=True)
class PairBarrier:
    """One warpgroup arrives, and another waits for that. What the first did in shared memory is then done."""

    number: int  # Barrier 0 is the workgroup's.

    def arrive(self) -> None:
        ptx(f"bar.arrive {self.number}, {2 * WARPGROUP_THREADS};")

    def wait(self) -> None:
        ptx(f"bar.sync {self.number}, {2 * WARPGROUP_THREADS};")


def settle(values: Sequence[Val]) -> None:
    """They are computed by this point. ptxas would move that past any wait or barrier, but not past a branch that uses
    them. This one is never taken, since no grid has a second dimension.
    """
    _never_store("b32", [f"${number}" for number in range(len(values))], values)


def swap_banks(values: Sequence[Val]) -> None:
    """Makes ptxas keep each two values in a pair of registers, the second first. They then lie in the other banks
    than a product's results, and an addition of the two reads both in one cycle.
    """
    _never_store("v2.b32", [f"{{${first + 1}, ${first}}}" for first in range(0, len(values), 2)], values)


def _never_store(kind: str, operands: Sequence[str], values: Sequence[Val]) -> None:
    uses = " ".join(f"st.volatile.shared.{kind} [y], {operand};" for operand in operands)
    test = ".reg .pred p; .reg .b32 y; mov.u32 y, %nctaid.y; setp.eq.u32 p, y, 1;"
    ptx(f"{{ {test} @p bra.uni done; never: {uses} bra.uni never; done: }}", *values)


def fenced(values: Sequence[Val]) -> list[Val]:
    """They are computed by this point, with no branch: ptxas moves nothing across a profiler's event."""
    return ptx("pmevent 1;", updates=values)


def sync_warp() -> None:
    ptx("bar.warp.sync 0xffffffff;")


def publish_to_async_units() -> None:
    """Ordinary writes to shared memory need this before TMA or wgmma may touch the same bytes."""
    ptx("fence.proxy.async.shared::cta;")


STEP = 16  # The inner dim of one instruction, in 16-bit elements. It takes twice as many bytes.
# A descriptor's high word: 1024 bytes from one group of eight lines to the next, and the 128-byte swizzle.
_DESCRIPTOR_HIGH = 8 * PANEL_ROW_BYTES // 16 | 1 << 30
_UNSWIZZLED_HIGH = 8  # Eight lines of 16 bytes.


@dataclass(frozen=True)
class SharedOperand:
    address: Val
    panel_bytes: int
    transposed: bool = False  # The inner dim runs across the lines, not along them.

    @property
    def descriptor(self) -> Val:
        """The low word: the address and the distance between panels, both in units of 16 bytes."""
        return (self.address >> 4) + ((self.panel_bytes // 16 if self.transposed else 1) << 16)

    def advance(self, register: str, descriptor: str, step: int) -> str:
        """PTX that leaves the descriptor for one step in `register`."""
        panel, element = divmod(step * STEP, PANEL_ELEMENTS)
        offset = step * STEP * PANEL_ROW_BYTES if self.transposed else panel * self.panel_bytes + element * 2
        return _descriptor(register, descriptor, offset, _DESCRIPTOR_HIGH)


@dataclass(frozen=True)
class SlabOperand(SharedOperand):
    """With no swizzle: a panel holds 16 bytes of every line, so a tile may start at any panel."""

    offset: int = 0  # In bytes. Operands that differ only in this share the arithmetic of their descriptors.

    @property
    def descriptor(self) -> Val:
        return (self.address >> 4) + (self.panel_bytes // 16 << 16)

    def advance(self, register: str, descriptor: str, step: int) -> str:
        return _descriptor(register, descriptor, self.offset + 2 * step * self.panel_bytes, _UNSWIZZLED_HIGH)


def _descriptor(register: str, low: str, offset: int, high: int) -> str:
    return f"add.s32 low, {low}, {offset // 16}; mov.b64 {register}, {{low, {high}}};"


def start_wgmma(
    dtype: DType,
    rows: Words | SharedOperand,
    columns: SharedOperand,
    shape: tuple[int, int],
    totals: Sequence[Val] = (),
) -> list[Val]:
    """`shape` is (columns, inner dim). Rows in registers have four words a step. `totals` default to zero."""
    width, inner = shape
    count = width // 2
    column_descriptor, first_row = f"${count}", count + 1
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    depth, name = STEP * 2 // dtype.size, FLAG_NAMES.get(dtype, dtype.name)
    types, signs = (f"f32.{name}.{name}", ", 1, 1") if dtype.is_float else ("s32.s8.s8", "")
    for step in range(inner // depth):
        lines.append(columns.advance("b", column_descriptor, step))
        if isinstance(rows, SharedOperand):
            lines.append(rows.advance("a", f"${first_row}", step))
            left, layouts = "a", f", {int(rows.transposed)}, {int(columns.transposed)}"
        else:
            left, layouts = operand_list(first_row + 4 * step, 4), f", {int(columns.transposed)}"
        adds = int(bool(totals) or step > 0)
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{types} "
            f"{operand_list(0, count)}, {left}, b, {adds}{signs}{layouts if dtype.size == 2 else ''};"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    inputs = [columns.descriptor, *([rows.descriptor] if isinstance(rows, SharedOperand) else rows)]
    return ptx("\n\t".join(lines), *inputs, updates=totals, results=() if totals else [F32] * count)


def wait_for_wgmma(products_left: int, registers: Sequence[Val]) -> list[Val]:
    """The registers pass through the wait, which keeps LLVM from moving their uses before it."""
    return ptx(f"wgmma.wait_group.sync.aligned {products_left};", updates=registers)
