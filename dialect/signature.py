"""What a function's signature says of its dynamic tensors and of the scalars that size them.

func.func @f(%k: tensor<?x64xf16> {rock.name = "k", rock.shape = ["keys", 64], rock.strides = ["step", 1]},
             %keys: i32 {rock.name = "keys", rock.range = [0, 1024], rock.typical = 512}, ...)
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DTYPES, I32, I64
from rockgen.core.extents import OPERATORS, Extent, Plain, Symbolic, highest, lowest, symbol
from rockgen.core.polynomials import normalised
from rockgen.core.views import Layout
from rockgen.dialect.attributes import InvalidOp, read_layout, require, to_attribute
from rockgen.dialect.operations import producer

SHAPE, REQUIRES = "rock.shape", "rock.requires"
CONDITIONS = "rock.conditions"  # A front end's own part of rock.requires, to which shape inference adds the rest.


def plain(attribute: ir.Attribute) -> Any:
    """Arrays as tuples, and numbers and strings as themselves."""
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(plain, attribute))
    return getattr(attribute, "value", attribute)


def enclosing_function(value: ir.Value) -> Any:
    op = value.owner.owner if isinstance(value, ir.BlockArgument) else value.owner.operation.parent
    return op.operation if op is not None and op.operation.name == "func.func" else None


def entry(function: Any, kind: str, number: int) -> dict[str, Any]:
    """The rock.* attributes of an argument ("arg") or a result ("res"), without their prefix."""
    entries = function.attributes.get(f"{kind}_attrs") if function is not None else None
    if entries is None or number >= len(entries):
        return {}
    named = (item for item in entries[number] if item.name.startswith("rock."))
    return {item.name.removeprefix("rock."): plain(item.attr) for item in named}


def description(value: ir.Value) -> dict[str, Any]:
    """The signature's entry for an argument, or for a value that the function returns."""
    if isinstance(value, ir.BlockArgument):
        return entry(enclosing_function(value), "arg", value.arg_number)
    for use in value.uses:
        if use.owner.operation.name == "func.return":
            return entry(enclosing_function(value), "res", use.operand_number)
    return {}


def scalar(value: ir.Value) -> Symbolic:
    """A scalar argument. An f32 has a name only."""
    fields = description(value) if isinstance(value, ir.BlockArgument) else {}
    require(isinstance(fields.get("name"), str), "a scalar must be an argument of the function, with a rock.name")
    limit = 2**63 if str(value.type) == "i64" else 2**31
    bounds = fields.get("range", (-limit, limit - 1))
    require(isinstance(bounds, tuple) and len(bounds) == 2, f"the rock.range of {fields['name']} must be [low, high]")
    numbers = fields.get("typical", bounds[0]), *bounds, fields.get("multiple_of", 1)
    require(
        all(type(number) is int for number in numbers) and numbers[1] <= numbers[0] <= numbers[2] and numbers[3] > 0,
        f"{fields['name']} needs a rock.typical inside its rock.range, and a positive rock.multiple_of",
    )
    typical, low, high, factor = numbers
    return symbol(fields["name"], DTYPES.get(str(value.type), I32), low, high, typical, factor)


def scalar_entry(scalar: Symbolic) -> dict[str, Any]:
    """The attributes of the argument that `scalar` reads."""
    if scalar.dtype.is_float:
        return {"rock.name": scalar.value.name}
    return {
        "rock.name": scalar.value.name,
        "rock.range": [scalar.low, scalar.high],
        "rock.typical": scalar.typical,
        "rock.multiple_of": scalar.factor if scalar.factor > 1 else None,
    }


def requirements(function: Any, attribute: str = REQUIRES) -> tuple[Any, ...]:
    """Each (expression, low, high, complaint) that a call checks."""
    listed = plain(function.attributes[attribute]) if attribute in function.attributes else ()
    items: Any = listed if isinstance(listed, tuple) else [None]
    for item in items:
        is_valid = isinstance(item, tuple) and list(map(type, item[1:])) == [int, int, str]
        require(is_valid, f"each of {attribute} must be [expression, low, high, message]")
        resolve(item[0], function)
    return listed


def add_requirement(function: Any, expression: Plain, low: int, high: int, complaint: str) -> None:
    function.attributes[REQUIRES] = to_attribute([*requirements(function), (expression, low, high, complaint)])


def derived(function: Any) -> dict[str, Any]:
    """The expressions that the function's rock.derived gives a name, so that a launch evaluates them once."""
    named = function.attributes.get("rock.derived") if function is not None else None
    return {item.name: plain(item.attr) for item in named} if isinstance(named, ir.DictAttr) else {}


def symbols(function: Any) -> dict[str, Extent]:
    """The named scalars and the derived expressions."""
    arguments = function.regions[0].blocks[0].arguments if function is not None else ()
    scalars = [value for value in arguments if not isinstance(value.type, ir.ShapedType)]
    named = {name: scalar(value) for value in scalars if (name := description(value).get("name"))}
    return named | {name: resolve(name, function) for name in derived(function)}


