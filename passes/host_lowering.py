"""Lowers the ops that no kernel takes for the CPU, with upstream's passes: from TOSA to linalg, and on to llvm."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from rockgen.core.dtypes import DTYPES, ROUNDED_FROM
from rockgen.dialect.operations import all_ops, run_pipeline
from rockgen.dialect.parsing import describe_location
from rockgen.errors import RockgenError

MAX_ELEMENTS_POWER, MAX_SPLAT_POWER = 32, 28

_TO_LINALG = (
    "func.func(tosa-to-scf,tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith{include-apply-rescale=true},"
    "tosa-to-tensor),canonicalize,cse"
)
_BUFFERIZE = (
    "convert-elementwise-to-linalg,convert-tensor-to-linalg,empty-tensor-to-alloc-tensor,"
    "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map "
    "allow-return-allocs-from-loops},"
    "buffer-results-to-out-params{modify-public-functions},buffer-deallocation-pipeline,"
    "convert-bufferization-to-memref"
)
_TO_LLVM = (
    "convert-linalg-to-loops,expand-strided-metadata,lower-affine,convert-scf-to-cf,"
    "arith-expand{include-bf16},convert-math-to-llvm,convert-math-to-libm,finalize-memref-to-llvm,"
    "convert-func-to-llvm{use-bare-ptr-memref-call-conv},convert-arith-to-llvm,convert-index-to-llvm,"
    "convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)
_RUNNABLE = {"affine", "arith", "builtin", "bufferization", "cf", "func", "index", "linalg", "math", "memref", "scf"}
_RUNNABLE |= {"tensor", "ub"}
_FLOAT_CASTS = ("arith.extf", "arith.truncf", "arith.convertf")
_INTEGER_TO_FLOAT = ("arith.sitofp", "arith.uitofp")


def to_linalg(module: ir.Module) -> None:
    for op in all_ops(module):
        if op.name == "tosa.cast":
            _cast_through_f32(op)
    run_pipeline(module, _TO_LINALG)
    for op in all_ops(module):
        if op.name.partition(".")[0] not in _RUNNABLE or op.name == "func.call":
            raise RockgenError(f"{describe_location(op.location)}'{op.name}' cannot be run on the host")
        for result in op.results:
            _check_size(op, result.type)


def _cast_through_f32(cast: ir.Operation) -> None:
    """Upstream has no cast between two floats of one width."""
    source, result = cast.operands[0].type, cast.result.type
    kinds = {source.element_type, result.element_type}
    if len(kinds) == 2 and all(isinstance(kind, ir.FloatType) for kind in kinds) and _width(source) == _width(result):
        with cast.location, ir.InsertionPoint(cast):
            wide = ir.RankedTensorType.get(result.shape, ir.F32Type.get())
            cast.operands[0] = _create("tosa.cast", wide, cast.operands[0])


def _check_size(op: ir.Operation, type_: ir.Type) -> None:
    if not isinstance(type_, ir.RankedTensorType) or not type_.has_static_shape:
        return
    # LLVM spells out a splat element by element.
    is_splat = op.name == "arith.constant" and getattr(op.attributes["value"], "is_splat", False)
    if prod(type_.shape) > 2 ** (power := MAX_SPLAT_POWER if is_splat else MAX_ELEMENTS_POWER):
        raise RockgenError(
            f"{describe_location(op.location)}{type_} is too large for an op outside the kernels, with over "
            f"2^{power} elements; make it an argument, or see in --emit=rock why no kernel takes it"
        )


def to_llvm(module: ir.Module) -> int:
    """Returns the most bytes that the function allocates at once.

    Afterwards it takes a plain pointer per argument, and then one per result.
    """
    for op in all_ops(module):
        if op.name == "arith.constant" and str(op.result.type).endswith("xi1>"):
            _inline_resource(op)
    run_pipeline(module, _BUFFERIZE)
    held = peak = 0
    for op in all_ops(module):
        if op.name == "memref.alloc":
            held += _bytes_of(op.result.type)
            peak = max(peak, held)
        elif op.name == "memref.dealloc":
            held = max(held - _bytes_of(op.operands[0].type), 0)
        elif op.name == "memref.copy":
            _copy_with_loops(op)
    run_pipeline(module, _TO_LLVM)
    return peak


def _bytes_of(memref: ir.Type) -> int:
    width = getattr(memref.element_type, "width", 64)
    return prod(memref.shape) * -(-width // 8) if memref.has_static_shape else 0


def _copy_with_loops(copy: ir.Operation) -> None:
    """A strided memref.copy calls into a runtime library that torch-mlir does not ship."""
    element = copy.operands[0].type.element_type
    with copy.location:
        loops = ir.Operation.create(
            "linalg.copy",
            operands=list(copy.operands),
            attributes={"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1])},
            regions=1,
            ip=ir.InsertionPoint(copy),
        )
        block = loops.regions[0].blocks.append(element, element)
        ir.Operation.create("linalg.yield", operands=[block.arguments[0]], ip=ir.InsertionPoint(block))
    copy.erase()


def _inline_resource(constant: ir.Operation) -> None:
    """The translation to LLVM refuses a resource of i1, and the bindings show a resource's bytes only in print."""
    if isinstance(constant.attributes["value"], ir.DenseElementsAttr):
        return
    alone = ir.Module.create()
    constant.clone(ip=ir.InsertionPoint(alone.body))
    if blob := re.search(r'"0x[0-9A-F]{8}([0-9A-F]*)"', str(alone)):
        values = np.frombuffer(bytes.fromhex(blob[1]), np.uint8) != 0
        constant.attributes["value"] = ir.DenseElementsAttr.get(values.reshape(constant.result.type.shape))


