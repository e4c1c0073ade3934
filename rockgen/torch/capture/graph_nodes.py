"""The vocabulary of the graphs that Dynamo captures. They mirror the user's code, whatever the device or version."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node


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


_NAMES = {
    Kind.PRODUCT: "matmul bmm mm baddbmm einsum",
    Kind.SDPA: "scaled_dot_product_attention",
    Kind.VIEW: """view reshape view_as reshape_as transpose permute swapaxes swapdims movedim moveaxis t T mT flatten
        unflatten squeeze unsqueeze expand expand_as broadcast_to repeat tile repeat_interleave narrow select contiguous
        clone getitem""",
    Kind.GATHER: "index_select",
    Kind.CAST: "to type type_as float half bfloat16 double int long bool",
    Kind.POINTWISE: """add sub subtract rsub mul multiply truediv div divide true_divide floordiv floor_divide mod
        remainder neg abs pow sqrt rsqrt reciprocal exp exp2 log log2 tanh sigmoid floor ceil clamp clip clamp_min
        clamp_max maximum minimum where masked_fill nan_to_num isnan isinf isneginf eq ne lt le gt ge and or xor invert
        logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not tril triu dropout
        relu""",
    Kind.COMBINING: "softmax log_softmax logsumexp sum max min amax amin any all cumsum diff cat concat stack pad kron",
    Kind.FACTORY: """arange ones zeros full eye tensor scalar_tensor ones_like zeros_like full_like new_ones new_zeros
        new_full new_tensor""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "matmul")
}
_TORCH_MODULES = ("torch", "_operator", "builtins")


def value_of(node: Any) -> Any:
    """The fake tensor or the symbolic number that a node stands for. Anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def example(size: Any) -> int:
    """A size in the call that is being compiled. Unlike int(), this adds no guard."""
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.has_hint() else 2


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), torch.Tensor)


def name_of(node: Node) -> str:
    """One name for the function, the method and the operator. Empty for what is not PyTorch's."""
    if node.op == "call_method":
        name = node.target
    elif (
        node.op != "call_function"
        or (getattr(node.target, "__module__", None) or "torch").split(".")[0] not in _TORCH_MODULES
    ):
        return ""
    elif isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        namespace, _, name = str(node.target).partition(".")
        name = name.partition(".")[0] if namespace == "aten" else ""
    else:
        name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", "")
    return {"and_": "and", "or_": "or"}.get(name, name.strip("_") if name.startswith("__") else name)


def kind_of(node: Node) -> Kind:
    name = name_of(node)
    if not is_tensor(node):  # Only max and min with their indices, of which the values are taken next.
        return Kind.COMBINING if name in ("max", "min") and is_tensor(node.args[0]) else Kind.OTHER
    if written_by(node) or (name == "view" and value_of(node).dtype != value_of(node.args[0]).dtype):
        return Kind.OTHER
    if name in ("getitem", "values"):
        if not is_tensor(node.args[0]):
            is_reduced = isinstance(node.args[0], Node) and kind_of(node.args[0]) is Kind.COMBINING
            return Kind.POINTWISE if is_reduced else Kind.OTHER
        return Kind.GATHER if any(map(is_tensor, node.all_input_nodes[1:])) else Kind.VIEW
    if name in ("max", "min") and len(tensor_inputs(node)) == 2:
        return Kind.POINTWISE
    kind = _KINDS.get(name, Kind.OTHER)
    if kind is Kind.CAST and (not is_tensor(node.args[0]) or value_of(node).device != value_of(node.args[0]).device):
        # A mask that is made on the host and then moved is still a mask.
        return Kind.CAST if is_tensor(node.args[0]) and _is_made_here(node.args[0]) else Kind.OTHER
    return kind


def _is_made_here(node: Node) -> bool:
    kind = kind_of(node)
    return kind is Kind.FACTORY or (kind is not Kind.OTHER and all(map(_is_made_here, data_inputs(node))))


