"""Scalar expressions: one element of a tensor, as a function of its coordinates."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from rockgen.core.dtypes import DTYPES
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.tensors import Tensor

REDUCE_NODE = "reduce "  # Starts the op of a reduction along a kernel's columns. The op that combines two follows.
_Key = TypeVar("_Key", bound=Hashable)
_Result = TypeVar("_Result")


class Node:
    """An interned expression: equal expressions are one object.

    `op` is the name of a TOSA elementwise op, or one of the leaves: `const` (holds `value`), `index` (holds `index`),
    `load` (`tensor` at the row-major position `index`) and `score` (the product of Q and K). lookups.py
    adds `lookup`, and roundings.py `round`, which rounds to its type a value of at most ROUNDED_FROM.
    """

    def __init__(self, op: str, type_: str, args: tuple[Node, ...], value: Any, index: Index, tensor: Any) -> None:
        self.op, self.type, self.args, self.value, self.index = op, type_, args, value, index
        self.tensor: Tensor = tensor
        self.axes: frozenset[Axis] = index.axes.union(*(arg.axes for arg in args))
        is_load = op == "load"
        is_contraction = is_load and value is None and tensor.producer.startswith(("tosa.matmul", "tosa.reduce_"))
        # Not known when compiling.
        is_given = op == "score" or (is_load and value is None) or bool(index.sizes)
        self.is_runtime: bool = is_given or any(arg.is_runtime for arg in args)
        # Derived from a product or a reduction, as scores and all parts of a softmax are.
        self.is_computed: bool = op == "score" or is_contraction or any(arg.is_computed for arg in args)
        self.has_score: bool = op == "score" or any(arg.has_score for arg in args)
        # Every load can be a view.
        self.is_strided: bool = (index.is_strided or not is_load) and all(arg.is_strided for arg in args)
        # How many leaves it has as a tree of selects between constants, or 0 if it is no such tree.
        self.choices: int = int(op == "const" or (op == "index" and not index.terms and not index.sizes))
        if op == "select" and args[1].choices and args[2].choices:
            self.choices = args[1].choices + args[2].choices

    @property
    def is_float(self) -> bool:
        return DTYPES[self.type].is_float

    @property
    def is_array(self) -> bool:
        """Whether all its values can be listed when compiling."""
        return not self.is_runtime and is_static(self.axes)

    @property
    def constant(self) -> Any:
        """Its value if it is the same everywhere, else None."""
        if self.choices != 1:
            return None
        return self.value if self.op == "const" else self.index.offset

    @property
    def is_unit_range(self) -> bool:
        return self.op == "index" and self.index == _NOWHERE


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_lock = threading.Lock()
_NOWHERE = Index()


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held it."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def _intern(key: Hashable, *fields: Any) -> Node:
    with _lock:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node(*fields)
    return node


def operation(op: str, type_: str, *args: Node) -> Node:
    return _intern((op, type_, *map(id, args)), op, type_, args, None, _NOWHERE, None)


def const(value: Any, type_: str) -> Node:
    value = float(value) if DTYPES[type_].is_float else bool(value) if type_ == "i1" else int(value)
    return _intern(("const", type_, repr(value)), "const", type_, (), value, _NOWHERE, None)


def index_value(index: Index, type_: str, adds_row: bool = False) -> Node:
    """With one row, the row index is a range of length one. `adds_row`, its `value`, tells that one was added."""
    return _intern(("index", type_, index, adds_row), "index", type_, (), adds_row, index, None)


def load(tensor: Tensor, position: Index) -> Node:
    """Its `value` holds the flat elements of a constant."""
    return _intern(
        ("load", id(tensor), tensor.content is None, position),
        "load",
        tensor.type,
        (),
        tensor.content,
        position,
        tensor,
    )


def postorder(*roots: Node) -> Iterator[Node]:
    """Each node once, after its arguments."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))


def recurse(step: Callable[[_Key], Generator[_Key, _Result, _Result]], key: _Key, memo: dict[_Key, _Result]) -> _Result:
    """Memoised recursion of any depth: `step` yields a key where it would call itself, and is sent the result."""
    if key in memo:
        return memo[key]
    stack = [(key, step(key))]
    result: Any = None
    while stack:
        try:
            wanted = stack[-1][1].send(result)
        except StopIteration as done:
            result = memo[stack.pop()[0]] = done.value
            continue
        result = memo.get(wanted)
        if wanted not in memo:
            stack.append((wanted, step(wanted)))
    return result
