"""Prints the values of `tensor_ops` as a TOSA function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rockgen.core import extents
from rockgen.core.polynomials import as_extent
from rockgen.frontends.tensor_ops import ELIDED, Value, is_static, postorder, type_text


def _plain_size(size: Any) -> extents.Plain:
    return extents.plain(as_extent(size))


def place(line: int, column: int) -> str:
    """The location of an op in the source's own text, which messages give with the source's name."""
    return f'"-":{line}:{column}'


class Function:
    """What the results need, in a normal form: values are numbered as they are first used, and equal ops are one.

    `plain` writes a dynamic extent in the names of the function's scalars.
    """

    def __init__(
        self, arguments: Sequence[Value], results: Sequence[Value], plain: Callable[[Any], Any] = _plain_size
    ) -> None:
        self._arguments, self._results, self._plain = arguments, results, plain
        self.numbers = {value: number for number, value in enumerate(arguments)}
        self._ops: dict[str, Value] = {}
        for value in postorder(results, self.numbers):
            if value.op == "tosa.identity":  # It changes only the signedness.
                self.numbers[value] = self.numbers[value.operands[0]]
            else:
                first = self._ops.setdefault(self._line(value), value)
                self.numbers[value] = self.numbers.get(first, len(arguments) + len(self._ops) - 1)

    def text(
        self,
        name: str,
        locate: Callable[[Value], str],
        names: Sequence[str] = (),
        scalars: Mapping[str, str] | None = None,
        attributes: str = "",
    ) -> str:
        """`name` is as MLIR spells it, with its visibility and `@`, and `locate` gives what stands in a `loc()`.

        `names` are those of the arguments and then the results. With them, the signature describes each shape, and
        `scalars` has the further attributes of each size that those shapes name.
        """
        border = [*self._arguments, *self._results]
        types = [self._described(value, names[at] if names else None) for at, value in enumerate(border)]
        signature = [f"%v{at}: {types[at]} loc({locate(value)})" for at, value in enumerate(self._arguments)]
        signature += [f'%{size}: i64 {{rock.name = "{size}", {more}}}' for size, more in (scalars or {}).items()]
        head = f"func.func {name}({', '.join(signature)}) -> ({', '.join(types[len(self._arguments) :])})"
        head += f" attributes {{{attributes}}}" * bool(attributes)
        body = "".join(f"  %v{self.numbers[value]} = {op} loc({locate(value)})\n" for op, value in self._ops.items())
        return f"{head} {{\n{body}  return {self._uses(self._results)} : {_types(self._results)}\n}}"

    @property
    def elided(self) -> dict[int, Any]:
        """The elements that the text leaves out, by the number of their op in the body."""
        return {at: value.given for at, value in enumerate(self._ops.values()) if ELIDED in value.attributes}

    def plain(self, sizes: Any) -> Any:
        return list(map(self.plain, sizes)) if isinstance(sizes, tuple) else self._plain(sizes)

    def _described(self, value: Value, name: str | None) -> str:
        entries = ["rock.unsigned"] * value.type.is_unsigned
        if name is not None:
            entries += [f"rock.name = {json.dumps(name)}", f"rock.shape = {json.dumps(self.plain(value.shape))}"]
        return _types([value]) + f" {{{', '.join(entries)}}}" * bool(entries)

    def _uses(self, values: Sequence[Value]) -> str:
        return ", ".join(f"%v{self.numbers[value]}" for value in values)

    def _line(self, value: Value) -> str:
        has_shape = value.op == "rock.iota" or (value.dtype is not None and not all(map(is_static, value.shape)))
        named = value.extents | ({"rock.shape": value.shape} if has_shape else {})
        attributes = [value.attributes] * bool(value.attributes)
        attributes += [f"{name} = {json.dumps(self.plain(extent))}" for name, extent in named.items()]
        head = f'"{value.op}"({self._uses(value.operands)}) {{{", ".join(attributes)}}}'
        return f"{head} : ({_types(value.operands)}) -> {_types([value])}"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(type_text(value.shape, value.dtype) for value in values)
