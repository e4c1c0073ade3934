"""rockgen as an attention back end of vLLM. docs/vllm.md describes it."""

import os

_MODULE = "rockgen.vllm.attention_backends"
_CLASSES = {"ROCKGEN": f"{_MODULE}.RockgenBackend", "ROCKGEN_MLA": f"{_MODULE}.RockgenLatentBackend"}
# vLLM's CPU platform takes no other back end than these, whichever is asked for.
_ON_CPU = {"CPU_ATTN": "ROCKGEN", "CPU_MLA": "ROCKGEN_MLA", "AMX_MLA": "ROCKGEN_MLA"}


def register() -> None:
    """Makes the names known. vLLM calls this in each of its processes, so it imports nothing that is not yet needed."""
    from vllm.v1.attention.backends import registry

    known = registry.AttentionBackendEnum.__members__
    for name, path in _CLASSES.items():
        if name not in known:
            registry.register_backend(name, path)
    if os.environ.get("ROCKGEN_VLLM_ON_CPU") == "1":
        for stock in _ON_CPU.keys() & known.keys():
            registry.register_backend(known[stock], _CLASSES[_ON_CPU[stock]])
