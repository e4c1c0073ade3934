"""What a wave finds when it starts, by the AMDHSA ABI: its arguments, its ids, and its code object's constants."""

import codecs
import math
import re
import struct
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from rockgen.emulator.addressing import ADD_THREAD_ID
from rockgen.emulator.assembly import Instruction, KernelText, whole_number
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.machine import EXEC, TTMP, Machine
from rockgen.emulator.memory import Region
from rockgen.emulator.numerics import U8, U32, Array

Extents = tuple[int, int, int]
MAX_ARGUMENT_BYTES = 2**16
MAX_SCRATCH_BYTES = 2**16  # per lane
MAX_USER_REGISTERS = 32
# Addresses that no host array has.
_ARGUMENTS_ADDRESS, _PACKET_ADDRESS = 0x00F0_0000_0000_0000, 0x00F1_0000_0000_0000
_REQUIRED = {"float_round_mode_32": 0, "float_round_mode_16_64": 0, "float_denorm_mode_32": 3}
_REQUIRED |= {
    "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0,
    "uses_dynamic_stack": 0,
    "system_sgpr_workgroup_info": 0,
}
# Above every host array, and within the 48 bits of a buffer descriptor.
_FIRST_ADDRESS, _SPACING = 2**47, 2**32
_MAX_BYTES = 2**30
_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_RELOCATION = re.compile(r'("[^"]+"|[\w.$]+)@rel(?:32@(lo|hi)|64)((?:[+-]\d+)*)')


def check_descriptor(kernel: KernelText) -> None:
    required = _REQUIRED if kernel.target.is_cdna else _REQUIRED | {"wavefront_size32": 1}
    for name, value in required.items():
        if kernel.setting(name, value) != value:
            raise EmulatorError(f"the emulator runs only kernels with .amdhsa_{name} {value}")
    for name, limit in (
        ("next_free_vgpr", max(kernel.target.addressable_registers, 512)),
        ("kernarg_size", MAX_ARGUMENT_BYTES),
        ("private_segment_fixed_size", MAX_SCRATCH_BYTES),
        ("user_sgpr_count", MAX_USER_REGISTERS),
        ("user_sgpr_kernarg_preload_length", MAX_USER_REGISTERS),
    ):
        if kernel.setting(name, 0) > limit:
            raise EmulatorError(f".amdhsa_{name} is {kernel.setting(name)}; the limit is {limit}")
    if not kernel.metadata:
        raise EmulatorError(f"kernel {kernel.name} has no entry in .amdgpu_metadata")
    if any(argument.offset + argument.size > kernel.setting("kernarg_size", 0) for argument in kernel.arguments):
        raise EmulatorError(f"an argument of kernel {kernel.name} lies past .amdhsa_kernarg_size")


def _extents(name: str, values: object, least: int) -> Extents:
    if not isinstance(values, tuple | list) or len(values) != 3:
        raise EmulatorError(f"{name} must be three integers, not {values!r}")
    if not all(isinstance(value, Integral) and least <= int(value) < 2**32 for value in values):
        raise EmulatorError(f"{name} must be three integers from {least} to 2**32 - 1, not {values!r}")
    return int(values[0]), int(values[1]), int(values[2])


