"""Layers that bypass Transformers' attention interface: they keep PyTorch's attention, and a warning says so."""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache, wraps
from typing import Any

import torch

from rockgen.torch import fallback, transformers_masks

_INTERFACE = {"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"}
_LAYER_NAME = re.compile("Attention|Attn")
_SOFTMAX = re.compile("softmax|scaled_dot_product_attention|multi_head_attention_forward", re.IGNORECASE)
_TENSOR_TEST = re.compile(r"isinstance \w*mask torch Tensor")


def register(name: str, base: Any) -> None:
    """`base` is PreTrainedModel, which has no hook for a model's attention being chosen."""

    def after(method: str, step: Any, always: bool = False) -> None:
        original = getattr(base, method)

        @wraps(original)
        def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            if always or model.config._attn_implementation == name:
                step(model, name)
            return result

        setattr(base, method, wrapper)

    after("__init__", _complete_tables)
    after("post_init", _check_layers)
    after("set_attn_implementation", _update_copies, always=True)
    after("set_attn_implementation", _check_layers)


def _default(model: Any) -> str:
    return "eager" if model.config.output_attentions else model.get_correct_attn_implementation(None, True)


def _complete_tables(model: Any, name: str) -> None:
    """Some models are about to look the class of their layers up by the implementation's name."""
    for namespace in _namespaces(type(model)):
        for table in namespace.values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table[name] = table.get(_default(model), table["eager"])


def _update_copies(model: Any, name: str) -> None:
    """T5's encoder and decoder hold copies of its config, which Transformers leaves as they were."""
    chosen = model.config._attn_implementation
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        is_copy = type(config) is type(model.config) and config is not model.config
        if is_copy and name in (chosen, config._attn_implementation):
            config._attn_implementation_internal = chosen


def _check_layers(model: Any, name: str) -> None:
    layers = list(_own_modules(model, name))
    kinds = {type(module) for module in model.modules()}
    may_call_us = any(_calls_interface(kind) or any(_INTERFACE & n.keys() for n in _namespaces(kind)) for kind in kinds)
    if any(_tests_its_mask(kind) for kind in {type(layer) for layer in layers} if _calls_interface(kind)):
        transformers_masks.NEED_TENSORS.add(type(model.config).__name__)
    own = [layer for layer in layers if _computes_attention(layer)]
    if not own and not may_call_us:
        own = [layer for layer in layers if _LAYER_NAME.search(type(layer).__name__)]
    if not own:
        return
    if not may_call_us:  # Then it should get the masks that it was written for, too.
        model.config._attn_implementation_internal = _default(model)
    for kind, layer in {type(layer): layer for layer in own}.items():
        fallback.notify(
            f"{kind.__name__} stays with PyTorch: it does not use Transformers' attention interface. Call "
            f'torch.compile(model, backend="{name}") to have rockgen look for its attention. That also works on a '
            'model loaded with attn_implementation="eager", which does not give this warning',
            layer,
        )


def _own_modules(module: Any, name: str) -> Iterator[Any]:
    """A model within it that has another implementation is left out."""
    yield module
    for child in module.children():
        config = getattr(child, "config", None) if hasattr(child, "post_init") else None
        if config is None or config._attn_implementation == name:
            yield from _own_modules(child, name)


def _computes_attention(layer: Any) -> bool:
    kind: Any = type(layer)
    names = _names_in(kind)
    is_attention = _LAYER_NAME.search(kind.__name__) and any(map(_SOFTMAX.search, names))
    return bool(is_attention or "scaled_dot_product_attention" in names) and not _calls_interface(kind)


def _calls_interface(kind: Any) -> bool:
    return bool(_INTERFACE & _names_in(kind))


def _tests_its_mask(kind: Any) -> bool:
    """Whether it asks `isinstance(attention_mask, torch.Tensor)`, as DeepSeek V4 does before it adds keys."""
    steps = (step for code in _codes_of(kind) for step in dis.get_instructions(code))
    return bool(_TENSOR_TEST.search(" ".join(step.argval for step in steps if isinstance(step.argval, str))))


def _own_classes(kind: Any) -> list[Any]:
    """Its classes, less those that all models have."""
    classes = (item for item in kind.__mro__ if issubclass(item, torch.nn.Module) and item is not torch.nn.Module)
    return [item for item in classes if item.__module__ != "transformers.modeling_utils"]


def _namespaces(kind: Any) -> list[dict[str, Any]]:
    return [vars(sys.modules[item.__module__]) for item in _own_classes(kind) if item.__module__ in sys.modules]


@lru_cache(1024)
def _names_in(kind: Any) -> frozenset[str]:
    """The globals and attributes that its methods name. The source may not be there to read."""
    return frozenset(name for code in _codes_of(kind) for name in code.co_names)


def _codes_of(kind: Any) -> list[Any]:
    methods = (value for item in _own_classes(kind) for value in vars(item).values() if inspect.isfunction(value))
    return [code for method in methods if (code := getattr(inspect.unwrap(method), "__code__", None))]
