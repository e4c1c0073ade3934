"""What our ops do under autograd and torch.func: they refuse a derivative of either mode, and vmap loops over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

from rockgen.errors import RockgenError

_DEVICE_KEYS = (DispatchKey.CUDA, DispatchKey.CPU)
_NO_BACKWARD = "an input of {} requires a gradient, and there is no backward pass: use torch.no_grad()"


def has_tangent(values: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value)[1] is not None for value in values)


def run_eagerly_in_forward_mode() -> None:
    """torch.compile would wrap an op's refusal in an error of its own."""
    if torch.compiler.is_dynamo_compiling() and forward_ad._current_level >= 0:
        torch._dynamo.graph_break()


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, run: Callable[[], Any], *_inputs: Any) -> Any:
        context.op_name = name
        return run()

    @staticmethod
    def backward(context: Any, *_gradients: Any) -> Any:
        raise RockgenError(_NO_BACKWARD.format(context.op_name))


def register(library: Any, name: str, real: Callable[..., Any]) -> None:
    """`real` computes the op on plain tensors. Without these rules PyTorch takes an op's derivative to be 0."""
    op, title = getattr(torch.ops.rockgen, name).default, f"torch.ops.rockgen.{name}"

    def below_autograd(keys: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys, *given, **named)

    def autograd(keys: Any, *given: Any, **named: Any) -> Any:
        keys = keys & torch._C._after_autograd_keyset
        if forward_ad._current_level >= 0 and has_tangent(tree_leaves((given, named))):
            raise RockgenError(
                f"an input of {title} has a tangent, and there is no forward-mode derivative: "
                "use rockgen.torch.scaled_dot_product_attention, which then falls back to PyTorch"
            )
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*given, **named):
            inputs = [value for value in tree_leaves((given, named)) if getattr(value, "requires_grad", False)]
            if not is_fake(inputs[0]) or torch._C._functorch.is_functorch_wrapped_tensor(inputs[0]):
                raise RockgenError(_NO_BACKWARD.format(title))
            # torch.export traces with gradients on, whether or not one will be asked for.
            return _NoBackward.apply(title, lambda: below_autograd(keys, given, named), *inputs)
        if keys.highestPriorityTypeId() in _DEVICE_KEYS:  # This saves a second trip through the dispatcher.
            return real(*given, **named)
        return below_autograd(keys, given, named)

    def vmap(info: Any, axes: Any, *given: Any, **named: Any) -> Any:
        results = [op(*_selected(given, axes, index), **named) for index in range(info.batch_size)]
        return tree_map(lambda *parts: torch.stack(parts), *results), tree_map(lambda _: 0, results[0])

    library.impl(name, torch.compiler.disable(autograd), "Autograd", with_keyset=True)
    torch.library.register_vmap(op, vmap, lib=library)


def _selected(value: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, list | tuple):
        return [_selected(*pair, index) for pair in zip(value, axis, strict=True)]
    return value if axis is None else value.select(axis, index)
