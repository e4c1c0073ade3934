"""How a cooperative backward kernel brings the operands that it streams through LDS, one step ahead.

Each has one tile, whose rows are positions in the sequence. The products with a held operand read it along its rows,
and the sums down its columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from rockgen.core.dtypes import F32
from rockgen.core.extents import power_factor
from rockgen.core.spec import HEAD, POSITION
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_gradient import finite_words, hides_anywhere
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer, bits_type
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, lane_index, minimum, vector
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.gemm import Gemm, TransposingGemm
from rockgen.passes.kernel.tiles.loader import CopyPattern, TileLoader, TileSpan, wave_copy_tile
from rockgen.passes.kernel.tiles.register_tile import Accumulator, ColumnOrder, Columns
from rockgen.passes.kernel.tiles.shared_tile import SharedTile, Stage
from rockgen.passes.planning.gradient_plan import TURNED_BYTES, GradientPlan
from rockgen.passes.planning.kernel_plan import is_key_major

LSE, DELTA = range(2)


@dataclass(frozen=True)
class Source:
    """Where a step's tiles come from."""

    query_head: Val
    span: TileSpan
    exists: Val  # Else the step lies past the last.


Sources = Callable[[Val], Source]  # By the step.


@dataclass(frozen=True)
class Fetched:
    """The registers in which a step's tiles and row terms are on their way."""

    tiles: list[list[Val]]
    terms: list[Val]


