"""The operations of Hopper that every kernel uses. Those of the wgmma pipeline are in warpgroups.py."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch_mlir import ir

from rockgen.core.dtypes import F16, F32, I1, I8, I16, I32, I64, DType
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import (
    Val,
    absolute,
    call,
    call_many,
    constant,
    create,
    emit,
    intrinsic,
    select,
    struct_type,
    unpack,
    vector,
)
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.targets import MatrixInstruction, Target

ALL_LANES = constant(-1)
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f"}
_TF32_BITS = 0xFFFFE000
_EVICT_FIRST, _EVICT_NORMAL = 0x12F0 << 48, 0x1000 << 48  # Hopper's policies, as createpolicy encodes them.


def ptx(
    template: str, *inputs: Val, results: Sequence[DType] = (), updates: Sequence[Val] = (), pure: bool = False
) -> list[Val]:
    """One PTX statement. Its operands are numbered through `updates` (read and written), `results` and `inputs`."""
    dtypes = [value.dtype for value in updates] + list(results)
    constraints = [f"={_CONSTRAINTS[dtype]}" for dtype in dtypes] + [_CONSTRAINTS[value.dtype] for value in inputs]
    constraints += map(str, range(len(updates)))
    attributes = {"asm_string": ir.StringAttr.get(template)}
    if not pure:
        constraints.append("~{memory}")
        attributes["has_side_effects"] = ir.UnitAttr.get()
    attributes["constraints"] = ir.StringAttr.get(",".join(constraints))
    op = create("llvm.inline_asm", [struct_type(dtypes)] if dtypes else [], [*inputs, *updates], attributes)
    return unpack(op.result, dtypes) if dtypes else []


def operand_list(start: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(start, start + count)) + "}"


def ptx_with_policy(start: str, rest: str, operands: Sequence[Val], policy: Val | None) -> None:
    """A copy, whose qualifier for an eviction policy would stand between the two parts of its text."""
    if policy is None:
        ptx(f"{start}{rest};", *operands)
    else:
        ptx(f"{start}.L2::cache_hint{rest}, ${len(operands)};", *operands, policy)


def start_copy(destination: Pointer, source: Pointer | Val, size: int, wanted: Val, policy: Val | None = None) -> None:
    """Of 4, 8 or 16 bytes to shared memory, or a fill with zeros where it is not wanted. Only 16 can pass L1 by."""
    start_partial_copy(destination, source, size, select(wanted, size, 0), policy)


def start_partial_copy(
    destination: Pointer, source: Pointer | Val, size: int, read: Val, policy: Val | None = None
) -> None:
    """Zeros follow the first `read` bytes."""
    operands = destination.address(I32), source if isinstance(source, Val) else source.address(I64), read
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    ptx_with_policy(copy, f".L2::128B [$0], [$1], {size}, $2", operands, policy)


def read_neighbour(word: Val, lane: int, group: int) -> Val:
    """From the same place in each group of neighbouring lanes, which takes no register for the lane's number."""
    return call("nvvm.shfl.sync.idx.i32", I32, ALL_LANES, word, constant(lane), constant(32 - group << 8 | 31))