def widen(module: ir.Module, wide: ir.FloatType, keep_casts: bool, quantises: bool = False) -> None:
    """Moves a function on linalg to wider floats, and to signless integers, which is all that the later passes take.

    Upstream sums in the element type, where a bf16 sum of ones stops at 256. So host ops compute in at least f32, and
    round only where the graph casts and where a result leaves. The reference computes in f64. Both round a 16-bit
    elementwise sum or cast that is as low as a masked score, as kernels do. With `quantises`, the reference
    also rounds where the graph casts to fp8.
    """
    ops = all_ops(module)
    cast_to = [op.result.type if op.name in _FLOAT_CASTS + _INTEGER_TO_FLOAT else None for op in ops]
    low_to = [op.result.type if _may_add_mask(op) else None for op in ops]
    for op in ops:
        for value in [*op.results, *(arg for region in op.regions for block in region for arg in block.arguments)]:
            value.set_type(_widened(value.type, wide))
    for op, narrow in zip(ops, low_to, strict=True):
        if narrow is not None:
            _round_if_low(op, narrow)
    # The last op is the module itself.
    for op, original in zip(ops[:-1], cast_to, strict=False):
        with op.location, ir.InsertionPoint(op):
            if op.name == "func.func":
                signature = op.attributes["function_type"].value
                sides = ([_widened(side, wide) for side in sides] for sides in (signature.inputs, signature.results))
                op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))
            elif op.name == "arith.constant":
                _widen_constant(op)
            elif original is not None:
                rounds = keep_casts or (quantises and _width(original) == 8)
                _rebuild_cast(op, original if rounds else op.results[0].type)


def _may_add_mask(op: ir.Operation) -> bool:
    if op.name not in ("arith.addf", "arith.subf", "arith.truncf") or op.parent.name != "linalg.generic":
        return False
    return _width(op.result.type) == 16 and "reduction" not in str(op.parent.attributes["iterator_types"])


def _round_if_low(op: ir.Operation, narrow: ir.Type) -> None:
    value, uses = op.result, [(use.owner, use.operand_number) for use in op.result.uses]
    with op.location, ir.InsertionPoint.after(op):
        rounded = _convert(_convert(_convert(value, ir.F32Type.get()), narrow), value.type)
        is_low = arith.cmpf(arith.CmpFPredicate.OLE, value, arith.constant(value.type, ROUNDED_FROM))
        chosen = arith.select(is_low, rounded, value)
    for user, number in uses:
        user.operands[number] = chosen


def _widened(type_: ir.Type, wide: ir.FloatType) -> ir.Type:
    if isinstance(type_, ir.RankedTensorType):
        return ir.RankedTensorType.get(type_.shape, _widened(type_.element_type, wide))
    if isinstance(type_, ir.FloatType) and type_.width < wide.width:
        return wide
    return ir.IntegerType.get_signless(type_.width) if isinstance(type_, ir.IntegerType) else type_


def _create(name: str, type_: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, results=[type_], operands=list(operands), attributes=attributes).result


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _widen_constant(op: ir.Operation) -> None:
    value, wanted = op.attributes["value"], op.result.type
    if value.type == wanted or not isinstance(getattr(wanted, "element_type", wanted), ir.FloatType):
        return
    if isinstance(value, ir.FloatAttr):
        op.attributes["value"] = ir.FloatAttr.get(wanted, value.value)
    elif isinstance(value, ir.DenseElementsAttr) and value.is_splat:
        element = ir.FloatAttr.get(wanted.element_type, value.get_splat_value().value)
        op.attributes["value"] = ir.DenseElementsAttr.get_splat(wanted, element)
    else:
        _replace(op, _create("arith.extf", wanted, _create("arith.constant", value.type, value=value)))


def _rebuild_cast(op: ir.Operation, rounded_to: ir.Type) -> None:
    value, wanted = op.operands[0], op.result.type
    if op.name in _INTEGER_TO_FLOAT:
        value = _create(op.name, wanted, value)
    if op.name != "arith.extf" and rounded_to != wanted:
        if _width(rounded_to) >= 16:
            value = _convert(_convert(value, wanted), rounded_to)
        elif (dtype := DTYPES.get(str(rounded_to))) is not None:
            value = _rounded_to_fp8(_convert(value, ir.F64Type.get()), dtype.limits)
        else:
            raise RockgenError(f"{describe_location(op.location)}a cast to {rounded_to} cannot be run on the host")
    _replace(op, _convert(value, wanted))


def _rounded_to_fp8(value: ir.Value, limits: Any) -> ir.Value:
    """Of an f64 in range. Upstream has no such cast, so this adds a number whose last bit is the fp8's last."""
    i64, f64 = ir.IntegerType.get_signless(64), value.type
    power = arith.bitcast(f64, arith.andi(arith.bitcast(i64, value), arith.constant(i64, 0x7FF << 52)))
    power = arith.maximumf(power, arith.constant(f64, float(limits.smallest_normal)))
    large = arith.mulf(power, arith.constant(f64, 1.5 * 2.0 ** (52 - limits.nmant)))
    return arith.subf(arith.addf(value, large), large)


def _width(type_: ir.Type) -> int:
    return getattr(type_, "element_type", type_).width


def _convert(value: ir.Value, wanted: ir.Type) -> ir.Value:
    if value.type == wanted:
        return value
    return _create("arith.extf" if _width(value.type) < _width(wanted) else "arith.truncf", wanted, value)
