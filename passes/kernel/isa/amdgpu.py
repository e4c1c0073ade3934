"""The operations of CDNA and RDNA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import rocdl

from rockgen.core.dtypes import BF16, F16, F32, I1, I8, I16, I32, I64, INTEGER_OF_SIZE, DType
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer, bits_type, pointer_type
from rockgen.passes.kernel.ir.values import (
    FALSE,
    TRUE,
    Val,
    call,
    call_many,
    constant,
    create,
    emit,
    fma,
    int_attribute,
    intrinsic,
    ir_type,
    struct_type,
    unpack,
    vector,
)
from rockgen.passes.kernel.isa.base import Isa, Words, from_words, to_words
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.target import SIMDS

BUFFER_RESOURCE = 8
_ARITHMETIC = 0x406  # In sched.barrier's mask: vector, scalar and transcendental instructions.
# LLVM takes an asyncmark for a call that may use all of these. The first brings the hidden arguments, among them a
# hostcall buffer, for which HIP needs PCIe atomics.
_UNUSED_INPUTS = ("implicitarg-ptr", "dispatch-ptr", "dispatch-id", "queue-ptr")


def _through_assembly(value: Val, constraints: str, **attributes: ir.Attribute) -> Val:
    attributes |= {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get(constraints)}
    return emit("llvm.inline_asm", value.dtype, value, length=value.length, **attributes)


def _shared_dots(mnemonic: str, row: Words, columns: Words, total: Val) -> Val:
    """As assembly, since LLVM would leave each DPP move an instruction of its own.

    Its side effects keep it out of branches, where the lanes that it reads might be inactive.
    """
    count, words = total.length, len(row)
    lines = (
        f"{mnemonic}_dpp ${at}, ${count + word}, ${count + words + word} row_share:{at} row_mask:0xf bank_mask:0xf"
        for word in range(words)
        for at in range(count)
    )
    constraints = ["=&v"] * count + ["v"] * (2 * words) + [str(at) for at in range(count)]
    attributes = {
        "asm_string": ir.StringAttr.get("\n\t".join(lines)),
        "constraints": ir.StringAttr.get(",".join(constraints)),
        "has_side_effects": ir.UnitAttr.get(),
    }
    dtypes = [total.dtype] * count
    op = create("llvm.inline_asm", [struct_type(dtypes)], [*columns, *row, *total.elements()], attributes)
    return vector(unpack(op.result, dtypes))


def _deep_wmma(instruction: MatrixInstruction, a: Val, b: Val, total: Val) -> Val:
    """gfx1250's. The constants say that integers are signed, and that nothing is negated, reused or clamped."""
    if instruction.dtype == I8:
        operands = (TRUE, a, TRUE, b, total, FALSE, FALSE, FALSE)
        return call(instruction.op, I32, *operands, length=total.length)
    return call(instruction.op, F32, a, b, constant(0, I16), total, FALSE, FALSE, length=total.length)


