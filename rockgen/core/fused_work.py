"""The elementwise work around an attention that its own kernels do."""

from __future__ import annotations

from dataclasses import dataclass, fields

from rockgen.core.dtypes import DType
from rockgen.core.expr import Expr
from rockgen.core.tensor_expr import TensorExpr

OPERANDS = ("queries", "keys", "values")


@dataclass(frozen=True)
class FusedWork:
    """An operand that has an expression lies in no memory: its view gives only its shape and type.

    A result's view holds the value of its expression, in which `product` is the element of O, and `row_lse` the LSE.
    """

    queries: TensorExpr | None = None
    keys: TensorExpr | None = None
    values: TensorExpr | None = None
    output: TensorExpr | None = None  # Over [B,Hq,Sq,Dv].
    lse: TensorExpr | None = None  # Over [B,Hq,Sq].

    @property
    def given(self) -> dict[str, TensorExpr]:
        return {field.name: found for field in fields(self) if (found := getattr(self, field.name))}

    @property
    def computes_cache(self) -> bool:
        return bool(self.keys or self.values)


def row_lse(dtype: DType) -> Expr:
    return Expr("lse", dtype)


def leaf_of(expression: TensorExpr | None, op: str) -> Expr | None:
    """Its `product` or its `lse`, whose type is the one that the attention rounds to."""
    return next((node for node in expression.value.nodes() if node.op == op), None) if expression else None
