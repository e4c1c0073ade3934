"""Follows an attention's users to the tensors that hold its output and its log-sum-exp."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from rockgen.core.polynomials import Size
from rockgen.passes.match.evaluate import ELEMENTWISE, MAX_NESTING, Evaluator
from rockgen.passes.match.graph_ops import REDUCTIONS, Element, is_pure, position_in_user
from rockgen.passes.match.index import Axis, Index, flatten, unflatten
from rockgen.passes.match.nodes import Node
from rockgen.passes.match.softmax_proof import Softmax
from rockgen.passes.match.tensors import KERNEL_FLOATS, Tensor

_ON_OUTPUT = ("tosa.cast", "tosa.mul", "tosa.select")


@dataclass(frozen=True)
class EarlyUsers:
    """The ops before the second product that depend on a tensor."""

    # Those that the product depends on in turn. They keep the original tensor.
    feeding: frozenset[Any] = frozenset()
    # The others, which must move behind the attention.
    moving: tuple[Any, ...] = ()


class Copies:
    """The tensors that hold the same values as one before them."""

    def __init__(self, evaluate: Evaluator, anchor: Tensor, key: Axis, dead: set[Any]) -> None:
        self._evaluate, self._anchor, self._key, self._dead = evaluate, anchor, key, dead

    def of_product(self, position: Index) -> Element:
        product = self._evaluate(self._anchor, position)
        return self._last_copy((self._anchor, position), lambda node: node is product, frozenset())

    def _holds(self, element: Element, test: Callable[[Node], bool], size: Size) -> bool:
        tensor, position = element
        if tensor.size != size or tensor.type not in KERNEL_FLOATS or not position.is_strided:
            return False
        return tensor.op.block == self._anchor.op.block and test(self._evaluate(*element))

    def _last_copy(self, element: Element, test: Callable[[Node], bool], ignored: frozenset[Any]) -> Element:
        """Goes on through the views, casts and guards that are a result's only use."""
        best = element
        while len(users := [user for user in self._users(element[0]) if user not in ignored]) == 1:
            step = self._step(element, users[0], _ON_OUTPUT)
            if step is None or not test(self._evaluate(*step)):
                break
            element = step
            if self._holds(element, test, best[0].size):
                best = element
        return best

    def _users(self, tensor: Tensor) -> list[Any]:
        users = dict.fromkeys(use.owner.operation for use in tensor.value.uses)
        return [user for user in users if user not in self._dead]

    def _step(self, element: Element, op: Any, through: Iterable[str]) -> Element | None:
        source, position = element
        user = source.graph.tensor(op.results[0]) if len(op.results) == 1 else None
        if user is None or position.nesting > MAX_NESTING:
            return None
        if (moved := position_in_user(user, source, position)) is not None:
            return user, moved
        if user.producer in through and user.size == source.size:
            return user, position
        if user.producer in REDUCTIONS:
            coordinates = unflatten(position, source.shape)
            if coordinates[op.attributes["axis"].value] == self._key.index:
                return user, flatten(coordinates, user.shape)
        return None


class Results(Copies):
    def __init__(self, evaluate: Evaluator, softmax: Softmax, anchor: Tensor, key: Axis, dead: set[Any]) -> None:
        super().__init__(evaluate, anchor, key, dead)
        self._softmax = softmax

    def output(self, position: Index) -> Element | None:
        is_output = self._softmax.is_output
        for element in self._reachable([(self._anchor, position)], _ON_OUTPUT):
            if self._holds(element, is_output, self._anchor.size):
                return self._last_copy(element, is_output, frozenset())
        return None

    def lse(self, rows: Size) -> tuple[Element, EarlyUsers] | None:
        seeds = list(self._evaluate.origins[self._softmax.score])
        for element in self._reachable(seeds, ELEMENTWISE):
            if self._holds(element, self._softmax.is_lse, rows) and (early := self._early_users(element[0])):
                element = self._last_copy(element, self._softmax.is_lse, early.feeding)
                early = self._early_users(element[0])
                if early and any(user not in early.feeding for user in self._users(element[0])):
                    return element, early
        return None

    def _reachable(self, seeds: list[Element], through: Iterable[str]) -> Iterator[Element]:
        """The elements that derive from the seeds and still mean something to the softmax."""
        queue, seen = deque(seeds), {tensor for tensor, _ in seeds}
        while queue:
            element = queue.popleft()
            yield element
            for user in self._users(element[0]):
                step = self._step(element, user, through)
                if step and step[0] not in seen and self._softmax.meaning(self._evaluate(*step)) is not None:
                    seen.add(step[0])
                    queue.append(step)

    def _early_users(self, tensor: Tensor) -> EarlyUsers | None:
        """None if one of them cannot be moved."""
        anchor = self._anchor.op
        early: dict[Any, None] = {}
        values = [tensor.value]
        while values:
            for use in values.pop().uses:
                user = use.owner.operation
                if user.block != anchor.block:
                    return None
                if user not in early and user.is_before_in_block(anchor):
                    if not is_pure(user):
                        return None
                    early[user] = None
                    values += user.results
        feeding, stack = {anchor}, [anchor]
        while stack:
            for value in stack.pop().operands:
                producer = value.owner.operation if isinstance(value, ir.OpResult) else None
                if producer in early and producer not in feeding:
                    feeding.add(producer)
                    stack.append(producer)
        return EarlyUsers(frozenset(feeding), tuple(user for user in early if user not in feeding))