class AmdGpu(Isa):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        attributes = [f'"amdgpu-no-{name}"' for name in _UNUSED_INPUTS]
        # With several waves on a SIMD, LLVM would set half of each one's registers aside for accumulators wherever it
        # cannot prove that none is needed, as around an asyncmark.
        kernel = ir.InsertionPoint.current.block.owner
        if (
            target.max_registers > target.registers
            and kernel.attributes["known_block_size"][0] > SIMDS * target.wave_size
        ):
            attributes.append('["amdgpu-agpr-alloc", "0"]')
        self._kernel, self._attributes = kernel, attributes
        self._add_attributes()

    def _add_attributes(self, *attributes: str) -> None:
        self._attributes += attributes
        self._kernel.attributes["llvm.passthrough"] = ir.Attribute.parse(f"[{', '.join(self._attributes)}]")

    def leave_matrix_unit_to_products(self) -> None:
        if self.target.wave_size == 64:  # Only an MFMA holds these up.
            if self.target.packed_f32:
                self._add_attributes('["target-features", "-packed-fp32-ops"]')
            self.target = replace(self.target, packed_f32=False, dot_products=())

    def set_priority(self, level: int) -> None:
        intrinsic("amdgcn.s.setprio", None, constant(level, I16))

    def atomic_add(self, pointer: Pointer, value: Val) -> None:
        """Without these promises LLVM loops over a compare-and-swap, as it must where the chip has no such add."""
        promises = "no_fine_grained_memory", "no_remote_memory", "ignore_denormal_mode"
        pointer.add_atomically(value, "agent", *(f"rocdl.{promise}" for promise in promises))

    def _thread_id(self) -> Val:
        return emit("rocdl.workitem.id.x", I32)

    def workgroup_id(self) -> Val:
        return emit("rocdl.workgroup.id.x", I32)

    def barrier(self) -> None:
        create("amdgpu.lds_barrier")

    def uniform(self, value: Val) -> Val:
        return value if value.known is not None else emit("rocdl.readfirstlane", I32, value)

    def any(self, condition: Val) -> Val:
        return ~emit("rocdl.ballot", INTEGER_OF_SIZE[self.target.wave_size // 8], condition).equals(0)

    def read_lane(self, word: Val, lane: Val) -> Val:
        return emit("rocdl.ds_bpermute", I32, lane * 4, word)

    def swap_lanes(self, word: Val, distance: int) -> tuple[Val, Val]:
        if distance not in self.target.lane_swaps:
            return super().swap_lanes(word, distance)
        if self.target.wave_size == 32:
            straight = constant(0x76543210), constant(0xFEDCBA98)
            return word, call("amdgcn.permlanex16", I32, word, word, *straight, FALSE, FALSE)
        low, high = call_many(f"amdgcn.permlane{distance}.swap", [I32, I32], word, word, FALSE, FALSE)
        return low, high

    def approximate(self, function: str, value: Val) -> Val:
        return emit("rocdl.log" if function == "log2" else f"rocdl.{function}", F32, value)

    def _widen_native_fp8(self, word: Val) -> list[Val]:
        return [call("amdgcn.cvt.pk.f32.fp8", F32, word, constant(high, I1), length=2) for high in (False, True)]

    def _pack_fp8(self, elements: Sequence[Val]) -> Val:
        # Each instruction keeps the other half of its register, so the first may start from anything.
        low = call("amdgcn.cvt.pk.fp8.f32", I32, *elements[:2], elements[0].bitcast(I32), FALSE)
        return call("amdgcn.cvt.pk.fp8.f32", I32, *elements[2:], low, TRUE)

    def _pack_exactly(self, pair: Val, dtype: DType) -> Words:
        if (pair.dtype, dtype) == (F32, F16):
            return [emit("rocdl.cvt.pkrtz", F16, *pair.elements(), length=2).bitcast(I32)]
        return super()._pack_exactly(pair, dtype)

    def pick_bytes(self, low: Val, high: Val, picks: Sequence[int]) -> Val:
        return call("amdgcn.perm", I32, high, low, constant(int.from_bytes(bytes(picks), "little")))

    def multiply(self, instruction: MatrixInstruction, rows: Sequence[Words], columns: Words, total: Val) -> Val:
        if instruction.op.startswith("v_"):
            return _shared_dots(instruction.op, rows[0], columns, total)
        a, b = (self._matrix_operand(instruction, words) for words in (columns, rows[0]))
        if instruction.op.startswith("amdgcn."):
            return _deep_wmma(instruction, a, b, total)
        if instruction.op == "fma":
            return fma(a, b, total)
        if ".scale." in instruction.op:  # Formats and scales of 0 make it the plain e4m3 instruction.
            name = instruction.op.replace("rocdl", "amdgcn")
            return call(name, F32, a, b, total, *[constant(0)] * 6, length=total.length)
        attributes: dict[str, ir.Attribute] = {}
        if ".mfma." in instruction.op:
            no_broadcast = ir.Attribute.parse("#rocdl<mfma_perm_b none>")
            attributes = {"cbsz": int_attribute(0), "abid": int_attribute(0), "blgp": no_broadcast}
        elif instruction.dtype == I8:
            attributes = {"signA": ir.BoolAttr.get(True), "signB": ir.BoolAttr.get(True)}
        return emit(instruction.op, total.dtype, a, b, total, length=total.length, **attributes)

    @staticmethod
    def _matrix_operand(instruction: MatrixInstruction, words: Words) -> Val:
        """The intrinsics type their operands by the generation that brought them."""
        is_mfma = ".mfma." in instruction.op
        takes_bf16 = (is_mfma and len(words) == 4) or instruction.op.startswith("amdgcn.")
        if instruction.dtype.size == 1:
            return from_words(words, I64) if is_mfma and len(words) == 2 else vector(words)
        if instruction.dtype == BF16 and not takes_bf16:
            return from_words(words, I16)
        return from_words(words, instruction.dtype)

    def read_transposed(self, pointer: Pointer) -> Words:
        if self.target.wave_size == 32:
            return to_words(emit("rocdl.ds.load.tr16.b128", I16, pointer.value, length=8))
        return to_words(emit("rocdl.ds.read.tr16.b64", I16, pointer.value, length=4))

    def pack_probabilities(self, elements: Sequence[Val], dtype: DType, may_truncate: bool) -> Words:
        if dtype == F32 or dtype in self.target.packed_conversions or (dtype == F16 and not may_truncate):
            return self.pack(elements, dtype)
        pairs = zip(elements[::2], elements[1::2], strict=True)
        if dtype == F16:
            return [emit("rocdl.cvt.pkrtz", F16, low, high, length=2).bitcast(I32) for low, high in pairs]
        # A bf16 is the top half of an f32. Adding half a unit first rounds it, and leaves exp2's NaN a NaN.
        half_unit = 0 if may_truncate else 0x8000
        return [
            self.pick_bytes(low.bitcast(I32) + half_unit, high.bitcast(I32) + half_unit, (2, 3, 6, 7))
            for low, high in pairs
        ]

    def sums_packed(self, dtype: DType) -> bool:
        return dtype in self.target.dot_products or (dtype == F16 and dtype not in self.target.packed_conversions)

    def add_packed(self, total: Val, word: Val, dtype: DType) -> Val:
        if dtype not in self.target.dot_products:  # A v_fma_mix reads either half. By a known 1 it would not be made.
            one = _through_assembly(constant(1, F32), "=s,0")
            return reduce(lambda total, half: fma(half.to(F32), one, total), word.bitcast(F16).elements(), total)
        name = "amdgcn.fdot2" if dtype == F16 else "amdgcn.fdot2.f32.bf16"
        return call(name, F32, word.bitcast(dtype), constant(1, dtype, 2), total, FALSE)

    def fence_schedule(self) -> None:
        intrinsic("amdgcn.sched.barrier", None, constant(0))

    def fence_products(self) -> None:
        intrinsic("amdgcn.sched.barrier", None, constant(_ARITHMETIC))

    def opaque(self, value: Val) -> Val:
        return _through_assembly(value, "=v,0")

    def pinned(self, value: Val) -> Val:
        return _through_assembly(value, "=v,0", has_side_effects=ir.UnitAttr.get())

    def wait_for_reads(self, values: Sequence[Val]) -> None:
        """LLVM drops the barrier's own wait where it stands beside one for copies, at the head of a loop."""
        texts = {"asm_string": "", "constraints": ",".join("v" * len(values))}
        attributes = {name: ir.StringAttr.get(text) for name, text in texts.items()}
        create("llvm.inline_asm", [], values, attributes | {"has_side_effects": ir.UnitAttr.get()})

    def factor_pair(self, factor: Val) -> tuple[Val, Val]:
        if not self.target.pairs_need_two_banks:
            return factor, factor
        # Neighbouring registers are in different banks.
        pair = self.opaque(vector([factor, factor]))
        return pair[0], pair[1]

    def _buffer(self, base: Pointer, size: Val) -> ir.Value:
        # LLVM may compute the size with a vector instruction, and would then loop over the lanes' descriptors.
        size = self.uniform(size)
        operands = [base.value, constant(0, I16), size.to(I64, signed=False), constant(self.target.buffer_flags)]
        return create("rocdl.make.buffer.rsrc", [pointer_type(BUFFER_RESOURCE)], operands).result

    def load_in_range(self, base: Pointer, size: Val, offsets: Sequence[Val], width: int) -> list[Val]:
        resource = self._buffer(base, size)
        dtype, length = bits_type(width)
        loaded = (
            rocdl.RawPtrBufferLoadOp(
                ir_type(dtype, length), resource, offset.value, constant(0).value, aux=int_attribute(0)
            )
            for offset in offsets
        )
        return [Val(load.result, dtype, length) for load in loaded]

    def copy_in_range(self, base: Pointer, size: Val, offsets: Sequence[Val], destinations: Sequence[Pointer]) -> None:
        """The async form leaves the wait to us. After the plain one, LLVM waits before any read of LDS."""
        resource, width, zero = self._buffer(base, size), constant(VECTOR_BYTES), constant(0)
        for offset, destination in zip(offsets, destinations, strict=True):
            operands = (resource, destination.value, width, offset, zero, zero, zero)
            intrinsic("amdgcn.raw.ptr.buffer.load.async.lds", None, *operands)

    def copy_to_shared(self, destination: Pointer, source: Pointer, wanted: Val, policy: Val | None = None) -> None:
        with when(wanted):
            zero = constant(0)
            intrinsic("amdgcn.global.load.async.to.lds.b128", None, source.value, destination.value, zero, zero)
        with when(~wanted):
            destination.store(constant(0, I32, VECTOR_BYTES // 4))

    def close_copy_group(self) -> None:
        intrinsic("amdgcn.asyncmark", None)

    def wait_for_copies(self, groups_left: int) -> None:
        intrinsic("amdgcn.wait.asyncmark", None, constant(groups_left, I16))
