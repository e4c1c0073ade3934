"""--compile-ahead: tests compile as usual, but no kernel runs and no reference is computed.

Results then mean nothing, so no assertion fails: a test goes on to its end, and caches every program that it will need.
"""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

import numpy as np

from rockgen.program import resources
from rockgen.runtime import launcher
from rockgen.verify import reference

_TESTS = Path(__file__).parents[1]


class _Unchecked(ast.NodeTransformer):
    """An assertion still evaluates its condition, which may compile. So it evaluates all parts of that."""

    def visit_Assert(self, node):
        return ast.copy_location(ast.Expr(self._whole(node.test)), node)

    def _whole(self, node):
        match node:
            case ast.BoolOp(ast.And(), parts) | ast.Call(ast.Name("all"), [ast.List(parts)]):
                return ast.List(list(map(self._whole, parts)), ast.Load())
            case ast.Call(ast.Name("all"), [ast.GeneratorExp(item, loops)]):
                return ast.ListComp(self._whole(item), loops)
        return node


class _Loader(SourceFileLoader):
    def get_code(self, fullname):
        tree = _Unchecked().visit(ast.parse(self.get_data(self.path), self.path))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if path else None
        if spec is None or not spec.has_location or _TESTS not in Path(spec.origin).parents:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


def _nothing(*arguments, **keywords):
    return ()


def _clear_results(adapter, owner, binding, memory):
    """They start as NaN, which a test's own arithmetic might not take."""
    adapter.counters, count = None, len(owner.plan.arguments)
    for result in memory[count:]:
        result[...] = 0


def start():
    sys.meta_path.insert(0, _Finder)
    launcher.OnEmulator._execute = launcher.RoundTrip._execute = _clear_results
    reference.Head.row_groups = resources.ptxas_resources = _nothing
    for name in filter(lambda name: name.startswith("assert_"), np.testing.__all__):
        setattr(np.testing, name, _nothing)


def start_test():
    """Only some tests import torch."""
    if torch := sys.modules.get("torch"):
        torch.testing.assert_close = _nothing