@dataclass
class Dispatch:
    """A checked launch."""

    kernel: KernelText
    explicit: bytes
    grid: Extents
    block: Extents
    dynamic_lds: int

    def __post_init__(self) -> None:
        kernel = self.kernel
        self.grid, self.block = _extents("grid", self.grid, 0), _extents("block", self.block, 1)
        self.threads = math.prod(self.block)
        limit = whole_number(kernel.metadata.get("max_flat_workgroup_size", "1024"), ".max_flat_workgroup_size")
        if self.threads > min(limit, 1024):
            raise EmulatorError(f"a block of {self.threads} threads exceeds the kernel's {min(limit, 1024)}")
        if any(count * size >= 2**32 for count, size in zip(self.grid, self.block, strict=True)):
            raise EmulatorError(f"grid {self.grid} has 2**32 threads or more along one axis")
        if kernel.target.generation >= 12 and max(self.grid[1:]) > 2**16:
            raise EmulatorError(f"grid {self.grid}: {kernel.target.name} counts y and z in 16 bits")
        self.waves_per_group = -(-self.threads // kernel.target.lanes)
        self.lds_bytes = kernel.setting("group_segment_fixed_size", 0) + self.dynamic_lds
        if self.dynamic_lds < 0 or self.lds_bytes > kernel.target.lds_bytes:
            raise EmulatorError(
                f"the launch asks for {self.lds_bytes} bytes of LDS; {kernel.target.name} has {kernel.target.lds_bytes}"
            )
        self.segment = self._argument_segment()

    def _argument_segment(self) -> Array:
        kernel, size = self.kernel, self.kernel.setting("kernarg_size", 0)
        needed = max((a.offset + a.size for a in kernel.arguments if not a.kind.startswith("hidden_")), default=0)
        if not needed <= len(self.explicit) <= -(-max(size, needed) // 8) * 8:
            raise EmulatorError(f"kernel {kernel.name} takes {needed} bytes of arguments, not {len(self.explicit)}")
        # Scalar loads may be widened past the last argument.
        segment = bytearray(self.explicit).ljust(-(-size // 64) * 64 + 64, b"\0")
        hidden = {"hidden_dynamic_lds_size": self.dynamic_lds}
        hidden["hidden_grid_dims"] = max(
            axis + 1 for axis in range(3) if not axis or self.grid[axis] * self.block[axis] > 1
        )
        for axis, count, extent in zip("xyz", self.grid, self.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": extent}
        for argument in kernel.arguments:
            if argument.kind.startswith("hidden_"):
                value = hidden.get(argument.kind, 0) % 256**argument.size
                segment[argument.offset : argument.offset + argument.size] = value.to_bytes(argument.size, "little")
        return np.frombuffer(segment, U8)

    def regions(self) -> list[Region]:
        threads = (count * size for count, size in zip(self.grid, self.block, strict=True))
        scratch = self.kernel.setting("private_segment_fixed_size", 0)
        packet = struct.pack(
            "<6H5I4Q", 2, 3, *self.block, 0, *threads, scratch, self.lds_bytes, 0, _ARGUMENTS_ADDRESS, 0, 0
        )
        return [
            Region("the kernel arguments", _ARGUMENTS_ADDRESS, self.segment, False, counted=False),
            Region("the dispatch packet", _PACKET_ADDRESS, np.frombuffer(packet, U8), False, counted=False),
        ]

    def group_ids(self, groups: Array) -> list[Array]:
        width, height, _ = self.grid
        return [groups % width, groups // width % height, groups // width // height]

    def start(self, m: Machine, groups: Array) -> None:
        """Sets the initial registers for these workgroups, numbered with x fastest."""
        kernel = self.kernel
        wave = np.arange(m.count)[:, None] % self.waves_per_group
        x, y, z = self.group_ids(np.repeat(groups, self.waves_per_group)[:, None])
        user = self._user_registers()
        m.s[: len(user)] = np.array(user, U32)[:, None, None]
        if kernel.target.generation >= 12:
            has_z = kernel.setting("system_sgpr_workgroup_id_z", 0)
            m.s[TTMP + 9], m.s[TTMP + 7], m.s[TTMP + 8] = x, y | (z << 16) * has_z, wave << 25
        else:
            ids = zip("xyz", (x, y, z), strict=True)
            system = [
                value for axis, value in ids if kernel.setting(f"system_sgpr_workgroup_id_{axis}", int(axis == "x"))
            ]
            system += [wave * 0] * bool(kernel.setting("system_sgpr_private_segment_wavefront_offset", 0))
            for place, value in enumerate(system, kernel.setting("user_sgpr_count", len(user))):
                m.s[place] = value
        thread, (width, height, _) = wave * m.lanes + m.lane_ids, self.block
        fields = [thread % width, thread // width % height, thread // (width * height)]
        fields = fields[: kernel.setting("system_vgpr_workitem_id", 0) + 1]
        if kernel.target.packs_thread_ids:
            m.v[0] = sum(field << 10 * axis for axis, field in enumerate(fields))
        else:
            m.v[: len(fields)] = fields
        m.s[EXEC + 1] = 0
        m.write_mask(EXEC, thread < self.threads)

    def _user_registers(self) -> list[int]:
        words: list[int] = []
        for name, values in (
            ("private_segment_buffer", [0, 1 << 31, 0xFFFFFFFF, ADD_THREAD_ID]),
            ("dispatch_ptr", [0, _PACKET_ADDRESS >> 32]),
            ("queue_ptr", [0, 0]),
            ("kernarg_segment_ptr", [0, _ARGUMENTS_ADDRESS >> 32]),
            ("dispatch_id", [0, 0]),
            ("flat_scratch_init", [0, 0]),
            ("private_segment_size", [self.kernel.setting("private_segment_fixed_size", 0)]),
        ):
            if self.kernel.setting(f"user_sgpr_{name}", 0):
                words += values
        first = self.kernel.setting("user_sgpr_kernarg_preload_offset", 0)
        count = self.kernel.setting("user_sgpr_kernarg_preload_length", 0)
        return words + self.segment.view(U32)[first : first + count].tolist()


def link_constants(assembly: str, code: list[Instruction]) -> list[Region]:
    """Does the loader's work on `code`, in place, and returns the data that it refers to.

    Instructions have no addresses here. So s_getpc gives 0, and each distance from it becomes an absolute address.
    """
    regions: dict[str, Region] = {}
    pc_index, bytes_since_pc = None, 0
    for index, instruction in enumerate(code):
        if instruction.mnemonic in ("s_getpc_b64", "s_get_pc_i64"):
            pc_index, pc, bytes_since_pc = index, instruction, 0
            continue
        bytes_since_pc += 4
        if (found := _RELOCATION.search(instruction.operands)) is None:
            continue
        if pc_index is None:
            raise EmulatorError(f"{instruction}: no s_getpc_b64 comes before this relative address")
        symbol, half, addends = found.groups()
        if symbol not in regions:
            data = np.frombuffer(_read_data(assembly, symbol), U8)
            regions[symbol] = Region(symbol, _FIRST_ADDRESS + len(regions) * _SPACING, data, False)
        # A relocation counts from its own literal, which lies that far past the pc.
        address = regions[symbol].start + sum(map(int, re.findall(r"[+-]\d+", addends))) - bytes_since_pc
        literal = hex(address >> 32 * (half == "hi") & 0xFFFFFFFF if half else address)
        code[pc_index] = Instruction(pc.line, "s_mov_b64", f"{pc.operands}, 0")
        code[index] = Instruction(
            instruction.line, instruction.mnemonic, instruction.operands.replace(found[0], literal)
        )
        bytes_since_pc += 4
    return list(regions.values())


def _read_data(assembly: str, symbol: str) -> bytes:
    _, label, rest = assembly.partition(f"\n{symbol}:")
    body, end, _ = rest.partition(".size\t" + symbol)
    if not label or not end:
        raise EmulatorError(f"the assembly has no data named {symbol}")
    try:
        return b"".join(_directive_bytes(*line.split(None, 1)) for line in body.split("\n")[1:] if line.strip())
    except (ValueError, TypeError, OverflowError) as error:
        raise EmulatorError(f"the data of {symbol} cannot be read: {error}") from None


def _directive_bytes(name: str, operands: str) -> bytes:
    if name in (".ascii", ".asciz"):
        text = operands[operands.index('"') + 1 : operands.rindex('"')]
        return codecs.decode(text, "unicode_escape").encode("latin-1") + b"\0" * (name == ".asciz")
    numbers = [int(word, 0) for word in operands.partition(";")[0].split(",")]
    if name in _WIDTHS:
        return b"".join((number % 256 ** _WIDTHS[name]).to_bytes(_WIDTHS[name], "little") for number in numbers)
    if name == ".zero" and numbers[0] <= _MAX_BYTES:
        return bytes(numbers[1:2] or [0]) * numbers[0]
    raise ValueError(f"unknown directive {name} {operands[:40]}")
