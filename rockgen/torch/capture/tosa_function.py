"""A captured attention as a TOSA function of PyTorch's size symbols. Its text is the key of a cached match."""

from __future__ import annotations

import sympy  # type: ignore[import-untyped]

from rockgen.frontends.tensor_ops import Value, is_static, postorder
from rockgen.frontends.tosa_text import Function
from rockgen.torch.capture.sizes import Symbols, plain_extent

_TYPICAL = 4096


class SymbolicFunction:
    """Symbols are numbered as they are first used, as values are. Each op's location has its number."""

    def __init__(self, result: Value, symbols: Symbols) -> None:
        values = postorder([result])
        extents = [extent for value in values for extent in value.shape if value.dtype]
        extents += [item for value in values for item in sympy.flatten(value.extents.values())]
        by_input, dynamic = list(symbols.nodes).index, (extent for extent in extents if not is_static(extent))
        self.symbols = list(dict.fromkeys(s for item in dynamic for s in sorted(item.free_symbols, key=by_input)))
        self.names = {symbol: f"n{number}" for number, symbol in enumerate(self.symbols)}
        arguments = [value for value in values if value.op == "argument"]
        function = Function(arguments, [result], lambda extent: plain_extent(extent, self.names))
        self.numbers, self.plain = function.numbers, function.plain
        scalars = {name: _limits(symbol, symbols) for symbol, name in self.names.items()}
        names = [*(f"v{number}" for number in range(len(arguments))), "out"]
        self.text = function.text("@attention", lambda value: f'"{self.numbers[value]}"', names, scalars)


def _limits(symbol: sympy.Symbol, symbols: Symbols) -> str:
    (low, high), factor = symbols.limits(symbol), symbols.factors.get(symbol, 1)
    return f"rock.range = [{low}, {high}], rock.typical = {min(max(_TYPICAL, low), high)}, rock.multiple_of = {factor}"
