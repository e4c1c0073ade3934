"""What the emulator knows of each chip."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rockgen.emulator.faults import EmulatorError

Phases = tuple[tuple[int, ...], ...]


def _quads(*phases: tuple[int, ...]) -> Phases:
    """Phases of a 64-lane wave, from the first lane of each quad that they hold in its lower half."""
    return tuple(
        tuple(half + quad + lane for quad in phase for lane in range(4)) for half in (0, 32) for phase in phases
    )


# The lanes of a 16-byte LDS read are not served in order. These groups are AMD's measurements.
_READ_16_ON_32_BANKS = _quads((0, 20), (4, 16), (8, 28), (12, 24))
_READ_16_ON_64_BANKS = _quads((0, 12, 20, 24), (4, 8, 16, 28))


@dataclass(frozen=True)
class Target:
    name: str
    generation: int
    lanes: int
    lds_bytes: int = 64 * 1024
    read_banks: int = 32
    write_banks: int = 32
    read_phases: Mapping[int, Phases] = field(default_factory=dict)  # by bytes per lane; otherwise lanes in order
    fp8_is_fnuz: bool = False
    matrix_flushes_denormals: bool = False  # in f16 and bf16 operands
    may_replay: bool = False  # a clause of memory instructions after a page fault (XNACK)
    addressable_registers: int = 256
    packs_thread_ids: bool = True  # into v0; otherwise y and z are in v1 and v2
    has_own_accumulators: bool = False  # the AGPRs are a second file, as large as the first

    @property
    def is_cdna(self) -> bool:
        return self.generation == 9

    @property
    def family(self) -> str:
        """What the names of the chips with the same instructions and hazards start with."""
        return self.name if self.is_cdna else self.name[:-1]


_GFX942 = Target("gfx942", 9, 64, read_phases={16: _READ_16_ON_32_BANKS}, fp8_is_fnuz=True, may_replay=True)
_GFX950 = Target("gfx950", 9, 64, 160 * 1024, read_banks=64, read_phases={16: _READ_16_ON_64_BANKS}, may_replay=True)
_GFX1100 = Target("gfx1100", 11, 32, read_phases={16: _READ_16_ON_32_BANKS[:4]})
_GFX1201 = Target("gfx1201", 12, 32)
_GFX1030 = replace(_GFX1100, name="gfx1030", generation=10, packs_thread_ids=False)

TARGETS = {
    target.name: target
    for target in (
        replace(_GFX942, name="gfx908", packs_thread_ids=False, has_own_accumulators=True),
        replace(_GFX942, name="gfx90a", matrix_flushes_denormals=True),
        _GFX942,
        _GFX950,
        *(replace(_GFX1030, name=f"gfx{number}") for number in range(1030, 1037)),
        *(replace(_GFX1100, name=f"gfx{number}") for number in (*range(1100, 1104), *range(1150, 1154))),
        replace(_GFX1201, name="gfx1200"),
        _GFX1201,
        Target("gfx1250", 12, 32, 320 * 1024, read_banks=64, write_banks=64, addressable_registers=1024),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise EmulatorError(f"the emulator does not know {name}; it knows {', '.join(TARGETS)}")
    return TARGETS[name]
