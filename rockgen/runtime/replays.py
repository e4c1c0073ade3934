"""The fast path of a call on GPU tensors: guards that tell that it is like an earlier one, and then its launch.

The extents, strides and integers that have been seen to vary become symbols. The plan's numbers are expressions in
them, and a call is like the earlier one where each of those stays in its range.
"""

from __future__ import annotations

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rockgen.core.dtypes import I64
from rockgen.core.extents import Extent, symbol
from rockgen.runtime.binding import Binding, limits, must_lie_apart, overlap_in
from rockgen.runtime.host_arrays import is_torch
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.plan import Plan
from rockgen.runtime.readers import from_torch
from rockgen.runtime.script import Script, indented, listed
from rockgen.runtime.torch_calls import result_layouts, tensor_check, write_launch

Replay = Callable[[Sequence[Any], Mapping[str, Any]], list[Any] | None]
"""Takes the arguments and the keywords. Gives the results, or None and no launch for a call that misses the guards."""

Number = tuple[Any, str, int]  # An argument; "value", "shape" or "stride"; and an axis.

_MOST_GROUPS = 4096
_MOST_REPLAYS = 64
_IMMUTABLE = (type(None), bool, float, str, np.floating, np.bool_, np.dtype, type)
_ANY = 1 << 256  # An integer argument may have more than 64 bits.


class Arguments(NamedTuple):
    by_name: Mapping[Any, Any]  # In the call's order. A name may be a position.
    positional: int  # How many of them are no keywords.


@dataclass
class _Group:
    """The calls with the same keywords, the same types of arguments, and the same options."""

    replays: list[Replay] = field(default_factory=list)  # The one used last comes first. It is replaced, never changed.
    seen: dict[LoadedPlan, tuple[dict[Number, int], set[Number]]] = field(default_factory=dict)
    """By program: the numbers of its last call, and those that have changed."""


