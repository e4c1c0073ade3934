"""What our ops do under autograd and torch.func: each has a rule for its gradient, forward mode is refused, and vmap
loops. Without these PyTorch takes an op's derivative to be 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from rockgen.errors import RockgenError
from rockgen.torch import targeting

_DEVICE_KEYS = (DispatchKey.CUDA, DispatchKey.CPU)


class NoGradient(Exception):
    """The message says what has none."""


class Derivative(NamedTuple):
    """How one call of an op is differentiated. The functions hold no tensors, as hooks must see all that is saved."""

    tensors: dict[str, Any]
    forward: Callable[[dict[str, Any]], Sequence[Any]]
    """Takes the tensors. It may give more results than the op, for `backward` to read."""
    backward: Callable[[dict[str, Any], Sequence[Any], Sequence[Any], list[str]], dict[str, Any]]
    """Takes the tensors, the results, their gradients or Nones, and the names of the tensors that want a gradient."""
    returned: Callable[[Sequence[Any]], Any] = tuple
    """Makes the op's results of those."""
    reads_results: bool = True


def has_tangent(values: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value)[1] is not None for value in values)


def needs_gradient(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return False


def run_eagerly_in_forward_mode() -> None:
    """torch.compile would wrap an op's refusal in an error of its own."""
    if torch.compiler.is_dynamo_compiling() and forward_ad._current_level >= 0:
        torch._dynamo.graph_break()


class Rockgen(torch.autograd.Function):
    """The node of any of our ops. PyTorch names it RockgenBackward."""

    @staticmethod
    def forward(context: Any, derivative: Derivative, *tensors: Any) -> Any:
        # As in PyTorch's own ops, the transforms around this one still record.
        is_nested = torch._C._are_functorch_transforms_active()
        with torch._C._AutoDispatchBelowAutograd():
            named = dict(zip(derivative.tensors, tensors, strict=True))
            if is_nested:
                with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                    results = derivative.forward(named)
            else:
                results = derivative.forward(named)
        context.names, context.rule = list(named), targeting.carried(derivative.backward)
        context.set_materialize_grads(False)
        context.save_for_backward(*map(_savable, tensors), *(results if derivative.reads_results else ()))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        names, saved = context.names, context.saved_tensors
        wanted = [name for name, needs in zip(names, context.needs_input_grad[1:], strict=True) if needs]
        found = {}
        if any(gradient is not None for gradient in gradients):
            found = context.rule(dict(zip(names, saved, strict=False)), saved[len(names) :], gradients, wanted)
        return None, *(found.get(name) if name in wanted else None for name in names)


def _savable(tensor: Any) -> Any:
    """A model may keep a mask that it made in inference mode. PyTorch's attention saves none, and so takes it."""
    if not tensor.is_inference():
        return tensor
    stored = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return stored.clone().expand(tensor.shape)


def recorded(derivative: Derivative) -> Any:
    """Function.apply would enter the transforms of torch.func anew, but an op's kernel is already inside one."""
    with enable_single_level_autograd_function():
        results = super(torch.autograd.Function, Rockgen).apply(derivative, *derivative.tensors.values())
    return derivative.returned(results)


def refusing(run: Callable[[], Any], inputs: Sequence[Any], message: str) -> Derivative:
    """For a call whose gradient nobody may come to ask for. `run` gives a list of results."""

    def refuse(*_: Any) -> Any:
        raise RockgenError(message)

    tensors = {str(number): tensor for number, tensor in enumerate(inputs)}
    return Derivative(tensors, lambda _: run(), refuse, list, reads_results=False)


def register(library: Any, name: str, real: Callable[..., Any], rule: Callable[..., Derivative]) -> None:
    """`real` computes the op on plain tensors. `rule` takes the op's arguments, and may raise NoGradient."""
    op, title = getattr(torch.ops.rockgen, name).default, f"torch.ops.rockgen.{name}"

    def below_autograd(keys: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys, *given, **named)

    def without_gradient(reason: NoGradient, keys: Any, given: Sequence[Any], named: dict[str, Any]) -> Derivative:
        message = f"an input of {title} requires a gradient, but {reason}: use torch.no_grad()"
        inputs = [value for value in tree_leaves((given, named)) if getattr(value, "requires_grad", False)]
        if not is_fake(inputs[0]) or torch._C._functorch.is_functorch_wrapped_tensor(inputs[0]):
            raise RockgenError(message)
        # torch.export traces with gradients on, whether or not one will be asked for.
        with torch.no_grad():
            leaves, structure = tree_flatten(below_autograd(keys, given, named))
        return refusing(lambda: leaves, inputs, message)._replace(returned=structure.unflatten)

    def autograd(keys: Any, *given: Any, **named: Any) -> Any:
        keys = keys & torch._C._after_autograd_keyset
        if forward_ad._current_level >= 0 and has_tangent(tree_leaves((given, named))):
            raise RockgenError(
                f"an input of {title} has a tangent, and there is no forward-mode derivative: "
                "use rockgen.torch.scaled_dot_product_attention, which then falls back to PyTorch"
            )
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*given, **named):
            try:
                derivative = rule(*given, **named)
            except NoGradient as reason:
                derivative = without_gradient(reason, keys, given, named)
            return recorded(derivative)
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
