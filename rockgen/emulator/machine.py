"""The registers of a batch of waves, and which of those waves are running."""

from collections.abc import Callable

import numpy as np

from rockgen.emulator.lds import Lds
from rockgen.emulator.memory import Bus
from rockgen.emulator.numerics import F32, GARBAGE, I32, U8, U32, U64, Array, select
from rockgen.emulator.waits import Outstanding

# Scalar registers past s105, numbered as instructions encode them where they can.
VCC, TTMP, M0, EXEC, SCC, FLAT_SCRATCH = 106, 108, 124, 126, 128, 130
SCALAR_REGISTERS = 132


class Machine:
    """Vector registers are [register, wave, lane] and scalar ones [register, wave, 1], so that both broadcast.

    An instruction acts on the waves `rows` at once.
    """

    def __init__(self, waves: int, lanes: int, registers: int, scratch_bytes: int, bus: Bus, lds: Lds) -> None:
        self.lanes, self.bus, self.lds = lanes, bus, lds
        self.lane_ids = np.arange(lanes, dtype=U32)[None, :]
        self.v = np.full((registers, waves, lanes), GARBAGE, U32)
        self.s = np.full((SCALAR_REGISTERS, waves, 1), GARBAGE, U32)
        self.s[SCC] = 0
        self.files = [file.view(dtype) for file in (self.v, self.s) for dtype in (U32, I32, F32)]
        self.scratch = np.full((waves, lanes, (scratch_bytes + 15) // 16 * 4), GARBAGE, U32).view(U8)
        self.waves = np.arange(waves)
        self.rows: slice | Array = slice(None)
        self.count = waves
        self.active: Array | None = None  # EXEC as [wave, lane] flags; None when all are set
        self.outstanding = Outstanding()
        self.saturating: Array | None = None  # MODE.FP16_OVFL of each wave, once any has set it

    def run_on(self, waves: Array, outstanding: Outstanding) -> None:
        """Makes `waves`, in ascending order, the running ones."""
        self.outstanding = outstanding
        first, last = int(waves[0]), int(waves[-1])
        self.waves, self.count = waves, len(waves)
        self.rows = slice(first, last + 1) if last - first + 1 == len(waves) else waves
        self.exec_changed()

    def exec_changed(self) -> None:
        full = self.s[EXEC : EXEC + self.lanes // 32, self.rows].min() == 0xFFFFFFFF
        self.active = None if full else self.read_mask(EXEC)

    def read_mask(self, register: int) -> Array:
        words = self.s[register : register + self.lanes // 32, self.rows, 0]
        return np.unpackbits(words.T.copy().view(U8), axis=1, bitorder="little").view(bool)

    def write_mask(self, register: int, flags: Array) -> None:
        """Inactive lanes get 0."""
        flags = self.spread(flags) if self.active is None else flags & self.active
        words = np.packbits(flags.reshape(-1), bitorder="little").view(U32).reshape(self.count, -1)
        self.s[register : register + self.lanes // 32, self.rows, 0] = words.T

    def write(self, register: int, bits: Array, enabled: Array | None = None) -> None:
        """Writes u32 `bits` to the active lanes of a vector register, or to the `enabled` ones among them."""
        if self.active is not None:
            enabled = self.active if enabled is None else enabled & self.active
        self.v[register, self.rows] = bits if enabled is None else select(enabled, bits, self.v[register, self.rows])

    def write_words(self, register: int, words: Array) -> None:
        """Writes [wave, lane, word] to consecutive vector registers."""
        span = slice(register, register + words.shape[2])
        words = words.transpose(2, 0, 1)
        self.v[span, self.rows] = words if self.active is None else select(self.active, words, self.v[span, self.rows])

    def read_words(self, register: int, count: int) -> Array:
        words = np.empty((self.count, self.lanes, count), U32)
        for word in range(count):
            words[:, :, word] = self.v[register + word, self.rows]
        return words

    def saturate(self, values: Array, largest: float) -> Array:
        """In waves that set FP16_OVFL, a finite result too large for f16 or fp8 becomes the largest that fits."""
        if self.saturating is None:
            return values
        return np.where(self.saturating[self.rows] & np.isfinite(values), np.clip(values, -largest, largest), values)

    def spread(self, values: Array) -> Array:
        """`values` with an entry for each running wave and lane."""
        shape = (self.count, self.lanes)
        return values if values.shape == shape else np.broadcast_to(values, shape)


def join_words(low: Array, high: Array) -> Array:
    return low.astype(U64) | (high.astype(U64) << 32)


Step = Callable[[Machine], None]
Reader = Callable[[Machine], Array]
Writer = Callable[[Machine, Array], None]
