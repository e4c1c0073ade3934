"""The nodes of an ATen graph: their values, their arguments, and the part that each op can play in an attention."""

from __future__ import annotations

import operator
import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

SDPA = torch.ops.aten.scaled_dot_product_attention.default
OPAQUE = "rockgen_opaque"  # In a node's meta: PyTorch is to compute it, whatever its op.
STORED = "rockgen_stored"  # In a placeholder's meta, the values that a module's float mask is likely to hold.
BARRIER = "rockgen_barrier"  # In a node's meta: a gradient does not pass it as it passes the ATen op.


class Kind(Enum):
    PRODUCT = auto()
    SDPA = auto()
    VIEW = auto()  # Moves or repeats elements.
    GATHER = auto()
    CAST = auto()
    POINTWISE = auto()
    COMBINING = auto()  # Reductions, scans and concatenations.
    FACTORY = auto()
    OTHER = auto()


# The ops that PyTorch's own tags and schemas do not classify.
_NAMES = {
    Kind.PRODUCT: "bmm mm baddbmm",
    Kind.SDPA: "scaled_dot_product_attention",
    Kind.VIEW: "_unsafe_view clone repeat flip",
    Kind.GATHER: "index _unsafe_index index_select embedding gather",
    Kind.CAST: "_to_copy",
    Kind.POINTWISE: "masked_fill tril triu copy floor_divide rsub elu native_dropout",
    Kind.COMBINING: """_softmax _safe_softmax _log_softmax logsumexp sum mean max min amax amin any all cumsum cat stack
        constant_pad_nd slice_scatter select_scatter""",
    Kind.FACTORY: """arange ones zeros full eye scalar_tensor lift_fresh_copy ones_like zeros_like full_like new_ones
        new_zeros new_full fill""",
}
_MOST_AXES = 3
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def value_of(node: Any) -> Any:
    """The fake tensor or the symbolic number that a node stands for. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def example(size: Any) -> int:
    """A size in the call that is being compiled. Unlike int(), this adds no guard."""
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.has_hint() else 2


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), torch.Tensor)


def name_of(node: Node) -> str:
    """Of an ATen op, whatever its overload. One result of an op that has several goes by that op's name."""
    if (
        node.target is operator.getitem
        and node.args[1] == 0
        and name_of(node.args[0]) in ("max", "min", "native_dropout")
    ):
        return name_of(node.args[0])
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__ if is_aten else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """By their names in the op's schema, with the defaults."""
    parameters = node.target._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def kind_of(node: Node) -> Kind:
    name = name_of(node)
    if OPAQUE in node.meta:
        return Kind.OTHER
    if node.target is operator.getitem:
        return Kind.POINTWISE if name == "native_dropout" else Kind.COMBINING if name else Kind.OTHER
    if not name or not (is_tensor(node) or name in ("max", "min", "native_dropout")):
        return Kind.OTHER
    if name == "mm" and caller_of(node).lower() == "linear":
        return Kind.OTHER
    if name in ("max", "min") and len(tensor_inputs(node)) == 2:
        return Kind.POINTWISE
    if name in _KINDS:
        return _KINDS[name]
    if node.target.is_view:
        return Kind.VIEW if value_of(node).dtype == value_of(node.args[0]).dtype else Kind.OTHER
    return Kind.POINTWISE if torch.Tag.pointwise in node.target.tags else Kind.OTHER


def short_axis(node: Node) -> int | None:
    """The axis of a reduction over as few elements as a point has coordinates."""
    if name_of(node) not in ("amax", "amin", "max", "min", "sum", "all", "any") or kind_of(node) is not Kind.COMBINING:
        return None
    source = node.args[0] if node.target is operator.getitem else node
    axes, shape = arguments_of(source).get("dim"), value_of(source.args[0]).shape
    axes = [axes] if isinstance(axes, int) else axes or []
    length = shape[axes[0]] if len(axes) == 1 and len(shape) > 1 else None
    return axes[0] % len(shape) if isinstance(length, int) and 0 < length <= _MOST_AXES else None


def caller_of(node: Node) -> str:
    """The name of the function, or of the class of torch.nn, that the user's code called."""
    stack = node.meta.get("source_fn_stack")
    return getattr(stack[-1][1], "__name__", "") if stack else ""


def is_random(node: Node) -> bool:
    return bool(name_of(node)) and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def tensor_inputs(node: Node) -> list[Node]:
    return [item for item in node.all_input_nodes if is_tensor(item)]


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose elements this one reads. The first argument of some ops lends only its shape."""
    if node.target is operator.getitem:
        return [node.args[0]] if kind_of(node) is not Kind.OTHER else []
    if name_of(node) == "copy":
        return [node.args[1]]
    if kind_of(node) is Kind.FACTORY:
        return [item for item in node.args[1:] if is_tensor(item)]
    return tensor_inputs(node)


def storage_of(node: Any) -> int | None:
    value = value_of(node)
    is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return value.untyped_storage()._cdata if is_plain else None


def source_of(node: Node) -> str:
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = str(Path(__file__).parent.parent)
    frames = [frame for frame in frames if not frame[0].startswith(own)]
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else node.name
