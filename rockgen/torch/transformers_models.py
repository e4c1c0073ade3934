"""Layers that bypass Transformers' attention interface: they keep PyTorch's attention, and a warning says so."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache, wraps
from typing import Any

import torch

from rockgen.torch import fallback

_INTERFACE = {"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"}
_LAYER_NAME = re.compile("Attention|Attn")
_SOFTMAX = re.compile("softmax|scaled_dot_product_attention|multi_head_attention_forward", re.IGNORECASE)


def register(name: str, base: Any) -> None:
    """`base` is PreTrainedModel, which has no hook for a model's attention being chosen."""

    def after(method: str, step: Any) -> None:
        original = getattr(base, method)

        @wraps(original)
        def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            if model.config._attn_implementation == name:
                step(model, name)
            return result

        setattr(base, method, wrapper)

    after("__init__", _complete_tables)
    after("post_init", _check_layers)
    after("set_attn_implementation", _check_layers)


def _default(model: Any) -> str:
    return "eager" if model.config.output_attentions else model.get_correct_attn_implementation(None, True)


def _complete_tables(model: Any, name: str) -> None:
    """Some models are about to look the class of their layers up by the implementation's name."""
    for namespace in _namespaces(type(model)):
        for table in namespace.values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table[name] = table.get(_default(model), table["eager"])


def _check_layers(model: Any, name: str) -> None:
    layers = list(_own_modules(model, name))
    kinds = {type(module) for module in model.modules()}
    may_call_us = any(_calls_interface(kind) or any(_INTERFACE & n.keys() for n in _namespaces(kind)) for kind in kinds)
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


def _own_classes(kind: Any) -> list[Any]:
    """Its classes, less those that all models have."""
    classes = (item for item in kind.__mro__ if issubclass(item, torch.nn.Module) and item is not torch.nn.Module)
    return [item for item in classes if item.__module__ != "transformers.modeling_utils"]


def _namespaces(kind: Any) -> list[dict[str, Any]]:
    return [vars(sys.modules[item.__module__]) for item in _own_classes(kind) if item.__module__ in sys.modules]


@lru_cache(1024)
def _names_in(kind: Any) -> frozenset[str]:
    """The globals and attributes that its methods name. The source may not be there to read."""
    methods = (value for item in _own_classes(kind) for value in vars(item).values() if inspect.isfunction(value))
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return frozenset(name for code in codes if code for name in code.co_names)
