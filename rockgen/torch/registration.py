"""Makes the name "rockgen" known to torch.compile and to Transformers."""

from __future__ import annotations

import importlib.util
import logging
import sys
from typing import Any

import torch

NAME = "rockgen"
_MODELS = "transformers.modeling_utils"


def register_backend() -> None:
    from rockgen.torch.backend import compile_graph

    # Where the entry point is installed, torch registers it, and refuses a second registration.
    if NAME not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(compile_graph, name=NAME)


def register_with_dtensors() -> None:
    if torch.distributed.is_available():
        from rockgen.torch import dtensors

        dtensors.register()


def register_with_transformers() -> None:
    """Transformers takes seconds to import, so this waits until somebody else imports it."""
    if _MODELS in sys.modules:
        _register_attention()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register_attention() -> None:
    try:
        from rockgen.torch import transformers_attention, transformers_masks, transformers_models, transformers_paged

        sys.modules[_MODELS].AttentionInterface.register(NAME, transformers_attention.attention_forward)
        sys.modules[_MODELS].AttentionInterface.register(f"paged|{NAME}", transformers_paged.paged_attention_forward)
        transformers_masks.register(NAME)
        transformers_models.register(NAME, sys.modules[_MODELS].PreTrainedModel)
    except (ImportError, AttributeError) as error:
        logging.getLogger("rockgen").warning("this version of Transformers cannot use rockgen: %s", error)


class _Watcher:
    """An import finder that finds nothing itself: it only adds a step after the models' base module has run."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODELS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = _RegisteringLoader(spec.loader)
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_attention()
