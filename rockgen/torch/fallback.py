"""What our kernels cannot take, and how that is said."""

from __future__ import annotations

import logging
import weakref
from typing import Any

import torch
from torch.autograd import forward_ad

from rockgen.passes.targets import TARGETS
from rockgen.torch.custom_ops import FLOATS
from rockgen.torch.gradient_rules import missing_gradient
from rockgen.torch.transforms import has_tangent, needs_gradient

GRADIENTS = "it needs gradients, but {}"
TANGENTS = "it needs a forward-mode derivative, and rockgen has none"
TRANSFORMED = "it is under a transform of torch.func"

log = logging.getLogger("rockgen")
_said: set[tuple[str, int]] = set()


class Declined(Exception):
    """An attention that stays with PyTorch. The message says why."""


def refusal(query: Any, *others: Any) -> str | None:
    """Why no kernel can take these tensors. `others` start with K and V if there are any, and some may be None."""
    is_transformed = torch._C._are_functorch_transforms_active()
    # A transform's wrapper or a tracer's fake tensor may hide the tangent.
    if forward_ad._current_level >= 0 and (
        is_transformed or torch.compiler.is_compiling() or has_tangent((query, *others))
    ):
        return TANGENTS
    if is_transformed:
        return TRANSFORMED
    if others and needs_gradient(query, *others) and (reason := missing_gradient(query, others[0], others[1], {})):
        return GRADIENTS.format(reason)
    if query.dtype not in FLOATS:
        return f"rockgen has no kernels for {query.dtype}"
    if query.is_cuda:
        return _gpu_refusal(query.device.index)
    return None if query.device.type in ("cpu", "meta") else f"rockgen does not run on {query.device.type}"


_gpu_refusals: dict[int, str | None] = {}


@torch.compiler.assume_constant_result
def _gpu_refusal(index: int) -> str | None:
    if index not in _gpu_refusals:
        from rockgen.runtime.device import get_device

        device = get_device("amd" if torch.version.hip else "nvidia", index)
        _gpu_refusals[index] = None if device.arch in TARGETS else f"rockgen has no kernels for {device.arch}"
    return _gpu_refusals[index]


def notify(message: str, owner: Any) -> None:
    """Warns once for each owner, such as a model's configuration. Repeats are logged at the debug level."""
    if torch.compiler.is_compiling():
        _notify_while_tracing(message)
        return
    key = message, id(owner)
    log.log(logging.DEBUG if key in _said else logging.WARNING, "%s", message)
    if key not in _said:
        _said.add(key)
        weakref.finalize(owner, _said.discard, key)


@torch.compiler.assume_constant_result
def _notify_while_tracing(message: str) -> None:
    log.warning("%s", message)