def tensor_inputs(node: Node) -> list[Node]:
    return [item for item in node.all_input_nodes if is_tensor(item)]


def named_arguments(node: Node, parameters: Sequence[str]) -> dict[str, Any]:
    """What the call gives, by position or by keyword. Defaults are not filled in."""
    return dict(zip(parameters, node.args, strict=False)) | node.kwargs


def template_of(node: Node) -> int | None:
    """The position of the argument that lends only its shape or its type."""
    name = name_of(node)
    position = (
        0 if name.endswith("_like") or name.startswith("new_") else 1 if name.endswith("_as") or name == "to" else None
    )
    return position if position is not None and len(node.args) > position and is_tensor(node.args[position]) else None


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose elements this one reads."""
    found: list[Node] = []
    arguments = [item for position, item in enumerate(node.args) if position != template_of(node)]
    torch.fx.map_arg((arguments, node.kwargs), found.append)
    return [item for item in dict.fromkeys(found) if is_tensor(item) or kind_of(item) is Kind.COMBINING]


def storage_of(node: Node) -> int | None:
    value = value_of(node)
    is_plain = isinstance(value, torch._subclasses.FakeTensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_plain else None


def written_by(node: Node) -> list[Node]:
    """The tensors that a node may change."""
    if node.op not in ("call_function", "call_method", "call_module"):
        return []
    name = name_of(node)
    if node.kwargs.get("out") is not None or node.op == "call_module":
        return tensor_inputs(node)
    if isinstance(node.target, torch._ops.OpOverload):
        return tensor_inputs(node) if node.target._schema.is_mutable else []
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        overloads = [getattr(node.target, overload) for overload in node.target.overloads() if "out" not in overload]
        return tensor_inputs(node) if any(overload._schema.is_mutable for overload in overloads) else []
    if not name or isinstance(node.target, torch._ops.HigherOrderOperator):
        return tensor_inputs(node)
    is_in_place = node.kwargs.get("inplace") or (node.op == "call_function" and node.target in _IN_PLACE_OPERATORS)
    if is_in_place or name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior"):
        written: list[Node] = []
        torch.fx.map_arg(node.args[:1], written.append)
        return [item for item in written if is_tensor(item)]
    return []


def remove_local_writes(graph: Any) -> None:
    """Turns `x.op_(y)` into `x.op(y)` wherever nothing but x's later users can tell."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    aliases = defaultdict(list)
    for node in position:
        aliases[storage_of(node)].append(node)
    for node in position:
        twin = _pure_twin(node)
        if twin is None or not written_by(node):
            continue
        written, now = node.args[0], position[node]
        earlier = [alias for alias in aliases[storage_of(written)] if position[alias] < now]
        is_seen = any(position.get(user, 0) > now for alias in earlier if alias is not written for user in alias.users)
        is_given = any(alias.op in ("placeholder", "get_attr") for alias in earlier)
        if is_seen or is_given or storage_of(written) is None or not _keeps_type(node):
            continue
        node.target = twin
        written.replace_all_uses_with(node, lambda user, now=now: position.get(user, 0) > now)


def _pure_twin(node: Node) -> Any:
    if node.op == "call_method" and node.target.endswith("_") and _KINDS.get(node.target[:-1]) is Kind.POINTWISE:
        return node.target[:-1]
    return _IN_PLACE_OPERATORS.get(node.target) if node.op == "call_function" else None


def _keeps_type(node: Node) -> bool:
    """Whether the pure op gives the type and the strides that the written tensor has."""
    written, *others = map(value_of, tensor_inputs(node))
    is_as_wide = all(torch.result_type(written, other) == written.dtype for other in others)
    return is_as_wide and torch._prims_common.is_contiguous(written)


def source_of(node: Node) -> str:
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = str(Path(__file__).parent.parent)
    frames = [frame for frame in frames if not frame[0].startswith(own)]
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else node.name
