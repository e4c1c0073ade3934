"""What a compiled program is: buffers, and the steps that fill them. Plain data, which needs no MLIR and no NumPy.

A saved program holds these records under their field names. So a field is never renamed, and a new one has a default.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rockgen.core.dtypes import DTYPES, FLOAT_TYPES
from rockgen.core.extents import Plain

SCALAR_FORMATS = {"i32": "i", "i64": "q", "f32": "f"}
TENSOR_MAP_BYTES = 128

ATTENTION_LISTS = ("attentions", "gemm_pairs")  # Of a report.


@dataclass(frozen=True)
class Buffer:
    """An argument, a result, a constant or a workspace. `dtype` is spelt as in MLIR."""

    name: str
    shape: tuple[Plain, ...]
    dtype: str
    strides: tuple[Plain, ...] | None = None
    """In elements; None is row-major. Only arguments and results have strides."""
    alignment: int = 16
    """Of the address, in bytes."""
    lies_in: int | None = None
    """Of a workspace: another one, no smaller, whose memory it takes over."""
    is_updated: bool = False
    """Of a result that the caller must give, as only some of its elements are written. Others may lie between them."""


@dataclass(frozen=True)
class Scalar:
    """A run-time number. One that is an extent or a stride of an argument is read from that array."""

    name: str
    dtype: str
    value: Plain | None = None
    """Where it is not given, but follows from those that are."""
    limits: tuple[int, int, int] | None = None
    """What the kernels assume of a given integer: its least and greatest value, and a number that divides it."""


@dataclass(frozen=True)
class Kernel:
    name: str
    binary: bytes = field(repr=False)
    assembly: str = field(repr=False)
    grid: tuple[Plain, ...]
    block: tuple[int, ...]
    lds_bytes: int
    """Static and dynamic together."""


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. `offset` and `strides` count bytes; axes are innermost first, and the first has no stride."""

    buffer: int
    offset: Plain
    dtype: str
    sizes: tuple[Plain, ...]
    strides: tuple[Plain, ...]
    box: tuple[int, ...]
    swizzle: int

    @property
    def cuda_type(self) -> str:
        dtype = DTYPES[self.dtype]
        name = dtype.array_name.upper() if dtype in FLOAT_TYPES else f"UINT{8 * dtype.size}"
        return f"CU_TENSOR_MAP_DATA_TYPE_{name}"

    @property
    def cuda_swizzle(self) -> str:
        return "CU_TENSOR_MAP_SWIZZLE_" + (f"{self.swizzle}B" if self.swizzle else "NONE")


@dataclass(frozen=True)
class Launch:
    """The kernel's parameters are a pointer per input and per output, then the scalars, then the tensor maps."""

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scalars: tuple[tuple[str, Plain], ...] = ()
    """Each a type and a value."""
    tensor_maps: tuple[TensorMap, ...] = ()
    dynamic_lds_bytes: int = 0
    overlaps_previous: bool = False

    @property
    def parameter_formats(self) -> list[str]:
        """Each parameter as `struct` spells it. Native alignment gives the layout of an AMD kernel's arguments."""
        return [
            *["Q"] * (len(self.inputs) + len(self.outputs)),
            *(SCALAR_FORMATS[dtype] for dtype, _ in self.scalars),
            *[f"{TENSOR_MAP_BYTES}s"] * len(self.tensor_maps),
        ]

    @property
    def scalar_layout(self) -> struct.Struct:
        return struct.Struct("".join(SCALAR_FORMATS[dtype] for dtype, _ in self.scalars))

    @property
    def parameter_layout(self) -> struct.Struct:
        """The bytes of `parameter_formats`, from scalars that are packed already: they change less than the rest."""
        maps = f"{TENSOR_MAP_BYTES}s" * len(self.tensor_maps)
        return struct.Struct(f"{len(self.inputs + self.outputs)}Q{self.scalar_layout.size}s{maps}")


@dataclass(frozen=True)
class HostStep:
    """Ops outside the kernels: an MLIR module with one function on tensors."""

    source: str = field(repr=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Copy:
    """Gives a value its own memory: one that a kernel will update, or a result that already has another use."""

    source: int
    destination: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.destination,)


Step = Launch | HostStep | Copy


@dataclass(frozen=True)
class Plan:
    """Steps name buffers by their index. One that is no argument, result or constant is a workspace."""

    name: str
    arch: str
    buffers: tuple[Buffer, ...]
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    steps: tuple[Step, ...]
    constants: tuple[tuple[int, bytes], ...] = field(default=(), repr=False)
    scalars: tuple[Scalar, ...] = ()
    report: dict[str, Any] = field(default_factory=dict, repr=False)
    requirements: tuple[tuple[Plain, int, int, str], ...] = ()
    """What a graph demands of its dynamic sizes: a number, its ends, and the complaint about a value outside them."""

    @property
    def parameters(self) -> tuple[int, ...]:
        return self.arguments + self.results

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def workspaces(self) -> list[int]:
        named = {*self.arguments, *self.results, *(index for index, _ in self.constants)}
        return [index for index in range(len(self.buffers)) if index not in named]

    @cached_property
    def in_place(self) -> dict[int, int]:
        """For a result that starts as a copy of an argument which nothing reads later: that argument."""
        found, read = {}, set[int]()
        for step in reversed(self.steps):
            if isinstance(step, Copy) and step.destination in self.results and step.source in {*self.arguments} - read:
                found[step.destination] = step.source
            read.update(step.inputs)
        return found

    @property
    def attention_entries(self) -> list[Any]:
        """The report's, of all that an attention's kernels compute."""
        return [entry for name in ATTENTION_LISTS for entry in self.report.get(name, ())]

    @property
    def vendor(self) -> str:
        return "nvidia" if self.arch.startswith("sm_") else "amd"

    @property
    def can_emulate(self) -> bool:
        return self.vendor == "amd" or not self.launches
