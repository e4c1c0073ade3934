"""Builds nodes in a normal form, so that the many spellings of one mask become one expression.

Ops on selects between constants move into the selects: `(1 - cast(p)) * -1e4` becomes `select(p, 0, -1e4)`, and a
predicate that is cast to integers, multiplied by ones and cast back is that predicate again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from rockgen.core.dtypes import DTYPES, ROUNDED_FROM
from rockgen.passes.match.arithmetic import as_type, compute, limits
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.nodes import REDUCE_NODE, Node, const, index_value, load, operation, postorder

_MAX_CHOICES = 16
_ERASING = 2.0**40  # Beside this, f32 loses a score just as the 16-bit types do.
COMPARISONS = ("equal", "greater", "greater_equal")


def apply(op: str, type_: str, *args: Node) -> Node:
    if op == "select":
        return select(*args)
    if op.startswith(REDUCE_NODE):
        return operation(op, type_, *args)
    if op == "round":
        return operation(op, type_, *args) if _adds_mask(*args) else args[0]
    if on_indices := _on_indices(op, type_, args):
        return on_indices
    if all(arg.choices == 1 for arg in args) and not (op in COMPARISONS and all(arg.op == "index" for arg in args)):
        return const(compute(op, type_, *(as_type(arg.constant, arg.type) for arg in args)), type_)
    if op == "cast":
        return _cast(args[0], type_)
    if args[0].type == "i1" and op in ("and", "or", "xor", "not", "equal", "mul"):
        return _logical("and" if op == "mul" else op, *args)
    if op in ("maximum", "minimum"):
        # One clip, one node: the limit comes second, and is no range of length one.
        args = tuple(sorted((without_row_trace(arg) for arg in args), key=lambda arg: arg.constant is not None))
    return _lift(op, type_, args) or _drop_identity(op, args) or operation(op, type_, *args)


def negation(predicate: Node) -> Node:
    return apply("not", "i1", predicate)


def select(predicate: Node, then: Node, otherwise: Node) -> Node:
    if predicate.op == "not":
        predicate, then, otherwise = predicate.args[0], otherwise, then
    # Only index arithmetic is decided by ranges: a mask keeps its meaning even where it hides no key.
    is_index = any(branch.op == "index" and not branch.is_unit_range for branch in (then, otherwise))
    known = _decide(predicate) if is_index else predicate.constant
    if known is not None:
        return then if known else otherwise
    if then.op == "select" and then.args[0] is predicate:
        then = then.args[1]
    if otherwise.op == "select" and otherwise.args[0] is predicate:
        otherwise = otherwise.args[2]
    if _same(then, otherwise):
        return then
    if then.type == "i1":
        if then.constant is not None:
            return (
                _logical("or", predicate, otherwise) if then.value else _logical("and", negation(predicate), otherwise)
            )
        if otherwise.constant is not None:
            return _logical("or", negation(predicate), then) if otherwise.value else _logical("and", predicate, then)
    for condition, inner, leaf in ((predicate, then, otherwise), (negation(predicate), otherwise, then)):
        if inner.choices == 2 and leaf.choices == 1:
            test, first, second = inner.args
            if _same(second, leaf):
                return select(_logical("and", condition, test), first, leaf)
            if _same(first, leaf):
                return select(_logical("and", condition, negation(test)), second, leaf)
    return operation("select", then.type, predicate, then, otherwise)


def rebuild(root: Node, replace: Callable[[Node], Node | None], keeps_casts: bool = False) -> Node:
    """The expression with some of its nodes replaced, in normal form again. That drops the rounding of a score."""
    built: dict[Node, Node] = {}
    for node in postorder(root):
        args = tuple(built[arg] for arg in node.args)
        build = operation if keeps_casts and node.op == "cast" and node.is_float else apply
        built[node] = replace(node) or (node if args == node.args else build(node.op, node.type, *args))
    return built[root]


def substitute(root: Node, indices: Mapping[Axis, Index]) -> Node:
    """The expression over other axes."""

    def moved(node: Node) -> Node | None:
        if not node.index.terms:
            return None
        index = node.index.substitute(indices)
        return load(node.tensor, index) if node.op == "load" else index_value(index, node.type, node.value)

    return rebuild(root, moved)


def without_row_trace(node: Node) -> Node:
    return const(node.constant, node.type) if node.choices == 1 else node


def as_index(node: Node) -> Index | None:
    if node.op == "index":
        return node.index
    return Index(node.value) if node.op == "const" and not node.is_float and node.type != "i1" else None


def fits(span: tuple[int, int], type_: str) -> bool:
    low, high = limits(type_)
    return low <= span[0] and span[1] <= high


def summands(node: Node) -> tuple[Node, ...]:
    """The operands whose size carries over to a float."""
    if node.op == "select":
        return node.args[1:]
    if node.op == "mul" and all(arg.constant is None for arg in node.args):
        return tuple(arg for arg in node.args if arg.is_computed)
    if node.op in ("add", "sub", "mul", "negate", "cast", "round", "minimum", "maximum"):
        return tuple(arg for arg in node.args if arg.is_float)
    return ()


def _adds_mask(root: Node) -> bool:
    """Whether it holds a sum, not yet rounded, with a large constant or with data that may be one."""
    stack, seen = [(root, False)], set()
    while stack:
        node, is_added = entry = stack.pop()
        if entry in seen or (node.op == "round" and not is_added):
            continue
        seen.add(entry)
        if is_added and not node.args and not node.is_computed:
            sizes = abs(as_type(node.value, node.type)) if node.value is not None else None
            if sizes is None or ((sizes >= -ROUNDED_FROM) & (sizes < _ERASING)).any():
                return True
        stack += [(arg, is_added or node.op in ("add", "sub")) for arg in summands(node)]
    return False


def _same(first: Node, second: Node) -> bool:
    return first is second or (first.constant is not None and first.constant == second.constant)


def _decide(predicate: Node, depth: int = 3) -> bool | None:
    if predicate.op in ("and", "or") and depth:
        absorbing = predicate.op == "or"
        return absorbing if any(_decide(arg, depth - 1) == absorbing for arg in predicate.args) else None
    if predicate.op in ("greater", "greater_equal"):
        left, right = map(as_index, predicate.args)
        if left is not None and right is not None:
            low, high = (left - right - (predicate.op == "greater")).limits
            return True if low >= 0 else False if high < 0 else None
    return predicate.constant


def _logical(op: str, *args: Node) -> Node:
    if op == "not":
        return args[0].args[0] if args[0].op == "not" else operation("not", "i1", *args)
    if op == "equal":
        return negation(_logical("xor", *args))
    for known, other in (args, args[::-1]):
        if known.constant is not None:
            if op == "xor":
                return negation(other) if known.value else other
            return known if known.value == (op == "or") else other
    return args[0] if args[0] is args[1] and op != "xor" else operation(op, "i1", *args)


def _cast(node: Node, type_: str) -> Node:
    if node.type == type_ and not node.is_float:
        return node
    if node.type == "i1":
        return select(node, const(1, type_), const(0, type_))
    if lifted := _lift("cast", type_, (node,)):
        return lifted
    if type_ == "i1":
        return negation(apply("equal", "i1", node, const(0, node.type)))
    if node.is_float and DTYPES[type_].is_float:
        # Scores stay in f32 even where the graph rounds them.
        if (node.is_computed and DTYPES[type_].bits > 8) or node.type == type_ or DTYPES[type_].bits >= 32:
            return node
    elif DTYPES[type_].is_float and node.is_computed and DTYPES[type_].bits > 8:
        # Only an integer product is rounded, and not scores that have been through integers.
        type_ = "f32" if any(inner.is_float and inner.is_computed for inner in postorder(node)) else type_
    elif node.op == "cast" and node.args[0].type == type_ and _is_wider_integer(node.type, type_):
        return node.args[0]
    return operation("cast", type_, node)


def _lift(op: str, type_: str, args: tuple[Node, ...]) -> Node | None:
    choices = 1
    for arg in args:
        choices *= arg.choices
    if not 1 < choices <= _MAX_CHOICES:
        return None
    number = next(number for number, arg in enumerate(args) if arg.choices > 1)
    predicate, *branches = args[number].args
    return select(predicate, *(apply(op, type_, *args[:number], branch, *args[number + 1 :]) for branch in branches))


def _drop_identity(op: str, args: tuple[Node, ...]) -> Node | None:
    """A constant `index` is no identity here: with one row, it is the only trace of the row index."""
    neutral = {"add": 0, "sub": 0, "mul": 1, "minimum": math.inf, "maximum": -math.inf}.get(op)
    if neutral is None:
        return None
    if args[1].op == "const" and args[1].value == neutral:
        return args[0]
    return args[1] if op != "sub" and args[0].op == "const" and args[0].value == neutral else None


def _on_indices(op: str, type_: str, args: tuple[Node, ...]) -> Node | None:
    left, right = as_index(args[0]), as_index(args[-1])
    if left is None or right is None or all(arg.op == "const" for arg in args) or not _is_wider_integer(type_, "i1"):
        return None
    adds_row = any(arg.op == "index" and (arg.value or (arg.is_unit_range and op in ("add", "sub"))) for arg in args)
    if op in ("add", "sub"):
        result = left + right if op == "add" else left - right
    elif op == "cast":
        result = left
    elif op == "negate":
        result = left * -1
    elif op == "mul" and not (left.terms and right.terms):
        result = left * right.offset if left.terms else right * left.offset
    elif op == "intdiv" and not right.terms and right.limits[0] > 0 and left.limits[0] >= 0 and not left.nesting:
        result = left // right.offset
        # Carried through a reshape, such a quotient would turn into many divisions by run-time sizes.
        if not (is_static(left.axes) or result.is_strided):
            return None
    elif op in ("maximum", "minimum") and ((gap := left - right).terms or gap.sizes) and math.prod(gap.limits) >= 0:
        result = left if (gap.limits[0] >= 0) == (op == "maximum") else right
    else:
        return None
    return index_value(result, type_, adds_row) if fits(result.limits, type_) else None


def _is_wider_integer(type_: str, other: str) -> bool:
    return not DTYPES[type_].is_float and DTYPES[type_].bits > DTYPES[other].bits
