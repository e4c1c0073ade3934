"""The kernel that writes new keys and values into pages. A thread takes one run of a token's K, and one of its V."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from rockgen.core.append_spec import AppendSpec, CacheWrite
from rockgen.core.dtypes import F32, FP8_TYPES, I8, I32, I64, DType
from rockgen.core.expr import load
from rockgen.core.extents import Extent, ceil_div, power_factor
from rockgen.core.spec import HEAD_DIM
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import Val, absolute, constant, emit, fma, minimum, select, unravel, vector
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import ElementRun, store_run

THREADS = 256
_SATURATED = 2.0**100  # A quotient from here on may be infinite, and is not corrected.


@dataclass(frozen=True)
class AppendKernel:
    spec: AppendSpec

    @property
    def token_threads(self) -> int:
        return max(prod(write.new.shape[1:]) // _width(write) for write in self.spec.writes)

    @property
    def workgroups(self) -> Extent:
        return ceil_div(self.spec.slots.shape[0] * self.token_threads, THREADS)

    def emit(self, frame: Frame) -> None:
        isa, (tokens,) = frame.isa, self.spec.slots.shape
        isa.wait_for_previous_kernel()
        number = isa.workgroup_id() * THREADS + isa.thread
        token, run = number // self.token_threads, number % self.token_threads
        with when(token < tokens):
            slot = frame.tensor(self.spec.slots).read(token).to(I64)
            pool, _, page, _ = self.spec.writes[0].cache.shape
            # Every load comes before the first store, so that they overlap.
            loaded = [_Run(frame, write, token, run) for write in self.spec.writes]
            with when((slot >= 0) & (slot < constant(pool, I64) * page)):
                place = (slot // page).to(I32), (slot % page).to(I32)
                for own in loaded:
                    own.store(*place)


def _width(write: CacheWrite) -> int:
    """A run fills the widest store, and has one scale."""
    groups = write.scale.shape[HEAD_DIM:] if isinstance(write.scale, View) else ()
    return power_factor(write.cache.shape[HEAD_DIM] // prod(groups), VECTOR_BYTES // write.cache.dtype.size)


class _Run:
    def __init__(self, frame: Frame, write: CacheWrite, token: Val, number: Val) -> None:
        self._frame, self._write, width = frame, write, _width(write)
        _, heads, columns = write.new.shape
        count = heads * columns // width
        self._exists = number < count
        column, self._head = unravel(minimum(number, count - 1), [columns // width, heads])
        self._column = column * width
        elements = ElementRun(frame, TensorExpr(load(0, write.new.dtype), (write.new,)), 2, width)
        self._values = elements.values([token, self._head, self._column])

    def store(self, page: Val, place: Val) -> None:
        write, values = self._write, self._values
        if write.scale is not None or write.new.dtype != write.cache.dtype:
            values = [value.to(F32) for value in values]
            if write.scale is not None:
                values = _quotients(values, self._scale(page, place))
            values = _narrowed(self._frame.isa, values, write.cache.dtype)
        with when(self._exists):
            store_run(self._frame.tensor(write.cache), [page, self._head, place, self._column], HEAD_DIM, values)

    def _scale(self, page: Val, place: Val) -> Val:
        if not isinstance(scale := self._write.scale, View):
            return constant(scale, F32)
        groups = [self._column // (self._write.cache.shape[HEAD_DIM] // size) for size in scale.shape[HEAD_DIM:]]
        return self._frame.tensor(scale).read(page, self._head, place, *groups).to(F32)


def _quotients(values: Sequence[Val], divisor: Val) -> list[Val]:
    """One division for all. A step of Newton's then rounds each as its own division would."""
    reciprocal = emit("arith.divf", F32, constant(1.0, F32), divisor)
    pairs = ((value, value * reciprocal) for value in values)
    return [
        select(absolute(guess) < _SATURATED, fma(fma(-guess, divisor, value), reciprocal, guess), guess)
        for value, guess in pairs
    ]


def _narrowed(isa: Isa, values: Sequence[Val], dtype: DType) -> list[Val]:
    """To nearest even, and saturating. NaN stays, but is 0 as an integer. The store rounds what is left in f32."""
    if dtype == F32:
        return list(values)
    low, high = (-128.0, 127.0) if dtype == I8 else (-float(dtype.limits.max), float(dtype.limits.max))
    for name, limit in (("arith.maximumf", low), ("arith.minimumf", high)):
        values = [emit(name, F32, value, constant(limit, F32)) for value in values]
    if dtype == I8:  # Beside 1.5 * 2^23, an f32's last bit counts ones.
        return [(select(value.equals(value), value, 0.0) + 1.5 * 2**23).bitcast(I32).to(I8) for value in values]
    if dtype in FP8_TYPES and dtype in isa.target.packed_conversions and len(values) % 4 == 0:
        return vector(isa.pack(values, dtype)).bitcast(I8).elements()
    return list(values)