class StreamedOperand:
    """Its loader, its tile and the one or two products that read it, fitted to each other."""

    def __init__(self, frame: Frame, plan: GradientPlan, operand: int, order: ColumnOrder, batch: Val) -> None:
        isa, instruction, dtype, view = frame.isa, plan.instruction, plan.dtype, plan.streamed[operand]
        self._frame, self._plan, self._operand, self._order, self._batch = frame, plan, operand, order, batch
        if is_key_major(view) and (plan.spec.attention.cu_seqlens_q or plan.spec.attention.cu_seqlens_k):
            view = replace(view, alignment=view.dtype.size)  # A sequence may start anywhere.
        self._tensor, length, longest = frame.tensor(view), plan.step_length, VECTOR_BYTES // dtype.size
        inner = plan.inners[operand]
        self.product = Gemm(instruction, length, inner, power_factor(inner // instruction.inner_groups, longest))
        # A lane supplies the weights that the first products left it with.
        shape = instruction, plan.widths.get(operand, 0), length, order.run if instruction.inner_groups > 1 else longest
        if plan.reads_transposed:
            self.sum = Gemm(*shape, transposed_read=plan.target.transposed_read, row_order=order)
            self.sum_order = ColumnOrder()
        else:
            self.sum = turning = TransposingGemm(*shape, row_order=order, step_bytes=TURNED_BYTES)
            self.sum_order = turning.column_order
        readers = (self.product, operand < len(plan.held)), (self.sum, operand in plan.results)
        reads, turns = [gemm.access for gemm, is_used in readers if is_used], is_key_major(view)
        lines = (plan.line_lengths[operand], length) if turns else (length, plan.line_lengths[operand])
        pattern = CopyPattern(*lines, view.dtype, dtype, plan.threads, turns, order, max(own.width for own in reads))
        if plan.copies_by_wave:
            self._pattern, self._tile = wave_copy_tile(isa, pattern, *reads)
        else:
            pattern = replace(pattern, run=longest * plan.tiling.direct_to_lds)
            row_bytes = plan.line_lengths[operand] * dtype.size
            self._pattern, self._tile = pattern, SharedTile(isa, length, row_bytes, (*reads, pattern.access))

    def loader(self, query_head: Val) -> TileLoader:
        head = query_head // (self._plan.spec.attention.heads // self._tensor.operand.shape[HEAD])
        start = self._tensor.at(self._batch, head)
        return TileLoader(self._frame.isa, self._tensor, start, self._pattern, self._tile, (True, True))

    def stage(self, step: Val) -> Pointer:
        plan = self._plan
        start = self._frame.lds + self._operand * plan.tiling.stages * plan.tile_bytes(0)
        return Stage.at(start, step % plan.tiling.stages * plan.tile_bytes(self._operand))

    def multiply(self, gemm: Gemm, rows: Sequence[Words], step: Val, total: Accumulator) -> Accumulator:
        return gemm.accumulate(self._frame.isa, rows, self._tile, self.stage(step), total)

    def make_finite(self, step: Val) -> None:
        """Each thread goes over what it has brought itself, so the tile need not be published yet."""
        busy, width = 1 << len(self._pattern.lanes), self._pattern.access.width
        with when(TRUE if busy == self._plan.threads else self._frame.isa.thread < busy):
            pointers = [pointer for _, pointer in self._pieces(step)]
            for pointer, bits in [(pointer, pointer.load_bits(width)) for pointer in pointers]:
                pointer.store(vector(finite_words(bits.elements(), self._plan.dtype)))

    def clear_rows(self, step: Val, is_cleared: Callable[[Val], Val]) -> None:
        for row, pointer in self._pieces(step):
            with when(is_cleared(row)):
                pointer.store(constant(0, *bits_type(self._pattern.access.width)))

    def _pieces(self, step: Val) -> Iterator[tuple[Val, Pointer]]:
        """Of the tile that this thread writes: each one's position from the tile's start, and its place."""
        access, order = self._pattern.access, self._order
        own = lane_index(tuple(order.index(row) for row, _ in access.lanes), self._frame.isa.thread)
        for place in access.steps:
            yield own ^ order.index(place[0]), self._tile.at(self.stage(step), access, place)


class GradientStaging:
    def __init__(self, frame: Frame, plan: GradientPlan, terms: RowTerms, batch: Val) -> None:
        self._frame, self._isa, self._plan, self._batch = frame, frame.isa, plan, batch
        self._terms = [frame.tensor(view) for view in (terms.lse, terms.delta)][: len(plan.held) * plan.owns_keys]
        # Then a step writes the next one's tiles beside its own products, and fetches those of the one after.
        self._writes_ahead = plan.tiling.stages > 1 and not plan.tiling.direct_to_lds
        run, spread = VECTOR_BYTES // plan.dtype.size, any(map(is_key_major, plan.streamed))
        self.order = ColumnOrder.in_runs(plan.instruction, plan.step_length, run, spread)
        self.columns = Columns.of(plan.instruction, plan.step_length, self.order, frame.isa.thread)
        self.operands = [StreamedOperand(frame, plan, operand, self.order, batch) for operand in range(2)]

    def start(self, sources: Sources) -> Fetched:
        first = constant(0)
        fetched = self._fetch(first, sources(first))
        return self.stage_next(constant(-1), sources, fetched) if self._writes_ahead else fetched

    def publish(self, step: Val, sources: Sources, fetched: Fetched, is_edge: bool) -> None:
        """Makes the step's tiles visible to all waves, and so frees the stage of the one before.

        It clears what an empty row or a hidden key holds, as a NaN there would survive its weight of zero.
        """
        plan, attention = self._plan, self._plan.spec.attention
        if plan.tiling.stages == 1:
            self._isa.barrier()
        if not self._writes_ahead:
            self._commit(step, sources(step), fetched, is_edge)
        self._isa.barrier()
        if plan.owns_keys and (hides_anywhere(attention) or (is_edge and attention.masks.given)):
            self._clear_empty_rows(step)

    def stage_next(self, step: Val, sources: Sources, fetched: Fetched) -> Fetched:
        """May run beside the step's products."""
        if not self._writes_ahead:
            return self._fetch(step + 1, sources(step + 1))
        self._commit(step + 1, sources(step + 1), fetched, is_edge=True)
        return self._fetch(step + 2, sources(step + 2))

    def _fetch(self, step: Val, source: Source) -> Fetched:
        isa, plan, span = self._isa, self._plan, source.span
        row = minimum(span.first_key + isa.thread % plan.step_length, plan.streamed[0].shape[POSITION] - 1)
        terms = [tensor.read(self._batch, source.query_head, row) for tensor in self._terms]
        if not plan.tiling.direct_to_lds:
            return Fetched([operand.loader(source.query_head).fetch(span) for operand in self.operands], terms)
        # A buffer load past the last tile reads nothing, and with no branch the waits can count exactly.
        with when(TRUE if plan.copies_by_wave else source.exists):
            for operand in self.operands:
                operand.loader(source.query_head).copy(span, operand.stage(step))
        isa.close_copy_group()
        return Fetched([], terms)

    def _commit(self, step: Val, source: Source, fetched: Fetched, is_edge: bool) -> None:
        isa, plan = self._isa, self._plan
        if plan.tiling.direct_to_lds:
            isa.wait_for_copies(0)
        for operand, loaded in zip(self.operands, fetched.tiles, strict=False):
            operand.loader(source.query_head).commit(loaded, source.span, operand.stage(step), is_edge)
        for term, value in enumerate(fetched.terms):  # Threads with the same row write the same bits.
            self._term(step, term, isa.thread % plan.step_length).store(value)
        if not plan.owns_keys and hides_anywhere(plan.spec.attention):
            self.operands[0].make_finite(step)

    def _clear_empty_rows(self, step: Val) -> None:
        """Each wave looks at all rows, so the waves agree whether there is a barrier."""
        isa, length = self._isa, self._plan.step_length

        def is_empty(row: Val) -> Val:
            return self._term(step, LSE, row).load(F32).equals(float("inf"))

        first, *others = (is_empty((isa.lane + at) % length) for at in range(0, length, isa.target.wave_size))
        for other in others:
            first |= other
        with when(isa.any(first)):
            for operand in self.operands:
                operand.clear_rows(step, is_empty)
            isa.barrier()

    def drain(self) -> None:
        """A copy past the last tile must end before its stage is used again."""
        if self._plan.copies_by_wave:
            self._isa.wait_for_copies(0)

    def _term(self, step: Val, term: int, row: Val) -> Pointer:
        plan = self._plan
        start = self._frame.lds + plan.tiling.stages * (plan.tile_bytes(0) + plan.tile_bytes(1))
        return (
            start + (step % plan.tiling.stages * plan.terms_bytes + row * F32.size) + term * plan.step_length * F32.size
        )

    def row_terms(self, step: Val, term: int) -> list[Val]:
        """For each of the lane's columns."""
        length, runs = self.columns.runs(VECTOR_BYTES // F32.size)
        start, values = self._term(step, term, self.columns.first), dict[int, Val]()
        for offset in runs:
            values.update(enumerate((start + offset * F32.size).load(F32, length).elements(), offset))
        return [values[offset] for offset in self.columns.offsets]