def derive(function: Any, stem: str, expression: ir.Attribute) -> str:
    """Adds an expression to rock.derived, and returns its name."""
    entries = {item.name: item.attr for item in function.attributes.get("rock.derived", ())}
    taken = {*entries, *(entry(function, "arg", at).get("name") for at in range(len(function.opview.arguments)))}
    name = next(name for number in count() if (name := f"{stem}{number or ''}") not in taken)
    function.attributes["rock.derived"] = ir.DictAttr.get({**entries, name: expression})
    return name


def resolve(expression: Any, function: Any, sees_derived: bool = True) -> Extent:
    """An integer, a scalar's name, or [operator, left, right]."""
    match expression:
        case int():
            return expression
        case str() if function is not None:
            for number, attributes in enumerate(function.attributes.get("arg_attrs", ())):
                if "rock.name" in attributes and plain(attributes["rock.name"]) == expression:
                    argument = function.regions[0].blocks[0].arguments[number]
                    if isinstance(argument.type, ir.IntegerType):
                        return scalar(argument)
            if sees_derived and expression in derived(function):
                value = resolve(derived(function)[expression], function, sees_derived=False)
                if not isinstance(value, Symbolic):
                    return value
                return symbol(expression, I64, value.low, value.high, value.typical, value.factor)
            raise InvalidOp(f"the function has no integer argument named '{expression}'")
        case (str(name), left, right) if name in OPERATORS:
            left, right = resolve(left, function, sees_derived), resolve(right, function, sees_derived)
            require(not name.endswith("div") or lowest(right) > 0, f"the divisor {right} may not be positive")
            return OPERATORS[name](left, right)
    raise InvalidOp(f"{expression} is no integer, scalar name or [operator, left, right]")


def layout_of(op: Any) -> Layout:
    """Of a rock.view or a rock.place."""
    return read_layout(op.attributes, lambda item: resolve(plain(item), enclosing_function(op.results[0])))


def size_of(value: Any) -> Extent | None:
    """The extent that a rock.size holds. None for any other value."""
    op = producer(value, "rock.size")
    return None if op is None else resolve(plain(op.attributes["value"]), enclosing_function(value))


def declare_shape(value: ir.Value, shape: Sequence[Extent]) -> None:
    """Of an op's only result, if that is dynamic."""
    if not value.type.has_static_shape:
        value.owner.attributes[SHAPE] = to_attribute(shape)


def declared_shape(value: ir.Value) -> Any:
    """The rock.shape of the op whose result it is, else that in the signature."""
    if isinstance(value, ir.OpResult) and SHAPE in value.owner.attributes:
        return plain(value.owner.attributes[SHAPE])
    return description(value).get("shape")


def described(value: ir.Value, field: str) -> tuple[Extent, ...] | None:
    """A tensor's rock.shape or rock.strides in the signature."""
    expressions = description(value).get(field)
    if expressions is None:
        return None
    require(
        isinstance(expressions, tuple) and len(expressions) == value.type.rank,
        f"rock.{field} must have an entry for each axis of {value.type}",
    )
    extents = tuple(resolve(expression, enclosing_function(value)) for expression in expressions)
    require(all(lowest(extent) >= 0 for extent in extents), f"rock.{field} must not be negative, got {list(extents)}")
    return extents


def extents_of(value: ir.Value) -> tuple[Extent, ...]:
    """A ranked tensor's shape. A dynamic extent that nothing describes stays negative, as MLIR has it."""
    shape = tuple(value.type.shape)
    if value.type.has_static_shape:
        return shape
    if isinstance(value, ir.OpResult) and SHAPE in value.owner.attributes:
        listed = declared_shape(value)
        require(isinstance(listed, tuple) and len(listed) == len(shape), f"{SHAPE} does not fit {value.type}")
        extents = tuple(normalised(resolve(item, enclosing_function(value))) for item in listed)
    elif computed := producer(value, "rock.bound"):
        inputs = computed.inputs
        return extents_of(inputs[0]) if inputs and inputs[0].type.shape == value.type.shape else shape
    else:
        extents = described(value, "shape") or _implied_shape(value) or shape
    fits = all(
        size < 0 or size == highest(extent) == lowest(extent) for size, extent in zip(shape, extents, strict=True)
    )
    require(fits, f"rock.shape {list(extents)} does not fit {value.type}")
    return extents


def _implied_shape(value: ir.Value) -> tuple[Extent, ...] | None:
    """A view has its layout's, and an attention's results have the batch and the rows of its Q."""
    if view := producer(value, "rock.view"):
        found = layout_of(view).shape if {"sizes", "strides"} <= set(view.attributes) else ()
        return tuple(map(normalised, found)) if len(found) == value.type.rank else None
    op = producer(value, "rock.attention", "rock.gridwise_attention", "rock.linear_attention")
    queries = op.operands[0].type if op and len(op.operands) else None
    if not isinstance(queries, ir.RankedTensorType) or queries.rank != 4 or value.type.rank < 3:
        return None
    shape = list(value.type.shape)
    shape[0], _, shape[-1 if value.result_number else -2], _ = extents_of(op.operands[0])
    return tuple(shape)


def tensor_type(shape: Sequence[Extent], element_type: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size if isinstance(size, int) else dynamic for size in shape], element_type)