class Nvptx(Isa):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._fences = itertools.count()

    def atomic_add(self, pointer: Pointer, value: Val) -> None:
        pointer.add_atomically(value, "device")

    def _thread_id(self) -> Val:
        return emit("nvvm.read.ptx.sreg.tid.x", I32)

    def workgroup_id(self) -> Val:
        return emit("nvvm.read.ptx.sreg.ctaid.x", I32)

    def barrier(self) -> None:
        intrinsic("nvvm.barrier.cta.sync.aligned.all", None, constant(0))

    def uniform(self, value: Val) -> Val:
        return value

    def any(self, condition: Val) -> Val:
        return call("nvvm.vote.any.sync", I1, ALL_LANES, condition)

    def read_lane(self, word: Val, lane: Val) -> Val:
        return call("nvvm.shfl.sync.idx.i32", I32, ALL_LANES, word, lane, constant(31))

    def swap_lanes(self, word: Val, distance: int) -> tuple[Val, Val]:
        return word, call("nvvm.shfl.sync.bfly.i32", I32, ALL_LANES, word, constant(distance), constant(31))

    def wave_maximum(self, value: Val) -> Val:
        return call("nvvm.redux.sync.max", I32, value, ALL_LANES)

    def fence_products(self) -> None:
        """ptxas reads ahead until the registers overflow. It moves no read across a warp's barrier, and no product
        across a profiler's event. Neither does anything here."""
        if self.target.read_ahead_words:
            ptx("bar.warp.sync -1;" if next(self._fences) % self.target.reads_per_fence else "pmevent 0;")

    def opaque(self, value: Val) -> Val:
        if not self.target.spares_registers or value.dtype != I32:
            return value
        return ptx("mov.b32 $0, $1;", value, results=[I32], pure=True)[0]

    def pinned(self, value: Val) -> Val:
        return ptx("", updates=[value])[0]

    def approximate(self, function: str, value: Val) -> Val:
        name = {"exp2": "ex2", "log2": "lg2"}.get(function, function)
        flush = "" if function == "tanh" else ".ftz"
        return ptx(f"{name}.approx{flush}.f32 $0, $1;", value, results=[F32], pure=True)[0]

    def bytes_of(self, word: Val) -> list[Val]:
        """From a vector, LLVM would compute on them in 16-bit registers, and extend them after each step."""
        (word,) = ptx("mov.b32 $0, $1;", word, results=[I32], pure=True)
        return [(word >> shift).to(I8) for shift in range(0, 32, 8)]

    def byte_to_f32(self, value: Val) -> Val:
        """The conversion runs at an eighth of an addition's rate. Beside 1.5 * 2^23, an f32's last bit counts ones."""
        return (value + 0x4B400000).bitcast(F32) - 1.5 * 2**23

    def _widen_native_fp8(self, word: Val) -> list[Val]:
        halves = word.to(I16), (word >> 16).to(I16)
        return [ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", half, results=[I32], pure=True)[0].bitcast(F16) for half in halves]

    def _pack_fp8(self, elements: Sequence[Val]) -> Val:
        # The first source goes to the high byte.
        halves = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
        template = f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}"
        return ptx(template, *elements, results=[I32], pure=True)[0]

    def pick_bytes(self, low: Val, high: Val, picks: Sequence[int]) -> Val:
        return call("nvvm.prmt", I32, low, high, constant(sum(pick << 4 * at for at, pick in enumerate(picks))))

    def multiply(self, instruction: MatrixInstruction, rows: Sequence[Words], columns: Words, total: Val) -> Val:
        a = [row[word] for word in range(2) for row in rows]
        if instruction.dtype != F32:
            return self._mma(instruction, a, columns, total)
        # Three tf32 products keep f32's accuracy. The running total is added outside, as the unit truncates its sums.
        (a_high, a_low), (b_high, b_low) = self._split_tf32(a), self._split_tf32(columns)
        product = total.like(0)
        for left, right in ((a_low, b_high), (a_high, b_low), (a_high, b_high)):
            product = self._mma(instruction, left, right, product)
        return total + product

    @staticmethod
    def _split_tf32(words: Words) -> tuple[Words, Words]:
        def rounded(word: Val) -> Val:
            return ptx("cvt.rna.tf32.f32 $0, $1;", word.bitcast(F32), results=[I32], pure=True)[0]

        # Rounding the largest values up would make them infinite.
        high = [select(absolute(word.bitcast(F32)) < 2.0**127, rounded(word), word & _TF32_BITS) for word in words]
        rests = [word.bitcast(F32) - part.bitcast(F32) for word, part in zip(words, high, strict=True)]
        return high, [rounded(rest.bitcast(I32)) for rest in rests]

    @staticmethod
    def _mma(instruction: MatrixInstruction, a: Words, b: Words, total: Val) -> Val:
        result, operand = instruction.op.split(".")[:2]
        suffix = {"f16": f"{result}.{result}"}.get(operand, operand)
        operands = [word.bitcast(F16) if operand == "f16" else word for word in (*a, *b)]
        name = f"nvvm.mma.m16n8k{instruction.inner}.row.col.{suffix}"
        return vector(call_many(name, [total.dtype] * 4, *operands, *total.elements()))

    def read_transposed(self, pointer: Pointer) -> Words:
        return call_many("nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16", [I32] * 4, pointer.value)

    def copy_to_shared(self, destination: Pointer, source: Pointer, wanted: Val, policy: Val | None = None) -> None:
        start_copy(destination, source, 16, wanted, policy)

    def eviction_policy(self, evicts_first: Val) -> Val:
        # Read from one lane, it is known to be uniform, as a copy needs it.
        high = select(evicts_first, _EVICT_FIRST >> 32, _EVICT_NORMAL >> 32)
        return (self.read_lane(high, constant(0)) if high.known is None else high).to(I64, signed=False) << 32

    def in_lanes(self, shared: Pointer) -> Pointer:
        """ptxas makes an illegal instruction of a copy that has both a policy and a uniform register in its address."""
        (address,) = ptx("min.u32 $0, $1, $2;", shared.address(I32), -1 - self.thread, results=[I32], pure=True)
        return Pointer(create("llvm.inttoptr", [shared.value.type], [address]).result)

    def close_copy_group(self) -> None:
        ptx("cp.async.commit_group;")

    def wait_for_copies(self, groups_left: int) -> None:
        ptx(f"cp.async.wait_group {groups_left};")

    def let_next_kernel_start(self) -> None:
        if self.target.early_launch:
            ptx("griddepcontrol.launch_dependents;")

    def wait_for_previous_kernel(self) -> None:
        if self.target.early_launch:
            ptx("griddepcontrol.wait;")