def _miss(arrays: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    return None


class Replays(dict[Hashable, tuple[Callable[[Any], Hashable], dict[Hashable, _Group]]]):
    """Those of one function. A caller tries `last`, and then `search`.

    By the keywords and the types of the arguments: what picks the options out of them, and by those the groups.
    """

    __slots__ = ("last",)
    last: Replay

    def __init__(self) -> None:
        self.last = _miss

    def clear(self) -> None:
        super().clear()
        self.last = _miss

    def search(self, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any] | None:
        values = (*arrays, *keywords.values())
        try:
            options, groups = self[(*keywords, *map(type, values))]
            group = groups[options(values)]
        except (KeyError, TypeError):
            return None
        for replay in (replays := group.replays):
            if (results := replay(arrays, keywords)) is not None:
                if replay is not replays[0]:
                    group.replays = [replay, *(other for other in replays if other is not replay)]
                self.last = replay
                return results
        return None

    def learn(self, arguments: Arguments, loaded: LoadedPlan, write: Callable[[Collection[Number]], Replay]) -> None:
        """Takes note of a call that no replay served. A program's second call shows what varies, and gets a replay."""
        keywords, values = list(arguments.by_name)[arguments.positional :], tuple(arguments.by_name.values())
        places = [place for place, value in enumerate(values) if not is_torch(value) and not _is_integer(value)]
        if not all(_is_immutable(values[place]) for place in places):  # It could change without a sign.
            return
        family = operator.itemgetter(*places) if places else len, dict[Hashable, _Group]()
        options, groups = self.setdefault((*keywords, *map(type, values)), family)
        if len(groups) >= _MOST_GROUPS:
            groups.clear()
        group, numbers = groups.setdefault(options(values), _Group()), numbers_in(arguments)
        is_first, (last, varying) = loaded not in group.seen, group.seen.get(loaded, (numbers, set()))
        varying = varying | {number for number, value in numbers.items() if last.get(number) != value}
        group.seen[loaded] = numbers, varying
        if not is_first:
            group.replays = [write(varying), *group.replays[: _MOST_REPLAYS - 1]]


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(_is_integer(item) or _is_immutable(item) for item in value)
    return isinstance(value, _IMMUTABLE) or type(value).__name__ == "dtype"  # torch's.


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def numbers_in(arguments: Arguments) -> dict[Number, int]:
    found = {(name, "value", 0): int(value) for name, value in arguments.by_name.items() if _is_integer(value)}
    for name, value in arguments.by_name.items():
        for part, numbers in (("shape", value.shape), ("stride", value.stride())) if is_torch(value) else ():
            found |= {(name, part, axis): number for axis, number in enumerate(numbers)}
    return found


class Guards:
    """What another call must have in common with this one. A subclass knows what follows from the `free` numbers.

    They come to two functions. One takes the free numbers, checks them and works out those of the launch. The other
    runs at each call: it checks all else, and asks the first about numbers that it has not seen lately.
    """

    def __init__(self, arguments: Arguments, free: Collection[Number], unread: Collection[Number] = ()) -> None:
        """Those of `free` that are `unread` have no effect."""
        self._arguments, self._numbers = arguments.by_name, numbers_in(arguments)
        self._tensors = {name: value for name, value in self._arguments.items() if is_torch(value)}
        self._variables = {name: f"v{place}" for place, name in enumerate(self._arguments)}
        self._free: dict[Number, Extent] = {
            number: symbol(f"n{place}", I64, -_ANY if number[1] == "value" else 0, _ANY)
            for place, number in enumerate(free)
            if number not in unread
        }
        self._sizes = Script(*(extent.value.name for extent in self._free.values()))
        self._each = Script("arrays", "keywords")
        self._read_arguments(arguments.positional)
        self._check_options()
        self._check_tensors(free)

    def _number(self, number: Number) -> Extent:
        return self._free.get(number, self._numbers[number])

    def _read_arguments(self, positional: int) -> None:
        each, named = self._each, list(self._variables.items())
        each.give_up_if(f"len(arrays) != {positional:d} or len(keywords) != {len(named) - positional:d}")
        reads = (f"{variable} = keywords[{each.constant(name)}]" for name, variable in named[positional:])
        each.add(f"{listed(variable for _, variable in named[:positional])} = arrays")
        each.add("try:", *indented(reads), "except KeyError: return")

    def _check_options(self) -> None:
        each = self._each
        for name, value in self._arguments.items():
            if name in self._tensors:
                continue
            own = self._variables[name]
            changes = [f"type({own}) is not {each.constant(type(value))}"]
            if isinstance(value, tuple) or (isinstance(value, float | np.floating) and value == 0):
                changes.append(f"repr({own}) != {each.constant(repr(value))}")  # (1,) == (True,), and 0.0 == -0.0.
            elif (name, "value", 0) not in self._free:
                changes.append(f"{own} != {each.constant(value)}")
            is_single = value is None or type(value) is bool
            each.give_up_if(f"{own} is not {value}" if is_single else " or ".join(changes))

    def _check_tensors(self, free: Collection[Number]) -> None:
        each, torch, names = self._each, sys.modules["torch"], defaultdict[int, list[Any]](list)
        # torch's check takes no tensor twice.
        for name, tensor in self._tensors.items():
            (own := names[id(tensor)]).append(name)
            if len(own) > 1:
                each.give_up_if(f"{self._variables[name]} is not {self._variables[own[0]]}")
        firsts = [own[0] for own in names.values()]
        layouts = [self._layout(own, free) for own in names.values()]
        check = tensor_check([self._tensors[name] for name in firsts], layouts)
        each.give_up_if(f"not {each.constant(check)}{listed(map(self._variables.__getitem__, firsts))}")
        if any(tensor.requires_grad for tensor in self._tensors.values()):
            each.give_up_if(f"{each.constant(torch.is_grad_enabled)}()")
        # No guard sees a tangent, but there is none outside a dual level.
        each.give_up_if(f"{each.constant(torch.autograd.forward_ad)}._current_level >= 0")

    def _layout(self, names: Sequence[Any], free: Collection[Number]) -> list[list[int | None]]:
        """The shape and strides of the tensor that has these names, with None for what may change."""
        tensor = self._tensors[names[0]]
        return [
            [None if all((name, part, axis) in free for name in names) else item for axis, item in enumerate(numbers)]
            for part, numbers in (("shape", tensor.shape), ("stride", tensor.stride()))
        ]

    def _address(self, name: Any) -> str:
        return self._each.variable(f"{self._variables[name]}.data_ptr()")

    def _keep_alignments(self, moduli: Mapping[Any, int]) -> None:
        """The address of each of these tensors must leave the same remainder."""
        aligned = defaultdict(list)
        for name, modulus in moduli.items():
            if remainder := self._tensors[name].data_ptr() % modulus:
                self._each.give_up_if(f"{self._address(name)} % {modulus:d} != {remainder:d}")
            elif modulus > 1:
                aligned[modulus].append(self._address(name))
        for modulus, addresses in aligned.items():
            self._each.give_up_if(" or ".join(f"{address} % {modulus:d}" for address in addresses))

    def _replay(
        self, loaded: LoadedPlan, binding: Binding, given: Sequence[Any], made: Iterable[tuple[Sequence[Extent], str]]
    ) -> Replay:
        """`given` names the plan's parameters but for the results to be `made`, each of which is a shape and a type."""
        each, sizes, plan = self._each, self._sizes, loaded.plan
        for number, low, high, _ in limits(plan, binding):
            sizes.require(number, low, high)
        pairs = must_lie_apart(plan, len(given))
        spans = [binding.nbytes[index] for index in plan.parameters[: len(given)]] if pairs else []
        derived = sizes.value((loaded.numbers(binding, sizes.applied), result_layouts(made), *spans))
        sizes.remember_quotients(derived)
        sizes.add(f"return {derived}")
        ends = [f"s{place}" for place in range(len(spans))]
        self._look_up(sizes.function(), listed(["numbers", "layouts", *ends]))
        starts, tensors = list(map(self._address, given)), [self._variables[name] for name in given]
        if pairs:
            meet = " or ".join(f"-{ends[at]} < {starts[at]} - {starts[other]} < {ends[other]}" for at, other in pairs)
            overlap = each.constant(partial(_overlap, plan)) + listed(map(listed, (tensors, starts, ends)))
            each.give_up_if(f"({meet}) and {overlap}")
        write_launch(each, loaded, starts, tensors[len(plan.arguments) :])
        return each.function()

    def _look_up(self, derive: Callable[..., Any], results: str) -> None:
        """Gives `results` what `derive` returns for the call's free numbers."""
        each = self._each
        if not self._free:
            each.add(f"{results} = {each.constant(derived)}" if (derived := derive()) else "return")
            return

        def read(name: Any, part: str, axis: int) -> str:
            own = self._variables[name]
            if part == "value":
                return own if type(self._arguments[name]) is int else f"int({own})"
            return each.variable(f"{own}.shape" if part == "shape" else f"{own}.stride()") + f"[{axis:d}]"

        lines = f"if (derived := {each.constant(derive)}(*key)) is None: return", f"{results} = derived"
        each.remember(listed(read(*number) for number in self._free), results, lines)


def _overlap(plan: Plan, tensors: Sequence[Any], addresses: Sequence[int], spans: Sequence[int]) -> bool:
    return overlap_in(plan, addresses, spans, lambda place: from_torch("", tensors[place])) is not None
