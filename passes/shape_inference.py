"""Describes the dynamic tensors of a TOSA function in terms of scalars, as the matcher and a launch need them.

    func.func @f(%q: tensor<?x?x64xf16>, %k: tensor<?x64x?xf16>) ... tosa.matmul %q, %k

becomes

    func.func @f(%q: tensor<?x?x64xf16> {rock.shape = ["arg0_dim0", "arg0_dim1", 64]},
                 %k: tensor<?x64x?xf16> {rock.shape = ["arg0_dim0", 64, "arg1_dim2"]}, %0: i32 {rock.name = ...}, ...)
    ... tosa.matmul %q, %k {rock.shape = ["arg0_dim0", "arg0_dim1", "arg1_dim2"]}

Each `?` of an argument starts as a scalar of its own. Where an op forces two sizes to be equal, one of the scalars is
replaced. What else the ops demand of the sizes goes into the function's rock.requires, which each call checks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from math import lcm, prod
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith

from rockgen.core import polynomials
from rockgen.core.extents import MAX_EXTENT, Symbolic, evaluate, largest, plain, symbol, symbols_in
from rockgen.core.polynomials import Polynomial, Size, as_extent, as_size, common_divisor, divides, highest, lowest
from rockgen.dialect import signature
from rockgen.dialect.attributes import InvalidOp, to_attribute
from rockgen.dialect.operations import integer_literal, shape_constant
from rockgen.dialect.parsing import describe_location
from rockgen.errors import RockgenError
from rockgen.passes.match.evaluate import ELEMENTWISE
from rockgen.passes.match.graph_ops import REDUCTIONS, is_pure
from rockgen.passes.specialization import specialize

MAX_LENGTH = 2**24  # Of a `?` that the signature gives no range, or of its quotient if it must be a multiple.
_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 1024
_ANY = 2**62

_Rule = Callable[[Size, Size], Size]
_DIVISIONS: dict[str, _Rule] = {
    **dict.fromkeys(("tosa.div_floor_shape", "arith.divsi", "arith.divui", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("tosa.div_ceil_shape", "arith.ceildivsi", "arith.ceildivui"), lambda a, b: (a + b - 1) // b),
    **dict.fromkeys(("tosa.mod_shape", "arith.remsi", "arith.remui"), operator.mod),
}
_ON_SIZES: dict[str, _Rule] = {
    **dict.fromkeys(("tosa.add_shape", "arith.addi"), operator.add),
    **dict.fromkeys(("tosa.sub_shape", "arith.subi"), operator.sub),
    **dict.fromkeys(("tosa.mul_shape", "arith.muli"), operator.mul),
    **dict.fromkeys(("tosa.min_shape", "arith.minsi"), polynomials.minimum),
    **dict.fromkeys(("tosa.max_shape", "arith.maxsi"), polynomials.maximum),
    **_DIVISIONS,
}
Sizes = tuple[Size, ...]


class _Learnt(Exception):
    """A scalar has been replaced, so the shapes are found anew."""


def infer_shapes(function: Any) -> None:
    """A function whose tensors are all static, or that has been through this, stays as it is.

    One whose `?` all turn out to be numbers becomes static.
    """
    if signature.REQUIRES in function.attributes or len(function.body.blocks) != 1:
        return
    varies = any(isinstance(type_, ir.IntegerType) or _is_dynamic(type_) for type_ in function.arguments.types)
    if not varies and not any(_is_dynamic(item.type) for op in function.entry_block.operations for item in op.results):
        return
    try:
        inference = _Inference(function)
        while not inference.is_done:
            with suppress(_Learnt):
                inference.run()
        is_complete = inference.is_complete()
        if varies or is_complete:
            inference.write()
        if is_complete and not signature.symbols(function):
            specialize(function, {})
    except InvalidOp as broken:
        raise RockgenError(f"{describe_location(function.location)}@{function.name.value}: {broken}") from None


def typical_extent(axis: int, rank: int) -> int:
    """What a dynamic axis is planned for."""
    return _TYPICAL_BATCH if axis == 0 and rank > 2 else _TYPICAL_LENGTH


def _is_dynamic(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType) and not type_.has_static_shape


class _Inference:
    def __init__(self, function: Any) -> None:
        self._function, self.is_done = function, False
        self._ops = [op.operation for op in function.entry_block.operations]
        self._given = signature.symbols(function)
        self._own: dict[str, Symbolic] = {}  # The scalars made here that are still in use.
        tensors = [value for value in function.arguments if isinstance(value.type, ir.RankedTensorType)]
        self._arguments = {value: self._first_shape(value, number) for number, value in enumerate(tensors)}

    def _first_shape(self, value: ir.Value, number: int) -> Sizes:
        if "shape" in signature.description(value):
            return tuple(map(as_size, signature.extents_of(value)))
        shape = list(value.type.shape)
        for axis in (axis for axis, size in enumerate(shape) if size < 0):
            name = f"{signature.description(value).get('name', f'arg{number}')}_dim{axis}"
            self._own[name] = symbol(name, low=1, high=MAX_LENGTH, typical=typical_extent(axis, len(shape)))
            shape[axis] = as_size(self._own[name])
        return tuple(shape)

    def run(self) -> None:
        self._shapes: dict[ir.Value, Sizes] = dict(self._arguments)
        self._numbers: dict[ir.Value, Sizes] = {}  # What the values of shape ops, and indices, hold.
        self._slices: dict[ir.Value, tuple[Sizes, Sizes, Sizes]] = {}  # Starts, sizes and steps.
        self._unknown: list[Any] = []  # The ops whose dynamic results have no shape.
        self._reshapes: list[tuple[Sizes, Sizes]] = []
        self._requirements: dict[tuple[Size, int, int], str] = {}
        for op in self._ops:
            self._op = op
            if op.name == "tosa.assert_equal_shape" and (sides := self._all(self._numbers.get, op.operands)):
                is_lenient = op.attributes["allow_broadcast"].value
                (self._broadcast if is_lenient else self._same)(*sides)
            elif len(op.results) != 1:
                continue
            elif not isinstance(op.result.type, ir.RankedTensorType):
                if (numbers := self._number(op)) is not None:
                    self._numbers[op.result] = numbers
            elif (shape := self._shape(op)) is not None:
                declared = (size if own < 0 else own for own, size in zip(op.result.type.shape, shape, strict=True))
                self._shapes[op.result] = self._same(tuple(declared), shape)
                for size in shape:
                    self._require(size, 0, _ANY, "would have an axis of {} elements")
            elif _is_dynamic(op.result.type):
                self._unknown.append(op)
        for source, sizes in self._reshapes:
            self._pair_up(source, sizes)
        self.is_done = True

    def is_complete(self) -> bool:
        """Whether each dynamic tensor has a shape, and goes only to ops that would take a static one too."""
        takers = (use.owner.operation for value in self._shapes if _is_dynamic(value.type) for use in value.uses)
        return not self._unknown and all(is_pure(op) or op.name in ("tensor.dim", "func.return") for op in takers)

    def _shape_of(self, value: ir.Value) -> Sizes | None:
        is_static = isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape
        return tuple(value.type.shape) if is_static else self._shapes.get(value)

    @staticmethod
    def _all(find: Callable[[ir.Value], Sizes | None], values: Sequence[ir.Value]) -> list[Sizes] | None:
        found = [sizes for value in values if (sizes := find(value)) is not None]
        return found if len(found) == len(values) else None

    def _listed(self, op: Any, attribute: str) -> Sizes:
        listed = signature.plain(op.attributes[attribute])
        if not isinstance(listed, tuple) or len(listed) != op.result.type.rank:
            raise self._error(f"must have an entry in {attribute} for each axis")
        return tuple(as_size(signature.resolve(item, self._function)) for item in listed)

    def _number(self, op: Any) -> Sizes | None:
        name, known = op.name, self._all(self._numbers.get, op.operands)
        if name == "tosa.const_shape":
            return tuple((size + 2**63) % 2**64 - 2**63 for size in op.attributes["values"])  # They come unsigned.
        if name == "arith.constant" and isinstance(op.result.type, ir.IndexType):
            return (op.attributes["value"].value,)
        if name in ("tosa.dim", "tensor.dim") and (shape := self._shape_of(op.operands[0])):
            (axis,) = (op.attributes["axis"].value,) if name == "tosa.dim" else self._numbers.get(op.operands[1], (-1,))
            return (shape[axis],) if axis in range(len(shape)) else None
        if name == "tosa.concat_shape" and known is not None:
            return sum(known, ())
        if name == "tosa.slice_shape" and (whole := self._numbers.get(op.operands[0])):
            if literals := self._all(_literal, op.operands[1:]):
                return whole[literals[0][0] :][: literals[1][0]]
        elif name in _ON_SIZES and known and (name not in _DIVISIONS or min(map(lowest, known[1])) > 0):
            # Signed, unsigned and floored division agree only from 0 on.
            if name in _DIVISIONS and name.startswith("arith."):
                self._require(known[0][0], 0, _ANY, "would divide a size of {}")
            return tuple(map(_ON_SIZES[name], *known))
        return None

    def _shape(self, op: Any) -> Sizes | None:
        name, attributes, rank = op.name, op.attributes, op.result.type.rank
        tensors = [value for value in op.operands if isinstance(value.type, ir.RankedTensorType)]
        others = [value for value in op.operands if not isinstance(value.type, ir.RankedTensorType)]
        shapes, numbers = self._all(self._shape_of, tensors), self._all(self._numbers.get, others)
        declared = self._listed(op, signature.SHAPE) if signature.SHAPE in attributes else None
        if name == "tosa.slice" and shapes and numbers:
            starts = self._listed(op, "rock.start") if "rock.start" in attributes else numbers[0]
            steps = self._listed(op, "rock.steps") if "rock.steps" in attributes else (1,) * rank
            return self._slice(op, shapes[0], starts, declared or numbers[1], steps)
        is_dynamic = any(_is_dynamic(value.type) for value in (*tensors, op.result))
        if declared or not shapes or numbers is None or not is_dynamic:
            return declared
        source = shapes[0]
        if name in ELEMENTWISE:
            return self._broadcast(*(shape for shape in shapes if len(shape) == rank and prod(shape) != 1), (1,) * rank)
        if name in REDUCTIONS:
            return tuple(1 if axis == attributes["axis"].value else size for axis, size in enumerate(source))
        match name:
            case "tosa.identity" | "tosa.reverse" | "tensor.cast" | "tosa.table" | "tosa.rescale":
                return source
            case "tosa.argmax":
                return tuple(size for axis, size in enumerate(source) if axis != attributes["axis"].value)
            case "tosa.scatter":
                self._same((*self._same(shapes[1][:1], source[:1]), shapes[1][1], source[2]), shapes[2])
                return source
            case "tosa.matmul" | "tosa.matmul_t":
                batch, depth, columns = shapes[1] if name == "tosa.matmul" else (shapes[1][n] for n in (0, 2, 1))
                self._same(source[2:], (depth,))
                return (*self._broadcast(source[:1], (batch,)), source[1], columns)
            case "tosa.transpose":
                return tuple(source[axis] for axis in attributes["perms"])
            case "tosa.reshape":
                return self._reshaped(source, numbers[0])
            case "tosa.tile":
                return None if -1 in numbers[0] else tuple(map(operator.mul, source, numbers[0]))
            case "tosa.pad" if all(isinstance(size, int) for size in numbers[0]):
                return tuple(map(sum, zip(source, numbers[0][::2], numbers[0][1::2], strict=True)))
            case "tosa.concat":
                axis = attributes["axis"].value
                rest = self._same(*(shape[:axis] + shape[axis + 1 :] for shape in shapes))
                return (*rest[:axis], sum(shape[axis] for shape in shapes), *rest[axis:])
            case "tosa.gather":
                return (*self._same(source[:1], shapes[1][:1]), shapes[1][1], source[2])
            case "tensor.collapse_shape":
                return _collapsed(source, op)
            case "tensor.expand_shape":
                (shape,) = _filled_in(op, numbers, "static_output_shape")
                self._same(source, _collapsed(shape, op))
                return shape
            case "tensor.extract_slice":
                starts, sizes, steps = _filled_in(op, numbers, "static_offsets", "static_sizes", "static_strides")
                if all(isinstance(step, int) and step > 0 for step in steps):
                    return tuple(compress(self._slice(op, source, starts, sizes, steps), _kept_axes(op)))
        return None

    def _slice(self, op: Any, source: Sizes, starts: Sizes, sizes: Sizes, steps: Sizes) -> Sizes:
        """A size of -1 takes the rest."""
        sides = list(zip(source, starts, sizes, steps, strict=True))
        sizes = tuple(whole - start if size == -1 else size for whole, start, size, _ in sides)
        for (whole, start, _, step), size in zip(sides, sizes, strict=True):
            self._require(start, 0, _ANY, "would start at {}")
            self._require(size, 1, _ANY, "would take {} elements")
            self._require(start + (size - 1) * step + 1 - whole, -_ANY, 0, "would reach {} past the end of an axis")
        self._slices[op.result] = starts, sizes, steps
        return sizes

    def _reshaped(self, source: Sizes, sizes: Sizes) -> Sizes:
        total, others = prod(source), prod(size for size in sizes if size != -1)
        if -1 in sizes:
            if lowest(others) <= 0:
                raise self._error("may have an empty axis beside its -1")
            if not divides(others, total):
                self._make_multiple(total // common_divisor(total, others), others // common_divisor(total, others))
            sizes = tuple(total // others if size == -1 else size for size in sizes)
        self._equate(total, prod(sizes))
        self._reshapes.append((source, sizes))
        return sizes

    def _pair_up(self, source: Sizes, sizes: Sizes) -> None:
        """`k.reshape(b * h, s, d)` with Q's b and s forces only a product. Its scalars are taken to agree in order."""
        before, after = (symbols_in(*map(as_extent, shape)) for shape in (source, sizes))
        pairs = zip(
            [item for item in before if item not in after], [item for item in after if item not in before], strict=False
        )
        for left, right in pairs if len(before) == len(after) and prod(source) != prod(sizes) else ():
            self._solve(as_size(left), as_size(right))

    def _broadcast(self, *shapes: Sizes) -> Sizes:
        """Only a static 1 broadcasts."""
        axes = ([(size,) for size in sizes if size != 1] for sizes in zip(*shapes, strict=True))
        return tuple(self._same(*sizes)[0] if sizes else 1 for sizes in axes)

    def _same(self, first: Sizes, *others: Sizes) -> Sizes:
        for other in others:
            for left, right in zip(first, other, strict=True):
                self._equate(left, right)
        return first

    def _equate(self, left: Size, right: Size) -> None:
        if left != right:
            self._make_exact(left - right)
            self._solve(left, right)
            self._require(left - right, 0, 0, "needs two sizes to be equal, but they differ by {}")

    def _solve(self, left: Size, right: Size) -> None:
        """Replaces a scalar, if that makes them equal."""
        shared = common_divisor(left, right)
        gap = left // shared - right // shared if lowest(shared) > 0 else left - right
        # The later of two arguments takes its size from the earlier.
        for name, scalar in reversed(self._own.items()):
            own = as_size(scalar)
            for value in (own - gap * scalar.factor, own + gap * scalar.factor):
                if scalar not in symbols_in(as_extent(value)) and lowest(value) > 0:
                    del self._own[name]
                    self._replace(name, value)

    def _make_exact(self, gap: Size) -> None:
        """`n // 12 * 12` equals n where n is a multiple of 12."""
        nodes = as_extent(gap).nodes() if isinstance(gap, Polynomial) else ()
        for quotient in (node for node in nodes if isinstance(node, Symbolic) and node.op == "floordiv"):
            size, divisor = map(as_size, quotient.args)
            if (rest := size % divisor) != 0 and divides(rest, gap):
                self._make_multiple(size // common_divisor(size, divisor), divisor // common_divisor(size, divisor))

    def _make_multiple(self, size: Size, divisor: Size) -> None:
        for name, scalar in self._own.items():
            if isinstance(divisor, int) and divides(size, as_size(scalar)) and isinstance(size, Polynomial):
                factor = lcm(scalar.factor, divisor * (as_size(scalar) // size))
                if scalar.factor < factor <= MAX_EXTENT // 2:
                    high = min(MAX_LENGTH, MAX_EXTENT // factor) * factor
                    self._own[name] = symbol(name, scalar.dtype, factor, high, max(scalar.typical, factor), factor)
                    self._replace(name, as_size(self._own[name]))

    def _replace(self, name: str, value: Size) -> None:
        scalars = {**self._given, **self._own, name: as_extent(value)}
        for argument, shape in self._arguments.items():
            self._arguments[argument] = tuple(as_size(evaluate(plain(as_extent(size)), scalars)) for size in shape)
        raise _Learnt

    def _require(self, size: Size, low: int, high: int, complaint: str) -> None:
        if highest(size) < low or lowest(size) > high:
            raise self._error(complaint.replace("{}", str(size)))
        if lowest(size) < low or (high != _ANY and highest(size) > high):
            self._requirements.setdefault(
                (size, low, high), f"{describe_location(self._op.location)}{self._op.name} {complaint}"
            )

    def _error(self, complaint: str) -> RockgenError:
        return RockgenError(f"{describe_location(self._op.location)}{self._op.name} {complaint}")

    def write(self) -> None:
        if self._unknown and any(_is_dynamic(v.type) and v not in self._shapes for v in self._ops[-1].operands):
            self._op = self._unknown[0]
            raise self._error(f"gives a {self._op.result.type} whose sizes do not follow from the arguments' axes")
        self._write_signature()
        for op in self._ops:
            if op.name == "tensor.extract_slice" and op.result in self._slices:
                self._respell_slice(op)
            elif len(op.results) == 1 and op.result in self._shapes:
                signature.declare_shape(op.result, list(map(as_extent, self._shapes[op.result])))
                self._cut_shape_operands(op)
        for op in reversed(self._ops):
            holds_sizes = len(op.results) == 1 and op.result in self._numbers
            is_unused = (holds_sizes or is_pure(op)) and not any(list(result.uses) for result in op.results)
            if is_unused or (op.name == "tosa.assert_equal_shape" and self._all(self._numbers.get, op.operands)):
                op.erase()

    def _respell_slice(self, op: Any) -> None:
        """As the tosa.slice that the matcher reads with dynamic sizes, and a reshape that drops its unit axes."""
        (starts, sizes, steps), type_ = self._slices[op.result], op.result.type
        shape = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]
        attributes = {"rock.start": to_attribute(list(map(as_extent, starts))), "rock.steps": to_attribute(steps)}
        with ir.InsertionPoint(op), op.location:
            operands = [op.operands[0], _shape_placeholder(starts), _shape_placeholder(sizes)]
            whole = ir.RankedTensorType.get(shape, type_.element_type)
            sliced = ir.Operation.create("tosa.slice", [whole], operands, attributes).result
            result = ir.Operation.create("tosa.reshape", [type_], [sliced, _shape_placeholder(self._shapes[op.result])])
        signature.declare_shape(sliced, list(map(as_extent, sizes)))
        signature.declare_shape(result.result, list(map(as_extent, self._shapes[op.result])))
        op.result.replace_all_uses_with(result.result)

    def _cut_shape_operands(self, op: Any) -> None:
        """They would keep alive the tensors whose dims they read. Attributes say the same now."""
        if op.result in self._slices and not all(isinstance(size, int) for size in self._slices[op.result][0]):
            op.attributes["rock.start"] = to_attribute(list(map(as_extent, self._slices[op.result][0])))
        for number, value in enumerate(op.operands):
            if value in self._numbers and value.owner.operation.name not in ("tosa.const_shape", "arith.constant"):
                with ir.InsertionPoint(op), op.location:
                    op.operands[number] = _placeholder(self._numbers[value], value.type)

    def _write_signature(self) -> None:
        function = self._function
        arguments = [dict(_entries(function, "arg", number)) for number in range(len(function.arguments))]
        for value, shape in self._arguments.items():
            if _is_dynamic(value.type):
                arguments[value.arg_number].setdefault(signature.SHAPE, list(map(as_extent, shape)))
        requirements = []
        for scalar in self._own.values():
            function.entry_block.add_argument(ir.Type.parse(scalar.dtype.name), function.location)
            arguments.append(signature.scalar_entry(scalar))
        for name, scalar in (self._given | self._own).items():
            if isinstance(scalar, Symbolic) and not scalar.dtype.is_float:
                limits = f"from {scalar.low} to {scalar.high}"
                requirements.append([name, scalar.low, scalar.high, f"{name} must be {limits}, got {{}}"])
                if (factor := scalar.factor) > 1:
                    rest = ["-", name, ["*", ["floordiv", name, factor], factor]]
                    requirements.append([rest, 0, 0, f"{name} must be a multiple of {factor}, but is {{}} past one"])
        if signature.CONDITIONS in function.attributes:
            requirements += map(list, signature.requirements(function, signature.CONDITIONS))
            del function.attributes[signature.CONDITIONS]
        requirements += [[as_extent(size), low, high, text] for (size, low, high), text in self._requirements.items()]
        results = [dict(_entries(function, "res", number)) for number in range(len(function.type.results))]
        for entry, value in zip(results, self._ops[-1].operands, strict=True):
            if _is_dynamic(value.type) and value in self._shapes:
                entry.setdefault(signature.SHAPE, [largest(as_extent(size), 0) for size in self._shapes[value]])
        type_ = ir.FunctionType.get(list(function.arguments.types), function.type.results)
        written = {
            "function_type": type_,
            "arg_attrs": arguments,
            "res_attrs": results,
            signature.REQUIRES: requirements,
        }
        for name, item in written.items():
            function.attributes[name] = to_attribute(item)


def _collapsed(shape: Sequence[Size], op: Any) -> Sizes:
    return tuple(prod(shape[axis] for axis in group) for group in signature.plain(op.attributes["reassociation"]))


def _filled_in(op: Any, numbers: Sequence[Sizes], *attributes: str) -> list[Sizes]:
    """These lists of the op, with its index operands in the dynamic places."""
    given, dynamic = iter(numbers), ir.ShapedType.get_dynamic_size()
    return [tuple(next(given)[0] if size == dynamic else size for size in op.attributes[name]) for name in attributes]


def _kept_axes(op: Any) -> list[bool]:
    """A tensor.extract_slice may drop axes of size 1."""
    rest, kept = list(op.result.type.shape), []
    for size in op.attributes["static_sizes"]:
        kept.append(size != 1 or rest[:1] == [1])
        rest = rest[kept[-1] :]
    return kept


def _entries(function: Any, kind: str, number: int) -> list[tuple[str, Any]]:
    entries = function.attributes.get(f"{kind}_attrs")
    return [] if entries is None else [(item.name, item.attr) for item in entries[number]]


def _literal(value: ir.Value) -> Sizes | None:
    content = integer_literal(value)
    return None if content is None else tuple(content)


def _placeholder(sizes: Sizes, type_: ir.Type) -> ir.Value:
    """A constant that verifies in place of these sizes."""
    if isinstance(type_, ir.IndexType):
        return arith.constant(type_, sizes[0] if isinstance(sizes[0], int) else 1)
    return _shape_placeholder(sizes)


def _shape_placeholder(sizes: Sizes) -> ir.Value:
    return shape_constant([size if isinstance(size, int) else 1 for size in sizes])
